//! Integers as sums of multiples of nodes, modulo their width.

use super::graph::{Graph, Id, Op};
use crate::ir::fold::signed;
use crate::mutants::legal;
use cranelift_codegen::ir::Opcode;
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

/// A longer sum, or a deeper expression, is taken as one term.
const MAX_TERMS: usize = 6;
const MAX_DEPTH: u32 = 12;

/// Nodes in order, each with a coefficient that is not zero.
pub type Terms = SmallVec<[(Id, i64); 3]>;

#[derive(Clone, Default)]
pub struct Linear {
    pub terms: Terms,
    pub constant: i64,
}

impl Linear {
    /// `self + factor * other`, in `bits` bits.
    pub fn plus(mut self, factor: i64, other: &Linear, bits: u32) -> Linear {
        let sum = |a: i64, b: i64| signed(a.wrapping_add(b.wrapping_mul(factor)) as u64, bits);
        for &(id, coefficient) in &other.terms {
            match self.terms.binary_search_by_key(&id, |term| term.0) {
                Ok(at) => self.terms[at].1 = sum(self.terms[at].1, coefficient),
                Err(at) => self.terms.insert(at, (id, sum(0, coefficient))),
            }
        }
        self.terms.retain(|term| term.1 != 0);
        Linear { constant: sum(self.constant, other.constant), ..self }
    }

    /// How many low bits the terms leave to the constant.
    fn constant_bits(&self, graph: &Graph) -> u32 {
        let zeros = |&(id, coefficient): &(Id, i64)| {
            let mask = graph.operands(id, Opcode::Band).and_then(|args| graph.constant(args[1]));
            coefficient.trailing_zeros() + mask.map_or(0, u128::trailing_zeros)
        };
        self.terms.iter().map(zeros).fold(62, u32::min)
    }
}

#[derive(Default)]
pub struct Forms(FxHashMap<Id, Linear>);

impl Forms {
    pub fn of(&mut self, graph: &Graph, id: Id) -> Linear {
        self.within(graph, id, MAX_DEPTH)
    }

    fn within(&mut self, graph: &Graph, id: Id, depth: u32) -> Linear {
        if let Some(known) = self.0.get(&id) {
            return known.clone();
        }
        let form = self.derive(graph, id, depth).filter(|form| form.terms.len() <= MAX_TERMS);
        let form = form.unwrap_or(Linear { terms: smallvec![(id, 1)], constant: 0 });
        self.0.insert(id, form.clone());
        form
    }

    fn derive(&mut self, graph: &Graph, id: Id, depth: u32) -> Option<Linear> {
        use Opcode::*;
        let (node, bits) = (&graph[id], graph[id].ty.bits());
        let opcode = match node.op {
            Op::Const(value) => {
                return Some(Linear { terms: Terms::new(), constant: signed(value as u64, bits) });
            }
            Op::Plain(opcode @ (Iadd | Isub | Imul | Ishl | Bor)) if depth > 0 => opcode,
            _ => return None,
        };
        let (mut a, mut b) = (node.args[0], node.args[1]);
        if opcode == Imul && graph.constant(a).is_some() {
            (a, b) = (b, a);
        }
        let a = self.within(graph, a, depth - 1);
        Some(match (opcode, graph.constant(b).map(|value| value as i64)) {
            (Iadd, _) => a.plus(1, &self.within(graph, b, depth - 1), bits),
            (Isub, _) => a.plus(-1, &self.within(graph, b, depth - 1), bits),
            (Imul, Some(factor)) => Linear::default().plus(factor, &a, bits),
            (Ishl, Some(by)) => Linear::default().plus(1 << (by as u32 % bits), &a, bits),
            (Bor, Some(low))
                if legal("pack-or-adds", low as u64 >> a.constant_bits(graph) == 0) =>
            {
                Linear { constant: signed((a.constant | low) as u64, bits), ..a }
            }
            _ => return None,
        })
    }
}
