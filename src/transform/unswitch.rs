//! Makes one loop for each side of an invariant branch or select.
//!
//! ```text
//! loop:                              if mode:
//!     if mode: s += a[i] * a[i]  =>      loop: s += a[i] * a[i]
//!     else:    s += a[i]             else:
//!                                        loop: s += a[i]
//! ```
//!
//! The condition is pure, so testing it early changes nothing, and each copy does what the loop did
//! for that outcome. Outer loops are offered first, which takes the test as far out as it is
//! invariant and the budget allows. An invariant exit that comes before anything observable needs
//! no copy: it moves to the preheader.
//!
//! Such a branch is predicted well, so a copy pays only if the branch runs in every iteration of a
//! short innermost loop. There it also opens the way to vectors and promotion.

use super::unit::{Outcome, Unit};
use crate::analysis::alias::Aliases;
use crate::analysis::flow::LoopId;
use crate::analysis::survey::{Lead, Survey};
use crate::ir::clone::Copies;
use crate::ir::edges::{Edge, as_args, successors};
use crate::ir::effects::Effect;
use crate::ir::{block_before, defining_inst, replace_inst, terminator};
use crate::mutants::legal;
use crate::options::Level;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    Block, BlockCall, Function, Inst, InstBuilder, InstructionData, JumpTableData, Opcode, Value,
    ValueDef,
};
use smallvec::SmallVec;

/// The longest innermost loop in which one predicted branch matters.
const MAX_INNERMOST: usize = 64;
/// The most instructions that one rewrite copies.
const MAX_COPIED: usize = 128;
/// What the numeric level multiplies both by.
const NUMERIC_FACTOR: usize = 3;
/// The most arms of a `br_table` that get a loop each.
const MAX_ARMS: usize = 4;

reasons! {
    UNSWITCHED "unswitched" "made a loop for each outcome of the invariant test of {v}";
    EXIT_HOISTED "exit-hoisted" "moved the invariant exit on {v} in front of the loop";
    TOO_LARGE "too-large-to-copy" "the loop has an invariant test, but a loop for each outcome would copy {0} instructions, and the limit is {1}",
        hint Numeric;
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let func = &*unit.func;
    let is_test = |&inst: &Inst| {
        matches!(func.dfg.insts[inst].opcode(), Opcode::Brif | Opcode::BrTable | Opcode::Select)
            && unit.are_invariant(id, &[condition(func, inst)])
    };
    let tests: SmallVec<[Inst; 4]> = unit.warm_insts(id).filter(is_test).collect();
    if tests.is_empty() {
        return Outcome::nothing();
    }
    if let Some((exit, values)) = leading_exit(unit, id, &tests) {
        return Outcome::of(Pass::Unswitch, Ok(hoist_exit(unit, id, exit, &values)));
    }
    let forced = unit.options.forced();
    let factor = if forced || unit.options.level == Level::Numeric { NUMERIC_FACTOR } else { 1 };
    let chosen = tests.iter().copied().find(|&test| {
        outcomes(func, test) <= MAX_ARMS && (forced || pays(unit, id, test, MAX_INNERMOST * factor))
    });
    let Some(test) = chosen else { return Outcome::nothing() };
    let (copied, limit) = (unit.size(id) * (outcomes(func, test) - 1), MAX_COPIED * factor);
    let result = match copied <= limit {
        true => unit.grow(copied).map(|()| split(unit, id, test, &tests)),
        false => Err(TOO_LARGE.with(copied as u64, limit as u64)),
    };
    Outcome::of(Pass::Unswitch, result)
}

fn condition(func: &Function, test: Inst) -> Value {
    func.dfg.inst_args(test)[0]
}

fn block_of(func: &Function, inst: Inst) -> Block {
    func.layout.inst_block(inst).expect("a loop's instruction is placed")
}

fn outcomes(func: &Function, test: Inst) -> usize {
    match func.dfg.insts[test] {
        InstructionData::BranchTable { table, .. } => {
            func.dfg.jump_tables[table].all_branches().len()
        }
        _ => 2,
    }
}

fn pays(unit: &Unit, id: LoopId, test: Inst, max_innermost: usize) -> bool {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let block = block_of(func, test);
    let inner = flow.loop_of(block).expect("the test is in a loop");
    let saves = match func.dfg.insts[test] {
        // An integer select is one instruction, unless an arm is computed only to be discarded.
        InstructionData::Ternary { args: [_, a, b], .. } => {
            let computed = |v| defining_inst(func, v).is_some() && !unit.are_invariant(inner, &[v]);
            let is_dear = !func.dfg.value_type(a).is_int() || (computed(a) && computed(b));
            is_dear && !unit.are_invariant(inner, &[a, b])
        }
        // An exit is for peeling, and a cold arm is not worth a loop.
        _ => successors(func, block)
            .all(|(_, to)| flow.contains(inner, to) && !func.layout.is_cold(to)),
    };
    saves
        && flow.loops[inner].height == 1
        && !unit.history(flow.loops[inner].header).finished
        && flow.dominates(block, flow.back_edge(inner).from)
        && unit.size(inner) <= max_innermost
        && unit.warm_call(id).is_none()
}

