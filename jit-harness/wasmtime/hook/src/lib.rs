//! What the patched Wasmtime calls before it compiles a function.
//!
//! This crate does not depend on looplift. A Wasmtime that is built against it alone takes its
//! plug-in at run time, through [`with_plugin`], and so is not rebuilt when looplift changes.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(not(any(feature = "wasmtime-48", feature = "wasmtime-51")))]
compile_error!("choose a Wasmtime with one of the features `wasmtime-48` and `wasmtime-51`");
#[cfg(all(feature = "wasmtime-48", feature = "wasmtime-51"))]
compile_error!("choose only one Wasmtime: turn default features off to use `wasmtime-51`");

#[cfg(feature = "wasmtime-48")]
pub use {cranelift_135 as cranelift_codegen, environ_48 as wasmtime_environ};
#[cfg(all(feature = "wasmtime-51", not(feature = "wasmtime-48")))]
pub use {cranelift_138 as cranelift_codegen, environ_51 as wasmtime_environ};

mod notes;

pub use notes::{Contents, Installed, Notes, Regions};

use cranelift_codegen::ir::{AliasRegion, Function};
use cranelift_codegen::isa::TargetIsa;
use std::any::Any;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use wasmtime_environ::Tunables;

/// The loads that lead from the `vmctx` parameter to a value: each one's offset and region.
pub type LoadChain = Vec<(u32, Option<AliasRegion>)>;

/// A linear memory, as one function reaches it.
#[derive(Clone)]
pub struct Memory {
    /// Its limits, and whether it is shared.
    pub ty: wasmtime_environ::Memory,
    /// The region of its contents. Several memories may have the same one.
    pub region: AliasRegion,
    /// How to load its address.
    pub base: LoadChain,
    /// How to load its length in bytes.
    pub length: LoadChain,
}

/// The heap of a store's GC objects, as one function reaches it.
#[derive(Clone)]
pub struct GcHeap {
    /// How to load its address.
    pub base: LoadChain,
    /// How to load its length in bytes.
    pub length: LoadChain,
}

/// A Wasm function that is translated to CLIF and has been through Wasmtime's own inliner.
pub struct Body<'a> {
    /// The function, for the plug-in to edit.
    pub func: &'a mut Function,
    /// Its symbol, such as `wasm[0]::function[7]::main`.
    pub symbol: &'a str,
    /// The memories that it uses. If inlining is on, all those of its module.
    pub memories: &'a [Memory],
    /// The GC heap, if it uses that.
    pub gc_heap: Option<&'a GcHeap>,
    /// The bodies that [`Plugin::callees`] asked for. Their memories and regions count as its own.
    pub callees: Vec<&'a Function>,
    /// What its alias regions hold.
    pub regions: &'a Regions,
    /// What [`Plugin::survey`] found in its module.
    pub survey: &'a (dyn Any + Send + Sync),
    /// The target.
    pub isa: &'a dyn TargetIsa,
    /// The engine's settings.
    pub tunables: &'a Tunables,
}

/// Whatever a plug-in wants to know about a whole module.
pub type Survey = Arc<dyn Any + Send + Sync>;

/// A transform of Wasm functions. Wasmtime may call it from several threads at once.
pub trait Plugin: Send + Sync {
    /// Reads a core module once, before any of its functions is edited. Their bodies have not been
    /// validated yet. `offset` is where the module starts in its component, or 0. An error fails
    /// the compile.
    fn survey(&self, _wasm: &[u8], _offset: u64) -> Result<Survey, String> {
        Ok(Arc::new(()))
    }

    /// The functions whose bodies the defined function with this index may want to inline: each
    /// one's index among the defined functions, and where its body lies in the module. A function
    /// that is asked for must itself ask for none.
    fn callees(&self, _survey: &Survey, _function: u32) -> Vec<(u32, Range<usize>)> {
        Vec::new()
    }

    /// Edits one function.
    fn optimize(&self, body: Body<'_>);

    /// Text that differs whenever the output may. It joins the key of Wasmtime's module cache.
    fn cache_key(&self) -> &'static str;
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<dyn Plugin>>> = const { RefCell::new(None) };
}

/// Calls `create`. An engine that it creates keeps `plugin` for life.
pub fn with_plugin<T>(plugin: Option<Arc<dyn Plugin>>, create: impl FnOnce() -> T) -> T {
    let outer = CURRENT.replace(plugin);
    let created = create();
    CURRENT.set(outer);
    created
}

/// The plug-in for an engine that is being created. The adapter has a function of the same name
/// and type, which reads the environment and so can fail.
pub fn plugin() -> Result<Option<Arc<dyn Plugin>>, String> {
    Ok(CURRENT.with_borrow(Clone::clone))
}
