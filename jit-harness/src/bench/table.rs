//! Results as a table, for a terminal or for Markdown.

use super::{Means, Results, Row};
use std::collections::BTreeMap;

fn ratio(value: f64) -> String {
    format!("{value:.2}x")
}

/// Three significant digits, or more before the point.
fn ms(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

/// The transforms by what they contribute, most first.
fn contributions(each_pass: &BTreeMap<&'static str, f64>) -> String {
    let mut passes: Vec<_> = each_pass.iter().collect();
    passes.sort_by(|a, b| b.1.total_cmp(a.1));
    passes
        .iter()
        .map(|(name, gain)| format!("{name} {}", ratio(**gain)))
        .collect::<Vec<_>>()
        .join(", ")
}

/// One line's cells. A mean has no `row`, and so no absolute figures.
fn cells(name: String, row: Option<&Row>, means: &Means, overall: &Means) -> Vec<String> {
    let absolute = |get: fn(&Row) -> String| row.map(get).unwrap_or_default();
    let mut cells =
        vec![name, absolute(|row| ms(row.stock_ms)), absolute(|row| ms(row.optimized_ms))];
    cells.push(ratio(means.speedup));
    let peers = overall.peers.keys().map(|peer| means.peers.get(peer).copied());
    cells.extend(peers.map(|speedup| speedup.map(ratio).unwrap_or_default()));
    cells.extend([
        absolute(|row| ms(row.looplift_ms)),
        absolute(|row| ms(row.optimized_compile_ms)),
    ]);
    cells.push(ratio(means.compile_ratio));
    if overall.llvm_compile_ratio.is_some() {
        cells
            .push(means.llvm_compile_ratio.map(|ratio| format!("{ratio:.0}x")).unwrap_or_default());
    }
    cells.extend([absolute(|row| row.optimized_code_bytes.to_string()), ratio(means.code_ratio)]);
    cells.push(match row {
        Some(row) if row.each_pass.is_empty() => row.applied.join(", "),
        _ => contributions(&means.each_pass),
    });
    cells
}

fn lines(results: &Results) -> Vec<Vec<String>> {
    let overall = &results.overall;
    let mut header = vec!["Benchmark", "Stock ms", "New ms", "Speed-up"];
    header.extend(overall.peers.keys());
    header.extend(["looplift ms", "Cranelift ms", "Compile"]);
    header.extend(overall.llvm_compile_ratio.map(|_| "LLVM compile"));
    header.extend(["Bytes", "Code", "Transforms"]);
    let mut lines = vec![header.into_iter().map(str::to_owned).collect()];
    for (folder, rows, means) in results.groups() {
        for row in rows {
            let name = format!("{folder}/{}", row.name).trim_start_matches("./").to_owned();
            lines.push(cells(name, Some(row), &Means::of(&[row]), overall));
        }
        if results.folders.len() > 1 {
            lines.push(cells(format!("Geomean of {folder}"), None, means, overall));
        }
    }
    if overall.count > 1 {
        lines.push(cells("Geomean of all".to_owned(), None, overall, overall));
    }
    lines
}

/// What the columns mean, and the peak.
fn notes(results: &Results) -> String {
    let overall = &results.overall;
    let mut notes = Vec::new();
    if overall.count > 0 {
        notes.push(
            "Compile is the time of looplift and Cranelift, and Code the size, relative to stock.",
        );
    }
    if !overall.peers.is_empty() {
        notes.push("A peer's column is its speed-up over stock.");
        notes.push(
            "LLVM compile is the time of opt -O3 and llc over that of looplift and Cranelift.",
        );
    }
    if !overall.each_pass.is_empty() {
        notes.push("A transform's figure is the time without it over the time with it.");
    }
    let peak = results.peak.as_ref().map(|peak| {
        let (single, double) = (peak.f32_gflops, peak.f64_gflops);
        format!("128-bit multiply-and-add peak: {single:.1} GFLOP/s in f32, {double:.1} in f64.")
    });
    notes.extend(peak.as_deref());
    notes.join("\n") + "\n"
}

/// Aligned columns.
pub fn text(results: &Results) -> String {
    if results.benchmarks.is_empty() {
        return notes(results);
    }
    let lines = lines(results);
    let last = lines[0].len() - 1;
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<usize> = (0..last).filter_map(width).collect();
    let mut out = String::new();
    for line in &lines {
        let mut text = format!("{:1$}", line[0], widths[0]);
        for column in 1..last {
            text += &format!("  {:>1$}", line[column], widths[column]);
        }
        out += format!("{text}  {}", line[last]).trim_end();
        out += "\n";
    }
    out + "\n" + &notes(results)
}

/// A GitHub table, with the means in bold.
pub fn markdown(results: &Results) -> String {
    let mut out = String::new();
    for (index, line) in lines(results).iter().enumerate() {
        let is_mean = line[1].is_empty();
        for cell in line {
            let escape = |c: char| "\\|*_`<>[]&".contains(c).then_some('\\').into_iter().chain([c]);
            let cell: String = cell.chars().flat_map(escape).collect();
            out += &if is_mean && !cell.is_empty() {
                format!("| **{cell}** ")
            } else {
                format!("| {cell} ")
            };
        }
        out += "|\n";
        if index == 0 {
            out += &format!("|---|{}---|\n", "--:|".repeat(line.len() - 2));
        }
    }
    out + "\n" + &notes(results)
}
