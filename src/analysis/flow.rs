//! Predecessors, dominators and natural loops of a function, or of one region of it.
//!
//! This finds the loops that Cranelift's `LoopAnalysis` does, and adds block lists, latches, exits
//! and irreducible cycles. It can be confined to the blocks between an entry and a set of stops, so
//! analysing a nest again after a rewrite costs in proportion to the nest, not to its function.

use super::dominators::Dominators;
use crate::ir::defining_block;
use crate::ir::edges::{Edge, successors};
use cranelift_codegen::ir::{Block, Function, Inst, Value};
use cranelift_entity::{PrimaryMap, SecondaryMap, entity_impl};
use smallvec::SmallVec;
use std::ops::Range;

/// A loop, numbered outer before inner. Valid until the flow is computed again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LoopId(u32);
entity_impl!(LoopId, "loop");

/// A natural loop.
pub struct Loop {
    pub header: Block,
    pub parent: Option<LoopId>,
    /// 1 for an outermost loop.
    pub depth: u32,
    /// 1 for an innermost loop.
    pub height: u32,
    /// Whether it holds a cycle with two entries, which is not listed as a loop.
    pub irreducible: bool,
    span: Range<u32>,
}

#[derive(Clone, Copy)]
struct Node {
    block: Block,
    innermost: Option<LoopId>,
    /// Where the block stands in `Flow::blocks`.
    position: u32,
}

/// The control flow from one entry block.
#[derive(Default)]
pub struct Flow {
    /// One more than each block's place in `nodes`, or 0.
    number: SecondaryMap<Block, u32>,
    /// In reverse postorder.
    nodes: Vec<Node>,
    blocks: Vec<Block>,
    pred_start: Vec<u32>,
    preds: Vec<Edge>,
    dominators: Dominators,
    reducible: bool,
    pub loops: PrimaryMap<LoopId, Loop>,
}

impl Flow {
    /// Analyses the blocks that `entry` reaches without entering one for which `stop` holds.
    pub fn compute(&mut self, func: &Function, entry: Block, stop: impl Fn(Block) -> bool) {
        let edges = self.order(func, entry, stop);
        self.index_preds(&edges);
        let (start, preds, number) = (&self.pred_start, &self.preds, &self.number);
        self.dominators.compute(self.nodes.len(), |node| {
            let range = start[node as usize] as usize..start[node as usize + 1] as usize;
            preds[range].iter().map(|edge| number[edge.from] - 1)
        });
        self.find_loops();
        self.place_blocks();
    }

    /// Numbers the blocks in reverse postorder, and returns the edges between them.
    fn order(
        &mut self,
        func: &Function,
        entry: Block,
        stop: impl Fn(Block) -> bool,
    ) -> Vec<(Edge, Block)> {
        for node in self.nodes.drain(..) {
            self.number[node.block] = 0;
        }
        let mut edges = Vec::with_capacity(self.preds.len() + 8);
        let mut stack = SmallVec::<[(Block, bool); 32]>::from_slice(&[(entry, false)]);
        while let Some((block, finished)) = stack.pop() {
            if finished {
                self.nodes.push(Node { block, innermost: None, position: 0 });
            } else if self.number[block] == 0 {
                self.number[block] = 1;
                stack.push((block, true));
                for (edge, target) in successors(func, block).filter(|edge| !stop(edge.1)) {
                    edges.push((edge, target));
                    stack.push((target, false));
                }
            }
        }
        self.nodes.reverse();
        for (index, node) in self.nodes.iter().enumerate() {
            self.number[node.block] = index as u32 + 1;
        }
        edges
    }

    fn index_preds(&mut self, edges: &[(Edge, Block)]) {
        self.pred_start.clear();
        self.pred_start.resize(self.nodes.len() + 1, 0);
        for &(_, target) in edges {
            self.pred_start[self.number[target] as usize - 1] += 1;
        }
        for index in 1..self.pred_start.len() {
            self.pred_start[index] += self.pred_start[index - 1];
        }
        self.preds.clear();
        self.preds.extend(edges.iter().map(|edge| edge.0));
        for &(edge, target) in edges.iter().rev() {
            let start = &mut self.pred_start[self.number[target] as usize - 1];
            *start -= 1;
            self.preds[*start as usize] = edge;
        }
    }

