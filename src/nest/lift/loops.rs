//! One loop: its counters, its count, and the values it leaves behind.
//!
//! A loop whose test is not at the bottom becomes its whole iterations followed by the part up to
//! the test once more, so every lifted loop runs its whole body a known number of times.

use super::exact::Around;
use super::rings::Rings;
use super::values::IMPORT_DEPTH;
use super::{Frame, INNER_EXIT, Lift, Lifter, MAY_WRAP, UNCOUNTED};
use crate::analysis::flow::LoopId;
use crate::analysis::poly::Poly;
use crate::facts::LoopHint;
use crate::ir::edges::Edge;
use crate::ir::fold::is_word;
use crate::ir::terminator;
use crate::mutants::{legal, waived};
use crate::nest::form::nodes::{Args, Kind, MAX_COUNT, NodeId, Op};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Leave, Loop, Stmt, Var, edit_bodies};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{Block, Value};
use smallvec::SmallVec;

/// A search with no bound runs this far in the fast loop, and goes on in the original. A 32-bit
/// index times a small stride does not wrap before then.
const UNBOUNDED_COUNT: i64 = 1 << 27;
/// The iterations expected of a loop whose count is unknown.
const USUAL_TRIPS: f32 = 100.0;

/// How a parameter of the header is represented.
#[derive(Clone, Copy)]
pub(super) enum Param {
    /// As this function of the counter.
    Counted(NodeId),
    Carried(Var),
}

