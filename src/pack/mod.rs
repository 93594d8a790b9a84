//! Packs like statements side by side into vector operations.
//!
//! ```text
//! out[0] += in[0] * w                if out and in are in the extent, and do not overlap {
//! out[1] += in[1] * w        =>          out[0..4] += in[0..4] * splat(w)
//! out[2] += in[2] * w                } else {
//! out[3] += in[3] * w                    the original }
//! ```
//!
//! Straight-line code is lifted to a graph, in which packs grow from adjacent stores and from like
//! results. Each lane does the operations that its scalar did, so the bits are the same. The packed
//! code makes all loads before all stores, behind tests that no access faults and that none of those
//! that changed places overlap. The original stays for the runs that fail them.
//!
//! It pays when the vectors save more than the tests, shuffles and extractions cost.

mod binary;
mod cost;
mod emit;
mod graph;
mod grow;
mod guard;
mod lift;
mod linear;
mod memory;
mod plan;
mod rounds;
mod runs;
mod seeds;
mod shuffle;
mod split;
mod windows;

use crate::analysis::alias::Aliases;
use crate::analysis::flow::LoopId;
use crate::analysis::survey::is_cold;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use crate::target::Vectors;
use crate::transform::unit::{Outcome, Unit};
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Inst, Opcode, Value};
use plan::Plan;
use rounds::Path;
use runs::Run;
use rustc_hash::FxHashSet;

/// The least predicted speed-up of the packed code, and of a loop that packs several iterations,
/// whose last few then run behind a failed test.
const MIN_GAIN: f32 = 1.25;
const MIN_UNROLLED_GAIN: f32 = 1.5;
/// By this much longer rounds must beat shorter ones that pay.
const LONGER_ROUND_GAIN: f32 = 1.15;
/// About what the nest tier gains without vectors, by sharing addresses and unrolling.
const SCALAR_COPY_GAIN: f32 = 1.4;
/// The least cycles that a run must save, for the branch around the original.
const MIN_SAVING: f32 = 2.0;
/// Code with fewer operations on loaded values cannot pay for its tests.
const MIN_OPERATIONS: usize = 4;
/// A smaller body is unrolled by the nest tier, whose guard runs only once.
const MIN_UNROLLED_OPERATIONS: usize = 8;
/// Each packed run has the unit analysed again, and each that is planned scans its loop.
const MAX_PLANNED_RUNS: usize = 8;

reasons! {
    PACKED_LOOP "packed-loop" "{0} scalars are in vector lanes, from {1} iterations at a time";
    PACKED_RUN "packed-run" "{0} scalars of one block are in vector lanes";
    NO_GAIN "no-gain" "with its tests and shuffles, the packed code would take {0}% of the time";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    if !has_vectors(unit) {
        return Outcome::nothing();
    }
    let result = match pack_loop(unit, id, choices(unit, id)) {
        Some(Ok(note)) => Some(Ok(note)),
        refusal => pack_runs(unit, id).or(refusal),
    };
    result.map_or_else(Outcome::nothing, |result| Outcome::of(Pass::Pack, result))
}

/// For a loop that seems only to finish another. Compilers also send it the runs that are too short
/// for their own vector loop, and one iteration at a time gains however short they are.
pub fn run_on_remainder(unit: &mut Unit, id: LoopId) -> Outcome {
    let single = has_vectors(unit).then(|| Rounds::plan(unit, id, 1)).flatten();
    match single.filter(Rounds::pays) {
        Some(_) => run(unit, id),
        None => Outcome::nothing(),
    }
}

/// Whether packing an innermost loop in `id` would beat a fast copy that stays scalar.
pub fn beats_scalar_copy(unit: &Unit, id: LoopId) -> bool {
    let wins = |rounds: &Rounds| rounds.pays() && rounds.plan.gain() >= SCALAR_COPY_GAIN;
    let mut loops = unit.flow.body(id).iter().filter_map(|&block| unit.flow.headed_by(block));
    let is_wanted = unit.options.is_enabled(Pass::Pack) && !unit.options.forced();
    is_wanted && has_vectors(unit) && loops.any(|id| choices(unit, id).iter().any(wins))
}

fn has_vectors(unit: &Unit) -> bool {
    unit.target.pointer == I64 && !matches!(unit.target.vectors, Vectors::None | Vectors::Sse2)
}

/// A way to pack a whole loop.
struct Rounds {
    path: Path,
    plan: Plan,
    iterations: usize,
}

impl Rounds {
    fn plan(unit: &Unit, id: LoopId, iterations: usize) -> Option<Rounds> {
        let path = Path::find(unit, id)?;
        let least = if iterations == 1 { MIN_OPERATIONS } else { MIN_UNROLLED_OPERATIONS };
        has_operations(unit, path.insts(unit), least).then_some(())?;
        let aliases = Aliases::new(unit.func, unit.flow, unit.effects);
        let (lifted, results) = path.lift(unit, &aliases, id, iterations)?;
        Some(Rounds { plan: plan::plan(unit, &aliases, lifted, &results)?, path, iterations })
    }

    fn pays(&self) -> bool {
        self.plan.gain() >= if self.iterations == 1 { MIN_GAIN } else { MIN_UNROLLED_GAIN }
    }
}

