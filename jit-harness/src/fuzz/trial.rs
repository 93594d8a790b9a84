//! Tries one program cheaply, and leaves any doubt to the oracle.
//!
//! Compiling is nearly all of the cost. So the original is compiled once, with the fast register
//! allocator, the optimized kernel once, and neither has its NaNs canonicalized. Whatever looks
//! wrong then is judged again by [`oracle::check_within`], exactly as `looplift run` would.

use super::generate::{Generated, generate};
use super::random::Random;
use super::{Statistics, Trial};
use crate::jit::{self, Program, Sandbox};
use crate::optimize::{Optimized, optimize_first};
use crate::oracle::{self, Failure, FailureKind};
use crate::target::{self, Cpu, Target};
use crate::{Case, Settings, blame, cross, guarantees};
use anyhow::Result;
use cranelift_codegen::isa::OwnedTargetIsa;
use std::time::Duration;
use target_lexicon::{Architecture, Triple};

/// Thousands of times what a generated call takes.
pub const TIMEOUT: Duration = Duration::from_millis(500);

/// A level of processor features.
struct Machine {
    /// The flags that take the host down to this level.
    flags: String,
    target: Target,
    reference: OwnedTargetIsa,
}

pub struct Trials {
    seed: u64,
    foreign: Option<Triple>,
    machines: Vec<Machine>,
}

fn machine(cpu: Cpu, host: &Target) -> Result<Option<Machine>> {
    let with = |overrides: &[(String, String)]| {
        Target::new(target::builder(None, Some(cpu))?, &target::default_flags(), overrides)
    };
    let target = with(&[])?;
    let pairs = target.speed.isa_flags().into_iter().zip(host.speed.isa_flags());
    let dropped = pairs.filter(|(here, host)| here.as_bool() != host.as_bool());
    let flags =
        dropped.map(|(flag, _)| format!("{}=false", flag.name)).collect::<Vec<_>>().join(" ");
    let reference = with(&[("regalloc_algorithm".to_owned(), "single_pass".to_owned())])?.none;
    Ok(target.runs_here().is_ok().then_some(Machine { flags, target, reference }))
}

impl Trials {
    pub fn new(seed: u64, target: Option<Triple>) -> Result<Trials> {
        let foreign = target.filter(|triple| !cross::is_host(triple));
        let (host, mut machines) = (Target::host()?, Vec::new());
        let levels: &[Cpu] = match Triple::host().architecture {
            Architecture::X86_64 => {
                &[Cpu::Baseline, Cpu::Sse42, Cpu::Avx2, Cpu::Native, Cpu::Native]
            }
            _ => &[Cpu::Native],
        };
        for &cpu in levels {
            machines.extend(machine(cpu, &host)?);
        }
        Ok(Trials { seed, foreign, machines })
    }

    /// How many programs [`run`](Trials::run) should be given at once.
    pub fn batch(&self) -> u64 {
        if self.foreign.as_ref().is_some_and(cross::is_emulated) { cross::BATCH as u64 } else { 1 }
    }

    fn draw(&self, index: u64) -> (Generated, &Machine, Random) {
        let random = Random::new(self.seed, index);
        let machine = &self.machines[random.below(self.machines.len())];
        let flags = if self.foreign.is_some() { "" } else { &machine.flags };
        (generate(&random, flags), machine, random)
    }

    #[cfg(feature = "mutants")]
    pub fn text(&self, index: u64) -> String {
        self.draw(index).0.text
    }

