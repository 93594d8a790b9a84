//! Statements and variables in lanes.

use super::scan::Scan;
use super::{NO_LOWERING, Parts, Vectorizer};
use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::form::lanes::vector_of;
use crate::nest::form::nodes::{NodeId, Op};
use crate::nest::form::tree::{Stmt, Var, accesses, assigned};
use crate::nest::form::variables::{exposure, joining, reduction};
use crate::nest::tidy::CONDITIONAL_LOAD;
use crate::report::Note;
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::types::{I8, I32, I64};

impl Vectorizer<'_> {
    /// Gives a variable of the loop its vector variables, with the statements that fill them before
    /// the loop and gather them after it. `runs` says that an iteration of `body` is sure to run,
    /// or that no one could tell.
    pub(super) fn spread(
        &mut self,
        var: Var,
        body: &[Stmt],
        runs: bool,
        before: &mut Vec<Stmt>,
        after: &mut Vec<Stmt>,
    ) -> Option<()> {
        let lane = self.nodes.vars[var];
        let ty = vector_of(lane);
        if let Some(opcode) = reduction(body, var) {
            // The lanes do the subtracting, so what they come to is added.
            let opcode = joining(opcode);
            let identity = self.nodes.identity(opcode, lane);
            let (sum, start) = (self.nodes.vars.push(ty), self.splat(identity)?[0]);
            before.push(Stmt::Set(sum, start));
            let lanes = self.nodes.get(sum, after);
            let total = self.across(opcode, lanes)?;
            after.push(Stmt::Reduce(var, opcode, total));
            self.sums.push(var);
            self.vars.insert(var, [sum].into_iter().collect());
            return Some(());
        }
        // Only the last lane matters before an iteration and after the loop.
        let parts = (0..self.parts(lane.bits())).map(|_| self.nodes.vars.push(ty)).collect();
        let last = *self.vars.entry(var).or_insert(parts).last()?;
        // A needless read would make the variable look carried by the loops around.
        let overwritten = runs && exposure(body, var) == (false, true);
        let start = if overwritten { self.nodes.zero(lane) } else { self.nodes.get(var, before) };
        before.push(Stmt::Set(last, self.splat(start)?[0]));
        let lanes = self.nodes.get(last, after);
        after.push(Stmt::Set(var, self.lane(&[lanes], ty.lane_count() as usize - 1)?));
        Some(())
    }

    /// Whether `value` needs the result of a statement that is still to come.
    fn is_pending(&self, value: NodeId) -> bool {
        self.nodes.depends(value, |node| {
            self.results.contains(&node)
                && !self.previous.contains_key(&node)
                && !self.scans.iter().any(|scan| scan.read == node)
                && !self.defs.contains_key(&node)
                && !self.scalar.nodes.contains_key(&node)
        })
    }

    /// The result of a statement. What the previous iteration left is computed from this one's
    /// value, so it is there only once the loads that this needs are.
    pub(super) fn result(&mut self, def: NodeId) -> Option<Parts> {
        if let Some(&scan) = self.scans.iter().find(|scan| scan.read == def) {
            (!self.is_pending(scan.term)).then_some(())?;
            return self.running_before(scan);
        }
        let Some(&(mut below, value)) = self.previous.get(&def) else {
            return self.defs.get(&def).cloned();
        };
        (!self.is_pending(value)).then_some(())?;
        let (ty, parts) = (self.ty(below), self.value(value)?);
        let last = ty.lane_count() as usize - 1;
        parts
            .into_iter()
            .map(|part| {
                self.shuffle(std::mem::replace(&mut below, part), part, ty, |lane| last + lane)
            })
            .collect()
    }

    pub(super) fn lane(&mut self, parts: &[NodeId], lane: usize) -> Option<NodeId> {
        let ty = self.ty(parts[0]);
        let count = ty.lane_count() as usize;
        self.op(
            Op::Lane(Opcode::Extractlane, (lane % count) as u8),
            ty.lane_type(),
            &[parts[lane / count]],
        )
    }

    /// All the lanes of a vector joined into one value.
    pub(super) fn across(&mut self, opcode: Opcode, mut vector: NodeId) -> Option<NodeId> {
        let ty = self.ty(vector);
        let mut count = ty.lane_count() as usize;
        while count > 2 {
            let half = count / 2;
            let Some(upper) = self.shuffle(vector, vector, ty, |lane| lane % half + half) else {
                break;
            };
            (vector, count) = (self.plain(opcode, &[vector, upper])?, half);
        }
        let lanes: Parts =
            (0..count).map(|lane| self.lane(&[vector], lane)).collect::<Option<_>>()?;
        lanes.into_iter().reduce(|a, b| self.nodes.binary(opcode, a, b))
    }

    /// Whether any lane of the mask is set.
    pub(super) fn any_lane(&mut self, mask: Parts) -> Option<NodeId> {
        let any = self.joined(Opcode::Bor, mask)?;
        self.op(Op::Plain(Opcode::VanyTrue), I8, &[any])
    }

    /// A bit for each lane that is set. There are at most 32.
    pub(super) fn lane_bits(&mut self, mask: &Parts) -> NodeId {
        let (each, nodes) = (self.ty(mask[0]).lane_count(), &mut self.nodes);
        let mut all = nodes.zero(I32);
        for (&part, index) in mask.iter().zip(0..) {
            let bits = nodes.raw(Op::Plain(Opcode::VhighBits), I32, &[part]);
            let place = nodes.int(I32, (index * each).into());
            let placed = nodes.binary(Opcode::Ishl, bits, place);
            all = nodes.binary(Opcode::Bor, all, placed);
        }
        all
    }

    /// How many lanes come before the first that is set.
    fn lanes_before(&mut self, mask: &Parts) -> Poly {
        let set = self.lane_bits(mask);
        let first = self.nodes.unary(Opcode::Ctz, I32, set);
        self.nodes.unary(Opcode::Uextend, I64, first).poly()
    }

    pub(super) fn joined(&mut self, opcode: Opcode, mut parts: Parts) -> Option<NodeId> {
        while parts.len() > 1 {
            parts = parts.chunks(2).map(|pair| self.plain(opcode, pair)).collect::<Option<_>>()?;
        }
        parts.pop()
    }

    pub(super) fn body(&mut self, body: &[Stmt]) -> Result<Vec<Stmt>, Note> {
        let (mut out, mut at) = (Vec::new(), 0);
        while let Some(stmt) = body.get(at) {
            let refusal = match stmt.bodies().flatten().next() {
                Some(Stmt::Load(_, access)) => CONDITIONAL_LOAD.at(access.inst),
                _ => stmt.access().map_or(NO_LOWERING.note(), |access| NO_LOWERING.at(access.inst)),
            };
            let lanes_differ = stmt.var().is_some_and(|var| self.vars.contains_key(&var))
                || stmt.uses().iter().any(|&node| self.varies(node));
            at += match stmt {
                Stmt::Load(def, _) if self.defs.contains_key(def) => 1,
                Stmt::Load(..)
                    if lanes_differ && self.load_columns(&body[at..], &mut out).is_some() =>
                {
                    1
                }
                Stmt::Store(..) => self.stores(&body[at..], &mut out).ok_or(refusal)?,
                Stmt::If(..) | Stmt::Loop(_) if !lanes_differ => {
                    let mut copy = stmt.clone();
                    self.scalar.shallow(self.nodes, &mut copy);
                    for inner in copy.bodies_mut() {
                        *inner = self.body(inner)?;
                    }
                    out.push(copy);
                    1
                }
                _ if !lanes_differ => {
                    out.push(self.scalar.copy(self.nodes, stmt));
                    1
                }
                _ => self.statement(stmt, body, &mut out).map(|()| 1).ok_or(refusal)?,
            };
        }
        Ok(out)
    }

    fn statement(&mut self, stmt: &Stmt, body: &[Stmt], out: &mut Vec<Stmt>) -> Option<()> {
        match *stmt {
            Stmt::Load(def, ref access) => {
                let parts = self.load(access, body, out)?;
                self.defs.insert(def, parts);
            }
            Stmt::Get(read, var) if let Some(&(sum, term)) = self.scanned.get(&var) => {
                let carry = self.nodes.get(*self.vars[&var].last()?, out);
                self.scans.push(Scan { read, sum, term, carry });
            }
            Stmt::Set(var, sum) if self.scanned.contains_key(&var) => {
                let scan = *self.scans.iter().find(|scan| scan.sum == sum)?;
                let carry = self.running(scan)?.1;
                out.push(Stmt::Set(*self.vars[&var].last()?, carry));
            }
            Stmt::Pure(def, callee, ref args) => {
                let parts = self.calls(self.ty(def), callee, args, out)?;
                self.defs.insert(def, parts);
            }
            Stmt::Get(def, var) => {
                let parts: Parts = self.vars[&var]
                    .clone()
                    .into_iter()
                    .map(|part| self.nodes.get(part, out))
                    .collect();
                match self.handed.get(&var).filter(|_| !waived("vector-previous-lane")) {
                    Some(&value) => _ = self.previous.insert(def, (*parts.last()?, value)),
                    None => _ = self.defs.insert(def, parts),
                }
            }
            Stmt::Set(var, value) => {
                let parts = self.value(value)?;
                out.extend(
                    self.vars.get(&var)?.iter().zip(parts).map(|(&var, part)| Stmt::Set(var, part)),
                );
            }
            Stmt::Reduce(var, opcode, value) => {
                let mixes = self.sums.contains(&var);
                let mut parts = match opcode {
                    Opcode::Iadd if mixes => {
                        self.partial_sums(value, self.nodes.vars[var].bits())?
                    }
                    _ => self.value(value)?,
                };
                self.plain(opcode, &[parts[0], parts[0]])?;
                if mixes {
                    parts = [self.joined(joining(opcode), parts)?].into_iter().collect();
                }
                out.extend(
                    self.vars[&var]
                        .iter()
                        .zip(parts)
                        .map(|(&var, part)| Stmt::Reduce(var, opcode, part)),
                );
            }
            Stmt::If(cond, ref then, ref otherwise) if otherwise.is_empty() => match then[..] {
                [Stmt::Store(value, ref access)] => self.masked_store(cond, value, access, out)?,
                [Stmt::Load(_, ref access), Stmt::Set(var, _)] => {
                    self.masked_load(cond, var, access, out)?
                }
                [Stmt::Set(done, _), Stmt::Break] => {
                    let reads_only =
                        assigned(body).len() == 1 && accesses(body).iter().all(|access| !access.1);
                    let mask = self.derive_mask(cond, self.floor())?;
                    let mut skipped = &self.counter.poly() * self.lanes.into();
                    if legal("search-skips-lanes", reads_only) {
                        skipped = &skipped + &self.lanes_before(&mask);
                    }
                    let stop = vec![Stmt::Set(done, self.nodes.affine(I64, skipped)), Stmt::Break];
                    out.push(Stmt::If(self.any_lane(mask)?, stop, Vec::new()));
                }
                _ => return None,
            },
            _ => return None,
        }
        Some(())
    }
}
