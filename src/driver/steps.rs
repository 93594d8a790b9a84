//! Runs the pipeline's steps on one unit.

use super::budget::{Budget, Size};
use super::pipeline::{Kind, Step};
use crate::analysis::flow::LoopId;
use crate::report::{Note, Remark, Report, reasons};
use crate::target::Target;
use crate::transform::unit::{Outcome, Unit};
use cranelift_codegen::ir::{Block, Function, SourceLoc};
use cranelift_codegen::print_errors::pretty_verifier_error;
use cranelift_codegen::verify_function;
use cranelift_entity::EntitySet;
use smallvec::SmallVec;

reasons! {
    pub EFFORT "effort-budget" "the function has used up its share of compile time",
        hint Growth | Numeric | Profile;
}

/// The effort of scheduling one instruction of an innermost loop. In a nest, it grows with the
/// square of the depth.
const SCHEDULING_EFFORT: usize = 2;

/// What the steps have done to one unit, and may still do.
pub struct Progress<'a> {
    pub report: &'a mut Report,
    pub budget: &'a mut Budget,
    /// The number of rewrites at which the report is full.
    pub allowed: u32,
    /// Whether to leave out the steps that only polish.
    pub frugal: bool,
    /// The input's loops that are changed only along with a loop around them.
    pub passed_over: &'a EntitySet<Block>,
    /// The unit's size before the first step.
    pub start: Size,
    /// Whether a rewrite has gained something, and not only prepared for another.
    pub gained: bool,
}

pub fn run_steps(steps: &[Step], unit: &mut Unit, progress: &mut Progress) {
    // The steps that have found nothing since the last rewrite, and so would find nothing again.
    let mut idle = SmallVec::<[&Step; 32]>::new();
    let frugal = progress.frugal;
    for step in steps.iter().filter(|step| !frugal || step.kind != Kind::Polishes) {
        if idle.iter().any(|earlier| std::ptr::fn_addr_eq(earlier.run, step.run)) {
            continue;
        }
        let before = progress.report.rewrites;
        run_step(step, unit, progress);
        if progress.report.rewrites == before { idle.push(step) } else { idle.clear() }
    }
}

/// Offers the step each loop that the unit has now. Loops that the step makes are not offered.
fn run_step(step: &Step, unit: &mut Unit, progress: &mut Progress) {
    let Some(&first) = step.passes.iter().find(|&&pass| unit.options.is_enabled(pass)) else {
        return;
    };
    let mut headers: SmallVec<[Block; 8]> = unit.flow.loops.values().map(|l| l.header).collect();
    if !step.outer_first {
        headers.reverse();
    }
    for header in headers {
        for _ in 0..step.repeats {
            let history = unit.history(header);
            let Some(id) = unit.flow.headed_by(header) else { break };
            let is_passed_over = progress.passed_over.contains(history.origin);
            let is_offered = match step.kind {
                Kind::Lowers => true,
                kind => !history.finished && is_passed_over == (kind == Kind::Salvages),
            };
            if !is_offered || progress.report.rewrites >= progress.allowed {
                break;
            }
            let blocks = unit.func.dfg.num_blocks();
            let outcome = match step.kind == Kind::Schedules && !can_schedule(unit, id, progress) {
                true => Outcome::of(first, Err(EFFORT.note())),
                false => (step.run)(unit, id),
            };
            progress.report.nests.extend(outcome.dump.map(|text| (history.origin, text)));
            for &(pass, applied, note, inner) in &outcome.notes {
                let header = inner.unwrap_or(header);
                let (header, srcloc) =
                    (unit.history(header).origin, locate(unit.func, header, &note));
                progress.report.add(Remark { pass: Some(pass), applied, header, srcloc, note });
            }
            let Some(&(pass, ..)) = outcome.notes.iter().find(|note| note.1) else {
                let is_silent = unit.options.verify != 0 && blocks != unit.func.dfg.num_blocks();
                assert!(!is_silent, "{} made blocks, and no remark says so", first.name());
                break;
            };
            progress.report.rewrites += 1;
            progress.gained |= step.kind != Kind::Prepares || unit.options.forced();
            unit.normalize();
            if unit.options.verify != 0 {
                verify(unit.func, unit.target, pass.name());
            }
            // A transform only estimates its growth.
            let size = Size::of(unit.func, unit.flow.blocks());
            *unit.growth = progress.budget.headroom(progress.start, size).unwrap_or(0);
            if !progress.budget.spend(size.insts / 2) {
                progress.budget.charge(size.insts);
                progress.allowed = 0;
            }
        }
    }
}

/// Pays for the nest tier to look at a loop.
fn can_schedule(unit: &Unit, id: LoopId, progress: &mut Progress) -> bool {
    let height = unit.flow.loops[id].height as usize;
    unit.is_declined(id)
        || progress.budget.spend(unit.size(id) * height * height * SCHEDULING_EFFORT)
}

/// The location of the note's instruction, or else the first that the loop's header has.
pub fn locate(func: &Function, header: Block, note: &Note) -> SourceLoc {
    let insts = note.inst.into_iter().chain(func.layout.block_insts(header));
    insts.map(|inst| func.srcloc(inst)).find(|srcloc| !srcloc.is_default()).unwrap_or_default()
}

pub fn verify(func: &Function, target: &Target, after: &str) {
    let Err(mut errors) = verify_function(func, &target.flags) else { return };
    // Without an ISA, the verifier objects to a few valid instructions.
    errors.0.retain(|error| !error.message.contains("an ISA"));
    if errors.has_error() {
        panic!("invalid CLIF after {after}:\n{}", pretty_verifier_error(func, None, errors));
    }
}
