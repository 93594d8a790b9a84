//! The values of a region as a graph. Equal computations are one node, and operands precede users.

use crate::ir::fold::mask;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::I8X16;
use cranelift_codegen::ir::{Inst, InstructionData, MemFlagsData, Opcode, Type, Value};
use cranelift_entity::{EntitySet, PrimaryMap, entity_impl};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u32);
entity_impl!(Id, "node");

/// Scalars that are to share a vector, from the lowest lane up.
pub type Lanes = SmallVec<[Id; 4]>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Op {
    /// A value from before the region.
    Input(Value),
    Const(u128),
    /// A pure instruction that has only operands.
    Plain(Opcode),
    /// A pure instruction that has no operands, such as `stack_addr`.
    Nullary(InstructionData),
    Icmp(IntCC),
    Fcmp(FloatCC),
    /// The same bits as another type.
    Cast,
    Extract(u8),
    Insert(u8),
    Shuffle([u8; 16]),
    /// What a group of accesses held at this offset when the region was entered.
    Load(usize, i64),
    /// The result of the access with this index, which runs as it was written.
    Kept(usize),
    /// A load that cannot fault, of a word that the region cannot change.
    Steady(MemFlagsData, i32),
    /// The base, or else the length, of the extent with this index.
    Extent(usize, bool),
    /// The vector parameter with this index, of a packed loop.
    Carried(usize),
}

pub struct Node {
    pub op: Op,
    pub ty: Type,
    pub args: SmallVec<[Id; 3]>,
    /// The value that the node already is when the region is entered.
    pub known: Option<Value>,
    /// The instruction that first computed it.
    pub origin: Option<Inst>,
    /// Whether it may differ between iterations of the loop.
    pub varies: bool,
    /// Whether it depends on a load of the region, so that the guard cannot use it.
    pub loaded: bool,
}

#[derive(Default)]
pub struct Graph {
    nodes: PrimaryMap<Id, Node>,
    interned: FxHashMap<(Op, Type, SmallVec<[Id; 3]>), Id>,
    /// The origin of the nodes that are made now.
    pub origin: Option<Inst>,
}

impl std::ops::Index<Id> for Graph {
    type Output = Node;
    fn index(&self, id: Id) -> &Node {
        &self.nodes[id]
    }
}

impl std::ops::IndexMut<Id> for Graph {
    fn index_mut(&mut self, id: Id) -> &mut Node {
        &mut self.nodes[id]
    }
}

/// The 128-bit vector of `lane`.
pub fn vector_of(lane: Type) -> Type {
    lane.by(128 / lane.bits()).expect("a lane has at most 64 bits")
}

impl Graph {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = Id> + use<> {
        self.nodes.keys()
    }

    pub fn node(&mut self, op: Op, ty: Type, args: &[Id]) -> Id {
        let (nodes, origin) = (&mut self.nodes, self.origin);
        *self.interned.entry((op, ty, args.into())).or_insert_with(|| {
            let loaded = matches!(op, Op::Load(..) | Op::Kept(_))
                || args.iter().any(|&arg| nodes[arg].loaded);
            let varies =
                loaded || matches!(op, Op::Carried(_)) || args.iter().any(|&arg| nodes[arg].varies);
            nodes.push(Node { op, ty, args: args.into(), known: None, origin, varies, loaded })
        })
    }

    pub fn input(&mut self, value: Value, ty: Type, varies: bool) -> Id {
        let id = self.node(Op::Input(value), ty, &[]);
        (self[id].known, self[id].varies) = (Some(value), varies);
        id
    }

    /// An operation whose result has the type of its last operand, or of a shift's first.
    pub fn plain(&mut self, opcode: Opcode, args: &[Id]) -> Id {
        let ty = self[args[if is_shift(opcode) { 0 } else { args.len() - 1 }]].ty;
        self.node(Op::Plain(opcode), ty, args)
    }

    pub fn int(&mut self, ty: Type, value: i64) -> Id {
        self.node(Op::Const((value as u64 & mask(ty.bits())).into()), ty, &[])
    }

    pub fn with_int(&mut self, opcode: Opcode, id: Id, value: i64) -> Id {
        if value == 0 && opcode == Opcode::Iadd {
            return id;
        }
        let value = self.int(self[id].ty, value);
        self.plain(opcode, &[id, value])
    }

