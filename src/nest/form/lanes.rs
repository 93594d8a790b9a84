//! Takes vector expressions apart: the scalar expression for any one lane.
//!
//! ```text
//! lane 2 of iadd(splat(x), uwiden_low(load.i8x16 p))   =>   x + uextend(load.i8 p+2)
//! ```
//!
//! A lane may be asked for in any width, whatever width the vector was computed in, since
//! WebAssembly casts freely. Only what is asked for is built. A comparison's lane becomes
//! `select(condition, -1, 0)`, and operations on such masks become logic on their conditions.

use super::nodes::{Args, Kind, NodeId, Nodes, Op};
use super::set::NodeSet;
use super::tree::{Stmt, walk};
use crate::ir::fold::{is_word, mask};
use crate::mutants::{legal, waived};
use cranelift_codegen::ir::types::{F32, F64, I8, I32};
use cranelift_codegen::ir::{Opcode, Type};
use rustc_hash::{FxHashMap, FxHashSet};

/// A lane: of which node, read as what type, and its index from the lowest address.
pub type Lane = (NodeId, Type, u32);

/// The lanes worked out so far.
#[derive(Default)]
pub struct Lanes {
    known: FxHashMap<Lane, Option<NodeId>>,
    /// The results of loads, any part of which can be loaded alone.
    pub loads: FxHashSet<NodeId>,
    /// The parts of those that were asked for, each with a result of its own.
    pub loaded: Vec<(Lane, NodeId)>,
    /// The lane type of each result that was [`given`](Lanes::given).
    types: FxHashMap<NodeId, Type>,
}

pub fn is_lane_type(ty: Type) -> bool {
    is_word(ty) || ty == F32 || ty == F64
}

/// The vector type with lanes of `lane`.
pub fn vector_of(lane: Type) -> Type {
    lane.by(128 / lane.bits()).expect("a lane has at most 64 bits")
}

/// Whether an innermost loop of `body` moves data between lanes. Other vector loops are as good
/// as the vectorizer would make them.
pub fn rearranges_lanes(nodes: &Nodes, body: &[Stmt]) -> bool {
    use Opcode::*;
    let mut used = NodeSet::default();
    walk(body, &mut |stmt| {
        if let Some(lp) = stmt.as_loop().filter(|lp| lp.is_innermost()) {
            walk(&lp.body, &mut |stmt| {
                stmt.uses().into_iter().for_each(|node| nodes.reach(node, &mut used))
            });
        }
    });
    used.iter().filter(|&node| nodes[node].data).any(|node| {
        matches!(
            nodes[node].kind,
            Kind::Apply(Op::Lane(..) | Op::Shuffle(_), _)
                | Kind::Apply(Op::Plain(ScalarToVector | SwidenLow | UwidenLow | Unarrow), _)
        )
    })
}

impl Nodes {
    /// The same bits as another type.
    pub fn cast(&mut self, node: NodeId, ty: Type) -> NodeId {
        match &self[node].kind {
            _ if self[node].ty == ty => node,
            Kind::Apply(Op::Bitcast, args) => self.cast(args[0], ty),
            _ => self.raw(Op::Bitcast, ty, &[node]),
        }
    }

    /// `extractlane` of the vector read as lanes of `ty`.
    pub fn extract(&mut self, vector: NodeId, ty: Type, index: u32) -> NodeId {
        let vector = self.cast(vector, vector_of(ty));
        self.raw(Op::Lane(Opcode::Extractlane, index as u8), ty, &[vector])
    }

    /// A vector with these lanes.
    pub fn vector(&mut self, lanes: &[NodeId]) -> NodeId {
        let last = lanes[lanes.len() - 1];
        let ty = vector_of(self[last].ty);
        let start = self.raw(Op::Plain(Opcode::Splat), ty, &[last]);
        let others = (0..).zip(lanes).filter(|lane| *lane.1 != last);
        others.fold(start, |vector, (index, &lane)| {
            self.raw(Op::Lane(Opcode::Insertlane, index), ty, &[vector, lane])
        })
    }

    fn mask(&mut self, cond: NodeId, ty: Type) -> NodeId {
        let (ones, zero) = (self.int(ty, -1), self.int(ty, 0));
        self.select(cond, ones, zero)
    }

    /// The condition of a [`mask`](Nodes::mask).
    fn condition(&self, node: NodeId) -> Option<NodeId> {
        let (Opcode::Select, &[cond, ones, zero]) = self.plain(node)? else { return None };
        (self.constant(ones) == Some(-1) && self.constant(zero) == Some(0)).then_some(cond)
    }

