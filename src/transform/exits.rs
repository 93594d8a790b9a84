//! Removes the second exit that an iterator leaves in a counted loop.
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
//! can be made again after it.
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
use cranelift_codegen::ir::{Block, Inst, InstBuilder, Opcode};
use smallvec::SmallVec;

/// The most instructions that are run early, or twice, to reach a test.
const MAX_MOVED: usize = 8;
/// The instructions that choose between two bounds, and test them again.
const CHOICE_SIZE: usize = 20;

reasons! {
    NULL_TEST "null-test-merged" "the test of {v} against null became part of the loop's bound";
    ENTRY_TEST "entry-test-hoisted" "the test of {v} can fail only on entry, and moved there";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let result = ExitTest::of(unit, id, unit.flow.loops[id].header)
        .and_then(|top| merge_null_test(unit, id, top).or_else(|| hoist_entry_test(unit, id, top)));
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

fn merge_null_test(unit: &mut Unit, id: LoopId, top: ExitTest) -> Option<Result<Note, Note>> {
    let (pointer, block) = (top.value, top.exit.sibling().target(unit.func));
    let end = top.bound.filter(|_| top.cc == IntCC::NotEqual)?;
    let (start, step) = unit.counter(id, pointer)?;
    let null = ExitTest::of(unit, id, block)?;
    let is_null_test = null.cc == IntCC::NotEqual
        && null.value == pointer
        && null.bound.is_none_or(|bound| constant(unit.func, bound) == Some(0));
    let follows = unit.flow.preds(block).len() == 1 && unit.func.dfg.num_block_params(block) == 0;
    (is_null_test && follows && legal("exits-step", step > 0 && step.count_ones() == 1))
        .then_some(())?;
    let between = pure_lead(unit, block)?;
    if let Err(note) = unit.grow(CHOICE_SIZE) {
        return Some(Err(note));
    }

    unit.hoist_values(id, [end]);
    let (func, preheader) = (&mut *unit.func, unit.flow.entry(id).from);
    let (branch, jump) = (terminator(func, top.exit.from), terminator(func, preheader));
    for inst in between {
        func.layout.remove_inst(inst);
        func.layout.insert_inst(inst, branch);
    }
    let [done, none, stay] =
        [top.exit, null.exit, top.exit.sibling()].map(|edge| (edge.target(func), edge.args(func)));
    let (ty, srcloc) = (func.dfg.value_type(pointer), func.srcloc(branch));
    let mut at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(jump);
    let zero = iconst(&mut at, ty, 0);
    // A bound is never reached unless it lies a whole number of steps away.
    let [(to_end, end_missed), (to_null, null_missed)] = [end, zero].map(|bound| {
        let distance = at.ins().isub(bound, start);
        let rest = binary_imm(&mut at, Opcode::Band, distance, step - 1);
        (distance, icmp_imm(&mut at, IntCC::NotEqual, rest, 0))
    });
    let nearer = at.ins().icmp(IntCC::UnsignedLessThan, to_null, to_end);
    let null_first = at.ins().bor(nearer, end_missed);
    let first = at.ins().select(null_first, zero, end);
    let last = at.ins().select(null_missed, end, first);

    at.goto_inst(branch);
    let leaves = at.ins().icmp(IntCC::Equal, pointer, last);
    let which = block_after(at.func, block);
    at.func.replace(branch).brif(leaves, which, &[], stay.0, &stay.1);
    at.goto_bottom(which);
    let ended = at.ins().icmp(IntCC::Equal, pointer, end);
    at.ins().brif(ended, done.0, &done.1, none.0, &none.1);
    null.exit.sibling().make_unconditional(func);
    Some(Ok(NULL_TEST.about(pointer)))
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
