//! Forwards values through variables and memory along straight-line code.
//!
//! This is what makes copies of a body share their work: after a loop is jammed, a cell that each
//! copy updates is loaded once and stored once, and an element that two copies read is read once.

use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::nodes::NodeId;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Stmt, Var, accesses, any, assigned};
use rustc_hash::FxHashMap;

/// Deeper values stay in their variable or cell, to bound the recursion over expressions.
const MAX_DEPTH: u32 = 128;
/// How many statements back to look for the same cell.
const WINDOW: usize = 96;

/// How far forwarding goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Through {
    Variables,
    Memory,
    /// Also joins the updates of a reduction, so that they form a tree and not a chain.
    Reductions,
}

impl Nest<'_> {
    pub fn forward(&mut self, body: &mut Vec<Stmt>, through: Through) {
        self.forward_in(body, through, &mut Rewrite::default(), FxHashMap::default());
    }

    fn forward_in(
        &mut self,
        body: &mut Vec<Stmt>,
        through: Through,
        rewrite: &mut Rewrite,
        mut held: FxHashMap<Var, NodeId>,
    ) {
        let memory = through >= Through::Memory;
        for mut stmt in std::mem::take(body) {
            rewrite.shallow(&mut self.nodes, &mut stmt);
            match &mut stmt {
                Stmt::Get(def, var) => {
                    if let Some(&value) =
                        held.get(var).filter(|&&value| self.nodes[value].depth < MAX_DEPTH)
                    {
                        rewrite.nodes.insert(*def, value);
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
                    if let Some(at) = last_use(body, *var)
                        .filter(|_| through == Through::Reductions && self.commutative(*opcode))
                        && let Stmt::Reduce(_, earlier, first) = body[at]
                        && earlier == *opcode
                        && self.nodes[first].depth < MAX_DEPTH
                    {
                        body.remove(at);
                        *value = self.nodes.binary(
                            crate::nest::tidy::reductions::joining(*opcode),
                            first,
                            *value,
                        );
                    }
                }
                Stmt::Load(def, access) if memory => {
                    if let Some(value) = self.contents(body, access) {
                        rewrite.nodes.insert(*def, value);
                        continue;
                    }
                }
                Stmt::Store(value, access) if memory => {
                    let restores = |earlier: &Stmt| matches!(earlier, Stmt::Load(def, cell) if def == value && cell.same_cell(access));
                    if body.last().is_some_and(restores) && !access.may_fault() {
                        continue;
                    }
                    self.drop_overwritten(body, access);
                }
                Stmt::If(cond, then, otherwise) if self.nodes.constant(*cond).is_some() => {
                    let arm = if self.nodes.constant(*cond) == Some(0) { otherwise } else { then };
                    self.forward_in(arm, through, rewrite, held.clone());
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
                    stmt.bodies_mut()
                        .for_each(|inner| self.forward_in(inner, through, rewrite, inside.clone()));
                    held = after;
                }
                _ => {}
            }
            body.push(stmt);
        }
    }

    /// The value that the cell holds after `body`, if a statement of it says so.
    fn contents(&mut self, body: &[Stmt], cell: &Access) -> Option<NodeId> {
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
        let kept = legal("forward-past-loop", !opaque)
            && self.nodes[value].depth < MAX_DEPTH
            && self.attempt(|nest| {
                since.iter().all(|&(other, writes)| {
                    !writes || legal("forward-past-store", nest.separate(cell, other, None))
                })
            });
        kept.then_some(value)
    }

    /// Removes the last store to the cell, if nothing can see it before the next.
    fn drop_overwritten(&mut self, body: &mut Vec<Stmt>, cell: &Access) {
        let stores = |stmt: &Stmt| matches!(stmt, Stmt::Store(_, access) if access.same_cell(cell));
        let Some(at) =
            body.iter().rev().take(WINDOW).position(stores).map(|back| body.len() - 1 - back)
        else {
            return;
        };
        let leaves = body[at..].iter().any(|stmt| stmt.any(&Stmt::may_leave) || stmt.has_loop());
        let since = accesses(&body[at + 1..]);
        let unseen = legal("forward-dead-store-before-exit", !leaves)
            && self.attempt(|nest| {
                since.iter().all(|&(other, writes)| {
                    writes || legal("forward-dead-store-read", nest.separate(cell, other, None))
                })
            });
        drop(since);
        if unseen {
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
