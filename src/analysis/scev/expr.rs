//! Interned expressions: polynomials, modulo a power of two, over atoms.
//!
//! Every atom stands for an integer, and an expression for the low bits of its polynomial. So
//! truncation only narrows the coefficients. The recurrence `{a,+,b,+,c}` is the polynomial
//! `a + b*C(n,1) + c*C(n,2)` in the loop's iteration number `n`. Binomials keep that form unique
//! under wrapping, where powers of `n` would not.

use super::roots::choose;
use crate::analysis::flow::LoopId;
use crate::analysis::poly::{Monomial, Poly, Symbol};
use crate::ir::fold::{binary, mask, signed};
use cranelift_codegen::ir::{Opcode, Value};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

/// The highest degree of a recurrence.
pub const MAX_ORDER: u32 = 8;
/// The most terms and atoms in an expression written out as a tree. It bounds every recursion.
const MAX_WEIGHT: u32 = 96;

/// An expression. Two that are equal as polynomials have the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Expr(u32);

/// How bits are read as an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sign {
    Unsigned,
    Signed,
}

impl Sign {
    pub fn other(self) -> Sign {
        if self == Sign::Signed { Sign::Unsigned } else { Sign::Signed }
    }

    /// The least and greatest integer of `bits` bits.
    pub fn limits(self, bits: u32) -> (i128, i128) {
        let low = if self == Sign::Signed { -(1 << (bits - 1)) } else { 0 };
        (low, low + i128::from(mask(bits)))
    }

