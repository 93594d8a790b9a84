//! Runs a search's first iterations before its guard, since most searches end within a few.
//!
//! ```text
//! guard; fast search   =>   the original for up to 16 iterations; guard; fast search from there
//! ```
//!
//! The first iterations run in a copy of the original with a countdown, which changes nothing that
//! they do. The loop is then lifted as if nothing were known of its parameters' start values.

use crate::analysis::flow::LoopId;
use crate::ir::edges::{Edge, as_args, funnel};
use crate::ir::fold::{binary_imm, icmp_imm};
use crate::ir::terminator;
use crate::transform::unit::Unit;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I32;
use cranelift_codegen::ir::{InstBuilder, Opcode};

/// Puts a copy that runs at most `iterations` times before the loop. Returns the loop's new entry.
pub fn warm_up(unit: &mut Unit, id: LoopId, iterations: u32) -> Edge {
    let (header, entry) = (unit.flow.loops[id].header, unit.flow.entry(id));
    let copies = unit.clone_loop(id);
    let (copy, back_edge) = (copies.block(header), copies.edge(unit.flow.back_edge(id)));
    unit.mark_finished(copy);
    let func = &mut *unit.func;
    let (resume, latch) = (funnel(func, &[entry]), funnel(func, &[back_edge]));
    let (next, branch) = (Edge::only(latch).args(func), terminator(func, latch));
    let (left, jump) = (func.dfg.append_block_param(copy, I32), terminator(func, entry.from));

    let mut at = FuncCursor::new(func).at_inst(jump);
    let first = at.ins().iconst(I32, i64::from(iterations));
    at.goto_inst(branch);
    let left = binary_imm(&mut at, Opcode::Iadd, left, -1);
    let spent = icmp_imm(&mut at, IntCC::SignedLessThanOrEqual, left, 0);
    let again = [&next[..], &as_args(&[left])[..]].concat();
    // Cranelift lays out the second arm next.
    func.replace(branch).brif(spent, resume, &next, copy, &again);
    entry.retarget(func, copy);
    entry.push(func, first);
    Edge::only(resume)
}
