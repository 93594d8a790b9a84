//! Threads every edge past a header that only dispatches on a state.
//!
//! ```text
//! loop: switch state {                       i = 0
//!     0: i = 0; state = 2                    while i < n { body; i += 1 }
//!     1: body; i += 1; state = 2       =>
//!     2: if i < n { state = 1 } else return }
//! ```
//!
//! If each way into the header decides its branch, the header goes, and the loops that the states
//! spelled out appear. Each new path is an old one less the header, so only the header's parameters
//! need repair: every block gets its own, and clean-up removes those that are not needed. States
//! that form a cycle with two entries stay as they are.

use super::snapshot::Snapshot;
use super::thread::{decide, is_bare_test, used_only_below};
use super::unit::{MAX_HEIGHT, MAX_LOOPS, Outcome, Unit};
use crate::analysis::flow::{Flow, LoopId};
use crate::ir::edges::{Edge, as_args, successors};
use crate::ir::{defining_block, map_operands};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::reasons;
use cranelift_codegen::ir::{Block, Function, Value, ValueDef};
use smallvec::SmallVec;

/// The most parameters that the repair may add.
const MAX_PARAMS: usize = 1024;

reasons! {
    DISSOLVED "dispatch-removed" "sent {0} edges past the header, straight to the states that they choose";
    TANGLED "states-irreducible" "without their header, the states would form a cycle with two entries, or too large a nest";
}

type Values = SmallVec<[Value; 8]>;

/// What `edge` gives the header, which it may reach by way of a `funnel` that only jumps on.
fn given(func: &Function, edge: Edge, funnel: Option<Block>) -> Option<Values> {
    let values = edge.values(func)?;
    let Some(funnel) = funnel.filter(|&funnel| edge.target(func) == funnel) else {
        return Some(values);
    };
    let rename = |value| match func.dfg.value_def(value) {
        ValueDef::Param(block, index) if block == funnel => values[index],
        _ => value,
    };
    Some(Edge::only(funnel).values(func)?.into_iter().map(rename).collect())
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, flow) = (&mut *unit.func, &*unit.flow);
    let (header, back_edge) = (flow.loops[id].header, flow.back_edge(id));
    if !is_bare_test(func, flow, header) {
        return Outcome::nothing();
    }
    let params = Values::from_slice(func.dfg.block_params(header));
    // A funnel that passed the header's own parameters would need repair too.
    let funnel = Some(back_edge.from).filter(|&latch| {
        func.layout.block_insts(latch).count() == 1
            && successors(func, latch).count() == 1
            && back_edge.values(func).is_some_and(|all| all.iter().all(|v| !params.contains(v)))
    });
    let back_edges = funnel.map_or(std::slice::from_ref(&back_edge), |funnel| flow.preds(funnel));
    let edges: Vec<Edge> = [flow.entry(id)].iter().chain(back_edges).copied().collect();
    let states: Vec<Block> =
        flow.body(id)[1..].iter().copied().filter(|&b| Some(b) != funnel).collect();
    let is_decided = |&edge: &Edge| {
        let onward = given(func, edge, funnel).and_then(|given| decide(func, edge, &given, header));
        edge.from != header
            && onward.is_some_and(|(onward, _)| {
                ![Some(header), funnel].contains(&Some(onward.target(func)))
            })
    };
    let is_result = |value| defining_block(func, value) == header && !params.contains(&value);
    if states.len() * params.len() > MAX_PARAMS
        || !edges.iter().all(is_decided)
        || !legal("dispatch-values-stay", used_only_below(func, flow, header, &[], is_result))
    {
        return Outcome::nothing();
    }

    let mut snapshot = Snapshot::default();
    snapshot.take(func, flow.blocks());
    for &block in &states {
        let own = params.iter().map(|&param| {
            let ty = func.dfg.value_type(param);
            func.dfg.append_block_param(block, ty)
        });
        let own: Values = own.collect();
        for inst in func.layout.block_insts(block).collect::<Vec<_>>() {
            map_operands(func, inst, |v| {
                params.iter().position(|&p| p == v).map_or(v, |at| own[at])
            });
        }
        for (edge, target) in successors(func, block).collect::<Vec<_>>() {
            if flow.contains(id, target) && target != header && Some(target) != funnel {
                own.iter().for_each(|&value| edge.push(func, value));
            }
        }
    }
    for &edge in &edges {
        let given = given(func, edge, funnel).expect("the edge passes values");
        let (onward, mut args) = decide(func, edge, &given, header).expect("the edge decides");
        let target = onward.target(func);
        args.extend(given.into_iter().filter(|_| flow.contains(id, target)));
        edge.set(func, target, &as_args(&args));
    }
    let mut after = Flow::default();
    after.compute(func, flow.blocks()[0], |block| !flow.has(block));
    let fits = after.loops.len() <= MAX_LOOPS as usize
        && after.loops.values().all(|info| info.height <= MAX_HEIGHT);
    if fits && legal("dispatch-reducible", after.is_reducible()) {
        return Outcome::of(Pass::Thread, Ok(DISSOLVED.with(edges.len() as u64, 0)));
    }
    snapshot.restore(func, flow.blocks());
    Outcome::of(Pass::Thread, Err(TANGLED.note()))
}
