//! A 32-bit counter that is carried in a word whose high half is a tag, as NaN-boxing has it.
//!
//! ```text
//! loop(v): check(v >> 32 == INT); i = low(v); ...; loop(INT << 32 | i + 1)    =>    loop(i): ...; loop(i + 1)
//! ```
//!
//! If the start and the back edge both box with one tag, the word always has it. So the loop
//! carries the payload, and tests of the tag fold.

use super::stand_in;
use crate::analysis::flow::LoopId;
use crate::ir::fold::{binary_imm, constant, evaluate, iconst};
use crate::ir::{defining_inst, replace_inst, terminator};
use crate::mutants::legal;
use crate::report::{Note, reasons};
use crate::transform::unit::Unit;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{Function, Inst, InstBuilder, InstructionData, Opcode, Value};

const PAYLOAD: u64 = u32::MAX as u64;

reasons! {
    UNBOXED "counter-unboxed" "{v} always has the same tag, so the loop now carries its payload";
}

/// The tag and the payload, if `value` joins the two.
fn parts(func: &Function, value: Value) -> Option<(u64, Value)> {
    let InstructionData::Binary { opcode: Opcode::Bor | Opcode::Iadd, args: [a, b] } =
        func.dfg.insts[defining_inst(func, value)?]
    else {
        return None;
    };
    [(a, b), (b, a)].into_iter().find_map(|(tag, wide)| {
        let tag =
            constant(func, tag).filter(|tag| legal("boxed-tag-is-high", tag & PAYLOAD == 0))?;
        match func.dfg.insts[defining_inst(func, wide)?] {
            InstructionData::Unary { opcode: Opcode::Uextend, arg } => {
                (func.dfg.value_type(arg) == I32).then_some((tag, arg))
            }
            _ => None,
        }
    })
}

pub fn rewrite(unit: &mut Unit, id: LoopId, boxed: Value) -> Option<Note> {
    let func = &*unit.func;
    let (start, next) =
        unit.start_and_next(id, boxed).filter(|_| func.dfg.value_type(boxed) == I64)?;
    let (tag, next) = parts(func, next)?;
    let first_tag = constant(func, start).or_else(|| Some(parts(func, start)?.0))? & !PAYLOAD;
    legal("boxed-same-tag", first_tag == tag).then_some(())?;
    let uses = unit.flow.insts(func, id).filter(|&inst| func.dfg.inst_args(inst).contains(&boxed));
    let uses: Vec<(Inst, Option<u64>)> =
        uses.map(|inst| (inst, of_tag(func, inst, boxed, tag))).collect();

    let jump = terminator(func, unit.flow.entry(id).from);
    let start = FuncCursor::new(unit.func).at_inst(jump).ins().ireduce(I32, start);
    let payload = stand_in(unit, id, (boxed, start), |at, payload| {
        let wide = at.ins().uextend(I64, payload);
        binary_imm(at, Opcode::Bor, wide, tag as i64)
    });
    let func = &mut *unit.func;
    unit.flow.back_edge(id).push(func, next);
    for (inst, known) in uses {
        if let Some(known) = known {
            let ty = func.dfg.value_type(func.dfg.first_result(inst));
            let known = iconst(&mut FuncCursor::new(func).at_inst(inst), ty, known);
            replace_inst(func, inst, &[known]);
        } else if func.dfg.insts[inst].opcode() == Opcode::Ireduce
            && func.dfg.ctrl_typevar(inst) == I32
        {
            replace_inst(func, inst, &[payload]);
        }
    }
    Some(UNBOXED.about(boxed))
}

/// The result of `inst`, if it depends only on the tag of `boxed`. These operations are monotonic
/// or act on each bit alone, so the least and the greatest payload decide that.
fn of_tag(func: &Function, inst: Inst, boxed: Value, tag: u64) -> Option<u64> {
    let decidable = match func.dfg.insts[inst] {
        InstructionData::Binary { opcode: Opcode::Ushr | Opcode::Sshr, args } => args[1] != boxed,
        InstructionData::IntCompare { cond, .. } => !matches!(cond, IntCC::Equal | IntCC::NotEqual),
        data => data.opcode() == Opcode::Band,
    };
    let [least, greatest] = [tag, tag | PAYLOAD].map(|word| {
        evaluate(
            func,
            inst,
            |value| if value == boxed { Some(word) } else { constant(func, value) },
        )
    });
    least.filter(|_| decidable && legal("boxed-payload-unused", least == greatest))
}
