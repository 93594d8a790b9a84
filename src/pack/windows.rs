//! Chooses the wide loads that bring several scalars from memory at once.

use super::graph::{Graph, Id, Op, vector_of};
use super::memory::{Group, Site};
use super::shuffle::Places;
use crate::mutants::legal;
use cranelift_codegen::ir::types::{F32, F64, I16, I32, I32X4};
use cranelift_codegen::ir::{Opcode, Type};
use smallvec::SmallVec;
use std::ops::Range;

pub struct Windows<'a> {
    groups: &'a [Group],
    /// For each group, the runs of bytes that the original loads.
    loaded: Vec<Vec<Range<i64>>>,
    /// For each group, windows that cover those runs from the lowest byte up. Packs that take one
    /// lane from each of several windows share them with the packs of the neighbouring lanes.
    tiles: Vec<Vec<Range<i64>>>,
}

impl<'a> Windows<'a> {
    pub fn new(groups: &'a [Group], sites: &[Site]) -> Self {
        let runs = |group: &Group| {
            let loads = group.sites.iter().map(|&site| &sites[site]).filter(|site| !site.writes);
            let mut runs: Vec<Range<i64>> = loads.map(Site::range).collect();
            runs.sort_unstable_by_key(|run| run.start);
            runs.dedup_by(|next, run| {
                let touches = next.start <= run.end;
                run.end = if touches { run.end.max(next.end) } else { run.end };
                touches
            });
            runs
        };
        let loaded: Vec<_> = groups.iter().map(runs).collect();
        let tiles = |runs: &Vec<Range<i64>>| {
            let mut tiles = Vec::new();
            for Range { mut start, end } in runs.iter().cloned() {
                while start < end {
                    let size = 1 << (end - start).min(16).ilog2();
                    tiles.push(start..start + size);
                    start += size;
                }
            }
            tiles
        };
        Windows { groups, tiles: loaded.iter().map(tiles).collect(), loaded }
    }

    /// The bytes between two accesses can be read only if the guard finds them in an extent.
    fn is_readable(&self, group: usize, window: &Range<i64>) -> bool {
        let Group { hull, extent, .. } = &self.groups[group];
        let in_extent = extent.is_some() && holds(hull, window);
        let loaded = self.loaded[group].iter().any(|run| holds(run, window));
        legal("pack-window-readable", in_extent || loaded)
    }

    /// Loads `lanes`, unless one is no load or each would take a load of its own.
    pub fn find(&self, graph: &mut Graph, lanes: &[Id]) -> Option<Places> {
        let ty = graph[lanes[0]].ty;
        let bytes = i64::from(ty.bytes());
        let load = |&lane: &Id| match graph[lane].op {
            Op::Load(group, offset) => Some((group, offset..offset + bytes)),
            _ => None,
        };
        let loads: SmallVec<[_; 4]> = lanes.iter().map(load).collect::<Option<_>>()?;
        let window = |(group, range): &(usize, Range<i64>)| {
            // One window for all of the pack's lanes in this group, if they are close enough.
            let ours = || loads.iter().filter(|load| load.0 == *group).map(|load| &load.1);
            let (start, end) = (ours().map(|r| r.start).min()?, ours().map(|r| r.end).max()?);
            let size = ((end - start) as u64).next_power_of_two() as i64;
            let mut tight = [start..start + size, end - size..end].into_iter();
            let tight =
                tight.find(|window| size > bytes && size <= 16 && self.is_readable(*group, window));
            tight.or_else(|| self.tiles[*group].iter().find(|tile| holds(tile, range)).cloned())
        };
        let windows: SmallVec<[Range<i64>; 4]> =
            loads.iter().map(|load| window(load).unwrap_or(load.1.clone())).collect();
        windows.iter().any(|window| window.end - window.start > bytes).then_some(())?;
        let places = loads.iter().zip(&windows).map(|((group, range), window)| {
            (read(graph, *group, window, ty), (range.start - window.start) as u8)
        });
        Some(places.collect())
    }
}

fn holds(outer: &Range<i64>, inner: &Range<i64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// A vector that starts with the bytes of `window`. A float loads straight into a vector register.
fn read(graph: &mut Graph, group: usize, window: &Range<i64>, lane: Type) -> Id {
    let mut load = |ty| graph.node(Op::Load(group, window.start), ty, &[]);
    let (opcode, ty, scalar) = match window.end - window.start {
        16 => return load(vector_of(lane)),
        8 => (Opcode::Splat, vector_of(F64), load(F64)),
        4 => (Opcode::Splat, vector_of(F32), load(F32)),
        bytes => {
            let narrow = load(if bytes == 2 { I16 } else { lane });
            (Opcode::ScalarToVector, I32X4, graph.node(Op::Plain(Opcode::Uextend), I32, &[narrow]))
        }
    };
    graph.node(Op::Plain(opcode), ty, &[scalar])
}
