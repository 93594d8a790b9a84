//! The hottest loops, as text and as a web page.

use super::guards::Decisions;
use super::sampler::Measured;
use html_escape::encode_text;
use looplift::Remark;

const STYLE: &str = include_str!("../../../src/report.css");

/// One loop, and what there is to say about it.
struct Row<'a> {
    measured: &'a Measured,
    /// Each is a class of the style sheet, a label and a sentence.
    lines: Vec<(&'static str, &'static str, String)>,
}

pub struct Ranking<'a> {
    summary: String,
    rows: Vec<Row<'a>>,
}

impl<'a> Ranking<'a> {
    /// The `top` loops with the most time of their own. `measured` is in order of offset.
    pub fn new(measured: &'a [Measured], decisions: &Decisions, samples: u64, top: usize) -> Self {
        let mut ran: Vec<&Measured> = measured.iter().filter(|lp| lp.profile.entries > 0).collect();
        let key = |lp: &Measured| (lp.own_share, lp.profile.iterations);
        ran.sort_by(|a, b| key(b).partial_cmp(&key(a)).expect("a share is a number"));
        let summary = format!(
            "{} of {} loops ran, and took {} of {samples} samples",
            ran.len(),
            measured.len(),
            percent(ran.iter().map(|lp| lp.own_share).sum()),
        );
        let row = |lp| Row { measured: lp, lines: lines(lp, measured, decisions) };
        Ranking { summary, rows: ran.into_iter().take(top).map(row).collect() }
    }

    pub fn text(&self) -> String {
        let mut text = self.summary.clone();
        for row in &self.rows {
            let (share, place) = (percent(row.measured.own_share), row.place());
            text += &format!("\n\n{share:>6}  {place}: {}", row.trips());
            for (_, label, line) in &row.lines {
                text += &format!("\n        {label} {line}");
            }
        }
        text
    }

    pub fn html(&self, title: &str) -> String {
        let title = encode_text(title);
        let mut page = format!(
            "<!doctype html>\n<html lang='en'><meta charset='utf-8'>\n\
             <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
             <title>{title}: hottest loops</title>\n\
             <style>{STYLE}meter {{ width: 100%; }} h3 {{ overflow-wrap: anywhere; }}</style>\n\
             <h1>{title}</h1>\n<p>{}. A loop's time leaves out its inner loops and its callees.\n",
            self.summary
        );
        for row in &self.rows {
            let share = row.measured.own_share;
            page += &format!(
                "<section class='loop' style='--depth: 0'><h3>{} {} <small>{}</small></h3>\n\
                 <meter value='{share:.4}' aria-label='share of the time'></meter>\n<ul>",
                percent(share),
                encode_text(&row.place()),
                row.trips()
            );
            for (class, label, line) in &row.lines {
                let line = encode_text(line);
                page += &format!("<li><span class='{class}'>{label}</span><span>{line}</span>\n");
            }
            page += "</ul></section>\n";
        }
        page
    }
}

impl Row<'_> {
    fn place(&self) -> String {
        // A name comes from the module, and may hold anything.
        let Measured { function, profile, .. } = self.measured;
        format!("{} at {:#x}", function.escape_debug(), profile.offset)
    }

    fn trips(&self) -> String {
        let profile = &self.measured.profile;
        format!("entries {}, trips {}", profile.entries, profile.trips())
    }
}

/// What was done to the loop, alone or as part of a nest, then why no more was, then its guards.
fn lines(
    lp: &Measured,
    all: &[Measured],
    decisions: &Decisions,
) -> Vec<(&'static str, &'static str, String)> {
    let parent = |inner: &&Measured| {
        let outer = inner.parent.filter(|&outer| outer < inner.profile.offset)?;
        all.binary_search_by_key(&outer, |lp| lp.profile.offset).ok().map(|at| &all[at])
    };
    let (mut applied, mut missed, mut guards) = (Vec::new(), Vec::new(), Vec::new());
    for offset in std::iter::successors(Some(lp), parent).map(|lp| lp.profile.offset) {
        let own = offset == lp.profile.offset;
        let whose = if own { String::new() } else { format!(" (the outer loop at {offset:#x})") };
        for remark in decisions.remarks.get(&offset).into_iter().flatten() {
            if remark.applied() {
                applied.push(("applied", "applied", sentence(remark) + &whose));
            } else if own {
                missed.push(("missed", "missed", sentence(remark)));
            }
        }
        let ran =
            decisions.guards.iter().filter(|it| it.offset == Some(offset) && it.runs.get() > 0);
        guards.extend(ran.map(|guard| {
            let class =
                if guard.passes.get() > guard.runs.get() / 2 { "applied" } else { "missed" };
            (class, "guard", format!("{guard}{whose}"))
        }));
    }
    applied.dedup();
    [applied, missed, guards].concat()
}

fn sentence(remark: &Remark) -> String {
    let pass = remark.pass().map_or("none", |pass| pass.name());
    let hint = remark.hint().map_or_else(String::new, |hint| format!(" (hint: {hint})"));
    format!("{pass} [{}]: {remark}{hint}", remark.code())
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share.abs() * 100.0)
}
