//! Keeps invariants out of a loop when Cranelift will not hoist them.
//!
//! Cranelift rebuilds each pure instruction just before its first use, and only its LICM takes
//! invariants back out. Wasmtime turns that off when it meters fuel. A parameter of the header
//! cannot be moved, so each invariant becomes one. The back edge passes it through a `select`,
//! which keeps it from being removed as constant and which the egraph then folds away.

use crate::ir::edges::Edge;
use crate::ir::effects::{Effect, Effects};
use crate::ir::{defining_inst, map_operands, terminator};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{Block, Function, Inst, InstBuilder, Opcode, Value};
use rustc_hash::{FxHashMap, FxHashSet};

/// An innermost loop that the emitter made.
pub struct Emitted {
    pub entry: Edge,
    pub back_edge: Edge,
    /// Header first, in the order they were made.
    pub blocks: Vec<Block>,
}

pub fn anchor_invariants(func: &mut Function, effects: &Effects, lp: &Emitted) {
    let mut insts: Vec<Inst> =
        lp.blocks.iter().flat_map(|&block| func.layout.block_insts(block)).collect();
    // They were made in an order in which definitions come before uses.
    insts.sort_unstable();
    let mut varying: FxHashSet<Value> =
        lp.blocks.iter().flat_map(|&block| func.dfg.block_params(block)).copied().collect();
    let (jump, latch) = (terminator(func, lp.entry.from), terminator(func, lp.back_edge.from));
    let (mut anchored, mut order) = (FxHashMap::default(), Vec::new());
    for inst in insts {
        if matches!(effects.of(func, inst), Effect::Pure)
            && func.dfg.inst_args(inst).iter().all(|arg| !varying.contains(arg))
        {
            func.layout.remove_inst(inst);
            func.layout.insert_inst(inst, jump);
            continue;
        }
        varying.extend(func.dfg.inst_results(inst));
        let operands: Vec<Value> = func.dfg.inst_args(inst).to_vec();
        for value in operands.into_iter().filter(|value| !varying.contains(value)) {
            let computed = defining_inst(func, value).is_some_and(|def| {
                func.dfg.insts[def].opcode() != Opcode::Iconst
                    && matches!(effects.of(func, def), Effect::Pure)
            });
            if computed && !anchored.contains_key(&value) {
                let ty = func.dfg.value_type(value);
                anchored.insert(value, func.dfg.append_block_param(lp.blocks[0], ty));
                order.push(value);
            }
        }
        map_operands(func, inst, |value| anchored.get(&value).copied().unwrap_or(value));
    }
    for value in order {
        let (param, more) = (anchored[&value], func.dfg.inst_args(latch)[0]);
        let same = FuncCursor::new(func).at_inst(latch).ins().select(more, param, param);
        lp.entry.push(func, value);
        lp.back_edge.push(func, same);
    }
}
