//! Groups a loop's accesses to invariant addresses into cells.

use crate::analysis::alias::Location;
use crate::analysis::flow::LoopId;
use crate::analysis::survey::{Op, Survey};
use crate::ir::effects::Effect;
use crate::mutants::legal;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::{Function, Inst, Opcode, Type, types};
use smallvec::SmallVec;

/// A set of cells fits in a `u64`.
const MAX_CELLS: usize = 64;

/// Accesses to the same bytes, with the same region, byte order and trap code. An access that
/// overlaps them in another way is not a member, and counts as any other that may alias.
pub struct Cell<'a> {
    pub ty: Type,
    pub location: &'a Location,
    /// In the order of the survey.
    pub ops: SmallVec<[&'a Op; 4]>,
    /// The same instructions, sorted.
    members: SmallVec<[Inst; 4]>,
}

impl<'a> Cell<'a> {
    pub fn has(&self, op: &Op) -> bool {
        self.members.binary_search(&op.inst).is_ok()
    }

    pub fn stores(&self) -> impl Iterator<Item = &'a Op> {
        self.ops.iter().copied().filter(|op| op.may_write)
    }

    pub fn has_loads(&self) -> bool {
        self.ops.iter().any(|op| !op.may_write)
    }
}

/// The type of what a load or store moves, before any extension or after any truncation.
pub fn memory_type(func: &Function, inst: Inst) -> Option<Type> {
    use Opcode::*;
    let ty = match func.dfg.insts[inst].opcode() {
        Load => func.dfg.value_type(func.dfg.first_result(inst)),
        Store => func.dfg.value_type(func.dfg.inst_args(inst)[0]),
        Uload8 | Sload8 | Istore8 => types::I8,
        Uload16 | Sload16 | Istore16 => types::I16,
        Uload32 | Sload32 | Istore32 => types::I32,
        _ => return None,
    };
    // Not every target can hold the rest in registers.
    let lane = ty.lane_type();
    let common = lane.is_int() || lane == types::F32 || lane == types::F64;
    (common && (!ty.is_vector() || ty.bits() == 128)).then_some(ty)
}

pub fn find<'a>(unit: &Unit, id: LoopId, survey: &'a Survey, only_private: bool) -> Vec<Cell<'a>> {
    let mut cells = Vec::<Cell>::new();
    let order = |location: &Location| location.flags.endianness(unit.target.endianness);
    for op in survey.ops.iter().filter(|op| !only_private || op.is_private()) {
        let (Effect::Load(access) | Effect::Store(access), Some(location)) =
            (op.effect, &op.location)
        else {
            continue;
        };
        let Some(ty) = memory_type(unit.func, op.inst) else { continue };
        if access.flags.readonly() || !unit.are_invariant(id, &[access.address]) {
            continue;
        }
        let home = cells.iter().position(|cell| {
            let first = cell.location;
            (cell.ty == ty || (first.bytes == location.bytes && location.bytes <= 8))
                && first.flags.alias_region() == location.flags.alias_region()
                && legal("promote-byte-order", order(first) == order(location))
                && (cell.ops[0].code == op.code || location.frame.is_some() && op.accessible)
                && survey.aliases.distance(first, location) == Some(0)
        });
        match home {
            Some(index) => cells[index].ops.push(op),
            None if cells.len() < MAX_CELLS => {
                let (ops, members) = (SmallVec::from_slice(&[op]), SmallVec::new());
                cells.push(Cell { ty, location, ops, members });
            }
            None => {}
        }
    }
    for cell in &mut cells {
        cell.members.extend(cell.ops.iter().map(|op| op.inst));
        cell.members.sort_unstable();
    }
    cells
}
