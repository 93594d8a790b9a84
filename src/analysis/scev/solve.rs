//! The formulas for the first iteration in which a test fails.

use super::roots::{first_reaching, first_zero, inverse};
use super::{Atom, Expr, Prover, Scev, Sign, Test};
use crate::analysis::flow::LoopId;
use crate::ir::fold::{compare, mask};
use crate::ir::terminator;
use crate::mutants::{legal, waived};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use smallvec::SmallVec;

pub(super) type Assumptions = SmallVec<[Test; 2]>;

/// A count that is exact if some invariant tests hold on entry to the loop.
#[derive(Clone, Debug)]
pub struct ExitCount {
    pub(super) count: Expr,
    pub(super) assumptions: Assumptions,
}

/// How many iterations are tried when no formula applies. It covers every 8-bit counter.
const MAX_ENUMERATED: u64 = 256;

/// Finds the first iteration in which one test fails.
pub(super) fn first_failure(scev: &mut Scev, id: LoopId, stay: Test) -> Option<ExitCount> {
    Solver { scev, id, prover: None, assumptions: SmallVec::new() }.solve(stay)
}

struct Solver<'s, 'a> {
    scev: &'s mut Scev<'a>,
    id: LoopId,
    /// At the end of the preheader, once it is needed.
    prover: Option<Prover>,
    assumptions: Assumptions,
}

impl Solver<'_, '_> {
    fn solve(&mut self, stay: Test) -> Option<ExitCount> {
        let formula = match stay.order() {
            Some(_) => self.ordered(stay),
            None => self.equality(stay).or_else(|| self.low_bits(stay)),
        };
        let assumptions = std::mem::take(&mut self.assumptions);
        if (formula.is_none() || !assumptions.is_empty())
            && let Some(count) = self.polynomial(stay).or_else(|| self.enumerated(stay))
        {
            let bits = self.scev.exprs.bits(stay.a);
            let bits = if count <= mask(bits) { bits } else { 64 };
            let count = self.scev.exprs.constant(count.into(), bits);
            return Some(ExitCount { count, assumptions: SmallVec::new() });
        }
        let count = self.scev.exprs.bounded(formula?)?;
        let hopeless = assumptions.iter().any(|&test| self.constant_answer(test) == Some(false));
        (!hopeless).then_some(ExitCount { count, assumptions })
    }

    fn constant_answer(&self, Test { cc, a, b }: Test) -> Option<bool> {
        let exprs = &self.scev.exprs;
        Some(compare(cc, exprs.as_constant(a)?, exprs.as_constant(b)?, exprs.bits(a)))
    }

    fn proves(&mut self, test: Test) -> bool {
        if let Some(answer) = self.constant_answer(test) {
            return answer;
        }
        let scev = &mut *self.scev;
        let prover = self.prover.get_or_insert_with(|| {
            let mut prover = Prover::local();
            prover.move_to(scev, terminator(scev.func, scev.flow.entry(self.id).from));
            prover
        });
        prover.proves(scev, test)
    }

    fn require(&mut self, test: Test) {
        if !self.proves(test) {
            self.assumptions.push(test);
        }
    }

    /// `a == b` or `a != b`, where the difference is affine with a constant step.
    fn equality(&mut self, stay: Test) -> Option<Expr> {
        let exprs = &mut self.scev.exprs;
        let (gap, bits) = (exprs.sub(stay.a, stay.b), exprs.bits(stay.a));
        let (start, step) = exprs.affine(gap, self.id)?;
        let step = exprs.as_constant(step).filter(|&step| step != 0)?;
        if stay.cc == IntCC::Equal {
            let one = exprs.constant(1, bits);
            let unequal = exprs.op(Opcode::Umin, start, one);
            return Some(exprs.sub(one, unequal));
        }
        // With `step = odd * 2^twos`, the gap closes only if `2^twos` divides it.
        let twos = step.trailing_zeros();
        let odd = (Sign::Signed.read(step, bits) >> twos) as u64;
        let scaled = exprs.linear(start, inverse(odd).wrapping_neg() as i64, 0);
        let [power, low, zero] = [1 << twos, (1 << twos) - 1, 0].map(|c| exprs.constant(c, bits));
        let count = exprs.op(Opcode::Udiv, scaled, power);
        if exprs.trailing_zeros(start) < twos {
            let a = exprs.op(Opcode::Band, scaled, low);
            self.require(Test { cc: IntCC::Equal, a, b: zero });
        }
        Some(count)
    }

    /// `a != b`, where `a` is a masked or extended counter. If `b` has no other bits, that is a test
    /// of both shifted to the top of the word.
    fn low_bits(&mut self, stay: Test) -> Option<Expr> {
        let exprs = &mut self.scev.exprs;
        let bits = exprs.bits(stay.a);
        (stay.cc == IntCC::NotEqual && exprs.is_invariant(stay.b, self.id)).then_some(())?;
        let (a, b, fits) = match exprs.as_atom(stay.a)? {
            Atom::Op(Opcode::Band, a, low) if exprs.bits(a) == bits => {
                let ones = exprs.as_constant(low).filter(|&low| low != 0)?;
                legal("scev-low-mask", ones & ones.wrapping_add(1) == 0).then_some(())?;
                let factor = 1i64 << (bits - ones.count_ones());
                let [a, b] = [a, stay.b].map(|side| exprs.linear(side, factor, 0));
                (a, b, Test::at_most(Sign::Unsigned, stay.b, low))
            }
            Atom::Extend(sign, a) => {
                let b = exprs.resize(stay.b, sign, exprs.bits(a));
                (a, b, Test { cc: IntCC::Equal, a: exprs.resize(b, sign, bits), b: stay.b })
            }
            _ => return None,
        };
        let count = self.equality(Test { a, b, ..stay })?;
        if fits.a != fits.b && !waived("scev-bound-fits") {
            self.require(fits);
        }
        Some(count)
    }

