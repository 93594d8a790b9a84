//! The one classifier of what instructions do. An unfamiliar opcode or flag is opaque.

use super::flags::{are_known, normalized};
use super::fold::{constant, mask};
use super::opcodes::is_pure;
use super::series;
use crate::facts::{Callee, Facts};
use crate::mutants::legal;
use cranelift_codegen::ir::{
    AliasRegion, Function, Inst, InstructionData, MemFlagsData, Opcode, Value,
};
use smallvec::SmallVec;

/// A plain load or store.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub address: Value,
    pub offset: i32,
    pub bytes: u32,
    pub flags: MemFlagsData,
}

/// What an instruction does besides defining its results.
#[derive(Clone, Copy, Debug)]
pub enum Effect {
    /// Nothing: it may run anywhere that its operands exist, or not at all.
    Pure,
    /// Reads memory, and may fault unless its flags say `notrap`.
    Load(Access),
    /// Writes its first operand to memory, and may fault unless its flags say `notrap`.
    Store(Access),
    /// May trap, depending on its operands alone: a conditional trap, a division, a conversion.
    Check,
    /// A `call` or `try_call` that the embedder has described.
    Call { behaviour: Callee, returns: bool },
    /// `fence`.
    Fence,
    /// `jump`, `brif` or `br_table`.
    Branch,
    /// Anything else, such as an atomic, volatile or shared access: it may read, write, trap or
    /// not return.
    Opaque,
}

impl Effect {
    /// Whether execution may stop or unwind here.
    pub fn may_trap(&self) -> bool {
        match self {
            Effect::Pure | Effect::Fence | Effect::Branch => false,
            Effect::Load(access) | Effect::Store(access) => !access.flags.notrap(),
            Effect::Call { returns, .. } => !returns,
            Effect::Check | Effect::Opaque => true,
        }
    }

    /// Whether memory may change here, or be ordered against other threads.
    pub fn may_write(&self) -> bool {
        match self {
            Effect::Store(_) | Effect::Fence | Effect::Opaque => true,
            Effect::Call { behaviour, .. } => matches!(behaviour, Callee::WritesThrough(_)),
            Effect::Pure | Effect::Load(_) | Effect::Check | Effect::Branch => false,
        }
    }

    /// Whether the instruction may go if its results are unused.
    pub fn is_removable(&self) -> bool {
        !matches!(self, Effect::Branch) && !self.may_trap() && !self.may_write()
    }
}

/// Classifies instructions in the light of the embedder's facts.
pub struct Effects<'a> {
    pub facts: &'a Facts,
    shared: SmallVec<[Option<AliasRegion>; 4]>,
    /// Which stack slots are private. The first alias query works it out.
    pub slots: std::cell::OnceCell<super::slots::Slots>,
}

impl<'a> Effects<'a> {
    pub fn new(func: &Function, facts: &'a Facts) -> Self {
        // A region survives cloning, where the identity of a load would not.
        let loads = facts.shared_loads.iter().filter(|&&value| func.dfg.value_is_valid(value));
        let loads = loads.filter_map(|&value| func.dfg.value_def(value).inst());
        let loads = loads.map(|inst| series::flags(func, inst).and_then(|f| f.alias_region()));
        Effects {
            facts,
            slots: Default::default(),
            shared: facts.shared_regions.iter().copied().map(Some).chain(loads).collect(),
        }
    }

    /// Whether another thread may use `region`.
    pub fn is_shared(&self, region: Option<AliasRegion>) -> bool {
        !legal("effects-shared", !self.shared.contains(&region))
    }

    pub fn of(&self, func: &Function, inst: Inst) -> Effect {
        let data = &func.dfg.insts[inst];
        let opcode = data.opcode();
        match *data {
            InstructionData::Load { arg, offset, flags, .. } => {
                let flags = normalized(func.dfg.mem_flags[flags]);
                let bytes = access_bytes(func, opcode, func.dfg.first_result(inst));
                if bytes == 0 || !are_known(flags) || self.is_shared(flags.alias_region()) {
                    Effect::Opaque
                } else if opcode == Opcode::Load && is_movable(flags) && flags.readonly() {
                    Effect::Pure
                } else {
                    Effect::Load(Access { address: arg, offset: offset.into(), bytes, flags })
                }
            }
            InstructionData::Store { args, offset, flags, .. } => {
                let flags = normalized(func.dfg.mem_flags[flags]);
                let bytes = access_bytes(func, opcode, args[0]);
                if bytes == 0 || !are_known(flags) || self.is_shared(flags.alias_region()) {
                    return Effect::Opaque;
                }
                Effect::Store(Access { address: args[1], offset: offset.into(), bytes, flags })
            }
            InstructionData::Call { func_ref, .. } | InstructionData::TryCall { func_ref, .. }
                if matches!(opcode, Opcode::Call | Opcode::TryCall) =>
            {
                // At a safepoint the collector may rewrite the slots in the stack map.
                let collects = func.dfg.user_stack_map_entries(inst).is_some();
                match self.facts.callees.get(&func_ref) {
                    Some(&behaviour) if !collects => {
                        let returns = !self.facts.may_not_return.contains(&func_ref);
                        Effect::Call { behaviour, returns }
                    }
                    _ => Effect::Opaque,
                }
            }
            _ => match opcode {
                Opcode::Jump | Opcode::Brif | Opcode::BrTable => Effect::Branch,
                Opcode::Fence => Effect::Fence,
                Opcode::Udiv | Opcode::Urem | Opcode::Sdiv | Opcode::Srem => {
                    let divisor = func.dfg.inst_args(inst)[1];
                    let minus_one = mask(func.dfg.value_type(divisor).bits());
                    let overflows = |c| opcode == Opcode::Sdiv && c == minus_one;
                    match constant(func, divisor) {
                        Some(c) if c != 0 && legal("effects-sdiv", !overflows(c)) => Effect::Pure,
                        _ => Effect::Check,
                    }
                }
                Opcode::Trapz
                | Opcode::Trapnz
                | Opcode::UaddOverflowTrap
                | Opcode::FcvtToSint
                | Opcode::FcvtToUint => Effect::Check,
                _ if is_pure(opcode) => Effect::Pure,
                _ => Effect::Opaque,
            },
        }
    }
}

/// Whether an access with these flags is safe wherever its operands exist.
pub fn is_movable(flags: MemFlagsData) -> bool {
    flags.notrap() && flags.can_move()
}

/// The bytes that an access of `value` touches, or 0 if that is not fixed.
pub fn access_bytes(func: &Function, opcode: Opcode, value: Value) -> u32 {
    use Opcode::*;
    let ty = func.dfg.value_type(value);
    match opcode {
        Load | Store if !ty.is_dynamic_vector() => ty.bytes(),
        Uload8 | Sload8 | Istore8 => 1,
        Uload16 | Sload16 | Istore16 => 2,
        Uload32 | Sload32 | Istore32 => 4,
        Uload8x8 | Sload8x8 | Uload16x4 | Sload16x4 | Uload32x2 | Sload32x2 => 8,
        _ => 0,
    }
}
