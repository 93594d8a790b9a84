//! Index-set splitting: cuts a loop where a store crosses a cell that every iteration reads.
//!
//! ```text
//! for j in 0..n { a[j] = f(a[j], a[p]) }
//!   =>   x = a[p]; for j in 0..=p { a[j] = f(a[j], x) }   x = a[p]; for j in p+1..n { a[j] = f(a[j], x) }
//! ```
//!
//! A store with a constant stride meets the cell at most once, at an iteration that the addresses
//! give. Up to and including that iteration the load sees the old value, if it comes first in the
//! body, and after it the new. So each part can keep the cell in a register. Eliminations,
//! shortest paths and normalizing an array by one of its elements all have this shape.

use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::depend::Scope;
use crate::nest::form::kernel::{Assumptions, Kernel};
use crate::nest::form::nodes::Nodes;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Loop, Stmt, accesses, any};
use crate::nest::prove;
use cranelift_codegen::ir::Opcode;

/// An iteration number below this cannot overflow when it is clamped to the loop.
const MAX_CROSSING: i128 = 1 << 56;

/// It runs after promotion, which takes the cells that no store meets.
pub fn split_at_crossings(nodes: &mut Nodes, scope: &Scope, mut kernel: Kernel) -> Kernel {
    scope.edit_loops(nodes, &mut kernel.body, &mut |nodes, mut lp, scope, out| {
        let plain = lp.is_innermost() && lp.nonempty && !any(&lp.body, Stmt::may_leave);
        let found = (0..lp.body.len())
            .take_while(|_| plain)
            .find_map(|at| Some((at, crossing(nodes, scope, &lp, at)?)));
        let Some((at, (first_part, assumed))) = found else { return out.push(Stmt::Loop(lp)) };
        kernel.savings.accesses += 1;
        kernel.assumptions.add(assumed);
        // One copy of the body serves both parts, inside a loop of two iterations.
        let (load, half) = (lp.body.remove(at), nodes.counter());
        let start = nodes.combine(Opcode::Imul, &half.poly(), &first_part);
        let second =
            nodes.combine(Opcode::Imul, &half.poly(), &lp.count.plus_scaled(&first_part, -2));
        let mut rewrite = Rewrite::counter(nodes, lp.counter, &start + &lp.counter.poly());
        let (load, body) = (rewrite.copy(nodes, &load), rewrite.copy_all(nodes, &lp.body));
        let (count, trips, scale) = (&first_part + &second, lp.trips / 2.0, lp.scale / 2.0);
        let part = Loop { count, nonempty: false, trips, scale, ..lp.with_body(body) };
        let (count, body) = (Poly::constant(2), vec![load, Stmt::Loop(part)]);
        out.push(Stmt::Loop(Loop { counter: half, count, trips: 2.0, weight: 0.0, body, ..lp }));
    });
    kernel
}

/// If the statement at `at` is such a load, the number of iterations that see the old value.
fn crossing(nodes: &mut Nodes, scope: &Scope, lp: &Loop, at: usize) -> Option<(Poly, Assumptions)> {
    let Stmt::Load(_, cell) = &lp.body[at] else { return None };
    (cell.base.is_none() && cell.is_invariant(nodes, lp)).then_some(())?;
    // A cell that straddled two elements would be met twice, so the stride must divide the gap.
    let iteration = |store: &Access| {
        let stride = store.stride(lp.counter).as_constant()?;
        let apart = stride.checked_abs()? >= cell.bytes() && store.ty == cell.ty;
        let gap = &cell.offset - &store.offset.without(lp.counter.symbol());
        let index = (apart && store.base.is_none()).then(|| gap.divided(stride.abs()))??;
        let (least, most) = nodes.interval(&index);
        (least > -MAX_CROSSING && most < MAX_CROSSING).then(|| &index * stride.signum())
    };
    let all = accesses(&lp.body);
    let stores = || all.iter().enumerate().filter(|(_, access)| access.1);
    let (place, index) = stores().find_map(|(place, store)| Some((place, iteration(store.0)?)))?;
    legal("pivot-load-first", accesses(&lp.body[..at]).len() < place).then_some(())?;
    let (inside, others) = (scope.inside(lp), stores().filter(|other| other.0 != place));
    let alone = others.map(|(_, other)| inside.separate_throughout(nodes, cell, other.0)).collect();
    let alone = prove::legal("pivot-one-store", alone)?;
    let through = nodes.combine(Opcode::Smax, &(&index + 1), &Poly::default());
    Some((nodes.combine(Opcode::Smin, &through, &lp.count), alone))
}
