//! Speed-ups as a bar chart. The scale is logarithmic, so a halving is as long as a doubling.

use super::Results;
use html_escape::encode_text;
use std::collections::BTreeMap;

const WIDTH: f64 = 800.0;
/// The plot's edges. Names are to its left, and the figures to its right.
const LEFT: f64 = 200.0;
const RIGHT: f64 = 720.0;
const TOP: f64 = 86.0;
const LINE: f64 = 18.0;
const MAX_NAME: usize = 26;

const STYLE: &str = "text{font:12px system-ui,sans-serif;fill:#1f2328}.end{text-anchor:end}\
.bold{font-weight:600}.title{font-size:15px}.tick{text-anchor:middle;fill:#59636e}";
const GAIN: &str = "#6aa5e8";
const MEAN: &str = "#2563b0";
const LOSS: &str = "#e5786d";
/// Peers differ in shape as well as colour.
const MARKS: [(&str, &str); 4] = [
    ("#1f2328", "m0 -5l5 5l-5 5l-5 -5z"),
    ("#e08600", "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0 -8 0"),
    ("#1a7f37", "m-3.5 -3.5h7v7h-7z"),
    ("#8250df", "m0 -5l5 9h-10z"),
];

struct Bar<'a> {
    name: String,
    speedup: f64,
    peers: &'a BTreeMap<&'static str, f64>,
    is_mean: bool,
}

/// The bars from top to bottom, with `None` for a gap.
fn bars(results: &Results) -> Vec<Option<Bar<'_>>> {
    let mut bars = Vec::new();
    let bar = |name, speedup, peers, is_mean| Some(Bar { name, speedup, peers, is_mean });
    for (folder, rows, means) in results.groups() {
        if results.folders.len() > 1 {
            bars.push(bar(format!("{folder} (geomean)"), means.speedup, &means.peers, true));
        }
        bars.extend(rows.iter().map(|row| bar(row.name.clone(), row.speedup, &row.peers, false)));
        bars.push(None);
    }
    bars.push(bar(
        "all (geomean)".to_owned(),
        results.overall.speedup,
        &results.overall.peers,
        true,
    ));
    bars
}

fn mark(index: usize, x: f64, y: f64) -> String {
    let (colour, shape) = MARKS[index % MARKS.len()];
    format!("<path d='M{x:.1} {y}{shape}' fill='{colour}' stroke='#fff' stroke-width='.7'/>\n")
}

fn label(x: f64, y: f64, class: &str, text: &str) -> String {
    format!("<text x='{x:.1}' y='{}' class='{class}'>{}</text>\n", y + 4.0, encode_text(text))
}

/// A self-contained picture.
pub fn chart(results: &Results) -> String {
    let bars = bars(results);
    let values = bars.iter().flatten().flat_map(|bar| bar.peers.values().chain([&bar.speedup]));
    let (low, high) = values.fold((-0.2_f64, 1.0_f64), |(low, high), value| {
        (low.min(value.log2() - 0.1), high.max(value.log2() + 0.1))
    });
    let x = |value: f64| LEFT + (value.log2() - low) / (high - low) * (RIGHT - LEFT);
    let bottom = TOP + LINE * (bars.len() as f64 - 0.5);
    let height = bottom + 30.0;

    let mut out = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' role='img'>\n<title>Speed-up of each benchmark</title>\n\
         <style>{STYLE}</style>\n<rect width='100%' height='100%' fill='#fff'/>\n"
    );
    out +=
        &label(16.0, 20.0, "bold title", "Speed-up over Cranelift at opt_level=speed (log scale)");
    out += &format!("<rect x='16' y='38' width='18' height='12' fill='{GAIN}'/>\n");
    out += &label(40.0, 44.0, "", "looplift");
    for (index, peer) in results.overall.peers.keys().enumerate() {
        let at = 125.0 + 110.0 * index as f64;
        out += &(mark(index, at, 44.0) + &label(at + 10.0, 44.0, "", peer));
    }
    let stride = ((high - low) / 10.0).ceil() as i32;
    for power in (low.ceil() as i32..=high as i32).filter(|power| power % stride == 0) {
        let (at, colour) = (x(2f64.powi(power)), if power == 0 { "#59636e" } else { "#e1e4e8" });
        let text = if power < 0 {
            format!("1/{}", 2f64.powi(-power))
        } else {
            format!("{}x", 2f64.powi(power))
        };
        out += &format!("<path d='M{at:.1} {}V{bottom}' stroke='{colour}'/>\n", TOP - LINE / 2.0);
        out += &(label(at, TOP - LINE, "tick", &text) + &label(at, bottom + 11.0, "tick", &text));
    }
    for (line, bar) in bars.iter().enumerate() {
        let Some(bar) = bar else { continue };
        let y = TOP + LINE * line as f64;
        let class = if bar.is_mean { "end bold" } else { "end" };
        let colour = match bar.is_mean {
            _ if bar.speedup < 1.0 => LOSS,
            true => MEAN,
            false => GAIN,
        };
        let mut name: String =
            bar.name.chars().filter(|c| !c.is_control()).take(MAX_NAME).collect();
        name.extend((bar.name.chars().count() > MAX_NAME).then_some('…'));
        let (from, to) = (x(bar.speedup.min(1.0)), x(bar.speedup.max(1.0)));
        out += &label(LEFT - 8.0, y, class, &name);
        let (top, length) = (y - 6.0, to - from);
        out += &format!(
            "<rect x='{from:.1}' y='{top}' width='{length:.1}' height='12' fill='{colour}'/>\n"
        );
        out += &label(WIDTH - 16.0, y, class, &format!("{:.2}x", bar.speedup));
        for (index, peer) in results.overall.peers.keys().enumerate() {
            out.extend(bar.peers.get(peer).map(|&speedup| mark(index, x(speedup), y)));
        }
    }
    out + "</svg>\n"
}
