//! Recognizing values that are the same in every iteration, and moving them to the preheader.

use super::unit::Unit;
use crate::analysis::flow::LoopId;
use crate::analysis::survey::is_cold;
use crate::ir::effects::Effect;
use crate::ir::{defining_inst, terminator};
use cranelift_codegen::ir::{Inst, Opcode, Value};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

/// The most instructions examined for one question. A checked Wasm address takes about a dozen.
const MAX_EXAMINED: usize = 64;

impl Unit<'_> {
    /// Whether `values` come from outside the loop, by way of pure instructions only.
    pub fn are_invariant(&self, id: LoopId, values: &[Value]) -> bool {
        self.are_invariant_given(id, values, |_| false)
    }

    /// The same, if the instructions that `leaves` accepts are going to leave the loop.
    pub fn are_invariant_given(
        &self,
        id: LoopId,
        values: &[Value],
        leaves: impl Fn(Inst) -> bool,
    ) -> bool {
        let mut pending = SmallVec::<[Value; 16]>::from_slice(values);
        let mut examined = 0;
        while let Some(value) = pending.pop() {
            if !self.flow.defines(self.func, id, value) {
                continue;
            }
            let Some(inst) = defining_inst(self.func, value) else { return false };
            examined += 1;
            match self.effects.of(self.func, inst) {
                Effect::Pure if examined <= MAX_EXAMINED && !self.must_be_charged(inst) => {
                    pending.extend_from_slice(self.func.dfg.inst_args(inst));
                }
                _ if leaves(inst) => {}
                _ => return false,
            }
        }
        true
    }

    /// Whether fuel is metered, and the pure `inst` takes too long to run where it is not paid for.
    pub fn must_be_charged(&self, inst: Inst) -> bool {
        use Opcode::*;
        let is_slow = |opcode| {
            matches!(opcode, Sqrt | Fdiv | Fmul | Fma | Ceil | Floor | Trunc | Nearest)
                || matches!(opcode, Udiv | Sdiv | Urem | Srem)
        };
        self.is_metered() && is_slow(self.func.dfg.insts[inst].opcode())
    }

    /// Whether the function pays for its work with fuel.
    pub fn is_metered(&self) -> bool {
        !self.effects.facts.fuel_checks.is_empty()
    }

    /// Whether the loop is innermost, and has only invariant addresses and described calls on invariants.
    pub fn is_stationary(&self, id: LoopId) -> bool {
        let mut accesses = 0;
        let is_stationary = |inst| match self.effects.of(self.func, inst) {
            Effect::Load(access) | Effect::Store(access) => {
                accesses += 1;
                self.are_invariant(id, &[access.address])
            }
            Effect::Call { .. } => {
                accesses += 1;
                self.are_invariant(id, self.func.dfg.inst_args(inst))
            }
            effect => matches!(effect, Effect::Pure | Effect::Branch),
        };
        self.flow.loops[id].height == 1
            && self.flow.insts(self.func, id).all(is_stationary)
            && accesses > 0
    }

    /// Moves `insts` and all that they use to the end of the preheader, in their present order.
    /// Returns what was moved.
    pub fn hoist(&mut self, id: LoopId, insts: impl IntoIterator<Item = Inst>) -> Vec<Inst> {
        let (func, flow) = (&mut *self.func, &*self.flow);
        let mut pending: Vec<Inst> = insts.into_iter().collect();
        let mut chosen = FxHashSet::default();
        while let Some(inst) = pending.pop() {
            let inside = func.layout.inst_block(inst).is_some_and(|b| flow.contains(id, b));
            if inside && chosen.insert(inst) {
                let args = func.dfg.inst_args(inst).iter();
                pending.extend(args.filter_map(|&arg| defining_inst(func, arg)));
            }
        }
        let moved: Vec<Inst> = flow.insts(func, id).filter(|inst| chosen.contains(inst)).collect();
        let jump = terminator(func, flow.entry(id).from);
        for &inst in &moved {
            func.layout.remove_inst(inst);
            func.layout.insert_inst(inst, jump);
        }
        moved
    }

    /// Makes invariant `values` available in the preheader.
    pub fn hoist_values(&mut self, id: LoopId, values: impl IntoIterator<Item = Value>) {
        let insts = values.into_iter().filter_map(|value| defining_inst(self.func, value));
        let insts: SmallVec<[Inst; 8]> = insts.collect();
        self.hoist(id, insts);
    }

    /// The loop's instructions outside cold blocks.
    pub fn warm_insts(&self, id: LoopId) -> impl Iterator<Item = Inst> {
        let (func, facts) = (&*self.func, self.effects.facts);
        let warm = self.flow.body(id).iter().filter(move |&&block| !is_cold(func, facts, block));
        warm.flat_map(|&block| func.layout.block_insts(block))
    }

    /// A call outside the loop's cold blocks. Its cost dwarfs small savings, and it spills what is
    /// kept in registers.
    pub fn warm_call(&self, id: LoopId) -> Option<Inst> {
        self.warm_insts(id).find(|&inst| self.func.dfg.insts[inst].opcode().is_call())
    }
}
