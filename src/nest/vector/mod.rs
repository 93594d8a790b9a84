//! Vectorization: runs neighbouring iterations of an inner or outer loop in the lanes of vectors.
//!
//! ```text
//! for i in 0..n { y[i] += a * x[i] }
//!   =>   for i in 0..n/4 { y[4i..4i+4] += splat(a) * x[4i..4i+4] }   for i in n/4*4..n { as before }
//! ```
//!
//! Each statement is done for all lanes before the next, which the schedule checks against the
//! dependence graph. Every lane computes what its iteration did, to the bit. A loop has
//! as many lanes as its narrowest value allows, and a wider value takes several vectors.

mod bitmaps;
mod calls;
mod filter;
mod floats;
mod integers;
mod libcalls;
mod masked;
mod memory;
mod order;
mod pages;
mod position;
mod scan;
mod search;
mod statements;
mod transpose;
mod windows;
mod winner;

use super::depend::{DEPENDENCE, LiveOut, Scope, nothing_pinned};
use super::form::kernel::Assumptions;
use super::form::lanes::{is_lane_type, vector_of};
use super::form::nodes::{Kind, NodeId, Nodes, Op};
use super::form::prices::price;
use super::form::rewrite::Rewrite;
use super::form::set::NodeSet;
use super::form::tree::{Access, Loop, Stmt, Var, any, assigned, walk};
use super::tidy::{drop_joins, flatten, prune};
use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::report::{Note, reasons};
use crate::target::{Target, Vectors};
use cranelift_codegen::ir::types::I8X16;
use cranelift_codegen::ir::{Opcode, Type};
pub use filter::LONG_RUNS;
pub use libcalls::{LONG_RUN, library_call};
use pages::{ROUND_CYCLES, Round};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use winner::{WINNER_CYCLES, Winner};

reasons! {
    NO_VECTORS "no-vector-unit" "looplift has no vector costs for this target";
    NO_LOWERING "no-vector-instruction" "the target has no vector form of an operation in the loop";
    GATHER "irregular-access" "an address is loaded or computed anew in each iteration, and is not known to advance by a fixed step";
}

/// No target protects or commits memory in smaller units.
const PAGE: i64 = 4096;
/// The cycles to spread a variable over the lanes before a vector loop, and gather it afterwards.
const VARIABLE_CYCLES: f32 = 4.0;

/// The vectors that hold one value for all lanes, lowest lanes first.
type Parts = SmallVec<[NodeId; 4]>;

/// How the main loop of a vector form runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Once, over all the whole groups. Only this can be shared with jammed copies.
    Whole,
    /// Once for each page.
    Paged,
    /// It may stop early.
    Search,
    /// Only a test is in lanes, and the [`filter`] has seen to its dependences.
    Filter,
}

/// A loop in vector form.
pub struct Vector {
    pub lanes: u32,
    /// The scalar body in the order that the lanes run it, which decides whether that is legal.
    pub lane_order: Vec<Stmt>,
    /// Has the scalar loop's counter, which now counts groups of `lanes` iterations.
    pub main: Loop,
    /// What replaces the scalar loop: `main`, the code around it, and the remainder.
    pub statements: Vec<Stmt>,
    pub style: Style,
    /// The cycles that the code around `main` takes.
    pub setup: f32,
    pub assumptions: Assumptions,
}

/// What the vectorizer needs to know of a loop's surroundings.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub target: &'a Target,
    pub scope: &'a Scope<'a>,
    pub live_out: &'a LiveOut,
    /// Whether to sort the statements by their dependences.
    pub sorts: bool,
    /// Whether the code around the vector loop may run scalar iterations of the body.
    pub has_scalar_form: bool,
}

