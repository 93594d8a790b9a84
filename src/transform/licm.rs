//! Hoists invariant loads, stores, divisions, checks, calls and fences to the preheader.
//!
//! ```text
//! loop:                              *flag = 1
//!     *flag = 1                      q = x / y
//!     q = x / y              =>      loop:
//!     sum += a[i] * q                    sum += a[i] * q
//! ```
//!
//! An instruction with invariant operands does the same in every iteration if nothing that stays in
//! the loop writes the memory that it reads or writes. So one execution is enough, and it remains
//! to show that this one may come first:
//!
//! - The first iteration is sure to reach it. Loads that cannot fault anywhere, and pure calls that
//!   return, are exempt.
//! - What it overtakes cannot tell: [`Lead::admits`] compares traps, and the memory after them.
//! - If it writes, nothing that it overtakes reads those bytes.
//!
//! Cranelift hoists pure instructions itself, so they move only as operands. A load that cannot
//! trap stays in a loop that makes calls, where it would only become the reload of a spill.

use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::analysis::survey::{Lead, Op, Survey};
use crate::facts::Callee;
use crate::ir::effects::Effect;
use crate::ir::{replace_inst, resolve_operands};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::{Function, Inst, InstructionData};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

/// Enough for the bases and lengths of a few memories.
const MAX_UNPAID: usize = 6;

reasons! {
    UNPAID "unpaid-work" "an invariant operation may not run, and running it early would use no fuel";
    HOISTED "hoisted" "moved {0} invariant operations out of the loop";
    pub CALL_WRITES "call-may-write" "a call in the loop may change memory that is otherwise invariant",
        hint Pure;
    pub MAY_ALIAS "may-alias" "a write in the loop may touch the same memory as an access to an invariant address",
        hint Regions;
    READ_FIRST "read-before-store" "an invariant store follows a read that may see the old value",
        hint Regions;
    pub NOT_SURE "may-not-run" "an invariant operation is not sure to run, and is not safe to run early",
        hint FixedExtent | CanMove;
    pub ORDER "trap-order" "an invariant operation follows a write or a possible trap, and their order can be observed",
        hint FatalFaults;
    FENCE_ORDERS "fence-orders-memory" "the fence is not the loop's only memory operation";
    SAFEPOINT "safepoint" "an invariant load may give a reference, and the loop has a safepoint";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let result = match plan(unit, id) {
        Ok(roots) => {
            let note = Note { inst: Some(roots[0]), ..HOISTED.with(roots.len() as u64, 0) };
            let results = roots.iter().flat_map(|&inst| unit.func.dfg.inst_results(inst));
            let types: Vec<_> = results.map(|&value| unit.func.dfg.value_type(value)).collect();
            unit.note_freed(id, types.into_iter());
            let moved = unit.hoist(id, roots);
            merge_copies(unit.func, &moved);
            Ok(note)
        }
        Err(Some(refusal)) => Err(refusal),
        Err(None) => return Outcome::nothing(),
    };
    Outcome::of(Pass::Licm, result)
}

/// The instructions to hoist, or else the first obstacle that a candidate met.
fn plan(unit: &Unit, id: LoopId) -> Result<Vec<Inst>, Option<Note>> {
    screen(unit, id)?;
    let survey = Survey::new(unit.func, unit.flow, unit.effects, id);
    let has_stack_map = |op: &Op| unit.func.dfg.user_stack_map_entries(op.inst).is_some();
    let mut planner = Planner {
        survey: &survey,
        writers: survey.ops.iter().filter(|op| op.may_write).collect(),
        lead: Lead::default(),
        collects: survey.ops.iter().any(has_stack_map),
        faults_are_fatal: unit.effects.facts.faults_are_fatal,
    };
    let forced = unit.options.forced();
    let spills = !forced && unit.warm_call(id).is_some();
    let (mut leaving, mut roots, mut refusal) = (FxHashSet::default(), Vec::new(), None);
    let mut unpaid = Unpaid::default();
    for (index, op) in survey.ops.iter().enumerate() {
        let operands = unit.func.dfg.inst_args(op.inst);
        let candidate = is_candidate(unit.func, op.inst, &op.effect)
            && (forced || !op.cold || op.each_iteration)
            && unit.are_invariant_given(id, operands, |inst| leaving.contains(&inst));
        let check = || planner.check(index).and_then(|()| unpaid.admit(unit, op));
        match candidate.then(check) {
            Some(Ok(())) => {
                leaving.insert(op.inst);
                planner.writers.retain(|writer| writer.inst != op.inst);
                if !(spills && matches!(op.effect, Effect::Load(_)) && !op.may_trap) {
                    roots.push(op.inst);
                }
            }
            verdict => {
                refusal = refusal.or(verdict.and_then(Result::err));
                planner.lead.pass(op);
            }
        }
    }
    if roots.is_empty() { Err(refusal) } else { Ok(roots) }
}

