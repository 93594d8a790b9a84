//! Interchange, and the distribution that makes a nest perfect enough for it.
//!
//! ```text
//! for j { m[j] = 0                    for j { m[j] = 0 }
//!         for i { m[j] += a[i][j] }   for i { for j { m[j] += a[i][j] } }
//!         m[j] /= n }                 for j { m[j] /= n }
//! ```
//!
//! The loop whose steps cross the fewest cache lines is proposed for the innermost place. Going from
//! the inside out, each loop sinks into the perfect band below it as far as that is legal, which
//! sorts a nest of any depth. Sinking past a loop is legal unless a
//! dependence goes forward in the sunk loop and backward in the first one passed that it moves in.

use super::{Context, Draft, Refusal};
use crate::machine::CACHE_LINE;
use crate::mutants::{legal, waived};
use crate::nest::depend::{Graph, LiveOut, Scope, nothing_pinned, sites};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{
    Access, Loop, Stmt, Var, accesses, any, assigned, loops_of, stretches, walk,
};
use crate::nest::form::variables::{is_carried, reduction};
use crate::nest::lower::{Action, Step};
use crate::nest::prove;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::{Block, Inst, Opcode};

reasons! {
    IMPERFECT "imperfect-nest" "the work between the loops cannot be moved to a loop of its own";
    pub TRIANGULAR "triangular" "the inner loop's length depends on the outer counter";
    OUTER_REDUCTION "outer-only-reduction" "{v} changes once in each iteration of the outer loop";
}

/// A loop is offered a place inside another only if it crosses less than this share of its lines.
const FEWER_LINES: f32 = 0.75;
/// How many operations may lie between the length of a row and the count of an unrolled loop over it.
const MAX_COUNT_DEPTH: u32 = 6;

/// The draft with each loop sunk as far as it would like and may go, if any has moved.
pub(super) fn sort_loops(
    nodes: &mut Nodes,
    context: &Context,
    original: &Draft,
    refusals: &mut Vec<Refusal>,
) -> Option<Draft> {
    let live_out = LiveOut::new(&original.kernel.body);
    let mut sorter = Sorter { nodes, context, live_out, isolated: None };
    let mut draft = None::<Draft>;
    for counter in original.counters() {
        let current = draft.as_ref().unwrap_or(original);
        match sorter.try_sink(current, counter) {
            Some(Ok(sunk)) => draft = Some(sunk),
            Some(Err((header, note))) => refusals.push((Pass::Interchange, header, note)),
            None => {}
        }
    }
    draft
}

/// The draft with the loops of `counters`, outer first, split until they hold nothing but the innermost
/// loop that has `load`. Also the counter that the outer one then has.
pub(super) fn alone_in_band(
    nodes: &mut Nodes,
    context: &Context,
    original: &Draft,
    counters: [NodeId; 2],
    load: Inst,
) -> Option<(Draft, NodeId)> {
    let live_out = LiveOut::new(&original.kernel.body);
    let mut sorter = Sorter { nodes, context, live_out, isolated: Some(load) };
    let mut inward = counters.into_iter().rev();
    let draft = inward
        .try_fold(original.clone(), |draft, counter| sorter.try_sink(&draft, counter)?.ok())?;
    let mut outer = None;
    walk(&draft.kernel.body, &mut |stmt| {
        let band = stmt.as_loop().filter(|lp| lp.band().len() == 3 && holds(&lp.body, load));
        outer = band.map(|lp| lp.counter).or(outer);
    });
    Some((draft, outer?))
}

/// Whether a loop in `body` has this instruction's access.
fn holds(body: &[Stmt], load: Inst) -> bool {
    loops_of(body).iter().any(|lp| accesses(&lp.body).iter().any(|access| access.0.inst == load))
}

