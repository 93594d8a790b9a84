//! The order of the transforms.

use crate::analysis::flow::LoopId;
use crate::pass::Pass;
use crate::transform::unit::{Outcome, Unit};
use crate::transform::unroll;

/// One visit of every loop in a unit.
pub struct Step {
    /// The step is skipped if all of these are off.
    pub passes: &'static [Pass],
    pub outer_first: bool,
    /// How often one loop may be rewritten in a row.
    pub repeats: u32,
    pub run: fn(&mut Unit, LoopId) -> Outcome,
}

pub const PIPELINE: &[Step] =
    &[Step { passes: &[Pass::Unroll], outer_first: false, repeats: 1, run: unroll::run }];
