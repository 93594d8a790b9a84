//! Vectorization: runs neighbouring iterations of an inner or outer loop in the lanes of vectors.
//!
//! ```text
//! for i in 0..n { y[i] += a * x[i] }
//!   =>   for i in 0..n/4 { y[4i..4i+4] += splat(a) * x[4i..4i+4] }   for i in n/4*4..n { as before }
//! ```
//!
//! Each statement is done for all lanes before the next, so this needs what any lockstep does
//! ([`Nest::lockstep_allowed`]). Every lane computes what its iteration did, to the bit. A loop has
//! as many lanes as its narrowest value allows, and a wider value takes several vectors.

mod floats;
mod integers;
mod libcalls;
mod memory;
mod search;
mod statements;
pub mod table;

use super::Nest;
use super::form::nodes::{Kind, NodeId, Op};
use super::form::rewrite::Rewrite;
use super::form::set::NodeSet;
use super::form::tree::{Loop, Stmt, Var, assigned, walk};
use super::prove::depend::Relation;
use super::schedule::legality::Lockstep;
use crate::ir::fold::is_word;
use crate::report::{Note, reasons};
use crate::target::Vectors;
use cranelift_codegen::ir::types::{F32, F64, I8X16};
use cranelift_codegen::ir::{Opcode, Type};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

reasons! {
    NO_VECTORS "no-vector-unit" "looplift has no vector costs for this target";
    NO_LOWERING "no-vector-instruction" "the target has no vector form of an operation in the loop";
    GATHER "irregular-access" "an address depends on data that differs between iterations";
}

/// The vectors that hold one value for all lanes, lowest lanes first.
type Parts = SmallVec<[NodeId; 4]>;

/// A loop in vector form, not yet joined to its remainder.
pub struct Vector {
    pub lanes: u32,
    /// Has the scalar loop's counter, which now counts groups of `lanes` iterations.
    pub main: Loop,
    before: Vec<Stmt>,
    after: Vec<Stmt>,
    rest: Option<Loop>,
    search: Option<search::Search>,
}

struct Vectorizer<'v, 'a> {
    nest: &'v mut Nest<'a>,
    counter: NodeId,
    lanes: u32,
    /// The results and expressions that differ between lanes.
    varying: NodeSet,
    /// Rewrites what does not differ, and gives the counter's value in the first lane.
    scalar: Rewrite,
    defs: FxHashMap<NodeId, Parts>,
    /// For a read of what the previous iteration left: the last vector of that, and the value.
    previous: FxHashMap<NodeId, (NodeId, NodeId)>,
    vars: FxHashMap<Var, SmallVec<[Var; 4]>>,
    /// The variables that pass from each iteration to the next, and the value that they pass.
    handed: FxHashMap<Var, NodeId>,
    /// The results of the loop's loads.
    loads: FxHashSet<NodeId>,
    /// The reductions that the loop carries, whose lanes may be mixed at will.
    sums: SmallVec<[Var; 4]>,
    /// Values and masks are derived from each other. An entry is `None` while it is being derived,
    /// so one that needs itself has no vector form.
    lows: FxHashMap<(NodeId, u32), Option<Parts>>,
    masks: FxHashMap<(NodeId, u32), Option<Parts>>,
    natives: FxHashMap<NodeId, u32>,
}

/// The vector type with lanes of `lane`.
fn vector_of(lane: Type) -> Type {
    lane.by(128 / lane.bits()).expect("a lane has at most 64 bits")
}

fn int_vector(bits: u32) -> Type {
    vector_of(Type::int(bits as u16).expect("a lane has the width of an integer"))
}

