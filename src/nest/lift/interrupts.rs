//! Fuel checks and polls, which the fast nest does without.
//!
//! *Fuel.* The additions stay, so the fuel left is exact, and tidying turns them into one product
//! per loop. The guard checks that even the costliest path cannot exhaust the fuel. If it might,
//! the original runs, and stops where it always did. A nest is refused if it might do much work
//! that the original skips, since nothing would pay for that.
//!
//! *Meters.* A [cell](super::cells) that is compared with a limit and traps is treated like fuel.
//!
//! *Polls.* A copy of the outermost loop's poll runs before the guard, so whatever its handler does
//! to memory comes first. A nest that may run longer than [`POLL_CYCLES`] runs in strips of that loop,
//! with the poll and the guard before each. A strip is a range of the whole loop's iterations, so
//! its addresses keep their shape and the guard decides alike for all of them.

use super::shape::Shape;
use super::work::{Work, is_charged};
use super::{FUEL_SHAPE, Lift, Lifter, POLL_SHAPE, STRIP_TOO_LONG, UNCHARGED};
use crate::analysis::flow::LoopId;
use crate::analysis::poly::Poly;
use crate::ir::edges::{Edge, successors};
use crate::ir::effects::Effect;
use crate::ir::fold::{constant, is_word};
use crate::ir::{defining_block, defining_inst};
use crate::mutants::{legal, waived};
use crate::nest::form::build::is_signed;
use crate::nest::form::nodes::{Kind, MAX_COUNT, NodeId, Op};
use crate::nest::form::tree::{Loop, Stmt, Var};
use crate::nest::prove::{Space, Trust, claim, greatest};
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Block, FuncRef, Inst, InstructionData, Opcode, Value};

/// More fuel than this counts as this much, to keep the guard's arithmetic small.
const PLENTY: i64 = 1 << 55;
/// The most [`Work`] between two polls. Fast code does that much in about a millisecond.
const POLL_CYCLES: i64 = 1 << 23;

/// A branch whose first arm is the slow path of a fuel check or a poll.
pub enum Interrupt {
    Fuel(Value),
    Poll { load: Inst },
}

/// A check that passes if `value cc limit`, where the value is that of a meter.
pub struct MeterCheck {
    cell: usize,
    value: NodeId,
    cc: IntCC,
    limit: NodeId,
}

/// The poll that a loop starts with, in a form that can be copied in front of it.
pub struct Poll {
    /// Ends with the branch.
    pub block: Block,
    pub load: Inst,
    /// The header's parameter that holds the deadline. The slow path may pass on a new one.
    pub deadline: Option<usize>,
    /// The blocks of the slow path, each after its dominators.
    pub slow: Vec<Block>,
}

