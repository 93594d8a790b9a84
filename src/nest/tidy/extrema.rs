//! Turns the branches that only take a minimum or a maximum into those operations.
//!
//! ```text
//! if a[i] > m { m = a[i] }   =>   m = smax(m, a[i])
//! ```
//!
//! It then shows as a reduction, which may be carried through any order of the loops, and a scalar
//! copy has no branch to mispredict.

use super::flatten::flatten;
use crate::nest::depend::Scope;
use crate::nest::form::kernel::Kernel;
use crate::nest::form::nodes::{Kind, Nodes, Op};
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Stmt, accesses, any, walk};
use cranelift_codegen::ir::Opcode;

/// Flattens each innermost loop that needs no `select` and no new load for it.
pub fn flatten_extrema(nodes: &mut Nodes, scope: &Scope, mut kernel: Kernel) -> Kernel {
    if !any(&kernel.body, |stmt| may_be_extremum(nodes, stmt)) {
        return kernel;
    }
    let is_branch = |stmt: &Stmt| matches!(stmt, Stmt::If(..));
    scope.edit_loops(nodes, &mut kernel.body, &mut |nodes, mut lp, scope, out| {
        if lp.is_innermost()
            && any(&lp.body, is_branch)
            && !any(&lp.body, |stmt| is_branch(stmt) && !may_be_extremum(nodes, stmt))
            && let Ok((flat, assumed)) = flatten(nodes, &scope.inside(&lp), &lp.body)
            && !any(&flat, is_branch)
            && selects(nodes, &flat) <= selects(nodes, &lp.body)
            && accesses(&flat).len() <= lp.body.iter().filter_map(Stmt::access).count()
        {
            lp.body = flat;
            kernel.assumptions.add(assumed);
        }
        out.push(Stmt::Loop(lp));
    });
    kernel
}

fn may_be_extremum(nodes: &Nodes, stmt: &Stmt) -> bool {
    let Stmt::If(cond, ..) = *stmt else { return false };
    let chooses =
        |stmt: &Stmt| matches!(stmt, Stmt::Load(..) | Stmt::Get(..) | Stmt::Set(..) | Stmt::If(..));
    nodes[cond].data
        && matches!(nodes[cond].kind, Kind::Apply(Op::Icmp(_), _))
        && stmt.bodies().flatten().all(chooses)
}

fn selects(nodes: &Nodes, body: &[Stmt]) -> usize {
    let mut used = NodeSet::default();
    walk(body, &mut |stmt| stmt.uses().iter().for_each(|&node| nodes.reach(node, &mut used)));
    used.iter().filter(|&node| matches!(nodes.plain(node), Some((Opcode::Select, _)))).count()
}
