//! Recognizes the loops that copy, fill or compare one token of a stream.
//!
//! ```text
//! while more input { decode a length; do { *out++ = *from++ } while (--length) }
//! ```
//!
//! Parsers and compressors have many, and they run a few iterations each time, so a fast copy only
//! adds tests and takes registers from the loop around. A long copy would be a call by now. This is a
//! guess from shape alone, so it may decide only where to spend compile time.

use super::failure::is_failure;
use super::flow::{Flow, LoopId};
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Function, Opcode, Value};
use rustc_hash::FxHashSet;

/// A loop with more ways to end an iteration than this is taken to follow its data.
const MAX_REGULAR_ENDS: usize = 3;

/// Whether the loop has so many back edges and ordinary exits that it seems to parse.
pub fn follows_data(func: &Function, flow: &Flow, id: LoopId) -> bool {
    let exits = flow.exits(func, id).filter(|exit| !is_failure(func, exit.1));
    flow.header_edges(id, true).len() + exits.take(MAX_REGULAR_ENDS).count() > MAX_REGULAR_ENDS
}

/// Whether the loop touches memory, and only stores or compares what it loads.
pub fn only_moves_data(func: &Function, flow: &Flow, id: LoopId) -> bool {
    use Opcode::*;
    let (dfg, mut loaded, mut stores) = (&func.dfg, FxHashSet::<Value>::default(), false);
    for inst in flow.insts(func, id) {
        let (opcode, results) = (dfg.insts[inst].opcode(), dfg.inst_results(inst));
        let is_loaded = |&arg: &Value| loaded.contains(&dfg.resolve_aliases(arg));
        stores |= opcode.can_store();
        if opcode.can_load() {
            // A pointer that cannot fault is most likely the base or length of a memory.
            let cannot_fault = dfg.insts[inst].memflags_data(dfg).is_some_and(|it| it.notrap());
            loaded.extend(results.iter().filter(|&&it| !cannot_fault || dfg.value_type(it) != I64));
        } else if dfg.inst_args(inst).iter().any(is_loaded) {
            let moves =
                matches!(opcode, Uextend | Sextend | Ireduce | Bitcast | Icmp | Bxor | Brif);
            if !moves && !opcode.can_store() {
                return false;
            }
            loaded.extend(results);
        }
    }
    stores || !loaded.is_empty()
}
