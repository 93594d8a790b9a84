//! What the adapter tells looplift, read back from its dumps, and what it tells Wasmtime's cache.

use crate::machine::*;
use looplift::Facts;
use looplift_wasmtime_adapter::Request;
use looplift_wasmtime_host::{Bounds, Mode, engine};
use std::hash::{DefaultHasher, Hash, Hasher};
use wasmtime::{Config, Engine, Inlining, Module, OptLevel};

/// The facts of the first function that `compile` dumps, which must parse, with each region's
/// description in place of its number. `None` if nothing was dumped.
fn dumped_facts(config: &Config, compile: impl Fn(&Engine)) -> Option<Vec<String>> {
    let directory = tempfile::tempdir().unwrap();
    let request = Request { dump: Some(directory.path().to_owned()), ..Request::default() };
    compile(&engine_with(config, &adapter(&request)));
    let mut paths: Vec<_> =
        directory.path().read_dir().unwrap().map(|e| e.unwrap().path()).collect();
    paths.sort();
    let all: Vec<Vec<String>> =
        paths.iter().map(|path| parse(&std::fs::read_to_string(path).unwrap())).collect();
    all.into_iter().next()
}

fn parse(dump: &str) -> Vec<String> {
    let func = &cranelift_reader::parse_functions(dump).unwrap()[0];
    let mut facts = Facts::new();
    for line in dump.lines().filter_map(|line| line.trim().strip_prefix("; fact: ")) {
        facts.parse_line(line, func).unwrap();
    }
    let mut text = facts.to_string();
    // Highest first, so that `region1` does not match in `region10`.
    for (region, data) in func.dfg.alias_regions.iter().collect::<Vec<_>>().into_iter().rev() {
        text = text.replace(&region.to_string(), data.description.split('(').next().unwrap());
    }
    text.lines().map(str::to_owned).collect()
}

fn facts_of(config: &Config, wat: &str) -> Option<Vec<String>> {
    dumped_facts(config, |engine| drop(engine.precompile_module(wat.as_bytes()).unwrap()))
}

fn kernel_facts(mode: Mode, memories: &str) -> Vec<String> {
    facts_of(&mode.config(), &kernels(memories)).unwrap()
}

/// Asserts one fact for each pattern, in order. In a pattern, `*` stands for any text.
#[track_caller]
fn expect(facts: &[String], patterns: &[&str]) {
    let matches = |(fact, pattern): (&String, &&str)| {
        let after = |rest: &str, part| Some(rest.split_once(part)?.1.to_owned());
        let rest = pattern.split('*').try_fold(fact.clone(), |rest, part| after(&rest, part));
        rest.is_some_and(|rest| rest.is_empty() || pattern.ends_with('*'))
    };
    let all_match = facts.len() == patterns.len() && facts.iter().zip(patterns).all(matches);
    assert!(all_match, "{facts:#?} is not {patterns:#?}");
}

const SHARED: [&str; 3] =
    ["shared VMMemoryDefinition+0x0", "shared VMMemoryDefinition+0x8", "shared PublicMemory"];

#[test]
fn each_bounds_mode_has_its_guard_and_its_spectre_rule() {
    let facts = |bounds| kernel_facts(Mode { bounds, ..Mode::default() }, "(memory $m 1)");
    let extent = "extent DefinedMemory param0->*:VMMemoryDefinition+0x0 param0->*+0x8 sandbox";
    expect(&facts(Bounds::Guard), &[&format!("{extent} 33554432")]);
    expect(&facts(Bounds::Explicit), &[&format!("{extent} 0")]);
    expect(&facts(Bounds::Nosignals), &[&format!("{extent} 33554432"), "drop-spectre-guards"]);

    let mut config = Mode::default().config();
    config.guard_before_linear_memory(false);
    expect(&facts_of(&config, &kernels(ONE_PAGE)).unwrap(), &["extent * sandbox 0"]);
}

