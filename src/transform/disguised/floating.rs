//! A counter that is a float, as in Lua, R and JavaScript.
//!
//! ```text
//! for (x = a; x < b; x += 1.0) v[int(x)] = 0    =>    if a is whole, and a and b are small:
//!                                                         for (i = int(a); i < ceil(b); i++) v[i] = 0
//!                                                     else: the original
//! ```
//!
//! Each iteration tests the counter against a bound that it moves towards, so it stays near the
//! range between its start and that bound. Sums of whole numbers that small are exact.

use super::stand_in;
use crate::analysis::flow::LoopId;
use crate::ir::fold::binary_imm;
use crate::ir::{defining_inst, replace_inst, terminator};
use crate::mutants::{legal, waived};
use crate::options::Level;
use crate::report::{Note, reasons};
use crate::transform::exit_test::condition;
use crate::transform::unit::Unit;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use cranelift_codegen::ir::{
    Function, Inst, InstBuilder, InstructionData, MemFlagsData, Opcode, Value,
};

/// The most that a step or an offset may be.
const MAX_OFFSET: i64 = 1 << 12;
/// The most that a start or a bound may be, so that the counter fits an `i32` and is exact.
const MAX_F32: f32 = (1 << 23) as f32;
const MAX_F64: f64 = (1 << 30) as f64;
/// The instructions that test one start or bound.
const TEST_SIZE: usize = 12;

reasons! {
    CONVERTED "counter-made-integer" "the float {v} counts in whole numbers, and is now an integer";
}

/// What the loop does with the counter. Each `i64` is a constant that was added to it first.
#[derive(Default)]
struct Uses {
    sums: Vec<(Value, i64)>,
    conversions: Vec<(Inst, i64)>,
    /// Orderings against an invariant, with the counter on the left.
    tests: Vec<(Inst, i64, IntCC, Value)>,
}

fn whole(func: &Function, value: Value) -> Option<i64> {
    let number = match func.dfg.insts[defining_inst(func, value)?] {
        InstructionData::UnaryIeee32 { imm, .. } => f32::from_bits(imm.bits()).into(),
        InstructionData::UnaryIeee64 { imm, .. } => f64::from_bits(imm.bits()),
        _ => return None,
    };
    (legal("float-whole-step", number.fract() == 0.0) && number.abs() <= MAX_OFFSET as f64)
        .then_some(number as i64)
}

impl Uses {
    fn offset(&self, value: Value) -> Option<i64> {
        self.sums.iter().find(|sum| sum.0 == value).map(|sum| sum.1)
    }

    fn add(&mut self, unit: &Unit, id: LoopId, inst: Inst) -> Option<()> {
        let func = &*unit.func;
        match func.dfg.insts[inst] {
            InstructionData::Binary {
                opcode: opcode @ (Opcode::Fadd | Opcode::Fsub),
                args: [a, b],
            } => {
                let sum = |a, b, sign: i64| Some(self.offset(a)? + sign * whole(func, b)?);
                let sum = if opcode == Opcode::Fsub {
                    sum(a, b, -1)
                } else {
                    sum(a, b, 1).or(sum(b, a, 1))
                };
                self.sums.push((
                    func.dfg.first_result(inst),
                    sum.filter(|sum| sum.abs() <= MAX_OFFSET)?,
                ));
            }
            InstructionData::Unary { opcode: Opcode::FcvtToSint | Opcode::FcvtToSintSat, arg }
                if [I32, I64].contains(&func.dfg.ctrl_typevar(inst)) =>
            {
                self.conversions.push((inst, self.offset(arg)?));
            }
            InstructionData::FloatCompare { cond, args: [a, b], .. } => {
                let cc = match cond {
                    FloatCC::LessThan => IntCC::SignedLessThan,
                    FloatCC::LessThanOrEqual => IntCC::SignedLessThanOrEqual,
                    FloatCC::GreaterThan => IntCC::SignedGreaterThan,
                    FloatCC::GreaterThanOrEqual => IntCC::SignedGreaterThanOrEqual,
                    _ => return None,
                };
                let sides = [(a, cc, b), (b, cc.swap_args(), a)];
                let test =
                    sides.into_iter().find_map(|(a, cc, b)| Some((inst, self.offset(a)?, cc, b)));
                self.tests.push(test.filter(|test| unit.are_invariant(id, &[test.3]))?);
            }
            _ => {}
        }
        Some(())
    }

    /// Whether each iteration leaves unless the counter is short of a bound.
    fn is_bounded(&self, unit: &Unit, id: LoopId, step: i64) -> bool {
        let (func, flow) = (&*unit.func, &*unit.flow);
        flow.exits(func, id).any(|(exit, _)| {
            let inst = condition(func, exit.from).and_then(|value| defining_inst(func, value));
            self.tests.iter().find(|test| Some(test.0) == inst).is_some_and(|test| {
                let stays = if exit.arm == 0 { test.2.complement() } else { test.2 };
                let upward = matches!(stays, IntCC::SignedLessThan | IntCC::SignedLessThanOrEqual);
                upward == (step > 0) && flow.dominates(exit.from, flow.back_edge(id).from)
            })
        })
    }
}

