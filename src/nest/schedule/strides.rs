//! Gives a loop whose strides are known only at run time a second version, for a stride of one.
//!
//! ```text
//! for i { y[i * s] += x[i * t] }   =>   if s == 1 && t == 1 { for i { y[i] += x[i] } } else { as before }
//! ```
//!
//! Such a stride is nearly always one, and only then are the lanes neighbours in memory. Both
//! versions are fast copies, so other strides lose nothing.

use super::{Context, Draft, Schedule};
use crate::analysis::poly::Symbol;
use crate::nest::depend::{LiveOut, Scope, nothing_pinned};
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Loop, Stmt, accesses, size, walk};
use crate::nest::lower::{Action, Step, UnitStrides};

/// With more, it is less likely that all of them are one.
const MAX_STRIDES: usize = 3;
/// What both versions may take together. A nest that outgrew its budget would have no fast copy at all.
const INSTRUCTIONS_PER_STATEMENT: usize = 32;

/// The kernel of `schedule` with each such loop in two versions, if there is one.
pub(super) fn version(nodes: &mut Nodes, context: &Context, schedule: &Schedule) -> Option<Draft> {
    let (body, mut counters) = (&schedule.ordered.body, Vec::new());
    (context.room >= INSTRUCTIONS_PER_STATEMENT * size(body)).then_some(())?;
    walk(body, &mut |stmt| {
        let inner = stmt.as_loop().filter(|lp| lp.is_innermost() && !lp.is_remainder);
        let varies = |lp: &&Loop| {
            accesses(&lp.body)
                .iter()
                .any(|access| access.0.stride(lp.counter).as_constant().is_none())
        };
        counters.extend(inner.filter(varies).map(|lp| lp.counter));
    });
    let steps = counters.into_iter().filter_map(|counter| {
        let (lp, scope) = context.scope.find(nodes, body, counter)?;
        let values = unit_values(nodes, &scope, lp)?;
        nothing_pinned(&lp.body).ok()?;
        if !lp.body.iter().any(|stmt| matches!(stmt, Stmt::If(..))) {
            LiveOut::new(body).variables_allow(nodes, lp, &lp.body, true).ok()?;
        }
        let unit = UnitStrides::new(nodes, values);
        Some(Step::new(lp, Action::Version(unit), Default::default()))
    });
    let steps: Vec<Step> = steps.collect();
    Draft::after(nodes, context, schedule, steps)
}

/// The value of each unknown in the loop's strides that makes its accesses contiguous.
fn unit_values(nodes: &Nodes, scope: &Scope, lp: &Loop) -> Option<Vec<(Symbol, i64)>> {
    let mut values = Vec::<(Symbol, i64)>::new();
    for (access, _) in accesses(&lp.body) {
        let stride = access.stride(lp.counter);
        if stride.as_constant().is_some() {
            continue;
        }
        let &[(term, times)] = stride.terms() else { return None };
        let symbol = term.symbols().next().filter(|_| term.degree() == 1)?;
        // If another loop walks along the rows, this stride is their length.
        let along_rows = scope.space.loops.iter().any(|(counter, _)| {
            access.stride(*counter).as_constant().is_some_and(|step| step != 0)
        });
        let divides = access.bytes().checked_rem(times) == Some(0);
        (nodes[NodeId::of(symbol)].fixed && divides && !along_rows).then_some(())?;
        if values.iter().all(|value| value.0 != symbol) {
            values.push((symbol, access.bytes() / times.abs()));
        }
    }
    (values.len() <= MAX_STRIDES).then_some(values)
}

/// Whether each version for unit strides runs in lanes. If so, what those assume is excused when
/// the strides are different, so that the guard still passes.
pub(super) fn settle(nodes: &mut Nodes, schedule: &mut Schedule) -> bool {
    schedule.order.iter().all(|step| {
        let Action::Version(unit) = &step.action else { return true };
        let in_lanes = |step: &&mut Step| {
            step.counter == unit.counter && matches!(step.action, Action::Vectorize(..))
        };
        let found =
            schedule.lockstep.iter_mut().find(in_lanes).zip(nodes.skipped_if(unit.cond, true));
        found.map(|(step, other)| step.assumptions = step.assumptions.unless(&other)).is_some()
    })
}
