//! Removes induction variables: by closed forms, by merging, and by testing another one.
//!
//! ```text
//! do { *p = 0; p += 4; k += 3; i += 1 }        end = p + 4*n
//! while (i != n); use(k)                       do { *p = 0; p += 4 } while (p != end); use(3*n)
//! ```
//!
//! Each rewrite replaces a value by one with the same evolution, so it is exact under wrapping.
//! Cranelift never removes a parameter that only feeds itself, and it sinks and reassociates what
//! is emitted here, so a rewrite pays only if a header parameter dies. None applies otherwise.

mod live;
mod retest;

use super::expand::Expander;
use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::analysis::scev::{Expr, Sign};
use crate::ir::edges::{Edge, retain_params};
use crate::ir::fold::is_word;
use crate::ir::{defining_inst, terminator};
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::{InstBuilder, Opcode, Value};
pub use live::Live;
use smallvec::SmallVec;

/// The heaviest expression worth computing beside a loop that stays. A short loop pays it in full.
const MAX_CHEAP_WEIGHT: u32 = 16;
/// Counters are compared in pairs, and no more than this fit in registers anyway.
const MAX_COUNTERS: usize = 32;

reasons! {
    EXIT_VALUES "exit-values" "replaced {0} values that leave the loop with closed forms";
    MERGED "counters-merged" "{0} counters moved in step with others, and were merged with them";
}

type Counters = SmallVec<[Value; 4]>;

/// Replaces exit values only, which leaves the loop's own arithmetic as the nest tier expects it.
pub fn run_early(unit: &mut Unit, id: LoopId) -> Outcome {
    let note = counters(unit, id).and_then(|counters| exit_values(unit, id, &counters));
    note.map_or_else(Outcome::nothing, |note| Outcome::of(Pass::Indvars, Ok(note)))
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let Some(counters) = counters(unit, id) else { return Outcome::nothing() };
    let done = exit_values(unit, id, &counters).or_else(|| merge(unit, id, &counters));
    let result = done.map(Ok).or_else(|| retest::rewrite(unit, id, &counters));
    result.map_or_else(Outcome::nothing, |result| Outcome::of(Pass::Indvars, result))
}

/// The header's parameters that look like counters, if there are enough for one to be spare.
fn counters(unit: &Unit, id: LoopId) -> Option<Counters> {
    let (func, header) = (&*unit.func, unit.flow.loops[id].header);
    let (params, back_edge) = (func.dfg.block_params(header), unit.flow.back_edge(id));
    let is_load = |&value: &Value| {
        defining_inst(func, value).is_some_and(|inst| {
            func.dfg.insts[inst].opcode().can_load() && unit.flow.defines(func, id, value)
        })
    };
    let steps = |index: usize, param: Value| {
        let next = back_edge.value(func, index).filter(|_| is_word(func.dfg.value_type(param)))?;
        let Some(inst) = defining_inst(func, next) else {
            return (unit.options.forced() || params.contains(&next)).then_some(param);
        };
        let adds = matches!(func.dfg.insts[inst].opcode(), Opcode::Iadd | Opcode::Isub);
        (adds && !func.dfg.inst_args(inst).iter().any(is_load)).then_some(param)
    };
    let counters = params.iter().enumerate().filter_map(|(index, &param)| steps(index, param));
    let counters: Counters = counters.take(MAX_COUNTERS).collect();
    // Beside an inner loop or a call, one counter less does not show.
    let tight = || unit.flow.loops[id].height == 1 && unit.warm_call(id).is_none();
    (counters.len() >= 2 && (unit.options.forced() || tight())).then_some(counters)
}

fn is_cheap(unit: &Unit, weight: u32) -> bool {
    weight <= MAX_CHEAP_WEIGHT || unit.options.forced()
}

