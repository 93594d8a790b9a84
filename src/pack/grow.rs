//! Grows packs from a seed towards its operands.
//!
//! A pack is one vector that stands for several scalars. It is made by a vector operation on the
//! packs of their operands if that is cheaper than gathering the scalars.

use super::cost::{price, vector_count};
use super::graph::{Graph, Id, Lanes, Op, vector_of};
use super::lift::Lifted;
use super::shuffle::{Place, Places, join_low};
use super::windows::Windows;
use crate::target::Target;
use cranelift_codegen::ir::types::{F32, F32X4, F64, F64X2};
use cranelift_codegen::ir::{Opcode, Type};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::hash_map::Entry;

/// A pack this many operations below its seed is gathered.
const MAX_DEPTH: u32 = 48;
/// The packs that may be tried for each node of the region.
const STEPS_PER_NODE: usize = 2;

/// What growing has done, in a form that can be undone.
enum Step {
    Packed(Lanes),
    Housed(Id),
}

pub struct Packer<'a> {
    pub graph: &'a mut Graph,
    pub target: &'a Target,
    pub windows: Windows<'a>,
    /// Whether to pack whatever it costs.
    pub forced: bool,
    packs: FxHashMap<Lanes, Id>,
    /// Where each packed scalar can be found.
    pub homes: FxHashMap<Id, Place>,
    log: Vec<Step>,
    /// The instructions that the packs so far have added, less those that they have saved.
    pub balance: f32,
    steps: usize,
    depth: u32,
}

#[derive(Clone, Copy)]
pub struct Mark(usize, f32);

impl<'a> Packer<'a> {
    pub fn new(lifted: &'a mut Lifted, target: &'a Target, forced: bool) -> Self {
        let Lifted { graph, groups, sites, .. } = lifted;
        let (packs, homes, log) = Default::default();
        let (steps, windows) = (graph.len() * STEPS_PER_NODE, Windows::new(groups, sites));
        Packer { graph, target, windows, forced, packs, homes, log, balance: 0.0, steps, depth: 0 }
    }

    pub fn mark(&self) -> Mark {
        Mark(self.log.len(), self.balance)
    }

    /// Undoes all since `mark` unless it has added fewer instructions than `limit`.
    pub fn settle(&mut self, mark: Mark, limit: f32) -> bool {
        let pays = self.forced || self.balance - mark.1 < limit;
        if !pays {
            self.undo(mark);
        }
        pays
    }

    fn undo(&mut self, mark: Mark) {
        for step in self.log.drain(mark.0..) {
            match step {
                Step::Packed(lanes) => drop(self.packs.remove(&lanes)),
                Step::Housed(id) => drop(self.homes.remove(&id)),
            }
        }
        self.balance = mark.1;
    }

    /// Records that `vector` holds `lanes`, whose own instructions are then saved.
    pub fn house(&mut self, lanes: &[Id], vector: Id) {
        let size = self.graph[lanes[0]].ty.bytes() as u8;
        for (&lane, index) in lanes.iter().zip(0..) {
            if let Entry::Vacant(home) = self.homes.entry(lane) {
                home.insert((vector, index * size));
                self.log.push(Step::Housed(lane));
                self.balance -= price(self.target, self.graph, lane).count;
            }
        }
    }

    /// A vector whose low lanes are `lanes`: scalars of one type, a power of two in number.
    pub fn vector(&mut self, lanes: &[Id]) -> Id {
        if let Some(&known) = self.packs.get(lanes) {
            return known;
        }
        let ty = self.graph[lanes[0]].ty;
        let constants: Option<SmallVec<[u128; 4]>> =
            lanes.iter().map(|&lane| self.graph.constant(lane)).collect();
        let vector = if let Some(bits) = constants {
            self.graph.constants(ty, &bits)
        } else if let Some(places) = self.places(lanes) {
            let joined = self.joined(&places, ty);
            self.graph.view(joined, vector_of(ty))
        } else {
            self.computed(lanes).unwrap_or_else(|| self.gather(lanes))
        };
        self.packs.insert(lanes.into(), vector);
        self.log.push(Step::Packed(lanes.into()));
        vector
    }

