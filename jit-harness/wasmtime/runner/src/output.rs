//! Remarks and CLIF dumps.

use looplift::cranelift_codegen::Context;
use looplift::cranelift_codegen::ir::Function;
use looplift::{Facts, Remark, Report};
use std::io::Write;
use std::path::Path;

/// Leaves room for the suffix within the 255 bytes that file systems allow.
const MAX_STEM: usize = 120;

/// How remarks are printed. Both forms have one remark a line.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    pub fn parse(name: &str) -> Result<Self, String> {
        match name {
            "text" => Ok(Format::Text),
            "json" => Ok(Format::Json),
            _ => Err(format!("remarks are `text` or `json`, not `{name}`")),
        }
    }
}

/// Writes in one piece, so that threads do not interleave. A closed stream must not fail a compile.
pub fn to_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

pub fn print_remarks(format: Format, symbol: &str, report: &Report) {
    let line = |remark| match format {
        Format::Text => text_line(symbol, remark),
        Format::Json => json_line(symbol, remark),
    };
    to_stderr(&report.remarks().iter().map(line).collect::<String>());
}

/// Source locations are byte offsets into the module.
fn offset(remark: &Remark) -> Option<u32> {
    (!remark.srcloc().is_default()).then(|| remark.srcloc().bits())
}

fn text_line(symbol: &str, remark: &Remark) -> String {
    // A name comes from the module, and may hold anything.
    let symbol = symbol.escape_debug();
    let place = offset(remark).map_or_else(String::new, |offset| format!(" at {offset:#x}"));
    let verdict = if remark.applied() { "applied" } else { "missed" };
    let pass = remark.pass().map_or("none", |pass| pass.name());
    let hint = remark.hint().map_or_else(String::new, |hint| format!(" (hint: {hint})"));
    let (header, code) = (remark.header(), remark.code());
    format!("{symbol}{place}, {header}: {verdict} {pass} [{code}]: {remark}{hint}\n")
}

fn json_line(symbol: &str, remark: &Remark) -> String {
    let object = serde_json::json!({
        "function": symbol,
        "offset": offset(remark),
        "header": remark.header().to_string(),
        "pass": remark.pass().map(|pass| pass.name()),
        "applied": remark.applied(),
        "code": remark.code(),
        "message": remark.to_string(),
        "hint": remark.hint(),
    });
    format!("{object}\n")
}

/// Asked ahead of the optimizer, so that the input is on disk even if the optimizer panics.
pub fn has_loop(func: &Function) -> bool {
    let mut context = Context::for_function(func.clone());
    context.flowgraph();
    context.compute_loop_analysis();
    context.loop_analysis.loops().next().is_some()
}

/// Writes `wasm[0]::function[7]::main` to `0-7-main.STAGE.clif`, with its facts.
pub fn dump(directory: &Path, stage: &str, func: &Function, symbol: &str, facts: &Facts) {
    let name = symbol.replacen("wasm[", "", 1).replacen("function[", "", 1);
    let words = name.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let mut stem = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    stem.truncate(MAX_STEM);

    let facts: String = facts.to_string().lines().map(|f| format!("    ; fact: {f}\n")).collect();
    let clif = func.display().to_string().replacen('\n', &format!("\n{facts}"), 1);
    let path = directory.join(format!("{stem}.{stage}.clif"));
    if let Err(error) = std::fs::write(&path, format!("; {}\n{clif}", symbol.escape_debug())) {
        to_stderr(&format!("looplift: cannot write {}: {error}\n", path.display()));
    }
}
