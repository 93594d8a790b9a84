//! An exit's test, read as the comparison under which the loop goes on.

use crate::analysis::flow::LoopId;
use crate::ir::edges::Edge;
use crate::ir::fold::{constant, is_word, signed};
use crate::ir::{defining_inst, terminator};
use crate::transform::unit::Unit;
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::{Block, Function, InstructionData, Opcode, Value, ValueDef};

/// The loop stays if `value cc bound`. The bound is invariant, and `None` stands for zero.
#[derive(Clone, Copy)]
pub struct ExitTest {
    pub exit: Edge,
    pub cc: IntCC,
    pub value: Value,
    pub bound: Option<Value>,
}

impl ExitTest {
    /// The test that ends `block`, if it is a `brif` with one arm that leaves the loop.
    pub fn of(unit: &Unit, id: LoopId, block: Block) -> Option<ExitTest> {
        let func = &*unit.func;
        let arg = condition(func, block)?;
        let arms = [0, 1].map(|arm| Edge { from: block, arm });
        let exit = match arms.map(|edge| unit.flow.contains(id, edge.target(func))) {
            [false, true] => arms[0],
            [true, false] => arms[1],
            _ => return None,
        };
        let (cc, value, bound) = match comparison(func, block) {
            Some((cond, [a, b])) => match unit.are_invariant(id, &[b]) {
                true => (cond, a, Some(b)),
                false if unit.are_invariant(id, &[a]) => (cond.swap_args(), b, Some(a)),
                false => return None,
            },
            _ => (IntCC::NotEqual, arg, None),
        };
        let cc = if exit.arm == 0 { cc.complement() } else { cc };
        is_word(func.dfg.value_type(value)).then_some(ExitTest { exit, cc, value, bound })
    }
}

/// The value that the `brif` at the end of `block` tests, less any extension.
pub fn condition(func: &Function, block: Block) -> Option<Value> {
    let InstructionData::Brif { arg, .. } = func.dfg.insts[terminator(func, block)] else {
        return None;
    };
    match defining_inst(func, arg).map(|inst| func.dfg.insts[inst]) {
        Some(InstructionData::Unary { opcode: Opcode::Uextend, arg }) => Some(arg),
        _ => Some(arg),
    }
}

/// The integer comparison that `block` ends by branching on.
pub fn comparison(func: &Function, block: Block) -> Option<(IntCC, [Value; 2])> {
    match func.dfg.insts[defining_inst(func, condition(func, block)?)?] {
        InstructionData::IntCompare { cond, args, .. } => Some((cond, args)),
        _ => None,
    }
}

/// `value` as another value plus a constant.
pub fn as_sum(func: &Function, value: Value) -> Option<(Value, i64)> {
    let InstructionData::Binary { opcode, args: [a, b] } =
        func.dfg.insts[defining_inst(func, value)?]
    else {
        return None;
    };
    let number = |value| Some(signed(constant(func, value)?, func.dfg.value_type(value).bits()));
    match (opcode, number(a), number(b)) {
        (Opcode::Iadd, _, Some(step)) => Some((a, step)),
        (Opcode::Iadd, Some(step), _) => Some((b, step)),
        (Opcode::Isub, _, Some(step)) => Some((a, step.checked_neg()?)),
        _ => None,
    }
}

impl Unit<'_> {
    /// What a parameter of the loop's header is on entry, and what the back edge gives it.
    pub fn start_and_next(&self, id: LoopId, param: Value) -> Option<(Value, Value)> {
        match self.func.dfg.value_def(param) {
            ValueDef::Param(block, index) if block == self.flow.loops[id].header => {
                let [entry, back_edge] = [self.flow.entry(id), self.flow.back_edge(id)];
                entry.value(self.func, index).zip(back_edge.value(self.func, index))
            }
            _ => None,
        }
    }

    /// The start and the constant step of a parameter of the loop's header that counts.
    pub fn counter(&self, id: LoopId, param: Value) -> Option<(Value, i64)> {
        let (start, next) = self.start_and_next(id, param)?;
        let (base, step) = as_sum(self.func, next)?;
        (base == param && step != 0).then_some((start, step))
    }
}
