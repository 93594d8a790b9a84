//! If-conversion: runs both arms of a branch and selects between their results.
//!
//! A load may run where the original would skip it only if it is inside an extent, or the same
//! iteration touches its cell anyway. Any other stays conditional, under a branch of its own, and so
//! does a store.

use super::forward::{Through, forward};
use super::prune::prune;
use super::reductions::find_reductions;
use crate::mutants::legal;
use crate::nest::depend::{LiveOut, Scope};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::lanes::is_lane_type;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Access, Loop, Stmt, Var, any, assigned};
use crate::nest::form::variables::is_carried;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::Opcode;

reasons! {
    pub CONDITIONAL_LOAD "conditional-load" "a load runs only sometimes, and might fault if it always ran",
        hint Extents;
    CONDITIONAL_WORK "conditional-loop" "an inner loop, a check or an exit runs only sometimes";
}

/// `body` with no branch on anything but fixed conditions, single accesses aside.
pub fn flatten(
    nodes: &mut Nodes,
    scope: &Scope,
    body: &[Stmt],
) -> Result<(Vec<Stmt>, Assumptions), Note> {
    if !any(body, |stmt| matches!(stmt, Stmt::If(..))) {
        return Ok((body.to_vec(), Assumptions::default()));
    }
    let (mut flat, kept) = (Vec::new(), assigned(body));
    flatten_into(nodes, body, None, &[], &mut flat)?;
    let assumed = forward(nodes, scope, &mut flat, Through::Memory);
    prune(nodes, &mut flat, &kept);
    find_reductions(nodes, &mut flat, &kept);
    Ok((flat, assumed))
}

/// Removes from the `flat` body of `lp` the variables that only joined the arms of its branches.
pub fn drop_joins(nodes: &Nodes, live_out: &LiveOut, lp: &Loop, flat: &mut Vec<Stmt>) {
    if any(&lp.body, |stmt| matches!(stmt, Stmt::If(..))) {
        let mut kept = assigned(flat);
        kept.retain(|var| is_carried(flat, *var) || live_out.contains(lp, *var));
        prune(nodes, flat, &kept);
    }
}

/// `touched` lists cells that the iteration accesses whichever way its branches go.
fn flatten_into(
    nodes: &mut Nodes,
    body: &[Stmt],
    when: Option<NodeId>,
    touched: &[&Access],
    out: &mut Vec<Stmt>,
) -> Result<(), Note> {
    let mut touched = touched.to_vec();
    if when.is_none() {
        let sure = body.iter().take_while(|stmt| !stmt.any(&Stmt::is_pinned));
        touched.extend(sure.filter_map(Stmt::access));
    }
    for stmt in body {
        match (stmt, when) {
            (Stmt::If(cond, then, otherwise), _) if !nodes[*cond].fixed && !stmt.has_loop() => {
                both_arms(nodes, *cond, [then, otherwise], when, &touched, out)?;
            }
            (Stmt::If(..) | Stmt::Loop(_), _) if when.is_none() || !stmt.has_loop() => {
                let mut copy = stmt.clone();
                for inner in copy.bodies_mut() {
                    flatten_into(nodes, &std::mem::take(inner), when, &touched, inner)?;
                }
                out.push(copy);
            }
            (_, None) | (Stmt::Get(..) | Stmt::Set(..), _) => out.push(stmt.clone()),
            (&Stmt::Load(def, ref access), Some(when)) => {
                let safe = access.in_extent || touched.iter().any(|cell| cell.same_cell(access));
                if legal("flatten-load-is-safe", safe) {
                    out.push(stmt.clone());
                    continue;
                }
                if stmt.is_pinned() || access.base.is_some() || !is_lane_type(access.ty) {
                    return Err(CONDITIONAL_LOAD.at(access.inst));
                }
                let (var, loaded) = (nodes.vars.push(access.ty), nodes.def(access.ty));
                let load = vec![Stmt::Load(loaded, access.clone()), Stmt::Set(var, loaded)];
                let zero = Stmt::Set(var, nodes.zero(access.ty));
                out.extend([zero, Stmt::If(when, load, Vec::new()), Stmt::Get(def, var)]);
            }
            (Stmt::Store(..), Some(when)) => {
                out.push(Stmt::If(when, vec![stmt.clone()], Vec::new()))
            }
            (&Stmt::Reduce(var, opcode, value), Some(when)) if !nodes.has_identity(value) => {
                let old = nodes.get(var, out);
                let new = nodes.binary(opcode, old, value);
                out.push(Stmt::Set(var, nodes.select(when, new, old)));
            }
            (&Stmt::Reduce(var, opcode, value), Some(when)) => {
                let identity = nodes.identity(opcode, nodes.vars[var]);
                out.push(Stmt::Reduce(var, opcode, nodes.select(when, value, identity)));
            }
            (Stmt::Exit(cond, leave, args), Some(when)) => {
                out.push(Stmt::Exit(nodes.binary(Opcode::Band, *cond, when), *leave, args.clone()));
            }
            (&Stmt::Trap(cond, code, inst), Some(when)) => {
                out.push(Stmt::Trap(nodes.binary(Opcode::Band, cond, when), code, inst));
            }
            _ => return Err(CONDITIONAL_WORK.note()),
        }
    }
    Ok(())
}

