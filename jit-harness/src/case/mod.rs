//! Case files: CLIF whose comments say how to call it and what to expect.

mod call;
mod configure;
mod parse;
mod print;
mod scan;

pub use call::{Arg, Call, Check, Expected};

use crate::expect::Expectation;
use crate::settings::Settings;
use anyhow::{Context, Result, anyhow, ensure};
use cranelift_codegen::ir::Function;
use cranelift_codegen::ir::entities::AnyEntity;
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::Flags;
use cranelift_reader::SourceMap;
use looplift::Facts;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// The unit of arena sizes and of read-only ranges.
pub const PAGE: usize = 4096;
/// The largest arena. The oracle holds three copies of it.
pub const MAX_MEMORY: usize = 1 << 30;
/// The largest file, which keeps a wrong path such as a disk image from filling memory.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// A parsed case file.
#[derive(Clone)]
pub struct Case {
    /// The file's name, for messages.
    pub name: String,
    /// The file's text, with `\n` line ends.
    pub text: String,
    pub functions: Vec<CaseFunction>,
    /// The size of the arena.
    pub memory: usize,
    /// The parts of the arena that cannot be written once the setup has run.
    pub read_only: Vec<Range<usize>>,
    pub setup: Vec<Call>,
    pub checks: Vec<Check>,
    /// Read-only symbols, named with their `%`.
    pub data: Vec<(String, Vec<u8>)>,
    /// The `set:`, `passes:` and `disable:` directives.
    pub settings: Settings,
    /// Cranelift's `set` lines.
    pub flags: Flags,
    /// Cranelift's `target` lines.
    pub isas: Vec<OwnedTargetIsa>,
    /// What the file is for, if not for any machine that Cranelift compiles to here.
    pub only_for: Option<String>,
    /// Whether some function states `faults-are-fatal`.
    pub faults_are_fatal: bool,
    /// Whether the optimizer is given the bodies of the file's functions, to inline.
    pub inlines: bool,
}

/// A function with the directives that apply to it.
#[derive(Clone)]
pub struct CaseFunction {
    pub func: Function,
    pub facts: Facts,
    /// Each with its line.
    pub expectations: Vec<(usize, Expectation)>,
    /// The line of the `function` keyword.
    pub line: usize,
    /// From that keyword to the closing brace, in [`Case::text`].
    pub span: Range<usize>,
    map: Arc<SourceMap>,
}

impl CaseFunction {
    /// What follows `keyword` in each of the function's facts that starts with it.
    pub fn stated(&self, keyword: &str) -> Vec<String> {
        let lines = self.facts.to_string();
        let rest = |line: &str| Some(line.strip_prefix(keyword)?.strip_prefix(' ')?.to_owned());
        lines.lines().filter_map(rest).collect()
    }

    /// The line that defines a block, instruction or other entity, or else the function's.
    pub fn line_of(&self, entity: impl Into<AnyEntity>) -> usize {
        self.map.location(entity.into()).map_or(self.line, |at| at.line_number)
    }
}

/// Reads a file, or standard input for `-`. Returns a name for messages, and the text.
pub fn read(path: &Path) -> Result<(String, String)> {
    let stdin = path == Path::new("-");
    let name = if stdin { "<stdin>".to_owned() } else { path.display().to_string() };
    let source: Box<dyn Read> = if stdin {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path).with_context(|| name.clone())?)
    };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).with_context(|| name.clone())?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{name}: larger than {} MiB",
        MAX_FILE_BYTES >> 20
    );
    Ok((name, encoding_rs::UTF_8.decode(&bytes).0.into_owned()))
}

impl Case {
    /// Reads and parses a file, or standard input for `-`.
    pub fn load(path: &Path) -> Result<Case> {
        let (name, text) = read(path)?;
        Case::parse(&name, &text)
    }

    /// Runs Cranelift's verifier on every function.
    pub fn verify(&self, isa: &dyn TargetIsa) -> Result<()> {
        for function in &self.functions {
            let func = &function.func;
            let (line, message) =
                match crate::panics::catch(|| cranelift_codegen::verify_function(func, isa)) {
                    Ok(Ok(())) => continue,
                    Ok(Err(errors)) => {
                        let first = &errors.0[0];
                        (function.line_of(first.location), first.message.clone())
                    }
                    Err(panic) => (function.line, format!("the verifier panicked at {panic}")),
                };
            return Err(anyhow!("{}:{line}: {} is invalid: {message}", self.name, func.name));
        }
        Ok(())
    }

    /// If none of the file's own targets can run on this machine, why: a phrase such as "is for s390x".
    pub fn runs_here(&self) -> Result<(), String> {
        if let Some(target) = &self.only_for {
            return Err(format!("is for {target}"));
        }
        let target = Settings::default().target(self);
        target.map_err(|error| format!("has unusable flags: {error}"))?.runs_here()
    }

    /// The functions as they were written.
    pub fn originals(&self) -> Vec<Function> {
        self.functions.iter().map(|function| function.func.clone()).collect()
    }
}
