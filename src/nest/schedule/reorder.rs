//! Interchange, and the distribution that makes a nest perfect enough for it.
//!
//! ```text
//! for j { m[j] = 0                    for j { m[j] = 0 }
//!         for i { m[j] += a[i][j] }   for i { for j { m[j] += a[i][j] } }
//!         m[j] /= n }                 for j { m[j] /= n }
//! ```
//!
//! Each loop costs the cache lines that one of its steps moves through, and the cheapest belongs
//! innermost. Going from the inside out, each loop sinks into the perfect band below it as far as
//! that pays and is legal, which sorts a nest of any depth. Sinking past a loop is legal unless a
//! dependence goes forward in the sunk loop and backward in the first one passed that it moves in.

use super::legality::{OUTER_REDUCTION, is_carried, reduction};
use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::nodes::NodeId;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Loop, Stmt, accesses, any, assigned, edit_bodies};
use crate::nest::prove::depend::{Order, Relation};
use crate::nest::prove::needs::Space;
use crate::nest::tidy::forward::Through;
use crate::pass::Pass;
use crate::report::{Note, reasons};

reasons! {
    INTERCHANGED "interchanged" "the loop now runs inside {0} of the loops that it held";
    DISTRIBUTED "distributed" "the loop was split into {0}, so that a part could be reordered";
    IMPERFECT "imperfect-nest" "the work between the loops cannot be moved to a loop of its own";
    pub TRIANGULAR "triangular" "the inner loop's length depends on the outer counter";
}

pub const CACHE_LINE: f32 = 64.0;
/// A loop sinks past another only if it costs less than this share of it.
const CLEARLY_CHEAPER: f32 = 0.75;
/// A shorter loop is not worth having innermost.
const MIN_INNER_TRIPS: f32 = 8.0;

/// The loop and those perfectly nested in it, outer first.
pub fn band(lp: &Loop) -> Vec<&Loop> {
    std::iter::successors(Some(lp), |lp| {
        if let [Stmt::Loop(inner)] = &lp.body[..] { Some(inner) } else { None }
    })
    .collect()
}

pub fn same_iteration(space: &Space) -> Relation {
    space.loops.iter().map(|lp| (lp.0, Order::Same)).collect()
}

