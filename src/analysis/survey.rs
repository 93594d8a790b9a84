//! What one iteration of a loop does besides computing, in order, and what may move ahead of what.

use super::accessible::{describes_extent, is_accessible};
use super::alias::{Aliases, Location};
use super::flow::{Flow, LoopId};
use crate::facts::{Callee, Facts};
use crate::ir::edges::successors;
use crate::ir::effects::{Effect, Effects};
use crate::ir::flags::is_plain_load;
use crate::mutants::legal;
use cranelift_codegen::ir::{Block, Function, Inst, InstructionData, Opcode, TrapCode};

/// An instruction that is not pure.
pub struct Op {
    pub inst: Inst,
    pub block: Block,
    pub effect: Effect,
    /// For a load or a store.
    pub location: Option<Location>,
    /// Whether it is an access that cannot fault, wherever it is placed.
    pub accessible: bool,
    /// Whether every iteration that completes has run it.
    pub each_iteration: bool,
    /// Whether entering the loop reaches it, unless something before it traps.
    pub sure: bool,
    pub cold: bool,
    pub may_trap: bool,
    pub may_write: bool,
    /// The code of its trap, if there is just one.
    pub code: Option<TrapCode>,
    /// Whether it loads a word that only calls change.
    steady: bool,
    pub is_call: bool,
}

impl Op {
    /// Whether it is an access to a private stack slot.
    pub fn is_private(&self) -> bool {
        self.location.as_ref().is_some_and(|location| location.private.is_some())
    }
}

/// A loop's [`Op`]s, each after those that can precede it in an iteration.
pub struct Survey<'a> {
    pub aliases: Aliases<'a>,
    pub ops: Vec<Op>,
}

impl<'a> Survey<'a> {
    pub fn new(func: &'a Function, flow: &Flow, effects: &'a Effects<'a>, id: LoopId) -> Self {
        let aliases = Aliases::new(func, flow, effects);
        let latch = flow.back_edge(id).from;
        let mut ops = Vec::new();
        let mut may_have_left = false;
        for &block in flow.body(id) {
            // An inner loop may never end.
            may_have_left |= !legal("survey-inner-loop", flow.loop_of(block) == Some(id));
            let each_iteration = flow.dominates(block, latch);
            let sure = legal("survey-conditional", each_iteration) && !may_have_left;
            let cold = is_cold(func, effects.facts, block);
            for inst in func.layout.block_insts(block) {
                let effect = effects.of(func, inst);
                let location = match &effect {
                    Effect::Pure => continue,
                    Effect::Load(access) | Effect::Store(access) => Some(aliases.locate(access)),
                    _ => None,
                };
                let data = &func.dfg.insts[inst];
                let plain_load = is_plain_load(func, inst);
                let (facts, place) = (effects.facts, location.as_ref());
                let steady = plain_load && place.is_some_and(|l| describes_extent(func, facts, l));
                let accessible = steady || place.is_some_and(|l| is_accessible(func, facts, l));
                let code = trap_code(func, inst);
                ops.push(Op {
                    inst,
                    block,
                    effect,
                    location,
                    accessible,
                    each_iteration,
                    sure,
                    cold,
                    // A plain load of shared memory must stay, but it orders no other access.
                    may_trap: !accessible
                        && if plain_load { code.is_some() } else { effect.may_trap() },
                    may_write: !plain_load && effect.may_write(),
                    code,
                    steady,
                    is_call: data.opcode().is_call(),
                });
            }
            let stays = successors(func, block).all(|(_, target)| flow.contains(id, target));
            may_have_left |= !legal("survey-exit", stays);
        }
        Survey { aliases, ops }
    }

    /// Whether `writer` may change what `target` reads or writes. `target`'s address is invariant.
    pub fn writes(&self, writer: &Op, target: &Op) -> bool {
        writer.may_write && (writer.is_call || !target.steady) && self.meet(writer, target)
    }

    /// Whether `reader` may see what `target` writes. `target`'s address is invariant.
    pub fn reads(&self, reader: &Op, target: &Op) -> bool {
        use Effect::{Call, Fence, Load, Opaque};
        matches!(reader.effect, Load(_) | Fence | Opaque | Call { behaviour: Callee::ReadOnly, .. })
            && !reader.steady
            && self.meet(reader, target)
    }

