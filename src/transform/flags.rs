//! Rewrites the flags that a loop carries, so that the nest tier sees a reduction or an exit.
//!
//! ```text
//! found = 0; loop: if c { found = 1 }            =>    found = 0; loop: found |= c ? 1 : 0
//! ```
//!
//! A flag that starts at zero and is only ever set to one invariant value accumulates it with `bor`.
//! One that is only ever cleared accumulates with `band`.
//!
//! ```text
//! loop: if done goto exit                              loop:
//!     if i < n { j = i + 1 } else { done = 1 }   =>        body(i)
//!     body(i); i = j                                       if i < n { i += 1; loop }
//! ```
//!
//! A flag that the header tests first, as an inclusive range has, only repeats the condition that
//! set it. The latch tests that condition in its place.

use super::if_convert::{Diamond, flatten};
use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::ir::edges::{Args, Edge};
use crate::ir::fold::{arm_taken, constant, iconst, is_word};
use crate::ir::{defining_inst, terminator};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{InstBuilder, InstructionData, Opcode, Value, ValueDef};
use smallvec::SmallVec;

/// The most instructions in the arms that set a flag, which will run in every iteration.
const MAX_ARMS: usize = 6;

reasons! {
    STICKY "flag-accumulated" "the flag {v} is now accumulated without a branch";
    EXIT_FLAG "exit-flag-removed" "the latch now tests the condition that set the flag {v}";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let params = unit.func.dfg.block_params(unit.flow.loops[id].header);
    let params = SmallVec::<[Value; 8]>::from_slice(params);
    let note = test_at_latch(unit, id)
        .or_else(|| params.iter().find_map(|&flag| accumulate(unit, id, flag)));
    note.map_or_else(Outcome::nothing, |note| Outcome::of(Pass::IfConvert, Ok(note)))
}

/// The small diamond of this loop that chooses `value`, and the two values that it chooses between.
fn chosen_by(unit: &Unit, id: LoopId, value: Value) -> Option<(Diamond, [Value; 2])> {
    let ValueDef::Param(join, index) = unit.func.dfg.value_def(value) else { return None };
    let is_join = unit.flow.loop_of(join) == Some(id) && join != unit.flow.loops[id].header;
    (is_join && unit.flow.preds(join).len() == 2).then_some(())?;
    let diamond = Diamond::at(unit, id, unit.flow.idom(join)?)?;
    let fits = diamond.join == join && diamond.insts.len() <= MAX_ARMS;
    let pair = fits.then(|| [0, 1].map(|arm| diamond.values[arm][index]))?;
    Some((diamond, pair))
}

fn accumulate(unit: &mut Unit, id: LoopId, flag: Value) -> Option<Note> {
    let func = &*unit.func;
    let ty = Some(func.dfg.value_type(flag)).filter(|&ty| is_word(ty))?;
    let (start, next) = unit.start_and_next(id, flag)?;
    let (diamond, pair) = match defining_inst(func, next).map(|inst| func.dfg.insts[inst]) {
        Some(InstructionData::Ternary { opcode: Opcode::Select, args: [_, a, b] }) => {
            (None, [a, b])
        }
        Some(_) => return None,
        None => chosen_by(unit, id, next).map(|(diamond, pair)| (Some(diamond), pair))?,
    };
    let kept = pair.iter().position(|&value| value == flag)?;
    let other = pair[1 - kept];
    let clears = constant(func, other) == Some(0);
    let sets = legal("flags-start-zero", constant(func, start) == Some(0))
        && legal("flags-one-value", unit.are_invariant(id, &[other]));
    let alone = diamond.as_ref().is_none_or(|diamond| diamond.choices(func).count() == 1);
    ((clears || sets) && alone && unit.warm_call(id).is_none()).then_some(())?;

    let func = &mut *unit.func;
    let select = match diamond {
        Some(diamond) => {
            flatten(func, &diamond);
            Edge::only(diamond.head).value(func, func.dfg.value_def(next).num())
        }
        None => Some(next),
    };
    let select = select.and_then(|value| defining_inst(func, value)).expect("a select chooses");
    let (condition, srcloc) = (func.dfg.inst_args(select)[0], func.srcloc(select));
    let mut at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(select);
    let mut terms = pair;
    terms[kept] = iconst(&mut at, ty, if clears { u64::MAX } else { 0 });
    let term = at.ins().select(condition, terms[0], terms[1]);
    match clears {
        true => func.replace(select).band(flag, term),
        false => func.replace(select).bor(flag, term),
    };
    Some(STICKY.about(flag))
}

fn test_at_latch(unit: &mut Unit, id: LoopId) -> Option<Note> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let (header, back_edge) = (flow.loops[id].header, flow.back_edge(id));
    let (test, jump) = (func.layout.first_inst(header)?, terminator(func, back_edge.from));
    let InstructionData::Brif { arg: flag, .. } = func.dfg.insts[test] else { return None };
    (func.dfg.insts[jump].opcode() == Opcode::Jump).then_some(())?;
    let (start, next) = unit.start_and_next(id, flag)?;
    let start = constant(func, start)?;
    let exit = Edge { from: header, arm: arm_taken(func, test, start)? }.sibling();
    (!flow.contains(id, exit.target(func))).then_some(())?;
    let (diamond, pair) = chosen_by(unit, id, next)?;
    let stays =
        pair.iter().position(|&value| value == flag || constant(func, value) == Some(start))?;
    let leaves = constant(func, pair[1 - stays]).and_then(|set| arm_taken(func, test, set));
    legal("flags-set-leaves", leaves == Some(exit.arm)).then_some(())?;

    // On each side of the condition, the join's parameters are known to be that side's values.
    let (results, nexts) = (exit.values(func)?, back_edge.values(func)?);
    let among = |block, values: &[Value], value| match func.dfg.value_def(value) {
        ValueDef::Param(home, index) if home == block => values[index],
        _ => value,
    };
    let on_side = |side: usize, value| among(diamond.join, &diamond.values[side], value);
    let mut again: Args = nexts.iter().map(|&value| on_side(stays, value).into()).collect();
    again[func.dfg.value_def(flag).num()] = flag.into();
    let results =
        results.iter().map(|&value| on_side(1 - stays, among(header, &nexts, value)).into());
    let mut arms = [(header, again), (exit.target(func), results.collect())];
    arms.swap(0, stays);
    let condition = func.dfg.inst_args(terminator(func, diamond.head))[0];
    flatten(unit.func, &diamond);
    unit.func.replace(jump).brif(condition, arms[0].0, &arms[0].1, arms[1].0, &arms[1].1);
    exit.sibling().make_unconditional(unit.func);
    Some(EXIT_FLAG.about(flag))
}
