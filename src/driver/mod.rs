//! The entry point: finds the nests of a function and takes each through the pipeline.

mod pipeline;
mod regions;

use crate::analysis::flow::{Flow, LoopId};
use crate::analysis::scev;
use crate::ir::effects::Effects;
use crate::report::{Note, Remark, Report, reasons};
use crate::target::Target;
use crate::transform::unit::{Scratch, Setting, Unit};
use crate::{Facts, Options};
use cranelift_codegen::ir::{Block, Function, SourceLoc};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::print_errors::pretty_verifier_error;
use cranelift_codegen::settings::OptLevel;
use cranelift_codegen::verify_function;
use pipeline::{PIPELINE, Step};
use smallvec::SmallVec;
use std::fmt;

reasons! {
    UNOPTIMIZED "opt-level-none" "Cranelift's own optimizer is off, and rewritten loops rely on it",
        hint "set the `opt_level` flag to `speed`";
}

/// Instructions that any function may gain, so that a small kernel can be versioned and unrolled.
const GROWTH_ALLOWANCE: usize = 4000;

/// Optimizes the loops of one function after another, reusing its allocations.
pub struct Optimizer {
    options: Options,
    target: Target,
    flow: Flow,
    scratch: Scratch,
    rewrites: u32,
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer").field("options", &self.options).finish_non_exhaustive()
    }
}

impl Optimizer {
    /// An optimizer for `isa` at the default level.
    pub fn new(isa: &dyn TargetIsa) -> Self {
        Optimizer::with_options(isa, Options::default())
    }

    /// An optimizer for `isa` with the given settings.
    pub fn with_options(isa: &dyn TargetIsa, options: Options) -> Self {
        let (flow, scratch) = Default::default();
        Optimizer { options, target: Target::new(isa), flow, scratch, rewrites: 0 }
    }

    /// Optimizes `func`, which must pass Cranelift's verifier. If no loop gains, it stays as it was.
    pub fn run(&mut self, func: &mut Function) -> Report {
        self.run_with(func, &Facts::new())
    }

    /// Optimizes `func`, relying on `facts`.
    pub fn run_with(&mut self, func: &mut Function, facts: &Facts) -> Report {
        let allowed = self.options.limit.saturating_sub(self.rewrites);
        let report = self.visit_units(func, facts, |mut unit, report| {
            let before = report.rewrites;
            run_pipeline(&mut unit, report, allowed);
            let changed = report.rewrites != before || unit.threaded;
            if changed {
                unit.finish();
            }
            changed
        });
        if self.options.limit != u32::MAX {
            self.rewrites += report.rewrites;
        }
        if self.options.verify != 0 {
            verify(func, &self.target, "cleaning up");
        }
        report
    }

    /// Describes each loop of `func` and the evolution of its values, as text for people.
    pub fn analyze(&mut self, func: &Function, facts: &Facts) -> String {
        let mut text = String::new();
        let report = self.visit_units(&mut func.clone(), facts, |unit, _| {
            text += &scev::describe(&mut unit.scev());
            false
        });
        for remark in report.remarks() {
            text += &format!("loop {}\n  not analysed: {remark}\n", remark.header());
        }
        text
    }