/// The packed loops to put in front of the original, longest rounds first. If none pays, it is the
/// one that comes nearest.
fn choices(unit: &Unit, id: LoopId) -> Vec<Rounds> {
    let plan = |&iterations: &usize| Rounds::plan(unit, id, iterations);
    if unit.options.forced() {
        let lengths: [&[usize]; 5] = [&[1], &[1], &[2], &[4], &[4, 1]];
        return lengths[unit.options.force as usize / 2 % 5].iter().filter_map(plan).collect();
    }
    let mut chosen = Vec::<Rounds>::new();
    for rounds in [1, 2, 4].iter().filter_map(plan) {
        let to_beat =
            |best: &Rounds| best.plan.gain() * if best.pays() { LONGER_ROUND_GAIN } else { 1.0 };
        if chosen.first().is_none_or(|best| rounds.plan.gain() > to_beat(best)) {
            // Single iterations stay, for what is left over and for short runs.
            chosen.retain(|shorter| shorter.iterations == 1 && shorter.pays());
            chosen.insert(0, rounds);
        }
    }
    chosen
}

fn pack_loop(unit: &mut Unit, id: LoopId, choices: Vec<Rounds>) -> Option<Result<Note, Note>> {
    let (header, mut choices) = (unit.flow.loops[id].header, choices.into_iter());
    let apply = |unit: &mut Unit, id, rounds: Rounds| {
        accept(unit, &rounds.plan, rounds.pays())?;
        let note = PACKED_LOOP.with(rounds.plan.packed.scalars as u64, rounds.iterations as u64);
        rounds.path.apply(unit, id, rounds.plan);
        Ok(note)
    };
    let result = apply(unit, id, choices.next()?);
    let Some(Rounds { iterations, .. }) = choices.next() else { return Some(result) };
    if result.is_ok() {
        unit.normalize();
    }
    // The first plan has changed how the loop is entered, and may have made it unreachable.
    let again =
        unit.flow.headed_by(header).and_then(|id| Some((id, Rounds::plan(unit, id, iterations)?)));
    Some(again.map_or(result, |(id, rounds)| result.or(apply(unit, id, rounds))))
}

/// Packs the runs of the loop's own blocks.
fn pack_runs(unit: &mut Unit, id: LoopId) -> Option<Result<Note, Note>> {
    let header = unit.flow.loops[id].header;
    let is_own = |unit: &Unit, id, block| {
        let is_warm = || !is_cold(unit.func, unit.effects.facts, block);
        unit.flow.has(block) && unit.flow.loop_of(block) == Some(id) && is_warm()
    };
    let (layout, blocks) = (&unit.func.layout, unit.flow.body(id).iter().rev().copied());
    let mut starts: Vec<Inst> = blocks
        .filter(|&block| is_own(unit, id, block))
        .filter(|&block| has_operations(unit, layout.block_insts(block), MIN_OPERATIONS))
        .filter_map(|block| layout.first_inst(block))
        .collect();
    let mut result = None;
    for _ in 0..MAX_PLANNED_RUNS {
        let Some(id) = unit.flow.headed_by(header).filter(|_| !starts.is_empty()) else { break };
        // This scans the region, so it must not be done for each start.
        let aliases = Aliases::new(unit.func, unit.flow, unit.effects);
        let (mut run, lifter) = loop {
            let Some(first) = starts.pop() else { return result };
            // Cleaning up after one run may have removed or moved what starts another.
            if !unit.func.layout.inst_block(first).is_some_and(|block| is_own(unit, id, block)) {
                continue;
            }
            let (run, lifter) = Run::lift(unit, &aliases, id, first);
            starts.extend(
                Some(run.end).filter(|&end| end != first).or(unit.func.layout.next_inst(first)),
            );
            if has_operations(unit, run.insts(), MIN_OPERATIONS) {
                break (run, lifter);
            }
        };
        let Some(plan) = run.plan(unit, &aliases, id, lifter) else { continue };
        let pays = plan.gain() >= MIN_GAIN && plan.before - plan.after >= MIN_SAVING;
        match accept(unit, &plan, pays) {
            Ok(()) => {
                result = Some(Ok(PACKED_RUN.with(plan.packed.scalars as u64, 0)));
                run.apply(unit, id, plan);
                unit.normalize();
            }
            Err(note) => result = result.or(Some(Err(note))),
        }
    }
    result
}

fn accept(unit: &mut Unit, plan: &Plan, pays: bool) -> Result<(), Note> {
    match pays || unit.options.forced() {
        true => unit.grow(plan.size),
        false => Err(NO_GAIN.with((100.0 / plan.gain()) as u64, 0)),
    }
}

/// The one scan that dismisses most code: whether `least` of `insts` do arithmetic on what they
/// load. Vectors count only if some are half empty or made of scalars.
fn has_operations(unit: &Unit, insts: impl Iterator<Item = Inst>, least: usize) -> bool {
    let dfg = &unit.func.dfg;
    let mut loaded = FxHashSet::<Value>::default();
    let (mut scalars, mut vectors, mut moves_lanes) = (0, 0, false);
    for inst in insts {
        let (opcode, &[result]) = (dfg.insts[inst].opcode(), dfg.inst_results(inst)) else {
            continue;
        };
        let ty = dfg.value_type(result);
        // A pointer that cannot fault is most likely the base or length of a memory.
        let is_data = || {
            ty != I64 || dfg.insts[inst].memflags_data(dfg).is_some_and(|flags| !flags.can_move())
        };
        if opcode.can_load() && is_data() {
            loaded.insert(result);
        } else if dfg.inst_args(inst).iter().any(|arg| loaded.contains(arg)) {
            loaded.insert(result);
            moves_lanes |= matches!(opcode, Opcode::ScalarToVector | Opcode::Insertlane);
            let computes = graph::is_lanewise(opcode)
                || matches!(opcode, Opcode::Select | Opcode::FcvtFromSint | Opcode::FcvtFromUint);
            *if ty.is_vector() { &mut vectors } else { &mut scalars } += usize::from(computes);
        }
    }
    unit.options.forced() || scalars + if moves_lanes { vectors } else { 0 } >= least
}
