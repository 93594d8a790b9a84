//! Dependence analysis: can two accesses touch the same byte, in iterations related a given way?
//!
//! The difference `D` of the two addresses is a polynomial in the counters of both. The accesses
//! are independent if one of these holds throughout, by proof or by guard:
//!
//! - *Range.* `D` is at least the size of the first access, or at most minus that of the second.
//!   For different arrays this is an overlap check, and along one loop a check of the distance.
//! - *Rows.* `D` is a multiple of some stride plus a rest that falls strictly between two multiples.
//!   This recovers the dimensions of `a[i * n + j]`, and guards that `j` stays within its row.

use super::needs::{Clause, Space, Trust};
use crate::analysis::poly::{Monomial, Poly};
use crate::mutants::{legal, waived};
use crate::nest::Nest;
use crate::nest::form::nodes::NodeId;
use crate::nest::form::tree::{Access, Stmt};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Addresses and their differences are guarded to be smaller, so they are distinct modulo 2^64 too.
pub const FAR: i64 = 1 << 61;

/// The second access's iteration of a loop, compared with the first's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Same,
    /// Later, by at most this many iterations if a number is given.
    Later(Option<i64>),
    Earlier,
}

/// An order for some of the loops around both accesses. The others are unconstrained.
pub type Relation = SmallVec<[(NodeId, Order); 6]>;

/// An access with the loops around it.
#[derive(Clone)]
pub struct Site {
    pub access: Access,
    pub space: Space,
}

/// The lowest address of an array and one past its highest, with what that assumes.
type Hull = Option<(Poly, Poly, Vec<Clause>)>;

/// The accesses of a nest, in order.
#[derive(Default)]
pub struct Sites {
    pub all: Vec<Site>,
    /// The loops whose iterations have since been laid side by side in one body.
    pub jammed: Vec<NodeId>,
    /// For each site, the first that has the same pointers in its address.
    arrays: Vec<usize>,
    hulls: FxHashMap<usize, Hull>,
    /// Pairs of arrays that the guard already keeps apart, each with the clauses that do it.
    apart: FxHashMap<(usize, usize), Option<Vec<Clause>>>,
}

/// Whether two accesses are kept apart by what they are, whatever their addresses.
pub fn never_alias(a: &Access, b: &Access) -> bool {
    let regions = a.flags.alias_region().zip(b.flags.alias_region());
    legal("depend-regions", regions.is_some_and(|(a, b)| a != b))
        || a.flags.readonly()
        || b.flags.readonly()
        || a.slot != b.slot
}

