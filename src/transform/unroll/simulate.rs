//! Runs a loop on what is known at compile time, and prices it rolled and unrolled.
//!
//! Each value of each iteration is a constant, or an unknown plus a constant. The second form lets
//! a pointer meet its end, and prices `base + 8` as the addressing mode that it will become. The
//! unknowns form a graph, and the unrolled cost is that of the nodes on which an effect, an
//! undecided branch or an exit depends.

use super::{data, most_allowed};
use crate::analysis::flow::LoopId;
use crate::analysis::scev::Condition;
use crate::ir::edges::{Edge, successors};
use crate::ir::effects::Effect;
use crate::ir::flags::is_plain_load;
use crate::ir::fold::{arm_taken, evaluate, is_word, mask};
use crate::ir::{defining_inst, terminator};
use crate::mutants::legal;
use crate::transform::indvars::Live;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Block, Inst, InstructionData, Opcode, Value};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Every simulated instruction is copied before the dead ones go, so this bounds both jobs.
const MAX_STEPS: u64 = 40_000;
/// A taken branch ends a group of fetched instructions, and the parameters may need moves.
const BACK_EDGE_COST: u64 = 1;
/// Shorter loops are simulated faster than they are counted.
const FORECAST_AFTER: u64 = 3;
/// How far definitions before the loop are followed.
const OUTSIDE_DEPTH: u32 = 3;

/// What one iteration is known to do.
#[derive(Default)]
pub struct Iteration {
    /// The blocks that it can reach, each with the arm that it takes if that is decided.
    pub blocks: Vec<(Block, Option<u32>)>,
    /// The results that are constant.
    pub constants: Vec<(Value, u64)>,
}

/// A simulation that reached the loop's end.
pub struct Run {
    pub iterations: Vec<Iteration>,
    /// The machine instructions that the loop executes.
    pub rolled: u64,
    /// Those of them that only count or compute addresses.
    pub overhead: u64,
    /// The instructions left after unrolling.
    pub unrolled: u64,
}

/// Why a simulation gave up, and after how many iterations.
pub enum Stop {
    /// An iteration decided no exit, so there is no end in sight.
    Uncounted,
    Iterations(u64),
    Size(u64),
}

/// `base + offset`, where `base` is a node.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Known {
    base: Option<u32>,
    offset: u64,
    /// Cranelift would compute it once, before the loop.
    invariant: bool,
}

impl Known {
    fn constant(offset: u64) -> Known {
        Known { base: None, offset, invariant: false }
    }

    fn as_constant(self) -> Option<u64> {
        self.base.is_none().then_some(self.offset)
    }
}

#[derive(Default)]
struct Node {
    cost: u32,
    operands: SmallVec<[u32; 4]>,
    needed: bool,
    /// The value from before the loop that the node stands for.
    outside: Option<Value>,
}

struct Simulator<'a> {
    unit: &'a Unit<'a>,
    id: LoopId,
    values: FxHashMap<Value, Known>,
    nodes: Vec<Node>,
    rolled: u64,
    /// What each pure instruction has added to `rolled`.
    charged: FxHashMap<Inst, u64>,
    /// The cost of the nodes that are needed whatever follows.
    certain: u64,
    steps: u64,
}

/// `bound` is an exit that is sure to be taken, if it is reached, after that many back edges.
pub fn simulate(unit: &Unit, id: LoopId, bound: Option<(u64, Edge)>) -> Result<Run, Stop> {
    let (values, nodes, charged) = Default::default();
    let mut simulator =
        Simulator { unit, id, values, nodes, charged, rolled: 0, certain: 0, steps: 0 };
    let mut iterations = Vec::new();
    let (mut entering, back_edge) = (unit.flow.entry(id), unit.flow.back_edge(id));
    loop {
        let done = iterations.len() as u64;
        if done >= unit.options.unroll_max_iterations.into() || simulator.steps > MAX_STEPS {
            return Err(Stop::Iterations(done));
        }
        if simulator.certain > most_allowed(unit.options) {
            return Err(Stop::Size(done));
        }
        if done == FORECAST_AFTER && !unit.options.forced() {
            forecast(unit, id, simulator.certain)?;
        }
        let iteration =
            simulator.iterate(entering, bound.filter(|bound| bound.0 == done).map(|bound| bound.1));
        let continues = iteration.may_take(back_edge);
        let decides_exit = |(edge, _): (Edge, Block)| !iteration.may_take(edge);
        if continues && bound.is_none() && !unit.flow.exits(unit.func, id).any(decides_exit) {
            return Err(Stop::Uncounted);
        }
        iterations.push(iteration);
        if !continues {
            return Ok(Run {
                iterations,
                rolled: simulator.rolled,
                overhead: simulator.overhead(),
                unrolled: simulator.live_cost(),
            });
        }
        simulator.rolled += BACK_EDGE_COST;
        entering = back_edge;
    }
}

