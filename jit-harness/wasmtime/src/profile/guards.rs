//! Runs looplift, keeps its remarks, and counts which way each of its guards goes.

use super::loops::Loops;
use crate::counters::Counter;
use looplift::Remark;
use looplift::cranelift_codegen::cursor::{Cursor, FuncCursor};
use looplift::cranelift_codegen::ir::types::I64;
use looplift::cranelift_codegen::ir::{FuncRef, Function, Inst, InstBuilder};
use looplift_wasmtime_adapter::{Adapter, Body, Plugin, Settings, Survey, guard_traces};
use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

/// A guard in front of a fast loop.
#[derive(Clone)]
pub struct Guard {
    pub function: String,
    /// The offset of the loop, if the guard's source location lies in one.
    pub offset: Option<u32>,
    pub runs: Counter,
    pub passes: Counter,
}

impl std::fmt::Display for Guard {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "passed {} of {} times", self.passes.get(), self.runs.get())
    }
}

/// What looplift decided, and how that turned out.
#[derive(Clone, Default)]
pub struct Decisions {
    pub guards: Vec<Guard>,
    /// By the offset of their loop.
    pub remarks: BTreeMap<u32, Vec<Remark>>,
}

pub struct GuardTracer {
    adapter: Adapter,
    decisions: Mutex<Decisions>,
}

impl GuardTracer {
    pub fn new(settings: Settings) -> Self {
        GuardTracer {
            adapter: Adapter::new(settings.tracing_guards()),
            decisions: Mutex::default(),
        }
    }

    pub fn decisions(&self) -> Decisions {
        self.decisions.lock().unwrap().clone()
    }
}

impl Plugin for GuardTracer {
    fn survey(&self, wasm: &[u8], offset: u64) -> Result<Survey, String> {
        self.adapter.survey(wasm, offset)
    }

    fn callees(&self, survey: &Survey, function: u32) -> Vec<(u32, std::ops::Range<usize>)> {
        self.adapter.callees(survey, function)
    }

    fn optimize(&self, mut body: Body<'_>) {
        let loops = Loops::of(body.func);
        let owners = loops.by_srcloc(body.func);
        let Some(report) = self.adapter.run(&mut body) else { return };
        let decisions = &mut *self.decisions.lock().unwrap();
        for remark in report.remarks() {
            if let Some(offset) = loops.offset_of(remark.header()) {
                decisions.remarks.entry(offset).or_default().push(remark.clone());
            }
        }

        // Each call has a callee of its own, which its copies keep. A guard declares one as it
        // starts its fast side, and the other when that side, with any guard inside it, is done.
        let mut calls: BTreeMap<FuncRef, Vec<Inst>> = BTreeMap::new();
        for (call, callee) in guard_traces(body.func) {
            calls.entry(callee).or_default().push(call);
        }
        let mut open = Vec::new();
        for copies in calls.values() {
            let passes = passes(body.func, copies[0]);
            let guard = open.pop_if(|_| !passes).unwrap_or_else(|| {
                let guard = new_guard(&body, &owners, copies[0]);
                decisions.guards.push(guard.clone());
                guard
            });
            for &call in copies {
                let mut at = FuncCursor::new(body.func).at_inst(call);
                guard.runs.emit_add(&mut at, 1);
                let side = at.func.dfg.inst_args(call)[0];
                let (old, side) = (guard.passes.emit_get(&mut at), at.ins().uextend(I64, side));
                let new = at.ins().iadd(old, side);
                guard.passes.emit_set(&mut at, new);
                at.remove_inst();
            }
            open.extend(passes.then_some(guard));
        }
    }

    fn cache_key(&self) -> &'static str {
        "guard tracer"
    }
}

fn new_guard(body: &Body<'_>, owners: &HashMap<u32, u32>, call: Inst) -> Guard {
    let offset = owners.get(&body.func.srcloc(call).bits()).copied();
    let [runs, passes] = [0; 2].map(Counter::new);
    Guard { function: body.symbol.to_owned(), offset, runs, passes }
}

/// Whether the call is on the fast side of its guard.
fn passes(func: &Function, call: Inst) -> bool {
    use looplift::cranelift_codegen::ir::InstructionData::UnaryImm;
    let side = func.dfg.value_def(func.dfg.inst_args(call)[0]).inst();
    matches!(side.map(|inst| func.dfg.insts[inst]), Some(UnaryImm { imm, .. }) if imm.bits() != 0)
}
