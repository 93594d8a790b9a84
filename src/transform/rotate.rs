//! Moves a loop's test from the top to the bottom.
//!
//! ```text
//! loop:                              if !(i < n) goto done
//!     if !(i < n) goto done          loop:
//!     body; i += 1           =>          body; i += 1
//!     goto loop                          if i < n goto loop
//! ```
//!
//! The header is copied in front of the loop, and the original is then reached from the latch
//! alone. The same instructions run in the same order, so this is always legal. It saves a jump in
//! each iteration, and it makes the body sure to run once the loop is entered, which hoisting and
//! promotion need.

use super::exit_test::comparison;
use super::licm;
use super::unit::{Outcome, Unit};
use crate::analysis::failure::is_failure;
use crate::analysis::flow::LoopId;
use crate::ir::clone::{Copies, clone_blocks};
use crate::ir::edges::{Edge, successors};
use crate::ir::effects::Effect;
use crate::ir::fold::constant;
use crate::ir::{block_after, map_operands, terminator};
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::{Block, Function, Inst, InstBuilder, InstructionData, Opcode, Value};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

/// The largest header that is copied. A test that loads through a checked address fits.
const MAX_HEADER: usize = 20;
/// In a longer loop, one jump makes no difference.
const MAX_LOOP: usize = 120;

reasons! {
    ROTATED "rotated" "moved the loop's test from the top to the bottom";
    LONG_TEST "test-too-long" "the test at the top takes {0} instructions, and at most {1} are copied";
}

/// Rotates a loop that has something to hoist or promote.
pub fn for_hoisting(unit: &mut Unit, id: LoopId) -> Outcome {
    let wanted = unit.options.is_enabled(Pass::Licm) || unit.options.is_enabled(Pass::Promote);
    let Some(exit) = top_exit(unit, id).filter(|_| wanted) else { return Outcome::nothing() };
    let latch = unit.flow.back_edge(id).from;
    let unlocked = unit.flow.body(id)[1..].iter().filter(|&&b| unit.flow.dominates(b, latch));
    let gains = unlocked.flat_map(|&block| unit.func.layout.block_insts(block)).any(|inst| {
        match unit.effects.of(unit.func, inst) {
            Effect::Load(access) | Effect::Store(access) => {
                unit.are_invariant(id, &[access.address])
            }
            Effect::Pure | Effect::Branch | Effect::Opaque => false,
            _ => unit.are_invariant(id, unit.func.dfg.inst_args(inst)),
        }
    });
    if gains && (unit.warm_call(id).is_none() || licm::screen(unit, id).is_ok()) {
        Outcome::of(Pass::Rotate, rotate(unit, id, exit))
    } else {
        Outcome::nothing()
    }
}

/// Rotates a loop that is short enough to notice a jump.
pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let Some(exit) = top_exit(unit, id) else { return Outcome::nothing() };
    if unit.options.forced() || (unit.warm_call(id).is_none() && unit.size(id) <= MAX_LOOP) {
        Outcome::of(Pass::Rotate, rotate(unit, id, exit))
    } else {
        Outcome::nothing()
    }
}

/// The header's exit, if the loop is tested there and not at the bottom. A failing exit is a
/// check and not the loop's test.
fn top_exit(unit: &Unit, id: LoopId) -> Option<Edge> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let usual_exit = |block| {
        let leaves = |&(_, target): &(Edge, Block)| !flow.contains(id, target);
        successors(func, block).find(leaves).filter(|exit| !is_failure(func, exit.1))
    };
    let (header, latch) = (flow.loops[id].header, flow.back_edge(id).from);
    let is_brif = func.dfg.insts[terminator(func, header)].opcode() == Opcode::Brif;
    Some(usual_exit(header).filter(|_| is_brif && usual_exit(latch).is_none())?.0)
}

