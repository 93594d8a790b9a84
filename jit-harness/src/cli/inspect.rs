//! The commands that only describe: `analyze`, `example` and `list`.

use super::output::print;
use crate::oracle::{Failure, FailureKind};
use crate::{Case, Settings, optimize};
use anyhow::Result;
use looplift::{Options, Pass};
use std::path::PathBuf;
use std::process::ExitCode;

pub const EXAMPLE: &str = include_str!("../../example.clif");

/// Describe each loop: its exits, its trip counts and how its values evolve
#[derive(clap::Args)]
#[command(after_help = "Example:\n  looplift example | looplift analyze -")]
pub struct AnalyzeArgs {
    /// A CLIF file, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

pub fn analyze(args: AnalyzeArgs) -> Result<ExitCode> {
    let case = Case::load(&args.file)?;
    let (options, isa) = (args.settings.options(&case), args.settings.target(&case)?.speed);
    case.verify(&*isa)?;
    for function in &case.functions {
        let text = optimize::analyze(function, &options, &*isa)
            .map_err(|error| Failure::new(FailureKind::Panic, &case, function.line, error))?;
        let text = if text.is_empty() { "no loops" } else { text.trim_end() };
        print(format_args!("function {}\n{text}\n\n", function.func.name))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn example() -> Result<ExitCode> {
    print(EXAMPLE)?;
    Ok(ExitCode::SUCCESS)
}

pub fn list() -> Result<ExitCode> {
    print("Transforms, for --passes and --disable, with the lowest level that runs each:\n")?;
    for pass in Pass::ALL {
        let level = format!("{:?}", pass.level()).to_lowercase();
        print(format_args!("  {:16} {level:8} {}\n", pass.name(), pass.summary()))?;
    }
    print("\nOptions, for --set, which also takes Cranelift's flags:\n")?;
    for (key, help) in Options::KEYS {
        print(format_args!("  {key:25} {help}\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}
