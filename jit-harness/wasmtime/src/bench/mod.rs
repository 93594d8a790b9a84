//! `bench`: times programs under two compilers at once, and compares what they do.

mod race;
mod table;

use crate::compiler::{Compiler, Cost, Input, about};
use crate::options::Options;
use crate::output::progress;
use crate::{Status, complain, say};
use anyhow::{Result, bail, ensure};
use looplift_wasmtime_host::{Artifact, Bounds, Ending, Invocation, Mode, Outcome, Program};
use race::race;
use serde::Serialize;
use std::collections::HashSet;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// A module is compiled for as many rounds as fit in this time, and at least one.
const COMPILE_BUDGET_MS: f64 = 500.0;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// How many times the slower side runs each program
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
    /// The mean CPU time of a run.
    run_ms: f64,
    runs: usize,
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
    /// The functions whose machine code differs between the two sides.
    changed_functions: Vec<String>,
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
    let progress = progress(args.modules.len());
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
    let metering =
        if args.baseline_unmetered { Mode { fuel: None, epoch: false, ..mode } } else { mode };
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
    let (mut programs, mut costs) = (Vec::new(), Vec::new());
    for compiles in race_compiles(compilers, input, rounds)? {
        let (artifact, mut cost) = compiles[0].clone();
        cost.compile_ms = mean(compiles.iter().map(|compile| compile.1.compile_ms));
        cost.statistics.looplift_ms = mean(compiles.iter().map(|it| it.1.statistics.looplift_ms));
        cost.statistics.loop_free_ms = mean(compiles.iter().map(|it| it.1.statistics.loop_free_ms));
        programs
            .push(Program::new(artifact.expect("the first is kept"), compilers[costs.len()].mode)?);
        costs.push(cost);
    }

    // Each side is compared with its own first run, so that no other output has to be kept.
    let firsts: [OnceLock<Outcome>; 2] = Default::default();
    let runs = race(rounds.get(), |at| {
        let outcome = programs[at].run(invocation)?;
        ensure!(at == 1 || outcome.ending == Ending::Exit(0), "ended with {}", outcome.ending);
        let drift = outcome.difference(firsts[at].get_or_init(|| outcome.clone()));
        Ok((outcome.bench_time.unwrap_or(outcome.run_time).as_secs_f64() * 1e3, drift))
    })?;
    let drift = |at: usize| runs[at].iter().find_map(|run| run.1.clone());
    if let Some(found) = drift(0) {
        bail!("two runs of the baseline disagree: {found}");
    }
    let [expected, found] = firsts.map(|first| first.into_inner().expect("each side has run"));
    let difference = found.difference(&expected).or_else(|| drift(1));

    let [baseline, subject] = [0, 1].map(|at| Side {
        run_ms: mean(runs[at].iter().map(|run| run.0)),
        runs: runs[at].len(),
        cost: costs[at].clone(),
    });
    let ratios = Ratios {
        speedup: baseline.run_ms / subject.run_ms,
        compile_ratio: subject.cost.compile_ms / baseline.cost.compile_ms,
        code_ratio: subject.cost.code_bytes as f64 / baseline.cost.code_bytes as f64,
    };
    let same_mode = compilers[0].mode == compilers[1].mode;
    let changed_functions = changed_functions(&programs, same_mode.then_some(&subject.cost));
    Ok(Row { name: name(input.path), ratios, difference, changed_functions, baseline, subject })
}

/// One compile's cost, and its code if it was its side's first.
type Compiled = (Option<Artifact>, Cost);

fn race_compiles(
    compilers: &[Compiler; 2],
    input: &Input<'_>,
    rounds: NonZeroU32,
) -> Result<[Vec<Compiled>; 2]> {
    let kept: [OnceLock<()>; 2] = Default::default();
    let compile = |at: usize| {
        let (artifact, cost) = compilers[at].compile(input)?;
        Ok((kept[at].set(()).ok().map(|()| artifact), cost))
    };
    let mut compiles = race(1, compile)?;
    let fitting = (COMPILE_BUDGET_MS / compiles[0][0].1.compile_ms) as u32;
    if let more @ 1.. = fitting.min(rounds.get() - 1) {
        compiles.iter_mut().zip(race(more, compile)?).for_each(|(all, more)| all.extend(more));
    }
    Ok(compiles)
}

/// The subject's functions whose machine code is not the baseline's. The bytes of a call differ
/// when its callee has moved, so if looplift is the only difference, its `cost` has the last word.
fn changed_functions(programs: &[Program], cost: Option<&Cost>) -> Vec<String> {
    let rewritten: Option<HashSet<&str>> = cost.map(|cost| {
        let symbols = cost.statistics.rewritten.iter();
        symbols
            .map(|symbol| symbol.match_indices(']').nth(1).map_or("", |end| &symbol[..=end.0]))
            .collect()
    });
    let [before, after] = [0, 1].map(|at| programs[at].artifact().functions());
    let differing = before.into_iter().zip(after).filter(|(old, new)| old.1 != new.1);
    let name = |(_, (function, _)): (_, (wasmtime::ModuleFunction, _))| {
        let (module, index) = (function.module.as_u32(), function.index.as_u32());
        let symbol = format!("wasm[{module}]::function[{index}]");
        let changed = rewritten.as_ref().is_none_or(|all| all.contains(&*symbol));
        changed.then(|| function.name.unwrap_or(symbol))
    };
    differing.filter_map(name).collect()
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

fn geomean(rows: &[Row]) -> Ratios {
    let mean =
        |ratio: fn(&Ratios) -> f64| mean(rows.iter().map(|row| ratio(&row.ratios).ln())).exp();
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
