//! The opcodes that are known to be pure. Cranelift's own predicates are not enough: they call
//! `global_value` pure although it may load, and would call any new opcode pure by default.

use cranelift_codegen::ir::Opcode::{self, *};

/// Whether the opcode never traps or touches memory, and gives the same results for the same
/// operands throughout one call of a function.
#[rustfmt::skip]
pub fn is_pure(opcode: Opcode) -> bool {
    matches!(
        opcode,
        FuncAddr | Splat | Swizzle | X86Pshufb | Insertlane | Extractlane | Smin | Umin | Smax
        | Umax | AvgRound | UaddSat | SaddSat | UsubSat | SsubSat | StackAddr | DynamicStackAddr
        | SymbolValue | TlsValue | GetFramePointer | GetStackPointer | GetReturnAddress
        | GetExceptionHandlerAddress | Iconst | F16const | F32const | F64const | F128const
        | Vconst | Shuffle | Nop | Select | SelectSpectreGuard | Bitselect | Blendv | VanyTrue
        | VallTrue | VhighBits | Icmp | Iadd | Isub | Ineg | Iabs | Imul | Umulhi | Smulhi
        | SqmulRoundSat | X86Pmulhrsw | SaddOverflowCin | UaddOverflowCin | UaddOverflow
        | SaddOverflow | UsubOverflow | SsubOverflow | UmulOverflow | SmulOverflow
        | SsubOverflowBin | UsubOverflowBin | Band | Bor | Bxor | Bnot | Rotl | Rotr | Ishl
        | Ushr | Sshr | Bitrev | Clz | Cls | Ctz | Bswap | Popcnt | Fcmp | Fadd | Fsub | Fmul
        | Fdiv | Sqrt | Fma | Fneg | Fabs | Fcopysign | Fmin | Fmax | Ceil | Floor | Trunc
        | Nearest | Bitcast | ScalarToVector | Bmask | Ireduce | Snarrow | Unarrow | Uunarrow
        | SwidenLow | SwidenHigh | UwidenLow | UwidenHigh | IaddPairwise | X86Pmaddubsw
        | Uextend | Sextend | Fpromote | Fdemote | Fvdemote | FvpromoteLow | FcvtToUintSat
        | FcvtToSintSat | X86Cvtt2dq | FcvtFromUint | FcvtFromSint | Isplit | Iconcat
        | ExtractVector
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::series::RULES;

    /// The other opcodes that every series has. `Effects::of` describes some and leaves the rest opaque.
    #[rustfmt::skip]
    fn is_impure(opcode: Opcode) -> bool {
        matches!(
            opcode,
            Jump | Brif | BrTable | Debugtrap | Trap | Trapz | Trapnz | Return | Call
            | CallIndirect | ReturnCall | ReturnCallIndirect | TryCall | TryCallIndirect | Load
            | Store | Uload8 | Sload8 | Istore8 | Uload16 | Sload16 | Istore16 | Uload32
            | Sload32 | Istore32 | StackSwitch | Uload8x8 | Sload8x8 | Uload16x4 | Sload16x4
            | Uload32x2 | Sload32x2 | GetPinnedReg | SetPinnedReg | Udiv | Sdiv | Urem | Srem
            | UaddOverflowTrap | FcvtToUint | FcvtToSint | AtomicRmw | AtomicCas | AtomicLoad
            | AtomicStore | Fence | SequencePoint
        )
    }

    #[test]
    fn every_opcode_of_this_series_is_classified() {
        let others = Opcode::all().iter().filter(|&&opcode| !is_pure(opcode) && !is_impure(opcode));
        let others: Vec<String> = others.map(Opcode::to_string).collect();
        assert_eq!(others, RULES.extra_opcodes, "see docs/versions.md");
    }

    #[test]
    fn cranelift_agrees_on_what_is_pure() {
        for &opcode in Opcode::all().iter().filter(|&&opcode| is_pure(opcode)) {
            let acts = opcode.is_call()
                || opcode.is_terminator()
                || opcode.can_trap()
                || opcode.can_load()
                || opcode.can_store()
                || opcode.other_side_effects();
            assert!(!acts, "{opcode} has effects in this series");
        }
    }
}
