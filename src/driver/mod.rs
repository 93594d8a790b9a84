//! The entry point: finds the nests of a function and takes each through the pipeline.

mod budget;
mod function;
mod hints;
mod inline;
mod isolate;
mod pipeline;
mod regions;
mod stack;
mod steps;

use crate::analysis::flow::{Flow, LoopId};
use crate::analysis::scev;
use crate::facts::Facts;
use crate::ir::effects::Effects;
use crate::ir::normalize::normalize;
use crate::options::{Level, Options};
use crate::pass::Pass;
use crate::report::{Note, Remark, Report, reasons};
use crate::target::Target;
use crate::transform::simplify::remove_trivial_params;
use crate::transform::unit::{Setting, Unit};
use budget::{Budget, Size};
use cranelift_codegen::ir::{FuncRef, Function};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::settings::OptLevel;
use function::{Attempt, Workspace};
use inline::Inliner;
use regions::Selection;
use stack::Frames;
use std::fmt;
use steps::{EFFORT, locate, verify};

reasons! {
    UNOPTIMIZED "opt-level-none" "Cranelift's own optimizer is off, and rewritten loops rely on it",
        hint OptLevel;
    FRAME "frame-too-large" "the function may recurse, and its frame would grow to {0} bytes from {1}",
        hint NoRecursion;
}

