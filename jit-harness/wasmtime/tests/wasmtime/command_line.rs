//! The `looplift-wasmtime` binary.

use crate::machine::{ONE_PAGE, kernels};
use serde_json::Value;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

/// Fills a line with `x` between the timer calls, and prints it.
const PROGRAM: &str = r#"(module
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "bench" "start" (func $start)) (import "bench" "end" (func $end))
  (memory (export "memory") 1) (data (i32.const 0) "\10\00\00\00\04\00\00\00")
  (func (export "_start") (local $at i32)
    (call $start)
    (loop $next
      (i32.store8 offset=16 (local.get $at) (i32.const 120))
      (br_if $next (i32.ne (local.tee $at (i32.add (local.get $at) (i32.const 1))) (i32.const 999))))
    (call $end)
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))))"#;

/// A function whose loop unrolls fully.
const SHORT_LOOP: &str = "(func (param $x i32) (result i32) (local $i i32)
  (loop $next
    (local.set $x (i32.mul (local.get $x) (local.get $x)))
    (br_if $next (i32.ne (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 3))))
  (local.get $x))";

const SCRIPT: &str = r#"(module (func (export "f") (result i32) (i32.const 1)))
  (assert_return (invoke "f") (i32.const 1))"#;

/// A directory of inputs.
pub struct Desk(TempDir);

impl Desk {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("program.wat", PROGRAM),
            ("kernels.wat", &kernels(ONE_PAGE)),
            ("short.wat", &format!("(module {})", SHORT_LOOP.repeat(6))),
            ("broken.wat", "(module\n  (func (i32.nonsense)))"),
            ("endless.wat", r#"(module (func (export "_start") (loop (br 0))))"#),
            ("component.wat", include_str!("component.wat")),
            ("profiled.wat", include_str!("profiled.wat")),
            ("future.profile", r#"{"looplift_profile": 2}"#),
            ("endless.wast", r#"(module (func (export "f") (loop (br 0)))) (invoke "f")"#),
            ("right.wast", SCRIPT),
            ("wrong.wast", &SCRIPT.replacen("const 1", "const 2", 1)),
        ] {
            fs::write(directory.path().join(name), text).unwrap();
        }
        Desk(directory)
    }

    /// Runs a command line that must exit with `status`, and returns its two outputs.
    #[track_caller]
    pub fn run(&self, line: &str, status: i32) -> [String; 2] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_looplift-wasmtime"));
        command.env_clear().current_dir(&self.0);
        for word in line.split(' ') {
            match word.split_once('=').filter(|_| word.starts_with("LOOPLIFT")) {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        let output = command.output().unwrap();
        let text = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{line}: {text:?}");
        text
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line, 0)[0]).unwrap()
    }
}

#[test]
fn run_prints_output_time_and_fuel() {
    let desk = Desk::new();
    let [output, errors] = desk.run("run --fuel 100000 program.wat --an-argument", 0);
    assert_eq!(output, "xxxx");
    assert!(errors.starts_with("bench-ms: "));
    let [_, stock] = desk.run("run --stock --fuel 100000 program.wat", 0);
    assert!(stock.ends_with("\nfuel-left: 90002\n"), "{stock}");
    assert_eq!(errors.lines().last(), stock.lines().last());
    assert!(desk.run("run --fuel 100 program.wat", 134)[1].contains("all fuel consumed"));
}

#[test]
fn bad_input_gets_one_line_and_status_2() {
    let desk = Desk::new();
    for (line, cause) in [
        ("run missing.wasm", "cannot read missing.wasm"),
        ("compile broken.wat", "broken.wat:2:10"),
        ("run kernels.wat", "_start"),
        ("run --dir nowhere program.wat", "cannot open the directory nowhere"),
        ("compile -o nowhere/out program.wat", "cannot write nowhere/out"),
        ("compile --passes licm,magic program.wat", "unknown pass `magic`"),
        ("compile --permit magic program.wat", "unknown permission `magic`"),
        ("compile --set force program.wat", "expected key=value"),
        ("compile --remarks=xml program.wat", "`text` or `json`"),
        ("LOOPLIFT=fast compile program.wat", "cheap, default or numeric"),
        ("LOOPLIFT_LIMIT=-1 compile program.wat", "`limit` takes"),
        ("bench --fuel 100 endless.wat", "all fuel consumed"),
        ("compile --set trace-guards=1 program.wat", "works only in `run`"),
        (
            "compile --use-profile program.wat program.wat",
            "the profile program.wat: expected value at line 1",
        ),
        ("LOOPLIFT_PROFILE=future.profile run program.wat", "version 2, not 1"),
        ("profile -o same --report ./same program.wat", "one file"),
    ] {
        let [_, error] = desk.run(line, 2);
        assert!(error.contains(cause) && error.lines().count() == 1, "{line}: {error}");
    }
}

