//! Clean-up of a region: constants, trivial parameters, dead code and needless blocks.
//!
//! Transforms rely on this to finish their work, so they may leave aliases, constant branches and
//! unreachable blocks behind. Cranelift repeats some of it later, but it never removes a dead
//! parameter, and the next transform needs to see the simple form now.

use crate::analysis::flow::Flow;
use crate::ir::edges::{Edge, retain_params, successors};
use crate::ir::effects::Effects;
use crate::ir::fold::{arm_taken, constant, evaluate};
use crate::ir::{replace_inst, resolve_operands, terminator};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    Block, BlockArg, Function, Inst, InstBuilder, InstructionData, Opcode, Value, ValueDef,
};
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Replaces each parameter that only ever receives one value, through cycles too, by that value.
/// Returns whether there was one.
pub fn remove_trivial_params(func: &mut Function, flow: &Flow) -> bool {
    // Optimistically, a parameter stands for what the forward edges give it. If a back edge then
    // disagrees, it stands for itself from there on, and the others are derived afresh.
    // Parameters that hand a value round are refuted one in each round, so the rounds are limited.
    const MAX_ROUNDS: u32 = 8;
    // These are the headers, and the entries of irreducible cycles.
    let is_revisited = |&block: &Block| {
        flow.preds(block).iter().any(|edge| flow.position(edge.from) >= flow.position(block))
    };
    let revisited: SmallVec<[Block; 8]> =
        flow.blocks()[1..].iter().copied().filter(is_revisited).collect();
    let mut stands_for = FxHashMap::<Value, Value>::default();
    for round in 1.. {
        for &block in &flow.blocks()[1..] {
            for (index, &param) in func.dfg.block_params(block).iter().enumerate() {
                if !stands_for.contains_key(&param) {
                    let value = sole_input(func, flow, &stands_for, block, index);
                    stands_for.insert(param, value);
                }
            }
        }
        let mut refuted = SmallVec::<[Value; 8]>::new();
        for &header in &revisited {
            for (index, &param) in func.dfg.block_params(header).iter().enumerate() {
                let assumed = stands_for[&param];
                let holds = || sole_input(func, flow, &stands_for, header, index) == assumed;
                if assumed != param && (round >= MAX_ROUNDS || !holds()) {
                    refuted.push(param);
                }
            }
        }
        if refuted.is_empty() {
            break;
        }
        stands_for.retain(|param, value| param == value);
        stands_for.extend(refuted.into_iter().map(|param| (param, param)));
    }
    for &block in &flow.blocks()[1..] {
        let params = SmallVec::<[Value; 8]>::from_slice(func.dfg.block_params(block));
        retain_params(func, block, flow.preds(block), |param| stands_for[&param] == param);
        for param in params.into_iter().filter(|param| stands_for[param] != *param) {
            func.dfg.change_to_alias(param, stands_for[&param]);
        }
    }
    stands_for.iter().any(|(param, value)| param != value)
}

/// The one value that parameter `index` of `block` is known to receive, or else the parameter.
fn sole_input(
    func: &Function,
    flow: &Flow,
    stands_for: &FxHashMap<Value, Value>,
    block: Block,
    index: usize,
) -> Value {
    let param = func.dfg.block_params(block)[index];
    let mut incoming = flow.preds(block).iter().filter_map(|edge| {
        let Some(value) = edge.value(func, index) else { return Some(param) };
        let value = func.dfg.resolve_aliases(value);
        match func.dfg.value_def(value) {
            ValueDef::Param(home, _) if flow.has(home) && home != flow.blocks()[0] => {
                stands_for.get(&value).copied()
            }
            _ => Some(value),
        }
    });
    let first = incoming.next().unwrap_or(param);
    if incoming.all(|value| value == first) { first } else { param }
}

/// Resolves aliases and folds constants, and with `branches` the branches too. Returns whether an
/// edge went, which leaves `flow` stale.
pub fn fold(func: &mut Function, flow: &Flow, branches: bool) -> bool {
    let mut edge_went = false;
    for &block in flow.blocks() {
        let mut next = func.layout.first_inst(block);
        while let Some(inst) = next {
            next = func.layout.next_inst(inst);
            resolve_operands(func, inst);
            match next {
                Some(_) => fold_inst(func, inst),
                None => edge_went |= branches && fold_branch(func, block, inst),
            }
        }
    }
    edge_went
}

fn fold_inst(func: &mut Function, inst: Inst) {
    let Some(&first) = func.dfg.inst_args(inst).first() else { return };
    let Some(known) = constant(func, first) else { return };
    match func.dfg.insts[inst] {
        InstructionData::CondTrap { opcode, .. } if (known == 0) == (opcode == Opcode::Trapnz) => {
            func.layout.remove_inst(inst);
        }
        InstructionData::Ternary { opcode: Opcode::Select, args } => {
            replace_inst(func, inst, &[args[if known != 0 { 1 } else { 2 }]]);
        }
        _ => {
            if let Some(result) = evaluate(func, inst, |value| constant(func, value)) {
                let ty = func.dfg.value_type(func.dfg.first_result(inst));
                func.replace(inst).iconst(ty, result as i64);
            }
        }
    }
}

