//! Results, traps and memory after a trap, for each way that a module can have a memory.

use crate::machine::*;
use looplift_wasmtime_adapter::Request;
use looplift_wasmtime_host::{Bounds, Mode};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use wasmtime::{Inlining, Module, Trap};

/// Around zero, the vector widths and their unrolled multiples.
const COUNTS: [i64; 8] = [0, 1, 3, 4, 9, 16, 37, 100];

/// Calls each kernel apart, overlapping, and running off a memory that ends at `end`.
fn sweep(memories: &str, end: i64) {
    let apart = [(1000, 8000), (8001, 1003)];
    let overlapping = [(1000, 1000), (1001, 1000), (1004, 1000), (1000, 1004), (1020, 1000)];
    let at_the_end = [(end - 64, 1000), (end - 35, 1000), (1000, end - 64), (1000, end - 35)];
    let outside = [(end, 1000), (-8, 1000), (1000, -8), (1000, (1 << 32) + 8)];
    let places = [&apart[..], &overlapping, &at_the_end, &outside].concat();
    for (mode, set) in variants(Mode::default()) {
        let mut pair = Pair::new(mode, set, &kernels(memories));
        let mut endings = Vec::new();
        for name in pair.stock.functions() {
            for &(dst, src) in &places {
                endings.extend(COUNTS.map(|n| pair.call(&name, &[dst, src, n]).err()));
            }
        }
        for ending in [None, Some(Trap::MemoryOutOfBounds), Some(Trap::IntegerDivisionByZero)] {
            assert!(endings.contains(&ending), "no call ended in {ending:?}");
        }
    }
}

#[test]
fn the_kernels_are_rewritten_in_every_mode() {
    for bounds in Bounds::ALL {
        for (fuel, epoch) in [(None, false), (Some(0), false), (None, true)] {
            let (mode, adapter) =
                (Mode { bounds, fuel, epoch, ..Mode::default() }, adapter(&Request::default()));
            Module::new(&engine_with(&mode.config(), &adapter), kernels(ONE_PAGE)).unwrap();
            let statistics = adapter.take_statistics();
            assert!(statistics.applied.contains_key("vectorize"), "{mode}: {statistics:?}");
        }
    }
}

#[test]
fn own_memory() {
    sweep(ONE_PAGE, PAGE);
}

