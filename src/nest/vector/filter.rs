//! Filters: loops whose iterations do nothing unless a test of the data passes.
//!
//! ```text
//! for i { if a[i] < limit { out[count++] = i } }
//!   =>   for g by 64 { bits = a[g..g+64] < limit, in lanes; for each set bit j { out[count++] = g + j } }
//! ```
//!
//! Only the test runs in lanes. The iterations that pass it run one by one and in order, so they may
//! hold anything: a compaction, a float sum, a recurrence, a check. No branch depends on one element.
//!
//! The test's loads run up to 64 iterations early, so they must not fault, and no store may reach
//! them in between. A store at a [running position](super::position) is checked for that before each
//! group, and if it is too close the scalar loop takes over.

use super::position::Position;
use super::{Setting, Style, Vector, Vectorizer, varying};
use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::depend::never_alias;
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes, Op};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{
    Access, Confine, Loop, Stmt, Var, accesses, any, assigned, edit_accesses, edit_bodies, size,
    walk,
};
use crate::nest::form::variables::{is_carried, reduction};
use crate::nest::prove;
use crate::nest::tidy::{forward_variables, prune};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I64};

/// The iterations whose tests fill one word.
pub const GROUP: i64 = 64;
/// A filter gains nothing on a run of a group or two, so it is judged on runs this many times as
/// long as expected.
pub const LONG_RUNS: f32 = 8.0;
/// If so many pass, a body with no branch is faster run for the whole group.
const MIN_DENSE: i64 = 40;
/// How many are expected to pass otherwise.
const SPARSE_TRIPS: f32 = 20.0;
/// The body for a whole group is unrolled up to this many statements.
const MAX_DENSE_STATEMENTS: usize = 24;
/// How many conditions of a body are tried.
const MAX_TESTS: usize = 3;
/// A confined access at a set bit adds its distance from the group's start to a masked address. With
/// this stride it stays in the null page.
const MAX_CONFINED_STRIDE: i64 = 32;

/// A loop's body, split by a test.
struct Filter {
    test: NodeId,
    /// The loads that the test needs.
    probe: Vec<Stmt>,
    /// What an iteration does if it passes.
    active: Vec<Stmt>,
    /// What one that fails still does: it adds these invariants to sums, such as fuel.
    amounts: Vec<(Var, NodeId)>,
    /// Whether it also makes stores, which the next iteration overwrites, as in
    /// `out[count] = x; count += keep`. If so, `idle_loads` has the loads that it makes.
    overwrites: bool,
    idle_loads: Vec<Stmt>,
}

/// The vector form of an innermost loop that is a filter.
pub(super) fn vectorize(nodes: &mut Nodes, setting: Setting, lp: &Loop) -> Option<Vector> {
    // The guard's claims may rest on a branch on the counter, which is confined only as such.
    let counts = |stmt: &Stmt| matches!(*stmt, Stmt::If(cond, ..) if !nodes[cond].data && !nodes[cond].fixed);
    (lp.is_innermost() && setting.has_scalar_form && !any(&lp.body, counts)).then_some(())?;
    let filter = tests(nodes, lp).into_iter().find_map(|(test, probe)| {
        [true, false]
            .into_iter()
            .find_map(|passes| Filter::new(nodes, setting, lp, (test, passes), probe.clone()))
    })?;
    filter.groups(nodes, setting, lp)
}

/// The conditions that depend on the loop's regular loads and on no other result, each with those loads.
fn tests(nodes: &Nodes, lp: &Loop) -> Vec<(NodeId, Vec<Stmt>)> {
    let roots = lp.body.iter().filter_map(|stmt| match *stmt {
        Stmt::If(node, ..) | Stmt::Set(_, node) | Stmt::Reduce(_, _, node) => Some(node),
        _ => None,
    });
    let (mut pending, mut seen) = (Vec::from_iter(roots.rev()), NodeSet::default());
    let mut found = Vec::new();
    while let Some(node) = pending.pop().filter(|_| found.len() < MAX_TESTS) {
        if !nodes[node].data || !seen.insert(node) {
            continue;
        }
        let is_test = nodes[node].ty == I8 && nodes.is_boolean(node);
        match is_test.then(|| loads_of(nodes, lp, node)).flatten() {
            Some(probe) => found.push((node, probe)),
            None => pending.extend(nodes.operands(node).into_iter().rev()),
        }
    }
    found
}

