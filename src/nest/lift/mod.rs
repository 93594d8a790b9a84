//! Lifts a nest of canonical loops into the structured form.
//!
//! The lifter walks the blocks in the order they run and evaluates each instruction to a node or a
//! statement. It changes nothing. What it assumes on the way, that checks pass, that indices do
//! not wrap, that enough fuel is left, becomes clauses for the guard, so the lifted nest equals the
//! original whenever the guard passes.

mod calls;
mod cells;
mod conversions;
mod counts;
mod exact;
mod exports;
mod interrupts;
mod loops;
mod memory;
mod quotients;
mod ragged;
mod rings;
mod screen;
mod shape;
mod values;
mod vectors;
mod work;

use super::depend::Arrays;
use super::form::kernel::{Assumptions, Clause, Kernel, Savings};
use super::form::lanes::{Lanes, rearranges_lanes};
use super::form::nodes::{Args, FAR, NodeId, Nodes};
use super::form::rewrite::Rewrite;
use super::form::tree::{Access, Leave, Stmt, Var};
use crate::analysis::alias::Aliases;
use crate::analysis::failure::is_failure;
use crate::analysis::flow::LoopId;
use crate::analysis::poly::Poly;
use crate::ir::edges::Edge;
use crate::ir::effects::{self, Effect};
use crate::ir::{series, terminator};
use crate::options::Options;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use crate::target::Target;
use crate::transform::unit::Unit;
use cells::Held;
use conversions::safe_conversion;
use counts::Counts;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Block, FuncRef, Inst, InstructionData, Opcode, Type, Value};
use exact::{Around, Scope};
pub use interrupts::Poll;
use interrupts::{Interrupt, MeterCheck};
use rings::Rings;
use rustc_hash::{FxHashMap, FxHashSet};
pub use screen::INNER_IRREGULAR;
use screen::Screened;
use shape::Shape;
use smallvec::SmallVec;

reasons! {
    pub UNCOUNTED "not-counted" "the number of iterations is not known when the loop starts";
    UNSUPPORTED "unsupported-instruction" "the nest tier does not model the loop's {op}";
    SHARED "shared-access" "the loop's {op} is of memory that another thread may use";
    BYTE_ORDER "byte-order" "an access is not in the target's byte order";
    TOO_COMPLEX "too-complex" "the loop's expressions or branches are nested too deeply";
    INNER_EXIT "inner-loop-breaks" "an inner loop can end early";
    MAY_WRAP "cannot-guard" "an index wraps, or a check fails, in a way that no guard can rule out";
    FUEL_SHAPE "fuel-not-bounded" "no bound is known on the fuel that the loop uses";
    POLL_SHAPE "poll-not-movable" "the loop does not start with a poll that could run before it";
    STRIP_TOO_LONG "poll-interval" "one iteration may run too long between two polls";
    UNCHARGED "uncharged-work" "a fast copy might do far more work than the fuel pays for";
    CLOBBERED "bound-is-stored" "a store in the loop may change a length or pointer that it reads",
        hint Regions;
}

type Lift<T> = Result<T, Note>;

/// Branches inside branches, which the walk and every later pass recurse on.
const MAX_NESTED_BRANCHES: usize = 12;

/// A lifted nest.
pub struct Lifted {
    pub nodes: Nodes,
    pub kernel: Kernel,
    pub arrays: Arrays,
    pub prelude: Prelude,
    /// The number of instructions in the original.
    pub size: usize,
    /// Whether scalar evolution gave a count, which may then rest on the branches before the nest.
    pub counted_by_evolution: bool,
    /// Whether its polynomials may have quotients of the root's counter: see [`ragged`].
    pub ragged: bool,
}

/// What comes before the guard.
#[derive(Default)]
pub struct Prelude {
    /// How many iterations of a search a copy of the original runs first.
    pub warm_up: u32,
    pub poll: Option<Poll>,
    /// If the nest runs in strips, the number of the root's iterations before this one.
    pub resumed: Option<NodeId>,
    /// If the strips end where an index wraps, the number of iterations that are left.
    pub left: Option<Poly>,
}

