//! How often a loop takes its back edge, unless it traps or a call does not return.
//!
//! An exit has a count if its test runs once in every iteration: the number of the first iteration
//! in which the test says to leave. The loop's count is the least of its exits'.

use super::solve::{ExitCount, first_failure};
use super::{Condition, Expr, Prover, Scev, Sign, Test};
use crate::analysis::flow::LoopId;
use crate::ir::edges::Edge;
use crate::ir::terminator;
use crate::mutants::{legal, waived};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;

/// An exact number of back edges: an unsigned expression over values from before the loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackEdges(pub Expr);

/// A number of back edges that is never exceeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MaxBackEdges(pub u64);

/// A number of executions of the header, which is one more than the back edges and may not fit
/// their type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trips(pub u128);

impl MaxBackEdges {
    pub fn trips(self) -> Trips {
        Trips(u128::from(self.0) + 1)
    }
}

impl ExitCount {
    pub fn exact(&self) -> Option<BackEdges> {
        legal("scev-assumptions", self.assumptions.is_empty()).then_some(BackEdges(self.count))
    }

    pub fn predicated(&self) -> (BackEdges, &[Test]) {
        (BackEdges(self.count), &self.assumptions)
    }
}

impl Scev<'_> {
    /// The count of an exit from the innermost loop that `edge` starts in.
    pub fn exit_count(&mut self, edge: Edge) -> Option<ExitCount> {
        if !self.exit_counts.contains_key(&edge) {
            let count = self.count_exit(edge);
            self.exit_counts.insert(edge, count);
        }
        self.exit_counts[&edge].clone()
    }

    pub fn exact_count(&mut self, edge: Edge) -> Option<BackEdges> {
        self.exit_count(edge)?.exact()
    }

    /// The count of `edge` as an exit of this loop. An inner loop's exit has none.
    pub fn count_in(&mut self, id: LoopId, edge: Edge) -> Option<ExitCount> {
        (self.flow.loop_of(edge.from) == Some(id)).then(|| self.exit_count(edge))?
    }

    /// The count of the whole loop, if each exit has one.
    pub fn loop_count(&mut self, id: LoopId) -> Option<ExitCount> {
        let mut total = None;
        for (edge, _) in self.flow.exits(self.func, id) {
            let count = self.count_in(id, edge)?;
            total = Some(self.earlier(total, count)?);
        }
        total
    }

    /// The tightest constant bound on the loop, and the exit that enforces it.
    pub fn max_count(&mut self, id: LoopId) -> Option<(MaxBackEdges, Edge)> {
        let exits = self.flow.exits(self.func, id);
        let bounds = exits.filter_map(|(edge, _)| {
            let count = self.count_in(id, edge)?.exact()?;
            Some((self.most(id, count), edge))
        });
        bounds.min_by_key(|bound| bound.0)
    }

    /// The greatest value of one of the loop's counts.
    pub fn most(&mut self, id: LoopId, count: BackEdges) -> MaxBackEdges {
        MaxBackEdges(self.exprs.as_constant(count.0).unwrap_or_else(|| {
            let mut prover = Prover::new();
            prover.move_to(self, terminator(self.func, self.flow.entry(id).from));
            let count = self.resolve(count.0);
            prover.range(self, count, Sign::Unsigned).1 as u64
        }))
    }

    /// The greatest number known to divide the loop's trip count.
    pub fn trip_multiple(&mut self, id: LoopId) -> Trips {
        let Some(BackEdges(count)) = self.loop_count(id).and_then(|count| count.exact()) else {
            return Trips(1);
        };
        if let Some(count) = self.exprs.as_constant(count) {
            return MaxBackEdges(count).trips();
        }
        // The sum may wrap, which keeps only the powers of two among its divisors.
        let trips = self.exprs.linear(count, 1, 1);
        Trips(1 << self.exprs.trailing_zeros(trips))
    }

    fn earlier(&mut self, first: Option<ExitCount>, second: ExitCount) -> Option<ExitCount> {
        let Some(ExitCount { count, mut assumptions }) = first else { return Some(second) };
        let bits = self.exprs.bits(count).max(self.exprs.bits(second.count));
        let [a, b] = [count, second.count].map(|e| self.exprs.resize(e, Sign::Unsigned, bits));
        assumptions.extend(second.assumptions);
        let count = self.exprs.op(Opcode::Umin, a, b);
        Some(ExitCount { count: self.exprs.bounded(count)?, assumptions })
    }

    fn count_exit(&mut self, edge: Edge) -> Option<ExitCount> {
        let (func, flow) = (self.func, self.flow);
        let id = flow.loop_of(edge.from)?;
        let every_iteration = flow.dominates(edge.from, flow.back_edge(id).from);
        legal("scev-exit-dominates", every_iteration).then_some(())?;
        let Condition(condition, leaves) = Condition::of_edge(func, edge)?;
        let (mut total, mut invariants) = (None, Vec::new());
        for stay in self.tests(Condition(condition, !leaves))? {
            let stay = stay.map(|side| self.resolve_in(side, id));
            let stay = if self.exprs.is_invariant(stay.a, id) { stay.swapped() } else { stay };
            if self.exprs.is_invariant(stay.a, id) {
                invariants.push(stay);
                continue;
            }
            let count = first_failure(self, id, stay)?;
            total = Some(self.earlier(total, count)?);
        }
        let Some(mut total) = total else {
            return invariants.into_iter().find_map(|stay| first_failure(self, id, stay));
        };
        // An invariant conjunct fails at once or never.
        for stay in invariants.into_iter().filter(|_| !waived("scev-invariant-conjunct")) {
            let holds = self.indicator(stay);
            let holds = self.exprs.resize(holds, Sign::Unsigned, self.exprs.bits(total.count));
            let count = self.exprs.mul(total.count, holds)?;
            total.count = self.exprs.bounded(count)?;
        }
        Some(total)
    }

    /// An expression that is 1 if `test` holds, and otherwise 0.
    fn indicator(&mut self, test: Test) -> Expr {
        let exprs = &mut self.exprs;
        let nonzero = match test.order() {
            None if test.cc == IntCC::NotEqual => exprs.sub(test.a, test.b),
            Some((sign, upward, 1)) => {
                let max = if sign == Sign::Signed { Opcode::Smax } else { Opcode::Umax };
                let greater = exprs.op(max, test.a, test.b);
                exprs.sub(greater, if upward { test.a } else { test.b })
            }
            _ => {
                let fails = self.indicator(test.negated());
                return self.exprs.linear(fails, -1, 1);
            }
        };
        let one = exprs.constant(1, exprs.bits(nonzero));
        exprs.op(Opcode::Umin, nonzero, one)
    }
}