impl Lifter<'_, '_> {
    /// Lifts a loop entered with `starts`. Returns where it ends up, with what arguments.
    pub(super) fn lift_loop(
        &mut self,
        id: LoopId,
        mut starts: Args,
        out: &mut Vec<Stmt>,
    ) -> Lift<(Block, Args)> {
        let (func, header) = (self.shape.func, self.shape.flow.loops[id].header);
        let is_root = id == self.root;
        let test = self.counts.exit(id);
        let uncounted = UNCOUNTED.at(terminator(func, self.shape.flow.back_edge(id).from));
        if test.is_none() && !is_root {
            return Err(uncounted);
        }
        let polled = is_root && self.poll.is_some();
        let deadline = self.poll.as_ref().and_then(|poll| poll.deadline);
        for (index, &param) in func.dfg.block_params(header).iter().enumerate() {
            if is_root && (self.under_way || deadline == Some(index)) {
                starts[index] = self.at_guard(param, starts[index]);
            }
        }
        let counter = self.nodes.counter();
        let counted = self.counters(id, counter, &starts);
        let wrapping = self.wrapping_params(id, counter, &starts, &counted);
        let mut params = SmallVec::<[Param; 8]>::new();
        let mut taken = SmallVec::<[Var; 8]>::new();
        for (param, &start) in func.dfg.block_params(header).iter().zip(&starts) {
            let wraps = wrapping.iter().find(|entry| entry.0 == params.len()).map(|entry| entry.1);
            let counts = counted.iter().find(|entry| entry.0 == *param).map(|entry| entry.1);
            params.push(match counts.or(wraps) {
                Some(node) => Param::Counted(node),
                None => {
                    let start = if polled { self.at_guard(*param, start) } else { start };
                    let var = self.var_for(&[start], &mut taken);
                    self.nodes.names.entry(var).or_insert(*param);
                    out.push(Stmt::Set(var, start));
                    Param::Carried(var)
                }
            });
        }

        params.extend(self.cell_params(id, counter, &mut taken, out));

        let outside = self.scope;
        let at_bottom = test.is_some_and(|test| self.shape.goes_straight_back(id, test.sibling()));
        let early = test.and_then(|test| {
            Some((test, self.ahead(id, self.shape.condition(test.from), &counted)?))
        });
        let count = match early {
            Some((test, cond)) => {
                Some(self.count(test, cond, counter, at_bottom).ok_or(uncounted)?)
            }
            None => test.is_none().then(|| Poly::constant(UNBOUNDED_COUNT)),
        };
        let scope = self.enter(Around::Loop(counter, count));
        let mut body = Vec::new();
        if self.screened.wraps {
            self.rings = Some(Rings::new(scope, counter));
        }
        let mut current = self.read(&params, &mut Rewrite::default(), &mut body);
        self.hold(&mut current);
        let frame = Frame { id, test, last_part: false, at_bottom, tested: None, weight: 0.0 };
        let (mut nexts, frame) = self.walk_in(frame, current, &mut body)?;
        self.check_steps(id, &params[nexts.len()..])?;
        for &(index, now, step) in &wrapping {
            self.wrap_param(now, step, nexts[index]).ok_or(MAY_WRAP.note())?;
        }
        nexts.extend(self.held());
        self.leave(outside);
        let Around::Loop(_, Some(count)) = &self.scopes[scope].around else {
            return Err(uncounted);
        };
        let count = count.clone();
        for (param, &next) in params.iter().zip(&nexts) {
            if let Param::Carried(var) = *param {
                body.push(Stmt::Set(var, next));
            }
        }

        let nonempty = at_bottom || self.nodes.is_fixed(&count);
        let trips = self.expected(id, &count);
        let mut lifted = Loop {
            counter,
            count: count.clone(),
            nonempty,
            body,
            header,
            weight: frame.weight,
            trips,
            scale: 1.0,
            is_remainder: false,
        };
        let mut strip = if is_root && self.polls > 0 { self.strip(&lifted)? } else { None };
        if self.screened.wraps {
            let (done, length) = strip.unwrap_or_else(|| (self.nodes.resumed(0), count.clone()));
            (strip, self.left) = (Some((done, self.until_wrap(length)?)), Some(count.clone()));
        }
        // Counters that start from the guard's parameters have no need to count on.
        let before = strip.as_ref().filter(|_| !self.under_way).map(|strip| strip.0.poly());
        let before = before.unwrap_or_default();
        let mut after = Vec::new();
        let end = strip.as_ref().map_or(count.clone(), |(_, length)| &before + length);
        let mut at_end = Rewrite::counter(&mut self.nodes, counter, end.clone());
        let mut finals = self.read(&params, &mut at_end, &mut after);
        for &(index, ..) in &wrapping {
            let mut at_last = Rewrite::counter(&mut self.nodes, counter, &end + -1);
            finals[index] = at_last.node(&mut self.nodes, nexts[index]);
        }
        let with_cells = finals.clone();
        self.hold(&mut finals);
        if strip.is_some() {
            let more = self.nodes.compare(IntCC::SignedLessThan, &end, &count);
            let done = if self.under_way { Poly::default() } else { end };
            let args = finals.iter().copied().chain([self.nodes.affine(I64, done)]);
            after.push(Stmt::Exit(more, Leave::Again, args.collect()));
        }
        let leaving = match (test, frame.tested) {
            (Some(test), Some(args)) if at_bottom => {
                let carried = params
                    .iter()
                    .zip(nexts.iter().zip(&with_cells))
                    .filter(|(param, _)| matches!(param, Param::Carried(_)));
                let carried: SmallVec<[(NodeId, NodeId); 8]> =
                    carried.map(|(_, (&next, &last))| (next, last)).collect();
                let args =
                    args.iter().map(|&arg| self.last_value(arg, &mut lifted, &carried, &mut after));
                Some((test.target(func), args.collect()))
            }
            _ => None,
        };
        if let Some((done, length)) = strip {
            let nodes = &mut self.nodes;
            let mut shift = Rewrite::counter(nodes, counter, &before + &counter.poly());
            edit_bodies(&mut lifted.body, &mut |body| {
                body.iter_mut().for_each(|stmt| shift.shallow(nodes, stmt));
            });
            (lifted.count, self.resumed) = (length, Some(done));
        }
        out.push(Stmt::Loop(lifted));
        out.append(&mut after);
        match (leaving, test) {
            (Some(leaving), _) => Ok(leaving),
            (None, None) => Ok((header, finals)),
            (None, Some(test)) => {
                let frame = Frame { last_part: true, tested: None, ..frame };
                Ok((test.target(func), self.walk_in(frame, finals, out)?.0))
            }
        }
        .and_then(|(target, args)| {
            let lands = is_root
                || self
                    .frames
                    .last()
                    .is_some_and(|parent| self.shape.flow.contains(parent.id, target));
            if lands { Ok((target, args)) } else { Err(INNER_EXIT.note()) }
        })
    }