    /// Calls `visit` on each unit. It says whether it changed anything worth keeping.
    fn visit_units(
        &mut self,
        func: &mut Function,
        facts: &Facts,
        mut visit: impl FnMut(Unit, &mut Report) -> bool,
    ) -> Report {
        let mut report = Report::default();
        let worth_a_look = !facts.cold && regions::may_have_loops(func);
        let Some(entry) = func.layout.entry_block().filter(|_| worth_a_look) else {
            return report;
        };
        let flow = &mut self.flow;
        flow.compute(func, entry, |_| false);
        if flow.loops.is_empty() {
            return report;
        }
        let header = |id: LoopId| flow.loops[id].header;
        report.loops = flow.loops.values().map(|l| (l.header, l.parent.map(header))).collect();
        let effects = Effects::new(func, facts);
        let choice = regions::choose(func, flow, &effects, &self.options);
        let unoptimized = self.target.flags.opt_level() == OptLevel::None;
        let warning =
            choice.roots.first().filter(|_| unoptimized).map(|&id| (id, UNOPTIMIZED.note()));
        for &(id, note) in warning.iter().chain(&choice.refused) {
            let (header, srcloc) = (header(id), locate(func, header(id), &note));
            report.remarks.push(Remark { pass: None, applied: false, header, srcloc, note });
        }
        if choice.roots.is_empty() {
            return report;
        }
        let setting = Setting { effects: &effects, options: &self.options, target: &self.target };
        // Canonical form alone would disturb Cranelift's block order and register allocation.
        let (original, mut changed) = (func.clone(), false);
        let mut growth =
            GROWTH_ALLOWANCE + func.dfg.num_insts() * self.options.max_growth as usize / 100;
        for region in regions::isolate(func, flow, &choice) {
            let unit = Unit::new(func, &region, setting, &mut self.scratch, &mut growth);
            changed |= visit(unit, &mut report);
        }
        if !changed {
            *func = original;
        }
        report
    }
}

fn run_pipeline(unit: &mut Unit, report: &mut Report, allowed: u32) {
    // The steps that have found nothing since the last rewrite, and so would find nothing again.
    let mut idle = SmallVec::<[&Step; 32]>::new();
    for step in PIPELINE {
        if idle.iter().any(|earlier| std::ptr::fn_addr_eq(earlier.run, step.run)) {
            continue;
        }
        let before = report.rewrites;
        run_step(step, unit, report, allowed);
        if report.rewrites == before { idle.push(step) } else { idle.clear() }
    }
}

/// Offers the step each loop that the unit has now. Loops that the step makes are not offered.
fn run_step(step: &Step, unit: &mut Unit, report: &mut Report, allowed: u32) {
    if !step.passes.iter().any(|&pass| unit.options.is_enabled(pass)) {
        return;
    }
    let mut headers: SmallVec<[Block; 8]> = unit.flow.loops.values().map(|l| l.header).collect();
    if !step.outer_first {
        headers.reverse();
    }
    for header in headers {
        for _ in 0..step.repeats {
            let history = unit.history(header);
            let Some(id) = unit.flow.headed_by(header) else { break };
            if history.finished || report.rewrites >= allowed {
                break;
            }
            let outcome = (step.run)(unit, id);
            for &(pass, applied, note, inner) in &outcome.notes {
                let header = inner.unwrap_or(header);
                let srcloc = locate(unit.func, header, &note);
                report.add(Remark {
                    pass: Some(pass),
                    applied,
                    header: unit.history(header).origin,
                    srcloc,
                    note,
                });
            }
            let Some(&(pass, ..)) = outcome.notes.iter().find(|note| note.1) else { break };
            report.rewrites += 1;
            unit.normalize();
            if unit.options.verify != 0 {
                verify(unit.func, unit.target, pass.name());
            }
        }
    }
}

/// The location of the note's instruction, or else the first that the loop's header has.
fn locate(func: &Function, header: Block, note: &Note) -> SourceLoc {
    let insts = note.inst.into_iter().chain(func.layout.block_insts(header));
    insts.map(|inst| func.srcloc(inst)).find(|srcloc| !srcloc.is_default()).unwrap_or_default()
}

fn verify(func: &Function, target: &Target, after: &str) {
    let Err(mut errors) = verify_function(func, &target.flags) else { return };
    // The optimizer keeps no ISA, and without one the verifier objects to a few valid instructions.
    errors.0.retain(|error| !error.message.contains("an ISA"));
    if errors.has_error() {
        panic!("invalid CLIF after {after}:\n{}", pretty_verifier_error(func, None, errors));
    }
}
