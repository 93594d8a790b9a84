//! Packs a lifted region in each way that may pay, and prices the results.

use super::cost::{Work, recurrence};
use super::graph::{Id, Op};
use super::guard::{Guard, advance, guard};
use super::lift::Lifted;
use super::memory::overlap;
use super::seeds::{Order, Packed, Results, pack};
use crate::analysis::alias::Aliases;
use crate::transform::unit::Unit;

/// The instructions that an access and a test take, with their constants and addresses.
const INSTRUCTIONS_PER_NODE: usize = 2;

pub struct Plan {
    pub lifted: Lifted,
    pub packed: Packed,
    pub guard: Guard,
    /// The cycles of the original, and of the packed region with its guard.
    pub before: f32,
    pub after: f32,
    /// About how many instructions it adds.
    pub size: usize,
}

impl Plan {
    pub fn gain(&self) -> f32 {
        self.before / self.after
    }
}

impl Packed {
    /// The values that the packed region must compute.
    pub fn roots(&self) -> impl Iterator<Item = Id> {
        let stored = self.writes.iter().map(|write| write.value);
        self.next().chain(self.results.outputs.iter().copied()).chain(stored)
    }

    /// The indices of the loop's parameters that stay scalars.
    pub fn scalar_params(&self) -> impl Iterator<Item = usize> {
        let is_scalar = |at: &usize| self.carried.iter().all(|pack| !pack.params.contains(at));
        (0..self.results.params.len()).filter(is_scalar)
    }

    /// The arguments of the packed loop's back edge: the scalars, and then the vectors.
    pub fn next(&self) -> impl Iterator<Item = Id> {
        let scalars = self.scalar_params().map(|at| self.results.next[at]);
        scalars.chain(self.carried.iter().map(|pack| pack.next))
    }
}

/// The cheapest way to pack the region, unless nothing in it packs.
pub fn plan(unit: &Unit, aliases: &Aliases, mut lifted: Lifted, results: &Results) -> Option<Plan> {
    let (target, force) = (unit.target, unit.options.force as usize);
    let before = lifted.work.cycles(target).max(recurrence(target, &lifted.graph, &results.next));
    lifted.graph.origin = None;
    let orders = [Order::StoresFirst, Order::ResultsFirst];
    let orders = match force {
        0 if lifted.sites.iter().any(|site| site.writes) => &orders[..],
        _ => &orders[force % 2..][..1],
    };
    let mut best: Option<(Packed, Guard, f32, usize)> = None;
    for &order in orders {
        let packed = pack(&mut lifted, results, target, order, force != 0);
        if packed.scalars == 0 {
            continue;
        }
        let needed = lifted.graph.needed(packed.roots());
        let guard = guard(unit, aliases, &mut lifted, (results, &packed, &needed));
        let (cycles, size) = price(unit, &mut lifted, results, (&packed, &guard, &needed));
        if best.as_ref().is_none_or(|best| cycles < best.2) {
            best = Some((packed, guard, cycles, size));
        }
    }
    best.map(|(packed, guard, after, size)| Plan { lifted, packed, guard, before, after, size })
}

/// The cycles and the instructions of a packed region.
fn price(
    unit: &Unit,
    lifted: &mut Lifted,
    results: &Results,
    (packed, guard, needed): (&Packed, &Guard, &[Id]),
) -> (f32, usize) {
    let (target, is_loop) = (unit.target, !results.params.is_empty());
    let (mut work, mut roots) = (Work::default(), packed.roots().collect::<Vec<_>>());
    for test in guard.tests.iter().filter(|test| !(test.once && is_loop)) {
        work.branch();
        roots.push(test.fails);
    }
    for site in guard.kept.iter().map(|&site| &lifted.sites[site]) {
        roots.extend([site.operand, site.value]);
    }
    for group in 0..lifted.groups.len() {
        roots.push(guard.address(lifted, group, lifted.groups[group].hull.start).0);
    }
    let (graph, all) = (&lifted.graph, lifted.graph.needed(roots));
    for &id in &all {
        match graph[id].op {
            Op::Load(..) | Op::Kept(_) => work.load(graph[id].ty),
            _ => work.add(target, graph, id),
        }
    }
    packed.writes.iter().for_each(|_| work.store());
    if is_loop {
        work.branch();
    }
    let mut latency = recurrence(target, graph, &packed.next().collect::<Vec<_>>());
    if is_loop && needed.iter().any(|&id| waits_for_store(lifted, results, packed, id)) {
        latency += target.machine.blocked_forwarding;
    }
    let accesses = packed.writes.len() + guard.tests.len();
    (work.cycles(target).max(latency), all.len() + accesses * INSTRUCTIONS_PER_NODE)
}

/// Whether `id` loads a part of its bytes from a store of the round before, which stalls.
fn waits_for_store(lifted: &mut Lifted, results: &Results, packed: &Packed, id: Id) -> bool {
    let Op::Load(group, offset) = lifted.graph[id].op else { return false };
    let Some(drift) = advance(lifted, results, group).and_then(|drift| i32::try_from(drift).ok())
    else {
        return false;
    };
    let range = |start: i64, id: Id| start..start + i64::from(lifted.graph[id].ty.bytes());
    let load = range(offset + i64::from(drift), id);
    packed.writes.iter().filter(|write| write.group == group).any(|write| {
        let store = range(write.offset, write.value);
        overlap(&load, &store) && (load.start < store.start || load.end > store.end)
    })
}