#[test]
fn extents_follow_the_memory() {
    let facts = |memories| kernel_facts(Mode::default(), memories);
    expect(&facts("(memory $m 2 2)"), &["extent * 131072 sandbox *"]);
    let imported = "extent PublicMemory param0->*->0:* param0->*->8:*";
    expect(&facts(r#"(memory $m (import "a" "b") 1)"#), &[imported]);
}

#[test]
fn a_shared_memory_spoils_only_its_own_region() {
    let facts = |memories| kernel_facts(Mode::default(), memories);
    let public = r#"(memory $dst (export "a") 1) (memory $src (export "b") 1 1 shared)"#;
    expect(&facts(public), &SHARED);
    let private = r#"(memory $dst 1) (memory $src (export "b") 1 1 shared)"#;
    expect(&facts(private), &[&["extent DefinedMemory *"], &SHARED[..]].concat());
}

#[test]
fn interrupts_are_named() {
    let facts = kernel_facts(Mode { fuel: Some(0), epoch: true, ..Mode::default() }, ONE_PAGE);
    expect(&facts, &["extent *", "shared EpochCounter*", "fuel-check fn0", "poll fn1"]);
}

#[test]
fn the_gc_heap_is_left_alone() {
    let wat = "(module (type $words (array (mut i32)))
      (func (export \"f\") (param $array (ref $words)) (param $n i32)
        (loop $next
          (array.set $words (local.get $array) (local.get $n) (local.get $n))
          (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))))";
    expect(&facts_of(&Mode::default().config(), wat).unwrap(), &["shared GcHeap"]);
}

#[test]
fn code_inlined_from_another_module_may_use_a_shared_memory() {
    let wat = r#"(component
      (core module $a (memory (export "m") 1 1 shared)
        (func (export "peek") (result i32) (i32.load (i32.const 0))))
      (core module $b (import "a" "peek" (func $peek (result i32))) (memory (export "m") 1)
        (func (export "f") (loop $again (i32.store (i32.const 0) (call $peek)) (br $again))))
      (core instance $a (instantiate $a))
      (core instance (instantiate $b (with "a" (instance $a)))))"#;
    let mut config = Mode::default().config();
    config.compiler_inlining(Inlining::Yes);
    let compile = |engine: &Engine| drop(wasmtime::component::Component::new(engine, wat).unwrap());
    expect(&dumped_facts(&config, compile).unwrap(), &SHARED);
}

#[test]
fn some_engine_settings_keep_looplift_out() {
    let offered = |body: &str, configure: fn(&mut Config) -> &mut Config| {
        let wat = format!("(module (memory 1) (func (loop {body} (br 0))))");
        facts_of(configure(&mut Mode::default().config()), &wat).is_some()
    };
    let floats = "(f32.store (i32.const 0) (f32.sqrt (f32.load (i32.const 0))))";
    assert!(offered(floats, |config| config));
    assert!(!offered(floats, |config| config.cranelift_nan_canonicalization(true)));
    assert!(offered("", |config| config.cranelift_nan_canonicalization(true)));
    assert!(!offered("", |config| config.cranelift_opt_level(OptLevel::None)));
    assert!(!offered("", |config| config.debug_info(true)));
    assert!(!offered("", |config| config.target("pulley64").unwrap()));
}

#[test]
fn settings_are_in_the_cache_key_but_any_engine_loads_the_code() {
    let config = Mode::default().config();
    let key = |engine: &Engine| {
        let mut hasher = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut hasher);
        hasher.finish()
    };
    let (stock, optimizing) = (engine(&config, None).unwrap(), optimizing_engine(&config, ""));
    assert_eq!(key(&optimizing), key(&optimizing_engine(&config, "")));
    assert_ne!(key(&optimizing), key(&stock));
    assert_ne!(key(&optimizing), key(&optimizing_engine(&config, "level=cheap")));

    let serialized = optimizing.precompile_module(kernels(ONE_PAGE).as_bytes()).unwrap();
    // SAFETY: Wasmtime has just produced these bytes.
    let module = unsafe { Module::deserialize(&stock, serialized) }.unwrap();
    let mut machine = Machine::instantiate(&module);
    assert_eq!(machine.call("fill", &[0, 0, 400]), Ok(0));
    assert_eq!(machine.call("sum", &[0, 0, 100]), Ok(100 * 0x0707_0707));
}
