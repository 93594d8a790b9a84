//! Every difference between the supported series of Cranelift. See `docs/versions.md`.
//!
//! [`RULES`] has no default, so a new series fails to compile until someone has read its changes.

use cranelift_codegen::ir::immediates::Offset32;
use cranelift_codegen::ir::{
    Function, Inst, InstructionData, MemFlagsData, Opcode, StackSlot, Type,
};

/// What a series means, where the compiler cannot tell.
pub struct Rules {
    /// Whether `readonly` without `can_move` permits writes before the load.
    pub readonly_needs_can_move: bool,
    /// The opcodes that not every series has. They are opaque, unless they are expanded first.
    #[cfg_attr(not(test), expect(dead_code))]
    pub extra_opcodes: &'static [&'static str],
}

#[cfg(feature = "cranelift-133")]
pub const RULES: Rules = Rules {
    readonly_needs_can_move: false,
    extra_opcodes: &[
        "stack_load",
        "stack_store",
        "dynamic_stack_load",
        "dynamic_stack_store",
        "global_value",
        "band_not",
        "bor_not",
        "bxor_not",
    ],
};

#[cfg(any(
    feature = "cranelift-134",
    feature = "cranelift-135",
    feature = "cranelift-136",
    feature = "cranelift-137"
))]
pub const RULES: Rules = Rules { readonly_needs_can_move: false, extra_opcodes: &[] };

#[cfg(feature = "cranelift-138")]
pub const RULES: Rules =
    Rules { readonly_needs_can_move: true, extra_opcodes: &["interrupt_poll"] };

/// The default flags, with these set.
pub fn with_bits(aligned: bool, readonly: bool, can_move: bool) -> MemFlagsData {
    let flags = MemFlagsData::new();
    cfg_select! {
        feature = "cranelift-138" => {
            flags.with_aligned(aligned).with_readonly(readonly).with_can_move(can_move)
        }
        _ => {{
            let flags = if aligned { flags.with_aligned() } else { flags };
            let flags = if readonly { flags.with_readonly() } else { flags };
            if can_move { flags.with_can_move() } else { flags }
        }}
    }
}

/// The slot and offset of a `stack_addr`.
pub fn stack_address(data: &InstructionData) -> Option<(StackSlot, Offset32)> {
    #[cfg(not(feature = "cranelift-133"))]
    use InstructionData::StackAddr;
    #[cfg(feature = "cranelift-133")]
    use InstructionData::StackLoad as StackAddr;
    match *data {
        StackAddr { opcode: Opcode::StackAddr, stack_slot, offset } => Some((stack_slot, offset)),
        _ => None,
    }
}

/// The flags of the access that `inst` makes, or will make once it is expanded.
pub fn flags(func: &Function, inst: Inst) -> Option<MemFlagsData> {
    #[cfg(feature = "cranelift-133")]
    if let InstructionData::UnaryGlobalValue { global_value, .. } = func.dfg.insts[inst]
        && let cranelift_codegen::ir::GlobalValueData::Load { flags, .. } =
            func.global_values[global_value]
    {
        return Some(func.dfg.mem_flags[flags]);
    }
    func.dfg.insts[inst].memflags_data(&func.dfg)
}

/// Rewrites the instructions that only 0.133 has, as its own legalizer would later. It covers the
/// whole function, because a slot is private only if all its accesses are in sight.
#[cfg_attr(not(feature = "cranelift-133"), expect(unused_variables))]
pub fn expand_old_forms(func: &mut Function, pointer: Type) {
    #[cfg(feature = "cranelift-133")]
    old_forms::expand_all(func, pointer);
}

/// Whether [`expand_old_forms`] is sure to leave no `global_value`, whose meaning depends on the
/// function that it is in.
pub fn expands_fully(func: &Function) -> bool {
    !cfg!(feature = "cranelift-133") || func.global_values.len() <= MAX_BASES + 1
}