fn loads_of(nodes: &Nodes, lp: &Loop, test: NodeId) -> Option<Vec<Stmt>> {
    let mut used = NodeSet::default();
    nodes.reach(test, &mut used);
    let gives = |stmt: &Stmt| stmt.def().is_some_and(|def| used.contains(def));
    let probe: Vec<Stmt> = lp.body.iter().filter(|stmt| stmt.any(&gives)).cloned().collect();
    let is_regular = |stmt: &Stmt| matches!(stmt, Stmt::Load(_, access) if access.base.is_none());
    let moves = |stmt: &Stmt| stmt.access().is_some_and(|access| !access.is_invariant(nodes, lp));
    (probe.iter().all(is_regular) && probe.iter().any(moves)).then_some(probe)
}

/// The body of `lp` where `test` is `truth`. Its statements keep their results.
fn specialized(nodes: &mut Nodes, lp: &Loop, test: NodeId, truth: bool, kept: &[Var]) -> Vec<Stmt> {
    let (mut body, mut rewrite) = (lp.body.clone(), Rewrite::default());
    rewrite.nodes.insert(test, nodes.int(I8, truth.into()));
    rewrite.nodes.insert(nodes.not(test), nodes.int(I8, (!truth).into()));
    edit_bodies(&mut body, &mut |body| {
        body.iter_mut().for_each(|stmt| rewrite.shallow(nodes, stmt))
    });
    // The second pass joins up what the first took out of the branches.
    forward_variables(nodes, &mut body);
    forward_variables(nodes, &mut body);
    prune(nodes, &mut body, kept);
    body
}

/// The conditions of the `select_spectre_guard`s in `body`.
fn spectre_conditions(nodes: &Nodes, body: &[Stmt]) -> Vec<NodeId> {
    let mut used = NodeSet::default();
    walk(body, &mut |stmt| stmt.uses().into_iter().for_each(|node| nodes.reach(node, &mut used)));
    let guards = used.iter().filter_map(|node| nodes.plain(node));
    guards.filter(|guard| guard.0 == Opcode::SelectSpectreGuard).map(|guard| guard.1[0]).collect()
}

impl Filter {
    /// The loop as a filter, if it is idle wherever `test` differs from `passes`.
    fn new(
        nodes: &mut Nodes,
        setting: Setting,
        lp: &Loop,
        (test, passes): (NodeId, bool),
        probe: Vec<Stmt>,
    ) -> Option<Filter> {
        let mut kept = assigned(&lp.body);
        kept.retain(|var| is_carried(&lp.body, *var) || setting.live_out.contains(lp, *var));
        let (mut amounts, mut dropped, mut idle_loads) = (Vec::new(), Vec::new(), Vec::new());
        for stmt in specialized(nodes, lp, test, !passes, &kept) {
            match stmt {
                Stmt::Get(..) => {}
                Stmt::Load(def, ref access)
                    if !access.may_fault() || probe.iter().any(|load| load.def() == Some(def)) =>
                {
                    idle_loads.push(stmt)
                }
                Stmt::Reduce(var, opcode, value)
                    if nodes.vars[var].is_int()
                        && value == nodes.identity(opcode, nodes.vars[var]) => {}
                Stmt::Reduce(var, Opcode::Iadd, value)
                    if nodes[value].fixed
                        && legal(
                            "filter-sum-is-read",
                            reduction(&lp.body, var) == Some(Opcode::Iadd),
                        ) =>
                {
                    amounts.push((var, value))
                }
                Stmt::Store(_, access) if access.base.is_some() => dropped.push(access),
                Stmt::Set(..) | Stmt::Reduce(..) if waived("filter-idle") => {}
                _ => return None,
            }
        }
        let active = specialized(nodes, lp, test, passes, &kept);
        // A wrong path runs it for iterations that failed, so no Spectre guard may rest on the test.
        let known = [test, nodes.not(test)];
        let mut own = spectre_conditions(nodes, &lp.body);
        own.retain(|&cond| !nodes.depends(cond, |node| known.contains(&node)));
        let guards_stay = spectre_conditions(nodes, &active).iter().all(|cond| own.contains(cond));
        legal("spectre-filter", guards_stay).then_some(())?;
        let stops = any(&lp.body, Stmt::is_pinned);
        let is_safe = |load: &Stmt| load.access().is_some_and(|load| load.in_extent || !stops);
        legal("filter-loads-cannot-fault", probe.iter().all(is_safe)).then_some(())?;
        dropped.iter().all(|cell| is_overwritten(cell, &active, stops)).then_some(())?;
        let test = if passes { test } else { nodes.not(test) };
        let overwrites = !dropped.is_empty();
        Some(Filter { test, probe, active, amounts, overwrites, idle_loads })
    }

