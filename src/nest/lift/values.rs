//! Pure instructions as nodes.

use super::{Lift, Lifter, TOO_COMPLEX, UNSUPPORTED};
use crate::analysis::flow::LoopId;
use crate::ir::defining_inst;
use crate::ir::effects::Effect;
use crate::ir::fold::is_word;
use crate::nest::form::nodes::{Args, NodeId, Op};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Inst, InstructionData, Opcode, Value, ValueDef};

/// Bounds the recursion of everything that walks an expression.
pub const MAX_DEPTH: u32 = 96;
/// How far the definitions of values from before the nest are followed.
pub const IMPORT_DEPTH: u32 = 6;
/// How many instructions a loop's test may be spread over.
const MAX_TEST_SIZE: u32 = 40;

impl Lifter<'_, '_> {
    /// The node for a value that the walk has passed, or that is defined before the nest.
    pub(super) fn value(&mut self, value: Value) -> Lift<NodeId> {
        match self.env.get(&value) {
            Some(&node) => Ok(node),
            None if self.shape.flow.defines(self.shape.func, self.root, value) => {
                Err(UNSUPPORTED.about(value))
            }
            None => Ok(self.import(value, IMPORT_DEPTH)),
        }
    }

    pub(super) fn values(&mut self, values: &[Value]) -> Lift<Args> {
        values.iter().map(|&value| self.value(value)).collect()
    }

    pub(super) fn import(&mut self, value: Value, depth: u32) -> NodeId {
        if let Some(&node) = self.env.get(&value) {
            return node;
        }
        let (func, flow) = (self.shape.func, self.shape.flow);
        let ty = func.dfg.value_type(value);
        let open = defining_inst(func, value).filter(|&inst| {
            let args = func.dfg.inst_args(inst);
            let integers = is_word(ty) && args.iter().all(|&arg| is_word(func.dfg.value_type(arg)));
            let vector = ty.is_vector() && !func.dfg.insts[inst].opcode().can_load();
            (args.is_empty() || depth > 0 && (integers || vector))
                && func.dfg.inst_results(inst).len() == 1
                && func.dfg.insts[inst].opcode() != Opcode::SelectSpectreGuard
                && matches!(self.shape.effects.of(func, inst), Effect::Pure)
        });
        let built = open.and_then(|inst| {
            let args: Args =
                func.dfg.inst_args(inst).iter().map(|&arg| self.import(arg, depth - 1)).collect();
            self.pure(inst, &args)
                .ok()
                .map(|results| results[0])
                .filter(|&node| self.nodes[node].fixed)
        });
        let node = built.unwrap_or_else(|| {
            let range =
                defining_inst(func, value).and_then(|inst| match func.dfg.insts[inst].opcode() {
                    Opcode::Uload8 => Some((0, 255)),
                    Opcode::Uload16 => Some((0, 65535)),
                    _ => None,
                });
            self.nodes.value(value, ty, range)
        });
        self.env.insert(value, node);
        if let ValueDef::Param(block, index) = func.dfg.value_def(value)
            && let Some(outer) = flow.headed_by(block).filter(|_| depth > 0)
            && let Some(start) = flow.entry(outer).value(func, index)
            && let Some(step) = self.counts.step(outer, value)
            && let Some(step) = self.expression(step, depth - 1)
        {
            let start = self.import(start, depth - 1);
            self.nodes.sampler.outer_counters.insert(node, (start, step, flow.loops[outer].depth));
        }
        node
    }

    /// The node for a value of the loop that the walk has not reached, if it is a pure function of
    /// `params` and of values from before the loop.
    pub(super) fn ahead(
        &mut self,
        id: LoopId,
        value: Value,
        params: &[(Value, NodeId)],
    ) -> Option<NodeId> {
        self.ahead_within(id, value, params, &mut { MAX_TEST_SIZE })
    }

    fn ahead_within(
        &mut self,
        id: LoopId,
        value: Value,
        params: &[(Value, NodeId)],
        budget: &mut u32,
    ) -> Option<NodeId> {
        let func = self.shape.func;
        if !self.shape.flow.defines(func, id, value) {
            return self.value(value).ok();
        }
        let ValueDef::Result(inst, index) = func.dfg.value_def(value) else {
            return params.iter().find(|param| param.0 == value).map(|param| param.1);
        };
        *budget = budget.checked_sub(1)?;
        let adds = func.dfg.insts[inst].opcode() == Opcode::UaddOverflowTrap;
        (adds || matches!(self.shape.effects.of(func, inst), Effect::Pure)).then_some(())?;
        let args =
            func.dfg.inst_args(inst).iter().map(|&arg| self.ahead_within(id, arg, params, budget));
        let args: Args = args.collect::<Option<_>>()?;
        Some(self.pure(inst, &args).ok()?[index])
    }

