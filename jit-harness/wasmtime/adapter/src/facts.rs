//! What Wasmtime guarantees about one function.
//!
//! An unshared linear memory is an extent: its `current_length` bytes are mapped for reading and
//! writing, only a call can grow or move it, and only the store's thread runs in it. Every other
//! place that a guest can index, or that another thread can write, is declared shared, which keeps
//! its accesses as Wasmtime emitted them.

use cranelift_codegen::ir::{ArgumentPurpose, ExternalName, UserExternalName};
use looplift::{Extent, Facts, Source};
use looplift_wasmtime_hook::{Body, LoadChain, Memory};
use wasmtime_environ::{BuiltinFunctionIndex, FuncKey, Inlining};

/// How the descriptions of regions start that stay as they are unless they have an extent: linear
/// memories, the GC heap (a sandbox whose contents move), the epoch counter (another thread
/// advances it) and whatever the embedder's own intrinsics touch.
const DELICATE_REGIONS: [&str; 5] =
    ["PublicMemory", "DefinedMemory(", "GcHeap", "EpochCounter+", "UnsafeIntrinsicMemory"];

/// How the descriptions of the regions of all memories' bases and lengths start.
const DEFINITION_REGIONS: &str = "VMMemoryDefinition+";

/// The facts about `body`.
pub fn gather(body: &Body<'_>) -> Facts {
    let mut facts = Facts::new();
    describe_memories(body, &mut facts);
    describe_interrupts(body, &mut facts);
    // The permission covers every guard, and tables have a setting of their own.
    let flags = body.isa.flags();
    if !flags.enable_heap_access_spectre_mitigation()
        && !flags.enable_table_access_spectre_mitigation()
    {
        facts.drop_spectre_guards();
    }
    facts
}

fn describe_memories(body: &Body<'_>, facts: &mut Facts) {
    let foreign = may_hold_foreign_code(body);
    let any_shared = foreign || body.memories.iter().any(|memory| memory.ty.shared);
    for (region, data) in body.func.dfg.alias_regions.iter() {
        let name = &*data.description;
        let mut memories = body.memories.iter().filter(|memory| memory.region == region).peekable();
        // One shared memory spoils the region for the other imported and exported ones.
        let private = memories.peek().is_some()
            && !memories.clone().any(|memory| memory.ty.shared)
            && !(foreign && name == "PublicMemory");
        if private {
            for extent in memories.filter_map(|memory| extent(body, memory)) {
                facts.extent(Some(region), extent);
            }
        } else if DELICATE_REGIONS.iter().any(|start| name.starts_with(start))
            || (any_shared && name.starts_with(DEFINITION_REGIONS))
        {
            facts.shared_region(region);
        }
    }
}

fn extent(body: &Body<'_>, memory: &Memory) -> Option<Extent> {
    let vmctx = body.func.signature.special_param_index(ArgumentPurpose::VMContext)?;
    let follow = |chain: &LoadChain| {
        chain.iter().try_fold(Source::param(vmctx), |source, &(offset, region)| {
            Some(source.load(offset.try_into().ok()?, region))
        })
    };
    // Wasmtime's own checks compare with a constant when the memory cannot grow.
    let length = match memory.ty.static_heap_size() {
        Some(bytes) => Source::constant(bytes),
        None => follow(&memory.length)?,
    };
    let tunables = body.tunables;
    let guard = if tunables.guard_before_linear_memory { tunables.memory_guard_size } else { 0 };
    Some(Extent::new(follow(&memory.base)?, length).sandbox(guard))
}

/// Whether a function of another module, whose memories are unknown, may have been inlined. The
/// callee's name stays declared after its call is gone.
fn may_hold_foreign_code(body: &Body<'_>) -> bool {
    let module = |name: &UserExternalName| match key(name) {
        FuncKey::DefinedWasmFunction(module, _) => Some(module),
        _ => None,
    };
    let own = body.func.name.get_user().and_then(module);
    let mut called = body.func.params.user_named_funcs().values().filter_map(module);
    !matches!(body.tunables.inlining, Inlining::No) && called.any(|module| Some(module) != own)
}

fn describe_interrupts(body: &Body<'_>, facts: &mut Facts) {
    for (callee, data) in &body.func.dfg.ext_funcs {
        let ExternalName::User(name) = data.name else { continue };
        let name = &body.func.params.user_named_funcs()[name];
        let FuncKey::WasmToBuiltinTrampoline(builtin) = key(name) else { continue };
        if builtin == BuiltinFunctionIndex::out_of_gas() {
            facts.fuel_check(callee);
        } else if builtin == BuiltinFunctionIndex::new_epoch() {
            facts.poll(callee);
        }
    }
}

fn key(name: &UserExternalName) -> FuncKey {
    FuncKey::from_raw_parts(name.namespace, name.index)
}
