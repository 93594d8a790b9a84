//! Packs a run of instructions in one block of any loop.
//!
//! ```text
//! if the tests pass { the packed run } else { the original run }
//! ```

use super::emit::{Emitter, before_calls};
use super::graph::is_lanewise;
use super::lift::Lifter;
use super::plan::{Plan, plan};
use super::seeds::Results;
use crate::analysis::alias::Aliases;
use crate::analysis::flow::LoopId;
use crate::analysis::survey::is_cold;
use crate::ir::edges::{as_args, successors};
use crate::ir::{block_after, defining_block, defining_inst, map_operands};
use crate::transform::unit::Unit;
use cranelift_codegen::ir::{Block, Inst, InstBuilder, Opcode, Value};
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Run {
    block: Block,
    /// The instruction after it, which did not fit.
    pub end: Inst,
    /// Its instructions, followed by those that it takes from later on.
    insts: Vec<Inst>,
    /// Those that the packed run replaces. The others only compute addresses and the like.
    replaced: FxHashSet<Inst>,
    /// Their results that are used elsewhere, and the users.
    outputs: Vec<Value>,
    users: Vec<Inst>,
}

impl Run {
    /// Lifts from `first` for as long as the instructions fit.
    pub fn lift<'a>(
        unit: &'a Unit,
        aliases: &'a Aliases,
        id: LoopId,
        first: Inst,
    ) -> (Run, Lifter<'a>) {
        let block = unit.func.layout.inst_block(first).expect("the instruction is placed");
        let (insts, replaced, outputs, users) = Default::default();
        let mut run = Run { block, end: first, insts, replaced, outputs, users };
        let mut lifter = Lifter::new(unit, aliases, id);
        while run.take(unit, &mut lifter, run.end).is_some() {
            run.end = unit.func.layout.next_inst(run.end).expect("no terminator fits");
        }
        (run, lifter)
    }

    pub fn insts(&self) -> impl Iterator<Item = Inst> {
        self.insts.iter().copied()
    }

    fn take(&mut self, unit: &Unit, lifter: &mut Lifter, inst: Inst) -> Option<()> {
        let (dfg, sites) = (&unit.func.dfg, lifter.lifted.sites.len());
        lifter.push(inst)?;
        let is_access = lifter.lifted.sites.len() > sites;
        if is_access || dfg.inst_results(inst).is_empty() || self.feeds(unit, inst) {
            self.replaced.insert(inst);
        }
        self.insts.push(inst);
        Some(())
    }

    /// Whether `inst` uses a value that the packed run computes.
    fn feeds(&self, unit: &Unit, inst: Inst) -> bool {
        unit.func.dfg.inst_args(inst).iter().any(|&arg| self.makes(unit, arg))
    }

    fn makes(&self, unit: &Unit, value: Value) -> bool {
        defining_inst(unit.func, value).is_some_and(|inst| self.replaced.contains(&inst))
    }

    /// Takes in the later arithmetic on the run's values that every iteration goes on to do.
    /// Compilers sink the end of each chain towards its use, which leaves like chains unequal.
    fn extend(&mut self, unit: &Unit, id: LoopId, lifter: &mut Lifter) {
        let (func, flow) = (&*unit.func, &*unit.flow);
        let (latch, room) = (flow.back_edge(id).from, 2 * self.insts.len());
        let mut passed = FxHashSet::<Inst>::default();
        let (own, end) = (self.block, self.end);
        for &block in flow.body(id).iter().skip_while(|&&block| block != own) {
            let is_sure = block == self.block
                || flow.loop_of(block) == Some(id)
                    && flow.dominates(self.block, block)
                    && flow.dominates(block, latch);
            let insts = func.layout.block_insts(block);
            for inst in insts.skip_while(|&inst| block == own && inst != end) {
                let opcode = func.dfg.insts[inst].opcode();
                if opcode.is_call() && !is_cold(func, unit.effects.facts, block)
                    || self.insts.len() >= room
                {
                    return;
                }
                let is_constant = |inst| {
                    matches!(
                        func.dfg.insts[inst].opcode(),
                        Opcode::Iconst | Opcode::F32const | Opcode::F64const
                    )
                };
                let is_ready = |&arg: &Value| match defining_inst(func, arg) {
                    Some(inst) if self.replaced.contains(&inst) || is_constant(inst) => true,
                    Some(inst) if passed.contains(&inst) => false,
                    _ => {
                        let home = defining_block(func, arg);
                        !flow.has(home) || flow.dominates(home, self.block)
                    }
                };
                // An integer could be an address, which must not cross a call that moves its object.
                let is_float = || func.dfg.value_type(func.dfg.first_result(inst)).is_float();
                let args = func.dfg.inst_args(inst);
                if !(is_sure
                    && is_lanewise(opcode)
                    && is_float()
                    && self.feeds(unit, inst)
                    && args.iter().all(is_ready))
                {
                    passed.insert(inst);
                    continue;
                }
                let constants = args.iter().filter_map(|&arg| defining_inst(func, arg));
                let constants: Vec<Inst> =
                    constants.filter(|inst| passed.contains(inst) && is_constant(*inst)).collect();
                self.insts.extend(constants);
                if self.take(unit, lifter, inst).is_none() {
                    return;
                }
            }
            // Under fuel, what follows an exit may never be paid for.
            if successors(func, block).any(|edge| !flow.contains(id, edge.1)) {
                return;
            }
        }
    }

    pub fn plan(
        &mut self,
        unit: &Unit,
        aliases: &Aliases,
        id: LoopId,
        mut lifter: Lifter,
    ) -> Option<Plan> {
        self.extend(unit, id, &mut lifter);
        for inst in unit.flow.insts(unit.func, id).filter(|inst| !self.replaced.contains(inst)) {
            let used = unit.func.dfg.inst_values(inst).filter(|&value| self.makes(unit, value));
            let used: Vec<Value> = used.collect();
            self.users.extend((!used.is_empty()).then_some(inst));
            self.outputs.extend(used);
        }
        self.outputs.sort_unstable();
        self.outputs.dedup();
        let outputs = self.outputs.iter().map(|&value| lifter.value(value)).collect();
        plan(unit, aliases, lifter.lifted, &Results { outputs, ..Results::default() })
    }

    pub fn apply(self, unit: &mut Unit, id: LoopId, mut plan: Plan) {
        let outer = before_calls(unit, Some(id));
        let func = &mut *unit.func;
        let join = func.dfg.make_block();
        func.layout.split_block(join, self.end);
        let original = block_after(func, self.block);
        func.layout.set_cold(original);
        for &inst in &self.insts {
            func.layout.remove_inst(inst);
            func.layout.append_inst(
                inst,
                if self.replaced.contains(&inst) { original } else { self.block },
            );
        }
        let param = |&value: &Value| {
            let ty = func.dfg.value_type(value);
            (value, func.dfg.append_block_param(join, ty))
        };
        let params: FxHashMap<Value, Value> = self.outputs.iter().map(param).collect();
        for &inst in &self.users {
            map_operands(func, inst, |value| params.get(&value).copied().unwrap_or(value));
        }
        let mut emitter = Emitter::new(unit, &mut plan, self.block, outer);
        emitter.test(|_| true, original);
        emitter.body();
        let outputs = emitter.all(emitter.plan.packed.results.outputs.clone());
        emitter.at().ins().jump(join, &as_args(&outputs));
        emitter.block = original;
        emitter.at().ins().jump(join, &as_args(&self.outputs));
    }
}
