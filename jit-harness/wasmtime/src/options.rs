//! The options that every command takes.

use anyhow::{Error, Result, ensure};
use looplift_wasmtime_adapter::{Request, Settings};
use looplift_wasmtime_host::{Invocation, Mode};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Options {
    /// Turn looplift off
    #[arg(long)]
    stock: bool,
    #[command(flatten)]
    pub mode: Mode,
    /// Open a directory for the program, as HOST or HOST::GUEST
    #[arg(long, value_name = "DIR")]
    dir: Vec<String>,
    /// cheap, default or numeric [env: LOOPLIFT]
    #[arg(long)]
    level: Option<String>,
    /// Run only these transforms [env: LOOPLIFT_PASSES]
    #[arg(long, value_name = "A,B")]
    passes: Vec<String>,
    /// Do not run these transforms [env: LOOPLIFT_DISABLE]
    #[arg(long, value_name = "A,B")]
    disable: Vec<String>,
    /// Set one of looplift's options [env: LOOPLIFT_SET]
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Let float results change: reassociate-floats, fuse-multiply-add [env: LOOPLIFT_PERMIT]
    #[arg(long, value_name = "A,B")]
    permit: Vec<String>,
    /// Stop rewriting after N rewrites, for bisection [env: LOOPLIFT_LIMIT]
    #[arg(long, value_name = "N")]
    limit: Option<String>,
    /// Print each decision to standard error, as text or json [env: LOOPLIFT_REMARKS]
    #[arg(long, value_name = "FORMAT", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "text")]
    remarks: Option<String>,
    /// Write each function that has a loop as CLIF, before and after [env: LOOPLIFT_DUMP]
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    /// Spend compile time where this file, from `profile -o`, says it pays [env: LOOPLIFT_PROFILE]
    #[arg(long, value_name = "FILE")]
    use_profile: Option<PathBuf>,
}

impl Options {
    /// looplift's settings, or `None` for stock Wasmtime. An option overrides its variable.
    pub fn settings(&self) -> Result<Option<Settings>> {
        let settings = self.traceable_settings()?;
        let traces = settings.as_ref().is_some_and(Settings::traces_guards);
        ensure!(
            !traces,
            "`trace-guards` works only in `run` and `profile`, which print its counts"
        );
        Ok(settings)
    }

    /// The same, for a command that counts guards under `trace-guards`.
    pub fn traceable_settings(&self) -> Result<Option<Settings>> {
        let env = Request::from_env();
        let list = |items: &[String]| (!items.is_empty()).then(|| items.join(","));
        let request = Request {
            level: self.level.clone().or(env.level),
            passes: list(&self.passes).or(env.passes),
            disable: list(&self.disable).or(env.disable),
            set: list(&self.set).or(env.set),
            permit: list(&self.permit).or(env.permit),
            limit: self.limit.clone().or(env.limit),
            remarks: self.remarks.clone().or(env.remarks),
            dump: self.dump.clone().or(env.dump),
            profile: self.use_profile.clone().or(env.profile),
        };
        Ok(request.resolve().map_err(Error::msg)?.filter(|_| !self.stock))
    }

    /// A run of `module` with no arguments, on the terminal.
    pub fn invocation(&self, module: &Path) -> Invocation {
        let open = |dir: &String| {
            let (host, guest) = dir.split_once("::").unwrap_or((dir, dir));
            (PathBuf::from(host), guest.to_owned())
        };
        let name = module.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let dirs = self.dir.iter().map(open).collect();
        Invocation { args: vec![name], dirs, ..Invocation::default() }
    }

    /// A run that can be compared with another. As Sightglass expects, the module's own directory
    /// is its `.`, unless `--dir` names one.
    pub fn repeatable_invocation(&self, module: &Path) -> Invocation {
        let mut invocation = Invocation { repeatable: true, ..self.invocation(module) };
        if !invocation.dirs.iter().any(|dir| dir.1 == ".") {
            let home = Path::new(".").join(module.parent().unwrap_or(Path::new("")));
            invocation.dirs.insert(0, (home, ".".to_owned()));
        }
        invocation
    }
}