    /// Walks the frame's loop from its header.
    fn walk_in(&mut self, frame: Frame, args: Args, out: &mut Vec<Stmt>) -> Lift<(Args, Frame)> {
        let header = self.shape.flow.loops[frame.id].header;
        self.frames.push(frame);
        let args = self.walk(header, args, header, out)?;
        Ok((args, self.frames.pop().expect("it was pushed above")))
    }

    /// Goes past the loop's test, where a bound that had to be loaded gives the count at last.
    pub(super) fn pass_test(&mut self, test: Edge) -> Lift<()> {
        let uncounted = UNCOUNTED.at(terminator(self.shape.func, test.from));
        let (scope, at_bottom) = (self.scope.ok_or(uncounted)?, self.frame().at_bottom);
        let count = match self.scopes[scope].around {
            Around::Loop(_, Some(ref count)) => count.clone(),
            Around::Loop(counter, None) => {
                let cond = self.value(self.shape.condition(test.from))?;
                self.leave(self.scopes[scope].parent);
                let count = self.count(test, cond, counter, at_bottom).ok_or(uncounted)?;
                self.scopes[scope].around = Around::Loop(counter, Some(count.clone()));
                self.leave(Some(scope));
                count
            }
            _ => return Err(uncounted),
        };
        // Only a fixed count is guarded to be at least one.
        self.sure &= legal("hoist-loop-runs", at_bottom || self.nodes.is_fixed(&count));
        Ok(())
    }

    /// What the guard is passed for a parameter of the root, if a poll or some iterations may have
    /// changed it since it was `start`.
    fn at_guard(&mut self, param: Value, start: NodeId) -> NodeId {
        let (ty, nodes) = (self.shape.func.dfg.value_type(param), &mut self.nodes);
        let now = nodes.value(param, ty, None);
        if is_word(ty) && now != start {
            let zero = nodes.zero(ty);
            nodes.sampler.outer_counters.insert(now, (start, zero, 0));
        }
        now
    }

    /// The parameters that are polynomials in `counter`.
    fn counters(
        &mut self,
        id: LoopId,
        counter: NodeId,
        starts: &[NodeId],
    ) -> SmallVec<[(Value, NodeId); 4]> {
        let params = self.shape.func.dfg.block_params(self.shape.flow.loops[id].header);
        let counted = params.iter().zip(starts).filter_map(|(&param, &start)| {
            if self.nodes[start].ty.is_vector() {
                return Some((param, self.vector_counter(id, param, start, counter)?));
            }
            let step = self.counts.step(id, param)?;
            let step = self.expression(step, IMPORT_DEPTH)?;
            let poly = &self.nodes.poly(start)? + &self.nodes.poly(step)?.times(&counter.poly())?;
            poly.is_small().then(|| (param, self.nodes.affine(self.nodes[start].ty, poly)))
        });
        counted.collect()
    }

    /// The index of each parameter of the root that seems to wrap round, with its value until it
    /// does, and its step.
    fn wrapping_params(
        &mut self,
        id: LoopId,
        counter: NodeId,
        starts: &[NodeId],
        counted: &[(Value, NodeId)],
    ) -> SmallVec<[(usize, NodeId, i64); 2]> {
        let params = self.shape.func.dfg.block_params(self.shape.flow.loops[id].header);
        let wraps = self.screened.wraps;
        let others = params
            .iter()
            .enumerate()
            .filter(|&(_, param)| wraps && counted.iter().all(|entry| entry.0 != *param));
        let wrapping = others.filter_map(|(index, &param)| {
            let step = self.shape.ring_step(id, param)?;
            let poly = self.nodes.poly(starts[index])?.plus_scaled(&counter.poly(), step);
            self.wraps_param = true;
            Some((index, self.nodes.affine(self.nodes[starts[index]].ty, poly), step))
        });
        wrapping.collect()
    }