fn fold_branch(func: &mut Function, from: Block, inst: Inst) -> bool {
    let (InstructionData::Brif { arg, .. } | InstructionData::BranchTable { arg, .. }) =
        func.dfg.insts[inst]
    else {
        return false;
    };
    if let Some(arm) = constant(func, arg).and_then(|value| arm_taken(func, inst, value)) {
        Edge { from, arm }.make_unconditional(func);
        return true;
    }
    if func.dfg.insts[inst].opcode() != Opcode::Brif {
        return false;
    }
    let (taken, other) = (Edge { from, arm: 0 }, Edge { from, arm: 1 });
    if taken.target(func) == other.target(func) && taken.args(func) == other.args(func) {
        taken.make_unconditional(func);
        return true;
    }
    // A branch to a lone `trap` becomes a conditional trap, as it would in Cranelift.
    for edge in [taken, other] {
        let Some(trap) = func.layout.first_inst(edge.target(func)) else { continue };
        let InstructionData::Trap { code, .. } = func.dfg.insts[trap] else { continue };
        let srcloc = func.srcloc(trap);
        let mut at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(inst);
        match edge.arm {
            0 => at.ins().trapnz(arg, code),
            _ => at.ins().trapz(arg, code),
        };
        edge.sibling().make_unconditional(func);
        return true;
    }
    false
}

/// Removes the instructions and parameters that nothing observable depends on. `live` is scratch
/// space, all false before and after.
pub fn remove_dead_code(
    func: &mut Function,
    flow: &Flow,
    effects: &Effects,
    live: &mut SecondaryMap<Value, bool>,
) {
    let mut pending = SmallVec::<[Value; 64]>::new();
    let mut removable = SmallVec::<[Inst; 64]>::new();
    for &block in flow.blocks() {
        for inst in func.layout.block_insts(block) {
            let opcode = func.dfg.insts[inst].opcode();
            if !opcode.is_terminator() && effects.of(func, inst).is_removable() {
                removable.push(inst);
            } else if opcode.is_call() {
                pending.extend(func.dfg.inst_values(inst));
            } else {
                pending.extend_from_slice(func.dfg.inst_args(inst));
            }
        }
        for (edge, _) in successors(func, block).filter(|edge| !flow.has(edge.1)) {
            pending.extend(edge.args(func).iter().filter_map(BlockArg::as_value));
        }
    }
    let mut marked = SmallVec::<[Value; 64]>::new();
    while let Some(value) = pending.pop() {
        if std::mem::replace(&mut live[value], true) {
            continue;
        }
        marked.push(value);
        match func.dfg.value_def(value) {
            ValueDef::Result(inst, _)
                if func.layout.inst_block(inst).is_some_and(|b| flow.has(b)) =>
            {
                pending.extend_from_slice(func.dfg.inst_args(inst));
            }
            ValueDef::Param(block, index) if flow.has(block) => {
                pending.extend(flow.preds(block).iter().filter_map(|edge| edge.value(func, index)));
            }
            _ => {}
        }
    }
    for inst in removable {
        if !func.dfg.inst_results(inst).iter().any(|&result| live[result]) {
            func.layout.remove_inst(inst);
        }
    }
    for &block in &flow.blocks()[1..] {
        retain_params(func, block, flow.preds(block), |param| live[param]);
    }
    for value in marked {
        live[value] = false;
    }
}

/// Joins each block to a lone predecessor that jumps to it. Returns whether it did, which leaves
/// `flow` stale. Trivial parameters must be gone.
pub fn merge_blocks(func: &mut Function, flow: &Flow) -> bool {
    let mut changed = false;
    for &block in flow.blocks() {
        while func.layout.is_block_inserted(block) {
            let jump = terminator(func, block);
            let InstructionData::Jump { destination, .. } = func.dfg.insts[jump] else { break };
            let next = destination.block(&func.dfg.value_lists);
            let warmer = !func.layout.is_cold(block) && func.layout.is_cold(next);
            if !flow.has(next) || flow.preds(next).len() != 1 || warmer {
                break;
            }
            func.layout.remove_inst(jump);
            while let Some(inst) = func.layout.first_inst(next) {
                func.layout.remove_inst(inst);
                func.layout.append_inst(inst, block);
            }
            func.layout.remove_block(next);
            changed = true;
        }
    }
    changed
}

/// Sends edges past the blocks that only jump on, such as the ones canonical form added.
pub fn bypass_empty_blocks(func: &mut Function, flow: &Flow) {
    for &block in flow.blocks()[1..].iter().rev() {
        let jump = terminator(func, block);
        if func.layout.first_inst(block) != Some(jump)
            || func.dfg.insts[jump].opcode() != Opcode::Jump
            || func.dfg.num_block_params(block) != 0
        {
            continue;
        }
        let (target, args) = (Edge::only(block).target(func), Edge::only(block).args(func));
        // Cranelift hoists invariants to the block above a header, so preheaders stay.
        let enters_loop = flow.headed_by(target).is_some_and(|id| !flow.contains(id, block));
        let colder = func.layout.is_cold(block) && !func.layout.is_cold(target);
        if enters_loop || colder || flow.headed_by(block).is_some() {
            continue;
        }
        for edge in flow.preds(block) {
            edge.set(func, target, &args);
        }
    }
}
