//! Pure expressions, interned so that equal ones have the same id.
//!
//! A node is also a [`Symbol`]: polynomials range over the 64-bit nodes, read as signed numbers.
//! The table only grows, so every stage may add to it and all kernels of a nest can share it.

use super::sample::Sampler;
use super::set::NodeSet;
use super::tree::{Access, Var};
use crate::analysis::poly::{Poly, Symbol};
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{
    AliasRegion, Inst, MemFlagsData, Opcode, StackSlot, Type, Value, types,
};
use cranelift_entity::{PrimaryMap, entity_impl};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::ops::Index;

/// No loop in a fast nest runs longer, so a counter times a modest stride cannot overflow.
pub const MAX_COUNT: i64 = 1 << 40;
/// Addresses and their differences are guarded to be smaller, so they are distinct modulo 2^64 too.
pub const FAR: i64 = 1 << 61;
/// The size of the function's [buffer](Kind::Buffer): half of a first-level cache.
pub const BUFFER_BYTES: i64 = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(u32);
entity_impl!(NodeId, "n");

impl NodeId {
    pub fn symbol(self) -> Symbol {
        self.0
    }

    pub fn of(symbol: Symbol) -> NodeId {
        NodeId(symbol)
    }

    pub fn poly(self) -> Poly {
        Poly::symbol(self.0)
    }
}

/// A pure operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// An opcode that has only value operands.
    Plain(Opcode),
    Icmp(IntCC),
    Fcmp(FloatCC),
    /// `extractlane` or `insertlane`.
    Lane(Opcode, u8),
    /// Little-endian if the number of lanes changes.
    Bitcast,
    Shuffle([u8; 16]),
    /// Multiplies two vectors of signed 16-bit lanes, and adds neighbouring products in 32 bits.
    Dot,
    /// A float or vector constant.
    Bits(u128),
    /// Its operand, a condition that seldom holds.
    Unlikely,
    /// Whatever this instruction of the original does.
    Like(Inst),
}

pub type Args = SmallVec<[NodeId; 3]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// A value defined before the nest.
    Value(Value),
    /// A load that the guard performs; an index into [`Nodes::hoisted`].
    Hoisted(u32),
    /// The number of iterations that a loop has completed.
    Counter(u32),
    /// The number of the outermost loop's iterations that earlier strips ran.
    Resumed,
    /// The address of a stack slot that holds nothing between nests.
    Buffer,
    /// The result of a statement.
    Def(u32),
    /// A polynomial, modulo the width of the node's type.
    Affine(Poly),
    Apply(Op, Args),
}

#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    pub ty: Type,
    /// The least and greatest value of an integer, read as signed.
    pub range: (i64, i64),
    pub depth: u32,
    /// Whether it has one value for the whole nest, which the guard can compute. A node that is
    /// *invariant* in one loop need not be fixed.
    pub fixed: bool,
    /// Whether it depends on the result of a statement.
    pub data: bool,
    /// How many of the guard's stages must pass before it may be computed.
    pub stage: u32,
}

/// When the guard may perform a load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Anytime,
    /// Once the conditions on all earlier loads have passed.
    Staged,
}

#[derive(Clone, Debug)]
pub struct Hoisted {
    pub address: NodeId,
    pub flags: MemFlagsData,
    pub timing: Timing,
    /// Whether the address must be cleared if the conditions before it were mispredicted.
    pub confined: bool,
}

/// What the accesses to the buffer name as their slot. No function has so many.
pub fn buffer_slot() -> StackSlot {
    StackSlot::from_u32(u32::MAX - 2)
}

#[derive(Clone, Default)]
pub struct Nodes {
    nodes: PrimaryMap<NodeId, Node>,
    interned: FxHashMap<(Kind, Type), NodeId>,
    /// What [`truth`](Nodes::truth) made of each logical operation, whose operands may be shared.
    pub(super) truths: FxHashMap<NodeId, NodeId>,
    pub hoisted: Vec<Hoisted>,
    /// The node of each hoisted load.
    pub loaded: Vec<NodeId>,
    /// The staged ones among them.
    pub stages: Vec<NodeId>,
    pub vars: PrimaryMap<Var, Type>,
    /// The block parameter that a variable stands for, to name it in remarks.
    pub names: FxHashMap<Var, Value>,
    /// The region, base and length of each extent that the guard can compute.
    pub extents: Vec<(Option<AliasRegion>, Poly, Poly)>,
    /// Whether the embedder permits float sums in another order.
    pub reassociates: bool,
    pub sampler: Sampler,
    unknowns: Vec<NodeId>,
}

impl Index<NodeId> for Nodes {
    type Output = Node;
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

impl Nodes {
    /// Makes room for the nodes of a nest of so many instructions.
    pub fn reserve(&mut self, instructions: usize) {
        self.nodes.reserve(128 + 2 * instructions);
        self.interned.reserve(100 + instructions);
    }

