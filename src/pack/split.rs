//! Takes the input's vectors apart into scalars, so that half-empty ones can be packed afresh.

use super::graph::{Graph, Id, Lanes, Op, is_lanewise, is_shift};
use cranelift_codegen::ir::{Opcode, Type};
use rustc_hash::FxHashMap;

/// How many moves of lanes are followed from a use to the arithmetic or load behind them.
const MAX_MOVES: u32 = 12;

/// The lanes of the vectors that arithmetic has made.
#[derive(Default)]
pub struct Pieces(FxHashMap<Id, Lanes>);

impl Pieces {
    /// Notes the lanes of a new node, and returns what stands for it.
    pub fn simplify(&mut self, graph: &mut Graph, id: Id) -> Id {
        let (ty, args) = (graph[id].ty, graph[id].args.clone());
        let (lane, size) = (ty.lane_type(), ty.lane_type().bytes());
        match graph[id].op {
            Op::Extract(_)
                if self.grain(graph, id, MAX_MOVES).is_none_or(|g| g.bytes() == size) =>
            {
                return self.piece(graph, id, 0, ty, MAX_MOVES).unwrap_or(id);
            }
            Op::Plain(opcode) if ty.is_vector() && size >= 4 && is_lanewise(opcode) => {
                let lanes = (0..16).step_by(size as usize).map(|at| {
                    let operand = |(index, &arg): (usize, &Id)| match index == 1 && is_shift(opcode)
                    {
                        true => arg,
                        false => (self.piece(graph, arg, at, lane, MAX_MOVES))
                            .unwrap_or_else(|| graph.extract(arg, at as u8, lane)),
                    };
                    let operands: Lanes = args.iter().enumerate().map(operand).collect();
                    graph.plain(opcode, &operands)
                });
                // Not every back end has bitwise operations on scalar floats.
                let bitwise =
                    matches!(opcode, Opcode::Band | Opcode::Bor | Opcode::Bxor | Opcode::Bnot);
                if !(bitwise && lane.is_float()) {
                    let lanes = lanes.collect();
                    self.0.insert(id, lanes);
                }
            }
            _ => {}
        }
        id
    }

    /// The scalars that `id` is made of, or else `id` alone.
    pub fn split(&self, graph: &mut Graph, id: Id) -> Lanes {
        let bytes = graph[id].ty.bytes();
        let grain = self.grain(graph, id, MAX_MOVES).filter(|grain| grain.bytes() < bytes);
        let pieces = grain.and_then(|grain| {
            let starts = (0..bytes).step_by(grain.bytes() as usize);
            starts.map(|at| self.piece(graph, id, at, grain, MAX_MOVES)).collect()
        });
        pieces.unwrap_or_else(|| Lanes::from_slice(&[id]))
    }

    /// The type in which the bits of `id` were computed.
    fn grain(&self, graph: &Graph, id: Id, depth: u32) -> Option<Type> {
        let node = &graph[id];
        match node.op {
            _ if self.0.contains_key(&id) => Some(node.ty.lane_type()),
            Op::Insert(_) => Some(node.ty.lane_type()).filter(|lane| lane.bytes() >= 4),
            Op::Cast | Op::Extract(_) | Op::Shuffle(_) => {
                self.grain(graph, node.args[0], depth.checked_sub(1)?)
            }
            _ => None,
        }
    }

    /// The scalar of type `ty` that lies at byte `at` of `id`.
    fn piece(&self, graph: &mut Graph, id: Id, at: u32, ty: Type, depth: u32) -> Option<Id> {
        let (node, depth, bytes) = (&graph[id], depth.checked_sub(1)?, ty.bytes());
        let (args, size) = (node.args.clone(), node.ty.lane_type().bytes());
        let in_one_lane = at % size + bytes <= size;
        let (source, at) = match node.op {
            Op::Const(bits) => {
                let bits = bits >> (8 * at) & u128::MAX >> (128 - ty.bits());
                return Some(graph.node(Op::Const(bits), ty, &[]));
            }
            Op::Load(group, offset) => {
                return Some(graph.node(Op::Load(group, offset + i64::from(at)), ty, &[]));
            }
            Op::Extract(lane) => {
                match self.piece(graph, args[0], u32::from(lane) * size + at, ty, depth) {
                    None if bytes == size => return Some(graph.cast(id, ty)),
                    piece => return piece,
                }
            }
            Op::Cast => (args[0], at),
            _ if !node.ty.is_vector() => return (bytes == size).then(|| graph.cast(id, ty)),
            Op::Shuffle(from) => {
                let from = &from[at as usize..][..bytes as usize];
                let whole = from.windows(2).all(|pair| pair[1] == pair[0].wrapping_add(1));
                let start = u32::from(from[0]);
                (whole && start % bytes == 0)
                    .then_some((*args.get(start as usize / 16)?, start % 16))?
            }
            _ if !in_one_lane => return None,
            Op::Plain(Opcode::Splat) => (args[0], at % size),
            Op::Plain(Opcode::ScalarToVector) if at < size => (args[0], at),
            Op::Plain(Opcode::ScalarToVector) => return Some(graph.node(Op::Const(0), ty, &[])),
            Op::Insert(lane) if at / size == u32::from(lane) => (args[1], at % size),
            Op::Insert(_) => (args[0], at),
            _ => (self.0.get(&id)?[(at / size) as usize], at % size),
        };
        self.piece(graph, source, at, ty, depth)
    }
}
