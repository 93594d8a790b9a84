//! What unrolling and peeling must carry into their copies, and the analysis of a peeled loop.

use cranelift_codegen::ir::{
    DebugTag, Function, Inst, InstructionData, Opcode, RelSourceLoc, SourceLoc, Value, ValueLabel,
    ValueLabelAssignments, ValueLabelStart,
};
use cranelift_codegen::settings;
use looplift::{Facts, Optimizer, Options, Pass};
use std::collections::BTreeSet;

/// Three iterations, each with a jump table, a cold block and a call that may throw. The flag `v3`
/// gives peeling its reason.
const LADEN: &str = "
    function %f(i32) -> i64 tail {
        ss0 = explicit_slot 8
        sig0 = (i32, i32) -> i32 tail
        fn0 = %g sig0
    block0(v0: i32):
        v1 = iconst.i32 3
        jump block1(v1, v0, v0)
    block1(v2: i32, v3: i32, v4: i32):
        br_table v4, block3(v4), [block2, block3(v2)]
    block2 cold:
        v5 = call fn0(v2, v3), stack_map=[i64 @ ss0+0]
        jump block3(v5)
    block3(v6: i32):
        try_call fn0(v6, v3), sig0, block4(ret0), [default: block6(exn0)]
    block4(v7: i32):
        v8 = iconst.i32 1
        v9 = isub v2, v8
        brif v9, block1(v9, v1, v7), block5
    block5:
        v10 = uextend.i64 v7
        return v10
    block6(v11: i64) cold:
        return v11
    }";

fn optimizer(pass: Pass, force: &str) -> Optimizer {
    let flags = settings::Flags::new(settings::builder());
    let isa = cranelift_native::builder().unwrap().finish(flags).unwrap();
    let mut options = Options::default();
    options.enable_only(&[pass]).set("force", force).unwrap().set("verify", "1").unwrap();
    Optimizer::with_options(&*isa, options)
}

fn parse(text: &str) -> Function {
    cranelift_reader::parse_functions(text).unwrap().remove(0)
}

fn all(func: &Function, opcode: Opcode) -> Vec<Inst> {
    let insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
    insts.filter(|&inst| func.dfg.insts[inst].opcode() == opcode).collect()
}

fn check_copies(pass: Pass, copies: usize) {
    let mut func = parse(LADEN);
    let call = all(&func, Opcode::Call)[0];
    func.set_srcloc(call, SourceLoc::new(0x42));
    func.debug_tags.set(call, [DebugTag::User(7)]);
    func.dfg.collect_debug_info();
    let start = ValueLabelStart { from: RelSourceLoc::new(0), label: ValueLabel::from_u32(9) };
    let label = ValueLabelAssignments::Starts(vec![start]);
    func.dfg.values_labels.as_mut().unwrap().insert(Value::from_u32(5), label.clone());

    assert_eq!(optimizer(pass, "1").run(&mut func).loops_changed(), 1);

    let calls = all(&func, Opcode::Call);
    assert_eq!(calls.len(), copies, "{func}");
    for call in calls {
        assert!(func.layout.is_cold(func.layout.inst_block(call).unwrap()), "{func}");
        assert_eq!(func.dfg.user_stack_map_entries(call).map(<[_]>::len), Some(1));
        assert_eq!(func.srcloc(call), SourceLoc::new(0x42));
        assert_eq!(func.debug_tags.get(call), [DebugTag::User(7)]);
        assert_eq!(func.dfg.values_labels.as_ref().unwrap()[&func.dfg.first_result(call)], label);
    }
    let (mut jump_tables, mut exception_tables) = (BTreeSet::new(), BTreeSet::new());
    for inst in [Opcode::BrTable, Opcode::TryCall].into_iter().flat_map(|op| all(&func, op)) {
        match func.dfg.insts[inst] {
            InstructionData::BranchTable { table, .. } => jump_tables.insert(table),
            InstructionData::TryCall { exception, .. } => {
                let handler = func.dfg.exception_tables[exception].all_branches()[0];
                assert!(func.layout.is_cold(handler.block(&func.dfg.value_lists)), "{func}");
                exception_tables.insert(exception)
            }
            _ => unreachable!(),
        };
    }
    assert_eq!((jump_tables.len(), exception_tables.len()), (copies, copies), "{func}");
}

#[test]
fn unrolled_copies_keep_their_tables_and_annotations() {
    check_copies(Pass::Unroll, 3);
}

#[test]
fn peeled_copies_keep_their_tables_and_annotations() {
    check_copies(Pass::Peel, 2);
}

/// The analysis of a loop of `bound` iterations whose first is special, before and after peeling.
fn analyses_around_peeling(bound: &str) -> [String; 2] {
    let mut func = parse(&format!(
        "function %f(i64, i32) {{
        block0(v0: i64, v1: i32):
            v2 = iconst.i32 0\n v3 = iconst.i32 1\n v4 = iconst.i32 8\n v5 = {bound}
            jump block1(v2, v3)
        block1(v6: i32, v7: i32):
            v8 = select v7, v1, v6\n store v8, v0\n v9 = iadd v6, v3\n v10 = icmp ne v9, v5
            brif v10, block1(v9, v2), block2
        block2:
            return
        }}"
    ));
    let mut optimizer = optimizer(Pass::Peel, "0");
    let before = optimizer.analyze(&func, &Facts::new());
    assert_eq!(optimizer.run(&mut func).loops_changed(), 1);
    [before, optimizer.analyze(&func, &Facts::new())]
}

#[test]
fn peeling_takes_one_from_the_trip_count() {
    let [before, after] = analyses_around_peeling("iconst.i32 1000");
    assert!(
        before.contains("  trip count: 1000\n") && before.contains("multiple: 1000\n"),
        "{before}"
    );
    assert!(after.contains("  trip count: 999\n") && after.contains("multiple: 999\n"), "{after}");
}

#[test]
fn peeling_ends_a_symbolic_trip_multiple() {
    let [before, after] = analyses_around_peeling("imul v1, v4");
    assert!(
        before.contains("back edges: 8*v1 - 1\n") && before.contains("multiple: 8\n"),
        "{before}"
    );
    assert!(after.contains("back edges: 8*v1 - 2\n") && after.contains("multiple: 1\n"), "{after}");
}