    /// The node limited to what `ty` can hold, and reduced to that type.
    fn saturated(&mut self, node: NodeId, ty: Type, signed: bool) -> NodeId {
        let (wide, top) = (self[node].ty, mask(ty.bits()) as i64);
        let (least, most) = if signed { (!(top >> 1), top >> 1) } else { (0, top) };
        let (least, most) = (self.int(wide, least), self.int(wide, most));
        let above = self.binary(Opcode::Smax, node, least);
        let within = self.binary(Opcode::Smin, above, most);
        self.resize(if waived("lanes-saturate") { node } else { within }, ty)
    }
}

impl Lanes {
    /// States the lanes of a vector that a statement defines.
    pub fn given(&mut self, nodes: &Nodes, def: NodeId, lanes: &[NodeId]) {
        let ty = nodes[lanes[0]].ty;
        self.types.insert(def, ty);
        self.known.extend((0..).zip(lanes).map(|(index, &lane)| ((def, ty, index), Some(lane))));
    }

    /// A scalar, with no vector left in what it varies with.
    pub fn scalar(&mut self, nodes: &mut Nodes, node: NodeId) -> Option<NodeId> {
        self.lane(nodes, (node, nodes[node].ty, 0))
    }

    /// All the lanes of a node, read as `ty`, unless it is too narrow to have one.
    pub fn all(&mut self, nodes: &mut Nodes, node: NodeId, ty: Type) -> Option<Vec<NodeId>> {
        let count = nodes[node].ty.bytes() / ty.bytes();
        legal("lanes-fill-value", count > 0).then_some(())?;
        (0..count).map(|index| self.lane(nodes, (node, ty, index))).collect()
    }

    /// The type in which the node's lanes were computed, unless they were only moved about.
    pub fn natural_type(&self, nodes: &Nodes, node: NodeId, depth: u32) -> Option<Type> {
        use Opcode::*;
        let own = nodes[node].ty.lane_type();
        let first_of = |args: &[NodeId]| {
            args.iter().find_map(|&arg| self.natural_type(nodes, arg, depth.checked_sub(1)?))
        };
        let at_most = |args: &[NodeId], limit: Type| {
            Some(first_of(args).filter(|ty| ty.bytes() <= limit.bytes()).unwrap_or(limit))
        };
        match &nodes[node].kind {
            Kind::Apply(Op::Lane(Extractlane, _), args) => at_most(args, own),
            _ if !nodes[node].ty.is_vector() => Some(own),
            Kind::Apply(Op::Bitcast | Op::Plain(Band | Bor | Bxor | Bnot), args) => first_of(args),
            Kind::Apply(Op::Plain(Select | Bitselect), args) => first_of(&args[1..]),
            Kind::Apply(Op::Shuffle(bytes), args) => {
                let moves = |size: &usize| bytes.chunks(*size).all(is_whole);
                let size = [8, 4, 2].into_iter().find(moves).unwrap_or(1);
                at_most(args, Type::int_with_byte_size(size as u16)?)
            }
            Kind::Apply(Op::Bits(_) | Op::Plain(ScalarToVector), _) => None,
            Kind::Apply(..) => Some(own),
            _ => self.types.get(&node).copied(),
        }
    }

    /// The lane, or `None` if an operation that it needs has no scalar form here.
    pub fn lane(&mut self, nodes: &mut Nodes, lane @ (node, ty, index): Lane) -> Option<NodeId> {
        let own = nodes[node].ty;
        if own == ty && !nodes[node].data {
            return Some(node);
        }
        if let Some(&known) = self.known.get(&lane) {
            return known;
        }
        let known = is_lane_type(ty) && is_lane_type(own.lane_type());
        (known && (!own.is_vector() || own.bits() == 128)).then_some(())?;
        let found = self.moved(nodes, lane).or_else(|| {
            (own.is_vector() && nodes[node].fixed).then(|| nodes.extract(node, ty, index))
        });
        self.known.insert(lane, found);
        found
    }

