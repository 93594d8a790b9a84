//! A function's loops as Wasmtime translated them, each known by the offset of its `loop`.

use looplift::cranelift_codegen::dominator_tree::DominatorTree;
use looplift::cranelift_codegen::flowgraph::ControlFlowGraph;
use looplift::cranelift_codegen::ir::{Block, Function, Inst};
use looplift::cranelift_codegen::loop_analysis::{Loop, LoopAnalysis};
use std::collections::HashMap;

pub struct Loops {
    pub cfg: ControlFlowGraph,
    pub analysis: LoopAnalysis,
    /// For each loop, the jump that enters it and that jump's offset. Wasm has exactly one.
    pub entries: HashMap<Loop, (Inst, u32)>,
}

impl Loops {
    pub fn of(func: &Function) -> Self {
        let cfg = ControlFlowGraph::with_function(func);
        let dominators = DominatorTree::with_function(func, &cfg);
        let mut analysis = LoopAnalysis::new();
        analysis.compute(func, &cfg, &dominators);
        let entry = |lp| {
            let from = dominators.idom(analysis.loop_header(lp))?;
            let jump = func.layout.last_inst(from)?;
            // Wasmtime makes loops of its own, as for a bulk operation, which have its offset.
            Some((lp, (jump, func.srcloc(jump)))).filter(|entry| !entry.1.1.is_default())
        };
        let entries = analysis.loops().filter_map(entry);
        let entries = entries.map(|(lp, (jump, srcloc))| (lp, (jump, srcloc.bits()))).collect();
        Loops { cfg, analysis, entries }
    }

    /// The offset of the innermost loop around `block`.
    pub fn offset_of(&self, block: Block) -> Option<u32> {
        Some(self.entries.get(&self.analysis.innermost_loop(block)?)?.1)
    }

    /// For each source location inside a loop, the offset of the innermost one.
    pub fn by_srcloc(&self, func: &Function) -> HashMap<u32, u32> {
        let mut owners = HashMap::new();
        for block in func.layout.blocks() {
            let Some(offset) = self.offset_of(block) else { continue };
            let srclocs = func.layout.block_insts(block).map(|inst| func.srcloc(inst));
            owners.extend(srclocs.filter(|it| !it.is_default()).map(|it| (it.bits(), offset)));
        }
        // A loop's fuel check and poll have the same location as the jump that enters it.
        owners.extend(self.entries.values().map(|entry| (entry.1, entry.1)));
        owners
    }
}
