//! From arithmetic that wraps to true integers.
//!
//! A polynomial that equals a value modulo 2^width is that value wherever it lies in the type's
//! range. So each extension and comparison that the nest relies on leaves a *claim* that it does.
//! Claims are settled after the walk, when all counts are known. A count may rest on claims about
//! the iterations that it counts: by induction, no iteration is the first to break them.

use super::{Lift, Lifter, MAY_WRAP};
use crate::analysis::poly::Poly;
use crate::ir::fold::{is_word, mask};
use crate::mutants::{legal, waived};
use crate::nest::form::build::is_signed;
use crate::nest::form::kernel::{Assumptions, Clause};
use crate::nest::form::nodes::{FAR, Kind, NodeId, Op};
use crate::nest::prove::{Space, Trust, claim, least, require};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Opcode, Type};

/// The most clauses that one check with alternatives may become.
const MAX_CLAUSES: usize = 32;

/// What surrounds a place in the nest.
pub enum Around {
    /// A loop, whose count is filled in when it is known.
    Loop(NodeId, Option<Poly>),
    /// The place is skipped if this fixed polynomial is not negative.
    Unless(Poly),
    /// This polynomial is not negative at the place.
    Given(Poly),
}

pub struct Scope {
    pub parent: Option<usize>,
    pub around: Around,
}

impl Lifter<'_, '_> {
    pub(super) fn enter(&mut self, around: Around) -> usize {
        self.scopes.push(Scope { parent: self.scope, around });
        self.scope = Some(self.scopes.len() - 1);
        self.scopes.len() - 1
    }

    pub(super) fn leave(&mut self, to: Option<usize>) {
        self.scope = to;
        self.affine.clear();
    }

    pub(super) fn surroundings(&self, scope: Option<usize>) -> impl Iterator<Item = &Around> {
        std::iter::successors(scope, |&at| self.scopes[at].parent).map(|at| &self.scopes[at].around)
    }

    /// Records that `poly` must not be negative here.
    pub(super) fn claim(&mut self, poly: Poly) {
        if !self.is_given(&poly) {
            self.claim_in_any_arm(poly);
        }
    }

    /// The same, also in the iterations whose branches on counters or data go elsewhere.
    pub(super) fn claim_in_any_arm(&mut self, poly: Poly) {
        if !(poly.is_exact() && self.nodes.interval(&poly).0 >= 0) {
            self.claims.push((poly, self.scope, self.inst));
        }
    }

    pub(super) fn claim_within(&mut self, poly: &Poly, least: i64, most: i64) {
        if !waived("claim-lower-bound") {
            self.claim(poly + -least);
        }
        if !waived("claim-upper-bound") {
            self.claim(&-poly + most);
        }
    }

    /// Proves each claim or hands it to the guard.
    pub(super) fn settle_claims(&mut self) -> Lift<()> {
        let mut claims = std::mem::take(&mut self.claims);
        // Of the claims that differ in a constant, the least implies the rest.
        let mut lowest = rustc_hash::FxHashMap::default();
        for (poly, scope, _) in &claims {
            let constant = lowest.entry((poly.variable_part(), *scope)).or_insert(i64::MAX);
            *constant = poly.constant_term().min(*constant);
        }
        claims.retain(|(poly, scope, _)| {
            let key = (poly.variable_part(), *scope);
            lowest.get(&key) == Some(&poly.constant_term()) && lowest.remove(&key).is_some()
        });
        for (poly, scope, inst) in claims {
            let proof = claim(&self.nodes, &poly, &self.space(scope), Trust::Possible);
            self.assumptions.add(proof.ok_or(MAY_WRAP.at(inst))?);
        }
        for (clause, scope, inst) in std::mem::take(&mut self.choices) {
            let (nodes, space) = (&self.nodes, self.space(scope));
            let bounds =
                clause.iter().filter_map(|poly| least(nodes, poly, &space, Trust::Possible));
            let (bounds, slopes): (Clause, Vec<Assumptions>) = bounds.unzip();
            let proof = require(nodes, bounds, &space.unless, Trust::Possible);
            self.assumptions.add(proof.ok_or(MAY_WRAP.at(inst))?.and(slopes.into_iter().collect()));
        }
        Ok(())
    }

