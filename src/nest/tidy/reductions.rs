//! Recognizes reductions, and takes those that add a known amount out of their loops.
//!
//! `x = get v; ...; set v, x + a` becomes `reduce v, add, a` when nothing else uses `x`. A variable
//! that a loop touches only by such statements, all of one commutative kind, does not depend on the
//! order of the iterations.

use super::prune::prune;
use crate::analysis::poly::Poly;
use crate::ir::fold::is_word;
use crate::mutants::legal;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Stmt, Var, any, assigned, edit_bodies, walk};
use crate::nest::form::variables::joining;
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::types::{F32, F64};
use smallvec::SmallVec;

type Steps = SmallVec<[(Opcode, NodeId); 4]>;

pub fn find_reductions(nodes: &mut Nodes, body: &mut Vec<Stmt>, kept: &[Var]) {
    for var in assigned(body) {
        let ty = nodes.vars[var];
        if is_word(ty) || ty == F32 || ty == F64 {
            let mut used = NodeSet::default();
            walk(body, &mut |stmt| {
                if stmt.assigned() != Some(var) {
                    stmt.uses().into_iter().for_each(|node| nodes.reach(node, &mut used));
                }
            });
            convert(nodes, body, var, None, &used);
        }
    }
    prune(nodes, body, kept);
}

/// `current` is the result of a read of `var` that no write has followed.
fn convert(
    nodes: &mut Nodes,
    body: &mut Vec<Stmt>,
    var: Var,
    mut current: Option<NodeId>,
    used: &NodeSet,
) {
    for mut stmt in std::mem::take(body) {
        let writes = stmt.any(&|stmt| stmt.assigned() == Some(var));
        match stmt {
            Stmt::Get(def, read) if read == var => current = Some(def),
            Stmt::Set(written, value) if written == var => {
                let read = current.take().filter(|&read| !used.contains(read));
                if let Some(steps) = read.and_then(|read| steps(nodes, value, read)) {
                    body.extend(
                        steps
                            .into_iter()
                            .map(|(opcode, operand)| Stmt::Reduce(var, opcode, operand)),
                    );
                    continue;
                }
            }
            _ if writes => {
                let inside = current
                    .take()
                    .filter(|_| legal("reduce-stale-read", matches!(stmt, Stmt::If(..))));
                stmt.bodies_mut().for_each(|inner| convert(nodes, inner, var, inside, used));
            }
            _ => {}
        }
        body.push(stmt);
    }
}

/// The updates that take `start` to `value`.
fn steps(nodes: &mut Nodes, value: NodeId, start: NodeId) -> Option<Steps> {
    use Opcode::*;
    if value == start {
        return Some(Steps::new());
    }
    let ty = nodes[value].ty;
    let (opcode, args) =
        nodes.plain(value).map(|(opcode, args)| (opcode, SmallVec::<[_; 3]>::from_slice(args)))?;
    let derived: SmallVec<[bool; 3]> =
        args.iter().map(|&arg| nodes.depends(arg, |node| node == start)).collect();
    let (chain, step) = match (opcode, &derived[..]) {
        // C does narrow arithmetic in `int`.
        (Ireduce, _) => {
            let (inner, &[a, b]) = nodes.plain(args[0])? else { return None };
            let fit = |signed| [a, b].iter().all(|&operand| nodes.fits(operand, ty.bits(), signed));
            let inner = match inner {
                Iadd | Isub | Imul | Band | Bor | Bxor => inner,
                Smin | Smax | Umin | Umax if legal("reduce-narrow-order", fit(true)) => inner,
                Smin | Umin if fit(false) => Umin,
                Smax | Umax if fit(false) => Umax,
                _ => return None,
            };
            let (a, b) = (nodes.resize(a, ty), nodes.resize(b, ty));
            let narrow = nodes.binary(inner, a, b);
            return steps(nodes, narrow, start);
        }
        (Select, [false, true, true]) => {
            return choose_steps(nodes, args[0], [args[1], args[2]], start);
        }
        (Isub, [true, false]) => (args[0], (Iadd, nodes.unary(Ineg, ty, args[1]))),
        (Fsub, [true, false]) => (args[0], (Fsub, args[1])),
        (
            Iadd | Imul | Band | Bor | Bxor | Smin | Smax | Umin | Umax | Fadd | Fmul | Fmin | Fmax,
            &[first, second],
        ) if first != second => (args[usize::from(second)], (opcode, args[usize::from(first)])),
        _ => return None,
    };
    let mut steps = steps(nodes, chain, start)?;
    steps.push(step);
    Some(steps)
}

