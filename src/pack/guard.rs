//! The tests under which a packed region does what the original does, and its addresses.
//!
//! The packed region makes all of its loads and then all of its stores. That is unobservable if no
//! access faults, and if no two that changed places overlap.

use super::graph::{Graph, Id, Op};
use super::lift::{Lifted, is_source};
use super::linear::{Linear, Terms};
use super::memory::{Group, overlap};
use super::seeds::{Packed, Results};
use crate::analysis::alias::Aliases;
use crate::mutants::{legal, waived};
use crate::transform::unit::Unit;
use cranelift_codegen::ir::Opcode::{self, Iadd, Isub};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I64};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

/// With less reserved around a sandbox, an address that runs past its end counts as leaving it.
const MIN_GUARD_BYTES: u64 = 1 << 16;
/// An access this close to null faults.
const NULL_PAGE: i64 = 4096;
/// Groups that reach no further than this share one limit, and so one register.
const SHARED_REACH: i64 = 4096;
/// Tests of inequality are merged if their operands differ by no more than this.
const MAX_EXIT_GAP: u64 = 1 << 12;
/// A group of more loads is cheaper to test once than to address as written.
const MAX_KEPT_LOADS: usize = 2;
/// A wide load must trail a store by more than this, or it waits for the store to retire.
const FORWARDING_BYTES: i64 = 128;

/// Sends the run to the original if `fails` is not zero.
#[derive(Clone, Copy)]
pub struct Test {
    pub fails: Id,
    /// Whether every iteration of a packed loop gives what the first does.
    pub once: bool,
}

#[derive(Default)]
pub struct Guard {
    pub tests: Vec<Test>,
    /// The loads that run as they were written, in order. They may fault.
    pub kept: Vec<usize>,
    /// For each group, the test that must clear its addresses under speculation.
    masks: Vec<Option<Id>>,
}

impl Guard {
    /// The pointer and displacement of `offset` in a group.
    pub fn address(&self, lifted: &mut Lifted, group: usize, offset: i64) -> (Id, i32) {
        let (graph, Group { anchor, hull, .. }) = (&mut lifted.graph, &lifted.groups[group]);
        let Some(fails) = self.masks[group] else {
            return match i32::try_from(offset - anchor.1) {
                Ok(displacement) => (anchor.0, displacement),
                Err(_) => (graph.with_int(Iadd, anchor.0, offset - anchor.1), 0),
            };
        };
        let displacement = (offset - hull.start) % (NULL_PAGE - 16);
        let args = [
            fails,
            graph.int(I64, 0),
            graph.with_int(Iadd, anchor.0, offset - displacement - anchor.1),
        ];
        (graph.plain(Opcode::SelectSpectreGuard, &args), displacement as i32)
    }
}

struct Builder<'a> {
    unit: &'a Unit<'a>,
    lifted: &'a mut Lifted,
    results: &'a Results,
    guard: Guard,
}

/// `needed` lists the nodes of `packed`, and `results` are those of the original.
pub fn guard(
    unit: &Unit,
    aliases: &Aliases,
    lifted: &mut Lifted,
    (results, packed, needed): (&Results, &Packed, &[Id]),
) -> Guard {
    let tested = tested_groups(lifted, needed);
    let is_kept = |&site: &usize| lifted.sites[site].group.is_none_or(|group| !tested[group]);
    let kept = (0..lifted.sites.len()).filter(is_kept).collect();
    let guard = Guard { tests: Vec::new(), kept, masks: vec![None; tested.len()] };
    let mut builder = Builder { unit, lifted, results, guard };
    builder.conditions(&tested);
    builder.ranges(&tested);
    builder.overlaps(aliases, packed);
    if !unit.options.forced() {
        builder.stores_retire(aliases, needed);
    }
    let mut seen = FxHashSet::default();
    builder.guard.tests.retain(|test| seen.insert(test.fails));
    builder.guard
}

/// The groups whose addresses the guard must test. Loads that precede every store may instead
/// fault where they did, if they are not packed.
fn tested_groups(lifted: &Lifted, needed: &[Id]) -> Vec<bool> {
    let Lifted { graph, groups, sites, .. } = lifted;
    let first_store = sites.iter().position(|site| site.writes).unwrap_or(sites.len());
    // Such loads share nodes, which is right only if no index wraps between them.
    let shares_bytes = |group: &Group| matches!(group.sites[..], [a, b] if overlap(&sites[a].range(), &sites[b].range()));
    let mut tested: Vec<bool> = (groups.iter().map(|group| {
        let early = group.sites.iter().all(|&site| site < first_store);
        !legal("pack-kept-group", early)
            || group.sites.len() > MAX_KEPT_LOADS
            || group.extent.is_none()
            || !legal("pack-kept-apart", !shares_bytes(group))
    }))
    .collect();
    let addresses =
        graph.needed(sites.iter().filter(|site| site.group.is_none()).map(|site| site.operand));
    for &id in needed.iter().chain(&addresses) {
        if let Op::Load(group, _) = graph[id].op {
            tested[group] =
                tested[group] || groups[group].sites.iter().all(|&site| sites[site].value != id);
        }
    }
    tested
}

