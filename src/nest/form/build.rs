//! Constructors that bring expressions to a normal form, modulo the width of their type.
//!
//! Integer arithmetic on counters and fixed values becomes a polynomial. A sum of data and a
//! polynomial is one `iadd` with the polynomial second. Comparisons lose their extensions, and
//! selects that are minima, maxima or absolute values say so.

use super::nodes::{Kind, NodeId, Nodes, Op};
use crate::analysis::poly::{Poly, Symbol};
use crate::ir::fold::{self, is_word, mask};
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{Opcode, Type};

pub fn is_signed(cc: IntCC) -> bool {
    cc != cc.unsigned()
}

impl Nodes {
    pub fn int(&mut self, ty: Type, value: i64) -> NodeId {
        self.affine(ty, Poly::constant(value))
    }

    /// An integer constant, read as signed.
    pub fn constant(&self, id: NodeId) -> Option<i64> {
        let (lo, hi) = self[id].range;
        (lo == hi).then_some(lo)
    }

    pub fn affine(&mut self, ty: Type, poly: Poly) -> NodeId {
        let poly = poly.wrapped(ty.bits());
        match poly.as_symbol().map(NodeId::of) {
            Some(id) if ty == I64 => return id,
            Some(id) => {
                if let Some((Opcode::Sextend | Opcode::Uextend, &[narrow])) = self.plain(id)
                    && self[narrow].ty == ty
                {
                    return narrow;
                }
            }
            None => {}
        }
        self.intern(Kind::Affine(poly), ty)
    }

    /// A symbol with the node's value, read as signed.
    pub fn symbol(&mut self, id: NodeId) -> Poly {
        match self[id].ty {
            I64 => self.as_poly(id),
            _ => self.raw(Op::Plain(Opcode::Sextend), I64, &[id]).poly(),
        }
    }

    /// The polynomial that a 64-bit node is, or else its own symbol.
    pub fn as_poly(&self, id: NodeId) -> Poly {
        if let Kind::Affine(poly) = &self[id].kind { poly.clone() } else { id.poly() }
    }

    /// The node as a polynomial in counters and fixed symbols, modulo its width.
    pub fn poly(&mut self, id: NodeId) -> Option<Poly> {
        match &self[id].kind {
            Kind::Affine(poly) => Some(poly.clone()),
            Kind::Counter(_) => Some(id.poly()),
            _ if !self[id].fixed || !is_word(self[id].ty) => None,
            _ => Some(self.constant(id).map_or_else(|| self.symbol(id), Poly::constant)),
        }
    }

    /// The node as data plus a polynomial.
    pub fn split(&mut self, id: NodeId) -> (Option<NodeId>, Poly) {
        if let Some(poly) = self.poly(id) {
            return (None, poly);
        }
        if let Some((Opcode::Iadd, &[data, rest])) = self.plain(id)
            && let Some(poly) = self.poly(rest)
        {
            return (Some(data), poly);
        }
        (Some(id), Poly::default())
    }

    pub fn join(&mut self, ty: Type, data: Option<NodeId>, poly: Poly) -> NodeId {
        let rest = self.affine(ty, poly);
        match data {
            None => rest,
            Some(data) if self.constant(rest) == Some(0) => data,
            Some(data) => self.raw(Op::Plain(Opcode::Iadd), ty, &[data, rest]),
        }
    }

    pub fn unary(&mut self, opcode: Opcode, ty: Type, arg: NodeId) -> NodeId {
        self.apply(Op::Plain(opcode), ty, &[arg])
    }

    pub fn binary(&mut self, opcode: Opcode, a: NodeId, b: NodeId) -> NodeId {
        self.apply(Op::Plain(opcode), self[a].ty, &[a, b])
    }

    pub fn select(&mut self, cond: NodeId, a: NodeId, b: NodeId) -> NodeId {
        self.apply(Op::Plain(Opcode::Select), self[a].ty, &[cond, a, b])
    }