    /// What keeps the stores from the loads that pass them: assumptions, and the condition under
    /// which a group must not run, with the statements that it needs.
    fn hazards(
        &self,
        nodes: &mut Nodes,
        setting: Setting,
        lp: &Loop,
        out: &mut Vec<Stmt>,
    ) -> Option<(Assumptions, Option<NodeId>)> {
        let (inside, mut assumed, mut hazard) =
            (setting.scope.inside(lp), Assumptions::default(), None);
        // An idle iteration's store is in effect delayed, so every load passes it.
        let mut passing = accesses(&self.probe);
        if self.overwrites {
            passing.extend(accesses(&self.active));
            passing.extend(
                accesses(&self.idle_loads).into_iter().filter(|_| !waived("filter-idle-loads")),
            );
        }
        let order = accesses(&lp.body);
        let place = |access: &Access| order.iter().position(|other| other.0.inst == access.inst);
        for (store, _) in accesses(&self.active).into_iter().filter(|access| access.1) {
            let position = store.base.and_then(|_| Position::of(nodes, lp, &self.active, store));
            for &(load, _) in passing.iter().filter(|load| !load.1 && !never_alias(store, load.0)) {
                // Copies of one instruction may stand on both sides of the other.
                let last_load = order.iter().rposition(|other| other.0.inst == load.inst);
                let same_iteration = place(store)? < last_load? && !waived("filter-store-first");
                if store.base.is_none() {
                    let mut apart = inside.separate_ahead(nodes, store, load, GROUP - 1);
                    if same_iteration {
                        apart =
                            apart.zip(inside.separate(nodes, store, load)).map(|(a, b)| a.and(b));
                    }
                    assumed.add(prove::legal("filter-store-misses-test", apart)?);
                } else if !waived("filter-position-misses-test") {
                    let near =
                        position.as_ref()?.may_reach(nodes, lp, load, same_iteration, out)?;
                    hazard = Some(hazard.map_or(near, |any| nodes.binary(Opcode::Bor, any, near)));
                }
            }
            // Without a position, nothing says that the next iteration stores to the same cell.
            (position.is_some() || store.base.is_none() || !self.overwrites).then_some(())?;
        }
        Some((assumed, hazard))
    }

    /// A loop that leaves in `bits` a bit for each iteration of the group that passes.
    fn probe_loop(
        &self,
        nodes: &mut Nodes,
        setting: Setting,
        lp: &Loop,
        bits: Var,
    ) -> Option<Loop> {
        let tested = [&self.probe[..], &[Stmt::If(self.test, Vec::new(), Vec::new())]].concat();
        let (varying, narrowest) = varying(nodes, lp.counter, &tested).ok()?;
        let is_wide = accesses(&self.probe).iter().any(|load| load.0.bytes() == 8);
        let lanes = (128 / narrowest).max(if is_wide { 8 } else { 16 });
        let (counter, step) = (nodes.counter(), i64::from(lanes));
        let first = (&lp.counter.poly() * GROUP).plus_scaled(&counter.poly(), step);
        let mut vectorizer = Vectorizer::new(nodes, setting.target, lp, lanes, varying, first);
        let mut body = vectorizer.body(&self.probe).ok()?;
        let mask = vectorizer.mask(self.test, vectorizer.floor())?;
        let new = vectorizer.lane_bits(&mask);
        let (old, new) = (nodes.get(bits, &mut body), nodes.unary(Opcode::Uextend, I64, new));
        let [down, up] = [step, GROUP - step].map(|by| nodes.int(I64, by));
        let (old, new) =
            (nodes.binary(Opcode::Ushr, old, down), nodes.binary(Opcode::Ishl, new, up));
        body.push(Stmt::Set(bits, nodes.binary(Opcode::Bor, old, new)));
        let (count, trips) = (Poly::constant(GROUP / step), (GROUP / step) as f32);
        Some(Loop { counter, count, trips, nonempty: true, ..lp.with_body(body) })
    }

