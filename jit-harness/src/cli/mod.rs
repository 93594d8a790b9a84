//! The command line.

mod bench;
mod fuzz;
mod inspect;
mod opt;
pub mod output;
mod reduce;
mod run;

use crate::oracle::Failure;
use clap::Parser;
use clap::error::ErrorKind;
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  looplift bench --example             Optimize, check and time the bundled example
  looplift example > demo.clif         Save it, to start from
  looplift opt demo.clif --remarks     See the new CLIF and the reason for each decision
  looplift run tests/                  Compare behaviour before and after

Exit status: 0 on success, 1 when a check fails, 2 on bad usage or input.";

/// A loop optimizer for Cranelift IR
#[derive(Parser)]
#[command(name = "looplift", version, after_help = EXAMPLES)]
enum Command {
    Opt(opt::Args),
    Analyze(inspect::AnalyzeArgs),
    Run(run::Args),
    Bench(bench::Args),
    Fuzz(fuzz::Args),
    Reduce(reduce::Args),
    /// Print the bundled example, a case file
    Example,
    /// List the transforms and the options
    List,
}

impl Command {
    /// An error is bad usage or input, unless it is a [`Failure`] that says otherwise.
    fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Command::Opt(args) => opt::main(args),
            Command::Analyze(args) => inspect::analyze(args),
            Command::Run(args) => run::main(args),
            Command::Bench(args) => bench::main(args),
            Command::Fuzz(args) => fuzz::main(args),
            Command::Reduce(args) => reduce::main(args),
            Command::Example => inspect::example(),
            Command::List => inspect::list(),
        }
    }
}

/// Runs the command that the process's arguments give.
pub fn main() -> ExitCode {
    let (message, status) = match Command::try_parse().map(Command::execute) {
        Ok(Ok(status)) => return status,
        Ok(Err(error)) => (format!("error: {error:#}"), exit_status(&error)),
        Err(usage)
            if usage.use_stderr()
                && usage.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            (usage.to_string().split("\n\n").next().unwrap_or_default().to_owned(), 2)
        }
        Err(help) => help.exit(),
    };
    output::note(message.lines().map(str::trim).collect::<Vec<_>>().join(" "));
    ExitCode::from(status)
}

fn exit_status(error: &anyhow::Error) -> u8 {
    match error.downcast_ref::<Failure>() {
        Some(failure) if failure.is_finding() => 1,
        _ => 2,
    }
}
