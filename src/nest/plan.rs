//! The nest tier's stages, in order.

use super::check::{Subject, check, verify};
use super::depend::Scope;
use super::emit::Entry;
use super::form::nodes::Nodes;
use super::form::tree::Stmt;
use super::lift::{Lifted, UNCOUNTED, lift};
use super::lower::lower;
use super::print::Dump;
use super::profit::{self, NO_GAIN, Original};
use super::remarks::{Remark, remarks};
use super::schedule::{Context, Dice, Refusal, Schedule, schedule};
use super::tidy::{clean, merge_records, tidy};
use crate::analysis::flow::LoopId;
use crate::pass::Pass;
use crate::report::Note;
use crate::target::Vectors;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::Block;

/// With fewer iterations to go, a loop whose indices wrap is not worth another strip.
const MIN_LEFT: i64 = 24;

/// A nest that is ready to be emitted.
pub struct Plan {
    pub nodes: Nodes,
    pub body: Vec<Stmt>,
    pub entry: Entry,
    /// About how many instructions it adds.
    pub size: usize,
    /// The inner loops that should still run fast if the guard fails.
    pub retry: Vec<Block>,
    pub remarks: Vec<Remark>,
}

/// Why a nest has no plan.
pub enum Declined {
    /// It is better left for the second visit.
    ForNow,
    /// The reason, and what the schedule had to leave out, which is usually the cause.
    Refused(Note, Vec<Refusal>),
}

impl From<Note> for Declined {
    fn from(note: Note) -> Self {
        Declined::Refused(note, Vec::new())
    }
}

/// Decides everything about the nest under `root`, and changes nothing.
pub fn plan(unit: &Unit, root: LoopId, early: bool, dump: &mut Dump) -> Result<Plan, Declined> {
    let (options, target, dice) = (unit.options, unit.target, &Dice(unit.options.force.into()));
    let warm_up = || if options.forced() { dice.below(4) } else { options.search_warm_up };
    let Lifted { mut nodes, kernel, arrays, prelude, size, counted_by_evolution, ragged } =
        lift(unit, root, warm_up)?;
    let (scope, facts, room) = (Scope::new(&arrays), unit.effects.facts, *unit.growth);
    let has_buffer = unit.buffer.is_some();
    let context = Context { scope, options, target, facts, dice, room, ragged, has_buffer };

    let lifted = clean(&mut nodes, kernel);
    verify(unit, root, "lifted", &nodes, &lifted);
    dump.kernel("lifted", &nodes, &lifted);
    let original = Original::new(&nodes, &context, &lifted, &prelude)?;
    if early && original.may_fold() {
        return Err(Declined::ForNow);
    }
    let mut forms = tidy(&mut nodes, &context.scope, options, &lifted);
    if options.is_enabled(Pass::Vectorize) && target.vectors != Vectors::None {
        forms.extend(merge_records(&mut nodes, &forms[forms.len() - 1]));
    }
    for tidied in &forms {
        verify(unit, root, "tidied", &nodes, tidied);
        dump.dependences(&nodes, &context.scope, &lifted, tidied);
    }
    let mut schedule = schedule(&mut nodes, &context, forms);
    verify(unit, root, "reordered", &nodes, &schedule.ordered);
    dump.schedule(&nodes, &schedule, &original);
    let refusals = schedule.refusals.clone();
    let refused = |note| Declined::Refused(note, refusals.clone());
    if ragged && !schedule.is_staggered() {
        return Err(UNCOUNTED.note().into());
    }
    let is_scalar = original.check_gain(&schedule).map_err(refused)?;
    if early && is_scalar && original.may_become_regular(&schedule) {
        return Err(Declined::ForNow);
    }
    let lowered = |nodes: &mut Nodes, schedule: &Schedule| {
        lower(nodes, &context.scope, options, schedule.ordered.clone(), &schedule.lockstep)
    };
    let mut fast = lowered(&mut nodes, &schedule);
    // Addresses and their masks more than double it, and each assumption lengthens the guard.
    let instructions =
        profit::instructions(&nodes, &fast.body) * 5 / 2 + 3 * fast.assumptions.clauses().count();
    if !is_scalar && instructions > room && schedule.drop_unrolling() {
        fast = lowered(&mut nodes, &schedule);
    }
    dump.fast(&nodes, &fast.body);
    let remarks = remarks(options, lifted.root().header, &schedule, &fast)
        .ok_or_else(|| refused(NO_GAIN.with(100, 0)))?;
    let (guard, mut sizes) = original.guard(&mut nodes, &schedule, &fast).map_err(refused)?;
    sizes.extend(prelude.left.clone().filter(|_| !options.forced()).map(|left| (left, MIN_LEFT)));
    dump.guard(&nodes, &guard, &sizes);
    let kernels = [&lifted, &fast];
    let subject =
        Subject { unit, root, nodes: &nodes, kernels, guard: &guard, counted_by_evolution };
    dump.check(&nodes, check(&subject));

    let mut retry = original.loops_to_retry(&schedule, &fast);
    let few_rows = original.few_rows(&nodes, &schedule, &sizes);
    // If every fallback is to have fast inner loops, one copy of the original serves them all.
    let needs_copy = retry.is_empty() && prelude.warm_up == 0;
    if few_rows.is_some() {
        let rows = lifted.root().inner_loops().into_iter().filter(|lp| !lp.is_innermost());
        retry.extend(rows.map(|lp| lp.header));
    }
    let few_rows = few_rows.filter(|_| needs_copy);
    sizes.retain(|size| Some(size) != few_rows.as_ref());
    let copy_size = if prelude.warm_up > 0 || few_rows.is_some() { size } else { 0 };
    let size = guard.instructions() + profit::instructions(&nodes, &fast.body) + copy_size;
    let entry = Entry { prelude, sizes, guard, has_calls: fast.savings.interrupts > 0, few_rows };
    Ok(Plan { nodes, body: fast.body, entry, size, retry, remarks })
}
