//! Keeps a memory cell in a block parameter while a loop runs.
//!
//! ```text
//! loop:                              x = *p
//!     x = *p                         loop(x):
//!     *p = x + a[i]          =>          x = x + a[i]
//!                                    *p = x
//! ```
//!
//! [`promotion`](crate::analysis::promotion) has the argument. If the stores may not move to the
//! exits they stay, which keeps memory exact and still takes the store and reload off the loop's
//! critical path.
//!
//! A call in a cold block, such as the one in a fuel check, does not stand in the way if the cell
//! can be loaded again after it.

mod cells;
mod rewrite;
mod stack;

use super::licm::{NOT_SURE, ORDER, overwritten_by};
use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::analysis::promotion::Evidence;
use crate::analysis::survey::{Lead, Op, Survey};
use crate::ir::edges::Edge;
use crate::ir::effects::{Access, Effect};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cells::Cell;
use cranelift_codegen::ir::{Block, Inst, Type, Value};
use smallvec::SmallVec;

/// More cells than this would be spilled again.
const MAX_MEMORY_CELLS: usize = 8;
/// Each call that makes a cell stale costs a load, and each exit a store.
const MAX_COPIES: usize = 8;

reasons! {
    PROMOTED "promoted" "kept {0} memory cells in registers";
    WRITTEN_THROUGH "loads-promoted" "kept {0} memory cells in registers; the stores to {1} stay, so that memory is exact wherever it can be seen";
}

/// How one cell is rewritten.
struct Promotion {
    ty: Type,
    /// The access whose address and flags the new ones take.
    model: Access,
    accesses: SmallVec<[Inst; 4]>,
    start: Start,
    stores: Stores,
    /// The instructions after which it is loaded again.
    reloads: SmallVec<[Inst; 2]>,
}

/// The value of a cell on entry.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Unused,
    Known(Value),
    Loaded,
}

/// What becomes of a cell's stores.
#[derive(Clone, Copy, PartialEq)]
enum Stores {
    Stay,
    AtExits,
    /// There are none, or nothing reads the cell after the loop.
    Dropped,
}

/// Promotes private stack slots only.
pub fn slots(unit: &mut Unit, id: LoopId) -> Outcome {
    if unit.func.sized_stack_slots.is_empty() {
        Outcome::nothing()
    } else {
        promote(unit, id, true)
    }
}

/// Promotes every cell that it can.
pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let func = &*unit.func;
    let opaque = |call| matches!(unit.effects.of(func, call), Effect::Opaque);
    if unit.warm_call(id).is_some_and(opaque) {
        return slots(unit, id);
    }
    let at_invariant_address = |inst| match unit.effects.of(func, inst) {
        Effect::Load(access) | Effect::Store(access) => unit.are_invariant(id, &[access.address]),
        _ => false,
    };
    if unit.flow.insts(func, id).any(at_invariant_address) {
        promote(unit, id, false)
    } else {
        Outcome::nothing()
    }
}

fn promote(unit: &mut Unit, id: LoopId, only_private: bool) -> Outcome {
    let exits: SmallVec<[(Edge, Block); 4]> = unit.flow.exits(unit.func, id).collect();
    let (promotions, refusal) = plan(unit, id, &exits, only_private);
    if promotions.is_empty() {
        return refusal.map_or_else(Outcome::nothing, |note| Outcome::of(Pass::Promote, Err(note)));
    }
    let count = |stores| promotions.iter().filter(|cell| cell.stores == stores).count();
    let reloads: usize = promotions.iter().map(|cell| cell.reloads.len()).sum();
    let result = unit.grow(count(Stores::AtExits) * exits.len() + reloads).map(|()| {
        rewrite::apply(unit, id, &exits, &promotions);
        unit.note_freed(id, promotions.iter().map(|cell| cell.ty));
        let reason = if count(Stores::Stay) == 0 { &PROMOTED } else { &WRITTEN_THROUGH };
        reason.with(promotions.len() as u64, count(Stores::Stay) as u64)
    });
    Outcome::of(Pass::Promote, result)
}

/// The cells to promote, and the first obstacle that another one met.
fn plan(
    unit: &Unit,
    id: LoopId,
    exits: &[(Edge, Block)],
    only_private: bool,
) -> (Vec<Promotion>, Option<Note>) {
    let survey = Survey::new(unit.func, unit.flow, unit.effects, id);
    let cells = cells::find(unit, id, &survey, only_private);
    let read_later = stack::read_after(unit, &survey.aliases, exits, &cells);
    let planner = Planner { unit, id, survey: &survey, exits };
    let (mut promotions, mut refusal, mut in_memory) = (Vec::new(), None, 0);
    for (index, cell) in cells.iter().enumerate() {
        let private = cell.location.private.is_some();
        if !private && in_memory == MAX_MEMORY_CELLS {
            continue;
        }
        match planner.plan(cell, read_later >> index & 1 == 1) {
            Ok(promotion) => {
                in_memory += usize::from(!private);
                promotions.push(promotion);
            }
            Err(note) => refusal = refusal.or(note),
        }
    }
    (promotions, refusal)
}

struct Planner<'a> {
    unit: &'a Unit<'a>,
    id: LoopId,
    survey: &'a Survey<'a>,
    exits: &'a [(Edge, Block)],
}

