//! Turns diamonds and triangles into selects.
//!
//! ```text
//! if x & 1: y = (x >> 1) ^ k
//! else:     y = x >> 1        =>     y = select(x & 1, (x >> 1) ^ k, x >> 1)
//! ```
//!
//! Both arms then run, so they may hold only pure instructions and loads that repeat one made just
//! before the branch. Under fuel, where an arm pays only if it is taken, they must be quick too.
//!
//! If the condition and the values are all invariant, so is the select, and it leaves the loop.
//! Otherwise a select trades a possible misprediction for certain latency. That pays if the arms
//! are short and the branch follows the data, and not if a load has to wait for the result. On
//! x86-64 a select of floats or vectors is a branch anyway.

use super::unit::{Outcome, Unit};
use crate::analysis::alias::{Aliases, same_operation};
use crate::analysis::flow::LoopId;
use crate::ir::edges::{Edge, as_args};
use crate::ir::effects::Effect;
use crate::ir::fold::{constant, is_word};
use crate::ir::{defining_inst, replace_inst, terminator};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{
    Block, Function, Inst, InstBuilder, InstructionData, Opcode, Value, ValueDef, types,
};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use std::cell::LazyCell;

/// The most instructions in one arm.
const MAX_ARM: usize = 24;
/// How many instructions are searched for an earlier load, or for the source of a condition.
const MAX_SEARCHED: usize = 32;

reasons! {
    INVARIANT "invariant-diamond" "turned {0} branches between invariant values into selects";
    UNPREDICTABLE "unpredictable-branch" "turned {0} short branches that depend on data into selects";
    FEEDS_ADDRESS "select-delays-load" "a short branch stays, because a load would have to wait for the select";
}

/// A `brif` whose arms meet again at once.
pub struct Diamond {
    pub head: Block,
    pub join: Block,
    /// What each arm passes to the join.
    pub values: [SmallVec<[Value; 8]>; 2],
    /// The instructions of both arms.
    pub insts: SmallVec<[Inst; 8]>,
    /// The loads among them, each with the value of the load that it repeats.
    repeats: SmallVec<[(Inst, Value); 2]>,
}

impl Diamond {
    /// The diamond that `head` opens, if both of its arms may run whatever the condition.
    pub fn at(unit: &Unit, id: LoopId, head: Block) -> Option<Diamond> {
        let (func, flow) = (&*unit.func, &*unit.flow);
        (func.dfg.insts[terminator(func, head)].opcode() == Opcode::Brif).then_some(())?;
        let aliases = LazyCell::new(|| Aliases::new(func, flow, unit.effects));
        diamond(unit, head, arms(unit, id, head)?, || &aliases)
    }

    /// The join's parameters that need a select, each with its two values.
    pub fn choices<'a>(&'a self, func: &'a Function) -> impl Iterator<Item = (Value, [Value; 2])> {
        let pairs = self.values[0].iter().zip(&self.values[1]).map(|(&a, &b)| [a, b]);
        let params = func.dfg.block_params(self.join).iter().copied();
        params.zip(pairs).filter(|(_, [a, b])| a != b)
    }
}

/// Converts the diamonds that choose between invariant values on an invariant condition.
pub fn invariant(unit: &mut Unit, id: LoopId) -> Outcome {
    convert(unit, id, false)
}

/// Converts those, and the short ones that are hard to predict.
pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    convert(unit, id, true)
}

