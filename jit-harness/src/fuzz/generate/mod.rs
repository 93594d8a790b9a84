//! Makes a case file from a seed.
//!
//! A template drafts a kernel, mutations move it toward an illegal neighbour, and one of several
//! styles lowers it to CLIF. The calls are chosen last, from the kernel's footprint, so that every
//! loop ends and every flag and fact is true.

mod ast;
mod borders;
mod calls;
mod draft;
mod faults;
mod footprint;
mod frontends;
mod hazards;
mod irregular;
mod lanes;
mod lower;
mod mutate;
mod nests;
mod packs;
mod simd;
mod singles;
mod style;
mod values;
mod wild;

use super::random::Random;
use ast::{Home, Kernel, PITCH, Stmt};
use cranelift_codegen::ir::types::{F32, F64};
use draft::Draft;
use looplift::{Options, Pass};
use style::{Interrupt, MEMORY, Style, control};

/// The last function of every case, which does all of its setup:
/// `words[i] = (words[i] & keep) + first + i * step`.
const FILL: &str = "\
function %fill(i64, i64, i64, i64, i64) {
block0(v0: i64, v1: i64, v2: i64, v3: i64, v4: i64):
    jump block1(v0, v3)
block1(v5: i64, v6: i64):
    v7 = load.i64 v5
    v8 = band v7, v2
    v9 = iadd v8, v6
    store v9, v5
    v10 = iconst.i64 8
    v11 = iadd v5, v10
    v12 = iadd v6, v4
    v13 = icmp ult v11, v1
    brif v13, block1(v11, v12), block2
block2:
    return
}
";

/// A generated case.
pub struct Generated {
    pub template: &'static str,
    /// The kernel is the first function, and the setup is the last.
    pub text: String,
}

/// Draws one program. `flags` are settings that the file should carry, such as `has_avx=false`.
pub fn generate(random: &Random, flags: &str) -> Generated {
    // Without SSSE3 a shuffle is a call into the embedder.
    if !flags.contains("has_ssse3=false") && random.percent(6) {
        return Generated { template: "vector-input", text: simd::case(random, flags) };
    }
    if !flags.contains("has_ssse3=false") && random.percent(3) {
        let text = format!("{}\n{FILL}", lanes::case(random, flags));
        return Generated { template: "lanes", text };
    }
    if random.percent(14) {
        let family = random.weighted(&[
            (7, frontends::case as fn(_, _) -> _),
            (5, irregular::case),
            (2, borders::case),
        ]);
        let (template, text) = family(random, flags);
        return Generated { template, text: format!("{text}\n{FILL}") };
    }
    loop {
        let (template, style, kernel) = if random.percent(5) {
            let (name, style, template) = random.weighted(faults::SCENES);
            let style = style(random);
            let draft = Draft::new(random, &style);
            let kernel = Kernel { body: template(&draft), ..draft.kernel.into_inner() };
            (name, style, kernel)
        } else {
            let style = Style::new(random);
            let (name, kernel) = kernel(random, &style);
            (name, style, kernel)
        };
        let calls = calls::choose(random, &kernel, &style);
        if calls.len() < 3 {
            continue;
        }
        let lowered = lower::lower(random, &kernel, &style);
        let mut lines = vec![format!("template: {template}"), format!("memory: {MEMORY}")];
        lines.extend(settings(random, &style));
        // The nest tier would take most of these loops first.
        if packs::TEMPLATES.iter().any(|entry| entry.1.0 == template) && random.percent(60) {
            lines.push(format!(
                "passes: pack{}",
                random.pick(&["", ",licm,rotate", ",unroll,promote"])
            ));
        }
        lines.extend((!flags.is_empty()).then(|| format!("set: {flags}")));
        // CLIF leaves the payload of a computed NaN open.
        lines.push("set: enable_nan_canonicalization=true".to_owned());
        lines.extend(setup(random, &kernel, &style));
        lines.extend(calls.iter().map(|arguments| format!("call: %kernel({arguments})")));
        lines.extend(lowered.directives);
        let header: String = lines.iter().flat_map(|line| ["; ", line, "\n"]).collect();
        return Generated { template, text: format!("{header}{}\n{FILL}", lowered.text) };
    }
}

fn kernel(random: &Random, style: &Style) -> (&'static str, Kernel) {
    let draft = Draft::new(random, style);
    let may_fault = !style.notrap.contains(&true) && style.regions != style::Regions::PerArray;
    // A float that is misaligned, or that a length is written over, has too many bits to sum exactly.
    let few_bits = !style.misaligned && style.lengths != style::Lengths::Cell;
    let (name, body) = if draft.lane.is_float() && few_bits && random.percent(3) {
        ("exact-sum", singles::exact_sum(&draft))
    } else if may_fault && random.percent(2) {
        ("unbounded-search", singles::unbounded_search(&draft))
    } else if random.percent(2) {
        ("wide", hazards::wide(&draft))
    } else {
        let (name, mut body) = template(&draft);
        for _ in 0..random.pick(&[0, 0, 0, 1, 1, 2]) {
            draft.mutate(&mut body);
        }
        draft.spoil_copies(&mut body);
        (name, body)
    };
    (name, Kernel { body, ..draft.kernel.into_inner() })
}

