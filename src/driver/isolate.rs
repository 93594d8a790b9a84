//! Cuts each chosen nest loose from its function, and joins up again those that were left alone.

use crate::analysis::flow::{Flow, LoopId};
use crate::analysis::scev;
use crate::facts::Facts;
use crate::ir::clone::Copies;
use crate::ir::edges::{Args, Edge, as_args, funnel, retain_params};
use crate::ir::normalize::normalize;
use crate::ir::{defining_block, defining_inst, resolve_operands};
use crate::transform::lcssa;
use crate::transform::unit::Region;
use cranelift_codegen::ir::{Block, BlockArg, Function, Inst, Opcode, Type, Value};
use cranelift_entity::{EntitySet, SecondaryMap};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

/// The most instructions that are copied to spare one value a way out of its nest.
const MAX_RECOMPUTED: usize = 6;

/// A parameter through which a value leaves its nest.
struct Export {
    param: Value,
    block: Block,
    value: Value,
    /// The header of that nest.
    nest: Block,
}

/// The regions of a function, and what was added to make them.
pub struct Isolation {
    pub regions: Vec<Region>,
    exports: Vec<Export>,
}

/// Makes each of the `roots` a [`Region`]: closed under LCSSA, with an entry block of its own.
pub fn isolate(
    func: &mut Function,
    flow: &Flow,
    roots: &[LoopId],
    facts: &Facts,
    pointer: Type,
) -> Isolation {
    let mut named = facts.named_values(func);
    let mut root_of = SecondaryMap::<Block, Option<LoopId>>::with_capacity(func.dfg.num_blocks());
    for &id in roots {
        flow.body(id).iter().for_each(|&block| root_of[block] = Some(id));
    }
    normalize(func, pointer, |block| flow.has(block));
    named.retain(|&(_, value)| {
        let (dfg, is_placed) = (&func.dfg, |inst| func.layout.inst_block(inst).is_some());
        dfg.value_is_real(value)
            && dfg.value_is_attached(value)
            && defining_inst(func, value).is_none_or(is_placed)
            && root_of[defining_block(func, value)].is_none()
    });
    let homes: Vec<Block> = named.iter().map(|name| defining_block(func, name.1)).collect();
    let added = lcssa::close(func, flow, |block| root_of[block]);
    let exports = added.into_iter().map(|((value, block), param)| {
        let root = root_of[defining_block(func, value)].expect("the value leaves a nest");
        Export { param, block, value, nest: flow.loops[root].header }
    });
    let mut exports: Vec<Export> = exports.collect();
    exports.sort_unstable_by_key(|export| (export.block, export.param));
    let mut recomputed = FxHashSet::default();
    for exports in exports.chunk_by(|a, b| a.block == b.block) {
        let copies = exports.iter().filter_map(|it| Some((it.param, recompute(func, flow, it)?)));
        let (copies, block): (Vec<_>, _) = (copies.collect(), exports[0].block);
        recomputed.extend(copies.iter().map(|copy| copy.0));
        retain_params(func, block, flow.preds(block), |param| !recomputed.contains(&param));
        copies.into_iter().for_each(|(param, copy)| func.dfg.change_to_alias(param, copy));
    }
    exports.retain(|export| !recomputed.contains(&export.param));
    func.dfg.resolve_all_aliases();
    // One nest's exit may be the next one's header, so all entries come before any stops.
    let mut moved = Vec::new();
    let entries = roots.iter().map(|&id| {
        let edges = flow.header_edges(id, false);
        let entry = funnel(func, &edges);
        let header = flow.loops[id].header;
        let start = exports.partition_point(|export| export.block < header);
        let end = exports.partition_point(|export| export.block <= header);
        moved.extend((start..end).map(|index| (index, id, entry)));
        // Start values move into the region, where analyses see them, unless another nest owns them.
        if let [edge] = edges[..]
            && root_of[edge.from].is_none()
            && let Some(values) = edge.values(func)
        {
            retain_params(func, entry, &edges, |_| false);
            Edge::only(entry).set(func, header, &as_args(&values));
        }
        entry
    });
    let entries: Vec<Block> = entries.collect();
    // What one nest exports to the next one's header stops at that one's entry.
    for (index, id, entry) in moved {
        let export = &mut exports[index];
        let mut edges = flow.header_edges(id, true);
        edges.push(Edge::only(entry));
        let position = func.dfg.value_def(export.param).num();
        let given = Edge::only(entry).value(func, position).expect("an entry passes values");
        retain_params(func, export.block, &edges, |param| param != export.param);
        func.dfg.change_to_alias(export.param, given);
        (export.param, export.block) = (given, entry);
    }
    let regions = roots.iter().zip(entries).map(|(&id, entry)| {
        let mut stops: SmallVec<[Block; 4]> = flow.exits(func, id).map(|exit| exit.1).collect();
        stops.sort_unstable();
        stops.dedup();
        let above = match flow.header_edges(id, false)[..] {
            [edge] if root_of[edge.from].is_none() => Some(edge.from),
            _ => None,
        };
        let header = flow.loops[id].header;
        let conditions = scev::conditions(func, flow, header, |block| root_of[block].is_none());
        let before = named
            .iter()
            .zip(&homes)
            .filter(|&(_, &home)| flow.has(home) && flow.dominates(home, header));
        Region {
            entry,
            above,
            header,
            stops,
            conditions,
            named: before.map(|name| *name.0).collect(),
        }
    });
    Isolation { regions: regions.collect(), exports }
}

