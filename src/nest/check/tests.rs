//! Faults planted by editing a lifted kernel, each beside the nearest edit that is right.

use super::ops::apply;
use super::{Subject, Tally, compare, verify};
use crate::analysis::poly::Poly;
use crate::ir::effects::Effects;
use crate::nest::form::kernel::{Assumptions, Kernel};
use crate::nest::form::nodes::{Nodes, Op};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Stmt, edit_loops};
use crate::nest::lift::{Lifted, lift};
use crate::nest::prove::guard::Guard;
use crate::nest::tidy::clean;
use crate::target::Target;
use crate::transform::unit::{Region, Scratch, Setting, Unit};
use crate::{Facts, Options};
use cranelift_codegen::ir::types::*;
use cranelift_codegen::ir::{Block, Opcode, Value};
use cranelift_codegen::settings;

/// `v6` and `v7` point to element `i` of two arrays, for `v2` iterations. `body` makes `v9` of `v5`.
fn function(ty: &str, body: &str) -> String {
    format!(
        "function %f(i64, i64, i64, {ty}) -> {ty} {{
        block0(v0: i64, v1: i64, v2: i64, v3: {ty}):
            v20 = iconst.i64 0
            v21 = iconst.i64 1
            v22 = iconst.i64 4
            jump block1(v20, v3)
        block1(v4: i64, v5: {ty}):
            v23 = imul v4, v22
            v6 = iadd v0, v23
            v7 = iadd v1, v23
            {body}
            v24 = iadd v4, v21
            v25 = icmp slt v24, v2
            brif v25, block1(v24, v9), block2(v9)
        block2(v26: {ty}):
            return v26
        }}"
    )
}

fn copy(flags: &str) -> String {
    function("i32", &format!("v8 = load.i32 notrap v7\n store {flags} v8, v6\n v9 = iadd v5, v8"))
}

/// Lifts the function's loop, and checks what `edit` makes of the lifted kernel and the fast one.
fn judge(
    text: &str,
    facts: &str,
    edit: impl FnOnce(&mut Nodes, &mut Kernel, &mut Kernel),
) -> Result<Tally, String> {
    let mut func = cranelift_reader::parse_functions(text).unwrap().remove(0);
    let (mut stated, options) = (Facts::new(), "verify=4".parse::<Options>().unwrap());
    facts.lines().for_each(|line| _ = stated.parse_line(line, &func).unwrap());
    let flags = settings::Flags::new(settings::builder());
    let target = Target::new(&*cranelift_native::builder().unwrap().finish(flags).unwrap());
    let ([entry, header, exit], effects) =
        ([0, 1, 2].map(Block::from_u32), Effects::new(&func, &stated));
    let region = Region {
        named: Vec::new(),
        entry,
        above: None,
        header,
        stops: [exit][..].into(),
        conditions: Default::default(),
    };
    let (setting, mut scratch, mut growth) = (
        Setting { effects: &effects, options: &options, target: &target, buffer: None },
        Scratch::default(),
        0,
    );
    let unit = &Unit::new(&mut func, &region, setting, &mut scratch, &mut growth);
    let root = unit.flow.headed_by(header).unwrap();
    let Ok(Lifted { mut nodes, kernel, .. }) = lift(unit, root, || 0) else {
        panic!("it does not lift")
    };
    let mut lifted = clean(&mut nodes, kernel);
    let mut fast = lifted.clone();
    edit(&mut nodes, &mut lifted, &mut fast);
    verify::verify(unit.func, header, &nodes, &fast)?;
    let (guard, nodes) = (&Guard::new(&nodes, &fast.assumptions).unwrap(), &nodes);
    compare(&Subject {
        unit,
        root,
        nodes,
        kernels: [&lifted, &fast],
        guard,
        counted_by_evolution: false,
    })
}

#[track_caller]
fn accepts(result: Result<Tally, String>) {
    let [_, fast, original] = result.unwrap();
    assert!(fast >= 10 && original >= 2, "only {fast} and {original} trials were conclusive");
}

