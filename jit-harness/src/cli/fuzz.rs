//! `looplift fuzz`.

use super::output::{print, progress, write_file};
use super::run::parse_seconds;
use crate::fuzz::{Campaign, Trial};
use crate::target;
use anyhow::{Context, Result};
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use target_lexicon::Triple;

const DEFAULT_COUNT: u64 = 10_000;
const EXAMPLES: &str = "\
Examples:
  looplift fuzz --seed 1 --count 100000
  looplift fuzz --seed 2 --seconds 60 --quiet
  looplift fuzz --seed 1 --first 417 --count 1 --emit cases
  looplift fuzz --count 2000 --target aarch64";

/// Generate loop programs, and compare each before and after optimizing
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Names the series of programs
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many programs to try [default: 10000, or no limit with --seconds]
    #[arg(long)]
    count: Option<u64>,
    /// The index of the first program
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    first: u32,
    /// Stop after this long
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// The number of threads [default: one for each core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: Option<u16>,
    /// Write every program to this directory, as a case file
    #[arg(long, value_name = "DIR")]
    emit: Option<PathBuf>,
    /// Where the programs that fail are written
    #[arg(long, value_name = "DIR", default_value = "fuzz-failures")]
    failures: PathBuf,
    /// Stop once this many programs have failed
    #[arg(long, value_name = "N", default_value = "10")]
    max_failures: NonZero<u64>,
    /// Try only the programs of these templates, as the statistics name them
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    templates: Vec<String>,
    /// Run as aarch64 code under QEMU; for riscv64 and s390x, verify and compile
    #[arg(long, value_name = "TRIPLE", value_parser = target::parse_triple)]
    target: Option<Triple>,
    /// Print only the failures and the totals
    #[arg(short, long)]
    quiet: bool,
    #[cfg(feature = "mutants")]
    #[command(flatten)]
    survey: crate::fuzz::mutants::Survey,
}

fn save(directory: &Path, trial: &Trial) -> Result<PathBuf> {
    std::fs::create_dir_all(directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    let path = directory.join(&trial.name);
    write_file(&path, &trial.text).map(|()| path)
}

pub fn main(args: Args) -> Result<ExitCode> {
    let count = args.count.unwrap_or(if args.seconds.is_some() { u64::MAX } else { DEFAULT_COUNT });
    let (start, first) = (Instant::now(), u64::from(args.first));
    let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
    let campaign = Campaign {
        seed: args.seed,
        indices: first..first.saturating_add(count),
        deadline: args.seconds.map(|seconds| start + seconds),
        jobs: args.jobs.map_or_else(cores, usize::from),
        max_failures: args.max_failures.get(),
        target: args.target,
        templates: args.templates,
    };
    let by_time = args.seconds.filter(|_| args.count.is_none());
    let bar = progress(by_time.map_or(count, |seconds| seconds.as_secs()) as usize);
    #[cfg(feature = "mutants")]
    if !args.survey.mutants.is_empty() {
        let exposures = args.survey.run(&campaign, || bar.inc(1))?;
        bar.finish_and_clear();
        for (name, exposure) in exposures {
            let caught = exposure.caught.map_or("none".to_owned(), |index| index.to_string());
            let rejected = exposure.rejected.as_deref().unwrap_or("none");
            print(format_args!("{name} {} {caught} {rejected}\n", exposure.changed))?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let statistics = campaign.run(|trial| {
        match by_time {
            Some(_) => bar.set_position(start.elapsed().as_secs()),
            None => bar.inc(1),
        }
        if let Some(directory) = &args.emit {
            save(directory, trial)?;
        }
        let Some(failure) = &trial.failure else { return Ok(()) };
        let path = save(&args.failures, trial)?;
        bar.suspend(|| print(format_args!("FAIL {failure}\n     saved as {}\n", path.display())))
    })?;
    bar.finish_and_clear();
    if !args.quiet {
        print(&statistics)?;
    }
    let (programs, rewritten, failed) =
        (statistics.programs, statistics.rewritten, statistics.failures);
    let seconds = start.elapsed().as_secs_f64();
    print(format_args!(
        "{programs} programs in {seconds:.1} s: {rewritten} rewritten, {failed} failed\n"
    ))?;
    Ok(ExitCode::from(u8::from(failed > 0)))
}
