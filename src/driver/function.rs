//! Takes the chosen nests of one function through the pipeline, and keeps those that gain.

use super::budget::{Budget, Size};
use super::isolate::isolate;
use super::pipeline::PIPELINE;
use super::regions::Selection;
use super::steps::{EFFORT, Progress, locate, run_steps};
use crate::analysis::flow::Flow;
use crate::ir::flags;
use crate::ir::normalize::drop_weak_readonly;
use crate::pass::Pass;
use crate::report::{Note, Remark, Report, reasons};
use crate::transform::snapshot::Snapshot;
use crate::transform::unit::{GROWTH, Scratch, Setting, Unit};
use cranelift_codegen::ir::Function;
use cranelift_entity::EntitySet;

reasons! {
    CROWDED "flags-table-crowded" "the function has so many kinds of memory access that Cranelift's table of flags could overflow";
    SLIGHT "slight-gain" "the function may recurse, and this gain does not pay for measuring its frame",
        hint NoRecursion | Numeric;
}

/// The transforms that gain several times over, where the others gain a few cycles.
const CLEAR_GAINS: &[Pass] = &[
    Pass::Delete,
    Pass::Vectorize,
    Pass::Interchange,
    Pass::Tile,
    Pass::Jam,
    Pass::GuardChecks,
    Pass::Pack,
];

/// One attempt at one function.
pub struct Attempt<'a> {
    pub setting: Setting<'a>,
    pub budget: &'a mut Budget,
    /// How many rewrites `limit` still allows.
    pub allowed: u32,
    /// Whether a nest that no profile calls hot is spared the steps that only polish.
    pub frugal: bool,
    /// Whether such a nest is kept only for one of the [`CLEAR_GAINS`].
    pub choosy: bool,
}

/// Allocations that outlive an attempt.
#[derive(Default)]
pub struct Workspace {
    pub scratch: Scratch,
    snapshot: Snapshot,
    rejoined: Flow,
}

impl Attempt<'_> {
    /// Optimizes the chosen nests. If it returns false, no nest gained, and `func` may be left
    /// in any state.
    pub fn run(
        &mut self,
        func: &mut Function,
        flow: &Flow,
        selection: &Selection,
        work: &mut Workspace,
        report: &mut Report,
    ) -> bool {
        let roots = &selection.roots[..];
        let isolation =
            isolate(func, flow, roots, self.setting.effects.facts, self.setting.target.pointer);
        let (mut changed, mut fragile) = (EntitySet::new(), None);
        let mut blocks = Vec::new();
        for (region, &root) in isolation.regions.iter().zip(roots) {
            blocks.clear();
            blocks.extend([region.entry].iter().chain(flow.body(root)));
            let (header, before) = (region.header, Size::of(func, &blocks));
            let refusal = |func: &Function, note: Note| {
                let srcloc = locate(func, header, &note);
                Remark { pass: None, applied: false, header, srcloc, note }
            };
            if flags::table_is_crowded(func) {
                report.add(refusal(func, CROWDED.note()));
                continue;
            }
            if !self.budget.spend(before.insts) {
                report.add(refusal(func, EFFORT.note()));
                continue;
            }
            // With one nest, the caller's copy of the function serves.
            let has_neighbours = roots.len() > 1;
            if has_neighbours {
                work.snapshot.take(func, &blocks);
            }
            drop_weak_readonly(func, &blocks);
            let mark = report.mark();
            let headroom = self.budget.headroom(before, before).unwrap_or(0);
            let mut growth = headroom;
            let mut unit = Unit::new(func, region, self.setting, &mut work.scratch, &mut growth);
            let hot = unit.effects.facts.is_hot(header);
            let start = Size::of(unit.func, unit.flow.blocks());
            let mut progress = Progress {
                report,
                budget: self.budget,
                allowed: self.allowed,
                frugal: self.frugal && !hot,
                passed_over: &selection.passed_over,
                start,
                gained: false,
            };
            run_steps(PIPELINE, &mut unit, &mut progress);
            let gained = progress.gained;

            let after = Size::of(unit.func, unit.flow.blocks());
            let clear = |pass| CLEAR_GAINS.contains(&pass);
            let objection = if !gained {
                None
            } else if self.budget.headroom(start, after).is_none() {
                let added = after.insts.saturating_sub(start.insts);
                Some(GROWTH.with(added as u64, headroom as u64))
            } else if self.choosy && !hot && !report.applied_since(mark).any(clear) {
                Some(SLIGHT.note())
            } else {
                unit.finish(&mut fragile);
                self.budget.keep(start, after);
                changed.insert(header);
                continue;
            };
            report.retract(mark, objection);
            if has_neighbours {
                work.snapshot.restore(unit.func, unit.flow.blocks());
            }
        }
        if !changed.is_empty() {
            isolation.rejoin(func, &mut work.rejoined, &changed);
        }
        if let Some(fragile) = fragile {
            fragile.protect_rest(func, &mut work.rejoined, self.setting.effects.facts);
        }
        !changed.is_empty()
    }
}