    /// Where `lanes` lie, if they are in vectors already, in memory, or the low parts of wider packs.
    pub fn places(&mut self, lanes: &[Id]) -> Option<Places> {
        if let Some(homes) = lanes.iter().map(|&lane| self.home(lane)).collect() {
            return Some(homes);
        }
        let is_uniform = lanes.iter().all(|&lane| lane == lanes[0]);
        if let Some(places) = self.windows.find(self.graph, lanes) {
            // One load replaces several.
            self.balance -= if is_uniform { 0.0 } else { lanes.len() as f32 - 1.0 };
            return Some(places);
        }
        (!is_uniform).then_some(())?;
        let wide = |&lane: &Id| Some(self.graph.operands(lane, Opcode::Ireduce)?[0]);
        let wide: Lanes = lanes.iter().map(wide).collect::<Option<_>>()?;
        let ty = self.graph[wide[0]].ty;
        wide.iter().all(|&lane| self.graph[lane].ty == ty).then_some(())?;
        let mut places = Places::new();
        for part in wide.chunks(16 / ty.bytes() as usize) {
            match part.iter().map(|&lane| self.home(lane)).collect::<Option<Places>>() {
                Some(homes) => places.extend(homes),
                None => {
                    let vector = self.vector(part);
                    places.extend((0..part.len() as u8).map(|at| (vector, at * ty.bytes() as u8)));
                }
            }
        }
        Some(places)
    }

    fn home(&self, lane: Id) -> Option<Place> {
        let node = &self.graph[lane];
        match node.op {
            Op::Extract(index) => Some((node.args[0], index * node.ty.bytes() as u8)),
            _ => self.homes.get(&lane).copied(),
        }
    }

    fn joined(&mut self, places: &[Place], ty: Type) -> Id {
        let joined = join_low(self.graph, places, ty.bytes() as u8);
        self.charge_joining(places, joined);
        joined
    }

    /// Most steps of a join are shared with others, so it is charged for the height of its tree.
    pub fn charge_joining(&mut self, places: &[Place], joined: Id) {
        let mut sources: SmallVec<[Id; 4]> = places.iter().map(|place| place.0).collect();
        sources.sort_unstable();
        sources.dedup();
        if sources != [joined].into() {
            self.balance += sources.len().ilog2().max(1) as f32;
        }
    }

    /// The scalar `lane`, taken from its pack if it has one.
    fn scalar(&mut self, lane: Id) -> Id {
        let Some(&(vector, at)) = self.homes.get(&lane) else { return lane };
        self.balance += 1.0;
        self.graph.extract(vector, at, self.graph[lane].ty)
    }

    fn gather(&mut self, lanes: &[Id]) -> Id {
        let ty = vector_of(self.graph[lanes[0]].ty);
        let first = self.scalar(lanes[0]);
        let mut vector = self.op(Op::Plain(Opcode::Splat), ty, &[first]);
        for (&lane, index) in lanes.iter().zip(0..).filter(|entry| *entry.0 != lanes[0]) {
            let lane = self.scalar(lane);
            vector = self.op(Op::Insert(index), ty, &[vector, lane]);
        }
        vector
    }

    /// Makes a vector operation, and charges for it.
    pub fn op(&mut self, op: Op, ty: Type, args: &[Id]) -> Id {
        let id = self.graph.node(op, ty, args);
        if self.graph[id].varies || !self.target.hoists_invariants {
            self.balance += price(self.target, self.graph, id).count;
        }
        id
    }

    /// `lanes` from one operation on packs, if they are alike and that beats gathering them.
    fn computed(&mut self, lanes: &[Id]) -> Option<Id> {
        let is_uniform = lanes.iter().all(|&lane| lane == lanes[0]);
        let is_fixed = lanes.iter().all(|&lane| !self.graph[lane].varies);
        (!is_uniform && !is_fixed && self.depth < MAX_DEPTH).then_some(())?;
        self.steps = self.steps.checked_sub(1)?;
        let mark = self.mark();
        self.depth += 1;
        let vector =
            self.negation(lanes).or_else(|| self.arithmetic(lanes)).or_else(|| self.other(lanes));
        self.depth -= 1;
        let Some(vector) = vector else {
            self.undo(mark);
            return None;
        };
        self.house(lanes, vector);
        let insert = vector_count(self.target, Op::Insert(1), self.graph[lanes[0]].ty)?;
        self.settle(mark, insert * lanes.len() as f32).then_some(vector)
    }

    /// The operands at `index` of `lanes`, if they are of one type and fit a vector.
    fn operands(&self, lanes: &[Id], index: usize) -> Option<(Lanes, Type)> {
        let operands: Lanes = lanes.iter().map(|&lane| self.graph[lane].args[index]).collect();
        let ty = self.graph[operands[0]].ty;
        let alike = operands.iter().all(|&operand| self.graph[operand].ty == ty);
        (alike && !ty.is_vector() && ty.bits() as usize * lanes.len() <= 128)
            .then_some((operands, ty))
    }

