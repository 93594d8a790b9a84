//! Runs a WASI command.

use crate::{Artifact, Mode, cpu_time};
use anyhow::{Context, Result};
use rand::SeedableRng;
use rand::rngs::StdRng;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use wasmtime::component::{self, Component};
use wasmtime::{Caller, InstancePre, Linker, Module, Store, Trap, UpdateDeadline};
use wasmtime_wasi::p1::{self, WasiP1Ctx};
use wasmtime_wasi::p2::bindings::sync::CommandPre;
use wasmtime_wasi::p2::pipe::MemoryOutputPipe;
use wasmtime_wasi::{FsPerms, HostMonotonicClock, HostWallClock, I32Exit, WasiCtxBuilder};
use wasmtime_wasi::{WasiCtxView, WasiView, p2};

/// The most that is captured of one stream. A program that writes more is stopped.
const MAX_OUTPUT: usize = 1 << 30;

/// What a run is given.
#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// The program's name, then its arguments.
    pub args: Vec<String>,
    /// Directories to open: the host's path, and the name that the program sees.
    pub dirs: Vec<(PathBuf, String)>,
    /// Makes runs comparable: output is captured, input is empty, and clocks and random numbers
    /// give the same values each time.
    pub repeatable: bool,
    /// Drops the program's output, if it is not captured.
    pub silent: bool,
    /// The first poll for epochs after this time traps.
    pub deadline: Option<Instant>,
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// By returning or exiting, with this status.
    Exit(i32),
    /// By using up its fuel.
    OutOfFuel,
    /// By any other trap, or an error in a host call.
    Trap(String),
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ending::Exit(status) => write!(f, "exit status {status}"),
            Ending::OutOfFuel => write!(f, "{}", Trap::OutOfFuel),
            Ending::Trap(message) => f.write_str(message),
        }
    }
}

/// What a run did.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// How it ended.
    pub ending: Ending,
    /// Standard output and standard error, if the run was repeatable.
    pub output: [Vec<u8>; 2],
    /// The fuel left, if fuel was on.
    pub fuel_left: Option<u64>,
    /// The CPU time in `_start`, or in a component's `run`.
    pub run_time: Duration,
    /// The CPU time between `bench.start` and `bench.end`, if the program called them.
    pub bench_time: Option<Duration>,
}

impl Outcome {
    /// The first way in which this run differs from `expected`. Fuel counts if both had it.
    pub fn difference(&self, expected: &Outcome) -> Option<String> {
        if self.ending != expected.ending {
            return Some(format!("ended with {}, not {}", self.ending, expected.ending));
        }
        for (stream, name) in ["standard output", "standard error"].iter().enumerate() {
            let (found, wanted) = (&self.output[stream], &expected.output[stream]);
            if found != wanted {
                let same = found.iter().zip(wanted).take_while(|(a, b)| a == b).count();
                return Some(format!("{name} differs at byte {same}"));
            }
        }
        let (found, wanted) = self.fuel_left.zip(expected.fuel_left)?;
        (found != wanted).then(|| format!("left {found} fuel, not {wanted}"))
    }
}

struct State {
    wasi: WasiP1Ctx,
    bench_start: Option<Duration>,
    bench_time: Option<Duration>,
}

impl State {
    fn start(&mut self) {
        self.bench_start = Some(cpu_time());
    }

    fn end(&mut self) {
        if let Some(start) = self.bench_start.take() {
            *self.bench_time.get_or_insert_default() += cpu_time() - start;
        }
    }
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi.ctx()
    }
}

/// The functions of the import `bench`.
const TIMER: [(&str, Timer); 2] = [("start", State::start), ("end", State::end)];
type Timer = fn(&mut State);

/// An instance's entry point, which returns the exit status.
type Entry = Box<dyn FnOnce(&mut Store<State>) -> wasmtime::Result<i32>>;

enum Linked {
    Module(InstancePre<State>),
    Component(CommandPre<State>),
}

impl Linked {
    fn module(module: &Module) -> Result<Self> {
        let mut linker = Linker::new(module.engine());
        p1::add_to_linker_sync(&mut linker, |state: &mut State| &mut state.wasi)?;
        for (name, timer) in TIMER {
            let call = move |mut caller: Caller<'_, State>| timer(caller.data_mut());
            linker.func_wrap("bench", name, call)?;
        }
        Ok(Linked::Module(linker.instantiate_pre(module)?))
    }

    fn component(component: &Component) -> Result<Self> {
        let mut linker = component::Linker::new(component.engine());
        p2::add_to_linker_sync(&mut linker)?;
        let mut bench = linker.instance("bench")?;
        for (name, timer) in TIMER {
            bench.func_wrap(name, move |mut store, (): ()| {
                timer(store.data_mut());
                Ok(())
            })?;
        }
        Ok(Linked::Component(CommandPre::new(linker.instantiate_pre(component)?)?))
    }