#[track_caller]
fn rejects(result: Result<Tally, String>, reason: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(reason), "{error}");
}

fn reverse(nodes: &mut Nodes, kernel: &mut Kernel) {
    edit_loops(&mut kernel.body, &mut |lp, out| {
        let mut backward =
            Rewrite::counter(nodes, lp.counter, &(&lp.count - &lp.counter.poly()) + -1);
        out.push(Stmt::Loop(lp.with_body(backward.copy_all(nodes, &lp.body))));
    });
}

/// Assumes that the two arrays share at most `shared` bytes.
fn assume_apart(nodes: &mut Nodes, kernel: &mut Kernel, shared: i64) {
    let [a, b] = [0, 1].map(|index| nodes.value(Value::from_u32(index), I64, None).poly());
    let bytes = &(&kernel.root().count * 4) + -shared;
    let sides = [&(&a - &b) - &bytes, &(&b - &a) - &bytes];
    kernel.assumptions.add(Assumptions::of(sides.into()));
}

#[test]
fn a_new_order_needs_arrays_that_share_no_byte() {
    let reversed = |shared: Option<i64>| {
        judge(&copy("notrap"), "", |nodes, _, fast| {
            shared.into_iter().for_each(|shared| assume_apart(nodes, fast, shared));
            reverse(nodes, fast);
        })
    };
    accepts(reversed(Some(0)));
    rejects(reversed(Some(1)), "the fast kernel");
    rejects(reversed(None), "the fast kernel");
}

#[test]
fn stores_that_may_fault_keep_their_order_unless_faults_are_fatal() {
    let reversed = |facts| {
        judge(&copy(""), facts, |nodes, _, fast| {
            assume_apart(nodes, fast, 0);
            reverse(nodes, fast);
        })
    };
    accepts(reversed("faults-are-fatal"));
    rejects(reversed(""), "the fast kernel");
}

#[test]
fn a_float_sum_keeps_its_order_unless_it_may_be_reassociated() {
    let reversed = |ty, opcode, facts| {
        let sum = function(ty, &format!("v8 = load.{ty} notrap v7\n v9 = {opcode} v5, v8"));
        judge(&sum, facts, |nodes, _, fast| reverse(nodes, fast))
    };
    accepts(reversed("i32", "iadd", ""));
    accepts(reversed("f32", "fmin", ""));
    accepts(reversed("f32", "fsub", "reassociate-floats"));
    rejects(reversed("f32", "fadd", ""), "ends with");
    rejects(reversed("f32", "fmul", "reassociate-floats"), "ends with");
}

#[test]
fn the_fast_kernel_touches_only_what_the_contract_allows() {
    // Each iteration also loads the source's element `ahead`, and may write it back.
    let touching = |ahead: i64, writes: bool| {
        judge(&copy("notrap"), "", |nodes, _, fast| {
            edit_loops(&mut fast.body, &mut |mut lp, out| {
                let source = lp.body.iter().find_map(Stmt::access).unwrap();
                let (cell, def) = (source.moved(&Poly::constant(4 * ahead), I32), nodes.def(I32));
                lp.body.push(Stmt::Load(def, cell.clone()));
                lp.body.extend(writes.then_some(Stmt::Store(def, cell)));
                out.push(Stmt::Loop(lp));
            })
        })
    };
    accepts(touching(0, false));
    rejects(touching(1, false), "reads a page that may not be mapped");
    rejects(touching(0, true), "invents a store outside any extent");
}

#[test]
fn the_lifted_kernel_is_compared_with_the_original() {
    let narrow = "v10 = ireduce.i8 v4\n v11 = uextend.i64 v10\n v12 = iadd v1, v11
        v8 = load.i32 notrap v12\n v9 = iadd v5, v8";
    let guarded_by = |keep: bool| {
        judge(&function("i32", narrow), "", |_, lifted, fast| {
            if !keep {
                let count = [&lifted.root().count + -1].into_iter().collect();
                fast.assumptions = Assumptions::of(count);
            }
        })
    };
    accepts(guarded_by(true));
    rejects(guarded_by(false), "the original ends with");
}

