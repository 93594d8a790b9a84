//! Chooses inputs that pass the guard, by a random walk along its edges.
//!
//! Each move aims one polynomial at a value: a count at a small size, the gap between two accesses
//! at a few elements, or one side of a clause at zero or minus one. Whatever conditions that breaks
//! are then repaired by the least change that will do. So arrays come to lie apart, touching and
//! overlapping, as far as the guard lets them. Aiming needs no algebra: it changes one input,
//! measures the slope, and jumps.

use super::Subject;
use super::data::Data;
use super::memory::PAGE;
use super::values::Values;
use crate::analysis::poly::Poly;
use crate::ir::fold::{is_word, signed};
use crate::nest::form::nodes::{Kind, NodeId, Op};
use crate::nest::form::tree::{Access, Stmt, accesses, walk};
use crate::random::Random;
use std::ops::RangeInclusive;
use std::rc::Rc;

/// The most iterations of an innermost loop and of the others, by the depth of the nest. One loop
/// must reach the 256 bytes of a library call, and eight copies of the widest vector.
const MAX_COUNTS: [(i64, i64); 4] = [(300, 300), (36, 18), (17, 9), (5, 5)];
/// How many changes may be tried to repair one move, and to find the first inputs.
const REPAIRS: usize = 16;
const FIRST_REPAIRS: usize = 200;

/// That a polynomial, in 64 bits, lies in a range.
struct Bound {
    poly: Poly,
    range: RangeInclusive<i64>,
    inputs: Vec<NodeId>,
}

/// It holds if any of its bounds does.
type Condition = Rc<[Bound]>;

pub struct Inputs<'a> {
    pub values: Values<'a>,
    pub random: Random,
    pub all: Vec<NodeId>,
    /// Those that a count, an address or the guard depends on.
    steering: Vec<NodeId>,
    constants: Vec<u64>,
    accesses: Vec<(&'a Access, bool)>,
    /// The guard's conditions, and after them those that keep the loops short.
    conditions: Vec<Condition>,
    guard: usize,
    counts: Vec<Condition>,
    /// The first inputs that passed. The walk returns there now and then.
    home: Vec<u128>,
}

impl<'a> Inputs<'a> {
    /// `None` if no inputs were found that pass the guard.
    pub fn find(subject: &Subject<'a>) -> Option<Self> {
        let (nodes, body) = (subject.nodes, &subject.kernels[0].body);
        let values = Values::new(subject.unit.func, nodes);
        let bound = |poly: &Poly, range| Bound {
            poly: poly.clone(),
            range,
            inputs: values.inputs_of(poly),
        };
        let ranges = subject.guard.ranges.iter();
        let ranges =
            ranges.map(|(&symbol, range)| [bound(&Poly::symbol(symbol), range.0..=range.1)].into());
        let clauses = subject.guard.clauses.iter();
        let clauses =
            clauses.map(|clause| clause.iter().map(|poly| bound(poly, 0..=i64::MAX)).collect());
        let mut conditions: Vec<Condition> = ranges.chain(clauses).collect();
        let (guard, most) = (conditions.len(), MAX_COUNTS[depth(body).clamp(1, 4) - 1]);
        let mut counts = Vec::<Condition>::new();
        walk(body, &mut |stmt| {
            let Some(lp) = stmt.as_loop() else { return };
            let count =
                bound(&lp.count, i64::MIN..=if lp.is_innermost() { most.0 } else { most.1 });
            counts.extend((!count.inputs.is_empty()).then(|| [count].into()));
        });
        conditions.extend(counts.iter().cloned());

        let accesses = accesses(body).to_vec();
        let addresses = nodes.hoisted.iter().map(|load| load.address);
        let holders = values.sources(addresses.clone());
        let polys = conditions.iter().flat_map(|any| any.iter().map(|bound| &bound.poly));
        let polys = polys.chain(accesses.iter().map(|access| &access.0.offset));
        let mut roots: Vec<NodeId> =
            polys.flat_map(Poly::symbols).map(NodeId::of).chain(addresses).collect();
        let steering =
            values.sources(roots.clone()).iter().filter(|&id| values.is_input(id)).collect();
        for kernel in subject.kernels {
            walk(&kernel.body, &mut |stmt| roots.extend(stmt.uses()));
            roots.extend(
                kernel.assumptions.clauses().flatten().flat_map(Poly::symbols).map(NodeId::of),
            );
        }
        let used = values.sources(roots.into_iter().chain(nodes.loaded.iter().copied()));
        let all: Vec<NodeId> = used.iter().filter(|&id| values.is_input(id)).collect();
        let constant = |id: NodeId| match nodes[id].kind {
            Kind::Apply(Op::Bits(bits), _) => Some(bits as u64),
            _ => Some(nodes.constant(id)? as u64),
        };
        let constants = used.iter().filter_map(constant).collect();
        let (random, home) =
            (Random(used.iter().map(|id| u64::from(id.as_u32())).sum()), Vec::new());
        let mut inputs = Inputs {
            values,
            random,
            all,
            steering,
            constants,
            accesses,
            conditions,
            guard,
            counts,
            home,
        };

        // A count that cannot be short is left to the limit on steps.
        for length in [inputs.conditions.len(), inputs.conditions.len(), guard] {
            inputs.conditions.truncate(length);
            for (id, place) in inputs.all.clone().into_iter().zip(1..) {
                let value = match nodes[id].kind {
                    Kind::Resumed => 0,
                    _ if nodes.is_pointer(id) || holders.contains(id) => place << 20,
                    _ => 1 + inputs.random.below(8) as i64,
                };
                inputs.assign(id, value);
            }
            if inputs.repair(FIRST_REPAIRS) {
                inputs.home = inputs.save();
                return Some(inputs);
            }
        }
        None
    }