fn both_arms(
    nodes: &mut Nodes,
    cond: NodeId,
    arms: [&Vec<Stmt>; 2],
    when: Option<NodeId>,
    touched: &[&Access],
    out: &mut Vec<Stmt>,
) -> Result<(), Note> {
    let mut touched = touched.to_vec();
    if when.is_none() && !arms.iter().any(|arm| any(arm, Stmt::is_pinned)) {
        let in_second = |access: &&Access| {
            arms[1].iter().filter_map(Stmt::access).any(|other| other.same_cell(access))
        };
        touched.extend(arms[0].iter().filter_map(Stmt::access).filter(in_second));
    }
    let mut arms = arms.map(Vec::clone);
    let mut stores = Vec::new();
    while let Some(store) = common_last_store(nodes, &mut arms) {
        stores.push(store);
    }
    let is_set = |var: &Var| {
        arms.iter().any(|arm| any(arm, |stmt| matches!(stmt, Stmt::Set(set, _) if set == var)))
    };
    let mut vars = assigned(&arms.concat());
    vars.retain(|var| is_set(var));
    let before: Vec<NodeId> = vars.iter().map(|&var| nodes.get(var, out)).collect();
    let mut results = Vec::new();
    for (arm, cond) in arms.iter().zip([cond, nodes.not(cond)]) {
        out.extend(vars.iter().zip(&before).map(|(&var, &value)| Stmt::Set(var, value)));
        let when = when.map_or(cond, |outer| nodes.binary(Opcode::Band, outer, cond));
        flatten_into(nodes, arm, Some(when), &touched, out)?;
        results.push(vars.iter().map(|&var| nodes.get(var, out)).collect::<Vec<_>>());
    }
    for (index, &var) in vars.iter().enumerate() {
        out.push(Stmt::Set(var, nodes.select(cond, results[0][index], results[1][index])));
    }
    for (var, cell) in stores.into_iter().rev() {
        let value = nodes.get(var, out);
        flatten_into(nodes, &[Stmt::Store(value, cell)], when, &touched, out)?;
    }
    Ok(())
}

/// If both arms end by storing to one cell, has them leave the value in a variable instead.
fn common_last_store(nodes: &mut Nodes, arms: &mut [Vec<Stmt>; 2]) -> Option<(Var, Access)> {
    let last = |arm: &[Stmt]| {
        arm.iter()
            .rposition(|stmt| !matches!(stmt, Stmt::Set(..) | Stmt::Reduce(..) | Stmt::Get(..)))
    };
    let places = [last(&arms[0])?, last(&arms[1])?];
    let (Stmt::Store(first, cell), Stmt::Store(second, other)) =
        (arms[0][places[0]].clone(), arms[1][places[1]].clone())
    else {
        return None;
    };
    let promises = |access: &Access| (access.flags, access.in_extent, access.confine);
    (legal("flatten-same-cell", cell.same_cell(&other))
        && legal("flatten-same-flags", promises(&cell) == promises(&other)))
    .then_some(())?;
    let var = nodes.vars.push(cell.ty);
    (arms[0][places[0]], arms[1][places[1]]) = (Stmt::Set(var, first), Stmt::Set(var, second));
    Some((var, cell))
}