#[test]
fn the_limit_counts_over_the_module() {
    let desk = Desk::new();
    let rewrites = |prefix: &str| {
        desk.json(&format!("{prefix}compile --json short.wat"))["rewrites"].as_u64().unwrap()
    };
    let all = rewrites("");
    assert!(all >= 6, "{all}");
    for limit in [0, 1, all / 2, all] {
        assert_eq!(rewrites(&format!("LOOPLIFT_LIMIT={limit} ")), limit);
    }
    assert_eq!(rewrites("LOOPLIFT=off "), 0);
}

#[test]
fn remarks_name_the_function_and_the_offset() {
    let [_, remarks] = Desk::new().run("compile --remarks=json program.wat", 0);
    let remark: Value = serde_json::from_str(remarks.lines().next().unwrap()).unwrap();
    assert_eq!(remark["function"], "wasm[0]::function[3]");
    assert!(remark["offset"].is_u64(), "{remark}");
}

#[test]
fn compile_writes_an_elf_file() {
    let desk = Desk::new();
    let figures = desk.json("compile --json -o out.cwasm kernels.wat");
    let file = fs::read(desk.path("out.cwasm")).unwrap();
    assert!(file.starts_with(b"\x7fELF"));
    assert!((1..file.len() as u64).contains(&figures["code_bytes"].as_u64().unwrap()));
}

#[test]
fn bench_compares_across_modes() {
    let desk = Desk::new();
    let options =
        "--rounds 2 --bounds=explicit --epoch --baseline-bounds=guard --baseline-unmetered";
    let results = desk.json(&format!("bench --json {options} program.wat"));
    assert_eq!(results["baseline"], "stock (guard)");
    assert_eq!(results["subject"], "looplift (explicit, epoch)");
    assert_eq!(results["modules"][0]["difference"], Value::Null);

    // Only the subject is metered, so only it runs out.
    let [table, _] = desk.run("bench --markdown --fuel 100 --baseline-unmetered program.wat", 1);
    assert!(table.contains("| program |") && table.contains("program: DIFFERS"), "{table}");
}

#[test]
fn check_skips_what_runs_too_long() {
    let [verdicts, _] = Desk::new().run("check --skip-above 100000 program.wat endless.wat", 0);
    assert!(verdicts.contains("program.wat: same") && verdicts.contains("endless.wat: skipped"));
}

#[test]
fn wast_tells_whose_failure_it_is() {
    let desk = Desk::new();
    assert_eq!(desk.run("wast right.wast", 0)[0], "1 passed, 0 failed, 0 skipped\n");
    assert!(desk.run("wast right.wast wrong.wast", 1)[0].contains("wrong.wast: fails on stock"));
    assert!(desk.run("wast --skip-stock-failures wrong.wast", 0)[0].ends_with("1 skipped\n"));
}

#[test]
fn wast_gives_up_on_a_script_that_does_not_end() {
    assert!(Desk::new().run("wast --timeout 0.2 endless.wast", 1)[0].contains("does not end"));
}

#[test]
fn a_timeout_traps() {
    let desk = Desk::new();
    assert!(desk.run("run --timeout 0.05 endless.wat", 134)[1].ends_with("trap: interrupt\n"));
    assert_eq!(desk.run("run --timeout 1e15 program.wat", 0)[0], "xxxx");
    desk.run("run --timeout=-1 program.wat", 2);
}