    /// Walks back from each loop's latches, inner loops first. Union-find steps over a finished
    /// loop at once, which keeps deep nests linear.
    fn find_loops(&mut self) {
        self.loops.clear();
        let mut irreducible = SmallVec::<[usize; 4]>::new();
        for index in 0..self.nodes.len() {
            let header = self.nodes[index].block;
            let mut is_header = false;
            for edge in self.preds(header).iter().filter(|edge| self.node(edge.from) >= index) {
                match self.dominates(header, edge.from) {
                    true => is_header = true,
                    false => irreducible.push(index),
                }
            }
            if is_header {
                let (parent, irreducible) = (None, false);
                self.loops.push(Loop {
                    header,
                    parent,
                    depth: 1,
                    height: 1,
                    irreducible,
                    span: 0..0,
                });
            }
        }
        let mut outermost: Vec<LoopId> = self.loops.keys().collect();
        let mut stack = Vec::new();
        for id in (0..self.loops.len() as u32).rev().map(LoopId) {
            let header = self.loops[id].header;
            let index = self.node(header);
            self.nodes[index].innermost = Some(id);
            let entering = self.preds(header).iter().map(|edge| edge.from);
            stack.extend(entering.filter(|&from| self.dominates(header, from)));
            while let Some(mut block) = stack.pop() {
                let index = self.node(block);
                if let Some(inner) = self.nodes[index].innermost {
                    let top = find(&mut outermost, inner);
                    if top == id {
                        continue;
                    }
                    outermost[top.0 as usize] = id;
                    self.loops[top].parent = Some(id);
                    block = self.loops[top].header;
                } else {
                    self.nodes[index].innermost = Some(id);
                }
                stack.extend(self.preds(block).iter().map(|edge| edge.from));
            }
        }
        self.reducible = irreducible.is_empty();
        for index in irreducible {
            if let Some(id) = self.nodes[index].innermost {
                self.loops[id].irreducible = true;
            }
        }
    }

    /// Orders the blocks so that each loop is contiguous.
    fn place_blocks(&mut self) {
        for id in self.nodes.iter().filter_map(|node| node.innermost) {
            self.loops[id].span.end += 1;
        }
        for id in (0..self.loops.len() as u32).rev().map(LoopId) {
            let Loop { parent: Some(parent), height, irreducible, ref span, .. } = self.loops[id]
            else {
                continue;
            };
            let size = span.end;
            let parent = &mut self.loops[parent];
            parent.span.end += size;
            parent.height = parent.height.max(height + 1);
            parent.irreducible |= irreducible;
        }
        // The next free position in each loop, after one for the blocks outside all loops.
        let mut free = SmallVec::<[u32; 16]>::from_elem(0, self.loops.len() + 1);
        let slot = |id: Option<LoopId>| id.map_or(0, |id| id.0 as usize + 1);
        self.blocks.clear();
        self.blocks.extend(self.nodes.iter().map(|node| node.block));
        for node in &mut self.nodes {
            if let Some(id) = node.innermost.filter(|&id| self.loops[id].header == node.block) {
                let (parent, size) = (self.loops[id].parent, self.loops[id].span.end);
                let start = free[slot(parent)];
                free[slot(parent)] += size;
                free[slot(Some(id))] = start;
                self.loops[id].span = start..start + size;
                self.loops[id].depth = parent.map_or(1, |parent| self.loops[parent].depth + 1);
            }
            node.position = free[slot(node.innermost)];
            free[slot(node.innermost)] += 1;
            self.blocks[node.position as usize] = node.block;
        }
    }

    fn node(&self, block: Block) -> usize {
        self.number[block] as usize - 1
    }

    fn get(&self, block: Block) -> Option<&Node> {
        self.nodes.get((self.number[block] as usize).wrapping_sub(1))
    }

