//! Random expressions and statements.

use super::ast::*;
use super::draft::Draft;
use cranelift_codegen::ir::Opcode::{self, *};
use cranelift_codegen::ir::Type;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I16, I32, I64};

pub const INT_OPS: &[Opcode] =
    &[Iadd, Iadd, Iadd, Isub, Isub, Imul, Imul, Band, Bor, Bxor, Bxor, Smin, Smax, Umin, Umax];
pub const FLOAT_OPS: &[Opcode] = &[Fadd, Fadd, Fadd, Fsub, Fmul, Fmul, Fmul, Fdiv, Fmin, Fmax];

/// Makes the leaves of an expression that read memory.
pub type Source<'a> = &'a dyn Fn() -> Expr;

impl Draft<'_> {
    pub fn constant(&self, ty: Type) -> Expr {
        let random = self.random;
        let value = match random.below(8) {
            0 if ty.is_int() => random.pick(&[-1, 127, 128, 255, 256, 0x7fff, 0xffff, 1 << 31]),
            1 if ty.is_int() => random.bits() as i64,
            2 => random.between(-4, 0),
            _ => random.between(1, 9),
        };
        Expr::constant(ty, value)
    }

    pub fn invariant(&self, ty: Type) -> Expr {
        if self.random.percent(50) { self.constant(ty) } else { Expr::leaf(ty, Op::Scalar) }
    }

    /// An element that the innermost loop walks over.
    pub fn streamed(&self) -> Expr {
        let mut element = self.item(self.some_array(), self.index());
        if self.random.percent(3) {
            element.args.push(self.cast(self.item(self.some_array(), self.counter()), I32));
        }
        element
    }

    /// Applies an operation that cannot trap.
    pub fn combine(&self, a: Expr, b: Expr) -> Expr {
        let opcode = self.random.pick(if a.ty.is_int() { INT_OPS } else { FLOAT_OPS });
        let b = self.cast(b, a.ty);
        a.binary(opcode, b)
    }

    /// An expression over elements that the innermost loop walks over.
    pub fn value(&self, ty: Type, depth: usize) -> Expr {
        self.value_from(ty, depth, &|| self.streamed())
    }

    pub fn value_from(&self, ty: Type, depth: usize, source: Source) -> Expr {
        let random = self.random;
        if depth == 0 {
            return match random.below(20) {
                0..4 => self.invariant(ty),
                4 | 5 => {
                    let counter = Affine::counter(random.below(self.depth.get().max(1)));
                    self.cast(self.data(counter), ty)
                }
                _ => self.cast(source(), ty),
            };
        }
        let operand = || self.value_from(ty, random.below(depth), source);
        match random.below(20) {
            0 | 1 => self.condition_from(ty, source).select(operand(), operand()),
            2 | 3 => self.idiom(operand(), operand()),
            4 => self.cast(self.value_from(self.element_type(), depth - 1, source), ty),
            5..9 if ty.is_int() => self.integer_rarity(operand(), &operand),
            5..7 => self.float_rarity(operand(), &operand),
            _ => self.combine(operand(), operand()),
        }
    }

    fn integer_rarity(&self, a: Expr, operand: Source) -> Expr {
        let (random, ty) = (self.random, a.ty);
        let shift = random.pick(&[Ishl, Ishl, Ushr, Ushr, Sshr, Sshr, Rotl]);
        match random.below(16) {
            0..6 => a.with(shift, random.between(0, ty.bits().into())),
            6 => a.binary(shift, Expr::leaf(ty, Op::Scalar)),
            7 => a.binary(shift, operand()),
            8 | 9 => a.unary(random.pick(&[Ineg, Bnot, Iabs]), ty),
            10 => a.unary(random.pick(&[Popcnt, Clz, Ctz]), ty),
            11 => a.with(random.pick(&[Udiv, Sdiv, Urem, Srem]), random.pick(&[2, 3, 4, 7, -1])),
            12 => a.binary(random.pick(&[Udiv, Sdiv, Urem, Srem]), operand()),
            13 => a.with(Band, random.pick(&[1, 15, 0x7f, 0xff, 0xffff])),
            _ => self.cast(a.compare(random.pick(IntCC::all()), operand()), ty),
        }
    }

    fn float_rarity(&self, a: Expr, operand: Source) -> Expr {
        let ty = a.ty;
        match self.random.below(10) {
            0 => Expr { ty, op: Op::Inst(Fma), args: vec![a, operand(), operand()] },
            1 => self.cast(a.unary(self.random.pick(&[FcvtToSint, FcvtToUint]), I32), ty),
            2 => a.binary(Fcopysign, operand()),
            3 => a.unary(self.random.pick(&[Floor, Ceil, Trunc, Nearest]), ty),
            _ => a.unary(self.random.pick(&[Fneg, Fabs, Sqrt]), ty),
        }
    }

    /// A minimum, maximum or absolute value spelled with a comparison.
    pub fn idiom(&self, a: Expr, b: Expr) -> Expr {
        let (ty, cc) = (a.ty, self.random.pick(IntCC::all()));
        if self.random.percent(25) {
            let negated = a.clone().unary(if ty.is_int() { Ineg } else { Fneg }, ty);
            return a.clone().compare(cc, Expr::constant(ty, 0)).select(negated, a);
        }
        let mut arms = [a.clone(), b.clone()];
        self.random.shuffle(&mut arms);
        let [then, otherwise] = arms;
        a.compare(cc, b).select(then, otherwise)
    }

    /// Arithmetic on two narrow elements that is done in 32 bits: saturating, averaging and the like.
    pub fn widened(&self, a: Expr, b: Expr) -> Expr {
        let (random, bits) = (self.random, a.ty.bits().min(16));
        let signed = random.percent(50);
        let widen = |value: Expr| match value.ty {
            I8 | I16 => {
                value.unary(if signed != random.percent(5) { Sextend } else { Uextend }, I32)
            }
            _ => self.cast(value, I32),
        };
        let (a, b) = (widen(a), widen(b));
        let low = if signed { -1 << (bits - 1) } else { 0 };
        let high = low + (1 << bits) - 1 + random.pick(&[0, 0, 0, 0, 1, -1]);
        let clamp = |value: Expr, opcode, cc, limit| match random.percent(50) {
            true => value.with(opcode, limit),
            false => {
                let limit = Expr::constant(I32, limit);
                value.clone().compare(cc, limit.clone()).select(limit, value)
            }
        };
        match random.below(6) {
            0 | 1 => {
                let sum = a.binary(random.pick(&[Iadd, Isub]), b);
                let capped = clamp(sum, Smin, IntCC::SignedGreaterThan, high);
                clamp(capped, Smax, IntCC::SignedLessThan, low)
            }
            2 => a.plus(b).with(Iadd, random.pick(&[1, 1, 0])).with(random.pick(&[Ushr, Sshr]), 1),
            3 => a.binary(Isub, b).unary(Iabs, I32),
            4 => a.times(b).with(random.pick(&[Ushr, Sshr]), random.pick(&[7, 8, 15, 16])),
            _ => a.times(b),
        }
    }

    /// A comparison of data of type `ty`, of the counter or of invariants.
    pub fn condition_from(&self, ty: Type, source: Source) -> Expr {
        let (random, cc) = (self.random, self.random.pick(IntCC::all()));
        match random.below(12) {
            0 | 1 => self.data(self.counter()).compare(cc, self.data(self.any_count())),
            2 => self.data(self.counter()).compare(cc, self.data(random.between(0, 2))),
            3 => self.invariant_condition(),
            4 | 5 => self.cast(source(), ty).compare(cc, self.cast(source(), ty)),
            _ => self.cast(source(), ty).compare(cc, self.invariant(ty)),
        }
    }

    pub fn condition(&self) -> Expr {
        self.condition_from(self.promoted(self.lane), &|| self.streamed())
    }

    pub fn invariant_condition(&self) -> Expr {
        let cc = self.random.pick(&[IntCC::SignedLessThan, IntCC::SignedGreaterThan]);
        self.data(Affine::size(2)).compare(cc, self.data(self.random.between(2, 8)))
    }

    /// A condition that lets a loop run for a while.
    pub fn rare_condition(&self) -> Expr {
        let cc = self.random.pick(&[IntCC::Equal, IntCC::UnsignedGreaterThanOrEqual]);
        match self.random.below(8) {
            0 => self.invariant_condition(),
            1..5 => self.data(self.index()).compare(cc, self.data(Affine::size(1))),
            _ => {
                let bits = self.cast(self.streamed(), I32).with(Band, 15);
                bits.compare(IntCC::Equal, Expr::constant(I32, self.random.between(0, 15)))
            }
        }
    }

    pub fn call(&self) -> Expr {
        use Callee::*;
        let resizes = self.style.wasm.is_some_and(|wasm| !wasm.fixed);
        let callee = self.random.pick(&[Observe, Inspect, Pure, Pure, Partial, Read, Read, Write]);
        let callee = if resizes && self.random.percent(25) { Resize } else { callee };
        let argument =
            if self.random.percent(50) { self.invariant(I64) } else { self.value(I64, 0) };
        Expr { ty: I64, op: Op::Call(callee), args: vec![argument] }
    }

    /// An old variable or a new one.
    pub fn some_variable(&self) -> Expr {
        let types: Vec<Type> = self.kernel.borrow().vars.iter().map(|var| var.ty).collect();
        match self.random.below(types.len() + 1) {
            new if new == types.len() => self.variable(self.invariant(self.promoted(self.lane))),
            old => Expr::leaf(types[old], Op::Var(old)),
        }
    }

    /// A statement that computes and assigns.
    pub fn plain_statement(&self) -> Stmt {
        let place = match self.random.below(8) {
            0..3 => self.some_variable(),
            3 => self.at(self.some_array(), self.random.between(0, 2)),
            _ => self.streamed(),
        };
        let ty = self.promoted(place.ty);
        let value = match self.random.below(8) {
            0..4 => self.combine(self.cast(place.clone(), ty), self.value(ty, 0)),
            4 => self.some_variable(),
            _ => self.value(ty, self.random.below(2)),
        };
        self.assign(&place, value)
    }

    /// Any statement, with bodies nested at most `nesting` deep.
    pub fn statement(&self, nesting: usize) -> Stmt {
        let random = self.random;
        let body =
            |most| (0..random.between(1, most)).map(|_| self.statement(nesting - 1)).collect();
        match random.below(if nesting == 0 { 22 } else { 34 }) {
            0 | 1 => Stmt::new(Kind::Break(random.pick(&[0, 0, 1, 4])), [self.rare_condition()]),
            2 => Stmt::new(Kind::Continue, [self.condition()]),
            3 | 4 => Stmt::new(Kind::Check(random.between(1, 3) as u8), [self.rare_condition()]),
            5 => Stmt::new(Kind::Evaluate, [self.call()]),
            6 | 7 => {
                let var = self.some_variable();
                self.assign(&var, self.combine(var.clone(), self.call()))
            }
            8 if random.percent(40) || self.style.misaligned => Stmt::new(Kind::Fence, []),
            8 => match self.at(self.array_of(self.int_type()), self.index()) {
                place if place.ty.is_int() => {
                    Stmt::new(Kind::Atomic, [place.clone(), self.value(place.ty, 0)])
                }
                _ => Stmt::new(Kind::Fence, []),
            },
            9 => {
                let (var, ty) = (self.some_variable(), self.promoted(self.int_type()));
                let opcode = random.pick(&[Udiv, Sdiv, Urem, Srem]);
                let quotient = self.invariant(ty).binary(opcode, Expr::leaf(ty, Op::Scalar));
                self.assign(&var, self.combine(var.clone(), quotient))
            }
            22..25 => Stmt::new(Kind::If, [self.condition()]).around(body(2)).around(vec![]),
            25 | 26 => Stmt::new(Kind::If, [self.condition()]).around(body(1)).around(body(1)),
            27 => {
                let selector = self.value(I32, 0).with(Band, 3);
                Stmt::new(Kind::Switch, [selector]).around(body(1)).around(body(1))
            }
            28 => Stmt::new(Kind::Tangle, [self.condition()]).around(body(1)).around(body(1)),
            29 => Stmt::new(Kind::Try, [self.rare_condition()]).around(body(1)),
            30 | 31 if self.depth.get() < 3 => self.walk(|_| body(2)),
            32 if self.depth.get() < 3 => self.span(0, random.between(0, 4), |_| body(2)),
            _ => self.plain_statement(),
        }
    }
}