struct Vectorizer<'a> {
    nodes: &'a mut Nodes,
    target: &'a Target,
    counter: NodeId,
    lanes: u32,
    /// The results and expressions that differ between lanes.
    varying: NodeSet,
    /// Rewrites what does not differ, and gives the counter's value in the first lane.
    scalar: Rewrite,
    /// The masked accesses whose lanes are sure to be in one page.
    in_page: Vec<Access>,
    defs: FxHashMap<NodeId, Parts>,
    /// For a read of what the previous iteration left: the last vector of that, and the value.
    previous: FxHashMap<NodeId, (NodeId, NodeId)>,
    vars: FxHashMap<Var, SmallVec<[Var; 4]>>,
    /// The variables that pass from each iteration to the next, and the value that they pass.
    handed: FxHashMap<Var, NodeId>,
    /// The variables that hold a running sum, each with that sum and its term.
    scanned: FxHashMap<Var, (NodeId, NodeId)>,
    /// Those of them that have been read.
    scans: Vec<scan::Scan>,
    /// The results of the body's statements.
    results: FxHashSet<NodeId>,
    /// The reductions that the loop carries, whose lanes may be mixed at will.
    sums: SmallVec<[Var; 4]>,
    /// Values and masks are derived from each other. An entry is `None` while it is being derived,
    /// so one that needs itself has no vector form.
    lows: FxHashMap<(NodeId, u32), Option<Parts>>,
    masks: FxHashMap<(NodeId, u32), Option<Parts>>,
    natives: FxHashMap<NodeId, u32>,
}

fn int_vector(bits: u32) -> Type {
    vector_of(Type::int(bits as u16).expect("a lane has the width of an integer"))
}

/// The vector form of `lp`, if its variables and operations allow one. Whether its accesses do is
/// for the dependence graph to say.
pub fn vectorize(nodes: &mut Nodes, setting: Setting, lp: &Loop) -> Result<Vector, Note> {
    let packed = bitmaps::vectorize(nodes, setting, lp).map(|vector| Ok((vector, None)));
    let (mut vector, search) = match packed.unwrap_or_else(|| groups(nodes, setting, lp)) {
        Ok(found) => found,
        Err(refusal) if setting.target.vectors == Vectors::None => return Err(refusal),
        Err(refusal) => return filter::vectorize(nodes, setting, lp).ok_or(refusal),
    };
    match search {
        Some(search) => search::finish(nodes, setting, lp, &mut vector, &search)?,
        None if vector.style == Style::Paged => {}
        None => vector.statements.extend(lp.remainder(nodes, vector.lanes.into()).map(Stmt::Loop)),
    }
    Ok(vector)
}

