//! Differential testing on generated loop programs.
//!
//! Program `index` of a campaign depends on the seed and on the processor's features alone, so any
//! of them can be made again, and threads take them in any order.

mod generate;
#[cfg(feature = "mutants")]
pub mod mutants;
mod random;
mod statistics;
mod trial;

pub use statistics::Statistics;

use crate::oracle::Failure;
use anyhow::Result;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;
use target_lexicon::Triple;
use trial::Trials;

/// Which programs to try, and how.
#[derive(Clone)]
pub struct Campaign {
    pub seed: u64,
    pub indices: Range<u64>,
    /// No program starts after this.
    pub deadline: Option<Instant>,
    pub jobs: usize,
    /// The campaign ends once this many programs have failed.
    pub max_failures: u64,
    /// Another machine to compile for, in place of this one.
    pub target: Option<Triple>,
    /// If there are any, the programs of other templates are skipped.
    pub templates: Vec<String>,
}

/// One generated case, and how it fared.
pub struct Trial {
    /// A file name that holds the seed and the index.
    pub name: String,
    pub text: String,
    pub failure: Option<Failure>,
}

impl Campaign {
    /// The first `count` programs of a seed, on one thread of this machine.
    pub fn new(seed: u64, count: u64) -> Self {
        Campaign {
            seed,
            indices: 0..count,
            deadline: None,
            jobs: 1,
            max_failures: 10,
            target: None,
            templates: Vec::new(),
        }
    }

    /// Tries the programs and shows each to `report`, on the thread that tried it.
    pub fn run(&self, report: impl Fn(&Trial) -> Result<()> + Sync) -> Result<Statistics> {
        let trials = Trials::new(self.seed, self.target.clone())?;
        let (next, failures) = (AtomicU64::new(self.indices.start), AtomicU64::new(0));
        let (total, aborted) = (Mutex::new(Statistics::default()), AtomicBool::new(false));
        let work = || -> Result<()> {
            let mut statistics = Statistics::default();
            while failures.load(Relaxed) < self.max_failures
                && !aborted.load(Relaxed)
                && self.deadline.is_none_or(|deadline| Instant::now() < deadline)
            {
                let first = next.fetch_add(trials.batch(), Relaxed);
                if first >= self.indices.end {
                    break;
                }
                let batch = first..self.indices.end.min(first.saturating_add(trials.batch()));
                let batch = batch.filter(|&index| {
                    self.templates.is_empty()
                        || self.templates.iter().any(|name| name == trials.template(index))
                });
                for trial in trials.run(batch, &mut statistics)? {
                    failures.fetch_add(trial.failure.is_some().into(), Relaxed);
                    statistics.failures += u64::from(trial.failure.is_some());
                    report(&trial)?;
                }
            }
            total.lock().expect("no holder panics").merge(statistics);
            Ok(())
        };
        std::thread::scope(|scope| {
            let job = || work().inspect_err(|_| aborted.store(true, Relaxed));
            let jobs: Vec<_> = (0..self.jobs).map(|_| scope.spawn(job)).collect();
            jobs.into_iter().try_for_each(|job| job.join().expect("the fuzzer does not panic"))
        })?;
        Ok(total.into_inner().expect("no holder panics"))
    }
}
