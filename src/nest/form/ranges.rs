//! The signed range of each integer node.

use super::nodes::{Kind, MAX_COUNT, NodeId, Nodes, Op};
use crate::analysis::poly::{Poly, Symbol};
use crate::ir::fold::{is_word, mask};
use cranelift_codegen::ir::{Opcode, Type};

/// An interval of true integers. Its ends saturate far outside any machine word.
pub type Interval = (i128, i128);

fn product(a: Interval, b: Interval) -> Interval {
    // Most factors are small coefficients, for which nothing saturates.
    if a.0 == a.1 && a.0.abs() < 1 << 32 && b.0.abs().max(b.1.abs()) < 1 << 80 {
        let (x, y) = (a.0 * b.0, a.0 * b.1);
        return (x.min(y), x.max(y));
    }
    let corners =
        [(a.0, b.0), (a.0, b.1), (a.1, b.0), (a.1, b.1)].map(|(x, y)| x.saturating_mul(y));
    const FAR: i128 = 1 << 120;
    corners
        .into_iter()
        .map(|c| c.clamp(-FAR, FAR))
        .fold((FAR, -FAR), |(lo, hi), c| (lo.min(c), hi.max(c)))
}

fn wide(range: (i64, i64)) -> Interval {
    (range.0.into(), range.1.into())
}

impl Nodes {
    /// The values that `poly` takes over the true integers, given each symbol's range.
    pub fn interval_with(poly: &Poly, range: impl Fn(Symbol) -> (i64, i64)) -> Interval {
        poly.terms().iter().fold((0, 0), |sum, &(monomial, coefficient)| {
            let factors = monomial.symbols().map(|symbol| wide(range(symbol)));
            let term = factors.fold(wide((coefficient, coefficient)), product);
            (sum.0 + term.0, sum.1 + term.1)
        })
    }

    pub fn interval(&self, poly: &Poly) -> Interval {
        Nodes::interval_with(poly, |symbol| self[NodeId::of(symbol)].range)
    }

    /// Whether the node is its low `bits` bits, extended with or without the sign.
    pub fn fits(&self, id: NodeId, bits: u32, signed: bool) -> bool {
        let ((lo, hi), half) = (wide(self[id].range), 1i128 << (bits - 1));
        bits >= self[id].ty.bits()
            || if signed { lo >= -half && hi < half } else { lo >= 0 && hi < 2 * half }
    }

    pub fn is_boolean(&self, id: NodeId) -> bool {
        self[id].range.0 >= 0 && self[id].range.1 <= 1
    }

    pub(super) fn range_of(&self, kind: &Kind, ty: Type) -> (i64, i64) {
        let max = (mask(ty.bits().min(64)) >> 1) as i64;
        let exact = match kind {
            _ if !is_word(ty) => None,
            Kind::Counter(_) => Some((0, MAX_COUNT.into())),
            Kind::Affine(poly) => Some(self.interval(poly)),
            Kind::Apply(Op::Icmp(_) | Op::Fcmp(_) | Op::Unlikely, _) => Some((0, 1)),
            Kind::Apply(Op::Plain(opcode), args) => self.range_of_op(*opcode, args, ty),
            _ => None,
        };
        let fits = |&(lo, hi): &Interval| lo >= (!max).into() && hi <= max.into();
        exact.filter(fits).map_or((!max, max), |(lo, hi)| (lo as i64, hi as i64))
    }

    fn range_of_op(&self, opcode: Opcode, args: &[NodeId], ty: Type) -> Option<Interval> {
        use Opcode::*;
        let range = |index: usize| wide(self[args[index]].range);
        if matches!(opcode, Select | SelectSpectreGuard) {
            return Some((range(1).0.min(range(2).0), range(1).1.max(range(2).1)));
        }
        if args.is_empty() || !args.iter().all(|&arg| is_word(self[arg].ty)) {
            return None;
        }
        let unsigned = |index: usize| match range(index) {
            (lo, hi) if lo >= 0 => (lo, hi),
            _ => (0, mask(self[args[index]].ty.bits()).into()),
        };
        let (a, b) = (range(0), range(args.len() - 1));
        let constant = (b.0 == b.1).then_some(b.0);
        let shift = constant.map(|by| by.rem_euclid(ty.bits().into()));
        let positive = constant.filter(|&c| c > 0);
        Some(match opcode {
            Sextend | Ireduce => a,
            Uextend => unsigned(0),
            Iadd => (a.0 + b.0, a.1 + b.1),
            Isub => (a.0 - b.1, a.1 - b.0),
            Ineg => (-a.1, -a.0),
            Iabs => (0, a.1.max(-a.0)),
            Imul => product(a, b),
            Ishl => (a.0 << shift?, a.1 << shift?),
            Sshr => (a.0 >> shift?, a.1 >> shift?),
            Ushr => (unsigned(0).0 >> shift.unwrap_or(64), unsigned(0).1 >> shift.unwrap_or(0)),
            Udiv => (0, unsigned(0).1 / positive.unwrap_or(1)),
            Urem => (0, positive? - 1),
            Sdiv => (a.0 / positive?, a.1 / positive?),
            Srem => (if a.0 >= 0 { 0 } else { 1 - positive? }, positive? - 1),
            Band => (0, unsigned(0).1.min(unsigned(1).1)),
            Umin => (unsigned(0).0.min(unsigned(1).0), unsigned(0).1.min(unsigned(1).1)),
            Umax if a.0 >= 0 && b.0 >= 0 => (a.0.max(b.0), a.1.max(b.1)),
            Smin => (a.0.min(b.0), a.1.min(b.1)),
            Smax => (a.0.max(b.0), a.1.max(b.1)),
            Bor | Bxor => {
                let limit = (a.1.max(b.1).max(-a.0 - 1).max(-b.0 - 1) as u128 + 1)
                    .next_power_of_two() as i128;
                (if a.0 >= 0 && b.0 >= 0 { 0 } else { -limit }, limit - 1)
            }
            Popcnt | Clz | Ctz => (0, ty.bits().into()),
            _ => return None,
        })
    }
}