    fn space(&self, scope: Option<usize>) -> Space {
        let mut space = Space::default();
        for around in self.surroundings(scope) {
            match around {
                Around::Loop(counter, count) => {
                    space.loops.insert(0, (*counter, count.clone().unwrap_or_default()))
                }
                Around::Unless(poly) => space.unless.push(poly.clone()),
                Around::Given(_) => {}
            }
        }
        space
    }

    /// Runs `attempt`, and keeps its claims only if it succeeds.
    pub(super) fn try_claims<T>(
        &mut self,
        attempt: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let before = self.claims.len();
        let result = attempt(self);
        if result.is_none() && self.claims.len() > before {
            self.claims.truncate(before);
            self.affine.clear();
        }
        result
    }

    /// The node as a polynomial, modulo its width, claiming what that takes. The flag says whether
    /// a `select_spectre_guard` was assumed to pass.
    pub(super) fn affine(&mut self, id: NodeId) -> Option<(Poly, bool)> {
        if self.nodes[id].data || !is_word(self.nodes[id].ty) {
            return None;
        }
        if let Some(known) = self.affine.get(&id) {
            return known.clone();
        }
        // A failed attempt empties the cache, so nested attempts could take exponential time.
        self.derivations = self.derivations.checked_sub(1)?;
        let result = self
            .derive_affine(id)
            .map(|(poly, guarded)| (poly.wrapped(self.nodes[id].ty.bits()), guarded));
        let result = result.filter(|(poly, _)| poly.is_small());
        self.affine.insert(id, result.clone());
        result
    }

    fn derive_affine(&mut self, id: NodeId) -> Option<(Poly, bool)> {
        if let Some(poly) = self.nodes.poly(id) {
            return Some((self.share_bases(&poly)?, false));
        }
        let Kind::Apply(Op::Plain(opcode), args) = self.nodes[id].kind.clone() else {
            return None;
        };
        if opcode == Opcode::SelectSpectreGuard {
            let passes = self.nodes.constant(args[1]).is_none();
            self.remove_check(args[0], passes).then_some(())?;
            return Some((self.affine(args[if passes { 1 } else { 2 }])?.0, true));
        }
        if opcode == Opcode::Select {
            return self
                .unwrapped_index(&args)
                .or_else(|| Some((self.selected_index(&args)?, false)));
        }
        if matches!(opcode, Opcode::Band | Opcode::Urem | Opcode::Srem) {
            self.is_in_ring(self.scope).then_some(())?;
            let swapped = opcode == Opcode::Band && self.nodes[args[0]].fixed;
            let (operand, bound) = (args[usize::from(swapped)], args[usize::from(!swapped)]);
            let (poly, guarded) = self.affine(operand)?;
            let index = self.wrapped_index(opcode, (poly, self.nodes[id].ty), bound)?;
            return Some((index, guarded));
        }
        let (a, guarded) = self.affine(*args.first()?)?;
        let from = self.nodes[args[0]].ty;
        let (poly, also) = match opcode {
            Opcode::Ireduce => (a, false),
            Opcode::Ineg => (-&a, false),
            Opcode::Sextend | Opcode::Uextend => {
                (self.exact(a, from, opcode == Opcode::Sextend), false)
            }
            Opcode::Ishl => {
                let by = self.nodes.constant(args[1])? as u32 % from.bits();
                (&a * 1i64.wrapping_shl(by), false)
            }
            Opcode::Iadd | Opcode::Isub | Opcode::Imul => {
                let (b, also) = self.affine(args[1])?;
                let sum = |sign| Some(a.plus_scaled(&b, sign));
                (
                    if opcode == Opcode::Imul {
                        a.times(&b)
                    } else {
                        sum(if opcode == Opcode::Iadd { 1 } else { -1 })
                    }?,
                    also,
                )
            }
            // A tag in the low bits, which the counters leave alone.
            Opcode::Sshr | Opcode::Ushr => {
                let by = self.nodes.constant(args[1])? as u32 % from.bits();
                let whole = self.exact(a, from, opcode == Opcode::Sshr);
                let counts = |symbol| !self.nodes[NodeId::of(symbol)].fixed;
                let fixed = whole.filter(|term, _| !term.symbols().any(counts));
                let moving =
                    (&whole - &fixed).divided(1i64.checked_shl(by).filter(|&unit| unit > 0)?)?;
                self.claim_within(&fixed, -FAR, FAR);
                let start = self.nodes.combine(Opcode::Sshr, &fixed, &Poly::constant(by.into()));
                (&moving + &start, false)
            }
            // An addition, if the bits that it sets are clear.
            Opcode::Bor => {
                let low = self.nodes.constant(args[1]).filter(|low| (1..256).contains(low))?;
                let unit = (low as u64 + 1).next_power_of_two() as i64;
                let fixed = a.filter(|term, _| {
                    term.symbols().all(|symbol| self.nodes[NodeId::of(symbol)].fixed)
                });
                (&a - &fixed).divided(unit)?;
                let set = self.nodes.combine(Opcode::Band, &fixed, &Poly::constant(low));
                if !waived("exact-or-is-add") {
                    self.claim(-&set);
                }
                (&a + low, false)
            }
            _ => return None,
        };
        Some((poly, guarded || also))
    }

