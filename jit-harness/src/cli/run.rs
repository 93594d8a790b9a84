//! `looplift run`.

use super::output::{note, print, progress};
use crate::filetest::{self, Status};
use crate::{Settings, cross, oracle};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  looplift run tests/ bench/
  looplift run case.clif --cpu baseline --set force=1
  looplift run tests/ --target aarch64
  looplift example | looplift run -";

/// Run each file's checks before and after optimizing, and compare
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Case files, directories of them, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The processor time that one call may take [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// Print only the failures and the totals
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    settings: Settings,
}

pub fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds: f64 = text.parse()?;
    ensure!((0.001..=86_400.0).contains(&seconds), "expected 0.001 to 86400 seconds");
    Ok(Duration::from_secs_f64(seconds))
}

pub fn main(args: Args) -> Result<ExitCode> {
    if args.settings.target.as_ref().is_none_or(cross::is_host) {
        args.settings.require_host()?;
    }
    let files = filetest::find(&args.files)?;
    let timeout = args.timeout.unwrap_or(oracle::TIMEOUT);
    let bar = progress(files.len());
    let (mut passed, mut failed, mut skipped, mut bad) = (0, 0, 0, 0);
    let statuses: Box<dyn Iterator<Item = Result<Status>>> = match &args.settings.target {
        Some(triple) if !cross::is_host(triple) => {
            Box::new(cross::run_files(&files, &args.settings, timeout)?.into_iter())
        }
        _ => Box::new(files.iter().map(|path| {
            bar.set_message(path.display().to_string());
            filetest::run(path, &args.settings, timeout)
        })),
    };
    for (path, status) in bar.wrap_iter(files.iter().zip(statuses)) {
        let name = path.display();
        let line = match status {
            Ok(Status::Passed { checks, expectations, rewrites }) => {
                passed += 1;
                format!(
                    "ok   {name}: {checks} checks, {expectations} expectations, {rewrites} rewrites\n"
                )
            }
            Ok(Status::Skipped(reason)) => {
                skipped += 1;
                format!("skip {name}: {reason}\n")
            }
            Ok(Status::Failed(failures)) => {
                failed += 1;
                for failure in failures {
                    let text = failure.message.replace('\n', "\n     ");
                    bar.suspend(|| print(format_args!("FAIL {text}\n")))?;
                }
                continue;
            }
            Err(error) if files.len() == 1 => return Err(error),
            Err(error) => {
                bad += 1;
                bar.suspend(|| note(format_args!("error: {error:#}")));
                continue;
            }
        };
        if !args.quiet {
            bar.suspend(|| print(line))?;
        }
    }
    let unusable = if bad > 0 { format!(", {bad} with bad input") } else { String::new() };
    print(format_args!("{passed} passed, {failed} failed, {skipped} skipped{unusable}\n"))?;
    Ok(ExitCode::from(if bad > 0 { 2 } else { u8::from(failed > 0) }))
}