    pub fn read(self, value: u64, bits: u32) -> i128 {
        if self == Sign::Signed { signed(value, bits).into() } else { (value & mask(bits)).into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Atom {
    /// A value that is not looked into, with its width and the loop that defines it.
    Value(Value, u32, Option<LoopId>),
    /// `C(n, k)`, where the loop has taken its back edge `n` times.
    Counter(LoopId, u32),
    /// `C(n, k)` for an unsigned `n` and `k > 1`.
    Choose(Expr, u32),
    /// A narrower expression, read as an integer.
    Extend(Sign, Expr),
    /// An operation that cannot trap: a minimum, a maximum, a division or a bitwise one.
    Op(Opcode, Expr, Expr),
}

pub fn commutes(opcode: Opcode) -> bool {
    use Opcode::*;
    matches!(opcode, Umin | Umax | Smin | Smax | Band | Bor | Bxor)
}

type Term = (Monomial, i64);

struct Node {
    poly: Poly,
    bits: u32,
    scope: Option<LoopId>,
    weight: u32,
}

/// The table of expressions. It borrows nothing, so it can outlive an edit of the function.
#[derive(Default)]
pub struct Exprs {
    nodes: Vec<Node>,
    ids: FxHashMap<(Poly, u32), Expr>,
    /// Each with its scope and weight.
    atoms: Vec<(Atom, Option<LoopId>, u32)>,
    symbols: FxHashMap<Atom, Symbol>,
}

impl Exprs {
    fn node(&self, expr: Expr) -> &Node {
        &self.nodes[expr.0 as usize]
    }

    pub fn poly(&self, expr: Expr) -> &Poly {
        &self.node(expr).poly
    }

    pub fn bits(&self, expr: Expr) -> u32 {
        self.node(expr).bits
    }

    /// The innermost loop in which `expr` varies.
    pub fn scope(&self, expr: Expr) -> Option<LoopId> {
        self.node(expr).scope
    }

    /// Whether `expr`, which has a meaning inside the loop, is the same in all its iterations.
    pub fn is_invariant(&self, expr: Expr, id: LoopId) -> bool {
        self.scope(expr) < Some(id)
    }

    /// Roughly the number of instructions that compute `expr`.
    pub fn weight(&self, expr: Expr) -> u32 {
        self.node(expr).weight
    }

    /// `expr`, if it is small enough to build on.
    pub fn bounded(&self, expr: Expr) -> Option<Expr> {
        (self.weight(expr) <= MAX_WEIGHT && self.poly(expr).is_small()).then_some(expr)
    }

    pub fn atom(&self, symbol: Symbol) -> Atom {
        self.atoms[symbol as usize].0
    }

    pub fn as_atom(&self, expr: Expr) -> Option<Atom> {
        self.poly(expr).as_symbol().map(|symbol| self.atom(symbol))
    }

    pub fn as_constant(&self, expr: Expr) -> Option<u64> {
        Some(self.poly(expr).as_constant()? as u64 & mask(self.bits(expr)))
    }

    pub fn intern(&mut self, poly: Poly, bits: u32) -> Expr {
        *self.ids.entry((poly.wrapped(bits), bits)).or_insert_with_key(|(poly, _)| {
            let atoms = || poly.symbols().map(|symbol| self.atoms[symbol as usize]);
            let scope = atoms().map(|atom| atom.1).max().flatten();
            let weight = poly.terms().len() as u32 + atoms().map(|atom| atom.2).sum::<u32>();
            self.nodes.push(Node { poly: poly.clone(), bits, scope, weight });
            Expr(self.nodes.len() as u32 - 1)
        })
    }

    fn symbol(&mut self, atom: Atom) -> Symbol {
        let (scope, weight) = match atom {
            Atom::Value(_, _, scope) => (scope, 1),
            Atom::Counter(id, _) => (Some(id), 1),
            Atom::Choose(n, k) => (self.scope(n), self.weight(n) + 2 * k),
            Atom::Extend(_, inner) => (self.scope(inner), self.weight(inner)),
            Atom::Op(_, a, b) => {
                (self.scope(a).max(self.scope(b)), self.weight(a) + self.weight(b))
            }
        };
        *self.symbols.entry(atom).or_insert_with(|| {
            self.atoms.push((atom, scope, weight));
            self.atoms.len() as Symbol - 1
        })
    }

    pub fn of_atom(&mut self, atom: Atom, bits: u32) -> Expr {
        let symbol = self.symbol(atom);
        self.intern(Poly::symbol(symbol), bits)
    }

    pub fn constant(&mut self, value: i128, bits: u32) -> Expr {
        self.intern(Poly::constant(value as i64), bits)
    }

    /// `a + b * factor`.
    pub fn plus_scaled(&mut self, a: Expr, b: Expr, factor: i64) -> Expr {
        self.intern(self.poly(a).plus_scaled(self.poly(b), factor), self.bits(a))
    }

    pub fn add(&mut self, a: Expr, b: Expr) -> Expr {
        self.plus_scaled(a, b, 1)
    }

    pub fn sub(&mut self, a: Expr, b: Expr) -> Expr {
        self.plus_scaled(a, b, -1)
    }

    /// `a * factor + offset`.
    pub fn linear(&mut self, a: Expr, factor: i64, offset: i64) -> Expr {
        self.intern(Poly::constant(offset).plus_scaled(self.poly(a), factor), self.bits(a))
    }

    pub fn mul(&mut self, a: Expr, b: Expr) -> Option<Expr> {
        let mut product = self.poly(a).times(self.poly(b))?;
        // C(n,i) * C(n,j) is the sum over k of C(k,i) * C(i,k-j) * C(n,k).
        while let Some((term, rest, id, i, j)) = self.repeated_counter(&product) {
            (i + j <= MAX_ORDER).then_some(())?;
            product = product.filter(|monomial, _| monomial != term.0);
            for k in i.max(j)..=i + j {
                let counter = Poly::symbol(self.symbol(Atom::Counter(id, k)));
                let factor = choose(k.into(), i) * choose(i.into(), k - j);
                let part = Poly::term(rest, term.1).times(&counter)?;
                product = product.plus_scaled(&part, factor as i64);
            }
        }
        let product = self.intern(product, self.bits(a));
        self.bounded(product)
    }

    /// A term with two counters of one loop: its other factors, the loop and the two orders.
    fn repeated_counter(&self, poly: &Poly) -> Option<(Term, Monomial, LoopId, u32, u32)> {
        poly.terms().iter().find_map(|&term| {
            term.0.symbols().find_map(|symbol| {
                let Atom::Counter(id, i) = self.atom(symbol) else { return None };
                let (j, rest) = self.split_counter(term.0.without(symbol)?, id);
                (j > 0).then_some((term, rest, id, i, j))
            })
        })
    }

    /// The order of the loop's counter in `monomial`, or 0, and the other factors.
    fn split_counter(&self, monomial: Monomial, id: LoopId) -> (u32, Monomial) {
        let split = monomial.symbols().find_map(|symbol| match self.atom(symbol) {
            Atom::Counter(of, k) if of == id => Some((k, monomial.without(symbol)?)),
            _ => None,
        });
        split.unwrap_or((0, monomial))
    }

    /// The invariant `[a, b, ...]` for which `expr` is `{a,+,b,+,...}` of the loop.
    pub fn chain(&mut self, expr: Expr, id: LoopId) -> Option<SmallVec<[Expr; 3]>> {
        let mut parts: SmallVec<[Poly; 2]> = smallvec![Poly::default()];
        for &(monomial, coefficient) in self.poly(expr).terms() {
            let (k, rest) = self.split_counter(monomial, id);
            rest.symbols().all(|symbol| self.atoms[symbol as usize].1 < Some(id)).then_some(())?;
            parts.resize(parts.len().max(k as usize + 1), Poly::default());
            parts[k as usize] = &parts[k as usize] + &Poly::term(rest, coefficient);
        }
        let bits = self.bits(expr);
        Some(parts.into_iter().map(|part| self.intern(part, bits)).collect())
    }

    /// The start and step of `expr`, if it is affine in the loop and not invariant.
    pub fn affine(&mut self, expr: Expr, id: LoopId) -> Option<(Expr, Expr)> {
        let [start, step] = self.chain(expr, id)?[..] else { return None };
        Some((start, step))
    }

    /// The inverse of [`chain`](Exprs::chain).
    pub fn recurrence(&mut self, parts: &[Expr], id: LoopId) -> Option<Expr> {
        (parts.len() as u32 <= MAX_ORDER + 1).then_some(())?;
        let mut sum = parts[0];
        for (k, &part) in parts.iter().enumerate().skip(1) {
            let counter = self.of_atom(Atom::Counter(id, k as u32), self.bits(part));
            let term = self.mul(part, counter)?;
            sum = self.add(sum, term);
        }
        self.bounded(sum)
    }

    /// `expr` truncated to `bits`, or extended to them by `sign`.
    pub fn resize(&mut self, expr: Expr, sign: Sign, bits: u32) -> Expr {
        let from = self.bits(expr);
        if bits == from {
            return expr;
        }
        if let Some(value) = self.as_constant(expr) {
            return self.constant(sign.read(value, from), bits);
        }
        if bits > from {
            return match self.as_atom(expr) {
                Some(atom @ Atom::Extend(inner, _)) if inner == sign || sign == Sign::Signed => {
                    self.of_atom(atom, bits)
                }
                _ => self.of_atom(Atom::Extend(sign, expr), bits),
            };
        }
        let unwrapped = self.map_atoms(expr, bits, &mut |exprs, atom| {
            Some(match atom {
                Atom::Extend(sign, inner) => exprs.resize(inner, sign, bits),
                _ => exprs.of_atom(atom, bits),
            })
        });
        unwrapped.unwrap_or_else(|| self.intern(self.poly(expr).clone(), bits))
    }

    /// `opcode` applied to `a` and `b`. A divisor must not be zero.
    pub fn op(&mut self, opcode: Opcode, a: Expr, b: Expr) -> Expr {
        use Opcode::*;
        let (bits, right) = (self.bits(a), self.as_constant(b));
        if let Some(value) = self.as_constant(a).and_then(|a| binary(opcode, a, right?, bits)) {
            return self.constant(value.into(), bits);
        }
        let rank = |expr| (self.as_constant(expr).is_some(), expr);
        if commutes(opcode) && rank(b) < rank(a) {
            return self.op(opcode, b, a);
        }
        let power = |shift: u64| 1u64 << (shift % u64::from(bits));
        match (opcode, right) {
            (Umin | Umax | Smin | Smax | Band | Bor, _) if a == b => a,
            (Umax | Bor | Bxor, Some(0)) | (Udiv, Some(1)) => a,
            (Umin | Band, Some(0)) => b,
            (Bxor, Some(ones)) if ones == mask(bits) => self.linear(a, -1, -1),
            (Bor, Some(low)) if 64 - low.leading_zeros() <= self.trailing_zeros(a) => {
                self.add(a, b)
            }
            (Ishl, Some(shift)) => self.linear(a, power(shift) as i64, 0),
            (Ushr, Some(shift)) => {
                let divisor = self.constant(power(shift).into(), bits);
                self.op(Udiv, a, divisor)
            }
            _ => self.of_atom(Atom::Op(opcode, a, b), bits),
        }
    }

    /// How many low bits of `expr` are always zero.
    pub fn trailing_zeros(&self, expr: Expr) -> u32 {
        let of_atom = |symbol| match self.atom(symbol) {
            Atom::Extend(_, inner) => self.trailing_zeros(inner),
            Atom::Op(Opcode::Band, a, b) => self.trailing_zeros(a).max(self.trailing_zeros(b)),
            Atom::Op(Opcode::Umin | Opcode::Umax | Opcode::Smin | Opcode::Smax, a, b) => {
                self.trailing_zeros(a).min(self.trailing_zeros(b))
            }
            _ => 0,
        };
        let terms = self.poly(expr).terms().iter();
        let zeros =
            terms.map(|term| term.1.trailing_zeros() + term.0.symbols().map(of_atom).sum::<u32>());
        zeros.fold(self.bits(expr), u32::min)
    }
}
