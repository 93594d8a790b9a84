//! The unit of work: a region that holds one nest, and what a transform needs to edit it.
//!
//! The region is entered through one block and left by edges to its *stops*. No value defined in it
//! is used outside except through those edges, so a transform and the analyses after it never look
//! at the rest of the function.

use super::barriers::Fragile;
use super::{canonical, lcssa, simplify};
use crate::analysis::flow::{Flow, LoopId};
use crate::analysis::scev::{Condition, Scev};
use crate::facts::LoopHint;
use crate::ir::clone::{Copies, clone_blocks};
use crate::ir::effects::Effects;
use crate::ir::fold::is_word;
use crate::machine::Price;
use crate::options::Options;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use crate::target::Target;
use cranelift_codegen::ir::types::INVALID;
use cranelift_codegen::ir::{Block, Function, Inst, StackSlot, Type, Value};
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::cell::OnceCell;

/// Analyses of a nest cost more than linearly in its height, and no schedule spans more loops.
pub const MAX_HEIGHT: u32 = 8;
/// Each rewrite analyses its whole nest again.
pub const MAX_LOOPS: u32 = 48;

reasons! {
    pub GROWTH "growth-budget" "it would add {0} instructions, and the function may grow by {1} more",
        hint Growth | Numeric | Profile;
}

/// Whose decision it is, whether it was applied, why, and the header of the inner loop that it is
/// about, if not the one offered.
pub type Decision = (Pass, bool, Note, Option<Block>);

/// What a transform says of one loop.
#[derive(Default)]
pub struct Outcome {
    /// The function must be unchanged unless one of these was applied.
    pub notes: SmallVec<[Decision; 2]>,
    /// The stages of the nest as text, under the `dump-nest` option.
    pub dump: Option<String>,
}

impl Outcome {
    /// The loop has nothing to do with this transform, and needs no remark.
    pub fn nothing() -> Self {
        Outcome::default()
    }

    /// A rewrite if `Ok`, and a refusal if `Err`.
    pub fn of(pass: Pass, result: Result<Note, Note>) -> Self {
        let mut outcome = Outcome::default();
        outcome.push(pass, result);
        outcome
    }

    pub fn push(&mut self, pass: Pass, result: Result<Note, Note>) {
        let (Ok(note) | Err(note)) = result;
        self.notes.push((pass, result.is_ok(), note, None));
    }

    pub fn push_about(&mut self, header: Block, pass: Pass, result: Result<Note, Note>) {
        let (Ok(note) | Err(note)) = result;
        self.notes.push((pass, result.is_ok(), note, Some(header)));
    }
}

/// Allocations that outlive a unit.
#[derive(Default)]
pub struct Scratch {
    flow: Flow,
    live: SecondaryMap<Value, bool>,
}

/// What is remembered about a block across rewrites, and handed down to its copies.
#[derive(Clone, Copy)]
pub struct History {
    /// The header of the input loop that the block came from.
    pub origin: Block,
    /// Set on a header whose loop is final: a tuned copy, or the fallback behind a guard.
    pub finished: bool,
    /// The size that the loop had when the nest tier refused it.
    pub declined_at: Option<usize>,
    /// Whether loads that its addresses or its test may depend on have left the loop.
    pub freed: bool,
}

impl History {
    fn of(origin: Block) -> Self {
        History { origin, finished: false, declined_at: None, freed: false }
    }
}

/// A region being optimized. Between transforms its loops are canonical and in LCSSA form, it has
/// no aliases, dead code or trivial parameters but LCSSA's, and `flow` is current.
pub struct Unit<'a> {
    pub func: &'a mut Function,
    pub flow: &'a mut Flow,
    pub effects: &'a Effects<'a>,
    pub options: &'a Options,
    pub target: &'a Target,
    /// See [`Setting::buffer`].
    pub buffer: Option<&'a OnceCell<StackSlot>>,
    /// How many instructions the function may still gain.
    pub growth: &'a mut usize,
    /// See [`Region::above`].
    pub above: Option<Block>,
    /// See [`Region::named`].
    pub named: &'a [(Value, Value)],
    live: &'a mut SecondaryMap<Value, bool>,
    entry: Block,
    stops: &'a [Block],
    conditions: &'a [Condition],
    history: FxHashMap<Block, History>,
    root: Block,
    /// Blocks from this number on were made after `flow` was computed.
    blocks_seen: usize,
}

