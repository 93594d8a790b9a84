//! Expressions, and integer arithmetic that folds constants as any front end's does.

use super::super::ast::{Affine, Expr, Op, Term};
use super::super::calls::Param;
use super::super::style::control;
use super::super::wild::{extend, holds};
use super::Lower;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I8, I32};
use cranelift_codegen::ir::{InstBuilder, InstructionData, MemFlagsData, Opcode, Type, Value};

impl Lower<'_> {
    pub fn expr(&mut self, expr: &Expr) -> Value {
        let ty = expr.ty;
        match &expr.op {
            &Op::Const(value) if ty == F32 => self.b.ins().f32const(value as f32 / 4.0),
            &Op::Const(value) if ty == F64 => self.b.ins().f64const(value as f64 / 4.0),
            &Op::Const(value) => self.int(ty, value),
            &Op::Var(var) => self.get(self.vars[var]),
            Op::Scalar if ty.is_int() => self.resize(self.param(Param::Scalar), ty, false),
            Op::Scalar => {
                let small = self.resize(self.param(Param::Scalar), I8, true);
                let small = self.resize(small, I32, true);
                self.b.ins().fcvt_from_sint(ty, small)
            }
            Op::Affine(affine) => self.affine(affine, ty),
            Op::Element(_) => self.load(expr, Opcode::Load, ty),
            &Op::Inst(opcode) => self.inst(opcode, expr),
            &Op::Icmp(cc) => {
                let (a, b) = (self.expr(&expr.args[0]), self.expr(&expr.args[1]));
                self.b.ins().icmp(cc, a, b)
            }
            &Op::Fcmp(cc) => {
                let (a, b) = (self.expr(&expr.args[0]), self.expr(&expr.args[1]));
                self.b.ins().fcmp(cc, a, b)
            }
            &Op::Call(callee) => {
                let argument = self.expr(&expr.args[0]);
                self.call(callee, argument)
            }
        }
    }

    fn inst(&mut self, opcode: Opcode, expr: &Expr) -> Value {
        let first = &expr.args[0];
        if self.style.fuses_conversions
            && expr.ty.bits() <= 64
            && matches!((opcode, &first.op), (Opcode::Sextend | Opcode::Uextend, Op::Element(_)))
        {
            use Opcode::*;
            let loads = if opcode == Sextend {
                [Sload8, Sload16, Sload32]
            } else {
                [Uload8, Uload16, Uload32]
            };
            return self.load(first, loads[first.ty.bytes().ilog2() as usize], expr.ty);
        }
        let args: Vec<Value> = expr.args.iter().map(|arg| self.expr(arg)).collect();
        let (inst, dfg) = match args[..] {
            [a] if opcode == Opcode::Bitcast => {
                return self.b.ins().bitcast(expr.ty, MemFlagsData::new(), a);
            }
            [a] => self.b.ins().Unary(opcode, expr.ty, a),
            [a, b] => self.b.ins().Binary(opcode, expr.ty, a, b),
            _ => self.b.ins().Ternary(opcode, expr.ty, args[0], args[1], args[2]),
        };
        dfg.first_result(inst)
    }

    pub fn affine(&mut self, affine: &Affine, ty: Type) -> Value {
        let sum = self.sum(None, &affine.terms, ty);
        self.offset(sum, affine.constant)
    }

    /// `start` plus `terms`, in `ty`. A counter that is out of scope is zero.
    pub fn sum(&mut self, start: Option<Value>, terms: &[Term], ty: Type) -> Value {
        let mut sum = start;
        for term in terms {
            let size = term.size.map(|size| self.size(size));
            let counter = term.counter.map(|depth| match self.frames.get(depth) {
                Some(frame) => self.get(frame.counter),
                None => self.int(ty, 0),
            });
            let factors = [counter, size].map(|factor| Some(self.resize(factor?, ty, true)));
            let product = match factors {
                [Some(a), Some(b)] => self.b.ins().imul(a, b),
                [Some(a), None] | [None, Some(a)] => a,
                [None, None] => self.int(ty, 1),
            };
            sum = Some(match sum {
                Some(sum) if term.coef == -1 => self.sub(sum, product),
                _ => {
                    let scaled = self.scale(product, term.coef);
                    sum.map_or(scaled, |sum| self.add(sum, scaled))
                }
            });
        }
        sum.unwrap_or_else(|| self.int(ty, 0))
    }

    fn size(&mut self, size: usize) -> Value {
        match self.style.sizes_in_memory {
            true => self.load_control("sizes", self.style.index, control::SIZES + 8 * size as i32),
            false => self.param(Param::Size(size)),
        }
    }

    pub fn int(&mut self, ty: Type, value: i64) -> Value {
        self.b.ins().iconst(ty, extend(value, ty.bits(), false))
    }

    /// The signed value of a constant.
    pub fn known(&self, value: Value) -> Option<i64> {
        let dfg = &self.b.func.dfg;
        match dfg.insts[dfg.value_def(value).inst()?] {
            InstructionData::UnaryImm { imm, .. } => {
                Some(extend(imm.bits(), self.type_of(value).bits(), true))
            }
            _ => None,
        }
    }

    pub fn resize(&mut self, value: Value, to: Type, signed: bool) -> Value {
        match self.type_of(value).bits().cmp(&to.bits()) {
            std::cmp::Ordering::Equal => value,
            _ if signed && let Some(known) = self.known(value) => self.int(to, known),
            std::cmp::Ordering::Greater => self.b.ins().ireduce(to, value),
            _ if signed => self.b.ins().sextend(to, value),
            _ => self.b.ins().uextend(to, value),
        }
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        match (self.known(a), self.known(b)) {
            (_, Some(0)) => a,
            (Some(0), _) => b,
            (Some(x), Some(y)) => self.int(self.type_of(a), x.wrapping_add(y)),
            _ => self.b.ins().iadd(a, b),
        }
    }

    pub fn sub(&mut self, a: Value, b: Value) -> Value {
        match self.known(b) {
            Some(known) => self.offset(a, known.wrapping_neg()),
            None => self.b.ins().isub(a, b),
        }
    }

    pub fn offset(&mut self, value: Value, amount: i64) -> Value {
        if amount == 0 {
            return value;
        }
        let amount = self.int(self.type_of(value), amount);
        self.add(value, amount)
    }

    pub fn scale(&mut self, value: Value, factor: i64) -> Value {
        match self.known(value) {
            _ if factor == 1 => value,
            Some(known) => self.int(self.type_of(value), known.wrapping_mul(factor)),
            None if factor > 0 && factor.count_ones() == 1 && self.random.percent(70) => {
                self.with(Opcode::Ishl, value, factor.ilog2().into())
            }
            None => self.with(Opcode::Imul, value, factor),
        }
    }

    /// A binary instruction whose second operand is a constant.
    pub fn with(&mut self, opcode: Opcode, value: Value, constant: i64) -> Value {
        let ty = self.type_of(value);
        let constant = self.int(ty, constant);
        let (inst, dfg) = self.b.ins().Binary(opcode, ty, value, constant);
        dfg.first_result(inst)
    }

    /// The quotient (`Udiv`) or remainder (`Urem`) of a count and a positive constant.
    pub fn divide(&mut self, opcode: Opcode, count: Value, divisor: i64) -> Value {
        let quotient = opcode == Opcode::Udiv;
        match (self.known(count), divisor.count_ones()) {
            _ if quotient && divisor == 1 => count,
            (Some(known), _) => self
                .int(self.type_of(count), if quotient { known / divisor } else { known % divisor }),
            (None, 1) if quotient => self.with(Opcode::Ushr, count, divisor.ilog2().into()),
            (None, 1) => self.with(Opcode::Band, count, divisor - 1),
            _ => self.with(opcode, count, divisor),
        }
    }

    /// `a cc b`, with the operands in either order.
    pub fn compare(&mut self, cc: IntCC, a: Value, b: Value) -> Value {
        use cranelift_codegen::ir::condcodes::CondCode;
        match (self.known(a), self.known(b)) {
            (Some(x), Some(y)) => self.int(I8, holds(cc, x, y, self.type_of(a).bits()).into()),
            _ if self.random.percent(20) => self.b.ins().icmp(cc.swap_args(), b, a),
            _ => self.b.ins().icmp(cc, a, b),
        }
    }
}