    /// `i < 0 ? i + length : i` as `i`, claiming that it is not negative.
    fn unwrapped_index(&mut self, args: &[NodeId]) -> Option<(Poly, bool)> {
        let Kind::Apply(Op::Icmp(cc), ref test) = self.nodes[args[0]].kind else { return None };
        let usual = cc == IntCC::SignedGreaterThanOrEqual;
        let index = args[if usual { 1 } else { 2 }];
        let tests_sign = (usual || cc == IntCC::SignedLessThan)
            && test[0] == index
            && self.nodes.constant(test[1]) == Some(0);
        (tests_sign && (waived("index-not-negative") || self.assume(args[0], usual)))
            .then_some(())?;
        self.affine(index)
    }

    /// Writes each fixed `uextend` in terms of the one symbol that its operand's neighbours use.
    fn share_bases(&mut self, poly: &Poly) -> Option<Poly> {
        let extended = |lifter: &Self, symbol| match lifter.nodes.plain(NodeId::of(symbol)) {
            Some((Opcode::Uextend, &[narrow]))
                if matches!(lifter.nodes[narrow].kind, Kind::Affine(_)) =>
            {
                Some(narrow)
            }
            _ => None,
        };
        if poly.symbols().all(|symbol| extended(self, symbol).is_none()) {
            return Some(poly.clone());
        }
        poly.substituted(|symbol| {
            let narrow = extended(self, symbol)?;
            let poly = self.nodes.poly(narrow)?;
            // Only the addresses of a 32-bit sandbox are sure not to wrap between neighbours.
            (self.nodes[narrow].ty.bits() == 32 && !self.shape.effects.facts.extents.is_empty())
                .then(|| self.exact(poly, self.nodes[narrow].ty, false))
        })
    }

    /// The true value of a number of type `ty` that `poly` gives modulo its width.
    pub(super) fn exact(&mut self, poly: Poly, ty: Type, signed: bool) -> Poly {
        let max = mask(ty.bits()) as i64;
        let poly = if signed || ty == I64 { poly } else { self.rebase(poly, ty) };
        match (ty == I64, signed) {
            (true, true) if poly.as_constant().is_some() => {}
            (true, _) => self.claim_within(&poly, if signed { -FAR } else { 0 }, FAR),
            (false, true) => self.claim_within(&poly, !(max >> 1), max >> 1),
            (false, false) => self.claim_within(&poly, 0, max),
        }
        poly
    }

