//! Full unrolling, decided by simulation.
//!
//! ```text
//! for i in 0..3 { if i != 1 { x = x * x + i } }      x = x * x; x = x * x + 2
//! ```
//!
//! The simulation walks the iterations with the constants that enter from the preheader, until one
//! cannot reach the back edge. The loop becomes one copy for each iteration, of the blocks which
//! that iteration can reach. A copy differs from the original only in branches and values that the
//! simulation proved constant, so every effect stays, in order. Exits that depend on data stay in
//! each copy; LCSSA gives them the right values.
//!
//! It pays when the copies are small, or when much of what the loop would have executed folds away.

mod data;
mod simulate;

use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::ir::defining_inst;
use crate::ir::edges::Edge;
use crate::options::Options;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::{Block, Inst, InstBuilder, Opcode, Value, types};
use simulate::{Run, Stop, simulate};
use smallvec::SmallVec;

/// Entering and leaving are much of the cost of a loop that runs at most this often.
const SHORT_LOOP: usize = 16;

reasons! {
    UNROLLED "unrolled" "unrolled fully, to {0} instructions where the loop would have run {1}";
    TOO_COSTLY "unroll-too-costly"
        "unrolling would leave {0} instructions where the loop runs {1}, which saves too little",
        hint Threshold;
    TOO_LONG "unroll-too-many-iterations" "the loop runs more than the {0} iterations that may be simulated",
        hint Iterations;
    OVER_BUDGET "unroll-over-budget"
        "{0} iterations would unroll to more than the {1} instructions allowed",
        hint Threshold;
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    // Beside a call or an inner loop, what unrolling saves is lost in the noise.
    let calls = |inst| unit.func.dfg.insts[inst].opcode().is_call();
    let heavy = unit.flow.loops[id].height > 1 || unit.flow.insts(unit.func, id).any(calls);
    if heavy && !unit.options.forced() {
        return Outcome::nothing();
    }
    let simulated = simulate(unit, id, None).or_else(|stop| match stop {
        Stop::Uncounted => simulate(unit, id, Some(small_bound(unit, id).ok_or(stop)?)),
        _ => Err(stop),
    });
    let result = match simulated {
        Ok(run) => unroll(unit, id, &run),
        Err(Stop::Uncounted) => return Outcome::nothing(),
        Err(Stop::Iterations(done)) => Err(TOO_LONG.with(done, 0)),
        Err(Stop::Size(done)) => Err(OVER_BUDGET.with(done, most_allowed(unit.options))),
    };
    Outcome::of(Pass::Unroll, result)
}

/// A bound on the back edges of a loop whose exits the simulation does not decide, such as
/// `for i in 0..min(n, 4)`, with the exit that enforces it.
fn small_bound(unit: &Unit, id: LoopId) -> Option<(u64, Edge)> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    // Looking for the clamp first spares most loops the analysis.
    let clamped = |&value: &Value| {
        use Opcode::*;
        let outside = defining_inst(func, value).filter(|_| !flow.defines(func, id, value));
        outside.is_some_and(|inst| {
            matches!(func.dfg.insts[inst].opcode(), Umin | Smin | Select | Band | Urem)
        })
    };
    let compares = |&inst: &Inst| func.dfg.insts[inst].opcode() == Opcode::Icmp;
    let mut compared =
        flow.insts(func, id).filter(compares).flat_map(|inst| func.dfg.inst_args(inst));
    (unit.options.forced() || compared.any(clamped)).then_some(())?;
    let (most, exit) = unit.scev().max_count(id)?;
    (most.0 < unit.options.unroll_max_iterations.into()).then_some((most.0, exit))
}

/// The greatest unrolled cost that any saving can justify.
fn most_allowed(options: &Options) -> u64 {
    (options.unroll_threshold + options.unroll_discount).into()
}

fn pays(run: &Run, options: &Options) -> bool {
    let saved = run.rolled.saturating_sub(run.unrolled);
    // In a longer loop, counting and addressing hide behind the work, so saving them gains little.
    let hidden = if run.iterations.len() > SHORT_LOOP { run.overhead } else { 0 };
    if saved.saturating_sub(hidden) * 100
        >= (run.rolled - hidden) * u64::from(options.unroll_percent_saved)
    {
        return run.unrolled <= most_allowed(options);
    }
    // Copies that keep every test are no better than the loop.
    saved * 8 >= run.rolled && run.unrolled <= options.unroll_threshold.into()
}

fn unroll(unit: &mut Unit, id: LoopId, run: &Run) -> Result<Note, Note> {
    if !pays(run, unit.options) && !unit.options.forced() {
        return Err(TOO_COSTLY.with(run.unrolled, run.rolled));
    }
    unit.grow((run.unrolled as usize).saturating_sub(unit.size(id)))?;
    let (header, back_edge) = (unit.flow.loops[id].header, unit.flow.back_edge(id));
    let mut entering = Some(unit.flow.entry(id));
    for iteration in &run.iterations {
        let blocks: SmallVec<[Block; 8]> = iteration.blocks.iter().map(|step| step.0).collect();
        let copies = unit.clone_part(id, &blocks);
        let func = &mut *unit.func;
        if let Some(edge) = entering {
            edge.retarget(func, copies.block(header));
        }
        entering = Some(copies.edge(back_edge));
        for &(from, arm) in &iteration.blocks {
            let Some(arm) = arm else { continue };
            copies.edge(Edge { from, arm }).make_unconditional(func);
            if from == back_edge.from {
                entering = Some(Edge::only(copies.block(from)));
            }
        }
        for &(value, bits) in &iteration.constants {
            let inst = defining_inst(func, copies.value(value)).expect("only results are folded");
            match func.dfg.value_type(value) {
                types::F32 => func.replace(inst).f32const(Ieee32::with_bits(bits as u32)),
                types::F64 => func.replace(inst).f64const(Ieee64::with_bits(bits)),
                ty => func.replace(inst).iconst(ty, bits as i64),
            };
        }
    }
    Ok(UNROLLED.with(run.unrolled, run.rolled))
}
