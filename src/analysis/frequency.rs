//! Guesses how often each loop is entered, from the shape of the function alone.
//!
//! A branch divides its block's share evenly between the arms that can go on. Each arm of a jump
//! table keeps the whole share, since any of them may be the one that a program lives in.

use super::failure::is_failure;
use super::flow::{Flow, LoopId};
use crate::ir::edges::successors;
use crate::ir::terminator;
use cranelift_codegen::ir::{Function, Opcode};
use cranelift_entity::SecondaryMap;

/// How often a loop is taken to repeat what it holds.
pub const REPEATS: f32 = 8.0;

/// For each loop, how often one run of the function enters it.
pub fn entries(func: &Function, flow: &Flow) -> SecondaryMap<LoopId, f32> {
    let blocks = flow.blocks();
    let opcode = |block| func.dfg.insts[terminator(func, block)].opcode();
    // A block also fails if all of its successors do.
    let mut fails = vec![false; blocks.len()];
    let mut exits = SecondaryMap::<LoopId, f32>::with_capacity(flow.loops.len());
    for (at, &block) in blocks.iter().enumerate().rev() {
        let mut stuck = opcode(block).is_branch();
        for (_, target) in successors(func, block).filter(|edge| !fails[flow.position(edge.1)]) {
            stuck = false;
            if let Some(id) = flow.loop_of(block).filter(|&id| !flow.contains(id, target)) {
                exits[id] += 1.0;
            }
        }
        fails[at] = stuck || is_failure(func, block);
    }

    let mut entries = SecondaryMap::<LoopId, f32>::with_capacity(flow.loops.len());
    let mut shares = vec![0.0f32; blocks.len()];
    shares[0] = 1.0;
    for (at, &block) in blocks.iter().enumerate() {
        let home = flow.loop_of(block);
        // The arms of a jump table add up to more than there was.
        let mut share =
            shares[at].min(home.map_or(1.0, |id| REPEATS.powi(flow.loops[id].depth as i32)));
        if let Some(id) = flow.headed_by(block) {
            (entries[id], share) = (share, share * REPEATS);
        }
        let live = |target| !fails[flow.position(target)];
        let left = |target| home.filter(|&id| !flow.contains(id, target));
        let targets = || successors(func, block).map(|edge| edge.1).filter(|&target| live(target));
        let ways = match opcode(block) {
            Opcode::Brif => targets().filter(|&target| left(target).is_none()).count(),
            _ => 1,
        };
        for target in targets().filter(|&target| flow.position(target) > at) {
            shares[flow.position(target)] += match left(target) {
                Some(id) => entries[id] / exits[id].max(1.0),
                None => share / ways as f32,
            };
        }
    }
    entries
}
