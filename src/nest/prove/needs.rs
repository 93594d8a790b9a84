//! The one place where facts about true integers come from: a proof, or a clause for the guard.
//!
//! A claim is that a polynomial is not negative anywhere in an iteration space. Counters are
//! eliminated from the inside out, each replaced by its first or its last value according to the
//! sign of its coefficient. What is left mentions only fixed symbols, and is either decided by
//! their ranges or left to the guard.

use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::Nest;
use crate::nest::form::nodes::NodeId;
use smallvec::SmallVec;

/// Holds if any of its polynomials, over fixed symbols, is not negative.
pub type Clause = SmallVec<[Poly; 2]>;

/// Where a claim has to hold.
#[derive(Clone, Default)]
pub struct Space {
    /// Counters with their counts, outer first. A count may mention the counters before it.
    pub loops: SmallVec<[(NodeId, Poly); 4]>,
    /// The place is not reached at all if one of these is not negative.
    pub unless: Clause,
}

/// Whether a clause may go to the guard.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// No: it must be proved.
    Proved,
    /// If it holds for plausible values.
    Likely,
    /// Unless it is known to be false.
    Possible,
}

impl Nest<'_> {
    /// A fixed polynomial that `poly` is never below in `space`.
    pub fn least(&mut self, poly: &Poly, space: &Space, trust: Trust) -> Option<Poly> {
        let mut bound = poly.clone();
        for (counter, count) in space.loops.iter().rev() {
            let symbol = counter.symbol();
            let slope = bound.coefficient(symbol);
            if slope.is_zero() {
                continue;
            }
            if slope.mentions(symbol) {
                return None;
            }
            let rises = self.rises(&slope, space, trust)?;
            bound = bound.without(symbol);
            if !legal("needs-last-iteration", rises) {
                bound = &bound + &slope.times(&(count + -1))?;
            }
        }
        (bound.is_exact() && bound.is_small() && self.nodes.is_fixed(&bound)).then_some(bound)
    }

    pub fn greatest(&mut self, poly: &Poly, space: &Space, trust: Trust) -> Option<Poly> {
        Some(-&self.least(&-poly, space, trust)?)
    }

    /// Whether `slope` is never negative, or never positive.
    fn rises(&mut self, slope: &Poly, space: &Space, trust: Trust) -> Option<bool> {
        if let Some(constant) = slope.as_constant() {
            return Some(constant >= 0);
        }
        let trust = if trust == Trust::Proved { trust } else { Trust::Likely };
        if waived("needs-slope-sign") || self.claim(slope, space, trust) {
            return Some(true);
        }
        self.claim(&-slope, space, trust).then_some(false)
    }

    /// Whether `poly` is, or can be guarded to be, not negative throughout `space`.
    pub fn claim(&mut self, poly: &Poly, space: &Space, trust: Trust) -> bool {
        self.attempt(|nest| {
            let least = nest.least(poly, space, trust);
            least.is_some_and(|least| {
                nest.require([least].into_iter().collect(), &space.unless, trust)
            })
        })
    }

    /// Whether `clause` holds, or can be left to the guard, wherever `unless` does not hold.
    pub fn require(&mut self, mut clause: Clause, unless: &Clause, trust: Trust) -> bool {
        clause.retain(|poly| poly.is_exact() && self.nodes.interval(poly).1 >= 0);
        if clause.iter().any(|poly| self.nodes.interval(poly).0 >= 0) {
            return true;
        }
        if clause.is_empty() || trust == Trust::Proved {
            return false;
        }
        clause.extend(unless.iter().cloned());
        if trust == Trust::Likely && !self.sampler.likely(&self.nodes, &clause) {
            return false;
        }
        if self.needs.last() != Some(&clause) {
            self.needs.push(clause);
        }
        true
    }

    /// Runs `attempt`, and keeps what it asked of the guard only if it succeeds.
    pub fn attempt(&mut self, attempt: impl FnOnce(&mut Self) -> bool) -> bool {
        let before = self.needs.len();
        let succeeded = attempt(self);
        if !succeeded {
            self.needs.truncate(before);
        }
        succeeded
    }

    /// Runs `plan`, and hands back what it asked of the guard, to be added if it is adopted.
    pub fn tentatively<T>(&mut self, plan: impl FnOnce(&mut Self) -> T) -> (T, Vec<Clause>) {
        let kept = std::mem::take(&mut self.needs);
        let result = plan(self);
        (result, std::mem::replace(&mut self.needs, kept))
    }
}