fn template(draft: &Draft) -> (&'static str, Vec<Stmt>) {
    let random = draft.random;
    if random.percent(30) {
        let (name, template) = random.weighted(nests::TEMPLATES);
        return (name, template(draft));
    }
    let families = [(26, hazards::TEMPLATES), (60, singles::TEMPLATES), (14, packs::TEMPLATES)];
    let (name, template) = random.weighted(random.weighted(&families));
    if random.percent(88) {
        return (name, template(draft));
    }
    let outer = draft.each(1, |row| {
        draft
            .origin
            .replace(row * random.pick(&[draft.size(PITCH), draft.size(0), 1.into(), 0.into()]));
        template(draft)
    });
    (name, vec![outer])
}

/// Directives that choose the optimizer's options.
fn settings(random: &Random, style: &Style) -> Vec<String> {
    let mut set = vec!["set: verify=1".to_owned()];
    let mut maybe = |percent, key: &str, value: String| {
        if random.percent(percent) {
            set.push(format!("set: {key}={value}"));
        }
    };
    maybe(20, "level", random.pick(&["cheap", "numeric", "numeric"]).to_owned());
    maybe(65, "force", random.between(1, 1 << 30).to_string());
    maybe(10, "unroll.threshold", random.pick(&[0, 20, 300]).to_string());
    maybe(10, "peel.max-iterations", random.between(0, 5).to_string());
    maybe(2, "budget.loop-size", random.between(5, 60).to_string());
    let polls = if style.interrupt == Interrupt::Epoch { 70 } else { 0 };
    maybe(polls, "poll.interval", random.pick(&[1, 2, 7, 16, 50, 300]).to_string());
    let traces = Options::KEYS.iter().any(|key| key.0 == "trace-guards");
    maybe(if traces { 15 } else { 0 }, "trace-guards", "1".to_owned());

    // An early transform can take a loop away from a later one, so some programs run a few only.
    let share = random.weighted(&[(6, 0), (2, 15), (1, 50), (1, 85)]);
    let off: Vec<_> =
        Pass::ALL.iter().filter(|_| random.percent(share)).map(|pass| pass.name()).collect();
    set.extend((!off.is_empty()).then(|| format!("disable: {}", off.join(","))));
    set
}

/// Directives that prepare the arena.
fn setup(random: &Random, kernel: &Kernel, style: &Style) -> Vec<String> {
    let mut lines = Vec::new();
    let mut fill = |from: i64, words: i64, keep: u64, first: String, step: i64| {
        let to = from + 8 * words;
        lines.push(format!("setup: %fill(mem+{from}, mem+{to}, {keep:#x}, {first}, {step})"));
    };
    // Floats of like magnitude make a change in the order of a sum show; small integers make
    // comparisons come out equal.
    let in_arena = kernel.arrays.iter().filter(|array| matches!(array.home, Home::Pointer(_)));
    let float = in_arena.map(|array| array.ty).find(|ty| ty.is_float());
    let shape: Option<(u64, u64)> = match (float, kernel.exact_sums) {
        (Some(F32), true) => Some((0x81f0_0000_81f0_0000, 0x3e00_0000_3e00_0000)),
        (Some(F64), true) => Some((0x803e_0000_0000_0000, 0x3fc0_0000_0000_0000)),
        _ if random.percent(8) => None,
        (Some(F32), _) => Some((0x81ff_ffff_81ff_ffff, 0x3e00_0000_3e00_0000)),
        (Some(_), _) => Some((0x803f_ffff_ffff_ffff, 0x3fc0_0000_0000_0000)),
        _ => {
            random.percent(20).then(|| (random.pick(&[7, 0x7_0000_0007, 0x0303_0303_0303_0303]), 0))
        }
    };
    if let Some((keep, first)) = shape {
        fill(style.data, (MEMORY - style.data) / 8, keep, format!("{first:#x}"), 0);
    }
    if kernel.searches {
        fill(MEMORY - 8, 1, u64::MAX >> random.pick(&[8, 16, 32, 63]) & !1, "0".to_owned(), 0);
    }
    if let Some(wasm) = style.wasm {
        fill(control::HEAP_BASE.into(), 1, 0, format!("mem+{}", style.data), 0);
        fill(control::HEAP_BOUND.into(), 1, 0, wasm.bound.to_string(), 0);
    } else if style.has_row_table() && kernel.depth > 1 {
        let (first, pitch) = (control::FIRST_ROW, style.row_pitch);
        let table = i64::from(control::ROWS) + 8 * first;
        fill(table, control::LAST_ROW - first + 1, 0, (first * pitch).to_string(), pitch);
    }
    if style.writable < MEMORY {
        lines.push(format!("read-only: {}..{MEMORY}", style.writable));
    }
    lines
}