/// How many cache lines the accesses of `body` cross in one step of the loop with this counter.
/// With `whole_rows`, a step to the row after the one that an inner loop has just read is free.
fn lines(nodes: &Nodes, counter: NodeId, body: &[Stmt], whole_rows: bool) -> f32 {
    let follows_row = |access: &Access| {
        let stride = access.stride(counter);
        let mut sizes = stride.symbols().map(NodeId::of).map(|size| match nodes.plain(size) {
            Some((Opcode::Sextend | Opcode::Uextend, &[narrow])) => narrow,
            _ => size,
        });
        let (Some(size), None) = (sizes.next(), sizes.next()) else { return false };
        let is_size = |symbol| is_made_from(nodes, NodeId::of(symbol), size, MAX_COUNT_DEPTH);
        let reads_row = |lp: &Loop| {
            access.offset.mentions(lp.counter.symbol()) && lp.count.symbols().any(is_size)
        };
        any(body, |stmt| stmt.as_loop().is_some_and(reads_row))
    };
    let row_pointer = |node| {
        any(
            body,
            |stmt| matches!(stmt, Stmt::Load(def, row) if *def == node && row.offset.mentions(counter.symbol())),
        )
    };
    let share = |access: &Access| {
        let jumps = access
            .base
            .is_some_and(|base| nodes.depends(base, |node| node == counter || row_pointer(node)));
        let stride = access.stride(counter).as_constant().filter(|_| !jumps);
        match stride {
            Some(stride) => (stride.unsigned_abs() as f32 / CACHE_LINE).min(1.0),
            None if whole_rows && !jumps && follows_row(access) => 0.0,
            None => 1.0,
        }
    };
    let all = accesses(body);
    let first = |(at, access): &(usize, &(&Access, bool))| {
        all[..*at].iter().all(|other| other.0.distance(access.0).is_none())
    };
    all.iter().enumerate().filter(first).map(|(_, access)| share(access.0)).sum()
}

fn is_made_from(nodes: &Nodes, node: NodeId, part: NodeId, depth: u32) -> bool {
    let inside = |operand| is_made_from(nodes, operand, part, depth - 1);
    node == part || depth > 0 && nodes.operands(node).into_iter().any(inside)
}

struct Sorter<'a> {
    nodes: &'a mut Nodes,
    context: &'a Context<'a>,
    live_out: LiveOut,
    /// If set, the loops around this load are only made ready to sink, and none moves.
    isolated: Option<Inst>,
}

