//! Cache tiling.
//!
//! ```text
//! for i { for j { t[j][i] = a[i][j] } }   =>   for J by 16 { for i { for j in J..J+16 { ... } } }
//! ```
//!
//! The inner loops of a perfect band are cut into strips, and the loops over the strips go outside
//! the band. That is legal if no dependence goes backward in any loop of the band. The cache model
//! picks the lengths. A short loop makes one strip, so small sizes pay only for the outer tests.

use super::order::TRIANGULAR;
use super::{Context, Draft, Refusal};
use crate::mutants::waived;
use crate::nest::cost::best_tile;
use crate::nest::depend::{Graph, Scope, nothing_pinned};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::Nodes;
use crate::nest::form::tree::{Loop, assigned};
use crate::nest::lower::{Action, Step};
use crate::pass::Pass;
use crate::report::Note;

/// The draft with each band tiled that would miss the cache less, if there is one.
pub(super) fn tile(
    nodes: &mut Nodes,
    context: &Context,
    original: &Draft,
    refusals: &mut Vec<Refusal>,
) -> Option<Draft> {
    let (mut steps, dice) = (Vec::<Step>::new(), context.dice);
    for counter in original.counters() {
        let (lp, scope) = original.find(nodes, context, counter)?;
        let band = lp.band();
        let last = band[band.len() - 1];
        let tiled = band.iter().any(|lp| steps.iter().any(|step| step.counter == lp.counter));
        if tiled
            || !(2..=3).contains(&band.len())
            || !last.is_innermost()
            || !assigned(&last.body).is_empty()
        {
            continue;
        }
        let strips = match context.options.forced() {
            true => {
                (dice.below(4) == 0).then(|| [Some(1 << dice.below(3)), Some(2 << dice.below(3))])
            }
            false => best_tile(nodes, context.target.machine, &band),
        };
        let Some(strips) = strips else { continue };
        match fully_permutable(nodes, &scope, &band) {
            Ok(assumed) => steps.push(Step::new(lp, Action::Tile(strips), assumed)),
            Err(note) => refusals.push((Pass::Tile, lp.header, note)),
        }
    }
    (!steps.is_empty()).then(|| {
        steps.into_iter().fold(original.clone(), |draft, step| draft.then(nodes, context, step))
    })
}

/// Checks that no dependence goes forward in one loop of the band and backward in a later one.
pub(super) fn fully_permutable(
    nodes: &mut Nodes,
    scope: &Scope,
    band: &[&Loop],
) -> Result<Assumptions, Note> {
    let [outer, inner @ ..] = band else { unreachable!("a band has a loop") };
    if inner.is_empty() {
        return nothing_pinned(&outer.body).map(|()| Assumptions::default());
    }
    if inner.iter().any(|lp| lp.count.mentions(outer.counter.symbol())) {
        return Err(TRIANGULAR.note());
    }
    let inside = fully_permutable(nodes, &scope.inside(outer), inner)?;
    let graph = Graph::new(nodes, scope, outer, None);
    let backward = graph.rule_out(|edge| {
        edge.distances.iter().any(|entry| entry.1.may_be_negative()) && !waived("tile-direction")
    });
    Ok(inside.and(backward?))
}
