//! Stock Wasmer against Wasmer with looplift.

use looplift_wasmer_tests::{Machine, Pair, compiler, engine, kernels, kernels_in};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use wasmer::sys::vm::MemoryStyle::{self, Dynamic, Static};
use wasmer::sys::vm::TrapCode;
use wasmer::sys::{CompilerConfig, Cranelift, CraneliftOptLevel};
use wasmer::{Instance, Module, Store, imports};
use wasmer_middlewares::metering::{
    Metering, MeteringPoints, get_remaining_points, set_remaining_points,
};

const PAGE: u32 = 1 << 16;

/// Unchecked; checked, with a guard page that the checks rely on; and checked exactly.
const STYLES: [MemoryStyle; 3] =
    [Static, Dynamic { offset_guard_size: PAGE as u64 }, Dynamic { offset_guard_size: 0 }];

const DEFINED: &str = "(memory $a 1 64)";

fn pair(wat: &str, style: MemoryStyle) -> Pair {
    Pair::new(wat, style, "verify=1", |compiler| compiler.enable_verifier())
}

fn assert_applied(pair: &Pair, wanted: &[&str], context: MemoryStyle) {
    let applied = &pair.lifted.applied;
    assert!(wanted.iter().all(|&it| applied.contains(it)), "{context:?}: {applied:?}");
}

/// Calls the kernels on arrays that are apart, overlap, end at the last byte, pass it, or wrap.
fn exercise(pair: &mut Pair) {
    let mut traps = 0;
    for n in [0, 1, 3, 4, 17, 64, 1000] {
        let last = PAGE - 4 * n;
        let apart = [(0, 8192), (8193, 2), (64, 64), (68, 64), (64, 68), (76, 64)];
        let edges = [last, last + 1, last + 4, PAGE - 8, 0u32.wrapping_sub(8)];
        for (p, q) in apart.into_iter().chain(edges.into_iter().flat_map(|at| [(at, 0), (0, at)])) {
            for name in ["scale", "sum"] {
                traps += usize::from(pair.call(name, &[p, q, n]).is_err());
            }
        }
    }
    assert!(traps > 20, "{traps}");
    for (p, q) in [(0, 16384), (0, 0), (400, 0), (PAGE - 4000, 0), (0, PAGE - 4000)] {
        for n in [1, 5, 31, 40] {
            _ = pair.call("square", &[p, q, n]);
        }
    }
    assert_eq!(pair.call("scale", &[PAGE - 400, 0, 100]), Ok(100));
    assert_eq!(pair.call("scale", &[PAGE - 400, 0, 101]), Err(TrapCode::HeapAccessOutOfBounds));
    assert_eq!(pair.call("divide", &[0, 100, 100]), Ok(100));
    assert_eq!(pair.call("divide", &[0, 70, 100]), Err(TrapCode::IntegerDivisionByZero));
    assert_eq!(pair.call("divide", &[PAGE - 40, 70, 100]), Err(TrapCode::HeapAccessOutOfBounds));
}

fn check_private(wat: &str) {
    for style in STYLES {
        let mut pair = pair(wat, style);
        assert_applied(&pair, &["scale:vectorize", "sum:vectorize", "square:vectorize"], style);
        exercise(&mut pair);
    }
}

#[test]
fn a_defined_memory() {
    check_private(&kernels_in(DEFINED));
}