pub fn rewrite(unit: &mut Unit, id: LoopId, counter: Value) -> Option<Result<Note, Note>> {
    let ty = Some(unit.func.dfg.value_type(counter)).filter(|ty| [F32, F64].contains(ty))?;
    let (start, next) = unit.start_and_next(id, counter)?;
    let mut uses = Uses { sums: vec![(counter, 0)], ..Uses::default() };
    unit.flow.insts(unit.func, id).for_each(|inst| _ = uses.add(unit, id, inst));
    let step = uses.offset(next).filter(|&step| step != 0)?;
    let indexes = !uses.conversions.is_empty() || unit.options.forced();
    let copies = unit.options.level >= Level::Default;
    (indexes && copies && legal("float-bounded", uses.is_bounded(unit, id, step))).then_some(())?;
    if let Err(note) = unit.grow(unit.size(id) + TEST_SIZE * (uses.tests.len() + 1)) {
        return Some(Err(note));
    }

    unit.hoist_values(id, uses.tests.iter().map(|test| test.3));
    let (header, entry) = (unit.flow.loops[id].header, unit.flow.entry(id));
    let (fallback, starts) = (unit.clone_loop(id).block(header), entry.args(unit.func));
    unit.mark_finished(fallback);
    let jump = terminator(unit.func, entry.from);
    let mut at = FuncCursor::new(unit.func).at_inst(jump);
    let (first, rounded) = truncate(&mut at, start);
    // As bits, to tell zero from minus zero.
    let [a, b] = [start, rounded].map(|x| at.ins().bitcast(ty.as_int(), MemFlagsData::new(), x));
    let mut passes =
        at.ins().icmp(IntCC::Equal, a, if waived("float-whole-start") { a } else { b });
    let most = if ty == F32 { at.ins().f32const(MAX_F32) } else { at.ins().f64const(MAX_F64) };
    for value in
        uses.tests.iter().map(|test| test.3).chain([start]).filter(|_| !waived("float-small"))
    {
        let size = at.ins().fabs(value);
        let small = at.ins().fcmp(FloatCC::LessThanOrEqual, size, most);
        passes = at.ins().band(passes, small);
    }
    let bounds: Vec<Value> =
        uses.tests.iter().map(|test| whole_bound(&mut at, test.2, test.3)).collect();

    let index =
        stand_in(unit, id, (counter, first), |at, index| at.ins().fcvt_from_sint(ty, index));
    let (func, back_edge) = (&mut *unit.func, unit.flow.back_edge(id));
    let plus = |func: &mut Function, inst, offset| match offset {
        0 => index,
        _ => binary_imm(&mut FuncCursor::new(func).at_inst(inst), Opcode::Iadd, index, offset),
    };
    for (&(inst, offset, cc, _), bound) in uses.tests.iter().zip(bounds) {
        let sum = plus(func, inst, offset);
        func.replace(inst).icmp(cc, sum, bound);
    }
    for &(inst, offset) in &uses.conversions {
        let sum = plus(func, inst, offset);
        match func.dfg.ctrl_typevar(inst) {
            I64 => replace_inst(func, inst, &[sum]),
            narrow => _ = func.replace(inst).ireduce(narrow, sum),
        }
    }
    let latch = terminator(func, back_edge.from);
    let next = plus(func, latch, step);
    back_edge.push(func, next);
    let fast = entry.args(func);
    func.replace(jump).brif(passes, header, &fast, fallback, &starts);
    Some(Ok(CONVERTED.about(counter)))
}

/// `value` rounded towards zero, as an integer and as a float.
fn truncate(at: &mut FuncCursor, value: Value) -> (Value, Value) {
    let (ty, integer) = (at.func.dfg.value_type(value), at.ins().fcvt_to_sint_sat(I64, value));
    (integer, at.ins().fcvt_from_sint(ty, integer))
}

/// The integer with which whole numbers compare as they do with `bound`. Cranelift's `ceil` and
/// `floor` may be library calls.
fn whole_bound(at: &mut FuncCursor, cc: IntCC, bound: Value) -> Value {
    let (integer, rounded) = truncate(at, bound);
    let up = matches!(cc, IntCC::SignedLessThan | IntCC::SignedGreaterThanOrEqual);
    let short =
        at.ins().fcmp(if up { FloatCC::LessThan } else { FloatCC::GreaterThan }, rounded, bound);
    let short = at.ins().uextend(I64, short);
    if up { at.ins().iadd(integer, short) } else { at.ins().isub(integer, short) }
}
