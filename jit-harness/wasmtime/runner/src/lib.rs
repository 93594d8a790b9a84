//! Runs looplift inside a WebAssembly runtime: settings, remarks, dumps and profiles.
//!
//! Nothing here is particular to one runtime. A plug-in gathers the facts about each function, and
//! hands them to its engine's [`Runner`].
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod graph;
mod output;
mod profile;
mod settings;
mod statistics;

pub use graph::on_cycle;
pub use output::to_stderr;
pub use profile::{LoopProfile, Profile};
pub use settings::{Request, Settings};
pub use statistics::Statistics;

use looplift::cranelift_codegen::ir::{FuncRef, Function};
use looplift::cranelift_codegen::isa::TargetIsa;
use looplift::{Facts, Optimizer, Report};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// looplift, for one engine. Several threads may use it at once.
pub struct Runner {
    settings: Settings,
    /// Optimizers between functions. There are as many as threads have compiled at once.
    idle: Mutex<Vec<Optimizer>>,
    statistics: Option<Mutex<Statistics>>,
    clock: fn() -> Duration,
}

impl Runner {
    /// A runner that keeps no statistics.
    pub fn new(settings: Settings) -> Self {
        Runner { settings, idle: Mutex::default(), statistics: None, clock: wall_time }
    }

    /// A runner that counts and times its work.
    pub fn with_statistics(settings: Settings) -> Self {
        Runner { statistics: Some(Mutex::default()), ..Runner::new(settings) }
    }

    /// Times its work by `clock`, such as a thread's CPU time, and not by the wall clock.
    pub fn timed_by(self, clock: fn() -> Duration) -> Self {
        Runner { clock, ..self }
    }

    /// The time by its clock.
    pub fn now(&self) -> Duration {
        (self.clock)()
    }

    /// What it was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The statistics since the last call.
    pub fn take_statistics(&self) -> Statistics {
        self.statistics.as_ref().map(|all| std::mem::take(&mut *lock(all))).unwrap_or_default()
    }

    /// Inlines the small callees of `func`'s loops, as [`Optimizer::inline`] does.
    pub fn inline<'a>(
        &self,
        func: &mut Function,
        isa: &dyn TargetIsa,
        facts: &Facts,
        bodies: impl Fn(&Function, FuncRef) -> Option<&'a Function>,
    ) -> Report {
        self.with_optimizer(isa, |optimizer| optimizer.inline(func, facts, bodies))
    }

    /// Optimizes the function named `symbol`, and writes the remarks and dumps that were asked
    /// for. `inlined` is what [`Runner::inline`] gave, or empty. `start` is what [`Runner::now`] gave
    /// before the plug-in gathered `facts`.
    pub fn optimize(
        &self,
        func: &mut Function,
        symbol: &str,
        isa: &dyn TargetIsa,
        facts: &Facts,
        inlined: Report,
        start: Duration,
    ) -> Report {
        let _blame = NameOnPanic(symbol);
        let facts = &*self.settings.permitted(facts);
        let dump = self.settings.dump.as_deref().filter(|_| output::has_loop(func));
        if let Some(directory) = dump {
            output::dump(directory, "before", func, symbol, facts);
        }
        let report = self.with_optimizer(isa, |it| it.run_with(func, facts)).after(inlined);
        if let Some(statistics) = &self.statistics {
            let elapsed = self.now() - start;
            lock(statistics).add(symbol, &report, elapsed);
        }
        if let Some(directory) = dump {
            output::dump(directory, "after", func, symbol, facts);
        }
        for (header, text) in report.nests() {
            output::to_stderr(&format!("{}, {header}\n{text}\n", symbol.escape_debug()));
        }
        if let Some(format) = self.settings.remarks {
            output::print_remarks(format, symbol, &report);
        }
        report
    }

    fn with_optimizer(
        &self,
        isa: &dyn TargetIsa,
        work: impl FnOnce(&mut Optimizer) -> Report,
    ) -> Report {
        let mut idle = lock(&self.idle);
        let mut optimizer = idle
            .pop()
            .unwrap_or_else(|| Optimizer::with_options(isa, self.settings.options.clone()));
        // The limit counts the rewrites of one optimizer, so under a limit threads take turns.
        let turn = self.settings.limited.then_some(idle);
        let report = work(&mut optimizer);
        turn.unwrap_or_else(|| lock(&self.idle)).push(optimizer);
        report
    }
}

fn wall_time() -> Duration {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed()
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
            to_stderr(&format!("looplift: panicked in {:?}\n", self.0));
        }
    }
}
