//! Loop-closed SSA: a value leaves its loop only as an argument of an exit edge.
//!
//! Take a use outside the loop, and the nearest block above it in the dominator tree whose parent
//! is inside. That *frontier* block gets a parameter for the value, and the use takes the
//! parameter. No path from the frontier to the use can define the value again, since the use could
//! then be reached without the frontier. The new arguments are uses in their turn.

use crate::analysis::flow::{Flow, LoopId};
use crate::ir::{defining_block, terminator};
use cranelift_codegen::ir::{Block, Function, Inst, Value};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

struct Closer<'a, F> {
    flow: &'a Flow,
    scope: F,
    /// Each loop's frontier blocks, in dominator-tree preorder.
    frontiers: FxHashMap<LoopId, SmallVec<[Block; 2]>>,
    params: FxHashMap<(Value, Block), Value>,
    pending: Vec<(Block, Inst)>,
}

/// Closes loops. `scope` gives the innermost loop around a block that is to be closed. Returns
/// the new parameters, each under the value that it carries and its block.
pub fn close(
    func: &mut Function,
    flow: &Flow,
    scope: impl Fn(Block) -> Option<LoopId>,
) -> FxHashMap<(Value, Block), Value> {
    let mut frontiers = FxHashMap::<LoopId, SmallVec<[Block; 2]>>::default();
    // Only a block at or below a frontier can use a value that has left its loop.
    let mut exposed = SmallVec::<[bool; 64]>::from_elem(false, flow.blocks().len());
    for (position, &block) in flow.blocks().iter().enumerate() {
        let Some(above) = flow.idom(block) else { continue };
        exposed[position] = exposed[flow.position(above)];
        let mut left = scope(above);
        while let Some(id) = left.filter(|&id| !flow.contains(id, block)) {
            frontiers.entry(id).or_default().push(block);
            exposed[position] = true;
            left = flow.loops[id].parent.and_then(|parent| scope(flow.loops[parent].header));
        }
    }
    for blocks in frontiers.values_mut() {
        blocks.sort_unstable_by_key(|&block| flow.preorder(block));
    }
    let mut closer =
        Closer { flow, scope, frontiers, params: FxHashMap::default(), pending: Vec::new() };
    for (&block, _) in flow.blocks().iter().zip(exposed).filter(|entry| entry.1) {
        for inst in func.layout.block_insts(block) {
            if func.dfg.inst_values(inst).any(|value| closer.escapes(func, value, block).is_some())
            {
                closer.pending.push((block, inst));
            }
        }
    }
    while let Some((block, inst)) = closer.pending.pop() {
        let operands: SmallVec<[Value; 8]> = func.dfg.inst_values(inst).collect();
        let closed: FxHashMap<Value, Value> =
            operands.into_iter().map(|value| (value, closer.reach(func, value, block))).collect();
        // Reaching may have added arguments to this very instruction. They are pending too.
        func.dfg.map_inst_values(inst, |value| closed.get(&value).copied().unwrap_or(value));
    }
    closer.params
}

impl<F: Fn(Block) -> Option<LoopId>> Closer<'_, F> {
    /// The loop that `value` would leave to be used in `user`.
    fn escapes(&self, func: &Function, value: Value, user: Block) -> Option<LoopId> {
        let home = defining_block(func, value);
        (home != user).then(|| (self.scope)(home))?.filter(|&id| !self.flow.contains(id, user))
    }

    /// The name of `value` in `user`.
    fn reach(&mut self, func: &mut Function, mut value: Value, user: Block) -> Value {
        while let Some(id) = self.escapes(func, value, user) {
            let (flow, frontiers) = (self.flow, &self.frontiers[&id]);
            let after =
                frontiers.partition_point(|&block| flow.preorder(block) <= flow.preorder(user));
            let frontier = frontiers[after - 1];
            value = *self.params.entry((value, frontier)).or_insert_with(|| {
                for edge in flow.preds(frontier) {
                    edge.push(func, value);
                    self.pending.push((edge.from, terminator(func, edge.from)));
                }
                let ty = func.dfg.value_type(value);
                func.dfg.append_block_param(frontier, ty)
            });
        }
        value
    }
}