    /// Follows the lane through operations that work alike in any width.
    fn moved(&mut self, nodes: &mut Nodes, lane @ (node, ty, index): Lane) -> Option<NodeId> {
        use Opcode::*;
        let (own, size) = (nodes[node].ty, ty.bytes());
        let native = self.types.get(&node).copied().unwrap_or(own.lane_type());
        // How many lanes of `ty` make one of the node's own.
        let per_lane = native.bytes() / size;
        let (op, args) = match nodes[node].kind.clone() {
            Kind::Def(_) if own == ty => return Some(node),
            Kind::Def(_) if self.loads.contains(&node) => {
                let part = nodes.def(ty);
                self.loaded.push((lane, part));
                return Some(part);
            }
            Kind::Apply(op, args) => (op, args),
            _ if ty == native => return None,
            _ => return self.regrouped(nodes, lane, native),
        };
        match op {
            Op::Bitcast => self.lane(nodes, (args[0], ty, index)),
            Op::Bits(bits) => {
                let bits = (bits >> (index * ty.bits())) as u64 & mask(ty.bits());
                Some(match ty.is_int() {
                    true => nodes.int(ty, bits as i64),
                    false => nodes.raw(Op::Bits(bits.into()), ty, &[]),
                })
            }
            Op::Shuffle(bytes) => match &bytes[(index * size) as usize..][..size as usize] {
                picked if legal("lanes-shuffle-whole", is_whole(picked)) => {
                    let (source, at) = (usize::from(picked[0] / 16), u32::from(picked[0] % 16));
                    self.lane(nodes, (*args.get(source)?, ty, at / size))
                }
                _ => self.regrouped(nodes, lane, I8),
            },
            Op::Lane(Extractlane, at) => {
                self.lane(nodes, (args[0], ty, u32::from(at) * per_lane + index))
            }
            Op::Lane(_, at) if per_lane > 0 => match index / per_lane == u32::from(at) {
                true => self.lane(nodes, (args[1], ty, index % per_lane)),
                false => self.lane(nodes, (args[0], ty, index)),
            },
            Op::Plain(ScalarToVector) if per_lane > 0 && index >= per_lane => Some(nodes.zero(ty)),
            Op::Plain(Splat | ScalarToVector) if per_lane > 0 => {
                self.lane(nodes, (args[0], ty, index % per_lane))
            }
            Op::Plain(Select) if own.is_vector() => {
                let cond = self.scalar(nodes, args[0])?;
                self.chosen(nodes, cond, [args[1], args[2]], lane)
            }
            Op::Plain(opcode @ (Band | Bor | Bxor | Bnot | Bitselect)) if own.is_vector() => {
                self.bitwise(nodes, opcode, &args, lane)
            }
            _ if ty != native => self.regrouped(nodes, lane, native),
            _ if own.is_vector() => self.computed(nodes, op, &args, lane),
            _ => {
                let scalars = args
                    .iter()
                    .map(|&arg| (!nodes[arg].ty.is_vector()).then(|| self.scalar(nodes, arg))?);
                let scalars: Args = scalars.collect::<Option<_>>()?;
                Some(nodes.apply(op, ty, &scalars))
            }
        }
    }

    /// The lane, from those of type `native` that hold its bytes.
    fn regrouped(&mut self, nodes: &mut Nodes, lane: Lane, native: Type) -> Option<NodeId> {
        let (node, ty, index) = lane;
        if ty.bits() == native.bits() || ty.is_float() {
            let from = if ty.bits() == native.bits() { native } else { ty.as_int() };
            return self.lane(nodes, (node, from, index)).map(|same| nodes.cast(same, ty));
        }
        if ty.bits() < native.bits() {
            let per_lane = native.bits() / ty.bits();
            let whole = self.lane(nodes, (node, native.as_int(), index / per_lane))?;
            if let Some(cond) = nodes.condition(whole) {
                return Some(nodes.mask(cond, ty));
            }
            let below = nodes.int(I32, (index % per_lane * ty.bits()).into());
            let shifted = nodes.binary(Opcode::Ushr, whole, below);
            return Some(nodes.resize(shifted, ty));
        }
        let half = ty.half_width()?;
        let [low, high] = [0, 1].map(|at| self.lane(nodes, (node, half, 2 * index + at)));
        if let Some(cond) = nodes.condition(low?).filter(|_| low == high) {
            return Some(nodes.mask(cond, ty));
        }
        let [low, high] = [low?, high?].map(|part| nodes.unary(Opcode::Uextend, ty, part));
        let below = nodes.int(I32, half.bits().into());
        let high = nodes.binary(Opcode::Ishl, high, below);
        Some(nodes.binary(Opcode::Bor, low, high))
    }

    fn chosen(
        &mut self,
        nodes: &mut Nodes,
        cond: NodeId,
        arms: [NodeId; 2],
        (_, ty, index): Lane,
    ) -> Option<NodeId> {
        let [then, otherwise] = arms.map(|arm| self.lane(nodes, (arm, ty, index)));
        Some(nodes.select(cond, then?, otherwise?))
    }

