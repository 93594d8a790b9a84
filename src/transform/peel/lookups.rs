//! Peels one iteration, so that the others reuse what it found in a table of functions.
//!
//! ```text
//! loop:                                         f = table[k]; check f; x = f(x)
//!     f = table[k]; if !f { f = init(k) }  =>   loop:
//!     check the signature of f                      x = f(x)
//!     x = f(x)
//! ```
//!
//! The callee may write anything, so the lookup is not invariant by the usual rules. But a
//! `lazy-init` fact says that it depends on its address alone, and then so do the checks and the
//! `readonly` loads that follow from it. Peeling leaves their traps where they were.

use crate::analysis::flow::LoopId;
use crate::ir::edges::{Edge, as_args, successors};
use crate::ir::effects::Effect;
use crate::ir::{defining_inst, replace_inst, terminator};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::reasons;
use crate::transform::unit::{Outcome, Unit};
use cranelift_codegen::ir::{Block, Inst, InstructionData, Value};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

/// A lookup saves about ten instructions, which a longer loop would not notice.
const MAX_SIZE: usize = 150;

reasons! {
    REUSED "lookup-reused" "peeled an iteration, whose {0} lookups of a function serve the others";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, flow) = (&*unit.func, &*unit.flow);
    // A collector could move what a `readonly` load gave.
    let collects = |inst| func.dfg.user_stack_map_entries(inst).is_some();
    if unit.effects.facts.lazy_inits.is_empty()
        || flow.loops[id].height > 1
        || unit.size(id) > MAX_SIZE
        || flow.insts(func, id).any(collects)
    {
        return Outcome::nothing();
    }
    let (repeated, hits) = find_repeated(unit, id);
    if hits.is_empty() {
        return Outcome::nothing();
    }
    let result = unit.grow(unit.size(id)).map(|()| {
        let (header, copies) = (unit.flow.loops[id].header, unit.clone_loop(id));
        unit.flow.entry(id).retarget(unit.func, copies.block(header));
        copies.edge(unit.flow.back_edge(id)).retarget(unit.func, header);
        let first = |values: &[Value]| -> SmallVec<[Value; 2]> {
            values.iter().map(|&value| copies.value(value)).collect()
        };
        for &hit in &hits {
            let join = hit.target(unit.func);
            let found = first(unit.func.dfg.block_params(join));
            hit.set(unit.func, join, &as_args(&found));
            hit.make_unconditional(unit.func);
        }
        for inst in repeated {
            let results = first(unit.func.dfg.inst_results(inst));
            replace_inst(unit.func, inst, &results);
        }
        REUSED.with(hits.len() as u64, 0)
    });
    Outcome::of(Pass::Peel, result)
}

/// The loads and checks that every iteration repeats to the same effect, and for each lookup among
/// them the edge that it takes if the element is filled in.
fn find_repeated(unit: &Unit, id: LoopId) -> (Vec<Inst>, Vec<Edge>) {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let (latch, mut same) = (flow.back_edge(id).from, FxHashSet::<Value>::default());
    let (mut repeated, mut hits) = (Vec::new(), Vec::new());
    let is_same = |same: &FxHashSet<Value>, values: &[Value]| {
        let is_same = |value: &Value| !flow.defines(func, id, *value) || same.contains(value);
        legal("lookup-invariant", values.iter().all(is_same))
    };
    for &block in flow.body(id).iter().filter(|&&block| flow.dominates(block, latch)) {
        let lookup =
            lookup(unit, block).filter(|&(load, hit)| shows_only_result(unit, id, load, hit));
        for inst in func.layout.block_insts(block) {
            let (effect, is_element) =
                (unit.effects.of(func, inst), lookup.map(|it| it.0) == Some(inst));
            let repeats = match effect {
                Effect::Load(access) => {
                    legal("lookup-readonly", access.flags.readonly() || is_element)
                }
                _ => matches!(effect, Effect::Pure | Effect::Check),
            };
            if repeats && is_same(&same, func.dfg.inst_args(inst)) {
                same.extend(func.dfg.inst_results(inst));
                repeated.extend((!matches!(effect, Effect::Pure)).then_some(inst));
            }
        }
        if let Some((load, hit)) = lookup
            && same.contains(&func.dfg.first_result(load))
            && hit.values(func).is_some_and(|found| is_same(&same, &found))
        {
            same.extend(func.dfg.block_params(hit.target(func)));
            hits.push(hit);
        }
    }
    (repeated, hits)
}

/// Whether the loop sees only the lookup's result, and so cannot tell if the element was filled in.
fn shows_only_result(unit: &Unit, id: LoopId, load: Inst, hit: Edge) -> bool {
    let (func, dfg) = (&*unit.func, &unit.func.dfg);
    let (miss, branch) = (hit.sibling().target(func), terminator(func, hit.from));
    let is_filled = |value| {
        defining_inst(func, value).is_some_and(|inst| {
            func.layout.inst_block(inst) == Some(miss) && dfg.insts[inst].opcode().is_call()
        })
    };
    let filled = Edge::only(miss).values(func).is_some_and(|it| it.iter().copied().all(is_filled));
    let mut element = FxHashSet::from_iter([dfg.first_result(load)]);
    let hidden = unit.flow.insts(func, id).all(|inst| {
        let uses = inst != branch && dfg.inst_values(inst).any(|value| element.contains(&value));
        element.extend(dfg.inst_results(inst).iter().filter(|_| uses));
        !uses || matches!(unit.effects.of(func, inst), Effect::Pure)
    });
    legal("lookup-result-only", filled && hidden)
}

/// If `block` ends by testing an element of a lazy table: its load, and the edge for one that is
/// filled in.
fn lookup(unit: &Unit, block: Block) -> Option<(Inst, Edge)> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let InstructionData::Brif { arg, .. } = func.dfg.insts[terminator(func, block)] else {
        return None;
    };
    let hit = Edge { from: block, arm: 0 };
    let (join, miss) = (hit.target(func), hit.sibling().target(func));
    let is_triangle = flow.has(join)
        && flow.has(miss)
        && flow.headed_by(join).is_none()
        && (flow.preds(join).len(), flow.preds(miss).len()) == (2, 1)
        && successors(func, miss).all(|edge| edge.1 == join);
    let is_idle =
        |&inst: &Inst| matches!(unit.effects.of(func, inst), Effect::Pure | Effect::Branch);
    let mut work = func.layout.block_insts(miss).filter(|inst| !is_idle(inst));
    let only_fills = match (work.next().map(|inst| func.dfg.insts[inst]), work.next()) {
        (Some(InstructionData::Call { func_ref, .. }), None) => {
            unit.effects.facts.lazy_inits.contains(&func_ref)
        }
        _ => false,
    };
    let load = defining_inst(func, arg).filter(|&inst| {
        func.layout.inst_block(inst) == Some(block)
            && matches!(unit.effects.of(func, inst), Effect::Load(_))
    })?;
    (is_triangle && legal("lookup-only-fills", only_fills)).then_some((load, hit))
}