fn convert(unit: &mut Unit, id: LoopId, varying_too: bool) -> Outcome {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let aliases = LazyCell::new(|| Aliases::new(func, flow, unit.effects));
    let addresses = LazyCell::new(|| address_inputs(unit, id));
    let calls = LazyCell::new(|| unit.warm_call(id).is_some());
    let (mut chosen, mut invariants, mut refusal) = (Vec::new(), 0, None::<Note>);
    for &head in flow.body(id).iter().filter(|&&block| flow.loop_of(block) == Some(id)) {
        let branch = terminator(func, head);
        let InstructionData::Brif { arg, .. } = func.dfg.insts[branch] else { continue };
        let Some(arms) = arms(unit, id, head) else { continue };
        let steady = unit.are_invariant(id, &[arg]);
        let forced = varying_too && unit.options.forced();
        if !(steady || forced || (varying_too && !*calls && follows_data(unit, id, arg))) {
            continue;
        }
        let Some(diamond) = diamond(unit, head, arms, || &aliases) else { continue };
        if steady && diamond.choices(func).all(|(_, pair)| unit.are_invariant(id, &pair)) {
            invariants += 1;
        } else if !forced && (steady || !is_cheap(unit, &diamond)) {
            continue;
        } else if !forced && diamond.choices(func).any(|(param, _)| addresses.contains(&param)) {
            refusal = Some(FEEDS_ADDRESS.at(branch));
            continue;
        }
        chosen.push(diamond);
    }
    drop((aliases, addresses));
    let mut outcome = Outcome::nothing();
    for (reason, count) in [(&INVARIANT, invariants), (&UNPREDICTABLE, chosen.len() - invariants)] {
        if count != 0 {
            outcome.push(Pass::IfConvert, Ok(reason.with(count as u64, 0)));
        }
    }
    refusal.into_iter().for_each(|note| outcome.push(Pass::IfConvert, Err(note)));
    chosen.iter().for_each(|diamond| flatten(unit.func, diamond));
    outcome
}

/// The two edges by which the arms of `head`'s `brif` enter one block of the loop.
fn arms(unit: &Unit, id: LoopId, head: Block) -> Option<[Edge; 2]> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let [first, second] = [0, 1].map(|arm| {
        let edge = Edge { from: head, arm };
        let block = edge.target(func);
        let passes_on = flow.loop_of(block) == Some(id)
            && flow.preds(block).len() == 1
            && func.dfg.num_block_params(block) == 0
            && !func.layout.is_cold(block)
            && func.dfg.insts[terminator(func, block)].opcode() == Opcode::Jump;
        if passes_on { Edge::only(block) } else { edge }
    });
    let join = first.target(func);
    (join == second.target(func) && flow.contains(id, join)).then_some([first, second])
}

/// The diamond, if both of its arms may run whatever the condition.
fn diamond<'a>(
    unit: &Unit,
    head: Block,
    arms: [Edge; 2],
    aliases: impl Fn() -> &'a Aliases<'a>,
) -> Option<Diamond> {
    let func = &*unit.func;
    let (join, values) = (arms[0].target(func), [arms[0].values(func)?, arms[1].values(func)?]);
    let mut diamond =
        Diamond { head, join, values, insts: SmallVec::new(), repeats: SmallVec::new() };
    for block in arms.iter().map(|edge| edge.from).filter(|&block| block != head) {
        let jump = terminator(func, block);
        for (index, inst) in func.layout.block_insts(block).take_while(|&i| i != jump).enumerate() {
            match unit.effects.of(func, inst) {
                _ if index == MAX_ARM => return None,
                Effect::Pure if unit.must_be_charged(inst) => return None,
                Effect::Pure => {}
                Effect::Load(_) => {
                    diamond.repeats.push((inst, earlier_load(unit, aliases(), head, inst)?))
                }
                _ if legal("if-convert-effects", false) => {}
                _ => return None,
            }
            diamond.insts.push(inst);
        }
    }
    let selectable = diamond.choices(func).all(|(param, _)| {
        let ty = func.dfg.value_type(param);
        ty.is_int()
            || [types::F32, types::F64].contains(&ty)
            || (ty.is_vector() && ty.bits() == 128)
    });
    selectable.then_some(diamond)
}

/// The value of a load in `head` that `load` repeats, with no write between them.
fn earlier_load(unit: &Unit, aliases: &Aliases, head: Block, load: Inst) -> Option<Value> {
    let func = &*unit.func;
    let result_type = |inst| func.dfg.value_type(func.dfg.first_result(inst));
    let address = |inst| func.dfg.inst_args(inst)[0];
    let unwritten =
        |&inst: &Inst| legal("if-convert-write", !unit.effects.of(func, inst).may_write());
    let mut earlier = func.layout.block_insts(head).rev().take(MAX_SEARCHED).take_while(unwritten);
    let same = earlier.find(|&inst| {
        same_operation(func, inst, load)
            && result_type(inst) == result_type(load)
            && legal("if-convert-same-address", aliases.same_value(address(inst), address(load)))
    });
    same.map(|inst| func.dfg.first_result(inst))
}

