//! Re-rolling: recovers the loop that LLVM unrolled before it became WebAssembly.
//!
//! ```text
//! for k in 0..n { a[2k] = f(b[2k]); a[2k+1] = f(b[2k+1]) }   =>   for k in 0..2n { a[k] = f(b[k]) }
//! ```
//!
//! The body is a list of stores and updates of reductions. The first `1/factor` of them is shifted
//! by `1/factor` of an iteration at a time, and must then be equal to the others, node for node.
//! Stores and float updates must come in the same order. A load matches one of the same cell that
//! has the same stores before it, or from which it is divided only by stores that miss the cell.

use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::nodes::{Kind, MAX_COUNT, NodeId};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Access, Loop, Stmt, Var};
use crate::nest::prove::needs::{Space, Trust};
use cranelift_codegen::ir::Opcode;
use rustc_hash::FxHashMap;

const MAX_FACTOR: usize = 16;

/// A straight-line body, taken apart.
#[derive(Default)]
struct Parts {
    /// Each load, with the number of stores before it.
    loads: Vec<(NodeId, Access, usize)>,
    stores: Vec<(NodeId, Access)>,
    updates: Vec<(Var, Opcode, NodeId)>,
}

/// Moves expressions on by `copy / factor` of an iteration.
struct Shift<'p> {
    parts: &'p Parts,
    counter: NodeId,
    factor: i64,
    copy: i64,
    known: FxHashMap<NodeId, Option<NodeId>>,
}

impl Shift<'_> {
    fn poly(&self, poly: &Poly) -> Option<Poly> {
        let stride = poly.coefficient(self.counter.symbol());
        (!stride.mentions(self.counter.symbol())).then_some(())?;
        Some(poly.plus_scaled(&stride.divided(self.factor)?, self.copy))
    }

    fn node(&mut self, nest: &mut Nest, id: NodeId) -> Option<NodeId> {
        if nest.nodes[id].fixed {
            return Some(id);
        }
        if let Some(&known) = self.known.get(&id) {
            return known;
        }
        let ty = nest.nodes[id].ty;
        let shifted = match nest.nodes[id].kind.clone() {
            Kind::Apply(op, mut args) => {
                let shifted =
                    args.iter_mut().try_for_each(|arg| self.node(nest, *arg).map(|new| *arg = new));
                shifted.map(|()| nest.nodes.apply(op, ty, &args))
            }
            Kind::Def(_) => self.load(nest, id),
            _ => nest
                .nodes
                .poly(id)
                .and_then(|poly| self.poly(&poly))
                .map(|poly| nest.nodes.affine(ty, poly)),
        };
        self.known.insert(id, shifted);
        shifted
    }

    fn access(&mut self, nest: &mut Nest, access: &Access) -> Option<Access> {
        let base = access.base.map_or(Some(None), |base| self.node(nest, base).map(Some))?;
        Some(Access { base, offset: self.poly(&access.offset)?, ..access.clone() })
    }

    fn load(&mut self, nest: &mut Nest, def: NodeId) -> Option<NodeId> {
        let parts = self.parts;
        let Some((_, access, stores_before)) = parts.loads.iter().find(|load| load.0 == def) else {
            return Some(def);
        };
        let per_copy = parts.stores.len() / self.factor as usize;
        (*stores_before <= per_copy).then_some(())?;
        let (cell, place) =
            (self.access(nest, access)?, stores_before + self.copy as usize * per_copy);
        let twins =
            parts.loads.iter().filter(|load| load.1.same_cell(&cell) && load.1.flags == cell.flags);
        let (twin, found, at) = twins.min_by_key(|load| load.2.abs_diff(place))?;
        let between = &parts.stores[place.min(*at)..place.max(*at)];
        between
            .iter()
            .all(|store| legal("reroll-load-order", nest.separate(found, &store.1, None)))
            .then_some(*twin)
    }
}

