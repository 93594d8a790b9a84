//! Uncovers the integer counters of dynamic languages, so that scalar evolution sees them.
//!
//! The nest tier itself reads through a tag in the low bits, and through a `select` that wraps a
//! negative index round.

mod boxed;
mod floating;
mod retagged;
mod wrapped;

use super::exit_test::comparison;
use super::if_convert::{Diamond, flatten};
use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::ir::fold::constant;
use crate::ir::{defining_inst, map_operands};
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Function, Inst, InstructionData, Opcode, Value};
use smallvec::SmallVec;

reasons! {
    WRAPPED "negative-index" "a branch that wraps a negative index round became a select";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    if unit.flow.loops[id].height > 1 || unit.warm_call(id).is_some() && !unit.options.forced() {
        return Outcome::nothing();
    }
    let params = unit.func.dfg.block_params(unit.flow.loops[id].header);
    let result = SmallVec::<[Value; 8]>::from_slice(params).into_iter().find_map(|param| {
        let rewrites = [boxed::rewrite, retagged::rewrite, wrapped::rewrite];
        let note = rewrites.iter().find_map(|rewrite| rewrite(unit, id, param));
        note.map(Ok).or_else(|| floating::rewrite(unit, id, param))
    });
    let result = result.or_else(|| negative_index(unit, id).map(Ok));
    result.map_or_else(Outcome::nothing, |result| Outcome::of(Pass::Indvars, result))
}

/// Turns `if i < 0 { i += length }` into a `select`, where `i` is an affine function of counters.
fn negative_index(unit: &mut Unit, id: LoopId) -> Option<Note> {
    let func = &*unit.func;
    let diamond = unit.flow.body(id).iter().find_map(|&head| {
        let (cc, [index, _]) =
            comparison(func, head).filter(|test| constant(func, test.1[1]) == Some(0))?;
        let kept = [IntCC::SignedGreaterThanOrEqual, IntCC::SignedLessThan]
            .iter()
            .position(|&it| it == cc)?;
        let works = |&&inst: &&Inst| func.dfg.insts[inst].opcode() != Opcode::Iconst;
        let diamond =
            Diamond::at(unit, id, head).filter(|it| it.insts.iter().filter(works).count() <= 1)?;
        let wraps = diamond.choices(func).map(|choice| choice.1[kept]).eq([index]);
        let mut scev = unit.scev();
        let evolution = wraps.then(|| scev.evolution_in(index, id))??;
        scev.exprs.affine(evolution, id).map(|_| diamond)
    })?;
    flatten(unit.func, &diamond);
    Some(WRAPPED.note())
}

/// Gives the header a new parameter that begins as `start`, and has the loop use what `rebuild` makes
/// of that in place of `old`. The caller passes its argument on the back edge.
fn stand_in(
    unit: &mut Unit,
    id: LoopId,
    (old, start): (Value, Value),
    rebuild: impl FnOnce(&mut FuncCursor, Value) -> Value,
) -> Value {
    let (func, header) = (&mut *unit.func, unit.flow.loops[id].header);
    let insts: Vec<Inst> = unit.flow.insts(func, id).collect();
    let ty = func.dfg.value_type(start);
    let param = func.dfg.append_block_param(header, ty);
    let same = rebuild(&mut FuncCursor::new(func).at_first_inst(header), param);
    for inst in insts {
        map_operands(func, inst, |value| if value == old { same } else { value });
    }
    unit.flow.entry(id).push(func, start);
    param
}

/// The opcode and the first operand, if `value` is computed from that and a constant.
fn with_constant(func: &Function, value: Value) -> Option<(Opcode, Value, u64)> {
    let InstructionData::Binary { opcode, args: [a, b] } =
        func.dfg.insts[defining_inst(func, value)?]
    else {
        return None;
    };
    let commutes = matches!(opcode, Opcode::Band | Opcode::Bor | Opcode::Iadd);
    let swapped = || Some((opcode, b, constant(func, a).filter(|_| commutes)?));
    constant(func, b).map(|number| (opcode, a, number)).or_else(swapped)
}
