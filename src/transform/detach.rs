//! Keeps a loop's floats in registers when a call follows the loop.
//!
//! ```text
//! do { s += a[i] } while (..); f(); use(s)   =>   do { t += a[i] } while (..); s = copy(t); f(); use(s)
//! ```
//!
//! The register allocator gives a parameter and all its arguments one home. Few or no float registers
//! survive a call, so that home is the stack, and each iteration stores the sum and loads it again.
//! A copy on each way in and out gives the loop values of its own. Cranelift would remove a plain copy,
//! or put it off until after the call. So this one is a store of the float and a load of its bits.

use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::ir::edges::{Edge, as_args, funnel, successors};
use crate::ir::{defining_inst, terminator};
use crate::pass::Pass;
use crate::report::reasons;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::types::{F32, F64};
use cranelift_codegen::ir::{
    Block, Function, InstBuilder, MemFlagsData, Opcode, StackSlot, StackSlotData, StackSlotKind,
    Value,
};

/// How many blocks after an exit are searched for a call, and how many instructions of each.
const MAX_BLOCKS: usize = 8;
const MAX_INSTS: usize = 48;
/// In a longer loop, a store and a load make little difference.
const MAX_LOOP: usize = 160;

reasons! {
    DETACHED "kept-in-register" "a float that lives across a call after the loop now stays in a register inside it";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let is_float = |value: &Value| matches!(func.dfg.value_type(*value), F32 | F64);
    let floats =
        func.dfg.block_params(flow.loops[id].header).iter().filter(|param| is_float(param)).count();
    if floats == 0
        || flow.loops[id].height > 1
        || unit.size(id) > MAX_LOOP
        || unit.warm_call(id).is_some()
    {
        return Outcome::nothing();
    }
    // A float that is only compared and chosen seldom changes, so no iteration waits for its store.
    let computes = |inst| {
        let (opcode, params) =
            (func.dfg.insts[inst].opcode(), func.dfg.block_params(flow.loops[id].header));
        let is_carried = |arg: &Value| is_float(arg) && params.contains(arg);
        !matches!(opcode, Opcode::Fcmp | Opcode::Select)
            && func.dfg.inst_args(inst).iter().any(is_carried)
    };
    if !unit.options.forced() && !flow.insts(func, id).any(computes) {
        return Outcome::nothing();
    }
    let passed = |edge: Edge| edge.values(func).into_iter().flatten().filter(is_float);
    let results = |edge: Edge| passed(edge).filter(|&value| flow.defines(func, id, value));
    let exits = flow
        .exits(func, id)
        .filter(|&(edge, target)| results(edge).next().is_some() && call_follows(func, target));
    let mut edges: Vec<Edge> = exits.map(|exit| exit.0).collect();
    if edges.is_empty() {
        return Outcome::nothing();
    }
    // A constant is not merged with the parameter.
    let entry = flow.entry(id);
    let is_constant = |start: &Value| {
        let opcode = defining_inst(func, *start).map(|inst| func.dfg.insts[inst].opcode());
        matches!(opcode, Some(Opcode::F32const | Opcode::F64const))
    };
    let starts = passed(entry).filter(|start| !is_constant(start));
    let copied: Vec<Value> = edges.iter().flat_map(|&edge| results(edge)).chain(starts).collect();
    edges.push(entry);
    if let Err(note) = unit.grow(edges.len() * (1 + 4 * floats)) {
        return Outcome::of(Pass::Promote, Err(note));
    }
    let slot =
        unit.func.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, 8, 3));
    edges.into_iter().for_each(|edge| copy_on(unit, edge, &copied, slot));
    Outcome::of(Pass::Promote, Ok(DETACHED.note()))
}

/// Whether one of the first few blocks from `start` is warm and makes a call.
fn call_follows(func: &Function, start: Block) -> bool {
    let mut blocks = vec![start];
    (0..MAX_BLOCKS).any(|at| {
        let Some(&block) = blocks.get(at).filter(|&&block| !func.layout.is_cold(block)) else {
            return false;
        };
        for (_, next) in successors(func, block).take(2) {
            blocks.extend((!blocks.contains(&next)).then_some(next));
        }
        func.layout
            .block_insts(block)
            .take(MAX_INSTS)
            .any(|inst| func.dfg.insts[inst].opcode().is_call())
    })
}

/// Has the edge pass copies of those arguments that are among `values`, by way of `slot`.
fn copy_on(unit: &mut Unit, edge: Edge, values: &[Value], slot: StackSlot) {
    let func = &mut *unit.func;
    let (target, Some(passed)) = (edge.target(func), edge.values(func)) else { return };
    let block = funnel(func, &[edge]);
    let (mut args, jump) = (func.dfg.block_params(block).to_vec(), terminator(func, block));
    let (mut at, flags) = (FuncCursor::new(func).at_inst(jump), MemFlagsData::new().with_notrap());
    for (arg, _) in args.iter_mut().zip(passed).filter(|pair| values.contains(&pair.1)) {
        let (ty, address) =
            (at.func.dfg.value_type(*arg), at.ins().stack_addr(unit.target.pointer, slot, 0));
        at.ins().store(flags, *arg, address, 0);
        let bits = at.ins().load(ty.as_int(), flags, address, 0);
        *arg = at.ins().bitcast(ty, MemFlagsData::new(), bits);
    }
    Edge::only(block).set(func, target, &as_args(&args));
}
