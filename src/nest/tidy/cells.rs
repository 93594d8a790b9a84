//! Keeps memory cells in variables across an innermost loop.
//!
//! A cell at one address is loaded before the loop and stored after it. A cell that one iteration
//! stores and the next loads is carried between them. Both need the loop's other accesses to miss
//! the cell, which the guard can see to. [`promotion`](crate::analysis::promotion) has the rest of
//! the argument.

use crate::analysis::poly::Poly;
use crate::analysis::promotion::{Evidence, ExitStore};
use crate::nest::depend::Scope;
use crate::nest::form::kernel::Kernel;
use crate::nest::form::nodes::{Nodes, Op};
use crate::nest::form::tree::{Access, Loop, Stmt, Var, accesses, any, edit_bodies};
use crate::nest::prove::{self, Proof, Trust, require};
use cranelift_codegen::ir::condcodes::IntCC;

/// Which cells to take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cells {
    /// Those that the loop only stores. LLVM leaves such a store beside each sum that it carries.
    StoredOnly,
    All,
}

/// Takes cells out of the kernel's innermost loops.
pub fn promote(nodes: &mut Nodes, scope: &Scope, mut kernel: Kernel, cells: Cells) -> Kernel {
    scope.edit_loops(nodes, &mut kernel.body, &mut |nodes, mut lp, scope, out| {
        let (mut before, mut after, inside) = (Vec::new(), Vec::new(), scope.inside(&lp));
        let mut at = if lp.is_innermost() { 0 } else { usize::MAX };
        while let Some(stmt) = lp.body.get(at) {
            if let Some(cell) = stmt.access().cloned() {
                let early = !any(&lp.body[..at], Stmt::is_pinned);
                let mut taken = may_promote(nodes, &inside, &lp, &cell, early, cells);
                if taken.is_some() {
                    promote_cell(nodes, &mut lp, &cell, &mut before, &mut after);
                } else if cells == Cells::All && early {
                    taken = carry(nodes, &inside, &mut lp, at, &mut before);
                }
                kernel.savings.accesses += u64::from(taken.is_some());
                kernel.assumptions.add(taken.unwrap_or_default());
            }
            at += 1;
        }
        if lp.nonempty || before.is_empty() && after.is_empty() {
            out.extend(before.into_iter().chain([Stmt::Loop(lp)]).chain(after));
        } else {
            let runs = nodes.compare(IntCC::SignedGreaterThan, &lp.count, &Poly::default());
            before.push(Stmt::Loop(Loop { nonempty: true, ..lp }));
            before.append(&mut after);
            out.push(Stmt::If(runs, before, Vec::new()));
        }
    });
    kernel
}

/// Whether the loop loads the cell, whether it stores it, and whether it does so in every iteration.
fn uses(lp: &Loop, cell: &Access) -> (bool, bool, bool) {
    let loads = |stmt: &Stmt| matches!(stmt, Stmt::Load(_, access) if access.same_cell(cell));
    let stores = |stmt: &Stmt| matches!(stmt, Stmt::Store(_, access) if access.same_cell(cell));
    (any(&lp.body, loads), any(&lp.body, stores), lp.body.iter().any(stores))
}

/// `cell` is accessed in every iteration; `early` if before anything that may leave the loop.
fn evidence(lp: &Loop, cell: &Access, early: bool) -> Evidence {
    Evidence {
        private: cell.slot.is_some(),
        exclusive: cell.in_extent,
        readable: cell.in_extent,
        accessed_first: early && (!cell.may_fault() || cell.faults_commute),
        // A store whose fault could be seen is pinned.
        writable: true,
        stored_before_exits: uses(lp, cell).2,
        unobserved: !any(&lp.body, Stmt::is_pinned),
    }
}

fn may_promote(
    nodes: &mut Nodes,
    inside: &Scope,
    lp: &Loop,
    cell: &Access,
    early: bool,
    cells: Cells,
) -> Proof {
    cell.is_invariant(nodes, lp).then_some(())?;
    let (loads, stores, _) = uses(lp, cell);
    let evidence = evidence(lp, cell, early);
    let movable = match evidence.exit_store() {
        _ if !stores => evidence.may_load_first(),
        Some(ExitStore::Always) => true,
        Some(ExitStore::IfChanged) => cell.ty.bits() <= 64 && !cell.ty.is_vector(),
        None => false,
    };
    (movable && !(cells == Cells::StoredOnly && loads)).then_some(())?;
    let all = accesses(&lp.body);
    let others =
        all.iter().filter(|&&(other, writes)| !other.same_cell(cell) && (writes || stores));
    // A loop that stores its running value is not meant to read that back by another address.
    let is_running = !loads && mirror(lp, cell).is_some();
    let alone = others.map(|other| match is_running {
        true => inside.presumed_separate(nodes, cell, other.0),
        false => inside.separate_throughout(nodes, cell, other.0),
    });
    prove::legal("cell-is-alone", alone.collect())
}