/// Where a unit lies in its function.
pub struct Region {
    /// A block outside the nest, whose `jump` enters it.
    pub entry: Block,
    /// The one block that leads to `entry`, if there is one and no other region owns it.
    pub above: Option<Block>,
    pub header: Block,
    /// The targets of the nest's exits, sorted.
    pub stops: SmallVec<[Block; 4]>,
    /// Conditions that hold whenever the region is entered.
    pub conditions: SmallVec<[Condition; 4]>,
    /// The values that extents name and that are defined before the region, outside any other,
    /// each with what it is an alias of.
    pub named: Vec<(Value, Value)>,
}

/// What stays the same for every unit of a function.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub effects: &'a Effects<'a>,
    pub options: &'a Options,
    pub target: &'a Target,
    /// The stack slot that all nests share for packed operands, unless the frame must stay small.
    pub buffer: Option<&'a OnceCell<StackSlot>>,
}

impl<'a> Unit<'a> {
    pub fn new(
        func: &'a mut Function,
        region: &'a Region,
        setting: Setting<'a>,
        scratch: &'a mut Scratch,
        growth: &'a mut usize,
    ) -> Self {
        let Setting { effects, options, target, buffer } = setting;
        let Scratch { flow, live } = scratch;
        let (entry, stops) = (region.entry, &region.stops[..]);
        flow.compute(func, entry, |block| stops.binary_search(&block).is_ok());
        let history = flow.blocks().iter().filter_map(|&block| {
            let origin = flow.loops[flow.loop_of(block)?].header;
            Some((block, History::of(origin)))
        });
        let (history, root, blocks_seen) =
            (history.collect(), region.header, func.dfg.num_blocks());
        let mut unit = Unit {
            func,
            flow,
            effects,
            options,
            target,
            buffer,
            growth,
            above: region.above,
            named: &region.named,
            live,
            entry,
            stops,
            conditions: &region.conditions,
            history,
            root,
            blocks_seen,
        };
        unit.simplify();
        unit.canonicalize();
        unit
    }

    /// Restores the invariants after a rewrite.
    pub fn normalize(&mut self) {
        self.analyze();
        self.simplify();
        self.canonicalize();
    }

    /// Drops the scaffolding of canonical form, and adds barriers. `fragile` is worked out once for
    /// each function.
    pub fn finish(mut self, fragile: &mut Option<Fragile>) {
        self.simplify();
        let fragile =
            fragile.get_or_insert_with(|| Fragile::find(self.func, self.flow, self.effects));
        fragile.protect(self.func, self.flow, self.effects);
        simplify::bypass_empty_blocks(self.func, self.flow);
        self.analyze();
    }

    /// Computes `flow` again, and deletes the blocks that are no longer reached.
    fn analyze(&mut self) {
        let made =
            (self.blocks_seen..self.func.dfg.num_blocks()).map(|n| Block::from_u32(n as u32));
        let known: SmallVec<[Block; 32]> = self.flow.blocks().iter().copied().chain(made).collect();
        self.blocks_seen = self.func.dfg.num_blocks();
        let stops = self.stops;
        self.flow.compute(self.func, self.entry, |block| stops.binary_search(&block).is_ok());
        for block in known {
            if !self.flow.has(block) && self.func.layout.is_block_inserted(block) {
                self.func.layout.remove_block_and_insts(block);
            }
        }
    }

    fn simplify(&mut self) {
        // Each round that folds a branch may make more parameters trivial. A long chain of those is
        // left for Cranelift, to keep this linear.
        const MAX_FOLDING_ROUNDS: usize = 8;
        let mut rounds = 0;
        loop {
            simplify::remove_trivial_params(self.func, self.flow);
            rounds += 1;
            let branches = rounds < MAX_FOLDING_ROUNDS;
            if !simplify::fold(self.func, self.flow, branches) {
                break;
            }
            self.analyze();
        }
        simplify::remove_dead_code(self.func, self.flow, self.effects, self.live);
        if simplify::merge_blocks(self.func, self.flow) {
            self.analyze();
        }
    }

