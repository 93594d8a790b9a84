//! Loops over GC arrays lose their checks, and trap where stock's do.

use crate::machine::*;
use crate::promises::assert_applies;
use looplift_wasmtime_host::Mode;
use wasmtime::{Collector, Trap};

/// `run` copies `$n` elements, each plus its index, from an array of 300 to one of `$size`, or to null if that
/// is 0, and sums the copy.
const ARRAYS: &str = r#"(module (type $words (array (mut i32)))
  (func $copy (param $to (ref null $words)) (param $from (ref $words)) (param $n i32) (local $i i32)
    (loop $next
      (array.set $words (local.get $to) (local.get $i)
        (i32.add (array.get $words (local.get $from) (local.get $i)) (local.get $i)))
      (br_if $next (i32.lt_u (local.tee $i (i32.add (local.get $i) (i32.const 1))) (local.get $n)))))
  (func (export "run") (param $size i32) (param $n i32) (result i64)
    (local $to (ref null $words)) (local $sum i32)
    (drop (array.new $words (i32.const 5) (i32.const 100)))
    (if (local.get $size) (then (local.set $to (array.new $words (i32.const 1) (local.get $size)))))
    (call $copy (local.get $to) (array.new $words (i32.const 7) (i32.const 300)) (local.get $n))
    (loop $next
      (local.set $size (i32.sub (local.get $size) (i32.const 1)))
      (local.set $sum (i32.add (local.get $sum) (array.get $words (local.get $to) (local.get $size))))
      (br_if $next (local.get $size)))
    (i64.extend_i32_u (local.get $sum))))"#;

#[test]
fn array_loops_keep_their_results_and_traps() {
    assert_applies(&Mode::default().config(), ARRAYS, "vectorize");
    let metered = Mode { fuel: Some(1 << 40), ..Mode::default() };
    for (mode, set) in variants(Mode::default()).chain(variants(metered)) {
        for collector in [Collector::Copying, Collector::DeferredReferenceCounting] {
            let mut pair = Pair::with_config(mode.config().collector(collector), "gc", set, ARRAYS);
            assert_eq!(pair.call("run", &[250, 200]), Ok(50 + 200 * 7 + 199 * 100));
            assert_eq!(pair.call("run", &[250, 251]), Err(Trap::ArrayOutOfBounds));
            assert_eq!(pair.call("run", &[400, 301]), Err(Trap::ArrayOutOfBounds));
            assert_eq!(pair.call("run", &[0, 200]), Err(Trap::NullReference));
        }
    }
}

#[test]
#[cfg(feature = "locked-version")]
fn a_poll_may_move_the_arrays() {
    for (mode, set) in variants(Mode { epoch: true, ..Mode::default() }) {
        let (mut config, set) = (mode.config(), format!("{set},poll.interval=16"));
        let mut pair = Pair::with_config(config.collector(Collector::Copying), "gc", &set, ARRAYS);
        let sum = pair.compare("run", |machine| {
            machine.store.set_epoch_deadline(0);
            machine.store.epoch_deadline_callback(|mut store| {
                store.gc(None)?;
                Ok(wasmtime::UpdateDeadline::Continue(0))
            });
            machine.call("run", &[250, 200])
        });
        assert_eq!(sum, Ok(50 + 200 * 7 + 199 * 100));
    }
}
