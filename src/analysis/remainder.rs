//! Recognizes the loops that another compiler left behind to finish an unrolled or vectorized one.
//!
//! ```text
//! if n >= 4 { do { four at a time } while ...; if i == n goto done }
//! do { one at a time } while (++i != n)                                  // at most three times
//! ```
//!
//! They are a large part of the loops in optimized Wasm, and they run too briefly to gain. This is
//! a guess from shape alone, so it may decide only where to spend compile time.

use super::flow::{Flow, LoopId};
use crate::ir::defining_inst;
use crate::ir::fold::constant;
use cranelift_codegen::ir::{Block, Function, Opcode, Value, ValueDef};
use smallvec::SmallVec;

/// The largest mask that leaves the remainder of an unrolled loop.
const MAX_MASK: u64 = 7;
/// How many definitions of the start values are followed.
const MAX_FOLLOWED: usize = 24;
/// How far up the dominator tree a vector loop may be from the block that it exits to.
const MAX_CLIMB: usize = 3;

pub fn is_remainder(func: &Function, flow: &Flow, id: LoopId) -> bool {
    flow.loops[id].height == 1
        && (counts_low_bits(func, flow, id) || resumes_vector_loop(func, flow, id))
}

/// Whether the latch tests a counter that runs between 0 and `n & 3` or the like.
fn counts_low_bits(func: &Function, flow: &Flow, id: LoopId) -> bool {
    let made_by = |value, opcodes: &[Opcode]| {
        let inst = defining_inst(func, func.dfg.resolve_aliases(value))?;
        opcodes.contains(&func.dfg.insts[inst].opcode()).then(|| func.dfg.inst_args(inst))
    };
    let number = |value| constant(func, func.dfg.resolve_aliases(value));
    let is_low_bits = |value| {
        let masks = made_by(value, &[Opcode::Band]).unwrap_or_default();
        masks.iter().any(|&mask| number(mask).is_some_and(|mask| mask <= MAX_MASK))
    };
    let (&[entry], &[back]) = (&flow.header_edges(id, false)[..], &flow.header_edges(id, true)[..])
    else {
        return false;
    };
    let start = |next| {
        let counter = func.dfg.resolve_aliases(made_by(next, &[Opcode::Iadd])?[0]);
        match func.dfg.value_def(counter) {
            ValueDef::Param(block, index) if block == flow.loops[id].header => {
                entry.value(func, index)
            }
            _ => None,
        }
    };
    let Some(&test) = func.dfg.inst_args(crate::ir::terminator(func, back.from)).first() else {
        return false;
    };
    let test = made_by(test, &[Opcode::Uextend]).map_or(test, |args| args[0]);
    let from_zero = |next| start(next).is_some_and(|start| number(start) == Some(0));
    match made_by(test, &[Opcode::Icmp]) {
        Some(&[a, b]) => from_zero(a) && is_low_bits(b) || from_zero(b) && is_low_bits(a),
        _ => start(test).is_some_and(is_low_bits),
    }
}

fn uses_vectors(func: &Function, flow: &Flow, id: LoopId) -> bool {
    let mut results = flow.insts(func, id).flat_map(|inst| func.dfg.inst_args(inst));
    results.any(|&value| func.dfg.value_type(value).is_vector())
}

/// Whether the loop is scalar, and where it starts depends on whether a vector loop has just run.
fn resumes_vector_loop(func: &Function, flow: &Flow, id: LoopId) -> bool {
    let header = flow.loops[id].header;
    let follows_vectors = |block: Block| {
        let above = std::iter::successors(Some(block), |&block| flow.idom(block)).take(MAX_CLIMB);
        let mut left =
            above.filter_map(|above| flow.loop_of(above).filter(|&l| !flow.contains(l, header)));
        left.next().is_some_and(|l| flow.loops[l].height == 1 && uses_vectors(func, flow, l))
    };
    let entries = flow.header_edges(id, false);
    let mut pending: SmallVec<[Value; 32]> =
        entries.iter().flat_map(|edge| edge.values(func).unwrap_or_default()).collect();
    let mut found = entries.len() > 1 && entries.iter().any(|edge| follows_vectors(edge.from));
    for next in 0..MAX_FOLLOWED {
        let Some(&value) = pending.get(next).filter(|_| !found) else { break };
        match func.dfg.value_def(value) {
            ValueDef::Param(join, _) if !flow.has(join) || flow.headed_by(join).is_some() => {}
            ValueDef::Param(join, index) => {
                let edges = flow.preds(join);
                let ways = edges.iter().take(MAX_FOLLOWED);
                found = edges.len() > 1 && ways.clone().any(|edge| follows_vectors(edge.from));
                pending.extend(ways.filter_map(|edge| edge.value(func, index)));
            }
            ValueDef::Result(inst, _) if !func.dfg.insts[inst].opcode().can_load() => {
                pending.extend(func.dfg.inst_args(inst).iter().copied().take(2));
            }
            _ => {}
        }
    }
    found && !uses_vectors(func, flow, id)
}
