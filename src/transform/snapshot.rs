//! A record of some blocks, from which they are put back as they were.
//!
//! Transforms never free an entity, so the original blocks, instructions and values still exist
//! however they were merged, moved or aliased. Restoring gives each its old contents and place.

use crate::ir::edges::{Args, Edge, successors};
use cranelift_codegen::ir::{Block, Function, Inst, InstructionData, Type, Value};
use rustc_hash::FxHashMap;

struct SavedBlock {
    block: Block,
    previous: Option<Block>,
    cold: bool,
    params: usize,
    insts: usize,
    edges: usize,
}

struct SavedInst {
    inst: Inst,
    data: InstructionData,
    control_type: Type,
    results: usize,
    operands: usize,
}

/// Each list holds its items in the order of the blocks, which count how many are theirs.
#[derive(Default)]
pub struct Snapshot {
    blocks: Vec<SavedBlock>,
    insts: Vec<SavedInst>,
    edges: Vec<(Block, Args)>,
    /// A block's parameters, then the results and operands of each of its instructions.
    values: Vec<Value>,
}

impl Snapshot {
    /// Records `blocks`, none of which is the function's entry, in place of any earlier record.
    pub fn take(&mut self, func: &Function, blocks: &[Block]) {
        self.blocks.clear();
        self.insts.clear();
        self.edges.clear();
        self.values.clear();
        for &block in blocks {
            let (insts, edges) = (self.insts.len(), self.edges.len());
            self.values.extend_from_slice(func.dfg.block_params(block));
            for inst in func.layout.block_insts(block) {
                let results = func.dfg.inst_results(inst);
                self.values.extend_from_slice(results);
                let start = self.values.len();
                self.values.extend(func.dfg.inst_values(inst));
                self.insts.push(SavedInst {
                    inst,
                    data: func.dfg.insts[inst],
                    control_type: func.dfg.ctrl_typevar(inst),
                    results: results.len(),
                    operands: self.values.len() - start,
                });
            }
            self.edges.extend(successors(func, block).map(|(edge, to)| (to, edge.args(func))));
            self.blocks.push(SavedBlock {
                block,
                previous: func.layout.prev_block(block),
                cold: func.layout.is_cold(block),
                params: func.dfg.num_block_params(block),
                insts: self.insts.len() - insts,
                edges: self.edges.len() - edges,
            });
        }
    }

    /// Puts the recorded blocks in the place of `current`, which is what they have become.
    pub fn restore(&self, func: &mut Function, current: &[Block]) {
        self.restore_layout(func, current);
        let (mut insts, mut edges) = (self.insts.iter(), self.edges.iter());
        let mut values = self.values.iter().copied();
        for saved in &self.blocks {
            func.dfg.detach_block_params(saved.block);
            for param in values.by_ref().take(saved.params) {
                func.dfg.attach_block_param(saved.block, param);
            }
            if saved.cold {
                func.layout.set_cold(saved.block);
            }
            for (index, old) in insts.by_ref().take(saved.insts).enumerate() {
                func.layout.append_inst(old.inst, saved.block);
                func.dfg.insts[old.inst] = old.data;
                func.dfg.clear_results(old.inst);
                let results = values.by_ref().take(old.results).map(Some);
                func.dfg.make_inst_results_reusing(old.inst, old.control_type, results);
                if index + 1 == saved.insts {
                    for (arm, (target, args)) in (0..).zip(edges.by_ref().take(saved.edges)) {
                        Edge { from: saved.block, arm }.set(func, *target, args);
                    }
                }
                func.dfg.overwrite_inst_values(old.inst, values.by_ref().take(old.operands));
            }
        }
    }

    /// Leaves the recorded blocks empty and in their old order, and removes the others.
    fn restore_layout(&self, func: &mut Function, current: &[Block]) {
        for &block in current {
            func.layout.remove_block_and_insts(block);
        }
        let previous: FxHashMap<Block, Block> =
            self.blocks.iter().filter_map(|saved| Some((saved.block, saved.previous?))).collect();
        let mut missing = Vec::new();
        for saved in &self.blocks {
            let chain = std::iter::successors(Some(saved.block), |at| previous.get(at).copied());
            missing.extend(chain.take_while(|&block| !func.layout.is_block_inserted(block)));
            while let Some(block) = missing.pop() {
                func.layout.insert_block_after(block, previous[&block]);
            }
        }
    }
}
