//! What each pure operation computes, on scalars and vectors of up to 128 bits.
//!
//! Integer, bit and lane operations, comparisons and conversions to integers are exact. Float
//! arithmetic is a *fingerprint*: a hash of the opcode and its operands, which obeys only the laws
//! that the contract lets a transform use. So two floats agree only if they are the same
//! expression, where real ones often agree by rounding, overflow or NaN. An operation that is not
//! listed has no result, and the trial is inconclusive.

use crate::ir::fold::{self, mask, signed};
use crate::nest::form::nodes::Op;
use crate::random::Random;
use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::{Endianness, Function, Inst, InstructionData, Opcode, Type};

/// A value, with its lowest lane in the low bits and zeros above its width.
pub type Operand = (Type, u128);

/// The low `bits` bits set, for 1 to 128 of them.
pub fn ones(bits: u32) -> u128 {
    u128::MAX >> 128u32.saturating_sub(bits)
}

/// A value of type `ty` from its lanes.
pub fn from_lanes(ty: Type, mut lane: impl FnMut(u32) -> Option<u64>) -> Option<u128> {
    let (bits, mut all) = (ty.lane_bits(), 0);
    for at in 0..ty.lane_count() {
        all |= u128::from(lane(at)? & mask(bits)) << (at * bits);
    }
    Some(all)
}

/// A scalar has the same value in every lane.
fn lane((ty, value): Operand, at: u32) -> u64 {
    (if ty.is_vector() { value >> (at * ty.lane_bits()) } else { value }) as u64
        & mask(ty.lane_bits())
}

/// The operation that an instruction with one result performs.
pub fn decode(func: &Function, inst: Inst) -> Option<Op> {
    let bits = |bytes: &[u8]| bytes.iter().rfold(0, |all, &byte| all << 8 | u128::from(byte));
    Some(match func.dfg.insts[inst] {
        InstructionData::Unary { opcode, .. }
        | InstructionData::Binary { opcode, .. }
        | InstructionData::Ternary { opcode, .. } => Op::Plain(opcode),
        InstructionData::IntCompare { cond, .. } => Op::Icmp(cond),
        InstructionData::FloatCompare { cond, .. } => Op::Fcmp(cond),
        InstructionData::UnaryImm { imm, .. } => Op::Bits(imm.bits() as u128),
        InstructionData::UnaryIeee32 { imm, .. } => Op::Bits(imm.bits().into()),
        InstructionData::UnaryIeee64 { imm, .. } => Op::Bits(imm.bits().into()),
        InstructionData::UnaryConst { constant_handle, .. } => {
            Op::Bits(bits(func.dfg.constants.get(constant_handle).as_slice()))
        }
        InstructionData::BinaryImm8 { opcode: opcode @ Opcode::Extractlane, imm, .. }
        | InstructionData::TernaryImm8 { opcode: opcode @ Opcode::Insertlane, imm, .. } => {
            Op::Lane(opcode, imm)
        }
        InstructionData::Shuffle { imm, .. } => {
            Op::Shuffle(func.dfg.immediates[imm].as_slice().try_into().ok()?)
        }
        InstructionData::LoadNoOffset { opcode: Opcode::Bitcast, flags, .. }
            if func.dfg.mem_flags[flags].explicit_endianness() != Some(Endianness::Big) =>
        {
            Op::Bitcast
        }
        _ => return None,
    })
}

/// The result of `op`, or `None` if it is unknown or traps. With `reassociates`, float sums are the
/// same in any order.
pub fn apply(op: Op, ty: Type, args: &[Operand], reassociates: bool) -> Option<u128> {
    use Opcode::*;
    let whole = match (op, args) {
        _ if ty.bits() > 128 => return None,
        (Op::Bits(bits), _) => bits,
        (Op::Unlikely | Op::Bitcast, &[a]) => a.1,
        (Op::Plain(Select | SelectSpectreGuard), &[cond, a, b]) => {
            [b, a][usize::from(cond.1 != 0)].1
        }
        (Op::Plain(Bitselect), &[mask, a, b]) => mask.1 & a.1 | !mask.1 & b.1,
        (Op::Plain(Band), &[a, b]) => a.1 & b.1,
        (Op::Plain(Bor), &[a, b]) => a.1 | b.1,
        (Op::Plain(Bxor), &[a, b]) => a.1 ^ b.1,
        (Op::Plain(Bnot), &[a]) => !a.1,
        (Op::Plain(Uextend | Ireduce | ScalarToVector), &[a]) => a.1,
        (Op::Plain(Iconcat), &[low, high]) => low.1 | high.1 << low.0.bits(),
        _ if ty.lane_bits() > 64 || args.first()?.0.lane_bits() > 64 => return None,
        _ => return by_lanes(op, ty, args, reassociates),
    };
    Some(whole & ones(ty.bits()))
}

