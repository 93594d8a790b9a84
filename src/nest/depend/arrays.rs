//! Whole arrays: the bytes that each spans, and the test that two do not overlap.
//!
//! An array is the accesses that add the same pointers to their offset. Its span is found once, in
//! the lifted kernel. It holds for every later one, since no step touches a byte outside it.

use super::pairs::{Order, Pair, Relation, Site, independent, never_alias, sites};
use crate::analysis::poly::Poly;
use crate::mutants::waived;
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes, buffer_slot};
use crate::nest::form::tree::{Access, Stmt, edit_accesses};
use crate::nest::prove::{Proof, Space, Trust, bounded, least, require};
use cranelift_codegen::ir::Opcode;
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};

/// The lowest address of an array and one past its highest, with what that assumes.
type Span = Option<(Poly, Poly, Assumptions)>;

/// The arrays of a nest. Each answer is worked out when it is first asked for.
#[derive(Clone)]
pub struct Arrays {
    /// The accesses of the lifted kernel. An array has the number of its first.
    pub sites: Vec<Site>,
    spans: Vec<OnceCell<Span>>,
    apart: RefCell<FxHashMap<(u32, u32), Proof>>,
    overlap_tests: RefCell<Assumptions>,
}

/// Whether two accesses advance alike in every loop.
pub fn in_step(nodes: &Nodes, a: &Access, b: &Access) -> bool {
    a.base == b.base && nodes.is_fixed(&(&b.offset - &a.offset))
}

impl Arrays {
    /// Numbers the arrays of `body`, in its accesses too.
    pub fn find(nodes: &mut Nodes, body: &mut [Stmt]) -> Arrays {
        let mut sites = sites(nodes, body, &Space::default());
        let terms = sites.iter().flat_map(|site| site.access.offset.terms());
        let strides = terms.filter(|term| term.0.degree() > 1);
        let sizes: Vec<_> = strides.flat_map(|term| term.0.symbols()).collect();
        let pointers = |site: &Site| {
            let fixed = |symbol| !nodes.is_counter(symbol) && !sizes.contains(&symbol);
            let offset = &site.access.offset;
            offset
                .filter(|term, times| times == 1 && term.degree() == 1 && term.symbols().all(fixed))
        };
        // Either head of a ring may be the lower, so each counts as an array.
        let is_flat = sites
            .iter()
            .all(|site| site.space.loops.len() == 1 && site.stretch == sites[0].stretch);
        let wraps = |symbol| {
            let opcode = nodes.plain(NodeId::of(symbol)).map(|plain| plain.0);
            is_flat && matches!(opcode, Some(Opcode::Band | Opcode::Urem | Opcode::Srem))
        };
        let head = |site: &Site| site.access.offset.filter(|term, _| term.symbols().any(wraps));
        let keys: Vec<_> = sites
            .iter()
            .map(|site| (pointers(site), site.space.unless.clone(), site.access.base, head(site)))
            .collect();
        for (site, key) in sites.iter_mut().zip(&keys) {
            site.access.array = keys.iter().position(|other| other == key).unwrap_or(0) as u32;
            nodes.note_pointers(&key.0, &sizes);
        }
        let mut numbers = sites.iter().map(|site| site.access.array);
        edit_accesses(body, &mut |access| access.array = numbers.next().unwrap_or(0));
        let (apart, overlap_tests) = Default::default();
        Arrays { spans: vec![OnceCell::new(); sites.len()], sites, apart, overlap_tests }
    }