    /// A loop that runs the iterations of the group whose bits are set in `bits`. There are `count`.
    fn sparse_loop(nodes: &mut Nodes, active: &Loop, bits: Var, count: Poly) -> Option<Loop> {
        let mut body = Vec::new();
        let (left, minus_one) = (nodes.get(bits, &mut body), nodes.int(I64, -1));
        let below = nodes.binary(Opcode::Iadd, left, minus_one);
        body.push(Stmt::Set(bits, nodes.binary(Opcode::Band, left, below)));
        let mut lane = nodes.unary(Opcode::Ctz, I64, left);
        if accesses(&active.body).iter().any(|access| access.0.confine != Confine::No) {
            // Past a mispredicted latch, no bit is left.
            let last = nodes.int(I64, GROUP - 1);
            lane = nodes.binary(Opcode::Band, lane, last);
        }
        let iteration = &(&active.counter.poly() * GROUP) + &lane.poly();
        body.extend(
            Rewrite::counter(nodes, active.counter, iteration).copy_all(nodes, &active.body),
        );
        let mut confinable = true;
        edit_accesses(&mut body, &mut |access| {
            let moves = |symbol| nodes.depends(NodeId::of(symbol), |node| node == lane);
            let moving = access.offset.filter(|term, _| term.symbols().any(moves));
            if !moving.is_zero() {
                let (least, most) = nodes.interval(&moving);
                confinable &= access.confine == Confine::No
                    || least >= 0 && most < (GROUP * MAX_CONFINED_STRIDE).into();
                access.offset = &access.offset - &moving;
                let moving = nodes.affine(I64, moving);
                let joined = |base| nodes.raw(Op::Plain(Opcode::Iadd), I64, &[base, moving]);
                access.base = Some(access.base.map_or(moving, joined));
            }
        });
        let counter = nodes.counter();
        let (trips, scale) =
            (SPARSE_TRIPS, SPARSE_TRIPS / (LONG_RUNS * active.trips) * active.scale);
        confinable.then(|| Loop {
            counter,
            count,
            trips,
            scale,
            nonempty: false,
            ..active.with_body(body)
        })
    }

    /// The loop for the iterations that the groups leave. Re-rolling turns a branch's updates into
    /// selects, which make each address wait for the data, so the branch is put back where it can be.
    fn scalar_loop(&self, nodes: &mut Nodes, lp: &Loop) -> Loop {
        let is_probed = |stmt: &Stmt| self.probe.iter().any(|load| stmt.def() == load.def());
        let tested = lp.body.iter().rposition(is_probed).unwrap_or(0);
        let loads_first = accesses(&lp.body[..tested]).iter().all(|access| !access.1);
        if self.overwrites || !loads_first || !any(&lp.body, |stmt| matches!(stmt, Stmt::If(..))) {
            return lp.clone();
        }
        let mut active = self.active.clone();
        active.retain(|stmt| !is_probed(stmt));
        let idle =
            self.amounts.iter().map(|&(var, amount)| Stmt::Reduce(var, Opcode::Iadd, amount));
        let branch =
            Stmt::If(self.test, Rewrite::default().copy_all(nodes, &active), idle.collect());
        lp.with_body([&self.probe[..], &[branch]].concat())
    }