    /// A symbol for `opcode` applied to two 64-bit polynomials.
    pub fn combine(&mut self, opcode: Opcode, a: &Poly, b: &Poly) -> Poly {
        let (a, b) = (self.affine(I64, a.clone()), self.affine(I64, b.clone()));
        let result = self.binary(opcode, a, b);
        self.symbol(result)
    }

    /// The quotient of a polynomial that is not negative, rounded down.
    pub fn quotient(&mut self, dividend: &Poly, divisor: i64) -> Poly {
        match dividend.variable_part().divided(divisor) {
            Some(whole) => &whole + dividend.constant_term().div_euclid(divisor),
            None => self.combine(Opcode::Udiv, dividend, &Poly::constant(divisor)),
        }
    }

    /// The dividend and the divisor, if the symbol is a [`quotient`](Nodes::quotient) of counters.
    pub fn as_quotient(&self, symbol: Symbol) -> Option<(Poly, i64)> {
        let node = Some(NodeId::of(symbol)).filter(|&id| !self[id].fixed && !self[id].data)?;
        let (Opcode::Ushr, &[whole, by]) = self.plain(node)? else { return None };
        Some((self.as_poly(whole), 1 << self.constant(by).filter(|by| (0..8).contains(by))?))
    }

    /// Whether `a cc b` for two 64-bit polynomials.
    pub fn compare(&mut self, cc: IntCC, a: &Poly, b: &Poly) -> NodeId {
        let (a, b) = (self.affine(I64, a.clone()), self.affine(I64, b.clone()));
        self.icmp(cc, a, b)
    }

    /// An `i8` that is 1 where the node is not zero, and otherwise 0.
    pub fn truth(&mut self, id: NodeId) -> NodeId {
        let ty = self[id].ty;
        match self.plain(id) {
            _ if ty == I8 && self.is_boolean(id) => id,
            Some((Opcode::Uextend | Opcode::Sextend, &[narrow])) => self.truth(narrow),
            Some((opcode @ (Opcode::Band | Opcode::Bor | Opcode::Bxor), &[a, b]))
                if self.is_boolean(a) && self.is_boolean(b) =>
            {
                self.truths.get(&id).copied().unwrap_or_else(|| {
                    let (a, b) = (self.truth(a), self.truth(b));
                    let truth = self.binary(opcode, a, b);
                    self.truths.insert(id, truth);
                    truth
                })
            }
            _ if self.constant(id).is_some() => self.int(I8, (self[id].range.0 != 0).into()),
            _ => {
                let zero = self.zero(ty);
                self.raw(Op::Icmp(IntCC::NotEqual), I8, &[id, zero])
            }
        }
    }

    /// For a fixed condition, a polynomial that is not negative when it differs from `taken`.
    pub fn skipped_if(&mut self, cond: NodeId, taken: bool) -> Option<Poly> {
        let truth = self[cond].fixed.then(|| self.symbol(cond))?;
        Some(if taken { -&truth } else { &truth + -1 })
    }

    /// The opposite of a [`truth`](Nodes::truth).
    pub fn not(&mut self, cond: NodeId) -> NodeId {
        match self[cond].kind.clone() {
            Kind::Apply(Op::Icmp(cc), args) => self.raw(Op::Icmp(cc.complement()), I8, &args),
            _ => {
                let one = self.int(I8, 1);
                self.binary(Opcode::Bxor, cond, one)
            }
        }
    }

    pub fn zero(&mut self, ty: Type) -> NodeId {
        if is_word(ty) { self.int(ty, 0) } else { self.raw(Op::Bits(0), ty, &[]) }
    }