    fn canonicalize(&mut self) {
        if canonical::insert_blocks(self.func, self.flow) {
            self.analyze();
        }
        let flow = &*self.flow;
        lcssa::close(self.func, flow, |block| flow.loop_of(block));
    }

    /// Scalar evolution of the region as it is now. It is computed as it is asked.
    pub fn scev(&self) -> Scev<'_> {
        Scev::new(self.func, self.flow, self.conditions)
    }

    /// The number of instructions in the loop.
    pub fn size(&self, id: LoopId) -> usize {
        self.flow.insts(self.func, id).count()
    }

    /// What Cranelift makes of `inst`. A vector operation is priced as a scalar one.
    pub fn price(&self, inst: Inst) -> Price {
        let dfg = &self.func.dfg;
        let type_of = |values: &[Value]| values.first().map_or(INVALID, |&v| dfg.value_type(v));
        let (from, ty) = (type_of(dfg.inst_args(inst)), type_of(dfg.inst_results(inst)));
        self.target.machine.scalar(dfg.insts[inst].opcode(), from, ty)
    }

    /// What a profile says of the input loop that this one is, or is a copy of.
    pub fn hint(&self, id: LoopId) -> Option<LoopHint> {
        let origin = self.history(self.flow.loops[id].header).origin;
        self.effects.facts.loop_hints.get(&origin).copied()
    }

    /// Takes `insts` from the growth budget, or refuses. Call it last, once the rewrite is certain.
    pub fn grow(&mut self, insts: usize) -> Result<(), Note> {
        let left = self.growth.checked_sub(insts);
        *self.growth = left.ok_or_else(|| GROWTH.with(insts as u64, *self.growth as u64))?;
        Ok(())
    }

    /// Copies the loop's blocks, with their history. The copy has its own back edge, leaves through
    /// the original's exit blocks, and is not entered yet.
    pub fn clone_loop(&mut self, id: LoopId) -> Copies {
        self.clone_part(id, &SmallVec::<[Block; 16]>::from_slice(self.flow.body(id)))
    }

    /// Like [`clone_loop`](Unit::clone_loop), for some of the loop's blocks, in the body's order.
    pub fn clone_part(&mut self, id: LoopId, blocks: &[Block]) -> Copies {
        let copies = clone_blocks(self.func, blocks, self.flow.loops[id].header);
        for &block in blocks {
            self.history.insert(copies.block(block), self.history(block));
        }
        copies
    }

    pub fn history(&self, block: Block) -> History {
        self.history.get(&block).copied().unwrap_or(History::of(self.root))
    }

    /// Gives a new block the history of the one that it stands in for.
    pub fn inherit(&mut self, new: Block, old: Block) {
        self.history.insert(new, self.history(old));
    }

    /// Notes that the nest tier refused the loop, so that it looks again only after a change.
    pub fn decline(&mut self, id: LoopId) {
        let header = self.flow.loops[id].header;
        self.history
            .insert(header, History { declined_at: Some(self.size(id)), ..self.history(header) });
    }

    pub fn is_declined(&self, id: LoopId) -> bool {
        self.history(self.flow.loops[id].header)
            .declined_at
            .is_some_and(|size| size == self.size(id))
    }

    /// Notes that loads of these types have left the loop. Only a word can be a base or a bound, and
    /// the nest tier finds those in extents by itself.
    pub fn note_freed(&mut self, id: LoopId, mut types: impl Iterator<Item = Type>) {
        let header = self.flow.loops[id].header;
        if self.effects.facts.extents.is_empty() && types.any(is_word) {
            self.history.insert(header, History { freed: true, ..self.history(header) });
        }
    }

    /// Keeps later transforms off the loop that `header` heads.
    pub fn mark_finished(&mut self, header: Block) {
        self.history.insert(header, History { finished: true, ..self.history(header) });
    }
}
