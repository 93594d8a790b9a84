//! Runs looplift on Wasmer's functions, with the facts that Wasmer guarantees.
//!
//! The patched back end keeps a [`Config`] in the `looplift` field of its own configuration. It
//! starts as the environment gives it, so an application needs no code of its own.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod calls;
mod facts;

pub use facts::Memory;
pub use looplift_runner::Request;

use looplift::Report;
use looplift::cranelift_codegen::ir::Function;
use looplift::cranelift_codegen::isa::TargetIsa;
use looplift::cranelift_codegen::settings::OptLevel;
use looplift_runner::{Runner, Settings};
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use wasmer_compiler::FunctionBodyData;
use wasmer_types::entity::{EntityRef, PrimaryMap};
use wasmer_types::{CompileError, LocalFunctionIndex, ModuleInfo};

type Observer = dyn Fn(&str, &Report) + Send + Sync;

/// looplift's settings for one compiler.
#[derive(Clone)]
pub struct Config {
    /// `None` if looplift is off. A compiler cannot fail to be made, so an error waits here.
    settings: Result<Option<Settings>, String>,
    observer: Option<Arc<Observer>>,
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("settings", &self.settings).finish_non_exhaustive()
    }
}

impl Config {
    /// What the `LOOPLIFT*` environment variables ask for.
    pub fn from_env() -> Self {
        Config { settings: resolve(&Request::from_env()), observer: None }
    }

    /// Replaces the settings with the environment's, as `edit` changes them. If they are wrong,
    /// each compilation fails with the reason.
    pub fn set(&mut self, edit: impl FnOnce(&mut Request)) -> &mut Self {
        let mut request = Request::from_env();
        edit(&mut request);
        self.settings = resolve(&request);
        self
    }

    /// Has each function's name and report given to `observer`, on the thread that compiles it.
    pub fn observe(
        &mut self,
        observer: impl Fn(&str, &Report) + Send + Sync + 'static,
    ) -> &mut Self {
        self.observer = Some(Arc::new(observer));
        self
    }

    /// A word for the engine's id that differs whenever the output may. Caches use the id in paths.
    pub fn id(&self) -> Option<String> {
        let key = match &self.settings {
            Ok(settings) => settings.as_ref()?.cache_key(),
            Err(error) => error.clone(),
        };
        Some(format!("looplift{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(key)))
    }

    /// Prepares to optimize a module's functions, unless they are to stay as they are.
    pub fn start<'a>(&'a self, module: Module<'a>) -> Result<Option<Session<'a>>, CompileError> {
        let error = |error| CompileError::Codegen(format!("looplift: {error}"));
        let settings = self.settings.clone().map_err(error)?;
        // A debugger expects to see each iteration.
        let wanted = !module.is_debugged && module.isa.flags().opt_level() != OptLevel::None;
        Ok(settings.filter(|_| wanted).map(|settings| Session {
            runner: Runner::new(settings),
            observer: self.observer.as_deref(),
            // A middleware may add calls that the module does not show.
            recursive: (!module.has_middleware).then(|| calls::recursive(&module)).flatten(),
            code_bytes: module.bodies.values().map(|body| body.data.len() as u64).sum(),
            hash: module.info.hash_string().unwrap_or_default(),
            module,
        }))
    }
}

fn resolve(request: &Request) -> Result<Option<Settings>, String> {
    match request.resolve()? {
        Some(settings) if settings.traces_guards() => {
            Err("`trace-guards` does not work in Wasmer".to_owned())
        }
        Some(settings) if settings.profile().is_some() => {
            Err("profiles do not work in Wasmer".to_owned())
        }
        settings => Ok(settings),
    }
}

/// A module that is about to be compiled.
pub struct Module<'a> {
    /// Its declarations.
    pub info: &'a ModuleInfo,
    /// Its code.
    pub bodies: &'a PrimaryMap<LocalFunctionIndex, FunctionBodyData<'a>>,
    /// The target.
    pub isa: &'a dyn TargetIsa,
    /// Whether a middleware rewrites the code.
    pub has_middleware: bool,
    /// Whether a debugger is to be told of the code.
    pub is_debugged: bool,
}

/// looplift, for one module. Several threads may use it at once.
pub struct Session<'a> {
    module: Module<'a>,
    runner: Runner,
    observer: Option<&'a Observer>,
    /// For each function, imports included, whether it may recurse.
    recursive: Option<Vec<bool>>,
    code_bytes: u64,
    hash: String,
}

impl Session<'_> {
    /// Optimizes the function with this index, which uses these memories.
    pub fn optimize(&self, func: &mut Function, local: LocalFunctionIndex, memories: &[Memory]) {
        let start = self.runner.now();
        let Module { info, bodies, isa, .. } = self.module;
        let index = info.func_index(local);
        let Some(mut facts) = facts::gather(func, memories) else { return };
        facts.module_share(bodies[local].data.len() as u64, self.code_bytes);
        if let Some(recursive) = &self.recursive {
            facts.may_recurse(recursive[index.index()]);
        } else if calls::is_leaf(func) {
            facts.may_recurse(false);
        }
        let (hash, name) = (&self.hash, info.get_function_name(index));
        let symbol = format!("wasm[{hash:.8}]::function[{}]::{name}", index.index());
        let report = self.runner.optimize(func, &symbol, isa, &facts, Report::default(), start);
        if let Some(observer) = self.observer {
            observer(&name, &report);
        }
    }
}
