//! The entry point.

use crate::{Facts, Options, Report};
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::TargetIsa;

/// Optimizes the loops of one function after another.
pub struct Optimizer {
    options: Options,
}

impl Optimizer {
    /// An optimizer for `isa` at the default level.
    pub fn new(isa: &dyn TargetIsa) -> Self {
        Optimizer::with_options(isa, Options::default())
    }

    /// An optimizer for `isa` with the given settings.
    pub fn with_options(_isa: &dyn TargetIsa, options: Options) -> Self {
        Optimizer { options }
    }

    /// Optimizes `func`, which must pass Cranelift's verifier.
    pub fn run(&mut self, func: &mut Function) -> Report {
        self.run_with(func, &Facts::new())
    }

    /// Optimizes `func`, relying on `facts`.
    pub fn run_with(&mut self, _func: &mut Function, _facts: &Facts) -> Report {
        Report::default()
    }

    /// Describes each loop of `func` and the evolution of its values, as text for people.
    pub fn analyze(&mut self, _func: &Function, _facts: &Facts) -> String {
        String::new()
    }
}
