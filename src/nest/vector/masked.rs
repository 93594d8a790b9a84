//! Loads and stores that only some lanes make.
//!
//! If no lane does, nothing is touched. Otherwise one lane shows that its page is there, and that
//! it would be dirtied. So a load may read its other lanes from that page, and a store inside an
//! extent may write back what was there. An innermost loop runs [page by page](super::pages).
//! Elsewhere, lanes that lie in two pages go one at a time.

use super::{PAGE, Parts, Vectorizer};
use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::form::lanes::vector_of;
use crate::nest::form::nodes::{NodeId, Op};
use crate::nest::form::tree::{Access, Confine, Stmt, Var, accesses};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I32, I64};

/// With more loads, two vectors of each would not fit the registers.
const MAX_DOUBLED_LOADS: usize = 5;

/// Whether the flat `body` has masked accesses that each take one test for all lanes, and few loads.
pub fn is_small_and_masked(body: &[Stmt]) -> bool {
    let mut masked = body.iter().flat_map(Stmt::bodies).flat_map(|arm| accesses(arm)).peekable();
    masked.peek().is_some()
        && masked
            .all(|(access, stores)| access.in_extent || !stores || access.confine == Confine::No)
        && accesses(body).iter().filter(|access| !access.1).count() <= MAX_DOUBLED_LOADS
}

