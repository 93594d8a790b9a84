//! What the code around a loop does with the private stack slots that the loop uses.
//!
//! A front end that keeps variables in slots sets a counter just before its loop and seldom reads
//! it afterwards. Seeing both leaves the loop as it would have been with block parameters.

use super::cells::Cell;
use crate::analysis::alias::Aliases;
use crate::analysis::flow::LoopId;
use crate::ir::edges::{Edge, successors};
use crate::ir::effects::Effect;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::{Block, Opcode, Value};
use rustc_hash::FxHashMap;

/// How many instructions are searched on either side of the loop.
const MAX_SEARCHED: usize = 1024;

/// The cells, one bit each, that may be read after leaving by `exits` and before being overwritten.
pub fn read_after(unit: &Unit, aliases: &Aliases, exits: &[(Edge, Block)], cells: &[Cell]) -> u64 {
    let func = &*unit.func;
    let those = |test: &dyn Fn(&Cell) -> bool| {
        cells.iter().enumerate().fold(0, |set, (index, cell)| set | u64::from(test(cell)) << index)
    };
    let asked = those(&|cell| {
        let fixed = cell.location.private.is_some() && cell.location.in_slot(func).is_some();
        fixed && cell.stores().next().is_some()
    });
    let (mut read, mut searched) = (!asked, 0);
    let mut visited = FxHashMap::<Block, u64>::default();
    let mut pending: Vec<(Block, u64)> = exits.iter().map(|exit| (exit.1, asked)).collect();
    while let Some((block, reaching)) = pending.pop() {
        let seen = visited.entry(block).or_default();
        let mut open = reaching & !*seen & !read;
        *seen |= open;
        for inst in func.layout.block_insts(block) {
            searched += 1;
            if open == 0 {
                break;
            } else if searched > MAX_SEARCHED {
                return u64::MAX;
            }
            match unit.effects.of(func, inst) {
                Effect::Load(access)
                    if !unit.flow.has(block) && !aliases.has_traced(access.address) =>
                {
                    read |= open
                }
                Effect::Load(access) if aliases.private_slot(access.address).is_some() => {
                    let load = aliases.locate(&access);
                    read |= open & those(&|cell| aliases.may_alias(&load, cell.location));
                }
                Effect::Store(access) if aliases.private_slot(access.address).is_some() => {
                    let store = aliases.locate(&access);
                    open &= !those(&|cell| {
                        let spare = i64::from(store.bytes) - i64::from(cell.location.bytes);
                        let gap = aliases.distance(&store, cell.location);
                        gap.is_some_and(|gap| (0..=spare).contains(&gap))
                    });
                }
                _ => {}
            }
        }
        if open != 0 {
            pending.extend(successors(func, block).map(|(_, next)| (next, open)));
        }
    }
    read
}

/// The value that the straight path into the loop stores in a private cell, if it stores one.
pub fn stored_before(unit: &Unit, id: LoopId, aliases: &Aliases, cell: &Cell) -> Option<Value> {
    let func = &*unit.func;
    cell.location.private?;
    let path = std::iter::successors(Some(unit.flow.entry(id).from), |&block| {
        match unit.flow.has(block).then(|| unit.flow.preds(block))? {
            [] => unit.above,
            [edge] => Some(edge.from).filter(|&b| unit.flow.loop_of(b) == unit.flow.loop_of(block)),
            _ => None,
        }
    });
    let insts = path.flat_map(|block| func.layout.block_insts(block).rev());
    let (inst, store) = insts.take(MAX_SEARCHED).find_map(|inst| {
        let Effect::Store(access) = unit.effects.of(func, inst) else { return None };
        Some((inst, aliases.locate(&access))).filter(|s| aliases.may_alias(&s.1, cell.location))
    })?;
    let value = func.dfg.inst_args(inst)[0];
    let exact = func.dfg.insts[inst].opcode() == Opcode::Store
        && func.dfg.value_type(value) == cell.ty
        && store.flags.explicit_endianness() == cell.location.flags.explicit_endianness()
        && aliases.distance(&store, cell.location) == Some(0);
    exact.then_some(value)
}
