//! Runs the library over a whole case.

use crate::case::{Case, CaseFunction};
use crate::failure::{Failure, FailureKind};
use crate::panics;
use anyhow::{Result, anyhow};
use cranelift_codegen::ir::{FuncRef, Function};
use cranelift_codegen::isa::TargetIsa;
use looplift::{Optimizer, Options, Report};

/// A case's functions after optimization, each with its report.
#[derive(Default)]
pub struct Optimized {
    pub functions: Vec<Function>,
    pub reports: Vec<Report>,
}

/// Optimizes every function of a verified case with one [`Optimizer`], and verifies the results.
pub fn optimize(case: &Case, options: &Options, isa: &dyn TargetIsa) -> Result<Optimized, Failure> {
    optimize_first(case.functions.len(), case, options, isa)
}

/// Like [`optimize`], for the first `count` functions.
pub fn optimize_first(
    count: usize,
    case: &Case,
    options: &Options,
    isa: &dyn TargetIsa,
) -> Result<Optimized, Failure> {
    let mut optimizer = Optimizer::with_options(isa, options.clone());
    let mut optimized = Optimized::default();
    for function in &case.functions[..count] {
        let mut func = function.func.clone();
        let fail = |kind, message| {
            Failure::new(kind, case, function.line, format!("{}: {message}", function.func.name))
        };
        let run = || {
            let body = |caller: &Function, callee: FuncRef| {
                let name =
                    caller.dfg.ext_funcs[callee].name.display(Some(&caller.params)).to_string();
                case.functions
                    .iter()
                    .map(|other| &other.func)
                    .find(|func| func.name.to_string() == name)
            };
            let inlined = case.inlines.then(|| optimizer.inline(&mut func, &function.facts, body));
            optimizer.run_with(&mut func, &function.facts).after(inlined.unwrap_or_default())
        };
        let report = panics::catch(run)
            .map_err(|panic| fail(FailureKind::Panic, format!("looplift panicked at {panic}")))?;
        panics::catch(|| cranelift_codegen::verify_function(&func, isa))
            .and_then(|result| result.map_err(|errors| errors.0[0].to_string()))
            .map_err(|error| {
                fail(FailureKind::Invalid, format!("the output is invalid: {error}"))
            })?;
        if report.loops_changed() == 0 && func != function.func {
            return Err(fail(FailureKind::Invalid, "it changed, but no remark says so".to_owned()));
        }
        optimized.functions.push(func);
        optimized.reports.push(report);
    }
    Ok(optimized)
}

/// The library's description of a function's loops.
pub fn analyze(function: &CaseFunction, options: &Options, isa: &dyn TargetIsa) -> Result<String> {
    let mut optimizer = Optimizer::with_options(isa, options.clone());
    panics::catch(|| optimizer.analyze(&function.func, &function.facts))
        .map_err(|panic| anyhow!("{}: looplift panicked at {panic}", function.func.name))
}
