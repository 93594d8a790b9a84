//! Cranelift's flags and tables, in whichever series the harness is built for.

use cranelift_codegen::ir::{
    AliasRegionData, Function, Inst, InstructionData, MachMemFlags, MemFlags, MemFlagsData, Opcode,
};
use cranelift_codegen::verify_function;
use looplift::{Facts, Optimizer, Report};
use looplift_cli::target::Target;

fn parse(text: &str) -> Function {
    cranelift_reader::parse_functions(text).unwrap().remove(0)
}

fn optimize(func: &mut Function, options: &str) -> Report {
    let isa = Target::host().unwrap().speed;
    verify_function(func, &*isa).unwrap();
    // Measuring a frame would compile the input, which Cranelift cannot with a shared table.
    let mut optimizer = Optimizer::with_options(&*isa, options.parse().unwrap());
    let report = optimizer.run_with(func, Facts::new().may_recurse(false));
    verify_function(func, &*isa).unwrap();
    report
}

fn all(func: &Function, opcode: Opcode) -> Vec<Inst> {
    let insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
    insts.filter(|&inst| func.dfg.insts[inst].opcode() == opcode).collect()
}

fn codes(report: &Report) -> Vec<&'static str> {
    report.remarks().iter().map(|remark| remark.code()).collect()
}

/// `flags` with each of their bits flipped in turn, and the bit's name: empty if it is unused.
fn each_bit(flags: MemFlagsData) -> impl Iterator<Item = (MemFlagsData, String)> {
    // SAFETY: `MachMemFlags` is one `u16`, or this does not compile. It has no other way to list
    // its flags.
    let bits = unsafe { std::mem::transmute::<MachMemFlags, u16>(flags.into()) };
    (0..u16::BITS).filter_map(move |bit| {
        let flipped = unsafe { std::mem::transmute::<u16, MachMemFlags>(bits ^ 1 << bit) };
        let flipped = MemFlagsData::from(flipped);
        let name = flipped.to_string().replace(&flags.to_string(), "").trim().to_owned();
        (flipped.trap_code() == flags.trap_code()).then_some((flipped, name))
    })
}

/// The flags that `src/ir/flags.rs` understands, and those that it leaves opaque on purpose.
const UNDERSTOOD: [&str; 5] = ["aligned", "readonly", "can_move", "little", "big"];
const OPAQUE: [&str; 1] = ["volatile"];

#[test]
fn every_flag_of_this_series_is_classified() {
    let mut names: Vec<_> = each_bit(MemFlagsData::new()).map(|(_, name)| name).collect();
    assert!(UNDERSTOOD.iter().all(|&flag| names.iter().any(|name| name == flag)), "{names:?}");
    names.retain(|name| !name.is_empty() && !UNDERSTOOD.iter().chain(&OPAQUE).any(|n| n == name));
    assert!(names.is_empty(), "{names:?} are new: see docs/versions.md");
}

const INVARIANT_LOAD: &str = "
    function %f(i64, i64) -> i64 {
    block0(v0: i64, v1: i64):
        v2 = iconst.i64 1
        jump block1(v1, v2)
    block1(v3: i64, v4: i64):
        v5 = load.i64 notrap v0
        v6 = imul v4, v5
        v7 = isub v3, v2
        brif v7, block1(v7, v6), block2
    block2:
        return v6
    }";

/// An unused bit stands in for the flag of a later release.
#[test]
fn a_load_is_hoisted_only_if_all_its_flags_are_understood() {
    let mut opaque = 0;
    for (flipped, name) in each_bit(MemFlagsData::new().with_notrap()) {
        let mut func = parse(INVARIANT_LOAD);
        let (load, new) =
            (all(&func, Opcode::Load)[0], func.dfg.mem_flags.insert(flipped).unwrap());
        let InstructionData::Load { flags, .. } = &mut func.dfg.insts[load] else { unreachable!() };
        *flags = new;
        let header = func.layout.inst_block(load);
        optimize(&mut func, "level=cheap");
        let understood = UNDERSTOOD.contains(&&*name);
        assert_eq!(func.layout.inst_block(load) != header, understood, "`{name}`: {func}");
        opaque += usize::from(!understood);
    }
    assert!(opaque > 0);
}

/// The edge into the loop and its back edge can be written with one table.
const TWO_TRY_CALLS: &str = "
    function %f(i32) -> i64 tail {
        sig0 = (i32) -> i32 tail
        fn0 = %g sig0
    block0(v0: i32):
        v1 = iconst.i32 0
        try_call fn0(v0), sig0, block1(ret0, v1), [default: block3(exn0)]
    block1(v2: i32, v3: i32):
        v4 = icmp ne v2, v3
        brif v4, block2, block4
    block2:
        v5 = udiv v2, v0
        try_call fn0(v5), sig0, block1(ret0, v1), [default: block3(exn0)]
    block3(v6: i64):
        return v6
    block4:
        v7 = uextend.i64 v2
        return v7
    }";

#[test]
fn calls_that_share_an_exception_table_are_edited_apart() {
    let (mut apart, mut shared) = (parse(TWO_TRY_CALLS), parse(TWO_TRY_CALLS));
    let calls = all(&shared, Opcode::TryCall);
    let first = shared.dfg.insts[calls[0]].exception_table().unwrap();
    let InstructionData::TryCall { exception, .. } = &mut shared.dfg.insts[calls[1]] else {
        unreachable!()
    };
    *exception = first;
    assert_eq!(shared.to_string(), apart.to_string());

    assert_eq!(optimize(&mut apart, "force=1").loops_changed(), 1);
    optimize(&mut shared, "force=1");
    assert_eq!(shared.to_string(), apart.to_string());
}

/// Vector accesses need flags that the function does not have yet.
const COPY: &str = "
    function %f(i64, i64, i64) {
    block0(v0: i64, v1: i64, v2: i64):
        v3 = iconst.i64 0
        v4 = iconst.i64 4
        jump block1(v3)
    block1(v5: i64):
        v6 = iadd v0, v5
        v7 = load.i32 notrap aligned v6
        v8 = imul v7, v7
        v9 = iadd v1, v5
        store notrap aligned v8, v9
        v10 = iadd v5, v4
        v11 = icmp ult v10, v2
        brif v11, block1(v10), block2
    block2:
        return
    }";

#[test]
fn a_full_table_of_flags_is_a_refusal() {
    let with_entries = |entries: u32| {
        let mut func = parse(COPY);
        let mut user_id = 0;
        while !func.dfg.mem_flags.is_valid(MemFlags::from_u32(entries - 1)) {
            let region = AliasRegionData { user_id, description: "".into() };
            let region = Some(func.dfg.alias_regions.insert(region));
            func.dfg.mem_flags.insert(MemFlagsData::new().with_alias_region(region)).unwrap();
            user_id += 1;
        }
        optimize(&mut func, "force=1")
    };
    assert_eq!(with_entries(16_000).loops_changed(), 1);
    assert_eq!(codes(&with_entries(65_535)), ["flags-table-crowded"]);
}