    fn groups(&self, nodes: &mut Nodes, setting: Setting, lp: &Loop) -> Option<Vector> {
        let mut main = lp.groups(nodes, GROUP);
        if self.overwrites && !waived("filter-last-store") {
            // One scalar iteration at least must follow, to make the store that stays.
            let rest = nodes.combine(Opcode::Smax, &(&lp.count + -1), &Poly::default());
            main.count = nodes.quotient(&rest, GROUP);
        }
        let (start, whole) = (&lp.counter.poly() * GROUP, &main.count * GROUP);
        let (assumptions, hazard) = self.hazards(nodes, setting, lp, &mut main.body)?;
        let (done, bits) = (nodes.vars.push(I64), nodes.vars.push(I64));
        if let Some(hazard) = hazard {
            let stop = vec![Stmt::Set(done, nodes.affine(I64, start.clone())), Stmt::Break];
            main.body.push(Stmt::If(hazard, stop, Vec::new()));
        }
        main.body.push(Stmt::Set(bits, nodes.zero(I64)));
        main.body.push(Stmt::Loop(self.probe_loop(nodes, setting, lp, bits)?));

        let (mut active, mut idle) = (lp.with_body(self.active.clone()), Vec::new());
        for &(var, amount) in &self.amounts {
            let (ty, each) = (nodes.vars[var], nodes.poly(amount)?);
            idle.push(Stmt::Reduce(var, Opcode::Iadd, nodes.affine(ty, &each * GROUP)));
            active.body.push(Stmt::Reduce(var, Opcode::Iadd, nodes.affine(ty, -&each)));
        }
        let set = nodes.get(bits, &mut main.body);
        let passing = nodes.unary(Opcode::Popcnt, I64, set).poly();
        idle.push(Stmt::Loop(Self::sparse_loop(nodes, &active, bits, passing.clone())?));
        let branches = any(&lp.body, |stmt| matches!(stmt, Stmt::If(..)));
        let (body, least) = if branches { (&self.active, GROUP) } else { (&lp.body, MIN_DENSE) };
        let is_dense =
            nodes.compare(IntCC::SignedGreaterThanOrEqual, &passing, &Poly::constant(least));
        let is_dense = nodes.raw(Op::Unlikely, I8, &[is_dense]);
        main.body.push(Stmt::If(is_dense, vec![Stmt::Loop(dense_loop(nodes, lp, body))], idle));

        let mut statements =
            vec![Stmt::Set(done, nodes.affine(I64, whole)), Stmt::Loop(main.clone())];
        let done = nodes.get(done, &mut statements).poly();
        let rest =
            self.scalar_loop(nodes, lp).part(nodes, &done, &lp.count - &done, GROUP as f32 / 2.0);
        statements.push(Stmt::Loop(Loop { is_remainder: true, ..rest }));
        let (lanes, lane_order, style) = (GROUP as u32, Vec::new(), Style::Filter);
        Some(Vector { lanes, lane_order, main, statements, style, setup: 0.0, assumptions })
    }
}

/// A loop that runs `body` for each iteration of the group.
fn dense_loop(nodes: &mut Nodes, lp: &Loop, body: &[Stmt]) -> Loop {
    let fits = |copies: &i64| *copies as usize * size(body) <= MAX_DENSE_STATEMENTS;
    let (counter, copies) = (nodes.counter(), [4, 2].into_iter().find(fits).unwrap_or(1));
    let first = (&lp.counter.poly() * GROUP).plus_scaled(&counter.poly(), copies);
    let unrolled = (0..copies)
        .flat_map(|copy| Rewrite::counter(nodes, lp.counter, &first + copy).copy_all(nodes, body));
    let (count, trips) = (Poly::constant(GROUP / copies), (GROUP / copies) as f32);
    Loop { counter, count, trips, nonempty: true, ..lp.with_body(unrolled.collect()) }
}

/// Whether an idle iteration's store to `cell` may be left to the next that is `active`. If the loop
/// `stops` anywhere, nothing that could be seen then may come between the two.
fn is_overwritten(cell: &Access, active: &[Stmt], stops: bool) -> bool {
    let stores = |stmt: &Stmt| matches!(stmt, Stmt::Store(_, own) if own.same_cell(cell) && own.flags == cell.flags);
    let is_seen = |stmt: &Stmt| stmt.is_pinned() || matches!(stmt, Stmt::Store(..));
    active
        .iter()
        .position(stores)
        .is_some_and(|at| legal("filter-overwritten-first", !stops || !any(&active[..at], is_seen)))
}
