//! Moves the calls that have no effect out of the loops in which their operands are invariant.

use crate::mutants::legal;
use crate::nest::form::kernel::Kernel;
use crate::nest::form::nodes::Nodes;
use crate::nest::form::tree::{Stmt, any, edit_loops};

/// It runs after promotion, which makes the operands that were loaded invariant.
pub fn hoist_calls(nodes: &Nodes, kernel: &mut Kernel) {
    if !any(&kernel.body, |stmt| matches!(stmt, Stmt::Pure(..))) {
        return;
    }
    edit_loops(&mut kernel.body, &mut |mut lp, out| {
        let mut at = 0;
        while let Some(stmt) = lp.body.get(at).filter(|_| lp.nonempty) {
            let is_invariant = |args: &[_]| args.iter().all(|&arg| lp.is_invariant(nodes, arg));
            if matches!(stmt, Stmt::Pure(_, _, args) if legal("call-invariant", is_invariant(args)))
            {
                out.push(lp.body.remove(at));
                kernel.savings.calls += u64::from(lp.is_innermost());
            } else if stmt.any(&Stmt::is_pinned) {
                // The original may not get to the calls after this.
                break;
            } else {
                at += 1;
            }
        }
        out.push(Stmt::Loop(lp));
    });
}
