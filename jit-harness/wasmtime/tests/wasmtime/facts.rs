//! What the adapter tells looplift, read back from its dumps, and what it tells Wasmtime's cache.

use crate::machine::*;
use looplift_wasmtime_adapter::Request;
use looplift_wasmtime_host::{Bounds, Mode, engine};
use std::hash::{DefaultHasher, Hash, Hasher};
use wasmtime::{Config, Engine, Inlining, Module, OptLevel};

/// The dump of each function that has a loop, before looplift and in order.
pub fn dumps(config: &Config, compile: impl Fn(&Engine)) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let request = Request { dump: Some(directory.path().to_owned()), ..Request::default() };
    compile(&engine_with(config, &adapter(&request)));
    let mut paths: Vec<_> =
        directory.path().read_dir().unwrap().map(|e| e.unwrap().path()).collect();
    paths.retain(|path| path.to_string_lossy().ends_with(".before.clif"));
    paths.sort();
    paths.iter().map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

pub fn fact_lines(dump: &str) -> impl Iterator<Item = &str> {
    dump.lines().filter_map(|line| line.trim().strip_prefix("; fact: "))
}

/// The facts of the first function that `compile` dumps, but for those that every function has.
fn dumped_facts(config: &Config, compile: impl Fn(&Engine)) -> Option<Vec<String>> {
    let dump = dumps(config, compile).into_iter().next()?;
    #[cfg(feature = "locked-version")]
    {
        let func = &cranelift_reader::parse_functions(&dump).unwrap()[0];
        fact_lines(&dump)
            .for_each(|line| _ = looplift::Facts::new().parse_line(line, func).unwrap());
    }
    let facts =
        fact_lines(&dump).filter(|it| !it.contains("module-share") && !it.contains("recurse"));
    let describe = |word: &str| match word.split_once("region") {
        Some((start, number)) => format!("{start}{}", description(&dump, number)),
        None => word.to_owned(),
    };
    let words = |fact: &str| {
        fact.split(' ')
            .map(|it| it.split("->").map(describe).collect::<Vec<_>>().join("->"))
            .collect::<Vec<_>>()
    };
    Some(facts.map(|fact| words(fact).join(" ")).collect())
}

/// How a dump describes the region with this number. From Wasmtime 49 on, that is empty.
fn description<'a>(dump: &'a str, number: &str) -> &'a str {
    let declaration = dump.split_once(&format!("region{number} = ")).unwrap().1;
    declaration.split(['"', '(']).nth(1).unwrap()
}

fn facts_of(config: &Config, wat: &str) -> Option<Vec<String>> {
    dumped_facts(config, |engine| drop(engine.precompile_module(wat.as_bytes()).unwrap()))
}

fn kernel_facts(mode: Mode, memories: &str) -> Vec<String> {
    facts_of(&mode.config(), &kernels(memories)).unwrap()
}

/// Asserts one fact for each pattern, in order. In a pattern, `*` stands for any text. Where regions
/// have no descriptions, those in the patterns are left out.
#[track_caller]
fn expect(facts: &[String], patterns: &[&str]) {
    let names = [
        "VMMemoryDefinition+0x0",
        "VMMemoryDefinition+0x8",
        "+0x8",
        "PublicMemory",
        "DefinedMemory",
        "EpochCounter",
    ];
    let described = facts.iter().any(|fact| fact.contains(char::is_uppercase));
    let erase = |pattern: &&str| {
        let names = names.iter().filter(|_| !described);
        names.fold(pattern.to_string(), |pattern, name| pattern.replace(name, ""))
    };
    let patterns = &patterns.iter().map(erase).collect::<Vec<_>>();
    let matches = |(fact, pattern): (&String, &String)| {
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
    let facts = dumped_facts(&config, compile).unwrap();
    if facts[0].starts_with("extent") {
        // This Wasmtime tells the two memories apart.
        expect(&facts, &["extent *", "shared *", "shared *", "shared *"]);
    } else {
        expect(&facts, &SHARED);
    }
}

#[test]
fn some_engine_settings_keep_looplift_out() {
    let offered = |configure: fn(&mut Config) -> &mut Config| {
        let wat = "(module (func (loop (br 0))))";
        facts_of(configure(&mut Mode::default().config()), wat).is_some()
    };
    assert!(offered(|config| config));
    assert!(!offered(|config| config.cranelift_opt_level(OptLevel::None)));
    assert!(!offered(|config| config.debug_info(true)));
    assert!(!offered(|config| config.target("pulley64").unwrap()));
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
