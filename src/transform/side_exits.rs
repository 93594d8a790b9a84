//! Marks as cold the side exits that only compare a counter with a length.
//!
//! ```text
//! for i in 0..n { if i >= a.len { raise(i); return -1 }; a[i] *= 2 }
//! ```
//!
//! Such an exit is a bounds check, whether or not its front end marked it. Once it is cold, the
//! nest tier leaves it to the guard, and a run that does take it runs in the fallback. Coldness
//! changes no behaviour.

use super::exit_test::{as_sum, comparison};
use super::unit::{Outcome, Unit};
use crate::analysis::failure::is_failure;
use crate::analysis::flow::LoopId;
use crate::ir::defining_inst;
use crate::ir::edges::{Edge, funnel};
use crate::ir::effects::Effect;
use crate::pass::Pass;
use crate::report::reasons;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{InstructionData, Opcode, Value};
use smallvec::SmallVec;

reasons! {
    MARKED "exits-are-checks" "{0} exits only compare a counter with a length, and now count as checks";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let usual = flow.exits(func, id).filter(|exit| !is_failure(func, exit.1));
    let usual: SmallVec<[Edge; 4]> = usual.map(|exit| exit.0).collect();
    if usual.len() < 2 || flow.loops[id].height > 1 || unit.warm_call(id).is_some() {
        return Outcome::nothing();
    }
    let own_test = |from| {
        let exit = *usual.iter().find(|exit| exit.from == from)?;
        Some((exit, counter_test(unit, id, exit)?.1))
    };
    let Some((test, own_bound)) =
        own_test(flow.back_edge(id).from).or_else(|| own_test(flow.loops[id].header))
    else {
        return Outcome::nothing();
    };
    // The copies of an unrolled loop's test have its bound, and are all likely to be taken.
    let is_check = |&exit: &Edge| {
        exit != test
            && flow.loop_of(exit.target(func)).is_none()
            && counter_test(unit, id, exit).is_some_and(|(cc, bound)| {
                bound != own_bound && !matches!(cc, IntCC::Equal | IntCC::NotEqual)
            })
    };
    let checks: SmallVec<[Edge; 4]> = usual.iter().copied().filter(is_check).collect();
    for &exit in &checks {
        let block = funnel(unit.func, &[exit]);
        unit.func.layout.set_cold(block);
    }
    match checks.len() {
        0 => Outcome::nothing(),
        count => Outcome::of(Pass::Checks, Ok(MARKED.with(count as u64, 0))),
    }
}

/// The comparison and the bound, if `exit` compares a counter with something invariant or with
/// a load from an invariant address.
fn counter_test(unit: &Unit, id: LoopId, exit: Edge) -> Option<(IntCC, Value)> {
    let func = &*unit.func;
    let narrow = |value| match defining_inst(func, value).map(|inst| func.dfg.insts[inst]) {
        Some(InstructionData::Unary { opcode: Opcode::Uextend | Opcode::Sextend, arg }) => arg,
        _ => value,
    };
    let counts = |value| {
        let value = narrow(value);
        unit.counter(id, as_sum(func, value).map_or(value, |sum| sum.0)).is_some()
    };
    let is_length =
        |value| match defining_inst(func, narrow(value)).map(|i| unit.effects.of(func, i)) {
            Some(Effect::Load(access)) => unit.are_invariant(id, &[access.address]),
            _ => unit.are_invariant(id, &[value]),
        };
    let (cc, [a, b]) = comparison(func, exit.from)?;
    let bound = [(a, b), (b, a)].into_iter().find(|&(a, b)| counts(a) && is_length(b))?.1;
    Some((cc, bound))
}
