//! What Wasmtime guarantees about one function.
//!
//! An unshared linear memory is an extent: its `current_length` bytes are mapped for reading and
//! writing, only a call can grow or move it, and only the store's thread runs in it. Every other
//! place that a guest can index, or that another thread can write, is declared shared, which keeps
//! its accesses as Wasmtime emitted them. So is any region whose contents the hook did not name.

use crate::survey::Survey;
use looplift::cranelift_codegen::ir::{ArgumentPurpose, ExternalName, UserExternalName};
use looplift::{Extent, Facts, Source};
use looplift_wasmtime_hook::wasmtime_environ::{BuiltinFunctionIndex, FuncKey};
use looplift_wasmtime_hook::{Body, Contents, LoadChain, Memory};

/// The facts about `body`, or why there can be none.
pub fn gather(body: &Body<'_>) -> Result<Facts, &'static str> {
    check_regions(body)?;
    let mut facts = Facts::new();
    describe_regions(body, &mut facts);
    describe_module(body, &mut facts);
    describe_interrupts(body, &mut facts);
    // The permission covers every guard, and tables have a setting of their own.
    let flags = body.isa.flags();
    if !flags.enable_heap_access_spectre_mitigation()
        && !flags.enable_table_access_spectre_mitigation()
    {
        facts.drop_spectre_guards();
    }
    Ok(facts)
}

/// Whether the hook named the regions that this function is known to have. If it did not, Wasmtime
/// makes regions in a way that the patch does not see, and the others cannot be trusted either.
fn check_regions(body: &Body<'_>) -> Result<(), &'static str> {
    let is_named = |memory: &Memory| {
        let id = body.func.dfg.alias_regions[memory.region].user_id;
        body.regions.contents(id).any(|contents| contents == Contents::LinearMemory)
    };
    let has_definitions = body.regions.any_holds(Contents::MemoryDefinition);
    if !body.memories.iter().all(|memory| has_definitions && is_named(memory)) {
        return Err("the patch did not name the regions of its memories");
    }
    if body.tunables.epoch_interruption && !body.regions.any_holds(Contents::EpochCounter) {
        return Err("the patch did not name the region of the epoch counter");
    }
    Ok(())
}

fn describe_regions(body: &Body<'_>, facts: &mut Facts) {
    let any_shared = body.regions.any_holds(Contents::ForeignMemory)
        || body.memories.iter().any(|memory| memory.ty.shared);
    for (region, data) in body.func.dfg.alias_regions.iter() {
        let memories = body.memories.iter().filter(|memory| memory.region == region);
        let is_private = |contents| match contents {
            Contents::StoreState => true,
            // One shared memory spoils the region for the others in it.
            Contents::LinearMemory => {
                memories.clone().next().is_some() && memories.clone().all(|it| !it.ty.shared)
            }
            Contents::MemoryDefinition => !any_shared,
            Contents::ForeignMemory | Contents::EpochCounter | Contents::Opaque => false,
        };
        let mut contents = body.regions.contents(data.user_id).peekable();
        if contents.peek().is_some() && contents.all(is_private) {
            for extent in memories.filter_map(|memory| extent(body, memory)) {
                facts.extent(Some(region), extent);
            }
        } else {
            facts.shared_region(region);
        }
    }
}

fn describe_module(body: &Body<'_>, facts: &mut Facts) {
    let (survey, name) = (body.survey.downcast_ref::<Survey>(), body.func.name.get_user());
    if let (Some(survey), Some(FuncKey::DefinedWasmFunction(_, index))) = (survey, name.map(key)) {
        survey.describe(index.as_u32() as usize, facts);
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
