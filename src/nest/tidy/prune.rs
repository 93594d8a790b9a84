//! Dead statement elimination.

use crate::nest::form::nodes::Nodes;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Stmt, Var, edit_bodies, walk};
use rustc_hash::FxHashSet;

/// Removes the statements that nothing observable depends on, but for those that set `kept`.
pub fn prune(nodes: &Nodes, body: &mut Vec<Stmt>, kept: &[Var]) {
    let mut all = Vec::new();
    walk(body, &mut |stmt| all.push(stmt));
    let (mut used, mut vars) =
        (NodeSet::default(), kept.iter().copied().collect::<FxHashSet<Var>>());
    let is_live = |stmt: &Stmt, used: &NodeSet, vars: &FxHashSet<Var>| {
        stmt.any(&|stmt| {
            matches!(stmt, Stmt::Store(..))
                || stmt.may_leave()
                || stmt.def().is_some_and(|def| used.contains(def))
                || stmt.assigned().is_some_and(|var| vars.contains(&var))
        })
    };
    // Uses follow definitions, so only a newly live variable calls for another sweep.
    let mut known_vars = usize::MAX;
    while std::mem::replace(&mut known_vars, vars.len()) != vars.len() {
        all.reverse();
        all.retain(|stmt| {
            let live = is_live(stmt, &used, &vars);
            if live {
                stmt.uses().into_iter().for_each(|node| nodes.reach(node, &mut used));
                vars.extend(stmt.var());
            }
            !live
        });
        all.reverse();
    }
    edit_bodies(body, &mut |body| body.retain(|stmt| is_live(stmt, &used, &vars)));
}