impl Builder<'_> {
    fn compare(&mut self, cc: IntCC, a: Id, b: Id) -> Id {
        self.lifted.graph.node(Op::Icmp(cc), I8, &[a, b])
    }

    fn test(&mut self, fails: Id) {
        self.guard.tests.push(Test { fails, once: !self.lifted.graph[fails].varies });
    }

    /// The original's branches and checks. Of the bounds checks of one group against one bound, the
    /// one with the highest index decides all, since the group's indices do not wrap.
    fn conditions(&mut self, tested: &[bool]) {
        let Lifted { graph, groups, sites, conditions, .. } = &*self.lifted;
        let checked = sites.iter().filter(|site| site.group.is_some_and(|group| tested[group]));
        let checks = checked.filter_map(|site| Some((site.check?, false)));
        let (mut all, mut highest) = (Vec::new(), BTreeMap::new());
        for (id, nonzero) in conditions.iter().copied().chain(checks) {
            let bounds_check = match (graph[id].op, &graph[id].args[..], nonzero) {
                (
                    Op::Icmp(cc @ (IntCC::UnsignedGreaterThan | IntCC::UnsignedGreaterThanOrEqual)),
                    &[index, bound],
                    false,
                ) => (0..groups.len()).filter(|&group| tested[group]).find_map(|group| {
                    let rise = groups[group].indices.iter().find(|entry| entry.0 == index)?.1;
                    Some(((group, cc == IntCC::UnsignedGreaterThan, bound), rise))
                }),
                _ => None,
            };
            let Some((key, rise)) = bounds_check else {
                all.push((id, nonzero));
                continue;
            };
            let (at, most) = highest.entry(key).or_insert((all.len(), rise));
            if *at == all.len() {
                all.push((id, false));
            } else if !legal("pack-highest-check", rise <= *most) {
                (all[*at].0, *most) = (id, rise);
            }
        }
        for (id, nonzero) in
            self.merge_exits(all).into_iter().filter(|_| !waived("pack-conditions"))
        {
            let zero = self.lifted.graph.int(self.lifted.graph[id].ty, 0);
            let fails = if nonzero { self.compare(IntCC::Equal, id, zero) } else { id };
            self.test(fails);
        }
    }

    /// Turns the exits of a round, such as `i + 4 != n`, `i + 8 != n` and `i + 12 != n`, into one
    /// test that `i + 4 - n` is not from -8 to 0. If the loop ends at all, that fails no more often.
    fn merge_exits(&mut self, conditions: Vec<(Id, bool)>) -> Vec<(Id, bool)> {
        let Lifted { graph, forms, .. } = &mut *self.lifted;
        let mut merged = Vec::<(Id, bool)>::new();
        let mut series = Vec::<(usize, Id, Linear, i64, i64)>::new();
        for (id, nonzero) in conditions {
            let difference = match (graph[id].op, &graph[id].args[..], nonzero) {
                (Op::Icmp(IntCC::NotEqual), &[a, b], true)
                | (Op::Icmp(IntCC::Equal), &[a, b], false) => Some(graph.plain(Isub, &[a, b])),
                _ => (nonzero && graph[id].ty != I8).then_some(id),
            };
            if let Some(difference) = difference.filter(|&id| graph[id].ty.bits() >= 32) {
                let form = forms.of(graph, difference);
                let earlier = series.iter_mut().find_map(|entry| {
                    (graph[merged[entry.0].0].origin == graph[id].origin).then_some(())?;
                    let gap = form.clone().plus(-1, &entry.2, graph[difference].ty.bits());
                    let near = gap.constant.unsigned_abs() <= MAX_EXIT_GAP;
                    (legal("pack-same-exit", gap.terms.is_empty()) && near)
                        .then_some((entry, gap.constant))
                });
                if let Some((entry, gap)) = earlier {
                    (entry.3, entry.4) = (entry.3.min(gap), entry.4.max(gap));
                    continue;
                }
                series.push((merged.len(), difference, form, 0, 0));
            }
            merged.push((id, nonzero));
        }
        for (at, difference, _, least, most) in
            series.into_iter().filter(|entry| entry.3 != entry.4)
        {
            let args = [
                graph.with_int(Iadd, difference, most),
                graph.int(graph[difference].ty, most - least),
            ];
            merged[at] = (graph.node(Op::Icmp(IntCC::UnsignedLessThanOrEqual), I8, &args), false);
        }
        merged
    }

    /// If the group is an index into its extent: the least index, and how far past it the group ends.
    fn reach(&self, group: &Group) -> Option<(Id, i64)> {
        let (func, graph) = (&*self.unit.func, &self.lifted.graph);
        let base = &self.unit.effects.facts.extents[group.extent?].1.base;
        let params = func.dfg.block_params(func.layout.entry_block()?);
        let based = matches!(group.key.terms[..], [(id, 1)] if is_source(graph, params, id, base));
        let forward = (0..1 << 32).contains(&group.least_constant);
        (legal("pack-based", based) && legal("pack-forward", forward)).then_some(())?;
        group.origin().map(|(index, origin)| (index, group.hull.end - origin))
    }

    /// Tests that no index wraps and that each group is in its extent.
    fn ranges(&mut self, tested: &[bool]) {
        let facts = self.unit.effects.facts;
        let groups = (0..tested.len()).filter(|&group| tested[group]);
        let groups: Vec<_> =
            groups.map(|group| (group, self.reach(&self.lifted.groups[group]))).collect();
        let reaches = groups.iter().filter_map(|entry| entry.1).map(|reach| reach.1);
        let shared = reaches.filter(|&reach| reach <= SHARED_REACH).max().unwrap_or(0);
        for (group, reach) in groups {
            if reach.is_none() {
                self.no_wrap(group);
            }
            let Some(extent) = self.lifted.groups[group].extent else { continue };
            let fails = match reach {
                Some((index, reach)) => self.index_outside(extent, index, reach.max(shared)),
                None => self.address_outside(extent, group),
            };
            if !waived("pack-in-extent") {
                self.test(fails);
            }
            let Lifted { groups, sites, .. } = &*self.lifted;
            let extent = &facts.extents[extent].1;
            let guarded = groups[group].sites.iter().any(|&site| sites[site].check.is_some());
            // A 32-bit index keeps the anchor in the reservation, as it kept the original's.
            let reserved = extent.guard_bytes >= MIN_GUARD_BYTES
                && reach.is_some_and(|reach| reach.1 as u64 <= extent.guard_bytes / 4);
            let confined = facts.drop_spectre_guards || !guarded && (reserved || !extent.sandbox);
            self.guard.masks[group] = (!legal("pack-confined", confined)).then_some(fails);
        }
    }

    fn no_wrap(&mut self, group: usize) {
        let group = &self.lifted.groups[group];
        let Some((index, least)) = group.least_index() else { return };
        let spread = group.indices.iter().map(|index| index.1 - least).max().unwrap_or(0);
        if !legal("pack-no-wrap", spread == 0) {
            let most = self.lifted.graph.int(I64, i64::from(u32::MAX) - spread);
            let fails = self.compare(IntCC::UnsignedGreaterThan, index, most);
            self.test(fails);
        }
    }

    /// Whether `index + reach` is past the extent, or so high that the group's indices could wrap.
    fn index_outside(&mut self, extent: usize, index: Id, reach: i64) -> Id {
        let graph = &mut self.lifted.graph;
        let length = graph.node(Op::Extent(extent, false), I64, &[]);
        // Cranelift would repeat a final subtraction in each block that uses it.
        let most = graph.with_int(Iadd, length, -reach);
        let most = graph.with_int(Opcode::Smin, most, (1 << 32) - reach);
        self.compare(IntCC::SignedGreaterThan, index, most)
    }

    fn address_outside(&mut self, extent: usize, group: usize) -> Id {
        let (graph, Group { anchor, hull, .. }) =
            (&mut self.lifted.graph, &self.lifted.groups[group]);
        let [base, length] =
            [true, false].map(|base| graph.node(Op::Extent(extent, base), I64, &[]));
        let start = graph.with_int(Iadd, anchor.0, hull.start - anchor.1);
        let index = graph.plain(Isub, &[start, base]);
        // The number of places where the group could start.
        let length = graph.with_int(Opcode::Umax, length, hull.end - hull.start - 1);
        let room = graph.with_int(Iadd, length, 1 - (hull.end - hull.start));
        self.compare(IntCC::UnsignedGreaterThanOrEqual, index, room)
    }

    /// For each two groups, excludes the distances at which accesses that changed places would meet.
    fn overlaps(&mut self, aliases: &Aliases, packed: &Packed) {
        let Lifted { groups, sites, .. } = &*self.lifted;
        // When each access runs now. Loads come first, and an overwritten store never runs.
        let mut turn = vec![0; sites.len()];
        for (write, index) in packed.writes.iter().zip(1..) {
            write.sites.iter().for_each(|&site| turn[site] = index);
        }
        let overtakes = |later: usize, store: usize| {
            let passes_store = match sites[later].writes {
                true => turn[later] != 0 && !legal("pack-store-order", turn[later] >= turn[store]),
                false => !legal("pack-load-order", false),
            };
            store < later && sites[store].writes && passes_store
        };
        let mut excluded = Vec::new();
        for (a, b) in (0..groups.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let writes = |group: usize| groups[group].sites.iter().any(|&site| sites[site].writes);
            if !(writes(a) || writes(b))
                || !aliases.may_ever_alias(&groups[a].location, &groups[b].location)
            {
                continue;
            }
            let pairs =
                groups[a].sites.iter().flat_map(|&x| groups[b].sites.iter().map(move |&y| (x, y)));
            let distances = pairs.filter(|&(x, y)| overtakes(x.max(y), x.min(y))).map(|(x, y)| {
                let (x, y) = (sites[x].range(), sites[y].range());
                (y.start - x.end + 1, y.end - x.start - 1)
            });
            excluded.extend(
                distances.reduce(|p, q| (p.0.min(q.0), p.1.max(q.1))).map(|range| (a, b, range)),
            );
        }
        excluded.into_iter().for_each(|(a, b, range)| self.exclude(a, b, range));
    }

    /// Keeps a packed loop from the distances at which each round's wide loads would wait for the
    /// stores of the rounds just before. It affects only speed.
    fn stores_retire(&mut self, aliases: &Aliases, needed: &[Id]) {
        let mut wide: Vec<usize> = (needed.iter().map(|&id| &self.lifted.graph[id]))
            .filter_map(|node| match node.op {
                Op::Load(group, _) if node.ty.is_vector() => Some(group),
                _ => None,
            })
            .collect();
        wide.sort_unstable();
        wide.dedup();
        let count = self.lifted.groups.len();
        for (a, b) in wide.into_iter().flat_map(|a| (0..count).map(move |b| (a, b))) {
            let Lifted { groups, sites, .. } = &*self.lifted;
            let (loads, stores) = (&groups[a], &groups[b]);
            let base = stores.hull.start - loads.hull.start;
            let may_meet = a != b
                && stores.sites.iter().any(|&site| sites[site].writes)
                && aliases.may_ever_alias(&loads.location, &stores.location);
            let step = may_meet.then(|| advance(self.lifted, self.results, a)).flatten();
            match step.filter(|_| step == advance(self.lifted, self.results, b)) {
                Some(1..) => self.exclude(a, b, (base - FORWARDING_BYTES, base - 1)),
                Some(..=-1) => self.exclude(a, b, (base + 1, base + FORWARDING_BYTES)),
                _ => {}
            }
        }
    }

    /// Tests that offset 0 of group `a` is not from `least` to `most` bytes after that of `b`.
    fn exclude(&mut self, a: usize, b: usize, (least, most): (i64, i64)) {
        let Lifted { graph, groups, forms, .. } = &mut *self.lifted;
        let (a, b) = (&groups[a], &groups[b]);
        // Indices from one base are compared in 32 bits, where their common terms cancel.
        let narrow = |graph: &Graph, (index, offset): (Id, i64)| (graph[index].args[0], offset);
        let (a, b) = match a.origin().zip(b.origin()).filter(|_| a.key.terms == b.key.terms) {
            Some((a, b)) => (narrow(graph, a), narrow(graph, b)),
            None => (a.anchor, b.anchor),
        };
        let distance = graph.plain(Isub, &[a.0, b.0]);
        let excess = graph.with_int(Iadd, distance, b.1.wrapping_sub(a.1).wrapping_sub(least));
        let (form, width) = (forms.of(graph, distance), graph.int(graph[excess].ty, most - least));
        let fails = self.compare(IntCC::UnsignedLessThanOrEqual, excess, width);
        let once =
            legal("pack-fixed-distance", drift(self.lifted, self.results, &form.terms) == Some(0));
        self.guard.tests.push(Test { fails, once });
    }
}

/// How far one round of a packed loop moves a group, if that is a constant.
pub fn advance(lifted: &mut Lifted, results: &Results, group: usize) -> Option<i64> {
    let key = &lifted.groups[group].key;
    let terms = key.index.as_ref().unwrap_or(&key.terms).clone();
    drift(lifted, results, &terms)
}

/// What one round of a packed loop adds to a sum, if that is a constant.
fn drift(lifted: &mut Lifted, results: &Results, terms: &Terms) -> Option<i64> {
    let Lifted { graph, forms, .. } = lifted;
    let mut sum = Linear::default();
    for &(id, coefficient) in terms.iter().filter(|term| graph[term.0].varies) {
        let next = results.next[results.params.iter().position(|&param| param == id)?];
        let bits = graph[id].ty.bits();
        let step = forms.of(graph, next).plus(-1, &forms.of(graph, id), bits);
        sum = sum.plus(coefficient, &step, bits);
    }
    sum.terms.is_empty().then_some(sum.constant)
}