    /// The parameters' values at this point, with the counter substituted by `at`.
    fn read(&mut self, params: &[Param], at: &mut Rewrite, out: &mut Vec<Stmt>) -> Args {
        let values = params.iter().map(|param| match *param {
            Param::Counted(node) => at.node(&mut self.nodes, node),
            Param::Carried(var) => self.get(var, out),
        });
        values.collect()
    }

    /// The number of whole iterations, from the condition of the branch that `test` leaves by.
    fn count(
        &mut self,
        test: Edge,
        cond: NodeId,
        counter: NodeId,
        at_bottom: bool,
    ) -> Option<Poly> {
        let nodes = &mut self.nodes;
        let truth = nodes.truth(cond);
        let stays = if test.arm == 1 { truth } else { nodes.not(truth) };
        let outside = self.scope;
        self.inst = terminator(self.shape.func, test.from);
        let scope = self.enter(Around::Loop(counter, None));
        let linear = self.try_claims(|lifter| lifter.back_edges(stays, counter));
        self.leave(outside);
        // Scalar evolution counts from the loop's first iteration, which a warm-up has passed.
        let from_start = !(self.under_way && outside.is_none());
        let back_edges =
            linear.or_else(|| from_start.then(|| self.evolved_count(test, IMPORT_DEPTH))?)?;
        // The test runs once more than the back edge.
        let tests = &back_edges + i64::from(!waived("count-last-test"));
        self.scopes[scope].around = Around::Loop(counter, Some(tests));
        let count = &back_edges + i64::from(at_bottom);
        let least = at_bottom || self.nodes.is_fixed(&count);
        self.claim_within(&count, least.into(), MAX_COUNT);
        Some(count)
    }

    fn expected(&self, id: LoopId, count: &Poly) -> f32 {
        let most = self.nodes.interval(count).1 as f32;
        let hinted = self.unit.hint(id).and_then(LoopHint::trips);
        let usual = hinted.map_or(USUAL_TRIPS, |trips| trips as f32);
        count.as_constant().map_or(usual.min(most), |count| count as f32)
    }

    /// What `value` was in the last iteration. `carried` pairs each variable's next value with the
    /// read of it after the loop.
    fn last_value(
        &mut self,
        value: NodeId,
        of: &mut Loop,
        carried: &[(NodeId, NodeId)],
        after: &mut Vec<Stmt>,
    ) -> NodeId {
        let nodes = &mut self.nodes;
        let (ty, (data, added)) = (nodes[value].ty, nodes.split(value));
        let mut at_last = Rewrite::counter(nodes, of.counter, &of.count + -1);
        for &(next, last) in carried {
            if let Kind::Apply(Op::Bitcast, args) = &nodes[next].kind
                && let (source, true) = (args[0], nodes[next].data)
            {
                at_last.nodes.insert(source, nodes.cast(last, nodes[source].ty));
            }
            let (next_data, next_added) = nodes.split(next);
            if next == value {
                return last;
            } else if data.is_some() && data == next_data {
                let rest = at_last.poly(nodes, &(&added - &next_added));
                return nodes.join(ty, Some(last), rest);
            } else if nodes[next].data {
                at_last.nodes.insert(next, last);
            }
        }
        let rebuilt = at_last.node(nodes, value);
        let mut inside = rustc_hash::FxHashSet::default();
        inside.extend(of.body.iter().filter_map(Stmt::def));
        if !nodes.depends(rebuilt, |node| inside.contains(&node)) {
            return rebuilt;
        }
        let var = self.nodes.vars.push(ty);
        of.body.push(Stmt::Set(var, value));
        self.get(var, after)
    }

    /// The statement that ends the nest.
    pub(super) fn finish(&mut self, target: Block, args: &[NodeId]) -> Stmt {
        Stmt::Exit(self.nodes.int(I8, 1), Leave::To(target), args.into())
    }
}
