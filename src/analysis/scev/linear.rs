//! Linear inequalities over true integers, and a bounded search for their consequences.

use super::{Expr, Sign, Test};
use crate::analysis::flow::LoopId;
use smallvec::SmallVec;

/// The most combinations of inequalities that one question may try.
const MAX_COMBINATIONS: usize = 32;
/// Questions scan every entry, so past this many nothing more is learned.
const MAX_ENTRIES: usize = 192;

/// An unknown integer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Term {
    /// An expression's bits, read with a sign.
    Word(Expr, Sign),
    /// A loop's iteration number.
    Counter(LoopId),
}

/// `constant + sum of coefficient * term`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Sum {
    pub constant: i128,
    terms: SmallVec<[(Term, i128); 3]>,
}

impl Sum {
    pub fn constant(constant: i128) -> Sum {
        Sum { constant, terms: SmallVec::new() }
    }

    pub fn term(term: Term) -> Sum {
        Sum { constant: 0, terms: smallvec::smallvec![(term, 1)] }
    }

    /// `self + other * factor`, unless that overflows.
    pub fn plus(mut self, other: &Sum, factor: i128) -> Option<Sum> {
        self.constant = self.constant.checked_add(other.constant.checked_mul(factor)?)?;
        for &(term, coefficient) in &other.terms {
            let added = coefficient.checked_mul(factor)?;
            match self.terms.iter_mut().find(|own| own.0 == term) {
                Some(own) => own.1 = own.1.checked_add(added)?,
                None => self.terms.push((term, added)),
            }
        }
        self.terms.retain(|term| term.1 != 0);
        Some(self)
    }

    pub fn times(&self, factor: i128) -> Option<Sum> {
        Sum::default().plus(self, factor)
    }
}

/// A point that [`Knowledge::forget`] can return to.
#[derive(Clone, Copy)]
pub struct Mark(usize, usize, usize);

/// A stack of what is known.
#[derive(Default)]
pub struct Knowledge {
    /// Each term's least and greatest value. A later entry is tighter than an earlier one.
    intervals: Vec<(Term, i128, i128)>,
    /// Sums of several terms that are not negative.
    sums: Vec<Sum>,
    /// The comparisons that these came from.
    pub tests: Vec<Test>,
}

impl Knowledge {
    pub fn mark(&self) -> Mark {
        Mark(self.intervals.len(), self.sums.len(), self.tests.len())
    }

    pub fn forget(&mut self, mark: Mark) {
        self.intervals.truncate(mark.0);
        self.sums.truncate(mark.1);
        self.tests.truncate(mark.2);
    }

    pub fn is_full(&self) -> bool {
        self.intervals.len() + self.sums.len() + self.tests.len() >= MAX_ENTRIES
    }

    /// The terms that something is known of, the latest first.
    pub fn terms(&self) -> impl Iterator<Item = Term> {
        self.intervals.iter().rev().map(|entry| entry.0)
    }

    pub fn interval(&self, term: Term) -> Option<(i128, i128)> {
        self.intervals.iter().rev().find(|entry| entry.0 == term).map(|entry| (entry.1, entry.2))
    }

    pub fn confine(&mut self, term: Term, low: i128, high: i128) {
        let old = self.interval(term);
        let new = old.map_or((low, high), |old| (low.max(old.0), high.min(old.1)));
        if Some(new) != old {
            self.intervals.push((term, new.0, new.1));
        }
    }

    /// Records `low + gap <= high`.
    pub fn order(&mut self, low: &Sum, gap: i128, high: &Sum) {
        let sum = high.clone().plus(low, -1).and_then(|sum| sum.plus(&Sum::constant(gap), -1));
        let Some(sum) = sum.filter(|sum| !self.sums.contains(sum)) else { return };
        for &(term, coefficient) in &sum.terms {
            let Some(rest) = self.extreme(&sum, true, Some(term)) else { continue };
            match rest.checked_div_euclid(coefficient.saturating_abs()) {
                Some(bound) if coefficient > 0 => {
                    self.confine(term, bound.saturating_neg(), i128::MAX)
                }
                Some(bound) => self.confine(term, i128::MIN, bound),
                None => {}
            }
        }
        if sum.terms.len() > 1 {
            self.sums.push(sum);
        }
    }

