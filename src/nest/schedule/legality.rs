//! When iterations may run in another order.
//!
//! Nothing in them may trap or leave, each variable must be private to an iteration or a reduction,
//! and no two accesses to one byte, one of them a store, may change places.

use crate::mutants::{legal, waived};
use crate::nest::Nest;
use crate::nest::form::nodes::NodeId;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, accesses, any, assigned, walk};
use crate::nest::prove::depend::{Order, Relation};
use crate::report::{Note, reasons};
use cranelift_codegen::ir::{Block, Opcode};
use smallvec::SmallVec;

reasons! {
    MAY_FAULT "may-fault" "an access may fault, and memory after the trap depends on the order",
        hint "state the array's `extent`, mark the access `notrap`, or state `faults-are-fatal`";
    MAY_LEAVE "may-leave" "a check or an exit depends on the data";
    DEPENDENCE "illegal-dependence" "one iteration may touch memory that another stores, and the new order would swap them",
        hint "if the two never overlap, give them different alias regions";
    FLOAT_ORDER "float-order" "the float sum {v} would be added in another order",
        hint "state `reassociate-floats` if the rounding may change";
    PARTIAL_SUM "partial-sum-used" "{v} passes from one iteration to the next, and is more than a sum";
    pub OUTER_REDUCTION "outer-only-reduction" "{v} changes once in each iteration of the outer loop";
    LAST_VALUE "conditional-last-value" "{v} is set only sometimes, and is used after the loop";
    UNEVEN "uneven-inner-loop" "an inner loop's length differs between iterations";
}

/// How neighbouring iterations of a loop run side by side.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lockstep {
    /// So many iterations of an innermost loop, statement by statement.
    Lanes(u32),
    /// Any number of iterations of an outer loop, statement by statement.
    OuterLanes,
    /// Any number of iterations, one after another in each stretch between inner loops.
    Copies,
}

/// Appends the number of each access's stretch, counting on from `next`.
fn number_stretches(body: &[Stmt], next: &mut usize, numbers: &mut Vec<usize>) {
    for stretch in body.chunk_by(|a, b| !a.has_loop() && !b.has_loop()) {
        *next += 1;
        match stretch {
            [stmt] if stmt.has_loop() => {
                stmt.bodies().for_each(|inner| number_stretches(inner, next, numbers));
            }
            _ => numbers.extend(accesses(stretch).iter().map(|_| *next)),
        }
    }
}

/// Whether `body` may read `var` before it has set it, and whether it is sure to set it.
fn exposure(body: &[Stmt], var: Var) -> (bool, bool) {
    let (mut exposed, mut set) = (false, false);
    for stmt in body {
        let (reads, sets) = match stmt {
            Stmt::Set(written, _) => (false, *written == var),
            Stmt::Loop(lp) => (exposure(&lp.body, var).0, lp.nonempty && exposure(&lp.body, var).1),
            Stmt::If(_, then, otherwise) => {
                let (then, otherwise) = (exposure(then, var), exposure(otherwise, var));
                (then.0 || otherwise.0, then.1 && otherwise.1)
            }
            _ => (stmt.var() == Some(var), false),
        };
        exposed |= reads && !set;
        set |= sets;
    }
    (exposed, set)
}

/// Whether one iteration of `body` passes `var` to the next.
pub fn is_carried(body: &[Stmt], var: Var) -> bool {
    exposure(body, var).0
}

/// The one kind of update that `body` applies to `var`, if it does nothing else with it.
pub fn reduction(body: &[Stmt], var: Var) -> Option<Opcode> {
    let (mut kind, mut pure) = (None, true);
    walk(body, &mut |stmt| match *stmt {
        Stmt::Reduce(reduced, opcode, _) if reduced == var => {
            pure &= legal("order-mixed-updates", *kind.get_or_insert(opcode) == opcode)
        }
        _ => pure &= stmt.var() != Some(var),
    });
    kind.filter(|_| pure)
}