/// The vector form of the loop's whole groups of iterations. If it may leave, also how to find where.
fn groups(
    nodes: &mut Nodes,
    setting: Setting,
    lp: &Loop,
) -> Result<(Vector, Option<search::Search>), Note> {
    let Setting { target, scope, live_out, sorts, has_scalar_form } = setting;
    if target.vectors == Vectors::None {
        return Err(NO_VECTORS.note());
    }
    // Most loops fail here, and this costs least.
    if !any(&lp.body, |stmt| {
        matches!(stmt, Stmt::If(..) | Stmt::Exit(..)) || winner::chooses(nodes, stmt)
    }) {
        live_out.variables_allow(nodes, lp, &lp.body, true)?;
    }
    let (mut body, mut assumptions) = flatten(nodes, &scope.inside(lp), &lp.body)?;
    let may_break = lp.is_innermost() && has_scalar_form;
    let windows = may_break.then(|| windows::break_outside(nodes, lp, &mut body)).flatten();
    let search = match nothing_pinned(&body) {
        _ if windows.is_some() => windows,
        Ok(()) => None,
        Err(pinned) if !lp.is_innermost() => return Err(pinned),
        Err(pinned) => {
            Some(search::break_at_exits(nodes, scope, lp, &mut body, &mut assumptions, pinned)?)
        }
    };
    if search.is_none() {
        drop_joins(nodes, live_out, lp, &mut body);
    }
    let may_run_scalar = has_scalar_form && search.is_none();
    let winner = may_run_scalar.then(|| Winner::take(nodes, setting, lp, &mut body)).flatten();
    live_out.variables_allow(nodes, lp, &body, true)?;
    if let Some(winner) = &winner {
        winner.track(nodes, lp, &mut body);
        let kept = assigned(&body);
        prune(nodes, &mut body, &kept);
        assumptions.add(winner.assumptions.clone());
    }
    let mut lane_order = body.clone();
    lane_order.retain(|stmt| search.as_ref().is_none_or(|search| !search.reads_table(stmt)));
    transpose::unroll_along_rows(nodes, lp.counter, &mut body);
    let (varying, narrowest) = varying(nodes, lp.counter, &body)?;
    // Two vectors at a time halve the cost of a branch on the lanes, and the wait for a best key.
    let is_masked = lp.is_innermost() && masked::is_small_and_masked(&body);
    let doubles = lp.trips >= 64.0
        && (search.is_some() || narrowest >= 32 && (winner.is_some() || is_masked));
    let lanes = 128 / narrowest * if doubles { 2 } else { 1 };
    if search.is_none() && lp.is_innermost() && (sorts || order::reads_too_soon(nodes, &body)) {
        assumptions.add(order::sort(nodes, scope, lp, &mut body, lanes).ok_or(DEPENDENCE.note())?);
        lane_order.clone_from(&body);
    }
    let may_page = lp.is_innermost() && may_run_scalar && winner.is_none();
    let round = may_page.then(|| Round::new(nodes, lp, &body)).flatten();
    let (mut main, mut first) = (lp.groups(nodes, lanes.into()), &lp.counter.poly() * lanes.into());
    if let Some(round) = &round {
        (main.count, first) = (nodes.quotient(&round.length, lanes.into()), &first + &round.start);
    }
    // A variable of an inner loop passes on within its own lane.
    let crossing = assigned(&body).into_iter().filter(|_| lp.is_innermost());
    let handed =
        crossing.clone().filter_map(|var| Some((var, nodes.handed_on(&body, var)?))).collect();
    let scanned = crossing.filter_map(|var| {
        let (sum, term) = (nodes.passed_on(&body, var)?.1, nodes.scanned(&body, var)?);
        Some((var, (sum, nodes.resize(term, nodes.vars[var]))))
    });
    let scanned = scanned.collect();
    let mut vectorizer = Vectorizer {
        in_page: round.as_ref().map(|round| round.accesses.clone()).unwrap_or_default(),
        handed,
        scanned,
        results: body.iter().filter_map(Stmt::def).collect(),
        ..Vectorizer::new(nodes, target, lp, lanes, varying, first)
    };
    let (mut statements, mut after) = (Vec::new(), Vec::new());
    // The exits of a search read variables too, and `body` no longer has those reads.
    let runs = lp.nonempty && round.is_none() && legal("search-keeps-variables", search.is_none());
    let done = search.as_ref().map(|search| search.done);
    let is_added =
        |var| Some(var) == done || winner.as_ref().is_some_and(|winner| winner.owns(var));
    let mut setup = VARIABLE_CYCLES * assigned(&body).len() as f32;
    if let Some(winner) = &winner {
        vectorizer
            .spread_winner(winner, lp, &mut statements, &mut after)
            .ok_or(NO_LOWERING.note())?;
        setup += WINNER_CYCLES;
    }
    for var in assigned(&body).into_iter().filter(|&var| !is_added(var)) {
        let is_dead = search.is_none() && !live_out.contains(lp, var);
        let spread = vectorizer.spread(var, &body, runs || is_dead, &mut statements, &mut after);
        spread.ok_or(NO_LOWERING.note())?;
    }
    main.body = vectorizer.body(&body)?;
    statements.push(Stmt::Loop(main.clone()));
    statements.append(&mut after);
    let mut style = if search.is_some() { Style::Search } else { Style::Whole };
    if let Some(round) = round {
        statements = round.repeated(nodes, lp, lanes.into(), statements);
        (style, setup) = (Style::Paged, setup + ROUND_CYCLES);
    }
    Ok((Vector { lanes, lane_order, main, statements, style, setup, assumptions }, search))
}

/// What differs between iterations of the loop, and the width of the narrowest such value.
fn varying(nodes: &Nodes, counter: NodeId, body: &[Stmt]) -> Result<(NodeSet, u32), Note> {
    let (vars, mut varying, mut seen) = (assigned(body), NodeSet::default(), NodeSet::default());
    varying.insert(counter);
    let mut types = SmallVec::<[Type; 8]>::new();
    let mut refusal = None;
    walk(body, &mut |stmt| {
        let differs = stmt
            .uses()
            .into_iter()
            .fold(false, |so_far, node| mark(nodes, node, &mut varying, &mut seen) | so_far);
        // Rows that an outer loop reaches through a table are better jammed.
        if let Some(access) =
            stmt.access().filter(|access| access.base.is_some_and(|base| varying.contains(base)))
            && (stmt.def().is_none() || body.iter().any(Stmt::has_loop))
        {
            refusal = Some(GATHER.at(access.inst));
        }
        let ty = match stmt {
            Stmt::Get(_, var) | Stmt::Set(var, _) | Stmt::Reduce(var, ..) if vars.contains(var) => {
                nodes.vars[*var]
            }
            Stmt::Load(_, access) | Stmt::Store(_, access) if differs => access.ty,
            Stmt::Pure(def, ..) if differs => nodes[*def].ty,
            _ => return,
        };
        stmt.def().into_iter().for_each(|def| _ = varying.insert(def));
        types.push(ty);
    });
    types.extend(varying.iter().filter(|&node| !nodes.is_boolean(node)).map(|node| nodes[node].ty));
    if !types.iter().all(|&ty| is_lane_type(ty)) {
        refusal = Some(NO_LOWERING.note());
    }
    refusal.map_or_else(|| Ok((varying, types.iter().map(|ty| ty.bits()).min().unwrap_or(64))), Err)
}