impl Shape<'_> {
    fn calls(self, block: Block, callees: &[FuncRef]) -> bool {
        self.func.layout.block_insts(block).any(|inst| {
            matches!(self.func.dfg.insts[inst], InstructionData::Call { func_ref, .. } if callees.contains(&func_ref))
        })
    }

    /// The interrupt that the `brif` ending `block` tests for.
    pub fn interrupt(self, block: Block) -> Option<Interrupt> {
        let (func, facts) = (self.func, self.effects.facts);
        if facts.fuel_checks.is_empty() && facts.polls.is_empty()
            || self.opcode(block) != Opcode::Brif
        {
            return None;
        }
        let InstructionData::IntCompare { cond: cc, args, .. } =
            func.dfg.insts[defining_inst(func, self.condition(block))?]
        else {
            return None;
        };
        let [slow, fast] = [0, 1].map(|arm| Edge { from: block, arm }.target(func));
        self.flow.contains(self.flow.loop_of(block)?, fast).then_some(())?;
        if cc == IntCC::SignedGreaterThanOrEqual
            && constant(func, args[1]) == Some(0)
            && self.calls(slow, &facts.fuel_checks)
        {
            return Some(Interrupt::Fuel(args[0]));
        }
        let load = defining_inst(func, args[0])?;
        let shared = func.dfg.insts[load].opcode() == Opcode::Load
            && matches!(self.effects.of(func, load), Effect::Opaque);
        let near = successors(func, slow).map(|edge| edge.1).chain([slow]);
        let handled = near.into_iter().any(|block| self.calls(block, &facts.polls));
        (shared && handled && func.layout.inst_block(load) == Some(block))
            .then_some(Interrupt::Poll { load })
    }

    /// The poll at the top of the loop, after any fuel check.
    pub fn leading_poll(self, id: LoopId) -> Option<Poll> {
        let (func, flow, header) = (self.func, self.flow, self.flow.loops[id].header);
        let fast = |from| Edge { from, arm: 1 };
        let block = match self.interrupt(header)? {
            Interrupt::Fuel(_) => fast(header).target(func),
            Interrupt::Poll { .. } => header,
        };
        let Interrupt::Poll { load } = self.interrupt(block)? else { return None };
        let test = func.dfg.inst_args(defining_inst(func, self.condition(block))?);
        let deadline = func.dfg.block_params(header).iter().position(|&param| param == test[1]);
        let (start, join) = (fast(block).sibling(), fast(block).target(func));
        let slow: Vec<Block> = flow
            .body(id)
            .iter()
            .copied()
            .filter(|&at| flow.dominates(start.target(func), at))
            .collect();
        let known = |value: Value| {
            let home = defining_block(func, value);
            !flow.contains(id, home)
                || slow.contains(&home)
                || value == test[0]
                || value == test[1] && deadline.is_some()
        };
        let closed = slow.iter().all(|&at| {
            successors(func, at).all(|edge| edge.1 == join || slow.contains(&edge.1))
                && func.layout.block_insts(at).all(|inst| func.dfg.inst_values(inst).all(known))
        });
        let passed = fast(block).values(func)?;
        let plain = passed.len() == usize::from(deadline.is_some())
            && passed.iter().all(|&value| value == test[1]);
        let flags = func.dfg.insts[load].memflags_data(&func.dfg)?;
        let readable = flags.notrap() && flags.aligned() && is_word(func.dfg.value_type(test[0]));
        let inputs =
            known(test[1]) && known(func.dfg.inst_args(load)[0]) && start.args(func).is_empty();
        // The handler must find memory as it is at the top of an iteration.
        let first = [header, block].into_iter().flat_map(|at| func.layout.block_insts(at));
        let quiet = first.filter(|&inst| inst != load).all(|inst| {
            let effect = self.effects.of(func, inst);
            !effect.may_write() && !effect.may_trap()
        });
        let rejoins = !slow.is_empty() && !slow.contains(&join);
        (closed && plain && readable && inputs && quiet && rejoins).then_some(Poll {
            block,
            load,
            deadline,
            slow,
        })
    }
}

impl Lifter<'_, '_> {
    /// Notes an interrupt whose slow path the walk is about to skip.
    pub(super) fn skip(&mut self, interrupt: Interrupt) -> Lift<()> {
        match interrupt {
            Interrupt::Fuel(fuel) => {
                let fuel = self.value(fuel)?;
                self.fuel_checks.push(fuel);
            }
            Interrupt::Poll { load } => {
                // Any other comparison of a shared load is the program's own.
                let insts = &self.shape.func.dfg.insts;
                let same = |poll: &&Poll| legal("poll-same-load", insts[poll.load] == insts[load]);
                self.poll.as_ref().filter(same).ok_or(POLL_SHAPE.at(load))?;
                self.polls += 1;
            }
        }
        Ok(())
    }

    /// The greatest total of `cost` over one run of `body`, as a fixed polynomial.
    fn worst(
        &mut self,
        body: &[Stmt],
        space: &Space,
        cost: &impl Fn(&mut Self, &Stmt) -> Option<i64>,
    ) -> Option<Poly> {
        let mut total = Poly::default();
        for stmt in body {
            total = &total + cost(self, stmt)?;
            if let Stmt::Loop(inner) = stmt {
                let (most, assumed) = greatest(&self.nodes, &inner.count, space, Trust::Likely)?;
                self.assumptions.add(assumed);
                let most = self.nodes.combine(Opcode::Smax, &most, &Poly::default());
                total =
                    &total + &self.worst(&inner.body, &space.inside(inner), cost)?.times(&most)?;
            } else {
                for arm in stmt.bodies() {
                    total = &total + &self.worst(arm, space, cost)?;
                }
            }
        }
        Some(total)
    }

    /// The variable that `node` was read from, and the most that it has moved since: up if
    /// `direction` is 1, and down if it is -1.
    fn charged(&mut self, node: NodeId, direction: i64) -> Option<(Var, i64)> {
        let (data, added) = self.nodes.split(node);
        let (least, most) = self.nodes.interval(&(&added * direction));
        // Moving the other way could wrap a full tank round to empty.
        (least >= 0 && most < 1 << 32).then_some((*self.reads.get(&data?)?, most as i64))
    }

