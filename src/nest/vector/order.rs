//! Orders the statements of a body so that lanes can run them.
//!
//! ```text
//! for i { a[i] *= c[i]; b[i] += a[i+1] }   =>   for i { t = a[i+1]; a[i] *= c[i]; b[i] += t }
//! ```
//!
//! Lanes take turns at each statement, so a dependence between neighbouring iterations holds only
//! if its source comes first in the body. Each load is a statement of its own, so moving one alone
//! breaks the cycles that only overwriting causes.

use crate::nest::depend::{Graph, Scope};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Loop, Stmt, accesses, assigned, walk};
use crate::nest::prove::{self, Proof};
use rustc_hash::FxHashMap;
use std::slice::from_ref;

/// All pairs of statements are compared.
const MAX_STATEMENTS: usize = 64;

/// For each statement, the set of those that must come before it.
type Needs = Vec<u64>;

/// Whether a statement reads what other iterations compute from a load that comes after it.
pub fn reads_too_soon(nodes: &Nodes, body: &[Stmt]) -> bool {
    let crosses = |var| nodes.between_lanes(body, var).is_some();
    body.len() <= MAX_STATEMENTS
        && assigned(body).into_iter().any(crosses)
        && results_needed(nodes, body).iter().enumerate().any(|(at, needs)| needs >> at != 0)
}

/// Sorts the flat `body` of `lp` for so many `lanes`. Returns what that assumes.
pub fn sort(
    nodes: &mut Nodes,
    scope: &Scope,
    lp: &Loop,
    body: &mut Vec<Stmt>,
    lanes: u32,
) -> Proof {
    (body.len() <= MAX_STATEMENTS).then_some(())?;
    let mut needs = results_needed(nodes, body);
    let graph = Graph::new(nodes, scope, &lp.with_body(body.clone()), Some(i64::from(lanes) - 1));
    let owners = body.iter().enumerate().map(|(at, stmt)| vec![at; accesses(from_ref(stmt)).len()]);
    let owners: Vec<usize> = owners.flatten().collect();
    for edge in graph.edges.iter().filter(|edge| edge.absent_if.is_none()) {
        // A load of part of a vector that was just stored waits until it has reached the cache.
        let stalls = graph.sites[edge.from].writes && !graph.sites[edge.to].writes;
        (!stalls || edge.from < edge.to).then_some(())?;
        needs[owners[edge.to]] |= 1 << owners[edge.from];
    }
    let (inside, mut swaps) = (scope.inside(lp), Vec::new());
    for (late, b) in graph.sites.iter().enumerate() {
        for (early, a) in graph.sites[..late].iter().enumerate().filter(|a| a.1.writes || b.writes)
        {
            match prove::legal("sort-same-iteration", inside.separate(nodes, &a.access, &b.access))
            {
                Some(assumed) => swaps.push((owners[early], owners[late], assumed)),
                None if owners[early] == owners[late] => {}
                None => needs[owners[late]] |= 1 << owners[early],
            }
        }
    }
    // The uses of each variable keep their order. An invariant branch may use many.
    let mut last_use = FxHashMap::default();
    for (late, stmt) in body.iter().enumerate() {
        walk(from_ref(stmt), &mut |stmt| {
            let early = stmt.var().and_then(|var| last_use.insert(var, late));
            needs[late] |= early.filter(|&early| early < late).map_or(0, |early| 1 << early);
        });
    }

    let (mut order, mut placed) = (Vec::new(), 0u64);
    while order.len() < body.len() {
        let next = (0..body.len()).find(|&at| placed >> at & 1 == 0 && needs[at] & !placed == 0)?;
        order.push(next);
        placed |= 1 << next;
    }
    *body = order.iter().map(|&at| body[at].clone()).collect();
    let place = |stmt: usize| order.iter().position(|&at| at == stmt);
    let swapped = swaps.into_iter().filter(|swap| place(swap.0) > place(swap.1));
    Some(swapped.map(|swap| swap.2).collect::<Assumptions>())
}

/// The statements whose results each one uses, in its own lane or by way of a variable in another.
fn results_needed(nodes: &Nodes, body: &[Stmt]) -> Needs {
    let crossing = body.iter().filter_map(|stmt| match *stmt {
        Stmt::Get(read, var) => Some((read, nodes.between_lanes(body, var)?)),
        _ => None,
    });
    let crossing: Vec<(NodeId, NodeId)> = crossing.collect();
    let needs = body.iter().map(|stmt| {
        let mut used = NodeSet::default();
        walk(from_ref(stmt), &mut |stmt| {
            stmt.uses().iter().for_each(|&id| nodes.reach(id, &mut used))
        });
        for &(read, value) in crossing.iter().cycle().take(crossing.len().pow(2)) {
            if used.contains(read) {
                nodes.reach(value, &mut used);
            }
        }
        let gives = |at: &usize| body[*at].def().is_some_and(|def| used.contains(def));
        (0..body.len()).filter(gives).map(|at| 1 << at).sum::<u64>()
    });
    needs.collect()
}
