//! What a loop no longer needs once its first iterations have run.

use crate::analysis::alias::Aliases;
use crate::analysis::flow::LoopId;
use crate::analysis::scev::{Condition, Prover};
use crate::ir::defining_inst;
use crate::ir::edges::Edge;
use crate::ir::effects::Effect;
use crate::ir::fold::constant;
use crate::mutants::legal;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::{Inst, Opcode, Value};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

#[derive(Clone, Copy)]
pub enum Decided {
    Branch(Edge),
    /// A `select`, and the operand that it gives.
    Select(Inst, usize),
}

/// Each number is how many iterations must be peeled first.
#[derive(Default)]
pub struct Gains {
    /// The header's parameters, by index, that stop changing.
    pub settled: SmallVec<[(usize, u32); 2]>,
    pub decided: SmallVec<[(Decided, u32); 2]>,
    /// The checks and loads that would only repeat what the first iteration did.
    pub repeated: SmallVec<[Inst; 4]>,
    /// Whether one of those may trap or leave, and could not simply be hoisted.
    pub drops_check: bool,
    pub for_conditions: u32,
    pub for_parameters: u32,
}

/// A branch or `select` whose condition reads a header parameter.
struct ParamTest {
    inst: Inst,
    /// The parameter's index.
    param: usize,
    /// What it is compared with, unless that is zero.
    other: Option<Value>,
}

impl Gains {
    pub fn of(unit: &Unit, id: LoopId) -> Gains {
        let mut gains = Gains::default();
        let invariant = gains.find_repeated(unit, id);
        let is_invariant =
            |value| invariant.contains(&value) || !unit.flow.defines(unit.func, id, value);
        gains.find_settled(unit, id, &is_invariant);
        gains.find_decided(unit, id, &is_invariant);
        gains
    }

    /// Returns the loop's values that are the same in every iteration.
    fn find_repeated(&mut self, unit: &Unit, id: LoopId) -> FxHashSet<Value> {
        let (func, flow, effects) = (&*unit.func, &*unit.flow, unit.effects);
        let (mut invariant, mut aliases) = (FxHashSet::default(), None);
        // Whether something has been passed that a trapping instruction may not be hoisted above.
        let mut blocked = false;
        for &block in flow.body(id) {
            let always =
                flow.loop_of(block) == Some(id) && flow.dominates(block, flow.back_edge(id).from);
            for inst in func.layout.block_insts(block) {
                let effect = effects.of(func, inst);
                let is_invariant =
                    |value: &Value| invariant.contains(value) || !flow.defines(func, id, *value);
                let same_operands = func.dfg.inst_args(inst).iter().all(is_invariant);
                let repeats = same_operands && legal("peel-every-iteration", always);
                let same = match effect {
                    Effect::Pure => same_operands,
                    Effect::Check => repeats,
                    Effect::Load(access) if repeats => {
                        let aliases =
                            aliases.get_or_insert_with(|| Aliases::new(func, flow, effects));
                        let location = aliases.locate(&access);
                        let writes = |other| aliases.may_write(&effects.of(func, other), &location);
                        legal("peel-unwritten", !flow.insts(func, id).any(writes))
                    }
                    _ => false,
                };
                if same {
                    invariant.extend(func.dfg.inst_results(inst));
                    if !matches!(effect, Effect::Pure) {
                        self.repeated.push(inst);
                        self.drops_check |= blocked && effect.may_trap();
                    }
                } else if func.dfg.insts[inst].opcode() == Opcode::Brif {
                    let arms = [0, 1].map(|arm| Edge { from: block, arm });
                    let leaves = |edge: &Edge| !flow.contains(id, edge.target(func));
                    if let Some(exit) = arms.into_iter().find(leaves) {
                        if repeats {
                            self.decided.push((Decided::Branch(exit.sibling()), 1));
                            self.drops_check |= blocked;
                        }
                        blocked = true;
                    }
                } else {
                    blocked |= effect.may_write() || effect.may_trap();
                }
            }
        }
        invariant
    }

