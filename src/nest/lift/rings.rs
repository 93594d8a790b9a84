//! Indices that wrap round, as a ring buffer's do.
//!
//! ```text
//! for i in 0..n { y[i] = ring[(i + k) & 1023] }
//!   =>   until done: p = (i + k) & 1023; m = min(n - i, 1024 - p); for j in 0..m { y[i + j] = ring[p + j] }; i += m
//! ```
//!
//! Between two wraps such an index is affine. So an innermost loop runs in strips that each end
//! before the next wrap of any index, with the guard before each. An index may wrap by a mask, by a
//! remainder or by a comparison, and may be computed from the counter or carried in a parameter.

use super::exact::Around;
use super::shape::Shape;
use super::{Lift, Lifter, MAY_WRAP};
use crate::analysis::flow::LoopId;
use crate::analysis::poly::Poly;
use crate::ir::defining_inst;
use crate::ir::fold::{constant, is_word, mask};
use crate::mutants::{legal, waived};
use crate::nest::form::nodes::{FAR, MAX_COUNT, NodeId};
use crate::transform::exit_test::{as_sum, comparison};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Inst, InstructionData, Opcode, Type, Value, ValueDef};
use smallvec::SmallVec;

/// Strips must be this long on average to pay for their guards.
const MIN_STRIP: i64 = 32;
/// No index steps further in one iteration.
const MAX_STEP: i64 = 1 << 16;

/// What the walk has found out about the indices of the root that wrap.
pub struct Rings {
    /// The scope of the root's body, and its counter.
    scope: usize,
    counter: NodeId,
    /// For each index, how many iterations may follow the first of a strip, as an unsigned number.
    room: SmallVec<[NodeId; 4]>,
    /// For those that wrap again and again, how far they go in between, and by what step.
    periods: SmallVec<[(Poly, i64); 4]>,
}

impl Rings {
    pub fn new(scope: usize, counter: NodeId) -> Self {
        Rings { scope, counter, room: SmallVec::new(), periods: SmallVec::new() }
    }
}

impl Shape<'_> {
    /// Whether `inst` may wrap its first operand round, and not so often that strips would be short.
    pub fn may_wrap(self, inst: Inst, forced: bool) -> bool {
        let (func, args) = (self.func, self.func.dfg.inst_args(inst));
        let is_long = |value| constant(func, value).is_none_or(|c| c >= MIN_STRIP as u64 || forced);
        match func.dfg.insts[inst].opcode() {
            Opcode::Band => {
                let is_mask = |value| constant(func, value).is_none_or(|c| c >> 30 == 0);
                args.iter().all(|&arg| is_long(arg) && is_mask(arg))
            }
            Opcode::Urem | Opcode::Srem => is_long(args[1]),
            // A test of the sign is that of a negative index, which the guard rules out.
            Opcode::Select => matches!(
                defining_inst(func, args[0]).map(|test| func.dfg.insts[test]),
                Some(InstructionData::IntCompare { args, .. }) if constant(func, args[1]) != Some(0)
            ),
            _ => false,
        }
    }

    /// What each iteration seems to add to a parameter of the header, unless it wraps round.
    pub fn ring_step(self, id: LoopId, param: Value) -> Option<i64> {
        let (func, flow) = (self.func, self.flow);
        is_word(func.dfg.value_type(param)).then_some(())?;
        let next = flow.back_edge(id).value(func, func.dfg.value_def(param).num())?;
        let step = |value| as_sum(func, value).filter(|sum| sum.0 == param).map(|sum| sum.1);
        let against_bound = |[a, b]: [Value; 2]| {
            let tests = |a, b| (a == param || step(a).is_some()) && self.is_steady(id, b);
            tests(a, b) || tests(b, a)
        };
        let arms: SmallVec<[Value; 2]> = match func.dfg.value_def(next) {
            ValueDef::Result(inst, _) => match func.dfg.insts[inst] {
                InstructionData::Binary {
                    opcode: Opcode::Band | Opcode::Urem | Opcode::Srem,
                    args,
                } => against_bound(args).then(|| args[..].into())?,
                InstructionData::Ternary { opcode: Opcode::Select, args } => {
                    let InstructionData::IntCompare { args: compared, .. } =
                        func.dfg.insts[defining_inst(func, args[0])?]
                    else {
                        return None;
                    };
                    against_bound(compared).then(|| args[1..].into())?
                }
                _ => return None,
            },
            ValueDef::Param(join, index) if flow.has(join) && flow.headed_by(join).is_none() => {
                against_bound(comparison(func, flow.idom(join)?)?.1).then_some(())?;
                flow.preds(join).iter().filter_map(|edge| edge.value(func, index)).collect()
            }
            _ => return None,
        };
        arms.into_iter()
            .find_map(step)
            .filter(|step| (1..=MAX_STEP).contains(&step.saturating_abs()))
    }

    /// Whether `value` is invariant, or is loaded from an invariant address.
    fn is_steady(self, id: LoopId, value: Value) -> bool {
        let value = as_sum(self.func, value).map_or(value, |sum| sum.0);
        match defining_inst(self.func, value).map(|inst| self.func.dfg.insts[inst]) {
            Some(InstructionData::Load { arg, .. }) if self.is_invariant(id, arg) => true,
            _ => self.is_invariant(id, value),
        }
    }
}

