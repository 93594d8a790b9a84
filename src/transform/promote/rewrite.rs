//! Threads the values of cells through a loop's blocks.
//!
//! Every join gets a parameter for every cell, and clean-up removes those that are not needed.

use super::cells::memory_type;
use super::{Promotion, Start, Stores};
use crate::analysis::flow::LoopId;
use crate::ir::edges::Edge;
use crate::ir::effects::Access;
use crate::ir::{replace_inst, terminator};
use crate::transform::unit::Unit;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    Block, Function, Inst, InstBuilder, MemFlagsData, Opcode, SourceLoc, Type, Value, types,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The value of each cell at some point.
type Held = SmallVec<[Value; 8]>;

pub fn apply(unit: &mut Unit, id: LoopId, exits: &[(Edge, Block)], cells: &[Promotion]) {
    unit.hoist_values(id, cells.iter().map(|cell| cell.model.address));
    let (func, flow) = (&mut *unit.func, &*unit.flow);
    let srclocs: Vec<SourceLoc> = cells.iter().map(|cell| func.srcloc(cell.accesses[0])).collect();
    let preheader = flow.entry(id).from;
    let jump = terminator(func, preheader);
    let starts = cells.iter().zip(&srclocs).map(|(cell, &srcloc)| {
        start_value(&mut FuncCursor::new(func).with_srcloc(srcloc).at_inst(jump), cell)
    });
    let mut at_end = FxHashMap::<Block, Held>::from_iter([(preheader, starts.collect())]);

    let mut owners = FxHashMap::default();
    for (index, cell) in cells.iter().enumerate() {
        owners.extend(cell.accesses.iter().map(|&inst| (inst, index)));
    }
    for &block in flow.body(id) {
        let mut held: Held = match flow.preds(block) {
            [edge] => at_end[&edge.from].clone(),
            _ => cells.iter().map(|cell| func.dfg.append_block_param(block, cell.ty)).collect(),
        };
        let insts: SmallVec<[Inst; 32]> = func.layout.block_insts(block).collect();
        for inst in insts {
            if let Some(&index) = owners.get(&inst) {
                held[index] = rewrite_access(func, inst, &cells[index], held[index]);
            }
            for (index, cell) in cells.iter().enumerate().filter(|c| c.1.reloads.contains(&inst)) {
                let mut at = FuncCursor::new(func).with_srcloc(srclocs[index]).after_inst(inst);
                held[index] = load(&mut at, cell);
            }
        }
        at_end.insert(block, held);
    }
    let joins = flow.body(id).iter().map(|&block| flow.preds(block)).filter(|p| p.len() > 1);
    for edge in joins.flatten() {
        at_end[&edge.from].iter().for_each(|&value| edge.push(func, value));
    }

    for (index, cell) in cells.iter().enumerate().filter(|c| c.1.stores == Stores::AtExits) {
        for &(edge, exit) in exits {
            edge.push(func, at_end[&edge.from][index]);
            if edge == flow.preds(exit)[0] {
                let value = func.dfg.append_block_param(exit, cell.ty);
                let mut at = FuncCursor::new(func).with_srcloc(srclocs[index]).at_first_inst(exit);
                store(&mut at, cell, value);
            }
        }
    }
}

fn load(at: &mut FuncCursor, cell: &Promotion) -> Value {
    let Access { flags, address, offset, .. } = cell.model;
    at.ins().load(cell.ty, flags, address, offset)
}

fn store(at: &mut FuncCursor, cell: &Promotion, value: Value) {
    let Access { flags, address, offset, .. } = cell.model;
    at.ins().store(flags, value, address, offset);
}

fn start_value(at: &mut FuncCursor, cell: &Promotion) -> Value {
    match cell.start {
        Start::Known(value) => value,
        Start::Loaded => load(at, cell),
        Start::Unused => {
            let lane = match cell.ty.lane_type() {
                types::F32 => at.ins().f32const(0.0),
                types::F64 => at.ins().f64const(0.0),
                types::I128 => {
                    let low = at.ins().iconst(types::I64, 0);
                    at.ins().uextend(types::I128, low)
                }
                ty => at.ins().iconst(ty, 0),
            };
            if cell.ty.is_vector() { at.ins().splat(cell.ty, lane) } else { lane }
        }
    }
}

/// Replaces one access of a cell that holds `held`, and returns what it holds afterwards.
fn rewrite_access(func: &mut Function, inst: Inst, cell: &Promotion, held: Value) -> Value {
    let (opcode, srcloc) = (func.dfg.insts[inst].opcode(), func.srcloc(inst));
    let moved = memory_type(func, inst).expect("a cell's accesses have a type");
    let mut at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(inst);
    if opcode.can_store() {
        let mut value = at.func.dfg.inst_args(inst)[0];
        if opcode != Opcode::Store {
            value = at.ins().ireduce(moved, value);
        }
        let value = reinterpret(&mut at, value, cell.ty);
        if cell.stores != Stores::Stay {
            func.layout.remove_inst(inst);
        }
        return value;
    }
    let value = reinterpret(&mut at, held, moved);
    let wide = at.func.dfg.value_type(at.func.dfg.first_result(inst));
    let value = match opcode {
        Opcode::Load => value,
        Opcode::Uload8 | Opcode::Uload16 | Opcode::Uload32 => at.ins().uextend(wide, value),
        _ => at.ins().sextend(wide, value),
    };
    replace_inst(func, inst, &[value]);
    held
}

fn reinterpret(at: &mut FuncCursor, value: Value, ty: Type) -> Value {
    if at.func.dfg.value_type(value) == ty {
        value
    } else {
        at.ins().bitcast(ty, MemFlagsData::new(), value)
    }
}
