//! Removes the second exit of a counted loop.
//!
//! ```text
//! loop:                                    last = whichever of end and null p reaches first
//!     if p == end goto done                loop:
//!     if p == null goto none        =>         if p == last goto (p == end ? done : none)
//!     ...; p += 4                              ...; p += 4
//! ```
//!
//! A slice iterator returns its pointer, with null for `None`. Only pure instructions lie between
//! the two tests, so the loop leaves at the first iteration that meets either bound, and the tests
//! can be made again after it. The same goes for `while i < n && i < m`.
//!
//! ```text
//! loop:                                    if i > n goto done
//!     if i > n goto done            =>     loop:
//!     ...; if i < n { i += 1; loop }           ...; if i < n { i += 1; loop }
//! ```
//!
//! An inclusive range tests at the top what its latch has just shown. That test can fail only on
//! entry, so it moves there.

use super::exit_test::{ExitTest, as_sum};
use super::unit::{Outcome, Unit};
use crate::analysis::failure::is_failure;
use crate::analysis::flow::LoopId;
use crate::ir::clone::clone_blocks;
use crate::ir::edges::Edge;
use crate::ir::effects::Effect;
use crate::ir::fold::{binary_imm, constant, icmp_imm, iconst};
use crate::ir::{block_after, terminator};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Block, Inst, InstBuilder, Opcode, Value};
use smallvec::SmallVec;

/// The most instructions that are run early, or twice, to reach a test.
const MAX_MOVED: usize = 8;
/// The instructions that choose between two bounds, and test them again.
const CHOICE_SIZE: usize = 20;

reasons! {
    NULL_TEST "null-test-merged" "the test of {v} against null became part of the loop's bound";
    TWO_BOUNDS "bounds-merged" "the two bounds on {v} became one";
    ENTRY_TEST "entry-test-hoisted" "the test of {v} can fail only on entry, and moved there";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let result = ExitTest::of(unit, id, unit.flow.loops[id].header)
        .and_then(|top| merge_tests(unit, id, top).or_else(|| hoist_entry_test(unit, id, top)));
    result.map_or_else(Outcome::nothing, |result| Outcome::of(Pass::Checks, result))
}

/// The instructions of `block` before its terminator, if they are few, quick and pure.
fn pure_lead(unit: &Unit, block: Block) -> Option<SmallVec<[Inst; MAX_MOVED]>> {
    let func = &*unit.func;
    let mut insts: SmallVec<_> = func.layout.block_insts(block).take(MAX_MOVED + 2).collect();
    insts.pop();
    let is_pure = |&inst: &Inst| {
        matches!(unit.effects.of(func, inst), Effect::Pure) && !unit.must_be_charged(inst)
    };
    (insts.len() <= MAX_MOVED && legal("exits-pure", insts.iter().all(is_pure))).then_some(insts)
}