impl Lifter<'_, '_> {
    /// Whether `scope` lies in the body of a root that runs in strips between wraps.
    pub(super) fn is_in_ring(&self, scope: Option<usize>) -> bool {
        let mut chain = std::iter::successors(scope, |&at| self.scopes[at].parent);
        self.rings.as_ref().is_some_and(|rings| chain.any(|at| at == rings.scope))
    }

    /// `poly` as a fixed start and a constant step.
    fn progression(&self, poly: &Poly) -> Option<(Poly, i64)> {
        let counter = self.rings.as_ref().filter(|_| self.is_in_ring(self.scope))?.counter.symbol();
        let (start, step) = (poly.without(counter), poly.coefficient(counter).as_constant()?);
        (self.nodes.is_fixed(&start) && step.saturating_abs() <= MAX_STEP).then_some((start, step))
    }

    /// Ends the strip at most `room` iterations after its first.
    fn limit_strip(&mut self, room: NodeId, period: Option<(Poly, i64)>) {
        let rings = self.rings.as_mut().expect("an index wraps only in a ring");
        if !rings.room.contains(&room) {
            rings.room.push(room);
        }
        rings.periods.extend(period.filter(|period| !rings.periods.contains(period)));
    }

    /// `distance / step`, as unsigned numbers.
    fn steps_in(&mut self, distance: &Poly, step: i64) -> NodeId {
        let (distance, step) =
            (self.nodes.affine(I64, distance.clone()), self.nodes.int(I64, step));
        self.nodes.binary(Opcode::Udiv, distance, step)
    }

    /// The index that starts at `first`, in a strip that keeps it between 0 and `last`.
    fn within_ring(&mut self, first: &Poly, step: i64, last: &Poly) -> Option<Poly> {
        let ahead = if step > 0 { last - first } else { first.clone() };
        let room = self.steps_in(&(&ahead + i64::from(waived("ring-last-index"))), step.abs());
        self.limit_strip(room, Some((last + 1, step.abs())));
        Some(first.plus_scaled(&self.rings.as_ref()?.counter.poly(), step))
    }

    /// The greatest result of `opcode` with the fixed `bound`, on an operand that moves by `step`.
    fn last_index(&mut self, opcode: Opcode, bound: NodeId, step: i64) -> Option<Poly> {
        let ty = self.nodes[bound].ty;
        (self.nodes[bound].fixed && step != 0).then_some(())?;
        let bound =
            self.nodes.constant(bound).map_or_else(|| self.nodes.symbol(bound), Poly::constant);
        let last = &bound + -i64::from(opcode != Opcode::Band);
        let mut claims =
            vec![last.clone(), &-&bound + (mask(ty.bits()) >> 1).min(FAR as u64) as i64];
        if opcode == Opcode::Band && !waived("ring-mask-is-whole") {
            // The bits below the step's lowest never change, so the mask may leave those out.
            let low = Poly::constant((1 << step.trailing_zeros()) - 1);
            let whole = self.nodes.combine(Opcode::Bor, &bound, &low);
            let carries = self.nodes.combine(Opcode::Band, &whole, &(&whole + 1));
            claims.push(-&carries);
        }
        let needed =
            if self.options.forced() { 0 } else { 2 * MIN_STRIP * step.abs() - step.abs() };
        let is_possible = |poly: &Poly| self.nodes.interval(poly).1 >= 0;
        (claims.iter().all(is_possible) && is_possible(&(&last + -needed))).then_some(())?;
        claims.into_iter().for_each(|poly| self.claim(poly));
        Some(last)
    }

