//! A counter with a tag in its low bits that is untagged, stepped and tagged again.
//!
//! ```text
//! loop(t): ...; loop(((t >> 3) + 1) << 3 | 2)    =>    loop(t): ...; loop(t + 8)
//! ```
//!
//! If the start has the same tag, the counter always has it.

use super::with_constant;
use crate::analysis::flow::LoopId;
use crate::ir::fold::{binary_imm, constant, is_word, mask};
use crate::ir::{defining_inst, replace_inst};
use crate::mutants::legal;
use crate::report::{Note, reasons};
use crate::transform::exit_test::as_sum;
use crate::transform::unit::Unit;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{Function, Opcode, Value};

reasons! {
    TAG_KEPT "counter-keeps-tag" "{v} always has the same tag, so it now steps with the tag in place";
}

/// The payload, the number of tag bits and the tag, if `value` joins them.
fn parts(func: &Function, value: Value) -> Option<(Value, u32, u64)> {
    let (shifted, tag) = match with_constant(func, value)? {
        (Opcode::Bor | Opcode::Iadd, shifted, tag) => (shifted, tag),
        _ => (value, 0),
    };
    let (Opcode::Ishl, payload, bits @ 1..8) = with_constant(func, shifted)? else { return None };
    legal("retagged-tag-fits", tag >> bits == 0).then_some((payload, bits as u32, tag))
}

pub fn rewrite(unit: &mut Unit, id: LoopId, tagged: Value) -> Option<Note> {
    let func = &*unit.func;
    let (start, next) =
        unit.start_and_next(id, tagged).filter(|_| is_word(func.dfg.value_type(tagged)))?;
    let (payload, bits, tag) = parts(func, next)?;
    let (untagged, step) = as_sum(func, payload)?;
    let (Opcode::Sshr | Opcode::Ushr, from, by) = with_constant(func, untagged)? else {
        return None;
    };
    (from == tagged && by == bits.into()).then_some(())?;
    let first_tag = constant(func, start).map(|start| start & mask(bits));
    let first_tag = first_tag.or_else(|| Some(parts(func, start).filter(|it| it.1 == bits)?.2))?;
    legal("retagged-same-tag", first_tag == tag).then_some(())?;
    let inst = defining_inst(func, next)?;
    let sum = binary_imm(
        &mut FuncCursor::new(unit.func).at_inst(inst),
        Opcode::Iadd,
        tagged,
        step << bits,
    );
    replace_inst(unit.func, inst, &[sum]);
    Some(TAG_KEPT.about(tagged))
}
