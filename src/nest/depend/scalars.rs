//! What orders the iterations of a loop apart from memory: traps, exits and variables.
//!
//! Nothing may trap or leave, and each variable must be private to an iteration or a reduction.

use crate::mutants::{legal, waived};
use crate::nest::form::nodes::Nodes;
use crate::nest::form::tree::{Loop, Stmt, Var, assigned, walk};
use crate::nest::form::variables::{exposure, reduction};
use crate::report::{Note, reasons};
use cranelift_codegen::ir::Block;

reasons! {
    MAY_FAULT "may-fault" "an access may fault, and memory after the trap depends on the order",
        hint Extents | FatalFaults;
    MAY_LEAVE "may-leave" "a check or an exit depends on the data";
    FLOAT_ORDER "float-order" "the float sum {v} would be added in another order",
        hint Reassociate;
    PARTIAL_SUM "partial-sum-used" "{v} passes from one iteration to the next, and is more than a sum";
    LAST_VALUE "conditional-last-value" "{v} is set only sometimes, and is used after the loop";
}

/// Checks that no statement of `body` must keep its place.
pub fn nothing_pinned(body: &[Stmt]) -> Result<(), Note> {
    let mut refusal = None;
    walk(body, &mut |stmt| {
        if stmt.is_pinned() && !waived("order-pinned") {
            refusal.get_or_insert(
                stmt.access().map_or(MAY_LEAVE.note(), |access| MAY_FAULT.at(access.inst)),
            );
        }
    });
    refusal.map_or(Ok(()), Err)
}

/// The variables of a kernel that may be read after a loop that sets them, by that loop's header.
pub struct LiveOut(Vec<(Block, Var)>);

impl LiveOut {
    pub fn new(body: &[Stmt]) -> LiveOut {
        let mut found = LiveOut(Vec::new());
        found.visit(body, &|_| false);
        found
    }

    fn visit(&mut self, body: &[Stmt], is_live: &dyn Fn(Var) -> bool) {
        for (at, stmt) in body.iter().enumerate() {
            let rest = &body[at + 1..];
            let overwritten =
                |var| rest.iter().any(|stmt| matches!(*stmt, Stmt::Set(set, _) if set == var));
            let after = |var| exposure(rest, var).0 || !overwritten(var) && is_live(var);
            if let Stmt::Loop(lp) = stmt {
                let live = assigned(&lp.body).into_iter().filter(|&var| after(var));
                self.0.extend(live.map(|var| (lp.header, var)));
                self.visit(&lp.body, &|var| exposure(&lp.body, var).0 || after(var));
            } else {
                stmt.bodies().for_each(|arm| self.visit(arm, &after));
            }
        }
    }

    pub fn contains(&self, lp: &Loop, var: Var) -> bool {
        self.0.contains(&(lp.header, var))
    }

    /// Checks that no variable orders the iterations of `lp`, were this its body. In the `lanes` of
    /// an innermost loop, a value may also pass to the next iteration.
    pub fn variables_allow(
        &self,
        nodes: &Nodes,
        lp: &Loop,
        body: &[Stmt],
        lanes: bool,
    ) -> Result<(), Note> {
        let handed = |var| lanes && lp.is_innermost() && nodes.between_lanes(body, var).is_some();
        assigned(body).into_iter().filter(|&var| !handed(var)).try_for_each(|var| {
            let refusal = match (exposure(body, var), reduction(body, var)) {
                (_, Some(opcode)) if nodes.commutative(opcode) => return Ok(()),
                (_, Some(_)) => &FLOAT_ORDER,
                ((true, _), _) if !waived("order-carried-variable") => &PARTIAL_SUM,
                ((_, false), _) if !legal("order-last-value", !self.contains(lp, var)) => {
                    &LAST_VALUE
                }
                _ => return Ok(()),
            };
            Err(nodes.blame(refusal, var))
        })
    }
}