/// The updates for a choice between two values that both derive from `start`.
fn choose_steps(
    nodes: &mut Nodes,
    cond: NodeId,
    arms: [NodeId; 2],
    start: NodeId,
) -> Option<Steps> {
    // One arm usually extends the other, and looking for that first keeps long chains linear.
    let (mut steps, own) = match (steps(nodes, arms[0], arms[1]), steps(nodes, arms[1], arms[0])) {
        (Some(extra), _) => (steps(nodes, arms[1], start)?, [extra, Steps::new()]),
        (_, Some(extra)) => (steps(nodes, arms[0], start)?, [Steps::new(), extra]),
        _ if nodes[arms[0]].depth.max(nodes[arms[1]].depth) > 16 => return None,
        _ => (Steps::new(), [steps(nodes, arms[0], start)?, steps(nodes, arms[1], start)?]),
    };
    let (opcode, operand) = *own.iter().flatten().next()?;
    let alike = own.iter().all(|arm| {
        arm.iter().all(|step| step.0 == opcode) && (arm.len() < 2 || nodes.commutative(opcode))
    });
    let clean = own.iter().flatten().all(|step| !nodes.depends(step.1, |node| node == start));
    let exact = nodes.has_identity(operand) || own.iter().all(|arm| !arm.is_empty());
    (legal("reduce-mixed-arms", alike) && clean && exact).then_some(())?;
    let identity = nodes.identity(opcode, nodes[operand].ty);
    let [then, otherwise] = own.map(|arm| {
        arm.into_iter()
            .map(|step| step.1)
            .reduce(|a, b| nodes.binary(joining(opcode), a, b))
            .unwrap_or(identity)
    });
    steps.push((opcode, nodes.select(cond, then, otherwise)));
    Some(steps)
}

/// Replaces additions of a known amount in each iteration, such as of fuel, with one product.
pub fn sum_known_amounts(nodes: &mut Nodes, body: &mut Vec<Stmt>) {
    edit_bodies(body, &mut |body| {
        for mut stmt in std::mem::take(body) {
            let whole = std::slice::from_ref(&stmt);
            let vars =
                if stmt.bodies().next().is_some() { assigned(whole) } else { SmallVec::new() };
            let leaves = any(whole, |stmt| matches!(stmt, Stmt::Break));
            for var in vars.into_iter().filter(|_| !leaves) {
                let otherwise = |stmt: &Stmt| {
                    stmt.var() == Some(var) && !matches!(stmt, Stmt::Reduce(_, Opcode::Iadd, _))
                };
                if legal("reduce-sum-is-read", !stmt.any(&otherwise))
                    && let Some(total) = take_known_amount(nodes, &mut stmt, var)
                {
                    body.push(Stmt::Reduce(
                        var,
                        Opcode::Iadd,
                        nodes.affine(nodes.vars[var], total),
                    ));
                }
            }
            body.push(stmt);
        }
    });
}

fn take_known_amount(nodes: &mut Nodes, stmt: &mut Stmt, var: Var) -> Option<Poly> {
    let (times, counter) = match stmt {
        Stmt::Loop(lp) => ([lp.count.clone(), Poly::default()], Some(lp.counter)),
        Stmt::If(cond, ..) if nodes[*cond].fixed => {
            let taken = nodes.symbol(*cond);
            ([taken.clone(), &-&taken + 1], None)
        }
        _ => return None,
    };
    let mut total = None;
    for (body, times) in stmt.bodies_mut().zip(times) {
        body.retain_mut(|stmt| {
            let Stmt::Reduce(reduced, _, value) = stmt else { return true };
            let (data, amount) = nodes.split(*value);
            let known = *reduced == var
                && !amount.is_zero()
                && !amount
                    .symbols()
                    .any(|symbol| nodes.depends(NodeId::of(symbol), |node| Some(node) == counter));
            let sum = amount
                .times(&times)
                .filter(|_| known)
                .map(|product| &product + total.as_ref().unwrap_or(&Poly::default()));
            let Some(sum) = sum.filter(Poly::is_small) else { return true };
            (total, *value) = (Some(sum), data.unwrap_or(*value));
            data.is_some()
        });
    }
    total
}
