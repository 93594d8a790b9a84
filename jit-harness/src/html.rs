//! One self-contained page on what happened to a file.

use crate::case::{Case, CaseFunction};
use crate::jit;
use crate::optimize::Optimized;
use crate::remarks::Located;

use cranelift_codegen::ir::{Block, Function};
use cranelift_codegen::isa::TargetIsa;
use html_escape::encode_text;
use looplift::Report;
use std::collections::HashMap;

/// Deeper loops are indented no further; each one states its depth.
const MAX_INDENT: usize = 8;

fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// The page for a case and its optimized functions.
pub fn report(case: &Case, optimized: &Optimized, isa: &dyn TargetIsa) -> String {
    let (mut index, mut sections) = (String::new(), String::new());
    let results = optimized.functions.iter().zip(&optimized.reports);
    for (id, (function, (func, report))) in case.functions.iter().zip(results).enumerate() {
        let name = encode_text(&func.name.to_string()).into_owned();
        let [before, after] = [&function.func, func].map(|func| machine_code(func, isa));
        index += &format!(
            "<tr><td><a href='#f{id}'>{name}</a><td>{}<td>{}<td>{}<td>{}\n",
            report.loops().len(),
            report.loops_changed(),
            before.0,
            after.0,
        );
        sections += &format!(
            "<section id='f{id}'><h2>{name} <small>line {}</small></h2>\n{}{}{}</section>\n",
            function.line,
            loop_tree(case, function, report, id),
            side_by_side(
                "CLIF",
                &listing(&function.func.to_string(), Some(id)),
                &listing(&func.to_string(), None),
                report.rewrites() > 0
            ),
            side_by_side(
                "Machine code",
                &listing(&before.1, None),
                &listing(&after.1, None),
                false
            ),
        );
    }
    let loops = count(optimized.reports.iter().map(|report| report.loops().len()).sum(), "loop");
    let changed: usize = optimized.reports.iter().map(Report::loops_changed).sum();
    format!(
        "<!doctype html>\n<html lang='en'><meta charset='utf-8'>\n\
         <meta name='viewport' content='width=device-width,initial-scale=1'>\n\
         <title>{file} - looplift</title>\n<style>\n{style}</style>\n\
         <h1>{file}</h1>\n<p>looplift changed {changed} of {loops}, for {triple}.</p>\n\
         <table><tr><th>Function<th>Loops<th>Changed<th>Bytes before<th>Bytes after\n{index}</table>\n\
         {sections}</html>\n",
        file = encode_text(&case.name),
        style = include_str!("report.css"),
        triple = encode_text(&isa.triple().to_string()),
    )
}

/// The size and the listing, or why Cranelift has neither.
fn machine_code(func: &Function, isa: &dyn TargetIsa) -> (String, String) {
    match jit::compile(func.clone(), isa, true) {
        Ok(code) => (code.code_buffer().len().to_string(), code.vcode.unwrap_or_default()),
        Err(error) => (String::new(), format!("{error:#}")),
    }
}

/// Each loop under its parent, with the decisions about it.
fn loop_tree(case: &Case, function: &CaseFunction, report: &Report, id: usize) -> String {
    let mut remarks: HashMap<Block, String> = HashMap::new();
    for remark in report.remarks() {
        *remarks.entry(remark.header()).or_default() +=
            &item(&Located::new(case, function, remark));
    }
    let mut nests: HashMap<Block, String> = HashMap::new();
    for (header, text) in report.nests() {
        *nests.entry(*header).or_default() += &format!(
            "<details><summary>Kernel, dependences, schedule and guard</summary>\
             <pre>{}</pre></details>\n",
            encode_text(text)
        );
    }
    let mut children: HashMap<Option<Block>, Vec<Block>> = HashMap::new();
    for &(header, parent) in report.loops() {
        children.entry(parent).or_default().push(header);
    }
    // A cycle that is not a natural loop has remarks but no place in the tree.
    let listed: std::collections::HashSet<Block> =
        report.loops().iter().map(|entry| entry.0).collect();
    children
        .entry(None)
        .or_default()
        .extend(remarks.keys().filter(|&block| !listed.contains(block)));

    let mut out = String::new();
    let mut stack = vec![(None, 0)];
    while let Some((node, depth)) = stack.pop() {
        let mut inner = children.remove(&node).unwrap_or_default();
        inner.sort_by_key(|&header| std::cmp::Reverse((function.line_of(header), header)));
        stack.extend(inner.into_iter().map(|header| (Some(header), depth + 1)));
        let Some(header) = node else { continue };
        out += &format!(
            "<div class='loop' style='--depth:{}'><h3><a href='#f{id}-{header}'>{header}</a> \
             <small>depth {depth}, line {}</small></h3><ul>\n{}</ul>{}</div>\n",
            MAX_INDENT.min(depth - 1),
            function.line_of(header),
            remarks.get(&header).map_or("<li><small>No remarks.</small>", String::as_str),
            nests.get(&header).map_or("", String::as_str),
        );
    }
    if out.is_empty() { "<p>No loops.</p>\n".to_owned() } else { out }
}

fn item(remark: &Located) -> String {
    let kind = if remark.applied { "applied" } else { "missed" };
    let srcloc = remark.srcloc.map(|srcloc| format!(" @{srcloc:04x}")).unwrap_or_default();
    let hint =
        remark.hint.map(|hint| format!("<div class='hint'>Hint: {}</div>", encode_text(hint)));
    format!(
        "<li><span class='{kind}'>{kind}</span><div><b>{}</b> {} <small>[{}]{srcloc}</small>{}</div>\n",
        remark.pass.unwrap_or_default(),
        encode_text(&remark.message),
        encode_text(remark.code),
        hint.unwrap_or_default(),
    )
}

/// Code with its labels in bold. With the function's `id`, the loop tree can link to them.
fn listing(code: &str, id: Option<usize>) -> String {
    let line = |line: &str| {
        let text = encode_text(line);
        let Some(rest) = line.trim_start().strip_prefix("block") else {
            return format!("{text}\n");
        };
        let number: String = rest.chars().take_while(char::is_ascii_digit).collect();
        let anchor = id.map(|id| format!(" id='f{id}-block{number}'")).unwrap_or_default();
        format!("<b{anchor}>{text}</b>\n")
    };
    code.lines().map(line).collect()
}

fn side_by_side(title: &str, before: &str, after: &str, open: bool) -> String {
    format!(
        "<details{}><summary>{title}</summary><div class='pair'>\n\
         <div><h4>Before</h4><pre>{before}</pre></div>\n\
         <div><h4>After</h4><pre>{after}</pre></div></div></details>\n",
        if open { " open" } else { "" }
    )
}