impl Planner<'_> {
    fn plan(&self, cell: &Cell, read_later: bool) -> Result<Promotion, Option<Note>> {
        let (unit, forced) = (self.unit, self.unit.options.forced());
        let private = cell.location.private.is_some();
        if !(private || forced) && cell.ops.iter().all(|op| op.cold) {
            return Err(None);
        }
        let is_written = cell.stores().next().is_some();
        let reloads = self.reloads(cell).map_err(|note| is_written.then_some(note))?;

        let stored_before = |block| cell.stores().any(|op| unit.flow.dominates(op.block, block));
        let stored_at_exits = self.exits.iter().all(|exit| stored_before(exit.0.from));
        // A store that may fault must do so in the loop. Writing the cell's own value back ahead of
        // the loop would not serve, because Cranelift deletes such a store.
        let safe_store =
            cell.stores().find(|op| op.accessible || (stored_at_exits && !op.may_trap));
        let readable = cell.ops.iter().copied().find(|op| op.accessible);
        let safe_load = readable.or_else(|| self.first_sure(cell));
        let evidence = Evidence {
            private,
            exclusive: false,
            readable: readable.is_some(),
            accessed_first: safe_load.is_some(),
            writable: safe_store.is_some(),
            stored_before_exits: stored_at_exits,
            unobserved: self.is_unobserved(cell),
        };
        let sinks = evidence.exit_store().is_some() && (private || self.exits.len() <= MAX_COPIES);
        let stores = match (is_written, sinks) {
            (true, false) => Stores::Stay,
            (true, true) if !legal("promote-slot-read-later", !read_later) => Stores::AtExits,
            _ => Stores::Dropped,
        };

        // A load is exposed if an iteration can reach it before any store.
        let exposed = cell.ops.iter().enumerate().filter(|&(index, op)| {
            let covers =
                |store: &&Op| store.may_write && unit.flow.dominates(store.block, op.block);
            !op.may_write && !cell.ops[..index].iter().any(covers)
        });
        let exposed: SmallVec<[&Op; 4]> = exposed.map(|(_, &op)| op).collect();
        // Cranelift forwards within an iteration, and plain invariant loads are hoisted elsewhere.
        let carries =
            (is_written || !reloads.is_empty()) && exposed.iter().any(|op| forced || !op.cold);
        let saves_stores = sinks && cell.stores().any(|op| forced || op.each_iteration);
        if !(carries || saves_stores || (private && (stores != Stores::Stay || cell.has_loads()))) {
            return Err(None);
        }

        let (start, model) = if exposed.is_empty() && (stores != Stores::AtExits || stored_at_exits)
        {
            (Start::Unused, safe_store.unwrap_or(cell.ops[0]))
        } else if evidence.may_load_first() {
            let known = stack::stored_before(unit, self.id, &self.survey.aliases, cell);
            (known.map_or(Start::Loaded, Start::Known), safe_load.unwrap_or(cell.ops[0]))
        } else {
            let reason = if cell.ops.iter().any(|op| op.sure) { &ORDER } else { &NOT_SURE };
            return Err(Some(reason.at(cell.ops[0].inst)));
        };
        let (Effect::Load(model) | Effect::Store(model)) = model.effect else {
            unreachable!("a cell holds only loads and stores")
        };
        let accesses = cell.ops.iter().map(|op| op.inst).collect();
        Ok(Promotion { ty: cell.ty, model, accesses, start, stores, reloads })
    }

    fn others(&self, cell: &Cell) -> impl Iterator<Item = &Op> {
        self.survey.ops.iter().filter(|op| !cell.has(op))
    }

    /// The cold instructions that may write the cell, if there are no other writers.
    fn reloads(&self, cell: &Cell) -> Result<SmallVec<[Inst; 2]>, Note> {
        let mut reloads = SmallVec::new();
        for writer in self.others(cell).filter(|op| self.survey.writes(op, cell.ops[0])) {
            let ends_block = self.unit.func.dfg.insts[writer.inst].opcode().is_terminator();
            // The call may have unmapped what an access before it found.
            let safe = legal("promote-reload-safe", cell.ops.iter().all(|op| op.accessible));
            if writer.cold && writer.is_call && !ends_block && safe && reloads.len() < MAX_COPIES {
                reloads.push(writer.inst);
            } else if !legal("promote-overwritten", false) {
                return Err(overwritten_by(writer));
            }
        }
        Ok(reloads)
    }

    /// Whether the cell's memory may be out of date until the loop is left.
    fn is_unobserved(&self, cell: &Cell) -> bool {
        let fatal = self.unit.effects.facts.faults_are_fatal;
        self.others(cell).all(|op| {
            let shows_memory = op.may_trap && !(fatal && op.location.is_some());
            let touches = self.survey.reads(op, cell.ops[0]) || self.survey.writes(op, cell.ops[0]);
            legal("promote-trap-sees-cell", !shows_memory || cell.location.private.is_some())
                && legal("promote-other-reader", !touches)
        })
    }

    /// The first access of the cell that could as well run before the loop. The cell's own
    /// accesses are no obstacle, since they would fault in the same way.
    fn first_sure(&self, cell: &Cell) -> Option<&Op> {
        let fatal = self.unit.effects.facts.faults_are_fatal;
        let mut lead = Lead::default();
        for op in &self.survey.ops {
            if !cell.has(op) {
                lead.pass(op);
            } else if op.sure && lead.admits(op, fatal) {
                return Some(op);
            }
        }
        None
    }
}