/// Merges the header's test with a test of the same value that follows it.
fn merge_tests(unit: &mut Unit, id: LoopId, top: ExitTest) -> Option<Result<Note, Note>> {
    let (end, block) = (top.bound?, top.exit.sibling().target(unit.func));
    let second = ExitTest::of(unit, id, block)?;
    let follows = unit.flow.preds(block).len() == 1 && unit.func.dfg.num_block_params(block) == 0;
    let alike = second.value == top.value && legal("exits-same-test", second.cc == top.cc);
    (follows && alike).then_some(())?;
    let (start, step) = unit.counter(id, top.value)?;
    let other = second.bound.filter(|&bound| constant(unit.func, bound) != Some(0));
    match top.cc {
        IntCC::Equal => false,
        IntCC::NotEqual => {
            other.is_none() && legal("exits-step", step > 0 && step.count_ones() == 1)
        }
        // A guard removes a check at less cost.
        _ => !is_failure(unit.func, second.exit.target(unit.func)),
    }
    .then_some(())?;
    let between = pure_lead(unit, block)?;
    if let Err(note) = unit.grow(CHOICE_SIZE) {
        return Some(Err(note));
    }

    let branch = terminator(unit.func, top.exit.from);
    for inst in between {
        unit.func.layout.remove_inst(inst);
        unit.func.layout.insert_inst(inst, branch);
    }
    // Some of those may compute the second bound, and move on to the preheader.
    unit.hoist_values(id, [end].into_iter().chain(other));
    let func = &mut *unit.func;
    let jump = terminator(func, unit.flow.entry(id).from);
    let [first_exit, second_exit, stay] = [top.exit, second.exit, top.exit.sibling()]
        .map(|edge| (edge.target(func), edge.args(func)));
    let (ty, srcloc) = (func.dfg.value_type(top.value), func.srcloc(branch));
    let mut at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(jump);
    let other = other.unwrap_or_else(|| iconst(&mut at, ty, 0));
    let (bound, reason) = if top.cc == IntCC::NotEqual {
        (first_reached(&mut at, start, step, [end, other]), &NULL_TEST)
    } else {
        let is_tighter = at.ins().icmp(top.cc, other, end);
        (at.ins().select(is_tighter, other, end), &TWO_BOUNDS)
    };

    at.goto_inst(branch);
    let stays = at.ins().icmp(top.cc, top.value, bound);
    let which = block_after(at.func, block);
    at.func.replace(branch).brif(stays, stay.0, &stay.1, which, &[]);
    at.goto_bottom(which);
    let passed = at.ins().icmp(top.cc, top.value, end);
    at.ins().brif(passed, second_exit.0, &second_exit.1, first_exit.0, &first_exit.1);
    second.exit.sibling().make_unconditional(func);
    Some(Ok(reason.about(top.value)))
}

/// The bound that a counter meets first, if it meets either. `step` is a power of two.
fn first_reached(at: &mut FuncCursor, start: Value, step: i64, [a, b]: [Value; 2]) -> Value {
    // A bound is never reached unless it lies a whole number of steps away.
    let [(to_a, misses_a), (to_b, misses_b)] = [a, b].map(|bound| {
        let distance = at.ins().isub(bound, start);
        let rest = binary_imm(at, Opcode::Band, distance, step - 1);
        (distance, icmp_imm(at, IntCC::NotEqual, rest, 0))
    });
    let nearer = at.ins().icmp(IntCC::UnsignedLessThan, to_b, to_a);
    let b_first = at.ins().bor(nearer, misses_a);
    let first = at.ins().select(b_first, b, a);
    at.ins().select(misses_b, a, first)
}

fn hoist_entry_test(unit: &mut Unit, id: LoopId, top: ExitTest) -> Option<Result<Note, Note>> {
    use IntCC::*;
    let (header, latch) = (top.exit.from, unit.flow.back_edge(id).from);
    let bottom = ExitTest::of(unit, id, latch).filter(|_| latch != header)?;
    let (_, next) = unit.start_and_next(id, top.value)?;
    let step = as_sum(unit.func, next).filter(|sum| sum.0 == bottom.value).map(|sum| sum.1);
    let implied = match (bottom.cc, top.cc) {
        (SignedLessThan, SignedLessThanOrEqual) | (UnsignedLessThan, UnsignedLessThanOrEqual) => {
            step == Some(1)
        }
        (SignedGreaterThan, SignedGreaterThanOrEqual)
        | (UnsignedGreaterThan, UnsignedGreaterThanOrEqual) => step == Some(-1),
        (shown, wanted) => shown == wanted && next == bottom.value,
    };
    legal("exits-implied", implied && top.bound == bottom.bound).then_some(())?;
    let size = pure_lead(unit, header)?.len();
    if let Err(note) = unit.grow(size + 1) {
        return Some(Err(note));
    }
    let (func, entry) = (&mut *unit.func, unit.flow.entry(id));
    let (copies, starts) = (clone_blocks(func, &[header], header), entry.args(func));
    let stay: Edge = top.exit.sibling();
    copies.edge(stay).set(func, header, &starts);
    entry.retarget(func, copies.block(header));
    stay.make_unconditional(func);
    Some(Ok(ENTRY_TEST.about(top.value)))
}