impl Nest<'_> {
    /// Checks that `lanes` iterations of an innermost loop may run at once.
    pub fn vectors_allowed(&mut self, lp: &Loop, outer: &Relation, lanes: u32) -> Result<(), Note> {
        let flat = lp.with_body(self.in_lane_order(lp)?.0);
        self.lockstep_allowed(&flat, outer, Lockstep::Lanes(lanes))
    }

    /// The body without branches. If it may leave, also how to find where.
    fn in_lane_order(&mut self, lp: &Loop) -> Result<(Vec<Stmt>, Option<search::Search>), Note> {
        let mut body = self.flatten(&lp.body)?;
        match self.nothing_pinned(&body) {
            Ok(()) => Ok((body, None)),
            Err(pinned) if !lp.is_innermost() => Err(pinned),
            Err(pinned) => {
                self.make_search(lp, &mut body, pinned).map(|search| (body, Some(search)))
            }
        }
    }

    pub fn vectorize(&mut self, lp: &Loop) -> Result<Vector, Note> {
        if self.target.vectors == Vectors::None {
            return Err(NO_VECTORS.note());
        }
        // Most loops fail here, and this costs least.
        if !super::form::tree::any(&lp.body, |stmt| matches!(stmt, Stmt::If(..) | Stmt::Exit(..))) {
            self.variables_allow_lanes(lp, &lp.body)?;
        }
        let (body, search) = self.in_lane_order(lp)?;
        self.variables_allow_lanes(lp, &body)?;
        let (varying, narrowest) = self.varying(lp.counter, &body)?;
        // A search tests two vectors at a time, to halve the cost of its branch.
        let lanes = 128 / narrowest * if search.is_some() && lp.trips >= 64.0 { 2 } else { 1 };
        let (mut main, rest) = lp.split(&mut self.nodes, lanes.into());
        let scalar =
            Rewrite::counter(&mut self.nodes, lp.counter, &lp.counter.poly() * lanes.into());
        // A variable of an inner loop passes on within its own lane.
        let crossing = assigned(&body).into_iter().filter(|_| lp.is_innermost());
        let handed = crossing.filter_map(|var| Some((var, self.handed_on(&body, var)?))).collect();
        let loads = body.iter().filter(|stmt| stmt.access().is_some()).filter_map(Stmt::def);
        let mut vectorizer = Vectorizer {
            nest: self,
            counter: lp.counter,
            lanes,
            varying,
            scalar,
            defs: FxHashMap::default(),
            previous: FxHashMap::default(),
            vars: FxHashMap::default(),
            handed,
            loads: loads.collect(),
            sums: SmallVec::new(),
            lows: FxHashMap::default(),
            masks: FxHashMap::default(),
            natives: FxHashMap::default(),
        };
        let (mut before, mut after) = (Vec::new(), Vec::new());
        let done = search.as_ref().map(|search| search.done);
        for var in assigned(&body).into_iter().filter(|&var| Some(var) != done) {
            vectorizer.spread(var, &body, &mut before, &mut after).ok_or(NO_LOWERING.note())?;
        }
        main.body = vectorizer.body(&body)?;
        Ok(Vector { lanes, main, before, after, rest, search })
    }

    /// What differs between iterations of the loop, and the width of the narrowest such value.
    fn varying(&self, counter: NodeId, body: &[Stmt]) -> Result<(NodeSet, u32), Note> {
        let (vars, mut varying, mut seen) =
            (assigned(body), NodeSet::default(), NodeSet::default());
        varying.insert(counter);
        let mut types = SmallVec::<[Type; 8]>::new();
        let mut refusal = None;
        walk(body, &mut |stmt| {
            let differs = stmt
                .uses()
                .into_iter()
                .fold(false, |so_far, node| self.mark(node, &mut varying, &mut seen) | so_far);
            if stmt
                .access()
                .is_some_and(|access| access.base.is_some_and(|base| varying.contains(base)))
            {
                refusal = stmt.access().map(|access| GATHER.at(access.inst));
            }
            let ty = match stmt {
                Stmt::Get(_, var) | Stmt::Set(var, _) | Stmt::Reduce(var, ..)
                    if vars.contains(var) =>
                {
                    self.vars[*var]
                }
                Stmt::Load(_, access) | Stmt::Store(_, access) if differs => access.ty,
                _ => return,
            };
            stmt.def().into_iter().for_each(|def| _ = varying.insert(def));
            types.push(ty);
        });
        types.extend(
            varying
                .iter()
                .filter(|&node| !self.nodes.is_boolean(node))
                .map(|node| self.nodes[node].ty),
        );
        if !types.iter().all(|&ty| is_word(ty) || ty == F32 || ty == F64) {
            refusal = Some(NO_LOWERING.note());
        }
        refusal.map_or_else(
            || Ok((varying, types.iter().map(|ty| ty.bits()).min().unwrap_or(64))),
            Err,
        )
    }

    fn mark(&self, node: NodeId, varying: &mut NodeSet, seen: &mut NodeSet) -> bool {
        if !self.nodes[node].fixed && seen.insert(node) {
            let operands = self.nodes.operands(node);
            if operands
                .into_iter()
                .fold(false, |so_far, operand| self.mark(operand, varying, seen) | so_far)
            {
                varying.insert(node);
            }
        }
        varying.contains(node)
    }

    /// The statements that replace `scalar`. `main` is `vector.main`, perhaps unrolled.
    pub fn assemble(&mut self, scalar: &Loop, vector: Vector, main: Vec<Stmt>) -> Vec<Stmt> {
        if vector.search.is_some() {
            return self.assemble_search(scalar, vector);
        }
        let Vector { before, after, rest, .. } = vector;
        let whole =
            before.into_iter().chain(main).chain(after).chain(rest.map(Stmt::Loop)).collect();
        self.call_library_if_long(scalar, whole)
    }
}

