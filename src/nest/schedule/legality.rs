//! When neighbouring iterations of a loop may run side by side.
//!
//! They share their inner loops. So a later iteration's access overtakes an earlier one's if it
//! belongs to an earlier iteration of an inner loop, or to the same one and an earlier place in
//! the body. Vector lanes take turns at each statement, and jammed copies at each stretch.

use crate::mutants::{legal, waived};
use crate::nest::depend::{Edge, Graph, Site, in_step};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Access, Loop, Stmt, accesses, any};
use crate::nest::prove::{Trust, require};
use crate::report::{Note, reasons};

reasons! {
    pub UNEVEN "uneven-inner-loop" "an inner loop's length differs between iterations";
}

/// A vector load must trail a store by this many elements, or it waits for the store to retire.
const FORWARDING_ELEMENTS: i64 = 32;

/// Checks that the iterations of `lp` all run the same inner loops, for as long.
pub fn even_inner_loops(nodes: &Nodes, lp: &Loop) -> Result<(), Note> {
    let uneven = |stmt: &Stmt| {
        stmt.has_loop() && !stmt.uses().iter().all(|&node| lp.is_invariant(nodes, node))
    };
    if legal("lockstep-even-loops", !any(&lp.body, uneven)) { Ok(()) } else { Err(UNEVEN.note()) }
}

/// Whether the edge is overtaken when the loop at `level` runs in lockstep.
fn is_overtaken(edge: &Edge, level: usize, comes_first: bool) -> bool {
    edge.may_go_back(level + 1..usize::MAX) && !waived("lockstep-inner-direction")
        || edge.may_coincide(level + 1) && comes_first
}

fn earlier_stretch(graph: &Graph, edge: &Edge) -> bool {
    !legal("jam-earlier-stretch", graph.sites[edge.to].stretch >= graph.sites[edge.from].stretch)
}

/// Checks that the loop that carries `graph` may be jammed.
pub fn may_jam(graph: &Graph) -> Result<Assumptions, Note> {
    graph.rule_out(|edge| is_overtaken(edge, 0, earlier_stretch(graph, edge)))
}

/// Checks that the loop with this counter may run in lockstep too, inside that jammed one.
pub fn may_nest(outer: &Graph, counter: NodeId) -> Result<Assumptions, Note> {
    outer.rule_out(|edge| {
        let level =
            edge.distances.iter().position(|entry| entry.0 == counter && entry.1.may_be_positive());
        level.is_some_and(|level| is_overtaken(edge, level, earlier_stretch(outer, edge)))
            && !waived("lockstep-under-jam")
    })
}

/// Checks that the loop that carries `graph` may run in lanes, with its body in this order.
pub fn may_vectorize(
    graph: &Graph,
    counter: NodeId,
    lane_order: &[Stmt],
) -> Result<Assumptions, Note> {
    let all = accesses(lane_order);
    // If-conversion may have merged a site with others of its cell.
    let is = |site: &Site, &(access, writes): &(&Access, bool)| {
        writes == site.writes
            && (access.inst == site.access.inst && access.base.is_some()
                || access.same_cell(&site.access))
    };
    let places = graph.sites.iter().map(|site| {
        all.iter()
            .position(|access| is(site, access))
            .zip(all.iter().rposition(|access| is(site, access)))
    });
    let places: Vec<Option<(usize, usize)>> = places.collect();
    graph.rule_out(|edge| {
        places[edge.from].zip(places[edge.to]).is_some_and(|((_, from), (to, _))| {
            // A store with a run-time stride is made for one lane after another.
            let (access, writes) = all[from];
            let in_turn = to == from && writes && access.stride(counter).as_constant().is_none();
            is_overtaken(edge, 0, to <= from && !in_turn && !waived("lockstep-backward"))
        })
    })
}

/// Keeps the vector loop from a distance, known only at run time, at which each of its loads would
/// wait for a store. It affects only speed.
pub fn stores_retire(nodes: &Nodes, graph: &Graph, counter: NodeId) -> Assumptions {
    let clauses = graph.edges.iter().filter_map(|edge| {
        let (store, load) = (&graph.sites[edge.from], &graph.sites[edge.to]);
        (store.writes
            && !load.writes
            && edge.from > edge.to
            && in_step(nodes, &store.access, &load.access))
        .then_some(())?;
        let stride = load
            .access
            .stride(counter)
            .as_constant()
            .filter(|stride| stride.unsigned_abs() <= 8)?;
        let behind = &(&store.access.offset - &load.access.offset) * stride.signum();
        let sides = [-&behind, &behind + -FORWARDING_ELEMENTS * stride.abs()];
        behind
            .as_constant()
            .is_none()
            .then(|| require(nodes, sides, &load.space.unless, Trust::Likely))?
    });
    clauses.collect()
}

/// Whether, with `inner` in vectors, a jammed copy would load part of a vector that an earlier copy
/// has just stored. It would wait until that reached the cache. It affects only speed.
pub fn copies_overlap(inner: &Loop, outer: NodeId, copies: u32) -> bool {
    let all = accesses(&inner.body);
    all.iter().filter(|load| !load.1).any(|&(load, _)| {
        let (row, step) =
            (load.stride(outer), load.stride(inner.counter).as_constant().unwrap_or(0));
        let later = (1..i64::from(copies)).map(|copy| load.moved(&(&row * copy), load.ty));
        later.filter(|_| !row.is_zero() && step != 0).any(|load| {
            let stores = all.iter().filter(|store| store.1);
            let mut behind =
                stores.filter_map(|store| load.distance(store.0)?.checked_mul(step.signum()));
            behind.any(|gap| {
                gap % 16 != 0 && (-15..FORWARDING_ELEMENTS * load.bytes()).contains(&gap)
            })
        })
    })
}
