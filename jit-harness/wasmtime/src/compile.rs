//! `compile`: what compiling one module costs.

use crate::compiler::{Compiler, Cost, Input, about};
use crate::options::Options;
use crate::{Status, say};
use anyhow::{Context, Result};
use serde::Serialize;
use std::io::Write;
use std::num::NonZeroU32;
use std::os::unix::fs::PermissionsExt;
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
    /// Write the compiled module: an ELF file that `objdump -d` reads
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// A .wasm or .wat file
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
        write_whole(path, &module.serialize()?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let figures = Figures { cost, peak_memory_bytes };
    say(if args.json { serde_json::to_string(&figures)? } else { summary(&figures) })?;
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

/// Replaces the file in one step, so that it is never seen half written.
fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let directory = Path::new(".").join(path.parent().unwrap_or(Path::new("")));
    let usual = std::fs::Permissions::from_mode(0o666);
    let mut file = tempfile::Builder::new().permissions(usual).tempfile_in(directory)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}
