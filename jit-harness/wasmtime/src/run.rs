//! `run`: one WASI command, on the terminal.

use crate::compiler::{Compiler, Input, about};
use crate::options::Options;
use crate::output::note;
use crate::profile::GuardTracer;
use crate::watchdog;
use anyhow::Result;
use looplift_wasmtime_adapter::Settings;
use looplift_wasmtime_host::{Artifact, Ending, Mode, Outcome, Program, engine};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use wasmtime::ProfilingStrategy;

/// What `wasmtime run` exits with on a trap: the status of an abort.
const TRAP_STATUS: u8 = 134;

/// How long after its deadline a program may stay in a host call, where it cannot trap.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "run")]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Name the compiled functions for `perf`, in /tmp/perf-PID.map
    #[arg(long, value_parser = ["perfmap"])]
    profile: Option<String>,
    /// Trap when the program has run this long. It implies --epoch
    #[arg(long, value_name = "SECONDS", value_parser = watchdog::seconds)]
    timeout: Option<Duration>,
    /// The module or component (.wasm or .wat; for `run`, also a trusted .cwasm), then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "MODULE")]
    command: Vec<String>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let (compiler, input) = (args.compiler()?, Input::read(args.path())?);
    let tracing = compiler.settings.clone().filter(Settings::traces_guards);
    let tracer = tracing.map(GuardTracer::new).map(Arc::new);
    let program = load(&compiler, &input, tracer.clone());
    let program = about(input.path, program.and_then(|code| Program::new(code, compiler.mode)))?;
    let outcome = args.execute(&program, false)?;
    for guard in tracer.iter().flat_map(|tracer| tracer.decisions().guards) {
        let place = guard.offset.map_or_else(String::new, |offset| format!(" at {offset:#x}"));
        note(format_args!("guard: {}{place}: {guard}", guard.function.escape_debug()));
    }
    Ok(args.finish(&outcome))
}

fn load(
    compiler: &Compiler,
    input: &Input<'_>,
    tracer: Option<Arc<GuardTracer>>,
) -> Result<Artifact> {
    if input.path.extension().is_some_and(|extension| extension == "cwasm") {
        // SAFETY: by naming a `.cwasm` the user vouches for it, as for any program that they run.
        // The contents do not decide, or an untrusted `.wasm` could hold machine code.
        return unsafe { Artifact::deserialize(&engine(&compiler.config, None)?, &input.bytes) };
    }
    Ok(match tracer {
        Some(tracer) => compiler.build(input, Some(tracer))?.0,
        None => compiler.compile(input)?.0,
    })
}

impl Args {
    pub fn path(&self) -> &Path {
        Path::new(&self.command[0])
    }

    pub fn compiler(&self) -> Result<Compiler> {
        let mode = self.options.mode;
        let mode = Mode { epoch: mode.epoch || self.timeout.is_some(), ..mode };
        let mut compiler = Compiler::new(mode, self.options.traceable_settings()?);
        if self.profile.is_some() {
            compiler.config.profiler(ProfilingStrategy::PerfMap);
        }
        Ok(compiler)
    }

    /// Runs the program on the terminal, or with its output dropped if `silent`.
    pub fn execute(&self, program: &Program, silent: bool) -> Result<Outcome> {
        let mut invocation = self.options.invocation(self.path());
        invocation.args.extend_from_slice(&self.command[1..]);
        invocation.silent = silent;
        invocation.deadline = self.timeout.map(|timeout| Instant::now() + timeout);

        let (_running, ended) = channel::<()>();
        if let Some(timeout) = self.timeout {
            let (engine, path) = (program.artifact().engine().clone(), self.path().to_owned());
            std::thread::spawn(move || {
                let outlasts = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
                if outlasts(timeout) {
                    engine.increment_epoch();
                }
                if outlasts(GRACE) {
                    note(format_args!("error: {}: timed out without a poll", path.display()));
                    std::process::exit(TRAP_STATUS.into());
                }
            });
        }
        about(self.path(), program.run(&invocation))
    }

    /// Says how the run ended, and gives the status to exit with.
    pub fn finish(&self, outcome: &Outcome) -> ExitCode {
        if let Some(time) = outcome.bench_time {
            note(format_args!("bench-ms: {:.3}", time.as_secs_f64() * 1e3));
        }
        if let Some(fuel) = outcome.fuel_left {
            note(format_args!("fuel-left: {fuel}"));
        }
        ExitCode::from(match &outcome.ending {
            &Ending::Exit(status) => u8::try_from(status).unwrap_or(1),
            trap => {
                note(format_args!("error: {}: {trap}", self.path().display()));
                TRAP_STATUS
            }
        })
    }
}
