//! Plausible values for the unknowns of a nest, to tell whether a guard would ever pass.
//!
//! Nothing here affects correctness. Sizes are taken to be about 64, distinct pointers to be far
//! apart, and the loops around the nest to be a few iterations in.

use super::nodes::{Kind, NodeId, Nodes, Op};
use crate::analysis::poly::{Poly, Symbol};
use crate::ir::fold::{self, is_word, mask, signed};
use cranelift_codegen::ir::Opcode;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::cell::RefCell;

/// Enough to see each remainder of a loop that was unrolled by four.
const SAMPLES: usize = 4;
pub type Sample = [i64; SAMPLES];

#[derive(Clone, Default)]
pub struct Sampler {
    /// For a counter of a loop around the nest: its start, its step and how deep that loop is.
    pub outer_counters: FxHashMap<NodeId, (NodeId, NodeId, u32)>,
    pointers: Vec<NodeId>,
    known: RefCell<FxHashMap<NodeId, Sample>>,
}

impl Nodes {
    /// Notes the unknowns that `address` adds once, unless they are among `sizes`.
    pub fn note_pointers(&mut self, address: &Poly, sizes: &[Symbol]) {
        // A pointer is a few additions and extensions away, and operands may be shared.
        const MAX_VISITS: usize = 32;
        let added = |poly: &Poly, pending: &mut SmallVec<[NodeId; 8]>| {
            let once = poly.terms().iter().rev().filter(|term| (term.0.degree(), term.1) == (1, 1));
            let symbols = once.flat_map(|term| term.0.symbols());
            pending.extend(symbols.filter(|symbol| !sizes.contains(symbol)).map(NodeId::of));
        };
        let mut pending = SmallVec::new();
        added(address, &mut pending);
        for _ in 0..MAX_VISITS {
            let Some(id) = pending.pop() else { break };
            match (&self[id].kind, self.sampler.outer_counters.get(&id)) {
                (_, Some(&(start, ..))) => pending.push(start),
                (Kind::Affine(poly), _) => added(poly, &mut pending),
                (Kind::Apply(Op::Plain(Opcode::Uextend | Opcode::Sextend), args), _) => {
                    pending.push(args[0]);
                }
                (Kind::Value(_) | Kind::Hoisted(_) | Kind::Apply(Op::Like(_), _), _)
                    if self[id].range.1 >= i32::MAX.into()
                        && !self.sampler.pointers.contains(&id) =>
                {
                    self.sampler.pointers.push(id);
                    self.sampler.known.get_mut().clear();
                }
                _ => {}
            }
        }
    }

    pub fn is_pointer(&self, id: NodeId) -> bool {
        self.sampler.pointers.contains(&id)
    }

    pub fn sample_poly(&self, poly: &Poly) -> Sample {
        let mut sum = [0i64; SAMPLES];
        for &(monomial, coefficient) in poly.terms() {
            let mut term = [coefficient; SAMPLES];
            for factor in monomial.symbols().map(|symbol| self.sample(NodeId::of(symbol))) {
                term = std::array::from_fn(|at| term[at].wrapping_mul(factor[at]));
            }
            sum = std::array::from_fn(|at| sum[at].wrapping_add(term[at]));
        }
        sum
    }

    pub fn sample(&self, id: NodeId) -> Sample {
        if let Some(&known) = self.sampler.known.borrow().get(&id) {
            return known;
        }
        let node = &self[id];
        let pointer = self.sampler.pointers.iter().position(|&pointer| pointer == id);
        let unknown = std::array::from_fn(|at| {
            let guess = pointer.map_or(64 + at as i64, |index| (index as i64 % 60 + 1) << 25);
            guess.clamp(node.range.0, node.range.1)
        });
        let sample = match (&node.kind, self.sampler.outer_counters.get(&id).copied()) {
            _ if !is_word(node.ty) => unknown,
            (_, Some((start, step, depth))) => {
                let (start, step) = (self.sample(start), self.sample(step));
                let done = |at: usize| (28 >> depth.min(4)) + at as i64;
                std::array::from_fn(|at| start[at].wrapping_add(step[at].wrapping_mul(done(at))))
            }
            (Kind::Affine(poly), _) => self.sample_poly(poly),
            (Kind::Apply(op, args), _) if args.iter().all(|&arg| is_word(self[arg].ty)) => {
                let inputs: Vec<Sample> = args.iter().map(|&arg| self.sample(arg)).collect();
                let bits = args.first().map_or(64, |&arg| self[arg].ty.bits());
                std::array::from_fn(|at| {
                    let input =
                        |index: usize| inputs[index][at] as u64 & mask(self[args[index]].ty.bits());
                    let result = match (*op, args.len()) {
                        (Op::Icmp(cc), _) => {
                            Some(fold::compare(cc, input(0), input(1), bits).into())
                        }
                        (Op::Plain(Opcode::Select), _) => {
                            Some(input(if input(0) != 0 { 1 } else { 2 }))
                        }
                        (Op::Plain(opcode), 1) => fold::unary(opcode, input(0), bits),
                        (Op::Plain(opcode), 2) => fold::binary(opcode, input(0), input(1), bits),
                        _ => None,
                    };
                    result.map_or(unknown[at], |result| result as i64)
                })
            }
            _ => unknown,
        };
        let sample = sample.map(|value| signed(value as u64, node.ty.bits().min(64)));
        self.sampler.known.borrow_mut().insert(id, sample);
        sample
    }

    /// Whether at least one of `alternatives` is not negative, in every sample.
    pub fn likely(&self, alternatives: &[Poly]) -> bool {
        let samples: SmallVec<[Sample; 3]> =
            alternatives.iter().map(|poly| self.sample_poly(poly)).collect();
        (0..SAMPLES).all(|at| samples.iter().any(|sample| sample[at] >= 0))
    }
}