    /// A vector whose lanes repeat `bits`.
    pub fn constants(&mut self, lane: Type, bits: &[u128]) -> Id {
        let lanes = (0..128 / lane.bits()).zip(bits.iter().cycle());
        let all = lanes.fold(0, |all, (index, bits)| all | bits << (index * lane.bits()));
        self.node(Op::Const(all), vector_of(lane), &[])
    }

    pub fn constant(&self, id: Id) -> Option<u128> {
        if let Op::Const(bits) = self[id].op { Some(bits) } else { None }
    }

    /// The operands of `id`, if it applies `opcode`.
    pub fn operands(&self, id: Id, opcode: Opcode) -> Option<&[Id]> {
        (self[id].op == Op::Plain(opcode)).then_some(&self[id].args)
    }

    pub fn uncast(&self, id: Id) -> Id {
        if self[id].op == Op::Cast { self[id].args[0] } else { id }
    }

    pub fn cast(&mut self, id: Id, ty: Type) -> Id {
        let id = self.uncast(id);
        match self[id].op {
            _ if self[id].ty == ty => id,
            op @ (Op::Const(_) | Op::Load(..)) => self.node(op, ty, &[]),
            _ => self.node(Op::Cast, ty, &[id]),
        }
    }

    pub fn shuffle(&mut self, a: Id, b: Id, bytes: [u8; 16]) -> Id {
        let args = [self.view(a, I8X16), self.view(b, I8X16)];
        self.node(Op::Shuffle(bytes), I8X16, &args)
    }

    /// `vector` as one of type `ty`. Unlike [`cast`](Self::cast), this never makes a second load.
    pub fn view(&mut self, vector: Id, ty: Type) -> Id {
        let id = self.uncast(vector);
        if self[id].ty == ty { id } else { self.node(Op::Cast, ty, &[id]) }
    }

    /// The scalar of type `ty` at byte `at` of `vector`, which is a multiple of its size.
    pub fn extract(&mut self, vector: Id, at: u8, ty: Type) -> Id {
        let vector = self.view(vector, vector_of(ty));
        self.node(Op::Extract(at / ty.bytes() as u8), ty, &[vector])
    }

    /// The comparison that decides whether `id` is zero, or else `id`.
    pub fn condition(&self, mut id: Id) -> Id {
        loop {
            id = match (self[id].op, &self[id].args[..]) {
                (Op::Plain(Opcode::Uextend), &[narrow]) => narrow,
                (Op::Icmp(IntCC::NotEqual), &[value, zero])
                    if self.constant(zero) == Some(0) && self.is_comparison(value) =>
                {
                    value
                }
                _ => return id,
            }
        }
    }

    fn is_comparison(&self, id: Id) -> bool {
        let id = self.operands(id, Opcode::Uextend).map_or(id, |args| args[0]);
        matches!(self[id].op, Op::Icmp(_) | Op::Fcmp(_))
    }

    /// The nodes that must be computed for `roots`, operands first.
    pub fn needed(&self, roots: impl IntoIterator<Item = Id>) -> Vec<Id> {
        let mut seen = EntitySet::with_capacity(self.len());
        let mut pending: Vec<Id> = roots.into_iter().collect();
        while let Some(id) = pending.pop() {
            if seen.insert(id) && self[id].known.is_none() {
                pending.extend(&self[id].args);
            }
        }
        seen.iter().collect()
    }
}

pub fn commutes(opcode: Opcode) -> bool {
    use Opcode::*;
    matches!(opcode, Iadd | Imul | Band | Bor | Bxor | Smin | Smax | Umin | Umax | Fadd | Fmul)
}

/// Whether the opcode does to each lane of a vector what it does to a scalar of the lane's type.
pub fn is_lanewise(opcode: Opcode) -> bool {
    use Opcode::*;
    commutes(opcode)
        || is_shift(opcode)
        || matches!(opcode, Isub | Ineg | Iabs | Bnot | Fsub | Fdiv | Fneg | Fabs | Sqrt | Fma)
        || matches!(opcode, Fmin | Fmax | Ceil | Floor | Trunc | Nearest)
}

/// A vector is shifted by one scalar amount.
pub fn is_shift(opcode: Opcode) -> bool {
    matches!(opcode, Opcode::Ishl | Opcode::Ushr | Opcode::Sshr)
}