/// Computes an invariant again after its nest, where a later nest can see what it is. Returns the
/// copy. Compilers to Wasm leave a value in the first loop that uses it.
fn recompute(func: &mut Function, flow: &Flow, export: &Export) -> Option<Value> {
    let nest = flow.headed_by(export.nest).expect("a root is a loop");
    let (mut insts, mut pending) = (SmallVec::<[Inst; MAX_RECOMPUTED]>::new(), vec![export.value]);
    while let Some(value) = pending.pop() {
        let value = func.dfg.resolve_aliases(value);
        if flow.defines(func, nest, value) {
            let is_plain = |&inst: &Inst| {
                use Opcode::*;
                let opcode = func.dfg.insts[inst].opcode();
                matches!(opcode, Iconst | Iadd | Isub | Band | Ishl | Ushr | Icmp | Uextend)
            };
            match defining_inst(func, value).filter(is_plain) {
                Some(inst) if insts.len() < MAX_RECOMPUTED => insts.push(inst),
                _ => return None,
            }
            pending.extend_from_slice(func.dfg.inst_args(insts[insts.len() - 1]));
        }
    }
    // A header belongs to another loop.
    if flow.headed_by(export.block).is_some() {
        return None;
    }
    let (mut copies, first) = (Copies::default(), func.layout.first_inst(export.block));
    for &inst in insts.iter().rev() {
        resolve_operands(func, inst);
        let copy = copies.inst(func, inst);
        func.layout.insert_inst(copy, first.expect("a block has a terminator"));
    }
    Some(copies.value(export.value))
}

impl Isolation {
    /// Takes away what was added for the nests whose headers are not among the `changed`.
    pub fn rejoin(self, func: &mut Function, flow: &mut Flow, changed: &EntitySet<Block>) {
        let alone = self.regions.iter().filter(|region| !changed.contains(region.header));
        let mut entries: Vec<Block> = alone.map(|region| region.entry).collect();
        let Some(start) = func.layout.entry_block().filter(|_| !entries.is_empty()) else { return };
        flow.compute(func, start, |_| false);
        let unreachable: Vec<Block> = func.layout.blocks().filter(|&b| !flow.has(b)).collect();
        unreachable.into_iter().for_each(|block| func.layout.remove_block_and_insts(block));
        let (kept, needless): (Vec<_>, Vec<_>) =
            self.exports.iter().partition(|export| changed.contains(export.nest));
        let params: FxHashSet<Value> = needless.iter().map(|export| export.param).collect();
        for exports in needless.chunk_by(|a, b| a.block == b.block) {
            let block = exports[0].block;
            if flow.has(block) {
                retain_params(func, block, flow.preds(block), |param| !params.contains(&param));
                exports.iter().for_each(|e| func.dfg.change_to_alias(e.param, e.value));
            }
        }
        // An entry stays if it is the exit block of a nest that changed.
        let exits: FxHashSet<Block> = kept.iter().map(|export| export.block).collect();
        entries.retain(|entry| flow.has(*entry) && !exits.contains(entry));
        entries.into_iter().for_each(|entry| bypass(func, flow, entry));
        func.dfg.resolve_all_aliases();
    }
}

/// Removes a block that only jumps on, and whose parameters only that jump uses.
fn bypass(func: &mut Function, flow: &Flow, block: Block) {
    let (target, onward) = (Edge::only(block).target(func), Edge::only(block).args(func));
    for edge in flow.preds(block) {
        let given = edge.args(func);
        let rename = |&arg: &BlockArg| match arg.as_value() {
            Some(value) if func.dfg.block_params(block).contains(&value) => {
                given[func.dfg.value_def(value).num()]
            }
            _ => arg,
        };
        let args: Args = onward.iter().map(rename).collect();
        edge.set(func, target, &args);
    }
    func.layout.remove_block_and_insts(block);
}
