//! What Wasmer guarantees about one function's memories.
//!
//! An unshared linear memory is an extent: its `current_length` bytes are mapped for reading and
//! writing, only a call can grow or move it, and only the store's thread runs in it. Wasmer gives
//! all memories one region, tables and globals another, and its own structures none.

use looplift::cranelift_codegen::ir::{
    ArgumentPurpose, Function, GlobalValue, GlobalValueData, InstructionData, Value,
};
use looplift::{Extent, Facts, Source};
use wasmer_types::MemoryStyle;

/// A linear memory, as one function reaches it.
pub struct Memory {
    /// An address from which the two offsets count.
    pub definition: GlobalValue,
    /// Where its address is stored.
    pub base_offset: i32,
    /// Where its length in bytes is stored.
    pub length_offset: i32,
    /// Whether other threads may use it.
    pub shared: bool,
    /// Whether it lies in a fixed reservation, or is checked and may move.
    pub style: MemoryStyle,
}

/// The facts about `func`, or `None` if it has a shape that is not understood.
pub fn gather(func: &Function, memories: &[Memory]) -> Option<Facts> {
    let mut facts = Facts::new();
    let private = !memories.iter().any(|memory| memory.shared);
    for (region, data) in func.dfg.alias_regions.iter() {
        match &*data.description {
            "heap" if private => {
                for memory in memories {
                    facts.extent(Some(region), extent(func, memory)?);
                }
            }
            "table" => {}
            _ => _ = facts.shared_region(region),
        }
    }
    // Another thread may grow a shared memory, and checks read its length with no region.
    if memories.iter().any(|memory| memory.shared && memory.style != MemoryStyle::Static)
        && let Some(load) = load_without_region(func)
    {
        facts.shared_load(load);
    }
    Some(facts)
}

fn extent(func: &Function, memory: &Memory) -> Option<Extent> {
    let definition = source(func, memory.definition)?;
    let field = |offset| definition.clone().load(offset, None);
    let extent = Extent::new(field(memory.base_offset), field(memory.length_offset));
    // A 32-bit index keeps even a speculative access inside a static memory's reservation, which
    // has no guard in front. Wasmer does not confine accesses to other memories.
    Some(if memory.style == MemoryStyle::Static { extent.sandbox(0) } else { extent })
}

fn source(func: &Function, global: GlobalValue) -> Option<Source> {
    match func.global_values[global] {
        GlobalValueData::VMContext => {
            func.signature.special_param_index(ArgumentPurpose::VMContext).map(Source::param)
        }
        GlobalValueData::Load { base, offset, flags, .. } => {
            Some(source(func, base)?.load(offset.into(), func.dfg.mem_flags[flags].alias_region()))
        }
        _ => None,
    }
}

fn load_without_region(func: &Function) -> Option<Value> {
    let mut insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
    let load = insts.find(|&inst| {
        let data = &func.dfg.insts[inst];
        matches!(data, InstructionData::Load { .. }) && data.alias_region(&func.dfg).is_none()
    })?;
    Some(func.dfg.first_result(load))
}
