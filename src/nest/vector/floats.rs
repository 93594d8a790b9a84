//! Floats in lanes. Each operation stays as it was, so each lane is rounded as before.

use super::{Parts, Vectorizer};
use crate::ir::fold::is_word;
use crate::nest::form::lanes::vector_of;
use crate::nest::form::nodes::{Kind, NodeId, Op};
use cranelift_codegen::ir::types::{F32, F32X4, F64, F64X2, I64X2};
use cranelift_codegen::ir::{Opcode, Type};

impl Vectorizer<'_> {
    pub(super) fn float(&mut self, node: NodeId) -> Option<Parts> {
        if let Some(known) = self.lows.get(&(node, 0)) {
            return known.clone();
        }
        let parts = self.derive_float(node);
        self.lows.insert((node, 0), parts.clone());
        parts
    }

    fn derive_float(&mut self, node: NodeId) -> Option<Parts> {
        use Opcode::*;
        if !self.varies(node) {
            let scalar = self.uniform(node);
            return self.splat(scalar);
        }
        let ty = vector_of(self.ty(node));
        let Kind::Apply(op, args) = self.nodes[node].kind.clone() else {
            return self.result(node);
        };
        match op {
            Op::Bitcast => Some(
                self.value(args[0])?.into_iter().map(|part| self.nodes.cast(part, ty)).collect(),
            ),
            Op::Plain(Select) => {
                let mask: Parts = self
                    .mask(args[0], ty.lane_bits())?
                    .into_iter()
                    .map(|part| self.nodes.cast(part, ty))
                    .collect();
                let (a, b) = (self.value(args[1])?, self.value(args[2])?);
                self.map(Bitselect, &[&mask, &a, &b])
            }
            Op::Plain(Fcopysign) => {
                let sign = self.constant(ty, |_| 1 << (ty.lane_bits() - 1));
                let (a, b) = (self.value(args[0])?, self.value(args[1])?);
                self.map(Bitselect, &[&Parts::from_elem(sign, a.len()), &b, &a])
            }
            Op::Plain(Fpromote) if ty == F64X2 && self.ty(args[0]) == F32 => {
                let narrow = self.value(args[0])?;
                self.by_halves(&narrow, |this, half| this.op(Op::Plain(FvpromoteLow), ty, &[half]))
            }
            Op::Plain(Fdemote) if ty == F32X4 && self.ty(args[0]) == F64 => {
                let wide = self.value(args[0])?;
                let halves = self.each(Op::Plain(Fvdemote), ty, &[&wide])?;
                halves
                    .chunks(2)
                    .map(|pair| self.shuffle(pair[0], pair[1], ty, |lane| lane + lane / 2 * 2))
                    .collect()
            }
            Op::Plain(opcode @ (FcvtFromSint | FcvtFromUint)) if is_word(self.ty(args[0])) => {
                self.converted(opcode, args[0], ty)
            }
            Op::Plain(
                Fadd | Fsub | Fmul | Fdiv | Fma | Fmin | Fmax | Sqrt | Fneg | Fabs | Ceil | Floor
                | Trunc | Nearest,
            ) => {
                let operands: Vec<Parts> =
                    args.iter().map(|&arg| self.value(arg)).collect::<Option<_>>()?;
                self.each(op, ty, &operands.iter().collect::<Vec<_>>())
            }
            _ => None,
        }
    }

    /// `widen` applied to each vector, and to its upper half moved down.
    fn by_halves(
        &mut self,
        parts: &Parts,
        widen: impl Fn(&mut Self, NodeId) -> Option<NodeId>,
    ) -> Option<Parts> {
        let mut wide = Parts::new();
        for &part in parts {
            let upper = self.shuffle(part, part, self.ty(part), |lane| lane % 2 + 2)?;
            wide.extend([widen(self, part)?, widen(self, upper)?]);
        }
        Some(wide)
    }

    fn converted(&mut self, opcode: Opcode, mut int: NodeId, ty: Type) -> Option<Parts> {
        let nodes = &mut self.nodes;
        if nodes[int].ty.bits() < 32
            || nodes[int].ty.bits() < ty.lane_bits() && opcode == Opcode::FcvtFromUint
        {
            let extension =
                if opcode == Opcode::FcvtFromSint { Opcode::Sextend } else { Opcode::Uextend };
            int = nodes.unary(extension, ty.lane_type().as_int(), int);
        }
        let signed = opcode == Opcode::FcvtFromSint || nodes[int].range.0 >= 0;
        let narrow = nodes.fits(int, 32, signed) && self.floor() <= 32;
        let op = Op::Plain(if signed { Opcode::FcvtFromSint } else { Opcode::FcvtFromUint });
        if ty == F32X4 {
            return self.low(int, 32).filter(|_| narrow).and_then(|int| self.each(op, ty, &[&int]));
        }
        if signed && narrow {
            let int = self.low(int, 32)?;
            return self.by_halves(&int, |this, half| {
                let wide = this.op(Op::Plain(Opcode::SwidenLow), I64X2, &[half])?;
                this.op(op, ty, &[wide])
            });
        }
        self.low(int, 64).and_then(|int| self.each(op, ty, &[&int]))
    }
}
