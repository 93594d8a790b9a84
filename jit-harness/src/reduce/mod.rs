//! Shrinks a case while it stays interesting.
//!
//! Every candidate must parse and verify, and its original must still return or trap in time, so
//! the result is a case like any other. Candidates are text: lines of the file go first, then
//! instructions, branches and parameters, then the numbers in the calls, until nothing more can go.

mod edits;

use crate::oracle::{self, FailureKind};
use crate::{Case, Settings};
use anyhow::{Result, bail};
use cranelift_codegen::ir::Function;
use edits::Edit;
use looplift::Pass;
use std::time::Duration;

/// Edits often make a loop endless, so the time for a call follows from what the input needs.
const MIN_TIMEOUT: Duration = Duration::from_millis(5);

/// Says whether a case, given as text, is interesting.
pub type Test<'a> = &'a dyn Fn(&str) -> Result<bool>;

enum Goal<'a> {
    Fails(FailureKind),
    Passes(Test<'a>),
}

struct Reducer<'a> {
    best: Case,
    settings: &'a Settings,
    goal: Goal<'a>,
    timeout: Duration,
    shrunk: &'a dyn Fn(&Case),
}

/// Returns the text of a smaller case that `test` accepts, or without one, that fails in the same
/// way. `shrunk` sees each improvement.
pub fn reduce(
    case: Case,
    settings: &Settings,
    test: Option<Test>,
    shrunk: &dyn Fn(&Case),
) -> Result<String> {
    let (options, target) = (settings.options(&case), settings.target(&case)?);
    let check = |timeout| oracle::check_within(&case, &options, &target, timeout).failure;
    // Only the original sets the time: the failure may be that the optimized code never ends.
    let mut needed = MIN_TIMEOUT;
    while needed < oracle::TIMEOUT
        && check(needed).is_some_and(|failure| failure.kind == FailureKind::Original)
    {
        needed *= 4;
    }
    let timeout = 4 * needed;
    let failure = check(timeout);
    let goal = match (failure, test) {
        (Some(failure), _) if is_unusable(failure.kind) => bail!("{failure}"),
        (_, Some(test)) if test(&case.text)? => Goal::Passes(test),
        (_, Some(_)) => bail!("{}: the test does not find this file interesting", case.name),
        (Some(failure), None) => Goal::Fails(failure.kind),
        (None, None) => {
            bail!("{}: every check passes; to shrink it anyway, give --test", case.name)
        }
    };
    let mut reducer = Reducer { best: case, settings, goal, timeout, shrunk };
    reducer.drop_lines()?;
    reducer.drop_passes()?;
    loop {
        let before = size(&reducer.best);
        for function in 0..reducer.best.functions.len() {
            edits::ALL.iter().try_for_each(|&edit| reducer.edit(function, edit))?;
        }
        reducer.drop_lines()?;
        reducer.drop_functions()?;
        reducer.shrink_arguments()?;
        if size(&reducer.best) == before {
            return Ok(reducer.best.text);
        }
    }
}

fn is_unusable(kind: FailureKind) -> bool {
    matches!(kind, FailureKind::Input | FailureKind::Original)
}

/// Every accepted change lowers this, so reducing ends.
fn size(case: &Case) -> (usize, usize) {
    (case.functions.iter().map(|function| edits::weight(&function.func)).sum(), case.text.len())
}

/// Tries `remove` on ranges of `0..count`, from long to short and from the back, so that a success
/// leaves the positions still to be tried in place.
fn sweep(
    count: usize,
    mut remove: impl FnMut(std::ops::Range<usize>) -> Result<bool>,
) -> Result<()> {
    let (mut count, mut length) = (count, count.div_ceil(2));
    while length > 0 {
        for start in (0..count).step_by(length).rev() {
            let range = start..count.min(start + length);
            count -= if remove(range.clone())? { range.len() } else { 0 };
        }
        length /= 2;
    }
    Ok(())
}