/// A loop that the walk is in.
struct Frame {
    id: LoopId,
    test: Option<Edge>,
    /// Whether this is the part of the last iteration that runs before the test.
    last_part: bool,
    at_bottom: bool,
    /// The arguments of the test's exit.
    tested: Option<Args>,
    weight: f32,
}

struct Lifter<'n, 'a> {
    unit: &'a Unit<'a>,
    options: &'a Options,
    target: &'a Target,
    shape: Shape<'a>,
    counts: &'n mut Counts<'a>,
    aliases: &'n Aliases<'n>,
    nodes: Nodes,
    lanes: Lanes,
    assumptions: Assumptions,
    root: LoopId,
    screened: Screened,
    /// Whether iterations may have run before the guard, so that the root's starts are not known.
    under_way: bool,
    ragged: bool,
    resumed: Option<NodeId>,
    left: Option<Poly>,
    rings: Option<Rings>,
    /// Whether a parameter of the root wraps round.
    wraps_param: bool,
    /// The loads that an earlier attempt hoisted and a store may hit.
    pinned_loads: &'n [Inst],
    /// The instruction being lifted.
    inst: Inst,
    env: FxHashMap<Value, NodeId>,
    nullary: FxHashMap<(InstructionData, Type), Inst>,
    /// The first call of each callee that has no effect, which stands for the others.
    callees: FxHashMap<FuncRef, Inst>,
    frames: Vec<Frame>,
    /// What holds in the arms of the branches that the walk is in.
    conditions: Vec<NodeId>,
    /// Instructions that may still be visited. Shared tails and last parts are visited again.
    budget: usize,
    /// The variable that each result of a `Get` was read from.
    reads: FxHashMap<NodeId, Var>,

    scopes: Vec<Scope>,
    scope: Option<usize>,
    claims: Vec<(Poly, Option<usize>, Inst)>,
    /// Claims with alternatives, one of which must hold in all iterations.
    choices: Vec<(Clause, Option<usize>, Inst)>,
    affine: FxHashMap<NodeId, Option<(Poly, bool)>>,
    /// How many more entries of `affine` may be worked out.
    derivations: usize,
    /// For each base of unsigned indices, the constant that its symbol includes.
    bases: FxHashMap<(Poly, Type), i64>,
    checks_removed: usize,
    counted_by_evolution: bool,

    /// Whether the original reaches this point if the claims so far hold.
    sure: bool,
    /// Whether a store was met in a loop whose count was not yet known.
    stored_uncounted: bool,
    extents: Vec<Option<(Poly, Poly)>>,
    loaded: FxHashMap<(NodeId, Type), NodeId>,
    watched: Vec<Access>,
    steering: Option<FxHashSet<Inst>>,
    /// One for each of the cells that `counts` has.
    held: Vec<Held>,
    first_values: Rewrite,

    fuel_checks: Vec<NodeId>,
    meter_checks: Vec<MeterCheck>,
    polls: usize,
    poll: Option<Poll>,
}

/// Lifts the nest under `root`. If it is a search, the guard will come after `warm_up` iterations.
pub fn lift(unit: &Unit, root: LoopId, warm_up: impl Fn() -> u32) -> Lift<Lifted> {
    let mut guessed = false;
    let lifted = attempt(unit, root, &warm_up, Some(&mut guessed)).or_else(|first| match guessed {
        // A counter in memory that a store may hit is why the loop has no count.
        true => attempt(unit, root, &warm_up, None)
            .map_err(|second| if second.reason == &UNCOUNTED { first } else { second }),
        false => Err(first),
    });
    lifted.map_err(|note| note.naming(unit.func))
}

