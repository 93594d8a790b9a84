//! Keeps Cranelift from merging the accesses that a rewrite has brought together.
//!
//! ```text
//! v1 = load region0 v0   ; a peeled copy          sequence_point
//! loop:                                           v1 = load region0 v0
//!     v2 = load region0 v0                 =>     loop:
//!     brif v2, done, loop                             sequence_point
//!                                                     v2 = load region0 v0
//! ```
//!
//! Cranelift replaces a load by an earlier access to the same address, and deletes a store that is
//! overwritten, unless it sees a write or a call between the two. That is wrong for two kinds of
//! *fragile* access:
//!
//! - one to a shared region, which Cranelift does not know about;
//! - a load with no region, for which Cranelift ignores the stores that name one.
//!
//! A loop's back edge hides one iteration's access from the next, but any copy of the body undoes
//! that, as does hoisting a call. So a rewritten region gets a `sequence_point` before each fragile
//! access. That emits no code, and Cranelift moves no access across it. One at the entry and one at
//! each exit keep the region's accesses apart from those around it. Those get one each as well, since
//! a result that has become constant can show that two addresses are equal, or fold a branch between them.

use crate::analysis::accessible::describes_extent;
use crate::analysis::alias::Aliases;
use crate::analysis::flow::Flow;
use crate::facts::Facts;
use crate::ir::edges::successors;
use crate::ir::effects::{Effect, Effects};
use crate::ir::{defining_inst, series, terminator};
use crate::mutants::legal;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{Function, Inst, InstBuilder, InstructionData, Opcode};

/// Which kinds of fragile access a function has.
#[derive(Clone, Copy, Default)]
pub struct Fragile {
    /// Whether it has a shared access besides the loads of polls, and whether it has those.
    shared: bool,
    polled: bool,
    /// Whether it has both a load with no region and a store with one, outside private slots and
    /// inside them.
    mixed: [bool; 2],
}

enum Kind {
    Shared,
    LoadWithoutRegion { private: bool },
    StoreWithRegion { private: bool },
}

fn classify(func: &Function, effects: &Effects, aliases: &Aliases, inst: Inst) -> Option<Kind> {
    let (InstructionData::Load { .. } | InstructionData::Store { .. }) = func.dfg.insts[inst]
    else {
        return None;
    };
    let region = series::flags(func, inst)?.alias_region();
    let private = |address| aliases.private_slot(address).is_some();
    match (effects.of(func, inst), region) {
        (Effect::Opaque, _) => Some(Kind::Shared),
        // Only a call changes an extent's base or length, so merging their loads is right.
        (Effect::Load(access), None)
            if !access.flags.readonly()
                && !describes_extent(func, effects.facts, &aliases.locate(&access)) =>
        {
            Some(Kind::LoadWithoutRegion { private: private(access.address) })
        }
        (Effect::Store(access), Some(_)) => {
            Some(Kind::StoreWithRegion { private: private(access.address) })
        }
        _ => None,
    }
}

/// Whether `load` is compared at once, for a branch to a slow path that may call a poll's handler.
fn is_polled(func: &Function, facts: &Facts, load: Inst) -> bool {
    let calls_handler = |block| {
        func.layout.block_insts(block).any(|inst| {
            matches!(func.dfg.insts[inst], InstructionData::Call { func_ref, .. } if facts.polls.contains(&func_ref))
        })
    };
    let Some(block) = func.layout.inst_block(load).filter(|_| !facts.polls.is_empty()) else {
        return false;
    };
    let Some(test) = func.dfg.inst_args(terminator(func, block)).first() else { return false };
    let compares = |test| func.dfg.inst_args(test).first() == func.dfg.inst_results(load).first();
    let mut slow = successors(func, block)
        .take(1)
        .flat_map(|(_, slow)| successors(func, slow).take(1).map(|edge| edge.1).chain([slow]));
    defining_inst(func, *test).is_some_and(compares) && slow.any(calls_handler)
}

impl Fragile {
    /// Scans the whole function. `flow` is that of any region of it.
    pub fn find(func: &Function, flow: &Flow, effects: &Effects) -> Self {
        let aliases = Aliases::new(func, flow, effects);
        let (mut shared, mut polled, mut loads, mut stores) =
            (false, false, [false; 2], [false; 2]);
        for inst in func.layout.blocks().flat_map(|block| func.layout.block_insts(block)) {
            match classify(func, effects, &aliases, inst) {
                Some(Kind::Shared) if is_polled(func, effects.facts, inst) => polled = true,
                Some(Kind::Shared) => shared = true,
                Some(Kind::LoadWithoutRegion { private }) => loads[usize::from(private)] = true,
                Some(Kind::StoreWithRegion { private }) => stores[usize::from(private)] = true,
                None => {}
            }
        }
        Fragile { shared, polled, mixed: [0, 1].map(|at| loads[at] && stores[at]) }
    }

    /// Whether a call may be all that keeps two accesses apart. A poll has its handler's for that.
    pub fn relies_on_calls(self) -> bool {
        self.shared || self.mixed.contains(&true)
    }

    /// Puts barriers in the region that `flow` covers, whose exits have blocks of their own.
    pub fn protect(self, func: &mut Function, flow: &Flow, effects: &Effects) {
        if !self.polled && !self.relies_on_calls() {
            return;
        }
        let mut places = self.accesses(func, flow, effects);
        places.push(terminator(func, flow.blocks()[0]));
        for &block in flow.blocks() {
            if successors(func, block).any(|(_, target)| !flow.has(target)) {
                places.push(terminator(func, block));
            }
        }
        insert_before(func, places);
    }

    /// Puts barriers in the rest of a function that has changed. `flow` is scratch space.
    pub fn protect_rest(self, func: &mut Function, flow: &mut Flow, facts: &Facts) {
        let Some(entry) = func.layout.entry_block() else { return };
        if legal("barrier-outside", !self.relies_on_calls()) {
            return;
        }
        flow.compute(func, entry, |_| false);
        let mut places = self.accesses(func, flow, &Effects::new(func, facts));
        let is_barrier = |inst| func.dfg.insts[inst].opcode() == Opcode::SequencePoint;
        places.retain(|&inst| !func.layout.prev_inst(inst).is_some_and(is_barrier));
        insert_before(func, places);
    }

    /// The fragile accesses in the blocks of `flow`.
    fn accesses(self, func: &Function, flow: &Flow, effects: &Effects) -> Vec<Inst> {
        let aliases = Aliases::new(func, flow, effects);
        let is_fragile = |&inst: &Inst| match classify(func, effects, &aliases, inst) {
            Some(Kind::Shared) => !legal("barrier-shared", false),
            Some(Kind::LoadWithoutRegion { private }) => {
                !legal("barrier-no-region", !self.mixed[usize::from(private)])
            }
            _ => false,
        };
        let insts = flow.blocks().iter().flat_map(|&block| func.layout.block_insts(block));
        insts.filter(is_fragile).collect()
    }
}

fn insert_before(func: &mut Function, places: Vec<Inst>) {
    for inst in places {
        FuncCursor::new(func).at_inst(inst).ins().sequence_point();
    }
}