    fn push(&mut self, kind: Kind, ty: Type) -> NodeId {
        let range = self.range_of(&kind, ty);
        let (fixed, data) = match kind {
            Kind::Counter(_) => (false, false),
            Kind::Def(_) => (false, true),
            // Never folded into a symbol, so that the lifter sees the address it guards.
            Kind::Apply(Op::Plain(Opcode::SelectSpectreGuard), _) => (false, false),
            _ => (true, false),
        };
        let mut node = Node { kind, ty, range, depth: 0, fixed, data, stage: 0 };
        for operand in operands(&node.kind).into_iter().map(|id| &self.nodes[id]) {
            node.depth = node.depth.max(operand.depth + 1);
            node.stage = node.stage.max(operand.stage);
            node.fixed &= operand.fixed;
            node.data |= operand.data;
        }
        self.nodes.push(node)
    }

    /// The node of exactly this kind. [`build`](super::build) has the constructors that simplify.
    pub fn intern(&mut self, kind: Kind, ty: Type) -> NodeId {
        let key = (kind, ty);
        self.interned.get(&key).copied().unwrap_or_else(|| {
            let id = self.push(key.0.clone(), ty);
            self.interned.insert(key, id);
            id
        })
    }

    pub fn raw(&mut self, op: Op, ty: Type, args: &[NodeId]) -> NodeId {
        self.intern(Kind::Apply(op, args.into()), ty)
    }

    /// The node that applies `opcode` to `arg`, if one was ever built.
    pub fn find(&self, opcode: Opcode, ty: Type, arg: NodeId) -> Option<NodeId> {
        self.interned.get(&(Kind::Apply(Op::Plain(opcode), [arg][..].into()), ty)).copied()
    }

    /// A value from before the nest, known to lie in `range` if one is given.
    pub fn value(&mut self, value: Value, ty: Type, range: Option<(i64, i64)>) -> NodeId {
        let id = self.intern(Kind::Value(value), ty);
        self.nodes[id].range = range.unwrap_or(self.nodes[id].range);
        id
    }

    pub fn def(&mut self, ty: Type) -> NodeId {
        self.push(Kind::Def(self.nodes.len() as u32), ty)
    }

    pub fn counter(&mut self) -> NodeId {
        self.push(Kind::Counter(self.nodes.len() as u32), types::I64)
    }

    /// A counter that belongs to no loop, and stands for any iteration in a dependence test.
    pub fn unknown(&mut self, index: usize) -> NodeId {
        while self.unknowns.len() <= index {
            let counter = self.counter();
            self.unknowns.push(counter);
        }
        self.unknowns[index]
    }

    pub fn resumed(&mut self, most: i64) -> NodeId {
        let id = self.push(Kind::Resumed, types::I64);
        self.nodes[id].range = (0, most);
        id
    }

    pub fn hoist(&mut self, load: Hoisted, ty: Type) -> NodeId {
        let id = self.push(Kind::Hoisted(self.hoisted.len() as u32), ty);
        self.nodes[id].depth = self.nodes[load.address].depth + 1;
        if load.timing == Timing::Staged {
            self.stages.push(id);
            self.nodes[id].stage = self.stages.len() as u32;
        }
        self.hoisted.push(load);
        self.loaded.push(id);
        id
    }

    /// The base and length of the extent that `access` most likely falls in.
    pub fn extent_of(&self, access: &Access) -> Option<(Poly, Poly)> {
        let ours = self.extents.iter().filter(|extent| extent.0 == access.flags.alias_region());
        let extent = ours.min_by_key(|extent| (&access.offset - &extent.1).terms().len())?;
        access.slot.is_none().then(|| (extent.1.clone(), extent.2.clone()))
    }

    pub fn operands(&self, id: NodeId) -> Args {
        operands(&self[id].kind)
    }

    /// The opcode and operands of a node that applies a plain opcode.
    pub fn plain(&self, id: NodeId) -> Option<(Opcode, &[NodeId])> {
        match &self[id].kind {
            Kind::Apply(Op::Plain(opcode), args) => Some((*opcode, args)),
            _ => None,
        }
    }

    pub fn is_counter(&self, symbol: Symbol) -> bool {
        matches!(self[NodeId::of(symbol)].kind, Kind::Counter(_))
    }

    /// Whether every symbol has one value for the whole nest.
    pub fn is_fixed(&self, poly: &Poly) -> bool {
        poly.symbols().all(|symbol| self[NodeId::of(symbol)].fixed)
    }

    /// Adds `root` and all that it depends on to `seen`, stopping at fixed nodes.
    pub fn reach(&self, root: NodeId, seen: &mut NodeSet) {
        self.search(root, seen, &|_| false);
    }

    /// Whether `root` depends on a node that varies and that `wanted` accepts.
    pub fn depends(&self, root: NodeId, wanted: impl Fn(NodeId) -> bool) -> bool {
        !self[root].fixed && self.search(root, &mut NodeSet::default(), &wanted)
    }

    fn search(&self, id: NodeId, seen: &mut NodeSet, wanted: &impl Fn(NodeId) -> bool) -> bool {
        if !seen.insert(id) {
            return false;
        }
        let visit = |operand| self.search(operand, seen, wanted);
        wanted(id)
            || match &self[id].kind {
                _ if self[id].fixed => false,
                Kind::Affine(poly) => poly.symbols().map(NodeId::of).any(visit),
                Kind::Apply(_, args) => args.iter().copied().any(visit),
                _ => false,
            }
    }
}

fn operands(kind: &Kind) -> Args {
    match kind {
        Kind::Affine(poly) => poly.symbols().map(NodeId::of).collect(),
        Kind::Apply(_, args) => Args::from_slice(args),
        _ => Args::new(),
    }
}
