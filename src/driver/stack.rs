//! Keeps the frame of a function that may recurse within twice its original size.
//!
//! Most of a frame is spill slots, which the register allocator reuses poorly, so no estimate of
//! register pressure bounds it. The only sure way is to compile the function and look.

use crate::facts::Facts;
use cranelift_codegen::Context;
use cranelift_codegen::ir::{ExternalName, Function, InstructionData, Opcode};
use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable, Flags};

/// Recursion then goes at least half as deep as it did.
const MAX_FACTOR: u32 = 2;

/// Whether the function can be on the stack twice. Without a fact, any call that returns here may
/// lead back, but for those to the runtime.
pub fn may_recurse(func: &Function, facts: &Facts) -> bool {
    let may_lead_back = |inst| match func.dfg.insts[inst] {
        data if matches!(data.opcode(), Opcode::ReturnCall | Opcode::ReturnCallIndirect) => false,
        InstructionData::Call { func_ref, .. } => {
            !matches!(func.dfg.ext_funcs[func_ref].name, ExternalName::LibCall(_))
                && !facts.fuel_checks.contains(&func_ref)
                && !facts.polls.contains(&func_ref)
        }
        data => data.opcode().is_call(),
    };
    let mut insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
    facts.may_recurse.unwrap_or_else(|| insts.any(may_lead_back))
}

/// A compiler like the embedder's.
pub struct Frames {
    isa: OwnedTargetIsa,
    context: Context,
}

impl Frames {
    pub fn new(isa: &dyn TargetIsa) -> Self {
        let mut flags = settings::builder();
        for flag in isa.flags().iter().filter(|flag| flag.name != "enable_verifier") {
            flags.set(flag.name, &flag.value_string()).expect("Cranelift's own flag");
        }
        flags.set("enable_verifier", "false").expect("Cranelift's own flag");
        let isa = isa::Builder::from_target_isa(isa).finish(Flags::new(flags));
        Frames { isa: isa.expect("the embedder built the same ISA"), context: Context::new() }
    }

    /// The bytes of stack that one call takes, unless the function does not compile.
    fn size(&mut self, func: &Function) -> Option<u32> {
        self.context.clear();
        self.context.func.clone_from(func);
        let code = self.context.compile(&*self.isa, &mut Default::default()).ok()?;
        Some(code.buffer.frame_layout()?.frame_to_fp_offset + self.linkage())
    }

    /// The return address and the caller's frame pointer.
    fn linkage(&self) -> u32 {
        2 * u32::from(self.isa.pointer_bytes())
    }

    /// The frames of `new` and `original` if the former is too large. `known` keeps the original's.
    /// A function that does not compile has no frame, and the embedder will hear why.
    pub fn excess(
        &mut self,
        new: &Function,
        original: &Function,
        known: &mut Option<u32>,
    ) -> Option<(u32, u32)> {
        let size = self.size(new)?;
        let slots = original.sized_stack_slots.values().map(|slot| slot.size);
        let least = slots.fold(self.linkage(), u32::saturating_add);
        (size > least.saturating_mul(MAX_FACTOR)).then_some(())?;
        *known = known.or_else(|| self.size(original));
        Some((size, (*known)?)).filter(|&(size, old)| size > old.saturating_mul(MAX_FACTOR))
    }
}
