//! Checks what a sandbox's host relies on besides results, by counting and never by timing.
//!
//! Both versions are instrumented after Cranelift's own optimizer has run, so the counts are those
//! of the machine code.

mod instrument;

use crate::case::{Case, Check, Expected, PAGE};
use crate::failure::{Failure, FailureKind};
use crate::jit::{self, Outcome, Program, Sandbox, Tally};
use crate::target::Target;
use anyhow::{Result, anyhow};
use cranelift_codegen::Context;
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::OwnedTargetIsa;
use instrument::{Regions, instrument};
use std::time::Duration;

/// How many times the original's work may be done for the same fuel.
const WORK_FACTOR: u64 = 8;
/// What a call may spend on guards besides.
const WORK_SLACK: u64 = 2000;
/// About two milliseconds of simple instructions.
const MAX_STRETCH: u64 = 20_000_000;
/// A strip holds at least one pass of the fast loop, which does up to this many iterations.
const MAX_ITERATIONS_PER_PASS: u64 = 64;

/// Checks `functions`, which stand in for the case's own and are known to give the same results.
/// `linker` compiles the instrumented code, and must not optimize it.
pub fn check(
    case: &Case,
    functions: &[Function],
    target: &Target,
    linker: &OwnedTargetIsa,
    timeout: Duration,
) -> Result<(), Failure> {
    check_frames(case, functions, target)?;
    let is_short = |check: &&Check| !check.timed && check.expected != Expected::Hangs;
    if !case.checks.iter().any(|check| is_short(&check)) {
        return Ok(());
    }
    let build = |functions: &[Function], optimize: bool| -> Result<Program> {
        let metered = functions.iter().zip(&case.functions).map(|(func, function)| {
            let mut context = Context::for_function(func.clone());
            if optimize {
                let done = context.optimize(&*target.speed, &mut Default::default());
                done.map_err(|error| anyhow!("{error}"))?;
            }
            instrument(&mut context.func, &Regions::of(function), linker.default_call_conv());
            Ok(context.func)
        });
        Program::new(case, &metered.collect::<Result<Vec<_>>>()?, linker)
    };
    let originals = &case.originals()[..functions.len()];
    let written = build(originals, false).map_err(Failure::input)?;
    let concurrent = states(case, "shared") || states(case, "fuel-check");
    let stock = concurrent.then(|| build(originals, true)).transpose().map_err(Failure::input)?;
    let ours = build(functions, true).map_err(Failure::input)?;
    for Check { call, .. } in case.checks.iter().filter(is_short) {
        let tally = |program| {
            let counted = Sandbox::with(|sandbox| sandbox.tally(case, program, call, timeout));
            let (tally, trace) = counted.flatten().ok()?;
            let undefined = trace.faulted && case.faults_are_fatal || trace.denied;
            (!undefined && trace.outcome != Outcome::TimedOut).then_some(tally)
        };
        let tallies = (tally(&written), tally(stock.as_ref().unwrap_or(&written)), tally(&ours));
        let (Some(written), Some(stock), Some(ours)) = tallies else { continue };
        if let Some(text) = breach(case, &written, &stock, &ours) {
            let text = format!("{}: {text}", call.text);
            return Err(Failure::new(FailureKind::Guarantee, case, call.line, text));
        }
    }
    Ok(())
}

fn states(case: &Case, fact: &str) -> bool {
    case.functions.iter().any(|function| !function.stated(fact).is_empty())
}

/// `written` is the original as it stands, and `stock` the original after Cranelift's optimizer.
fn breach(case: &Case, written: &Tally, stock: &Tally, ours: &Tally) -> Option<String> {
    // Inside an extent, a store may write back the bytes that were there.
    let unit = if states(case, "extent") { PAGE } else { 1 };
    let mut units = ours.stored.chunks(unit).zip(written.stored.chunks(unit));
    let is_new = |(ours, old): (&[bool], &[bool])| ours.contains(&true) && !old.contains(&true);
    if let Some(at) = (ours.stored != written.stored).then(|| units.position(is_new)).flatten() {
        let what = if unit == PAGE { "page" } else { "byte" };
        return Some(format!(
            "it stores to the {what} at mem+{}, and the original does not",
            at * unit
        ));
    }
    let (found, least, most) =
        (ours.shared_accesses, stock.shared_accesses, written.shared_accesses);
    if !(least..=most).contains(&found) {
        let wanted = found.clamp(least.min(most), most);
        return Some(format!("it makes {found} shared accesses, but the original makes {wanted}"));
    }
    let work = written.work.max(stock.work);
    if states(case, "fuel-check") && ours.work > WORK_FACTOR * work + WORK_SLACK {
        return Some(format!(
            "for the same fuel it does {} work, and the original {work}",
            ours.work
        ));
    }
    let (found, stretch) =
        (ours.longest_stretch, written.longest_stretch.max(stock.longest_stretch));
    let interval = case.settings.set.iter().rfind(|setting| setting.0 == "poll.interval");
    let iterations = interval.and_then(|setting| setting.1.parse::<u32>().ok()).unwrap_or(u32::MAX);
    let strip = stretch.saturating_mul(u64::from(iterations) + MAX_ITERATIONS_PER_PASS);
    let most = WORK_FACTOR * stretch + WORK_SLACK + strip.min(MAX_STRETCH);
    (states(case, "poll") && found > most)
        .then(|| format!("it does {found} work between two polls, and the original {stretch}"))
}

/// A function that is stated to recurse may take at most twice the stack.
fn check_frames(case: &Case, functions: &[Function], target: &Target) -> Result<(), Failure> {
    for (function, func) in case.functions.iter().zip(functions) {
        if function.stated("may-recurse") != ["true"] || *func == function.func {
            continue;
        }
        let frame = |func| jit::frame_size(func, &*target.speed).map_err(Failure::input);
        let (old, new) = (frame(&function.func)?, frame(func)?);
        if new > 2 * old {
            let text =
                format!("{}: its frame has {new} bytes, and the original's {old}", func.name);
            return Err(Failure::new(FailureKind::Guarantee, case, function.line, text));
        }
    }
    Ok(())
}
