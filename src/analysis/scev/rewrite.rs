//! Substitution in expressions, and their evaluation.

use super::roots::choose;
use super::{Atom, Expr, Exprs, Sign};
use crate::analysis::flow::LoopId;
use crate::analysis::poly::Poly;
use crate::ir::fold::{binary, mask};

/// What [`Exprs::rewrite`] puts for a value or counter, at a width. `None` fails the rewrite.
pub type Leaves<'a> = dyn Fn(&mut Exprs, Atom, u32) -> Option<Expr> + 'a;

impl Exprs {
    /// The polynomial of `expr`, at `bits`, with each of its own atoms replaced.
    pub fn map_atoms(
        &mut self,
        expr: Expr,
        bits: u32,
        replace: &mut dyn FnMut(&mut Exprs, Atom) -> Option<Expr>,
    ) -> Option<Expr> {
        let poly = self.poly(expr).clone();
        let mut sum = Poly::constant(poly.constant_term());
        for &(monomial, coefficient) in poly.terms() {
            let mut product = None;
            for symbol in monomial.symbols() {
                let factor = replace(self, self.atom(symbol))?;
                product = Some(product.map_or(Some(factor), |so_far| self.mul(so_far, factor))?);
            }
            if let Some(product) = product {
                sum = sum.plus_scaled(self.poly(product), coefficient);
            }
        }
        let sum = self.intern(sum, bits);
        self.bounded(sum)
    }

    /// Replaces the values and counters of the loop, wherever they are nested in `expr`.
    pub fn rewrite(&mut self, expr: Expr, id: LoopId, leaves: &Leaves) -> Option<Expr> {
        if self.is_invariant(expr, id) {
            return Some(expr);
        }
        let bits = self.bits(expr);
        self.map_atoms(expr, bits, &mut |exprs, atom| {
            let whole = match atom {
                Atom::Value(_, _, Some(of)) | Atom::Counter(of, _) if of == id => {
                    leaves(exprs, atom, bits)?
                }
                Atom::Value(..) | Atom::Counter(..) => exprs.of_atom(atom, bits),
                Atom::Choose(n, k) => {
                    let n = exprs.rewrite(n, id, leaves)?;
                    exprs.choose(n, k, bits)
                }
                Atom::Extend(sign, inner) => {
                    let inner = exprs.rewrite(inner, id, leaves)?;
                    exprs.resize(inner, sign, bits)
                }
                Atom::Op(opcode, a, b) => {
                    let (a, b) = (exprs.rewrite(a, id, leaves)?, exprs.rewrite(b, id, leaves)?);
                    exprs.op(opcode, a, b)
                }
            };
            Some(exprs.resize(whole, Sign::Unsigned, bits))
        })
    }

    fn choose(&mut self, n: Expr, k: u32, bits: u32) -> Expr {
        match self.as_constant(n) {
            _ if k == 1 => self.resize(n, Sign::Unsigned, bits),
            Some(n) => self.constant(choose(n.into(), k).into(), bits),
            None => self.of_atom(Atom::Choose(n, k), bits),
        }
    }

    /// The value of `expr` after the loop has taken its back edge `n` times, if nothing but its
    /// counters varies in it.
    pub fn at_iteration(&mut self, expr: Expr, id: LoopId, n: Expr) -> Option<Expr> {
        self.rewrite(expr, id, &|exprs, atom, bits| match atom {
            Atom::Counter(_, k) => Some(exprs.choose(n, k, bits)),
            _ => None,
        })
    }

    /// The bits of `expr`, given each value and each loop's iteration number.
    pub fn evaluate(&self, expr: Expr, leaf: &dyn Fn(Atom) -> Option<u64>) -> Option<u64> {
        let mut sum = 0u64;
        for &(monomial, coefficient) in self.poly(expr).terms() {
            let mut product = coefficient as u64;
            for atom in monomial.symbols().map(|symbol| self.atom(symbol)) {
                product = product.wrapping_mul(match atom {
                    Atom::Value(..) => leaf(atom)?,
                    Atom::Counter(_, k) => choose(leaf(atom)?.into(), k),
                    Atom::Choose(n, k) => choose(self.evaluate(n, leaf)?.into(), k),
                    Atom::Extend(sign, e) => {
                        sign.read(self.evaluate(e, leaf)?, self.bits(e)) as u64
                    }
                    Atom::Op(opcode, a, b) => binary(
                        opcode,
                        self.evaluate(a, leaf)?,
                        self.evaluate(b, leaf)?,
                        self.bits(a),
                    )?,
                });
            }
            sum = sum.wrapping_add(product);
        }
        Some(sum & mask(self.bits(expr)))
    }
}
