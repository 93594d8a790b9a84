//! Can two accesses touch the same byte, in iterations related a given way?
//!
//! The difference `D` of the two addresses is a polynomial in the counters of both. The accesses
//! are independent if one of these holds throughout, by proof or by guard:
//!
//! - *Range.* `D` is at least the size of the first access, or at most minus that of the second.
//!   For different arrays this is an overlap check, and along one loop a check of the distance.
//! - *Rows.* `D` is a multiple of some stride plus a rest that falls strictly between two multiples.
//!   This recovers the dimensions of `a[i * n + j]`, and guards that `j` stays within its row.

use crate::analysis::poly::{Monomial, Poly};
use crate::mutants::{legal, waived};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{Kind, NodeId, Nodes};
use crate::nest::form::tree::{Access, Stmt, stretches};
use crate::nest::prove::{Proof, Space, Trust, bounded, claim, least, require};
use smallvec::SmallVec;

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

/// Two accesses, each with the space that it runs in.
pub type Pair<'a> = [(&'a Access, &'a Space); 2];

/// An access with its place in a body.
#[derive(Clone)]
pub struct Site {
    pub access: Access,
    pub writes: bool,
    pub space: Space,
    /// Sites have the same number if no loop starts or ends between them. Later ones have larger.
    pub stretch: usize,
}

/// The accesses of `body`, which runs in `space`, in order.
pub fn sites(nodes: &mut Nodes, body: &[Stmt], space: &Space) -> Vec<Site> {
    fn visit(nodes: &mut Nodes, stmt: &Stmt, space: &Space, at: &mut usize, all: &mut Vec<Site>) {
        for (index, body) in stmt.bodies().enumerate() {
            let inner = match stmt {
                Stmt::Loop(lp) => space.inside(lp),
                _ => space.arm(nodes, stmt.uses()[0], index == 0),
            };
            match stmt.has_loop() {
                true => visit_stretches(nodes, body, &inner, at, all),
                false => body.iter().for_each(|stmt| visit(nodes, stmt, &inner, at, all)),
            }
        }
        all.extend(stmt.access().map(|access| Site {
            access: access.clone(),
            writes: matches!(stmt, Stmt::Store(..)),
            space: space.clone(),
            stretch: *at,
        }));
    }
    fn visit_stretches(
        nodes: &mut Nodes,
        body: &[Stmt],
        space: &Space,
        at: &mut usize,
        all: &mut Vec<Site>,
    ) {
        for stretch in stretches(body) {
            *at += 1;
            stretch.iter().for_each(|stmt| visit(nodes, stmt, space, at, all));
        }
    }
    let mut all = Vec::new();
    visit_stretches(nodes, body, space, &mut 0, &mut all);
    all
}

/// Whether two accesses are kept apart by what they are, whatever their addresses.
pub fn never_alias(a: &Access, b: &Access) -> bool {
    let regions = a.flags.alias_region().zip(b.flags.alias_region());
    legal("depend-regions", regions.is_some_and(|(a, b)| a != b))
        || a.flags.readonly()
        || b.flags.readonly()
        || a.slot != b.slot
}

/// That two accesses never touch the same byte when their iterations are in `relation`.
pub fn independent(nodes: &mut Nodes, pair: Pair, relation: &[(NodeId, Order)]) -> Proof {
    independent_by(nodes, pair, relation, &[Trust::Proved, Trust::Likely])
}

/// The same, with each of `trusts` tried in turn.
pub fn independent_by(
    nodes: &mut Nodes,
    pair: Pair,
    relation: &[(NodeId, Order)],
    trusts: &[Trust],
) -> Proof {
    let [(a, _), (b, _)] = pair;
    let (difference, space) = difference(nodes, pair, relation)?;
    let (nodes, sizes) = (&*nodes, (a.bytes(), b.bytes()));
    let apart = trusts.iter().find_map(|&trust| {
        out_of_range(nodes, &difference, &space, sizes, trust)
            .or_else(|| between_rows(nodes, &difference, &space, sizes, trust))
    })?;
    let fixed = difference.filter(|term, _| term.symbols().all(|s| nodes[NodeId::of(s)].fixed));
    Some(bounded(nodes, &fixed, &space.unless)?.and(apart))
}