/// With `guessed`, it takes cells to count and indices to wrap where they seem to, and says if any did.
fn attempt(
    unit: &Unit,
    root: LoopId,
    warm_up: &impl Fn() -> u32,
    guessed: Option<&mut bool>,
) -> Lift<Lifted> {
    const MAX_ATTEMPTS: usize = 3;
    let shape = Shape { func: unit.func, flow: unit.flow, effects: unit.effects };
    let mut counts = Counts::new(shape, unit.scev());
    let screened = screen::screen(shape, &mut counts, root, unit.options, guessed.is_some())?;
    guessed.into_iter().for_each(|it| *it = screened.wraps || !counts.cells.is_empty());
    let (size, warm_up) = (screened.size, if counts.is_search(root) { warm_up() } else { 0 });
    let aliases = Aliases::new(shape.func, shape.flow, shape.effects);
    let (mut pinned_loads, mut ragged) = (Vec::new(), false);
    for _ in 0..MAX_ATTEMPTS {
        let mut lifter = Lifter::new(unit, &mut counts, &aliases, (root, screened), &pinned_loads);
        lifter.nodes.reserve(size);
        lifter.nodes.reassociates = unit.effects.facts.reassociate_floats;
        lifter.env.reserve(2 * size);
        lifter.ragged = ragged;
        // Each strip loads the cells again, so the other counters must start afresh too.
        let reloads = lifter.poll.is_some() && !lifter.counts.cells.is_empty();
        lifter.under_way = warm_up > 0 || screened.wraps || reloads;
        (lifter.budget, lifter.derivations) = (4 * size + 64, 32 * size);
        match lifter.lift_root(size, warm_up) {
            Ok(Ok(lifted)) => return Ok(lifted),
            Ok(Err(clobbered)) => pinned_loads.extend(clobbered),
            Err(note) if note.reason == &UNCOUNTED && !pinned_loads.is_empty() => break,
            Err(note) if note.reason == &UNCOUNTED && !ragged && counts.may_be_ragged => {
                ragged = true
            }
            Err(note) => return Err(note),
        }
    }
    Err(pinned_loads.first().map_or(CLOBBERED.note(), |&inst| CLOBBERED.at(inst)))
}

impl<'n, 'a> Lifter<'n, 'a> {
    fn new(
        unit: &'a Unit<'a>,
        counts: &'n mut Counts<'a>,
        aliases: &'n Aliases<'n>,
        (root, screened): (LoopId, Screened),
        pinned_loads: &'n [Inst],
    ) -> Self {
        let shape = Shape { func: unit.func, flow: unit.flow, effects: unit.effects };
        Lifter {
            unit,
            options: unit.options,
            target: unit.target,
            shape,
            counts,
            aliases,
            nodes: Nodes::default(),
            lanes: Lanes::default(),
            assumptions: Assumptions::default(),
            root,
            screened,
            under_way: false,
            ragged: false,
            resumed: None,
            left: None,
            rings: None,
            wraps_param: false,
            pinned_loads,
            inst: terminator(shape.func, shape.flow.loops[root].header),
            env: FxHashMap::default(),
            nullary: FxHashMap::default(),
            callees: FxHashMap::default(),
            frames: Vec::new(),
            conditions: Vec::new(),
            budget: 0,
            reads: FxHashMap::default(),
            scopes: Vec::new(),
            scope: None,
            claims: Vec::new(),
            choices: Vec::new(),
            affine: FxHashMap::default(),
            derivations: 0,
            bases: FxHashMap::default(),
            checks_removed: 0,
            counted_by_evolution: false,
            sure: true,
            stored_uncounted: false,
            extents: Vec::new(),
            loaded: FxHashMap::default(),
            watched: Vec::new(),
            steering: None,
            held: Vec::new(),
            first_values: Rewrite::default(),
            fuel_checks: Vec::new(),
            meter_checks: Vec::new(),
            polls: 0,
            poll: shape.leading_poll(root),
        }
    }

