//! What the driver promises of a whole function: bystanders, budgets, frames and profiles.

use cranelift_codegen::ir::{Block, Function};
use looplift::{Facts, LoopHint, Optimizer, Report};
use looplift_cli::scaling::{COSTLY, PRODUCT};
use looplift_cli::{Target, jit};

/// A list walk whose test hides behind a flag, then a loop that only counts.
const TWO_LOOPS: &str = "function %f(i64, i64) -> i64 {
block0(v0: i64, v1: i64):
    v2 = iconst.i64 0
    v3 = iconst.i64 1
    jump block1(v0, v3)
block1(v4: i64, v5: i64):
    v6 = load.i64 v4
    v7 = iadd v3, v3
    jump block2
block2:
    brif v6, block3, block4(v2)
block3:
    v8 = load.i64 v6+8
    jump block4(v8)
block4(v9: i64):
    brif v9, block1(v6, v5), block5(v2)
block5(v10: i64):
    v11 = iadd v10, v3
    v12 = icmp ne v11, v1
    brif v12, block5(v11), block6
block6:
    return v4
}";

fn parse(text: &str) -> Function {
    cranelift_reader::parse_functions(text).unwrap().remove(0)
}

fn optimize(func: &Function, options: &str, facts: &Facts) -> (Function, Report) {
    let (isa, mut func) = (Target::host().unwrap().speed, func.clone());
    let report =
        Optimizer::with_options(&*isa, options.parse().unwrap()).run_with(&mut func, facts);
    cranelift_codegen::verify_function(&func, &*isa).unwrap();
    (func, report)
}

fn says(report: &Report, code: &str) -> bool {
    report.remarks().iter().any(|remark| remark.code() == code)
}

fn code_size(func: Function) -> usize {
    jit::compile(func, &*Target::host().unwrap().speed, false).unwrap().code_buffer().len()
}

#[test]
fn threading_is_a_rewrite_like_any_other() {
    let input = parse(TWO_LOOPS);
    assert!(says(&optimize(&input, "", &Facts::new()).1, "threaded"));
    for options in ["limit=0", "passes=none", "disable=thread+delete"] {
        assert_eq!(optimize(&input, options, &Facts::new()).0, input, "{options}");
    }
}

#[test]
fn a_loop_that_is_left_alone_is_exactly_as_it_was() {
    let input = parse(TWO_LOOPS);
    let (output, report) = optimize(&input, "passes=delete", &Facts::new());
    assert!(says(&report, "loop-deleted"), "{report}");
    let before_exit =
        |func: &Function| func.to_string().split("block1(v6, v5)").next().unwrap().to_owned();
    assert_eq!(before_exit(&output), before_exit(&input));
    let exit = output.layout.last_inst(Block::from_u32(4)).unwrap();
    assert_eq!(output.dfg.inst_values(exit).count(), 4, "{output}");
}

#[test]
fn a_function_of_many_kernels_at_most_triples() {
    for shape in COSTLY {
        let input = shape.build(shape.largest / 4);
        let (output, report) = optimize(&input, "", &Facts::new());
        assert!(report.loops_changed() > 0, "{}", shape.name);
        let size =
            |func: &Function| func.layout.blocks().flat_map(|b| func.layout.block_insts(b)).count();
        assert!(size(&output) <= 2 * size(&input) + 8000, "{}: {}", shape.name, size(&output));
    }
}

#[test]
fn functions_share_their_modules_allowance_unless_they_are_hot() {
    let input = PRODUCT.build(1);
    let size = |facts: &Facts| code_size(optimize(&input, "", facts).0);
    let (stock, alone) = (code_size(input.clone()), size(&Facts::new()));
    assert!(alone > 3 * stock, "{alone} against {stock}");
    let mut facts = Facts::new();
    assert_eq!(size(facts.module_share(1, 2)), alone);
    assert!(size(facts.module_share(1, 100_000)) <= 3 * stock);
    assert_eq!(size(facts.loop_hint(Block::from_u32(2), LoopHint::new(0.5, 0))), alone);
}

#[test]
fn a_function_that_may_recurse_keeps_half_its_depth() {
    let (input, isa) = (PRODUCT.build(1), Target::host().unwrap().speed);
    let frame = |func: &Function| jit::frame_size(func, &*isa).unwrap();
    let (leaf, _) = optimize(&input, "", &Facts::new());
    assert!(frame(&leaf) > 2 * frame(&input));
    let (recursive, report) = optimize(&input, "", Facts::new().may_recurse(true));
    assert!(frame(&recursive) <= 2 * frame(&input) && says(&report, "frame-too-large"), "{report}");
    let (_, report) = optimize(&parse(TWO_LOOPS), "", Facts::new().may_recurse(true));
    assert!(says(&report, "loop-deleted"), "{report}");
}

#[test]
fn a_profile_turns_cold_functions_and_loops_away() {
    let input = parse(TWO_LOOPS);
    let (output, report) = optimize(&input, "", Facts::new().cold());
    assert!(output == input && report.loops().is_empty());
    let mut facts = Facts::new();
    facts.loop_hint(Block::from_u32(5), LoopHint::new(0.0001, 3));
    let (_, report) = optimize(&input, "", &facts);
    assert!(says(&report, "cold-in-profile") && says(&report, "threaded"), "{report}");
    assert!(!says(&report, "loop-deleted"), "{report}");
}

#[test]
fn hints_and_shares_read_back_from_their_text() {
    let (func, mut facts, mut read) = (parse(TWO_LOOPS), Facts::new(), Facts::new());
    facts.cold().may_recurse(false).module_share(3, 70);
    facts.loop_hint(Block::from_u32(1), LoopHint::new(0.123_456, 9));
    for line in facts.to_string().lines() {
        read.parse_line(line, &func).unwrap();
    }
    assert_eq!(read, facts);
    assert!(read.parse_line("loop-hint block1 1.5 9", &func).is_err());
}
