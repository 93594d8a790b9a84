//! Finds the packs to start from: adjacent stores, and like results of the region.

use super::graph::{Graph, Id, Lanes, Op, commutes, vector_of};
use super::grow::Packer;
use super::lift::Lifted;
use super::memory::Site;
use super::shuffle::join;
use crate::target::Target;
use cranelift_codegen::ir::types::{F32, F64};
use cranelift_codegen::ir::{Opcode, Type};
use cranelift_entity::SecondaryMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use std::hash::BuildHasher;

/// Like results are put in order in sets of this many, by at most this many nodes of each.
const MAX_ORDERED: usize = 16;
const MAX_VISITED: usize = 128;

/// What a region leaves behind besides its stores.
#[derive(Clone, Default)]
pub struct Results {
    /// For a whole loop: its parameters, and their values for the next iteration.
    pub params: Vec<Id>,
    pub next: Vec<Id>,
    /// The values that are used after the region.
    pub outputs: Vec<Id>,
}

/// A store of the packed region.
pub struct Write {
    pub group: usize,
    pub offset: i64,
    pub value: Id,
    /// The stores that it replaces.
    pub sites: SmallVec<[usize; 4]>,
}

/// Parameters of the loop that travel in one vector.
pub struct Carried {
    pub params: SmallVec<[usize; 4]>,
    pub vector: Id,
    pub next: Id,
}

pub struct Packed {
    /// In the order in which they run.
    pub writes: Vec<Write>,
    pub carried: Vec<Carried>,
    pub results: Results,
    /// How many scalars are in vectors.
    pub scalars: usize,
}

/// Which seeds choose the order of lanes. The others then take shuffles.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    StoresFirst,
    ResultsFirst,
}

pub fn pack(
    lifted: &mut Lifted,
    results: &Results,
    target: &Target,
    order: Order,
    forced: bool,
) -> Packed {
    let stores = |(index, site): (usize, &Site)| {
        let (group, offset, value) = (site.group?, site.offset, site.value);
        let sites = SmallVec::from_slice(&[index]);
        (site.writes && !site.overwritten).then_some(Write { group, offset, value, sites })
    };
    let mut writes: Vec<Write> = lifted.sites.iter().enumerate().filter_map(stores).collect();
    let stored: Vec<Id> = writes.iter().map(|write| write.value).collect();
    let mut packer = Packer::new(lifted, target, forced);
    let mut carried = Vec::new();
    if order == Order::ResultsFirst {
        packer.like_results(&stored, results, &mut carried);
    }
    writes = packer.adjacent_stores(writes);
    if order == Order::StoresFirst {
        packer.like_results(&stored, results, &mut carried);
    }
    writes.sort_by_key(|write| write.sites.iter().copied().max());

    let lone = || writes.iter().filter(|write| write.sites.len() == 1).map(|write| write.value);
    let roots: Vec<Id> =
        results.next.iter().chain(&results.outputs).copied().chain(lone()).collect();
    let mut new = packer.rewrite(&roots).into_iter();
    let mut results = results.clone();
    let lone =
        writes.iter_mut().filter(|write| write.sites.len() == 1).map(|write| &mut write.value);
    for (root, new) in results.next.iter_mut().chain(&mut results.outputs).chain(lone).zip(&mut new)
    {
        *root = new;
    }
    let merged = writes.iter().map(|write| write.sites.len()).filter(|&count| count > 1);
    Packed { scalars: packer.homes.len() + merged.sum::<usize>(), writes, carried, results }
}

