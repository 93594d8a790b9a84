//! What the machine offers.

use cranelift_codegen::ir::{Endianness, Type};
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::settings::Flags;

/// The properties of an ISA that the transforms consult.
#[derive(Clone)]
pub struct Target {
    pub flags: Flags,
    pub pointer: Type,
    pub endianness: Endianness,
}

impl Target {
    pub fn new(isa: &dyn TargetIsa) -> Self {
        Target {
            flags: isa.flags().clone(),
            pointer: isa.pointer_type(),
            endianness: isa.endianness(),
        }
    }
}