    /// A `band`, `urem` or `srem` of `operand`, a number of type `ty`, as an affine index.
    pub(super) fn wrapped_index(
        &mut self,
        opcode: Opcode,
        (operand, ty): (Poly, Type),
        bound: NodeId,
    ) -> Option<Poly> {
        let step = self.progression(&operand)?.1;
        let last = self.last_index(opcode, bound, step)?;
        let first = if opcode == Opcode::Band {
            let start = self.progression(&operand)?.0;
            self.nodes.combine(opcode, &start, &last)
        } else {
            let whole = self.exact(operand, ty, opcode == Opcode::Srem);
            if !waived("ring-dividend-sign") {
                self.claim(whole.clone());
            }
            // The guard divides before it has checked the divisor.
            let divisor = self.nodes.combine(Opcode::Umax, &(&last + 1), &Poly::constant(1));
            self.nodes.combine(Opcode::Urem, &self.progression(&whole)?.0, &divisor)
        };
        self.place_apart(&first);
        self.within_ring(&first, step, &last)
    }

    /// A remainder by a fixed divisor as a pure node, if it may be an index that wraps.
    pub(super) fn ring_remainder(&mut self, opcode: Opcode, args: &[NodeId]) -> Option<NodeId> {
        let (Opcode::Urem | Opcode::Srem, &[dividend, divisor]) = (opcode, args) else {
            return None;
        };
        let (nodes, ty) = (&mut self.nodes, self.shape.func.dfg.ctrl_typevar(self.inst));
        (self.screened.wraps && is_word(ty) && nodes[divisor].fixed && !nodes[dividend].data)
            .then_some(())?;
        let one = nodes.int(ty, 1);
        let is_positive = nodes.icmp(IntCC::SignedGreaterThanOrEqual, divisor, one);
        (waived("ring-divisor") || self.remove_check(is_positive, true)).then_some(())?;
        let divisor = self.nodes.binary(Opcode::Smax, divisor, one);
        Some(self.nodes.binary(opcode, dividend, divisor))
    }

    /// Has the samples put an index well away from the others, whatever they make of its mask.
    fn place_apart(&mut self, first: &Poly) {
        let others = self.rings.as_ref().map_or(0, |rings| rings.room.len() as i64);
        let sample = (self.nodes.int(I64, 1024 * (others + 1)), self.nodes.zero(I64), 0);
        if let Some(symbol) = first.as_symbol() {
            self.nodes.sampler.outer_counters.entry(NodeId::of(symbol)).or_insert(sample);
        }
    }

    /// For a `select` on a comparison of the counter: the arm that it takes at first, the arm that
    /// it takes later, and after how many iterations. Also how far the comparison has to go.
    fn turning_point(&mut self, args: &[NodeId]) -> Option<([NodeId; 2], Poly, Poly)> {
        let sides = [(args[0], [args[1], args[2]]), (self.nodes.not(args[0]), [args[2], args[1]])];
        sides.into_iter().find_map(|(holds, arms)| {
            let (margin, fall) = self.try_claims(|lifter| {
                let margin = lifter.margin(holds, false).or_else(|| {
                    let (gap, ty) = lifter.gap(holds, IntCC::NotEqual)?;
                    let distance = &gap * -lifter.progression(&gap)?.1.signum();
                    lifter.claim_within(
                        &distance,
                        0,
                        (mask(ty.bits()) >> 1).min(FAR as u64) as i64,
                    );
                    Some(&distance + -1)
                })?;
                lifter.progression(&margin).filter(|margin| margin.1 < 0)
            })?;
            let left = self.nodes.combine(Opcode::Smax, &(&margin + -fall), &Poly::default());
            let count = self.steps_in(&left, -fall);
            Some((arms, self.nodes.symbol(count), margin))
        })
    }

    /// How far an index goes from `reset` until it is reset again, if it is now `margin` short of that.
    fn period(&self, [now, reset]: [&Poly; 2], margin: &Poly, step: i64, ty: Type) -> (Poly, i64) {
        ((margin + &(&(now - reset) * step.signum())).wrapped(ty.bits()), step.abs())
    }

