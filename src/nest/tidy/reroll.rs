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

use super::flatten::flatten;
use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::depend::Scope;
use crate::nest::form::kernel::{Assumptions, Kernel};
use crate::nest::form::nodes::{Kind, MAX_COUNT, NodeId, Nodes};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Access, Loop, Stmt, Var};
use crate::nest::prove::{self, Trust, claim};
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
    scope: &'p Scope<'p>,
    parts: &'p Parts,
    counter: NodeId,
    factor: i64,
    copy: i64,
    known: FxHashMap<NodeId, Option<NodeId>>,
    assumed: Assumptions,
}

impl Shift<'_> {
    fn poly(&self, poly: &Poly) -> Option<Poly> {
        let stride = poly.coefficient(self.counter.symbol());
        (!stride.mentions(self.counter.symbol())).then_some(())?;
        Some(poly.plus_scaled(&stride.divided(self.factor)?, self.copy))
    }

    fn node(&mut self, nodes: &mut Nodes, id: NodeId) -> Option<NodeId> {
        if nodes[id].fixed {
            return Some(id);
        }
        if let Some(&known) = self.known.get(&id) {
            return known;
        }
        let ty = nodes[id].ty;
        let shifted = match nodes[id].kind.clone() {
            Kind::Apply(op, mut args) => {
                let shifted = args
                    .iter_mut()
                    .try_for_each(|arg| self.node(nodes, *arg).map(|new| *arg = new));
                shifted.map(|()| nodes.apply(op, ty, &args))
            }
            Kind::Def(_) => self.load(nodes, id),
            _ => {
                nodes.poly(id).and_then(|poly| self.poly(&poly)).map(|poly| nodes.affine(ty, poly))
            }
        };
        self.known.insert(id, shifted);
        shifted
    }

    fn access(&mut self, nodes: &mut Nodes, access: &Access) -> Option<Access> {
        let base = access.base.map_or(Some(None), |base| self.node(nodes, base).map(Some))?;
        Some(Access { base, offset: self.poly(&access.offset)?, ..access.clone() })
    }

    fn load(&mut self, nodes: &mut Nodes, def: NodeId) -> Option<NodeId> {
        let parts = self.parts;
        let Some((_, access, stores_before)) = parts.loads.iter().find(|load| load.0 == def) else {
            return Some(def);
        };
        let per_copy = parts.stores.len() / self.factor as usize;
        (*stores_before <= per_copy).then_some(())?;
        let (cell, place) =
            (self.access(nodes, access)?, stores_before + self.copy as usize * per_copy);
        let twins =
            parts.loads.iter().filter(|load| load.1.same_cell(&cell) && load.1.flags == cell.flags);
        let (twin, found, at) = twins.min_by_key(|load| load.2.abs_diff(place))?;
        let between = &parts.stores[place.min(*at)..place.max(*at)];
        let passed = between.iter().map(|store| self.scope.separate(nodes, found, &store.1));
        self.assumed.add(prove::legal("reroll-load-order", passed.collect())?);
        Some(*twin)
    }
}

/// Re-rolls the innermost loops of a kernel.
pub fn reroll(nodes: &mut Nodes, scope: &Scope, mut kernel: Kernel) -> Kernel {
    scope.edit_loops(nodes, &mut kernel.body, &mut |nodes, lp, scope, out| {
        let Some((rolled, factor, assumed)) = rolled(nodes, scope, &lp) else {
            return out.push(Stmt::Loop(lp));
        };
        kernel.savings.rerolled.push((lp.header, factor as u64));
        kernel.assumptions.add(assumed);
        out.push(Stmt::Loop(rolled));
    });
    kernel
}

/// The loop re-rolled, by what factor, and what that assumes.
fn rolled(nodes: &mut Nodes, scope: &Scope, lp: &Loop) -> Option<(Loop, i64, Assumptions)> {
    // An unrolled loop steps over more than one element of everything.
    let single = |access: &Access| {
        let stride = access.stride(lp.counter).as_constant();
        stride.is_some_and(|stride| stride.unsigned_abs() == access.bytes() as u64)
    };
    let mut top = lp.body.iter().filter_map(Stmt::access);
    if !lp.is_innermost() || top.clone().count() < 2 || top.any(single) {
        return None;
    }
    let inside = scope.inside(lp);
    let (flat, flattened) = flatten(nodes, &inside, &lp.body).ok()?;
    let mut parts = take_apart(nodes, &flat)?;
    sort_stores(&mut parts, lp.counter);
    let roots = if parts.stores.is_empty() { parts.updates.len() } else { parts.stores.len() };
    let factors = (2..=roots.min(MAX_FACTOR)).rev();
    let mut factors =
        factors.filter(|factor| roots % factor == 0 && parts.updates.len() % factor == 0);
    factors.find_map(|factor| {
        let (times, factor) = (factor as f32, factor as i64);
        let (body, matched) = first_copy(nodes, &inside, &parts, lp.counter, factor)?;
        let room = &(&lp.count * -factor) + MAX_COUNT;
        let counted = claim(nodes, &room, &scope.space, Trust::Possible)?;
        let rolled = Loop {
            count: &lp.count * factor,
            weight: lp.weight / times,
            trips: lp.trips * times,
            scale: lp.scale * times,
            ..lp.with_body(body)
        };
        Some((rolled, factor, flattened.clone().and(matched).and(counted)))
    })
}