    /// Makes the fixed part of an unsigned number one symbol, which is exact for its first use
    /// however the parts of a pointer were signed. Strides stay apart, to show the array's rows.
    fn rebase(&mut self, poly: Poly, ty: Type) -> Poly {
        let nodes = &mut self.nodes;
        let moves = |term: crate::analysis::poly::Monomial| {
            term.symbols().any(|symbol| !nodes[NodeId::of(symbol)].fixed)
        };
        let moving = poly.filter(|term, _| moves(term));
        let base = poly.filter(|term, _| {
            !moves(term) && term.symbols().any(|symbol| !moving.mentions(symbol))
        });
        let constant = poly.constant_term();
        if base.is_zero() {
            let only_constant = poly.variable_part() == moving;
            return if only_constant {
                &moving + (constant & mask(ty.bits()) as i64)
            } else {
                poly
            };
        }
        let first = *self.bases.entry((base.clone(), ty)).or_insert(constant);
        let narrow = nodes.affine(ty, &base + first);
        let wide = nodes.unary(Opcode::Uextend, I64, narrow);
        (&(&(&poly - &base) + -first).wrapped(ty.bits())) + &nodes.symbol(wide)
    }

    /// A polynomial that is not negative exactly when the ordering `cond` holds. With `loosely`,
    /// one that is enough for it, where an operand is data of a small range.
    pub(super) fn margin(&mut self, cond: NodeId, loosely: bool) -> Option<Poly> {
        let Kind::Apply(Op::Icmp(cc), args) = self.nodes[cond].kind.clone() else {
            return None;
        };
        let (low, high, strict) = match cc.unsigned() {
            IntCC::UnsignedLessThan => (args[0], args[1], true),
            IntCC::UnsignedLessThanOrEqual => (args[0], args[1], false),
            IntCC::UnsignedGreaterThan => (args[1], args[0], true),
            IntCC::UnsignedGreaterThanOrEqual => (args[1], args[0], false),
            _ => return None,
        };
        let mut operand = |id: NodeId, end: fn((i64, i64)) -> i64| {
            let (ty, range) = (self.nodes[id].ty, self.nodes[id].range);
            let signed = legal("margin-signedness", is_signed(cc));
            match self.try_claims(|lifter| lifter.affine(id)) {
                Some((poly, _)) => Some(self.exact(poly, ty, signed)),
                None => {
                    (loosely && range.0 >= 0 && range.1 < 256).then(|| Poly::constant(end(range)))
                }
            }
        };
        let (low, high) = (operand(low, |range| range.1)?, operand(high, |range| range.0)?);
        Some(&(&high - &low) + -i64::from(strict && !waived("margin-strict")))
    }

    /// The difference of the operands of an equality test, modulo their width.
    pub(super) fn gap(&mut self, cond: NodeId, cc: IntCC) -> Option<(Poly, Type)> {
        let Kind::Apply(Op::Icmp(found), args) = self.nodes[cond].kind.clone() else {
            return None;
        };
        (found == cc).then_some(())?;
        let ty = self.nodes[args[0]].ty;
        Some(((&self.affine(args[0])?.0 - &self.affine(args[1])?.0).wrapped(ty.bits()), ty))
    }

    /// Claims that `cond` is `truth` here, if the guard can see to that.
    pub(super) fn assume(&mut self, cond: NodeId, truth: bool) -> bool {
        let nodes = &mut self.nodes;
        let cond = nodes.truth(cond);
        let cond = if truth { cond } else { nodes.not(cond) };
        self.try_claims(|lifter| lifter.assume_true(cond, 4)).is_some()
    }