#[test]
fn an_imported_memory() {
    check_private(&kernels_in(r#"(import "env" "a" (memory $a 1))"#));
}

#[test]
fn two_memories_of_different_sizes() {
    check_private(&kernels(r#"(import "env" "b" (memory $b 2)) (memory $a 1)"#));
}

#[test]
fn one_memory_imported_twice() {
    check_private(&kernels(r#"(import "env" "m" (memory $a 1)) (import "env" "m" (memory $b 1))"#));
}

#[test]
fn forced_transforms_agree_too() {
    for style in STYLES {
        exercise(&mut Pair::new(&kernels_in(DEFINED), style, "force=1,verify=1", |_| ()));
    }
}

#[test]
fn a_memory_that_grows_between_loops_or_calls() {
    for declaration in [DEFINED, r#"(import "env" "a" (memory $a 1 64))"#] {
        for style in STYLES {
            let mut pair = Pair::new(&kernels_in(declaration), style, "level=numeric", |_| ());
            assert_applied(&pair, &["grow:vectorize"], style);
            let base = |machine: &Machine| {
                machine.instance.exports.get_memory("a").unwrap().view(&machine.store).data_ptr()
            };
            let before = base(&pair.lifted);
            // The loop reaches into the page that was just added, and then past it.
            assert_eq!(pair.call("grow", &[PAGE - 400, 1, 200]), Ok(2));
            assert_eq!(base(&pair.lifted) != before, style != Static);
            assert_eq!(pair.call("grow", &[0, 3, 1000]), Ok(5));
            assert!(pair.call("grow", &[6 * PAGE - 400, 2, 200]).is_err());

            assert!(pair.call("scale", &[6 * PAGE, 0, 1000]).is_err());
            for machine in [&mut pair.stock, &mut pair.lifted] {
                let memory = machine.instance.exports.get_memory("a").unwrap();
                memory.grow(&mut machine.store, 1).unwrap();
            }
            assert_eq!(pair.call("scale", &[6 * PAGE, 0, 1000]), Ok(1000));
        }
    }
}

#[test]
fn accesses_to_a_shared_memory_stay_as_they_are() {
    for declaration in ["(memory $a 1 1 shared)", r#"(import "env" "a" (memory $a 1 1 shared))"#] {
        for style in STYLES {
            let mut pair = Pair::new(&kernels_in(declaration), style, "force=1", |_| ());
            let applied = &pair.lifted.applied;
            assert!(!applied.iter().any(|it| it.ends_with(":vectorize")), "{applied:?}");
            exercise(&mut pair);
        }
    }
}

#[test]
fn a_shared_memory_spoils_only_the_functions_that_use_it() {
    let mut pair = pair(&kernels("(memory $a 1 1 shared) (memory $b 1)"), Static);
    assert_applied(&pair, &["sum:vectorize"], Static);
    assert!(!pair.lifted.applied.contains("scale:vectorize"));
    exercise(&mut pair);
}

#[test]
fn a_loop_sees_what_another_thread_stores() {
    // The store to the neighbouring word keeps stock Cranelift from merging the loads.
    let wat = r#"(module (memory (export "a") 1 1 shared)
        (func (export "spin") (result i32) (local $turns i32)
          (loop $again
            (i32.store (i32.const 8) (local.tee $turns (i32.add (local.get $turns) (i32.const 1))))
            (br_if $again (i32.eqz (i32.load (i32.const 0)))))
          (i32.load (i32.const 0))))"#;
    for options in ["", "level=numeric", "force=1"] {
        let ((share, shared), (sender, receiver)) = (mpsc::channel(), mpsc::channel());
        std::thread::spawn(move || {
            let mut machine = Machine::new(compiler("default", options), Static, wat);
            let memory = machine.instance.exports.get_memory("a").unwrap();
            share.send(memory.as_shared(&machine.store).unwrap()).unwrap();
            sender.send(machine.call("spin", &[]))
        });
        let mut store = Store::default();
        let memory = shared.recv().unwrap().attach(&mut store);
        let view = memory.view(&store);
        let started = (0..10_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            view.read_u8(9).unwrap() != 0
        });
        assert!(started, "the loop's stores are not seen");
        view.write_u8(0, 7).unwrap();
        assert_eq!(receiver.recv_timeout(Duration::from_secs(30)), Ok(Ok(7)));
    }
}

#[test]
fn floats_are_the_same_bits_with_canonical_nans() {
    let mut pair = Pair::new(&kernels_in(DEFINED), Static, "", |it| _ = it.canonicalize_nans(true));
    assert_applied(&pair, &["saxpy:vectorize"], Static);
    for machine in [&pair.stock, &pair.lifted] {
        let view = machine.instance.exports.get_memory("a").unwrap().view(&machine.store);
        for (at, nan) in [(40, 0xffc0_1234_u32), (8240, 0x7f80_0001), (8232, 0x7fff_ffff)] {
            view.write(at, &nan.to_le_bytes()).unwrap();
        }
    }
    for (p, q) in [(0, 8192), (4, 0), (PAGE - 400, 0)] {
        _ = pair.call("saxpy", &[p, q, 1000]);
    }
}

#[test]
fn metering_stops_at_the_same_point() {
    for (style, options) in STYLES.into_iter().flat_map(|style| [(style, ""), (style, "force=1")]) {
        let metered = |it: &mut Cranelift| it.push_middleware(Arc::new(Metering::new(0, |_| 1)));
        let mut pair = Pair::new(&kernels_in(DEFINED), style, options, metered);
        assert!(options.is_empty() || !pair.lifted.applied.is_empty());
        for (points, exhausted) in [(0, true), (17, true), (1001, true), (10_000_000, false)] {
            for (name, args) in [
                ("scale", [0, 8192, 500]),
                ("scale", [PAGE - 1600, 0, 500]),
                ("sum", [0, 0, 500]),
                ("square", [0, 8192, 20]),
                ("divide", [0, 300, 500]),
            ] {
                for machine in [&mut pair.stock, &mut pair.lifted] {
                    set_remaining_points(&mut machine.store, &machine.instance, points);
                }
                // The points are an exported global, so this compares them.
                _ = pair.call(name, &args);
                let left = get_remaining_points(&mut pair.lifted.store, &pair.lifted.instance);
                assert_eq!(left == MeteringPoints::Exhausted, exhausted, "{name} with {points}");
            }
        }
    }
}

#[test]
fn a_metered_nest_is_vectorized_and_leaves_the_same_points() {
    for style in STYLES {
        let metered = |it: &mut Cranelift| it.push_middleware(Arc::new(Metering::new(0, |_| 1)));
        let mut pair = Pair::new(&kernels_in(DEFINED), style, "", metered);
        assert_applied(&pair, &["scale:vectorize", "scale:interrupts", "sum:vectorize"], style);
        for name in ["scale", "sum"] {
            let mut left_of = |points| {
                for machine in [&mut pair.stock, &mut pair.lifted] {
                    set_remaining_points(&mut machine.store, &machine.instance, points);
                }
                _ = pair.call(name, &[0, 8192, 500]);
                get_remaining_points(&mut pair.lifted.store, &pair.lifted.instance)
            };
            let MeteringPoints::Remaining(left) = left_of(u64::MAX) else { panic!("{name}") };
            let cost = u64::MAX - left;
            for points in cost - 40..cost + 2 {
                assert_eq!(left_of(points) == MeteringPoints::Exhausted, points < cost, "{name}");
            }
        }
    }
}

#[test]
fn recursion_keeps_half_its_depth() {
    let wat = kernels_in(DEFINED).replace(
        "(;the result of square;) (local.get $i)",
        "(global.set $stores (i32.add (global.get $stores) (i32.const 1)))
         (i32.add (local.get $i) (call $square (local.get $p) (local.get $q) (local.get $n)))",
    );
    let Pair { stock, lifted } = pair(&wat, Static);
    let [stock, lifted] = [stock, lifted].map(|mut machine| {
        assert_eq!(machine.call("square", &[0, 1024, 2]), Err(TrapCode::StackOverflow));
        machine.instance.exports.get_global("stores").unwrap().get(&mut machine.store).unwrap_i32()
    });
    assert!(2 * lifted >= stock, "{lifted} against {stock}");
}

/// Compiles `wat`, and gives the dump with a name such as `sum.before`.
fn dump(wat: &str, style: MemoryStyle) -> impl Fn(&str) -> String + use<> {
    let directory = tempfile::tempdir().unwrap();
    let mut compiler = Cranelift::new();
    compiler.looplift.set(|it| (it.level, it.dump) = (None, Some(directory.path().into())));
    Module::new(&engine(compiler, style), wat).unwrap();
    move |name| {
        let mut paths = directory.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let path = paths.find(|it| it.to_string_lossy().ends_with(&format!("-{name}.clif")));
        std::fs::read_to_string(path.expect(name)).unwrap()
    }
}

/// A barrier before each load of a base or length would make the fallback slower than stock.
#[test]
fn the_original_loop_gets_no_barriers() {
    for declaration in [DEFINED, r#"(import "env" "a" (memory $a 1))"#] {
        for style in STYLES {
            let clif = dump(&kernels_in(declaration), style)("scale.after");
            // Wasmer's own loads of them are `aligned`, and the guard's are not.
            let pairs = clif.lines().zip(clif.lines().skip(1));
            let before: Vec<_> =
                pairs.filter(|it| it.1.contains("load.i64 notrap aligned")).collect();
            assert!(clif.contains("i32x4") && !before.is_empty(), "{clif}");
            assert!(!before.iter().any(|it| it.0.contains("sequence_point")), "{clif}");
        }
    }
}

#[test]
fn the_call_graph_says_which_functions_may_recurse() {
    let functions = [
        ("leaf", r#"(export "leaf")"#, "", false),
        ("calls_leaf", r#"(export "calls_leaf")"#, "(call $leaf)", false),
        ("ping", "", "(call $pong)", true),
        ("pong", "", "(call $ping)", true),
        ("calls_ping", "", "(call $ping)", false),
        ("reentered", r#"(export "reentered")"#, "(call $host)", true),
        ("started", r#"(export "_start")"#, "(call $host)", false),
        ("in_table", "", "(call_indirect (i32.const 0))", true),
        ("uses_table", "", "(call_indirect (i32.const 0))", false),
    ];
    let text = functions.map(|(name, export, body, _)| {
        format!("(func ${name} {export} (loop {body} (br_if 0 (i32.load (i32.const 0)))))")
    });
    let head = r#"(import "env" "host" (func $host)) (memory 1) (table funcref (elem $in_table))"#;
    let dump = dump(&format!("(module {head} {})", text.concat()), Static);
    for (name, .., recursive) in functions {
        let clif = dump(&format!("{name}.before"));
        assert!(clif.contains(&format!("may-recurse {recursive}\n")), "{clif}");
        assert!(clif.contains("; fact: module-share "), "{clif}");
    }
}

#[test]
fn unoptimized_code_is_left_alone() {
    let unoptimized = |it: &mut Cranelift| _ = it.opt_level(CraneliftOptLevel::None);
    assert!(Pair::new(&kernels_in(DEFINED), Static, "", unoptimized).lifted.applied.is_empty());
}

#[test]
fn bad_settings_fail_the_compilation() {
    for (level, options, cause) in [
        ("fastest", "", "fastest"),
        ("default", "x", "key=value"),
        ("default", "trace-guards=1", "trace-guards"),
    ] {
        let error = Module::new(&engine(compiler(level, options), Static), "(module)").unwrap_err();
        assert!(
            error.to_string().contains("looplift: ") && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn the_engine_id_tells_settings_apart() {
    let id = |level, options| engine(compiler(level, options), Static).deterministic_id();
    assert!(!id("off", "").contains("looplift"));
    assert_eq!(id("default", ""), id("default", ""));
    let ids = [id("off", ""), id("default", ""), id("cheap", ""), id("default", "force=1")];
    assert_eq!(std::collections::BTreeSet::from(ids.clone()).len(), ids.len());
    assert!(
        ids.iter().all(|id| id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')),
        "{ids:?}"
    );
}

#[test]
fn a_serialized_module_runs_without_looplift() {
    let wat = kernels_in(DEFINED);
    let bytes = Module::new(&engine(compiler("default", ""), Static), &wat).unwrap().serialize();
    let mut pair = pair(&wat, Static);
    let mut store = Store::new(engine(compiler("off", ""), Static));
    // SAFETY: this process has just compiled it.
    let module = unsafe { Module::deserialize(&store, bytes.unwrap()) }.unwrap();
    pair.lifted.instance = Instance::new(&mut store, &module, &imports! {}).unwrap();
    pair.lifted.store = store;
    pair.lifted.fill();
    exercise(&mut pair);
}
