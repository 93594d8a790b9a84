//! The local expression of each value: what its instruction computes from its operands.

use super::{Atom, Expr, Scev, Sign};
use crate::ir::defining_block;
use crate::ir::fold::{constant, is_word};
use crate::mutants::legal;
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::{Block, Inst, InstructionData, Opcode, Value, ValueDef};
use smallvec::{SmallVec, smallvec};

/// How far definitions outside the region are followed.
const OUTSIDE_DEPTH: u32 = 4;
/// A join with more edges than this hardly ever receives one expression on all of them.
const MAX_JOIN_EDGES: usize = 8;

type Operands = SmallVec<[Value; 4]>;

impl Scev<'_> {
    /// The local expression of `value`, an integer of up to 64 bits.
    pub(super) fn local(&mut self, value: Value) -> Expr {
        let mut pending: SmallVec<[Value; 16]> = smallvec![value];
        while let Some(&top) = pending.last() {
            if self.locals.contains_key(&top) {
                pending.pop();
                continue;
            }
            let expr = if self.flow.has(defining_block(self.func, top)) {
                let (operands, waiting) = (self.operands(top), pending.len());
                pending.extend(operands.iter().copied().filter(|v| !self.locals.contains_key(v)));
                if pending.len() > waiting {
                    continue;
                }
                let args: SmallVec<[Expr; 4]> = operands.iter().map(|v| self.locals[v]).collect();
                self.combine(top, &args)
            } else {
                self.outside(top, OUTSIDE_DEPTH)
            };
            self.locals.insert(top, expr);
        }
        self.locals[&value]
    }

    fn outside(&mut self, value: Value, depth: u32) -> Expr {
        let value = self.func.dfg.resolve_aliases(value);
        let operands = if depth > 0 { self.operands(value) } else { Operands::new() };
        let args: SmallVec<[Expr; 4]> =
            operands.iter().map(|&v| self.outside(v, depth - 1)).collect();
        self.combine(value, &args)
    }

    /// The values that the expression of `value` is built from. An opaque value has none.
    fn operands(&self, value: Value) -> Operands {
        let (func, flow) = (self.func, self.flow);
        let operands = match func.dfg.value_def(value) {
            ValueDef::Result(inst, 0) => self.inst_operands(inst),
            ValueDef::Param(block, index)
                if flow.has(block)
                    && flow.headed_by(block).is_none()
                    && flow.preds(block).len() <= MAX_JOIN_EDGES =>
            {
                flow.preds(block).iter().map(|edge| edge.value(func, index)).collect()
            }
            _ => None,
        };
        let words = |values: &Operands| values.iter().all(|&v| is_word(func.dfg.value_type(v)));
        operands.filter(words).unwrap_or_default()
    }

    fn inst_operands(&self, inst: Inst) -> Option<Operands> {
        use Opcode::*;
        let args = self.func.dfg.inst_args(inst);
        match self.func.dfg.insts[inst].opcode() {
            Iadd | Isub | Imul | Ineg | Bnot | Uextend | Sextend | Ireduce | Ishl | Ushr | Sshr
            | Band | Bor | Bxor | Umin | Umax | Smin | Smax | UaddOverflowTrap | UaddOverflow
            | SaddOverflow | UsubOverflow | SsubOverflow => Some(args.into()),
            Udiv | Urem => {
                let safe = constant(self.func, args[1]).is_some_and(|divisor| divisor != 0);
                legal("scev-divisor", safe).then(|| args.into())
            }
            Select => {
                let (_, a, b) = self.comparison(args[0])?;
                Some(smallvec![args[1], args[2], a, b])
            }
            _ => None,
        }
    }

    fn combine(&mut self, value: Value, args: &[Expr]) -> Expr {
        let bits = self.func.dfg.value_type(value).bits();
        let expr = match self.func.dfg.value_def(value) {
            _ if args.is_empty() => {
                constant(self.func, value).map(|c| self.exprs.constant(c.into(), bits))
            }
            ValueDef::Param(block, index) => self.join(block, index, args),
            def => self.apply(def.unwrap_inst(), args, bits),
        };
        expr.and_then(|expr| self.exprs.bounded(expr)).unwrap_or_else(|| {
            let scope = self.flow.loop_of(defining_block(self.func, value));
            self.exprs.of_atom(Atom::Value(value, bits, scope), bits)
        })
    }

    fn apply(&mut self, inst: Inst, args: &[Expr], bits: u32) -> Option<Expr> {
        use Opcode::*;
        let exprs = &mut self.exprs;
        Some(match self.func.dfg.insts[inst].opcode() {
            Iadd | UaddOverflowTrap | UaddOverflow | SaddOverflow => exprs.add(args[0], args[1]),
            Isub | UsubOverflow | SsubOverflow => exprs.sub(args[0], args[1]),
            Imul => exprs.mul(args[0], args[1])?,
            Ineg => exprs.linear(args[0], -1, 0),
            Bnot => exprs.linear(args[0], -1, -1),
            Uextend | Ireduce => exprs.resize(args[0], Sign::Unsigned, bits),
            Sextend => exprs.resize(args[0], Sign::Signed, bits),
            Select => return self.min_or_max(inst, args),
            opcode => exprs.op(opcode, args[0], args[1]),
        })
    }

    /// A `select` between the two sides of its own comparison.
    fn min_or_max(&mut self, inst: Inst, args: &[Expr]) -> Option<Expr> {
        use IntCC::*;
        let InstructionData::Ternary { args: [condition, ..], .. } = self.func.dfg.insts[inst]
        else {
            return None;
        };
        let cc = match (self.comparison(condition)?.0, args) {
            (cc, &[x, y, a, b]) if (x, y) == (a, b) => cc,
            (cc, &[x, y, a, b]) if (x, y) == (b, a) => cc.swap_args(),
            _ => return None,
        };
        let opcode = match cc {
            SignedLessThan | SignedLessThanOrEqual => Opcode::Smin,
            SignedGreaterThan | SignedGreaterThanOrEqual => Opcode::Smax,
            UnsignedLessThan | UnsignedLessThanOrEqual => Opcode::Umin,
            UnsignedGreaterThan | UnsignedGreaterThanOrEqual => Opcode::Umax,
            Equal => return Some(args[1]),
            NotEqual => return Some(args[0]),
        };
        Some(self.exprs.op(opcode, args[0], args[1]))
    }

    /// The one expression that a parameter receives on every edge. An edge that leaves a loop
    /// brings its exit value.
    fn join(&mut self, block: Block, index: usize, args: &[Expr]) -> Option<Expr> {
        let flow = self.flow;
        let mut common = None;
        for (&edge, &arg) in flow.preds(block).iter().zip(args) {
            let inside =
                |scev: &Self, e| scev.exprs.scope(e).is_none_or(|id| flow.contains(id, block));
            let expr = match inside(self, arg) {
                true => arg,
                false => self.exit_value(edge, edge.value(self.func, index)?)?,
            };
            let agrees = legal("scev-join", *common.get_or_insert(expr) == expr);
            (agrees && inside(self, expr)).then_some(())?;
        }
        common
    }
}
