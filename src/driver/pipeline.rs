//! The order of the transforms.

use crate::analysis::flow::LoopId;
use crate::nest;
use crate::pass::Pass;
use crate::transform::unit::{Outcome, Unit};
use crate::transform::{
    checks, delete, if_convert, indvars, licm, peel, promote, rotate, unroll, unswitch,
};

/// One visit of every loop in a unit.
pub struct Step {
    /// The step is skipped if all of these are off.
    pub passes: &'static [Pass],
    pub outer_first: bool,
    /// How often one loop may be rewritten in a row.
    pub repeats: u32,
    pub run: fn(&mut Unit, LoopId) -> Outcome,
}

pub const PIPELINE: &[Step] = &[
    // Counters that a front end keeps in stack slots must be parameters before anything counts.
    Step { passes: &[Pass::Promote], outer_first: true, repeats: 1, run: promote::slots },
    Step { passes: &[Pass::Delete], outer_first: false, repeats: 1, run: delete::run },
    Step { passes: &[Pass::Indvars], outer_first: false, repeats: 1, run: indvars::run_early },
    Step { passes: &[Pass::IfConvert], outer_first: false, repeats: 4, run: if_convert::invariant },
    // Unrolling and peeling would obscure a nest.
    Step { passes: nest::PASSES, outer_first: true, repeats: 1, run: nest::run_early },
    Step { passes: &[Pass::Unroll], outer_first: false, repeats: 1, run: unroll::run },
    // Unrolling has made the indices of stack arrays constant.
    Step { passes: &[Pass::Promote], outer_first: true, repeats: 1, run: promote::slots },
    Step { passes: &[Pass::Peel], outer_first: false, repeats: 1, run: peel::run },
    Step { passes: &[Pass::Unswitch], outer_first: true, repeats: 4, run: unswitch::run },
    // They also make some loops regular, and the fast copies of the rest must precede hoisting.
    Step { passes: nest::PASSES, outer_first: true, repeats: 1, run: nest::run_late },
    Step { passes: &[Pass::Checks], outer_first: false, repeats: 1, run: checks::run },
    // The body of a top-tested loop is not sure to run.
    Step { passes: &[Pass::Rotate], outer_first: false, repeats: 1, run: rotate::for_hoisting },
    Step { passes: &[Pass::Licm], outer_first: false, repeats: 2, run: licm::run },
    // Hoisted loads make more conditions invariant.
    Step { passes: &[Pass::Unswitch], outer_first: true, repeats: 4, run: unswitch::run },
    Step { passes: &[Pass::Promote], outer_first: false, repeats: 2, run: promote::run },
    Step { passes: &[Pass::IfConvert], outer_first: false, repeats: 3, run: if_convert::run },
    // Hoisting and promotion leave loops that only count.
    Step { passes: &[Pass::Delete], outer_first: false, repeats: 1, run: delete::run },
    Step { passes: &[Pass::Indvars], outer_first: false, repeats: 3, run: indvars::run },
    Step { passes: &[Pass::Rotate], outer_first: false, repeats: 1, run: rotate::run },
];

#[cfg(test)]
mod tests {
    use super::*;

    /// The first visit of one transform precedes the last of another, for this reason.
    const ORDERINGS: &[(Pass, Pass, &str)] = &[
        (Pass::Promote, Pass::Delete, "a counter in a stack slot has no evolution"),
        (Pass::Indvars, Pass::Vectorize, "a counter used after the loop would take a lane"),
        (Pass::Interchange, Pass::Unroll, "unrolling an inner loop obscures its nest"),
        (Pass::Interchange, Pass::Peel, "so does peeling"),
        (Pass::Unroll, Pass::Promote, "it makes the indices of stack arrays constant"),
        (Pass::Peel, Pass::Vectorize, "it removes the first iteration's branch"),
        (Pass::Unswitch, Pass::Vectorize, "it removes an invariant branch"),
        (Pass::Rotate, Pass::Licm, "the body of a top-tested loop is not sure to run"),
        (Pass::Licm, Pass::Unswitch, "a hoisted load makes its condition invariant"),
        (Pass::Licm, Pass::Promote, "a hoisted base makes an address invariant"),
        (Pass::Licm, Pass::Delete, "hoisting may leave a loop that only counts"),
    ];

    #[test]
    fn each_transform_precedes_those_that_need_it() {
        let runs = |pass| move |step: &Step| step.passes.contains(&pass);
        for &(first, second, reason) in ORDERINGS {
            let first = PIPELINE.iter().position(runs(first)).unwrap();
            assert!(PIPELINE[first + 1..].iter().any(runs(second)), "{reason}");
        }
        for &pass in Pass::ALL {
            assert!(PIPELINE.iter().any(runs(pass)), "{pass:?} never runs");
        }
    }
}
