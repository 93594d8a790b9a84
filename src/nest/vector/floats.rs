//! Floats in lanes. Each operation stays as it was, so each lane is rounded as before.

use super::{Parts, Vectorizer};
use crate::ir::fold::is_word;
use crate::mutants::{legal, waived};
use crate::nest::form::lanes::vector_of;
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Op};
use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::types::{F32, F32X4, F64, F64X2, I32, I32X4, I64X2};
use cranelift_codegen::ir::{Opcode, Type};

/// The least `f32` that is above every `i32`.
const TOO_LARGE: f32 = 2_147_483_648.0;

fn single(nodes: &Nodes, node: NodeId) -> Option<f32> {
    let Kind::Apply(Op::Bits(bits), _) = nodes[node].kind else { return None };
    Some(f32::from_bits(bits as u32))
}

/// The operands of a strict comparison of floats, the lesser first.
fn less_than(nodes: &Nodes, test: NodeId) -> Option<(NodeId, NodeId)> {
    match &nodes[test].kind {
        Kind::Apply(Op::Fcmp(FloatCC::LessThan), args) => Some((args[0], args[1])),
        Kind::Apply(Op::Fcmp(FloatCC::GreaterThan), args) => Some((args[1], args[0])),
        _ => None,
    }
}

/// Whether a few choices keep an `f32` below [`TOO_LARGE`], unless it is a NaN.
fn is_limited(nodes: &Nodes, x: NodeId, depth: u32) -> bool {
    let limited = |x| depth > 0 && is_limited(nodes, x, depth - 1);
    let is_limit = |x| single(nodes, x).is_some_and(|limit| limit < TOO_LARGE);
    match nodes.plain(x) {
        Some((Opcode::Fmin, &[a, b])) => limited(a) || limited(b),
        Some((Opcode::Fmax, &[a, b])) => limited(a) && limited(b),
        Some((Opcode::Select, &[test, a, b])) => {
            let takes_lesser = less_than(nodes, test) == Some((a, b));
            takes_lesser && (is_limit(a) || is_limit(b)) || limited(a) && limited(b)
        }
        _ => is_limit(x),
    }
}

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

    /// A conversion to `i32` by x86's own instruction, which gives the least integer for whatever is
    /// out of range. That is what C's cast does in WebAssembly, and nearly what a saturating one does.
    pub(super) fn truncated(&mut self, node: NodeId) -> Option<Parts> {
        let nodes = &*self.nodes;
        let converted = |node| match nodes.plain(node)? {
            (Opcode::FcvtToSintSat, &[x]) if (nodes[x].ty, nodes[node].ty) == (F32, I32) => Some(x),
            _ => None,
        };
        let (x, saturates) = match nodes.plain(node)? {
            (Opcode::Select, &[cond, a, b]) => {
                let (test, cast, other) = match nodes.plain(cond) {
                    Some((Opcode::Bxor, &[test, one])) if nodes.constant(one) == Some(1) => {
                        (test, b, a)
                    }
                    _ => (cond, a, b),
                };
                let (x, (size, limit)) = (converted(cast)?, less_than(nodes, test)?);
                let tests_range = nodes.plain(size) == Some((Opcode::Fabs, &[x]))
                    && single(nodes, limit) == Some(TOO_LARGE);
                legal(
                    "truncate-as-c-does",
                    tests_range && nodes.constant(other) == Some(i32::MIN.into()),
                )
                .then_some((x, false))?
            }
            _ => (
                converted(node)
                    .filter(|&x| legal("truncate-cannot-overflow", is_limited(nodes, x, 3)))?,
                true,
            ),
        };
        let x = self.value(x)?;
        let whole = self.each(Op::Plain(Opcode::X86Cvtt2dq), I32X4, &[&x])?;
        if !saturates || waived("truncate-nan") {
            return Some(whole);
        }
        let numbers = self.each(Op::Fcmp(FloatCC::Equal), I32X4, &[&x, &x])?;
        self.map(Opcode::Band, &[&whole, &numbers])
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
