//! The account of a schedule. No stage reads it back, but a plan must have one.

use super::form::kernel::Kernel;
use super::form::tree::accesses;
use super::lower::{Action, Panel, Step};
use super::schedule::Schedule;
use super::vector::{LONG_RUN, Style};
use crate::options::Options;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::Block;

reasons! {
    CHECKS "checks-guarded" "one guard replaces {0} checks";
    MEMORY "memory-guarded" "{0} loads or stores leave the loop behind an overlap guard";
    CALLS "calls-hoisted" "{0} invariant calls leave the loop";
    INTERRUPTS "interrupts-hoisted" "{0} fuel checks or polls leave the loop";
    ADDRESSES "addresses-shared" "the addresses advance with shared 64-bit counters";
    REROLLED "rerolled" "the body was {0} copies of one iteration";
    WINDOW "window-unrolled" "{0} short inner loops are unrolled";
    FUSED "fused" "the loop was joined to the one before it, which walks the same array";
    DISTRIBUTED "distributed" "the loop was split into {0}, so that a part could be reordered";
    INTERCHANGED "interchanged" "the loop now runs inside {0} of the loops that it held";
    TILED "tiled" "the nest is blocked for the cache, in tiles of {0} by {1}";
    STRIPS "tiled" "the nest is blocked for the cache, in strips of {0}";
    PACKED "packed-operand" "the product is blocked for each cache, and an operand is copied to panels of {0} by {1}";
    VECTORIZED "vectorized" "{0} iterations run at once in vector lanes";
    VECTORIZED_OUTER "vectorized-outer" "{0} iterations of this outer loop run at once in vector lanes";
    FILTERED "filtered" "{0} iterations are tested at once in vector lanes, and only those that pass run";
    LIBRARY "library-call" "a run of {0} bytes or more is one call to memset or memmove";
    JAMMED "jammed" "{0} iterations run side by side through the inner loop";
    TRIANGLE "jammed-triangle" "{0} iterations run side by side through the part of the inner loop that they share";
    SKEWED "skewed" "{0} iterations run side by side through the inner loop, each {1} behind the one before";
    UNIT_STRIDE "unit-stride" "the loop has a second version for strides of one element";
    UNROLLED "partly-unrolled" "the loop is unrolled by {0}";
}

/// A transform, the header of a loop, and what was done to it or why not.
pub type Remark = (Pass, Block, Result<Note, Note>);

/// What `schedule` did to the nest with the header `root`, which became `fast`, and what it refused.
/// `None` if it did nothing that has a name, as when there was no room for its one step.
pub fn remarks(
    options: &Options,
    root: Block,
    schedule: &Schedule,
    fast: &Kernel,
) -> Option<Vec<Remark>> {
    let savings = &fast.savings;
    let shared = options.is_enabled(Pass::StrengthReduce) && !accesses(&fast.body).is_empty();
    let whole = [
        (Pass::Unroll, savings.short_loops, &WINDOW),
        (Pass::GuardChecks, savings.checks, &CHECKS),
        (Pass::GuardMemory, savings.accesses, &MEMORY),
        (Pass::Licm, savings.calls, &CALLS),
        (Pass::Interrupts, savings.interrupts, &INTERRUPTS),
        (Pass::StrengthReduce, shared.into(), &ADDRESSES),
    ];
    let whole = whole.into_iter().filter(|saving| saving.1 > 0);
    let rerolled = savings
        .rerolled
        .iter()
        .map(|&(header, factor)| (Pass::Reroll, header, REROLLED.with(factor, 0)));
    let done = rerolled
        .chain(schedule.steps().flat_map(|step| {
            describe(step).into_iter().map(|(pass, note)| (pass, step.header, note))
        }))
        .chain(whole.map(|(pass, amount, reason)| (pass, root, reason.with(amount, 0))));
    let mut done = done.map(|(pass, header, note)| (pass, header, Ok(note))).peekable();
    done.peek()?;
    let refused = schedule.refusals.iter().map(|&(pass, header, note)| (pass, header, Err(note)));
    Some(done.chain(refused).collect())
}

fn describe(step: &Step) -> Vec<(Pass, Note)> {
    let (pass, reason, amount) = match step.action {
        Action::Unswitch(_) | Action::Expand(..) | Action::SinkLoad(_) => return Vec::new(),
        Action::Fuse => (Pass::Fuse, &FUSED, 0),
        Action::Distribute(ref parts) => (Pass::Distribute, &DISTRIBUTED, parts.len() as u64),
        Action::Interchange(depth) => (Pass::Interchange, &INTERCHANGED, depth as u64),
        Action::Tile([Some(rows), Some(columns)]) => {
            return vec![(Pass::Tile, TILED.with(rows as u64, columns as u64))];
        }
        Action::Tile([rows, columns]) => {
            (Pass::Tile, &STRIPS, rows.or(columns).unwrap_or(0) as u64)
        }
        Action::Panel(Panel { strips: [_, columns, terms], .. }) => {
            return vec![(Pass::Tile, PACKED.with(terms.1 as u64, columns.1 as u64))];
        }
        Action::Vectorize(ref vector, ref call) => {
            let reason = match vector.style {
                Style::Filter => &FILTERED,
                _ if vector.main.is_innermost() => &VECTORIZED,
                _ => &VECTORIZED_OUTER,
            };
            let call = call.as_ref().map(|_| LIBRARY.with(LONG_RUN as u64, 0));
            let notes = [reason.with(vector.lanes.into(), 0)].into_iter().chain(call);
            return notes.map(|note| (Pass::Vectorize, note)).collect();
        }
        Action::Stagger(ref group) => {
            let reason = if group.lag == 0 { &TRIANGLE } else { &SKEWED };
            return vec![(Pass::Jam, reason.with(group.rows.len() as u64, group.lag as u64))];
        }
        Action::Version(_) => (Pass::Vectorize, &UNIT_STRIDE, 0),
        Action::Jam(copies) => (Pass::Jam, &JAMMED, copies.into()),
        Action::Unroll(copies) => (Pass::PartialUnroll, &UNROLLED, copies.into()),
    };
    vec![(pass, reason.with(amount, 0))]
}
