//! Benchmark results as a table.

use super::{Ratios, Results, Row};

const HEADINGS: [&str; 7] =
    ["Program", "Baseline ms", "ms", "Speed-up", "Compile time", "Code size", "Loops changed"];

type Cells = [String; HEADINGS.len()];

pub fn render(results: &Results, markdown: bool) -> String {
    let mut rows = vec![HEADINGS.map(String::from)];
    rows.extend(results.modules.iter().map(|row| cells(row, markdown)));
    let [speedup, compile, code] = ratio_cells(&results.geomean);
    let blank = String::new;
    rows.push(["Geometric mean".to_owned(), blank(), blank(), speedup, compile, code, blank()]);

    let Results { subject, baseline, rounds, .. } = results;
    let mut lines = vec![
        format!("{subject} against {baseline}, mean CPU time of at least {rounds} runs"),
        blank(),
    ];
    lines.extend(if markdown { markdown_lines(&rows) } else { aligned_lines(&rows) });
    lines.push(blank());
    lines.extend(results.modules.iter().map(|row| changes(row, markdown)));
    for row in &results.modules {
        lines.extend(row.difference.iter().map(|how| format!("\n{}: DIFFERS: {how}", row.name)));
    }
    lines.join("\n")
}

/// Which functions changed. Cranelift does not align loops, so the others' times still vary with
/// where they land.
fn changes(row: &Row, markdown: bool) -> String {
    const SHOWN: usize = 4;
    let all = &row.changed_functions;
    let names: Vec<_> =
        all.iter().take(SHOWN).map(|name| name.escape_debug().to_string()).collect();
    let rest = match all.len() - names.len() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let line = match all.len() {
        0 => format!("{}: no function's code changed, so any difference is noise", row.name),
        _ => format!("{}: code is unchanged except in {}{rest}", row.name, names.join(", ")),
    };
    if markdown { format!("- {}", escape(&line)) } else { line }
}

fn cells(row: &Row, markdown: bool) -> Cells {
    let name = if markdown { escape(&row.name) } else { row.name.clone() };
    let [before, after] = [&row.baseline, &row.subject].map(|side| format!("{:.2}", side.run_ms));
    let [speedup, compile, code] = ratio_cells(&row.ratios);
    let statistics = &row.subject.cost.statistics;
    let loops = format!("{} of {}", statistics.loops_changed, statistics.loops);
    [name, before, after, speedup, compile, code, loops]
}

fn ratio_cells(ratios: &Ratios) -> [String; 3] {
    [ratios.speedup, ratios.compile_ratio, ratios.code_ratio].map(|ratio| format!("{ratio:.2}x"))
}

/// Keeps a file's name from being read as Markdown or HTML.
fn escape(name: &str) -> String {
    let escape = |c: char| "\\|`*<[&".contains(c).then_some('\\').into_iter().chain([c]);
    name.chars().flat_map(escape).collect()
}

fn markdown_lines(rows: &[Cells]) -> Vec<String> {
    let mut lines: Vec<String> =
        rows.iter().map(|row| format!("| {} |", row.join(" | "))).collect();
    lines.insert(1, format!("|---|{}", "--:|".repeat(HEADINGS.len() - 1)));
    lines
}

fn aligned_lines(rows: &[Cells]) -> Vec<String> {
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &Cells| {
        let figures =
            row.iter().zip(widths).skip(1).map(|(cell, width)| format!("  {cell:>width$}"));
        format!("{:1$}{2}", row[0], widths[0], figures.collect::<String>()).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