    fn save(&self) -> Vec<u128> {
        self.all.iter().map(|&id| self.values.input(id)).collect()
    }

    fn restore(&mut self, saved: &[u128]) {
        self.all.iter().zip(saved).for_each(|(&id, &value)| self.values.set(id, value));
    }

    fn assign(&mut self, id: NodeId, value: i64) {
        let node = &self.values.nodes[id];
        let value = signed(value as u64, node.ty.bits().min(64)).clamp(node.range.0, node.range.1);
        self.values.set(id, value as u128);
    }

    fn pick<T: Clone>(random: &mut Random, choices: &[T]) -> Option<T> {
        (!choices.is_empty()).then(|| choices[random.below(choices.len())].clone())
    }

    /// The indices of the conditions that fail, among the first `length`.
    fn failing(&mut self, length: usize) -> Vec<usize> {
        let mut holds = |bound: &Bound| {
            self.values.poly(&bound.poly).is_some_and(|at| bound.range.contains(&at))
        };
        (0..length).filter(|&index| !self.conditions[index].iter().any(&mut holds)).collect()
    }

    /// Changes one input so that `poly` is `target`, or failing that anywhere in `range`.
    fn aim(
        &mut self,
        poly: &Poly,
        input: NodeId,
        target: i64,
        range: &RangeInclusive<i64>,
    ) -> Option<()> {
        let (start, from) = (self.values.input(input) as i64, self.values.poly(poly)?);
        // The long probes see the slope of a quotient, and the short ones that of a remainder.
        for probe in [64, 1, -1, -64] {
            self.assign(input, start.wrapping_add(probe));
            let rise = i128::from(self.values.poly(poly)?) - i128::from(from);
            let run = (i128::from(target) - i128::from(from)) * i128::from(probe);
            let Some(jump) = run.checked_div(rise) else { continue };
            for jump in [jump, jump + run.signum() * rise.signum()] {
                self.assign(input, start.wrapping_add(jump as i64));
                if range.contains(&self.values.poly(poly)?) {
                    return Some(());
                }
            }
        }
        self.assign(input, start);
        None
    }

    /// Changes any one input so that `poly` is `target`, or a little more.
    fn set_near(&mut self, poly: &Poly, target: i64) -> Option<()> {
        let inputs = self.values.inputs_of(poly);
        (0..3).find_map(|_| {
            let input = Self::pick(&mut self.random, &inputs)?;
            self.aim(poly, input, target, &(target..=target.saturating_add(7)))
        })
    }

    /// Returns whether all conditions hold in the end.
    fn repair(&mut self, attempts: usize) -> bool {
        let mut failing = self.failing(self.conditions.len());
        for _ in 0..attempts {
            let Some(index) = Self::pick(&mut self.random, &failing) else { break };
            let condition = self.conditions[index].clone();
            let bound = &condition[self.random.below(condition.len())];
            let Some(input) = Self::pick(&mut self.random, &bound.inputs) else { continue };
            let (old, now) = (self.values.input(input), self.values.poly(&bound.poly).unwrap_or(0));
            let nearest = now.clamp(*bound.range.start(), *bound.range.end());
            // A count that has wrapped is huge, and need not end up at its limit.
            let target = if index < self.guard { nearest } else { self.size(nearest) };
            if self.aim(&bound.poly, input, target, &bound.range).is_none() {
                let (near, step) =
                    (self.random.pick(&[0, old as i64]), self.random.below(17) as i64 - 8);
                self.assign(input, near.wrapping_add(step));
            }
            let after = self.failing(self.conditions.len());
            if after.len() < failing.len() + self.random.pick(&[0, 0, 1, 1, 1, 2]) {
                failing = after;
            } else {
                self.values.set(input, old);
            }
        }
        failing.is_empty()
    }

    /// A count up to `most`. Short ones are cheap, so they are the likeliest.
    fn size(&mut self, most: i64) -> i64 {
        let most = self.random.pick(&[most.min(5), most.min(12), most.min(40), most]);
        most - self.random.below(most as usize + 1) as i64 * self.random.pick(&[1, 2]) / 2
    }

    fn resize(&mut self) -> Option<()> {
        let count = Self::pick(&mut self.random, &self.counts)?;
        let size = self.size(*count[0].range.end());
        self.set_near(&count[0].poly, size)
    }

