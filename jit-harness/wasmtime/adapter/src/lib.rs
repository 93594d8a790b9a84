//! Runs looplift on Wasmtime's functions, with the facts that Wasmtime guarantees.
//!
//! The patched back end calls [`plugin`] for each engine, so an application needs no code of its
//! own. One that wants statistics gives an [`Adapter`] to the hook crate's `with_plugin`.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod callees;
mod facts;
mod survey;

pub use looplift_runner::{LoopProfile, Profile, Request, Settings, Statistics};
pub use looplift_wasmtime_hook::{
    Body, Contents, GcHeap, Installed, LoadChain, Memory, Notes, Plugin, Regions, Survey,
};

use callees::Callees;
use looplift::cranelift_codegen::ir::{ExternalName, FuncRef, Function, Inst, InstructionData};
use looplift::cranelift_codegen::settings::OptLevel;
use looplift::{Facts, Report};
use looplift_runner::{Runner, to_stderr};
use looplift_wasmtime_hook::wasmtime_environ::TripleExt;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError};
use std::time::Duration;

/// The plug-in that the `LOOPLIFT*` environment variables ask for.
pub fn plugin() -> Result<Option<Arc<dyn Plugin>>, String> {
    let settings = Request::from_env().resolve().map_err(|error| format!("looplift: {error}"))?;
    if settings.as_ref().is_some_and(Settings::traces_guards) {
        return Err("looplift: `trace-guards` works only in `looplift-wasmtime run`".to_owned());
    }
    Ok(settings.map(|settings| Arc::new(Adapter::new(settings)) as Arc<dyn Plugin>))
}

/// looplift, for one engine.
pub struct Adapter {
    runner: Runner,
    cache_key: OnceLock<&'static str>,
}

impl Adapter {
    /// An adapter that keeps no statistics.
    pub fn new(settings: Settings) -> Self {
        Adapter { runner: Runner::new(settings), cache_key: OnceLock::new() }
    }

    /// An adapter that counts and times its work.
    pub fn with_statistics(settings: Settings) -> Self {
        Adapter { runner: Runner::with_statistics(settings), cache_key: OnceLock::new() }
    }

    /// Times its work by `clock`, such as a thread's CPU time, and not by the wall clock.
    pub fn timed_by(self, clock: fn() -> Duration) -> Self {
        Adapter { runner: self.runner.timed_by(clock), ..self }
    }

    /// The statistics since the last call.
    pub fn take_statistics(&self) -> Statistics {
        self.runner.take_statistics()
    }

    /// Optimizes one function, unless it must stay as it is. Under `trace-guards`, the caller has
    /// to remove its [`guard_traces`].
    pub fn run(&self, body: &mut Body<'_>) -> Option<Report> {
        let start = self.runner.now();
        if must_stay(body) {
            return None;
        }
        let mut facts = self.facts(body)?;
        let mut inlined = Report::default();
        if !body.callees.is_empty() {
            let callees = Callees::of(body);
            inlined =
                self.runner.inline(body.func, body.isa, &facts, |from, to| callees.get(from, to));
            facts = self.facts(body)?;
        }
        Some(self.runner.optimize(body.func, body.symbol, body.isa, &facts, inlined, start))
    }

    fn facts(&self, body: &Body<'_>) -> Option<Facts> {
        let mut facts = facts::gather(body).inspect_err(|why| refuse(body.symbol, why)).ok()?;
        if let Some(profile) = self.runner.settings().profile() {
            profile.add_hints(body.func, &mut facts);
        }
        Some(facts)
    }
}

impl Plugin for Adapter {
    fn survey(&self, wasm: &[u8], offset: u64) -> Result<Survey, String> {
        let survey = survey::Survey::of(wasm, offset);
        // A component's adapter modules depend on the engine, and a host may have small modules
        // of its own. With no loop they have no use for a profile.
        if let Some(profile) = self.runner.settings().profile().filter(|_| survey.has_loop) {
            profile.check_module(wasm, offset).map_err(|error| format!("looplift: {error}"))?;
        }
        Ok(Arc::new(survey))
    }

    fn callees(&self, survey: &Survey, function: u32) -> Vec<(u32, Range<usize>)> {
        let survey = survey.downcast_ref::<survey::Survey>();
        let wanted = survey.filter(|_| self.runner.settings().inlines());
        wanted.map_or_else(Vec::new, |survey| survey.small_callees(function))
    }

    fn optimize(&self, mut body: Body<'_>) {
        self.run(&mut body);
        if self.runner.settings().traces_guards() {
            for (call, _) in guard_traces(body.func) {
                body.func.layout.remove_inst(call);
            }
        }
    }

    fn cache_key(&self) -> &'static str {
        // Wasmtime wants a static name. Interning bounds the leak by the distinct settings.
        static KEYS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        self.cache_key.get_or_init(|| {
            let key = self.runner.settings().cache_key();
            let mut keys = KEYS.lock().unwrap_or_else(PoisonError::into_inner);
            let key = keys.get(key.as_str()).copied().unwrap_or_else(|| key.leak());
            keys.insert(key);
            key
        })
    }
}

/// The calls of `%looplift_guard`, which Wasmtime cannot link, and each one's callee.
pub fn guard_traces(func: &Function) -> Vec<(Inst, FuncRef)> {
    let name = ExternalName::testcase("looplift_guard");
    let insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
    let trace = |inst| match func.dfg.insts[inst] {
        InstructionData::Call { func_ref, .. } if func.dfg.ext_funcs[func_ref].name == name => {
            Some((inst, func_ref))
        }
        _ => None,
    };
    insts.filter_map(trace).collect()
}

/// Whether the engine's settings ask for something that a rewritten loop could spoil.
fn must_stay(body: &Body<'_>) -> bool {
    body.isa.flags().opt_level() == OptLevel::None
        // A debugger expects to see each iteration and each local.
        || body.tunables.debug_native
        || body.tunables.debug_guest
        // Pulley's lowering recognizes bounds checks only in the shape that Wasmtime emits.
        || body.isa.triple().is_pulley()
}

/// Says, once for the process, that a function is compiled as stock Wasmtime would compile it.
fn refuse(symbol: &str, why: &str) {
    static SAID: Once = Once::new();
    SAID.call_once(|| to_stderr(&format!("looplift: not run on {symbol:?} and its like: {why}\n")));
}
