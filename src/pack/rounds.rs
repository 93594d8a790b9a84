//! Packs a whole loop that has one usual path, one or several iterations in each round.
//!
//! ```text
//! if the tests that never change pass {
//!     while the other tests pass { a packed round; leave if the original would }
//! }
//! the original loop, from where the packed one stopped
//! ```
//!
//! Every branch off the path is a test, and so are the exits between the iterations of a round. So
//! the loop needs no count, and the original runs the last iterations, the traps and the refuelling.

use super::emit::{Emitter, before_calls};
use super::graph::{Id, Op};
use super::lift::{Lifted, Lifter};
use super::plan::Plan;
use super::seeds::Results;
use crate::analysis::alias::Aliases;
use crate::analysis::flow::LoopId;
use crate::analysis::survey::is_cold;
use crate::ir::edges::{Edge, as_args, successors};
use crate::ir::effects::Effect;
use crate::ir::{block_after, block_before, terminator};
use crate::mutants::legal;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::{Inst, InstBuilder, Opcode, Value};

/// The usual path from a loop's header round to it again.
#[derive(Clone)]
pub struct Path {
    edges: Vec<Edge>,
    /// The index of the edge whose sibling leaves the loop when the iteration's work is done.
    last_test: Option<usize>,
}

impl Path {
    pub fn find(unit: &Unit, id: LoopId) -> Option<Path> {
        let (func, flow) = (&*unit.func, &*unit.flow);
        let header = flow.loops[id].header;
        (flow.loops[id].height == 1 && func.dfg.num_block_params(header) > 0).then_some(())?;
        let (mut path, mut block) = (Path { edges: Vec::new(), last_test: None }, header);
        while path.edges.is_empty() || block != header {
            let opcode = func.dfg.insts[terminator(func, block)].opcode();
            let mut usual = successors(func, block).filter(|edge| {
                flow.contains(id, edge.1) && !is_cold(func, unit.effects.facts, edge.1)
            });
            let (Opcode::Jump | Opcode::Brif, Some((edge, next)), None) =
                (opcode, usual.next(), usual.next())
            else {
                return None;
            };
            let is_idle =
                |inst| matches!(unit.effects.of(func, inst), Effect::Pure | Effect::Branch);
            if opcode == Opcode::Brif {
                let leaves = !flow.contains(id, edge.sibling().target(func));
                path.last_test = leaves.then_some(path.edges.len());
            } else if !legal("pack-exit-last", func.layout.block_insts(block).all(is_idle)) {
                path.last_test = None;
            }
            path.edges.push(edge);
            block = next;
        }
        Some(path)
    }

    pub fn insts<'a>(&'a self, unit: &'a Unit) -> impl Iterator<Item = Inst> + 'a {
        self.edges.iter().flat_map(|edge| unit.func.layout.block_insts(edge.from))
    }

    /// Lifts a round of this many iterations.
    pub fn lift(
        &self,
        unit: &Unit,
        aliases: &Aliases,
        id: LoopId,
        iterations: usize,
    ) -> Option<(Lifted, Results)> {
        let func = &*unit.func;
        let mut lifter = Lifter::new(unit, aliases, id);
        let values = |lifter: &mut Lifter, values: &[Value]| -> Vec<Id> {
            values.iter().map(|&value| lifter.value(value)).collect()
        };
        let params = values(&mut lifter, func.dfg.block_params(unit.flow.loops[id].header));
        let mut results = Results { params, ..Results::default() };
        for left in (0..iterations).rev() {
            for (index, &edge) in self.edges.iter().enumerate() {
                let branch = terminator(func, edge.from);
                let mut insts = func.layout.block_insts(edge.from).filter(|&inst| inst != branch);
                insts.try_for_each(|inst| lifter.push(inst))?;
                match *func.dfg.inst_args(branch) {
                    [condition] if left == 0 && self.last_test == Some(index) => {
                        results.outputs = values(&mut lifter, &edge.sibling().values(func)?);
                        results.outputs.push(lifter.value(condition));
                        lifter.lifted.work.branch();
                    }
                    [condition] => lifter.assume(condition, edge.arm == 0)?,
                    _ => {}
                }
                results.next = values(&mut lifter, &edge.values(func)?);
                for (&param, &arg) in
                    func.dfg.block_params(edge.target(func)).iter().zip(&results.next)
                {
                    lifter.bind(param, arg);
                }
            }
        }
        Some((lifter.lifted, results))
    }

