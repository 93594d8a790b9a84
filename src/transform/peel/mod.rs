//! Peels the first iterations off a loop, when that makes the rest simpler.
//!
//! ```text
//! first = true                              if n > 0 {
//! for i in 0..n {                               start(); step(0)
//!     if first { start() }                      for i in 1..n { step(i) }
//!     step(i); first = false }              }
//! ```
//!
//! Each copy's back edge enters the next copy, and the last one's enters the loop. That is right
//! for any loop: LCSSA lets each copy leave through the loop's own exit blocks, which keeps their
//! arguments and cold flags. The loop that remains then drops what only the first iterations needed:
//!
//! - a parameter that has settled on an invariant value;
//! - a comparison of a counter that has one answer from then on;
//! - a check, exit or load that runs in every iteration with invariant operands, on memory that the
//!   loop does not write. The first iteration has passed it, and computed its result.
//!
//! The copies are pure growth, so only small innermost loops without calls are peeled.

mod gains;
pub mod lookups;

use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::ir::replace_inst;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::Value;
use gains::{Decided, Gains};
use smallvec::SmallVec;

/// The most machine instructions that are copied to decide a branch or drop a check.
const MAX_COPIED: usize = 128;
/// The most that are copied only to free a register.
const MAX_COPIED_FOR_PARAMETER: usize = 24;

reasons! {
    COMPARISON "peeled-comparison" "peeled {0} iterations, after which a condition is known";
    CHECK "peeled-check" "peeled {0} iterations, after which an invariant check or load can go";
    PARAMETER "peeled-parameter" "peeled {0} iterations, after which a parameter is invariant or a counter";
    FORCED "peeled-forced" "peeled {0} iterations, as `force` asks";
    TOO_LARGE "peel-too-large" "peeling would copy {0} instructions, and its gain is worth {1}";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, options) = (&*unit.func, unit.options);
    let insts = || unit.flow.insts(func, id);
    let size = || insts().map(|inst| unit.price(inst).count).sum::<f32>().ceil() as usize;
    let heavy = unit.flow.loops[id].height > 1
        || insts().any(|inst| func.dfg.insts[inst].opcode().is_call())
        || size() > MAX_COPIED;
    if options.peel_max_iterations == 0 || (heavy && !options.forced()) {
        return Outcome::nothing();
    }
    let gains = Gains::of(unit, id);
    let size = size();
    let choices = [
        (&COMPARISON, gains.for_conditions, MAX_COPIED),
        (&CHECK, u32::from(gains.drops_check), MAX_COPIED),
        (&PARAMETER, gains.for_parameters, MAX_COPIED_FOR_PARAMETER),
        (&FORCED, u32::from(options.force % 4 == 3), 0),
    ];
    let mut choices = choices.into_iter().filter(|choice| choice.1 > 0);
    let fits = |count: u32, limit| options.forced() || size * count as usize <= limit;
    let result = match (choices.clone().find(|choice| fits(choice.1, choice.2)), choices.next()) {
        (Some((reason, count, _)), _) => {
            peel(unit, id, count, &gains).map(|()| reason.with(count.into(), 0))
        }
        (None, Some((_, count, limit))) => {
            Err(TOO_LARGE.with(size as u64 * u64::from(count), limit as u64))
        }
        (None, None) => return Outcome::nothing(),
    };
    Outcome::of(Pass::Peel, result)
}

fn peel(unit: &mut Unit, id: LoopId, count: u32, gains: &Gains) -> Result<(), Note> {
    unit.grow(unit.size(id) * count as usize)?;
    let (header, back_edge) = (unit.flow.loops[id].header, unit.flow.back_edge(id));
    let mut entering = unit.flow.entry(id);
    let mut last = None;
    for _ in 0..count {
        let copies = unit.clone_loop(id);
        entering.retarget(unit.func, copies.block(header));
        entering = copies.edge(back_edge);
        last = Some(copies);
    }
    let (func, last) = (&mut *unit.func, last.expect("at least one iteration is peeled"));
    entering.retarget(func, header);
    let mut args = back_edge.args(func);
    for &(index, _) in gains.settled.iter().filter(|entry| entry.1 <= count) {
        args[index] = func.dfg.block_params(header)[index].into();
    }
    back_edge.set(func, header, &args);
    for &inst in &gains.repeated {
        let results = func.dfg.inst_results(inst).iter().map(|&value| last.value(value));
        let results: SmallVec<[Value; 2]> = results.collect();
        replace_inst(func, inst, &results);
    }
    for &(decided, _) in gains.decided.iter().filter(|entry| entry.1 <= count) {
        match decided {
            Decided::Branch(edge) => edge.make_unconditional(func),
            Decided::Select(inst, operand) => {
                let chosen = func.dfg.inst_args(inst)[operand];
                replace_inst(func, inst, &[chosen]);
            }
        }
    }
    Ok(())
}
