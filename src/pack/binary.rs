//! Packs binary operations that are alike only after some algebra, all of it exact.
//!
//! Operands are swapped to line them up. `a - b` joins additions as `a + -b`, a shift joins
//! products, and an integer with no such operation joins as `x + 0` or `x * 1`.

use super::cost::vector_count;
use super::graph::{Id, Lanes, Op, commutes, is_shift, vector_of};
use super::grow::Packer;
use crate::ir::fold::mask;
use crate::mutants::legal;
use cranelift_codegen::ir::Opcode::{self, *};
use smallvec::SmallVec;

/// How many operations deep two operands are compared.
const LOOK_AHEAD: u32 = 2;

/// One lane, as an operation on `a` and `b`.
#[derive(Clone, Copy)]
struct Row {
    a: Id,
    b: Id,
    subtracts: bool,
    commutes: bool,
}

/// The operation that stands for those like `opcode`.
fn family(opcode: Opcode) -> Opcode {
    match opcode {
        Isub => Iadd,
        Fsub => Fadd,
        Ishl => Imul,
        _ => opcode,
    }
}

impl Packer<'_> {
    fn opcode(&self, id: Id) -> Option<Opcode> {
        match self.graph[id].op {
            Op::Plain(opcode) if self.graph[id].known.is_none() => Some(opcode),
            _ => None,
        }
    }

    /// Packs floats of which some are negated. That only flips a bit, so the others keep theirs.
    pub(super) fn negation(&mut self, lanes: &[Id]) -> Option<Id> {
        let (lane, negates) = (self.graph[lanes[0]].ty, |id| self.opcode(id) == Some(Fneg));
        lanes.iter().any(|&id| negates(id)).then_some(())?;
        let parts = lanes.iter().map(|&id| match negates(id) {
            true => (self.graph[id].args[0], 1 << (lane.bits() - 1)),
            false => (id, 0),
        });
        let (operands, signs): (Lanes, SmallVec<[u128; 4]>) = parts.unzip();
        let args = [self.vector(&operands), self.graph.constants(lane, &signs)];
        Some(self.op(Op::Plain(Bxor), vector_of(lane), &args))
    }

    pub(super) fn arithmetic(&mut self, lanes: &[Id]) -> Option<Id> {
        let lane = self.graph[lanes[0]].ty;
        let ty = vector_of(lane);
        if let Some(op @ Op::Plain(opcode)) = self.common_op(lanes)
            && is_shift(opcode)
        {
            let amount = self.graph[lanes[0]].args[1];
            if legal("pack-one-shift", lanes.iter().all(|&id| self.graph[id].args[1] == amount)) {
                let shifted: Lanes = lanes.iter().map(|&id| self.graph[id].args[0]).collect();
                let shifted = self.vector(&shifted);
                return Some(self.op(op, ty, &[shifted, amount]));
            }
        }
        let families = || lanes.iter().filter_map(|&id| self.opcode(id).map(family));
        let members = |opcode| families().filter(|&other| other == opcode).count();
        let opcode = families().filter(|&opcode| commutes(opcode)).max_by_key(|&op| members(op))?;
        // Padding half of two lanes would save nothing.
        (2 * members(opcode) > lanes.len()).then_some(())?;
        vector_count(self.target, Op::Plain(opcode), lane)?;
        let mut rows: SmallVec<[Row; 4]> =
            lanes.iter().map(|&id| self.row(id, opcode)).collect::<Option<_>>()?;
        let origin = self.graph[lanes[0]].origin;
        // Copies of one instruction are lined up already.
        if lanes.iter().any(|&id| self.graph[id].origin != origin) {
            self.line_up(&mut rows);
        }
        let a = self.vector(&rows.iter().map(|row| row.a).collect::<Lanes>());
        let mut b = self.vector(&rows.iter().map(|row| row.b).collect::<Lanes>());
        if rows.iter().all(|row| row.subtracts) {
            return Some(self.op(Op::Plain(if opcode == Iadd { Isub } else { Fsub }), ty, &[a, b]));
        }
        if rows.iter().any(|row| row.subtracts) {
            let flipped = if opcode == Iadd { mask(lane.bits()) } else { 1 << (lane.bits() - 1) };
            let bits = rows.iter().map(|row| if row.subtracts { flipped.into() } else { 0 });
            let flip = self.graph.constants(lane, &bits.collect::<SmallVec<[u128; 4]>>());
            b = self.op(Op::Plain(Bxor), ty, &[b, flip]);
            if opcode == Iadd {
                b = self.op(Op::Plain(Isub), ty, &[b, flip]);
            }
        }
        Some(self.op(Op::Plain(opcode), ty, &[a, b]))
    }

    /// `id` as an operation of the family `opcode`.
    fn row(&mut self, id: Id, opcode: Opcode) -> Option<Row> {
        let (ty, args) = (self.graph[id].ty, self.graph[id].args.clone());
        let row = |a, b| Row { a, b, subtracts: false, commutes: true };
        match self.opcode(id).filter(|&own| family(own) == opcode) {
            Some(Ishl) => {
                let amount = self.graph.constant(args[1])? as u32 % ty.bits();
                Some(row(args[0], self.graph.int(ty, 1 << amount)))
            }
            Some(own) => {
                let subtracts = own != opcode;
                let commutes = legal("pack-commutes", !subtracts);
                Some(Row { subtracts, commutes, ..row(args[0], args[1]) })
            }
            None => {
                // No float is neutral: an operation would quiet a signalling NaN.
                let neutral = match opcode {
                    _ if ty.is_float() => return None,
                    Iadd | Bor | Bxor => 0,
                    Imul => 1,
                    Band => -1,
                    _ => return None,
                };
                Some(row(id, self.graph.int(ty, neutral)))
            }
        }
    }

    /// Swaps operands to resemble those of the next lane towards one that cannot swap.
    fn line_up(&self, rows: &mut [Row]) {
        let fixed = rows.iter().position(|row| !row.commutes).unwrap_or(0);
        let upward = (fixed + 1..rows.len()).map(|at| (at, at - 1));
        for (at, model) in upward.chain((0..fixed).rev().map(|at| (at, at + 1))) {
            let (row, model) = (rows[at], rows[model]);
            let fit = |a, b| {
                self.likeness(model.a, a, LOOK_AHEAD) + self.likeness(model.b, b, LOOK_AHEAD)
            };
            if row.commutes && fit(row.b, row.a) > fit(row.a, row.b) {
                rows[at] = Row { a: row.b, b: row.a, ..row };
            }
        }
    }

    /// How well `a` and `b` would do as neighbours in a pack.
    fn likeness(&self, a: Id, b: Id, depth: u32) -> u32 {
        let (x, y) = (&self.graph[a], &self.graph[b]);
        let home = |id| self.homes.get(&id).map(|place| place.0);
        match (x.op, y.op) {
            _ if a == b => 5,
            _ if home(a).is_some() && home(a) == home(b) => 16,
            (Op::Const(_), Op::Const(_)) => 5,
            (Op::Load(group, at), Op::Load(other, to)) if group == other => {
                if at.abs_diff(to) == x.ty.bytes().into() { 6 } else { 2 }
            }
            (Op::Plain(p), Op::Plain(q)) if family(p) == family(q) && x.known.is_none() => {
                let below = |i: usize, j: usize| self.likeness(x.args[i], y.args[j], depth - 1);
                1 + match x.args.len() {
                    _ if depth == 0 => 0,
                    2 if commutes(p) || commutes(q) => {
                        (below(0, 0) + below(1, 1)).max(below(0, 1) + below(1, 0))
                    }
                    arity => (0..arity).map(|index| below(index, index)).sum(),
                }
            }
            (p, q) => (std::mem::discriminant(&p) == std::mem::discriminant(&q)).into(),
        }
    }
}
