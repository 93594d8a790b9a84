//! Options, as a case file or the command line gives them.

use crate::target::{self, Cpu, Target};
use anyhow::{Context, Result, anyhow, bail};
use looplift::{Options, Pass};
use target_lexicon::Triple;

/// What to optimize with, and for which machine. The default changes nothing.
#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Optimizer", about = None, long_about = None)]
pub struct Settings {
    /// How much code growth and compile time to spend
    #[arg(long, value_parser = ["cheap", "default", "numeric"])]
    pub level: Option<String>,
    /// Run only these transforms, or `none` (`looplift list` names them)
    #[arg(long, value_name = "A,B", value_parser = parse_passes)]
    pub passes: Option<PassList>,
    /// Leave out these transforms
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = parse_pass)]
    pub disable: Vec<Pass>,
    /// Set an option of looplift, or a Cranelift flag such as has_avx2=false
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    pub set: Vec<(String, String)>,
    /// The processor features to compile for [default: the file's `target` line, or native]
    #[arg(long)]
    pub cpu: Option<Cpu>,
    /// Compile for this target. `run` emulates aarch64, and only compiles for other foreign ones
    #[arg(long, value_name = "TRIPLE", value_parser = target::parse_triple)]
    pub target: Option<Triple>,
}

/// An alias, so that clap takes the list as one value and an empty one stays distinct from none.
type PassList = Vec<Pass>;

pub(crate) fn parse_pass(name: &str) -> Result<Pass> {
    Pass::from_name(name).ok_or_else(|| {
        let names: Vec<_> = Pass::ALL.iter().map(|pass| pass.name()).collect();
        anyhow!("unknown transform `{name}`; the transforms are {}", names.join(", "))
    })
}

pub(crate) fn parse_passes(list: &str) -> Result<Vec<Pass>> {
    let names = list.split(',').map(str::trim);
    names.filter(|name| !matches!(*name, "" | "none")).map(parse_pass).collect()
}

pub(crate) fn is_option(key: &str) -> bool {
    Options::KEYS.iter().any(|entry| entry.0 == key)
}

pub(crate) fn parse_assignment(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("expected KEY=VALUE")?;
    let (key, value) = (key.trim(), value.trim());
    if is_option(key) || !target::is_flag(key, value)? {
        Options::default().set(key, value)?;
    }
    Ok((key.to_owned(), value.to_owned()))
}

impl Settings {
    /// Fails if these settings ask for code that this machine cannot run.
    pub fn require_host(&self) -> Result<()> {
        let isa = target::builder(self.target.clone(), self.cpu)?;
        if let Err(reason) = Target::new(isa, &target::default_flags(), &self.set)?.runs_here() {
            bail!("cannot run code that {reason}");
        }
        Ok(())
    }
}
