//! What the adapter reads from a whole module: which functions may recurse, and their shares.

use crate::facts::{dumps, fact_lines};
use looplift_wasmtime_host::Mode;
use wasmtime::Module;

/// The facts of `$f`, which has a loop and then `body`, in a module that has `rest` too.
fn facts(imports: &str, body: &str, rest: &str) -> Vec<String> {
    let f = format!("(func $f (param i32) (loop (br_if 0 (local.get 0))) {body})");
    let wat = format!("(module {imports} {f} {rest})");
    let dumps = dumps(&Mode::default().config(), |engine| drop(Module::new(engine, &wat).unwrap()));
    fact_lines(&dumps[0]).map(str::to_owned).collect()
}

#[test]
fn a_function_may_recurse_if_the_call_graph_leads_back_to_it() {
    const ENV: &str = r#"(import "env" "g" (func $g))"#;
    const WASI: &str = r#"(import "wasi_snapshot_preview1" "g" (func $g))"#;
    const INDIRECT: &str = "(call_indirect (param i32) (i32.const 0) (i32.const 0))";
    let calls_f = |head: &str| format!("(func {head} (call $f (i32.const 0)))");
    let table = |name: &str| format!("(table funcref (elem {name}))");
    let stated = |may| looplift::Facts::new().may_recurse(may).to_string().trim().to_owned();
    for (imports, body, rest, may) in [
        ("", "", String::new(), false),
        ("", "(call $f (i32.const 0))", String::new(), true),
        ("", "(call $g)", calls_f("$g"), true),
        ("", "(call $g)", "(func $g (call $g))".into(), false),
        ("", INDIRECT, table("$f"), true),
        ("", INDIRECT, table("$g") + &calls_f("$g (param i32)"), true),
        ("", INDIRECT, table("$g") + &calls_f("$g (param i64)"), false),
        ("", INDIRECT, table("") + r#"(export "f" (func $f))"#, false),
        ("", INDIRECT, table("") + r#"(export "f" (func $f)) (export "t" (table 0))"#, true),
        (ENV, "(call $g)", calls_f(r#"(export "callback")"#), true),
        (WASI, "(call $g)", calls_f(r#"(export "callback")"#), false),
        (ENV, "(call $g)", calls_f(r#"(export "_start")"#), false),
        (ENV, "(call $g)", table("$f"), false),
        (ENV, "(call $g)", table("$f") + r#"(export "t" (table 0))"#, true),
    ] {
        let facts = facts(imports, body, &rest);
        assert!(facts.contains(&stated(may)), "{imports} {body} {rest}: {facts:?}");
    }
}

#[test]
fn functions_with_loops_share_the_allowance() {
    // The function has 9 bytes. Its part is those and the mean of the functions with loops.
    let has_share = |rest: &str, mean: u64, looping: u64| {
        let stated = looplift::Facts::new().module_share(9 + mean, 2 * looping).to_string();
        let facts = facts("", "", rest);
        assert!(facts.contains(&stated.trim().to_owned()), "{facts:?}");
    };
    has_share("(func nop nop)", 9, 9);
    has_share("(func (loop (br 0)))", 8, 9 + 7);
}
