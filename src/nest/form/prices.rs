//! What Cranelift makes of each operation, for each target.
//!
//! The counts follow the back ends' lowering rules. An operation with no price does not compile, or
//! becomes a library call for each lane, and is never emitted.

use super::nodes::{NodeId, Nodes, Op};
use crate::machine::{Port, Price};
use crate::target::{Target, Vectors};
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{Opcode, Type};

/// The price of `op` with a result of type `ty`.
pub fn price(target: &Target, nodes: &Nodes, op: Op, ty: Type, args: &[NodeId]) -> Option<Price> {
    let from = args.first().map_or(ty, |&arg| nodes[arg].ty);
    let opcode = match op {
        Op::Plain(opcode) => opcode,
        Op::Icmp(_) => Opcode::Icmp,
        Op::Unlikely => Opcode::Ireduce,
        _ => Opcode::Nop,
    };
    if !ty.is_vector() && !from.is_vector() {
        return Some(target.machine.scalar(opcode, from, ty));
    }
    let count = vector_count(target, nodes, op, (from, ty), args)?;
    Some(Price::of(opcode, ty, count.into(), Port::Vector))
}

fn vector_count(
    target: &Target,
    nodes: &Nodes,
    op: Op,
    (from, ty): (Type, Type),
    args: &[NodeId],
) -> Option<u8> {
    use Opcode::*;
    let bits = from.lane_bits();
    let (x86, sse4, avx512) = match target.vectors {
        Vectors::None => return None,
        Vectors::Neon => (false, true, false),
        Vectors::Sse2 => (true, false, false),
        Vectors::Sse4 => (true, true, false),
        Vectors::Avx512 => (true, true, true),
    };
    let either = |on_x86: u8, on_arm: u8| if x86 { on_x86 } else { on_arm };
    let inner =
        |index: usize| args.get(index).and_then(|&arg| nodes.plain(arg)).map(|plain| plain.0);
    Some(match op {
        Op::Bitcast | Op::Bits(_) => 0,
        Op::Dot => either(1, 3),
        Op::Icmp(_) if bits == 64 && !sse4 => return None,
        Op::Icmp(IntCC::Equal | IntCC::SignedGreaterThan | IntCC::SignedLessThan) => 1,
        Op::Icmp(_) => either(if bits == 64 { 4 } else { 2 }, 1),
        Op::Fcmp(FloatCC::Equal | FloatCC::NotEqual | FloatCC::Ordered | FloatCC::Unordered)
        | Op::Fcmp(
            FloatCC::LessThan
            | FloatCC::LessThanOrEqual
            | FloatCC::GreaterThan
            | FloatCC::GreaterThanOrEqual,
        ) => 1,
        Op::Lane(..) => either(
            if ty.lane_type().is_float() {
                1
            } else if sse4 {
                2
            } else {
                4
            },
            1,
        ),
        Op::Shuffle(_) if !sse4 => return None,
        Op::Shuffle(bytes) => either(if is_one_shuffle(bytes) { 1 } else { 3 }, 1),
        Op::Plain(opcode) => match opcode {
            Iadd | Isub | Band | Bor | Bxor | Bnot | Ineg | Fadd | Fsub | Fmul | Fneg | Fabs
            | Fdiv | Sqrt | ScalarToVector => 1,
            UaddSat | UsubSat | SaddSat | SsubSat | AvgRound | Snarrow | FvpromoteLow
            | Fvdemote => 1,
            Unarrow | SwidenLow | UwidenLow => {
                if sse4 {
                    1
                } else {
                    3
                }
            }
            SwidenHigh | UwidenHigh => either(2, 1),
            // With the two widenings under it, which Cranelift folds in.
            IaddPairwise => (sse4).then_some(0)?,
            Splat => either(if ty.lane_type().is_float() { 1 } else { 2 }, 1),
            VanyTrue => 2,
            VallTrue if sse4 => either(3, 4),
            Imul => match bits {
                8 if x86 => return None,
                64 => either(if avx512 { 2 } else { 8 }, 7),
                32 if !sse4 => 6,
                _ => 1,
            },
            Smin | Smax | Umin | Umax | Iabs if bits == 64 => (sse4).then_some(either(4, 2))?,
            Smin | Smax | Umin | Umax | Iabs => {
                if sse4 {
                    1
                } else {
                    4
                }
            }
            Ishl | Ushr => either(if bits == 8 { 2 } else { 1 }, 1),
            Sshr => either(if bits == 8 || bits == 64 && !avx512 { 5 } else { 1 }, 1),
            Popcnt if bits == 8 && sse4 => either(7, 1),
            Bitselect => either(if sse4 && inner(0).is_none() { 1 } else { 3 }, 1),
            Fmin | Fmax => either(8, 1),
            Fma if target.fused_multiply_add => 1,
            Ceil | Floor | Trunc | Nearest if sse4 => 1,
            FcvtFromSint if bits == 32 || !x86 || inner(0) == Some(SwidenLow) => 1,
            FcvtFromSint => 7,
            FcvtFromUint if bits == 32 && sse4 || !x86 => either(7, 1),
            FcvtToSintSat if bits == 32 || !x86 => either(7, 1),
            FcvtToUintSat if !x86 => 1,
            X86Cvtt2dq if x86 && bits == 32 => 1,
            VhighBits => either(if bits == 16 { 3 } else { 1 }, 6),
            _ => return None,
        },
        Op::Fcmp(_) | Op::Unlikely | Op::Like(_) => return None,
    })
}

/// Whether x86 has one instruction for the shuffle: of one source, `shufps`, an unpack or `palignr`.
fn is_one_shuffle(bytes: [u8; 16]) -> bool {
    let words = (0..16)
        .all(|at| bytes[at] == bytes[at & !3] + (at as u8 & 3) && bytes[at & !3].is_multiple_of(4));
    let halves = (bytes[0] < 16) == (bytes[4] < 16) && (bytes[8] < 16) == (bytes[12] < 16);
    let unpacks = [1, 2, 4].into_iter().any(|size: u8| {
        (0..16).all(|at: u8| {
            bytes[at as usize]
                == (bytes[0] & 8) + at / (2 * size) * size + at % size + at / size % 2 * 16
        })
    });
    bytes.iter().all(|&byte| byte < 16)
        || words && halves
        || unpacks
        || bytes.windows(2).all(|pair| pair[1] == pair[0] + 1)
}
