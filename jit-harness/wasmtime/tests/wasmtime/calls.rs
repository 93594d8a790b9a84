//! Inlined callees and described builtins behave as stock's calls do.

use crate::machine::*;
use crate::promises::{applied, assert_applies};
use looplift_wasmtime_adapter::Request;
use looplift_wasmtime_host::Mode;
use wasmtime::{Trap, Val, WasmBacktrace};

/// `$mix` uses memory only through its callees. `$get` traps from index 3000 on.
const ACCESSORS: &str = r#"(module (memory (export "m") 1 MEMORY)
  (func $get (param $array i32) (param $i i32) (result i32)
    (if (i32.ge_u (local.get $i) (i32.const 3000)) (then unreachable))
    (i32.load (call $address (local.get $array) (local.get $i))))
  (func $set (param $array i32) (param $i i32) (param $value i32)
    (i32.store (call $address (local.get $array) (local.get $i)) (local.get $value)))
  (func $address (param $array i32) (param $i i32) (result i32)
    (i32.add (local.get $array) (i32.shl (local.get $i) (i32.const 2))))
  (func $mix (export "mix") (param $to i32) (param $from i32) (param $n i32) (result i64)
    (local $i i32)
    (loop $next
      (call $set (local.get $to) (local.get $i)
        (i32.mul (call $get (local.get $from) (local.get $i)) (i32.const 3)))
      (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $n))))
    (i64.const 0)))"#;

fn accessors() -> String {
    ACCESSORS.replace("MEMORY", "")
}

#[test]
fn a_loop_of_accessors_is_vectorized() {
    for (mode, set) in
        [false, true].into_iter().flat_map(|epoch| variants(Mode { epoch, ..Mode::default() }))
    {
        assert_applies(&mode.config(), &accessors(), "vectorize");
        let mut pair = Pair::new(mode, set, &accessors());
        assert_eq!(pair.call("mix", &[0, 20000, 1001]), Ok(0));
        assert_eq!(pair.call("mix", &[4, 0, 1001]), Ok(0));
        assert_eq!(pair.call("mix", &[0, 20000, 3001]), Err(Trap::UnreachableCodeReached));
        assert_eq!(pair.call("mix", &[PAGE - 400, 0, 200]), Err(Trap::MemoryOutOfBounds));
    }
}

#[test]
fn inlined_callees_use_the_same_fuel() {
    let metered = Mode { fuel: Some(0), ..Mode::default() };
    assert_applies(&metered.config(), &accessors(), "inline");
    for (mode, set) in variants(metered) {
        let mut pair = Pair::new(mode, &format!("{set},inline.max-size=200"), &accessors());
        let endings = (0..400).map(|fuel| {
            let run = |machine: &mut Machine| {
                machine.store.set_fuel(fuel).unwrap();
                (machine.call("mix", &[0, 400, 8]), machine.store.get_fuel().unwrap())
            };
            pair.compare(fuel, run).0
        });
        let endings: Vec<_> = endings.collect();
        assert_eq!((endings[0], endings[399]), (Err(Trap::OutOfFuel), Ok(0)));
    }
}

#[test]
fn a_trap_in_an_inlined_callee_is_reported_at_the_call() {
    let frames = |set| {
        let engine = optimizing_engine(&Mode::default().config(), set);
        let mut machine = Machine::new(&engine, &accessors());
        let (mix, args) = machine.prepare("mix", &[0, 20000, 3001]);
        let error = mix.call(&mut machine.store, &args, &mut [Val::I64(0)]).unwrap_err();
        let frames = error.downcast_ref::<WasmBacktrace>().unwrap().frames().iter();
        frames.map(|frame| (frame.func_index(), frame.module_offset())).collect::<Vec<_>>()
    };
    let whole = frames("disable=inline");
    assert_eq!(whole.iter().map(|frame| frame.0).collect::<Vec<_>>(), [0, 3]);
    assert_eq!(frames(""), whole[1..]);
}

#[test]
fn callees_that_use_a_shared_memory_or_may_recurse_stay() {
    let recursive = accessors().replace(
        "(i64.const 0)))",
        "(return_call $mix (i32.const 0) (i32.const 0) (i32.const 0))))",
    );
    for wat in [ACCESSORS.replace("MEMORY", "1 shared"), recursive] {
        assert!(!applied(&Mode::default().config(), &Request::default(), &wat).contains(&"inline"));
    }
}

#[test]
fn a_pure_builtin_leaves_the_loop() {
    let wat = r#"(module (global $callback (mut funcref) (ref.null func))
      (elem declare func $target) (func $target)
      (func (export "publish") (param $left i32) (result i64)
        (loop $next
          (global.set $callback (ref.func $target))
          (br_if $next (local.tee $left (i32.add (local.get $left) (i32.const -1)))))
        (i64.extend_i32_u (ref.is_null (global.get $callback)))))"#;
    assert_applies(&Mode::default().config(), wat, "delete");
    assert_eq!(Pair::new(Mode::default(), "", wat).call("publish", &[9]), Ok(0));
}

#[test]
fn an_invariant_lookup_leaves_the_loop_unless_the_table_may_change() {
    let module = |twice: &str| {
        format!(
            r#"(module (type $step (func (param i64) (result i64)))
              (table 4 4 funcref) (elem (i32.const 0) $twice $plus $other) (elem $later func $plus)
              (func $twice (type $step) {twice} (i64.shl (local.get 0) (i64.const 1)))
              (func $plus (type $step) (i64.add (local.get 0) (i64.const 3)))
              (func $other)
              (func (export "apply") (param $which i32) (param $left i32) (param $x i64) (result i64)
                (loop $next
                  (local.set $x (call_indirect (type $step) (local.get $x) (local.get $which)))
                  (br_if $next (local.tee $left (i32.add (local.get $left) (i32.const -1)))))
                (local.get $x)))"#
        )
    };
    let (config, constant) = (Mode::default().config(), module(""));
    assert_applies(&config, &constant, "peel");
    let mut pair = Pair::new(Mode::default(), "verify=1", &constant);
    assert_eq!(pair.call("apply", &[0, 4, 1]), Ok(16));
    let traps = [Trap::BadSignature, Trap::IndirectCallToNull, Trap::TableOutOfBounds];
    for (which, trap) in (2..).zip(traps) {
        assert_eq!(pair.call("apply", &[which, 4, 1]), Err(trap));
    }

    let changing = module("(table.init $later (i32.const 0) (i32.const 0) (i32.const 1))");
    assert!(!applied(&config, &Request::default(), &changing).contains(&"peel"));
    assert_eq!(Pair::new(Mode::default(), "verify=1", &changing).call("apply", &[0, 4, 1]), Ok(11));
}