impl Nest<'_> {
    /// Re-rolls an innermost loop, and returns by what factor.
    pub fn reroll(&mut self, lp: &mut Loop, space: &Space) -> Option<u64> {
        // An unrolled loop steps over more than one element of everything.
        let single = |access: &Access| {
            access
                .stride(lp.counter)
                .as_constant()
                .is_some_and(|stride| stride.abs() == access.bytes())
        };
        let mut top = lp.body.iter().filter_map(Stmt::access);
        if !lp.is_innermost() || top.clone().count() < 2 || top.any(single) {
            return None;
        }
        let flat = self.flatten(&lp.body).ok()?;
        let mut parts = self.take_apart(&flat)?;
        self.sort_stores(&mut parts, lp.counter);
        let roots = if parts.stores.is_empty() { parts.updates.len() } else { parts.stores.len() };
        (2..=roots.min(MAX_FACTOR))
            .rev()
            .filter(|factor| roots % factor == 0 && parts.updates.len() % factor == 0)
            .find_map(|factor| {
                let mut body = None;
                self.attempt(|nest| {
                    body = nest.first_copy(&parts, lp.counter, factor as i64);
                    body.is_some()
                        && nest.claim(
                            &(&(&lp.count * -(factor as i64)) + MAX_COUNT),
                            space,
                            Trust::Possible,
                        )
                })
                .then(|| {
                    let factor = factor as f32;
                    let rolled = lp.with_body(body.unwrap_or_default());
                    *lp = Loop {
                        count: &lp.count * factor as i64,
                        weight: lp.weight / factor,
                        trips: lp.trips
                            * if lp.count.as_constant().is_some() { factor } else { 1.0 },
                        ..rolled
                    };
                    factor as u64
                })
            })
    }

    /// LLVM reorders stores to different cells of one array. If all loads come first, this puts
    /// them back in the order that the loop walks.
    fn sort_stores(&self, parts: &mut Parts, counter: NodeId) {
        let Some((_, first)) = parts.stores.first().cloned() else { return };
        let direction = first.stride(counter).as_constant().map_or(1, i64::signum);
        let place = |access: &Access| {
            first
                .distance(access)
                .filter(|_| access.ty == first.ty && access.base.is_none())?
                .checked_mul(direction)
        };
        let Some(mut places) =
            parts.stores.iter().map(|store| place(&store.1)).collect::<Option<Vec<i64>>>()
        else {
            return;
        };
        places.sort_unstable();
        let apart = places.windows(2).all(|pair| pair[0].abs_diff(pair[1]) >= first.bytes() as u64);
        if legal("reroll-sort-stores", apart && parts.loads.iter().all(|load| load.2 == 0)) {
            parts.stores.sort_by_key(|store| place(&store.1));
        }
    }

    fn take_apart(&mut self, body: &[Stmt]) -> Option<Parts> {
        let mut parts = Parts::default();
        for stmt in body {
            match *stmt {
                Stmt::Load(def, ref access) if !access.may_fault() => {
                    parts.loads.push((def, access.clone(), parts.stores.len()))
                }
                Stmt::Store(value, ref access) if !access.may_fault() => {
                    parts.stores.push((value, access.clone()))
                }
                Stmt::Reduce(var, opcode, value) => {
                    // LLVM regroups the terms of an integer sum, so each is an update of its own.
                    let mut terms = vec![value];
                    while let Some(term) = terms.pop() {
                        match self.nodes.plain(term) {
                            Some((inner, &[a, b]))
                                if inner == opcode
                                    && self.vars[var].is_int()
                                    && parts.updates.len() < 64 =>
                            {
                                terms.extend([b, a])
                            }
                            Some((Opcode::Ineg, &[sum]))
                                if opcode == Opcode::Iadd
                                    && parts.updates.len() < 64
                                    && self.nodes.plain(sum).is_some_and(|sum| sum.0 == opcode) =>
                            {
                                let parts = self.nodes.operands(sum);
                                terms.extend(parts.into_iter().map(|part| {
                                    self.nodes.unary(Opcode::Ineg, self.vars[var], part)
                                }));
                            }
                            Some((Opcode::Isub, &[a, b]))
                                if opcode == Opcode::Iadd && parts.updates.len() < 64 =>
                            {
                                terms
                                    .extend([self.nodes.unary(Opcode::Ineg, self.vars[var], b), a]);
                            }
                            _ => parts.updates.push((var, opcode, term)),
                        }
                    }
                }
                _ => return None,
            }
        }
        Some(parts)
    }

    /// The body of the rolled loop, if `parts` is `factor` copies of it.
    fn first_copy(&mut self, parts: &Parts, counter: NodeId, factor: i64) -> Option<Vec<Stmt>> {
        let mut shifts: Vec<Shift> = (0..factor)
            .map(|copy| Shift { parts, counter, factor, copy, known: FxHashMap::default() })
            .collect();
        let stores = &parts.stores[..parts.stores.len() / factor as usize];
        for (shift, theirs) in shifts.iter_mut().zip(parts.stores.chunks(stores.len().max(1))) {
            for ((value, access), (their_value, their_access)) in stores.iter().zip(theirs) {
                let same_cell = shift.access(self, access)?.same_cell(their_access)
                    && access.flags == their_access.flags;
                let same_value = shift.node(self, *value)? == *their_value;
                (legal("reroll-same-cell", same_cell) && legal("reroll-same-value", same_value))
                    .then_some(())?;
            }
        }
        let updates = self.first_updates(parts, &mut shifts)?;

        let mut used = NodeSet::default();
        let roots = stores.iter().flat_map(|store| [Some(store.0), store.1.base]).flatten();
        roots
            .chain(updates.iter().map(|update| update.2))
            .for_each(|root| self.nodes.reach(root, &mut used));
        for load in parts.loads.iter().rev() {
            if let Some(base) = load.1.base.filter(|_| used.contains(load.0)) {
                self.nodes.reach(base, &mut used);
            }
        }
        let mut body = Vec::new();
        for place in 0..=stores.len() {
            let loads = parts.loads.iter().filter(|load| load.2 == place && used.contains(load.0));
            body.extend(loads.map(|load| Stmt::Load(load.0, load.1.clone())));
            body.extend(stores.get(place).map(|store| Stmt::Store(store.0, store.1.clone())));
        }
        body.extend(
            updates.into_iter().map(|(var, opcode, value)| Stmt::Reduce(var, opcode, value)),
        );
        // Every polynomial in the counter was shifted, so its coefficient divides.
        let slower = |poly: &Poly| {
            let stride = poly.coefficient(counter.symbol()).divided(factor)?;
            Some(&poly.without(counter.symbol()) + &stride.times(&counter.poly())?)
        };
        let mut rewrite = Rewrite::default();
        let used: Vec<NodeId> = used.iter().collect();
        for node in used {
            if let Kind::Affine(poly) = self.nodes[node].kind.clone() {
                rewrite.nodes.insert(node, self.nodes.affine(self.nodes[node].ty, slower(&poly)?));
            }
        }
        for stmt in &mut body {
            rewrite.shallow(&mut self.nodes, stmt);
            if let Stmt::Load(_, access) | Stmt::Store(_, access) = stmt {
                access.offset = slower(&access.offset)?;
            }
        }
        Some(body)
    }

    /// The updates of the first copy.
    fn first_updates(
        &mut self,
        parts: &Parts,
        shifts: &mut [Shift],
    ) -> Option<Vec<(Var, Opcode, NodeId)>> {
        let mut vars: Vec<Var> = parts.updates.iter().map(|update| update.0).collect();
        vars.sort_unstable();
        vars.dedup();
        let mut firsts = Vec::new();
        for var in vars {
            let mut left: Vec<(Opcode, NodeId)> = parts
                .updates
                .iter()
                .filter(|update| update.0 == var)
                .map(|update| (update.1, update.2))
                .collect();
            let per_copy = left.len() / shifts.len();
            let any_order = legal(
                "reroll-update-order",
                left.iter().all(|update| update.0 == left[0].0 && self.commutative(update.0)),
            );
            for head in 0..per_copy {
                let places = (0..left.len()).find_map(|start| {
                    (any_order || start == 0).then_some(())?;
                    let mut places = Vec::new();
                    for (copy, shift) in shifts.iter_mut().enumerate() {
                        let wanted = (left[start].0, shift.node(self, left[start].1)?);
                        let fits = |place: &usize| {
                            !places.contains(place)
                                && (any_order || *place == copy * (per_copy - head))
                        };
                        places.push(
                            (0..left.len()).filter(fits).find(|&place| left[place] == wanted)?,
                        );
                    }
                    Some(places)
                })?;
                firsts.push((var, left[places[0]].0, left[places[0]].1));
                left = left
                    .iter()
                    .enumerate()
                    .filter(|entry| !places.contains(&entry.0))
                    .map(|entry| *entry.1)
                    .collect();
            }
            left.is_empty().then_some(())?;
        }
        Some(firsts)
    }
}
