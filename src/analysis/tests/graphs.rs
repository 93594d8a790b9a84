//! Dominators and loops of random graphs, against Cranelift's.

use crate::analysis::flow::Flow;
use crate::ir::edges::successors;
use crate::random::Random;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::dominator_tree::DominatorTree;
use cranelift_codegen::flowgraph::ControlFlowGraph;
use cranelift_codegen::ir::{Block, Function, InstBuilder, JumpTableData, types};
use cranelift_codegen::loop_analysis::LoopAnalysis;

const SEEDS: u64 = 3000;

/// A function with the given successors for each block.
fn function(graph: &[Vec<usize>]) -> Function {
    let mut func = Function::new();
    let blocks: Vec<Block> = graph.iter().map(|_| func.dfg.make_block()).collect();
    let input = func.dfg.append_block_param(blocks[0], types::I32);
    for (&block, targets) in blocks.iter().zip(graph) {
        func.layout.append_block(block);
        let mut at = FuncCursor::new(&mut func).at_bottom(block);
        match targets[..] {
            [] => at.ins().return_(&[]),
            [only] => at.ins().jump(blocks[only], &[]),
            [a, b] => at.ins().brif(input, blocks[a], &[], blocks[b], &[]),
            _ => {
                let calls = targets.iter().map(|&to| at.func.dfg.block_call(blocks[to], &[]));
                let calls: Vec<_> = calls.collect();
                let table = at.func.create_jump_table(JumpTableData::new(calls[0], &calls[1..]));
                at.ins().br_table(input, table)
            }
        };
    }
    func
}

/// A graph with no unreachable block, which Cranelift would count as a member of loops. The more
/// edges go far, the likelier is an irreducible cycle.
fn random_function(seed: u64) -> Function {
    let mut random = Random(seed);
    let (size, far) = (2 + random.below(40), random.below(8));
    let targets = |from: usize| {
        let count = [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 4][random.below(12)];
        let target = |_| match random.below(10) < far {
            true => 1 + random.below(size - 1),
            false => (from + random.below(6)).saturating_sub(2).clamp(1, size - 1),
        };
        (0..count).map(target).collect()
    };
    let mut func = function(&(0..size).map(targets).collect::<Vec<_>>());
    let tree = DominatorTree::with_function(&func, &ControlFlowGraph::with_function(&func));
    for block in func.layout.blocks().filter(|&b| !tree.is_reachable(b)).collect::<Vec<_>>() {
        func.layout.remove_block_and_insts(block);
    }
    func
}

/// Checks each random function, with one `Flow` so that stale state would show.
fn for_each_graph(mut check: impl FnMut(u64, &Function, &Flow)) {
    let mut flow = Flow::default();
    for seed in 0..SEEDS {
        let func = random_function(seed);
        flow.compute(&func, Block::from_u32(0), |_| false);
        check(seed, &func, &flow);
    }
}

#[test]
fn dominators_are_cranelifts() {
    for_each_graph(|seed, func, flow| {
        let tree = DominatorTree::with_function(func, &ControlFlowGraph::with_function(func));
        for a in func.layout.blocks() {
            assert_eq!(flow.idom(a), tree.idom(a), "seed {seed}, {a}");
            for b in func.layout.blocks() {
                assert_eq!(flow.dominates(a, b), tree.block_dominates(a, b), "seed {seed}");
                assert!(!flow.dominates(a, b) || flow.position(a) <= flow.position(b));
                assert!(!flow.dominates(a, b) || flow.preorder(a) <= flow.preorder(b));
            }
        }
    });
}

#[test]
fn loops_are_cranelifts() {
    for_each_graph(|seed, func, flow| {
        let cfg = ControlFlowGraph::with_function(func);
        let mut theirs = LoopAnalysis::new();
        theirs.compute(func, &cfg, &DominatorTree::with_function(func, &cfg));
        assert_eq!(flow.loops.len(), theirs.loops().count(), "seed {seed}");
        for other in theirs.loops() {
            let id = flow.headed_by(theirs.loop_header(other)).expect("the same headers");
            let parent = flow.loops[id].parent.map(|parent| flow.loops[parent].header);
            assert_eq!(parent, theirs.loop_parent(other).map(|p| theirs.loop_header(p)));
            assert_eq!(flow.body(id)[0], flow.loops[id].header, "seed {seed}");
            let level = theirs.loop_level(flow.loops[id].header).level();
            assert_eq!(flow.loops[id].depth as usize, level, "seed {seed}");
            for block in func.layout.blocks() {
                let inside = theirs.is_in_loop(block, other);
                assert_eq!(flow.contains(id, block), inside, "seed {seed}, {block}");
                assert_eq!(flow.body(id).contains(&block), inside, "seed {seed}, {block}");
            }
        }
    });
}

/// Whether `blocks` still hold a cycle without their back edges.
fn has_headless_cycle(func: &Function, flow: &Flow, blocks: &[Block]) -> bool {
    let mut left = blocks.to_vec();
    let is_sink = |block, left: &[Block]| {
        successors(func, block).all(|(_, to)| !left.contains(&to) || flow.dominates(to, block))
    };
    while let Some(index) = left.iter().position(|&block| is_sink(block, &left)) {
        left.swap_remove(index);
    }
    !left.is_empty()
}

#[test]
fn irreducible_loops_are_marked_and_the_others_ordered() {
    let mut counts = [0, 0];
    for_each_graph(|seed, func, flow| {
        for (id, info) in flow.loops.iter() {
            // A loop is also marked if its header is one of the entries of such a cycle.
            let around = info.parent.map_or(flow.blocks(), |parent| flow.body(parent));
            let searched = if info.irreducible { around } else { flow.body(id) };
            assert_eq!(info.irreducible, has_headless_cycle(func, flow, searched), "seed {seed}");
            counts[usize::from(info.irreducible)] += 1;
            for &block in flow.body(id)[1..].iter().filter(|_| !info.irreducible) {
                let mut forward =
                    flow.preds(block).iter().filter(|e| !flow.dominates(block, e.from));
                assert!(forward.all(|edge| flow.position(edge.from) < flow.position(block)));
            }
        }
    });
    assert!(counts.iter().all(|&count| count > 100), "too few of one kind: {counts:?}");
}

#[test]
fn a_region_ends_at_its_stops() {
    let func = function(&[vec![1], vec![2], vec![2, 3], vec![1, 4], vec![]]);
    let [entry, header, stop] = [1, 2, 3].map(Block::from_u32);
    let mut flow = Flow::default();
    flow.compute(&func, entry, |block| block == stop);
    assert_eq!(flow.blocks(), [entry, header]);
    let id = flow.headed_by(header).expect("the inner loop");
    assert_eq!(
        (flow.loops.len(), flow.entry(id).from, flow.back_edge(id).from),
        (1, entry, header)
    );
    assert_eq!(flow.exits(&func, id).map(|exit| exit.1).collect::<Vec<_>>(), [stop]);
}

#[test]
fn a_very_deep_nest_needs_no_stack() {
    const DEPTH: usize = 20_000;
    let headers = (0..=DEPTH).map(|block| vec![block + 1]);
    let latches = (1..=DEPTH).map(|step| vec![DEPTH + 1 - step, DEPTH + 1 + step]);
    let func = function(&headers.chain(latches).chain([vec![]]).collect::<Vec<_>>());
    let mut flow = Flow::default();
    flow.compute(&func, Block::from_u32(0), |_| false);
    let outer = flow.headed_by(Block::from_u32(1)).expect("the outermost loop");
    assert_eq!((flow.loops[outer].height as usize, flow.body(outer).len()), (DEPTH, 2 * DEPTH));
}
