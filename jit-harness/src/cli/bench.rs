//! `looplift bench`.

use super::inspect::EXAMPLE;
use super::output::{note, print, progress, write_file};
use super::run::parse_seconds;
use crate::bench::peer::Peer;
use crate::bench::{Plan, Results, peak, svg, table};
use crate::optimize::optimize;
use crate::oracle::Failure;
use crate::{Case, Settings, filetest, jit};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  looplift bench --example
  looplift bench bench/nest --each-pass
  looplift bench bench --peer=native,128 --peak --markdown --svg chart.svg";

/// Check each file, then time its `bench:` lines before and after optimizing
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Case files, directories of them, or - for standard input
    #[arg(value_name = "FILE", required_unless_present_any = ["example", "peak"])]
    files: Vec<PathBuf>,
    /// Time the bundled example
    #[arg(long)]
    example: bool,
    /// Also time the code without each transform that applied
    #[arg(long)]
    each_pass: bool,
    /// Also time the .c file beside each case, built by clang [default: native]
    #[arg(long, value_name = "A,B", num_args = 0..=1, require_equals = true, value_delimiter = ',')]
    #[arg(default_missing_value = "native")]
    peer: Vec<Peer>,
    /// Also measure this machine's peak rate of 128-bit multiplies and adds
    #[arg(long)]
    peak: bool,
    /// The time to spend on each version of each call
    #[arg(long, value_name = "SECONDS", default_value = "0.3", value_parser = parse_seconds)]
    time: Duration,
    /// Run exactly this many rounds
    #[arg(long, value_name = "N", conflicts_with = "time")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Print JSON
    #[arg(long, group = "format")]
    json: bool,
    /// Print a Markdown table
    #[arg(long, group = "format")]
    markdown: bool,
    /// Print the machine code before and after, ahead of the table
    #[arg(long, group = "format")]
    disasm: bool,
    /// Also draw the speed-ups in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

/// Reads every file before any is timed, so that bad input is reported at once.
fn load(args: &Args) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    if args.example {
        cases.push(Case::parse("<example>", EXAMPLE)?);
    }
    for path in filetest::find(&args.files)? {
        let case = Case::load(&path)?;
        if !case.checks.iter().any(|check| check.timed) {
            continue;
        }
        match case.runs_here() {
            Ok(()) => {
                case.verify(&*args.settings.target(&case)?.speed)?;
                cases.push(case);
            }
            Err(reason) => note(format_args!("skip {}: it {reason}", case.name)),
        }
    }
    if let (Some(first), true) = (args.files.first(), cases.is_empty()) {
        ensure!(args.peak, "{}: no `; bench:` line to time", first.display());
    }
    Ok(cases)
}

fn listings(case: &Case, settings: &Settings) -> Result<String> {
    let isa = settings.target(case)?.speed;
    let optimized = optimize(case, &settings.options(case), &*isa)?.functions;
    let (before, after) =
        (jit::disassemble(&case.originals(), &*isa)?, jit::disassemble(&optimized, &*isa)?);
    Ok(format!(";; {0}, stock\n{before};; {0}, optimized\n{after}", case.name))
}

pub fn main(args: Args) -> Result<ExitCode> {
    args.settings.require_host()?;
    let cases = load(&args)?;
    let plan =
        Plan { each_pass: args.each_pass, peers: args.peer, time: args.time, rounds: args.rounds };
    let bar = progress(cases.len());
    let (mut rows, mut failed) = (Vec::new(), false);
    for case in bar.wrap_iter(cases.iter()) {
        bar.set_message(case.name.clone());
        match plan.measure(case, &args.settings) {
            Ok(measured) => rows.extend(measured),
            Err(error) if error.downcast_ref().is_some_and(Failure::is_finding) => {
                failed = true;
                bar.suspend(|| note(format_args!("FAIL {error:#}")));
                continue;
            }
            Err(error) => return Err(error),
        }
        if args.disasm {
            bar.suspend(|| print(listings(case, &args.settings)?))?;
        }
    }
    let peak = args.peak.then(|| peak::measure(&plan, &args.settings)).transpose()?;
    let results = Results::new(rows, peak);
    if args.json {
        print(serde_json::to_string_pretty(&results)? + "\n")?;
    } else {
        print(if args.markdown { table::markdown(&results) } else { table::text(&results) })?;
    }
    // A chart that silently lacks the failed benchmarks would mislead.
    if let (Some(path), false) = (&args.svg, failed) {
        write_file(path, &svg::chart(&results))?;
    }
    Ok(ExitCode::from(u8::from(failed)))
}
