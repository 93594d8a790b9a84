//! The command line, as scripts and people use it.

use std::fs;
use std::io::{Seek, Write};
use std::process::{Command, Stdio};

const EXAMPLE: &str = include_str!("../example.clif");
const IDENTITY: &str = "function %f(i8) -> i8 {\nblock0(v0: i8):\n    return v0\n}\n";

/// Sums a two-byte table. It unrolls, and folds to whatever a fact says that the table holds.
const TABLE_SUM: &str = "function %sum() -> i64 {
    gv0 = symbol %table
block0:
    v0 = iconst.i64 0
    v1 = symbol_value.i64 gv0
    jump block1(v0, v0)
block1(v2: i64, v3: i64):
    v4 = iadd v1, v2
    v5 = load.i8 v4
    v6 = uextend.i64 v5
    v7 = iadd v3, v6
    v8 = iconst.i64 1
    v9 = iadd v2, v8
    brif v2, block2, block1(v9, v7)
block2:
    return v7
}
; data: %table 0102
; call: %sum() == 3
";

struct Output {
    status: i32,
    out: String,
    err: String,
}

fn command(args: &[&str], input: impl AsRef<[u8]>) -> Command {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_ref()).unwrap();
    stdin.rewind().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_looplift"));
    command.args(args).stdin(stdin).env_remove("RUST_BACKTRACE");
    command
}

fn looplift(args: &[&str], input: impl AsRef<[u8]>) -> Output {
    let output = command(args, input).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Output { status: output.status.code().expect("no signal"), out, err }
}

#[track_caller]
fn succeeds(args: &[&str], input: impl AsRef<[u8]>) -> String {
    let output = looplift(args, input);
    assert_eq!(output.status, 0, "{}{}", output.out, output.err);
    output.out
}

#[track_caller]
fn is_refused(args: &[&str], input: &str, wanted: &str) {
    let Output { status, out, err } = looplift(args, input);
    assert_eq!((status, out.as_str(), err.lines().count()), (2, "", 1), "{wanted}: {err}");
    assert!(err.starts_with("error: ") && err.contains(wanted), "{wanted}: {err}");
}

#[test]
fn bad_directives_name_their_line() {
    for (directive, wanted) in [
        ("call: %g(1)", "the file has no function `%g`"),
        ("call: %f(1, 2)", "expected 1 argument(s), found 2"),
        ("call: %f(256)", "`256` does not fit in 8 bits"),
        ("call: %f(mem)", "`mem` is an address"),
        ("call: %f(1) = 1", "expected `== VALUE`"),
        ("call: %f(1) traps oops", "unknown trap code"),
        ("memory: 100", "expected a multiple of 4096"),
        ("memory: 0x100000000000", "the arena is at most"),
        ("read-only: 0..131072", "not a part of the arena"),
        ("data: %d abc", "expected pairs of hex digits"),
        ("fact: pure fn0", "expected a `fnN`"),
        ("expect: in-loops lode 0", "unknown opcode"),
        ("passes: licn", "unknown transform"),
        ("set: force=yes", "`force` takes a whole number"),
    ] {
        is_refused(
            &["run", "-"],
            &format!("\n; {directive}\n{IDENTITY}"),
            &format!("<stdin>:2: {wanted}"),
        );
    }
}

#[test]
fn bad_clif_names_its_line() {
    for command in ["opt", "analyze", "run"] {
        is_refused(&[command, "-"], &IDENTITY.replace("return", "retrun"), "<stdin>:3: ");
        is_refused(&[command, "-"], &IDENTITY.replace("-> i8", "-> i16"), ":3: %f is invalid");
        is_refused(&[command, "-"], &IDENTITY.replace("v0", "v4000000000"), ":2: `v4000000000`");
        is_refused(&[command, "-"], "", "the file has no function");
        is_refused(&[command, "absent.clif"], "", "absent.clif: No such file");
    }
    is_refused(&["run", "-"], &TABLE_SUM.replace("; data:", ";"), "%table is in neither");
}

#[test]
fn bad_options_are_refused() {
    for (option, wanted) in [
        ("--passes=licn", "unknown transform `licn`"),
        ("--set=speed=9", "unknown option `speed`"),
        ("--set=has_avx2=maybe", "`has_avx2` cannot be `maybe`"),
        ("--target=z80", "z80"),
        ("--frobnicate", "--frobnicate"),
    ] {
        is_refused(&["opt", "-", option], IDENTITY, wanted);
    }
    is_refused(&["bench", "-", "--target=s390x"], IDENTITY, "cannot run code that is for s390x");
    is_refused(&["bench", "-"], IDENTITY, "no `; bench:` line");
}