    fn bitwise(
        &mut self,
        nodes: &mut Nodes,
        opcode: Opcode,
        args: &[NodeId],
        lane @ (_, ty, index): Lane,
    ) -> Option<NodeId> {
        use Opcode::*;
        let int = ty.as_int();
        let bits = args.iter().map(|&arg| self.lane(nodes, (arg, int, index)));
        let bits: Args = bits.collect::<Option<_>>()?;
        let conditions: Vec<_> = bits.iter().map(|&bits| nodes.condition(bits)).collect();
        let result = match (opcode, &conditions[..]) {
            (Bitselect, &[Some(cond), ..]) => {
                return self.chosen(nodes, cond, [args[1], args[2]], lane);
            }
            (Bnot, &[Some(cond)]) => {
                let opposite = nodes.not(cond);
                nodes.mask(opposite, int)
            }
            (_, &[Some(a), Some(b)]) => {
                let cond = nodes.binary(opcode, a, b);
                nodes.mask(cond, int)
            }
            (Band, &[Some(cond), None] | &[None, Some(cond)]) => {
                let other = args[usize::from(conditions[0].is_some())];
                let (kept, zero) = (self.lane(nodes, (other, ty, index))?, nodes.zero(ty));
                nodes.select(cond, kept, zero)
            }
            _ => nodes.apply(Op::Plain(opcode), int, &bits),
        };
        Some(nodes.cast(result, ty))
    }

    /// A lane of the type that the operation itself gives.
    fn computed(
        &mut self,
        nodes: &mut Nodes,
        op: Op,
        args: &[NodeId],
        (node, ty, index): Lane,
    ) -> Option<NodeId> {
        use Opcode::*;
        let (count, from) = (nodes[node].ty.lane_count(), nodes[*args.first()?].ty);
        // The operands' lanes are counted through the first and then the second.
        let mut input = |nodes: &mut Nodes, at: u32| {
            let (arg, at) = ((at / from.lane_count()) as usize, at % from.lane_count());
            self.lane(nodes, (args[arg], from.lane_type(), at))
        };
        let mut inputs = |nodes: &mut Nodes| -> Option<Args> {
            (0..args.len() as u32).map(|arg| input(nodes, arg * count + index)).collect()
        };
        let opcode = match op {
            Op::Plain(opcode) => opcode,
            Op::Icmp(_) | Op::Fcmp(_) => {
                let cond = inputs(nodes).map(|inputs| nodes.apply(op, I8, &inputs))?;
                return Some(nodes.mask(cond, ty));
            }
            _ => return None,
        };
        let signed = matches!(opcode, SwidenLow | SwidenHigh | Snarrow | SaddSat | SsubSat);
        let extension = if signed && !waived("lanes-extension-sign") { Sextend } else { Uextend };
        Some(match opcode {
            Iadd | Isub | Imul | Ineg | Iabs | Smin | Smax | Umin | Umax | Popcnt | Fadd | Fsub
            | Fmul | Fdiv | Fma | Fmin | Fmax | Sqrt | Fneg | Fabs | Ceil | Floor | Trunc
            | Nearest | FcvtFromSint | FcvtFromUint | FcvtToSintSat | FcvtToUintSat
                if from.lane_count() == count =>
            {
                inputs(nodes).map(|inputs| nodes.apply(op, ty, &inputs))?
            }
            Ishl | Ushr | Sshr => {
                let (value, by) = (input(nodes, index)?, self.scalar(nodes, args[1])?);
                nodes.binary(opcode, value, by)
            }
            SwidenLow | UwidenLow | SwidenHigh | UwidenHigh => {
                let upper = matches!(opcode, SwidenHigh | UwidenHigh);
                let narrow = input(nodes, index + if upper { count } else { 0 })?;
                match nodes.condition(narrow).filter(|_| signed) {
                    Some(cond) => nodes.mask(cond, ty),
                    None => nodes.unary(extension, ty, narrow),
                }
            }
            Snarrow | Unarrow => {
                input(nodes, index).map(|wide| nodes.saturated(wide, ty, signed))?
            }
            IaddPairwise => {
                let (a, b) = (input(nodes, 2 * index)?, input(nodes, 2 * index + 1)?);
                nodes.binary(Iadd, a, b)
            }
            AvgRound | SaddSat | UaddSat | SsubSat | UsubSat if ty.bits() <= 16 => {
                let narrow = inputs(nodes)?;
                let [a, b] = [0, 1].map(|at| nodes.unary(extension, I32, narrow[at]));
                let subtracts = matches!(opcode, SsubSat | UsubSat);
                let (mut exact, one) =
                    (nodes.binary(if subtracts { Isub } else { Iadd }, a, b), nodes.int(I32, 1));
                if opcode == AvgRound {
                    let rounded = nodes.binary(Iadd, exact, one);
                    exact = nodes.binary(Ushr, rounded, one);
                }
                nodes.saturated(exact, ty, signed)
            }
            FvpromoteLow => input(nodes, index).map(|low| nodes.unary(Fpromote, ty, low))?,
            Fvdemote if index >= 2 => nodes.zero(ty),
            Fvdemote => input(nodes, index).map(|wide| nodes.unary(Fdemote, ty, wide))?,
            _ => return None,
        })
    }
}

/// Whether these bytes of a shuffle's mask pick one aligned lane.
fn is_whole(picked: &[u8]) -> bool {
    usize::from(picked[0]) % picked.len() == 0
        && picked.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]))
}