impl Packer<'_> {
    /// Merges the stores of one type that follow each other in memory, where that pays.
    fn adjacent_stores(&mut self, mut writes: Vec<Write>) -> Vec<Write> {
        writes.sort_by_key(|write| (write.group, write.offset));
        let (mut merged, mut rest) = (Vec::new(), &writes[..]);
        while let [first, ..] = rest {
            let ty = self.graph[first.value].ty;
            let follows = |(write, index): &(&Write, i64)| {
                (write.group, self.graph[write.value].ty) == (first.group, ty)
                    && write.offset == first.offset + index * i64::from(ty.bytes())
            };
            let most = if ty.is_vector() { 1 } else { 16 / ty.bytes() as usize };
            let mut count =
                1 << rest.iter().zip(0..).take(most).take_while(follows).count().ilog2();
            let value = loop {
                let lanes: Lanes = rest[..count].iter().map(|write| write.value).collect();
                match count {
                    1 => break first.value,
                    _ if let Some(value) = self.stored(&lanes, ty) => break value,
                    _ => count /= 2,
                }
            };
            let sites = rest[..count].iter().map(|write| write.sites[0]).collect();
            merged.push(Write { value, sites, ..*first });
            rest = &rest[count..];
        }
        merged
    }

    /// One value with the bytes of all `lanes`, if one store of it beats a store of each.
    fn stored(&mut self, lanes: &[Id], ty: Type) -> Option<Id> {
        let (mark, size) = (self.mark(), ty.bytes() as u8);
        let (vector, at) = match self.places(lanes) {
            Some(places) => {
                let joined = join(self.graph, &places, size);
                self.charge_joining(&places, joined.0);
                joined
            }
            None => (self.vector(lanes), 0),
        };
        // Lanes that are packed already would otherwise be extracted.
        let extracted = lanes.iter().all(|lane| self.homes.contains_key(lane));
        let saved = lanes.len() - 1 + usize::from(extracted);
        self.settle(mark, saved as f32).then_some(())?;
        let whole = match (size * lanes.len() as u8, at) {
            (16, _) => return Some(vector),
            (8, 0) => F64,
            (4, 0) => F32,
            (bytes, _) => Type::int_with_byte_size(bytes.into())?,
        };
        Some(self.graph.extract(vector, at, whole))
    }

    /// Packs the stored values and results that are computed alike.
    fn like_results(&mut self, stored: &[Id], results: &Results, carried: &mut Vec<Carried>) {
        let graph = &*self.graph;
        let roots = results.next.iter().chain(&results.outputs).chain(stored);
        let mut roots: Vec<Id> = roots
            .map(|&id| graph.operands(id, Opcode::Ireduce).map_or(id, |args| args[0]))
            .filter(|&id| {
                graph[id].loaded && !graph[id].args.is_empty() && !graph[id].ty.is_vector()
            })
            .filter(|id| !self.homes.contains_key(id))
            .collect();
        roots.sort_unstable();
        roots.dedup();
        // Copies of one instruction come in the order of their iterations.
        let (copies, others): (Vec<_>, Vec<_>) =
            classes(&roots, |id| (graph[id].origin, graph[id].ty))
                .into_iter()
                .partition(|class| class.len() > 1);
        let (others, shapes) = (others.concat(), shapes(graph, &roots));
        let others = classes(&others, |id| (shapes[id], graph[id].ty));
        let ordered = others.iter().flat_map(|class| class.chunks(MAX_ORDERED));
        let ordered: Vec<Vec<Id>> = ordered.map(|class| by_address(graph, class)).collect();
        for class in copies.into_iter().chain(ordered) {
            let ty = self.graph[class[0]].ty;
            for part in class.chunks(16 / ty.bytes() as usize).filter(|part| part.len() > 1) {
                let lanes = part.iter().copied().cycle().take(part.len().next_power_of_two());
                self.like(&lanes.collect::<Lanes>(), results, carried);
            }
        }
    }

    /// Packs `lanes`. If they are the next values of parameters, those become one vector.
    fn like(&mut self, lanes: &[Id], results: &Results, carried: &mut Vec<Carried>) {
        let mark = self.mark();
        let param = |lane| results.next.iter().position(|next| next == lane);
        let params: Option<SmallVec<[usize; 4]>> = lanes.iter().map(param).collect();
        let vector = params.as_ref().map(|params| {
            let ty = vector_of(self.graph[lanes[0]].ty);
            let vector = self.graph.node(Op::Carried(carried.len()), ty, &[]);
            self.house(&params.iter().map(|&at| results.params[at]).collect::<Lanes>(), vector);
            vector
        });
        let next = self.vector(lanes);
        if self.settle(mark, 0.0)
            && let Some((params, vector)) = params.zip(vector)
        {
            carried.push(Carried { params, vector, next });
        }
    }
}

/// `ids` divided by `key`, keeping their order.
fn classes<K: std::hash::Hash + Eq>(ids: &[Id], key: impl Fn(Id) -> K) -> Vec<Vec<Id>> {
    let (mut classes, mut index) = (Vec::<Vec<Id>>::new(), FxHashMap::default());
    for &id in ids {
        let at = *index.entry(key(id)).or_insert(classes.len());
        classes.resize_with(classes.len().max(at + 1), Vec::new);
        classes[at].push(id);
    }
    classes
}

/// A hash of each expression that ignores which values and addresses it starts from.
fn shapes(graph: &Graph, roots: &[Id]) -> SecondaryMap<Id, u64> {
    let mut shapes = SecondaryMap::new();
    for id in graph.needed(roots.iter().copied()) {
        let node = &graph[id];
        let mut args: SmallVec<[u64; 3]> = node.args.iter().map(|&arg| shapes[arg]).collect();
        if matches!(node.op, Op::Plain(opcode) if commutes(opcode)) {
            args.sort_unstable();
        }
        if node.known.is_none() && !args.is_empty() {
            shapes[id] = FxBuildHasher.hash_one((node.op, args));
        }
    }
    shapes
}

/// `class`, ordered so that each result loads what lies just after the loads of the one before.
fn by_address(graph: &Graph, class: &[Id]) -> Vec<Id> {
    if class.len() == 1 {
        return class.to_vec();
    }
    let loads = |&root: &Id| {
        let (mut loads, mut pending) = (Vec::new(), vec![root]);
        for _ in 0..MAX_VISITED {
            let Some(node) = pending.pop().map(|id| &graph[id]) else { break };
            pending.extend(node.args.iter().filter(|&&arg| graph[arg].loaded));
            if let Op::Load(group, offset) = node.op {
                loads.push((group, offset, i64::from(node.ty.bytes())));
            }
        }
        loads.sort_unstable();
        loads
    };
    let loads: Vec<_> = class.iter().map(loads).collect();
    let follows = |a: usize, b: usize| {
        let has = |of: usize, load| loads[of].binary_search(&load).is_ok();
        let leads = |&&(group, offset, bytes): &&(usize, i64, i64)| {
            has(b, (group, offset + bytes, bytes)) && !has(b, (group, offset, bytes))
        };
        loads[a].iter().filter(leads).count()
    };
    let all = || 0..class.len();
    let follows: Vec<Vec<usize>> = all().map(|a| all().map(|b| follows(a, b)).collect()).collect();
    let (mut left, mut order) = (all().collect::<Vec<_>>(), Vec::<usize>::new());
    while !left.is_empty() {
        let after_last = |b: usize| order.last().map_or(0, |&a| follows[a][b]);
        let after_any = |b: usize| left.iter().map(|&a| follows[a][b]).max();
        let best = (0..left.len())
            .min_by_key(|&at| (std::cmp::Reverse(after_last(left[at])), after_any(left[at])));
        order.extend(best.map(|at| left.remove(at)));
    }
    order.into_iter().map(|at| class[at]).collect()
}
