//! A narrow counter that is carried in a wider word, as emulators and register machines have it.
//!
//! ```text
//! loop(r): ...; loop((r + 1) & 0xffffffff)    =>    loop(i: i32): r = uextend(i); ...; loop(i + 1)
//! ```
//!
//! If the start is extended as the back edge's value is, the word always is.

use super::{stand_in, with_constant};
use crate::analysis::flow::LoopId;
use crate::ir::fold::{binary_imm, constant, mask, signed};
use crate::ir::{defining_inst, replace_inst, terminator};
use crate::mutants::legal;
use crate::report::{Note, reasons};
use crate::transform::exit_test::{as_sum, comparison};
use crate::transform::unit::Unit;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::types::{I8, I16, I32};
use cranelift_codegen::ir::{Function, InstBuilder, InstructionData, Opcode, Type, Value};

reasons! {
    NARROWED "counter-narrowed" "{v} is always an extended narrow integer, so the loop now carries that";
}

/// A value that is the low bits of `of`, extended.
struct Extension {
    of: Value,
    ty: Type,
    is_signed: bool,
}

fn unary(func: &Function, value: Value) -> Option<(Opcode, Value)> {
    match func.dfg.insts[defining_inst(func, value)?] {
        InstructionData::Unary { opcode, arg } => Some((opcode, arg)),
        _ => None,
    }
}

fn unreduced(func: &Function, value: Value) -> Value {
    unary(func, value).filter(|it| it.0 == Opcode::Ireduce).map_or(value, |it| it.1)
}

fn extension(func: &Function, value: Value) -> Option<Extension> {
    let width = func.dfg.value_type(value).bits();
    let mut narrower = [I8, I16, I32].into_iter().filter(|ty| ty.bits() < width && width <= 64);
    if let Some((opcode @ (Opcode::Uextend | Opcode::Sextend), arg)) = unary(func, value) {
        let ty = narrower.find(|&ty| ty == func.dfg.value_type(arg))?;
        return Some(Extension {
            of: unreduced(func, arg),
            ty,
            is_signed: opcode == Opcode::Sextend,
        });
    }
    match with_constant(func, value)? {
        (Opcode::Band, of, ones) => Some(Extension {
            of,
            ty: narrower.find(|ty| mask(ty.bits()) == ones)?,
            is_signed: false,
        }),
        (opcode @ (Opcode::Ushr | Opcode::Sshr), high, by) => {
            let (_, of, _) =
                with_constant(func, high).filter(|it| (it.0, it.2) == (Opcode::Ishl, by))?;
            let ty = narrower.find(|ty| u64::from(width - ty.bits()) == by)?;
            Some(Extension { of, ty, is_signed: opcode == Opcode::Sshr })
        }
        _ => None,
    }
}

pub fn rewrite(unit: &mut Unit, id: LoopId, word: Value) -> Option<Note> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let (start, next) = unit.start_and_next(id, word)?;
    let Extension { of, ty, is_signed } = extension(func, next)?;
    let (_, step) = as_sum(func, of).filter(|sum| unreduced(func, sum.0) == word)?;
    // One that does not end the loop is likely to wrap, as the index of a ring does.
    let is_counter = |&value: &Value| {
        let inner = extension(func, value).map_or_else(|| unreduced(func, value), |it| it.of);
        [word, next].iter().any(|it| [value, inner].contains(it))
    };
    let ends_loop = |from| match func.dfg.inst_args(terminator(func, from)) {
        [test] if is_counter(test) => true,
        _ => comparison(func, from).is_some_and(|test| test.1.iter().any(is_counter)),
    };
    flow.exits(func, id).any(|exit| ends_loop(exit.0.from)).then_some(())?;
    let wide = func.dfg.value_type(word);
    let fits = match constant(func, start) {
        Some(start) if is_signed => signed(start, ty.bits()) == signed(start, wide.bits()),
        Some(start) => start <= mask(ty.bits()),
        None => extension(func, start)
            .is_some_and(|it| it.is_signed == is_signed && it.ty.bits() <= ty.bits()),
    };
    legal("wrapped-start-fits", fits).then_some(())?;

    let (jump, old_next) = (terminator(func, flow.entry(id).from), defining_inst(func, next)?);
    let extend = |at: &mut FuncCursor, narrow| match is_signed {
        true => at.ins().sextend(wide, narrow),
        false => at.ins().uextend(wide, narrow),
    };
    let start = FuncCursor::new(unit.func).at_inst(jump).ins().ireduce(ty, start);
    let counter = stand_in(unit, id, (word, start), extend);
    let mut at = FuncCursor::new(unit.func).at_inst(old_next);
    let stepped = binary_imm(&mut at, Opcode::Iadd, counter, step);
    let extended = extend(&mut at, stepped);
    replace_inst(unit.func, old_next, &[extended]);
    unit.flow.back_edge(id).push(unit.func, stepped);
    Some(NARROWED.about(word))
}
