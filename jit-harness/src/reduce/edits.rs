//! Ways to make a function smaller. None has to keep its behaviour; the reducer checks the result.

use cranelift_codegen::Context;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    Block, BlockArg, Function, Inst, InstBuilder, MemFlagsData, Opcode, Value, types,
};
use std::collections::HashSet;

/// Changes the function at one instruction, if it can.
pub type Edit = fn(&mut Function, Inst) -> bool;

/// Those that remove the most come first.
pub const ALL: &[Edit] = &[
    |func, inst| always_branch(func, inst, 0),
    |func, inst| always_branch(func, inst, 1),
    |func, inst| make_constant(func, inst, 0),
    |func, inst| forward(func, inst, 0),
    |func, inst| forward(func, inst, 1),
    |func, inst| make_constant(func, inst, 1),
    clear_flags,
];

pub fn instructions(func: &Function) -> Vec<Inst> {
    func.layout.blocks().flat_map(|block| func.layout.block_insts(block)).collect()
}

fn is_constant(func: &Function, inst: Inst) -> bool {
    matches!(func.dfg.insts[inst].opcode(), Opcode::Iconst | Opcode::F32const | Opcode::F64const)
}

/// A size that every edit lowers.
pub fn weight(func: &Function) -> usize {
    let inst_weight = |inst| match func.dfg.insts[inst].opcode() {
        Opcode::Jump => 1,
        _ if is_constant(func, inst) => 1,
        _ => 2 + func.dfg.inst_results(inst).len(),
    };
    let params = func.layout.blocks().map(|block| func.dfg.num_block_params(block));
    instructions(func).into_iter().map(inst_weight).chain(params).sum()
}

/// Replaces a branch with a jump to its destination number `which`.
fn always_branch(func: &mut Function, inst: Inst, which: usize) -> bool {
    let dfg = &func.dfg;
    let calls = dfg.insts[inst].branch_destination(&dfg.jump_tables, &dfg.exception_tables);
    let Some(call) = calls.get(which).filter(|_| calls.len() > 1) else { return false };
    let (block, args) = (call.block(&dfg.value_lists), call.args(&dfg.value_lists));
    let mut args: Vec<BlockArg> = args.collect();
    for (arg, param) in args.iter_mut().zip(func.dfg.block_params(block).to_vec()) {
        if arg.as_value().is_none() {
            let Some(zero) = constant_like(func, inst, param, 0) else { return false };
            *arg = zero.into();
        }
    }
    func.replace(inst).jump(block, &args);
    true
}

/// A constant of the type of `value`, placed before `inst`.
fn constant_like(func: &mut Function, inst: Inst, value: Value, number: u8) -> Option<Value> {
    let ty = func.dfg.value_type(value);
    let mut cursor = FuncCursor::new(func).at_inst(inst);
    let lane = match ty.lane_type() {
        types::F32 => cursor.ins().f32const(f32::from(number)),
        types::F64 => cursor.ins().f64const(f64::from(number)),
        lane if lane.is_int() && lane.bits() <= 64 => cursor.ins().iconst(lane, i64::from(number)),
        _ => return None,
    };
    Some(if ty.is_vector() { cursor.ins().splat(ty, lane) } else { lane })
}

fn replace_results(func: &mut Function, inst: Inst, values: &[Value]) {
    let results = func.dfg.inst_results(inst).to_vec();
    func.dfg.clear_results(inst);
    for (result, &value) in results.into_iter().zip(values) {
        func.dfg.change_to_alias(result, value);
    }
    func.layout.remove_inst(inst);
}

/// Deletes an instruction, whose results become `number`.
fn make_constant(func: &mut Function, inst: Inst, number: u8) -> bool {
    let results = func.dfg.inst_results(inst).to_vec();
    let ends_block = func.dfg.insts[inst].opcode().is_terminator();
    if ends_block || is_constant(func, inst) || (number != 0 && results.is_empty()) {
        return false;
    }
    let constants = results.into_iter().map(|result| constant_like(func, inst, result, number));
    let constants: Option<Vec<Value>> = constants.collect();
    constants.map(|constants| replace_results(func, inst, &constants)).is_some()
}

/// Deletes an instruction, whose result becomes its operand number `which` of that type.
fn forward(func: &mut Function, inst: Inst, which: usize) -> bool {
    let dfg = &func.dfg;
    let &[result] = dfg.inst_results(inst) else { return false };
    let alike = |arg: &&Value| dfg.value_type(**arg) == dfg.value_type(result);
    let operand = dfg.inst_args(inst).iter().filter(alike).nth(which).copied();
    operand.map(|operand| replace_results(func, inst, &[operand])).is_some()
}

