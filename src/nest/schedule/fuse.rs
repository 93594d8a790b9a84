//! Fusion of neighbouring loops that walk the same array.
//!
//! ```text
//! for i { b[i] = f(a[i]) }  for i { c[i] = g(b[i]) }   =>   for i { t = f(a[i]); b[i] = t; c[i] = g(t) }
//! ```
//!
//! It is legal unless the second loop touches, in one iteration, what the first does in a later
//! one. It pays when the second reads what the first has just had in a register. Loops that carry a
//! variable stay apart, since one of them might vectorize alone.

use super::{Context, Draft};
use crate::mutants::legal;
use crate::nest::depend::{Graph, Scope};
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Loop, Stmt, accesses, any, walk};
use crate::nest::lower::{Action, Step, fused};
use crate::nest::prove::{self, Proof};

/// A longer body would not fit the registers.
const MAX_STATEMENTS: usize = 24;

/// The draft with every pair of loops fused that may gain, if there is one.
pub(super) fn fuse(nodes: &mut Nodes, context: &Context, original: &Draft) -> Option<Draft> {
    let mut draft = None::<Draft>;
    for counter in original.counters().into_iter().rev() {
        let current = draft.as_ref().unwrap_or(original);
        let Some(first) = loop_before(&current.kernel.body, counter) else { continue };
        let (second, scope) = current.find(nodes, context, counter)?;
        if let Some(assumed) = may_fuse(nodes, &scope, first, second, context.options.forced()) {
            let step = Step::new(second, Action::Fuse, assumed);
            draft = Some(current.clone().then(nodes, context, step));
        }
    }
    draft
}

fn loop_before(body: &[Stmt], counter: NodeId) -> Option<&Loop> {
    let mut found = None;
    walk(body, &mut |stmt| {
        for pair in stmt.bodies().flat_map(|body| body.windows(2)) {
            if pair[1].as_loop().is_some_and(|second| second.counter == counter) {
                found = pair[0].as_loop();
            }
        }
    });
    found
}

fn may_fuse(nodes: &mut Nodes, scope: &Scope, first: &Loop, second: &Loop, forced: bool) -> Proof {
    let plain = |lp: &Loop| !any(&lp.body, |stmt| stmt.access().is_none() || stmt.is_pinned());
    let small = first.body.len() + second.body.len() <= MAX_STATEMENTS;
    (legal("fuse-same-count", first.count == second.count)
        && plain(first)
        && plain(second)
        && small)
        .then_some(())?;
    let (both, split) = (fused(nodes, first, second), first.body.len());
    let all = accesses(&both.body);
    let shares = all[split..].iter().any(|&(cell, writes)| {
        !writes
            && cell.offset.mentions(first.counter.symbol())
            && all[..split].iter().any(|other| other.0.same_cell(cell))
    });
    (shares || forced).then_some(())?;
    let graph = Graph::new(nodes, scope, &both, None);
    prove::legal("fuse-backward", graph.rule_out(|edge| edge.from >= split && edge.to < split).ok())
}
