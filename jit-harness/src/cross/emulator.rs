//! Links a batch, runs it under QEMU, and compares what the driver reports.

use super::batch::Batch;
use crate::Case;
use crate::jit::Outcome;
use crate::oracle::{Failure, FailureKind, Verdict, unmet};
use anyhow::{Context, Result, ensure};
use cranelift_codegen::ir::TrapCode;
use std::fs::{self, File};
use std::num::NonZero;
use std::process::Command;
use std::time::Duration;

const DRIVER: &str = include_str!("driver.c");
/// How many times slower than the host the emulator is taken to be.
const SLOWDOWN: u32 = 10;
const VERSIONS: [&str; 3] = ["the original", "at opt_level=speed", "at opt_level=none"];

/// One run of one check, as a line of the driver's output gives it.
struct Run {
    case: usize,
    check: usize,
    version: usize,
    arena: usize,
    /// The first byte that differs from the original's memory.
    change: Option<u64>,
    /// A hash of the calls to the harness's imports.
    calls: u64,
    faulted: bool,
    /// Whether a read-only page stopped it.
    denied: bool,
    outcome: Outcome,
}

impl Run {
    fn parse(line: &str) -> Option<Run> {
        let mut words = line.split(' ');
        let ending = words.next()?;
        let numbers: Vec<u64> = words.map(str::parse).collect::<Result<_, _>>().ok()?;
        let (&[case, check, version, arena, change, calls, faulted, denied], rest) =
            numbers.split_first_chunk()?;
        let outcome = match ending {
            "returned" => {
                let whole = |halves: &[u64]| u128::from(halves[0]) | u128::from(halves[1]) << 64;
                Outcome::Returned(rest.chunks_exact(2).map(whole).collect())
            }
            "trapped" => Outcome::Trapped(TrapCode::from_raw(NonZero::new(*rest.first()? as u8)?)),
            "threw" => Outcome::Threw(*rest.first()?),
            "timeout" => Outcome::TimedOut,
            _ => Outcome::Crashed("a signal"),
        };
        let [case, check, version, arena] =
            [case, check, version, arena].map(|number| number as usize);
        let change = (change != u64::MAX).then_some(change);
        let (faulted, denied) = (faulted != 0, denied != 0);
        Some(Run { case, check, version, arena, change, calls, faulted, denied, outcome })
    }

    /// How this run differs from the original's.
    fn difference(&self, original: &Run, case: &Case) -> Option<String> {
        let stopped = matches!(self.outcome, Outcome::Trapped(_) | Outcome::Crashed(_));
        if case.faults_are_fatal && original.faulted && stopped {
            None
        } else if self.outcome != original.outcome {
            Some(format!("it {}, but the original {}", self.outcome, original.outcome))
        } else if self.outcome == Outcome::Trapped(TrapCode::STACK_OVERFLOW) {
            // How far a call gets before the stack runs out is not part of its behaviour.
            None
        } else if self.calls != original.calls {
            Some("its calls differ from the original's".to_owned())
        } else {
            self.change
                .map(|offset| format!("it {} with another byte at mem+{offset}", self.outcome))
        }
    }
}

fn output_of(command: &mut Command, package: &str) -> Result<String> {
    let tool = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot start {tool}, of the package {package}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{tool} failed ({}): {}", output.status, errors.trim());
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs the batch, and adds outcomes and the first failure to each case's verdict.
/// `loses_a_store` says, for each case, whether Cranelift deleted one at `opt_level=speed`.
pub fn run(
    batch: Batch,
    cases: &[Case],
    loses_a_store: &[bool],
    timeout: Duration,
    verdicts: &mut [Verdict],
) -> Result<()> {
    let directory = tempfile::tempdir().context("cannot make a temporary directory")?;
    let [object, driver, script, program] =
        ["cases.o", "driver.c", "script", "program"].map(|name| directory.path().join(name));
    let (code, commands) = batch.finish()?;
    fs::write(&object, code)?;
    fs::write(&driver, DRIVER)?;
    fs::write(&script, commands)?;
    let mut linker = Command::new("aarch64-linux-gnu-gcc");
    linker.arg(format!("-DSTACK_OVERFLOW={}", TrapCode::STACK_OVERFLOW.as_raw()));
    linker.args(["-O1", "-static", "-o"]).args([&program, &driver, &object]).arg("-lm");
    output_of(&mut linker, "gcc-aarch64-linux-gnu")?;
    let mut emulator = Command::new("qemu-aarch64");
    emulator
        .arg(&program)
        .arg((timeout * SLOWDOWN).as_millis().to_string())
        .stdin(File::open(&script)?);

    let mut original: Option<Run> = None;
    for line in output_of(&mut emulator, "qemu-user")?.lines() {
        let run = Run::parse(line).with_context(|| format!("the driver printed `{line}`"))?;
        let (case, verdict) = (&cases[run.case], &mut verdicts[run.case]);
        let check = &case.checks[run.check];
        let (kind, problem) = match original.as_ref().filter(|_| run.version > 0) {
            Some(original) if original.denied && run.version == 1 && loses_a_store[run.case] => {
                continue;
            }
            Some(original) => (FailureKind::Mismatch, run.difference(original, case)),
            None => {
                let expected = unmet(&check.expected, &run.outcome, run.arena);
                (
                    FailureKind::Original,
                    expected.map(|verb| format!("it {}, but should {verb}", run.outcome)),
                )
            }
        };
        if let (Some(problem), None) = (problem, &verdict.failure) {
            let text =
                format!("{}: on aarch64, {}: {problem}", check.call.text, VERSIONS[run.version]);
            verdict.failure = Some(Failure::new(kind, case, check.call.line, text));
        }
        if run.version == 0 {
            verdict.outcomes.push(run.outcome.clone());
            original = Some(run);
        }
    }
    Ok(())
}