/// Whether both arms and the selects take no longer than the branch loses to mispredictions.
fn is_cheap(unit: &Unit, diamond: &Diamond) -> bool {
    let (func, machine) = (&*unit.func, unit.target.machine);
    // The address of a repeated load dies with it, so only what reaches the join counts.
    let mut used: FxHashSet<Value> = diamond.values.iter().flatten().copied().collect();
    let select = machine.scalar(Opcode::Select, types::I8, types::I64).latency;
    let mut cycles = select * diamond.choices(func).count() as f32;
    for &inst in diamond.insts.iter().rev() {
        let is_used = func.dfg.inst_results(inst).iter().any(|result| used.contains(result));
        if is_used && diamond.repeats.iter().all(|repeat| repeat.0 != inst) {
            used.extend(func.dfg.inst_args(inst).iter().copied());
            cycles += unit.price(inst).latency;
        }
    }
    cycles <= machine.even_misprediction && used.iter().all(|&v| is_word(func.dfg.value_type(v)))
}

/// Whether `condition` tests a bit or the order of something loaded or scrambled. Tests of counters
/// follow a pattern, and whole values are seldom equal.
fn follows_data(unit: &Unit, id: LoopId, condition: Value) -> bool {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let definition = |value| defining_inst(func, value).map(|inst| func.dfg.insts[inst]);
    let mut test = condition;
    if let Some(InstructionData::Unary { opcode: Opcode::Uextend, arg }) = definition(test) {
        test = arg;
    }
    let is_bit = |value| match definition(value) {
        Some(InstructionData::Binary { opcode: Opcode::Band, args }) => {
            args.iter().any(|&mask| constant(func, mask).is_some_and(u64::is_power_of_two))
        }
        _ => false,
    };
    let is_even_bet = match definition(test) {
        Some(InstructionData::IntCompare {
            cond: IntCC::Equal | IntCC::NotEqual, args, ..
        }) => is_bit(args[0]),
        Some(InstructionData::IntCompare { .. }) => true,
        _ => is_bit(test),
    };
    let mut pending = SmallVec::<[Value; 16]>::from_slice(&[test]);
    let mut next = 0;
    while is_even_bet && next < pending.len().min(MAX_SEARCHED) {
        let value = pending[next];
        next += 1;
        match func.dfg.value_def(value) {
            _ if !flow.defines(func, id, value) => {}
            ValueDef::Param(block, index) => {
                pending.extend(flow.preds(block).iter().filter_map(|edge| edge.value(func, index)));
            }
            ValueDef::Result(inst, _) => match func.dfg.insts[inst].opcode() {
                opcode if opcode.can_load() || opcode == Opcode::Bxor => return true,
                _ => pending.extend_from_slice(func.dfg.inst_args(inst)),
            },
            ValueDef::Union(..) => {}
        }
    }
    false
}

/// The loop's values that the address of one of its loads depends on.
fn address_inputs(unit: &Unit, id: LoopId) -> FxHashSet<Value> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let loads = flow.insts(func, id).filter(|&inst| func.dfg.insts[inst].opcode().can_load());
    let mut pending: Vec<Value> = loads.flat_map(|i| func.dfg.inst_args(i)).copied().collect();
    let mut inputs = FxHashSet::default();
    while let Some(value) = pending.pop() {
        match func.dfg.value_def(value) {
            _ if !flow.defines(func, id, value) || !inputs.insert(value) => {}
            ValueDef::Param(block, index) => {
                pending.extend(flow.preds(block).iter().filter_map(|edge| edge.value(func, index)));
            }
            ValueDef::Result(inst, _) => pending.extend_from_slice(func.dfg.inst_args(inst)),
            ValueDef::Union(..) => {}
        }
    }
    inputs
}

/// Runs both arms in the head, and passes selects to the join.
pub fn flatten(func: &mut Function, diamond: &Diamond) {
    let branch = terminator(func, diamond.head);
    for &inst in &diamond.insts {
        func.layout.remove_inst(inst);
        func.layout.insert_inst(inst, branch);
    }
    for &(load, value) in &diamond.repeats {
        replace_inst(func, load, &[value]);
    }
    let (condition, srcloc) = (func.dfg.inst_args(branch)[0], func.srcloc(branch));
    let mut at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(branch);
    let pairs = diamond.values[0].iter().zip(&diamond.values[1]);
    let merged = pairs.map(|(&a, &b)| if a == b { a } else { at.ins().select(condition, a, b) });
    let args = as_args(&merged.collect::<SmallVec<[Value; 8]>>());
    func.replace(branch).jump(diamond.join, &args);
}
