//! What Wasmtime guarantees about one function.
//!
//! An unshared linear memory is an extent: its `current_length` bytes are mapped for reading and
//! writing, only a call can grow or move it, and only the store's thread runs in it. So is the GC
//! heap. Every other place that a guest can index, or that another thread can write, is declared shared, which keeps
//! its accesses as Wasmtime emitted them. So is any region whose contents the hook did not name.

use crate::survey::Survey;
use looplift::cranelift_codegen::ir::{
    ArgumentPurpose, ExternalName, FuncRef, Function, UserExternalName,
};
use looplift::{Callee, Extent, Facts, Source};
use looplift_wasmtime_hook::wasmtime_environ::{FuncKey, Inlining};
use looplift_wasmtime_hook::{Body, Contents, LoadChain, Memory};

/// The builtins whose results depend on their arguments alone. `ref_func` also fills in the record
/// that it returns, with the same bytes each time.
const PURE_BUILTINS: &str = "ref_func is_subtype ceil_f32 ceil_f64 floor_f32 floor_f64 trunc_f32 \
    trunc_f64 nearest_f32 nearest_f64 i8x16_swizzle i8x16_shuffle fma_f32x4 fma_f64x2";

/// The facts about `body`, or why there can be none.
pub fn gather(body: &Body<'_>) -> Result<Facts, &'static str> {
    check_regions(body)?;
    let mut facts = Facts::new();
    describe_regions(body, &mut facts);
    describe_module(body, &mut facts);
    describe_builtins(body, &mut facts);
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
    let (any_shared, gc_extent) = (has_shared_memory(body), gc_extent(body));
    for (region, data) in body.func.dfg.alias_regions.iter() {
        let memories = body.memories.iter().filter(|memory| memory.region == region);
        let is_private = |contents| match contents {
            Contents::StoreState => true,
            // One shared memory spoils the region for the others in it.
            Contents::LinearMemory => {
                memories.clone().next().is_some() && memories.clone().all(|it| !it.ty.shared)
            }
            Contents::GcHeap => gc_extent.is_some(),
            Contents::MemoryDefinition => !any_shared,
            Contents::ForeignMemory | Contents::EpochCounter | Contents::Opaque => false,
        };
        let mut contents = body.regions.contents(data.user_id).peekable();
        if contents.peek().is_some() && contents.clone().all(is_private) {
            let gc = gc_extent.clone().filter(|_| contents.any(|it| it == Contents::GcHeap));
            for extent in memories.filter_map(|memory| extent(body, memory)).chain(gc) {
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
    // Wasmtime's own checks compare with a constant when the memory cannot grow.
    let length = match memory.ty.static_heap_size() {
        Some(bytes) => Source::constant(bytes),
        None => source(body, &memory.length)?,
    };
    let tunables = body.tunables;
    let guard = if tunables.guard_before_linear_memory { tunables.memory_guard_size } else { 0 };
    Some(Extent::new(source(body, &memory.base)?, length).sandbox(guard))
}

/// The GC heap is one more linear memory, which only a call can grow, move or collect.
fn gc_extent(body: &Body<'_>) -> Option<Extent> {
    let heap = body.gc_heap?;
    Some(Extent::new(source(body, &heap.base)?, source(body, &heap.length)?).sandbox(0))
}

fn source(body: &Body<'_>, chain: &LoadChain) -> Option<Source> {
    let vmctx = body.func.signature.special_param_index(ArgumentPurpose::VMContext)?;
    chain.iter().try_fold(Source::param(vmctx), |source, &(offset, region)| {
        Some(source.load(offset.try_into().ok()?, region))
    })
}

fn describe_builtins(body: &Body<'_>, facts: &mut Facts) {
    // Wasmtime's own inliner may bring in the tables of another module.
    let constant_tables = matches!(body.tunables.inlining, Inlining::No)
        && body.survey.downcast_ref::<Survey>().is_some_and(|it| it.has_constant_tables);
    for callee in body.func.dfg.ext_funcs.keys() {
        match builtin(body.func, callee).unwrap_or_default() {
            "out_of_gas" => facts.fuel_check(callee),
            "new_epoch" => facts.poll(callee),
            "table_get_lazy_init_func_ref" if constant_tables => facts.lazy_init(callee),
            // Its range has been checked, so it cannot fault.
            "memory_fill" if !has_shared_memory(body) => {
                facts.callee(callee, Callee::WritesThrough(1))
            }
            name if PURE_BUILTINS.split_whitespace().any(|pure| pure == name) => {
                facts.callee(callee, Callee::Pure)
            }
            _ => continue,
        };
    }
}

/// The name of the function of Wasmtime's runtime that `callee` refers to.
pub fn builtin(func: &Function, callee: FuncRef) -> Option<&'static str> {
    let ExternalName::User(name) = func.dfg.ext_funcs[callee].name else { return None };
    match key(&func.params.user_named_funcs()[name]) {
        FuncKey::WasmToBuiltinTrampoline(builtin) => Some(builtin.name()),
        _ => None,
    }
}

fn has_shared_memory(body: &Body<'_>) -> bool {
    body.regions.any_holds(Contents::ForeignMemory)
        || body.memories.iter().any(|memory| memory.ty.shared)
}

fn key(name: &UserExternalName) -> FuncKey {
    FuncKey::from_raw_parts(name.namespace, name.index)
}
