//! The one notion of a failing exit: a branch that reports a failed check, and is not the way on.

use crate::ir::edges::Edge;
use crate::ir::terminator;
use cranelift_codegen::ir::{Block, Function, Opcode};

/// Canonical form puts a few blocks between an exit and its target.
const MAX_JUMPS: usize = 4;

/// Whether `block` is cold or ends in a trap, or soon jumps to one that does.
pub fn is_failure(func: &Function, mut block: Block) -> bool {
    for _ in 0..MAX_JUMPS {
        match func.dfg.insts[terminator(func, block)].opcode() {
            _ if func.layout.is_cold(block) => return true,
            Opcode::Trap => return true,
            Opcode::Jump => block = Edge::only(block).target(func),
            _ => break,
        }
    }
    false
}
