//! Remarks with their place in a file.

use crate::case::{Case, CaseFunction};
use looplift::{Pass, Remark, Report};
use std::fmt;

/// One remark, as `--remarks` prints it.
#[derive(serde::Serialize)]
pub struct Located<'a> {
    pub file: &'a str,
    /// The line of the loop's header.
    pub line: usize,
    pub function: String,
    pub header: String,
    pub srcloc: Option<u32>,
    pub pass: Option<&'static str>,
    pub applied: bool,
    pub code: &'static str,
    pub message: String,
    pub hint: Option<&'static str>,
}

impl<'a> Located<'a> {
    pub fn new(case: &'a Case, function: &CaseFunction, remark: &Remark) -> Self {
        Located {
            file: &case.name,
            line: function.line_of(remark.header()),
            function: function.func.name.to_string(),
            header: remark.header().to_string(),
            srcloc: (!remark.srcloc().is_default()).then(|| remark.srcloc().bits()),
            pass: remark.pass().map(Pass::name),
            applied: remark.applied(),
            code: remark.code(),
            message: remark.to_string(),
            hint: remark.hint(),
        }
    }
}

/// The remarks of all functions, in order.
pub fn locate<'a>(case: &'a Case, reports: &[Report]) -> Vec<Located<'a>> {
    let per_function = case.functions.iter().zip(reports).map(|(function, report)| {
        report.remarks().iter().map(move |remark| Located::new(case, function, remark))
    });
    per_function.flatten().collect()
}

impl fmt::Display for Located<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: {} {}", self.file, self.line, self.function, self.header)?;
        if let Some(srcloc) = self.srcloc {
            write!(f, " @{srcloc:04x}")?;
        }
        let kind = if self.applied { "applied" } else { "missed" };
        write!(f, ": {kind} {} [{}]: {}", self.pass.unwrap_or("none"), self.code, self.message)?;
        self.hint.map_or(Ok(()), |hint| write!(f, " (hint: {hint})"))
    }
}