    pub fn template(&self, index: u64) -> &'static str {
        self.draw(index).0.template
    }

    pub fn run(
        &self,
        indices: impl Iterator<Item = u64>,
        statistics: &mut Statistics,
    ) -> Result<Vec<Trial>> {
        let (mut trials, mut foreign) = (Vec::new(), Vec::new());
        for index in indices {
            let name = format!("fuzz-{}-{index}.clif", self.seed);
            let (text, failure) = blame::on_death(&name, || -> Result<_> {
                let (Generated { template, text }, machine, random) = self.draw(index);
                let mut case = Case::parse(&name, &text)?;
                let mut failure = None;
                if self.foreign.is_some() {
                    foreign.push((template, case));
                } else if quick(&mut case, template, machine, &random, statistics).is_none() {
                    let settings = Settings::default();
                    let (options, target) = (settings.options(&case), settings.target(&case)?);
                    failure = oracle::check_within(&case, &options, &target, TIMEOUT).failure;
                    statistics.cleared += u64::from(failure.is_none());
                }
                Ok((text, failure))
            })?;
            trials.push(Trial { name, text, failure });
        }
        if self.foreign.is_some() {
            let settings = Settings { target: self.foreign.clone(), ..Settings::default() };
            let (templates, cases): (Vec<_>, Vec<_>) = foreign.into_iter().unzip();
            let names: Vec<&str> = trials.iter().map(|trial| &*trial.name).collect();
            let names = format!("one of {}", names.join(", "));
            let verdicts = blame::on_death(&names, || cross::check(&cases, &settings, TIMEOUT))?;
            for ((trial, template), verdict) in trials.iter_mut().zip(templates).zip(verdicts) {
                statistics.count_program(template, verdict.reports.first());
                verdict.outcomes.iter().for_each(|outcome| statistics.count_call(outcome));
                trial.failure = verdict.failure;
            }
        }
        // These back ends cannot compile every original: riscv64 has no vectors at its baseline.
        let incomplete = self.foreign.as_ref().is_some_and(|triple| !cross::is_emulated(triple));
        for trial in &mut trials {
            let is_cranelifts = |failure: &mut Failure| {
                failure.kind == FailureKind::Cranelift
                    || incomplete && failure.kind == FailureKind::Input
            };
            statistics.cranelift += u64::from(trial.failure.take_if(is_cranelifts).is_some());
        }
        Ok(trials)
    }
}

/// Returns something if the kernel passes.
fn quick(
    case: &mut Case,
    template: &'static str,
    machine: &Machine,
    random: &Random,
    statistics: &mut Statistics,
) -> Option<()> {
    let options = Settings::default().options(case);
    let optimized = optimize_first(1, case, &options, &*machine.target.speed).ok();
    statistics.count_program(template, optimized.as_ref().map(|optimized| &optimized.reports[0]));
    let Optimized { functions: mut kernel, .. } = optimized?;
    let mut functions = case.originals();
    if kernel[0] == functions[0] {
        return Some(());
    }
    // The last function is the setup. It runs once, and every call starts from a copy of its work.
    let helpers = functions.len() - 1;
    let linked = helpers + usize::from(!case.setup.is_empty());
    let reference = Program::new(case, &functions[..linked], &machine.reference).ok()?;
    std::mem::swap(&mut functions[0], &mut kernel[0]);
    // Users compile for speed, but there Cranelift can hide a fault by moving or deleting code.
    let isa = if random.percent(30) { &machine.target.speed } else { &machine.reference };
    let candidate = Program::new(case, &functions[..helpers], isa).ok()?;
    let set_up = |sandbox: &mut Sandbox| {
        sandbox.set_up(case, &reference, TIMEOUT).ok()?;
        sandbox.arena.start = sandbox.arena.bytes().to_vec();
        Some(())
    };
    Sandbox::with(set_up).ok()??;
    let setup = std::mem::take(&mut case.setup);
    jit::take_guard_counts();
    let compared = case.checks.iter().try_for_each(|check| {
        let outcome = oracle::compare(case, check, &reference, &[("", &candidate)], TIMEOUT);
        outcome.ok().map(|outcome| statistics.count_call(&outcome))
    });
    statistics.count_guards(jit::take_guard_counts());
    // Counting takes up to three more compilations, so most programs that state no such fact skip it.
    let kernel = &case.functions[0];
    let at_stake = ["shared", "fuel-check"].iter().any(|fact| !kernel.stated(fact).is_empty());
    let compared = compared.filter(|()| {
        let (functions, linker) = (&functions[..helpers], &machine.reference);
        !random.percent(if at_stake { 60 } else { 15 })
            || guarantees::check(case, functions, &machine.target, linker, TIMEOUT).is_ok()
    });
    case.setup = setup;
    Sandbox::with(|sandbox| sandbox.arena.start.clear()).ok().and(compared)
}