/// The second address less the first, and the space of the counters that it mentions.
fn difference(
    nodes: &mut Nodes,
    pair: Pair,
    relation: &[(NodeId, Order)],
) -> Option<(Poly, Space)> {
    let [(a, first), (b, second)] = pair;
    // Only a bare counter can be given two values. Any other part must have the same for both.
    let same = |counter| relation.contains(&(counter, Order::Same));
    let all_same = first.loops.iter().chain(&second.loops).all(|lp| same(lp.0));
    let differs = |node| match nodes[node].kind {
        Kind::Counter(_) => !same(node),
        Kind::Def(_) => !all_same,
        _ => false,
    };
    let counts = first.loops.iter().chain(&second.loops).map(|lp| &lp.1);
    let symbols = counts.chain([&a.offset, &b.offset]).flat_map(Poly::symbols);
    let mut parts = symbols.filter(|&s| !nodes.is_counter(s)).map(NodeId::of);
    // An address with a base may wrap, so only a fixed gap from another says anything.
    let regular = a.base.is_none() || all_same && nodes.is_fixed(&(&b.offset - &a.offset));
    let comparable = a.base == b.base && regular && parts.all(|part| !nodes.depends(part, differs));
    legal("depend-irregular", comparable).then_some(())?;

    let mut space = Space { loops: SmallVec::new(), unless: first.unless.clone() };
    space.unless.extend(second.unless.iter().filter(|poly| !first.unless.contains(poly)).cloned());
    let mut values: [SmallVec<[(NodeId, Poly); 6]>; 2] = Default::default();
    let at = |poly: &Poly, values: &[(NodeId, Poly)]| {
        let value = |symbol| values.iter().find(|value| value.0.symbol() == symbol);
        if poly.symbols().all(|symbol| value(symbol).is_none()) {
            return Some(poly.clone());
        }
        poly.substituted(|symbol| value(symbol).map(|value| value.1.clone()))
    };
    let shared = first.loops.iter().zip(&second.loops).take_while(|(a, b)| a.0 == b.0).count();
    let mut fresh = |space: &mut Space, count: Poly| {
        let unknown = nodes.unknown(space.loops.len());
        space.loops.push((unknown, count));
        unknown.poly()
    };
    for (counter, count) in &first.loops[..shared] {
        let order = relation.iter().find(|order| order.0 == *counter).map(|order| order.1);
        if order == Some(Order::Same) {
            space.loops.push((*counter, at(count, &values[0])?));
            continue;
        }
        let counts = [at(count, &values[0])?, at(count, &values[1])?];
        let (early, late) = if order == Some(Order::Earlier) { (1, 0) } else { (0, 1) };
        let strict = order.is_some() && counts[0] == counts[1];
        let start = fresh(&mut space, &counts[early] + -i64::from(strict));
        let end = match order {
            None => fresh(&mut space, counts[late].clone()),
            Some(Order::Later(Some(most))) => {
                &(&start + 1) + &fresh(&mut space, Poly::constant(most))
            }
            Some(_) => &(&start + 1) + &fresh(&mut space, &(&counts[late] - &start) + -1),
        };
        values[early].push((*counter, start));
        values[late].push((*counter, end));
    }
    for (own, values) in [first, second].into_iter().zip(&mut values) {
        for (counter, count) in &own.loops[shared..] {
            let value = fresh(&mut space, at(count, values)?);
            values.push((*counter, value));
        }
    }
    Some((&at(&b.offset, &values[1])? - &at(&a.offset, &values[0])?, space))
}

fn out_of_range(
    nodes: &Nodes,
    gap: &Poly,
    space: &Space,
    sizes: (i64, i64),
    trust: Trust,
) -> Proof {
    let sizes = if waived("depend-access-size") { (1, 1) } else { sizes };
    let sides = [gap + -sizes.0, &-gap + -sizes.1];
    let (bounds, assumed): (SmallVec<[Poly; 2]>, Vec<Assumptions>) =
        sides.iter().filter_map(|side| least(nodes, side, space, trust)).unzip();
    let apart = require(nodes, bounds, &space.unless, trust)?;
    Some(assumed.into_iter().chain([apart]).collect())
}

fn between_rows(
    nodes: &Nodes,
    gap: &Poly,
    space: &Space,
    sizes: (i64, i64),
    trust: Trust,
) -> Proof {
    let mut strides = SmallVec::<[Poly; 4]>::new();
    for (counter, _) in &space.loops {
        let whole = gap.coefficient(counter.symbol());
        let terms = whole.terms().iter().map(|&(factor, times)| Poly::term(factor, times));
        // A row may be a sum, as in `a[i * (n + 1) + j]`.
        for stride in terms.chain((whole.terms().len() > 1).then(|| whole.clone())) {
            let stride = &stride * stride.terms().last().map_or(0, |term| term.1.signum());
            let wide = stride.as_constant().is_none_or(|bytes| bytes >= sizes.0 + sizes.1);
            if wide && stride.is_exact() && nodes.is_fixed(&stride) && !strides.contains(&stride) {
                strides.push(stride);
            }
        }
    }
    strides.into_iter().find_map(|stride| {
        let rest = remainder(gap, &stride)?;
        [rest.clone(), &rest + &stride].iter().find_map(|rest| {
            let past_start = claim(nodes, &(rest + -sizes.0), space, trust)?;
            if waived("depend-row-end") {
                return Some(past_start);
            }
            Some(past_start.and(claim(nodes, &(&(&stride - rest) + -sizes.1), space, trust)?))
        })
    })
}

/// `poly` less a multiple of `stride`, chosen to leave small coefficients. The last term of `stride`
/// is positive.
fn remainder(poly: &Poly, stride: &Poly) -> Option<Poly> {
    let &(factor, times) = stride.terms().last()?;
    poly.terms().iter().try_fold(poly.clone(), |rest, &(term, coefficient)| {
        let Some(others) = factor.symbols().try_fold(term, Monomial::without) else {
            return Some(rest);
        };
        let nearest =
            coefficient.div_euclid(times) + i64::from(coefficient.rem_euclid(times) > times / 2);
        Some(&rest - &stride.times(&Poly::term(others, nearest))?)
    })
}