    fn assume_true(&mut self, cond: NodeId, depth: u32) -> Option<()> {
        if let Some(constant) = self.nodes.constant(cond) {
            return (constant != 0).then_some(());
        }
        if let Some(margin) = self.try_claims(|lifter| lifter.margin(cond, true)) {
            self.claim(margin);
            return Some(());
        }
        if self.nodes[cond].fixed {
            let truth = self.nodes.symbol(cond);
            self.claim(&truth + -1);
            return Some(());
        }
        // A counter that must not meet a bound stays on the side that it comes from.
        if let Some((gap, ty)) = self.try_claims(|lifter| lifter.gap(cond, IntCC::NotEqual)) {
            let counters = gap.symbols().filter(|&symbol| self.nodes.is_counter(symbol));
            let rises = gap.coefficient(counters.max()?).as_constant()? > 0;
            let distance = if rises { -&gap } else { gap };
            self.claim_within(&distance, 1, (mask(ty.bits()) >> 1).min(FAR as u64) as i64);
            return Some(());
        }
        if let Some(margin) = self.try_claims(|lifter| lifter.quotient_margin(cond)) {
            self.claim(margin);
            return Some(());
        }
        match self.connective(cond)? {
            (Opcode::Band, parts) => {
                parts.into_iter().try_for_each(|part| self.assume_true(part, depth.checked_sub(1)?))
            }
            _ => {
                let (scope, inst) = (self.scope, self.inst);
                let clauses = self.clauses(cond, 6)?;
                self.choices.extend(clauses.into_iter().map(|clause| (clause, scope, inst)));
                Some(())
            }
        }
    }

    /// A polynomial that is not negative exactly when `x >> k` is below a bound, as the index of a
    /// bitmap's word must be.
    fn quotient_margin(&mut self, cond: NodeId) -> Option<Poly> {
        let Kind::Apply(Op::Icmp(cc), args) = self.nodes[cond].kind.clone() else { return None };
        let (index, length) = match cc {
            IntCC::UnsignedLessThan => (args[0], args[1]),
            IntCC::UnsignedGreaterThan => (args[1], args[0]),
            _ => return None,
        };
        let (Opcode::Ushr, &[whole, by]) = self.nodes.plain(index)? else { return None };
        let (by, ty) =
            (self.nodes.constant(by).filter(|by| (1..8).contains(by))?, self.nodes[index].ty);
        let (whole, length) = (self.affine(whole)?.0, self.affine(length)?.0);
        let (whole, length) = (self.exact(whole, ty, false), self.exact(length, ty, false));
        Some(&(&(&length * (1 << by)) - &whole) + -i64::from(!waived("margin-quotient")))
    }

    /// A condition as the `band` or the `bor` of two others.
    fn connective(&mut self, cond: NodeId) -> Option<(Opcode, [NodeId; 2])> {
        let nodes = &mut self.nodes;
        let (inner, negated) = match nodes.plain(cond)? {
            (Opcode::Bxor, &[inner, one]) if nodes.constant(one) == Some(1) => (inner, true),
            _ => (cond, false),
        };
        let (opcode @ (Opcode::Band | Opcode::Bor), &[a, b]) = nodes.plain(inner)? else {
            return None;
        };
        (nodes.is_boolean(a) && nodes.is_boolean(b)).then_some(())?;
        let dual = if opcode == Opcode::Band { Opcode::Bor } else { Opcode::Band };
        Some(if negated { (dual, [a, b].map(|part| nodes.not(part))) } else { (opcode, [a, b]) })
    }

    /// Clauses that imply `cond`, as a test that an address lies in one of several regions has.
    fn clauses(&mut self, cond: NodeId, depth: u32) -> Option<Vec<Clause>> {
        let fixed = self.nodes[cond].fixed.then(|| &self.nodes.symbol(cond) + -1);
        if let Some(margin) = fixed.or_else(|| self.try_claims(|lifter| lifter.margin(cond, true)))
        {
            return Some(vec![[margin].into_iter().collect()]);
        }
        let (opcode, [a, b]) = self.connective(cond)?;
        let depth = depth.checked_sub(1)?;
        let (a, b) = (self.clauses(a, depth)?, self.clauses(b, depth)?);
        let all: Vec<Clause> = if opcode == Opcode::Band && !waived("check-needs-both") {
            [a, b].concat()
        } else {
            let either = |a: &Clause, b: &Clause| a.iter().chain(b).cloned().collect();
            a.iter().flat_map(|a| b.iter().map(move |b| either(a, b))).collect()
        };
        (all.len() <= MAX_CLAUSES).then_some(all)
    }

