//! The one editor of control-flow edges and their arguments.

use super::{block_before, terminator};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    Block, BlockArg, BlockCall, Function, InstBuilder, Value, ValueListPool,
};
use smallvec::SmallVec;

/// The arguments of one edge.
pub type Args = SmallVec<[BlockArg; 8]>;

/// One arm of a block's terminator. Two arms with the same target are different edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Edge {
    pub from: Block,
    /// For `brif`, 0 is the arm taken when the condition is not zero. For `br_table`, 0 is the
    /// default and entry `i` is arm `i + 1`.
    pub arm: u32,
}

fn calls(func: &Function, block: Block) -> &[BlockCall] {
    let dfg = &func.dfg;
    dfg.insts[terminator(func, block)].branch_destination(&dfg.jump_tables, &dfg.exception_tables)
}

/// The edges that leave `from`, each with its target.
pub fn successors(func: &Function, from: Block) -> impl DoubleEndedIterator<Item = (Edge, Block)> {
    let arms = calls(func, from).iter().enumerate();
    arms.map(move |(arm, call)| (Edge { from, arm: arm as u32 }, call.block(&func.dfg.value_lists)))
}

impl Edge {
    /// The edge of a block that ends in `jump`.
    pub fn only(from: Block) -> Edge {
        Edge { from, arm: 0 }
    }

    /// The other arm of a `brif`.
    pub fn sibling(self) -> Edge {
        Edge { from: self.from, arm: 1 - self.arm }
    }

    fn call(self, func: &Function) -> BlockCall {
        calls(func, self.from)[self.arm as usize]
    }

    fn edit(self, func: &mut Function, edit: impl FnOnce(&mut BlockCall, &mut ValueListPool)) {
        let inst = terminator(func, self.from);
        let dfg = &mut func.stencil.dfg;
        let arms =
            dfg.insts[inst].branch_destination_mut(&mut dfg.jump_tables, &mut dfg.exception_tables);
        edit(&mut arms[self.arm as usize], &mut dfg.value_lists);
    }

    pub fn target(self, func: &Function) -> Block {
        self.call(func).block(&func.dfg.value_lists)
    }

    pub fn args(self, func: &Function) -> Args {
        self.call(func).args(&func.dfg.value_lists).collect()
    }

    /// The argument for the target's parameter `index`, unless it is a result of `try_call`.
    pub fn value(self, func: &Function, index: usize) -> Option<Value> {
        self.call(func).args(&func.dfg.value_lists).nth(index)?.as_value()
    }

    /// All arguments, unless one is a result of `try_call`.
    pub fn values(self, func: &Function) -> Option<SmallVec<[Value; 8]>> {
        self.call(func).args(&func.dfg.value_lists).map(|arg| arg.as_value()).collect()
    }

    /// Changes the target and keeps the arguments.
    pub fn retarget(self, func: &mut Function, target: Block) {
        self.edit(func, |call, pool| call.set_block(target, pool));
    }

    /// Changes the target and the arguments.
    pub fn set(self, func: &mut Function, target: Block, args: &[BlockArg]) {
        self.edit(func, |call, pool| *call = BlockCall::new(target, args.iter().copied(), pool));
    }

    pub fn push(self, func: &mut Function, value: Value) {
        self.edit(func, |call, pool| call.append_argument(value, pool));
    }

    /// Turns the terminator, a `brif` or `br_table`, into a `jump` along this edge.
    pub fn make_unconditional(self, func: &mut Function) {
        let (target, args) = (self.target(func), self.args(func));
        let inst = terminator(func, self.from);
        func.replace(inst).jump(target, &args);
    }
}

/// `values` as the arguments of an edge.
pub fn as_args(values: &[Value]) -> Args {
    values.iter().map(|&value| BlockArg::Value(value)).collect()
}

/// Sends `edges`, which share a target, through one new block that jumps on to it. The new block
/// has the target's parameters and is cold if the target is.
pub fn funnel(func: &mut Function, edges: &[Edge]) -> Block {
    let target = edges[0].target(func);
    let block = block_before(func, target);
    let mut args = Args::new();
    for index in 0..func.dfg.num_block_params(target) {
        let ty = func.dfg.value_type(func.dfg.block_params(target)[index]);
        args.push(func.dfg.append_block_param(block, ty).into());
    }
    if func.layout.is_cold(target) {
        func.layout.set_cold(block);
    }
    FuncCursor::new(func).at_bottom(block).ins().jump(target, &args);
    for edge in edges {
        edge.retarget(func, block);
    }
    block
}

/// Removes the parameters of `block` that `keep` rejects, and their arguments on `incoming`.
pub fn retain_params(
    func: &mut Function,
    block: Block,
    incoming: &[Edge],
    keep: impl Fn(Value) -> bool,
) {
    let params = SmallVec::<[Value; 8]>::from_slice(func.dfg.block_params(block));
    if params.iter().all(|&param| keep(param)) {
        return;
    }
    for edge in incoming {
        let args = edge.args(func).into_iter().zip(&params);
        let kept: Args = args.filter(|&(_, &param)| keep(param)).map(|(arg, _)| arg).collect();
        edge.set(func, block, &kept);
    }
    func.dfg.detach_block_params(block);
    for &param in params.iter().filter(|&&param| keep(param)) {
        func.dfg.attach_block_param(block, param);
    }
}
