//! Refusals that a case file cannot show, because the host cannot compile the input or it is long.

use cranelift_codegen::settings::{self, Configurable};
use looplift::Optimizer;

fn codes(options: &str, text: &str) -> Vec<&'static str> {
    codes_at("speed", options, text)
}

fn codes_at(opt_level: &str, options: &str, text: &str) -> Vec<&'static str> {
    let mut flags = settings::builder();
    flags.set("opt_level", opt_level).unwrap();
    let isa = cranelift_native::builder().unwrap().finish(settings::Flags::new(flags)).unwrap();
    let mut func = cranelift_reader::parse_functions(text).unwrap().remove(0);
    let report = Optimizer::with_options(&*isa, options.parse().unwrap()).run(&mut func);
    report.remarks().iter().map(|remark| remark.code()).collect()
}

#[test]
fn movable_loads_of_one_address_in_two_byte_orders_stay_apart() {
    let difference = |order: &str| {
        format!(
            "function %f(i64, i64, i64) {{
            block0(v0: i64, v1: i64, v2: i64):
                v3 = iconst.i64 4
                jump block1(v0)
            block1(v4: i64):
                v5 = load.i32 notrap readonly can_move {order} v2
                v6 = load.i32 notrap readonly can_move little v2
                v7 = isub v5, v6
                store v7, v4
                v8 = iadd v4, v3
                v9 = icmp ult v8, v1
                brif v9, block1(v8), block2
            block2:
                return
            }}"
        )
    };
    assert!(codes("force=1", &difference("big")).contains(&"byte-order"));
    assert!(codes("force=1", &difference("little")).contains(&"addresses-shared"));
}

#[test]
fn parameters_count_against_the_size_budget() {
    let rotating = |count: usize| {
        let list =
            |item: &dyn Fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(", ");
        format!(
            "function %f(i64) -> i64 {{
            block0(v0: i64):
                jump block1({})
            block1({}):
                brif v1, block1({}), block2
            block2:
                return v2
            }}",
            list(&|_| "v0".to_owned()),
            list(&|at| format!("v{}: i64", at + 1)),
            list(&|at| format!("v{}", (at + 1) % count + 1)),
        )
    };
    assert_eq!(codes("", &rotating(1000)), ["loop-too-large"]);
    assert!(!codes("", &rotating(100)).contains(&"loop-too-large"));
}

#[test]
fn a_loop_behind_many_branches_of_a_large_function_is_left_alone() {
    // Each of the tests before the loop may go to `otherwise`.
    let function = |tests: usize, padding: usize, otherwise: &str| {
        let chain: String = (1..=tests)
            .map(|at| {
                format!(
                    "block{at}:\nv{0} = load.i8 v0\nbrif v{0}, block{1}, block99\n",
                    10 + at,
                    at + 1
                )
            })
            .collect();
        format!(
            "function %f(i64, i64) {{
            block0(v0: i64, v1: i64):
                v2 = iconst.i64 8
                {}
                jump block1
            {chain}
            block{}:
                jump block50(v0)
            block50(v3: i64):
                store notrap v1, v3
                v4 = iadd v3, v2
                v5 = icmp ult v4, v1
                brif v5, block50(v4), block98
            block98:
                return
            block99:
                {otherwise}
            }}",
            "store v1, v0\n".repeat(padding),
            tests + 1,
        )
    };
    assert_eq!(codes("", &function(4, 500, "return")), ["seldom-reached"]);
    for (options, text) in [
        ("", function(3, 500, "return")),
        ("", function(4, 50, "return")),
        ("", function(4, 500, "trap user1")),
        ("budget.rarity=16", function(4, 500, "return")),
        ("level=numeric", function(4, 500, "return")),
    ] {
        assert!(codes(options, &text).contains(&"addresses-shared"), "{options}");
    }
}

#[test]
fn an_embedder_is_told_that_cranelifts_optimizer_is_off() {
    let spin = "function %f() {\nblock0:\njump block1\nblock1:\njump block1\n}";
    assert_eq!(codes_at("none", "", spin)[0], "opt-level-none");
    assert!(!codes("", spin).contains(&"opt-level-none"));
}
