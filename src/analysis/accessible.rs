//! Which accesses cannot fault wherever they are placed.
//!
//! `notrap` does not say that: it holds only where the access stands, behind whatever tests guard it.

use super::alias::Location;
use crate::facts::{Extent, Facts, Root, Source};
use crate::ir::effects::is_movable;
use crate::ir::{defining_block, defining_inst, symbol_value};
use crate::mutants::legal;
use cranelift_codegen::ir::{Function, InstructionData, Opcode, Value, ValueDef};

/// A misplaced `aligned` access faults only if it is this wide.
const STRICT_ALIGNMENT_BYTES: u32 = 16;

/// Whether the access may run wherever its address exists.
pub fn is_accessible(func: &Function, facts: &Facts, location: &Location) -> bool {
    let strict = location.flags.aligned() && location.bytes >= STRICT_ALIGNMENT_BYTES;
    if let Some((slot, offset)) = location.in_slot(func) {
        let slot_aligned = func.sized_stack_slots[slot].align_shift >= 4;
        return !strict || (slot_aligned && offset % STRICT_ALIGNMENT_BYTES == 0);
    }
    let mut extents = facts.extents.iter().filter(|entry| entry.0 == location.flags.alias_region());
    is_movable(location.flags)
        || (!strict && extents.any(|(_, extent)| lies_within(func, extent, location)))
}

/// Whether the access reads the base or length of an extent, or a pointer on the way to one. Such
/// a word can always be read, and only a call changes it.
pub fn describes_extent(func: &Function, facts: &Facts, location: &Location) -> bool {
    let (&[pointer], None) = (&location.terms[..], location.frame) else { return false };
    let mut sources = facts.extents.iter().flat_map(|(_, extent)| [&extent.base, &extent.length]);
    location.bytes == func.dfg.value_type(pointer).bytes()
        && sources.any(|source| {
            source.loads.iter().enumerate().any(|(depth, &(offset, region))| {
                i64::from(offset) == location.offset
                    && region == location.flags.alias_region()
                    && is_source(func, pointer, source, depth)
            })
        })
}

fn lies_within(func: &Function, extent: &Extent, location: &Location) -> bool {
    let (Some(length), None) = (as_constant(&extent.length), location.frame) else { return false };
    let length = length.saturating_mul(extent.element_bytes.into());
    let start = match (&location.terms[..], as_constant(&extent.base)) {
        ([], Some(base)) => (location.offset as u64).checked_sub(base),
        (&[base], None) if is_source(func, base, &extent.base, extent.base.loads.len()) => {
            u64::try_from(location.offset).ok()
        }
        _ => return false,
    };
    let end = start.and_then(|start| start.checked_add(location.bytes.into()));
    legal("accessible-in-extent", end.is_some_and(|end| end <= length))
}

fn as_constant(source: &Source) -> Option<u64> {
    match source.root {
        Root::Constant(value) if source.loads.is_empty() => Some(value),
        _ => None,
    }
}

/// Whether `value` is what the first `depth` loads of `source` give. They must be `readonly`, or
/// the value could be one that a call has since made stale.
fn is_source(func: &Function, mut value: Value, source: &Source, depth: usize) -> bool {
    for &(wanted, _) in source.loads[..depth].iter().rev() {
        match defining_inst(func, value).map(|inst| func.dfg.insts[inst]) {
            Some(InstructionData::Load { opcode: Opcode::Load, arg, flags, offset })
                if i32::from(offset) == wanted && func.dfg.mem_flags[flags].readonly() =>
            {
                value = arg;
            }
            _ => return false,
        }
    }
    match (source.root, func.dfg.value_def(value)) {
        (Root::Param(wanted), ValueDef::Param(block, index)) => {
            index == wanted && func.layout.entry_block() == Some(block)
        }
        // A value from elsewhere may have been moved to where the extent does not hold.
        (Root::Value(wanted), _) => {
            value == wanted && func.layout.entry_block() == Some(defining_block(func, value))
        }
        (Root::Symbol(wanted), ValueDef::Result(inst, _)) => {
            func.dfg.insts[inst] == symbol_value(wanted)
        }
        (Root::Constant(wanted), _) => crate::ir::fold::constant(func, value) == Some(wanted),
        _ => false,
    }
}