    /// Puts the packed loop in front of the original.
    pub fn apply(&self, unit: &mut Unit, id: LoopId, mut plan: Plan) {
        let (header, entry) = (unit.flow.loops[id].header, unit.flow.entry(id));
        let starts = entry.values(unit.func).expect("a preheader ends in a jump");
        let outer = before_calls(unit, unit.flow.loops[id].parent);
        // Under fuel, a loop that leaves early has not paid for the tests of the rest of its body.
        let leaves_early =
            unit.flow.exits(unit.func, id).count() > usize::from(self.last_test.is_some());
        let hoists = !(unit.is_metered() && leaves_early);
        let [before, refused, fast, stopped] = [(); 4].map(|()| block_before(unit.func, header));
        entry.set(unit.func, before, &[]);
        let params = plan.packed.results.params.clone();
        let mut emitter = Emitter::new(unit, &mut plan, before, outer);

        let steady = emitter.plan.lifted.graph.ids();
        let is_steady = |&id: &Id| matches!(emitter.plan.lifted.graph[id].op, Op::Steady(..));
        emitter.all(steady.filter(is_steady).collect::<Vec<_>>());
        let fixed = emitter.values.clone();
        emitter.values.extend(params.iter().copied().zip(starts.iter().copied()));
        emitter.test(|test| hoists && test.once, refused);
        emitter.values = fixed;
        let scalars: Vec<usize> = emitter.plan.packed.scalar_params().collect();
        let mut args: Vec<Value> = scalars.iter().map(|&at| starts[at]).collect();
        let mut nodes: Vec<Id> = scalars.iter().map(|&at| params[at]).collect();
        let carried =
            emitter.plan.packed.carried.iter().map(|pack| (pack.vector, pack.params.clone()));
        let carried: Vec<_> = carried.collect();
        for (node, lanes) in &carried {
            let ty = emitter.plan.lifted.graph[*node].ty;
            let first = emitter.at().ins().splat(ty, starts[lanes[0]]);
            let insert =
                |vector, (&at, lane)| emitter.at().ins().insertlane(vector, starts[at], lane);
            args.push(lanes.iter().zip(0..).skip(1).fold(first, insert));
            nodes.push(*node);
        }
        emitter.at().ins().jump(fast, &as_args(&args));

        emitter.block = fast;
        for node in nodes {
            let param =
                emitter.func.dfg.append_block_param(fast, emitter.plan.lifted.graph[node].ty);
            emitter.values.insert(node, param);
        }
        for (node, lanes) in &carried {
            let vector = emitter.values[node];
            for (&at, lane) in lanes.iter().zip(0..) {
                let value = emitter.at().ins().extractlane(vector, lane);
                emitter.values.insert(params[at], value);
            }
        }
        let current = emitter.all(params);
        emitter.test(|test| !(hoists && test.once), stopped);
        emitter.body();
        let next = as_args(&emitter.all(emitter.plan.packed.next().collect::<Vec<_>>()));
        let mut outputs = emitter.all(emitter.plan.packed.results.outputs.clone());
        match self.last_test.map(|index| self.edges[index]).zip(outputs.pop()) {
            Some((edge, condition)) => {
                let (exit, outputs) = (edge.sibling().target(emitter.func), as_args(&outputs));
                let left = block_after(emitter.func, emitter.block);
                match edge.arm {
                    0 => emitter.at().ins().brif(condition, fast, &next, left, &[]),
                    _ => emitter.at().ins().brif(condition, left, &[], fast, &next),
                };
                emitter.block = left;
                emitter.at().ins().jump(exit, &outputs);
            }
            None => drop(emitter.at().ins().jump(fast, &next)),
        }
        for (block, args) in [(refused, &starts[..]), (stopped, &current[..])] {
            emitter.block = block;
            emitter.at().ins().jump(header, &as_args(args));
        }
        unit.inherit(fast, header);
        unit.mark_finished(fast);
    }
}
