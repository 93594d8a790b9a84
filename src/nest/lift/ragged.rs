//! Triangles whose inner loop another compiler has unrolled.
//!
//! ```text
//! for i { if i >= 4 { for k in 0..(i & -4) by 4 { .. } }  for k in i & -4..i { .. } }
//! ```
//!
//! The counts of such a *ragged* nest are polynomials in the counter, in a quotient of it, and in
//! the outcomes of branches on it. That is enough to bound its addresses. A staggered jam takes the
//! rows four at a time, which makes all three affine again. No other step is tried on it.

use super::Lifter;
use super::exact::Around;
use crate::analysis::poly::Poly;
use crate::ir::fold::mask;
use crate::mutants::legal;
use crate::nest::form::nodes::{FAR, NodeId};
use cranelift_codegen::ir::Opcode;

impl Lifter<'_, '_> {
    /// The node as a polynomial in a quotient, if it rounds the root's counter down or is the rest.
    pub(super) fn rounded(&mut self, node: NodeId) -> Option<NodeId> {
        let outer = self.frames.len() == 1 && self.shape.flow.loops[self.root].height == 2;
        (outer && !self.nodes[node].fixed && !self.nodes[node].data).then_some(())?;
        let (opcode @ (Opcode::Band | Opcode::Urem), &[whole, kept]) = self.nodes.plain(node)?
        else {
            return None;
        };
        let (ty, whole) = (self.nodes[node].ty, self.nodes.poly(whole)?);
        let plain = |symbol| self.nodes.is_counter(symbol) || self.nodes[NodeId::of(symbol)].fixed;
        whole.symbols().all(plain).then_some(())?;
        let kept = self.nodes.constant(kept)?.wrapping_sub((opcode == Opcode::Urem).into()) as u64;
        let (kept, is_rest) = (kept & mask(ty.bits()), matches!(kept, 1 | 3 | 7));
        (is_rest || opcode == Opcode::Band).then_some(())?;
        let group = if is_rest { kept + 1 } else { kept & kept.wrapping_neg() };
        (2..=8).contains(&group).then_some(())?;
        let most = if is_rest { mask(ty.bits()) } else { kept | (group - 1) };
        (most & most.wrapping_add(1) == 0).then_some(())?;
        self.counts.may_be_ragged = true;
        self.ragged.then_some(())?;
        self.claim_within(&whole, 0, most.min(FAR as u64) as i64);
        let down = &self.nodes.quotient(&whole, group as i64) * group as i64;
        Some(self.nodes.affine(ty, if is_rest { &whole - &down } else { down }))
    }

    /// `a` if `cond` holds and otherwise `b`, as a polynomial in that outcome.
    pub(super) fn either(&mut self, cond: NodeId, a: NodeId, b: NodeId) -> Option<NodeId> {
        let nodes = &mut self.nodes;
        (self.ragged && self.frames.len() == 1 && !nodes[cond].data).then_some(())?;
        let (then, otherwise) = (nodes.poly(a)?, nodes.poly(b)?);
        let chosen = &(&then - &otherwise).times(&nodes.symbol(cond))? + &otherwise;
        chosen.is_small().then(|| nodes.affine(nodes[a].ty, chosen))
    }

    /// Whether the branches around, or a quotient's meaning, show that `poly` is not negative.
    pub(super) fn is_given(&self, poly: &Poly) -> bool {
        let is_rest =
            |(rest, whole, group, times): (Poly, Poly, i64, i64)| times == -group && rest == whole;
        // A quotient reaches a number when its dividend reaches that many groups.
        let of_dividend = |poly: &Poly| match self.quotient_in(poly) {
            Some((rest, whole, group, times @ 1..)) if let Some(rest) = rest.as_constant() => {
                whole.plus_scaled(&Poly::constant(rest.div_euclid(times)), group)
            }
            _ => poly.clone(),
        };
        self.quotient_in(poly).is_some_and(is_rest)
            || self.surroundings(self.scope).any(|around| {
                let Around::Given(given) = around else { return false };
                let gap = &of_dividend(poly) - &of_dividend(given);
                gap.as_constant().is_some_and(|by| legal("claim-given", gap.is_exact() && by >= 0))
            })
    }

    /// `poly` as `rest + whole / group * times`, in that order.
    fn quotient_in(&self, poly: &Poly) -> Option<(Poly, Poly, i64, i64)> {
        poly.symbols().filter(|_| self.ragged).find_map(|symbol| {
            let (whole, group) = self.nodes.as_quotient(symbol)?;
            Some((poly.without(symbol), whole, group, poly.coefficient(symbol).as_constant()?))
        })
    }
}