/// Optimizes the loops of one function after another, reusing its allocations.
pub struct Optimizer {
    options: Options,
    target: Target,
    flow: Flow,
    work: Workspace,
    frames: Frames,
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
        let (flow, work) = Default::default();
        let (target, frames) = (Target::new(isa), Frames::new(isa));
        Optimizer { options, target, flow, work, frames, rewrites: 0 }
    }

    /// Optimizes `func`, which must pass Cranelift's verifier. If no loop gains, it stays as it was.
    pub fn run(&mut self, func: &mut Function) -> Report {
        self.run_with(func, &Facts::new())
    }

    /// Optimizes `func`, relying on `facts`.
    pub fn run_with(&mut self, func: &mut Function, facts: &Facts) -> Report {
        self.checking_hints(func, facts, Optimizer::run_once)
    }

    /// The report of `run`, which is repeated on copies of `func` if hints are to be checked.
    fn checking_hints(
        &mut self,
        func: &mut Function,
        facts: &Facts,
        run: impl Fn(&mut Optimizer, &mut Function, &Facts) -> Report,
    ) -> Report {
        let input = (self.options.check_hints != 0).then(|| func.clone());
        let mut report = run(self, func, facts);
        if let Some(input) = input {
            let options = self.options.clone();
            let again = |func: &mut Function, facts: &Facts, options| {
                self.options = options;
                run(self, func, facts)
            };
            hints::Trials::new(&input, facts, &options, again).check(&mut report);
            self.options = options;
        }
        report
    }

    fn run_once(&mut self, func: &mut Function, facts: &Facts) -> Report {
        let mut report = Report::default();
        if self.find_loops(func, facts, &mut report) {
            self.optimize(func, facts, &mut report);
        }
        self.conclude(func, &mut report);
        report
    }

    /// Inlines the small callees that keep `func`'s innermost loops from being optimized. Call it
    /// before gathering the facts for [`run_with`](Optimizer::run_with), which must cover the inlined
    /// code too. Inlined code has no frame of its own, and takes the call's source location.
    ///
    /// `bodies` gives the function that a reference names, in `func` or in a body that it gave. A
    /// body must pass the verifier, and number its alias regions' `user_id`s as `func` does. If it
    /// uses a shared region, `func` must declare that region and `facts` must call it shared.
    pub fn inline<'a>(
        &mut self,
        func: &mut Function,
        facts: &Facts,
        bodies: impl Fn(&Function, FuncRef) -> Option<&'a Function>,
    ) -> Report {
        self.checking_hints(func, facts, |this, func, facts| this.inline_once(func, facts, &bodies))
    }

    fn inline_once<'a>(
        &mut self,
        func: &mut Function,
        facts: &Facts,
        bodies: &dyn Fn(&Function, FuncRef) -> Option<&'a Function>,
    ) -> Report {
        let mut report = Report::default();
        if !self.options.is_enabled(Pass::Inline) || !self.find_loops(func, facts, &mut report) {
            return report;
        }
        let (options, pointer) = (&self.options, self.target.pointer);
        let inliner = Inliner { bodies, facts, options, pointer };
        inliner.run(func, &mut self.flow, options.limit.saturating_sub(self.rewrites), &mut report);
        self.conclude(func, &mut report);
        report
    }

    fn conclude(&mut self, func: &Function, report: &mut Report) {
        report.settle();
        hints::suggest(report, &self.options);
        if self.options.limit != u32::MAX {
            self.rewrites += report.rewrites;
        }
        if self.options.verify != 0 {
            verify(func, &self.target, "cleaning up");
        }
    }

    /// Describes each loop of `func` and the evolution of its values, as text for people.
    pub fn analyze(&mut self, func: &Function, facts: &Facts) -> String {
        let (mut text, mut report) = (String::new(), Report::default());
        let has_loops = self.find_loops(func, facts, &mut report);
        let selection = if has_loops { self.select(func, facts) } else { Selection::default() };
        self.explain(func, &selection, &mut report);
        if !selection.roots.is_empty() {
            let (effects, func) = (Effects::new(func, facts), &mut func.clone());
            let setting = Setting {
                effects: &effects,
                options: &self.options,
                target: &self.target,
                buffer: None,
            };
            for region in
                isolate::isolate(func, &self.flow, &selection.roots, facts, self.target.pointer)
                    .regions
            {
                let mut growth = 0;
                let unit = Unit::new(func, &region, setting, &mut self.work.scratch, &mut growth);
                text += &scev::describe(&mut unit.scev());
            }
        }
        for remark in report.remarks() {
            text += &format!("loop {}\n  not analysed: {remark}\n", remark.header());
        }
        text
    }

    /// Computes `flow` and lists the loops, unless the function is cold or plainly has none.
    fn find_loops(&mut self, func: &Function, facts: &Facts, report: &mut Report) -> bool {
        let worth_a_look = !facts.cold && regions::may_have_loops(func);
        let Some(entry) = func.layout.entry_block().filter(|_| worth_a_look) else { return false };
        self.flow.compute(func, entry, |_| false);
        let header = |id: LoopId| self.flow.loops[id].header;
        report.loops = self.flow.loops.values().map(|l| (l.header, l.parent.map(header))).collect();
        true
    }

    /// Finds the outermost loops that are worth working on.
    fn select(&self, func: &Function, facts: &Facts) -> Selection {
        regions::choose(func, &self.flow, &Effects::new(func, facts), &self.options)
    }

    fn explain(&self, func: &Function, selection: &Selection, report: &mut Report) {
        let unoptimized = self.target.flags.opt_level() == OptLevel::None;
        let warning =
            selection.roots.first().filter(|_| unoptimized).map(|&id| (id, UNOPTIMIZED.note()));
        for &(id, note) in warning.iter().chain(&selection.refused) {
            self.refuse(func, id, note, report);
        }
    }

    fn refuse(&self, func: &Function, id: LoopId, note: Note, report: &mut Report) {
        let header = self.flow.loops[id].header;
        let srcloc = locate(func, header, &note);
        report.remarks.push(Remark { pass: None, applied: false, header, srcloc, note });
    }

    /// Optimizes the loops that [`find_loops`](Optimizer::find_loops) found.
    fn optimize(&mut self, func: &mut Function, facts: &Facts, report: &mut Report) {
        let mut selection = self.select(func, facts);
        if selection.roots.is_empty() {
            return self.explain(func, &selection, report);
        }
        let original = func.clone();
        if regions::is_in_program(func, facts)
            && facts.name_only_lasting_values(func)
            && self.remove_trivial_params(func)
        {
            selection = self.select(func, facts);
        }
        self.explain(func, &selection, report);
        if selection.roots.is_empty() || !self.attempt(func, &original, facts, &selection, report) {
            *func = original;
        }
    }

    /// A large function passes most of its variables through every loop as parameters, which hides
    /// what they are from the loops further on. Cranelift would remove them next anyway. Returns
    /// whether there were any.
    fn remove_trivial_params(&self, func: &mut Function) -> bool {
        normalize(func, self.target.pointer, |block| self.flow.has(block));
        let removed = remove_trivial_params(func, &self.flow);
        func.dfg.resolve_all_aliases();
        removed
    }

    /// Returns whether the function gained. If its frame grows too large, a kernel gets another try
    /// without the transforms that copy loops.
    fn attempt(
        &mut self,
        func: &mut Function,
        original: &Function,
        facts: &Facts,
        selection: &Selection,
        report: &mut Report,
    ) -> bool {
        let size = Size::of(func, self.flow.blocks());
        let mut budget = Budget::new(size, facts, &self.options);
        let recursive = stack::may_recurse(func, facts);
        let frugal = regions::is_frugal(func, facts, &self.options);
        let choosy = recursive && frugal;
        let mut original_frame = None;
        let cheap =
            (recursive && !frugal).then(|| self.options.restricted_to(Level::Cheap)).flatten();
        for options in [&self.options].into_iter().chain(&cheap) {
            // Measuring compiles the original, and a result that may be twice its size.
            if recursive && !budget.spend(3 * size.insts) {
                selection.roots.iter().for_each(|&id| self.refuse(func, id, EFFORT.note(), report));
                return false;
            }
            let (effects, slot) = (Effects::new(func, facts), std::cell::OnceCell::new());
            let buffer = (!recursive && !self.target.probes_by_call()).then_some(&slot);
            let setting = Setting { effects: &effects, options, target: &self.target, buffer };
            let (allowed, mark) = (options.limit.saturating_sub(self.rewrites), report.mark());
            let mut attempt = Attempt { setting, budget: &mut budget, allowed, frugal, choosy };
            if !attempt.run(func, &self.flow, selection, &mut self.work, report) {
                return false;
            }
            let excess = || self.frames.excess(func, original, &mut original_frame);
            let Some((new, old)) = recursive.then(excess).flatten() else { return true };
            report.retract(mark, Some(FRAME.with(new.into(), old.into())));
            func.clone_from(original);
        }
        false
    }
}