    fn instantiate(&self, store: &mut Store<State>) -> wasmtime::Result<Entry> {
        Ok(match self {
            Linked::Module(module) => {
                let instance = module.instantiate(&mut *store)?;
                let start = instance.get_typed_func::<(), ()>(store, "_start")?;
                Box::new(move |store| start.call(store, ()).map(|()| 0))
            }
            Linked::Component(component) => {
                let command = component.instantiate(store)?;
                Box::new(move |store| Ok(command.wasi_cli_run().call_run(store)?.is_err().into()))
            }
        })
    }
}

/// A command that is linked to WASI and to `bench.start` and `bench.end`.
pub struct Program {
    artifact: Artifact,
    linked: Linked,
    mode: Mode,
}

impl Program {
    /// Links `artifact`, whose engine must have been configured by `mode`.
    pub fn new(artifact: Artifact, mode: Mode) -> Result<Self> {
        let linked = match &artifact {
            Artifact::Module(module) => Linked::module(module)?,
            Artifact::Component(component) => Linked::component(component)?,
        };
        mode.start_clock(artifact.engine());
        Ok(Program { artifact, linked, mode })
    }

    /// Its code.
    pub fn artifact(&self) -> &Artifact {
        &self.artifact
    }

    /// Runs it in a fresh instance.
    pub fn run(&self, invocation: &Invocation) -> Result<Outcome> {
        let pipes = [(); 2].map(|()| MemoryOutputPipe::new(MAX_OUTPUT));
        let state = State { wasi: wasi(invocation, &pipes)?, bench_start: None, bench_time: None };
        let mut store = Store::new(self.artifact.engine(), state);
        self.mode.prepare(&mut store);
        if let Some(deadline) = invocation.deadline {
            store.epoch_deadline_callback(move |_| match Instant::now() < deadline {
                true => Ok(UpdateDeadline::Continue(1)),
                false => Ok(UpdateDeadline::Interrupt),
            });
        }

        let mut run_time = Duration::ZERO;
        let result = match self.linked.instantiate(&mut store) {
            Ok(entry) => {
                let start = cpu_time();
                let result = entry(&mut store);
                run_time = cpu_time() - start;
                result
            }
            Err(error) if error.is::<Trap>() => Err(error),
            Err(error) => return Err(error.into()),
        };
        Ok(Outcome {
            ending: result.map_or_else(|error| ending(&error), Ending::Exit),
            output: pipes.map(|pipe| pipe.contents().into()),
            fuel_left: store.get_fuel().ok(),
            run_time,
            bench_time: store.data().bench_time,
        })
    }
}

fn ending(error: &wasmtime::Error) -> Ending {
    match (error.downcast_ref::<I32Exit>(), error.downcast_ref::<Trap>()) {
        (Some(exit), _) => Ending::Exit(exit.0),
        (_, Some(Trap::OutOfFuel)) => Ending::OutOfFuel,
        _ => Ending::Trap(error.root_cause().to_string()),
    }
}

fn wasi(invocation: &Invocation, [stdout, stderr]: &[MemoryOutputPipe; 2]) -> Result<WasiP1Ctx> {
    let mut wasi = WasiCtxBuilder::new();
    wasi.args(&invocation.args).allow_blocking_current_thread(true);
    for (host, guest) in &invocation.dirs {
        wasi.preopened_dir(host, guest, FsPerms::ReadWrite)
            .map_err(anyhow::Error::from)
            .with_context(|| format!("cannot open the directory {}", host.display()))?;
    }
    if invocation.repeatable {
        wasi.stdout(stdout.clone()).stderr(stderr.clone());
        wasi.wall_clock(SteppingClock::default()).monotonic_clock(SteppingClock::default());
        wasi.secure_random(StdRng::seed_from_u64(0));
        wasi.insecure_random(StdRng::seed_from_u64(1)).insecure_random_seed(0);
    } else if invocation.silent {
        wasi.inherit_stdin();
    } else {
        wasi.inherit_stdio();
    }
    Ok(wasi.build_p1())
}

/// Advances a millisecond each time it is read, so that a program may print its own timings.
#[derive(Default)]
struct SteppingClock(AtomicU64);

impl HostMonotonicClock for SteppingClock {
    fn resolution(&self) -> u64 {
        1_000_000
    }

    fn now(&self) -> u64 {
        (self.0.fetch_add(1, Ordering::Relaxed) + 1) * HostMonotonicClock::resolution(self)
    }
}

impl HostWallClock for SteppingClock {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(HostMonotonicClock::resolution(self))
    }

    fn now(&self) -> Duration {
        Duration::from_nanos(HostMonotonicClock::now(self))
    }
}