fn mark(nodes: &Nodes, node: NodeId, varying: &mut NodeSet, seen: &mut NodeSet) -> bool {
    if !nodes[node].fixed && seen.insert(node) {
        let operands = nodes.operands(node);
        if operands
            .into_iter()
            .fold(false, |so_far, operand| mark(nodes, operand, varying, seen) | so_far)
        {
            varying.insert(node);
        }
    }
    varying.contains(node)
}

impl<'a> Vectorizer<'a> {
    /// For `lanes` iterations of `lp`, of which the lowest is `first`.
    fn new(
        nodes: &'a mut Nodes,
        target: &'a Target,
        lp: &Loop,
        lanes: u32,
        varying: NodeSet,
        first: Poly,
    ) -> Self {
        Vectorizer {
            scalar: Rewrite::counter(nodes, lp.counter, first),
            nodes,
            target,
            counter: lp.counter,
            lanes,
            varying,
            in_page: Vec::new(),
            defs: FxHashMap::default(),
            previous: FxHashMap::default(),
            vars: FxHashMap::default(),
            handed: FxHashMap::default(),
            scanned: FxHashMap::default(),
            scans: Vec::new(),
            results: FxHashSet::default(),
            sums: SmallVec::new(),
            lows: FxHashMap::default(),
            masks: FxHashMap::default(),
            natives: FxHashMap::default(),
        }
    }

    fn varies(&self, node: NodeId) -> bool {
        self.varying.contains(node) || self.nodes.depends(node, |node| self.varying.contains(node))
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
        self.nodes[node].ty
    }

    /// An operation that the target can compile.
    fn op(&mut self, op: Op, ty: Type, args: &[NodeId]) -> Option<NodeId> {
        price(self.target, self.nodes, op, ty, args)?;
        Some(self.nodes.raw(op, ty, args))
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
            return Some(self.nodes.cast(a, ty));
        }
        let args = [a, b].map(|source| self.nodes.cast(source, I8X16));
        let shuffled = self.op(Op::Shuffle(bytes), I8X16, &args)?;
        Some(self.nodes.cast(shuffled, ty))
    }

    /// A vector constant from its lanes.
    fn constant(&mut self, ty: Type, lane: impl Fn(u32) -> u64) -> NodeId {
        let bits = ty.lane_bits();
        let lanes = (0..ty.lane_count())
            .map(|at| u128::from(lane(at) & crate::ir::fold::mask(bits)) << (at * bits));
        self.nodes.raw(Op::Bits(lanes.sum()), ty, &[])
    }

    /// A scalar, already rewritten, in every lane.
    fn splat(&mut self, scalar: NodeId) -> Option<Parts> {
        let ty = vector_of(self.ty(scalar));
        let vector = match (self.nodes.constant(scalar), &self.nodes[scalar].kind) {
            (_, &Kind::Apply(Op::Bits(bits), _)) => self.constant(ty, |_| bits as u64),
            (Some(value), _) => self.constant(ty, |_| value as u64),
            _ => self.op(Op::Plain(Opcode::Splat), ty, &[scalar])?,
        };
        Some(Parts::from_elem(vector, self.parts(ty.lane_bits())))
    }

    /// Rewrites the counter as it is in one lane.
    fn at_lane(&mut self, lane: u32) -> Rewrite {
        let first = self.scalar.poly(self.nodes, &self.counter.poly());
        Rewrite::counter(self.nodes, self.counter, &first + i64::from(lane))
    }

    fn uniform(&mut self, node: NodeId) -> NodeId {
        self.scalar.node(self.nodes, node)
    }

    /// The node in lanes of its own type.
    fn value(&mut self, node: NodeId) -> Option<Parts> {
        let ty = self.ty(node);
        (ty.bits() >= self.floor() && is_lane_type(ty)).then_some(())?;
        if ty.is_int() { self.low(node, ty.bits()) } else { self.float(node) }
    }
}
