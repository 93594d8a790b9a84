//! Runs looplift on Wasmtime's functions, with the facts that Wasmtime guarantees.
//!
//! The patched back end calls [`plugin`] for each engine, so an application needs no code of its
//! own. One that wants statistics gives an [`Adapter`] to the hook crate's `with_plugin`.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod facts;
mod output;
mod settings;
mod statistics;

pub use looplift_wasmtime_hook::{Body, LoadChain, Memory, Plugin};
pub use settings::{Request, Settings};
pub use statistics::Statistics;

use cranelift_codegen::settings::OptLevel;
use looplift::{Facts, Optimizer, Report};
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

/// The plug-in that the `LOOPLIFT*` environment variables ask for.
pub fn plugin() -> Result<Option<Arc<dyn Plugin>>, String> {
    let settings = Request::from_env().resolve().map_err(|error| format!("looplift: {error}"))?;
    Ok(settings.map(|settings| Arc::new(Adapter::new(settings)) as Arc<dyn Plugin>))
}

/// looplift, for one engine.
pub struct Adapter {
    settings: Settings,
    /// Optimizers between functions. There are as many as threads have compiled at once.
    idle: Mutex<Vec<Optimizer>>,
    statistics: Option<Mutex<Statistics>>,
}

impl Adapter {
    /// An adapter that keeps no statistics.
    pub fn new(settings: Settings) -> Self {
        Adapter { settings, idle: Mutex::default(), statistics: None }
    }

    /// An adapter that counts and times its work.
    pub fn with_statistics(settings: Settings) -> Self {
        Adapter { statistics: Some(Mutex::default()), ..Adapter::new(settings) }
    }

    /// The statistics since the last call.
    pub fn take_statistics(&self) -> Statistics {
        self.statistics.as_ref().map(|all| std::mem::take(&mut *lock(all))).unwrap_or_default()
    }

    fn run(&self, body: &mut Body<'_>, facts: &Facts) -> Report {
        let _blame = NameOnPanic(body.symbol);
        let mut idle = lock(&self.idle);
        let mut optimizer = idle
            .pop()
            .unwrap_or_else(|| Optimizer::with_options(body.isa, self.settings.options.clone()));
        // The limit counts the rewrites of one optimizer, so under a limit threads take turns.
        let turn = self.settings.limited.then_some(idle);
        let report = optimizer.run_with(body.func, facts);
        turn.unwrap_or_else(|| lock(&self.idle)).push(optimizer);
        report
    }
}

impl Plugin for Adapter {
    fn optimize(&self, mut body: Body<'_>) {
        let start = Instant::now();
        if must_stay(&body) {
            return;
        }
        let facts = facts::gather(&body);
        let dump = self.settings.dump.as_deref().filter(|_| output::has_loop(body.func));
        if let Some(directory) = dump {
            output::dump(directory, "before", &body, &facts);
        }
        let report = self.run(&mut body, &facts);
        if let Some(statistics) = &self.statistics {
            let elapsed = start.elapsed();
            lock(statistics).add(&report, elapsed);
        }
        if let Some(directory) = dump {
            output::dump(directory, "after", &body, &facts);
        }
        if let Some(format) = self.settings.remarks {
            output::print_remarks(format, body.symbol, &report);
        }
    }

    fn cache_key(&self) -> &'static str {
        // Wasmtime wants a static name. Interning bounds the leak by the distinct settings.
        static KEYS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let key = format!("looplift {} {:?}", env!("CARGO_PKG_VERSION"), self.settings.options);
        let mut keys = lock(&KEYS);
        let key = keys.get(key.as_str()).copied().unwrap_or_else(|| key.leak());
        keys.insert(key);
        key
    }
}

/// Whether the engine's settings ask for something that a rewritten loop could spoil.
fn must_stay(body: &Body<'_>) -> bool {
    let (flags, dfg) = (body.isa.flags(), &body.func.dfg);
    let has_floats = || dfg.values().any(|value| dfg.value_type(value).lane_type().is_float());
    flags.opt_level() == OptLevel::None
        // A debugger expects to see each iteration and each local.
        || body.tunables.debug_native
        || body.tunables.debug_guest
        // Pulley's lowering recognizes bounds checks only in the shape that Wasmtime emits.
        || wasmtime_environ::TripleExt::is_pulley(body.isa.triple())
        // Canonicalization runs later, and looplift may choose any NaN payload before then.
        || (flags.enable_nan_canonicalization() && has_floats())
}

/// Every value behind these locks is whole at all times, so a panic elsewhere does not matter.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Adds the function's name to a panic, which would otherwise not say what to dump.
struct NameOnPanic<'a>(&'a str);

impl Drop for NameOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            output::to_stderr(&format!("looplift: panicked in {:?}\n", self.0));
        }
    }
}
