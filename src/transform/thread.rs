//! Jump threading: sends an edge past a join whose branch it decides.
//!
//! ```text
//!     brif v1, block2, block3(0)              brif v1, block2, block5
//! block2:                                 block2:
//!     jump block3(v2)                 =>      brif v2, block4, block5
//! block3(v3):
//!     brif v3, block4, block5
//! ```
//!
//! Front ends write `while (a && b)` this way, which hides a counted exit behind a parameter. A
//! `match` on an `Option` that was just built does the same with a `br_table`.
//!
//! The join may only compute its test, so skipping it skips no effect. Each new path is an old one
//! less the join, so every other block dominates what it did, and only the join's own values need
//! care: they may be used only below the arms that the edge does not take. The join is no loop
//! header, so no loop gains a second entry. Nothing is copied, so it always pays.

use super::unit::{Outcome, Unit};
use crate::analysis::flow::{Flow, LoopId};
use crate::ir::edges::{Edge, as_args, successors};
use crate::ir::fold::{arm_taken, constant, evaluate};
use crate::ir::{defining_block, defining_inst, terminator};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::reasons;
use cranelift_codegen::ir::{Block, Function, InstructionData, Opcode, Value};
use smallvec::SmallVec;

/// Enough for an extension, a constant, a comparison and the branch.
const MAX_JOIN_INSTS: usize = 5;
/// Each candidate costs a scan of the region for uses of its values.
const MAX_CANDIDATES: usize = 16;
/// The most arms of one join below which its values may be used.
const MAX_ARMS: usize = 8;

reasons! {
    THREADED "threaded" "sent {0} edges past branches whose outcome they decide";
}

/// Threads the edges into the loop's own joins.
pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, flow) = (&mut *unit.func, &*unit.flow);
    // These have predecessors that `flow` does not list.
    let mut entered = SmallVec::<[Block; 4]>::new();
    let mut candidates = 0;
    for &join in &flow.body(id)[1..] {
        if flow.loop_of(join) != Some(id) || !is_bare_test(func, flow, join) {
            continue;
        }
        for &edge in flow.preds(join) {
            let given = edge.values(func).filter(|_| candidates < MAX_CANDIDATES);
            let decided = given.and_then(|given| decide(func, edge, &given, join));
            let Some((onward, args)) = decided else { continue };
            candidates += 1;
            let target = onward.target(func);
            let private = |&other: &Block| {
                other != target
                    && !entered.contains(&other)
                    && flow.has(other)
                    && flow.preds(other).iter().all(|pred| pred.from == join)
            };
            let below: SmallVec<[Block; 2]> =
                successors(func, join).map(|arm| arm.1).filter(private).take(MAX_ARMS).collect();
            let is_own = |value| defining_block(func, value) == join;
            if legal("thread-values-stay", used_only_below(func, flow, join, &below, is_own)) {
                edge.set(func, target, &as_args(&args));
                entered.push(target);
            }
        }
    }
    match entered.len() {
        0 => Outcome::nothing(),
        edges => Outcome::of(Pass::Thread, Ok(THREADED.with(edges as u64, 0))),
    }
}

/// Whether `block` is a short join that ends in `brif` or `br_table`.
pub fn is_bare_test(func: &Function, flow: &Flow, block: Block) -> bool {
    flow.preds(block).len() > 1
        && func.dfg.num_block_params(block) != 0
        && matches!(
            func.dfg.insts[terminator(func, block)].opcode(),
            Opcode::Brif | Opcode::BrTable
        )
        && func.layout.block_insts(block).nth(MAX_JOIN_INSTS).is_none()
}

/// The arm that `join` takes when `edge` leads to it with the values `given`, and that arm's
/// arguments as the edge names them.
pub fn decide(
    func: &Function,
    edge: Edge,
    given: &[Value],
    join: Block,
) -> Option<(Edge, SmallVec<[Value; 8]>)> {
    let params = func.dfg.block_params(join);
    let passed = params.iter().zip(given);
    let mut known: SmallVec<[(Value, u64); 8]> =
        passed.filter_map(|(&param, &arg)| Some((param, value_on(func, edge, arg)?))).collect();
    let look_up = |known: &[(Value, u64)], value| {
        known.iter().find(|entry| entry.0 == value).map(|entry| entry.1).or(constant(func, value))
    };
    let branch = terminator(func, join);
    for inst in func.layout.block_insts(join).take_while(|&inst| inst != branch) {
        let result = evaluate(func, inst, |value| look_up(&known, value))?;
        known.push((func.dfg.first_result(inst), result));
    }
    let arm = arm_taken(func, branch, look_up(&known, func.dfg.inst_args(branch)[0])?)?;
    let onward = Edge { from: join, arm };
    let rename = |value: Value| match params.iter().position(|&param| param == value) {
        Some(index) => Some(given[index]),
        None => Some(value).filter(|&value| defining_block(func, value) != join),
    };
    Some((onward, onward.values(func)?.into_iter().map(rename).collect::<Option<_>>()?))
}

/// What `value` is whenever `edge` is taken.
fn value_on(func: &Function, edge: Edge, value: Value) -> Option<u64> {
    match func.dfg.insts[terminator(func, edge.from)] {
        InstructionData::Brif { arg, .. } if arg == value => {
            let opcode = defining_inst(func, value).map(|inst| func.dfg.insts[inst].opcode());
            let is_flag = matches!(opcode, Some(Opcode::Icmp | Opcode::Fcmp));
            (edge.arm == 1 || legal("thread-true-is-one", is_flag))
                .then_some((edge.arm == 0).into())
        }
        _ => constant(func, value),
    }
}

/// Whether each use of a `watched` value of `join` is in it, or dominated by one of `below`.
pub fn used_only_below(
    func: &Function,
    flow: &Flow,
    join: Block,
    below: &[Block],
    watched: impl Fn(Value) -> bool,
) -> bool {
    let exposed = |&&block: &&Block| {
        block != join
            && flow.dominates(join, block)
            && !below.iter().any(|&below| flow.dominates(below, block))
    };
    let insts = flow.blocks().iter().filter(exposed).flat_map(|&b| func.layout.block_insts(b));
    insts.flat_map(|inst| func.dfg.inst_values(inst)).all(|value| !watched(value))
}
