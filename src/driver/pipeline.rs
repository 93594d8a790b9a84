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