impl Vectorizer<'_> {
    /// Whether the lanes of a contiguous access, which start at `first`, lie in two pages.
    fn straddles(&mut self, first: &Access, stride: &Poly) -> NodeId {
        let lanes = i64::from(self.lanes);
        let lowest = &first.offset + stride.constant_term().min(0) * (lanes - 1);
        let place = self.nodes.combine(Opcode::Band, &lowest, &Poly::constant(PAGE - 1));
        let last = Poly::constant(PAGE - lanes * first.bytes());
        let straddles = self.nodes.compare(IntCC::SignedGreaterThan, &place, &last);
        self.nodes.raw(Op::Unlikely, I8, &[straddles])
    }

    fn is_in_page(&self, access: &Access) -> bool {
        self.in_page.iter().any(|other| other.same_cell(access))
    }

    /// `body`, if that lane of the mask is set.
    fn in_lane(&mut self, mask: &[NodeId], lane: usize, body: Vec<Stmt>) -> Option<Stmt> {
        let chosen = self.lane(mask, lane)?;
        Some(Stmt::If(self.nodes.truth(chosen), body, Vec::new()))
    }

    /// Loads into `var`, at least in the lanes where `cond` holds.
    pub(super) fn masked_load(
        &mut self,
        cond: NodeId,
        var: Var,
        access: &Access,
        out: &mut Vec<Stmt>,
    ) -> Option<()> {
        let ((first, stride), ty) = (self.first_lane(access)?, vector_of(access.ty));
        let (mask, vars) = (self.derive_mask(cond, self.floor())?, self.vars.get(&var)?.clone());
        let mut whole = Vec::new();
        let parts = if stride.is_zero() {
            let same = self.read(&first, &stride, access.ty, &mut whole);
            self.splat(same)?
        } else {
            self.contiguous(access, &stride)?;
            self.load(access, &[], &mut whole)?
        };
        whole.extend(vars.iter().zip(parts).map(|(&var, part)| Stmt::Set(var, part)));
        if !stride.is_zero() && !self.is_in_page(access) && !waived("vector-reads-next-page") {
            let count = ty.lane_count() as usize;
            let singles = (0..self.lanes as usize).map(|lane| {
                let (var, mut body) = (vars[lane / count], Vec::new());
                let old = self.nodes.get(var, &mut body);
                let new = self.read(&first, &(&stride * lane as i64), access.ty, &mut body);
                let insert = Op::Lane(Opcode::Insertlane, (lane % count) as u8);
                body.push(Stmt::Set(var, self.op(insert, ty, &[old, new])?));
                self.in_lane(&mask, lane, body)
            });
            let singles = singles.collect::<Option<_>>()?;
            whole = vec![Stmt::If(self.straddles(&first, &stride), singles, whole)];
        }
        out.push(Stmt::If(self.any_lane(mask)?, whole, Vec::new()));
        Some(())
    }

    pub(super) fn masked_store(
        &mut self,
        cond: NodeId,
        value: NodeId,
        access: &Access,
        out: &mut Vec<Stmt>,
    ) -> Option<()> {
        let ((first, stride), ty) = (self.first_lane(access)?, vector_of(access.ty));
        let (new, mask) = (self.value(value)?, self.mask(cond, access.ty.bits())?);
        let singles = (0..self.lanes as usize).map(|lane| {
            let cell = first.moved(&(&stride * lane as i64), access.ty);
            let store = Stmt::Store(self.lane(&new, lane)?, cell);
            self.in_lane(&mask, lane, vec![store])
        });
        let mut stores: Vec<Stmt> = singles.collect::<Option<_>>()?;
        if let Some((offsets, downward)) = self.contiguous(access, &stride) {
            let redirected = self.redirected(&first, &stride, &new, &mask);
            let (new, in_order) =
                (self.reversed(new, downward)?, self.reversed(mask.clone(), downward)?);
            let (blends, mut whole) = (legal("vector-invents-store", access.in_extent), Vec::new());
            for ((mut new, chosen), offset) in new.into_iter().zip(in_order).zip(&offsets) {
                if blends {
                    let (old, chosen) =
                        (self.read(&first, offset, ty, &mut whole), self.nodes.cast(chosen, ty));
                    new = self.plain(Opcode::Bitselect, &[chosen, new, old])?;
                }
                whole.push(Stmt::Store(new, first.moved(offset, ty)));
            }
            if blends && waived("vector-dirties-page") {
                out.append(&mut whole);
                return Some(());
            } else if blends && self.is_in_page(access) {
                stores = whole;
            } else if blends {
                stores = vec![Stmt::If(self.straddles(&first, &stride), stores, whole)];
            } else if let Some(all) = self.all_lanes(mask.clone()) {
                stores = vec![Stmt::If(all, whole, redirected.unwrap_or(stores))];
            }
        }
        let any = self.any_lane(mask)?;
        match out.last_mut() {
            // Stores in a row share one test, or each would compute their common operands again.
            Some(Stmt::If(last, arm, otherwise))
                if *last == any
                    && otherwise.is_empty()
                    && !matches!(arm.last(), Some(Stmt::Break)) =>
            {
                arm.append(&mut stores)
            }
            _ => out.push(Stmt::If(any, stores, Vec::new())),
        }
        Some(())
    }

    /// The stores of the lanes that are set, of which there is one at least, with no branch. A lane
    /// that is clear repeats the store before it. Before the first that is set, it stores to that
    /// lane's cell, which is then overwritten.
    fn redirected(
        &mut self,
        first: &Access,
        stride: &Poly,
        new: &Parts,
        mask: &Parts,
    ) -> Option<Vec<Stmt>> {
        (!first.in_extent && first.confine == Confine::No && first.base.is_none()).then_some(())?;
        let (ty, step, last) =
            (first.ty.as_int(), stride.as_constant()?, i64::from(self.lanes) - 1);
        let new: Parts = new.iter().map(|&part| self.nodes.cast(part, vector_of(ty))).collect();
        let values: Vec<NodeId> =
            (0..=last as usize).map(|lane| self.lane(&new, lane)).collect::<Option<_>>()?;
        let (set, nodes) = (self.lane_bits(mask), &mut *self.nodes);
        // Offsets count from the lowest cell, and stay in the vector even if a branch was mispredicted.
        let (lowest, flipped) =
            (Poly::constant(step.min(0) * last), if step < 0 { last } else { 0 });
        let mut place = nodes.unary(Opcode::Ctz, I32, set);
        for (opcode, by) in
            [(Opcode::Band, last), (Opcode::Bxor, flipped), (Opcode::Imul, step.abs())]
        {
            let by = nodes.int(I32, by);
            place = nodes.binary(opcode, place, by);
        }
        let (mut place, mut value) = (nodes.unary(Opcode::Uextend, I64, place), values[0]);
        let stores = (0..).zip(values).map(|(lane, own)| {
            if lane > 0 && !waived("vector-stores-each-lane") {
                let (bit, cell) =
                    (nodes.int(I32, 1 << lane), nodes.int(I64, (lane ^ flipped) * step.abs()));
                let is_set = nodes.binary(Opcode::Band, set, bit);
                (place, value) =
                    (nodes.select(is_set, cell, place), nodes.select(is_set, own, value));
            }
            Stmt::Store(value, Access { base: Some(place), ..first.moved(&lowest, ty) })
        });
        Some(stores.collect())
    }

    fn all_lanes(&mut self, mask: Parts) -> Option<NodeId> {
        let all = self.joined(Opcode::Band, mask)?;
        self.op(Op::Plain(Opcode::VallTrue), I8, &[all])
    }
}
