//! The bodies that looplift may inline into one function.
//!
//! A function starts by checking the stack, the epoch and the fuel. Inlined into a loop it has no
//! frame to check, and the loop polls in each iteration, so the first two go. The fuel check stays,
//! so that fuel runs out where it would have.

use crate::facts::builtin;
use looplift::cranelift_codegen::Context;
use looplift::cranelift_codegen::ir::{
    Block, ExternalName, FuncRef, Function, Inst, InstBuilder, InstructionData, Opcode,
};
use looplift::cranelift_codegen::isa::TargetIsa;
use looplift_wasmtime_hook::Body;
use std::borrow::Cow;

pub struct Callees<'a>(Vec<Cow<'a, Function>>);

impl<'a> Callees<'a> {
    pub fn of(body: &Body<'a>) -> Self {
        let tunables = body.tunables;
        let has_checks =
            tunables.consume_fuel || tunables.epoch_interruption || !tunables.signals_based_traps;
        let prepare = |&callee: &&'a Function| match has_checks {
            true => Cow::Owned(without_entry_checks(callee.clone(), body.isa)),
            false => Cow::Borrowed(callee),
        };
        Callees(body.callees.iter().map(prepare).collect())
    }

    /// The body that a reference in `caller` names.
    pub fn get(&self, caller: &Function, callee: FuncRef) -> Option<&Function> {
        let ExternalName::User(name) = caller.dfg.ext_funcs[callee].name else { return None };
        let name = &caller.params.user_named_funcs()[name];
        self.0.iter().map(Cow::as_ref).find(|body| body.name.get_user() == Some(name))
    }
}

fn without_entry_checks(mut func: Function, isa: &dyn TargetIsa) -> Function {
    for block in func.layout.blocks().collect::<Vec<_>>() {
        if calls(&func, block, "out_of_gas") {
            func.layout.set_cold(block);
        }
        let Some(branch) = func.layout.last_inst(block) else { continue };
        if let Some((read, usual)) = entry_check(&func, branch) {
            let ty = func.dfg.ctrl_typevar(read);
            func.replace(read).iconst(ty, 0);
            func.replace(branch).jump(usual, &[]);
        }
    }
    let mut context = Context::for_function(func);
    context.flowgraph();
    context.eliminate_unreachable_code(isa).expect("taking one arm of a branch keeps CLIF valid");
    context.func
}

/// If `branch` checks the stack pointer or the epoch, the instruction that reads it and the block
/// that usually follows.
fn entry_check(func: &Function, branch: Inst) -> Option<(Inst, Block)> {
    let dfg = &func.dfg;
    let InstructionData::Brif { arg, blocks, .. } = dfg.insts[branch] else { return None };
    let [slow, usual] = blocks.map(|call| call.block(&dfg.value_lists));
    let read = dfg.value_def(*dfg.inst_args(dfg.value_def(arg).inst()?).first()?).inst()?;
    let is_check = match dfg.insts[read].opcode() {
        Opcode::GetStackPointer => true,
        Opcode::Load => calls(func, slow, "new_epoch"),
        _ => false,
    };
    (is_check && dfg.num_block_params(usual) == 0).then_some((read, usual))
}

fn calls(func: &Function, block: Block, name: &str) -> bool {
    func.layout.block_insts(block).any(|inst| {
        matches!(func.dfg.insts[inst], InstructionData::Call { func_ref, .. } if builtin(func, func_ref) == Some(name))
    })
}