/// LLVM reorders stores to different cells of one array. If all loads come first, this puts
/// them back in the order that the loop walks.
fn sort_stores(parts: &mut Parts, counter: NodeId) {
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

fn take_apart(nodes: &mut Nodes, body: &[Stmt]) -> Option<Parts> {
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
                    match nodes.plain(term) {
                        Some((inner, &[a, b]))
                            if inner == opcode
                                && nodes.vars[var].is_int()
                                && parts.updates.len() < 64 =>
                        {
                            terms.extend([b, a])
                        }
                        Some((Opcode::Ineg, &[sum]))
                            if opcode == Opcode::Iadd
                                && parts.updates.len() < 64
                                && nodes.plain(sum).is_some_and(|sum| sum.0 == opcode) =>
                        {
                            let parts = nodes.operands(sum);
                            terms.extend(
                                parts
                                    .into_iter()
                                    .map(|part| nodes.unary(Opcode::Ineg, nodes.vars[var], part)),
                            );
                        }
                        Some((Opcode::Isub, &[a, b]))
                            if opcode == Opcode::Iadd && parts.updates.len() < 64 =>
                        {
                            terms.extend([nodes.unary(Opcode::Ineg, nodes.vars[var], b), a]);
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
fn first_copy(
    nodes: &mut Nodes,
    scope: &Scope,
    parts: &Parts,
    counter: NodeId,
    factor: i64,
) -> Option<(Vec<Stmt>, Assumptions)> {
    let mut shifts: Vec<Shift> = (0..factor)
        .map(|copy| Shift {
            scope,
            parts,
            counter,
            factor,
            copy,
            known: FxHashMap::default(),
            assumed: Assumptions::default(),
        })
        .collect();
    let stores = &parts.stores[..parts.stores.len() / factor as usize];
    for (shift, theirs) in shifts.iter_mut().zip(parts.stores.chunks(stores.len().max(1))) {
        for ((value, access), (their_value, their_access)) in stores.iter().zip(theirs) {
            let same_cell = shift.access(nodes, access)?.same_cell(their_access)
                && access.flags == their_access.flags;
            let same_value = shift.node(nodes, *value)? == *their_value;
            (legal("reroll-same-cell", same_cell) && legal("reroll-same-value", same_value))
                .then_some(())?;
        }
    }
    let updates = first_updates(nodes, parts, &mut shifts)?;

    let mut used = NodeSet::default();
    let roots = stores.iter().flat_map(|store| [Some(store.0), store.1.base]).flatten();
    roots
        .chain(updates.iter().map(|update| update.2))
        .for_each(|root| nodes.reach(root, &mut used));
    for load in parts.loads.iter().rev() {
        if let Some(base) = load.1.base.filter(|_| used.contains(load.0)) {
            nodes.reach(base, &mut used);
        }
    }
    let mut body = Vec::new();
    for place in 0..=stores.len() {
        let loads = parts.loads.iter().filter(|load| load.2 == place && used.contains(load.0));
        body.extend(loads.map(|load| Stmt::Load(load.0, load.1.clone())));
        body.extend(stores.get(place).map(|store| Stmt::Store(store.0, store.1.clone())));
    }
    body.extend(updates.into_iter().map(|(var, opcode, value)| Stmt::Reduce(var, opcode, value)));
    // Every polynomial in the counter was shifted, so its coefficient divides.
    let slower = |poly: &Poly| {
        let stride = poly.coefficient(counter.symbol()).divided(factor)?;
        Some(&poly.without(counter.symbol()) + &stride.times(&counter.poly())?)
    };
    let mut rewrite = Rewrite::default();
    let used: Vec<NodeId> = used.iter().collect();
    for node in used {
        if let Kind::Affine(poly) = nodes[node].kind.clone() {
            rewrite.nodes.insert(node, nodes.affine(nodes[node].ty, slower(&poly)?));
        }
    }
    for stmt in &mut body {
        rewrite.shallow(nodes, stmt);
        if let Stmt::Load(_, access) | Stmt::Store(_, access) = stmt {
            access.offset = slower(&access.offset)?;
        }
    }
    Some((body, shifts.into_iter().map(|shift| shift.assumed).collect()))
}

/// The updates of the first copy.
fn first_updates(
    nodes: &mut Nodes,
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
            left.iter().all(|update| update.0 == left[0].0 && nodes.commutative(update.0)),
        );
        for head in 0..per_copy {
            let places = (0..left.len()).find_map(|start| {
                (any_order || start == 0).then_some(())?;
                let mut places = Vec::new();
                for (copy, shift) in shifts.iter_mut().enumerate() {
                    let wanted = (left[start].0, shift.node(nodes, left[start].1)?);
                    let fits = |place: &usize| {
                        !places.contains(place) && (any_order || *place == copy * (per_copy - head))
                    };
                    places.push((0..left.len()).filter(fits).find(|&place| left[place] == wanted)?);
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
