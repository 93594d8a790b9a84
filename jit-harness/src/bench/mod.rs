//! Times stock code against optimized code.
//!
//! Noise on a shared machine only ever adds time, and comes in bursts. So every version of a call
//! runs once in each of many short rounds, and its time is its minimum. A version is timed only
//! after the oracle has found that it behaves as the original does.

pub mod peak;
pub mod peer;
pub mod svg;
pub mod table;

use crate::case::{Call, Case};
use crate::jit::{self, Program, Sandbox};
use crate::optimize::optimize;
use crate::{Settings, oracle};
use anyhow::{Context, Result};
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::TargetIsa;
use looplift::{Optimizer, Options, Pass};
use peer::Peer;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

/// Enough for the minimum to mean something when one call uses up the time.
const MIN_ROUNDS: u32 = 5;
/// Compiling takes about a millisecond, so it needs less time than running.
const COMPILE_SHARE: u32 = 8;

/// What to measure besides stock and optimized code, and for how long.
pub struct Plan {
    pub each_pass: bool,
    pub peers: Vec<Peer>,
    /// The time to spend on each version of each call.
    pub time: Duration,
    /// A fixed number of rounds, in place of `time`.
    pub rounds: Option<u32>,
}

/// The measurements of one `bench:` line. Compile times and sizes cover its whole file.
#[derive(Serialize)]
pub struct Row {
    pub file: String,
    /// The name of the file's directory.
    pub folder: String,
    /// The file's stem, and the line if the file has several.
    pub name: String,
    pub call: String,
    pub stock_ms: f64,
    pub optimized_ms: f64,
    pub speedup: f64,
    pub looplift_ms: f64,
    pub stock_compile_ms: f64,
    /// Cranelift's time on the optimized functions.
    pub optimized_compile_ms: f64,
    pub stock_code_bytes: usize,
    pub optimized_code_bytes: usize,
    pub applied: Vec<&'static str>,
    /// For each applied transform, the time without it over the time with it.
    pub each_pass: BTreeMap<&'static str, f64>,
    /// Each peer's speed-up over stock code.
    pub peers: BTreeMap<&'static str, f64>,
    /// The time that `opt -O3` and `llc` take on the C file.
    pub llvm_compile_ms: Option<f64>,
}

impl Row {
    fn compile_ms(&self) -> f64 {
        self.looplift_ms + self.optimized_compile_ms
    }
}

/// Geometric means over some rows.
#[derive(Serialize)]
pub struct Means {
    pub count: usize,
    pub speedup: f64,
    /// looplift and Cranelift together, over stock Cranelift.
    pub compile_ratio: f64,
    pub code_ratio: f64,
    /// Over the rows that have the transform or the peer.
    pub each_pass: BTreeMap<&'static str, f64>,
    pub peers: BTreeMap<&'static str, f64>,
    /// LLVM's compile time over that of looplift and Cranelift.
    pub llvm_compile_ratio: Option<f64>,
}

fn geometric_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) =
        values.fold((0.0, 0.0), |(sum, count), value| (sum + value.ln(), count + 1.0));
    (count > 0.0).then(|| f64::exp(sum / count))
}

impl Means {
    pub fn of(rows: &[&Row]) -> Means {
        let mean = |get: &dyn Fn(&Row) -> Option<f64>| {
            geometric_mean(rows.iter().filter_map(|row| get(row)))
        };
        let by_key = |get: fn(&Row) -> &BTreeMap<&'static str, f64>| {
            let keys: BTreeSet<_> = rows.iter().flat_map(|row| get(row).keys().copied()).collect();
            keys.into_iter()
                .filter_map(|key| Some((key, mean(&|row| get(row).get(key).copied())?)))
                .collect()
        };
        let ratio = |get: fn(&Row) -> f64| mean(&|row| Some(get(row))).unwrap_or(1.0);
        Means {
            count: rows.len(),
            speedup: ratio(|row| row.speedup),
            compile_ratio: ratio(|row| row.compile_ms() / row.stock_compile_ms),
            code_ratio: ratio(|row| row.optimized_code_bytes as f64 / row.stock_code_bytes as f64),
            each_pass: by_key(|row| &row.each_pass),
            peers: by_key(|row| &row.peers),
            llvm_compile_ratio: mean(&|row| Some(row.llvm_compile_ms? / row.compile_ms())),
        }
    }
}

/// Everything that one `looplift bench` measured.
#[derive(Serialize)]
pub struct Results {
    pub benchmarks: Vec<Row>,
    pub folders: BTreeMap<String, Means>,
    pub overall: Means,
    pub peak: Option<peak::Peak>,
}

impl Results {
    pub fn new(mut benchmarks: Vec<Row>, peak: Option<peak::Peak>) -> Results {
        benchmarks.sort_by(|a, b| a.folder.cmp(&b.folder));
        let rows: Vec<&Row> = benchmarks.iter().collect();
        let groups = rows.chunk_by(|a, b| a.folder == b.folder);
        let folders = groups.map(|rows| (rows[0].folder.clone(), Means::of(rows))).collect();
        Results { overall: Means::of(&rows), folders, benchmarks, peak }
    }

    /// Each folder's name, rows and means.
    pub fn groups(&self) -> impl Iterator<Item = (&str, &[Row], &Means)> {
        let groups = self.benchmarks.chunk_by(|a, b| a.folder == b.folder);
        groups.zip(&self.folders).map(|(rows, (name, means))| (name.as_str(), rows, means))
    }
}

