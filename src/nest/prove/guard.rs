//! The one guard: turns the nest's clauses into the few comparisons that imply them.
//!
//! The guard evaluates polynomials in 64 bits. It also bounds their symbols so that no polynomial
//! can overflow; if a bound fails, the other comparisons do not matter. So it never wraps, and it
//! fails conservatively.

use crate::analysis::poly::{Poly, Symbol};
use crate::mutants::waived;
use crate::nest::form::kernel::{Assumptions, Clause};
use crate::nest::form::nodes::{NodeId, Nodes};
use std::collections::BTreeMap;

/// A term stays below this many bits, so that a sum of terms and a constant stays below 63.
const TERM_BITS: u32 = 57;
/// Implications are searched for among all pairs of clauses.
const MAX_CLAUSES: usize = 160;

/// What a guard checks.
#[derive(Default)]
pub struct Guard {
    /// Symbols with the range that each must lie in, where that is narrower than it is known to be.
    pub ranges: BTreeMap<Symbol, (i64, i64)>,
    pub clauses: Vec<Clause>,
}

fn bits((lo, hi): (i64, i64)) -> u32 {
    64 - (hi.max(0) | !lo.min(-1)).leading_zeros()
}

fn fits_word((least, most): (i128, i128)) -> bool {
    least >= i64::MIN.into() && most <= i64::MAX.into()
}

impl Guard {
    /// The guard that implies `assumptions`, or `None` if it could never pass or would be too long.
    pub fn new(nodes: &Nodes, assumptions: &Assumptions) -> Option<Guard> {
        let mut guard = Guard::default();
        for clause in assumptions.clauses() {
            guard.add(nodes, clause)?;
        }
        let polys: Vec<Poly> = guard.clauses.iter().flatten().cloned().collect();
        for poly in polys.iter().filter(|_| !waived("guard-cannot-overflow")) {
            guard.keep_small(nodes, poly)?;
        }
        let mut clauses = std::mem::take(&mut guard.clauses);
        clauses.retain(|clause| clause.iter().all(|poly| guard.interval(nodes, poly).0 < 0));
        clauses
            .iter_mut()
            .for_each(|clause| clause.retain(|poly| guard.interval(nodes, poly).1 >= 0));
        if clauses.len() > MAX_CLAUSES || clauses.iter().any(|clause| clause.is_empty()) {
            return None;
        }
        while let Some(clause) = clauses.pop() {
            if !clauses
                .iter()
                .chain(&guard.clauses)
                .any(|other| guard.implies(nodes, other, &clause))
            {
                guard.clauses.push(clause);
            }
        }
        guard.clauses.reverse();
        guard.drop_implied_ranges(nodes);
        Some(guard)
    }

    fn range(&self, nodes: &Nodes, symbol: Symbol) -> (i64, i64) {
        self.ranges.get(&symbol).copied().unwrap_or(nodes[NodeId::of(symbol)].range)
    }

    fn interval(&self, nodes: &Nodes, poly: &Poly) -> (i128, i128) {
        Nodes::interval_with(poly, |symbol| self.range(nodes, symbol))
    }

    fn narrow(&mut self, nodes: &Nodes, symbol: Symbol, least: i64, most: i64) -> Option<()> {
        let old = self.range(nodes, symbol);
        let new = (old.0.max(least), old.1.min(most));
        if new != old {
            self.ranges.insert(symbol, new);
        }
        (new.0 <= new.1).then_some(())
    }

