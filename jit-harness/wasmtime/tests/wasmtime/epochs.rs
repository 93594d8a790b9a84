//! Epochs still interrupt every loop, and a loop survives whatever the callback does.

use crate::machine::*;
use looplift_wasmtime_host::Mode;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::mpsc::channel;
use std::time::Duration;
use wasmtime::{Trap, UpdateDeadline};

const LONG_LOOPS: &str = r#"(module (memory (export "m") 1)
  (func (export "empty") (result i64) (loop $again (br $again)) (i64.const 0))
  (func (export "endless") (result i64) (local $at i32)
    (loop $again
      (local.set $at (i32.const 0))
      (loop $word
        (i32.store (local.get $at) (i32.add (i32.load (local.get $at)) (i32.const 1)))
        (br_if $word
          (i32.ne (local.tee $at (i32.add (local.get $at) (i32.const 4))) (i32.const 4096))))
      (br $again))
    (i64.const 0))
  (func (export "counted") (param $n i64) (result i64) (local $hash i64)
    (loop $next
      (local.set $hash (i64.add (i64.mul (local.get $hash) (i64.const 31)) (local.get $n)))
      (br_if $next (i64.ne (local.tee $n (i64.sub (local.get $n) (i64.const 1))) (i64.const 0))))
    (local.get $hash))
  (func (export "counted-nest") (param $n i64) (result i64) (local $at i32)
    (loop $round
      (local.set $at (i32.const 0))
      (loop $word
        (i32.store (local.get $at) (i32.add (i32.mul (i32.load (local.get $at)) (i32.const 3)) (i32.const 1)))
        (br_if $word
          (i32.ne (local.tee $at (i32.add (local.get $at) (i32.const 4))) (i32.const 4096))))
      (br_if $round (i64.ne (local.tee $n (i64.sub (local.get $n) (i64.const 1))) (i64.const 0))))
    (i64.const 0)))"#;

fn polled() -> impl Iterator<Item = (Mode, &'static str)> {
    variants(Mode { epoch: true, ..Mode::default() })
}

#[test]
fn endless_and_very_long_loops_are_interrupted() {
    for (mode, set) in polled() {
        let engine = optimizing_engine(&mode.config(), set);
        let module = wasmtime::Module::new(&engine, LONG_LOOPS).unwrap();
        for name in ["empty", "endless", "counted", "counted-nest"] {
            let mut machine = Machine::instantiate(&module);
            let (sender, receiver) = channel();
            std::thread::spawn(move || sender.send(machine.call(name, &[1 << 50])));
            // Late enough that the loop, not the function's entry, usually has to notice.
            std::thread::sleep(Duration::from_millis(20));
            engine.increment_epoch();
            let ending = receiver.recv_timeout(Duration::from_secs(60));
            assert_eq!(ending, Ok(Err(Trap::Interrupt)), "{name} ({mode}, {set})");
        }
    }
}

#[test]
fn polls_are_no_further_apart_than_the_interval() {
    const INTERVAL: i64 = 64;
    for (mode, set) in polled() {
        let set = format!("{set},poll.interval={INTERVAL}");
        let mut pair = Pair::new(mode, &set, &kernels(ONE_PAGE));
        let polls = Arc::new(AtomicI64::new(0));
        let counter = polls.clone();
        // With the deadline always past, every poll calls back.
        pair.optimized.store.set_epoch_deadline(0);
        pair.optimized.store.epoch_deadline_callback(move |_| {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(UpdateDeadline::Continue(0))
        });
        for (name, n, iterations) in
            [("scale-add", 2000, 2000), ("fill", 5000, 5000), ("column-sums", 90, 8100)]
        {
            assert_eq!(pair.call(name, &[0, 16384, n]), Ok(0));
            let polls = polls.swap(0, Ordering::Relaxed);
            assert!(polls >= iterations / INTERVAL, "{name} ({mode}, {set}): {polls} polls");
        }
    }
}

#[test]
#[cfg(feature = "locked-version")]
fn a_loop_continues_after_a_callback_that_moves_its_memory() {
    for (mode, set) in polled() {
        let mut config = mode.config();
        config.memory_reservation_for_growth(0);
        let set = format!("{set},poll.interval=16");
        let mut pair = Pair::with_config(&config, &mode.to_string(), &set, &kernels(ONE_PAGE));
        let modules = [&pair.stock, &pair.optimized].map(|m| m.instance.module(&m.store).clone());
        for name in ["scale-add", "sum", "accumulate", "column-sums", "triangle"] {
            [pair.stock, pair.optimized] = modules.each_ref().map(Machine::instantiate);
            let ending = pair.compare(name, |machine| {
                let memory = machine.instance.get_memory(&mut machine.store, "m").unwrap();
                let polls = AtomicI64::new(0);
                // The first poll is at the function's entry; the third is inside the loop.
                machine.store.set_epoch_deadline(0);
                machine.store.epoch_deadline_callback(move |store| {
                    if polls.fetch_add(1, Ordering::Relaxed) == 2 {
                        memory.grow(store, 1).unwrap();
                    }
                    Ok(UpdateDeadline::Continue(0))
                });
                (machine.call(name, &[0, 8000, 100]).is_ok(), memory.size(&machine.store))
            });
            assert_eq!(ending, (true, 2));
        }
    }
}
