//! The conditions of branches and traps, as comparisons of expressions.

use super::{Expr, Scev, Sign};
use crate::analysis::flow::Flow;
use crate::ir::edges::Edge;
use crate::ir::fold::{constant, is_word};
use crate::ir::{defining_inst, terminator};
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::{Block, Function, Inst, InstructionData, Opcode, Value};
use smallvec::SmallVec;

/// How many extensions, negations and conjunctions around a comparison are looked through.
const MAX_WRAPPERS: u32 = 4;

/// `a cc b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub cc: IntCC,
    pub a: Expr,
    pub b: Expr,
}

impl Test {
    pub fn negated(self) -> Test {
        Test { cc: self.cc.complement(), ..self }
    }

    pub fn swapped(self) -> Test {
        Test { cc: self.cc.swap_args(), a: self.b, b: self.a }
    }

    /// `a <= b`.
    pub fn at_most(sign: Sign, a: Expr, b: Expr) -> Test {
        let cc = IntCC::SignedLessThanOrEqual;
        Test { cc: if sign == Sign::Signed { cc } else { cc.unsigned() }, a, b }
    }

    /// For an ordering: its sign, whether `a` is the lesser, and the least gap between the sides.
    pub fn order(self) -> Option<(Sign, bool, i128)> {
        let sign = if self.cc.unsigned() == self.cc { Sign::Unsigned } else { Sign::Signed };
        match self.cc.unsigned() {
            IntCC::UnsignedLessThan => Some((sign, true, 1)),
            IntCC::UnsignedLessThanOrEqual => Some((sign, true, 0)),
            IntCC::UnsignedGreaterThan => Some((sign, false, 1)),
            IntCC::UnsignedGreaterThanOrEqual => Some((sign, false, 0)),
            _ => None,
        }
    }

    pub fn map(self, mut map: impl FnMut(Expr) -> Expr) -> Test {
        Test { cc: self.cc, a: map(self.a), b: map(self.b) }
    }
}

/// A value, and whether it is known to be other than zero or known to be zero.
#[derive(Clone, Copy, Debug)]
pub struct Condition(pub Value, pub bool);

impl Condition {
    /// What holds when `edge` is taken, if it is an arm of a `brif`.
    pub fn of_edge(func: &Function, edge: Edge) -> Option<Condition> {
        match func.dfg.insts[terminator(func, edge.from)] {
            InstructionData::Brif { arg, .. } => Some(Condition(arg, edge.arm == 0)),
            _ => None,
        }
    }

    /// What holds once `inst` is passed, if it is a conditional trap.
    pub fn of_trap(func: &Function, inst: Inst) -> Option<Condition> {
        match func.dfg.insts[inst] {
            InstructionData::CondTrap { opcode, arg, .. } => {
                Some(Condition(arg, opcode == Opcode::Trapz))
            }
            _ => None,
        }
    }
}

/// The nearest conditions that hold whenever `header` is entered, outermost first. The search stops
/// at a block that is not `stable`, since its values may be rewritten before the conditions are read.
pub fn conditions(
    func: &Function,
    flow: &Flow,
    header: Block,
    stable: impl Fn(Block) -> bool,
) -> SmallVec<[Condition; 4]> {
    const MAX_BLOCKS: usize = 6;
    const MAX_INSTS: usize = 16;
    const MAX_CONDITIONS: usize = 4;
    let (mut conditions, mut block) = (SmallVec::new(), header);
    for _ in 0..MAX_BLOCKS {
        let Some(above) = flow.idom(block).filter(|&above| stable(above)) else { break };
        let mut entering =
            flow.preds(block).iter().filter(|edge| !flow.dominates(block, edge.from));
        if let (Some(&edge), None) = (entering.next(), entering.next()) {
            conditions.extend(Condition::of_edge(func, edge));
        }
        let insts = func.layout.block_insts(above).rev().take(MAX_INSTS);
        conditions.extend(insts.filter_map(|inst| Condition::of_trap(func, inst)));
        block = above;
    }
    conditions.truncate(MAX_CONDITIONS);
    conditions.reverse();
    conditions
}

impl Scev<'_> {
    fn definition(&self, value: Value) -> Option<InstructionData> {
        Some(self.func.dfg.insts[defining_inst(self.func, value)?])
    }

    /// The integer comparison that `value` is, perhaps extended.
    pub(super) fn comparison(&self, value: Value) -> Option<(IntCC, Value, Value)> {
        let data = match self.definition(value)? {
            InstructionData::Unary { opcode: Opcode::Uextend, arg } => self.definition(arg)?,
            data => data,
        };
        let InstructionData::IntCompare { cond, args: [a, b], .. } = data else { return None };
        is_word(self.func.dfg.value_type(a)).then_some((cond, a, b))
    }

    /// Tests of local expressions that all hold exactly when `known` does.
    pub(super) fn tests(&mut self, known: Condition) -> Option<SmallVec<[Test; 2]>> {
        let mut tests = SmallVec::new();
        is_word(self.func.dfg.value_type(known.0)).then(|| self.collect(known, 0, &mut tests))?;
        Some(tests)
    }

    fn collect(&mut self, known: Condition, depth: u32, tests: &mut SmallVec<[Test; 2]>) {
        use InstructionData::{Binary, Unary};
        let Condition(value, holds) = known;
        let (func, is_flag) = (self.func, |value| self.comparison(value).is_some());
        let parts = match self.definition(value).filter(|_| depth < MAX_WRAPPERS) {
            Some(Unary { opcode: Opcode::Uextend | Opcode::Sextend, arg }) => {
                [Some(Condition(arg, holds)), None]
            }
            Some(Binary { opcode: Opcode::Bxor, args: [a, b] })
                if is_flag(a) && constant(func, b) == Some(1) =>
            {
                [Some(Condition(a, !holds)), None]
            }
            Some(Binary { opcode: Opcode::Band, args })
                if holds && args.into_iter().all(is_flag) =>
            {
                args.map(|arg| Some(Condition(arg, true)))
            }
            // `x & flag` tests the flag and the low bit of `x`.
            Some(Binary { opcode: Opcode::Band, args: [a, b] })
                if holds && (is_flag(a) || is_flag(b)) =>
            {
                let (flag, other) = if is_flag(a) { (a, b) } else { (b, a) };
                let other = self.local(other);
                let [zero, one] = [0, 1].map(|c| self.exprs.constant(c, self.exprs.bits(other)));
                let a = self.exprs.op(Opcode::Band, other, one);
                tests.push(Test { cc: IntCC::NotEqual, a, b: zero });
                [Some(Condition(flag, true)), None]
            }
            Some(Binary { opcode: Opcode::Bor, args }) if !holds => {
                args.map(|arg| Some(Condition(arg, false)))
            }
            Some(_) => match self.comparison(value) {
                Some((cc @ (IntCC::Equal | IntCC::NotEqual), a, b))
                    if constant(func, b) == Some(0) =>
                {
                    [Some(Condition(a, holds == (cc == IntCC::NotEqual))), None]
                }
                _ => [None; 2],
            },
            None => [None; 2],
        };
        if parts[0].is_some() {
            return parts
                .into_iter()
                .flatten()
                .for_each(|part| self.collect(part, depth + 1, tests));
        }
        let test = match self.comparison(value) {
            Some((cc, a, b)) => Test { cc, a: self.local(a), b: self.local(b) },
            None => {
                let a = self.local(value);
                Test { cc: IntCC::NotEqual, a, b: self.exprs.constant(0, self.exprs.bits(a)) }
            }
        };
        tests.push(if holds { test } else { test.negated() });
    }
}
