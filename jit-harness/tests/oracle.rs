//! The oracle must notice every kind of difference, and survive it.

use looplift_cli::jit::{Outcome, Program};
use looplift_cli::oracle::{self, Failure, FailureKind};
use looplift_cli::{Case, Settings, Target, filetest, guarantees};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_millis(200);

fn case(directives: &str, body: &str) -> Case {
    let text = format!(
        "{directives}
        function %f(i64, i64) -> i64 {{
            fn0 = %observe(i64) -> i64
            fn1 = %observe_memory(i64, i64)
            fn2 = %exit(i64)
            fn3 = %throw_if(i64) -> i64
        block0(v0: i64, v1: i64):
            v2 = iconst.i64 0
            {}
        }}",
        body.replace(" / ", "\n")
    );
    Case::parse("t.clif", &text).unwrap()
}

/// Compares two bodies of `%f(mem, 5)`, as if the optimizer had turned one into the other.
fn compare(directives: &str, original: &str, changed: &str) -> Result<Outcome, Failure> {
    let directives = format!("; call: %f(mem, 5)\n{directives}");
    let cases = [original, changed].map(|body| case(&directives, body));
    let isa = Target::host().unwrap().none;
    let [old, new] =
        cases.each_ref().map(|case| Program::new(case, &case.originals(), &isa).unwrap());
    oracle::compare(&cases[0], &cases[0].checks[0], &old, &[("changed", &new)], TIMEOUT)
}

#[test]
fn each_kind_of_difference_is_named() {
    let same = "return v1";
    for (original, changed, wanted) in [
        (same, "return v2", "it returns 0x0, but the original returns 0x5"),
        ("trap user1", "trap user2", "traps with user2, but the original traps with user1"),
        (same, "istore8 v1, v0+9 / return v1", "0x05 at mem+9, but the original leaves 0x2e"),
        ("istore8 v1, v0 / trap user1", "trap user1", "0x9e at mem+0"),
        (same, "store notrap v1, v2 / return v1", "crashes with SIGSEGV"),
        (same, "call fn2(v2) / return v1", "crashes with a call of exit"),
        (same, "jump block1 / block1: / jump block1", "runs out of time"),
        (same, "v3 = call fn3(v1) / return v1", "throws 0x5"),
        ("v3 = call fn0(v1) / return v3", same, "call 1 is missing"),
        (
            "v3 = call fn0(v1) / v4 = call fn0(v2) / return v1",
            "v4 = call fn0(v2) / v3 = call fn0(v1) / return v1",
            "call 1 is %observe(0x0), but the original's is %observe(0x5)",
        ),
        (
            "store v1, v0 / call fn1(v0, v1) / return v1",
            "call fn1(v0, v1) / store v1, v0 / return v1",
            "call 1 is %observe_memory",
        ),
    ] {
        let failure = compare("", original, changed).expect_err(wanted);
        assert_eq!(failure.kind, FailureKind::Mismatch);
        assert!(failure.message.starts_with("t.clif:1: %f(mem, 5): changed, "), "{failure}");
        assert!(failure.message.contains(wanted), "{failure}");
        compare("", original, original).unwrap();
    }
}

#[test]
fn a_read_only_page_catches_a_store_that_changes_nothing() {
    let rewrite = "v3 = load.i64 v0 / store v3, v0 / return v1";
    assert_eq!(compare("", "return v1", rewrite).unwrap(), Outcome::Returned(vec![5]));
    let failure = compare("; read-only: 0..4096", "return v1", rewrite).unwrap_err();
    assert!(failure.message.contains("traps with heap_oob"), "{failure}");
}

#[test]
fn fatal_faults_free_memory_after_a_fault_only() {
    let fatal = "; fact: faults-are-fatal";
    let (original, changed) =
        ("store v1, v0 / store v1, v2 / return v1", "store v1, v2 / return v1");
    assert!(compare("", original, changed).is_err());
    assert!(compare(fatal, original, changed).is_ok());
    assert!(compare(fatal, original, "return v1").is_err());
    assert!(compare(fatal, "store v1, v0 / trap user1", "trap user1").is_err());
}

#[test]
fn threads_trap_and_resize_their_arenas_independently() {
    let target = Target::host().unwrap();
    let work = || {
        for pages in (1..40).chain((1..40).rev()) {
            let calls = "; call: %f(end-8, 1) == 1\n; call: %f(end, 1) traps heap_oob";
            let case =
                case(&format!("; memory: {}\n{calls}", pages * 4096), "store v1, v0 / return v1");
            let verdict = oracle::check(&case, &Default::default(), &target);
            assert_eq!(verdict.failure.map(|failure| failure.message), None);
            assert_eq!(verdict.outcomes.len(), 2);
        }
    };
    std::thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(work))));
}