/// Withdraws an access's promises, other than its region, which all accesses must agree on.
fn clear_flags(func: &mut Function, inst: Inst) -> bool {
    let Some(old) = func.dfg.insts[inst].memflags().map(|flags| func.dfg.mem_flags[flags]) else {
        return false;
    };
    let new = MemFlagsData::new().with_alias_region(old.alias_region());
    let Ok(flags) = func.dfg.mem_flags.insert(new) else { return false };
    use cranelift_codegen::ir::InstructionData::{Load, Store};
    match &mut func.dfg.insts[inst] {
        Load { flags: field, .. } | Store { flags: field, .. } => *field = flags,
        _ => return false,
    }
    old != new
}

/// Removes what the edits have left unreachable or unused. It does not use looplift's own cleaner,
/// which may be what is at fault.
pub fn tidy(func: &mut Function) {
    let mut context = Context::for_function(std::mem::replace(func, Function::new()));
    context.flowgraph();
    let reachable = |block: &Block| context.domtree.is_reachable(*block);
    let (live, dead): (Vec<Block>, Vec<Block>) = context.func.layout.blocks().partition(reachable);
    *func = context.func;
    for block in dead {
        while let Some(inst) = func.layout.first_inst(block) {
            func.layout.remove_inst(inst);
        }
        func.layout.remove_block(block);
    }
    for &block in live.iter().skip(1) {
        if let [only] = edges_into(func, block)[..]
            && func.dfg.insts[only].opcode() == Opcode::Jump
        {
            merge(func, only, block);
        }
    }
    loop {
        func.dfg.resolve_all_aliases();
        if !(remove_unused(func) | remove_params(func)) {
            return;
        }
    }
}

/// Each branch to `block`, once for each of its edges.
fn edges_into(func: &Function, block: Block) -> Vec<Inst> {
    let dfg = &func.dfg;
    let branches = func.layout.blocks().filter_map(|block| func.layout.last_inst(block));
    let edges = branches.flat_map(|inst| {
        let calls = dfg.insts[inst].branch_destination(&dfg.jump_tables, &dfg.exception_tables);
        calls.iter().filter(|call| call.block(&dfg.value_lists) == block).map(move |_| inst)
    });
    edges.collect()
}

/// Appends `block` to the block whose `jump` is the only way to it.
fn merge(func: &mut Function, jump: Inst, block: Block) {
    let Some(into) = func.layout.inst_block(jump) else { return };
    let args: Vec<Value> = func.dfg.inst_values(jump).collect();
    let params = func.dfg.detach_block_params(block).as_slice(&func.dfg.value_lists).to_vec();
    params.into_iter().zip(args).for_each(|(param, arg)| func.dfg.change_to_alias(param, arg));
    func.layout.remove_inst(jump);
    while let Some(inst) = func.layout.first_inst(block) {
        func.layout.remove_inst(inst);
        func.layout.append_inst(inst, into);
    }
    func.layout.remove_block(block);
}

fn used_values(func: &Function) -> HashSet<Value> {
    instructions(func).into_iter().flat_map(|inst| func.dfg.inst_values(inst)).collect()
}

fn remove_unused(func: &mut Function) -> bool {
    let (used, mut unused) = (used_values(func), instructions(func));
    unused.retain(|&inst| {
        let (opcode, results) = (func.dfg.insts[inst].opcode(), func.dfg.inst_results(inst));
        let acts = opcode.can_load() || opcode.can_trap() || opcode.is_call();
        !acts && !results.is_empty() && !results.iter().any(|result| used.contains(result))
    });
    unused.iter().for_each(|&inst| func.layout.remove_inst(inst));
    !unused.is_empty()
}

/// Removes one block parameter that is unused or always the same value.
fn remove_params(func: &mut Function) -> bool {
    let used = used_values(func);
    for block in func.layout.blocks().skip(1).collect::<Vec<_>>() {
        let mut branches = edges_into(func, block);
        branches.dedup();
        for (at, param) in func.dfg.block_params(block).to_vec().into_iter().enumerate() {
            let dfg = &mut func.dfg;
            let calls = branches.iter().flat_map(|&inst| {
                dfg.insts[inst].branch_destination(&dfg.jump_tables, &dfg.exception_tables)
            });
            let calls = calls.filter(|call| call.block(&dfg.value_lists) == block);
            let args = calls.filter_map(|call| call.args(&dfg.value_lists).nth(at));
            let mut sources: Vec<_> =
                args.map(|arg| arg.as_value()).filter(|&arg| arg != Some(param)).collect();
            sources.dedup();
            let only = if let [Some(only)] = sources[..] { Some(only) } else { None };
            if only.is_none() && used.contains(&param) {
                continue;
            }
            for &inst in &branches {
                let (tables, exceptions) = (&mut dfg.jump_tables, &mut dfg.exception_tables);
                for call in dfg.insts[inst].branch_destination_mut(tables, exceptions) {
                    if call.block(&dfg.value_lists) == block {
                        call.remove(at, &mut dfg.value_lists);
                    }
                }
            }
            dfg.remove_block_param(param);
            only.into_iter().for_each(|only| dfg.change_to_alias(param, only));
            return true;
        }
    }
    false
}
