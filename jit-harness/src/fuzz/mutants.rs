//! Finds, in one pass over a campaign, the first program that exposes each legality condition.
//!
//! A condition can matter only to a program that consults it, and whose output changes without it.
//! Only those are tried: by the checker, and then exactly as the fuzzer would try them.

use super::trial::Trials;
use super::{Campaign, Statistics};
use crate::optimize::optimize;
use crate::{Case, Settings, filetest};
use anyhow::Result;
use looplift::mutants::{ignore, take_consulted};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

/// Which conditions to ignore in turn, and what may notice.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Survey {
    /// Print, for each of these legality conditions, how many outputs change without it, which program
    /// is the first to fail, and which input the checker is the first to reject
    #[arg(long, value_name = "NAME", num_args = 1.., conflicts_with_all = ["seconds", "target"])]
    pub mutants: Vec<String>,
    /// Run no generated code, so that only the checker can notice
    #[arg(long, requires = "mutants")]
    no_execution: bool,
    /// Show these case files to the checker before the programs
    #[arg(long, value_name = "PATH", requires = "mutants")]
    cases: Vec<PathBuf>,
}

/// What came of ignoring one condition.
#[derive(Clone, Default)]
pub struct Exposure {
    /// The inputs whose output changed, up to the first that exposed it.
    pub changed: u64,
    /// The index of the first program that failed in any way.
    pub caught: Option<u64>,
    /// The first program or file that the checker rejected.
    pub rejected: Option<String>,
}

type Exposures = BTreeMap<&'static str, Exposure>;

impl Survey {
    /// The exposure of each condition that any input consults. `progress` is called for each program.
    pub fn run(&self, campaign: &Campaign, progress: impl Fn() + Sync) -> Result<Exposures> {
        let (trials, found) = (Trials::new(campaign.seed, None)?, Mutex::new(Exposures::new()));
        for path in self.cases.chunks(1) {
            for file in filetest::find(path)? {
                self.try_case(&Case::load(&file)?, &found, || Ok(None))?;
            }
        }
        let try_program = |index: u64| {
            progress();
            let case = Case::parse(&index.to_string(), &trials.text(index))?;
            self.try_case(&case, &found, || {
                let trial = trials.run(index..index + 1, &mut Statistics::default())?.remove(0);
                Ok(trial.failure.map(|_| index))
            })
        };
        std::thread::scope(|scope| {
            let share = |job| campaign.indices.clone().skip(job).step_by(campaign.jobs);
            let jobs = (0..campaign.jobs).map(share);
            let jobs =
                jobs.map(|mut indices| scope.spawn(move || indices.try_for_each(try_program)));
            let jobs: Vec<_> = jobs.collect();
            jobs.into_iter().try_for_each(|job| job.join().expect("the fuzzer does not panic"))
        })?;
        Ok(found.into_inner().expect("no holder panics"))
    }

    fn try_case(
        &self,
        case: &Case,
        found: &Mutex<Exposures>,
        execute: impl Fn() -> Result<Option<u64>>,
    ) -> Result<()> {
        let (settings, found) = (Settings::default(), || found.lock().expect("no holder panics"));
        let isa = settings.target(case)?.speed;
        let output = |mutant, verify| {
            let mut options = settings.options(case);
            options.set("verify", verify).expect("a library option");
            ignore(mutant);
            optimize(case, &options, &*isa).map(|optimized| optimized.functions)
        };
        take_consulted();
        let right = output(None, "0").ok();
        for name in
            take_consulted().into_iter().filter(|name| self.mutants.iter().any(|one| one == name))
        {
            let so_far = found().entry(name).or_default().clone();
            let settled =
                if self.no_execution { so_far.rejected.is_some() } else { so_far.caught.is_some() };
            if settled || output(Some(name), "0").ok() == right {
                continue;
            }
            // A panic elsewhere, or a rejection that needs no mutant, is not to the checker's credit.
            let rejected = output(Some(name), "1")
                .is_err_and(|failure| failure.message.contains("the checker rejects"));
            let caught =
                if self.no_execution || so_far.caught.is_some() { None } else { execute()? };
            let rejected = (rejected && output(None, "1").is_ok()).then(|| case.name.clone());
            found().entry(name).and_modify(|exposure| {
                exposure.changed += 1;
                exposure.caught = exposure.caught.or(caught);
                exposure.rejected = exposure.rejected.take().or(rejected);
            });
        }
        Ok(())
    }
}
