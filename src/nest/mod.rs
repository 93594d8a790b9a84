//! The nest tier: lift a counted nest, choose a schedule, and emit a fresh nest behind one guard.
//!
//! Nothing is edited in place. Each stage makes a new value, and [`plan`] lists them in order. What
//! a stage cannot prove it leaves to the guard. The original stays as the fallback, so a run that
//! traps, overlaps or wraps behaves exactly as before; if the guard is always true, the original goes.

// Each module uses only those before it, and a test checks that.
mod form;

mod prove;

mod depend;

mod lift;

mod tidy;

mod vector;

mod cost;

mod lower;

mod schedule;

mod profit;

mod remarks;

mod print;

mod check;

mod emit;

mod plan;

#[cfg(test)]
mod tests;

use crate::analysis::flow::LoopId;
use crate::pass::Pass;
use crate::report::reasons;
use crate::transform::unit::{Outcome, Unit};
use cranelift_codegen::ir::Block;
use plan::{Declined, Plan};

reasons! {
    NARROW_POINTERS "narrow-pointers" "the nest tier needs 64-bit pointers";
}

/// The transforms that are choices of the nest tier.
pub const PASSES: &[Pass] = &[
    Pass::Vectorize,
    Pass::Interchange,
    Pass::Distribute,
    Pass::Fuse,
    Pass::Tile,
    Pass::Jam,
    Pass::GuardChecks,
    Pass::GuardMemory,
    Pass::Interrupts,
    Pass::StrengthReduce,
    Pass::PartialUnroll,
    Pass::Reroll,
];

/// The first visit, which takes only the nests that the CFG tier's transforms would not improve.
pub fn run_early(unit: &mut Unit, id: LoopId) -> Outcome {
    run(unit, id, true)
}

/// The second visit, after unrolling, peeling and unswitching.
pub fn run_late(unit: &mut Unit, id: LoopId) -> Outcome {
    if unit.is_declined(id) { Outcome::nothing() } else { run(unit, id, false) }
}

fn run(unit: &mut Unit, id: LoopId, early: bool) -> Outcome {
    if unit.flow.body(id).iter().any(|&block| unit.history(block).finished) {
        return Outcome::nothing();
    }
    let info = &unit.flow.loops[id];
    let header = info.header;
    let preferred = (info.height > 1).then_some(&Pass::Interchange).into_iter().chain(PASSES);
    let pass =
        preferred.copied().find(|&pass| unit.options.is_enabled(pass)).unwrap_or(Pass::Vectorize);
    if unit.target.pointer.bits() != 64 {
        return Outcome::of(pass, Err(NARROW_POINTERS.note()));
    }
    let in_fallback =
        info.parent.is_some_and(|parent| unit.history(unit.flow.loops[parent].header).finished);
    let mut dump = print::Dump::new((unit.options.dump_nest != 0).then_some(unit.func));
    let (planned, dump) = (plan::plan(unit, id, early && !in_fallback, &mut dump), dump.finish());
    if planned.as_ref().is_ok_and(|plan| yields_to_pack(unit, id, plan)) {
        unit.decline(id);
        return Outcome::nothing();
    }
    let planned = planned.and_then(|plan| match unit.grow(plan.size) {
        Ok(()) => Ok(plan),
        Err(note) => Err(note.into()),
    });
    let mut outcome = Outcome::nothing();
    outcome.dump = dump.and_then(|text| match &planned {
        Ok(_) => Some(text),
        Err(Declined::Refused(note, _)) => Some(format!("{text}refused: {note}\n")),
        Err(Declined::ForNow) => None,
    });
    match planned {
        Ok(plan) => {
            for &(pass, header, result) in &plan.remarks {
                outcome.push_about(header, pass, result);
            }
            version(unit, id, plan, in_fallback);
        }
        Err(_) if in_fallback => {
            headers(unit, id).into_iter().for_each(|header| unit.mark_finished(header))
        }
        Err(Declined::ForNow) => {}
        Err(Declined::Refused(note, refusals)) => {
            unit.decline(id);
            if refusals.is_empty() {
                outcome.push_about(header, pass, Err(note));
            }
            refusals
                .into_iter()
                .for_each(|(pass, header, note)| outcome.push_about(header, pass, Err(note)));
        }
    }
    outcome
}

/// Whether the plan only tunes scalar code, in a loop that is better packed.
fn yields_to_pack(unit: &Unit, id: LoopId, plan: &Plan) -> bool {
    let reorders = [Pass::Vectorize, Pass::Interchange, Pass::Tile, Pass::Jam];
    let is_scalar =
        plan.remarks.iter().all(|remark| remark.2.is_err() || !reorders.contains(&remark.0));
    is_scalar && crate::pack::beats_scalar_copy(unit, id)
}

/// The headers of the loop and of those inside it.
fn headers(unit: &Unit, id: LoopId) -> Vec<Block> {
    unit.flow
        .body(id)
        .iter()
        .copied()
        .filter(|&block| unit.flow.headed_by(block).is_some())
        .collect()
}

/// Puts the fast nest in front of the original. Both are final, but for the loops directly inside
/// the original that are to get a fast copy of their own.
fn version(unit: &mut Unit, id: LoopId, mut plan: Plan, in_fallback: bool) {
    let mut originals = headers(unit, id);
    for (inner, _) in
        unit.flow.loops.iter().filter(|(_, inner)| inner.parent == Some(id) && !in_fallback)
    {
        let nest = headers(unit, inner);
        if nest.iter().any(|header| plan.retry.contains(header)) {
            originals.retain(|header| !nest.contains(header));
        }
    }
    let entry = match plan.entry.prelude.warm_up {
        0 => unit.flow.entry(id),
        iterations => emit::warm_up(unit, id, iterations),
    };
    let plain_copy = plan.entry.few_rows.is_some().then(|| {
        let copies = unit.clone_loop(id);
        originals.extend(headers(unit, id).into_iter().map(|header| copies.block(header)));
        copies.block(unit.flow.loops[id].header)
    });
    let Unit { effects, options, target, buffer, .. } = *unit;
    let setting = emit::Setting { effects, options, target, buffer };
    let fresh =
        emit::emit(unit.func, setting, &mut plan.nodes, &plan.body, entry, &plan.entry, plain_copy);
    originals.into_iter().chain(fresh).for_each(|header| unit.mark_finished(header));
}