    /// Follows each parameter along the back edge, through other parameters, to an invariant or
    /// a counter.
    fn find_settled(&mut self, unit: &Unit, id: LoopId, is_invariant: &dyn Fn(Value) -> bool) {
        let (func, back_edge) = (&*unit.func, unit.flow.back_edge(id));
        let params = func.dfg.block_params(unit.flow.loops[id].header);
        let mut scev = unit.scev();
        for (index, &param) in params.iter().enumerate() {
            let mut at = index;
            for depth in 1..=unit.options.peel_max_iterations {
                let Some(next) = back_edge.value(func, at) else { break };
                if is_invariant(next) {
                    self.settled.push((index, depth));
                    self.for_parameters = self.for_parameters.max(depth);
                    break;
                }
                let Some(source) = params.iter().position(|&other| other == next) else { break };
                let mut is_affine = |value| {
                    let evolution = scev.evolution_in(value, id);
                    evolution.is_some_and(|evolution| scev.exprs.affine(evolution, id).is_some())
                };
                if is_affine(next) {
                    self.for_parameters =
                        self.for_parameters.max(if is_affine(param) { 0 } else { depth });
                    break;
                }
                at = source;
            }
        }
    }

    fn find_decided(&mut self, unit: &Unit, id: LoopId, is_invariant: &dyn Fn(Value) -> bool) {
        let (func, flow) = (&*unit.func, &*unit.flow);
        let (mut scev, mut prover) = (unit.scev(), Prover::new());
        let tests = flow.insts(func, id).filter_map(|inst| param_test(unit, id, inst));
        for ParamTest { inst, param, other } in
            tests.filter(|test| test.other.is_none_or(is_invariant))
        {
            if let Some(&(_, depth)) = self.settled.iter().find(|entry| entry.0 == param) {
                self.for_conditions = self.for_conditions.max(depth);
                continue;
            }
            // Only a test against something near the parameter's start can be decided so soon.
            let start = flow.entry(id).value(func, param);
            let near = start.is_some_and(|start| {
                let bound = other.map_or(Some(0), |other| constant(func, other));
                let gap = constant(func, start).zip(bound).map(|(a, b)| a.abs_diff(b));
                Some(start) == other
                    || gap.is_some_and(|gap| gap <= unit.options.peel_max_iterations.into())
            });
            let from = func.layout.inst_block(inst).expect("the loop's instructions are placed");
            let is_select = func.dfg.insts[inst].opcode() == Opcode::Select;
            let stays = |arm| flow.contains(id, Edge { from, arm }.target(func));
            if !(near || unit.options.forced()) || !(is_select || (stays(0) && stays(1))) {
                continue;
            }
            prover.move_to(&mut scev, inst);
            let condition = func.dfg.inst_args(inst)[0];
            let mut cases =
                (0..=unit.options.peel_max_iterations).flat_map(|first| [(first, 0), (first, 1)]);
            let found = cases.find(|&(first, arm)| {
                prover.holds_from(&mut scev, Condition(condition, arm == 0), id, first)
            });
            let Some((first, arm)) = found else { continue };
            let decided = match is_select {
                true => Decided::Select(inst, arm as usize + 1),
                false => Decided::Branch(Edge { from, arm }),
            };
            self.decided.push((decided, first));
            self.for_conditions = self.for_conditions.max(first);
        }
    }
}

fn param_test(unit: &Unit, id: LoopId, inst: Inst) -> Option<ParamTest> {
    let dfg = &unit.func.dfg;
    matches!(dfg.insts[inst].opcode(), Opcode::Brif | Opcode::Select).then_some(())?;
    let made_by = |value, opcode| {
        let inst =
            defining_inst(unit.func, value).filter(|&inst| dfg.insts[inst].opcode() == opcode);
        inst.map(|inst| dfg.inst_args(inst))
    };
    let condition = dfg.inst_args(inst)[0];
    let condition = made_by(condition, Opcode::Uextend).map_or(condition, |args| args[0]);
    let params = dfg.block_params(unit.flow.loops[id].header);
    let reads = |value, other| {
        Some(ParamTest { inst, param: params.iter().position(|&param| param == value)?, other })
    };
    match made_by(condition, Opcode::Icmp).or_else(|| made_by(condition, Opcode::Band)) {
        Some(&[a, b]) => reads(a, Some(b)).or_else(|| reads(b, Some(a))),
        _ => reads(condition, None),
    }
}
