//! Decides whether an optimized case behaves as the original does.
//!
//! The reference is the original at `opt_level=none`. The optimized functions run twice: at
//! `opt_level=speed`, as users compile them, and at `none`, where Cranelift cannot hide a fault by
//! deleting or moving code. Any number of threads may check at once; each keeps one sandbox.

use crate::case::{Case, Check, Expected};
pub use crate::failure::{Failure, FailureKind};
use crate::guarantees;
use crate::jit::{Outcome, Program, Sandbox, Trace, loses_a_store};
use crate::optimize::{Optimized, optimize};
use crate::remarks;
use crate::target::Target;
use cranelift_codegen::ir::{Function, TrapCode};
use looplift::{Options, Report};
use std::time::Duration;

/// The processor time that one call may take by default.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call must run to satisfy `hangs`.
const HANG: Duration = Duration::from_millis(100);
/// Verifying after each rewrite takes quadratic time, so a larger function is verified at the end.
const MAX_VERIFIED_INSTS: usize = 5000;

/// What checking a case found.
#[derive(Default)]
pub struct Verdict {
    /// The first failure.
    pub failure: Option<Failure>,
    /// The optimized functions and their reports; empty if optimizing failed.
    pub functions: Vec<Function>,
    pub reports: Vec<Report>,
    /// What the original did in each check, up to the failure.
    pub outcomes: Vec<Outcome>,
}

/// [`check_within`] the default timeout.
pub fn check(case: &Case, options: &Options, target: &Target) -> Verdict {
    check_within(case, options, target, TIMEOUT)
}

/// Optimizes `case` with `options` and `verify` on, and compares every check. The original may take
/// `timeout` of processor time for a call, and the optimized code twice that.
pub fn check_within(case: &Case, options: &Options, target: &Target, timeout: Duration) -> Verdict {
    let mut verdict = Verdict::default();
    verdict.failure = decide(case, options, target, timeout, &mut verdict).err();
    verdict
}

fn decide(
    case: &Case,
    options: &Options,
    target: &Target,
    timeout: Duration,
    verdict: &mut Verdict,
) -> Result<(), Failure> {
    case.verify(&*target.speed).map_err(Failure::input)?;
    let originals = case.originals();
    let reference = Program::new(case, &originals, &target.none).map_err(Failure::input)?;
    let mut options = options.clone();
    let small = originals.iter().all(|func| func.dfg.num_insts() <= MAX_VERIFIED_INSTS);
    if small && options.get("verify") == Some(0) {
        options.set("verify", "1").expect("a library option");
    }
    Optimized { functions: verdict.functions, reports: verdict.reports } =
        optimize(case, &options, &*target.speed)?;

    let compile = |isa| {
        Program::new(case, &verdict.functions, isa).map_err(|error| Failure {
            kind: FailureKind::Invalid,
            message: format!("{error:#} (after optimizing)"),
        })
    };
    let speed = compile(&target.speed)?;
    let none = (verdict.functions != originals).then(|| compile(&target.none)).transpose()?;
    let mut candidates = vec![("at opt_level=speed", &speed)];
    candidates.extend(none.as_ref().map(|none| ("at opt_level=none", none)));

    for check in &case.checks {
        let compared = compare(case, check, &reference, &candidates, timeout).or_else(|failure| {
            // The store that stops the original may be the one that Cranelift deleted.
            let excused = is_denied(case, check, &reference, timeout)
                && loses_a_store(&verdict.functions, &*target.speed);
            if excused && none.is_some() {
                compare(case, check, &reference, &candidates[1..], timeout)
            } else {
                Err(failure)
            }
        });
        match compared {
            Ok(outcome) => verdict.outcomes.push(outcome),
            Err(failure) if failure.kind == FailureKind::Mismatch => {
                let stock =
                    Program::new(case, &originals, &target.speed).map_err(Failure::input)?;
                let stock = [("without looplift, at opt_level=speed", &stock)];
                compare(case, check, &reference, &stock, timeout)
                    .map_err(|failure| Failure { kind: FailureKind::Cranelift, ..failure })?;
                return Err(failure);
            }
            Err(failure) => return Err(failure),
        }
    }
    match none {
        Some(_) => guarantees::check(case, &verdict.functions, target, &target.none, timeout),
        None => Ok(()),
    }
}

/// Whether a read-only page stops this check in `program`.
fn is_denied(case: &Case, check: &Check, program: &Program, timeout: Duration) -> bool {
    !case.read_only.is_empty()
        && Sandbox::with(|sandbox| sandbox.run(case, program, &check.call, timeout))
            .is_ok_and(|trace| trace.is_ok_and(|trace| trace.denied))
}

