//! The values of a nest's nodes, given those of its inputs, counters and results.

use super::ops::{Operand, apply, decode, ones};
use crate::analysis::poly::Poly;
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Op};
use crate::nest::form::set::NodeSet;
use cranelift_codegen::ir::Function;
use cranelift_entity::SecondaryMap;

pub struct Values<'a> {
    pub func: &'a Function,
    pub nodes: &'a Nodes,
    /// Each node's value, and the time at which it was computed.
    known: SecondaryMap<NodeId, (u128, u32)>,
    now: u32,
    /// When an input last changed.
    inputs_changed: u32,
    /// While no kernel runs, the value of every counter and result.
    anywhere: Option<u128>,
    /// The work done so far, in nodes, statements and instructions.
    pub steps: usize,
}

impl<'a> Values<'a> {
    pub fn new(func: &'a Function, nodes: &'a Nodes) -> Self {
        let known = SecondaryMap::new();
        Values { func, nodes, known, now: 1, inputs_changed: 1, anywhere: Some(0), steps: 0 }
    }

    /// Whether the checker chooses the node's value: a parameter, a hoisted load or an address.
    pub fn is_input(&self, id: NodeId) -> bool {
        match &self.nodes[id].kind {
            Kind::Value(_) | Kind::Hoisted(_) | Kind::Resumed => true,
            Kind::Apply(Op::Like(inst), args) => {
                args.is_empty() && decode(self.func, *inst).is_none()
            }
            _ => false,
        }
    }

    /// The nodes that `roots` are computed from, themselves included.
    pub fn sources(&self, roots: impl IntoIterator<Item = NodeId>) -> NodeSet {
        let (mut pending, mut seen) = (Vec::from_iter(roots), NodeSet::default());
        while let Some(id) = pending.pop() {
            if seen.insert(id) {
                pending.extend(self.nodes.operands(id));
            }
        }
        seen
    }

    /// The inputs that `poly` is computed from.
    pub fn inputs_of(&self, poly: &Poly) -> Vec<NodeId> {
        let sources = self.sources(poly.symbols().map(NodeId::of));
        sources.iter().filter(|&id| self.is_input(id)).collect()
    }

    /// The value that an input was given.
    pub fn input(&self, id: NodeId) -> u128 {
        self.known[id].0
    }

    /// Gives a value to an input, a counter or the result of a statement.
    pub fn set(&mut self, id: NodeId, value: u128) {
        let node = &self.nodes[id];
        // Nothing was computed from a result unless it already had a value in this iteration.
        if !node.data || self.known[id].1 == self.now {
            self.now += 1;
        }
        if node.fixed {
            self.inputs_changed = self.now;
        }
        self.known[id] = (value & ones(node.ty.bits()), self.now);
    }

    /// Gives all counters and results one value, or with `None` lets a kernel set them.
    pub fn set_anywhere(&mut self, value: Option<u128>) {
        (self.anywhere, self.now) = (value, self.now + 1);
    }

    /// `None` if it needs an operation that has no meaning here.
    pub fn get(&mut self, id: NodeId) -> Option<u128> {
        let (nodes, (value, time)) = (self.nodes, self.known[id]);
        let node = &nodes[id];
        let value = match &node.kind {
            Kind::Counter(_) | Kind::Def(_) => return self.anywhere.or(Some(value)),
            Kind::Value(_) | Kind::Hoisted(_) | Kind::Resumed => return Some(value),
            // The buffer is a memory of its own.
            Kind::Buffer => return Some(0),
            _ if time >= if node.fixed { self.inputs_changed } else { self.now } => {
                return Some(value);
            }
            Kind::Affine(poly) => self.poly(poly)? as u128 & ones(node.ty.bits()),
            Kind::Apply(..) if self.is_input(id) => value,
            Kind::Apply(op, args) => {
                let mut operands: [Operand; 3] = [(node.ty, 0); 3];
                for (index, &arg) in args.iter().enumerate() {
                    *operands.get_mut(index)? = (nodes[arg].ty, self.get(arg)?);
                }
                let op = if let Op::Like(inst) = *op { decode(self.func, inst)? } else { *op };
                self.steps += 1 + node.ty.lane_count() as usize / 4;
                apply(op, node.ty, &operands[..args.len()], nodes.reassociates)?
            }
        };
        self.known[id] = (value, self.now);
        Some(value)
    }

    /// The polynomial in 64 bits, as the emitted code computes it.
    pub fn poly(&mut self, poly: &Poly) -> Option<i64> {
        self.steps += 1;
        let mut sum = 0i64;
        for &(monomial, mut term) in poly.terms() {
            for symbol in monomial.symbols() {
                term = term.wrapping_mul(self.get(NodeId::of(symbol))? as i64);
            }
            sum = sum.wrapping_add(term);
        }
        Some(sum)
    }

    /// The polynomial over the true integers, as an assumption means it.
    pub fn exact(&mut self, poly: &Poly) -> Option<i128> {
        self.steps += 1;
        poly.terms().iter().try_fold(0i128, |sum, &(monomial, coefficient)| {
            let term = monomial.symbols().try_fold(i128::from(coefficient), |term, symbol| {
                term.checked_mul((self.get(NodeId::of(symbol))? as i64).into())
            });
            sum.checked_add(term?)
        })
    }
}
