//! Forwards values through variables and memory along straight-line code.
//!
//! This is what makes copies of a body share their work: after a loop is jammed, a cell that each
//! copy updates is loaded once and stored once, and an element that two copies read is read once.

use crate::mutants::legal;
use crate::nest::depend::Scope;
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Stmt, Var, accesses, any, assigned};
use crate::nest::form::variables::joining;
use crate::nest::prove::{self, Proof};
use rustc_hash::FxHashMap;

/// Deeper values stay in their variable or cell, to bound the recursion over expressions.
const MAX_DEPTH: u32 = 128;
/// How many statements back to look for the same cell.
const WINDOW: usize = 96;

/// How far forwarding goes, beyond variables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Through {
    Memory,
    /// Also joins the updates of a reduction, so that they form a tree and not a chain.
    Reductions,
}

/// Forwards through `body`, which stands in `scope`. Returns what that assumed.
pub fn forward(
    nodes: &mut Nodes,
    scope: &Scope,
    body: &mut Vec<Stmt>,
    through: Through,
) -> Assumptions {
    let mut pass =
        Forwarder { nodes, through, rewrite: Rewrite::default(), assumed: Assumptions::default() };
    pass.body(body, Some(scope), FxHashMap::default());
    pass.assumed
}

/// Forwards through variables alone, which assumes nothing.
pub fn forward_variables(nodes: &mut Nodes, body: &mut Vec<Stmt>) {
    let (rewrite, assumed) = Default::default();
    Forwarder { nodes, through: Through::Memory, rewrite, assumed }.body(
        body,
        None,
        FxHashMap::default(),
    );
}

struct Forwarder<'a> {
    nodes: &'a mut Nodes,
    through: Through,
    rewrite: Rewrite,
    assumed: Assumptions,
}