impl Reducer<'_> {
    /// Makes `text` the best case if it is interesting and, unless `may_grow`, smaller.
    fn attempt(&mut self, text: &str, may_grow: bool) -> Result<bool> {
        let Ok(case) = Case::parse(&self.best.name, text) else { return Ok(false) };
        if !may_grow && size(&case) >= size(&self.best) {
            return Ok(false);
        }
        let (options, target) = (self.settings.options(&case), self.settings.target(&case)?);
        let failure = oracle::check_within(&case, &options, &target, self.timeout).failure;
        let kind = failure.map(|failure| failure.kind);
        let interesting = match self.goal {
            Goal::Fails(wanted) => kind == Some(wanted),
            Goal::Passes(test) => !kind.is_some_and(is_unusable) && test(text)?,
        };
        if interesting {
            (self.shrunk)(&case);
            self.best = case;
        }
        Ok(interesting)
    }

    fn lines(&self) -> Vec<String> {
        self.best.text.lines().map(|line| format!("{line}\n")).collect()
    }

    /// Drops directives, other comments and declarations.
    fn drop_lines(&mut self) -> Result<()> {
        let droppable = |lines: &[String]| -> Vec<usize> {
            // Without canonical NaNs, a difference in a payload could pass for the failure.
            let starts = [";", "ss", "gv", "sig", "fn", "region"];
            let may_go = |line: &str| {
                starts.iter().any(|start| line.trim_start().starts_with(start))
                    && !line.contains("nan_canonicalization")
            };
            (0..lines.len()).filter(|&at| may_go(&lines[at])).collect()
        };
        sweep(droppable(&self.lines()).len(), |range| {
            let mut lines = self.lines();
            for &at in droppable(&lines).get(range).unwrap_or_default() {
                lines[at].clear();
            }
            self.attempt(&lines.concat(), false)
        })
    }

    /// Replaces the file's choice of transforms with the fewest that will do.
    fn drop_passes(&mut self) -> Result<()> {
        let options = self.settings.options(&self.best);
        let mut passes: Vec<Pass> =
            Pass::ALL.iter().copied().filter(|&pass| options.is_enabled(pass)).collect();
        let mut lines = self.lines();
        lines.retain(|line| !line.starts_with("; passes:") && !line.starts_with("; disable:"));
        let rest = lines.concat();
        sweep(passes.len(), |range| {
            let mut fewer = passes.clone();
            fewer.drain(range);
            let names: Vec<_> = fewer.iter().map(|pass| pass.name()).collect();
            let list = if names.is_empty() { "none".to_owned() } else { names.join(",") };
            let accepted = self.attempt(&format!("; passes: {list}\n{rest}"), true)?;
            if accepted {
                passes = fewer;
            }
            Ok(accepted)
        })
    }

    fn drop_functions(&mut self) -> Result<()> {
        for index in (0..self.best.functions.len()).rev() {
            let mut text = self.best.text.clone();
            text.replace_range(self.best.functions[index].span.clone(), "");
            self.attempt(&format!("{}\n", text.trim_end()), false)?;
        }
        Ok(())
    }

    /// Applies `edit` to as many instructions of a function as it can.
    fn edit(&mut self, function: usize, edit: Edit) -> Result<()> {
        let sites = |func: &Function| {
            let changes = |&inst: &_| edit(&mut func.clone(), inst);
            edits::instructions(func).into_iter().filter(changes).collect::<Vec<_>>()
        };
        let mut current = sites(&self.best.functions[function].func);
        sweep(current.len(), |range| {
            let mut functions = self.best.originals();
            let func = &mut functions[function];
            for &inst in current.get(range).unwrap_or_default().iter().rev() {
                edit(func, inst);
            }
            edits::tidy(func);
            let accepted = self.attempt(&self.best.print(&functions), false)?;
            if accepted {
                current = sites(&self.best.functions[function].func);
            }
            Ok(accepted)
        })
    }

    /// Makes the arguments of calls shorter, and drops what the calls are expected to do.
    fn shrink_arguments(&mut self) -> Result<()> {
        for line in self.best.checks.iter().map(|check| check.call.line - 1).collect::<Vec<_>>() {
            let mut lines = self.lines();
            let original = lines[line].clone();
            let Some((head, rest)) = original.split_once('(') else { continue };
            let list = rest.split(')').next().unwrap_or_default();
            let mut arguments: Vec<&str> = list.split(',').map(str::trim).collect();
            let mut accepts = |arguments: &[&str]| {
                lines[line] = format!("{head}({})\n", arguments.join(", "));
                self.attempt(&lines.concat(), false)
            };
            accepts(&arguments)?;
            for at in 0..arguments.len() {
                for simpler in ["0", "1", "2", "4", "8"] {
                    let old = std::mem::replace(&mut arguments[at], simpler);
                    if !accepts(&arguments)? {
                        arguments[at] = old;
                    }
                }
            }
        }
        Ok(())
    }
}