#[test]
fn expectations_hold_and_fail() {
    let body = "jump block1(v1) / block1(v3: i64): / v4 = uload8.i64 v0 / v5 = isub v3, v4 / \
                store v5, v0 / brif v5, block1(v5), block2 / block2: / v6 = imul v5, v1 / return v6";
    let target = Target::host().unwrap();
    for (holds, fails) in [
        ("loops 1", "loops 0"),
        ("in-loops load 1", "in-loops imul 1"),
        ("some-loop isub.i64 store, no imul", "some-loop isub, no store"),
        ("some-loop no isub.i32", "some-loop isub.i64x2"),
        ("contains imul", "contains udiv"),
        ("lacks udiv", "lacks imul"),
        ("not-applied unroll", "applied unroll"),
    ] {
        let case = case(&format!("; expect: {holds}\n; expect(%f): {fails}\n; passes: none"), body);
        let options = Settings::default().options(&case);
        let verdict = oracle::check(&case, &options, &target);
        let unmet = filetest::unmet_expectations(&case, &verdict, &options, &target);
        assert!(matches!(&unmet[..], [only] if only.message.starts_with("t.clif:2:")), "{unmet:?}");
    }
}

#[test]
fn the_throw_of_cranelifts_runtests_unwinds_to_the_matching_tag() {
    let text = "; call: %outer(4) == 16
        ; call: %outer(3) == 0
        function %outer(i32) -> i64 tail {
            sig0 = (i32) tail
            fn0 = %inner sig0
        block0(v0: i32):
            v1 = iconst.i64 0
            try_call fn0(v0), sig0, block1(v1, v1), [tag3: block1(v1, v1), tag4: block1(exn0, exn1)]
        block1(v2: i64, v3: i64):
            v4 = isub v2, v3
            return v4
        }
        function %inner(i32) tail {
            fn0 = %__cranelift_throw(i64, i64, i64, i32, i64, i64)
        block0(v0: i32):
            v1 = get_frame_pointer.i64
            v2 = iconst.i64 -1
            v3 = iconst.i64 15
            call fn0(v2, v1, v2, v0, v3, v2)
            return
        }";
    let case = Case::parse("t.clif", text).unwrap();
    let program = Program::new(&case, &case.originals(), &Target::host().unwrap().speed).unwrap();
    let run = |check| oracle::compare(&case, check, &program, &[], TIMEOUT).unwrap();
    assert_eq!(run(&case.checks[0]), Outcome::Returned(vec![16]));
    assert_eq!(run(&case.checks[1]), Outcome::Returned(vec![0]));
}

/// What the check of guarantees says if the optimizer turned one body of `%f(mem, 5)` into the other.
fn breach(directives: &str, original: &str, changed: &str) -> Option<String> {
    let directives = format!("; call: %f(mem, 5)\n{directives}");
    let cases = [original, changed].map(|body| case(&directives, body));
    let target = Target::host().unwrap();
    let checked =
        guarantees::check(&cases[0], &cases[1].originals(), &target, &target.none, oracle::TIMEOUT);
    checked.err().map(|failure| failure.message)
}

#[test]
fn each_kind_of_broken_guarantee_is_named() {
    let same = "return v1";
    let repeat = |times: u32, body: &str| {
        format!(
            "v3 = iconst.i64 {times} / jump block1(v3) / block1(v4: i64): / {body} / v5 = iconst.i64 1 \
             / v6 = isub v4, v5 / brif v6, block1(v6), block2 / block2: / return v1"
        )
    };
    let read = "v9 = load.i32 v0 / trapz v9, user1";
    let poll = "v9 = load.i64 v0 / v10 = icmp eq v9, v2 / trapnz v10, user1";
    let hoisted = |access: &str, times| format!("{access} / {}", repeat(times, "nop"));
    let spills: String = (10..60).map(|n| format!("v{n} = call fn0(v1) / ")).collect();
    let uses: String = (10..60).map(|n| format!("v1{n} = call fn0(v{n}) / ")).collect();
    let (first, next, far) =
        ["", "+8", "+4096"].map(|at| format!("store v1, v0{at} / return v1")).into();
    let extent = "; fact: extent none param0 65536";
    for (facts, original, changed, wanted) in [
        ("", &first, &next, Some("stores to the byte at mem+8")),
        (extent, &first, &next, None),
        (extent, &first, &far, Some("stores to the page at mem+4096")),
        ("; fact: shared v9", &repeat(7, read), &repeat(7, read), None),
        ("; fact: shared v9", &repeat(7, read), &hoisted(read, 7), Some("makes 1 shared accesses")),
        ("; fact: fuel-check fn0", &repeat(900, "nop"), &repeat(1800, "nop"), None),
        (
            "; fact: fuel-check fn0",
            &repeat(900, "nop"),
            &repeat(90_000, "nop"),
            Some("for the same fuel"),
        ),
        ("; fact: poll fn0\n; fact: shared v9", &repeat(9, poll), &hoisted(poll, 9000), None),
        (
            "; fact: poll fn0\n; fact: shared v9",
            &repeat(9, poll),
            &hoisted(poll, 9_000_000),
            Some("between two polls"),
        ),
        (
            "; fact: may-recurse true",
            &same.to_owned(),
            &format!("{spills}{uses}{same}"),
            Some("its frame has"),
        ),
    ] {
        let found = breach(facts, original, changed);
        assert_eq!(found.is_some(), wanted.is_some(), "{changed}: {found:?}");
        assert!(
            found.iter().zip(wanted).all(|(found, wanted)| found.contains(wanted)),
            "{found:?}"
        );
    }
}