fn is_candidate(func: &Function, inst: Inst, effect: &Effect) -> bool {
    !matches!(effect, Effect::Pure | Effect::Branch | Effect::Opaque)
        && !func.dfg.insts[inst].opcode().is_terminator()
}

/// Refuses most loops in one scan that allocates nothing.
pub fn screen(unit: &Unit, id: LoopId) -> Result<(), Option<Note>> {
    let func = &*unit.func;
    let opaque = |&call: &Inst| matches!(unit.effects.of(func, call), Effect::Opaque);
    let call = unit.warm_call(id).filter(opaque).filter(|_| !unit.options.forced());
    let mut refusal = None;
    for inst in unit.flow.insts(func, id) {
        let effect = unit.effects.of(func, inst);
        let blocked = call.filter(|_| match effect {
            Effect::Load(access) => !access.flags.readonly(),
            _ => effect.may_write(),
        });
        if is_candidate(func, inst, &effect)
            && (blocked.is_none() || refusal.is_none())
            && unit.are_invariant(id, func.dfg.inst_args(inst))
        {
            let Some(call) = blocked else { return Ok(()) };
            refusal = Some(CALL_WRITES.at(call));
        }
    }
    Err(refusal)
}

/// Under fuel, the loads that are hoisted although the loop might not have run and paid for them.
#[derive(Default)]
struct Unpaid(SmallVec<[InstructionData; MAX_UNPAID]>);

impl Unpaid {
    fn admit(&mut self, unit: &Unit, op: &Op) -> Result<(), Note> {
        let data = unit.func.dfg.insts[op.inst];
        // Copies of one load are merged.
        if !unit.is_metered() || op.sure || self.0.contains(&data) {
            return Ok(());
        }
        if !legal("licm-unpaid", !op.is_call && self.0.len() < MAX_UNPAID) {
            return Err(UNPAID.at(op.inst));
        }
        self.0.push(data);
        Ok(())
    }
}

struct Planner<'a> {
    survey: &'a Survey<'a>,
    /// The operations that may write and have not been hoisted.
    writers: Vec<&'a Op>,
    lead: Lead,
    /// Whether the loop has a safepoint with live references.
    collects: bool,
    faults_are_fatal: bool,
}

impl Planner<'_> {
    /// Whether the operation at `index`, whose operands are invariant, may run once and first.
    fn check(&self, index: usize) -> Result<(), Note> {
        let (survey, op) = (self.survey, &self.survey.ops[index]);
        let is_pure_call =
            |op: &Op| matches!(op.effect, Effect::Call { behaviour: Callee::Pure, .. });
        let is_load = matches!(op.effect, Effect::Load(_));
        if matches!(op.effect, Effect::Fence) {
            let no_memory = |op: &Op| {
                is_pure_call(op)
                    || matches!(op.effect, Effect::Fence | Effect::Check | Effect::Branch)
            };
            if !legal("licm-lone-fence", survey.ops.iter().all(no_memory)) {
                return Err(FENCE_ORDERS.at(op.inst));
            }
        } else if !matches!(op.effect, Effect::Check) && !is_pure_call(op) {
            let mut others = self.writers.iter().filter(|writer| writer.inst != op.inst);
            if let Some(writer) = others.find(|writer| survey.writes(writer, op))
                && !legal("licm-overwritten", false)
            {
                return Err(overwritten_by(writer));
            }
            let read_first = || survey.ops[..index].iter().any(|reader| survey.reads(reader, op));
            if op.may_write && !legal("licm-read-first", !read_first()) {
                return Err(READ_FIRST.at(op.inst));
            }
        }
        if is_load && self.collects && !op.is_private() {
            return Err(SAFEPOINT.at(op.inst));
        }
        // A pure call could go from anywhere, but one that seldom runs may be dear.
        if (is_load && op.accessible) || (is_pure_call(op) && !op.may_trap && op.each_iteration) {
            Ok(())
        } else if !legal("licm-sure", op.sure) {
            Err(NOT_SURE.at(op.inst))
        } else if !legal("licm-order", self.lead.admits(op, self.faults_are_fatal)) {
            Err(ORDER.at(op.inst))
        } else {
            Ok(())
        }
    }
}

/// The refusal for memory that `writer` may change.
pub fn overwritten_by(writer: &Op) -> Note {
    if writer.is_call { CALL_WRITES.at(writer.inst) } else { MAY_ALIAS.at(writer.inst) }
}

/// Keeps one of each set of identical hoisted instructions, so that addresses built on a base that
/// was loaded many times compare equal. No hoisted write comes between a load and its copy, since
/// a write that follows a read of the same bytes stays in the loop.
fn merge_copies(func: &mut Function, moved: &[Inst]) {
    let mut seen = FxHashMap::default();
    for &inst in moved {
        resolve_operands(func, inst);
        if let &[result] = func.dfg.inst_results(inst) {
            let key = (func.dfg.insts[inst], func.dfg.value_type(result));
            let first = *seen.entry(key).or_insert(result);
            if first != result && !key.0.opcode().is_call() {
                replace_inst(func, inst, &[first]);
            }
        }
    }
}