    /// The results of an instruction that is pure, or is `uadd_overflow_trap` less its trap.
    pub(super) fn pure(&mut self, inst: Inst, args: &[NodeId]) -> Lift<Args> {
        let dfg = &self.shape.func.dfg;
        let results = dfg.inst_results(inst);
        let Some(ty) = results.first().map(|&result| dfg.value_type(result)) else {
            return Ok(Args::new());
        };
        if ty.is_dynamic_vector() {
            return Err(UNSUPPORTED.at(inst));
        }
        let opcode = dfg.insts[inst].opcode();
        if results.len() > 1 || opcode == Opcode::UaddOverflowTrap {
            return self.overflowing(inst, opcode, args);
        }
        let knows_lanes = self.knows_lanes();
        let vector = knows_lanes.then(|| self.vector_op(inst, ty, args)).flatten();
        let nodes = &mut self.nodes;
        let node = match dfg.insts[inst] {
            _ if let Some(node) = vector => node,
            // Later stages would take it apart as if its lanes were little-endian.
            _ if ty.is_vector() && !knows_lanes && !args.is_empty() && !opcode.can_load() => {
                nodes.raw(Op::Like(inst), ty, args)
            }
            InstructionData::UnaryImm { imm, .. } => nodes.int(ty, imm.bits()),
            InstructionData::UnaryIeee32 { imm, .. } => {
                nodes.raw(Op::Bits(imm.bits().into()), ty, &[])
            }
            InstructionData::UnaryIeee64 { imm, .. } => {
                nodes.raw(Op::Bits(imm.bits().into()), ty, &[])
            }
            InstructionData::Unary { .. }
            | InstructionData::Binary { .. }
            | InstructionData::Ternary { .. } => nodes.apply(Op::Plain(opcode), ty, args),
            InstructionData::IntCompare { cond, .. } => nodes.apply(Op::Icmp(cond), ty, args),
            InstructionData::FloatCompare { cond, .. } => nodes.apply(Op::Fcmp(cond), ty, args),
            InstructionData::LoadNoOffset { opcode: Opcode::Bitcast, .. }
                if !ty.is_vector() && !nodes[args[0]].ty.is_vector() =>
            {
                nodes.raw(Op::Bitcast, ty, args)
            }
            InstructionData::Load { .. } => {
                return Ok([self.pure_load(inst, args[0])?].into_iter().collect());
            }
            data if args.is_empty() => {
                nodes.raw(Op::Like(*self.nullary.entry((data, ty)).or_insert(inst)), ty, args)
            }
            _ => nodes.raw(Op::Like(inst), ty, args),
        };
        if nodes[node].depth > MAX_DEPTH {
            return Err(TOO_COMPLEX.at(inst));
        }
        Ok([node].into_iter().collect())
    }

    /// A sum or difference, and whether it overflows, as comparisons that the guard understands.
    fn overflowing(&mut self, inst: Inst, opcode: Opcode, args: &[NodeId]) -> Lift<Args> {
        let nodes = &mut self.nodes;
        let (adds, signed) = match opcode {
            _ if !is_word(nodes[args[0]].ty) => return Err(UNSUPPORTED.at(inst)),
            Opcode::UaddOverflow | Opcode::UaddOverflowTrap => (true, false),
            Opcode::SaddOverflow => (true, true),
            Opcode::UsubOverflow => (false, false),
            Opcode::SsubOverflow => (false, true),
            _ => return Err(UNSUPPORTED.at(inst)),
        };
        let (a, b) = (args[0], args[1]);
        let result = nodes.binary(if adds { Opcode::Iadd } else { Opcode::Isub }, a, b);
        let cc = if adds { IntCC::SignedLessThan } else { IntCC::SignedGreaterThan };
        let mut overflows = nodes.icmp(if signed { cc } else { cc.unsigned() }, result, a);
        if signed {
            let zero = nodes.zero(nodes[b].ty);
            let negative = nodes.icmp(IntCC::SignedLessThan, b, zero);
            overflows = nodes.binary(Opcode::Bxor, overflows, negative);
        }
        if nodes[overflows].depth > MAX_DEPTH {
            return Err(TOO_COMPLEX.at(inst));
        }
        Ok([result, overflows].into_iter().collect())
    }
}