/// An invariant exit that the first iteration reaches before doing anything observable, with the
/// arguments that it passes then.
fn leading_exit(unit: &Unit, id: LoopId, tests: &[Inst]) -> Option<(Edge, SmallVec<[Value; 8]>)> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let (exit, _) = flow.exits(func, id).next()?;
    let branch = terminator(func, exit.from);
    if !tests.contains(&branch) || func.dfg.insts[branch].opcode() != Opcode::Brif {
        return None;
    }
    let survey = Survey::new(func, flow, unit.effects, id);
    let (before, rest) = survey.ops.split_at(survey.ops.iter().position(|op| op.inst == branch)?);
    let mut lead = Lead::default();
    before.iter().for_each(|op| lead.pass(op));
    // What follows the loop can see a write to a private slot, though a trap cannot.
    let skips = before.iter().any(|op| op.may_write || matches!(op.effect, Effect::Opaque));
    if !legal("unswitch-exit-first", rest[0].sure && lead.is_clear() && !skips) {
        return None;
    }
    let at_first = |value| match func.dfg.value_def(value) {
        ValueDef::Param(block, index) if block == flow.loops[id].header => {
            flow.entry(id).value(func, index)
        }
        _ => unit.are_invariant(id, &[value]).then_some(value),
    };
    Some((exit, exit.values(func)?.into_iter().map(at_first).collect::<Option<_>>()?))
}

fn hoist_exit(unit: &mut Unit, id: LoopId, exit: Edge, values: &[Value]) -> Note {
    let test = condition(unit.func, terminator(unit.func, exit.from));
    unit.hoist_values(id, values.iter().copied().chain([test]));
    let (func, entry) = (&mut *unit.func, unit.flow.entry(id));
    let mut arms = [(exit.target(func), as_args(values)), (entry.target(func), entry.args(func))];
    arms.swap(0, exit.arm as usize);
    let jump = terminator(func, entry.from);
    func.replace(jump).brif(test, arms[0].0, &arms[0].1, arms[1].0, &arms[1].1);
    exit.sibling().make_unconditional(func);
    EXIT_HOISTED.about(test)
}

/// Gives each outcome of `test` a loop, in which those of `tests` that ask the same are decided.
fn split(unit: &mut Unit, id: LoopId, test: Inst, tests: &[Inst]) -> Note {
    let func = &*unit.func;
    let (value, arms) = (condition(func, test), outcomes(func, test));
    let is_table = |inst: Inst| func.dfg.insts[inst].opcode() == Opcode::BrTable;
    let by_table = is_table(test);
    let aliases = Aliases::new(func, unit.flow, unit.effects);
    let same = |inst| legal("unswitch-same-test", aliases.same_value(condition(func, inst), value));
    let decided = tests.iter().copied();
    let decided =
        decided.filter(|&inst| inst == test || (!by_table && !is_table(inst) && same(inst)));
    let decided: SmallVec<[Inst; 4]> = decided.collect();

    unit.hoist_values(id, [value]);
    let mut versions: Vec<Copies> = (1..arms).map(|_| unit.clone_loop(id)).collect();
    versions.push(Copies::default());
    let (func, entry) = (&mut *unit.func, unit.flow.entry(id));
    let (header, args) = (entry.target(func), entry.args(func));
    let mut preheaders = SmallVec::<[Block; MAX_ARMS]>::new();
    for (arm, copies) in versions.iter().enumerate() {
        for &inst in &decided {
            if let &[result] = func.dfg.inst_results(inst) {
                let select =
                    defining_inst(func, copies.value(result)).expect("a select was copied");
                replace_inst(func, select, &[func.dfg.inst_args(select)[1 + arm]]);
            } else {
                let edge = Edge { from: block_of(func, inst), arm: arm as u32 };
                copies.edge(edge).make_unconditional(func);
            }
        }
        let preheader = block_before(func, copies.block(header));
        FuncCursor::new(func).at_bottom(preheader).ins().jump(copies.block(header), &args);
        preheaders.push(preheader);
    }
    let jump = terminator(func, entry.from);
    if by_table {
        let pool = &mut func.dfg.value_lists;
        let calls: Vec<_> = preheaders.iter().map(|&to| BlockCall::new(to, [], pool)).collect();
        let table = func.create_jump_table(JumpTableData::new(calls[0], &calls[1..]));
        func.replace(jump).br_table(value, table);
    } else {
        func.replace(jump).brif(value, preheaders[0], &[], preheaders[1], &[]);
    }
    UNSWITCHED.about(value)
}
