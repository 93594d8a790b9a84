//! Dependences: which accesses may touch the same byte, and in which iterations.
//!
//! [`Graph`] answers for the iterations of a loop, and is what a schedule must respect. [`Scope`]
//! answers for two accesses of one body. Both look at the statements as they are now.

mod arrays;
mod graph;
mod pairs;
mod scalars;

pub use arrays::{Arrays, in_step};
pub use graph::{DEPENDENCE, Distance, Edge, Graph};
pub use pairs::{Order, Site, independent, never_alias, sites};
pub use scalars::{LiveOut, nothing_pinned};

use super::form::nodes::{NodeId, Nodes};
use super::form::tree::{Access, Loop, Stmt};
use super::prove::{Proof, Space, Trust};
use crate::mutants::waived;

/// Where a body stands in its nest.
#[derive(Clone)]
pub struct Scope<'a> {
    pub arrays: &'a Arrays,
    pub space: Space,
}

impl<'a> Scope<'a> {
    /// The scope of a whole kernel.
    pub fn new(arrays: &'a Arrays) -> Self {
        Scope { arrays, space: Space::default() }
    }

    pub fn inside(&self, lp: &Loop) -> Self {
        Scope { arrays: self.arrays, space: self.space.inside(lp) }
    }

    /// The scopes of [`Stmt::bodies`].
    pub fn of_bodies(&self, nodes: &mut Nodes, stmt: &Stmt) -> Vec<Self> {
        match *stmt {
            Stmt::Loop(ref lp) => vec![self.inside(lp)],
            Stmt::If(cond, ..) => [true, false]
                .map(|taken| Scope {
                    arrays: self.arrays,
                    space: self.space.arm(nodes, cond, taken),
                })
                .into(),
            _ => Vec::new(),
        }
    }

    /// That two accesses here never touch the same byte in one run of the body.
    pub fn separate(&self, nodes: &mut Nodes, a: &Access, b: &Access) -> Proof {
        match a.distance(b) {
            Some(gap) if gap >= a.bytes() || gap <= -b.bytes() => Some(Default::default()),
            _ => self.separate_sites(nodes, [a, b].map(|access| (access, &self.space)), 0),
        }
    }

    /// That two accesses in the body of the innermost loop never meet in any of its iterations.
    pub fn separate_throughout(&self, nodes: &mut Nodes, a: &Access, b: &Access) -> Proof {
        let free = usize::from(!waived("separate-across-iterations"));
        self.separate_sites(nodes, [a, b].map(|access| (access, &self.space)), free)
    }

    /// The same, for accesses that are expected to miss each other whatever the samples say.
    pub fn presumed_separate(&self, nodes: &mut Nodes, a: &Access, b: &Access) -> Proof {
        self.separate_throughout(nodes, a, b).or_else(|| {
            let around = self.space.loops.split_last()?.1;
            let relation: pairs::Relation = around.iter().map(|lp| (lp.0, Order::Same)).collect();
            let pair = [a, b].map(|access| (access, &self.space));
            pairs::independent_by(nodes, pair, &relation, &[Trust::Possible])
        })
    }

    /// That `b` misses `a` in each of the next `reach` iterations of the innermost loop.
    pub fn separate_ahead(&self, nodes: &mut Nodes, a: &Access, b: &Access, reach: i64) -> Proof {
        let (inner, around) = self.space.loops.split_last()?;
        let same = around.iter().map(|lp| (lp.0, Order::Same));
        let relation: pairs::Relation =
            same.chain([(inner.0, Order::Later(Some(reach)))]).collect();
        self.arrays.independent(nodes, [a, b].map(|access| (access, &self.space)), &relation)
    }

    /// That an access here and a site inside this body never meet in one run of it.
    pub fn separate_from(&self, nodes: &mut Nodes, a: &Access, b: &Site) -> Proof {
        self.separate_sites(nodes, [(a, &self.space), (&b.access, &b.space)], 0)
    }

    /// That two sites inside this body never meet in one run of it. If a loop around both is given,
    /// only with the second in an earlier iteration of it.
    pub fn separate_inside(
        &self,
        nodes: &mut Nodes,
        pair: [&Site; 2],
        behind_in: Option<NodeId>,
    ) -> Proof {
        let same = self.space.loops.iter().map(|lp| (lp.0, Order::Same));
        let relation: pairs::Relation =
            same.chain(behind_in.map(|counter| (counter, Order::Earlier))).collect();
        self.arrays.independent(nodes, pair.map(|site| (&site.access, &site.space)), &relation)
    }

    /// The two run in the same iteration of all the loops around but the innermost `free`.
    fn separate_sites(&self, nodes: &mut Nodes, pair: pairs::Pair, free: usize) -> Proof {
        let same = &self.space.loops[..self.space.loops.len() - free];
        let relation: pairs::Relation = same.iter().map(|lp| (lp.0, Order::Same)).collect();
        self.arrays.independent(nodes, pair, &relation)
    }

    /// Replaces each loop, inner ones first, by what `edit` appends. It is given the loop's scope.
    pub fn edit_loops(
        &self,
        nodes: &mut Nodes,
        body: &mut Vec<Stmt>,
        edit: &mut impl FnMut(&mut Nodes, Loop, &Self, &mut Vec<Stmt>),
    ) {
        for mut stmt in std::mem::take(body) {
            if stmt.has_loop() {
                for (scope, inner) in self.of_bodies(nodes, &stmt).iter().zip(stmt.bodies_mut()) {
                    scope.edit_loops(nodes, inner, edit);
                }
            }
            match stmt {
                Stmt::Loop(lp) => edit(nodes, lp, self, body),
                other => body.push(other),
            }
        }
    }

    /// The loop in `body` with this counter, and its scope.
    pub fn find<'b>(
        &self,
        nodes: &mut Nodes,
        body: &'b [Stmt],
        counter: NodeId,
    ) -> Option<(&'b Loop, Self)> {
        let named = |stmt: &Stmt| stmt.as_loop().is_some_and(|lp| lp.counter == counter);
        let stmt = body.iter().find(|stmt| stmt.any(&named))?;
        if named(stmt) {
            return Some((stmt.as_loop()?, self.clone()));
        }
        let mut inner = self.of_bodies(nodes, stmt).into_iter().zip(stmt.bodies());
        inner.find_map(|(scope, body)| scope.find(nodes, body, counter))
    }
}
