//! Canonical loop form, which every transform may assume:
//!
//! - a *preheader* ending in `jump` is the only way into the loop;
//! - one back edge, an arm of a `jump` or `brif` in a block of this loop and of no inner one;
//! - each exit block belongs to the region, and has predecessors in one loop only.
//!
//! LCSSA comes on top of this.

use crate::analysis::flow::Flow;
use crate::ir::edges::{Edge, funnel, successors};
use crate::ir::terminator;
use cranelift_codegen::ir::{Block, Function, Opcode};
use smallvec::SmallVec;

/// Adds the blocks that canonical form lacks. Returns whether it did, in which case `flow` is stale.
pub fn insert_blocks(func: &mut Function, flow: &Flow) -> bool {
    let opcode = |func: &Function, edge: Edge| func.dfg.insts[terminator(func, edge.from)].opcode();
    let before = func.dfg.num_blocks();
    // Exits come first: an exit edge may also be another loop's entry or back edge.
    let mut exits = SmallVec::<[(Block, _, Edge); 8]>::new();
    for &block in flow.blocks() {
        let Some(id) = flow.loop_of(block) else { continue };
        for (edge, target) in successors(func, block).filter(|edge| !flow.contains(id, edge.1)) {
            let alone = |pred: &Edge| flow.loop_of(pred.from) == Some(id);
            if !flow.has(target) || !flow.preds(target).iter().all(alone) {
                exits.push((target, id, edge));
            }
        }
    }
    exits.sort_by_key(|exit| (exit.0, exit.1));
    let mut moved = SmallVec::<[(Edge, Edge); 8]>::new();
    for group in exits.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
        let edges: SmallVec<[Edge; 4]> = group.iter().map(|exit| exit.2).collect();
        let onward = Edge::only(funnel(func, &edges));
        if flow.headed_by(group[0].0).is_some() {
            moved.extend(edges.into_iter().map(|edge| (edge, onward)));
        }
    }
    for id in flow.loops.keys() {
        for inside in [false, true] {
            let mut edges = flow.header_edges(id, inside);
            for edge in &mut edges {
                *edge = moved.iter().find(|entry| entry.0 == *edge).map_or(*edge, |entry| entry.1);
            }
            edges.sort_unstable_by_key(|edge| (edge.from, edge.arm));
            edges.dedup();
            let fine = match edges[..] {
                [edge] => match opcode(func, edge) {
                    Opcode::Jump => true,
                    Opcode::Brif => inside,
                    _ => false,
                },
                _ => false,
            };
            if !fine {
                funnel(func, &edges);
            }
        }
    }
    func.dfg.num_blocks() != before
}
