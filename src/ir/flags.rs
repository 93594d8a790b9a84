//! The flags of memory accesses: which are understood, and room for more in Cranelift's table.

use super::series::{RULES, with_bits};
use cranelift_codegen::ir::{Function, Inst, InstructionData, MemFlags, MemFlagsData};

/// A quarter of what Cranelift's table holds. Its builder panics when the table is full. Each
/// access that is rewritten may add a few variants of its flags, and [`normalized`] one.
const CROWDED: u32 = 1 << 14;

/// `flags` with `readonly` and `can_move` as given, and without any flag that looplift does not know.
pub fn rebuilt(flags: MemFlagsData, readonly: bool, can_move: bool) -> MemFlagsData {
    let plain = with_bits(flags.aligned(), readonly, can_move)
        .with_trap_code(flags.trap_code())
        .with_alias_region(flags.alias_region());
    flags.explicit_endianness().map_or(plain, |order| plain.with_endianness(order))
}

/// Whether looplift knows what each of the flags allows. `volatile` is left unknown, since it
/// allows nothing.
pub fn are_known(flags: MemFlagsData) -> bool {
    rebuilt(flags, flags.readonly(), flags.can_move()) == flags
}

/// `flags`, keeping `readonly` only if it says that nothing writes the memory during the function.
pub fn normalized(flags: MemFlagsData) -> MemFlagsData {
    let weak = RULES.readonly_needs_can_move && flags.readonly() && !flags.can_move();
    if weak && are_known(flags) { rebuilt(flags, false, false) } else { flags }
}

/// Whether `inst` is a load that is not atomic and whose flags are all known.
pub fn is_plain_load(func: &Function, inst: Inst) -> bool {
    matches!(func.dfg.insts[inst], InstructionData::Load { flags, .. } if are_known(func.dfg.mem_flags[flags]))
}

/// Whether rewriting one more nest could fill the function's table of flags.
pub fn table_is_crowded(func: &Function) -> bool {
    func.dfg.mem_flags.is_valid(MemFlags::from_u32(CROWDED))
}
