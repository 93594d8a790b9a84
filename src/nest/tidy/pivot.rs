//! Splits a loop at the one iteration that stores to a cell that all iterations read.
//!
//! ```text
//! for j in 0..n { a[j] = f(a[j], a[p]) }
//!   =>   x = a[p]; for j in 0..=p { a[j] = f(a[j], x) }   x = a[p]; for j in p+1..n { a[j] = f(a[j], x) }
//! ```
//!
//! This is the pivot of an elimination or of a shortest-path step. The store walks up an array, so
//! it meets the cell at most once, at an iteration that the addresses give. Up to and including
//! that iteration the load sees the old value, if it comes first in the body, and after it the new.

use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Loop, Stmt, accesses, any, edit_loops};
use cranelift_codegen::ir::Opcode;

impl Nest<'_> {
    /// Returns how many loads left their loops. It runs after promotion, which takes those that no
    /// store meets.
    pub fn split_at_pivots(&mut self, body: &mut Vec<Stmt>) -> u64 {
        let mut split = 0;
        edit_loops(body, &mut |mut lp, out| {
            let Some((at, first_part)) = self.pivot(&lp) else { return out.push(Stmt::Loop(lp)) };
            split += 1;
            let load = lp.body.remove(at);
            let half = self.nodes.counter();
            let start = self.nodes.combine(Opcode::Imul, &half.poly(), &first_part);
            let second = self.nodes.combine(
                Opcode::Imul,
                &half.poly(),
                &lp.count.plus_scaled(&first_part, -2),
            );
            let mut rewrite =
                Rewrite::counter(&mut self.nodes, lp.counter, &start + &lp.counter.poly());
            let load = rewrite.copy(&mut self.nodes, &load);
            let body = rewrite.copy_all(&mut self.nodes, &lp.body);
            let part = Loop {
                count: &first_part + &second,
                nonempty: false,
                trips: lp.trips / 2.0,
                ..lp.with_body(body)
            };
            let body = vec![load, Stmt::Loop(part)];
            out.push(Stmt::Loop(Loop {
                counter: half,
                count: Poly::constant(2),
                trips: 2.0,
                weight: 0.0,
                body,
                ..lp
            }));
        });
        split
    }

    /// The place of such a load, and the number of iterations that see the cell's old value.
    fn pivot(&mut self, lp: &Loop) -> Option<(usize, Poly)> {
        (lp.is_innermost() && lp.nonempty && !any(&lp.body, |stmt| stmt.may_leave()))
            .then_some(())?;
        let all = accesses(&lp.body);
        let mut stores = all.iter().filter(|access| access.1).map(|access| access.0);
        let store = stores.next().filter(|_| legal("pivot-one-store", stores.next().is_none()))?;
        let size = store.bytes();
        (store.base.is_none() && store.stride(lp.counter).as_constant() == Some(size))
            .then_some(())?;
        let mut before_store = lp.body.iter().take_while(|stmt| {
            legal("pivot-load-first", !stmt.any(&|stmt| matches!(stmt, Stmt::Store(..))))
        });
        let at = before_store.position(|stmt| {
            matches!(stmt, Stmt::Load(_, cell) if cell.base.is_none() && cell.ty == store.ty && self.is_still(cell, lp))
        })?;
        let gap = &lp.body[at].access()?.offset - &store.offset.without(lp.counter.symbol());
        // A cell that straddled two elements would be met twice.
        let index = gap.divided(size).filter(|index| {
            self.nodes.interval(index).1 < 1 << 56 && self.nodes.interval(index).0 > -(1 << 56)
        })?;
        let through = self.nodes.combine(Opcode::Smax, &(&index + 1), &Poly::default());
        Some((at, self.nodes.combine(Opcode::Smin, &through, &lp.count)))
    }
}