    /// A `select` that wraps or clamps an index, as an affine index.
    pub(super) fn selected_index(&mut self, args: &[NodeId]) -> Option<Poly> {
        self.is_in_ring(self.scope).then_some(())?;
        let (arms, count, _) = self.turning_point(args)?;
        let [(early, guarded), (late, also)] = [self.affine(arms[0])?, self.affine(arms[1])?];
        (!guarded && !also).then_some(())?;
        let ((early, step), (late, late_step)) =
            (self.progression(&early)?, self.progression(&late)?);
        let nodes = &mut self.nodes;
        let is_early = nodes.compare(IntCC::SignedGreaterThan, &count, &Poly::default());
        // The later arm may step otherwise, and then a strip that starts in it has one iteration.
        let later = if legal("ring-same-step", late_step == step) { MAX_COUNT } else { 0 };
        let [early, late, room, later] =
            [early, late, &count + -1, Poly::constant(later)].map(|poly| nodes.affine(I64, poly));
        let (first, room) =
            (nodes.select(is_early, early, late), nodes.select(is_early, room, later));
        let first = nodes.symbol(first);
        // Unless a parameter is reset with it, the later arm lasts, and one-iteration strips would too.
        (late_step == step || self.wraps_param || self.options.forced()).then_some(())?;
        self.limit_strip(room, None);
        Some(first.plus_scaled(&self.rings.as_ref()?.counter.poly(), step))
    }

    /// Ends the strip at the first iteration whose `next` value of a parameter is not a step on.
    pub(super) fn wrap_param(&mut self, now: NodeId, step: i64, next: NodeId) -> Option<()> {
        let ty = self.nodes[now].ty;
        let amount = self.nodes.int(ty, step);
        let stepped = self.nodes.binary(Opcode::Iadd, now, amount);
        let start = self.nodes.poly(now).and_then(|poly| self.progression(&poly))?.0;
        let (opcode, args) = self.nodes.plain(next).filter(|_| !self.nodes[next].data)?;
        let args = SmallVec::<[NodeId; 3]>::from_slice(args);
        match opcode {
            Opcode::Select => {
                let ([early, late], count, margin) = self.turning_point(&args)?;
                legal("ring-param-steps", early == stepped).then_some(())?;
                // What is subtracted from an index is its period.
                let period = match self.affine(late).and_then(|late| self.progression(&late.0))? {
                    (reset, 0) => self.period([&start, &reset], &margin, step, ty),
                    (late, _) => self.period([&start, &late], &Poly::default(), step, ty),
                };
                let room = self.nodes.affine(I64, count);
                self.limit_strip(room, Some(period));
            }
            Opcode::Band | Opcode::Urem | Opcode::Srem => {
                let bound = args[1 - args.iter().position(|&arg| arg == stepped)?];
                (opcode == Opcode::Band || bound == args[1]).then_some(())?;
                // No bit of the parameter may be masked away before it wraps.
                let last = self.last_index(opcode, bound, step)?;
                let first = self.nodes.affine(ty, start);
                let first = self.nodes.symbol(first);
                if !waived("ring-param-in-range") {
                    self.claim(first.clone());
                    self.claim(&last - &first);
                }
                if opcode == Opcode::Band && !waived("ring-param-masked") {
                    let kept = self.nodes.combine(opcode, &first, &last);
                    self.claim(&kept - &first);
                }
                self.within_ring(&first, step, &last)?;
            }
            _ => return None,
        }
        Some(())
    }

    /// Shortens a strip of `length` iterations, so that no index wraps in it.
    pub(super) fn until_wrap(&mut self, mut length: Poly) -> Lift<Poly> {
        let rings = self.rings.take().filter(|rings| !rings.room.is_empty());
        let Rings { scope, counter, room, periods } = rings.ok_or(MAY_WRAP.note())?;
        for room in room {
            let (nodes, most) = (&mut self.nodes, Poly::constant(MAX_COUNT - 1));
            let room = nodes.combine(Opcode::Umin, &nodes.as_poly(room), &most);
            length = nodes.combine(Opcode::Umin, &length, &(&room + 1));
        }
        let least = MIN_STRIP * (periods.len() as i64 + 1);
        for (period, step) in periods.iter().filter(|_| !self.options.forced()) {
            self.claim(period + -(least - 1) * step);
        }
        // What the walk claimed holds only until the next wrap.
        self.scopes[scope].around = Around::Loop(counter, Some(length.clone()));
        Ok(length)
    }
}
