//! Calls whose callee is stated to write no memory.
//!
//! One that returns, and whose result nothing in the nest can change, has no effect and may go
//! wherever its operands are, though never where the original would not have made it. Any other
//! keeps its place, as an operation that may trap does.

use super::shape::Shape;
use super::{Lift, Lifter};
use crate::facts::Callee;
use crate::ir::effects::Effect;
use crate::mutants::legal;
use crate::nest::form::nodes::NodeId;
use crate::nest::form::tree::Stmt;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::{FuncRef, Inst, InstructionData, Opcode};

reasons! {
    UNDESCRIBED "has-call" "the loop calls a function that may write memory",
        hint Pure;
    UNMODELLED "has-call" "the loop has a {op} that the nest tier cannot copy";
    pub UNBOUNDED "has-call" "no bound is known on the time that a callee takes between fuel checks or polls";
    INVARIANT "has-call" "the loop has an invariant call that must keep its place here, and is better hoisted";
}

impl Shape<'_> {
    /// Whether `inst` calls the slow path of a fuel check or a poll.
    pub fn is_handler(self, inst: Inst) -> bool {
        let facts = self.effects.facts;
        matches!(&self.func.dfg.insts[inst], InstructionData::Call { func_ref, .. }
            if facts.fuel_checks.contains(func_ref) || facts.polls.contains(func_ref))
    }

    /// The callee, whether it reads memory and whether it returns, if a kernel can make the call.
    pub fn callee(self, inst: Inst) -> Result<(FuncRef, bool, bool), Note> {
        let dfg = &self.func.dfg;
        let InstructionData::Call { opcode: Opcode::Call, func_ref, .. } = dfg.insts[inst] else {
            return Err(UNMODELLED.at(inst));
        };
        if dfg.inst_results(inst).len() != 1
            || dfg.user_stack_map_entries(inst).is_some()
            || self.is_handler(inst)
        {
            return Err(UNMODELLED.at(inst));
        }
        match self.effects.of(self.func, inst) {
            Effect::Call { behaviour: Callee::Pure, returns } => Ok((func_ref, false, returns)),
            Effect::Call { behaviour: Callee::ReadOnly, returns } => Ok((func_ref, true, returns)),
            _ => Err(UNDESCRIBED.at(inst)),
        }
    }
}

impl Lifter<'_, '_> {
    pub(super) fn call(&mut self, inst: Inst, out: &mut Vec<Stmt>) -> Lift<NodeId> {
        let (dfg, (callee, reads, returns)) = (&self.shape.func.dfg, self.shape.callee(inst)?);
        let args = self.values(dfg.inst_args(inst))?;
        let def = self.nodes.def(dfg.value_type(dfg.first_result(inst)));
        let may_change = reads && !legal("call-reads-stores", !self.screened.stores);
        // What a callee reads may be safe only behind a check.
        let may_lead = !reads || legal("call-reads-behind-check", self.sure);
        if legal("call-returns", returns) && !may_change && may_lead {
            out.push(Stmt::Pure(def, *self.callees.entry(callee).or_insert(inst), args));
        } else if self.screened.has_invariant_call && !may_change {
            return Err(INVARIANT.at(inst));
        } else {
            out.push(Stmt::Checked(def, inst, args));
            self.sure = false;
        }
        Ok(def)
    }
}