/// Stops a long simulation early if scalar evolution knows that it would fail. `certain` is the
/// cost of the first iterations, and later ones are assumed to cost at least half as much.
fn forecast(unit: &Unit, id: LoopId, certain: u64) -> Result<(), Stop> {
    let mut scev = unit.scev();
    let count = scev.loop_count(id).and_then(|count| scev.exprs.as_constant(count.exact()?.0));
    let limit = unit.options.unroll_max_iterations.into();
    match count {
        Some(count) if count >= limit => Err(Stop::Iterations(limit)),
        Some(count) if certain * count > 2 * FORECAST_AFTER * most_allowed(unit.options) => {
            Err(Stop::Size(count + 1))
        }
        _ => Ok(()),
    }
}

impl Iteration {
    fn may_take(&self, edge: Edge) -> bool {
        let step = self.blocks.iter().rev().find(|step| step.0 == edge.from);
        step.is_some_and(|step| step.1.is_none_or(|arm| arm == edge.arm))
    }
}

impl Simulator<'_> {
    fn iterate(&mut self, entering: Edge, last_exit: Option<Edge>) -> Iteration {
        let (func, flow) = (&*self.unit.func, &*self.unit.flow);
        let mut iteration = Iteration::default();
        let body = flow.body(self.id);
        let mut incoming = SmallVec::<[SmallVec<[Edge; 2]>; 8]>::new();
        incoming.resize(body.len(), SmallVec::new());
        incoming[0].push(entering);
        for (index, &block) in body.iter().enumerate() {
            if incoming[index].is_empty() {
                continue;
            }
            self.enter(block, &incoming[index]);
            let branch = terminator(func, block);
            for inst in func.layout.block_insts(block).take_while(|&inst| inst != branch) {
                self.execute(inst, &mut iteration);
            }
            let condition = func.dfg.inst_args(branch).first().map(|&value| self.get(value));
            let arm = condition.and_then(|known| arm_taken(func, branch, known.as_constant()?));
            let arm = arm.or(last_exit.filter(|exit| exit.from == block).map(|exit| exit.arm));
            match arm {
                Some(_) => self.rolled += 1,
                None => self.execute(branch, &mut iteration),
            }
            iteration.blocks.push((block, arm));
            let edges = successors(func, block);
            for (edge, target) in edges.filter(|edge| arm.is_none_or(|arm| arm == edge.0.arm)) {
                let stays = flow.contains(self.id, target);
                if stays && flow.position(target) > flow.position(block) {
                    incoming[flow.position(target) - flow.position(body[0])].push(edge);
                } else if target != body[0] {
                    let args = edge.args(func);
                    let passed: SmallVec<[Known; 4]> =
                        args.iter().filter_map(|arg| Some(self.get(arg.as_value()?))).collect();
                    self.node(0, &passed, true);
                }
            }
        }
        iteration
    }

    /// Binds the parameters of `block`, all at once.
    fn enter(&mut self, block: Block, edges: &[Edge]) {
        let func = &*self.unit.func;
        // The back edge of an inner loop is not among `edges`.
        let inner_header = self.unit.flow.headed_by(block).is_some_and(|id| id != self.id);
        let mut bound = SmallVec::<[(Value, Known); 8]>::new();
        for (index, &param) in func.dfg.block_params(block).iter().enumerate() {
            let inputs = edges.iter().filter_map(|edge| edge.value(func, index));
            let inputs: SmallVec<[Known; 4]> =
                inputs.map(|value| Known { invariant: false, ..self.get(value) }).collect();
            let agree = inputs.len() == edges.len() && inputs.iter().all(|&k| k == inputs[0]);
            let settled = agree && legal("unroll-inner-header", !inner_header);
            bound.push((param, if settled { inputs[0] } else { self.node(0, &inputs, false) }));
        }
        self.values.extend(bound);
    }

    fn execute(&mut self, inst: Inst, iteration: &mut Iteration) {
        let func = &*self.unit.func;
        self.steps += 1;
        let effect = self.unit.effects.of(func, inst);
        let mut args: SmallVec<[Known; 4]> =
            func.dfg.inst_args(inst).iter().map(|&arg| self.get(arg)).collect();
        let invariant = matches!(effect, Effect::Pure) && args.iter().all(|arg| arg.invariant);
        let opcode = func.dfg.insts[inst].opcode();
        let cost = if invariant { 0 } else { self.unit.price(inst).count.ceil() as u32 };
        self.rolled += u64::from(cost);
        if cost != 0 && matches!(effect, Effect::Pure) {
            *self.charged.entry(inst).or_default() += u64::from(cost);
        }
        let results = func.dfg.inst_results(inst);
        if let Some(known) = self.fold(inst, &args).or_else(|| self.load(inst, &args)) {
            let is_int = is_word(func.dfg.value_type(results[0]));
            if let Some(bits) = known.as_constant().filter(|_| opcode != Opcode::Iconst) {
                iteration.constants.push((results[0], bits));
            }
            let known =
                if is_int || known.base.is_some() { known } else { self.node(0, &[], false) };
            self.values.insert(results[0], Known { invariant, ..known });
            return;
        }
        let condition = args.first().and_then(|arg| arg.as_constant());
        let passes = |wanted: Condition| condition.is_some_and(|c| (c != 0) == wanted.1);
        match effect {
            Effect::Load(_) => args[0].offset = 0,
            Effect::Store(_) => args[1].offset = 0,
            Effect::Check if Condition::of_trap(func, inst).is_some_and(passes) => return,
            _ => {}
        }
        let node = self.node(cost, &args, !effect.is_removable());
        for (index, &result) in results.iter().enumerate() {
            let known = if index == 0 { node } else { self.node(0, &[node], false) };
            self.values.insert(result, Known { invariant, ..known });
        }
    }

    /// The one result of `inst`, if it needs no instruction.
    fn fold(&self, inst: Inst, args: &[Known]) -> Option<Known> {
        let func = &*self.unit.func;
        let operand = |value| func.dfg.inst_args(inst).iter().position(|&arg| arg == value);
        if let Some(bits) = evaluate(func, inst, |value| args[operand(value)?].as_constant()) {
            return Some(Known::constant(bits));
        }
        let plus = |known: Known, offset: u64| {
            let ty = func.dfg.value_type(func.dfg.first_result(inst));
            Some(Known { offset: known.offset.wrapping_add(offset) & mask(ty.bits()), ..known })
        };
        let (a, b) = (*args.first()?, *args.get(1)?);
        let data = &func.dfg.insts[inst];
        let scalar = is_word(func.dfg.value_type(func.dfg.inst_args(inst)[0]));
        if let InstructionData::IntCompare { cond, .. } = *data {
            // Order is not decided, since either sum may wrap.
            let equality = legal("unroll-order", matches!(cond, IntCC::Equal | IntCC::NotEqual));
            let holds = (a.offset == b.offset) == (cond == IntCC::Equal);
            return (scalar && equality && a.base == b.base).then(|| Known::constant(holds.into()));
        }
        use Opcode::*;
        match (data.opcode(), a.as_constant(), b.as_constant()) {
            (Select, Some(condition), _) => Some(args[if condition != 0 { 1 } else { 2 }]),
            _ if !scalar => None,
            (Iadd, Some(c), _) => plus(b, c),
            (Iadd, _, Some(c)) => plus(a, c),
            (Isub, _, Some(c)) => plus(a, c.wrapping_neg()),
            (Isub, ..) if a.base == b.base => {
                plus(Known::constant(a.offset), b.offset.wrapping_neg())
            }
            (Imul | Band, Some(0), _) | (Imul | Band, _, Some(0)) => Some(Known::constant(0)),
            (Imul, Some(1), _) | (Bor | Bxor, Some(0), _) => Some(b),
            (Imul, _, Some(1)) | (Bor | Bxor | Ishl | Ushr | Sshr | Rotl | Rotr, _, Some(0)) => {
                Some(a)
            }
            _ => None,
        }
    }

    /// What `inst` loads, if it reads constant data.
    fn load(&self, inst: Inst, args: &[Known]) -> Option<Known> {
        if !is_plain_load(self.unit.func, inst) {
            return None;
        }
        let base = match args[0].base {
            Some(node) => Some(self.nodes[node as usize].outside?),
            None => None,
        };
        data::read(self.unit, inst, base, args[0].offset).map(Known::constant)
    }

    /// A new unknown. Each operand with an offset costs an addition.
    fn node(&mut self, cost: u32, operands: &[Known], needed: bool) -> Known {
        let sums = operands.iter().filter(|k| k.base.is_some() && k.offset != 0 && !k.invariant);
        let cost = cost + sums.count() as u32;
        self.certain += u64::from(if needed { cost } else { 0 });
        let operands = operands.iter().filter_map(|known| known.base).collect();
        self.nodes.push(Node { cost, operands, needed, outside: None });
        Known { base: Some(self.nodes.len() as u32 - 1), offset: 0, invariant: false }
    }

    fn get(&mut self, value: Value) -> Known {
        self.look_up(value, OUTSIDE_DEPTH)
    }

    /// Values of the loop are bound before they are used, so any other comes from before it.
    fn look_up(&mut self, value: Value, depth: u32) -> Known {
        let func = &*self.unit.func;
        let value = func.dfg.resolve_aliases(value);
        if let Some(&known) = self.values.get(&value) {
            return known;
        }
        let inst = defining_inst(func, value).filter(|_| is_word(func.dfg.value_type(value)));
        let folded = inst.and_then(|inst| {
            let args = func.dfg.inst_args(inst);
            let followed = args.is_empty() || (depth > 0 && args.len() <= 2);
            let args = followed.then_some(args)?.iter().map(|&arg| self.look_up(arg, depth - 1));
            let args: SmallVec<[Known; 2]> = args.collect();
            self.fold(inst, &args)
        });
        let known = folded.unwrap_or_else(|| {
            self.nodes.push(Node { outside: Some(value), ..Node::default() });
            Known { base: Some(self.nodes.len() as u32 - 1), offset: 0, invariant: true }
        });
        let known = Known { invariant: true, ..known };
        self.values.insert(value, known);
        known
    }

    /// The rolled cost of the pure instructions that only lead to addresses and to the loop's exits.
    /// A constant index into a stack slot lets it be promoted, so with slots nothing is overhead.
    fn overhead(&self) -> u64 {
        let (unit, func) = (self.unit, &*self.unit.func);
        let mut data = Live::new(unit, self.id);
        Live::leaving(unit, self.id).into_iter().for_each(|leaving| data.add_data(leaving.2));
        for &block in unit.flow.body(self.id) {
            let leaves = successors(func, block).any(|edge| !unit.flow.contains(self.id, edge.1));
            for inst in func.layout.block_insts(block) {
                let args = func.dfg.inst_args(inst);
                let used = match unit.effects.of(func, inst) {
                    Effect::Pure | Effect::Load(_) => &[],
                    Effect::Branch if leaves => &[],
                    Effect::Store(_) => &args[..1],
                    _ => args,
                };
                used.iter().for_each(|&value| data.add_data(value));
            }
        }
        let is_overhead = |inst| !func.dfg.inst_results(inst).iter().any(|&value| data.has(value));
        let overhead =
            self.charged.iter().filter(|entry| is_overhead(*entry.0)).map(|entry| entry.1);
        if func.sized_stack_slots.is_empty() { overhead.sum() } else { 0 }
    }

    fn live_cost(&mut self) -> u64 {
        let mut cost = 0;
        while let Some(node) = self.nodes.pop() {
            if node.needed {
                cost += u64::from(node.cost);
                node.operands
                    .iter()
                    .for_each(|&operand| self.nodes[operand as usize].needed = true);
            }
        }
        cost
    }
}
