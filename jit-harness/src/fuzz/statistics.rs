//! What a campaign exercised.

use crate::jit::Outcome;
use looplift::{Pass, Report};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// A transform, if any; whether it applied; and the code of its reason.
type Decision = (Option<Pass>, bool, &'static str);

/// Counts over a campaign. `Display` gives them as tables.
#[derive(Default)]
pub struct Statistics {
    pub programs: u64,
    /// The programs that some transform changed.
    pub rewritten: u64,
    pub failures: u64,
    /// The programs that failed the quick check and passed the oracle.
    pub cleared: u64,
    /// The programs whose original differs between Cranelift's own optimization levels.
    pub cranelift: u64,
    pub calls: u64,
    pub trapped_calls: u64,
    /// How often a traced guard chose the fallback, and the fast side.
    pub guard_sides: [u64; 2],
    /// The programs whose guards chose the fallback only, the fast side only, and both.
    guarded_programs: [u64; 3],
    /// The programs of each template, and how many of them were rewritten.
    templates: BTreeMap<&'static str, [u64; 2]>,
    /// The programs that each transform changed.
    fired: BTreeMap<Pass, u64>,
    decisions: BTreeMap<Decision, u64>,
}

fn add<const N: usize>(to: &mut [u64; N], counts: [u64; N]) {
    to.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
}

impl Statistics {
    /// The number of programs that `pass` changed.
    pub fn fired(&self, pass: Pass) -> u64 {
        self.fired.get(&pass).copied().unwrap_or(0)
    }

    pub(super) fn count_program(&mut self, template: &'static str, report: Option<&Report>) {
        let remarks = report.map_or(&[][..], Report::remarks);
        let applied = remarks.iter().filter(|remark| remark.applied());
        let passes: BTreeSet<Pass> = applied.filter_map(|remark| remark.pass()).collect();
        let rewritten = u64::from(!passes.is_empty());
        self.programs += 1;
        self.rewritten += rewritten;
        add(self.templates.entry(template).or_default(), [1, rewritten]);
        for pass in passes {
            *self.fired.entry(pass).or_default() += 1;
        }
        for remark in remarks {
            *self.decisions.entry((remark.pass(), remark.applied(), remark.code())).or_default() +=
                1;
        }
    }

    pub(super) fn count_call(&mut self, outcome: &Outcome) {
        self.calls += 1;
        self.trapped_calls += u64::from(matches!(outcome, Outcome::Trapped(_)));
    }

    pub(super) fn count_guards(&mut self, sides @ [fallback, fast]: [u64; 2]) {
        add(&mut self.guard_sides, sides);
        if let Some(kind) = (usize::from(fallback > 0) + 2 * usize::from(fast > 0)).checked_sub(1) {
            self.guarded_programs[kind] += 1;
        }
    }

    pub(super) fn merge(&mut self, other: Statistics) {
        self.programs += other.programs;
        self.rewritten += other.rewritten;
        self.failures += other.failures;
        self.cleared += other.cleared;
        self.cranelift += other.cranelift;
        self.calls += other.calls;
        self.trapped_calls += other.trapped_calls;
        add(&mut self.guard_sides, other.guard_sides);
        add(&mut self.guarded_programs, other.guarded_programs);
        for (template, counts) in other.templates {
            add(self.templates.entry(template).or_default(), counts);
        }
        for (pass, count) in other.fired {
            *self.fired.entry(pass).or_default() += count;
        }
        for (decision, count) in other.decisions {
            *self.decisions.entry(decision).or_default() += count;
        }
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<44}{:>10}{:>11}", "template", "programs", "rewritten")?;
        for (template, [programs, rewritten]) in &self.templates {
            writeln!(f, "{template:<44}{programs:>10}{rewritten:>11}")?;
        }
        writeln!(f, "\n{:<44}{:>10}{:>11}", "transform", "programs", "decisions")?;
        for pass in Pass::ALL.iter().copied().map(Some).chain([None]) {
            match pass {
                Some(pass) => writeln!(f, "{:<44}{:>10}", pass.name(), self.fired(pass))?,
                None => writeln!(f, "(no transform)")?,
            }
            for (&(_, applied, code), count) in self.decisions.iter().filter(|row| row.0.0 == pass)
            {
                writeln!(
                    f,
                    "  {} {code:<44}{count:>11}",
                    if applied { "applied" } else { "refused" }
                )?;
            }
        }
        let ([fallback, fast], [never, always, both]) = (self.guard_sides, self.guarded_programs);
        writeln!(f, "\ntraced guards: {fast} times fast, {fallback} times to the fallback")?;
        writeln!(f, "  programs: {both} went both ways, {always} always fast, {never} never fast")?;
        writeln!(f, "calls compared: {}, of which {} trap", self.calls, self.trapped_calls)?;
        writeln!(f, "cleared by the oracle after failing the quick check: {}", self.cleared)?;
        writeln!(f, "differ without looplift, between Cranelift's levels: {}", self.cranelift)
    }
}
