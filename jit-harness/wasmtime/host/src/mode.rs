//! The ways to configure Wasmtime that change the loops it emits.

use anyhow::Result;
use looplift_wasmtime_hook::{Plugin, with_plugin};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;
use wasmtime::{Config, Engine, Store};

/// How often the epoch advances under `--epoch`: a usual time slice.
const EPOCH_PERIOD: Duration = Duration::from_millis(10);

/// How memory accesses are checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Bounds {
    /// Guard pages: Wasmtime's default.
    #[default]
    Guard,
    /// No reservation and no guard pages: a compare and a Spectre guard for each access.
    Explicit,
    /// No signal handlers: a compare and a branch for each access.
    Nosignals,
}

impl Bounds {
    /// Every mode.
    pub const ALL: [Bounds; 3] = [Bounds::Guard, Bounds::Explicit, Bounds::Nosignals];
}

/// The checks that Wasmtime puts in loops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::Args)]
pub struct Mode {
    /// How memory accesses are checked
    #[arg(long, value_enum, default_value_t)]
    pub bounds: Bounds,
    /// Meter execution, and trap after N units of fuel
    #[arg(long, value_name = "N")]
    pub fuel: Option<u64>,
    /// Poll for epochs, which advance every 10 ms; the program continues each time
    #[arg(long)]
    pub epoch: bool,
    /// Give every NaN that an operation makes the same bits, as deterministic hosts do
    #[arg(long)]
    pub canonical_nans: bool,
}

impl Mode {
    /// Wasmtime's defaults, with shared memories allowed and this mode's checks.
    pub fn config(&self) -> Config {
        let mut config = Config::new();
        config.shared_memory(true).wasm_exceptions(true).wasm_function_references(true);
        config.wasm_gc(true).consume_fuel(self.fuel.is_some()).epoch_interruption(self.epoch);
        config.cranelift_nan_canonicalization(self.canonical_nans);
        match self.bounds {
            Bounds::Guard => &mut config,
            Bounds::Explicit => config.memory_reservation(0).memory_guard_size(0),
            Bounds::Nosignals => config.signals_based_traps(false),
        };
        config
    }

    /// Gives a store its fuel and its epoch deadline.
    pub(crate) fn prepare<T>(&self, store: &mut Store<T>) {
        if let Some(fuel) = self.fuel {
            store.set_fuel(fuel).expect("the engine was made from this mode");
        }
        if self.epoch {
            store.set_epoch_deadline(1);
            store.epoch_deadline_callback(|_| Ok(wasmtime::UpdateDeadline::Continue(1)));
        }
    }

    /// Advances the epoch, if this mode polls it, for as long as `engine` lives.
    pub(crate) fn start_clock(&self, engine: &Engine) {
        if self.epoch {
            let engine = engine.weak();
            std::thread::spawn(move || {
                while engine.upgrade().map(|engine| engine.increment_epoch()).is_some() {
                    std::thread::sleep(EPOCH_PERIOD);
                }
            });
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bounds = format!("{:?}", self.bounds).to_lowercase();
        let fuel = if self.fuel.is_some() { ", fuel" } else { "" };
        let epoch = if self.epoch { ", epoch" } else { "" };
        let nans = if self.canonical_nans { ", canonical NaNs" } else { "" };
        write!(f, "{bounds}{fuel}{epoch}{nans}")
    }
}

/// An engine that compiles through `plugin`, or stock Wasmtime if there is none.
pub fn engine(config: &Config, plugin: Option<Arc<dyn Plugin>>) -> Result<Engine> {
    Ok(with_plugin(plugin, || Engine::new(config))?)
}
