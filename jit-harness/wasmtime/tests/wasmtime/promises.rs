//! What else a host can ask of Wasmtime's `Config` still holds.

use crate::machine::*;
use looplift_wasmtime_adapter::Request;
use looplift_wasmtime_host::Mode;
use wasmtime::{Config, OperatorCost, Trap, Val, WasmBacktrace};

/// The transforms that looplift applies somewhere in `wat`.
pub fn applied(config: &Config, request: &Request, wat: &str) -> Vec<&'static str> {
    let adapter = adapter(request);
    engine_with(config, &adapter).precompile_module(wat.as_bytes()).unwrap();
    adapter.take_statistics().applied.into_keys().collect()
}

#[track_caller]
pub fn assert_applies(config: &Config, wat: &str, pass: &str) {
    let applied = applied(config, &Request::default(), wat);
    assert!(applied.contains(&pass), "{applied:?} in {wat}");
}

#[test]
fn a_float_sum_is_reordered_only_by_permission() {
    let wat = "(module (memory 1) (func (param $at i32) (result f32) (local $sum f32)
      (loop $next
        (local.set $sum (f32.add (local.get $sum) (f32.load (local.get $at))))
        (br_if $next (local.tee $at (i32.sub (local.get $at) (i32.const 4)))))
      (local.get $sum)))";
    let vectorizes = |permit: &str| {
        let request = Request { permit: Some(permit.to_owned()), ..Request::default() };
        applied(&Mode::default().config(), &request, wat).contains(&"vectorize")
    };
    assert!(vectorizes("reassociate-floats") && !vectorizes("fuse-multiply-add"));
}

/// A function of `$n` that runs `body` `$n` times, with `$at` at each float in turn, then stores `$sum`.
/// In `body`, `A` and `B` are floats of which half are NaNs, of either sign and any payload.
fn float_loop(ty: &str, name: &str, body: &str) -> String {
    let (int, exponent, step) = match ty {
        "f32" => ("i32", "0x7f000000", 4),
        _ => ("i64", "0x7fe0000000000000", 8),
    };
    let float = |offset: u32| {
        let bits = format!("({int}.load offset={offset} (local.get $at))");
        format!("({ty}.reinterpret_{int} ({int}.or {bits} ({int}.const {exponent})))")
    };
    let body = body.replace('A', &float(0)).replace('B', &float(9001)).replace('T', ty);
    format!(
        "(func (export \"{ty} {name}\") (param $n i32) (result i64) (local $at i32) (local $sum {ty})
           (local.set $sum ({ty}.const -nan:0x1234))
           (block (loop
             (br_if 1 (i32.ge_u (local.get $at) (i32.mul (local.get $n) (i32.const {step}))))
             {body}
             (local.set $at (i32.add (local.get $at) (i32.const {step})))
             (br 0)))
           ({ty}.store (i32.const 60000) (local.get $sum))
           (i64.const 0))"
    )
}

#[test]
fn canonical_nans_are_bit_exact() {
    let store = |value: &str| format!("(T.store offset=20000 (local.get $at) {value})");
    let mut bodies = Vec::new();
    for op in ["add", "sub", "mul", "div", "min", "max", "copysign"] {
        bodies.push(store(&format!("(T.{op} A B)")));
        bodies.push(store(&format!("(T.{op} (T.const nan:0x77) (T.neg A))")));
        bodies.push(format!("(local.set $sum (T.{op} (local.get $sum) A))"));
        bodies.push(format!("(if (T.lt A B) (then (local.set $sum (T.{op} (local.get $sum) B))))"));
    }
    for op in ["sqrt", "ceil", "floor", "trunc", "nearest", "abs", "neg"] {
        bodies.push(store(&format!("(T.{op} A)")));
    }
    bodies.push(store("(select A B (T.lt A B))"));
    bodies.push("(local.set $sum (select A (local.get $sum) (T.gt A (local.get $sum))))".into());
    let each =
        |ty| bodies.iter().enumerate().map(move |(i, it)| float_loop(ty, &i.to_string(), it));
    let conversions = [
        float_loop("f32", "promote", &store("(f32.demote_f64 (f64.promote_f32 A))")),
        float_loop("f64", "demote", &store("(f64.promote_f32 (f32.demote_f64 A))")),
    ];
    let functions: String = each("f32").chain(each("f64")).chain(conversions).collect();
    let wat = format!("(module {ONE_PAGE} {functions})");

    let mode = Mode { canonical_nans: true, ..Mode::default() };
    assert_applies(&mode.config(), &wat, "vectorize");
    for set in SETTINGS {
        let mut pair = Pair::new(mode, set, &wat);
        for name in pair.stock.functions() {
            for n in [0, 1, 7, 1001] {
                assert_eq!(pair.call(&name, &[n]), Ok(0));
            }
        }
    }
}