/// Gives closed forms to the values that the loop computes only for its exits.
fn exit_values(unit: &mut Unit, id: LoopId, counters: &[Value]) -> Option<Note> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let leaving = Live::leaving(unit, id);
    if leaving.is_empty() {
        return None;
    }
    let mut live = Live::of_effects(unit, id, None);
    let spare: Counters = counters.iter().copied().filter(|&counter| !live.has(counter)).collect();
    if spare.is_empty() && !unit.options.forced() {
        return None;
    }
    let mut scev = unit.scev();
    let mut closed = SmallVec::<[(Edge, usize, Expr); 4]>::new();
    for (edge, index, value) in leaving {
        let wanted =
            (unit.options.forced() || !live.has(value)) && flow.loop_of(edge.from) == Some(id);
        let form = wanted.then(|| scev.exit_value(edge, value)).flatten();
        match form.filter(|&form| is_cheap(unit, scev.exprs.weight(form))) {
            Some(form) => closed.push((edge, index, form)),
            None => live.add(value),
        }
    }
    let pays = unit.options.forced() || spare.iter().any(|&counter| !live.has(counter));
    if closed.is_empty() || !pays {
        return None;
    }
    let (exprs, jump) = (scev.exprs, terminator(func, flow.entry(id).from));
    let mut expander = Expander::before(unit.func, &exprs, jump);
    for &(edge, index, form) in &closed {
        let (target, mut args) = (edge.target(expander.at.func), edge.args(expander.at.func));
        args[index] = expander.expand(form).into();
        edge.set(expander.at.func, target, &args);
    }
    Some(EXIT_VALUES.with(closed.len() as u64, 0))
}

/// Computes a counter from a wider or earlier one that stays a constant distance from it.
fn merge(unit: &mut Unit, id: LoopId, counters: &[Value]) -> Option<Note> {
    let (func, header) = (&*unit.func, unit.flow.loops[id].header);
    let trails = |param: Value| {
        let next = unit.flow.back_edge(id).value(func, func.dfg.value_def(param).num());
        next.is_some_and(|next| counters.contains(&next))
    };
    let mut counters = Counters::from_slice(counters);
    counters.sort_by_key(|&param| {
        (std::cmp::Reverse(func.dfg.value_type(param).bits()), trails(param))
    });
    let mut scev = unit.scev();
    let mut kept = SmallVec::<[(Value, Expr); 4]>::new();
    let mut merged = SmallVec::<[(Value, Value, Expr); 2]>::new();
    for param in counters {
        let own = scev.evolution_in(param, id)?;
        let exprs = &mut scev.exprs;
        let twin = kept.iter().find_map(|&(other, theirs)| {
            let theirs = exprs.resize(theirs, Sign::Unsigned, exprs.bits(own));
            let gap = exprs.sub(own, theirs);
            // A distance that is not constant would take the register that the counter frees.
            let pays = exprs.as_constant(gap).is_some() || unit.options.forced();
            (pays && exprs.is_invariant(gap, id)).then_some((param, other, gap))
        });
        match twin {
            Some(twin) => merged.push(twin),
            None => kept.push((param, own)),
        }
    }
    if merged.is_empty() {
        return None;
    }
    let (exprs, first) = (scev.exprs, func.layout.first_inst(header)?);
    let mut expander = Expander::before(unit.func, &exprs, first);
    let values = merged.iter().map(|&(param, other, gap)| {
        let other = expander.resize(other, Sign::Unsigned, expander.at.func.dfg.value_type(param));
        if exprs.as_constant(gap) == Some(0) {
            return other;
        }
        let gap = expander.expand(gap);
        expander.at.ins().iadd(other, gap)
    });
    let values: Counters = values.collect();
    let stays = |param| merged.iter().all(|entry| entry.0 != param);
    retain_params(unit.func, header, unit.flow.preds(header), stays);
    for (entry, value) in merged.iter().zip(values) {
        unit.func.dfg.change_to_alias(entry.0, value);
    }
    Some(MERGED.with(merged.len() as u64, 0))
}
