//! Compiles a module, with or without looplift, and measures the compile.

use anyhow::{Context, Result, ensure};
use looplift_wasmtime_adapter::{Adapter, Settings, Statistics};
use looplift_wasmtime_host::{Artifact, Mode, Plugin, Program, cpu_time, engine};
use serde::Serialize;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use wasmtime::{CodeBuilder, Config, Engine};

/// A file's bytes. `-` is standard input.
pub struct Input<'a> {
    pub path: &'a Path,
    pub bytes: Vec<u8>,
}

impl<'a> Input<'a> {
    pub fn read(path: &'a Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = match path.to_str() {
            Some("-") => std::io::stdin().read_to_end(&mut bytes),
            _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
        };
        read.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Input { path, bytes })
    }
}

/// What one compile cost and produced.
#[derive(Clone, Serialize)]
pub struct Cost {
    /// The CPU time of the whole compile, looplift included.
    pub compile_ms: f64,
    /// The machine code of the module's own functions, without trampolines or padding.
    pub code_bytes: usize,
    #[serde(flatten)]
    pub statistics: Statistics,
}

impl Cost {
    /// Noise only ever adds time, so the faster of two compiles is the truer.
    pub fn keep_faster(&mut self, other: Cost) {
        if other.compile_ms < self.compile_ms {
            *self = other;
        }
    }
}

/// A recipe for engines. Each compile gets a fresh one, so that a bisection limit counts from the
/// module's first function.
#[derive(Clone)]
pub struct Compiler {
    pub mode: Mode,
    pub config: Config,
    pub settings: Option<Settings>,
}

impl Compiler {
    pub fn new(mode: Mode, settings: Option<Settings>) -> Self {
        Compiler { mode, config: mode.config(), settings }
    }

    pub fn compile(&self, input: &Input<'_>) -> Result<(Artifact, Cost)> {
        let adapter = self
            .settings
            .clone()
            .map(|it| Adapter::with_statistics(it).timed_by(cpu_time))
            .map(Arc::new);
        let (artifact, time) = self.build(input, adapter.clone().map(|it| it as _))?;
        let cost = Cost {
            compile_ms: time.as_secs_f64() * 1e3,
            code_bytes: artifact.functions().iter().map(|function| function.1.len()).sum(),
            statistics: adapter.map(|adapter| adapter.take_statistics()).unwrap_or_default(),
        };
        Ok((artifact, cost))
    }

    /// Compiles through `plugin`, in place of the settings, and gives the CPU time that took.
    pub fn build(
        &self,
        input: &Input<'_>,
        plugin: Option<Arc<dyn Plugin>>,
    ) -> Result<(Artifact, Duration)> {
        let compiled = Engine::detect_precompiled(&input.bytes).is_some();
        ensure!(!compiled, "it is compiled already: only `run` loads that, and only from a .cwasm");
        let engine = engine(&self.config, plugin)?;
        let mut builder = CodeBuilder::new(&engine);
        builder.wasm_binary_or_text(&input.bytes[..], Some(input.path))?;
        let start = cpu_time();
        Ok((Artifact::compile(&builder)?, cpu_time() - start))
    }

    /// Compiles and links a WASI command.
    pub fn program(&self, input: &Input<'_>) -> Result<(Program, Cost)> {
        let (artifact, cost) = self.compile(input)?;
        Ok((Program::new(artifact, self.mode)?, cost))
    }
}

impl std::fmt::Display for Compiler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", if self.settings.is_some() { "looplift" } else { "stock" }, self.mode)
    }
}

/// Names the file in an error.
pub fn about<T>(path: &Path, result: Result<T>) -> Result<T> {
    result.with_context(|| path.display().to_string())
}