#[test]
fn a_host_may_price_operators_itself() {
    let mut config = Mode { fuel: Some(0), ..Mode::default() }.config();
    config.operator_cost(OperatorCost { I32Add: 0, I32Load: 255, Loop: 7, ..Default::default() });
    assert_applies(&config, &kernels(ONE_PAGE), "vectorize");
    for set in SETTINGS {
        let mut pair = Pair::with_config(&config, "priced", set, &kernels(ONE_PAGE));
        for name in pair.stock.functions() {
            for fuel in [900, 20_000, 1 << 40] {
                let _ = pair.compare((&name, fuel), |machine| {
                    machine.store.set_fuel(fuel).unwrap();
                    (machine.call(&name, &[1000, 8016, 90]), machine.store.get_fuel().unwrap())
                });
            }
        }
    }
}

/// Loops that unroll, peel or unswitch, each copy of which needs its own handlers.
const CATCHING: &str = r#"(module (memory (export "m") 1) (tag $odd (param i64))
  (func $step (param $x i64) (result i64)
    (if (i32.wrap_i64 (i64.and (local.get $x) (i64.const 1))) (then (throw $odd (local.get $x))))
    (i64.shr_u (local.get $x) (i64.const 1)))
  (func (export "catch") (param $x i64) (param $flag i32) (result i64) (local $i i32)
    (loop $next
      (local.set $x (block $done (result i64)
        (block $caught (result i64)
          (try_table (catch $odd $caught) (br $done (call $step (local.get $x))))
          (unreachable))
        (i64.mul (i64.const 3))
        (i64.add (i64.extend_i32_u (local.get $i)))))
      (if (local.get $flag) (then (i64.store (i32.shl (local.get $i) (i32.const 3)) (local.get $x))))
      (br_if $next (i32.ne (local.tee $i (i32.add (local.get $i) (i32.const 1))) (i32.const 5))))
    (local.get $x)))"#;

#[test]
fn each_copy_of_a_loop_catches_its_own_exceptions() {
    for (mode, set) in variants(Mode::default()) {
        let mut pair = Pair::new(mode, set, CATCHING);
        for x in 0..40 {
            assert!(pair.call("catch", &[x, x % 3]).is_ok());
        }
    }
}

#[test]
fn a_backtrace_names_the_same_functions() {
    let wat = include_str!("../faults/trap-place.wat");
    for (mode, set) in variants(Mode::default()) {
        let (trap, frames) = Pair::new(mode, set, wat).compare("_start", |machine| {
            let (start, _) = machine.prepare("_start", &[]);
            let error = start.call(&mut machine.store, &[], &mut [] as &mut [Val]).unwrap_err();
            let frames = error.downcast_ref::<WasmBacktrace>().unwrap().frames().iter();
            let frames: Vec<u32> = frames.map(|frame| frame.func_index()).collect();
            (error.downcast::<Trap>().unwrap(), frames)
        });
        assert_eq!((trap, frames), (Trap::MemoryOutOfBounds, vec![0, 1]));
    }
}
