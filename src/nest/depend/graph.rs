//! The dependence graph, one carrying loop at a time.
//!
//! An edge says that `to`, in a later iteration of the loop, may touch a byte that `from` did, one
//! of them writing it, while the loops around are in the same iteration. Each pair of accesses is
//! tested for that. If it cannot be ruled out, the test is refined by each inner loop in turn, so a
//! pair has an edge for each direction that remains. Dependences within one iteration need no
//! edge, as no step reorders those.

use super::Scope;
use super::arrays::in_step;
use super::pairs::{Order, Relation, Site, never_alias, sites};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::Loop;
use crate::nest::prove::Proof;
use crate::report::{Note, reasons};
use smallvec::SmallVec;

reasons! {
    pub DEPENDENCE "illegal-dependence" "one iteration may touch memory that another stores, and the new order would swap them",
        hint Regions;
}

/// Refining gives up after this many tests of one pair, and leaves the other distances open.
const MAX_TESTS: u32 = 32;

/// How many iterations of a loop after its source the target of an edge runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distance {
    Exactly(i64),
    Positive,
    Negative,
    Any,
}

impl Distance {
    pub fn may_be_zero(self) -> bool {
        matches!(self, Distance::Exactly(0) | Distance::Any)
    }

    pub fn may_be_positive(self) -> bool {
        matches!(self, Distance::Exactly(1..) | Distance::Positive | Distance::Any)
    }

    pub fn may_be_negative(self) -> bool {
        matches!(self, Distance::Exactly(..0) | Distance::Negative | Distance::Any)
    }
}

#[derive(Clone)]
pub struct Edge {
    /// Indices into [`Graph::sites`].
    pub from: usize,
    pub to: usize,
    /// For the carrying loop, and then each loop inside it that holds both.
    pub distances: SmallVec<[(NodeId, Distance); 3]>,
    /// What would rule the dependence out.
    pub absent_if: Proof,
}

impl Edge {
    /// Whether `to` may run in an earlier iteration of the loops at `levels`, read outer first.
    pub fn may_go_back(&self, levels: std::ops::Range<usize>) -> bool {
        for (_, distance) in self.distances.iter().take(levels.end).skip(levels.start) {
            if distance.may_be_negative() || !distance.may_be_zero() {
                return distance.may_be_negative();
            }
        }
        false
    }

    /// Whether both may run in the same iteration of all the loops from `level` inward.
    pub fn may_coincide(&self, level: usize) -> bool {
        self.distances.iter().skip(level).all(|(_, distance)| distance.may_be_zero())
    }
}

/// The dependences that one loop carries.
pub struct Graph {
    /// The accesses in the loop, in order.
    pub sites: Vec<Site>,
    pub edges: Vec<Edge>,
}

impl Graph {
    /// The dependences between any two iterations of `lp`, or with `reach` between those at most
    /// that far apart.
    pub fn new(nodes: &mut Nodes, scope: &Scope, lp: &Loop, reach: Option<i64>) -> Graph {
        let sites = sites(nodes, &lp.body, &scope.space.inside(lp));
        let mut relation: Relation =
            scope.space.loops.iter().map(|lp| (lp.0, Order::Same)).collect();
        let depth = relation.len();
        relation.push((lp.counter, Order::Later(reach)));
        // A load and a store of one cell depend on others alike.
        let twin = |site: &Site| {
            let alike = |other: &Site| {
                other.access.same_cell(&site.access)
                    && other.access.flags == site.access.flags
                    && (other.stretch, other.access.array) == (site.stretch, site.access.array)
                    && other.space.unless == site.space.unless
            };
            sites.iter().position(alike)
        };
        let twins: Vec<_> = sites.iter().map(twin).collect();
        let mut known = rustc_hash::FxHashMap::<_, Vec<Edge>>::default();
        let mut edges = Vec::new();
        for (from, a) in sites.iter().enumerate() {
            for (to, b) in sites.iter().enumerate() {
                if (a.writes || b.writes) && !never_alias(&a.access, &b.access) {
                    let found = known.entry((twins[from], twins[to])).or_insert_with(|| {
                        let mut pair =
                            Refiner { scope, a, b, depth, tests: MAX_TESTS, edges: Vec::new() };
                        pair.refine(nodes, &mut relation);
                        pair.edges
                    });
                    edges.extend(found.iter().map(|edge| Edge { from, to, ..edge.clone() }));
                }
            }
        }
        Graph { sites, edges }
    }

