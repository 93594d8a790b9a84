//! What the linkers need from compiled code. Cranelift 0.137 changed how it is spelled.

use anyhow::Result;
use cranelift_codegen::CompiledCode;
use cranelift_codegen::ir::ExternalName;
use cranelift_module::{FuncId, ModuleReloc, ModuleRelocTarget};
use series::{Handler, Offset, Outside, alignment as needed_alignment, offset};

#[cfg(not(feature = "since-cranelift-137"))]
mod series {
    pub use cranelift_codegen::FinalizedMachExceptionHandler as Handler;
    pub use cranelift_codegen::FinalizedRelocTarget::{ExternalName as Outside, Func as Offset};

    pub fn offset(at: u32) -> u32 {
        at
    }

    pub fn alignment(code: &super::CompiledCode) -> u32 {
        code.buffer.alignment
    }
}

#[cfg(feature = "since-cranelift-137")]
mod series {
    pub use cranelift_codegen::MachExceptionHandler as Handler;
    pub use cranelift_codegen::RelocTarget::{ExternalName as Outside, Label as Offset};

    pub fn offset(at: cranelift_codegen::LabelOrOffset) -> u32 {
        at.as_offset()
    }

    pub fn alignment(code: &super::CompiledCode) -> u32 {
        code.buffer.min_alignment
    }
}

/// The alignment that the code needs, in bytes.
pub fn alignment(code: &CompiledCode) -> u64 {
    needed_alignment(code).into()
}

/// The relocations of the function `id`, with `resolve` to find what lies outside it.
pub fn relocations(
    code: &CompiledCode,
    id: FuncId,
    mut resolve: impl FnMut(&ExternalName) -> Result<ModuleRelocTarget>,
) -> Result<Vec<ModuleReloc>> {
    let relocations = code.buffer.relocs().iter().map(|reloc| {
        let name = match &reloc.target {
            Offset(at) => ModuleRelocTarget::FunctionOffset(id, offset(*at)),
            Outside(name) => resolve(name)?,
        };
        Ok(ModuleReloc { offset: reloc.offset, kind: reloc.kind, name, addend: reloc.addend })
    });
    relocations.collect()
}

/// The tag that a handler catches, or `None` for all, and its offset in the code.
pub fn landing_pad(handler: &Handler) -> Option<(Option<u32>, u32)> {
    match *handler {
        Handler::Tag(tag, at) => Some((Some(tag.as_u32()), offset(at))),
        Handler::Default(at) => Some((None, offset(at))),
        Handler::Context(_) => None,
    }
}
