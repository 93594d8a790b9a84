//! Finds, in one pass over a campaign, the first program that exposes each legality condition.
//!
//! A condition can matter only to a program that consults it, and whose output changes without it.
//! Only those are tried, exactly as the fuzzer would try them.

use super::trial::Trials;
use super::{Campaign, Statistics};
use crate::optimize::optimize;
use crate::{Case, Settings};
use anyhow::Result;
use looplift::mutants::{ignore, take_consulted};
use std::collections::BTreeMap;
use std::sync::Mutex;

/// What the fuzzer made of ignoring one condition.
#[derive(Clone, Copy, Default)]
pub struct Exposure {
    /// The programs whose output changed, up to the first that failed.
    pub changed: u64,
    /// The index of that program.
    pub caught: Option<u64>,
}

type Exposures = BTreeMap<&'static str, Exposure>;

/// The exposure of each of the conditions `names` that any program consults. `progress` is called
/// for each program.
pub fn survey(
    campaign: &Campaign,
    names: &[String],
    progress: impl Fn() + Sync,
) -> Result<Exposures> {
    let trials = Trials::new(campaign.seed, None)?;
    let found = Mutex::new(Exposures::new());
    let found = || found.lock().expect("no holder panics");
    let try_program = |index: u64| -> Result<()> {
        let case = Case::parse("program", &trials.text(index))?;
        let settings = Settings::default();
        let (options, isa) = (settings.options(&case), settings.target(&case)?.speed);
        let output = |mutant| {
            ignore(mutant);
            optimize(&case, &options, &*isa).ok().map(|optimized| optimized.functions)
        };
        take_consulted();
        let right = output(None);
        for name in take_consulted().into_iter().filter(|name| names.iter().any(|one| one == name))
        {
            let settled = found().entry(name).or_default().caught.is_some();
            if settled || output(Some(name)) == right {
                continue;
            }
            let trial = trials.run(index..index + 1, &mut Statistics::default())?.remove(0);
            found().entry(name).and_modify(|exposure| {
                exposure.changed += 1;
                exposure.caught = exposure.caught.or(trial.failure.map(|_| index));
            });
        }
        progress();
        Ok(())
    };
    std::thread::scope(|scope| {
        let share = |job| campaign.indices.clone().skip(job).step_by(campaign.jobs);
        let jobs = (0..campaign.jobs).map(share);
        let jobs = jobs.map(|mut indices| scope.spawn(move || indices.try_for_each(try_program)));
        let jobs: Vec<_> = jobs.collect();
        jobs.into_iter().try_for_each(|job| job.join().expect("the fuzzer does not panic"))
    })?;
    Ok(found().clone())
}
