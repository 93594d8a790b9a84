//! The one expander: turns an expression of scalar evolution back into instructions.
//!
//! The expression must hold no counter, and its values must dominate the cursor. Those of a loop's
//! counts and exit values dominate its preheader, and belong to no loop that the preheader is
//! outside of, so expanding there keeps LCSSA. Cranelift later sinks the code to its first use.
//! Nothing emitted can trap.

use crate::analysis::scev::{Atom, Expr, Exprs, Sign, factorial_parts};
use crate::ir::fold::iconst;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{Function, Inst, InstBuilder, Opcode, Type, Value, types};
use rustc_hash::FxHashMap;

pub struct Expander<'a> {
    exprs: &'a Exprs,
    pub at: FuncCursor<'a>,
    done: FxHashMap<Expr, Value>,
}

impl<'a> Expander<'a> {
    /// Emits before `inst`.
    pub fn before(func: &'a mut Function, exprs: &'a Exprs, inst: Inst) -> Self {
        let srcloc = func.srcloc(inst);
        let at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(inst);
        Expander { exprs, at, done: FxHashMap::default() }
    }

    pub fn expand(&mut self, expr: Expr) -> Value {
        if let Some(&value) = self.done.get(&expr) {
            return value;
        }
        let exprs = self.exprs;
        let ty = Type::int(exprs.bits(expr) as u16).expect("expressions are as wide as values");
        let mut sum = None;
        // The constant goes last, where Cranelift can fold it into an address.
        for &(monomial, coefficient) in exprs.poly(expr).terms().iter().rev() {
            let subtracted = coefficient < 0 && sum.is_some() && monomial.degree() > 0;
            let factor = if subtracted { coefficient.wrapping_neg() } else { coefficient };
            let mut product = None;
            for symbol in monomial.symbols() {
                let atom = self.atom(exprs.atom(symbol), ty);
                product = Some(product.map_or(atom, |so_far| self.at.ins().imul(so_far, atom)));
            }
            let term = match product {
                Some(product) if factor == 1 => product,
                Some(product) => self.with_constant(Opcode::Imul, product, factor as u64),
                None => iconst(&mut self.at, ty, factor as u64),
            };
            let opcode = if subtracted { Opcode::Isub } else { Opcode::Iadd };
            sum = Some(sum.map_or(term, |sum| self.binary(opcode, sum, term)));
        }
        let value = sum.unwrap_or_else(|| iconst(&mut self.at, ty, 0));
        self.done.insert(expr, value);
        value
    }

    fn atom(&mut self, atom: Atom, ty: Type) -> Value {
        let (value, sign) = match atom {
            Atom::Value(value, ..) => (value, Sign::Unsigned),
            Atom::Extend(sign, inner) => (self.expand(inner), sign),
            Atom::Choose(n, k) => {
                let n = self.expand(n);
                let n = self.resize(n, Sign::Unsigned, types::I64);
                (self.choose(n, k), Sign::Unsigned)
            }
            Atom::Op(opcode, a, b) => {
                let left = self.expand(a);
                let value = match self.exprs.as_constant(b) {
                    Some(divisor) if opcode == Opcode::Udiv && divisor.is_power_of_two() => {
                        self.with_constant(Opcode::Ushr, left, divisor.ilog2().into())
                    }
                    _ => {
                        let right = self.expand(b);
                        self.binary(opcode, left, right)
                    }
                };
                (value, Sign::Unsigned)
            }
            Atom::Counter(..) => unreachable!("only invariant expressions are expanded"),
        };
        self.resize(value, sign, ty)
    }

    /// `C(n, k)` modulo 2^64, with no wider arithmetic.
    fn choose(&mut self, n: Value, k: u32) -> Value {
        let factor = |this: &mut Self, i: u32| this.with_constant(Opcode::Isub, n, i.into());
        let (twos, odd_inverse) = factorial_parts(k);
        if twos == 1 {
            // Halve whichever of `n` and `n - 1` is even; the other one is `(n - 1) | 1`.
            let (half, previous) = (self.with_constant(Opcode::Ushr, n, 1), factor(self, 1));
            let odd = self.with_constant(Opcode::Bor, previous, 1);
            let pairs = self.at.ins().imul(half, odd);
            if k == 2 {
                return pairs;
            }
            let third = factor(self, 2);
            let product = self.at.ins().imul(pairs, third);
            return self.with_constant(Opcode::Imul, product, odd_inverse);
        }
        // Multiply the odd parts of the factors, and count their twos apart.
        let mut product = iconst(&mut self.at, types::I64, odd_inverse);
        let mut shift = iconst(&mut self.at, types::I64, u64::from(twos).wrapping_neg());
        for i in 0..k {
            let whole = factor(self, i);
            let zeros = self.at.ins().ctz(whole);
            let odd = self.at.ins().ushr(whole, zeros);
            (product, shift) = (self.at.ins().imul(product, odd), self.at.ins().iadd(shift, zeros));
        }
        self.at.ins().ishl(product, shift)
    }

    pub fn resize(&mut self, value: Value, sign: Sign, ty: Type) -> Value {
        match self.at.func.dfg.value_type(value).bits().cmp(&ty.bits()) {
            std::cmp::Ordering::Equal => value,
            std::cmp::Ordering::Greater => self.at.ins().ireduce(ty, value),
            std::cmp::Ordering::Less if sign == Sign::Signed => self.at.ins().sextend(ty, value),
            std::cmp::Ordering::Less => self.at.ins().uextend(ty, value),
        }
    }

    pub fn with_constant(&mut self, opcode: Opcode, a: Value, b: u64) -> Value {
        let ty = self.at.func.dfg.value_type(a);
        let b = iconst(&mut self.at, ty, b);
        self.binary(opcode, a, b)
    }

    fn binary(&mut self, opcode: Opcode, a: Value, b: Value) -> Value {
        let ty = self.at.func.dfg.value_type(a);
        let (inst, dfg) = self.at.ins().Binary(opcode, ty, a, b);
        dfg.first_result(inst)
    }
}
