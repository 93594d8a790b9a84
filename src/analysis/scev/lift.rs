//! The one crossing from expressions that wrap to true integers.
//!
//! Read each atom of an expression as an integer, and the polynomial is congruent to the
//! expression. If it is also proved to lie within the type's range, it is equal to it. Otherwise
//! the expression becomes an unknown of its own, which is always right.

use super::linear::{Knowledge, Sum, Term};
use super::{Atom, Expr, Scev, Sign};
use crate::analysis::flow::LoopId;
use crate::analysis::poly::{Monomial, Poly};
use crate::ir::defining_inst;
use crate::mutants::legal;
use cranelift_codegen::ir::{Opcode, Value};

impl Knowledge {
    /// The integer that `expr` is when read with `sign`.
    pub fn lift(&mut self, scev: &mut Scev, expr: Expr, sign: Sign) -> Sum {
        let bits = scev.exprs.bits(expr);
        if let Some(value) = scev.exprs.as_constant(expr) {
            return Sum::constant(sign.read(value, bits));
        }
        if let Some(Atom::Value(_, width, _)) = scev.exprs.as_atom(expr)
            && width == bits
        {
            return self.word(scev, expr, sign);
        }
        let exact = self.unwrapped(scev, expr, sign).map(|found| found.0);
        exact
            .or_else(|| self.neighbour(scev, expr, sign))
            .unwrap_or_else(|| self.word(scev, expr, sign))
    }

    /// The polynomial of `expr` as an integer, if it does not wrap, and how its values are read.
    pub fn unwrapped(&mut self, scev: &mut Scev, expr: Expr, sign: Sign) -> Option<(Sum, Sign)> {
        let bits = scev.exprs.bits(expr);
        let poly = scev.exprs.poly(expr).clone();
        let is_word = |symbol| matches!(scev.exprs.atom(symbol), Atom::Value(..) | Atom::Op(..));
        let readings = if poly.symbols().any(is_word) { 2 } else { 1 };
        [sign, sign.other()].into_iter().take(readings).find_map(|reading| {
            let mut sum = Sum::constant(poly.constant_term().into());
            for &(monomial, coefficient) in poly.variable_part().terms() {
                sum =
                    sum.plus(&self.monomial(scev, monomial, bits, reading), coefficient.into())?;
            }
            Some((self.fitted(sum, sign, bits)?, reading))
        })
    }

    /// `sum`, or the same moved by one period, if that lies in the type's range.
    fn fitted(&self, sum: Sum, sign: Sign, bits: u32) -> Option<Sum> {
        if legal("scev-no-wrap", self.is_within(&sum, sign.limits(bits))) {
            return Some(sum);
        }
        let period = Sum::constant(if sum.constant < 0 { 1 << bits } else { 0 });
        let moved = sum.plus(&period, 1).filter(|_| period.constant != 0)?;
        self.is_within(&moved, sign.limits(bits)).then_some(moved)
    }

    /// `expr` as a constant distance from an unknown that something is already known of.
    fn neighbour(&mut self, scev: &Scev, expr: Expr, sign: Sign) -> Option<Sum> {
        let (exprs, bits) = (&scev.exprs, scev.exprs.bits(expr));
        let variable = exprs.poly(expr).variable_part();
        self.terms().find_map(|term| {
            let Term::Word(other, _) = term else { return None };
            (exprs.bits(other) == bits && exprs.poly(other).variable_part() == variable)
                .then_some(())?;
            let gap =
                exprs.poly(expr).constant_term().wrapping_sub(exprs.poly(other).constant_term());
            let gap = Sum::constant(Sign::Signed.read(gap as u64, bits));
            self.fitted(gap.plus(&Sum::term(term), 1)?, sign, bits)
        })
    }

    pub fn counter(&mut self, id: LoopId) -> Sum {
        self.confine(Term::Counter(id), 0, i128::MAX);
        Sum::term(Term::Counter(id))
    }

    /// An integer congruent to `monomial` modulo 2^`bits`.
    fn monomial(&mut self, scev: &mut Scev, monomial: Monomial, bits: u32, sign: Sign) -> Sum {
        let poly = Poly::term(monomial, 1);
        let (width, sign) = match poly.as_symbol().map(|symbol| scev.exprs.atom(symbol)) {
            Some(Atom::Counter(id, 1)) => return self.counter(id),
            Some(Atom::Extend(sign, inner)) => return self.lift(scev, inner, sign),
            Some(Atom::Value(_, width, _)) => (width, sign),
            Some(Atom::Op(opcode, a, _)) => (scev.exprs.bits(a), sign_of(opcode)),
            _ => (bits, sign),
        };
        let expr = scev.exprs.intern(poly, width);
        self.word(scev, expr, sign)
    }