#[test]
fn a_wrong_result_or_a_hang_exits_with_1() {
    let wrong = looplift(&["run", "-"], format!("; call: %f(1) == 2\n{IDENTITY}"));
    assert_eq!(wrong.status, 1);
    assert!(wrong.out.contains(":1: %f(1): the original returns 0x1, but should return 0x2"));
    let spin = "; call: %f()\nfunction %f() {\nblock0:\njump block1\nblock1:\njump block1\n}";
    let hang = looplift(&["run", "-", "--timeout=0.05"], spin);
    assert_eq!(hang.status, 1);
    assert!(hang.out.contains("runs out of time"), "{}", hang.out);
}

#[test]
fn a_mismatch_names_the_first_bad_rewrite() {
    let honest = TABLE_SUM.replace("%sum", "%honest").replace("; data:", ";");
    let lie = format!("{honest}; fact: constant gv0 0505\n{TABLE_SUM}");
    let output = looplift(&["run", "-", "--passes=unroll"], lie);
    assert_eq!(output.status, 1);
    assert!(output.out.contains("it returns 0xa, but the original returns 0x3"), "{}", output.out);
    assert!(
        output.out.contains("limit=2): <stdin>:27: %sum block1: applied unroll"),
        "{}",
        output.out
    );
}

#[test]
fn options_on_the_command_line_skip_expectations() {
    let case = format!("; expect: loops 3\n{IDENTITY}");
    assert_eq!(looplift(&["run", "-"], &case).status, 1);
    assert!(succeeds(&["run", "-", "--disable=licm"], &case).contains("0 expectations"));
}

#[test]
fn files_for_other_targets_are_skipped() {
    for target in ["s390x", "pulley32"] {
        let out = succeeds(&["run", "-"], format!("target {target}\n{IDENTITY}"));
        assert!(out.contains(&format!("skip -: it is for {target}")), "{out}");
    }
}

#[test]
fn files_work_as_editors_save_them() {
    let plain = succeeds(&["opt", "-"], EXAMPLE);
    assert_eq!(
        succeeds(&["opt", "-"], format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"))),
        plain
    );
    let utf16 =
        format!("\u{feff}{EXAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    assert_eq!(succeeds(&["opt", "-"], utf16), plain);
    let tabs = EXAMPLE.replace("    ", "\t").replace("; call: ", ";\tcall:\t");
    assert!(succeeds(&["run", "-"], tabs).contains("4 checks"));
}

#[test]
fn the_output_of_opt_is_a_case_with_the_same_signatures() {
    let input = include_str!("features.clif");
    let output = succeeds(&["opt", "-"], input);
    let heads = |text| {
        let functions = cranelift_reader::parse_functions(text).unwrap().into_iter();
        functions.map(|func| (func.name.clone(), func.signature.clone())).collect::<Vec<_>>()
    };
    assert_eq!(heads(&output), heads(input));
    assert!(succeeds(&["run", "-"], &output).contains("24 checks, 0 expectations"));
}

#[test]
fn dynamic_vectors_survive_printing() {
    let text = "function %f(i32) {\ngv0 = dyn_scale_target_const.i32x4\ndt0 = i32x4*gv0\n\
        block0(v0: i32): ; note\nv1 = splat.dt0 v0\nreturn\n}\n";
    assert_eq!(succeeds(&["opt", "-", "--target=aarch64"], text), text);
}

#[test]
fn an_output_file_is_replaced_whole_or_not_at_all() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("out.clif");
    let args = ["opt", "-", "-o", path.to_str().unwrap()];
    fs::write(&path, "old").unwrap();
    is_refused(&args, "function", "<stdin>:1:");
    assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    assert_eq!(succeeds(&args, IDENTITY), "");
    assert_eq!(fs::read_to_string(&path).unwrap(), succeeds(&["opt", "-"], IDENTITY));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    is_refused(&["opt", "-", "-o", &format!("{}/x", args[3])], IDENTITY, "cannot write");
}

#[test]
fn a_closed_pipe_is_not_an_error() {
    for args in [&["opt", "-"][..], &["run", "-"], &["example"], &["--help"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command(args, EXAMPLE).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()), "{args:?}");
    }
}

