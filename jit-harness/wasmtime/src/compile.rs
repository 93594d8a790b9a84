//! `compile`: what compiling one module costs.

use crate::compiler::{Compiler, Cost, Input, about};
use crate::options::Options;
use crate::output::{note, write_file};
use crate::{Status, say};
use anyhow::Result;
use serde::Serialize;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

/// How many reasons the summary lists.
const REASONS_SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    /// Compile N times, and report the fastest
    #[arg(long, value_name = "N", default_value = "1")]
    rounds: NonZeroU32,
    /// Write the compiled module: an ELF file for `run` or `objdump -d`
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// A module or a component (.wasm or .wat)
    module: PathBuf,
}

#[derive(Serialize)]
struct Figures {
    #[serde(flatten)]
    cost: Cost,
    peak_memory_bytes: u64,
}

pub fn main(args: &Args) -> Result<Status> {
    let compiler = Compiler::new(args.options.mode, args.options.settings()?);
    let input = Input::read(&args.module)?;
    let (module, mut cost) = about(input.path, compiler.compile(&input))?;
    let peak_memory_bytes = peak_memory();
    for _ in 1..args.rounds.get() {
        cost.keep_faster(compiler.compile(&input)?.1);
    }
    if let Some(path) = &args.output {
        write_file(path, &module.serialize()?)?;
    }
    let figures = Figures { cost, peak_memory_bytes };
    let text = if args.json { serde_json::to_string(&figures)? } else { summary(&figures) };
    // Standard output may be taken by the compiled module.
    if args.output.as_deref() == Some(Path::new("-")) {
        note(text);
    } else {
        say(text)?;
    }
    Ok(Status::Success)
}

fn summary(Figures { cost, peak_memory_bytes }: &Figures) -> String {
    let statistics = &cost.statistics;
    let mut text = format!(
        "compiled in {:.1} ms, {:.1} ms of it in looplift; {} bytes of code; peak memory {} MiB",
        cost.compile_ms,
        statistics.looplift_ms,
        cost.code_bytes,
        peak_memory_bytes >> 20
    );
    if statistics.functions > 0 {
        text += &format!("\n{} of {} loops changed", statistics.loops_changed, statistics.loops);
    }
    for (pass, loops) in &statistics.applied {
        text += &format!("\n{loops:7} changed by {pass}");
    }
    for (reason, loops) in statistics.commonest_reasons().iter().take(REASONS_SHOWN) {
        text += &format!("\n{loops:7} left alone: {reason}");
    }
    text
}

/// The largest that this process's resident set has been.
fn peak_memory() -> u64 {
    // SAFETY: `rusage` is plain integers, and `getrusage` only writes to the one it is given.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let unit = if cfg!(target_os = "macos") { 1 } else { 1024 };
    usage.ru_maxrss.unsigned_abs() * unit
}
