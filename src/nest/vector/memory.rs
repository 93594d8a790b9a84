//! Loads and stores in lanes: contiguous, reversed, interleaved, or one lane at a time.
//!
//! A wide load of interleaved fields reads only between the first and the last byte that the lanes'
//! own loads touch. A wide store writes only bytes that its lanes write.

use super::windows::indexed;
use super::{Parts, Vectorizer};
use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::form::lanes::vector_of;
use crate::nest::form::nodes::{Kind, NodeId, Op};
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Access, Stmt};
use cranelift_codegen::ir::types::I32;
use cranelift_codegen::ir::{Opcode, Type};
use smallvec::SmallVec;

/// With more fields than this, single loads cost no more than shuffles.
const MAX_FIELDS: i64 = 4;

impl Vectorizer<'_> {
    /// The access of the first lane, and the distance to the next lane's.
    pub(super) fn first_lane(&mut self, access: &Access) -> Option<(Access, Poly)> {
        let stride = access.stride(self.counter);
        let linear = |symbol| symbol == self.counter.symbol() || !self.varies(NodeId::of(symbol));
        (!stride.mentions(self.counter.symbol()) && access.offset.symbols().all(linear))
            .then_some(())?;
        access.base.is_none_or(|base| !self.varies(base)).then_some(())?;
        let mut first = access.clone();
        self.scalar.access(self.nodes, &mut first);
        Some((first, stride))
    }

    pub(super) fn read(
        &mut self,
        from: &Access,
        offset: &Poly,
        ty: Type,
        out: &mut Vec<Stmt>,
    ) -> NodeId {
        let def = self.nodes.def(ty);
        out.push(Stmt::Load(def, from.moved(offset, ty)));
        def
    }

    /// For lanes that are neighbours in memory, each part's offset, and whether they run downward.
    pub(super) fn contiguous(
        &self,
        access: &Access,
        stride: &Poly,
    ) -> Option<(SmallVec<[Poly; 4]>, bool)> {
        let downward =
            stride.as_constant().filter(|stride| stride.unsigned_abs() == access.bytes() as u64)?
                < 0;
        let offset =
            |part: i64| if downward { access.bytes() - 16 * (part + 1) } else { 16 * part };
        Some((
            (0..self.parts(access.ty.bits()) as i64)
                .map(|part| Poly::constant(offset(part)))
                .collect(),
            downward,
        ))
    }

    pub(super) fn reversed(&mut self, parts: Parts, downward: bool) -> Option<Parts> {
        let ty = self.ty(parts[0]);
        let last = ty.lane_count() as usize - 1;
        parts
            .into_iter()
            .map(|part| {
                if downward { self.shuffle(part, part, ty, |lane| last - lane) } else { Some(part) }
            })
            .collect()
    }

    pub(super) fn load(
        &mut self,
        access: &Access,
        body: &[Stmt],
        out: &mut Vec<Stmt>,
    ) -> Option<Parts> {
        if let Some(base) = access.base.filter(|&base| self.varies(base)) {
            return self.gather(access, base, out);
        }
        let ((first, stride), ty) = (self.first_lane(access)?, vector_of(access.ty));
        if let Some((offsets, downward)) = self.contiguous(access, &stride) {
            let parts = offsets.iter().map(|offset| self.read(&first, offset, ty, out)).collect();
            return self.reversed(parts, downward);
        }
        let mut wide = Vec::new();
        if let Some(parts) = self.load_field(access, &first, &stride, body, &mut wide) {
            out.append(&mut wide);
            return Some(parts);
        }
        let cells =
            (0..i64::from(self.lanes)).map(|lane| first.moved(&(&stride * lane), access.ty));
        self.one_by_one(&cells.collect::<Vec<_>>(), out)
    }

    /// Loads through an index. Each lane computes its address as its iteration did, with any check.
    fn gather(&mut self, access: &Access, base: NodeId, out: &mut Vec<Stmt>) -> Option<Parts> {
        let mut used = NodeSet::default();
        for part in access.offset.symbols().map(NodeId::of).chain([base]) {
            self.nodes.reach(part, &mut used);
        }
        let results = used.iter().filter(|&node| matches!(self.nodes[node].kind, Kind::Def(_)));
        let mut results: Vec<NodeId> = results.collect();
        // Lanes compute a 32-bit index more cheaply together.
        let index = indexed(self.nodes, base).index;
        if self.ty(index) == I32 && self.value(index).is_some() {
            results.push(index);
        }
        let cells = (0..self.lanes).map(|lane| {
            let (mut rewrite, mut cell) = (self.at_lane(lane), access.clone());
            for &result in &results {
                let own = match self.varies(result) {
                    true => {
                        self.value(result).and_then(|parts| self.lane(&parts, lane as usize))?
                    }
                    false => self.uniform(result),
                };
                rewrite.nodes.insert(result, own);
            }
            rewrite.access(self.nodes, &mut cell);
            Some(cell)
        });
        let cells: Vec<Access> = cells.collect::<Option<_>>()?;
        self.one_by_one(&cells, out)
    }

    /// Loads each lane from its own cell.
    fn one_by_one(&mut self, cells: &[Access], out: &mut Vec<Stmt>) -> Option<Parts> {
        let (ty, here) = (vector_of(cells[0].ty), Poly::default());
        let parts = cells.chunks(ty.lane_count() as usize).map(|cells| {
            let lowest = self.read(&cells[0], &here, ty.lane_type(), out);
            // `scalar_to_vector` would spend an instruction on clearing the other lanes.
            let start = self.op(Op::Plain(Opcode::Splat), ty, &[lowest])?;
            (1..).zip(&cells[1..]).try_fold(start, |vector, (lane, cell)| {
                let scalar = self.read(cell, &here, cell.ty, out);
                self.op(Op::Lane(Opcode::Insertlane, lane), ty, &[vector, scalar])
            })
        });
        parts.collect()
    }

    /// One field of small records, from wide loads that the other fields' loads will share.
    fn load_field(
        &mut self,
        access: &Access,
        first: &Access,
        stride: &Poly,
        body: &[Stmt],
        out: &mut Vec<Stmt>,
    ) -> Option<Parts> {
        let (size, ty) = (access.bytes(), vector_of(access.ty));
        let stride = stride
            .as_constant()
            .filter(|stride| stride % size == 0 && (2..=MAX_FIELDS).contains(&(stride / size)))?;
        let siblings = body.iter().filter_map(|stmt| match stmt {
            Stmt::Load(_, other) if other.ty == access.ty && other.flags == access.flags => {
                access.distance(other)
            }
            _ => None,
        });
        let siblings: Vec<i64> = siblings
            .filter(|distance| distance % size == 0 && distance.unsigned_abs() < stride as u64)
            .collect();
        let start = siblings.iter().copied().fold(0, i64::min);
        let last = siblings
            .iter()
            .copied()
            .filter(|&distance| distance < start + stride)
            .fold(0, i64::max);
        let count = i64::from(ty.lane_count());
        let parts = (0..self.parts(access.ty.bits()) as i64).map(|part| {
            let (base, end) = (part * count * stride, (count - 1) * stride + last + size);
            // Each source is a vector, with the lanes of it that are wanted, in order.
            let mut sources = Vec::<(NodeId, Vec<usize>)>::new();
            for from in (start..end).step_by(16) {
                let at = if legal("vector-reads-past-fields", from + 16 <= end) {
                    from
                } else {
                    end - 16
                };
                let wanted = (0..count)
                    .map(|lane| lane * stride)
                    .filter(|byte| (from..from + 16).contains(byte));
                let wanted: Vec<usize> = wanted.map(|byte| ((byte - at) / size) as usize).collect();
                if !wanted.is_empty() {
                    sources.push((self.read(first, &Poly::constant(base + at), ty, out), wanted));
                }
            }
            self.merge(sources, ty)
        });
        parts.collect()
    }

    /// Packs the wanted lanes of the sources into one vector, two sources at a time.
    fn merge(&mut self, mut sources: Vec<(NodeId, Vec<usize>)>, ty: Type) -> Option<NodeId> {
        let count = ty.lane_count() as usize;
        // For pairs, sorting each source by field is work that both fields share.
        if let [(a, first), (b, second)] = &sources[..]
            && let [field @ (0 | 1), ..] = first[..]
            && ty.lane_bits() < 32
            && first == second
            && first.iter().copied().eq((field..count).step_by(2))
        {
            let sorted = |lane: usize| 2 * lane % count + 2 * lane / count;
            let (a, b) = (self.shuffle(*a, *a, ty, sorted)?, self.shuffle(*b, *b, ty, sorted)?);
            let half = count / 2;
            return self.shuffle(a, b, ty, |lane| lane / half * count + field * half + lane % half);
        }
        while sources.len() > 1 {
            let merged = sources.chunks(2).map(|pair| {
                let [(a, first), (b, second)] = pair else { return Some(pair[0].clone()) };
                // A half from each source is what x86 shuffles in one instruction.
                let split = if first.len().max(second.len()) <= count / 2
                    && first.len() + second.len() < count
                {
                    count / 2
                } else {
                    first.len()
                };
                let pick = |lane: usize| match lane.checked_sub(split) {
                    None => first[lane.min(first.len() - 1)],
                    Some(lane) => count + second[lane.min(second.len() - 1)],
                };
                Some((
                    self.shuffle(*a, *b, ty, pick)?,
                    (0..first.len()).chain(split..split + second.len()).collect(),
                ))
            });
            sources = merged.collect::<Option<_>>()?;
        }
        sources.pop().map(|source| source.0)
    }

    /// Vectorizes the store that `body` starts with, and those of the record's other fields if they
    /// follow it. Returns how many it took.
    pub(super) fn stores(&mut self, body: &[Stmt], out: &mut Vec<Stmt>) -> Option<usize> {
        let Stmt::Store(value, ref access) = body[0] else { return None };
        let ((first, stride), parts) = (self.first_lane(access)?, self.value(value)?);
        if let Some((offsets, downward)) = self.contiguous(access, &stride) {
            for (part, offset) in self.reversed(parts, downward)?.into_iter().zip(&offsets) {
                out.push(Stmt::Store(part, first.moved(offset, self.ty(part))));
            }
            return Some(1);
        }
        if let Some(stores) = self.store_records(body, &first, &stride) {
            let taken = stores.len() / parts.len();
            out.extend(stores);
            return Some(taken);
        }
        for lane in 0..self.lanes as usize {
            out.push(Stmt::Store(
                self.lane(&parts, lane)?,
                first.moved(&(&stride * lane as i64), access.ty),
            ));
        }
        Some(1)
    }

    fn store_records(&mut self, body: &[Stmt], first: &Access, stride: &Poly) -> Option<Vec<Stmt>> {
        let (size, ty) = (first.bytes(), vector_of(first.ty));
        let fields = stride
            .as_constant()
            .filter(|stride| stride % size == 0)
            .map(|stride| stride / size)
            .filter(|fields| (2..=MAX_FIELDS).contains(fields))?;
        let access = body[0].access()?;
        let stored = body.get(..fields as usize)?.iter().map(|stmt| match stmt {
            Stmt::Store(value, other) if other.ty == access.ty && other.flags == access.flags => {
                Some((access.distance(other)?, *value))
            }
            _ => None,
        });
        let mut stored: Vec<(i64, NodeId)> = stored.collect::<Option<_>>()?;
        stored.sort_unstable();
        legal(
            "vector-whole-records",
            stored.windows(2).all(|pair| pair[1].0.wrapping_sub(pair[0].0) == size),
        )
        .then_some(())?;
        let values: Vec<Parts> =
            stored.iter().map(|field| self.value(field.1)).collect::<Option<_>>()?;
        let (count, fields) = (ty.lane_count() as usize, fields as usize);
        let mut stores = Vec::new();
        for part in 0..values[0].len() {
            let mut vectors: Vec<NodeId> = values.iter().map(|value| value[part]).collect();
            if fields.is_power_of_two() {
                vectors = self.interleaved(vectors, ty)?;
            } else {
                let triples = (0..fields).map(|at| {
                    let (field, record) =
                        (|lane| (at * count + lane) % fields, |lane| (at * count + lane) / fields);
                    let two = self.shuffle(vectors[0], vectors[1], ty, |lane| {
                        record(lane) + field(lane).min(1) * count
                    })?;
                    self.shuffle(two, vectors[2], ty, |lane| {
                        if field(lane) == 2 { count + record(lane) } else { lane }
                    })
                });
                vectors = triples.collect::<Option<_>>()?;
            }
            for (at, vector) in vectors.into_iter().enumerate() {
                let offset = Poly::constant(stored[0].0 + 16 * (part * fields + at) as i64);
                stores.push(Stmt::Store(vector, first.moved(&offset, ty)));
            }
        }
        Some(stores)
    }
}
