//! `looplift reduce`.

use super::output::{progress, write_file};
use crate::reduce::{Test, reduce};
use crate::{Case, Settings};
use anyhow::{Context, Result};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

const EXAMPLES: &str = "\
Examples:
  looplift reduce fuzz-failures/fuzz-1-417.clif -o small.clif
  looplift reduce case.clif --test '! looplift run --target aarch64'";

/// Shrink a case that fails, or that a command finds interesting
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A case file, or - for standard input
    file: PathBuf,
    /// A shell command, which is given a candidate's path and exits with 0 if it is interesting
    #[arg(long, value_name = "CMD")]
    test: Option<String>,
    /// Where to write the smaller case
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

fn accepts(command: &str, text: &str) -> Result<bool> {
    let mut file = tempfile::Builder::new().suffix(".clif").tempfile()?;
    file.write_all(text.as_bytes())?;
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!("{command} \"$1\"")).arg("sh").arg(file.path());
    shell.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    Ok(shell.status().context("cannot start sh")?.success())
}

pub fn main(args: Args) -> Result<ExitCode> {
    args.settings.require_host()?;
    let case = Case::load(&args.file)?;
    let lines = case.text.lines().count();
    let bar = progress(lines);
    let shrunk =
        |case: &Case| bar.set_position(lines.saturating_sub(case.text.lines().count()) as u64);
    let test = args.test.map(|command| move |text: &str| accepts(&command, text));
    let text = reduce(case, &args.settings, test.as_ref().map(|test| test as Test), &shrunk)?;
    bar.finish_and_clear();
    write_file(&args.output, &text)?;
    Ok(ExitCode::SUCCESS)
}