    /// Every block, each after its dominators and forward predecessors, with loops contiguous.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// Whether every cycle has one entry, and so is a loop.
    pub fn is_reducible(&self) -> bool {
        self.reducible
    }

    /// Whether `block` was analysed.
    pub fn has(&self, block: Block) -> bool {
        self.number[block] != 0
    }

    /// Where `block` stands in [`blocks`](Flow::blocks).
    pub fn position(&self, block: Block) -> usize {
        self.nodes[self.node(block)].position as usize
    }

    pub fn preds(&self, block: Block) -> &[Edge] {
        let node = self.node(block);
        &self.preds[self.pred_start[node] as usize..self.pred_start[node + 1] as usize]
    }

    pub fn idom(&self, block: Block) -> Option<Block> {
        let parent = self.dominators.parent(self.node(block) as u32)?;
        Some(self.nodes[parent as usize].block)
    }

    /// Whether `a` dominates `b`, or is `b`. Both must have been analysed.
    pub fn dominates(&self, a: Block, b: Block) -> bool {
        self.dominators.dominates(self.node(a) as u32, self.node(b) as u32)
    }

    /// The block's place in a preorder walk of the dominator tree.
    pub fn preorder(&self, block: Block) -> u32 {
        self.dominators.preorder(self.node(block) as u32)
    }

    /// The innermost loop that holds `block`.
    pub fn loop_of(&self, block: Block) -> Option<LoopId> {
        self.get(block)?.innermost
    }

    /// The loop whose header is `block`.
    pub fn headed_by(&self, block: Block) -> Option<LoopId> {
        self.loop_of(block).filter(|&id| self.loops[id].header == block)
    }

    pub fn contains(&self, id: LoopId, block: Block) -> bool {
        self.get(block).is_some_and(|node| self.loops[id].span.contains(&node.position))
    }

    /// Whether `value` is defined inside the loop.
    pub fn defines(&self, func: &Function, id: LoopId, value: Value) -> bool {
        self.contains(id, defining_block(func, value))
    }

    /// The loop's blocks, header first, in the order of [`blocks`](Flow::blocks).
    pub fn body(&self, id: LoopId) -> &[Block] {
        let span = &self.loops[id].span;
        &self.blocks[span.start as usize..span.end as usize]
    }

    /// The loop's instructions, block by block.
    pub fn insts<'a>(&'a self, func: &'a Function, id: LoopId) -> impl Iterator<Item = Inst> + 'a {
        self.body(id).iter().flat_map(|&block| func.layout.block_insts(block))
    }

    /// The edges that leave the loop, each with its target.
    pub fn exits<'a>(
        &'a self,
        func: &'a Function,
        id: LoopId,
    ) -> impl Iterator<Item = (Edge, Block)> + 'a {
        let edges = self.body(id).iter().flat_map(|&block| successors(func, block));
        edges.filter(move |&(_, target)| !self.contains(id, target))
    }

    /// The edges to the header from inside the loop if `inside`, and otherwise from outside.
    pub fn header_edges(&self, id: LoopId, inside: bool) -> SmallVec<[Edge; 2]> {
        let edges = self.preds(self.loops[id].header).iter().copied();
        edges.filter(|edge| self.contains(id, edge.from) == inside).collect()
    }

    /// In canonical form, the one edge into the loop: the `jump` of its preheader.
    pub fn entry(&self, id: LoopId) -> Edge {
        self.header_edges(id, false)[0]
    }

    /// In canonical form, the one back edge: an arm of the latch's `jump` or `brif`.
    pub fn back_edge(&self, id: LoopId) -> Edge {
        self.header_edges(id, true)[0]
    }
}

fn find(outermost: &mut [LoopId], mut id: LoopId) -> LoopId {
    while outermost[id.0 as usize] != id {
        let grandparent = outermost[outermost[id.0 as usize].0 as usize];
        outermost[id.0 as usize] = grandparent;
        id = grandparent;
    }
    id
}