impl Forwarder<'_> {
    /// Memory is left alone if there is no `scope`. `held` gives the variables whose value is known.
    fn body(
        &mut self,
        body: &mut Vec<Stmt>,
        scope: Option<&Scope>,
        mut held: FxHashMap<Var, NodeId>,
    ) {
        for mut stmt in std::mem::take(body) {
            self.rewrite.shallow(self.nodes, &mut stmt);
            match &mut stmt {
                Stmt::Get(def, var) => {
                    if let Some(&value) =
                        held.get(var).filter(|&&value| self.nodes[value].depth < MAX_DEPTH)
                    {
                        self.rewrite.nodes.insert(*def, value);
                        continue;
                    }
                    held.insert(*var, *def);
                }
                Stmt::Set(var, value) => {
                    if held.insert(*var, *value) == Some(*value) {
                        continue;
                    }
                    if let Some(at) =
                        last_use(body, *var).filter(|&at| matches!(body[at], Stmt::Set(..)))
                    {
                        body.remove(at);
                    }
                }
                Stmt::Reduce(var, opcode, value) => {
                    held.remove(var);
                    if let Some(at) = last_use(body, *var).filter(|_| {
                        self.through == Through::Reductions && self.nodes.commutative(*opcode)
                    }) && let Stmt::Reduce(_, earlier, first) = body[at]
                        && earlier == *opcode
                        && self.nodes[first].depth < MAX_DEPTH
                    {
                        body.remove(at);
                        *value = self.nodes.binary(joining(*opcode), first, *value);
                    }
                }
                Stmt::Load(def, access) if let Some(scope) = scope => {
                    if let Some(value) = self.contents(scope, body, access) {
                        self.rewrite.nodes.insert(*def, value);
                        continue;
                    }
                }
                Stmt::Store(value, access) if let Some(scope) = scope => {
                    let restores = |earlier: &Stmt| matches!(earlier, Stmt::Load(def, cell) if def == value && cell.same_cell(access));
                    if body.last().is_some_and(restores) && !access.may_fault() {
                        continue;
                    }
                    self.drop_overwritten(scope, body, access);
                }
                Stmt::Pure(def, callee, args) if scope.is_some() => {
                    let same = |earlier: &&Stmt| matches!(earlier, Stmt::Pure(_, inst, own) if inst == callee && own == args);
                    if let Some(value) =
                        body.iter().rev().take(WINDOW).find(same).and_then(Stmt::def)
                    {
                        self.rewrite.nodes.insert(*def, value);
                        continue;
                    }
                }
                Stmt::If(cond, then, otherwise) if self.nodes.constant(*cond).is_some() => {
                    let arm = if self.nodes.constant(*cond) == Some(0) { otherwise } else { then };
                    self.body(arm, scope, held.clone());
                    assigned(arm).iter().for_each(|var| _ = held.remove(var));
                    body.append(arm);
                    continue;
                }
                Stmt::If(..) | Stmt::Loop(_) => {
                    let mut after = held.clone();
                    assigned(std::slice::from_ref(&stmt))
                        .iter()
                        .for_each(|var| _ = after.remove(var));
                    let inside = if matches!(stmt, Stmt::Loop(_)) { &after } else { &held };
                    let scopes = scope.map(|scope| scope.of_bodies(self.nodes, &stmt));
                    for (index, inner) in stmt.bodies_mut().enumerate() {
                        self.body(
                            inner,
                            scopes.as_ref().map(|scopes| &scopes[index]),
                            inside.clone(),
                        );
                    }
                    held = after;
                }
                _ => {}
            }
            body.push(stmt);
        }
    }

    /// The value that the cell holds after `body`, if a statement of it says so.
    fn contents(&mut self, scope: &Scope, body: &[Stmt], cell: &Access) -> Option<NodeId> {
        let (at, value) =
            body.iter().enumerate().rev().take(WINDOW).find_map(|(at, stmt)| match stmt {
                Stmt::Load(value, access) | Stmt::Store(value, access)
                    if access.same_cell(cell) =>
                {
                    Some((at, *value))
                }
                _ => None,
            })?;
        let since = accesses(&body[at + 1..]);
        let opaque = any(&body[at + 1..], |stmt| matches!(stmt, Stmt::Loop(_) | Stmt::Call(..)));
        (legal("forward-past-loop", !opaque) && self.nodes[value].depth < MAX_DEPTH)
            .then_some(())?;
        let stores = since.iter().filter(|other| other.1);
        let kept: Proof = stores.map(|other| scope.separate(self.nodes, cell, other.0)).collect();
        self.assumed.add(prove::legal("forward-past-store", kept)?);
        Some(value)
    }

    /// Removes the last store to the cell, if nothing can see it before the next.
    fn drop_overwritten(&mut self, scope: &Scope, body: &mut Vec<Stmt>, cell: &Access) {
        let stores = |stmt: &Stmt| matches!(stmt, Stmt::Store(_, access) if access.same_cell(cell));
        let Some(at) =
            body.iter().rev().take(WINDOW).position(stores).map(|back| body.len() - 1 - back)
        else {
            return;
        };
        let leaves = body[at..].iter().any(|stmt| stmt.any(&Stmt::may_leave) || stmt.has_loop());
        if !legal("forward-dead-store-before-exit", !leaves) {
            return;
        }
        let loads = accesses(&body[at + 1..]).into_iter().filter(|other| !other.1);
        let unseen: Proof = loads.map(|other| scope.separate(self.nodes, cell, other.0)).collect();
        if let Some(assumed) = prove::legal("forward-dead-store-read", unseen) {
            self.assumed.add(assumed);
            body.remove(at);
        }
    }
}

/// The last statement of `body` that touches `var`, or that could leave with it.
fn last_use(body: &[Stmt], var: Var) -> Option<usize> {
    let at = body.iter().rposition(|stmt| {
        stmt.any(&|stmt| stmt.var() == Some(var) || matches!(stmt, Stmt::Break))
    })?;
    (body[at].var() == Some(var)).then_some(at)
}
