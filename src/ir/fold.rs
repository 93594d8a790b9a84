//! Integer instructions evaluated on constants. A constant is held zero-extended in a `u64`.

use super::defining_inst;
use cranelift_codegen::cursor::FuncCursor;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Function, Inst, InstBuilder, InstructionData, Opcode, Type, Value};

/// Whether `ty` is a scalar integer that fits a `u64`.
pub fn is_word(ty: Type) -> bool {
    ty.is_int() && ty.bits() <= 64
}

/// The low `bits` bits set.
pub fn mask(bits: u32) -> u64 {
    u64::MAX >> 64u32.saturating_sub(bits)
}

/// The low `bits` bits of `value`, read as a signed number.
pub fn signed(value: u64, bits: u32) -> i64 {
    ((value << (64 - bits)) as i64) >> (64 - bits)
}

/// The constant that `value` is, if `iconst` defines it.
pub fn constant(func: &Function, value: Value) -> Option<u64> {
    match func.dfg.insts[defining_inst(func, value)?] {
        InstructionData::UnaryImm { opcode: Opcode::Iconst, imm } => Some(imm.bits() as u64),
        _ => None,
    }
}

/// Emits the low bits of `value` as a constant of type `ty`.
pub fn iconst(at: &mut FuncCursor, ty: Type, value: u64) -> Value {
    at.ins().iconst(ty, (value & mask(ty.bits())) as i64)
}

/// Emits `opcode` on `value` and a constant of its type. Cranelift's `_imm` methods differ by series.
pub fn binary_imm(at: &mut FuncCursor, opcode: Opcode, value: Value, imm: i64) -> Value {
    let ty = at.func.dfg.value_type(value);
    let imm = iconst(at, ty, imm as u64);
    let (inst, dfg) = at.ins().Binary(opcode, ty, value, imm);
    dfg.first_result(inst)
}

/// Emits a comparison of `value` with a constant of its type.
pub fn icmp_imm(at: &mut FuncCursor, cc: IntCC, value: Value, imm: i64) -> Value {
    let imm = iconst(at, at.func.dfg.value_type(value), imm as u64);
    at.ins().icmp(cc, value, imm)
}

pub fn compare(cc: IntCC, a: u64, b: u64, bits: u32) -> bool {
    let (sa, sb) = (signed(a, bits), signed(b, bits));
    match cc {
        IntCC::Equal => a == b,
        IntCC::NotEqual => a != b,
        IntCC::SignedLessThan => sa < sb,
        IntCC::SignedLessThanOrEqual => sa <= sb,
        IntCC::SignedGreaterThan => sa > sb,
        IntCC::SignedGreaterThanOrEqual => sa >= sb,
        IntCC::UnsignedLessThan => a < b,
        IntCC::UnsignedLessThanOrEqual => a <= b,
        IntCC::UnsignedGreaterThan => a > b,
        IntCC::UnsignedGreaterThanOrEqual => a >= b,
    }
}

/// The result of `inst`, given what `known` says of its operands. `None` if an operand is unknown,
/// the instruction would trap, or it is not integer arithmetic with one result.
pub fn evaluate(func: &Function, inst: Inst, known: impl Fn(Value) -> Option<u64>) -> Option<u64> {
    let &[result] = func.dfg.inst_results(inst) else { return None };
    let ty = func.dfg.value_type(result);
    let (data, args) = (&func.dfg.insts[inst], func.dfg.inst_args(inst));
    if !is_word(ty) {
        return None;
    }
    let Some(&first) = args.first() else { return constant(func, result) };
    let a = known(first)?;
    let bits = func.dfg.value_type(first).bits();
    let value = match *data {
        InstructionData::IntCompare { cond, args, .. } => {
            compare(cond, a, known(args[1])?, bits).into()
        }
        InstructionData::Ternary { opcode: Opcode::Select, args } => {
            known(args[if a != 0 { 1 } else { 2 }])?
        }
        InstructionData::Unary { opcode, .. } => unary(opcode, a, bits)?,
        InstructionData::Binary { opcode, args } => binary(opcode, a, known(args[1])?, bits)?,
        InstructionData::IntAddTrap { opcode: Opcode::UaddOverflowTrap, args, .. } => {
            a.checked_add(known(args[1])?).filter(|&sum| sum <= mask(bits))?
        }
        _ => return None,
    };
    Some(value & mask(ty.bits()))
}

/// The result of a one-operand opcode, not yet cut to the result's width.
pub fn unary(opcode: Opcode, a: u64, bits: u32) -> Option<u64> {
    Some(match opcode {
        Opcode::Uextend | Opcode::Ireduce => a,
        Opcode::Sextend => signed(a, bits) as u64,
        Opcode::Ineg => a.wrapping_neg(),
        Opcode::Iabs => signed(a, bits).unsigned_abs(),
        Opcode::Bnot => !a,
        Opcode::Bmask => u64::from(a != 0).wrapping_neg(),
        Opcode::Popcnt => a.count_ones().into(),
        Opcode::Clz => (a.leading_zeros() - (64 - bits)).into(),
        Opcode::Ctz => a.trailing_zeros().min(bits).into(),
        Opcode::Bswap => a.swap_bytes() >> (64 - bits),
        Opcode::Bitrev => a.reverse_bits() >> (64 - bits),
        _ => return None,
    })
}

/// The result of a two-operand opcode, not yet cut to the result's width.
pub fn binary(opcode: Opcode, a: u64, b: u64, bits: u32) -> Option<u64> {
    let (sa, sb) = (i128::from(signed(a, bits)), i128::from(signed(b, bits)));
    let shift = (b % u64::from(bits)) as u32;
    let rotate_left = |by: u32| a << by | a >> ((bits - by) % bits);
    Some(match opcode {
        Opcode::Iadd => a.wrapping_add(b),
        Opcode::Isub => a.wrapping_sub(b),
        Opcode::Imul => a.wrapping_mul(b),
        Opcode::Umulhi => ((u128::from(a) * u128::from(b)) >> bits) as u64,
        Opcode::Smulhi => ((sa * sb) >> bits) as u64,
        Opcode::Udiv => a.checked_div(b)?,
        Opcode::Urem => a.checked_rem(b)?,
        Opcode::Sdiv => sa.checked_div(sb).filter(|&q| q < 1 << (bits - 1))? as u64,
        Opcode::Srem => sa.checked_rem(sb)? as u64,
        Opcode::Band => a & b,
        Opcode::Bor => a | b,
        Opcode::Bxor => a ^ b,
        Opcode::Ishl => a << shift,
        Opcode::Ushr => a >> shift,
        Opcode::Sshr => (sa >> shift) as u64,
        Opcode::Rotl => rotate_left(shift),
        Opcode::Rotr => rotate_left((bits - shift) % bits),
        Opcode::Umin => a.min(b),
        Opcode::Umax => a.max(b),
        Opcode::Smin => sa.min(sb) as u64,
        Opcode::Smax => sa.max(sb) as u64,
        _ => return None,
    })
}

/// The arm that the branch `inst` takes when its operand is `value`.
pub fn arm_taken(func: &Function, inst: Inst, value: u64) -> Option<u32> {
    match func.dfg.insts[inst] {
        InstructionData::Brif { .. } => Some(u32::from(value == 0)),
        InstructionData::BranchTable { table, .. } => {
            let entries = func.dfg.jump_tables[table].as_slice().len() as u64;
            Some(if value < entries { value as u32 + 1 } else { 0 })
        }
        _ => None,
    }
}
