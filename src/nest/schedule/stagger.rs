//! Proposes a [staggered](crate::nest::lower::Group) jam where a plain one was refused.
//!
//! A later row overtakes three things of an earlier one: with its first statements, that row's
//! shared loop; with those and its own shared loop, that row's last statements; and within the
//! shared loop, that row's later iterations. Each such pair of accesses must be independent.

use super::legality::UNEVEN;
use super::{Context, Draft, Schedule};
use crate::mutants::waived;
use crate::nest::cost::{Jams, Profile, Variance};
use crate::nest::depend::{DEPENDENCE, LiveOut, Scope, Site, nothing_pinned, sites};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::Nodes;
use crate::nest::form::tree::{Loop, Stmt, size, walk};
use crate::nest::lower::{Action, Group, Step};
use crate::nest::prove::Proof;
use crate::pass::Pass;
use std::rc::Rc;

/// The pairs of accesses to test grow with the square of the statements in a group.
const MAX_STATEMENTS: usize = 256;
/// The shared loop must be this much faster than the inner loop was, to pay for the code around it.
const MIN_GAIN: f32 = 1.4;
/// What each copy must save, as a share of the time.
const COPY_PRICE: f32 = 0.06;
/// With a lag of 1, a row that reads above and to its right would wait for the same iteration.
const LAGS: [i64; 3] = [0, 2, 3];

/// The kernel of `schedule` with each loop staggered that may gain, if there is one.
pub(super) fn stagger(nodes: &mut Nodes, context: &Context, schedule: &Schedule) -> Option<Draft> {
    let refused = |lp: &Loop| {
        schedule.refusals.iter().any(|(pass, header, note)| {
            (*pass, *header) == (Pass::Jam, lp.header)
                && [&UNEVEN, &DEPENDENCE].contains(&note.reason)
        })
    };
    let (body, mut counters) = (&schedule.ordered.body, Vec::new());
    walk(body, &mut |stmt| {
        let outer = stmt.as_loop().filter(|lp| refused(lp));
        let outer = outer.filter(|lp| lp.inner_loops().iter().all(|inner| inner.is_innermost()));
        counters.extend(outer.map(|lp| lp.counter));
    });
    let steps = counters.into_iter().filter_map(|counter| {
        let (lp, scope) = context.scope.find(nodes, body, counter)?;
        nothing_pinned(&lp.body).ok()?;
        LiveOut::new(body).variables_allow(nodes, lp, &lp.body, false).ok()?;
        let inner =
            lp.inner_loops().into_iter().rev().max_by(|a, b| a.trips.total_cmp(&b.trips))?;
        let mut factors = factors(nodes, context, body, lp, inner).into_iter();
        let group =
            factors.find_map(|copies| Group::new(nodes, &scope, lp, inner.counter, copies))?;
        let lags = if context.options.forced() { &[0, 1, 2][..] } else { &LAGS };
        lags.iter().find_map(|&lag| {
            let group = group.aligned(nodes, &scope, lag)?;
            let assumed = may_overtake(nodes, &scope.inside(&group.main), &group)?;
            let assumed = assumed.and(group.assumptions.clone());
            Some(Step::new(lp, Action::Stagger(Rc::new(group)), assumed))
        })
    });
    let steps: Vec<Step> = steps.collect();
    Draft::after(nodes, context, schedule, steps)
}

/// The numbers of copies that would speed up `inner`, best first.
fn factors(nodes: &Nodes, context: &Context, kernel: &[Stmt], lp: &Loop, inner: &Loop) -> Vec<i64> {
    let mut factors = vec![2, 4, 8];
    factors.retain(|&copies| copies as usize * size(&lp.body) <= MAX_STATEMENTS);
    if context.options.forced() {
        factors.retain(|&copies| copies > 2 || context.dice.below(2) == 0);
        return factors;
    }
    let mut variance = Variance::default();
    variance.learn_body(nodes, kernel, &[]);
    let profile = Profile::new(nodes, context.target, &mut variance, inner, false);
    let mut each = |copies: i64| {
        let jams = Jams::from_slice(&[(lp.counter, copies as u32)]);
        profile.prices(context.target, &mut variance, &jams).iteration / copies as f32
    };
    let alone = each(1);
    factors.retain(|&copies| lp.trips >= 3.0 * copies as f32 && MIN_GAIN * each(copies) <= alone);
    let mut score = |copies: i64| each(copies) * (1.0 + COPY_PRICE * copies as f32);
    factors.sort_by(|&a, &b| score(a).total_cmp(&score(b)));
    factors
}

/// That no row touches what it would overtake. `scope` is that of the group.
fn may_overtake(nodes: &mut Nodes, scope: &Scope, group: &Group) -> Proof {
    let rows = group.rows.iter().map(|row| {
        let inside = scope.space.inside(&row.inner);
        [(&row.before, &scope.space), (&row.inner.body, &inside), (&row.after, &scope.space)]
            .map(|(body, space)| sites(nodes, body, space))
    });
    let rows: Vec<[Vec<Site>; 3]> = rows.collect();
    let (shared, mut assumed) = (Some(group.rows[0].inner.counter), Assumptions::default());
    for (at, [before, inner, _]) in rows.iter().enumerate() {
        for [_, their_inner, their_after] in rows[..at].iter().rev() {
            let overtaken = [
                (their_inner, inner, shared, waived("stagger-shared-loop")),
                (their_inner, before, None, waived("stagger-start-passes-loop")),
                (their_after, inner, None, waived("stagger-loop-passes-end")),
                (their_after, before, None, waived("stagger-start-passes-end")),
            ];
            for (theirs, ours, behind_in, _) in overtaken.into_iter().filter(|case| !case.3) {
                let pairs = theirs.iter().flat_map(|a| ours.iter().map(move |b| [a, b]));
                for pair in pairs.filter(|[a, b]| a.writes || b.writes) {
                    assumed.add(scope.separate_inside(nodes, pair, behind_in)?);
                }
            }
        }
    }
    Some(assumed)
}
