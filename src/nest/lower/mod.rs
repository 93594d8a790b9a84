//! The steps of a schedule, and what each does to a kernel. A step cannot refuse.

mod jam;
mod panel;
mod reorder;
mod stagger;
mod strides;

pub use panel::Panel;
pub use reorder::fused;
pub use stagger::Group;
pub use strides::UnitStrides;

use super::depend::Scope;
use super::form::kernel::{Assumptions, Kernel};
use super::form::nodes::{NodeId, Nodes};
use super::form::tree::{Access, Loop, Stmt, Var};
use super::tidy::{Through, forward, prune, share_accesses};
use super::vector::Vector;
use crate::options::Options;
use cranelift_codegen::ir::Block;
use std::rc::Rc;

/// One change to one loop.
#[derive(Clone)]
pub struct Step {
    /// The loop, and the header of the original's that it stands for.
    pub counter: NodeId,
    pub header: Block,
    pub action: Action,
    /// What makes it legal.
    pub assumptions: Assumptions,
}

#[derive(Clone)]
pub enum Action {
    /// Joins the loop to the one just before it.
    Fuse,
    /// Takes the fixed branch that is the loop's whole body outside. Each arm gets a counter.
    Unswitch([NodeId; 2]),
    /// Keeps a variable that each iteration starts afresh in the cell where it ends up.
    Expand(Var, Access),
    /// Moves the load with this result into the inner loop that follows it.
    SinkLoad(NodeId),
    /// Gives each stretch of the body a loop of its own, with these counters.
    Distribute(Vec<NodeId>),
    /// Sinks the loop past this many of those perfectly nested in it.
    Interchange(usize),
    /// Cuts the last two loops of the band into strips of these lengths, and walks the strips outside it.
    Tile([Option<i64>; 2]),
    /// Blocks a band of three for each cache, and copies one operand to the buffer.
    Panel(Panel),
    /// Jams inner loops that start or end at different times.
    Stagger(Rc<Group>),
    /// Adds a version of the loop for strides of one element.
    Version(UnitStrides),
    /// Runs iterations in lanes. A long run makes the call instead, if there is one.
    Vectorize(Rc<Vector>, Option<(Stmt, NodeId)>),
    /// Runs this many iterations side by side through the inner loops.
    Jam(u32),
    /// The same for an innermost loop.
    Unroll(u32),
}

impl Step {
    pub fn new(lp: &Loop, action: Action, assumptions: Assumptions) -> Step {
        Step { counter: lp.counter, header: lp.header, action, assumptions }
    }
}

/// The kernel after `steps`, with the copies that they made sharing their accesses.
pub fn lower(
    nodes: &mut Nodes,
    scope: &Scope,
    options: &Options,
    kernel: Kernel,
    steps: &[Step],
) -> Kernel {
    let kernel = steps.iter().fold(kernel, |kernel, step| apply(nodes, scope, kernel, step));
    let mut kernel = share_accesses(nodes, scope, options, kernel, Through::Reductions);
    prune(nodes, &mut kernel.body, &[]);
    kernel
}

/// The kernel after one step, which applies to every copy of its loop.
pub fn apply(nodes: &mut Nodes, scope: &Scope, mut kernel: Kernel, step: &Step) -> Kernel {
    kernel.assumptions.add(step.assumptions.clone());
    apply_in(nodes, scope, &mut kernel.body, step, &mut kernel.assumptions);
    kernel
}

fn apply_in(
    nodes: &mut Nodes,
    scope: &Scope,
    body: &mut Vec<Stmt>,
    step: &Step,
    assumed: &mut Assumptions,
) {
    let named = |stmt: &Stmt| stmt.as_loop().is_some_and(|lp| lp.counter == step.counter);
    for mut stmt in std::mem::take(body) {
        match stmt {
            Stmt::Loop(lp) if lp.counter == step.counter => {
                assumed.add(replace(nodes, scope, lp, &step.action, body));
                continue;
            }
            // A remainder does too few iterations to be worth the code.
            Stmt::Loop(Loop { is_remainder: true, .. })
                if matches!(step.action, Action::Unroll(_)) => {}
            _ if stmt.any(&named) => {
                for (scope, inner) in scope.of_bodies(nodes, &stmt).iter().zip(stmt.bodies_mut()) {
                    apply_in(nodes, scope, inner, step, assumed);
                }
            }
            _ => {}
        }
        body.push(stmt);
    }
}

/// Appends what `action` makes of the loop. Returns what was assumed in sharing its accesses.
fn replace(
    nodes: &mut Nodes,
    scope: &Scope,
    mut lp: Loop,
    action: &Action,
    out: &mut Vec<Stmt>,
) -> Assumptions {
    match action {
        Action::Fuse => {
            let Some(Stmt::Loop(first)) = out.last_mut() else {
                unreachable!("a fused loop follows another")
            };
            *first = reorder::fused(nodes, first, &lp);
        }
        Action::Unswitch(counters) => out.push(reorder::unswitched(nodes, &lp, *counters)),
        Action::Expand(var, cell) => {
            let assumed = reorder::expand(nodes, scope, &mut lp, *var, cell);
            out.push(Stmt::Loop(lp));
            return assumed;
        }
        Action::SinkLoad(def) => out.push(Stmt::Loop(reorder::with_load_sunk(lp, *def))),
        Action::Distribute(counters) => out.extend(reorder::distributed(nodes, &lp, counters)),
        Action::Interchange(depth) => out.push(Stmt::Loop(reorder::interchanged(&lp, *depth))),
        Action::Tile(strips) => out.extend(reorder::tiled(nodes, &lp, *strips)),
        Action::Panel(panel) => out.extend(panel.statements(nodes, &lp)),
        Action::Stagger(group) => {
            let mut staggered = group.statements(nodes, &lp);
            let assumed = forward(nodes, scope, &mut staggered, Through::Memory);
            out.append(&mut staggered);
            return assumed;
        }
        Action::Version(unit) => out.push(unit.versions(nodes, lp)),
        Action::Vectorize(vector, None) => out.extend_from_slice(&vector.statements),
        Action::Vectorize(vector, Some((call, long))) => {
            out.push(Stmt::If(*long, vec![call.clone()], vector.statements.clone()));
        }
        Action::Jam(copies) | Action::Unroll(copies) => {
            let (mut main, rest) = jam::jam(nodes, &lp, (*copies).into());
            let assumed = forward(nodes, &scope.inside(&main), &mut main.body, Through::Memory);
            out.extend([main].into_iter().chain(rest).map(Stmt::Loop));
            return assumed;
        }
    }
    Assumptions::default()
}