    /// The first value of the variable that `checks` test, and the most that it can have moved at
    /// any of them. `body` starts with the root loop.
    fn spent(
        &mut self,
        checks: &[NodeId],
        direction: i64,
        [before, body]: [&[Stmt]; 2],
    ) -> Option<(NodeId, Poly)> {
        let fuel = self.charged(*checks.first()?, direction)?.0;
        let of_fuel = |lifter: &mut Self, node| {
            lifter.charged(node, direction).filter(|charge| charge.0 == fuel).map(|charge| charge.1)
        };
        let ahead =
            checks.iter().try_fold(0, |most, &check| Some(of_fuel(self, check)?.max(most)))?;
        let total = self.worst(body, &Space::default(), &|lifter, stmt| match *stmt {
            Stmt::Set(var, value) if var == fuel => of_fuel(lifter, value),
            _ => Some(0),
        })?;
        let start = before.iter().find_map(|stmt| match *stmt {
            Stmt::Set(var, start) if var == fuel => Some(start),
            _ => None,
        })?;
        Some((start, &total + ahead))
    }

    fn check_charged(&self, body: &[Stmt]) -> Lift<()> {
        let charged = is_charged(&self.nodes, self.target, body, &self.assumptions);
        if legal("fuel-pays-for-work", charged) { Ok(()) } else { Err(UNCHARGED.note()) }
    }

    /// Guards that no fuel check in `body`, which starts with the root loop, can fire.
    pub(super) fn guard_fuel(&mut self, before: &[Stmt], body: &[Stmt]) -> Lift<()> {
        let checks = std::mem::take(&mut self.fuel_checks);
        let Some(&first) = checks.first() else { return Ok(()) };
        let spent = self.spent(&checks, 1, [before, body]).filter(|_| self.nodes[first].ty == I64);
        let need = spent.map(|(start, spent)| {
            let start = self.nodes.symbol(start);
            let start = self.nodes.combine(Opcode::Smax, &start, &Poly::constant(-PLENTY));
            &-&(&start + &spent) + -1
        });
        if !need.is_some_and(|need| waived("fuel-is-enough") || self.guard(&need)) {
            return Err(FUEL_SHAPE.note());
        }
        self.check_charged(body)
    }

    /// Leaves it to [`guard_meters`](Self::guard_meters) that `cond` is `truth`, if it tests a meter.
    pub(super) fn skip_meter_check(&mut self, cond: NodeId, truth: bool) -> bool {
        let check = (0..self.held.len()).find_map(|cell| {
            let nodes = &mut self.nodes;
            let points = nodes.split(self.held[cell].value).0;
            let cond = nodes.truth(cond);
            let Kind::Apply(Op::Icmp(cc), args) = nodes[cond].kind.clone() else { return None };
            let cc = if truth { cc } else { cc.complement() };
            let sides = [(args[0], cc, args[1]), (args[1], cc.swap_args(), args[0])];
            let (value, cc, limit) = sides.into_iter().find(|&(value, _, limit)| {
                points.is_some() && nodes.split(value).0 == points && nodes[limit].fixed
            })?;
            self.counts.cells[cell].is_meter.then_some(MeterCheck { cell, value, cc, limit })
        });
        // The guard cannot test this until it has every count, so no load may rest on it.
        self.sure &= check.is_none();
        check.map(|check| self.meter_checks.push(check)).is_some()
    }

    /// Guards that no check of a meter in `body` can fail.
    pub(super) fn guard_meters(&mut self, before: &[Stmt], body: &[Stmt]) -> Lift<()> {
        let checks = std::mem::take(&mut self.meter_checks);
        for cell in 0..self.held.len() {
            let own: Vec<&MeterCheck> = checks.iter().filter(|check| check.cell == cell).collect();
            if !own.is_empty() {
                self.guard_meter(cell, &own, [before, body]).ok_or(FUEL_SHAPE.note())?;
            }
        }
        if checks.is_empty() { Ok(()) } else { self.check_charged(body) }
    }