/// A `global_value` with more bases stays opaque, or it would defeat the budgets of size.
const MAX_BASES: usize = 4;

#[cfg(feature = "cranelift-133")]
mod old_forms {
    use super::*;
    use crate::ir::{fold::binary_imm, replace_inst};
    use cranelift_codegen::cursor::{Cursor, FuncCursor};
    use cranelift_codegen::ir::{ArgumentPurpose, GlobalValue, GlobalValueData, InstBuilder};

    pub fn expand_all(func: &mut Function, pointer: Type) {
        let layout = &func.layout;
        let insts: Vec<Inst> = layout.blocks().flat_map(|b| layout.block_insts(b)).collect();
        insts.into_iter().for_each(|inst| expand(func, inst, pointer));
        func.dfg.resolve_all_aliases();
    }

    fn expand(func: &mut Function, inst: Inst, pointer: Type) {
        let mut at = FuncCursor::new(func).at_inst(inst);
        at.use_srcloc(inst);
        let (ty, notrap) = (at.func.dfg.ctrl_typevar(inst), MemFlagsData::new().with_notrap());
        match at.func.dfg.insts[inst] {
            InstructionData::StackLoad { opcode: Opcode::StackLoad, stack_slot, offset } => {
                let address = at.ins().stack_addr(pointer, stack_slot, offset);
                at.func.replace(inst).load(ty, notrap, address, 0);
            }
            InstructionData::StackStore { arg, stack_slot, offset, .. } => {
                let address = at.ins().stack_addr(pointer, stack_slot, offset);
                at.func.replace(inst).store(notrap, arg, address, 0);
            }
            InstructionData::UnaryGlobalValue { opcode: Opcode::GlobalValue, global_value } => {
                let base = |&global: &GlobalValue| match at.func.global_values[global] {
                    GlobalValueData::Load { base, .. } | GlobalValueData::IAddImm { base, .. } => {
                        Some(base)
                    }
                    _ => None,
                };
                if std::iter::successors(Some(global_value), base).nth(MAX_BASES + 1).is_none() {
                    expand_global(at, inst, global_value, pointer);
                }
            }
            InstructionData::Binary { opcode, args } => {
                let opcode = match opcode {
                    Opcode::BandNot => Opcode::Band,
                    Opcode::BorNot => Opcode::Bor,
                    Opcode::BxorNot => Opcode::Bxor,
                    _ => return,
                };
                let inverse = at.ins().bnot(args[1]);
                at.func.replace(inst).Binary(opcode, ty, args[0], inverse);
            }
            _ => {}
        }
    }

    fn expand_global(mut at: FuncCursor, inst: Inst, global: GlobalValue, pointer: Type) {
        let value_of = |at: &mut FuncCursor, ty, base| {
            let value = at.ins().global_value(ty, base);
            let inst = at.func.dfg.value_def(value).unwrap_inst();
            expand(at.func, inst, pointer);
            value
        };
        match at.func.global_values[global] {
            GlobalValueData::VMContext => {
                if let Some(context) = at.func.special_param(ArgumentPurpose::VMContext) {
                    replace_inst(at.func, inst, &[context]);
                }
            }
            GlobalValueData::IAddImm { base, offset, global_type } if global_type.bits() <= 64 => {
                let base = value_of(&mut at, global_type, base);
                let sum = binary_imm(&mut at, Opcode::Iadd, base, offset.bits());
                replace_inst(at.func, inst, &[sum]);
            }
            GlobalValueData::Load { base, offset, global_type, flags } => {
                let (base, flags) =
                    (value_of(&mut at, pointer, base), at.func.dfg.mem_flags[flags]);
                at.func.replace(inst).load(global_type, flags, base, offset);
            }
            GlobalValueData::Symbol { tls: false, .. } => {
                at.func.replace(inst).symbol_value(pointer, global);
            }
            GlobalValueData::Symbol { tls: true, .. } => {
                at.func.replace(inst).tls_value(pointer, global);
            }
            _ => {}
        }
    }
}