    /// The operation that all `lanes` are yet to be computed by.
    pub fn common_op(&self, lanes: &[Id]) -> Option<Op> {
        let op = self.graph[lanes[0]].op;
        let same = |&lane: &Id| self.graph[lane].op == op && self.graph[lane].known.is_none();
        lanes.iter().all(same).then_some(op)
    }

    /// Packs conversions, selections and the operations whose operands need no sorting.
    fn other(&mut self, lanes: &[Id]) -> Option<Id> {
        use Opcode::*;
        let (op, lane) = (self.common_op(lanes)?, self.graph[lanes[0]].ty);
        let ty = vector_of(lane);
        let arity = self.graph[lanes[0]].args.len();
        let (first, from) = (arity > 0).then(|| self.operands(lanes, 0))??;
        Some(match op {
            Op::Cast => {
                let vector = self.vector(&first);
                self.graph.view(vector, ty)
            }
            Op::Plain(opcode @ (Uextend | Sextend)) => {
                let widen = Op::Plain(if opcode == Uextend { UwidenLow } else { SwidenLow });
                let (mut vector, mut width) = (self.vector(&first), from);
                while width != lane {
                    width = width.double_width()?;
                    vector = self.op(widen, vector_of(width), &[vector]);
                }
                vector
            }
            Op::Plain(Fpromote) if (from, lane) == (F32, F64) => {
                let vector = self.vector(&first);
                self.op(Op::Plain(FvpromoteLow), F64X2, &[vector])
            }
            Op::Plain(Fdemote) if (from, lane) == (F64, F32) => {
                let vector = self.vector(&first);
                self.op(Op::Plain(Fvdemote), F32X4, &[vector])
            }
            Op::Plain(Select) => {
                let mask = |&test: &Id| self.graph.node(Op::Plain(Bmask), lane.as_int(), &[test]);
                let masks: Lanes = first.iter().map(mask).collect();
                let arms = [self.operands(lanes, 1)?.0, self.operands(lanes, 2)?.0];
                let [mask, then, otherwise] = [&masks, &arms[0], &arms[1]].map(|x| self.vector(x));
                let mask = self.graph.view(mask, ty);
                self.op(Op::Plain(Bitselect), ty, &[mask, then, otherwise])
            }
            Op::Plain(Bmask) => {
                let test @ (Op::Icmp(_) | Op::Fcmp(_)) = self.common_op(&first)? else {
                    return None;
                };
                let ((a, compared), (b, _)) =
                    (self.operands(&first, 0)?, self.operands(&first, 1)?);
                vector_count(self.target, test, compared)
                    .filter(|_| compared.bits() == lane.bits())?;
                let operands = [self.vector(&a), self.vector(&b)];
                self.op(test, ty, &operands)
            }
            Op::Plain(
                Ineg | Iabs | Bnot | Fabs | Sqrt | Ceil | Floor | Trunc | Nearest | Fdiv | Fmin
                | Fmax | Fma | FcvtFromSint | FcvtFromUint | FcvtToSintSat,
            ) if from.bits() == lane.bits() => {
                vector_count(self.target, op, lane)?;
                let mut args = Lanes::new();
                for index in 0..arity {
                    let operands = self.operands(lanes, index)?.0;
                    args.push(self.vector(&operands));
                }
                self.op(op, ty, &args)
            }
            _ => return None,
        })
    }

    /// `roots`, computed from the packs wherever they need a packed scalar.
    pub fn rewrite(&mut self, roots: &[Id]) -> Vec<Id> {
        let mut new = FxHashMap::<Id, Id>::default();
        let mut pending = roots.to_vec();
        while let Some(&id) = pending.last() {
            let node = &self.graph[id];
            let (op, ty, args) = (node.op, node.ty, node.args.clone());
            let value = if let Some(&value) = new.get(&id) {
                value
            } else if self.homes.contains_key(&id) && self.graph.constant(id).is_none() {
                self.scalar(id)
            } else if node.known.is_some() || args.is_empty() {
                id
            } else if let Some(&arg) = args.iter().find(|arg| !new.contains_key(arg)) {
                pending.push(arg);
                continue;
            } else {
                let args: Lanes = args.iter().map(|arg| new[arg]).collect();
                self.graph.node(op, ty, &args)
            };
            new.insert(id, value);
            pending.pop();
        }
        roots.iter().map(|root| new[root]).collect()
    }
}
