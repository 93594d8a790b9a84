//! The fuzzer, the reducer, other targets, and bounded cost.

use looplift::{Optimizer, Pass};
use looplift_cli::fuzz::{Campaign, Statistics};
use looplift_cli::jit::Outcome;
use looplift_cli::optimize::optimize;
use looplift_cli::oracle::{self, FailureKind};
use looplift_cli::reduce::reduce;
use looplift_cli::scaling::SHAPES;
use looplift_cli::{Case, Settings, Target, cross};
use std::sync::Mutex;

fn run_clean(campaign: &Campaign) -> Statistics {
    let report = |trial: &looplift_cli::fuzz::Trial| match &trial.failure {
        Some(failure) => anyhow::bail!("{failure}\n{}", trial.text),
        None => Ok(()),
    };
    let statistics = campaign.run(report).unwrap_or_else(|error| panic!("{error:#}"));
    assert_eq!(statistics.programs, campaign.indices.end);
    statistics
}

fn generated(campaign: &Campaign) -> Vec<Case> {
    let cases = Mutex::new(Vec::new());
    let keep = |trial: &looplift_cli::fuzz::Trial| {
        cases.lock().unwrap().push(Case::parse(&trial.name, &trial.text)?);
        Ok(())
    };
    campaign.run(keep).unwrap();
    let mut cases = cases.into_inner().unwrap();
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    cases
}

fn for_target(name: &str) -> Settings {
    Settings { target: Some(name.parse().unwrap()), ..Settings::default() }
}

#[test]
fn generated_programs_are_valid_and_keep_their_behaviour() {
    let (mut returned, mut trapped) = (0, 0);
    for case in generated(&Campaign::new(1, 400)) {
        let settings = Settings::default();
        let verdict =
            oracle::check(&case, &settings.options(&case), &settings.target(&case).unwrap());
        assert!(verdict.failure.is_none(), "{}\n{}", verdict.failure.unwrap(), case.text);
        for outcome in verdict.outcomes {
            *(if matches!(outcome, Outcome::Trapped(_)) { &mut trapped } else { &mut returned }) +=
                1;
        }
    }
    assert!(trapped > 100 && returned > 3 * trapped, "{returned} calls return, {trapped} trap");
}

#[test]
fn every_transform_fires_and_guards_go_both_ways() {
    let statistics = run_clean(&Campaign { jobs: 2, ..Campaign::new(2, 6000) });
    // Fusing changes results, so no comparison could pass.
    let exact = Pass::ALL.iter().filter(|&&pass| pass != Pass::Fma);
    let idle: Vec<_> = exact.filter(|&&pass| statistics.fired(pass) == 0).collect();
    assert!(idle.is_empty(), "never fired: {idle:?}");
    assert!(statistics.guard_sides.iter().all(|&count| count > 0), "{statistics}");
}

#[test]
fn a_seed_gives_the_same_programs_on_any_number_of_threads() {
    let texts = |seed, jobs| {
        let cases = generated(&Campaign { jobs, ..Campaign::new(seed, 40) });
        cases.into_iter().map(|case| case.text).collect::<Vec<_>>()
    };
    assert_eq!(texts(3, 1), texts(3, 3));
    assert_ne!(texts(3, 1), texts(4, 1));
}

#[test]
fn output_is_the_same_from_run_to_run() {
    let isa = Target::host().unwrap().speed;
    let cases = generated(&Campaign::new(5, 300));
    let outputs = || {
        let print = |case: &Case| {
            let optimized = optimize(case, &Settings::default().options(case), &*isa).unwrap();
            format!("{}{:?}", case.print(&optimized.functions), optimized.reports)
        };
        cases.iter().map(print).collect::<Vec<_>>()
    };
    // Another thread has other addresses, and other keys for the standard library's hashes.
    let elsewhere = std::thread::scope(|scope| scope.spawn(outputs).join().unwrap());
    assert!(outputs() == elsewhere);
}

#[test]
fn the_largest_functions_need_little_stack() {
    let isa = Target::host().unwrap().speed;
    for shape in SHAPES {
        let mut func = shape.build(shape.largest);
        let report = std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().name(shape.name.to_owned()).stack_size(256 << 10);
            let work = || Optimizer::new(&*isa).run(&mut func);
            thread.spawn_scoped(scope, work).unwrap().join().unwrap()
        });
        assert!(!report.loops().is_empty(), "{}", shape.name);
        cranelift_codegen::verify_function(&func, &*isa).expect(shape.name);
    }
}

#[test]
#[ignore = "needs the aarch64 cross compiler and QEMU"]
fn programs_keep_their_behaviour_on_aarch64() {
    let statistics =
        run_clean(&Campaign { target: for_target("aarch64").target, ..Campaign::new(6, 150) });
    assert!(statistics.rewritten > 0 && statistics.trapped_calls > 0, "{statistics}");
}

#[test]
fn output_compiles_for_riscv64_and_s390x() {
    for name in ["riscv64", "s390x"] {
        let statistics =
            run_clean(&Campaign { target: for_target(name).target, ..Campaign::new(7, 150) });
        assert!(statistics.rewritten > 0, "{name}");
    }
}