    /// An affine `a`, or the extension of one, that moves towards an invariant `b`.
    fn ordered(&mut self, stay: Test) -> Option<Expr> {
        let (sign, upward, gap) = stay.order()?;
        let (exprs, id) = (&mut self.scev.exprs, self.id);
        let bits = exprs.bits(stay.a);
        exprs.is_invariant(stay.b, id).then_some(())?;
        let (own_sign, counter) = match exprs.as_atom(stay.a) {
            Some(Atom::Extend(own, inner)) if own == sign || own == Sign::Unsigned => (own, inner),
            _ => (sign, stay.a),
        };
        let (start, step) = exprs.affine(counter, id)?;
        let direction = if upward { 1 } else { -1 };
        let start = exprs.resize(start, own_sign, bits);
        let step = exprs.resize(step, Sign::Signed, bits);
        let stride = exprs.linear(step, direction, 0);
        let (least, most) = own_sign.limits(exprs.bits(counter));
        let end = if upward { most } else { least };
        // The counter stops short of `end` by less than a stride, and by a known amount if a
        // power of two strides from a constant.
        let slack = match (exprs.as_constant(start), exprs.as_constant(stride)) {
            (Some(start), Some(stride)) if stride.is_power_of_two() => {
                exprs.constant((end - sign.read(start, bits)).abs() % i128::from(stride), bits)
            }
            _ => exprs.linear(stride, 1, -1),
        };
        let [one, end] = [1, end].map(|value| exprs.constant(value, bits));
        let inclusive = 1 - gap as i64;
        let margin = exprs.linear(slack, 1, inclusive);
        let furthest = exprs.plus_scaled(end, margin, -direction);
        let limit = exprs.linear(stay.b, 1, direction * inclusive);
        let towards =
            |a, b| if upward { Test::at_most(sign, a, b) } else { Test::at_most(sign, b, a) };
        let unit = exprs.as_constant(margin) == Some(0) && counter == stay.a;
        self.require(Test::at_most(Sign::Signed, one, stride));
        if !unit {
            self.require(towards(stay.b, furthest));
        }
        let stop = match self.proves(towards(start, limit)) {
            true => limit,
            false => {
                let opcode = match (sign, upward) {
                    (Sign::Signed, true) => Opcode::Smax,
                    (Sign::Signed, false) => Opcode::Smin,
                    (Sign::Unsigned, true) => Opcode::Umax,
                    (Sign::Unsigned, false) => Opcode::Umin,
                };
                self.scev.exprs.op(opcode, start, limit)
            }
        };
        let exprs = &mut self.scev.exprs;
        let distance = if upward { exprs.sub(stop, start) } else { exprs.sub(start, stop) };
        let rounding = exprs.sub(stride, one);
        let (rounded, divisor) =
            (exprs.add(distance, rounding), exprs.op(Opcode::Umax, stride, one));
        Some(exprs.op(Opcode::Udiv, rounded, divisor))
    }

    /// A recurrence of any degree with constant coefficients, against a constant.
    fn polynomial(&mut self, stay: Test) -> Option<u64> {
        let (exprs, id) = (&mut self.scev.exprs, self.id);
        let (bits, bound) = (exprs.bits(stay.a), exprs.as_constant(stay.b)?);
        let (recurrence, tested_bits) = match exprs.as_atom(stay.a) {
            Some(Atom::Op(Opcode::Band, a, low)) if stay.cc == IntCC::NotEqual && bound == 0 => {
                let low = exprs.as_constant(low).filter(|low| low & low.wrapping_add(1) == 0)?;
                (a, low.count_ones().min(bits))
            }
            _ => (stay.a, bits),
        };
        let chain = exprs.chain(recurrence, id)?.into_iter().map(|part| exprs.as_constant(part));
        let mut chain: SmallVec<[u64; 4]> = chain.collect::<Option<_>>()?;
        let Some((sign, upward, gap)) = stay.order() else {
            chain[0] = chain[0].wrapping_sub(bound);
            return (stay.cc == IntCC::NotEqual).then(|| first_zero(&chain, tested_bits))?;
        };
        let (direction, (least, most)) = (if upward { 1 } else { -1 }, sign.limits(bits));
        let read =
            |(k, &part)| direction * if k == 0 { sign } else { Sign::Signed }.read(part, bits);
        let chain: SmallVec<[i128; 4]> = chain.iter().enumerate().map(read).collect();
        let goal = direction * sign.read(bound, bits) + 1 - gap;
        first_reaching(&chain, goal, if upward { most } else { -least })
    }

    /// Any test of nothing but the loop's counters that fails soon.
    fn enumerated(&self, stay: Test) -> Option<u64> {
        let exprs = &self.scev.exprs;
        for n in 0..=MAX_ENUMERATED {
            let leaf = |atom| matches!(atom, Atom::Counter(id, _) if id == self.id).then_some(n);
            let (a, b) = (exprs.evaluate(stay.a, &leaf)?, exprs.evaluate(stay.b, &leaf)?);
            if !compare(stay.cc, a, b, exprs.bits(stay.a)) {
                return Some(n);
            }
        }
        None
    }
}
