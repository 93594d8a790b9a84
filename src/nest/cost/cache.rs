//! What a nest loses to cache misses that another order of its iterations would avoid.
//!
//! A cache keeps what the innermost few loops touch, if that fits, and the next loop out reuses
//! it. The loops further out fetch it all again. So the misses of an array are the lines that those
//! loops touch in it, once for each of their runs.

use super::{Jams, Length, reached_loops};
use crate::machine::{CACHE_LINE, Cache, Machine};
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Access, Loop, Stmt, accesses};
use smallvec::SmallVec;

/// The count of a loop whose length is unknown, in a run that is large enough to miss.
const LARGE_TRIPS: f32 = 2048.0;
/// The share of such a nest's iterations that are taken to be in large runs.
const LARGE_SHARE: f32 = 0.125;
/// The strip lengths that tiling considers.
const STRIPS: [i64; 5] = [8, 32, 256, 512, 1024];
/// Cycles to start and finish a short innermost loop.
const STRIP_CYCLES: f32 = 8.0;

/// A loop as the cache sees it: each of its `trips` moves the counter on by `step`.
#[derive(Clone, Copy)]
struct Level {
    counter: NodeId,
    step: f32,
    trips: f32,
}

/// What one access touches in some loops.
struct Footprint {
    /// Runs of consecutive lines, and the lines in all of them.
    rows: f32,
    lines: f32,
    /// Whether the distance between the rows is, or may be, a large power of two.
    conflicts: bool,
}

fn footprint(nodes: &Nodes, access: &Access, levels: &[Level]) -> Footprint {
    let strides = levels.iter().map(|level| {
        let moved =
            access.base.is_some_and(|base| nodes.depends(base, |node| node == level.counter));
        let bytes = access.stride(level.counter).as_constant().filter(|_| !moved);
        (bytes.map_or(f32::INFINITY, |bytes| bytes.unsigned_abs() as f32 * level.step), level.trips)
    });
    let mut strides: SmallVec<[(f32, f32); 8]> = strides.collect();
    strides.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut bytes, mut rows, mut conflicts) = (access.bytes() as f32, 1.0, false);
    for (stride, trips) in strides {
        if stride <= bytes.max(CACHE_LINE) {
            bytes += stride * (trips - 1.0);
        } else {
            rows *= trips;
            conflicts |= stride.is_infinite() || stride % 1024.0 == 0.0;
        }
    }
    Footprint { rows, lines: rows * (bytes / CACHE_LINE).ceil(), conflicts }
}

/// The cycles lost in each iteration of `body`, inside `levels`, which come innermost first.
fn per_iteration(nodes: &Nodes, machine: &Machine, body: &[Stmt], levels: &[Level]) -> f32 {
    let mut streams = SmallVec::<[&Access; 8]>::new();
    for (access, _) in accesses(body) {
        if streams.iter().all(|first| first.distance(access).is_none()) {
            streams.push(access);
        }
    }
    let touched =
        |depth: usize| streams.iter().map(move |access| footprint(nodes, access, &levels[..depth]));
    let lost = |cache: &Cache| {
        let fits = |depth: &usize| {
            touched(*depth).map(|used| used.lines).sum::<f32>() * CACHE_LINE <= cache.bytes
                && touched(*depth).all(|used| !used.conflicts || used.rows <= cache.rows)
        };
        let misses = |depth: usize| {
            let cycles = touched(depth)
                .map(|used| used.lines * cache.line_miss + used.rows * cache.row_miss);
            cycles.sum::<f32>() / levels[..depth].iter().map(|level| level.trips).product::<f32>()
        };
        let reused = (1..levels.len()).take_while(fits).count() + 1;
        // Every order fetches each line once.
        (misses(reused) - misses(levels.len())).max(0.0)
    };
    machine.caches.iter().map(lost).sum()
}

fn level(nodes: &Nodes, lp: &Loop) -> Level {
    Level { counter: lp.counter, step: 1.0, trips: Length::of(nodes, lp).at(LARGE_TRIPS).max(1.0) }
}

/// The cycles that `body` is expected to lose, with the iterations of `groups` side by side.
pub fn stalls(nodes: &Nodes, machine: &Machine, body: &[Stmt], groups: &Jams) -> f32 {
    fn visit(nodes: &Nodes, machine: &Machine, lp: &Loop, around: &[&Loop], groups: &Jams) -> f32 {
        let loops = [&[lp], around].concat();
        if !lp.is_innermost() {
            let inner = reached_loops(nodes, &lp.body).into_iter();
            return inner
                .map(|(share, inner)| share * visit(nodes, machine, inner, &loops, groups))
                .sum();
        }
        let mut levels: Vec<Level> = loops.iter().map(|lp| level(nodes, lp)).collect();
        for &(counter, group) in groups.iter().filter(|group| group.0 != lp.counter) {
            if let Some(outer) = levels.iter_mut().rfind(|level| level.counter == counter) {
                (outer.step, outer.trips) = (group as f32, (outer.trips / group as f32).max(1.0));
                levels.insert(0, Level { counter, step: 1.0, trips: group as f32 });
            }
        }
        let known = loops.iter().all(|lp| {
            lp.count.as_constant().is_some() || lp.scale < 1.0 || !nodes.is_fixed(&lp.count)
        }) && loops.iter().any(|lp| lp.count.as_constant().is_some());
        let iterations: f32 = loops.iter().map(|lp| lp.trips).product();
        per_iteration(nodes, machine, &lp.body, &levels)
            * iterations
            * if known { 1.0 } else { LARGE_SHARE }
    }
    let nests = reached_loops(nodes, body).into_iter().filter(|(_, lp)| !lp.is_innermost());
    nests.map(|(share, lp)| share * visit(nodes, machine, lp, &[], groups)).sum()
}

/// The strip lengths for the last two loops of a band that lose least, if that is under half of
/// what the band loses as it is. `None` leaves a loop whole.
pub fn best_tile(nodes: &Nodes, machine: &Machine, band: &[&Loop]) -> Option<[Option<i64>; 2]> {
    let (body, levels) = (&band.last()?.body, band.iter().rev().map(|lp| level(nodes, lp)));
    let levels: Vec<Level> = levels.collect();
    let lost = |strips: [Option<i64>; 2]| {
        let mut levels = levels.clone();
        for (at, strip) in strips.into_iter().rev().enumerate() {
            let Some(length) = strip.map(|length| length as f32) else { continue };
            levels.push(Level {
                step: length,
                trips: (levels[at].trips / length).ceil(),
                ..levels[at]
            });
            levels[at].trips = length;
        }
        per_iteration(nodes, machine, body, &levels)
            + STRIP_CYCLES / levels[0].trips * (1.0 + 1.0 / levels[1].trips)
    };
    let whole = lost([None; 2]);
    if whole < 2.0 * STRIP_CYCLES / levels[0].trips {
        return None;
    }
    let strips = |at: usize| {
        let trips = levels[at].trips;
        STRIPS.into_iter().rev().filter(move |&length| 2.0 * length as f32 <= trips).map(Some)
    };
    let choices = |at| [None].into_iter().chain(strips(at));
    let tiles = choices(1).flat_map(|rows| choices(0).map(move |columns| [rows, columns]));
    let (best, tile) = tiles.map(|tile| (lost(tile), tile)).min_by(|a, b| a.0.total_cmp(&b.0))?;
    (best < whole / 2.0).then_some(tile)
}