/// The variables that may be read after a loop that sets them, each with that loop's header.
pub fn read_later(body: &[Stmt]) -> Vec<(Block, Var)> {
    fn visit(body: &[Stmt], is_live: &dyn Fn(Var) -> bool, found: &mut Vec<(Block, Var)>) {
        for (at, stmt) in body.iter().enumerate() {
            let rest = &body[at + 1..];
            let overwritten =
                |var| rest.iter().any(|stmt| matches!(*stmt, Stmt::Set(set, _) if set == var));
            let after = |var| is_carried(rest, var) || !overwritten(var) && is_live(var);
            if let Stmt::Loop(lp) = stmt {
                found.extend(
                    assigned(&lp.body)
                        .into_iter()
                        .filter(|&var| after(var))
                        .map(|var| (lp.header, var)),
                );
                visit(&lp.body, &|var| is_carried(&lp.body, var) || after(var), found);
            } else {
                stmt.bodies().for_each(|arm| visit(arm, &after, found));
            }
        }
    }
    let mut found = Vec::new();
    visit(body, &|_| false, &mut found);
    found
}

impl Nest<'_> {
    /// Whether the statement must keep its place among the stores and among its kind.
    pub fn is_pinned(&self, stmt: &Stmt) -> bool {
        stmt.may_leave() && !(self.faults_commute && stmt.access().is_some())
    }

    pub fn nothing_pinned(&self, body: &[Stmt]) -> Result<(), Note> {
        let mut refusal = None;
        walk(body, &mut |stmt| {
            if self.is_pinned(stmt) && !waived("order-pinned") {
                refusal.get_or_insert(
                    stmt.access().map_or(MAY_LEAVE.note(), |access| MAY_FAULT.at(access.inst)),
                );
            }
        });
        refusal.map_or(Ok(()), Err)
    }

    /// Names the parameter that a variable stands for.
    pub fn blame(&self, reason: &'static crate::report::Reason, var: Var) -> Note {
        self.names.get(&var).map_or(reason.note(), |&value| reason.about(value))
    }

    /// Checks that no variable orders the iterations of `lp`, were this its body.
    pub fn variables_allow(&self, lp: &Loop, body: &[Stmt]) -> Result<(), Note> {
        self.allowed_but_for(lp, body, |_| false)
    }

    /// The same for vector lanes, where a value may also pass to the next iteration.
    pub fn variables_allow_lanes(&self, lp: &Loop, body: &[Stmt]) -> Result<(), Note> {
        self.allowed_but_for(lp, body, |var| {
            lp.is_innermost() && self.handed_on(body, var).is_some()
        })
    }

    /// What each iteration leaves in `var` for the next, if that comes from no earlier iteration.
    pub fn handed_on(&self, body: &[Stmt], var: Var) -> Option<NodeId> {
        let mut uses = body.iter().filter(|stmt| stmt.any(&|stmt| stmt.var() == Some(var)));
        let (Stmt::Get(..), &Stmt::Set(_, value), None) = (uses.next()?, uses.next()?, uses.next())
        else {
            return None;
        };
        let read = |node| any(body, |stmt| matches!(stmt, Stmt::Get(def, _) if *def == node));
        (!self.nodes.depends(value, read)).then_some(value)
    }

    fn allowed_but_for(
        &self,
        lp: &Loop,
        body: &[Stmt],
        excused: impl Fn(Var) -> bool,
    ) -> Result<(), Note> {
        assigned(body).into_iter().filter(|&var| !excused(var)).try_for_each(|var| {
            let refusal = match (exposure(body, var), reduction(body, var)) {
                (_, Some(opcode)) if self.commutative(opcode) => return Ok(()),
                (_, Some(_)) => &FLOAT_ORDER,
                ((true, _), _) if !waived("order-carried-variable") => &PARTIAL_SUM,
                ((_, false), _)
                    if !legal("order-last-value", !self.read_later.contains(&(lp.header, var))) =>
                {
                    &LAST_VALUE
                }
                _ => return Ok(()),
            };
            Err(self.blame(refusal, var))
        })
    }

    /// Checks that no access of `first` depends on one of `second` in iterations so related.
    pub fn no_dependence(
        &mut self,
        first: &[Stmt],
        second: &[Stmt],
        relation: &[(NodeId, Order)],
    ) -> Result<(), Note> {
        let second = accesses(second);
        for (a, writes) in accesses(first) {
            let mut conflicting = second.iter().filter(|other| writes || other.1);
            if let Some((b, _)) =
                conflicting.find(|(b, _)| !self.independent(a.site, b.site, relation))
            {
                return Err(DEPENDENCE.at(b.inst));
            }
        }
        Ok(())
    }

    /// Checks that neighbouring iterations of `lp` may run side by side, through its inner loops.
    /// `outer` relates the loops around it.
    pub fn lockstep_allowed(
        &mut self,
        lp: &Loop,
        outer: &Relation,
        lockstep: Lockstep,
    ) -> Result<(), Note> {
        let reach = match lockstep {
            Lockstep::Lanes(lanes) => {
                self.variables_allow_lanes(lp, &lp.body).map(|()| Some(i64::from(lanes) - 1))?
            }
            _ => self.variables_allow(lp, &lp.body).map(|()| None)?,
        };
        let defs =
            |node: NodeId| node == lp.counter || any(&lp.body, |stmt| stmt.def() == Some(node));
        let uneven = |stmt: &Stmt| {
            stmt.has_loop() && stmt.uses().iter().any(|&node| self.nodes.depends(node, defs))
        };
        if !legal("lockstep-even-loops", !any(&lp.body, uneven)) {
            return Err(UNEVEN.note());
        }
        let all = accesses(&lp.body);
        let mut stretches = Vec::new();
        if lockstep == Lockstep::Copies {
            number_stretches(&lp.body, &mut 0, &mut stretches);
        }
        let mut relation = outer.clone();
        relation.push((lp.counter, Order::Later(reach)));
        for (place, &(early, early_writes)) in all.iter().enumerate() {
            let loops = &self.sites.all[early.site as usize].space.loops;
            let own = loops.iter().position(|around| around.0 == lp.counter);
            // Copies of a jammed loop around this one put each access before every other.
            let mut around = loops[..own.unwrap_or(0)].iter();
            let under_jam = around.any(|around| outer.iter().all(|order| order.0 != around.0))
                && !waived("lockstep-copies-precede");
            for (other, &(late, late_writes)) in all.iter().enumerate() {
                let written_first = match lockstep {
                    // The sites know nothing of a loop over tiles, or over a pivot's two sides.
                    _ if own.is_none() => true,
                    Lockstep::Copies => {
                        !legal("jam-earlier-stretch", stretches[other] >= stretches[place])
                    }
                    _ => other <= place || under_jam,
                };
                if (early_writes || late_writes)
                    && !self.keeps_order(early, late, written_first, relation.clone())
                {
                    return Err(DEPENDENCE.at(late.inst));
                }
            }
        }
        Ok(())
    }

    /// Whether `late`, in a later lane, still runs after every instance of `early` that it depends
    /// on. It runs first in an earlier iteration of an inner loop, or if it is `written_first`.
    fn keeps_order(
        &mut self,
        early: &Access,
        late: &Access,
        written_first: bool,
        mut relation: Relation,
    ) -> bool {
        let loops = [early, late].map(|access| &self.sites.all[access.site as usize].space.loops);
        let common =
            loops[0].iter().zip(loops[1]).take_while(|(a, b)| a.0 == b.0).map(|(a, _)| a.0);
        let jammed = relation.last().map(|order| order.0);
        let inner: SmallVec<[NodeId; 4]> =
            common.skip_while(|&counter| Some(counter) != jammed).skip(1).collect();
        if !inner.is_empty() && self.independent(early.site, late.site, &relation) {
            return true;
        }
        for counter in inner {
            relation.push((counter, Order::Earlier));
            if !legal(
                "lockstep-inner-direction",
                self.independent(early.site, late.site, &relation),
            ) {
                return false;
            }
            relation.last_mut().expect("it was just pushed").1 = Order::Same;
        }
        !written_first
            || legal("lockstep-backward", self.independent(early.site, late.site, &relation))
    }
}