    /// `expr` as an unknown, with what its form says about it.
    fn word(&mut self, scev: &mut Scev, expr: Expr, sign: Sign) -> Sum {
        let (term, bits) = (Term::Word(expr, sign), scev.exprs.bits(expr));
        let this = Sum::term(term);
        if self.interval(term).is_none() {
            let (low, high) = sign.limits(bits);
            self.confine(term, low, high);
            let bounds = match scev.exprs.as_atom(expr) {
                Some(Atom::Value(value, width, _)) if width == bits => result_bounds(scev, value),
                Some(Atom::Op(opcode, a, b))
                    if scev.exprs.bits(a) == bits && sign_of(opcode) == sign =>
                {
                    self.operation(scev, &this, opcode, a, b)
                }
                _ => self.product_bounds(scev, expr, sign),
            };
            if let Some(bounds) = bounds.filter(|bounds| low <= bounds.0 && bounds.1 <= high) {
                self.confine(term, bounds.0, bounds.1);
            }
        }
        let twin = Term::Word(expr, sign.other());
        if self.interval(twin).is_some() {
            let twin = Sum::term(twin);
            let (signed, unsigned) =
                if sign == Sign::Signed { (&this, &twin) } else { (&twin, &this) };
            let most = Sign::Signed.limits(bits).1;
            let agree = self.least(signed, 0) >= 0 || self.greatest(unsigned, most) <= most;
            self.order(signed, 0, unsigned);
            if legal("scev-same-sign", agree) {
                self.order(unsigned, 0, signed);
            }
        }
        this
    }

    /// Relates `result` to the operands of its operation, and returns its bounds.
    fn operation(
        &mut self,
        scev: &mut Scev,
        result: &Sum,
        opcode: Opcode,
        a: Expr,
        b: Expr,
    ) -> Option<(i128, i128)> {
        use Opcode::*;
        let (bits, right) = (scev.exprs.bits(a), scev.exprs.as_constant(b));
        let [a, b] = [a, b].map(|operand| self.lift(scev, operand, sign_of(opcode)));
        let (x, y) = (self.span(&a), self.span(&b));
        match opcode {
            Umin | Smin | Band => [&a, &b].into_iter().for_each(|side| self.order(result, 0, side)),
            Umax | Smax | Bor => [&a, &b].into_iter().for_each(|side| self.order(side, 0, result)),
            Udiv if right.is_some() => {
                let multiple = result.times(b.constant)?;
                self.order(&multiple, 0, &a);
                self.order(&a, 1 - b.constant, &multiple);
            }
            Udiv | Urem | Ushr => self.order(result, 0, &a),
            _ => {}
        }
        match opcode {
            Umin | Smin => Some((x.0.min(y.0), x.1.min(y.1))),
            Umax | Smax => Some((x.0.max(y.0), x.1.max(y.1))),
            Bor | Bxor => Some((0, x.1.checked_add(y.1)?)),
            Urem => Some((0, y.1.saturating_sub(1))),
            Sshr => right.map(|shift| shift % u64::from(bits)).map(|by| (x.0 >> by, x.1 >> by)),
            _ => None,
        }
    }

    /// The bounds of `expr` if it is one product, or one binomial of a counter.
    fn product_bounds(&mut self, scev: &mut Scev, expr: Expr, sign: Sign) -> Option<(i128, i128)> {
        let [(monomial, 1)] = *scev.exprs.poly(expr).terms() else { return None };
        monomial.symbols().try_fold((1i128, 1i128), |(low, high), symbol| {
            let factor = match scev.exprs.atom(symbol) {
                Atom::Counter(id, k) => {
                    let n = self.counter(id);
                    let n = self.span(&n).1;
                    (
                        0,
                        (0..k.into()).try_fold(1i128, |c, i| {
                            Some(c.checked_mul(n.checked_sub(i)?)? / (i + 1))
                        })?,
                    )
                }
                _ if monomial.degree() == 1 => return None,
                _ => {
                    let factor =
                        self.monomial(scev, Monomial::of(symbol), scev.exprs.bits(expr), sign);
                    self.span(&factor)
                }
            };
            let ends = [(low, factor.0), (low, factor.1), (high, factor.0), (high, factor.1)];
            ends.into_iter().try_fold((i128::MAX, i128::MIN), |(low, high), (a, b)| {
                let product = a.checked_mul(b)?;
                Some((low.min(product), high.max(product)))
            })
        })
    }
}

/// The sign with which an operation reads its operands.
pub fn sign_of(opcode: Opcode) -> Sign {
    let signed = matches!(opcode, Opcode::Smin | Opcode::Smax | Opcode::Sshr);
    if signed { Sign::Signed } else { Sign::Unsigned }
}

/// What the instruction that defines an opaque value can give.
fn result_bounds(scev: &Scev, value: Value) -> Option<(i128, i128)> {
    use Opcode::*;
    Some(match scev.func.dfg.insts[defining_inst(scev.func, value)?].opcode() {
        Icmp | Fcmp => (0, 1),
        Popcnt | Clz | Ctz => (0, scev.func.dfg.value_type(value).bits().into()),
        Uload8 => Sign::Unsigned.limits(8),
        Uload16 => Sign::Unsigned.limits(16),
        Uload32 => Sign::Unsigned.limits(32),
        Sload8 => Sign::Signed.limits(8),
        Sload16 => Sign::Signed.limits(16),
        Sload32 => Sign::Signed.limits(32),
        _ => return None,
    })
}
