//! What the machine offers.

use crate::machine::{AARCH64, Machine, X86_64};
use cranelift_codegen::ir::{Endianness, Type};
use cranelift_codegen::isa::{CallConv, TargetIsa};
use cranelift_codegen::settings::{Flags, ProbestackStrategy};
use target_lexicon::Architecture;

/// The vector instructions that looplift has prices for. Cranelift's are all 128 bits wide, so
/// AVX2 adds nothing to what SSE4.2 can express.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Vectors {
    None,
    Sse2,
    Sse4,
    Avx512,
    Neon,
}

/// The properties of an ISA that the transforms consult.
#[derive(Clone)]
pub struct Target {
    pub flags: Flags,
    pub pointer: Type,
    pub endianness: Endianness,
    pub call_conv: CallConv,
    pub machine: &'static Machine,
    pub vectors: Vectors,
    pub fused_multiply_add: bool,
    /// Without AVX, Cranelift folds any load into `cmpps` or `cmppd`, which fault unless it is aligned.
    pub compares_need_alignment: bool,
    /// Whether an address can add two registers and a constant.
    pub indexed_addresses: bool,
    /// The registers that the allocator may use.
    pub general_registers: u32,
    pub vector_registers: u32,
    /// Whether Cranelift will hoist invariants. Wasmtime turns that off when it meters fuel.
    pub hoists_invariants: bool,
}

impl Target {
    /// Whether a large frame would call `Probestack`, which the embedder may never have had to define.
    pub fn probes_by_call(&self) -> bool {
        self.flags.enable_probestack()
            && self.flags.probestack_strategy() == ProbestackStrategy::Outline
    }

    pub fn new(isa: &dyn TargetIsa) -> Self {
        let isa_flags = isa.isa_flags();
        let has = |names: &[&str]| {
            names.iter().all(|name| {
                isa_flags.iter().any(|flag| flag.name == *name && flag.as_bool() == Some(true))
            })
        };
        let architecture = isa.triple().architecture;
        let x86 = architecture == Architecture::X86_64;
        let vectors = match architecture {
            _ if isa.endianness() == Endianness::Big => Vectors::None,
            Architecture::Aarch64(_) => Vectors::Neon,
            _ if !x86 => Vectors::None,
            _ if !has(&["has_ssse3", "has_sse41", "has_sse42"]) => Vectors::Sse2,
            _ if has(&["has_avx512vl", "has_avx512dq", "has_avx512f"]) => Vectors::Avx512,
            _ => Vectors::Sse4,
        };
        let few_registers = x86 || architecture == Architecture::S390x;
        Target {
            flags: isa.flags().clone(),
            pointer: isa.pointer_type(),
            endianness: isa.endianness(),
            call_conv: isa.default_call_conv(),
            machine: if vectors == Vectors::Neon { &AARCH64 } else { &X86_64 },
            vectors,
            fused_multiply_add: !x86 || has(&["has_avx", "has_fma"]),
            compares_need_alignment: x86 && !has(&["has_avx"]),
            indexed_addresses: few_registers,
            general_registers: if few_registers { 14 } else { 26 },
            vector_registers: if x86 { 16 } else { 32 },
            // Release 0.135.0 has no such setting.
            hoists_invariants: !isa
                .flags()
                .iter()
                .any(|flag| flag.name == "enable_licm" && flag.as_bool() == Some(false)),
        }
    }
}