    /// The lifted nest, or else the loads that must stay in it because a store may hit them.
    fn lift_root(mut self, size: usize, warm_up: u32) -> Lift<Result<Lifted, Vec<Inst>>> {
        let starts = self.args(self.shape.flow.entry(self.root))?;
        let mut body = Vec::new();
        self.start_cells();
        let (target, mut args) = self.lift_loop(self.root, starts, &mut body)?;
        let exports_vector = args.iter().any(|&arg| self.nodes[arg].ty.is_vector());
        if exports_vector && self.knows_lanes() && rearranges_lanes(&self.nodes, &body) {
            args = self.exported(target, args);
        }
        body.push(self.finish(target, &args));
        self.resolve_cells(&mut body)?;
        memory::commute_faults(&mut body, self.shape.effects.facts);
        let mut arrays = Arrays::find(&mut self.nodes, &mut body);
        if self.guard_cells(&arrays, &mut body)? {
            arrays = Arrays::find(&mut self.nodes, &mut body);
        }
        let savings = Savings {
            checks: self.checks_removed as u64,
            accesses: (self.watched.len() + self.held.len()) as u64,
            interrupts: (self.fuel_checks.len() + self.meter_checks.len() + self.polls) as u64,
            ..Savings::default()
        };
        let clobbered = self.clobbered_loads(&arrays);
        if !clobbered.is_empty() {
            return Ok(Err(clobbered));
        }
        self.settle_claims()?;
        let (before, rest) = body.split_at(body.iter().position(Stmt::has_loop).unwrap_or(0));
        self.guard_fuel(before, rest)?;
        self.guard_meters(before, rest)?;
        let extents = self.shape.effects.facts.extents.iter().zip(self.extents);
        let extents =
            extents.filter_map(|(stated, span)| span.map(|span| (stated.0, span.0, span.1)));
        self.nodes.extents = extents.collect();
        let kernel = Kernel { body, assumptions: self.assumptions, savings };
        let prelude = Prelude { warm_up, poll: self.poll, resumed: self.resumed, left: self.left };
        let Lifter { nodes, counted_by_evolution, ragged, .. } = self;
        Ok(Ok(Lifted { nodes, kernel, arrays, prelude, size, counted_by_evolution, ragged }))
    }

    fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("the walk is inside a loop")
    }

    fn args(&mut self, edge: Edge) -> Lift<Args> {
        self.values(&edge.values(self.shape.func).ok_or(UNSUPPORTED.note())?)
    }

    fn count_unknown(&self) -> bool {
        self.surroundings(self.scope).any(|around| matches!(around, Around::Loop(_, None)))
    }

    /// Lifts from `block` until control reaches `until`, and returns the arguments passed there.
    /// The last part of a loop ends at its test instead.
    fn walk(
        &mut self,
        mut block: Block,
        mut args: Args,
        until: Block,
        out: &mut Vec<Stmt>,
    ) -> Lift<Args> {
        let (func, flow) = (self.shape.func, self.shape.flow);
        loop {
            let id = self.frame().id;
            if let Some(inner) = flow.headed_by(block).filter(|&inner| inner != id) {
                (block, args) = self.lift_loop(inner, args, out)?;
            } else {
                self.env.extend(func.dfg.block_params(block).iter().copied().zip(args));
                let interrupt = self
                    .shape
                    .interrupt(block)
                    .filter(|_| self.options.is_enabled(Pass::Interrupts));
                for inst in func.layout.block_insts(block) {
                    self.inst = inst;
                    self.budget = self.budget.checked_sub(1).ok_or(TOO_COMPLEX.at(inst))?;
                    if !matches!(interrupt, Some(Interrupt::Poll { load }) if load == inst || self.is_condition_of(block, inst))
                    {
                        self.instruction(inst, out)?;
                    }
                }
                let test = self.frame().test.filter(|test| test.from == block);
                let edge = match (test, interrupt) {
                    (Some(test), _) => {
                        let leaving = self.args(test)?;
                        if self.frame().last_part {
                            return Ok(leaving);
                        }
                        self.frame().tested = Some(leaving);
                        self.pass_test(test)?;
                        Some(test.sibling())
                    }
                    (None, Some(interrupt)) => {
                        self.skip(interrupt).map(|()| Some(Edge { from: block, arm: 1 }))?
                    }
                    (None, None) => self.single_way(block, out)?,
                };
                (block, args) = match edge {
                    Some(edge) => (edge.target(func), self.args(edge)?),
                    None => self.diamond(block, out)?,
                };
            }
            if block == until {
                return Ok(args);
            }
        }
    }

    fn is_condition_of(&self, block: Block, inst: Inst) -> bool {
        self.shape.func.dfg.inst_results(inst) == [self.shape.condition(block)]
    }

    fn instruction(&mut self, inst: Inst, out: &mut Vec<Stmt>) -> Lift<()> {
        let dfg = &self.shape.func.dfg;
        let results: Args = match (self.shape.effects.of(self.shape.func, inst), dfg.insts[inst]) {
            (Effect::Branch, _) => Args::new(),
            (Effect::Load(access), _) => [self.load(inst, access, out)?].into_iter().collect(),
            (Effect::Store(access), _) => self.store(inst, access, out).map(|()| Args::new())?,
            (Effect::Pure, data) => {
                let args = self.values(dfg.inst_args(inst))?;
                match (self.pure(inst, &args), data) {
                    (Err(_), InstructionData::Load { arg, offset, flags, .. }) => {
                        let bytes = dfg.value_type(dfg.first_result(inst)).bytes();
                        let access = effects::Access {
                            address: arg,
                            offset: offset.into(),
                            bytes,
                            flags: dfg.mem_flags[flags],
                        };
                        [self.load(inst, access, out)?].into_iter().collect()
                    }
                    (results, _) => {
                        results?.iter().map(|&id| self.rounded(id).unwrap_or(id)).collect()
                    }
                }
            }
            (Effect::Check, data) => self.check(inst, data, out)?,
            (_, data) if data.opcode().is_call() => [self.call(inst, out)?].into_iter().collect(),
            _ => {
                let flags = series::flags(self.shape.func, inst);
                let shared =
                    flags.is_some_and(|it| self.shape.effects.is_shared(it.alias_region()));
                return Err(if shared { SHARED.at(inst) } else { UNSUPPORTED.at(inst) });
            }
        };
        let hoistable = !results.is_empty()
            && !dfg.insts[inst].opcode().can_load()
            && results.iter().all(|&node| self.nodes[node].fixed);
        // An access takes in the addition before it, and a branch its comparison.
        let weight = match dfg.insts[inst].opcode() {
            _ if hoistable => 0.0,
            Opcode::Jump | Opcode::Ireduce => 0.0,
            opcode if opcode.can_load() || opcode.can_store() => 0.3,
            Opcode::Uextend | Opcode::Icmp => 0.4,
            _ => 1.0,
        };
        self.frame().weight += if self.conditions.is_empty() { weight } else { weight / 2.0 };
        self.env.extend(dfg.inst_results(inst).iter().copied().zip(results));
        Ok(())
    }

    fn check(&mut self, inst: Inst, data: InstructionData, out: &mut Vec<Stmt>) -> Lift<Args> {
        let dfg = &self.shape.func.dfg;
        let args = self.values(dfg.inst_args(inst))?;
        let (fails, code, results) = match data {
            InstructionData::CondTrap { opcode, code, .. } => {
                let truth = self.nodes.truth(args[0]);
                (
                    if opcode == Opcode::Trapz { self.nodes.not(truth) } else { truth },
                    code,
                    Args::new(),
                )
            }
            InstructionData::IntAddTrap { code, .. } => {
                let results = self.pure(inst, &args)?;
                (results[1], code, results)
            }
            _ => {
                let ty = dfg.value_type(dfg.first_result(inst));
                let conversion = (data.opcode(), ty, args[0]);
                if let Some(pure) = safe_conversion(&mut self.nodes, conversion, &self.conditions) {
                    return Ok([pure].into_iter().collect());
                }
                let remainder = self.ring_remainder(data.opcode(), &args);
                if let Some(pure) = remainder.or_else(|| self.group_index(data.opcode(), &args)) {
                    return Ok([pure].into_iter().collect());
                }
                let def = self.nodes.def(ty);
                out.push(Stmt::Checked(def, inst, args));
                self.sure = false;
                return Ok([def].into_iter().collect());
            }
        };
        if !self.remove_check(fails, false) {
            out.push(Stmt::Trap(fails, code, inst));
            self.sure = false;
        }
        Ok(results)
    }

    /// Leaves it to the guard that a check's `cond` is `truth`, if possible.
    fn remove_check(&mut self, cond: NodeId, truth: bool) -> bool {
        if self.skip_meter_check(cond, truth) {
            return true;
        }
        let removed = self.options.is_enabled(Pass::GuardChecks)
            && (self.assume_where_reached(cond, truth) || self.assume(cond, truth));
        self.checks_removed += usize::from(removed);
        // The clause will mention the count, so it cannot be checked before the count is loaded.
        self.sure &= !(removed && self.count_unknown());
        removed
    }

    /// The edge by which the nest goes on from `block`, unless both arms of a `brif` may.
    fn single_way(&mut self, block: Block, out: &mut Vec<Stmt>) -> Lift<Option<Edge>> {
        let (func, flow, id) = (self.shape.func, self.shape.flow, self.frame().id);
        match self.shape.opcode(block) {
            Opcode::Jump => return Ok(Some(Edge::only(block))),
            Opcode::Brif => {}
            _ => return Err(UNSUPPORTED.at(self.inst)),
        }
        let cond = self.value(self.shape.condition(block))?;
        let mut arms = [0, 1].map(|arm| Edge { from: block, arm }).into_iter();
        let Some(exit) = arms.find(|edge| !flow.contains(id, edge.target(func))) else {
            return Ok(None);
        };
        let target = exit.target(func);
        if !(is_failure(func, target) && self.remove_check(cond, exit.arm == 1)) {
            if flow.contains(self.root, target) {
                return Err(INNER_EXIT.at(self.inst));
            }
            let truth = self.nodes.truth(cond);
            let leaves = if exit.arm == 0 { truth } else { self.nodes.not(truth) };
            out.push(Stmt::Exit(leaves, Leave::To(target), self.args(exit)?.into_iter().collect()));
            self.sure = false;
        }
        Ok(Some(exit.sibling()))
    }

    /// Lifts both arms of the `brif` that ends `block`, up to where they meet.
    fn diamond(&mut self, block: Block, out: &mut Vec<Stmt>) -> Lift<(Block, Args)> {
        let func = self.shape.func;
        let cond = self.value(self.shape.condition(block))?;
        let cond = self.nodes.truth(cond);
        let (join, loops) = self.shape.join(self.frame().id, block);
        let cond = if loops.contains(&true) { self.as_fixed(cond).unwrap_or(cond) } else { cond };
        if let Some(arm) = self.certain_arm(cond, loops) {
            let edge = Edge { from: block, arm };
            return Ok((edge.target(func), self.args(edge)?));
        }
        if self.conditions.len() == MAX_NESTED_BRANCHES {
            return Err(TOO_COMPLEX.at(self.inst));
        }
        let (outside, sure, held) = (self.scope, self.sure, self.held());
        let mut arms = SmallVec::<[(Vec<Stmt>, Args); 2]>::new();
        for arm in 0..2 {
            self.sure = false;
            self.conditions.push(if arm == 0 { cond } else { self.nodes.not(cond) });
            self.enter_arm(cond, arm == 0, loops[arm as usize]);
            let edge = Edge { from: block, arm };
            let (mut body, mut args) = (Vec::new(), self.args(edge)?);
            if edge.target(func) != join {
                args = self.walk(edge.target(func), args, join, &mut body)?;
            }
            args.extend(self.held());
            self.hold(&mut held.clone());
            arms.push((body, args));
            self.leave(outside);
            self.conditions.pop();
        }
        let [(mut then, first), (mut otherwise, second)] =
            arms.into_inner().expect("there are two arms");
        self.sure = sure
            && !then.iter().chain(&otherwise).any(|stmt| stmt.any(&Stmt::may_leave))
            && !self.count_unknown();
        let (mut merged, mut taken, mut after) = (Args::new(), SmallVec::new(), Vec::new());
        let defined_inside: FxHashSet<NodeId> =
            then.iter().chain(&otherwise).filter_map(Stmt::def).collect();
        for (a, b) in first.into_iter().zip(second) {
            if let Some(either) = self.either(cond, a, b) {
                merged.push(either);
                continue;
            }
            let nodes = &mut self.nodes;
            let (left, right) = (nodes.split(a).0, nodes.split(b).0);
            let outside = left == right
                && left
                    .is_none_or(|data| !nodes.depends(data, |node| defined_inside.contains(&node)));
            let shallow = nodes[a].depth.max(nodes[b].depth) < values::MAX_DEPTH;
            // A branch on the counter may be how an index wraps.
            let steady =
                nodes[cond].fixed || self.wraps_param && !nodes[cond].data && left.is_none();
            merged.push(if outside && (a == b || steady && shallow) {
                nodes.select(cond, a, b)
            } else {
                let var = self.var_for(&[a, b], &mut taken);
                then.push(Stmt::Set(var, a));
                otherwise.push(Stmt::Set(var, b));
                self.get(var, &mut after)
            });
        }
        out.push(Stmt::If(cond, then, otherwise));
        out.append(&mut after);
        self.hold(&mut merged);
        Ok((join, merged))
    }

    /// A comparison of pointers that advance together, such as LLVM's own overlap test, has one
    /// outcome for the whole nest.
    fn as_fixed(&mut self, cond: NodeId) -> Option<NodeId> {
        (!self.nodes[cond].fixed).then_some(())?;
        let margin = self.try_claims(|lifter| {
            lifter.margin(cond, false).filter(|margin| lifter.nodes.is_fixed(margin))
        })?;
        self.claim_within(&margin, -FAR, FAR);
        Some(self.nodes.compare(IntCC::SignedGreaterThanOrEqual, &margin, &Poly::default()))
    }

    /// The arm that is taken, or that the guard may as well insist on: the test before an inner
    /// loop that skips it when it would be empty or short.
    fn certain_arm(&mut self, cond: NodeId, loops: [bool; 2]) -> Option<u32> {
        if let Some(constant) = self.nodes.constant(cond) {
            return Some((constant == 0).into());
        }
        (self.nodes[cond].fixed && loops[0] != loops[1]).then_some(())?;
        let usual = self.nodes.sample(cond).iter().all(|&sample| (sample != 0) == loops[0]);
        (usual && self.assume(cond, loops[0])).then_some(loops[1].into())
    }

    /// Enters the scope of the arm that runs when `cond` is `taken`.
    fn enter_arm(&mut self, cond: NodeId, taken: bool, has_loop: bool) {
        if let Some(skipped) = self.nodes.skipped_if(cond, taken) {
            self.enter(Around::Unless(skipped));
        } else if has_loop {
            let holds = if taken { cond } else { self.nodes.not(cond) };
            let given = self.try_claims(|lifter| {
                lifter.margin(holds, false).or_else(|| {
                    // A number that is not negative and not zero is at least one.
                    let (gap, _) = lifter.gap(holds, IntCC::NotEqual)?;
                    (lifter.nodes.interval(&gap).0 >= 0 || lifter.is_given(&gap)).then(|| &gap + -1)
                })
            });
            given.map(|given| self.enter(Around::Given(given)));
        }
    }

    fn get(&mut self, var: Var, out: &mut Vec<Stmt>) -> NodeId {
        let def = self.nodes.get(var, out);
        self.reads.insert(def, var);
        def
    }

    /// A variable to hold one of `values`. Any that is not `taken` would be right, since each is
    /// read as soon as it matters. The one that the values derive from keeps a sum in one variable
    /// through inner loops and branches.
    fn var_for(&mut self, values: &[NodeId], taken: &mut SmallVec<[Var; 8]>) -> Var {
        let ty = self.nodes[values[0]].ty;
        let mut frontier: SmallVec<[NodeId; 16]> = values.into();
        let mut next = 0;
        let var = loop {
            let Some(&node) = frontier.get(next).filter(|_| next < 32) else {
                break self.nodes.vars.push(ty);
            };
            next += 1;
            match self.reads.get(&node) {
                _ if self.nodes[node].ty != ty || !self.nodes[node].data => {}
                Some(var) if !taken.contains(var) => break *var,
                _ => frontier.extend(self.nodes.operands(node)),
            }
        };
        taken.push(var);
        var
    }
}