impl Nest<'_> {
    /// Numbers the accesses of `body`, and records each one's place for the queries below. Copies
    /// made of them later answer as their originals do.
    pub fn collect_sites(&mut self, body: &mut [Stmt], around: &Space) {
        self.sites = Sites::default();
        self.collect_in(body, &mut around.clone());
        let all = &self.sites.all;
        let mut sizes = Vec::new();
        for site in all {
            let strides = site.access.offset.terms().iter().filter(|term| term.0.degree() > 1);
            sizes.extend(strides.flat_map(|term| term.0.symbols()));
        }
        let pointers = |site: &Site| {
            let fixed = |symbol| !self.nodes.is_counter(symbol) && !sizes.contains(&symbol);
            site.access
                .offset
                .filter(|term, times| times == 1 && term.degree() == 1 && term.symbols().all(fixed))
        };
        let keys: Vec<_> =
            all.iter().map(|site| (pointers(site), &site.space.unless, site.access.base)).collect();
        self.sites.arrays = keys
            .iter()
            .map(|key| keys.iter().position(|other| other == key).unwrap_or(0))
            .collect();
        for key in &keys {
            self.sampler.note_pointers(&self.nodes, &key.0, &sizes);
        }
    }

    fn collect_in(&mut self, body: &mut [Stmt], space: &mut Space) {
        for stmt in body {
            match stmt {
                Stmt::Load(_, access) | Stmt::Store(_, access) => {
                    (access.site, access.mixed) = (self.sites.all.len() as u32, false);
                    self.sites.all.push(Site { access: access.clone(), space: space.clone() });
                }
                Stmt::Loop(inner) => {
                    space.loops.push((inner.counter, inner.count.clone()));
                    self.collect_in(&mut inner.body, space);
                    space.loops.pop();
                }
                Stmt::If(cond, then, otherwise) => {
                    for (arm, taken) in [(then, true), (otherwise, false)] {
                        let depth = space.unless.len();
                        space.unless.extend(self.skipped_if(*cond, taken));
                        self.collect_in(arm, space);
                        space.unless.truncate(depth);
                    }
                }
                _ => {}
            }
        }
    }

    /// For a fixed condition, a polynomial that is not negative when it differs from `taken`.
    pub fn skipped_if(&mut self, cond: NodeId, taken: bool) -> Option<Poly> {
        let truth = self.nodes[cond].fixed.then(|| self.nodes.symbol(cond))?;
        Some(if taken { -&truth } else { &truth + -1 })
    }

    /// Whether the sites never touch the same byte when their iterations are in `relation`. A site
    /// says only where: promotion makes a store from the site of a load.
    pub fn independent(&mut self, a: u32, b: u32, relation: &[(NodeId, Order)]) -> bool {
        let (first, second) = (&self.sites.all[a as usize], &self.sites.all[b as usize]);
        if never_alias(&first.access, &second.access) {
            return true;
        }
        if !legal("depend-irregular", first.access.base.is_none() && second.access.base.is_none()) {
            return false;
        }
        let arrays = (self.sites.arrays[a as usize], self.sites.arrays[b as usize]);
        // Arrays that advance together need only be far enough apart, and may even be the same.
        let near = relation.iter().any(|order| matches!(order.1, Order::Later(Some(_))));
        let counters = |site: &Site| {
            site.access.offset.filter(|term, _| term.symbols().any(|s| self.nodes.is_counter(s)))
        };
        let in_step = counters(first) == counters(second);
        let together = near && in_step && first.space.loops.len() == 1;
        if arrays.0 != arrays.1
            && !together
            && self.arrays_apart(arrays.0.min(arrays.1), arrays.0.max(arrays.1))
        {
            return true;
        }
        let (first, second) =
            (self.sites.all[a as usize].clone(), self.sites.all[b as usize].clone());
        // A limit on the distance forgets where the loop ends, which matters to counters that meet.
        let unlimited = |&(counter, order): &(NodeId, Order)| {
            (counter, if let Order::Later(_) = order { Order::Later(None) } else { order })
        };
        let relation: Relation =
            if in_step { relation.into() } else { relation.iter().map(unlimited).collect() };
        self.sites_independent(&first, &second, &relation)
    }

    /// Whether two accesses of one body never touch the same byte in one run of it, or with
    /// `across` in any two iterations of that loop.
    pub fn separate(&mut self, a: &Access, b: &Access, across: Option<NodeId>) -> bool {
        if never_alias(a, b) {
            return true;
        }
        let gap = &b.offset - &a.offset;
        let moves =
            across.is_some_and(|counter| a.offset.mentions(counter.symbol()) || a.base.is_some());
        let steady = a.base == b.base
            && self.nodes.is_fixed(&gap)
            && legal("separate-across-iterations", !moves);
        let arrays = (self.sites.arrays[a.site as usize], self.sites.arrays[b.site as usize]);
        let space = self.sites.all[a.site as usize].space.clone();
        if steady && (arrays.0 == arrays.1 || gap.as_constant().is_some()) {
            // Either may be reached without the other, so neither's conditions excuse the clause.
            let sizes = (a.bytes(), b.bytes());
            let everywhere = Space::default();
            return self.attempt(|nest| {
                nest.bound(&gap, &everywhere.unless)
                    && nest.out_of_range(&gap, &everywhere, sizes, Trust::Likely)
            });
        }
        if a.mixed || b.mixed {
            let regular = a.base.is_none() && b.base.is_none();
            return regular
                && arrays.0 != arrays.1
                && self.arrays_apart(arrays.0.min(arrays.1), arrays.0.max(arrays.1));
        }
        let fixed =
            space.loops.iter().map(|lp| lp.0).take_while(|&counter| Some(counter) != across);
        let same =
            fixed.filter(|counter| legal("separate-jammed", !self.sites.jammed.contains(counter)));
        let relation: Relation = same.map(|counter| (counter, Order::Same)).collect();
        self.independent(a.site, b.site, &relation)
    }

    /// [`independent`](Nest::independent), without the short cut through whole arrays.
    pub fn sites_independent(&mut self, a: &Site, b: &Site, relation: &[(NodeId, Order)]) -> bool {
        let Some((difference, space)) = self.difference(a, b, relation) else { return false };
        let sizes = (a.access.bytes(), b.access.bytes());
        let fixed = difference.filter(|term, _| term.symbols().all(|s| !self.nodes.is_counter(s)));
        self.attempt(|nest| {
            nest.bound(&fixed, &space.unless)
                && [Trust::Proved, Trust::Likely].into_iter().any(|trust| {
                    nest.attempt(|nest| nest.out_of_range(&difference, &space, sizes, trust))
                        || nest.between_rows(&difference, &space, sizes, trust)
                })
        })
    }

    /// Guards a fixed polynomial to be within [`FAR`] of zero.
    pub fn bound(&mut self, fixed: &Poly, unless: &Clause) -> bool {
        [fixed + FAR, &-fixed + FAR]
            .into_iter()
            .all(|side| self.require([side].into_iter().collect(), unless, Trust::Possible))
    }

    /// `b`'s address less `a`'s, and the space of the counters that it mentions.
    fn difference(
        &mut self,
        a: &Site,
        b: &Site,
        relation: &[(NodeId, Order)],
    ) -> Option<(Poly, Space)> {
        let mut space = Space { loops: SmallVec::new(), unless: a.space.unless.clone() };
        space
            .unless
            .extend(b.space.unless.iter().filter(|poly| !a.space.unless.contains(poly)).cloned());
        let mut values: [SmallVec<[(NodeId, Poly); 6]>; 2] = Default::default();
        let at = |poly: &Poly, values: &[(NodeId, Poly)]| {
            poly.substituted(|symbol| {
                values.iter().find(|value| value.0.symbol() == symbol).map(|value| value.1.clone())
            })
        };
        let shared =
            a.space.loops.iter().zip(&b.space.loops).take_while(|(a, b)| a.0 == b.0).count();
        let mut fresh = |nest: &mut Self, count: Poly| {
            let unknown = nest.unknown(space.loops.len());
            space.loops.push((unknown, count));
            unknown.poly()
        };
        for (counter, count) in &a.space.loops[..shared] {
            let counts = [at(count, &values[0])?, at(count, &values[1])?];
            let order = relation.iter().find(|order| order.0 == *counter).map(|order| order.1);
            let (early, late) = if order == Some(Order::Earlier) { (1, 0) } else { (0, 1) };
            let strict = matches!(order, Some(Order::Earlier | Order::Later(_)));
            let first = fresh(self, &counts[early] + -i64::from(strict && counts[0] == counts[1]));
            let second = match order {
                None => fresh(self, counts[late].clone()),
                Some(Order::Same) => first.clone(),
                Some(Order::Later(Some(most))) => {
                    &(&first + 1) + &fresh(self, Poly::constant(most))
                }
                Some(_) => &(&first + 1) + &fresh(self, &(&counts[late] - &first) + -1),
            };
            values[early].push((*counter, first));
            values[late].push((*counter, second));
        }
        for (site, values) in [a, b].into_iter().zip(&mut values) {
            for (counter, count) in &site.space.loops[shared..] {
                let value = fresh(self, at(count, values)?);
                values.push((*counter, value));
            }
        }
        let difference = &at(&b.access.offset, &values[1])? - &at(&a.access.offset, &values[0])?;
        Some((difference, space))
    }

    fn unknown(&mut self, index: usize) -> NodeId {
        while self.unknowns.len() <= index {
            self.unknowns.push(self.nodes.counter());
        }
        self.unknowns[index]
    }

    fn out_of_range(
        &mut self,
        difference: &Poly,
        space: &Space,
        sizes: (i64, i64),
        trust: Trust,
    ) -> bool {
        let sizes = if waived("depend-access-size") { (1, 1) } else { sizes };
        let sides = [difference + -sizes.0, &-difference + -sizes.1];
        let clause = sides.iter().filter_map(|side| self.least(side, space, trust)).collect();
        self.require(clause, &space.unless, trust)
    }

    fn between_rows(
        &mut self,
        difference: &Poly,
        space: &Space,
        sizes: (i64, i64),
        trust: Trust,
    ) -> bool {
        let mut strides = SmallVec::<[(Monomial, i64); 4]>::new();
        for (counter, _) in &space.loops {
            for &(factor, times) in difference.coefficient(counter.symbol()).terms() {
                let stride = (factor, times.saturating_abs());
                let wide = factor.degree() > 0 || stride.1 >= sizes.0 + sizes.1;
                if wide
                    && factor.symbols().all(|s| !self.nodes.is_counter(s))
                    && !strides.contains(&stride)
                {
                    strides.push(stride);
                }
            }
        }
        strides.into_iter().any(|(factor, times)| {
            let stride = Poly::term(factor, times);
            let rest = remainder(difference, factor, times);
            [rest.clone(), &rest + &stride].iter().any(|rest| {
                self.attempt(|nest| {
                    nest.claim(&(rest + -sizes.0), space, trust)
                        && (waived("depend-row-end")
                            || nest.claim(&(&(&stride - rest) + -sizes.1), space, trust))
                })
            })
        })
    }

    /// Whether the guard can keep two whole arrays from overlapping.
    fn arrays_apart(&mut self, a: usize, b: usize) -> bool {
        if !self.sites.apart.contains_key(&(a, b)) {
            let (apart, needs) = self.tentatively(|nest| {
                let (first, second) = (nest.hull(a)?, nest.hull(b)?);
                let mut unless = nest.sites.all[a].space.unless.clone();
                unless.extend(nest.sites.all[b].space.unless.iter().cloned());
                let clause = [&second.0 - &first.1, &first.0 - &second.1].into_iter().collect();
                let apart =
                    waived("depend-arrays-apart") || nest.require(clause, &unless, Trust::Likely);
                (apart && nest.bound(&(&first.0 - &second.0), &unless)).then_some(())
            });
            self.sites.apart.insert((a, b), apart.map(|()| needs));
        }
        let Some(needs) = &self.sites.apart[&(a, b)] else { return false };
        for clause in needs {
            if !self.needs.contains(clause) {
                self.needs.push(clause.clone());
            }
        }
        true
    }

    /// The bytes that all the sites of an array stay within.
    fn hull(&mut self, array: usize) -> Option<(Poly, Poly)> {
        if !self.sites.hulls.contains_key(&array) {
            let (hull, needs) = self.tentatively(|nest| {
                let members =
                    (0..nest.sites.all.len()).filter(|&site| nest.sites.arrays[site] == array);
                let members: Vec<Site> = members.map(|site| nest.sites.all[site].clone()).collect();
                let starts = members.iter().map(|site| (site.access.offset.clone(), site));
                let low = nest.least_of(starts)?;
                let ends = members
                    .iter()
                    .map(|site| (-&(&site.access.offset + site.access.bytes()), site));
                Some((low, -&nest.least_of(ends)?))
            });
            self.sites.hulls.insert(array, hull.map(|(low, high)| (low, high, needs)));
        }
        let (low, high, needs) = self.sites.hulls[&array].clone()?;
        self.needs.extend(needs);
        Some((low, high))
    }

    /// A fixed polynomial below all of `values`: the likeliest, guarded to be below the others.
    fn least_of<'s>(&mut self, values: impl Iterator<Item = (Poly, &'s Site)>) -> Option<Poly> {
        let bounds =
            values.map(|(poly, site)| Some((self.least(&poly, &site.space, Trust::Likely)?, site)));
        let bounds: Vec<(Poly, &Site)> = bounds.collect::<Option<_>>()?;
        let least =
            &bounds.iter().min_by_key(|bound| self.sampler.poly(&self.nodes, &bound.0)[0])?.0;
        let below = bounds.iter().all(|(bound, site)| {
            self.require([bound - least].into_iter().collect(), &site.space.unless, Trust::Likely)
        });
        below.then(|| least.clone())
    }
}

/// `poly` less a multiple of `factor * times`, chosen to leave small coefficients.
fn remainder(poly: &Poly, factor: Monomial, times: i64) -> Poly {
    let multiple = |term: Monomial| factor.symbols().try_fold(term, Monomial::without).is_some();
    let mut rest = poly.filter(|term, _| !multiple(term));
    for &(term, coefficient) in poly.terms().iter().filter(|term| multiple(term.0)) {
        let left = coefficient.rem_euclid(times);
        rest = &rest + &Poly::term(term, if left > times / 2 { left - times } else { left });
    }
    rest
}
