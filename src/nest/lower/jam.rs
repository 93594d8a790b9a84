//! Unroll-and-jam, of which partial unrolling is the case with no inner loop.
//!
//! ```text
//! for i { for j { y[i] += a[i][j] * x[j] } }
//!   =>   for i by 2 { for j { y[i] += a[i][j] * x[j]; y[i+1] += a[i+1][j] * x[j] } }   and a remainder
//! ```
//!
//! The copies share their inner loops, and follow one another in each stretch between those. Every
//! sum keeps its order, while several advance at once and share their loads.

use crate::nest::form::nodes::Nodes;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Loop, Stmt, assigned, stretches};
use crate::nest::form::variables::reduction;

/// The loop over groups of `copies` iterations, and the loop for those left over.
pub fn jam(nodes: &mut Nodes, lp: &Loop, copies: i64) -> (Loop, Option<Loop>) {
    let (mut main, rest) = (lp.groups(nodes, copies), lp.remainder(nodes, copies));
    let mut private = assigned(&lp.body);
    // Only reductions may pass between jammed copies. In vector form others can seem to as well.
    private.retain(|var| !lp.is_innermost() && reduction(&lp.body, *var).is_none());
    let rewrites = (0..copies).map(|copy| {
        let mut rewrite =
            Rewrite::counter(nodes, lp.counter, &(&lp.counter.poly() * copies) + copy);
        // The last copy keeps the variables, and so leaves their last values.
        for &var in private.iter().filter(|_| copy + 1 < copies) {
            rewrite.vars.insert(var, nodes.vars.push(nodes.vars[var]));
        }
        rewrite
    });
    let mut rewrites: Vec<Rewrite> = rewrites.collect();
    main.body = side_by_side(nodes, &lp.body, &mut rewrites);
    (main, rest)
}

fn side_by_side(nodes: &mut Nodes, body: &[Stmt], copies: &mut [Rewrite]) -> Vec<Stmt> {
    let mut out = Vec::new();
    for stretch in stretches(body) {
        match stretch {
            [Stmt::Loop(inner)] => {
                out.push(Stmt::Loop(inner.with_body(side_by_side(nodes, &inner.body, copies))))
            }
            [stmt @ Stmt::If(cond, then, otherwise)] if stmt.has_loop() => {
                out.push(Stmt::If(
                    *cond,
                    side_by_side(nodes, then, copies),
                    side_by_side(nodes, otherwise, copies),
                ));
            }
            _ => copies.iter_mut().for_each(|copy| out.extend(copy.copy_all(nodes, stretch))),
        }
    }
    out
}