fn promote_cell(
    nodes: &mut Nodes,
    lp: &mut Loop,
    cell: &Access,
    before: &mut Vec<Stmt>,
    after: &mut Vec<Stmt>,
) {
    let (loads, stores, _) = uses(lp, cell);
    let exit_store = evidence(lp, cell, true).exit_store();
    let var = mirror(lp, cell).filter(|_| !loads);
    if var.is_some() {
        edit_bodies(&mut lp.body, &mut |body| {
            body.retain(|stmt| !stmt.access().is_some_and(|access| access.same_cell(cell)))
        });
    }
    let var = var.unwrap_or_else(|| keep_in_var(nodes, lp, cell, loads, before));
    if !stores {
        return;
    }
    let last = nodes.get(var, after);
    let store = Stmt::Store(last, cell.clone());
    if exit_store == Some(ExitStore::Always) {
        return after.push(store);
    }
    let first = nodes.def(cell.ty);
    let [old, new] = [first, last].map(|value| match cell.ty.is_int() {
        true => value,
        false => nodes.raw(Op::Bitcast, cell.ty.as_int(), &[value]),
    });
    let changed = nodes.icmp(IntCC::NotEqual, old, new);
    after.extend([Stmt::Load(first, cell.clone()), Stmt::If(changed, vec![store], Vec::new())]);
}

/// A variable that ends each iteration with the value that the cell does.
fn mirror(lp: &Loop, cell: &Access) -> Option<Var> {
    let touches = |stmt: &Stmt| stmt.access().is_some_and(|access| access.same_cell(cell));
    let Stmt::Store(stored, _) = *lp.body.iter().rfind(|stmt| stmt.any(&touches))? else {
        return None;
    };
    let sets = lp.body.iter().rev().map_while(|stmt| {
        if let Stmt::Set(var, value) = *stmt { Some((var, value)) } else { None }
    });
    let sets: Vec<_> = sets.collect();
    let last = |var: Var| sets.iter().find(|set| set.0 == var).map(|set| set.1);
    sets.iter().map(|set| set.0).find(|&var| last(var) == Some(stored))
}

fn keep_in_var(
    nodes: &mut Nodes,
    lp: &mut Loop,
    cell: &Access,
    loads: bool,
    before: &mut Vec<Stmt>,
) -> Var {
    let var = nodes.vars.push(cell.ty);
    if loads {
        let first = nodes.def(cell.ty);
        before.extend([Stmt::Load(first, cell.clone()), Stmt::Set(var, first)]);
    }
    edit_bodies(&mut lp.body, &mut |body| {
        for stmt in body {
            match stmt {
                Stmt::Load(def, access) if access.same_cell(cell) => *stmt = Stmt::Get(*def, var),
                Stmt::Store(value, access) if access.same_cell(cell) => {
                    *stmt = Stmt::Set(var, *value)
                }
                _ => {}
            }
        }
    });
    var
}

/// Carries the value for the load at `at` from the previous iteration's store. That shortens a
/// recurrence, and along an array it spares a vector load the wait for a store that it overlaps.
fn carry(
    nodes: &mut Nodes,
    inside: &Scope,
    lp: &mut Loop,
    at: usize,
    before: &mut Vec<Stmt>,
) -> Proof {
    let Stmt::Load(def, cell) = lp.body[at].clone() else { return None };
    let stride = cell.stride(lp.counter);
    (cell.base.is_none() && !cell.may_fault() && !stride.is_zero() && nodes.is_fixed(&stride))
        .then_some(())?;
    let next = cell.moved(&stride, cell.ty);
    let value = lp.body.iter().find_map(|stmt| match stmt {
        Stmt::Store(value, access) if access.same_cell(&next) => Some(*value),
        _ => None,
    })?;
    let stores = accesses(&lp.body).into_iter().filter(|access| access.1).map(|access| access.0);
    let (feeding, others): (Vec<&Access>, Vec<&Access>) =
        stores.partition(|store| store.same_cell(&next));
    let contiguous =
        stride.as_constant().is_some_and(|by| by.unsigned_abs() == cell.bytes() as u64);
    (feeding.len() == 1 && (contiguous || nodes.depends(value, |node| node == def)))
        .then_some(())?;
    let steps = [&stride + -cell.bytes(), &-&stride + -cell.bytes()];
    let apart = prove::legal(
        "carry-cells-apart",
        require(nodes, steps, &inside.space.unless, Trust::Likely),
    )?;
    let alone =
        others.iter().map(|store| inside.separate_throughout(nodes, &cell, store)).collect();
    let alone = prove::legal("carry-is-alone", alone)?;
    let (var, first) = (nodes.vars.push(cell.ty), nodes.def(cell.ty));
    let start = Access { offset: cell.offset.without(lp.counter.symbol()), ..cell };
    before.extend([Stmt::Load(first, start), Stmt::Set(var, first)]);
    lp.body[at] = Stmt::Get(def, var);
    lp.body.push(Stmt::Set(var, value));
    Some(apart.and(alone))
}