#[test]
fn memory_of_fixed_size() {
    sweep(r#"(memory $m (export "m") 1 1)"#, PAGE);
}

#[test]
fn imported_memory() {
    sweep(r#"(memory $m (export "m") (import "host" "m") 1)"#, PAGE);
}

#[test]
fn shared_memory() {
    sweep(r#"(memory $m (export "m") 1 1 shared)"#, PAGE);
}

#[test]
fn memory64() {
    sweep(r#"(memory $m (export "m") i64 1)"#, PAGE);
}

#[test]
fn memory_that_ends_inside_a_host_page() {
    sweep(r#"(memory $m (export "m") 50001 (pagesize 1))"#, 50001);
}

/// Both are in one alias region, and an address that fits the larger may not fit the smaller.
#[test]
fn two_memories_of_different_sizes() {
    sweep(r#"(memory $dst (export "dst") 1) (memory $src (export "src") 2)"#, PAGE);
    sweep(
        r#"(memory $dst (export "dst") (import "a" "b") 2) (memory $src (export "src") 1)"#,
        PAGE,
    );
}

/// Here a pointer that passes the end wraps to address 0, but an instruction's offset does not.
#[test]
fn memory_of_four_gibibytes() {
    sweep(r#"(memory $m (export "m") 65536)"#, 1 << 32);
}

#[test]
fn a_trap_leaves_the_elements_before_it() {
    for (mode, set) in variants(Mode::default()) {
        let mut pair = Pair::new(mode, set, &kernels(ONE_PAGE));
        assert_eq!(pair.call("fill", &[PAGE - 37, 0, 100]), Err(Trap::MemoryOutOfBounds));
        assert_eq!(pair.optimized.state()[PAGE as usize - 37..PAGE as usize], [7; 37]);
    }
}

#[test]
fn memory_grows_inside_a_loop() {
    // Each round writes the page that it has just added. Past the maximum there is none.
    let wat = r#"(module (memory (export "m") 1 6)
      (func (export "grow") (param $rounds i32) (result i64) (local $at i32) (local $end i32)
        (local.set $at (i32.shl (memory.size) (i32.const 16)))
        (loop $round
          (drop (memory.grow (i32.const 1)))
          (local.set $end (i32.add (local.get $at) (i32.const 65536)))
          (loop $word
            (i32.store (local.get $at)
              (i32.add (i32.load (i32.sub (local.get $at) (i32.const 65536))) (memory.size)))
            (br_if $word
              (i32.ne (local.tee $at (i32.add (local.get $at) (i32.const 4))) (local.get $end))))
          (br_if $round (local.tee $rounds (i32.sub (local.get $rounds) (i32.const 1)))))
        (i64.extend_i32_u (memory.size))))"#;
    for (mode, set) in variants(Mode::default()) {
        // With no room reserved, an explicitly checked memory moves each time it grows.
        let mut config = mode.config();
        config.memory_reservation_for_growth(0);
        let mut pair = Pair::with_config(&config, &mode.to_string(), set, wat);
        assert_eq!(pair.call("grow", &[3]), Ok(4));
        assert_eq!(pair.call("grow", &[3]), Err(Trap::MemoryOutOfBounds));
    }
}

#[test]
fn inlined_callee_uses_a_memory_that_its_caller_does_not() {
    let wat = r#"(module (memory $large (export "large") 2) (memory $small (export "small") 1)
      (func $put (param $at i32) (param $value i32) (i32.store8 $small (local.get $at) (local.get $value)))
      (func (export "copy") (param $at i32) (param $n i32) (result i64)
        (loop $next
          (call $put (local.get $at) (i32.add (i32.load8_u $large (local.get $at)) (i32.const 1)))
          (local.set $at (i32.add (local.get $at) (i32.const 1)))
          (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
        (i64.const 0)))"#;
    for (mode, set) in variants(Mode::default()) {
        let mut config = mode.config();
        config.compiler_inlining(Inlining::Yes);
        let mut pair = Pair::with_config(&config, &mode.to_string(), set, wat);
        assert_eq!(pair.call("copy", &[PAGE - 100, 100]), Ok(0));
        assert_eq!(pair.call("copy", &[PAGE - 37, 100]), Err(Trap::MemoryOutOfBounds));
    }
}

#[test]
fn a_loop_sees_a_store_by_another_thread() {
    // The private memory has the same alias region as the shared one. The count bounds a failure.
    let wat = r#"(module (memory $shared (export "shared") 1 1 shared) (memory $own (export "own") 1)
      (func (export "wait") (param $n i64) (result i64)
        (i32.store $own (i32.const 0) (i32.const 1))
        (i32.atomic.store $shared (i32.const 0) (i32.const 1))
        (loop $next
          (if (i32.load $shared (i32.const 4)) (then (return (i64.const 1))))
          (br_if $next (i64.ne (local.tee $n (i64.sub (local.get $n) (i64.const 1))) (i64.const 0))))
        (i64.const 0)))"#;
    for (mode, set) in variants(Mode::default()) {
        let mut machine = Machine::new(&optimizing_engine(&mode.config(), set), wat);
        let memory = machine.instance.get_shared_memory(&mut machine.store, "shared").unwrap();
        let writer = std::thread::spawn(move || {
            // SAFETY: both words are aligned, and live as long as `memory`.
            let [started, flag] =
                [0, 4].map(|at| unsafe { AtomicU32::from_ptr(memory.data()[at].get().cast()) });
            while started.load(Ordering::SeqCst) == 0 {
                std::thread::yield_now();
            }
            std::thread::sleep(Duration::from_millis(5));
            flag.store(1, Ordering::SeqCst);
        });
        assert_eq!(machine.call("wait", &[1 << 35]), Ok(1), "{mode}, {set}");
        writer.join().unwrap();
    }
}