    /// That two accesses never touch the same byte when their iterations are in `relation`.
    pub fn independent(
        &self,
        nodes: &mut Nodes,
        pair: Pair,
        relation: &[(NodeId, Order)],
    ) -> Proof {
        let [(a, space), (b, _)] = pair;
        if never_alias(a, b) {
            return Some(Assumptions::default());
        }
        let in_step = in_step(nodes, a, b);
        // Arrays that advance together need only be far enough apart, and may even be the same.
        let near = relation.iter().any(|order| matches!(order.1, Order::Later(Some(_))));
        let together = near && in_step && space.loops.len() == 1;
        let whole = a.array != b.array && !together && a.distance(b).is_none();
        whole.then(|| self.apart(nodes, a, b)).flatten().or_else(|| {
            // A limit on the distance forgets where the loop ends, which matters to counters that meet.
            let limited = |&(counter, order): &(NodeId, Order)| match order {
                Order::Later(_) if !in_step => (counter, Order::Later(None)),
                _ => (counter, order),
            };
            let unlimited: Relation = relation.iter().map(limited).collect();
            independent(nodes, pair, &unlimited).or_else(|| {
                (*unlimited != *relation).then(|| independent(nodes, pair, relation))?
            })
        })
    }

    /// Whether any of `assumptions` is that two whole arrays do not overlap.
    pub fn assumed_apart(&self, assumptions: &Assumptions) -> bool {
        let tests = self.overlap_tests.borrow();
        assumptions.clauses().any(|clause| tests.clauses().any(|test| test == clause))
    }

    /// That the arrays of two accesses do not overlap.
    fn apart(&self, nodes: &Nodes, a: &Access, b: &Access) -> Proof {
        // The buffer is no array of the lifted kernel, so it has no span.
        (a.base.is_none() && b.base.is_none() && a.slot != Some(buffer_slot())).then_some(())?;
        let key = (a.array.min(b.array), a.array.max(b.array));
        let prove = || {
            let [first, second] = [key.0, key.1].map(|array| self.span(nodes, array as usize));
            let (first, second) = (first.as_ref()?, second.as_ref()?);
            let mut unless = self.sites[key.0 as usize].space.unless.clone();
            unless.extend(self.sites[key.1 as usize].space.unless.iter().cloned());
            let gaps = [&second.0 - &first.1, &first.0 - &second.1];
            let apart = match waived("depend-arrays-apart") {
                true => Assumptions::default(),
                false => require(nodes, gaps, &unless, Trust::Likely)?,
            };
            self.overlap_tests.borrow_mut().add(apart.clone());
            let near = bounded(nodes, &(&first.0 - &second.0), &unless)?;
            Some([first.2.clone(), second.2.clone(), apart, near].into_iter().collect())
        };
        self.apart.borrow_mut().entry(key).or_insert_with(prove).clone()
    }

    fn span(&self, nodes: &Nodes, array: usize) -> &Span {
        self.spans[array].get_or_init(|| {
            let members = self.sites.iter().filter(|site| site.access.array as usize == array);
            members.clone().all(|site| site.access.base.is_none()).then_some(())?;
            let starts = members.clone().map(|site| (site.access.offset.clone(), site));
            let ends = members.map(|site| (-&(&site.access.offset + site.access.bytes()), site));
            let (low, high) = (least_of(nodes, starts)?, least_of(nodes, ends)?);
            Some((low.0, -&high.0, low.1.and(high.1)))
        })
    }
}

/// A fixed polynomial below all of `values`: the likeliest, assumed to be below the others.
fn least_of<'s>(
    nodes: &Nodes,
    values: impl Iterator<Item = (Poly, &'s Site)>,
) -> Option<(Poly, Assumptions)> {
    let mut assumed = Assumptions::default();
    let bounds = values.map(|(poly, site)| {
        let (bound, slopes) = least(nodes, &poly, &site.space, Trust::Likely)?;
        assumed.add(slopes);
        Some((bound, site))
    });
    let bounds: Vec<(Poly, &Site)> = bounds.collect::<Option<_>>()?;
    let least = &bounds.iter().min_by_key(|bound| nodes.sample_poly(&bound.0)[0])?.0;
    for (bound, site) in &bounds {
        assumed.add(require(nodes, [bound - least], &site.space.unless, Trust::Likely)?);
    }
    Some((least.clone(), assumed))
}
