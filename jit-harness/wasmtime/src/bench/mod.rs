//! `bench`: times programs under two compilers in turn, and compares what they do.
//!
//! The two alternate, and swap places each round, so that both meet the same machine. A speed-up
//! is the median of the rounds' ratios: on a shared core, each side's minimum is a matter of luck.

mod table;

use crate::compiler::{Compiler, Cost, Input, about};
use crate::options::Options;
use crate::{Status, complain, say};
use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use looplift_wasmtime_host::{Bounds, Ending, Invocation, Mode};
use serde::Serialize;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

/// A module is compiled again each round until its compiles have taken this long.
const COMPILE_BUDGET_MS: f64 = 500.0;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// How many times each side runs each program
    #[arg(long, value_name = "N", default_value = "5")]
    rounds: NonZeroU32,
    /// What to compare with
    #[arg(long, value_parser = ["stock", "looplift"], default_value = "stock")]
    baseline: String,
    /// The baseline's bounds mode, if it is not that of --bounds
    #[arg(long, value_name = "BOUNDS")]
    baseline_bounds: Option<Bounds>,
    /// Run the baseline without fuel and epochs
    #[arg(long)]
    baseline_unmetered: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "markdown")]
    json: bool,
    /// Print a Markdown table
    #[arg(long)]
    markdown: bool,
    /// WASI commands (.wasm or .wat). Each runs with its own directory open as `.`
    #[arg(required = true)]
    modules: Vec<PathBuf>,
}

/// One program under one compiler.
#[derive(Serialize)]
struct Side {
    run_ms: f64,
    #[serde(flatten)]
    cost: Cost,
}

/// The subject against the baseline. Above 1 is faster to run, slower to compile, and larger.
#[derive(Serialize)]
struct Ratios {
    speedup: f64,
    compile_ratio: f64,
    code_ratio: f64,
}

#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(flatten)]
    ratios: Ratios,
    /// How the two sides' behaviour differed, if it did.
    difference: Option<String>,
    baseline: Side,
    subject: Side,
}

#[derive(Serialize)]
struct Results {
    baseline: String,
    subject: String,
    rounds: NonZeroU32,
    modules: Vec<Row>,
    geomean: Ratios,
}

pub fn main(args: &Args) -> Result<Status> {
    let compilers = compilers(args)?;
    let progress = ProgressBar::new(args.modules.len() as u64);
    progress.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}")?);
    let mut status = Status::Success;
    let mut rows = Vec::new();
    for path in &args.modules {
        progress.set_message(name(path));
        let invocation = args.options.repeatable_invocation(path);
        let row = Input::read(path)
            .and_then(|input| about(path, measure(&compilers, &input, &invocation, args.rounds)));
        match row {
            Ok(row) => rows.push(row),
            Err(error) => status = progress.suspend(|| complain(&error)),
        }
        progress.inc(1);
    }
    progress.finish_and_clear();
    if rows.is_empty() {
        return Ok(status);
    }
    if rows.iter().any(|row| row.difference.is_some()) {
        status = Status::Difference;
    }

    let [baseline, subject] = compilers.map(|compiler| compiler.to_string());
    let geomean = geomean(&rows);
    let results = Results { baseline, subject, rounds: args.rounds, modules: rows, geomean };
    if args.json {
        say(serde_json::to_string_pretty(&results)?)?;
    } else {
        say(table::render(&results, args.markdown))?;
    }
    Ok(status)
}

/// The baseline, then the subject.
fn compilers(args: &Args) -> Result<[Compiler; 2]> {
    let (mode, settings) = (args.options.mode, args.options.settings()?);
    let metering = if args.baseline_unmetered { Mode::default() } else { mode };
    let baseline_mode = Mode { bounds: args.baseline_bounds.unwrap_or(mode.bounds), ..metering };
    let baseline_settings = settings.clone().filter(|_| args.baseline == "looplift");
    Ok([Compiler::new(baseline_mode, baseline_settings), Compiler::new(mode, settings)])
}

fn measure(
    compilers: &[Compiler; 2],
    input: &Input<'_>,
    invocation: &Invocation,
    rounds: NonZeroU32,
) -> Result<Row> {
    let compiled = [compilers[0].program(input)?, compilers[1].program(input)?];
    let mut costs = [0, 1].map(|at| compiled[at].1.clone());
    let mut times = [Vec::new(), Vec::new()];
    let compile_rounds = COMPILE_BUDGET_MS / costs[0].compile_ms;
    let (mut expected, mut difference) = (None, None);
    for round in 0..rounds.get() {
        for at in if round % 2 == 0 { [0, 1] } else { [1, 0] } {
            if round > 0 && f64::from(round) < compile_rounds {
                costs[at].keep_faster(compilers[at].compile(input)?.1);
            }
            let outcome = compiled[at].0.run(invocation)?;
            let time = outcome.bench_time.unwrap_or(outcome.wall_time);
            times[at].push(time.as_secs_f64() * 1e3);

            let Some(expected) = &expected else {
                ensure!(outcome.ending == Ending::Exit(0), "ended with {}", outcome.ending);
                expected = Some(outcome);
                continue;
            };
            if let Some(found) = outcome.difference(expected) {
                ensure!(at == 1, "two runs of the baseline disagree: {found}");
                difference.get_or_insert(found);
            }
        }
    }
    let [baseline, subject] =
        [0, 1].map(|at| Side { run_ms: median(times[at].clone()), cost: costs[at].clone() });
    let ratios = Ratios {
        speedup: median(times[0].iter().zip(&times[1]).map(|(old, new)| old / new).collect()),
        compile_ratio: subject.cost.compile_ms / baseline.cost.compile_ms,
        code_ratio: subject.cost.code_bytes as f64 / baseline.cost.code_bytes as f64,
    };
    Ok(Row { name: name(input.path), ratios, difference, baseline, subject })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] * values[values.len() / 2]).sqrt()
}

fn geomean(rows: &[Row]) -> Ratios {
    let mean = |ratio: fn(&Ratios) -> f64| {
        (rows.iter().map(|row| ratio(&row.ratios).ln()).sum::<f64>() / rows.len() as f64).exp()
    };
    Ratios {
        speedup: mean(|ratios| ratios.speedup),
        compile_ratio: mean(|ratios| ratios.compile_ratio),
        code_ratio: mean(|ratios| ratios.code_ratio),
    }
}

/// The file's stem, or its directory's name for Sightglass's many `benchmark.wasm`.
fn name(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default();
    let directory = path.parent().and_then(Path::file_name).filter(|_| stem == "benchmark");
    directory.unwrap_or(stem).to_string_lossy().into_owned()
}