    /// Claims that a check passes or is not reached, if branches on the counters lead to it and it
    /// has a block to itself. That is how a test of several regions is written with branches.
    pub(super) fn assume_where_reached(&mut self, cond: NodeId, truth: bool) -> bool {
        let (func, nodes) = (self.shape.func, &mut self.nodes);
        let counts = |cond: &&NodeId| !nodes[**cond].data && !nodes[**cond].fixed;
        let leading: Vec<NodeId> = self.conditions.iter().filter(counts).copied().collect();
        let accesses = |inst| {
            let opcode = func.dfg.insts[inst].opcode();
            opcode.can_load() || opcode.can_store()
        };
        let block = func.layout.inst_block(self.inst).filter(|_| !leading.is_empty());
        if block.is_none_or(|block| func.layout.block_insts(block).any(accesses)) {
            return false;
        }
        let cond = nodes.truth(cond);
        let passes = if truth { cond } else { nodes.not(cond) };
        let excused = leading.into_iter().fold(passes, |excused, reached| {
            let skipped = nodes.not(reached);
            nodes.binary(Opcode::Bor, excused, skipped)
        });
        self.assume(excused, true)
    }

    /// The first value of `counter` for which `stays` is false, as a polynomial that dependence
    /// tests can relate to the addresses.
    pub(super) fn back_edges(&mut self, stays: NodeId, counter: NodeId) -> Option<Poly> {
        let symbol = counter.symbol();
        if let Some((gap, ty)) = self.try_claims(|lifter| lifter.gap(stays, IntCC::NotEqual)) {
            let step = gap
                .coefficient(symbol)
                .as_constant()
                .filter(|&step| step != 0 && step != i64::MIN)?;
            let mut distance = (&gap.without(symbol) * -step.signum()).wrapped(ty.bits());
            let most = mask(ty.bits()).min(FAR as u64) as i64;
            if let Some(constant) = distance.as_constant().filter(|_| ty != I64) {
                distance = Poly::constant(constant & most);
            }
            self.claim_within(&distance, 0, most);
            let count = self.divide(&distance, &Poly::constant(step.abs()))?;
            if !waived("count-lands-on-bound") {
                self.claim(&(&count * step.abs()) - &distance);
            }
            return Some(count);
        }
        let margin = self.margin(stays, false)?;
        let step = -&margin.coefficient(symbol);
        (self.nodes.is_fixed(&step) && step.as_constant().is_none_or(|step| step > 0))
            .then_some(())?;
        if !waived("count-step-positive") {
            self.claim(&step + -1);
        }
        let distance = &margin.without(symbol) + &step;
        if !waived("count-not-negative") {
            self.claim(distance.clone());
        }
        self.divide(&distance, &step)
    }

    /// The quotient, rounded down, of a polynomial that is not negative by one that is positive.
    fn divide(&mut self, dividend: &Poly, divisor: &Poly) -> Option<Poly> {
        let nodes = &mut self.nodes;
        let quotient = match divisor.as_constant() {
            Some(divisor) => nodes.quotient(dividend, divisor),
            None => {
                // The guard divides before it has checked the divisor.
                let divisor = nodes.combine(Opcode::Umax, divisor, &Poly::constant(1));
                nodes.combine(Opcode::Udiv, dividend, &divisor)
            }
        };
        let affine = quotient.symbols().all(|symbol| {
            nodes.is_counter(symbol) || nodes[NodeId::of(symbol)].fixed || dividend.mentions(symbol)
        });
        affine.then_some(quotient)
    }
}