    pub fn icmp(&mut self, cc: IntCC, a: NodeId, b: NodeId) -> NodeId {
        let ty = self[a].ty;
        match (self.constant(a), self.constant(b)) {
            _ if !is_word(ty) => return self.raw(Op::Icmp(cc), I8, &[a, b]),
            (Some(x), Some(y)) => {
                let [x, y] = [x, y].map(|value| value as u64 & mask(ty.bits()));
                return self.int(I8, fold::compare(cc, x, y, ty.bits()).into());
            }
            (Some(_), None) => return self.icmp(cc.swap_args(), b, a),
            (None, Some(0))
                if matches!(cc, IntCC::Equal | IntCC::NotEqual) && self.is_boolean(a) =>
            {
                let truth = self.truth(a);
                return if cc == IntCC::Equal { self.not(truth) } else { truth };
            }
            _ => {}
        }
        self.raw(Op::Icmp(cc), I8, &[a, b])
    }

    pub fn apply(&mut self, op: Op, ty: Type, args: &[NodeId]) -> NodeId {
        let simpler = match (op, args) {
            (Op::Icmp(cc), &[a, b]) if ty == I8 => Some(self.icmp(cc, a, b)),
            (Op::Plain(Opcode::Select), &[cond, a, b]) => Some(self.simplify_select(cond, a, b)),
            (Op::Plain(opcode), &[a]) if is_word(ty) && is_word(self[a].ty) => {
                self.simplify_unary(opcode, ty, a)
            }
            (Op::Plain(opcode), &[a, b]) if is_word(ty) && is_word(self[b].ty) => {
                self.simplify_binary(opcode, ty, a, b)
            }
            _ => None,
        };
        simpler.unwrap_or_else(|| match (op, args) {
            (Op::Plain(opcode), &[a, b]) if commutes(opcode) && self.rank(a) > self.rank(b) => {
                self.raw(op, ty, &[b, a])
            }
            _ => self.raw(op, ty, args),
        })
    }

    /// The order of commuting operands: constants last, after other polynomials.
    fn rank(&self, id: NodeId) -> (bool, bool, NodeId) {
        let node = &self[id];
        (
            self.constant(id).is_some(),
            node.fixed || matches!(node.kind, Kind::Affine(_) | Kind::Counter(_)),
            id,
        )
    }

    fn simplify_unary(&mut self, opcode: Opcode, ty: Type, a: NodeId) -> Option<NodeId> {
        use Opcode::*;
        let from = self[a].ty;
        if let Some(value) = self.constant(a) {
            let result = fold::unary(opcode, value as u64 & mask(from.bits()), from.bits())?;
            return Some(self.int(ty, result as i64));
        }
        if let Some((inner @ (Uextend | Sextend | Ireduce), &[source])) = self.plain(a) {
            let bits = self[source].ty.bits();
            match (opcode, inner) {
                (Ireduce, Uextend | Sextend) if bits < ty.bits() => {
                    return Some(self.unary(inner, ty, source));
                }
                (Ireduce, _) => return Some(self.resize(source, ty)),
                (Uextend | Sextend, Uextend) | (Sextend, Sextend) => {
                    return Some(self.unary(inner, ty, source));
                }
                (Uextend | Sextend, Ireduce)
                    if bits == ty.bits() && self.fits(source, from.bits(), opcode == Sextend) =>
                {
                    return Some(source);
                }
                _ => {}
            }
        }
        let poly = match (opcode, &self[a].kind) {
            (Ireduce, _) => self.poly(a)?,
            (Ineg, _) => -&self.poly(a)?,
            (Bnot, _) => &-&self.poly(a)? + -1,
            (Uextend | Sextend, Kind::Affine(poly)) => {
                let ((lo, hi), half) = (self.interval(poly), 1i128 << (from.bits() - 1));
                let least = if opcode == Sextend { -half } else { 0 };
                (lo >= least && hi < least + 2 * half).then(|| poly.clone())?
            }
            _ => return None,
        };
        Some(self.affine(ty, poly))
    }

    /// The low bits of a node that is at least as wide as `ty`.
    pub fn resize(&mut self, id: NodeId, ty: Type) -> NodeId {
        if self[id].ty == ty { id } else { self.unary(Opcode::Ireduce, ty, id) }
    }

