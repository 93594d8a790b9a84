//! The nest tier: lift a counted nest, choose a schedule, and emit a fresh nest behind one guard.
//!
//! Nothing is edited in place. The nest is lifted into a small tree ([`form`]), which is tidied,
//! reordered, jammed and vectorized by rewriting. Whatever a step cannot prove it leaves to the
//! guard ([`prove`]). The original stays as the fallback, so a run that traps, overlaps or wraps
//! behaves exactly as before; if the guard is always true, the original goes.

mod emit;
mod form;
mod lift;
mod plan;
mod prove;
mod schedule;
mod screen;
mod tidy;
mod vector;
mod warm_up;

use crate::analysis::flow::LoopId;
use crate::facts::Facts;
use crate::options::Options;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use crate::target::Target;
use crate::transform::unit::{Outcome, Unit};
use cranelift_codegen::ir::{Block, Type, Value};
use cranelift_entity::PrimaryMap;
use form::nodes::{NodeId, Nodes};
use form::tree::{Loop, Stmt, Var};
use lift::shape::Shape;
use prove::depend::Sites;
use prove::needs::Clause;
use prove::sample::Sampler;
use rustc_hash::FxHashMap;

reasons! {
    WIDE_POINTERS "narrow-pointers" "the nest tier needs 64-bit pointers";
}

/// The transforms that are choices of the nest tier.
pub const PASSES: &[Pass] = &[
    Pass::Vectorize,
    Pass::Interchange,
    Pass::Distribute,
    Pass::Fuse,
    Pass::Tile,
    Pass::Jam,
    Pass::GuardChecks,
    Pass::GuardMemory,
    Pass::Interrupts,
    Pass::StrengthReduce,
    Pass::PartialUnroll,
    Pass::Reroll,
];

/// Everything about a lifted nest but its statements.
pub struct Nest<'a> {
    options: &'a Options,
    target: &'a Target,
    facts: &'a Facts,
    nodes: Nodes,
    vars: PrimaryMap<Var, Type>,
    /// The block parameter that a variable stands for, to name it in remarks.
    names: FxHashMap<Var, Value>,
    /// The variables that something reads after the loop that sets them.
    read_later: Vec<(Block, Var)>,
    /// Whether accesses that may fault can change places, since no one could tell which did.
    faults_commute: bool,
    /// What the guard must check.
    needs: Vec<Clause>,
    sampler: Sampler,
    sites: Sites,
    /// Counters that stand for any iteration in a dependence test.
    unknowns: Vec<NodeId>,
    /// The decisions so far, each with the header of the loop that it is about.
    notes: Vec<(Pass, Block, Result<Note, Note>)>,
    seed: u32,
}

impl<'a> Nest<'a> {
    fn new(options: &'a Options, target: &'a Target, facts: &'a Facts) -> Self {
        Nest {
            options,
            target,
            facts,
            nodes: Nodes::default(),
            vars: PrimaryMap::new(),
            names: FxHashMap::default(),
            read_later: Vec::new(),
            faults_commute: false,
            needs: Vec::new(),
            sampler: Sampler::default(),
            sites: Sites::default(),
            unknowns: Vec::new(),
            notes: Vec::new(),
            seed: options.force,
        }
    }

    fn reset(&mut self) {
        *self = Nest::new(self.options, self.target, self.facts);
    }

    /// Appends a read of `var`, and returns its result.
    fn get(&mut self, var: Var, out: &mut Vec<Stmt>) -> NodeId {
        let def = self.nodes.def(self.vars[var]);
        out.push(Stmt::Get(def, var));
        def
    }

    fn note(&mut self, pass: Pass, lp: &Loop, result: Result<Note, Note>) {
        self.notes.push((pass, lp.header, result));
    }

    /// A number below `bound` from the `force` option's sequence.
    fn random(&mut self, bound: u32) -> u32 {
        self.seed = self.seed.wrapping_mul(747_796_405).wrapping_add(2_891_336_453);
        (self.seed ^ self.seed >> 15).wrapping_mul(0x2c1b_3c6d).rotate_right(13) % bound
    }
}

/// The first visit, which takes only the nests that the CFG tier's transforms would not improve.
pub fn run_early(unit: &mut Unit, id: LoopId) -> Outcome {
    run(unit, id, true)
}

/// The second visit, after unrolling, peeling and unswitching.
pub fn run_late(unit: &mut Unit, id: LoopId) -> Outcome {
    if unit.is_declined(id) { Outcome::nothing() } else { run(unit, id, false) }
}

fn run(unit: &mut Unit, id: LoopId, early: bool) -> Outcome {
    let mut outcome = Outcome::nothing();
    if unit.flow.body(id).iter().any(|&block| unit.history(block).finished) {
        return outcome;
    }
    let first_pass = PASSES
        .iter()
        .copied()
        .find(|&pass| unit.options.is_enabled(pass))
        .unwrap_or(Pass::Vectorize);
    let is_outer = unit.flow.loops[id].height > 1;
    let pass = if is_outer && unit.options.is_enabled(Pass::Interchange) {
        Pass::Interchange
    } else {
        first_pass
    };
    if unit.target.pointer.bits() != 64 {
        return Outcome::of(pass, Err(WIDE_POINTERS.note()));
    }
    let mut nest = Nest::new(unit.options, unit.target, unit.effects.facts);
    let shape = Shape { func: unit.func, flow: unit.flow, effects: unit.effects };
    let planned = nest.plan(shape, id, early).and_then(|plan| match plan {
        Some(plan) => unit.grow(plan.size).map(|()| Some(plan)),
        None => Ok(None),
    });
    let applied = matches!(planned, Ok(Some(_)));
    match planned {
        Ok(None) => return outcome,
        Ok(Some(mut plan)) => {
            let originals = unit
                .flow
                .body(id)
                .iter()
                .copied()
                .filter(|&block| unit.flow.headed_by(block).is_some());
            let originals: Vec<Block> = originals.collect();
            if plan.warm_up > 0 {
                plan.entry.entry = warm_up::insert(unit, id, plan.warm_up);
            }
            let fresh = emit::emit(unit.func, unit.effects, &mut nest, &plan.body, &plan.entry);
            originals.into_iter().chain(fresh).for_each(|header| unit.mark_finished(header));
        }
        Err(refusal) => {
            unit.decline(id);
            if nest.notes.iter().all(|note| note.2.is_ok()) {
                outcome.push(pass, Err(refusal));
            }
        }
    }
    for (pass, header, result) in nest.notes.into_iter().filter(|note| applied || note.2.is_err()) {
        outcome.push_about(header, pass, result);
    }
    outcome
}