#[test]
fn remarks_come_as_text_and_json() {
    let text = looplift(&["opt", "--remarks", "-", "--passes=unroll"], TABLE_SUM).err;
    assert!(text.starts_with("<stdin>:7: %sum block1: applied unroll ["), "{text}");
    let json = looplift(&["opt", "--remarks=json", "-", "--passes=unroll"], TABLE_SUM).err;
    let remark = &serde_json::from_str::<serde_json::Value>(&json).unwrap()[0];
    assert!(remark["pass"] == "unroll" && remark["applied"] == true && remark["line"] == 7);
}

#[test]
fn a_dump_shows_each_stage_of_a_nest_and_changes_nothing() {
    let (plain, dumped) =
        (succeeds(&["opt", "-"], EXAMPLE), looplift(&["opt", "-", "--dump-nest"], EXAMPLE));
    assert_eq!(dumped.out, plain);
    let directory = tempfile::tempdir().unwrap();
    let output = directory.path().join("out.clif");
    let page = succeeds(&["opt", "-", "--report", "-", "-o", output.to_str().unwrap()], EXAMPLE);
    for part in ["lifted:", "carried by", "absent if", "vectorize in", "cost:", "fast:", "guard:"] {
        assert!(dumped.err.contains(part) && page.contains(part), "{part} in {}", dumped.err);
    }
}

#[test]
fn the_target_and_the_cpu_pick_the_machine_code() {
    let code = |args: &[&str]| succeeds(&[&["opt", "-", "--disasm"], args].concat(), EXAMPLE);
    assert!(code(&["--target=aarch64"]).contains("fmul d"));
    assert!(code(&["--target=x86_64", "--cpu=avx2"]).contains("vmulsd"));
    assert!(!code(&["--target=x86_64", "--cpu=avx2", "--set=has_avx=false"]).contains("vmulsd"));
}

#[test]
fn bench_reports_each_transform_that_applied() {
    let args =
        ["bench", "-", "--example", "--rounds=1", "--each-pass", "--passes=unroll", "--json"];
    let json = succeeds(&args, TABLE_SUM.replace("; call:", "; bench:"));
    let results: serde_json::Value = serde_json::from_str(&json).unwrap();
    let [example, sum] = [0, 1].map(|index| &results["benchmarks"][index]);
    assert!(example["applied"] == serde_json::json!([]) && sum["applied"][0] == "unroll");
    assert!(sum["each_pass"]["unroll"].is_f64());
    let [a, b, mean] =
        [example, sum, &results["overall"]].map(|row| row["speedup"].as_f64().unwrap());
    assert!((mean * mean / (a * b) - 1.0).abs() < 1e-9);
}

#[test]
fn names_stay_text_in_pages_charts_and_tables() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("<i>&|.clif");
    let region = "{\n region0 = 0 \"<i>;}\"\n";
    fs::write(&path, format!("; bench: %f(1)\n{}", IDENTITY.replace("{\n", region))).unwrap();
    let path = path.to_str().unwrap();
    let page = succeeds(&["opt", path, "--report", "-", "-o", &format!("{path}.out")], "");
    let table_and_chart = succeeds(&["bench", path, "--rounds=1", "--markdown", "--svg", "-"], "");
    for text in [&page, &table_and_chart] {
        assert!(!text.contains("<i>") && text.contains("&lt;i&gt;&amp;|"), "{text}");
    }
    assert!(table_and_chart.contains(r"\<i\>\&\| |"));
}

#[test]
fn the_output_and_the_report_cannot_share_a_file() {
    let directory = tempfile::tempdir().unwrap();
    let [output, report] = ["x", "./x"].map(|name| directory.path().join(name));
    let [output, report] = [&output, &report].map(|path| path.to_str().unwrap());
    is_refused(&["opt", "-", "-o", output, "--report", report], EXAMPLE, "both name");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn an_alignment_beyond_a_page_is_refused() {
    succeeds(&["run", "-", "--set", "log2_min_function_alignment=12"], TABLE_SUM);
    let args = ["run", "-", "--set", "log2_min_function_alignment=31"];
    is_refused(&args, TABLE_SUM, "at most 4096 bytes");
}

#[test]
fn opt_declares_libcalls_as_the_file_says() {
    let fill = include_str!("../../tests/filetests/vectorize/libcall-convention.clif");
    let output = succeeds(&["opt", "-"], format!("set use_colocated_libcalls=true\n{fill}"));
    assert!(output.contains("= colocated %Memset"), "{output}");
}