fn by_lanes(op: Op, ty: Type, args: &[Operand], reassociates: bool) -> Option<u128> {
    use Opcode::*;
    let (a, b) = (args[0], args[args.len().min(2) - 1]);
    let (from, to, count) = (a.0.lane_bits(), ty.lane_bits(), a.0.lane_count());
    let both = |at: u32| if at < count { lane(a, at) } else { lane(b, at - count) };
    let truth =
        |holds: bool| if ty.is_vector() { u64::from(holds).wrapping_neg() } else { holds.into() };
    let scalar = |opcode, at| {
        let operands = [a, b, args[args.len() - 1]].map(|arg| lane(arg, at));
        match (a.0.lane_type().is_float() || ty.lane_type().is_float(), args.len()) {
            (true, _) => float(opcode, operands, from, to, reassociates),
            (_, 1) => fold::unary(opcode, operands[0], from),
            _ => integer(opcode, operands[0], operands[1], from),
        }
    };
    from_lanes(ty, |at| {
        Some(match op {
            Op::Icmp(cc) => truth(fold::compare(cc, lane(a, at), lane(b, at), from)),
            Op::Fcmp(cc) => truth(compare_floats(cc, lane(a, at), lane(b, at), from)?),
            Op::Lane(Extractlane, index) => lane(a, index.into()),
            Op::Lane(_, index) => lane(if at == index.into() { b } else { a }, at),
            Op::Shuffle(bytes) if bytes[at as usize] < 32 => both(bytes[at as usize].into()),
            Op::Plain(Swizzle) if lane(b, at) < count.into() => lane(a, lane(b, at) as u32),
            Op::Shuffle(_) | Op::Plain(Swizzle) => 0,
            Op::Plain(Splat) => lane(a, 0),
            Op::Plain(VanyTrue) => (a.1 != 0).into(),
            Op::Plain(VallTrue) => (0..count).all(|at| lane(a, at) != 0).into(),
            Op::Plain(VhighBits) => (0..count).map(|at| lane(a, at) >> (from - 1) << at).sum(),
            Op::Plain(UwidenLow) => lane(a, at),
            Op::Plain(UwidenHigh) => lane(a, at + count / 2),
            Op::Plain(SwidenLow) => signed(lane(a, at), from) as u64,
            Op::Plain(SwidenHigh) => signed(lane(a, at + count / 2), from) as u64,
            Op::Plain(Snarrow) => saturate(signed(both(at), from).into(), to, true),
            Op::Plain(Unarrow) => saturate(signed(both(at), from).into(), to, false),
            Op::Plain(Uunarrow) => saturate(both(at).into(), to, false),
            Op::Plain(IaddPairwise) => both(2 * at).wrapping_add(both(2 * at + 1)),
            Op::Dot => {
                let product = |at| signed(lane(a, at), from) * signed(lane(b, at), from);
                (product(2 * at) + product(2 * at + 1)) as u64
            }
            Op::Plain(FvpromoteLow) => scalar(Fpromote, at)?,
            Op::Plain(Fvdemote) if at < count => scalar(Fdemote, at)?,
            Op::Plain(Fvdemote) => 0,
            Op::Plain(opcode) if count == ty.lane_count() => scalar(opcode, at)?,
            _ => return None,
        })
    })
}

fn saturate(value: i128, bits: u32, is_signed: bool) -> u64 {
    let least = if is_signed { -1 << (bits - 1) } else { 0 };
    value.clamp(least, least + (1 << bits) - 1) as u64
}

fn integer(opcode: Opcode, a: u64, b: u64, bits: u32) -> Option<u64> {
    let ([ua, ub], [sa, sb]) =
        ([a, b].map(i128::from), [a, b].map(|x| i128::from(signed(x, bits))));
    Some(match opcode {
        Opcode::UaddSat => saturate(ua + ub, bits, false),
        Opcode::UsubSat => saturate(ua - ub, bits, false),
        Opcode::SaddSat => saturate(sa + sb, bits, true),
        Opcode::SsubSat => saturate(sa - sb, bits, true),
        Opcode::AvgRound => ((ua + ub + 1) >> 1) as u64,
        Opcode::SqmulRoundSat => saturate((sa * sb + (1 << (bits - 2))) >> (bits - 1), bits, true),
        _ => return fold::binary(opcode, a, b, bits),
    })
}

