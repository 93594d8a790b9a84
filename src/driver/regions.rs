//! Chooses the nests of a function to work on, and cuts each loose from the rest.

use crate::analysis::flow::{Flow, LoopId};
use crate::analysis::scev;
use crate::ir::clone::unshare_tables;
use crate::ir::edges::{Edge, as_args, funnel, retain_params, successors};
use crate::options::Options;
use crate::report::{Note, reasons};
use crate::transform::lcssa;
use crate::transform::unit::Region;
use cranelift_codegen::ir::{Block, Function, InstructionData, Opcode};
use cranelift_entity::{EntitySet, SecondaryMap};
use smallvec::SmallVec;

/// Analyses of a nest cost more than linearly in its height, and no schedule spans more loops.
const MAX_HEIGHT: u32 = 8;
/// Each rewrite analyses its whole nest again.
const MAX_LOOPS: u32 = 48;

reasons! {
    TOO_LARGE "loop-too-large" "the loop has {0} instructions, and the budget is {1}",
        hint "raise `budget.loop-size`";
    TOO_DEEP "nest-too-deep" "the nest is {0} loops deep, and the budget is {1}";
    TOO_MANY "too-many-loops" "the nest has {0} loops, and the budget is {1}";
    IRREDUCIBLE "irreducible" "the loop holds a cycle with two entries";
    HANDLER_ADDRESS "handler-address" "the function takes the address of an exception handler";
}

/// Whether any branch goes backward in the layout, as one in every cycle must.
pub fn may_have_loops(func: &Function) -> bool {
    let mut seen = EntitySet::<Block>::with_capacity(func.dfg.num_blocks());
    func.layout.blocks().any(|block| {
        seen.insert(block);
        successors(func, block).any(|(_, target)| seen.contains(target))
    })
}

/// The outermost loops that fit the budgets.
pub struct Choice {
    roots: Vec<LoopId>,
    /// The loops that were passed over, and why.
    pub refused: Vec<(LoopId, Note)>,
    /// The number of instructions in the function.
    pub size: usize,
}

pub fn choose(func: &Function, flow: &Flow, options: &Options) -> Choice {
    let mut choice = Choice { roots: Vec::new(), refused: Vec::new(), size: 0 };
    let mut sizes = SecondaryMap::<LoopId, (u32, u32)>::new();
    let mut names_handler = false;
    for &block in flow.blocks() {
        let mut size = 0;
        for inst in func.layout.block_insts(block) {
            size += 1;
            names_handler |= func.dfg.insts[inst].opcode() == Opcode::GetExceptionHandlerAddress;
            // A jump table costs like one instruction for each entry.
            if let InstructionData::BranchTable { table, .. } = func.dfg.insts[inst] {
                size += func.dfg.jump_tables[table].as_slice().len() as u32;
            }
        }
        choice.size += size as usize;
        if let Some(id) = flow.loop_of(block) {
            sizes[id].0 += size;
        }
    }
    for (id, inner) in flow.loops.iter().rev() {
        sizes[id].1 += 1;
        if let Some(parent) = inner.parent {
            sizes[parent] = (sizes[parent].0 + sizes[id].0, sizes[parent].1 + sizes[id].1);
        }
    }
    let mut covered = EntitySet::<LoopId>::new();
    for (id, info) in flow.loops.iter() {
        let (size, loops) = sizes[id];
        let refusal = if info.parent.is_some_and(|parent| covered.contains(parent)) {
            covered.insert(id);
            continue;
        } else if names_handler {
            HANDLER_ADDRESS.note()
        } else if info.irreducible {
            IRREDUCIBLE.note()
        } else if size > options.max_loop_size {
            TOO_LARGE.with(size.into(), options.max_loop_size.into())
        } else if info.height > MAX_HEIGHT {
            TOO_DEEP.with(info.height.into(), MAX_HEIGHT.into())
        } else if loops > MAX_LOOPS {
            TOO_MANY.with(loops.into(), MAX_LOOPS.into())
        } else {
            covered.insert(id);
            choice.roots.push(id);
            continue;
        };
        choice.refused.push((id, refusal));
    }
    choice
}

/// Makes each chosen nest a [`Region`]: closed under LCSSA, with an entry block of its own.
pub fn isolate(func: &mut Function, flow: &Flow, choice: &Choice) -> Vec<Region> {
    if choice.roots.is_empty() {
        return Vec::new();
    }
    prepare(func, flow);
    let mut root_of = SecondaryMap::<Block, Option<LoopId>>::with_capacity(func.dfg.num_blocks());
    for &id in &choice.roots {
        flow.body(id).iter().for_each(|&block| root_of[block] = Some(id));
    }
    lcssa::close(func, flow, |block| root_of[block]);
    // One nest's exit may be the next one's header, so all entries come before any stops.
    let entries = choice.roots.iter().map(|&id| {
        let edges = flow.header_edges(id, false);
        let entry = funnel(func, &edges);
        // Start values move into the region, where analyses see them, unless another nest owns them.
        if let [edge] = edges[..]
            && root_of[edge.from].is_none()
            && let Some(values) = edge.values(func)
        {
            retain_params(func, entry, &edges, |_| false);
            Edge::only(entry).set(func, flow.loops[id].header, &as_args(&values));
        }
        entry
    });
    let entries: Vec<Block> = entries.collect();
    let regions = choice.roots.iter().zip(entries).map(|(&id, entry)| {
        let mut stops: SmallVec<[Block; 4]> = flow.exits(func, id).map(|exit| exit.1).collect();
        stops.sort_unstable();
        stops.dedup();
        let above = match flow.header_edges(id, false)[..] {
            [edge] if root_of[edge.from].is_none() => Some(edge.from),
            _ => None,
        };
        let header = flow.loops[id].header;
        let guards = scev::guards(func, flow, header, |block| root_of[block].is_none());
        Region { entry, above, header, stops, guards }
    });
    regions.collect()
}

/// Removes what the editors do not expect: aliases, unreachable blocks and shared jump tables.
fn prepare(func: &mut Function, flow: &Flow) {
    func.dfg.resolve_all_aliases();
    let unreachable: Vec<Block> = func.layout.blocks().filter(|&block| !flow.has(block)).collect();
    for block in unreachable {
        func.layout.remove_block_and_insts(block);
    }
    let mut tables = EntitySet::new();
    for &block in flow.blocks() {
        let inst = crate::ir::terminator(func, block);
        if let InstructionData::BranchTable { table, .. } = func.dfg.insts[inst]
            && !tables.insert(table)
        {
            unshare_tables(func, inst);
        }
    }
}
