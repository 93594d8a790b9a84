//! Everything that `looplift run` does with one file.

use crate::case::Case;
use crate::optimize::analyze;
use crate::oracle::{self, Failure, FailureKind, Verdict};
use crate::settings::Settings;
use crate::target::Target;
use anyhow::{Context, Result, ensure};
use looplift::Options;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How a well-formed file fared.
pub enum Status {
    Passed { checks: usize, expectations: usize, rewrites: u32 },
    Skipped(String),
    Failed(Vec<Failure>),
}

/// The given files, and the `.clif` files under the given directories in order of name.
pub fn find(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let before = files.len();
        for entry in walkdir::WalkDir::new(path).sort_by_file_name() {
            let file = entry.with_context(|| path.display().to_string())?.into_path();
            if file.extension().is_some_and(|extension| extension == "clif") && file.is_file() {
                files.push(file);
            }
        }
        ensure!(files.len() > before, "{}: no .clif file in this directory", path.display());
    }
    Ok(files)
}

/// Checks a file on each of its targets that can run here. Bad input is an error.
pub fn run(path: &Path, settings: &Settings, timeout: Duration) -> Result<Status> {
    let case = Case::load(path)?;
    if let Err(reason) = case.runs_here() {
        return Ok(Status::Skipped(format!("it {reason}")));
    }
    let (options, targets) = (settings.options(&case), settings.targets(&case)?);
    let (mut expectations, mut rewrites) = (0, 0);
    for target in targets.iter().filter(|target| target.runs_here().is_ok()) {
        let mut verdict = oracle::check_within(&case, &options, target, timeout);
        if let Some(mut failure) = verdict.failure.take() {
            match failure.kind {
                FailureKind::Input => return Err(failure.into()),
                FailureKind::Panic
                | FailureKind::Invalid
                | FailureKind::Mismatch
                | FailureKind::Guarantee => {
                    if let Some(blame) = oracle::first_bad_rewrite(&case, &options, target, timeout)
                    {
                        failure.message += &format!("\n{blame}");
                    }
                }
                _ => {}
            }
            return Ok(Status::Failed(vec![failure]));
        }
        rewrites = verdict.reports.iter().map(|report| report.rewrites()).sum();
        // Expectations describe the file's own options.
        if *settings == Settings::default() {
            let failures = unmet_expectations(&case, &verdict, &options, target);
            if !failures.is_empty() {
                return Ok(Status::Failed(failures));
            }
            expectations = case.functions.iter().map(|function| function.expectations.len()).sum();
        }
    }
    Ok(Status::Passed { checks: case.checks.len(), expectations, rewrites })
}

/// The `expect:` lines that a verdict with no failure does not meet.
pub fn unmet_expectations(
    case: &Case,
    verdict: &Verdict,
    options: &Options,
    target: &Target,
) -> Vec<Failure> {
    let mut failures = Vec::new();
    let results = verdict.functions.iter().zip(&verdict.reports);
    for (function, (func, report)) in case.functions.iter().zip(results) {
        for (line, expectation) in &function.expectations {
            let analysis = || analyze(function, options, &*target.speed);
            if let Err(found) = expectation.check(func, report, analysis) {
                let text = case.text.lines().nth(line - 1).unwrap_or_default();
                let message = format!("{}: {}: {found}", func.name, text.trim_matches([';', ' ']));
                failures.push(Failure::new(FailureKind::Expectation, case, *line, message));
            }
        }
    }
    failures
}