    /// The assumptions that rule out every edge that a new order `violates`.
    pub fn rule_out(&self, violates: impl Fn(&Edge) -> bool) -> Result<Assumptions, Note> {
        let absent = |edge: &Edge| {
            edge.absent_if.clone().ok_or_else(|| DEPENDENCE.at(self.sites[edge.to].access.inst))
        };
        self.edges.iter().filter(|edge| violates(edge)).map(absent).collect()
    }
}

/// Finds the edges from one site to another.
struct Refiner<'a> {
    scope: &'a Scope<'a>,
    a: &'a Site,
    b: &'a Site,
    /// How many loops are around the carrying one.
    depth: usize,
    tests: u32,
    edges: Vec<Edge>,
}

impl Refiner<'_> {
    /// The counters of the loops that hold both sites, from the carrying one inward.
    fn common(&self) -> impl Iterator<Item = NodeId> {
        let loops = self.a.space.loops.iter().zip(&self.b.space.loops).skip(self.depth);
        loops.take_while(|(a, b)| a.0 == b.0).map(|(a, _)| a.0)
    }

    fn refine(&mut self, nodes: &mut Nodes, relation: &mut Relation) {
        let (a, b) = (self.a, self.b);
        self.tests = self.tests.saturating_sub(1);
        let pair = [a, b].map(|site| (&site.access, &site.space));
        let absent_if = self.scope.arrays.independent(nodes, pair, relation);
        let matters = |counter: &NodeId| {
            let counts = a.space.loops.iter().chain(&b.space.loops).map(|lp| &lp.1);
            let mut polys = counts.chain([&a.access.offset, &b.access.offset]);
            relation.iter().all(|order| order.0 != *counter)
                && polys.any(|poly| poly.mentions(counter.symbol()))
        };
        let open = self.tests > 0 && a.access.base.is_none() && b.access.base.is_none();
        let next = self.common().find(matters);
        match (&absent_if, next) {
            (Some(assumed), _) if assumed.clauses().next().is_none() => {}
            (None, Some(counter)) if open => {
                for order in [Order::Earlier, Order::Same, Order::Later(None)] {
                    relation.push((counter, order));
                    self.refine(nodes, relation);
                    relation.pop();
                }
            }
            _ => {
                let distances = self.distances(nodes, relation);
                self.edges.push(Edge { from: 0, to: 0, distances, absent_if });
            }
        }
    }

    fn distances(&self, nodes: &Nodes, relation: &Relation) -> SmallVec<[(NodeId, Distance); 3]> {
        let (a, b) = (&self.a.access, &self.b.access);
        let direction = |counter| match relation.iter().find(|order| order.0 == counter) {
            None => (counter, Distance::Any),
            Some((_, Order::Same)) => (counter, Distance::Exactly(0)),
            Some((_, Order::Earlier)) => (counter, Distance::Negative),
            Some(_) => (counter, Distance::Positive),
        };
        let mut distances: SmallVec<[_; 3]> = self.common().map(direction).collect();
        // If one loop alone moves the addresses relative to each other, their gap gives its distance.
        let moves = |entry: &&mut (NodeId, Distance)| {
            entry.1 != Distance::Exactly(0) && a.offset.mentions(entry.0.symbol())
        };
        let mut moving = distances.iter_mut().filter(moves);
        if let (Some(entry), None) = (moving.next(), moving.next())
            && in_step(nodes, a, b)
            && let Some((gap, stride)) = b.distance(a).zip(a.stride(entry.0).as_constant())
            && stride.unsigned_abs() >= a.bytes().max(b.bytes()) as u64
            && gap.checked_rem(stride) == Some(0)
            && a.base.is_none()
            && (entry.1, (gap / stride).signum()) == (Distance::Positive, 1)
        {
            entry.1 = Distance::Exactly(gap / stride);
        }
        distances
    }
}
