//! Which of a loop's values would still be needed after a rewrite.

use crate::analysis::flow::LoopId;
use crate::ir::edges::Edge;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::{Inst, Value, ValueDef};
use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

/// A set of values that is closed under "is computed from", within one loop.
pub struct Live<'a> {
    unit: &'a Unit<'a>,
    id: LoopId,
    values: FxHashSet<Value>,
}

impl<'a> Live<'a> {
    pub fn new(unit: &'a Unit, id: LoopId) -> Self {
        Live { unit, id, values: FxHashSet::default() }
    }

    /// What the loop's effects and branch conditions need, leaving out one branch.
    pub fn of_effects(unit: &'a Unit, id: LoopId, without: Option<Inst>) -> Self {
        let func = &*unit.func;
        let mut live = Live::new(unit, id);
        for inst in unit.flow.insts(func, id).filter(|&inst| Some(inst) != without) {
            if !unit.effects.of(func, inst).is_removable() {
                func.dfg.inst_args(inst).iter().for_each(|&value| live.add(value));
            }
        }
        live
    }

    /// The loop's own values on its exits, each with its edge and its place among the arguments.
    pub fn leaving(unit: &Unit, id: LoopId) -> SmallVec<[(Edge, usize, Value); 4]> {
        let func = &*unit.func;
        let args = unit.flow.exits(func, id).flat_map(|(edge, _)| {
            let args = edge.args(func).into_iter().enumerate();
            args.filter_map(move |(index, arg)| Some((edge, index, arg.as_value()?)))
        });
        args.filter(|arg| unit.flow.defines(func, id, arg.2)).collect()
    }

    pub fn has(&self, value: Value) -> bool {
        self.values.contains(&value)
    }

    pub fn add(&mut self, value: Value) {
        self.close(value, true);
    }

    /// Like [`add`](Live::add), but leaves out the addresses that the value is loaded from.
    pub fn add_data(&mut self, value: Value) {
        self.close(value, false);
    }

    fn close(&mut self, value: Value, addresses: bool) {
        let (func, flow) = (&*self.unit.func, &*self.unit.flow);
        let mut pending: SmallVec<[Value; 16]> = smallvec![value];
        while let Some(value) = pending.pop() {
            if !flow.defines(func, self.id, value) || !self.values.insert(value) {
                continue;
            }
            match func.dfg.value_def(value) {
                ValueDef::Param(block, index) => {
                    pending.extend(flow.preds(block).iter().filter_map(|e| e.value(func, index)));
                }
                ValueDef::Result(inst, _)
                    if !addresses && func.dfg.insts[inst].opcode().can_load() => {}
                def => pending.extend_from_slice(func.dfg.inst_args(def.unwrap_inst())),
            }
        }
    }
}
