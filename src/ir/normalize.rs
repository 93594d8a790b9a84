//! Brings a function to the form that the editors expect, whichever series of Cranelift made it.

use super::clone::unshare_tables;
use super::{flags, series, terminator};
use cranelift_codegen::ir::{Block, Function, InstructionData, Type};
use cranelift_entity::EntitySet;

/// Removes aliases, unreachable blocks, shared tables and the instructions that later series
/// dropped.
pub fn normalize(func: &mut Function, pointer: Type, reachable: impl Fn(Block) -> bool) {
    let (mut jump_tables, mut exception_tables) = (EntitySet::new(), EntitySet::new());
    func.dfg.resolve_all_aliases();
    let blocks: Vec<Block> = func.layout.blocks().collect();
    for block in blocks {
        if !reachable(block) {
            func.layout.remove_block_and_insts(block);
            continue;
        }
        let branch = terminator(func, block);
        let shared = match func.dfg.insts[branch] {
            InstructionData::BranchTable { table, .. } => !jump_tables.insert(table),
            data => data.exception_table().is_some_and(|table| !exception_tables.insert(table)),
        };
        if shared {
            unshare_tables(func, branch);
        }
    }
    series::expand_old_forms(func, pointer);
}

/// Removes from `blocks` each `readonly` that holds only from the load on. The flag could become
/// false if the load moved, and Cranelift would believe it.
pub fn drop_weak_readonly(func: &mut Function, blocks: &[Block]) {
    if !series::RULES.readonly_needs_can_move {
        return;
    }
    let (layout, dfg) = (&func.stencil.layout, &mut func.stencil.dfg);
    for inst in blocks.iter().flat_map(|&block| layout.block_insts(block)) {
        if let InstructionData::Load { flags, .. } = &mut dfg.insts[inst] {
            *flags = dfg.mem_flags.insert_unchecked(flags::normalized(dfg.mem_flags[*flags]));
        }
    }
}