impl Vectorizer<'_, '_> {
    fn varies(&self, node: NodeId) -> bool {
        self.varying.contains(node)
            || self.nest.nodes.depends(node, |node| self.varying.contains(node))
    }

    /// How many vectors hold a value with lanes of `bits`.
    fn parts(&self, bits: u32) -> usize {
        (self.lanes * bits / 128) as usize
    }

    /// The narrowest lanes that fill a vector.
    fn floor(&self) -> u32 {
        (128 / self.lanes).max(8)
    }

    fn ty(&self, node: NodeId) -> Type {
        self.nest.nodes[node].ty
    }

    /// An operation that the target can compile.
    fn op(&mut self, op: Op, ty: Type, args: &[NodeId]) -> Option<NodeId> {
        table::price(self.nest.target, &self.nest.nodes, op, ty, args)?;
        Some(self.nest.nodes.raw(op, ty, args))
    }

    fn plain(&mut self, opcode: Opcode, args: &[NodeId]) -> Option<NodeId> {
        self.op(Op::Plain(opcode), self.ty(args[args.len() / 3]), args)
    }

    /// `op` on each part of the operands in turn.
    fn each(&mut self, op: Op, ty: Type, operands: &[&Parts]) -> Option<Parts> {
        let parts = (0..operands[0].len()).map(|part| {
            let args: SmallVec<[NodeId; 3]> =
                operands.iter().map(|operand| operand[part]).collect();
            self.op(op, ty, &args)
        });
        parts.collect()
    }

    fn map(&mut self, opcode: Opcode, operands: &[&Parts]) -> Option<Parts> {
        self.each(Op::Plain(opcode), self.ty(operands[operands.len() / 3][0]), operands)
    }

    fn cast(&mut self, node: NodeId, ty: Type) -> NodeId {
        match &self.nest.nodes[node].kind {
            _ if self.ty(node) == ty => node,
            Kind::Apply(Op::Bitcast, args) if self.ty(args[0]).is_vector() => {
                self.cast(args[0], ty)
            }
            _ => self.nest.nodes.raw(Op::Bitcast, ty, &[node]),
        }
    }

    /// Lanes picked from two vectors, counted through the first and then the second.
    fn shuffle(
        &mut self,
        a: NodeId,
        b: NodeId,
        ty: Type,
        pick: impl Fn(usize) -> usize,
    ) -> Option<NodeId> {
        let size = ty.lane_type().bytes() as usize;
        let bytes: [u8; 16] = std::array::from_fn(|at| (pick(at / size) * size + at % size) as u8);
        if bytes.iter().copied().eq(0..16) {
            return Some(self.cast(a, ty));
        }
        let args = [a, b].map(|source| self.cast(source, I8X16));
        let shuffled = self.op(Op::Shuffle(bytes), I8X16, &args)?;
        Some(self.cast(shuffled, ty))
    }

    /// A vector constant from its lanes.
    fn constant(&mut self, ty: Type, lane: impl Fn(u32) -> u64) -> NodeId {
        let bits = ty.lane_bits();
        let lanes = (0..ty.lane_count())
            .map(|at| u128::from(lane(at) & crate::ir::fold::mask(bits)) << (at * bits));
        self.nest.nodes.raw(Op::Bits(lanes.sum()), ty, &[])
    }

    /// A scalar, already rewritten, in every lane.
    fn splat(&mut self, scalar: NodeId) -> Option<Parts> {
        let ty = vector_of(self.ty(scalar));
        let vector = match (self.nest.nodes.constant(scalar), &self.nest.nodes[scalar].kind) {
            (_, &Kind::Apply(Op::Bits(bits), _)) => self.constant(ty, |_| bits as u64),
            (Some(value), _) => self.constant(ty, |_| value as u64),
            _ => self.op(Op::Plain(Opcode::Splat), ty, &[scalar])?,
        };
        Some(Parts::from_elem(vector, self.parts(ty.lane_bits())))
    }

    fn uniform(&mut self, node: NodeId) -> NodeId {
        self.scalar.node(&mut self.nest.nodes, node)
    }

    /// The node in lanes of its own type.
    fn value(&mut self, node: NodeId) -> Option<Parts> {
        let ty = self.ty(node);
        (ty.bits() >= self.floor() && (is_word(ty) || ty == F32 || ty == F64)).then_some(())?;
        if ty.is_int() { self.low(node, ty.bits()) } else { self.float(node) }
    }
}
