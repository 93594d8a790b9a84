//! Moves an exit test from a counter that has no other use to one that has.
//!
//! The test becomes `counter != last`, where `last` is the counter's value at the exit's count.
//! The counter may wrap, but it must not pass through `last` in an earlier iteration.

use super::is_cheap;
use super::live::Live;
use crate::analysis::flow::LoopId;
use crate::analysis::scev::{BackEdges, Expr, Scev};
use crate::ir::edges::Edge;
use crate::ir::fold::mask;
use crate::ir::{defining_block, defining_inst, terminator};
use crate::mutants::legal;
use crate::report::{Note, reasons};
use crate::transform::expand::Expander;
use crate::transform::unit::Unit;
use cranelift_codegen::cursor::Cursor;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{InstBuilder, Opcode, Value};

reasons! {
    REWRITTEN "exit-test" "the exit now tests {v}, which frees the counter that it tested";
    MAY_WRAP "exit-test-may-wrap"
        "a counter serves only the exit test, but {v} could come round to its last value too early";
}

/// The rewrite saves one addition, which does not show in a loop larger than this.
const MAX_SIZE: usize = 32;
/// A loop with more exits than this seldom has a counter that only one of them reads.
const MAX_EXITS: usize = 4;

pub fn rewrite(unit: &mut Unit, id: LoopId, counters: &[Value]) -> Option<Result<Note, Note>> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    (unit.size(id) <= MAX_SIZE || unit.options.forced()).then_some(())?;
    let mut scev = unit.scev();
    let mut refusal = None;
    let latch = flow.back_edge(id).from;
    let exits = flow.exits(func, id).map(|exit| exit.0);
    let exits = exits
        .filter(|edge| flow.loop_of(edge.from) == Some(id) && flow.dominates(edge.from, latch));
    let chosen = exits.take(MAX_EXITS).find_map(|edge| {
        let branch = terminator(func, edge.from);
        (func.dfg.insts[branch].opcode() == Opcode::Brif).then_some(())?;
        let mut live = Live::of_effects(unit, id, Some(branch));
        Live::leaving(unit, id).into_iter().for_each(|arg| live.add(arg.2));
        counters.iter().any(|&counter| !live.has(counter)).then_some(())?;
        let count = scev.exact_count(edge)?;
        counters.iter().filter(|&&counter| live.has(counter)).find_map(|&counter| {
            let tested = latest(unit, id, counter, edge);
            match last_value(&mut scev, id, tested, count)? {
                Ok(last) => is_cheap(unit, scev.exprs.weight(last)).then_some((edge, tested, last)),
                Err(note) => refusal.replace(note).and(None),
            }
        })
    });
    let Some((edge, tested, last)) = chosen else { return refusal.map(Err) };
    let (branch, jump) = (terminator(func, edge.from), terminator(func, flow.entry(id).from));
    let exprs = scev.exprs;
    let mut expander = Expander::before(unit.func, &exprs, jump);
    let last = expander.expand(last);
    expander.at.goto_inst(branch);
    let cc = if edge.arm == 0 { IntCC::Equal } else { IntCC::NotEqual };
    let condition = expander.at.ins().icmp(cc, tested, last);
    unit.func.dfg.inst_args_mut(branch)[0] = condition;
    Some(Ok(REWRITTEN.about(tested)))
}

/// The counter's next value if the exit comes after its step. Reading the old one there would keep
/// both alive, and cost a move on the back edge.
fn latest(unit: &Unit, id: LoopId, counter: Value, exit: Edge) -> Value {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let next = flow.back_edge(id).value(func, func.dfg.value_def(counter).num());
    let stepped = |&next: &Value| {
        flow.defines(func, id, next)
            && defining_inst(func, next).is_some()
            && flow.dominates(defining_block(func, next), exit.from)
    };
    next.filter(stepped).unwrap_or(counter)
}

/// What an affine `counter` is after `count` back edges, if it cannot be that any sooner.
fn last_value(
    scev: &mut Scev,
    id: LoopId,
    counter: Value,
    count: BackEdges,
) -> Option<Result<Expr, Note>> {
    let evolution = scev.evolution_in(counter, id)?;
    let (_, step) = scev.exprs.affine(evolution, id)?;
    let period_bits = scev.exprs.bits(step) - scev.exprs.as_constant(step)?.trailing_zeros();
    let distinct =
        scev.exprs.bits(count.0) <= period_bits || scev.most(id, count).0 <= mask(period_bits);
    if !legal("indvars-exit-period", distinct) {
        return Some(Err(MAY_WRAP.about(counter)));
    }
    scev.exprs.at_iteration(evolution, id, count.0).map(Ok)
}
