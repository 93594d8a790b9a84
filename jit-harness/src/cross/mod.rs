//! Checks cases for a machine other than this one.
//!
//! For every target, the optimized functions must verify and compile if the originals do. aarch64
//! code also runs: a batch of cases becomes one object file, which is linked with a small driver in
//! C and started under QEMU's user-mode emulation.

mod batch;
mod emulator;

use crate::filetest::Status;
use crate::jit::{compile, loses_a_store};
use crate::optimize::{Optimized, optimize};
use crate::oracle::{Failure, FailureKind, Verdict};
use crate::{Case, Settings, Target};
use anyhow::Result;
use batch::{Batch, Compiled};
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use std::path::PathBuf;
use std::time::Duration;
use target_lexicon::{Architecture, Triple};

/// The cases that share one run of the linker and the emulator.
pub const BATCH: usize = 200;

/// Whether code for `triple` runs here without help.
pub fn is_host(triple: &Triple) -> bool {
    triple.architecture == Triple::host().architecture
}

/// Whether [`check`] runs code for `triple`, and does not only compile it.
pub fn is_emulated(triple: &Triple) -> bool {
    matches!(triple.architecture, Architecture::Aarch64(_))
}

/// What `looplift run` makes of each file, for the target that `settings` name.
pub fn run_files(
    files: &[PathBuf],
    settings: &Settings,
    timeout: Duration,
) -> Result<Vec<Result<Status>>> {
    let architecture = settings.target.as_ref().map(|triple| triple.architecture);
    let is_for = |isa: &OwnedTargetIsa| Some(isa.triple().architecture) == architecture;
    let mut statuses = Vec::new();
    for files in files.chunks(BATCH) {
        let (mut cases, mut settled) = (Vec::new(), Vec::new());
        for path in files {
            settled.push(match Case::load(path) {
                Err(error) => Some(Err(error)),
                Ok(case) if !case.isas.is_empty() && !case.isas.iter().any(is_for) => {
                    Some(Ok(Status::Skipped("it is for other targets".to_owned())))
                }
                Ok(case) => {
                    cases.push(case);
                    None
                }
            });
        }
        let mut judged = check(&cases, settings, timeout)?.into_iter().map(status);
        statuses
            .extend(settled.into_iter().filter_map(|settled| settled.or_else(|| judged.next())));
    }
    Ok(statuses)
}

fn status(verdict: Verdict) -> Result<Status> {
    let rewrites = verdict.reports.iter().map(|report| report.rewrites()).sum();
    match verdict.failure {
        None => Ok(Status::Passed { checks: verdict.outcomes.len(), expectations: 0, rewrites }),
        Some(failure) if failure.is_finding() => Ok(Status::Failed(vec![failure])),
        Some(failure) => Err(failure.into()),
    }
}

/// A verdict on each case, for the target that `settings` name. An error means that a tool is
/// missing or failed. A call may take `timeout` of processor time, with an allowance for emulation.
pub fn check(cases: &[Case], settings: &Settings, timeout: Duration) -> Result<Vec<Verdict>> {
    let mut verdicts = compare(cases, settings, timeout)?;
    let stock = Settings { passes: Some(Vec::new()), ..settings.clone() };
    let is_mismatch = |failure: &&mut Failure| failure.kind == FailureKind::Mismatch;
    for (case, verdict) in cases.iter().zip(&mut verdicts) {
        let Some(failure) = verdict.failure.as_mut().filter(is_mismatch) else { continue };
        let again = compare(std::slice::from_ref(case), &stock, timeout)?.remove(0).failure;
        if again.is_some_and(|again| again.message == failure.message) {
            failure.kind = FailureKind::Cranelift;
            failure.message += ", without looplift too";
        }
    }
    Ok(verdicts)
}

/// As [`check`], but a difference that Cranelift makes alone is a mismatch like any other.
fn compare(cases: &[Case], settings: &Settings, timeout: Duration) -> Result<Vec<Verdict>> {
    let emulated = settings.target.as_ref().is_some_and(is_emulated);
    let mut settings = settings.clone();
    settings.set.extend(emulated.then(|| ("is_pic".to_owned(), "true".to_owned())));
    let mut batch = emulated.then(Batch::new).transpose()?;
    let (mut verdicts, mut losses) = (Vec::new(), Vec::new());
    for (index, case) in cases.iter().enumerate() {
        let (target, mut verdict) = (settings.target(case)?, Verdict::default());
        match (prepare(case, &settings, &target, &mut verdict), &mut batch) {
            (Ok(versions), Some(batch)) => {
                let added = batch.add(index, case, &versions);
                let unusable =
                    |error| Failure::new(FailureKind::Input, case, 1, format!("{error:#}"));
                verdict.failure = added.err().map(unusable);
            }
            (result, _) => verdict.failure = result.err(),
        }
        let can_matter = emulated && verdict.failure.is_none() && !case.read_only.is_empty();
        losses.push(can_matter && loses_a_store(&verdict.functions, &*target.speed));
        verdicts.push(verdict);
    }
    if let Some(batch) = batch {
        emulator::run(batch, cases, &losses, timeout, &mut verdicts)?;
    }
    Ok(verdicts)
}

/// Compiles the reference, and the optimized functions at both of Cranelift's levels.
fn prepare(
    case: &Case,
    settings: &Settings,
    target: &Target,
    verdict: &mut Verdict,
) -> Result<[Vec<Compiled>; 3], Failure> {
    let build = |functions: &[Function], isa: &dyn TargetIsa, kind| {
        let one = |(func, source): (&Function, &crate::case::CaseFunction)| {
            let code = compile(func.clone(), isa, false)
                .map_err(|error| Failure::new(kind, case, source.line, format!("{error:#}")))?;
            Ok(Compiled { func: func.clone(), code })
        };
        functions.iter().zip(&case.functions).map(one).collect::<Result<Vec<_>, Failure>>()
    };
    case.verify(&*target.speed)
        .map_err(|error| Failure { kind: FailureKind::Input, message: format!("{error:#}") })?;
    let originals = case.originals();
    let reference = build(&originals, &*target.none, FailureKind::Input)?;
    Optimized { functions: verdict.functions, reports: verdict.reports } =
        optimize(case, &settings.options(case), &*target.speed)?;
    let none = build(&verdict.functions, &*target.none, FailureKind::Invalid)?;
    let speed =
        build(&verdict.functions, &*target.speed, FailureKind::Invalid).or_else(|failure| {
            build(&originals, &*target.speed, FailureKind::Cranelift).and(Err(failure))
        })?;
    Ok([reference, speed, none])
}
