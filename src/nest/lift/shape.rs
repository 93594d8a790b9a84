//! What the control flow of a loop looks like, before any of it is lifted.

use crate::analysis::flow::{Flow, LoopId};
use crate::ir::edges::{Edge, successors};
use crate::ir::effects::{Effect, Effects};
use crate::ir::{defining_inst, terminator};
use cranelift_codegen::ir::{Block, Function, Opcode, Value};
use smallvec::SmallVec;

/// How many values one question may look at. Shared operands are looked at again.
pub const MAX_VISITS: u32 = 96;

#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub func: &'a Function,
    pub flow: &'a Flow,
    pub effects: &'a Effects<'a>,
}

impl Shape<'_> {
    pub fn opcode(self, block: Block) -> Opcode {
        self.func.dfg.insts[terminator(self.func, block)].opcode()
    }

    /// The operand of the `brif` that ends `block`.
    pub fn condition(self, block: Block) -> Value {
        self.func.dfg.inst_args(terminator(self.func, block))[0]
    }

    /// Whether `value` comes from before the loop, by way of a few pure instructions.
    pub fn is_invariant(self, id: LoopId, value: Value) -> bool {
        let mut pending = SmallVec::<[Value; 8]>::from_slice(&[value]);
        for _ in 0..MAX_VISITS {
            let Some(value) = pending.pop() else { return true };
            match defining_inst(self.func, value) {
                _ if !self.flow.defines(self.func, id, value) => {}
                Some(inst) if matches!(self.effects.of(self.func, inst), Effect::Pure) => {
                    pending.extend_from_slice(self.func.dfg.inst_args(inst));
                }
                _ => break,
            }
        }
        false
    }

    /// Whether nothing but pure instructions lies between `edge` and the loop's header.
    pub fn goes_straight_back(self, id: LoopId, mut edge: Edge) -> bool {
        loop {
            let block = edge.target(self.func);
            if block == self.flow.loops[id].header {
                return true;
            }
            let mut insts = self.func.layout.block_insts(block);
            let plain = insts.all(|inst| {
                matches!(self.effects.of(self.func, inst), Effect::Pure | Effect::Branch)
            });
            if !plain || self.opcode(block) != Opcode::Jump || self.flow.loop_of(block) != Some(id)
            {
                return false;
            }
            edge = Edge::only(block);
        }
    }

    /// Where the paths from the end of `branch` that stay in the loop meet, and for each arm
    /// whether it enters an inner loop before that.
    pub fn join(self, id: LoopId, branch: Block) -> (Block, [bool; 2]) {
        let header = self.flow.loops[id].header;
        let place = |block| if block == header { usize::MAX } else { self.flow.position(block) };
        let mut loops = [false; 2];
        // Each entry is a block, and the set of arms that reach it.
        let mut frontier = SmallVec::<[(Block, u8); 8]>::new();
        let mut from = (branch, None);
        loop {
            for (edge, target) in successors(self.func, from.0) {
                if self.flow.contains(id, target) && place(target) > self.flow.position(from.0) {
                    let arms = from.1.unwrap_or_else(|| 1 << edge.arm);
                    match frontier.iter_mut().find(|entry| entry.0 == target) {
                        Some(entry) => entry.1 |= arms,
                        None => frontier.push((target, arms)),
                    }
                }
            }
            frontier.sort_unstable_by_key(|entry| std::cmp::Reverse(place(entry.0)));
            let (block, arms) = frontier.pop().expect("every block of a loop reaches its header");
            if frontier.is_empty() {
                return (block, loops);
            }
            for (arm, has_loop) in loops.iter_mut().enumerate() {
                *has_loop |= arms >> arm & 1 == 1 && self.flow.loop_of(block) != Some(id);
            }
            from = (block, Some(arms));
        }
    }
}