impl Plan {
    /// The least that `sample(i)` takes for each `i` below `count`, in milliseconds. The order
    /// rotates, so that no version always follows the same other one.
    fn minima(
        &self,
        count: usize,
        time: Duration,
        mut sample: impl FnMut(usize) -> Result<Duration>,
    ) -> Result<Vec<f64>> {
        let mut best = vec![Duration::MAX; count];
        let (start, budget) = (Instant::now(), time * count as u32);
        let more = |&round: &u32| match self.rounds {
            Some(rounds) => round < rounds,
            None => round < MIN_ROUNDS || start.elapsed() < budget,
        };
        for round in (0..).take_while(more) {
            for index in (0..count).map(|index| (index + round as usize) % count) {
                best[index] = best[index].min(sample(index)?);
            }
        }
        Ok(best.iter().map(|time| time.as_nanos().max(1) as f64 / 1e6).collect())
    }

    fn run_times(&self, case: &Case, call: &Call, programs: &[&Program]) -> Result<Vec<f64>> {
        self.minima(programs.len(), self.time, |index| {
            let trace =
                Sandbox::with(|sandbox| sandbox.run(case, programs[index], call, oracle::TIMEOUT));
            Ok(trace??.elapsed)
        })
    }

    /// looplift's time, then Cranelift's on the original and on the optimized functions.
    fn compile_times(
        &self,
        case: &Case,
        optimized: &[Function],
        options: &Options,
        isa: &dyn TargetIsa,
    ) -> Result<Vec<f64>> {
        self.minima(3, self.time / COMPILE_SHARE, |index| {
            let functions = if index == 2 { optimized.to_vec() } else { case.originals() };
            let mut optimizer = Optimizer::with_options(isa, options.clone());
            let start = Instant::now();
            for (mut func, function) in functions.into_iter().zip(&case.functions) {
                match index {
                    0 => drop(optimizer.run_with(&mut func, &function.facts)),
                    _ => drop(jit::compile(func, isa, false)?),
                }
            }
            Ok(start.elapsed())
        })
    }

    /// Checks a case, then times its `bench:` lines.
    pub fn measure(&self, case: &Case, settings: &Settings) -> Result<Vec<Row>> {
        let (options, target) = (settings.options(case), settings.target(case)?);
        let verdict = oracle::check(case, &options, &target);
        if let Some(failure) = verdict.failure {
            return Err(failure.into());
        }
        let remarks = verdict.reports.iter().flat_map(|report| report.remarks());
        let applied: BTreeSet<Pass> =
            remarks.filter(|remark| remark.applied()).filter_map(|remark| remark.pass()).collect();
        let stock = Program::new(case, &case.originals(), &target.speed)?;
        let optimized = Program::new(case, &verdict.functions, &target.speed)?;

        let mut without = Vec::new();
        for &pass in applied.iter().filter(|_| self.each_pass) {
            let functions =
                optimize(case, options.clone().enable(pass, false), &*target.speed)?.functions;
            without.push((pass.name(), Program::new(case, &functions, &target.speed)?));
        }
        let path = Path::new(&case.name);
        let source =
            Some(path.with_extension("c")).filter(|c| !self.peers.is_empty() && c.is_file());
        let mut peers = Vec::new();
        let mut llvm_compile_ms = None;
        if let Some(source) = &source {
            for peer in &self.peers {
                peers.push((peer.name(), peer.build(source, case, settings.cpu)?));
            }
            llvm_compile_ms = peer::llvm_compile_ms(source, settings.cpu, self)?;
        }
        let compile = self.compile_times(case, &verdict.functions, &options, &*target.speed)?;

        let timed: Vec<_> = case.checks.iter().filter(|check| check.timed).collect();
        let text = |part: Option<&std::ffi::OsStr>| {
            part.unwrap_or_default().to_string_lossy().into_owned()
        };
        let stem = text(path.file_stem());
        let mut rows = Vec::new();
        for check in &timed {
            let mut programs = vec![&stock, &optimized];
            for (kind, extras) in [("without", &without), ("built by", &peers)] {
                for (name, program) in extras {
                    let candidate = [(&*format!("{kind} {name}"), program)];
                    oracle::compare(case, check, &stock, &candidate, oracle::TIMEOUT)?;
                    programs.push(program);
                }
            }
            let times =
                self.run_times(case, &check.call, &programs).with_context(|| case.name.clone())?;
            let (without_ms, peer_ms) = times[2..].split_at(without.len());
            rows.push(Row {
                file: case.name.clone(),
                folder: text(path.parent().and_then(Path::file_name).or(Some(".".as_ref()))),
                name: if timed.len() == 1 {
                    stem.clone()
                } else {
                    format!("{stem}:{}", check.call.line)
                },
                call: check.call.text.clone(),
                stock_ms: times[0],
                optimized_ms: times[1],
                speedup: times[0] / times[1],
                looplift_ms: compile[0],
                stock_compile_ms: compile[1],
                optimized_compile_ms: compile[2],
                stock_code_bytes: stock.code_bytes.iter().sum(),
                optimized_code_bytes: optimized.code_bytes.iter().sum(),
                applied: applied.iter().map(|pass| pass.name()).collect(),
                each_pass: without
                    .iter()
                    .zip(without_ms)
                    .map(|(pass, ms)| (pass.0, ms / times[1]))
                    .collect(),
                peers: peers
                    .iter()
                    .zip(peer_ms)
                    .map(|(peer, ms)| (peer.0, times[0] / ms))
                    .collect(),
                llvm_compile_ms,
            });
        }
        Ok(rows)
    }
}