/// Runs one check in the reference and in each named candidate. Returns what the reference did.
pub fn compare(
    case: &Case,
    check: &Check,
    reference: &Program,
    candidates: &[(&str, &Program)],
    timeout: Duration,
) -> Result<Outcome, Failure> {
    let call = &check.call;
    let fail = |kind, text| Failure::new(kind, case, call.line, format!("{}: {text}", call.text));
    let timeout = if check.expected == Expected::Hangs { HANG } else { timeout };
    Sandbox::with(|sandbox| {
        let run = |sandbox: &mut Sandbox, program, timeout, kind| {
            sandbox
                .run(case, program, call, timeout)
                .map_err(|error| fail(kind, format!("{error:#}")))
        };
        let wanted = run(sandbox, reference, timeout, FailureKind::Original)?;
        if let Some(expected) = unmet(&check.expected, &wanted.outcome, sandbox.arena.base()) {
            let text = format!("the original {}, but should {expected}", wanted.outcome);
            return Err(fail(FailureKind::Original, text));
        }
        sandbox.arena.remember();
        for &(name, program) in candidates {
            let found = run(sandbox, program, 2 * timeout, FailureKind::Mismatch)?;
            if let Some(text) = difference(case, &wanted, &found, sandbox) {
                return Err(fail(FailureKind::Mismatch, format!("{name}, {text}")));
            }
        }
        Ok(wanted.outcome)
    })
    .map_err(Failure::input)?
}

/// What the file asks for, if `outcome` is not that.
pub(crate) fn unmet(expected: &Expected, outcome: &Outcome, base: usize) -> Option<String> {
    let returns = |values: &[crate::case::Arg]| {
        Outcome::Returned(values.iter().map(|value| value.bits(base)).collect())
    };
    let verb = |outcome: Outcome| outcome.to_string().replacen("s ", " ", 1);
    match expected {
        Expected::Anything => matches!(outcome, Outcome::TimedOut | Outcome::Crashed(_))
            .then(|| "return or trap".to_owned()),
        Expected::Returns(values) => (*outcome != returns(values)).then(|| verb(returns(values))),
        Expected::ReturnsOtherThan(values) => {
            let differs = matches!(outcome, Outcome::Returned(_)) && *outcome != returns(values);
            (!differs).then(|| "return something else".to_owned())
        }
        Expected::Traps(code) => {
            (*outcome != Outcome::Trapped(*code)).then(|| verb(Outcome::Trapped(*code)))
        }
        Expected::Hangs => (*outcome != Outcome::TimedOut).then(|| "hang".to_owned()),
    }
}

/// How a candidate's run, whose memory is in the sandbox, differs from the reference's.
fn difference(case: &Case, wanted: &Trace, found: &Trace, sandbox: &Sandbox) -> Option<String> {
    let stopped = matches!(found.outcome, Outcome::Trapped(_) | Outcome::Crashed(_));
    if case.faults_are_fatal && wanted.faulted && stopped {
        return None;
    }
    if found.outcome != wanted.outcome {
        return Some(format!("it {}, but the original {}", found.outcome, wanted.outcome));
    }
    // How far a call gets before time or stack runs out is not part of its behaviour.
    if matches!(wanted.outcome, Outcome::TimedOut | Outcome::Trapped(TrapCode::STACK_OVERFLOW)) {
        return None;
    }
    found.calls.difference(&wanted.calls).or_else(|| {
        let (offset, found, original) = sandbox.arena.first_change()?;
        let outcome = &wanted.outcome;
        Some(format!(
            "it {outcome} with {found:#04x} at mem+{offset}, but the original leaves {original:#04x}"
        ))
    })
}

/// Bisects a case that looplift breaks, and describes the first rewrite after which it fails.
pub fn first_bad_rewrite(
    case: &Case,
    options: &Options,
    target: &Target,
    timeout: Duration,
) -> Option<String> {
    let limited = |limit: u32| {
        let mut options = options.clone();
        options.set("limit", &limit.to_string()).expect("a library option");
        options
    };
    let fails = |limit| check_within(case, &limited(limit), target, timeout).failure.is_some();
    if fails(0) {
        return Some("it also fails with --set limit=0, before any rewrite".to_owned());
    }
    // A panic hides the number of rewrites, so the upper end is found by doubling.
    let mut bad = (0..20).map(|log| 1 << log).find(|&limit| fails(limit))?;
    let mut good = bad / 2;
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        *(if fails(middle) { &mut bad } else { &mut good }) = middle;
    }
    let last_applied = |limit| {
        let reports = optimize(case, &limited(limit), &*target.speed).ok()?.reports;
        remarks::locate(case, &reports).into_iter().rfind(|remark| remark.applied)
    };
    let head = format!("the first bad rewrite is number {bad} (--set limit={bad})");
    Some(match (last_applied(bad), last_applied(good)) {
        (Some(remark), _) => format!("{head}: {remark}"),
        (None, Some(remark)) => format!("{head}, the one after {remark}"),
        (None, None) => head,
    })
}
