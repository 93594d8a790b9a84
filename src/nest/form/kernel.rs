//! A kernel: the statements of a nest, with the assumptions under which they equal the original.

use super::tree::{Loop, Stmt};
use crate::analysis::poly::Poly;
use cranelift_codegen::ir::Block;
use smallvec::SmallVec;
use std::rc::Rc;

/// Holds if any of its polynomials, over fixed symbols and the true integers, is not negative.
pub type Clause = SmallVec<[Poly; 2]>;

/// Clauses that must all hold. The guard checks them.
#[derive(Clone, Default)]
pub struct Assumptions(Vec<Rc<Clause>>);

impl Assumptions {
    pub fn of(clause: Clause) -> Self {
        Assumptions(vec![Rc::new(clause)])
    }

    pub fn add(&mut self, other: Assumptions) {
        if self.0.is_empty() {
            return *self = other;
        }
        for clause in other.0 {
            if !self.0.contains(&clause) {
                self.0.push(clause);
            }
        }
    }

    pub fn and(mut self, other: Assumptions) -> Self {
        self.add(other);
        self
    }

    /// The same, but for runs in which `excuse` is not negative.
    pub fn unless(&self, excuse: &Poly) -> Self {
        let excused = self.clauses().map(|clause| {
            let others = clause.iter().filter(|poly| *poly != excuse);
            Assumptions::of(others.chain([excuse]).cloned().collect())
        });
        excused.collect()
    }

    pub fn clauses(&self) -> impl Iterator<Item = &Clause> {
        self.0.iter().map(|clause| &**clause)
    }
}

impl FromIterator<Assumptions> for Assumptions {
    fn from_iter<I: IntoIterator<Item = Assumptions>>(all: I) -> Self {
        all.into_iter().fold(Assumptions::default(), Assumptions::and)
    }
}

/// What a kernel does without, compared with the original.
#[derive(Clone, Default)]
pub struct Savings {
    pub checks: u64,
    /// Loads and stores that have left a loop.
    pub accesses: u64,
    /// Calls that have left a loop.
    pub calls: u64,
    /// Fuel checks and polls.
    pub interrupts: u64,
    /// Inner loops that were unrolled fully.
    pub short_loops: u64,
    /// The loops that were re-rolled, each with the factor.
    pub rerolled: Vec<(Block, u64)>,
}

/// A nest at some stage. Its expressions and variables are in a [`Nodes`](super::nodes::Nodes).
#[derive(Clone)]
pub struct Kernel {
    /// It ends by leaving the nest.
    pub body: Vec<Stmt>,
    pub assumptions: Assumptions,
    pub savings: Savings,
}

impl Kernel {
    /// The outermost loop of a kernel that has not been scheduled.
    pub fn root(&self) -> &Loop {
        let root = self.body.iter().find_map(Stmt::as_loop);
        root.expect("a lifted nest has a loop")
    }
}
