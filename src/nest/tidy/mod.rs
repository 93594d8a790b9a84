//! Rewrites of the lifted form that keep the order of iterations.

pub mod cells;
pub mod flatten;
pub mod forward;
mod narrow;
mod pivot;
pub mod reductions;
pub mod reroll;

use super::Nest;
use super::form::rewrite::Rewrite;
use super::form::set::NodeSet;
use super::form::tree::{Loop, Stmt, Var, edit_bodies, edit_loops, size, walk};
use crate::analysis::poly::Poly;
use rustc_hash::FxHashSet;

/// An inner loop unrolls fully if it has at most this many iterations and makes no more statements.
const TINY_COUNT: i64 = 5;
const TINY_STATEMENTS: usize = 96;

impl Nest<'_> {
    /// Removes the statements that nothing observable depends on, but for those that set `kept`.
    pub fn prune(&self, body: &mut Vec<Stmt>, kept: &[Var]) {
        let mut all = Vec::new();
        walk(body, &mut |stmt| all.push(stmt));
        let (mut nodes, mut vars) =
            (NodeSet::default(), kept.iter().copied().collect::<FxHashSet<Var>>());
        let is_live = |stmt: &Stmt, nodes: &NodeSet, vars: &FxHashSet<Var>| {
            stmt.any(&|stmt| {
                matches!(stmt, Stmt::Store(..))
                    || stmt.may_leave()
                    || stmt.def().is_some_and(|def| nodes.contains(def))
                    || stmt.assigned().is_some_and(|var| vars.contains(&var))
            })
        };
        // Uses follow definitions, so only a newly live variable calls for another sweep.
        let mut known_vars = usize::MAX;
        while std::mem::replace(&mut known_vars, vars.len()) != vars.len() {
            all.reverse();
            all.retain(|stmt| {
                let live = is_live(stmt, &nodes, &vars);
                if live {
                    stmt.uses().into_iter().for_each(|node| self.nodes.reach(node, &mut nodes));
                    vars.extend(stmt.var());
                }
                !live
            });
            all.reverse();
        }
        edit_bodies(body, &mut |body| body.retain(|stmt| is_live(stmt, &nodes, &vars)));
    }

    /// Unrolls the short loops inside `root`, such as a stencil's window. Returns how many.
    pub fn unroll_tiny_loops(&mut self, root: &mut Loop) -> u64 {
        let mut unrolled = 0;
        edit_loops(&mut root.body, &mut |lp, out| match lp.count.as_constant() {
            Some(count)
                if count <= TINY_COUNT
                    && lp.is_innermost()
                    && count as usize * size(&lp.body) <= TINY_STATEMENTS =>
            {
                unrolled += 1;
                for iteration in 0..count {
                    let mut rewrite =
                        Rewrite::counter(&mut self.nodes, lp.counter, Poly::constant(iteration));
                    out.extend(rewrite.copy_all(&mut self.nodes, &lp.body));
                }
            }
            _ => out.push(Stmt::Loop(lp)),
        });
        unrolled
    }
}