impl Sorter<'_> {
    /// How many loops of `inner`'s band the loop `outer` would like to sink past.
    fn depth_wanted(&self, outer: &Loop, inner: &Loop) -> usize {
        let band = inner.band();
        if self.context.options.forced() {
            return self.context.dice.below(band.len() as u32 + 1) as usize;
        }
        // A loop that moves no address repeats the whole job, which is its caller's business.
        let moves = lines(self.nodes, outer.counter, &inner.body, false) > 0.0;
        let crosses_more = |lp: &&&Loop| {
            let lines = |counter| lines(self.nodes, counter, &inner.body, !lp.is_innermost());
            moves && lines(outer.counter) < FEWER_LINES * lines(lp.counter)
        };
        band.iter().take_while(crosses_more).count()
    }

    fn wants_to_sink(&self, outer: &Loop, body: &[Stmt]) -> bool {
        if let Some(load) = self.isolated {
            return holds(body, load);
        }
        body.iter().any(|stmt| match stmt {
            Stmt::Loop(inner) => {
                self.context.options.forced() || self.depth_wanted(outer, inner) > 0
            }
            Stmt::If(cond, ..) if self.nodes[*cond].fixed => {
                stmt.bodies().any(|arm| self.wants_to_sink(outer, arm))
            }
            _ => false,
        })
    }

    fn then(&mut self, draft: Draft, lp: &Loop, action: Action, assumed: Assumptions) -> Draft {
        draft.then(self.nodes, self.context, Step::new(lp, action, assumed))
    }

    /// `None` if the loop is content where it is.
    fn try_sink(&mut self, draft: &Draft, counter: NodeId) -> Option<Result<Draft, (Block, Note)>> {
        let (lp, scope) = draft.find(self.nodes, self.context, counter)?;
        self.wants_to_sink(lp, &lp.body)
            .then(|| self.sink(draft, lp, &scope).map_err(|note| (lp.header, note)))
    }

    /// Sinks `lp` into at least one of its inner loops.
    fn sink(&mut self, draft: &Draft, lp: &Loop, scope: &Scope) -> Result<Draft, Note> {
        nothing_pinned(&lp.body)?;
        match &lp.body[..] {
            [Stmt::Loop(_)] if self.isolated.is_some() => return Ok(draft.clone()),
            [Stmt::Loop(inner)] => {
                let mut refusal = IMPERFECT.note();
                for depth in (1..=self.depth_wanted(lp, inner)).rev() {
                    match self.may_interchange(scope, &lp.band()[..=depth]) {
                        Ok(assumed) => {
                            return Ok(self.then(
                                draft.clone(),
                                lp,
                                Action::Interchange(depth),
                                assumed,
                            ));
                        }
                        Err(note) => refusal = note,
                    }
                }
                return Err(refusal);
            }
            [Stmt::If(cond, ..)] if self.nodes[*cond].fixed => {
                let arms = [(); 2].map(|()| self.nodes.counter());
                let split =
                    self.then(draft.clone(), lp, Action::Unswitch(arms), Assumptions::default());
                return self.sink_parts(split, &arms);
            }
            _ => self.check_outer_variables(lp)?,
        }
        if !self.context.options.is_enabled(Pass::Distribute) {
            return Err(IMPERFECT.note());
        }
        // Each of these steps leaves less between the loops, so this ends.
        let moved = self.expansion(scope, lp).or_else(|| self.load_to_sink(scope, lp));
        if let Some((action, assumed)) = moved {
            let draft = self.then(draft.clone(), lp, action, assumed);
            let (lp, _) =
                draft.find(self.nodes, self.context, lp.counter).ok_or(IMPERFECT.note())?;
            return self.sink(&draft, lp, scope);
        }
        let parts: Vec<&[Stmt]> = stretches(&lp.body).collect();
        if parts.len() == 1 {
            return Err(IMPERFECT.note());
        }
        let assumed = self.may_distribute(scope, lp, &parts)?;
        let counters: Vec<NodeId> = parts.iter().map(|_| self.nodes.counter()).collect();
        let split = self.then(draft.clone(), lp, Action::Distribute(counters.clone()), assumed);
        self.sink_parts(split, &counters)
    }

    /// Sinks the loops that one was split into. It succeeds if any of them moves.
    fn sink_parts(&mut self, mut draft: Draft, counters: &[NodeId]) -> Result<Draft, Note> {
        let mut refusal = Some(IMPERFECT.note());
        for &counter in counters {
            match self.try_sink(&draft, counter) {
                Some(Ok(sunk)) => (draft, refusal) = (sunk, None),
                Some(Err((_, note))) => refusal = refusal.map(|_| note),
                None => {}
            }
        }
        refusal.map_or(Ok(draft), Err)
    }

    /// Checks that the first loop of `band` may sink past the others.
    fn may_interchange(&mut self, scope: &Scope, band: &[&Loop]) -> Result<Assumptions, Note> {
        let (outer, body) = (band[0], &band[band.len() - 1].body);
        if !legal(
            "interchange-rectangular",
            band[1..].iter().all(|lp| !lp.count.mentions(outer.counter.symbol())),
        ) {
            return Err(TRIANGULAR.note());
        }
        band.iter()
            .try_for_each(|lp| self.live_out.variables_allow(self.nodes, lp, body, false))?;
        let graph = Graph::new(self.nodes, scope, outer, None);
        graph.rule_out(|edge| edge.may_go_back(1..band.len()) && !waived("interchange-direction"))
    }

    /// Refuses a variable that the outer loop alone carries, computed from what the inner one leaves.
    fn check_outer_variables(&self, lp: &Loop) -> Result<(), Note> {
        let inside =
            |var| lp.inner_loops().iter().any(|inner| assigned(&inner.body).contains(&var));
        let from_inner = |node| {
            any(&lp.body, |stmt| matches!(*stmt, Stmt::Get(def, var) if def == node && inside(var)))
        };
        let culprit = lp.body.iter().find_map(|stmt| {
            let var = stmt.assigned().filter(|&var| !inside(var) && is_carried(&lp.body, var))?;
            stmt.uses().iter().any(|&node| self.nodes.depends(node, from_inner)).then_some(var)
        });
        culprit.map_or(Ok(()), |var| Err(self.nodes.blame(&OUTER_REDUCTION, var)))
    }

    fn may_distribute(
        &mut self,
        scope: &Scope,
        lp: &Loop,
        parts: &[&[Stmt]],
    ) -> Result<Assumptions, Note> {
        for var in assigned(&lp.body) {
            let users =
                parts.iter().filter(|part| any(part, |stmt| stmt.var() == Some(var))).count();
            let sums =
                reduction(&lp.body, var).is_some_and(|opcode| self.nodes.commutative(opcode));
            if !legal("distribute-shared-variable", users < 2 || sums) {
                return self
                    .live_out
                    .variables_allow(self.nodes, lp, &lp.body, false)
                    .and(Err(IMPERFECT.note()));
            }
        }
        for (index, later) in parts.iter().enumerate() {
            let passed = |node| {
                parts[..index].iter().copied().flatten().any(|stmt| stmt.def() == Some(node))
            };
            if any(later, |stmt| stmt.uses().iter().any(|&node| self.nodes.depends(node, passed))) {
                return Err(IMPERFECT.note());
            }
        }
        let part_of: Vec<usize> =
            (0..).zip(parts).flat_map(|(index, part)| vec![index; accesses(part).len()]).collect();
        let graph = Graph::new(self.nodes, scope, lp, None);
        graph.rule_out(|edge| {
            part_of[edge.from] > part_of[edge.to] && !waived("distribute-backward")
        })
    }

    /// A load that stands just before an inner loop, if only that loop uses it and it may go inside.
    fn load_to_sink(&mut self, scope: &Scope, lp: &Loop) -> Option<(Action, Assumptions)> {
        let inside = scope.inside(lp);
        (1..lp.body.len()).rev().find_map(|at| {
            let [Stmt::Load(def, cell), inner @ Stmt::Loop(_), rest @ ..] = &lp.body[at - 1..]
            else {
                return None;
            };
            let uses = |stmt: &Stmt| {
                stmt.uses().iter().any(|&node| self.nodes.depends(node, |node| node == *def))
            };
            (!any(rest, uses) && !uses(inner) && !cell.may_fault()).then_some(())?;
            let others = sites(self.nodes, std::slice::from_ref(inner), &inside.space);
            let stores = others.iter().filter(|other| other.writes);
            let kept = stores.map(|store| inside.separate_from(self.nodes, cell, store)).collect();
            Some((Action::SinkLoad(*def), prove::legal("sink-load", kept)?))
        })
    }

    /// A sum that each iteration starts afresh, if it may be kept in the cell where it ends up.
    fn expansion(&mut self, scope: &Scope, lp: &Loop) -> Option<(Action, Assumptions)> {
        assigned(&lp.body).into_iter().find_map(|var| {
            let (between, cell) = self.final_cell(lp, var)?;
            legal("expand-sum-read-later", !self.live_out.contains(lp, var)).then_some(())?;
            let inside = scope.inside(lp);
            let others = sites(self.nodes, between, &inside.space);
            let alone =
                others.iter().map(|other| inside.separate_from(self.nodes, cell, other)).collect();
            Some((Action::Expand(var, cell.clone()), prove::legal("expand-cell-alone", alone)?))
        })
    }

    /// The cell that the variable's last value goes to, and the statements from its start to there.
    fn final_cell<'l>(&self, lp: &'l Loop, var: Var) -> Option<(&'l [Stmt], &'l Access)> {
        let touches = |stmt: &Stmt| stmt.any(&|stmt| stmt.var() == Some(var));
        let (first, last) = (lp.body.iter().position(touches)?, lp.body.iter().rposition(touches)?);
        let (Stmt::Set(..), &Stmt::Get(sum, _)) = (&lp.body[first], &lp.body[last]) else {
            return None;
        };
        let (end, cell) =
            lp.body.iter().enumerate().skip(last).find_map(|(at, stmt)| match stmt {
                Stmt::Store(value, cell)
                    if cell.ty == self.nodes.vars[var]
                        && self.nodes.depends(*value, |node| node == sum) =>
                {
                    Some((at, cell))
                }
                _ => None,
            })?;
        (cell.base.is_none() && cell.offset.mentions(lp.counter.symbol()))
            .then(|| (&lp.body[first..end], cell))
    }
}
