//! `looplift-wasmtime`: runs, checks and times WebAssembly with and without looplift.

mod bench;
mod check;
mod compile;
mod compiler;
mod counters;
mod options;
#[path = "../../src/cli/output.rs"]
mod output;
mod profile;
mod run;
mod wast;
mod watchdog;

use clap::Parser;
use std::process::ExitCode;

const EXAMPLES: &str = "Examples:
  looplift-wasmtime run --dir . app.wasm input.txt
  looplift-wasmtime compile --remarks --dump clif app.wasm
  looplift-wasmtime profile -o app.profile app.wasm input.txt
  looplift-wasmtime compile --use-profile app.profile -o app.cwasm app.wasm
  looplift-wasmtime check app.wasm
  looplift-wasmtime bench --bounds=explicit --baseline-bounds=guard kernels/*.wasm
  looplift-wasmtime wast testsuite/*.wast

Exit status: 0 on success, 1 when a check finds a difference, 2 on bad usage or input.
`run` and `profile` exit as their program does, and with 134 on a trap.";

/// Wasmtime with looplift plugged in
#[derive(Parser)]
#[command(name = "looplift-wasmtime", version, after_help = EXAMPLES)]
enum Command {
    /// Run a WASI command
    Run(run::Args),
    /// Run a WASI command, and list its hottest loops with what looplift does to them
    Profile(profile::Args),
    /// Compile a module on one thread, and report time, size and loops changed
    Compile(compile::Args),
    /// Run specification scripts
    Wast(wast::Args),
    /// Compare WASI commands with stock Wasmtime in every bounds mode
    Check(check::Args),
    /// Time WASI commands against stock Wasmtime on one core, and compare their outputs
    Bench(bench::Args),
}

/// How a command went. A later variant outranks an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Success,
    BadInput,
    Difference,
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        ExitCode::from(match status {
            Status::Success => 0,
            Status::Difference => 1,
            Status::BadInput => 2,
        })
    }
}

/// Prints a line to standard output.
fn say(line: impl std::fmt::Display) -> anyhow::Result<()> {
    output::print(format_args!("{line}\n"))
}

/// An error and its causes on one line. The text parser's drawing of the source is left out.
fn one_line(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    let lines = text.lines().map(str::trim);
    let is_drawing = |line: &str| line.trim_start_matches(char::is_numeric).trim().starts_with('|');
    lines.filter(|line| !line.is_empty() && !is_drawing(line)).collect::<Vec<_>>().join(" ")
}

fn complain(error: &anyhow::Error) -> Status {
    output::note(format_args!("error: {}", one_line(error)));
    Status::BadInput
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(args) => run::main(&args),
        Command::Profile(args) => profile::main(&args),
        Command::Compile(args) => compile::main(&args).map(Into::into),
        Command::Wast(args) => wast::main(&args).map(Into::into),
        Command::Check(args) => check::main(&args).map(Into::into),
        Command::Bench(args) => bench::main(&args).map(Into::into),
    };
    result.unwrap_or_else(|error| complain(&error).into())
}