#[test]
fn an_unknown_operation_is_inconclusive() {
    let wide = function("i128", "v8 = load.i128 notrap v7\n v9 = imul v5, v8");
    let [trials, fast, _] = judge(&wide, "", |nodes, _, fast| reverse(nodes, fast)).unwrap();
    assert!(trials > 0 && fast == 0);
}

#[test]
fn the_verifier_rejects_malformed_kernels() {
    let edited = |edit: fn(&mut Nodes, &mut Vec<Stmt>)| {
        judge(&copy("notrap"), "", |nodes, _, fast| {
            edit_loops(&mut fast.body, &mut |mut lp, out| {
                edit(nodes, &mut lp.body);
                out.push(Stmt::Loop(lp));
            })
        })
    };
    accepts(edited(|_, _| {}));
    rejects(edited(|_, body| body.reverse()), "is used outside its scope");
    rejects(edited(|_, body| body.push(body[0].clone())), "is defined twice");
    let mistyped = |nodes: &mut Nodes, body: &mut Vec<Stmt>| {
        body.push(Stmt::Set(nodes.vars.push(F32), nodes.int(I32, 0)))
    };
    rejects(edited(mistyped), "is i32 where f32 is needed");
    rejects(
        judge(&copy(""), "", |_, _, fast| fast.body.insert(0, Stmt::Break)),
        "outside any loop",
    );
    rejects(judge(&copy(""), "", |_, _, fast| _ = fast.body.pop()), "does not end by leaving");
}

#[test]
fn vector_operations_move_the_right_lanes() {
    use Opcode::*;
    let a = (I32X4, 0x8000_0000_0001_0000_ffff_fffe_0000_0003);
    let b = (I32X4, 0x0000_0007_0000_0006_0000_0005_0000_0004);
    let cases: [(Op, Type, &[_], u128); 12] = [
        (Op::Plain(SwidenLow), I64X2, &[a], 0xffff_ffff_ffff_fffe_0000_0000_0000_0003),
        (Op::Plain(UwidenHigh), I64X2, &[a], 0x0000_0000_8000_0000_0000_0000_0001_0000),
        (Op::Plain(Snarrow), I16X8, &[a, b], 0x0007_0006_0005_0004_8000_7fff_fffe_0003),
        (Op::Plain(Unarrow), I16X8, &[a, b], 0x0007_0006_0005_0004_0000_ffff_0000_0003),
        (Op::Plain(Uunarrow), I16X8, &[a, b], 0x0007_0006_0005_0004_ffff_ffff_ffff_0003),
        (Op::Plain(IaddPairwise), I32X4, &[a, b], 0x0000_000d_0000_0009_8001_0000_0000_0001),
        (Op::Plain(Sshr), I32X4, &[a, (I8, 33)], 0xc000_0000_0000_8000_ffff_ffff_0000_0001),
        (Op::Plain(VhighBits), I32, &[a], 0b1010),
        (Op::Plain(VallTrue), I8, &[a], 1),
        (Op::Plain(Swizzle), I8X16, &[(I8X16, 0x0b0a00), (I8X16, 0x100102)], 0x0a0b),
        (Op::Lane(Extractlane, 1), I32, &[a], 0xffff_fffe),
        (Op::Lane(Insertlane, 3), I32X4, &[b, (I32, 9)], 0x0000_0009_0000_0006_0000_0005_0000_0004),
    ];
    for (op, ty, args, result) in cases {
        assert_eq!(apply(op, ty, args, false), Some(result), "{op:?}");
    }
}

#[test]
fn the_checker_imports_none_of_the_stages_that_it_checks() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/nest/check");
    for file in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let text = std::fs::read_to_string(&file).unwrap().replace("prove::guard::Guard;", "");
        for stage in ["prove", "depend", "lift", "tidy", "vector", "lower", "schedule", "scev"] {
            assert!(
                file.ends_with("tests.rs") || !text.contains(&format!("::{stage}::")),
                "{file:?}"
            );
        }
    }
}