#[test]
fn compile_writes_through_a_symlink_and_into_a_pipe() {
    let desk = Desk::new();
    fs::write(desk.path("target"), "old").unwrap();
    std::os::unix::fs::symlink("target", desk.path("link")).unwrap();
    desk.run("compile -o link program.wat", 0);
    let written = fs::read(desk.path("target")).unwrap();
    assert!(desk.path("link").is_symlink() && written.starts_with(b"\x7fELF"));

    let pipe = desk.path("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn(move || fs::read(pipe).unwrap());
    desk.run("compile -o pipe program.wat", 0);
    assert!(fs::metadata(desk.path("pipe")).unwrap().file_type().is_fifo());
    assert_eq!(reader.join().unwrap(), written);
}

#[test]
fn run_loads_compiled_code_only_from_a_cwasm() {
    let desk = Desk::new();
    desk.run("compile -o out.cwasm program.wat", 0);
    assert_eq!(desk.run("run out.cwasm", 0)[0], "xxxx");
    assert!(desk.run("run --timeout 9 out.cwasm", 2)[1].contains("epoch interruption"));
    fs::rename(desk.path("out.cwasm"), desk.path("out.wasm")).unwrap();
    assert!(desk.run("run out.wasm", 2)[1].contains("compiled already"));
}

#[test]
fn every_command_takes_a_component() {
    let desk = Desk::new();
    assert!(desk.run("run component.wat", 0)[1].starts_with("bench-ms: "));
    assert_eq!(desk.json("compile --json -o out.cwasm component.wat")["loops_changed"], 1);
    desk.run("run out.cwasm", 0);
    assert!(desk.run("check component.wat", 0)[0].contains("same, 1 of 1 loops changed"));
    let row = &desk.json("bench --json --rounds 1 component.wat")["modules"][0];
    assert_eq!(row["changed_functions"], serde_json::json!(["wasm[0]::function[3]"]));
    assert!(desk.run("profile -o out component.wat", 0)[1].contains("entries 1, trips 9999"));
    assert_eq!(desk.json("compile --json --use-profile out component.wat")["loops_changed"], 1);

    let failing = include_str!("component.wat").replace("(i32.ne (i32.load", "(i32.eq (i32.load");
    fs::write(desk.path("failing.wat"), failing).unwrap();
    desk.run("run failing.wat", 1);
}

#[test]
fn bench_says_which_code_changed() {
    let desk = Desk::new();
    let [table, _] = desk.run("bench --rounds 1 profiled.wat", 0);
    assert!(table.contains("profiled: code is unchanged except in hot, never"), "{table}");
    let [table, _] = desk.run("bench --rounds 1 --limit 0 profiled.wat", 0);
    assert!(table.contains("profiled: no function's code changed"), "{table}");
}

#[test]
fn run_counts_guards() {
    let [_, counts] = Desk::new().run("run --set trace-guards=1 profiled.wat", 0);
    let hot = counts.lines().next().unwrap();
    assert!(
        hot.contains("::hot at 0x") && hot.ends_with("passed 15000 of 20000 times"),
        "{counts}"
    );
}

#[test]
fn profile_ranks_loops() {
    let desk = Desk::new();
    let [_, ranking] = desk.run("profile --report out.html profiled.wat", 0);
    let [summary, hot, main] = ranking.split("\n\n").collect::<Vec<_>>()[..] else {
        panic!("{ranking}")
    };
    assert!(summary.starts_with("2 of 3 loops ran"), "{summary}");
    let page = fs::read_to_string(desk.path("out.html")).unwrap();
    for part in ["::hot at", "entries 20000, trips 1000", "vectorize", "passed 15000 of 20000"] {
        assert!(hot.contains(part) && page.contains(part), "{part}: {hot}");
    }
    assert!(main.contains("<main>") && page.contains("&lt;main&gt;") && !page.contains("<main>"));
}

#[test]
fn a_profile_keeps_looplift_out_of_cold_functions() {
    let desk = Desk::new();
    desk.run("profile --once -o out profiled.wat", 0);
    let changed = |options: &str| {
        let results = desk.json(&format!("bench --json --rounds 1 {options} profiled.wat"));
        results["modules"][0]["changed_functions"].to_string()
    };
    for options in ["--use-profile out", "--use-profile out --epoch --bounds=explicit"] {
        let changed = changed(options);
        assert!(changed.contains("hot") && !changed.contains("never"), "{options}: {changed}");
    }
    assert!(desk.run("run --use-profile out program.wat", 2)[1].contains("of another module"));

    let mut profile: Value = serde_json::from_slice(&fs::read(desk.path("out")).unwrap()).unwrap();
    for (share, entries, iterations) in [(1e308, 1, u64::MAX), (-1.0, u64::MAX, 0), (1.0, 0, 1)] {
        for lp in profile["loops"].as_array_mut().unwrap() {
            (lp["share"], lp["entries"], lp["iterations"]) =
                (share.into(), entries.into(), iterations.into());
        }
        fs::write(desk.path("hostile"), profile.to_string()).unwrap();
        desk.run("run --use-profile hostile --set verify=1 profiled.wat", 0);
    }
}
