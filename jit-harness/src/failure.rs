//! Why a case failed.

use crate::case::Case;
use std::fmt;

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FailureKind {
    /// The original does not verify, compile or link.
    Input,
    /// The original crashes, hangs, or does not do what the file says.
    Original,
    /// The original differs between Cranelift's own optimization levels.
    Cranelift,
    /// The optimizer panicked, which includes its own verification after each rewrite.
    Panic,
    /// The optimized function does not verify or compile.
    Invalid,
    /// The optimized function behaves differently.
    Mismatch,
    /// It gives the same results, but breaks a promise about pages, threads, fuel, polls or stack.
    Guarantee,
    /// An `expect:` line does not hold.
    Expectation,
}

/// Why a case failed. The message starts with the file and line.
#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn new(kind: FailureKind, case: &Case, line: usize, message: impl fmt::Display) -> Self {
        Failure { kind, message: format!("{}:{line}: {message}", case.name) }
    }

    /// Whether a check found something wrong, as opposed to the input being unusable.
    pub fn is_finding(&self) -> bool {
        self.kind != FailureKind::Input
    }

    pub(crate) fn input(error: anyhow::Error) -> Self {
        Failure { kind: FailureKind::Input, message: format!("{error:#}") }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