    fn guard_meter(
        &mut self,
        cell: usize,
        checks: &[&MeterCheck],
        parts: [&[Stmt]; 2],
    ) -> Option<()> {
        use IntCC::*;
        let direction = self.counts.cells[cell].direction(self.shape)?;
        let values: Vec<NodeId> = checks.iter().map(|check| check.value).collect();
        let (start, spent) = self.spent(&values, direction, parts)?;
        checks.iter().try_for_each(|&&MeterCheck { cc, limit, .. }| {
            let (high, low, cc) =
                if direction < 0 { (start, limit, cc) } else { (limit, start, cc.swap_args()) };
            let strict = match cc.unsigned() {
                UnsignedGreaterThan => !waived("meter-strict"),
                UnsignedGreaterThanOrEqual => false,
                _ => return None,
            };
            let (extension, lesser) = match is_signed(cc) {
                true => (Opcode::Sextend, Opcode::Smin),
                false => (Opcode::Uextend, Opcode::Umin),
            };
            let [high, low] = [high, low].map(|node| {
                let is_wide = self.nodes[node].ty == I64;
                let wide = if is_wide { node } else { self.nodes.unary(extension, I64, node) };
                self.nodes.constant(wide).map_or(wide.poly(), Poly::constant)
            });
            let high = self.nodes.combine(lesser, &high, &Poly::constant(PLENTY));
            let room = &(&(&high - &low) - &spent) + -i64::from(strict);
            (self.guard(&low) && (waived("meter-is-enough") || self.guard(&room))).then_some(())
        })
    }

    /// Has the guard check that a fixed polynomial is not negative, unless it never could.
    fn guard(&mut self, poly: &Poly) -> bool {
        let proof = claim(&self.nodes, poly, &Space::default(), Trust::Possible);
        proof.map(|assumed| self.assumptions.add(assumed)).is_some()
    }

    /// How many iterations of the root have run before a strip, and how many it runs. `None` if all
    /// of them may run between two polls.
    pub(super) fn strip(&mut self, root: &Loop) -> Lift<Option<(NodeId, Poly)>> {
        let interval = i64::from(self.options.poll_interval.max(1));
        let too_long = STRIP_TOO_LONG.note();
        // An iteration counts as at least its share of the interval.
        let least = (POLL_CYCLES / interval).max(1);
        let budget = POLL_CYCLES.min(least * interval);
        let work = self.iteration_work(root, &Space::default(), least).ok_or(too_long)?;
        let all = work.times(&root.count).map(|all| self.nodes.interval(&all).1);
        if all.is_some_and(|all| all <= budget.into()) {
            return Ok(None);
        }
        let nodes = &mut self.nodes;
        let done = nodes.resumed(nodes.interval(&root.count).1.clamp(1, MAX_COUNT.into()) as i64);
        // Most runs have one strip, so the samples must include zero.
        let samples = (nodes.int(I64, -1), nodes.int(I64, 1), 4);
        self.nodes.sampler.outer_counters.insert(done, samples);
        // A handler may have lowered the loop's bound since the last strip.
        let left = &root.count - &done.poly();
        if !(self.guard(&(&-&work + budget)) && self.guard(&(&left + -1))) {
            return Err(too_long);
        }
        let nodes = &mut self.nodes;
        let work = nodes.combine(Opcode::Smax, &work, &Poly::constant(1));
        let most = nodes.combine(Opcode::Udiv, &Poly::constant(budget), &work);
        // A power of two leaves no remainder to vectors and jammed copies.
        let most = nodes.affine(I64, most);
        let (zeros, top) = (nodes.unary(Opcode::Clz, I64, most), nodes.int(I64, i64::MIN));
        let most = nodes.binary(Opcode::Ushr, top, zeros);
        let most = nodes.combine(Opcode::Umin, &nodes.as_poly(most), &Poly::constant(budget));
        Ok(Some((done, nodes.combine(Opcode::Umin, &left, &most))))
    }

    /// The most work in one iteration of a loop, in which an innermost one counts at least `least`.
    fn iteration_work(&mut self, of: &Loop, space: &Space, least: i64) -> Option<Poly> {
        let own = Work::new(&self.nodes, self.target, of).all.ceil() as i64;
        let own = if waived("poll-by-cost") { 1 } else { own };
        let mut total = Poly::constant(if of.is_innermost() { own.max(least) } else { own });
        let inside = space.inside(of);
        for inner in of.inner_loops() {
            let (most, assumed) = greatest(&self.nodes, &inner.count, &inside, Trust::Likely)?;
            self.assumptions.add(assumed);
            let most = self.nodes.combine(Opcode::Smax, &most, &Poly::default());
            total = &total + &self.iteration_work(inner, &inside, least)?.times(&most)?;
        }
        Some(total)
    }
}