    fn add(&mut self, nodes: &Nodes, clause: &Clause) -> Option<()> {
        if let [poly] = &clause[..]
            && let &[(term, times)] = poly.variable_part().terms()
            && term.degree() == 1
        {
            let (symbol, room) =
                (term.symbols().next()?, poly.constant_term().div_euclid(times.checked_abs()?));
            return match times > 0 {
                true => self.narrow(nodes, symbol, room.checked_neg()?, i64::MAX),
                false => self.narrow(nodes, symbol, i64::MIN, room),
            };
        }
        // Clauses about neighbouring accesses differ in constants. One with the least of each will do.
        let alike = |other: &&mut Clause| {
            other.len() == clause.len()
                && other.iter().zip(clause).all(|(a, b)| {
                    (a - b)
                        .as_constant()
                        .is_some_and(|gap| clause.len() == 1 || gap.unsigned_abs() <= 256)
                })
        };
        match self.clauses.iter_mut().find(alike) {
            Some(other) => {
                for (old, new) in other
                    .iter_mut()
                    .zip(clause)
                    .filter(|(old, new)| new.constant_term() < old.constant_term())
                {
                    *old = new.clone();
                }
            }
            None => self.clauses.push(clause.clone()),
        }
        (self.clauses.len() <= 4 * MAX_CLAUSES).then_some(())
    }

    /// Narrows symbols until `poly` cannot overflow.
    fn keep_small(&mut self, nodes: &Nodes, poly: &Poly) -> Option<()> {
        if fits_word(self.interval(nodes, poly)) {
            return Some(());
        }
        (poly.constant_term().unsigned_abs() <= 1 << 62 && poly.is_small()).then_some(())?;
        for &(term, times) in poly.variable_part().terms() {
            let room = TERM_BITS.checked_sub(bits((times, times)))?;
            let widths = |cap: u32| {
                term.symbols().map(|symbol| bits(self.range(nodes, symbol)).min(cap)).sum::<u32>()
            };
            let cap = (0..=TERM_BITS).rev().find(|&cap| widths(cap) <= room)?;
            for symbol in term.symbols() {
                let least = if nodes.is_pointer(NodeId::of(symbol)) { 0 } else { -1 << cap };
                if bits(self.range(nodes, symbol)) > cap {
                    self.narrow(nodes, symbol, least, (1 << cap) - 1)?;
                }
            }
        }
        Some(())
    }

    /// Whether `strong` implies `weak`, and is checked no later.
    fn implies(&self, nodes: &Nodes, strong: &Clause, weak: &Clause) -> bool {
        let follows = |from: &Poly| {
            weak.iter().any(|to| {
                let gap = to - from;
                gap.is_exact() && self.interval(nodes, &gap).0 >= 0
            })
        };
        stage(nodes, strong) <= stage(nodes, weak) && strong.iter().all(follows)
    }

    /// Drops the upper bound on a narrow symbol if a clause implies it. An index that is below the
    /// length of a 32-bit memory needs no check that it does not wrap.
    fn drop_implied_ranges(&mut self, nodes: &Nodes) {
        for (symbol, (least, most)) in self.ranges.clone() {
            let known = nodes[NodeId::of(symbol)].range;
            self.ranges.insert(symbol, (least, known.1));
            let bound = [&-&Poly::symbol(symbol) + most].into_iter().collect();
            let fits = |poly: &Poly| fits_word(self.interval(nodes, poly));
            if !(most < known.1
                && self.clauses.iter().flatten().all(fits)
                && self.clauses.iter().any(|clause| self.implies(nodes, clause, &bound)))
            {
                self.ranges.insert(symbol, (least, most));
            } else if least == known.0 {
                self.ranges.remove(&symbol);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty() && self.clauses.is_empty()
    }

    /// About how many instructions the guard takes.
    pub fn instructions(&self) -> usize {
        let terms = self.clauses.iter().flatten().map(|poly| 1 + poly.symbols().count());
        3 * self.ranges.len() + terms.sum::<usize>()
    }

    /// The loads and stores that it adds to those, once it has run out of registers.
    pub fn spills(&self) -> usize {
        const IN_REGISTERS: usize = 24;
        2 * self.instructions().saturating_sub(IN_REGISTERS)
    }
}

/// How many staged loads `clause` waits for.
pub fn stage(nodes: &Nodes, clause: &[Poly]) -> u32 {
    clause
        .iter()
        .flat_map(Poly::symbols)
        .map(|symbol| nodes[NodeId::of(symbol)].stage)
        .max()
        .unwrap_or(0)
}