    fn simplify_binary(
        &mut self,
        opcode: Opcode,
        ty: Type,
        a: NodeId,
        b: NodeId,
    ) -> Option<NodeId> {
        use Opcode::*;
        let bits = ty.bits();
        let (a, b) = if commutes(opcode) && self.rank(a) > self.rank(b) { (b, a) } else { (a, b) };
        let constant = self.constant(b).map(|value| value as u64 & mask(self[b].ty.bits()));
        if let (Some(x), Some(y)) = (self.constant(a), constant) {
            return Some(
                self.int(ty, fold::binary(opcode, x as u64 & mask(bits), y, bits)? as i64),
            );
        }
        let (ra, rb) = (self[a].range, self[b].range);
        let poly = match (opcode, constant) {
            (Iadd | Isub, _) => {
                let ((data, left), right) = (self.split(a), self.poly(b)?);
                let sum = left.plus_scaled(&right, if opcode == Iadd { 1 } else { -1 });
                return sum.is_small().then(|| self.join(ty, data, sum));
            }
            (Imul | Udiv, Some(1)) | (Bor | Bxor | Ishl | Ushr | Sshr, Some(0)) => return Some(a),
            (Smin, _) if ra.1 <= rb.0 => return Some(a),
            (Smax, _) if ra.0 >= rb.1 => return Some(a),
            (Imul, _) => self.poly(a)?.times(&self.poly(b)?)?,
            (Ishl, Some(by)) => {
                let by = by as u32 % bits;
                &self.poly(a).or_else(|| self.complement(a, bits - by))? * 1i64.wrapping_shl(by)
            }
            (Udiv, Some(by)) if by.is_power_of_two() => {
                let shift = self.int(ty, by.trailing_zeros().into());
                return Some(self.binary(Ushr, a, shift));
            }
            (Band, Some(low))
                if low.wrapping_add(1).is_power_of_two() && ra.0 >= 0 && ra.1 as u64 <= low =>
            {
                return Some(a);
            }
            (Bxor, Some(_))
                if self.plain(a).is_some_and(|(op, args)| op == Bxor && args[1] == b) =>
            {
                return Some(self.operands(a)[0]);
            }
            (Bxor, Some(flipped)) => self.flip(a, flipped, bits)?,
            // LLVM writes an addition as `or` when no carry can arise.
            (Bor, Some(low)) if low < 1 << 16 => {
                let (poly, unit) = (self.poly(a)?, (low + 1).next_power_of_two() as i64);
                poly.variable_part().divided(unit)?;
                &poly + (low as i64 & !poly.constant_term())
            }
            _ => return None,
        };
        Some(self.affine(ty, poly))
    }

    /// The low `bits` bits of a polynomial with some bits flipped.
    fn complement(&mut self, id: NodeId, bits: u32) -> Option<Poly> {
        let (Opcode::Bxor, &[a, flipped]) = self.plain(id)? else { return None };
        self.flip(a, self.constant(flipped)? as u64, bits)
    }

    /// LLVM writes `c - x` as `x ^ c` when `c` has every bit that `x` may have.
    fn flip(&mut self, a: NodeId, flipped: u64, bits: u32) -> Option<Poly> {
        let poly = self.poly(a).filter(|_| !self[a].fixed)?;
        let zeros = poly.terms().iter().map(|term| term.1.trailing_zeros()).min()?;
        let spared = if zeros == 0 { 0 } else { mask(zeros) };
        ((flipped | spared) & mask(bits) == mask(bits)).then(|| &-&poly + flipped as i64)
    }

    fn simplify_select(&mut self, cond: NodeId, a: NodeId, b: NodeId) -> NodeId {
        let (cond, ty) = (self.truth(cond), self[a].ty);
        match self.constant(cond) {
            Some(0) => return b,
            Some(_) => return a,
            None if a == b => return a,
            None => {}
        }
        if is_word(ty) {
            let ((data, left), (other, right)) = (self.split(a), self.split(b));
            let difference = &left - &right;
            // A choice between two addresses on a fixed condition is still an address.
            if data == other && self[cond].fixed && self.is_fixed(&difference) && !self[a].fixed {
                let (step, zero) = (self.affine(ty, difference), self.zero(ty));
                let step = self.raw(Op::Plain(Opcode::Select), ty, &[cond, step, zero]);
                return self.binary(Opcode::Iadd, b, step);
            }
            if let Some(simple) = self.extremum(cond, a, b) {
                return simple;
            }
        }
        self.raw(Op::Plain(Opcode::Select), ty, &[cond, a, b])
    }

