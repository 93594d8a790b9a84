//! The one cloner of instructions and blocks.
//!
//! `DataFlowGraph::clone_inst` shares jump and exception tables with the original and drops stack
//! maps, debug tags, source locations and value labels. This module supplies the rest.

use super::edges::{Edge, successors};
use super::{block_before, map_operands};
use cranelift_codegen::ir::{
    Block, BlockCall, Function, Inst, InstructionData, JumpTableData, Value,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Gives a branch a table of its own, so that editing its edges changes no other branch.
pub fn unshare_tables(func: &mut Function, inst: Inst) {
    let dfg = &mut func.stencil.dfg;
    match &mut dfg.insts[inst] {
        InstructionData::BranchTable { table, .. } => {
            let arms = dfg.jump_tables[*table].all_branches().iter();
            let arms: Vec<BlockCall> =
                arms.map(|arm| arm.deep_clone(&mut dfg.value_lists)).collect();
            *table = dfg.jump_tables.push(JumpTableData::new(arms[0], &arms[1..]));
        }
        InstructionData::TryCall { exception, .. }
        | InstructionData::TryCallIndirect { exception, .. } => {
            let copy = dfg.exception_tables[*exception].deep_clone(&mut dfg.value_lists);
            *exception = dfg.exception_tables.push(copy);
        }
        _ => {}
    }
}

fn copy_label(func: &mut Function, from: Value, to: Value) {
    if let Some(labels) = &mut func.dfg.values_labels
        && let Some(label) = labels.get(&from).cloned()
    {
        labels.insert(to, label);
    }
}

/// A copy of `inst` with the same operands and fresh results, not yet placed in a block.
pub fn clone_inst(func: &mut Function, inst: Inst) -> Inst {
    let copy = func.dfg.clone_inst(inst);
    unshare_tables(func, copy);
    if let Some(entries) = func.dfg.user_stack_map_entries(inst) {
        let entries = entries.to_vec();
        func.dfg.append_user_stack_map_entries(copy, entries);
    }
    if func.debug_tags.has(inst) {
        func.debug_tags.clone_tags(inst, copy);
    }
    if !func.srclocs.is_empty() {
        func.srclocs[copy] = func.srclocs[inst];
    }
    for index in 0..func.dfg.inst_results(inst).len() {
        copy_label(func, func.dfg.inst_results(inst)[index], func.dfg.inst_results(copy)[index]);
    }
    copy
}

/// How originals map to their copies. Whatever was not copied maps to itself.
#[derive(Default)]
pub struct Copies {
    pub blocks: FxHashMap<Block, Block>,
    pub values: FxHashMap<Value, Value>,
}

impl Copies {
    pub fn block(&self, block: Block) -> Block {
        self.blocks.get(&block).copied().unwrap_or(block)
    }

    pub fn value(&self, value: Value) -> Value {
        self.values.get(&value).copied().unwrap_or(value)
    }

    pub fn edge(&self, edge: Edge) -> Edge {
        Edge { from: self.block(edge.from), ..edge }
    }

    /// Copies `inst` to use the copies of its operands, and records its results. The caller places it.
    pub fn inst(&mut self, func: &mut Function, inst: Inst) -> Inst {
        let copy = clone_inst(func, inst);
        map_operands(func, copy, |value| self.value(value));
        let (old, new) = (func.dfg.inst_results(inst), func.dfg.inst_results(copy));
        self.values.extend(old.iter().copied().zip(new.iter().copied()));
        copy
    }
}

/// Copies `blocks`, which are listed after their dominators, and places the copies before `next`.
/// Edges between them lead to the copies; other edges keep their targets, which in LCSSA form is
/// all that SSA needs. Nothing branches to the copies yet.
pub fn clone_blocks(func: &mut Function, blocks: &[Block], next: Block) -> Copies {
    let mut copies = Copies::default();
    for &block in blocks {
        let copy = block_before(func, next);
        copies.blocks.insert(block, copy);
        if func.layout.is_cold(block) {
            func.layout.set_cold(copy);
        }
        for index in 0..func.dfg.num_block_params(block) {
            let param = func.dfg.block_params(block)[index];
            let ty = func.dfg.value_type(param);
            let new = func.dfg.append_block_param(copy, ty);
            copy_label(func, param, new);
            copies.values.insert(param, new);
        }
        let mut at = func.layout.first_inst(block);
        while let Some(inst) = at {
            let new = copies.inst(func, inst);
            func.layout.append_inst(new, copy);
            at = func.layout.next_inst(inst);
        }
    }
    for &block in blocks {
        let edges: SmallVec<[(Edge, Block); 2]> = successors(func, copies.block(block)).collect();
        for (edge, target) in edges {
            edge.retarget(func, copies.block(target));
        }
    }
    copies
}
