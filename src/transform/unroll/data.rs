//! Loads from the bytes that the embedder says are constant.

use crate::facts::Place;
use crate::ir::effects::access_bytes;
use crate::ir::fold::{is_word, mask, signed};
use crate::transform::unit::Unit;
use cranelift_codegen::ir::{Endianness, Inst, InstructionData, Opcode, Value, ValueDef, types};

/// The bits that `load` gives when its address operand is `base + offset`, or `offset` alone.
pub fn read(unit: &Unit, load: Inst, base: Option<Value>, offset: u64) -> Option<u64> {
    let dfg = &unit.func.dfg;
    let InstructionData::Load { opcode, arg, flags, offset: displacement } = dfg.insts[load] else {
        return None;
    };
    let ty = dfg.value_type(dfg.first_result(load));
    if !is_word(ty) && ty != types::F32 && ty != types::F64 {
        return None;
    }
    let size = access_bytes(unit.func, opcode, dfg.first_result(load));
    let address_mask = mask(dfg.value_type(arg).bits());
    let offset = offset.wrapping_add_signed(displacement.into()) & address_mask;
    let bytes = unit.effects.facts.constants.iter().find_map(|(place, bytes)| {
        let start = match (*place, base) {
            (Place::Address(start), None) => offset.checked_sub(start)?,
            (place, Some(base)) if points_to(unit, base, place) => offset,
            _ => return None,
        };
        bytes.get(usize::try_from(start).ok()?..)?.get(..size as usize)
    })?;
    let append = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
    let bits = match dfg.mem_flags[flags].endianness(unit.target.endianness) {
        Endianness::Big => bytes.iter().fold(0, append),
        Endianness::Little => bytes.iter().rev().fold(0, append),
    };
    Some(match opcode {
        Opcode::Sload8 | Opcode::Sload16 | Opcode::Sload32 => {
            signed(bits, size * 8) as u64 & mask(ty.bits())
        }
        _ => bits,
    })
}

fn points_to(unit: &Unit, value: Value, place: Place) -> bool {
    match (unit.func.dfg.value_def(value), place) {
        (ValueDef::Param(block, index), Place::Param(wanted)) => {
            Some(block) == unit.func.layout.entry_block() && index == wanted
        }
        (ValueDef::Result(inst, _), Place::Symbol(wanted)) => matches!(
            unit.func.dfg.insts[inst],
            InstructionData::UnaryGlobalValue { opcode: Opcode::SymbolValue, global_value }
                if global_value == wanted
        ),
        _ => false,
    }
}