    /// `x > high ? high : max(x, low)` and its mirror images, as one limit around the other.
    fn clamp(
        &mut self,
        cc: IntCC,
        [x, limit]: [NodeId; 2],
        a: NodeId,
        b: NodeId,
    ) -> Option<NodeId> {
        use IntCC::*;
        let (cc, inner) =
            if a == limit { (cc, b) } else { (b == limit).then(|| (cc.complement(), a))? };
        let (opcode, &[limited, other]) = self.plain(inner)? else { return None };
        let (own, other) = (self.constant(limit)?, self.constant(other).filter(|_| limited == x)?);
        let outer = match (cc, opcode) {
            (SignedGreaterThan | SignedGreaterThanOrEqual, Opcode::Smax) if other <= own => {
                Opcode::Smin
            }
            (SignedLessThan | SignedLessThanOrEqual, Opcode::Smin) if other >= own => Opcode::Smax,
            _ => return None,
        };
        Some(self.binary(outer, inner, limit))
    }

    /// `select` as a minimum, maximum or absolute value.
    fn extremum(&mut self, cond: NodeId, a: NodeId, b: NodeId) -> Option<NodeId> {
        use IntCC::*;
        let Kind::Apply(Op::Icmp(cc), ref args) = self[cond].kind else { return None };
        let (x, y) = (args[0], args[1]);
        let negates = |negative, of| match self.plain(negative) {
            Some((Opcode::Ineg, &[arg])) => arg == of,
            Some((Opcode::Isub, &[zero, arg])) => arg == of && self.constant(zero) == Some(0),
            _ => false,
        };
        match (cc, self.constant(y)) {
            (SignedLessThan | SignedLessThanOrEqual, Some(0)) if b == x && negates(a, x) => {
                return Some(self.unary(Opcode::Iabs, self[x].ty, x));
            }
            (SignedGreaterThan, Some(0 | -1)) | (SignedGreaterThanOrEqual, Some(0))
                if a == x && negates(b, x) =>
            {
                return Some(self.unary(Opcode::Iabs, self[x].ty, x));
            }
            _ => {}
        }
        if let Some(clamped) = self.clamp(cc, [x, y], a, b) {
            return Some(clamped);
        }
        // C compares after promotion. Either extension keeps unsigned order; only one keeps signed.
        let (cc, x, y) = match (self.plain(x), self.plain(y)) {
            (Some((first @ (Opcode::Uextend | Opcode::Sextend), &[p])), Some((second, &[q])))
                if first == second && self[x].ty != self[a].ty =>
            {
                (if first == Opcode::Uextend { cc.unsigned() } else { cc }, p, q)
            }
            _ => (cc, x, y),
        };
        let cc = if (a, b) == (x, y) { cc } else { ((a, b) == (y, x)).then(|| cc.swap_args())? };
        let opcode = match cc {
            SignedLessThan | SignedLessThanOrEqual => Opcode::Smin,
            SignedGreaterThan | SignedGreaterThanOrEqual => Opcode::Smax,
            UnsignedLessThan | UnsignedLessThanOrEqual => Opcode::Umin,
            UnsignedGreaterThan | UnsignedGreaterThanOrEqual => Opcode::Umax,
            Equal | NotEqual => return None,
        };
        Some(self.binary(opcode, a, b))
    }
}

/// Swapping the operands of a float operation can change only a NaN's payload.
pub fn commutes(opcode: Opcode) -> bool {
    use Opcode::*;
    matches!(opcode, Iadd | Imul | Band | Bor | Bxor | Smin | Smax | Umin | Umax | Fadd | Fmul)
}