    /// The greatest or least value of `sum` by the intervals alone, leaving out one term.
    fn extreme(&self, sum: &Sum, greatest: bool, without: Option<Term>) -> Option<i128> {
        let mut terms = sum.terms.iter().filter(|term| Some(term.0) != without);
        terms.try_fold(sum.constant, |total, &(term, coefficient)| {
            let (low, high) = self.interval(term)?;
            let end = if (coefficient > 0) == greatest { high } else { low };
            (end != i128::MAX).then(|| total.checked_add(coefficient.checked_mul(end)?))?
        })
    }

    /// A lower bound of `sum`. The search cancels one term after another against known sums, and
    /// stops once the bound reaches `enough`.
    pub fn least(&self, sum: &Sum, enough: i128) -> i128 {
        let mut best = self.extreme(sum, false, None).unwrap_or(i128::MIN);
        // No search can raise the bound past the greatest value that the intervals allow.
        let futile = |most| most < enough && enough != i128::MAX;
        if best >= enough
            || self.sums.is_empty()
            || self.extreme(sum, true, None).is_some_and(futile)
        {
            return best;
        }
        // Each entry is at most `sum` times its scale.
        let mut queue = vec![(sum.clone(), 1i128)];
        let mut next = 0;
        while let Some((current, scale)) = queue.get(next).cloned() {
            next += 1;
            for known in self.sums.iter().rev() {
                for &(term, theirs) in &known.terms {
                    let cancels =
                        |own: &&(Term, i128)| own.0 == term && (own.1 > 0) == (theirs > 0);
                    let Some(&(_, ours)) = current.terms.iter().find(cancels) else { continue };
                    let (ours, theirs) = (ours.saturating_abs(), theirs.saturating_abs());
                    let rest = current.times(theirs).and_then(|sum| sum.plus(known, -ours));
                    let Some(entry) = rest.zip(scale.checked_mul(theirs)) else { continue };
                    if let Some(low) = self.extreme(&entry.0, false, None) {
                        let rounded_up = low.div_euclid(entry.1) + i128::from(low % entry.1 != 0);
                        best = best.max(rounded_up);
                    }
                    if best >= enough || queue.len() > MAX_COMBINATIONS {
                        return best;
                    }
                    if !queue.contains(&entry) {
                        queue.push(entry);
                    }
                }
            }
        }
        best
    }

    /// An upper bound of `sum`, as for [`least`](Knowledge::least).
    pub fn greatest(&self, sum: &Sum, enough: i128) -> i128 {
        let least = sum.times(-1).map(|negated| self.least(&negated, enough.saturating_neg()));
        least.map_or(i128::MAX, i128::saturating_neg)
    }

    /// The bounds of `sum` by the intervals alone, with no search.
    pub fn span(&self, sum: &Sum) -> (i128, i128) {
        let [low, high] = [false, true].map(|greatest| self.extreme(sum, greatest, None));
        (low.unwrap_or(i128::MIN), high.unwrap_or(i128::MAX))
    }

    /// The tightest bounds of `sum` that the search finds.
    pub fn bounds(&self, sum: &Sum) -> (i128, i128) {
        (self.least(sum, i128::MAX), self.greatest(sum, -i128::MAX))
    }

    /// Whether `low + gap <= high` follows.
    pub fn is_ordered(&self, low: &Sum, gap: i128, high: &Sum) -> bool {
        high.clone().plus(low, -1).is_some_and(|sum| self.least(&sum, gap) >= gap)
    }

    pub fn is_within(&self, sum: &Sum, (low, high): (i128, i128)) -> bool {
        self.least(sum, low) >= low && self.greatest(sum, high) <= high
    }
}