/// An operation on or to floats, from lanes of `from` bits to lanes of `to`.
fn float(
    opcode: Opcode,
    [a, b, c]: [u64; 3],
    from: u32,
    to: u32,
    reassociates: bool,
) -> Option<u64> {
    use Opcode::*;
    let hash = |opcode: Opcode, operands: &[u64]| {
        operands
            .iter()
            .fold(opcode as u64, |all, &operand| Random(Random(all).next() ^ operand).next())
    };
    let sign = 1 << (to - 1);
    let (one, infinity) = match to {
        32 => (1f32.to_bits().into(), f32::INFINITY.to_bits().into()),
        _ => (1f64.to_bits(), f64::INFINITY.to_bits()),
    };
    // An order of all bit patterns, in which `last` is the greatest.
    let least = |last: u64| std::cmp::min_by_key(a, b, |&x| x.wrapping_add(!last) & mask(to));
    Some(match opcode {
        Fneg => a ^ sign,
        Fabs => a & !sign,
        Fcopysign => a & !sign | b & sign,
        Fadd if reassociates => associative_sum(a, b, sign),
        Fsub if reassociates => associative_sum(a, b ^ sign, sign),
        Fmul if reassociates && (a == one || b == one) => a ^ b ^ one,
        Fadd | Fmul => hash(opcode, &[a.min(b), a.max(b)]),
        Fmin => least(infinity),
        Fmax => least(infinity | sign),
        Fsub | Fdiv | Fma | Sqrt | Ceil | Floor | Trunc | Nearest | Fpromote | Fdemote => {
            hash(opcode, &[a, b, c])
        }
        FcvtFromUint => hash(FcvtFromSint, &[a, 0]),
        FcvtFromSint => hash(opcode, &[signed(a, from) as u64, a >> (from - 1)]),
        FcvtToSintSat | FcvtToUintSat => {
            saturate(real(a, from)? as i128, to, opcode == FcvtToSintSat)
        }
        X86Cvtt2dq => float(FcvtToSint, [a, b, c], from, to, reassociates).unwrap_or(sign),
        FcvtToSint | FcvtToUint => {
            let whole = real(a, from).filter(|real| !real.is_nan())? as i128;
            let bits = saturate(whole, to, opcode == FcvtToSint);
            let kept = if opcode == FcvtToSint { i128::from(bits as i64) } else { bits.into() };
            (kept == whole).then_some(bits)?
        }
        _ => return None,
    })
}

/// Adds sign-and-magnitude numbers in a ring. Both zeros change nothing, as with floats.
fn associative_sum(a: u64, b: u64, sign: u64) -> u64 {
    let most = i128::from(sign - 1);
    let number = |x: u64| i128::from(x & !sign) * if x & sign == 0 { 1 } else { -1 };
    match (number(a) + number(b) + most).rem_euclid(2 * most + 1) - most {
        0 => a & b & sign,
        sum => sum.unsigned_abs() as u64 | if sum < 0 { sign } else { 0 },
    }
}

/// The number that a float's bits stand for.
pub fn real(value: u64, bits: u32) -> Option<f64> {
    match bits {
        32 => Some(f32::from_bits(value as u32).into()),
        64 => Some(f64::from_bits(value)),
        _ => None,
    }
}

fn compare_floats(cc: FloatCC, a: u64, b: u64, bits: u32) -> Option<bool> {
    use FloatCC::*;
    let order = real(a, bits)?.partial_cmp(&real(b, bits)?);
    // One bit each for unordered, greater, equal and less.
    let accepted = match cc {
        Ordered => 0b0111,
        Unordered => 0b1000,
        Equal => 0b0010,
        NotEqual => 0b1101,
        OrderedNotEqual => 0b0101,
        UnorderedOrEqual => 0b1010,
        LessThan => 0b0001,
        LessThanOrEqual => 0b0011,
        GreaterThan => 0b0100,
        GreaterThanOrEqual => 0b0110,
        UnorderedOrLessThan => 0b1001,
        UnorderedOrLessThanOrEqual => 0b1011,
        UnorderedOrGreaterThan => 0b1100,
        UnorderedOrGreaterThanOrEqual => 0b1110,
    };
    Some(accepted >> order.map_or(3, |order| order as i32 + 1) & 1 == 1)
}
