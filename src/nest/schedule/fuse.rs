//! Fusion of neighbouring loops that walk the same array.
//!
//! ```text
//! for i { b[i] = f(a[i]) }  for i { c[i] = g(b[i]) }   =>   for i { t = f(a[i]); b[i] = t; c[i] = g(t) }
//! ```
//!
//! It is legal unless the second loop touches, in one iteration, what the first does in a later
//! one. It pays when the second reads what the first has just had in a register. Loops that carry a
//! variable stay apart, since one of them might vectorize alone.

use super::reorder::same_iteration;
use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Loop, Stmt, accesses, any};
use crate::nest::prove::depend::Order;
use crate::nest::prove::needs::Space;
use crate::pass::Pass;
use crate::report::reasons;

reasons! {
    FUSED "fused" "the loop was joined to the one before it, which walks the same array";
}

/// A longer body would not fit the registers.
const MAX_STATEMENTS: usize = 24;

impl Nest<'_> {
    pub fn fuse(&mut self, body: &mut Vec<Stmt>) {
        self.edit_in_space(body, &mut Space::default(), &mut |nest, second, space, out| {
            if let Some(Stmt::Loop(first)) = out.last_mut()
                && let Some(fused) = nest.fused(first, &second, space)
            {
                *first = fused;
                return nest.note(Pass::Fuse, &second, Ok(FUSED.note()));
            }
            out.push(Stmt::Loop(second));
        });
    }

    fn fused(&mut self, first: &Loop, second: &Loop, space: &Space) -> Option<Loop> {
        let plain =
            |lp: &Loop| !any(&lp.body, |stmt| stmt.access().is_none() || self.is_pinned(stmt));
        let small = first.body.len() + second.body.len() <= MAX_STATEMENTS;
        (legal("fuse-same-count", first.count == second.count)
            && plain(first)
            && plain(second)
            && small)
            .then_some(())?;
        let moved = Rewrite::counter(&mut self.nodes, second.counter, first.counter.poly())
            .copy_all(&mut self.nodes, &second.body);
        let unit = |lp: &Loop| {
            accesses(&lp.body)
                .iter()
                .all(|access| self.line_share(access.0, lp.counter, &lp.body) < 0.5)
        };
        let shares = accesses(&moved).iter().any(|&(cell, writes)| {
            !writes
                && cell.offset.mentions(first.counter.symbol())
                && accesses(&first.body).iter().any(|other| other.0.same_cell(cell))
        });
        (shares && unit(first) && unit(second) || self.options.forced()).then_some(())?;
        let mut fused = Loop {
            weight: first.weight + second.weight,
            ..first.with_body([&first.body[..], &moved].concat())
        };
        self.collect_loop(&mut fused, space);
        let mut relation = same_iteration(space);
        relation.push((first.counter, Order::Later(None)));
        let (earlier, later) = fused.body.split_at(first.body.len());
        self.attempt(|nest| {
            legal("fuse-backward", nest.no_dependence(later, earlier, &relation).is_ok())
        })
        .then_some(fused)
    }
}
