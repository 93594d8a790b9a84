//! `looplift bench`.

use super::output::print;
use crate::jit::{Program, Sandbox};
use crate::{Case, Settings, filetest, oracle};
use anyhow::Result;
use std::path::PathBuf;
use std::process::ExitCode;

/// Time each file's `bench:` lines before and after optimizing
#[derive(clap::Args)]
pub struct Args {
    /// Case files, directories of them, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

pub fn main(args: Args) -> Result<ExitCode> {
    args.settings.require_host()?;
    for path in filetest::find(&args.files)? {
        let case = Case::load(&path)?;
        let target = args.settings.target(&case)?;
        let verdict = oracle::check(&case, &args.settings.options(&case), &target);
        if let Some(failure) = verdict.failure {
            return Err(failure.into());
        }
        let stock = Program::new(&case, &case.originals(), &target.speed)?;
        let optimized = Program::new(&case, &verdict.functions, &target.speed)?;
        for check in case.checks.iter().filter(|check| check.timed) {
            let mut best = [f64::MAX; 2];
            for _ in 0..9 {
                for (best, program) in best.iter_mut().zip([&stock, &optimized]) {
                    let trace =
                        Sandbox::with(|s| s.run(&case, program, &check.call, oracle::TIMEOUT))??;
                    *best = best.min(trace.elapsed.as_secs_f64() * 1e3);
                }
            }
            let [before, after] = best;
            print(format!(
                "{:40} {before:8.3} ms {after:8.3} ms {:6.2}x\n",
                case.name,
                before / after
            ))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
