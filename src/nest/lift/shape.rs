//! What the control flow of a loop looks like, before any of it is lifted.

use crate::analysis::flow::{Flow, LoopId};
use crate::ir::edges::{Edge, successors};
use crate::ir::effects::{Effect, Effects};
use crate::ir::{defining_inst, terminator};
use cranelift_codegen::ir::{Block, Function, Opcode, Value, ValueDef};
use smallvec::SmallVec;

/// How many instructions a counter's step, or its test, may be spread over.
pub const MAX_CHAIN: u32 = 10;

/// How many values one question may look at. Shared operands are looked at again.
const MAX_VISITS: u32 = 96;

/// The values added to a counter in one iteration, each with its sign.
pub type Steps = SmallVec<[(Value, i64); 2]>;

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

    /// What the back edge adds to the header's parameter `index`, if it only adds.
    pub fn steps(self, id: LoopId, index: usize) -> Option<Steps> {
        Tracer { shape: self, id, visits: MAX_VISITS }.steps(index)
    }

    /// Whether the back edge passes the header's parameter `index` a function of the counters.
    pub fn trails(self, id: LoopId, index: usize) -> bool {
        self.flow.back_edge(id).value(self.func, index).is_some_and(|next| self.counts(id, next))
    }

    /// Whether `value` is a function of the loop's counters, and of nothing else that varies.
    fn counts(self, id: LoopId, value: Value) -> bool {
        let mut tracer = Tracer { shape: self, id, visits: MAX_VISITS };
        tracer.inputs(value, MAX_CHAIN + 2) == Some(Inputs::Counters)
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

    /// The exit that compares a counter with a bound in every iteration. A latch's is preferred.
    pub fn counted_exit(self, id: LoopId) -> Option<Edge> {
        let mut block = self.flow.back_edge(id).from;
        loop {
            if self.flow.loop_of(block) == Some(id) && self.opcode(block) == Opcode::Brif {
                let exit =
                    successors(self.func, block).find(|edge| !self.flow.contains(id, edge.1));
                if let Some((edge, target)) = exit
                    && !self.is_failure(target)
                    && self.counts(id, self.condition(block))
                {
                    return Some(edge);
                }
            }
            block = self.flow.idom(block).filter(|&above| self.flow.contains(id, above))?;
        }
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

    /// Whether a branch to `block` reports a failed check: it is cold, or soon traps.
    pub fn is_failure(self, mut block: Block) -> bool {
        for _ in 0..4 {
            match self.opcode(block) {
                _ if self.func.layout.is_cold(block) => return true,
                Opcode::Trap => return true,
                Opcode::Jump => block = Edge::only(block).target(self.func),
                _ => break,
            }
        }
        false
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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Inputs {
    Fixed,
    Counters,
}

/// Follows the values of one loop back to their inputs.
struct Tracer<'a> {
    shape: Shape<'a>,
    id: LoopId,
    visits: u32,
}

impl Tracer<'_> {
    fn steps(&mut self, index: usize) -> Option<Steps> {
        let Shape { func, flow, .. } = self.shape;
        let param = func.dfg.block_params(flow.loops[self.id].header)[index];
        self.steps_from(param, flow.back_edge(self.id).value(func, index)?, MAX_CHAIN)
    }

    fn steps_from(&mut self, param: Value, value: Value, depth: u32) -> Option<Steps> {
        let Shape { func, flow, .. } = self.shape;
        if value == param {
            return Some(Steps::new());
        }
        let ValueDef::Result(inst, 0) = func.dfg.value_def(value) else { return None };
        let sign = match func.dfg.insts[inst].opcode() {
            _ if depth == 0 || !flow.defines(func, self.id, value) => return None,
            Opcode::Iadd
            | Opcode::UaddOverflowTrap
            | Opcode::UaddOverflow
            | Opcode::SaddOverflow => 1,
            Opcode::Isub | Opcode::UsubOverflow | Opcode::SsubOverflow => -1,
            _ => return None,
        };
        let args = func.dfg.inst_args(inst);
        let orders = [(args[0], args[1]), (args[1], args[0])];
        orders[..if sign == 1 { 2 } else { 1 }].iter().find_map(|&(chain, step)| {
            (self.inputs(step, 4)? == Inputs::Fixed).then_some(())?;
            let mut steps = self.steps_from(param, chain, depth - 1)?;
            steps.push((step, sign));
            Some(steps)
        })
    }

    /// What `value` depends on inside the loop, or `None` if on more than the loop's parameters.
    fn inputs(&mut self, value: Value, depth: u32) -> Option<Inputs> {
        let Shape { func, flow, effects } = self.shape;
        self.visits = self.visits.checked_sub(1)?;
        if !flow.defines(func, self.id, value) {
            return Some(Inputs::Fixed);
        }
        let Some(inst) = defining_inst(func, value) else {
            let ValueDef::Param(block, index) = func.dfg.value_def(value) else { return None };
            // A step is asked about with a small depth, and never has to look into a parameter.
            let counts =
                block == flow.loops[self.id].header && depth > 4 && self.steps(index).is_some();
            return counts.then_some(Inputs::Counters);
        };
        let inputs = func.dfg.inst_args(inst).iter().try_fold(Inputs::Fixed, |so_far, &arg| {
            Some(so_far.max(self.inputs(arg, depth.checked_sub(1)?)?))
        })?;
        match effects.of(func, inst) {
            Effect::Load(_) => (inputs == Inputs::Fixed).then_some(inputs),
            Effect::Pure | Effect::Check => Some(inputs),
            _ => None,
        }
    }
}
