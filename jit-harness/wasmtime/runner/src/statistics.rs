//! Totals over the functions of a module.

use looplift::{Remark, Report};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// What looplift did, and how long it took.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Statistics {
    /// The time spent gathering facts and optimizing.
    pub looplift_ms: f64,
    /// The part of that time spent on functions with no loop.
    pub loop_free_ms: f64,
    /// The functions that looplift was offered.
    pub functions: usize,
    /// Those of them with no loop.
    pub loop_free_functions: usize,
    /// The loops of the input.
    pub loops: usize,
    /// Those of them that were rewritten.
    pub loops_changed: usize,
    /// The rewrites, as the bisection limit counts them.
    pub rewrites: u64,
    /// For each transform, the loops that it rewrote.
    pub applied: BTreeMap<&'static str, usize>,
    /// For each reason, the unchanged loops for which it was given. A loop may have several.
    pub left_alone: BTreeMap<&'static str, usize>,
    /// The symbols of the functions that were rewritten.
    #[serde(skip)]
    pub rewritten: Vec<String>,
}

impl Statistics {
    pub(crate) fn add(&mut self, symbol: &str, report: &Report, time: Duration) {
        let ms = time.as_secs_f64() * 1e3;
        self.looplift_ms += ms;
        self.functions += 1;
        if report.loops().is_empty() {
            self.loop_free_ms += ms;
            self.loop_free_functions += 1;
        }
        self.loops += report.loops().len();
        self.loops_changed += report.loops_changed();
        self.rewrites += u64::from(report.rewrites());
        if report.rewrites() > 0 {
            self.rewritten.push(symbol.to_owned());
        }

        let applied = || report.remarks().iter().filter(|remark| remark.applied());
        let changed: BTreeSet<_> = applied().map(Remark::header).collect();
        let missed = report.remarks().iter().filter(|remark| !changed.contains(&remark.header()));
        tally(&mut self.applied, applied(), |remark| remark.pass().map(|pass| pass.name()));
        tally(&mut self.left_alone, missed, |remark| Some(remark.code()));
    }

    /// The reasons for leaving a loop alone, commonest first.
    pub fn commonest_reasons(&self) -> Vec<(&'static str, usize)> {
        let mut reasons: Vec<_> = self.left_alone.clone().into_iter().collect();
        reasons.sort_by_key(|reason| std::cmp::Reverse(reason.1));
        reasons
    }
}

/// Counts each name once for each loop.
fn tally<'a>(
    counts: &mut BTreeMap<&'static str, usize>,
    remarks: impl Iterator<Item = &'a Remark>,
    name: fn(&Remark) -> Option<&'static str>,
) {
    let pairs: BTreeSet<_> = remarks.filter_map(|r| Some((name(r)?, r.header()))).collect();
    for (name, _) in pairs {
        *counts.entry(name).or_default() += 1;
    }
}
