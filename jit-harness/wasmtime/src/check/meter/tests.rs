//! The meter sees each kind of fault. In each pair of programs, the second stands for a bad
//! rewrite of the first.

use super::Meter;
use crate::compiler::{Compiler, Input};
use looplift_wasmtime_host::{Invocation, Mode, Program};
use std::path::Path;
use std::sync::Arc;

const METERED: Mode = Mode {
    bounds: looplift_wasmtime_host::Bounds::Guard,
    fuel: Some(u64::MAX),
    epoch: true,
    canonical_nans: false,
};

/// What the second program's run, in `mode`, has in excess of the first's.
fn excess(programs: [String; 2], mode: Mode) -> String {
    let usage = |text: &String, mode, limit| {
        let input = Input { path: Path::new("test.wat"), bytes: text.clone().into_bytes() };
        let meter = Arc::new(Meter::new(None, limit));
        let (artifact, _) = Compiler::new(mode, None).build(&input, Some(meter.clone())).unwrap();
        Program::new(artifact, mode).unwrap().run(&Invocation::default()).unwrap();
        meter.usage()
    };
    let stock = usage(&programs[0], METERED, u64::MAX);
    usage(&programs[1], mode, stock.hang_limit()).excess(&stock, METERED).unwrap_or_default()
}

/// A program that runs `body` with `$i` from `count` down to 1, or for ever if `count` is 0.
fn repeat(count: u32, body: &str) -> String {
    format!(
        "(module (memory 64) (func (export \"_start\") (local $i i64)
           (local.set $i (i64.const {count}))
           (loop {body} (br_if 0 (i64.ne (i64.const 0)
             (local.tee $i (i64.sub (local.get $i) (i64.const 1))))))))"
    )
}

#[test]
fn more_work_and_a_hang() {
    let work = |count| excess([repeat(100_000, ""), repeat(count, "")], METERED);
    assert_eq!(work(300_000), "");
    assert!(work(900_000).contains("instructions for the same fuel"));
    assert!(excess([repeat(9, ""), repeat(0, "")], METERED).contains("does not end"));
}

#[test]
fn rare_polls() {
    let polls = |count, epoch| excess([count; 2].map(|n| repeat(n, "")), Mode { epoch, ..METERED });
    assert_eq!(polls(10_000_000, true), "");
    assert_eq!(polls(100_000, false), "");
    assert!(polls(10_000_000, false).contains("instructions between two polls"));
}

#[test]
fn pages_that_stock_leaves_untouched() {
    let address = "(i32.mul (i32.wrap_i64 (local.get $i)) (i32.const 4096))";
    let read = repeat(100, &format!("(drop (i32.load {address}))"));
    let write = repeat(100, &format!("(i32.store {address} (i32.load {address}))"));
    assert_eq!(excess([write.clone(), read.clone()], METERED), "");
    assert_eq!(excess([read, write], METERED), "100 pages written, where stock has 0");
}

#[test]
fn a_deeper_stack() {
    let recurse = |depth: u32| {
        format!(
            "(module (func $f (param i32)
               (if (local.get 0) (then (call $f (i32.sub (local.get 0) (i32.const 1))))))
             (func (export \"_start\") (call $f (i32.const {depth}))))"
        )
    };
    assert_eq!(excess([recurse(500), recurse(900)], METERED), "");
    assert!(excess([recurse(500), recurse(4000)], METERED).contains("bytes of stack"));
}
