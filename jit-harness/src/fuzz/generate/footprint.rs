//! Bounds the elements that one call can touch, and the work that it does.
//!
//! This interval analysis is what makes a program's promises true: a call is kept only if its
//! loops end soon and its arrays can be placed as the flags and facts claim.

use super::ast::*;
use super::style::{Style, control};
use super::wild::{self, Values};

/// The most statements that a call may execute.
const MAX_WORK: i128 = 12_000;
/// How far an unbounded search is taken to go, for placing its arrays.
const SEARCH_LENGTH: i128 = 40;

/// The integers from `low` to `high`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub low: i128,
    pub high: i128,
}

impl Interval {
    fn point(value: impl Into<i128>) -> Self {
        let value = value.into();
        Interval { low: value, high: value }
    }

    fn plus(self, other: Self) -> Self {
        Interval { low: self.low + other.low, high: self.high + other.high }
    }

    fn times(self, factor: i128) -> Self {
        let (a, b) = (self.low * factor, self.high * factor);
        Interval { low: a.min(b), high: a.max(b) }
    }

    fn join(self, other: Option<Self>) -> Self {
        let other = other.unwrap_or(self);
        Interval { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    pub fn within(self, low: impl Into<i128>, high: impl Into<i128>) -> bool {
        low.into() <= self.low && self.high <= high.into()
    }
}

/// What one call does to one array.
#[derive(Clone, Copy, Default)]
pub struct Reach {
    /// The indices, as true integers; none if the array is never touched.
    pub indices: Option<Interval>,
    /// Whether the machine's index wraps, and so may be anything in its type.
    pub wraps: bool,
}

struct Analysis<'a> {
    kernel: &'a Kernel,
    style: &'a Style,
    sizes: &'a [i64; SIZES],
    wild: Values,
    counters: Vec<Interval>,
    reach: [Reach; POINTERS],
    work: i128,
}

/// Each array's reach, or none if the call would run too long or break a promise of the code.
pub fn measure(
    kernel: &Kernel,
    style: &Style,
    sizes: &[i64; SIZES],
    wild: Values,
) -> Option<[Reach; POINTERS]> {
    let (counters, reach) = Default::default();
    let mut analysis = Analysis { kernel, style, sizes, wild, counters, reach, work: 0 };
    analysis.body(&kernel.body, 1)?;
    Some(analysis.reach)
}

/// The indices that survive extension to 64 bits unchanged, where that is a concern.
pub fn window(style: &Style) -> Option<Interval> {
    let low = if style.late_extension? { -1 << 31 } else { 0 };
    (style.index.bits() == 32).then_some(Interval { low, high: low + (1 << 32) - 1 })
}

impl Analysis<'_> {
    fn affine(&self, affine: &Affine) -> Interval {
        affine.terms.iter().fold(Interval::point(affine.constant), |sum, term| {
            let counter = term.counter.map_or(Interval::point(1), |depth| {
                self.counters.get(depth).copied().unwrap_or(Interval::point(0))
            });
            let size = term.size.map_or(1, |size| self.sizes[size]);
            sum.plus(counter.times(i128::from(term.coef) * i128::from(size)))
        })
    }

    /// A loop bound, which must be far from wrapping.
    fn bound(&self, affine: &Affine) -> Option<Interval> {
        Some(self.affine(affine)).filter(|bound| bound.within(-1 << 20, 1 << 20))
    }

    /// The value of a condition that is the same throughout the call.
    fn decide(&self, condition: &Expr) -> Option<bool> {
        let operand = |at: usize| match &condition.args[at].op {
            Op::Affine(affine) => self.bound(affine).filter(|value| value.low == value.high),
            _ => None,
        };
        let Op::Icmp(cc) = condition.op else { return None };
        Some(wild::holds(cc, operand(0)?.low as i64, operand(1)?.low as i64, 64))
    }

    fn expr(&mut self, expr: &Expr) -> Option<()> {
        expr.args.iter().try_for_each(|arg| self.expr(arg))?;
        let Op::Element(access) = &expr.op else { return Some(()) };
        let Home::Pointer(pointer) = self.kernel.arrays[access.array].home else { return Some(()) };
        let gathered = if expr.args.is_empty() { 0 } else { GATHER_MASK.into() };
        let mut indices = self.affine(&access.index).plus(Interval { low: 0, high: gathered });
        let wraps = window(self.style).is_some_and(|all| !indices.within(all.low, all.high));
        if let Some(row) = &access.row {
            let rows = self.affine(row);
            (rows.within(control::FIRST_ROW, control::LAST_ROW) && !wraps).then_some(())?;
            let pitch = self.style.row_pitch / i64::from(expr.ty.bytes());
            indices = indices.plus(rows.times(pitch.into()));
        }
        let reach = &mut self.reach[pointer];
        *reach = Reach { indices: Some(indices.join(reach.indices)), wraps: reach.wraps | wraps };
        Some(())
    }

    /// The values of a loop's counter and the most trips it makes.
    fn iterations(&self, kind: &Kind) -> Option<(Interval, i128)> {
        let from_zero = |trips: i128| (Interval { low: 0, high: trips - 1 }, trips);
        Some(match kind {
            Kind::Counted(counted) => {
                let (low, high) = (self.bound(&counted.low)?, self.bound(&counted.high)?);
                let sound = self.bound(&counted.step)?.low > 0
                    && (!counted.unsigned || low.low.min(high.low) >= 0)
                    && (counted.form != Form::TopExact || low.high <= high.low);
                sound.then_some((
                    Interval { low: low.low, high: high.high - 1 },
                    high.high - low.low,
                ))?
            }
            Kind::Wild(_) => {
                let (wild, mut seen) = (self.kernel.wild.as_ref()?, None);
                let trips = wild.run(self.wild, |counter| {
                    let index = wild::extend(counter, self.style.index.bits(), true);
                    seen = Some(Interval::point(index).join(seen));
                })? as i128;
                seen.filter(|_| wild.indexes).map_or(from_zero(trips), |seen| (seen, trips))
            }
            Kind::While => from_zero(BOUND_MASK.into()),
            _ => from_zero(SEARCH_LENGTH),
        })
    }

    /// Accounts for running `body` at most `times` times.
    fn body(&mut self, body: &[Stmt], times: i128) -> Option<()> {
        self.work += times * (body.len() as i128 + 1);
        (self.work <= MAX_WORK).then_some(())?;
        for stmt in body {
            stmt.args.iter().try_for_each(|arg| self.expr(arg))?;
            match stmt.kind {
                _ if stmt.is_loop() => {
                    let (counter, trips) = self.iterations(&stmt.kind)?;
                    if trips > 0 {
                        self.counters.push(counter);
                        stmt.bodies.iter().try_for_each(|body| self.body(body, times * trips))?;
                        self.counters.pop();
                    }
                }
                Kind::If if let Some(holds) = self.decide(&stmt.args[0]) => {
                    self.body(&stmt.bodies[usize::from(!holds)], times)?;
                }
                Kind::Break(_) if self.decide(&stmt.args[0]) == Some(true) => break,
                _ => stmt.bodies.iter().try_for_each(|body| self.body(body, times))?,
            }
        }
        Some(())
    }
}