impl Nest<'_> {
    /// The share of a cache line that one step of the loop moves the access by.
    pub fn line_share(&self, access: &Access, counter: NodeId, body: &[Stmt]) -> f32 {
        let feeds = |node| {
            node == counter
                || any(
                    body,
                    |stmt| matches!(stmt, Stmt::Load(def, row) if *def == node && row.offset.mentions(counter.symbol())),
                )
        };
        if access.base.is_some_and(|base| self.nodes.depends(base, feeds)) {
            return 1.0;
        }
        access
            .stride(counter)
            .as_constant()
            .map_or(1.0, |stride| (stride.unsigned_abs() as f32 / CACHE_LINE).min(1.0))
    }

    fn lines(&self, counter: NodeId, body: &[Stmt]) -> f32 {
        let all = accesses(body);
        let distinct = all.iter().enumerate().filter(|(at, access)| {
            all[..*at].iter().all(|other| other.0.distance(access.0).is_none())
        });
        distinct.map(|(_, access)| self.line_share(access.0, counter, body)).sum()
    }

    /// How many loops of `inner`'s band the loop with this counter would like to sink past.
    fn depth_wanted(&mut self, outer: &Loop, inner: &Loop) -> usize {
        let band = band(inner);
        if self.options.forced() {
            return self.random(band.len() as u32 + 1) as usize;
        }
        // A loop that moves no address repeats the whole job, which is its caller's business.
        let own = self.lines(outer.counter, &inner.body);
        let cheaper =
            |lp: &&&Loop| own > 0.0 && own < CLEARLY_CHEAPER * self.lines(lp.counter, &inner.body);
        if outer.trips < MIN_INNER_TRIPS { 0 } else { band.iter().take_while(cheaper).count() }
    }

    fn wants_to_sink(&mut self, outer: &Loop, body: &[Stmt]) -> bool {
        body.iter().any(|stmt| match stmt {
            Stmt::Loop(inner) => self.options.forced() || self.depth_wanted(outer, inner) > 0,
            Stmt::If(cond, ..) if self.nodes[*cond].fixed => {
                stmt.bodies().any(|arm| self.wants_to_sink(outer, arm))
            }
            _ => false,
        })
    }

    pub fn reorder(&mut self, body: &mut Vec<Stmt>) {
        self.edit_in_space(body, &mut Space::default(), &mut |nest, lp, space, out| {
            if nest.wants_to_sink(&lp, &lp.body) {
                let notes = nest.notes.len();
                let (result, needs) = nest.tentatively(|nest| nest.sink(lp.clone(), space));
                match result {
                    Ok(parts) => {
                        nest.needs.extend(needs);
                        return out.extend(parts);
                    }
                    Err(refusal) => {
                        nest.notes.truncate(notes);
                        nest.note(Pass::Interchange, &lp, Err(refusal));
                    }
                }
            }
            out.push(Stmt::Loop(lp));
        });
    }

    /// Sinks `lp` into at least one of its inner loops.
    fn sink(&mut self, mut lp: Loop, space: &Space) -> Result<Vec<Stmt>, Note> {
        self.nothing_pinned(&lp.body)?;
        match &mut lp.body[..] {
            [Stmt::Loop(_)] => return Ok(vec![Stmt::Loop(self.permute(lp, space)?)]),
            [Stmt::If(cond, ..)] if self.nodes[*cond].fixed => {
                let Some(Stmt::If(cond, then, otherwise)) = lp.body.pop() else { unreachable!() };
                let mut arms = Vec::new();
                let mut refusal = Some(IMPERFECT.note());
                for (arm, taken) in [(then, true), (otherwise, false)] {
                    let mut inside = space.clone();
                    inside.unless.extend(self.skipped_if(cond, taken));
                    arms.push(self.sink_part(&lp, &arm, &inside, &mut refusal));
                }
                return refusal
                    .map_or_else(|| Ok(vec![Stmt::If(cond, arms.remove(0), arms.remove(0))]), Err);
            }
            _ => {}
        }
        self.check_outer_variables(&lp)?;
        if !self.options.is_enabled(Pass::Distribute) {
            return Err(IMPERFECT.note());
        }
        self.collect_loop(&mut lp, space);
        // Deeper in a nest, a tile of sums in registers does better than sums in memory.
        if space.loops.is_empty() || self.options.forced() {
            self.expand_sums(&mut lp, space);
        }
        self.sink_loads(&mut lp);
        self.collect_loop(&mut lp, space);
        let parts: Vec<&[Stmt]> = lp.body.chunk_by(|a, b| !a.has_loop() && !b.has_loop()).collect();
        if parts.len() == 1 {
            return if matches!(lp.body[..], [Stmt::Loop(_)]) {
                self.sink(lp, space)
            } else {
                Err(IMPERFECT.note())
            };
        }
        self.distribution_allowed(&lp, &parts, space)?;
        let mut refusal = Some(IMPERFECT.note());
        let out =
            parts.iter().flat_map(|part| self.sink_part(&lp, part, space, &mut refusal)).collect();
        self.note(Pass::Distribute, &lp, Ok(DISTRIBUTED.with(parts.len() as u64, 0)));
        refusal.map_or(Ok(out), Err)
    }

    /// A loop like `lp` around `part`, sunk if it can be. Success clears `refusal`.
    fn sink_part(
        &mut self,
        lp: &Loop,
        part: &[Stmt],
        space: &Space,
        refusal: &mut Option<Note>,
    ) -> Vec<Stmt> {
        let counter = self.nodes.counter();
        let body = Rewrite::counter(&mut self.nodes, lp.counter, counter.poly())
            .copy_all(&mut self.nodes, part);
        let part = Loop { counter, ..lp.with_body(body) };
        if self.wants_to_sink(&part, &part.body) {
            let notes = self.notes.len();
            match self.tentatively(|nest| nest.sink(part.clone(), space)) {
                (Ok(sunk), needs) => {
                    *refusal = None;
                    self.needs.extend(needs);
                    return sunk;
                }
                (Err(note), _) => *refusal = refusal.map(|_| note),
            }
            self.notes.truncate(notes);
        }
        if part.body.is_empty() { Vec::new() } else { vec![Stmt::Loop(part)] }
    }

    /// Refuses a variable that the outer loop alone carries, computed from what the inner one leaves.
    fn check_outer_variables(&self, lp: &Loop) -> Result<(), Note> {
        let inner: Vec<Stmt> = lp.body.iter().filter(|stmt| stmt.has_loop()).cloned().collect();
        let inside = assigned(&inner);
        let from_inner = |node| {
            any(
                &lp.body,
                |stmt| matches!(stmt, Stmt::Get(def, var) if *def == node && inside.contains(var)),
            )
        };
        let culprit = lp.body.iter().find_map(|stmt| {
            let var = stmt
                .assigned()
                .filter(|var| !inside.contains(var) && is_carried(&lp.body, *var))?;
            stmt.uses().iter().any(|&node| self.nodes.depends(node, from_inner)).then_some(var)
        });
        culprit.map_or(Ok(()), |var| Err(self.blame(&OUTER_REDUCTION, var)))
    }

    fn distribution_allowed(
        &mut self,
        lp: &Loop,
        parts: &[&[Stmt]],
        space: &Space,
    ) -> Result<(), Note> {
        let mut relation = same_iteration(space);
        relation.push((lp.counter, Order::Later(None)));
        for var in assigned(&lp.body) {
            let users =
                parts.iter().filter(|part| any(part, |stmt| stmt.var() == Some(var))).count();
            let sums = reduction(&lp.body, var).is_some_and(|opcode| self.commutative(opcode));
            if !legal("distribute-shared-variable", users < 2 || sums) {
                return self.variables_allow(lp, &lp.body).and(Err(IMPERFECT.note()));
            }
        }
        for (index, later) in parts.iter().enumerate() {
            for earlier in &parts[..index] {
                let passed = |node| earlier.iter().any(|stmt| stmt.def() == Some(node));
                if any(later, |stmt| {
                    stmt.uses().iter().any(|&node| self.nodes.depends(node, passed))
                }) {
                    return Err(IMPERFECT.note());
                }
                let allowed = self.no_dependence(later, earlier, &relation);
                if !legal("distribute-backward", allowed.is_ok()) {
                    return allowed;
                }
            }
        }
        Ok(())
    }

    /// Moves a load that stands just before an inner loop into it, where only that loop uses it.
    fn sink_loads(&mut self, lp: &mut Loop) {
        for at in (1..lp.body.len()).rev() {
            let (before, after) = lp.body.split_at(at);
            let (Some(Stmt::Load(def, cell)), [Stmt::Loop(inner), rest @ ..]) =
                (before.last(), after)
            else {
                continue;
            };
            let uses = |stmt: &Stmt| {
                stmt.uses().iter().any(|&node| self.nodes.depends(node, |node| node == *def))
            };
            let movable = !any(rest, uses)
                && !cell.may_fault()
                && self.attempt(|nest| {
                    accesses(&inner.body).iter().all(|&(other, writes)| {
                        !writes
                            || legal("sink-load", nest.separate(cell, other, Some(inner.counter)))
                    })
                });
            if movable {
                let load = lp.body.remove(at - 1);
                let Stmt::Loop(inner) = &mut lp.body[at - 1] else { unreachable!() };
                inner.body.insert(0, load);
            }
        }
    }

    /// Keeps a sum that each iteration starts afresh in the cell where it ends up.
    fn expand_sums(&mut self, lp: &mut Loop, space: &Space) {
        for var in assigned(&lp.body) {
            let touches = |stmt: &Stmt| stmt.any(&|stmt| stmt.var() == Some(var));
            let (Some(first), Some(last)) =
                (lp.body.iter().position(touches), lp.body.iter().rposition(touches))
            else {
                continue;
            };
            let (Stmt::Set(..), &Stmt::Get(sum, _)) = (&lp.body[first], &lp.body[last]) else {
                continue;
            };
            let end = lp.body.iter().enumerate().skip(last).find_map(|(at, stmt)| match stmt {
                Stmt::Store(value, cell)
                    if cell.ty == self.vars[var]
                        && self.nodes.depends(*value, |node| node == sum) =>
                {
                    Some((at, cell.clone()))
                }
                _ => None,
            });
            let Some((end, cell)) = end
                .filter(|end| end.1.base.is_none() && end.1.offset.mentions(lp.counter.symbol()))
            else {
                continue;
            };
            let others: Vec<Access> =
                accesses(&lp.body[first..end]).into_iter().map(|access| access.0.clone()).collect();
            let relation: Relation =
                same_iteration(space).into_iter().chain([(lp.counter, Order::Same)]).collect();
            let alone =
                legal("expand-sum-read-later", !self.read_later.contains(&(lp.header, var)))
                    && self.attempt(|nest| {
                        others.iter().all(|other| {
                            legal(
                                "expand-cell-alone",
                                nest.independent(cell.site, other.site, &relation),
                            )
                        })
                    });
            if !alone {
                continue;
            }
            edit_bodies(&mut lp.body, &mut |body| {
                for stmt in std::mem::take(body) {
                    match stmt {
                        Stmt::Get(def, read) if read == var => {
                            body.push(Stmt::Load(def, cell.clone()))
                        }
                        Stmt::Set(written, value) if written == var => {
                            body.push(Stmt::Store(value, cell.clone()))
                        }
                        Stmt::Reduce(reduced, opcode, value) if reduced == var => {
                            let old = self.nodes.def(cell.ty);
                            let new = self.nodes.binary(opcode, old, value);
                            body.extend([
                                Stmt::Load(old, cell.clone()),
                                Stmt::Store(new, cell.clone()),
                            ]);
                        }
                        other => body.push(other),
                    }
                }
            });
            self.collect_loop(lp, space);
            self.forward(&mut lp.body, Through::Memory);
            let kept = assigned(&lp.body);
            self.prune(&mut lp.body, &kept);
        }
    }

    /// Checks that `outer`, the first loop of `band`, may sink past the next `depth`.
    fn sinking_allowed(&mut self, band: &[&Loop], depth: usize, space: &Space) -> Result<(), Note> {
        let (outer, body) = (band[0], &band[depth].body);
        if !legal(
            "interchange-rectangular",
            band[1..=depth].iter().all(|lp| !lp.count.mentions(outer.counter.symbol())),
        ) {
            return Err(TRIANGULAR.note());
        }
        self.nothing_pinned(body)?;
        band[..=depth].iter().try_for_each(|lp| self.variables_allow(lp, body))?;
        let mut relation = same_iteration(space);
        relation.push((outer.counter, Order::Later(None)));
        for passed in &band[1..=depth] {
            relation.push((passed.counter, Order::Earlier));
            let allowed = self.no_dependence(body, body, &relation);
            if !legal("interchange-direction", allowed.is_ok()) {
                return allowed;
            }
            relation.last_mut().expect("it was just pushed").1 = Order::Same;
        }
        Ok(())
    }

    fn permute(&mut self, mut lp: Loop, space: &Space) -> Result<Loop, Note> {
        self.collect_loop(&mut lp, space);
        let loops = band(&lp);
        let mut refusal = IMPERFECT.note();
        let depth = (1..=self.depth_wanted(&lp, loops[1])).rev().find(|&depth| {
            self.attempt(|nest| {
                nest.sinking_allowed(&loops, depth, space).map_err(|note| refusal = note).is_ok()
            })
        });
        let depth = depth.ok_or(refusal)?;
        let sunk = lp.with_body(loops[depth].body.clone());
        let permuted = loops[1..=depth]
            .iter()
            .rfold(sunk, |inner, outer| outer.with_body(vec![Stmt::Loop(inner)]));
        self.note(Pass::Interchange, &lp, Ok(INTERCHANGED.with(depth as u64, 0)));
        Ok(permuted)
    }
}
