//! `run`: one WASI command, on the terminal.

use crate::compiler::{Compiler, Input, about};
use crate::options::Options;
use crate::tell;
use anyhow::Result;
use looplift_wasmtime_host::Ending;
use std::path::Path;
use std::process::ExitCode;
use wasmtime::ProfilingStrategy;

/// What `wasmtime run` exits with on a trap: the status of an abort.
const TRAP_STATUS: u8 = 134;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Name the compiled functions for `perf`, in /tmp/perf-PID.map
    #[arg(long, value_parser = ["perfmap"])]
    profile: Option<String>,
    /// The module (.wasm or .wat), then its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "MODULE")]
    command: Vec<String>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let path = Path::new(&args.command[0]);
    let mut compiler = Compiler::new(args.options.mode, args.options.settings()?);
    if args.profile.is_some() {
        compiler.config.profiler(ProfilingStrategy::PerfMap);
    }
    let mut invocation = args.options.invocation(path);
    invocation.args.extend_from_slice(&args.command[1..]);
    let program = compiler.program(&Input::read(path)?);
    let outcome = about(path, program.and_then(|(program, _)| program.run(&invocation)))?;

    if let Some(time) = outcome.bench_time {
        tell(format_args!("bench-ms: {:.3}", time.as_secs_f64() * 1e3));
    }
    if let Some(fuel) = outcome.fuel_left {
        tell(format_args!("fuel-left: {fuel}"));
    }
    Ok(ExitCode::from(match outcome.ending {
        Ending::Exit(status) => u8::try_from(status).unwrap_or(1),
        trap => {
            tell(format_args!("error: {}: {trap}", path.display()));
            TRAP_STATUS
        }
    }))
}
