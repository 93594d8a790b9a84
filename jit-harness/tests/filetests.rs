//! Runs every case file under `tests/` and `bench/`, each as a test of its own.
//!
//! `cargo test --test filetests -- licm` runs those with `licm` in their path.

use libtest_mimic::{Arguments, Failed, Trial};
use looplift_cli::filetest::{self, Status};
use looplift_cli::target::Cpu;
use looplift_cli::{Case, Settings, oracle};
use std::path::Path;

fn run(path: &Path, settings: &Settings) -> Result<(), Failed> {
    match filetest::run(path, settings, oracle::TIMEOUT).map_err(|error| format!("{error:#}"))? {
        Status::Passed { checks: 0, expectations: 0, .. } if *settings == Settings::default() => {
            Err("the file checks nothing".into())
        }
        Status::Passed { .. } | Status::Skipped(_) => Ok(()),
        Status::Failed(failures) => {
            let messages: Vec<_> = failures.into_iter().map(|failure| failure.message).collect();
            Err(messages.join("\n").into())
        }
    }
}

fn main() -> anyhow::Result<()> {
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    // Only the first checks `expect:` lines. The others reach code that costs would turn down.
    let variants = [
        ("", Settings::default()),
        (" --cpu baseline", Settings { cpu: Some(Cpu::Baseline), ..Settings::default() }),
        (
            " --set force=1",
            Settings { set: vec![("force".into(), "1".into())], ..Settings::default() },
        ),
    ];
    let mut trials = Vec::new();
    for path in filetest::find(
        &["tests", "bench", "jit-harness/tests", "jit-harness/example.clif"].map(Into::into),
    )? {
        let foreign = Case::load(&path).is_ok_and(|case| case.runs_here().is_err());
        for (suffix, settings) in variants.clone() {
            let (name, path) = (format!("{}{suffix}", path.display()), path.clone());
            trials
                .push(Trial::test(name, move || run(&path, &settings)).with_ignored_flag(foreign));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
