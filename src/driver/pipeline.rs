//! The order of the transforms.

use crate::analysis::flow::LoopId;
use crate::nest;
use crate::pack;
use crate::pass::Pass;
use crate::transform::unit::{Outcome, Unit};
use crate::transform::{
    checks, delete, detach, disguised, dispatch, exits, flags, fma, if_convert, indvars, latch,
    licm, peel, promote, rotate, side_exits, thread, unroll, unswitch,
};

/// One visit of every loop in a unit.
pub struct Step {
    /// The step is skipped if all of these are off.
    pub passes: &'static [Pass],
    pub run: fn(&mut Unit, LoopId) -> Outcome,
    pub kind: Kind,
    pub outer_first: bool,
    /// How often one loop may be rewritten in a row.
    pub repeats: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Edits,
    /// Its rewrite is undone unless another follows.
    Prepares,
    /// It saves about a cycle, which in most loops of a program is not worth looking for.
    Polishes,
    /// It is offered even the loops that are finished.
    Lowers,
    /// It is offered only the loops that are passed over.
    Salvages,
    /// The nest tier, which takes far longer than the other steps.
    Schedules,
}

const fn step(passes: &'static [Pass], run: fn(&mut Unit, LoopId) -> Outcome) -> Step {
    Step { passes, run, kind: Kind::Edits, outer_first: false, repeats: 1 }
}

impl Step {
    const fn outer_first(self) -> Step {
        Step { outer_first: true, ..self }
    }

    const fn times(self, repeats: u32) -> Step {
        Step { repeats, ..self }
    }

    const fn kind(self, kind: Kind) -> Step {
        Step { kind, ..self }
    }
}

const SLOTS: Step = step(&[Pass::Promote], promote::slots).outer_first();
const THREAD: Step = step(&[Pass::Thread], thread::run).times(4);
const DELETE: Step = step(&[Pass::Delete], delete::run);
const UNSWITCH: Step = step(&[Pass::Unswitch], unswitch::run).outer_first().times(4);

/// Runs a transform only on a loop whose accesses all have invariant addresses.
macro_rules! if_stationary {
    ($run:path) => {
        |unit, id| if unit.is_stationary(id) { $run(unit, id) } else { Outcome::nothing() }
    };
}

pub const PIPELINE: &[Step] = &[
    // Counters that a front end keeps in stack slots must be parameters before anything counts.
    SLOTS,
    // State machines, iterators, flags and boxes hide counted loops.
    step(&[Pass::Thread], dispatch::run).outer_first(),
    THREAD,
    step(&[Pass::IfConvert], flags::run).times(4),
    step(&[Pass::Indvars], disguised::run).times(4),
    step(&[Pass::Checks], exits::run).times(2),
    step(&[Pass::Checks], side_exits::run).kind(Kind::Prepares),
    // A loop that only works on fixed cells may go altogether, which beats any copy of it.
    step(&[Pass::Rotate], if_stationary!(rotate::for_hoisting)).kind(Kind::Prepares),
    step(&[Pass::Licm], if_stationary!(licm::run)),
    step(&[Pass::Promote], if_stationary!(promote::run)),
    DELETE,
    step(&[Pass::Indvars], indvars::run_early),
    step(&[Pass::IfConvert], if_convert::invariant).times(4),
    // Unrolling and peeling would obscure a nest.
    step(nest::PASSES, nest::run_early).outer_first().kind(Kind::Schedules),
    step(&[Pass::Unroll], unroll::run),
    // Unrolling has made the indices of stack arrays constant.
    SLOTS,
    step(&[Pass::Peel], peel::run),
    step(&[Pass::Peel], peel::lookups::run),
    UNSWITCH,
    THREAD,
    // They also make some loops regular, and the fast copies of the rest must precede hoisting.
    step(nest::PASSES, nest::run_late).outer_first().kind(Kind::Schedules),
    step(&[Pass::Checks], checks::run),
    // The body of a top-tested loop is not sure to run.
    step(&[Pass::Rotate], rotate::for_hoisting).kind(Kind::Prepares),
    step(&[Pass::Licm], licm::run).times(2),
    // Hoisted loads make more conditions invariant.
    UNSWITCH,
    step(&[Pass::Promote], promote::run).times(2),
    THREAD,
    // Hoisting a base or promoting a counter makes yet more loops regular.
    step(nest::PASSES, |unit, id| match unit.history(unit.flow.loops[id].header).freed {
        true => nest::run_late(unit, id),
        false => Outcome::nothing(),
    })
    .kind(Kind::Schedules),
    step(&[Pass::IfConvert], if_convert::run).times(3),
    // Hoisting and promotion leave loops that only count.
    DELETE,
    step(&[Pass::Indvars], indvars::run).times(3).kind(Kind::Polishes),
    step(&[Pass::Rotate], rotate::run).kind(Kind::Polishes),
    step(&[Pass::Rotate], latch::run),
    step(&[Pass::Pack], pack::run),
    step(&[Pass::Pack], pack::run_on_remainder).kind(Kind::Salvages),
    step(&[Pass::Fma], fma::run).kind(Kind::Lowers),
    step(&[Pass::Promote], detach::run).kind(Kind::Lowers),
];

#[cfg(test)]
mod tests {
    use super::*;

    /// The first visit of one transform precedes the last of another, for this reason.
    const ORDERINGS: &[(Pass, Pass, &str)] = &[
        (Pass::Promote, Pass::Delete, "a counter in a stack slot has no evolution"),
        (Pass::Thread, Pass::Vectorize, "a flag hides a counted exit"),
        (Pass::Licm, Pass::GuardMemory, "a loop that can be deleted needs no fast copy"),
        (Pass::Indvars, Pass::Vectorize, "a counter used after the loop would take a lane"),
        (Pass::Interchange, Pass::Unroll, "unrolling an inner loop obscures its nest"),
        (Pass::Interchange, Pass::Peel, "so does peeling"),
        (Pass::Unroll, Pass::Promote, "it makes the indices of stack arrays constant"),
        (Pass::Peel, Pass::Vectorize, "it removes the first iteration's branch"),
        (Pass::Unswitch, Pass::Vectorize, "it removes an invariant branch"),
        (Pass::Rotate, Pass::Licm, "the body of a top-tested loop is not sure to run"),
        (Pass::Licm, Pass::Unswitch, "a hoisted load makes its condition invariant"),
        (Pass::Licm, Pass::Promote, "a hoisted base makes an address invariant"),
        (Pass::Vectorize, Pass::Pack, "a counted loop needs only one guard"),
        (Pass::Unroll, Pass::Pack, "it puts the statements of a short loop side by side"),
        (Pass::Licm, Pass::Delete, "hoisting may leave a loop that only counts"),
    ];

    #[test]
    fn each_transform_precedes_those_that_need_it() {
        let runs = |pass| move |step: &Step| step.passes.contains(&pass);
        for &(first, second, reason) in ORDERINGS {
            let first = PIPELINE.iter().position(runs(first)).unwrap();
            assert!(PIPELINE[first + 1..].iter().any(runs(second)), "{reason}");
        }
        // Inlining has an entry point of its own.
        for &pass in Pass::ALL.iter().filter(|&&pass| pass != Pass::Inline) {
            assert!(PIPELINE.iter().any(runs(pass)), "{pass:?} never runs");
        }
    }
}
