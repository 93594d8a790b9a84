//! A compiled core module or component.

use anyhow::Result;
use wasmtime::component::Component;
use wasmtime::{CodeBuilder, CodeHint, Engine, Module, ModuleFunction, Precompiled};

/// A compiled core module or component.
#[derive(Clone)]
pub enum Artifact {
    /// It may use WASI preview 1.
    Module(Module),
    /// It may use WASI 0.2.
    Component(Component),
}

impl Artifact {
    /// Compiles whichever of the two `builder` holds.
    pub fn compile(builder: &CodeBuilder<'_>) -> Result<Self> {
        Ok(match builder.hint() {
            Some(CodeHint::Component) => Artifact::Component(builder.compile_component()?),
            _ => Artifact::Module(builder.compile_module()?),
        })
    }

    /// Loads what [`Artifact::serialize`] gave.
    ///
    /// # Safety
    ///
    /// The bytes are machine code that runs unchecked, so they must come from a trusted compile.
    #[allow(unsafe_code)]
    pub unsafe fn deserialize(engine: &Engine, bytes: &[u8]) -> Result<Self> {
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            Ok(match Engine::detect_precompiled(bytes) {
                Some(Precompiled::Component) => {
                    Self::Component(Component::deserialize(engine, bytes)?)
                }
                _ => Self::Module(Module::deserialize(engine, bytes)?),
            })
        }
    }

    /// An ELF file.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        Ok(match self {
            Artifact::Module(module) => module.serialize()?,
            Artifact::Component(component) => component.serialize()?,
        })
    }

    /// The engine that it belongs to.
    pub fn engine(&self) -> &Engine {
        match self {
            Artifact::Module(module) => module.engine(),
            Artifact::Component(component) => component.engine(),
        }
    }

    /// Each Wasm function, with its machine code.
    pub fn functions(&self) -> Vec<(ModuleFunction, &[u8])> {
        let (functions, text): (Vec<_>, _) = match self {
            Artifact::Module(module) => (module.functions().collect(), module.text()),
            Artifact::Component(component) => (component.functions().collect(), component.text()),
        };
        let with_code = |function: ModuleFunction| {
            let code = &text[function.offset..][..function.len];
            (function, code)
        };
        functions.into_iter().map(with_code).collect()
    }
}
