//! Programs in which an optimized loop could take more than a sandbox's host allows.

use crate::command_line::Desk;
use crate::machine::*;
use looplift_wasmtime_host::{Mode, engine};
use wasmtime::Trap;

/// Runs `check` on a program. Returns whether looplift changed a loop of it.
#[track_caller]
fn check(options: &str, wat: &str) -> bool {
    let desk = Desk::new();
    std::fs::write(desk.path("fault.wat"), wat).unwrap();
    let [verdict, _] = desk.run(&format!("check {options} fault.wat"), 0);
    assert!(verdict.contains("same"), "{verdict}");
    !verdict.contains(" 0 of")
}

#[test]
fn a_heavy_loop_polls_often() {
    let wat = include_str!("../faults/late-deadline.wat");
    assert!(check("--epoch", &wat.replace("2000000000", "300000")));

    let desk = Desk::new();
    std::fs::write(desk.path("fault.wat"), wat).unwrap();
    assert!(desk.run("run --timeout 0.01 fault.wat", 134)[1].ends_with("trap: interrupt\n"));
}

#[test]
fn an_arm_that_is_not_charged_does_not_run() {
    let wat = include_str!("../faults/unmetered-arm.wat");
    assert!(!check("--fuel 1000000000", &wat.replace("200000", "20000")));
}

#[test]
fn pages_that_are_only_read_are_not_written() {
    let wat = include_str!("../faults/untouched-pages.wat");
    assert!(check("--fuel 1000000000", &wat.replace("0x40000000", "0x400000")));
}

#[test]
fn recursion_keeps_half_of_its_depth() {
    let wat =
        include_str!("../faults/recursion.wat").replace("(func $f", "(func $f (export \"f\")");
    let deepest = |engine| {
        let mut machine = Machine::new(&engine, &wat);
        let mut fits = |&depth: &i64| {
            let (func, args) = machine.prepare("f", &[depth, 0, 1024, 2048, 1]);
            let trap = func.call(&mut machine.store, &args, &mut []).err();
            trap.map(|trap| assert_eq!(trap.downcast().ok(), Some(Trap::StackOverflow))).is_none()
        };
        Vec::from_iter(0..1 << 16).partition_point(&mut fits)
    };
    for (mode, set) in variants(Mode::default()) {
        let stock = deepest(engine(&mode.config(), None).unwrap());
        let optimized = deepest(optimizing_engine(&mode.config(), set));
        assert!(2 * optimized >= stock, "{optimized} against {stock} ({mode}, {set})");
    }
}

#[test]
fn a_spin_on_a_shared_flag_ends() {
    let desk = Desk::new();
    std::fs::write(desk.path("spin.wast"), include_str!("../faults/shared-spin.wast")).unwrap();
    for set in SETTINGS {
        desk.run(&format!("wast --timeout 60 --set {set} spin.wast"), 0);
    }
}
