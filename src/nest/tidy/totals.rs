//! Merges the partial sums of a loop if only their total is used.
//!
//! ```text
//! for k { a += x[2k]; b += x[2k+1] }  return a + b   =>   for k { a += x[2k]; a += x[2k+1] }  return a + b
//! ```
//!
//! The lanes of a vector sum are such variables, and so are the sums of a loop unrolled by hand.
//! Once merged, the loop can be re-rolled. Any integer reduction serves as the sum.

use crate::mutants::legal;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Stmt, Var, assigned, edit_bodies, walk};
use crate::nest::form::variables::reduction;
use cranelift_codegen::ir::Opcode;
use rustc_hash::FxHashMap;

/// How many totals may have their partial sums in turn. Trying a partner scans the code that follows.
const MAX_PARTNERS: usize = 4;

/// Returns whether it merged any.
pub fn merge_sums(nodes: &Nodes, body: &mut Vec<Stmt>) -> bool {
    let mut reads = FxHashMap::<Var, u32>::default();
    walk(body, &mut |stmt| {
        if let Stmt::Get(_, var) = *stmt {
            *reads.entry(var).or_default() += 1;
        }
    });
    let mut merged = false;
    edit_bodies(body, &mut |body| {
        for at in 0..body.len() {
            let (before, [Stmt::Loop(lp), after @ ..]) = body.split_at_mut(at) else { continue };
            // Each is started afresh before the loop, and read once after it.
            let sums = assigned(&lp.body).into_iter().filter_map(|var| {
                let opcode = reduction(&lp.body, var).filter(|_| nodes.vars[var].is_int())?;
                let touches = |stmt: &&Stmt| stmt.any(&|stmt| stmt.var() == Some(var));
                let Stmt::Get(def, _) = *after.iter().find(touches)? else { return None };
                let fresh = matches!(before.iter().rfind(touches), Some(Stmt::Set(..)));
                legal("totals-read-once", fresh && reads[&var] == 1).then_some((var, opcode, def))
            });
            let mut kept = Vec::<(Var, Opcode, NodeId)>::new();
            for sum @ (var, opcode, def) in sums.collect::<Vec<_>>() {
                let partner = kept.iter().rev().take(MAX_PARTNERS).find(|other| {
                    (other.1, nodes.vars[other.0]) == (opcode, nodes.vars[var])
                        && legal("totals-only", only_total(nodes, after, opcode, [other.2, def]))
                });
                let Some(&(into, ..)) = partner else {
                    kept.push(sum);
                    continue;
                };
                merged = true;
                edit_bodies(&mut lp.body, &mut |body| {
                    for stmt in body {
                        match stmt {
                            Stmt::Reduce(reduced, ..) if *reduced == var => *reduced = into,
                            _ => {}
                        }
                    }
                });
            }
        }
    });
    merged
}

/// Whether `body` uses the two results only as terms of sums that have as many of one as of the other.
fn only_total(nodes: &Nodes, body: &[Stmt], opcode: Opcode, pair: [NodeId; 2]) -> bool {
    let mut excess = FxHashMap::from_iter([(pair[0], Some(1)), (pair[1], Some(-1))]);
    let mut balanced = true;
    walk(body, &mut |stmt| {
        let is_balanced = |node| excess_in(nodes, node, opcode, &mut excess) == Some(0);
        balanced = balanced && stmt.uses().into_iter().all(is_balanced);
    });
    balanced
}

/// How many more terms of the sum are the first result than the second. `None` if some other
/// operation sees them apart.
fn excess_in(
    nodes: &Nodes,
    node: NodeId,
    opcode: Opcode,
    known: &mut FxHashMap<NodeId, Option<i32>>,
) -> Option<i32> {
    if !nodes[node].data {
        return Some(0);
    }
    known.get(&node).copied().unwrap_or_else(|| {
        let sums = nodes.plain(node).is_some_and(|plain| plain.0 == opcode);
        let excess = nodes.operands(node).into_iter().try_fold(0i32, |total, operand| {
            let own = excess_in(nodes, operand, opcode, known).filter(|&own| sums || own == 0)?;
            total.checked_add(own)
        });
        known.insert(node, excess);
        excess
    })
}