/// A false fact stands in for a fault of the optimizer: the table does not hold what it says.
const MISCOMPILED: &str = "\
; data: %table 01020304
; fact: constant gv0 01020309
; set: force=1
; call: %sum(mem, 0)
; call: %sum(mem+64, 1000)
function %sum(i64, i32) -> i32 system_v {
    gv0 = symbol %table
block0(v0: i64, v1: i32):
    v2 = iconst.i64 0
    v3 = symbol_value.i64 gv0
    brif v1, block1(v2, v1), block2(v1)
block1(v4: i64, v5: i32):
    v6 = iadd v3, v4
    v7 = uload8.i32 notrap readonly v6
    v8 = imul v5, v5
    v9 = bxor v8, v1
    store v9, v0+8
    v10 = iadd v5, v7
    v11 = iconst.i64 1
    v12 = iadd v4, v11
    v13 = iconst.i64 4
    v14 = icmp ult v12, v13
    brif v14, block1(v12, v10), block2(v10)
block2(v15: i32):
    return v15
}
";

#[test]
#[ignore = "needs the aarch64 cross compiler and QEMU"]
fn emulation_tells_right_from_wrong() {
    let wrong_memory =
        MISCOMPILED.replace("store v9", "store v7").replace("return v15", "return v1");
    let faults =
        MISCOMPILED.replace("0309", "0304").replace("mem+64, 1000)", "end, 1) traps heap_oob");
    let cases =
        [MISCOMPILED, &wrong_memory, &faults].map(|text| Case::parse("sum.clif", text).unwrap());
    let verdicts = cross::check(&cases, &for_target("aarch64"), oracle::TIMEOUT).unwrap();
    let message = |at: usize| verdicts[at].failure.as_ref().map(|failure| &*failure.message);
    assert!(message(0).unwrap().contains("it returns 0x3f7, but the original returns 0x3f2"));
    assert!(message(1).unwrap().contains("another byte at mem+72"));
    assert_eq!((message(2), verdicts[2].outcomes.len()), (None, 2));
}

#[test]
fn reducing_keeps_a_mismatch_and_drops_the_rest() {
    let settings = Settings::default();
    let text =
        reduce(Case::parse("sum.clif", MISCOMPILED).unwrap(), &settings, None, &|_| {}).unwrap();
    let case = Case::parse("small.clif", &text).unwrap();
    let verdict = oracle::check(&case, &settings.options(&case), &Target::host().unwrap());
    assert_eq!(verdict.failure.map(|failure| failure.kind), Some(FailureKind::Mismatch), "{text}");
    assert_eq!(case.checks.len(), 1, "{text}");
    assert!(!text.contains("imul") && !text.contains("bxor"), "{text}");
}

#[test]
fn reducing_keeps_an_optimized_loop_that_never_ends() {
    let text = "\
; data: %table 0100
; fact: constant gv0 0101
; passes: unroll
; set: force=1
; call: %wait(mem)
function %wait(i64) system_v {
    gv0 = symbol %table
block0(v0: i64):
    v1 = iconst.i64 0
    v2 = symbol_value.i64 gv0
    jump block1(v1)
block1(v3: i64):
    v4 = iadd v2, v3
    v5 = load.i8 notrap readonly v4
    v6 = iconst.i64 1
    v7 = iadd v3, v6
    brif v3, block2, block1(v7)
block2:
    brif v5, block2, block3
block3:
    return
}
";
    let settings = Settings::default();
    let text = reduce(Case::parse("wait.clif", text).unwrap(), &settings, None, &|_| {}).unwrap();
    let case = Case::parse("small.clif", &text).unwrap();
    let (options, timeout) = (settings.options(&case), std::time::Duration::from_millis(20));
    let verdict = oracle::check_within(&case, &options, &Target::host().unwrap(), timeout);
    assert!(verdict.failure.unwrap().message.contains("runs out of time"), "{text}");
}

#[test]
fn reducing_follows_a_test_and_refuses_a_file_that_passes() {
    let case = || Case::parse("sum.clif", &MISCOMPILED.replace("0309", "0304")).unwrap();
    let test = |text: &str| Ok(text.contains("imul"));
    let text = reduce(case(), &Settings::default(), Some(&test), &|_| {}).unwrap();
    assert!(text.contains("imul") && !text.contains("brif") && !text.contains("load"), "{text}");
    let error = reduce(case(), &Settings::default(), None, &|_| {}).unwrap_err();
    assert!(error.to_string().contains("every check passes"));
}

/// Cranelift takes the second load for the first, since only the store names a region.
#[test]
#[ignore = "needs the aarch64 cross compiler and QEMU"]
fn emulation_blames_cranelift_for_a_difference_that_it_makes_alone() {
    let text = r#"; call: %reload(mem, 77)
function %reload(i64, i32) -> i32 {
    region0 = 0 "heap"
block0(v0: i64, v1: i32):
    v2 = load.i32 v0
    store region0 v1, v0
    v3 = load.i32 v0
    v4 = iadd v2, v3
    return v4
}
"#;
    let cases = [Case::parse("reload.clif", text).unwrap()];
    let verdicts = cross::check(&cases, &for_target("aarch64"), oracle::TIMEOUT).unwrap();
    assert_eq!(verdicts[0].failure.as_ref().unwrap().kind, FailureKind::Cranelift);
}