fn rotate(unit: &mut Unit, id: LoopId, exit: Edge) -> Result<Note, Note> {
    let header = exit.from;
    let insts: SmallVec<[Inst; 16]> = unit.func.layout.block_insts(header).collect();
    if insts.len() > MAX_HEADER && !unit.options.forced() {
        return Err(LONG_TEST.with(insts.len() as u64, MAX_HEADER as u64));
    }
    unit.grow(insts.len())?;
    let recomputed = recomputed(unit, id, &insts);

    // The new header goes on the edge into the body, and gives the body what the old one defined.
    let top = block_after(unit.func, header);
    unit.inherit(top, header);
    let (func, flow) = (&mut *unit.func, &*unit.flow);
    if func.layout.is_cold(header) {
        func.layout.set_cold(top);
    }
    let (stay, mut renamed) = (exit.sibling(), Copies::default());
    let (body, args) = (stay.target(func), stay.args(func));
    stay.set(func, top, &[]);
    let carried = insts.iter().filter(|inst| !recomputed.contains(inst));
    let carried = carried.flat_map(|&inst| func.dfg.inst_results(inst));
    let carried: Vec<Value> =
        func.dfg.block_params(header).iter().chain(carried).copied().collect();
    for value in carried {
        let ty = func.dfg.value_type(value);
        renamed.values.insert(value, func.dfg.append_block_param(top, ty));
        stay.push(func, value);
    }
    for &inst in &recomputed {
        let copy = renamed.inst(func, inst);
        func.layout.append_inst(copy, top);
    }
    let jump = FuncCursor::new(func).at_bottom(top).ins().jump(body, &args);
    let rest = flow.body(id)[1..].iter().flat_map(|&block| func.layout.block_insts(block));
    for inst in rest.chain([jump]).collect::<Vec<_>>() {
        map_operands(func, inst, |value| renamed.value(value));
    }

    for (edge, _) in flow.exits(func, id).collect::<Vec<_>>() {
        if edge == exit {
            branch_on_value(func, header);
        } else if flow.loop_of(edge.from) == Some(id) {
            lay_out_after_loop(func, edge);
        }
    }
    let guard = clone_blocks(func, &[header], header).block(header);
    flow.entry(id).retarget(func, guard);
    Ok(ROTATED.note())
}

/// The header's instructions that the body computes again rather than receiving in parameters: the
/// pure ones that are invariant, that the test does not need, or that cost next to nothing. If
/// `n - 1` were carried beside a test of `n`, the back edge would need a move.
fn recomputed(unit: &Unit, id: LoopId, insts: &[Inst]) -> SmallVec<[Inst; 16]> {
    let func = &*unit.func;
    let mut needed = FxHashSet::default();
    let mut recomputed = SmallVec::<[Inst; 16]>::new();
    for &inst in insts.iter().rev() {
        let (args, results) = (func.dfg.inst_args(inst), func.dfg.inst_results(inst));
        let is_pure = matches!(unit.effects.of(func, inst), Effect::Pure);
        let is_needed = !is_pure || results.iter().any(|result| needed.contains(result));
        if is_needed {
            needed.extend(args.iter().copied());
        }
        let is_slight = match func.dfg.insts[inst].opcode() {
            Opcode::Iadd | Opcode::Isub => constant(func, args[1]).is_some(),
            Opcode::Uextend | Opcode::Sextend | Opcode::Ireduce => true,
            _ => false,
        };
        if is_pure && (!is_needed || is_slight || unit.are_invariant(id, args)) {
            recomputed.push(inst);
        }
    }
    recomputed.reverse();
    recomputed
}

/// Tests a value itself in place of comparing it with zero. Cranelift would turn `n - 1 != 0` into
/// `n != 1`, which keeps the old `n` alive and costs a move and a jump on the back edge.
fn branch_on_value(func: &mut Function, block: Block) {
    if let Some((cond @ (IntCC::Equal | IntCC::NotEqual), [value, zero])) = comparison(func, block)
        && constant(func, zero) == Some(0)
    {
        set_condition(func, block, value, cond == IntCC::Equal);
    }
}

/// Makes `exit` the first arm of its `brif`. Cranelift emits the second arm's blocks first, and
/// would otherwise put the code that follows the loop in the middle of it.
fn lay_out_after_loop(func: &mut Function, exit: Edge) {
    if let Some((cond, [a, b])) = comparison(func, exit.from).filter(|_| exit.arm == 1) {
        let branch = terminator(func, exit.from);
        let srcloc = func.srcloc(branch);
        let mut at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(branch);
        let opposite = at.ins().icmp(cond.complement(), a, b);
        set_condition(func, exit.from, opposite, true);
    }
}

fn set_condition(func: &mut Function, block: Block, condition: Value, swap_arms: bool) {
    let branch = terminator(func, block);
    if let InstructionData::Brif { arg, blocks, .. } = &mut func.dfg.insts[branch] {
        *arg = condition;
        blocks.swap(0, usize::from(swap_arms));
    }
}
