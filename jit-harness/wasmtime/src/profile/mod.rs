//! `profile`: where a program spends its time, and what looplift does there.
//!
//! The program runs twice. Counters inside a loop would change what looplift makes of it, so the
//! first run counts and times stock code, and the second counts only looplift's guards.

mod guards;
mod loops;
mod report;
mod sampler;

pub use guards::GuardTracer;

use crate::compiler::{Compiler, Input, about};
use crate::output::{is_same_file, note, write_file};
use crate::run;
use anyhow::{Result, ensure};
use looplift_wasmtime_host::Program;
use report::Ranking;
use sampler::Sampler;
use std::io::Seek;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

#[derive(clap::Args)]
pub struct Args {
    /// Write the profile, for --use-profile
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Draw the hottest loops as a web page
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// How many loops to list
    #[arg(long, value_name = "N", default_value = "15")]
    top: usize,
    /// Run the program only once, and so do not count guards
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    run: run::Args,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    if let (Some(output), Some(report)) = (&args.output, &args.report) {
        ensure!(!is_same_file(output, report), "-o and --report name one file");
    }
    let (compiler, input) = (args.run.compiler()?, Input::read(args.run.path())?);
    let link = |compiler: &Compiler, plugin| {
        let built = compiler.build(&input, Some(plugin));
        about(input.path, built.and_then(|built| Program::new(built.0, compiler.mode)))
    };
    let sampler = Arc::new(Sampler::default());
    let sampled = link(&compiler, sampler.clone())?;
    let tracer = compiler.settings.clone().map(GuardTracer::new).map(Arc::new);
    let traced = tracer.clone().map(|tracer| link(&compiler, tracer)).transpose()?;

    let mut stdin = std::fs::File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let start = stdin.stream_position();
    let (outcome, samples) = sampler.sample(|| args.run.execute(&sampled, false));
    let outcome = outcome?;
    let measured = sampler.measured(&samples);
    if let Some(path) = &args.output {
        write_file(path, &sampler.profile(&measured).to_json())?;
    }
    if let Some(traced) = traced.filter(|_| !args.once) {
        // A file can be read again. A pipe cannot.
        if let Ok(start) = start {
            stdin.seek(std::io::SeekFrom::Start(start))?;
        }
        args.run.execute(&traced, true)?;
    }

    let decisions = tracer.map(|tracer| tracer.decisions()).unwrap_or_default();
    let ranking = Ranking::new(&measured, &decisions, samples.values().sum(), args.top);
    note(ranking.text());
    if let Some(path) = &args.report {
        write_file(path, &ranking.html(&input.path.to_string_lossy()))?;
    }
    Ok(args.run.finish(&outcome))
}