    fn meet(&self, a: &Op, b: &Op) -> bool {
        match (&a.location, &b.location) {
            (Some(a), Some(b)) => self.aliases.may_alias(a, b),
            (Some(one), None) | (None, Some(one)) => one.private.is_none() && !one.flags.readonly(),
            (None, None) => true,
        }
    }
}

/// Whether `block` seldom runs: it is marked cold, or it is the slow path of a fuel check or a poll.
pub fn is_cold(func: &Function, facts: &Facts, block: Block) -> bool {
    let handlers = || facts.fuel_checks.iter().chain(&facts.polls);
    let interrupts = |inst| match func.dfg.insts[inst] {
        InstructionData::Call { func_ref, .. } => handlers().any(|&handler| handler == func_ref),
        _ => false,
    };
    func.layout.is_cold(block)
        || (handlers().next().is_some() && func.layout.block_insts(block).any(interrupts))
}

fn trap_code(func: &Function, inst: Inst) -> Option<TrapCode> {
    match func.dfg.insts[inst] {
        InstructionData::CondTrap { code, .. }
        | InstructionData::IntAddTrap { opcode: Opcode::UaddOverflowTrap, code, .. } => Some(code),
        InstructionData::Binary { opcode: Opcode::Udiv | Opcode::Urem | Opcode::Srem, .. } => {
            Some(TrapCode::INTEGER_DIVISION_BY_ZERO)
        }
        InstructionData::Load { flags, .. } | InstructionData::Store { flags, .. } => {
            func.dfg.mem_flags[flags].trap_code()
        }
        _ => None,
    }
}

/// What stays in the loop ahead of some point of its first iteration.
#[derive(Clone, Copy, Default)]
pub struct Lead {
    /// A write that would be seen after a trap, or a shared load, which a trap may not skip.
    writes: bool,
    /// A load or store that may fault.
    faults: bool,
    /// Any other way to trap or not to return.
    checks: bool,
    /// The one code of all those traps.
    code: Option<TrapCode>,
}

impl Lead {
    /// Adds an operation that stays.
    pub fn pass(&mut self, op: &Op) {
        self.writes |= op.may_write && !op.is_private() || matches!(op.effect, Effect::Opaque);
        if op.may_trap {
            self.code = op.code.filter(|&code| self.traps_only_with(Some(code)));
            self.faults |= op.location.is_some();
            self.checks |= op.location.is_none();
        }
    }

    fn cannot_trap(&self) -> bool {
        !self.faults && !self.checks
    }

    fn traps_only_with(&self, code: Option<TrapCode>) -> bool {
        self.cannot_trap() || (code.is_some() && legal("lead-same-code", self.code == code))
    }

    /// Whether nothing has happened yet that could be observed.
    pub fn is_clear(&self) -> bool {
        legal("lead-writes", !self.writes) && legal("lead-traps", self.cannot_trap())
    }

    /// Whether running `op` ahead of all this gives the same trap, and the same memory after it.
    /// Whether the two touch the same bytes is another question.
    pub fn admits(&self, op: &Op, faults_are_fatal: bool) -> bool {
        let unwritten = legal("lead-written-before-trap", !self.writes);
        // A check may be all that keeps an address inside a sandbox.
        let unchecked = legal("lead-access-behind-check", !self.checks);
        match op.effect {
            Effect::Load(_) if op.may_trap => {
                unchecked && (faults_are_fatal || (unwritten && self.traps_only_with(op.code)))
            }
            Effect::Store(_) if op.may_trap => unchecked && (faults_are_fatal || self.is_clear()),
            Effect::Store(_) if op.accessible && faults_are_fatal => unchecked,
            Effect::Check => unwritten && self.traps_only_with(op.code),
            _ if op.may_trap => self.is_clear(),
            // `notrap` may hold only because an earlier instruction did not trap.
            _ => legal("lead-notrap-behind-trap", self.cannot_trap()),
        }
    }
}