    /// Puts a store and another access within a few elements of each other.
    fn collide(&mut self) -> Option<()> {
        let stores: Vec<_> = self.accesses.iter().filter(|access| access.1).collect();
        let store = Self::pick(&mut self.random, &stores)?.0;
        let other = &self.random.pick(&self.accesses).0.offset;
        let reach = self.random.pick(&[1, 3, 8, 32]);
        let unit = self.random.pick(&[1, store.bytes(), store.bytes(), store.bytes()]);
        let gap = unit * (self.random.below(2 * reach + 1) as i64 - reach as i64);
        self.values.set_anywhere(Some(self.random.pick(&[0, 0, 1, 2])));
        let done = self.set_near(&(other - &store.offset), gap);
        self.values.set_anywhere(Some(0));
        done
    }

    /// Makes one comparison of the guard just pass, or just fail so that another must pass.
    fn touch_edge(&mut self) -> Option<()> {
        // Most conditions only keep a number from being huge. Those on overlap have two sides.
        let mut conditions = self.conditions[..self.guard].to_vec();
        if conditions.iter().any(|any| any.len() > 1) && self.random.below(3) != 0 {
            conditions.retain(|any| any.len() > 1);
        }
        let condition = Self::pick(&mut self.random, &conditions)?;
        let bound = &condition[self.random.below(condition.len())];
        let ends = [*bound.range.start(), *bound.range.end()];
        let end = if ends[1] == i64::MAX { ends[0] } else { self.random.pick(&ends) };
        let beyond = self.random.pick(&[0, condition.len().min(2) as i64 - 1]);
        self.set_near(&bound.poly, end - beyond)
    }

    /// Sets an input to a small number, or to one near a power of two from `powers`.
    fn redraw(&mut self, powers: &[u32]) -> Option<()> {
        let id = Self::pick(&mut self.random, &self.steering)?;
        let near = Self::pick(&mut self.random, powers).map_or(2, |power| 1i64 << power);
        let (sign, step) = (self.random.pick(&[1, 1, 1, -1]), self.random.below(13) as i64 - 8);
        self.assign(id, near.wrapping_add(step).wrapping_mul(sign));
        Some(())
    }

    /// Makes a move, and takes it back unless the guard can be made to pass.
    fn attempt(&mut self, change: impl FnOnce(&mut Self) -> Option<()>) -> bool {
        let before = self.save();
        let passes = change(self).is_some() && self.repair(REPAIRS);
        if !passes {
            self.restore(&before);
        }
        passes
    }

    /// Moves to other inputs that pass the guard, and returns the data to run them on.
    pub fn advance(&mut self) -> Data {
        if self.random.below(4) == 0 {
            self.restore(&self.home.clone());
        }
        for _ in 0..self.counts.len().min(3) {
            self.attempt(Self::resize);
        }
        for _ in 0..2 {
            self.attempt(|inputs| match inputs.random.below(8) {
                0..3 => inputs.collide(),
                3..6 => inputs.touch_edge(),
                6 => inputs.redraw(&[]),
                _ => inputs.redraw(&[7, 8, 15, 16, 31, 31, 32, 32, 63]),
            });
        }
        let nodes = self.values.nodes;
        let notable = self.constants.iter().copied();
        let notable = notable.chain(self.steering.iter().map(|&id| self.values.input(id) as u64));
        let mut data = Data::new(&mut self.random, notable.collect(), nodes.reassociates);
        for id in self.all.clone() {
            let value = data.draw(nodes[id].ty);
            match is_word(nodes[id].ty) {
                _ if self.steering.contains(&id) => {}
                true => self.assign(id, value as i64),
                false => self.values.set(id, value),
            }
        }
        data
    }

    /// Moves the array at `offset` so that a page starts at what is now `address`. Returns that page.
    pub fn start_page_at(&mut self, offset: &Poly, address: u64) -> Option<u64> {
        let (shift, now) = (address.wrapping_neg() % PAGE, self.values.poly(offset)?);
        let moved = |inputs: &mut Self| {
            let mut pointers = inputs.values.inputs_of(offset);
            pointers.retain(|&id| inputs.values.nodes.is_pointer(id));
            let (pointer, target) =
                (Self::pick(&mut inputs.random, &pointers)?, now.wrapping_add(shift as i64));
            inputs.aim(offset, pointer, target, &(target..=target))
        };
        self.attempt(moved).then_some(address.wrapping_add(shift) / PAGE)
    }

    /// Runs `test` with one or two huge inputs, if the guard passes with those. They stay if it fails.
    pub fn with_huge_inputs<E>(
        &mut self,
        test: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let before = self.save();
        for _ in 0..=self.random.below(2) {
            self.redraw(&[31, 32, 40, 58, 59, 60, 61, 62, 63, 63]);
        }
        if self.failing(self.guard).is_empty() {
            test(self)?;
        }
        self.restore(&before);
        Ok(())
    }
}

fn depth(body: &[Stmt]) -> usize {
    let of = |stmt: &Stmt| {
        usize::from(stmt.as_loop().is_some())
            + stmt.bodies().map(|body| depth(body)).max().unwrap_or(0)
    };
    body.iter().map(of).max().unwrap_or(0)
}
