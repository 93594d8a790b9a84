//! Re-rolling: recovers the loop that LLVM unrolled before it became WebAssembly.
//!
//! ```text
//! for k in 0..n { a[2k] = f(b[2k]); a[2k+1] = f(b[2k+1]) }   =>   for k in 0..2n { a[k] = f(b[k]) }
//! ```
//!
//! The body is a list of stores and updates of reductions. The first `1/factor` of them is shifted
//! by `1/factor` of an iteration at a time, and must then be equal to the others, node for node.
//! Float updates must come in the same order. Two stores change places, and a load changes sides of
//! a store, only if they touch different bytes.

use super::flatten::{drop_joins, flatten};
use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::depend::{LiveOut, Scope};
use crate::nest::form::kernel::{Assumptions, Kernel};
use crate::nest::form::nodes::{Kind, MAX_COUNT, NodeId, Nodes};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, accesses, any, edit_accesses, edit_bodies};
use crate::nest::prove::{self, Proof, Trust, claim};
use cranelift_codegen::ir::Opcode;
use rustc_hash::FxHashMap;

/// Sixteen lanes, unrolled by two.
const MAX_FACTOR: usize = 32;
/// The search for what one copy leaves in each variable is quadratic in their number.
const MAX_HANDED: usize = 8;

/// A straight-line body, taken apart.
#[derive(Default)]
struct Parts {
    /// Each load, with the number of stores before it.
    loads: Vec<(NodeId, Access, usize)>,
    stores: Vec<Store>,
    updates: Vec<(Var, Opcode, NodeId)>,
    /// Each variable that passes from one iteration to the next, with its read and its next value.
    handed: Vec<(Var, NodeId, NodeId)>,
}

struct Store {
    when: Option<NodeId>,
    value: NodeId,
    access: Access,
}

/// One way to see a body as copies of one iteration.
#[derive(Clone, Copy)]
struct Copies<'p> {
    scope: &'p Scope<'p>,
    parts: &'p Parts,
    counter: NodeId,
    factor: i64,
    /// The indices of the stores, copy by copy.
    order: &'p [usize],
}

impl<'p> Copies<'p> {
    fn per_copy(&self) -> usize {
        self.order.len() / self.factor as usize
    }

    /// How many stores of the first copy come before a load with `stores_before`.
    fn place(&self, stores_before: usize) -> usize {
        self.order[..self.per_copy()].iter().filter(|&&store| store < stores_before).count()
    }

    fn shift(self, copy: i64) -> Shift<'p> {
        Shift { of: self, copy, known: FxHashMap::default(), assumed: Assumptions::default() }
    }

    /// A shift to each copy. A variable that is not among `handed` has no value there.
    fn shifts(self, handed: &[Handed]) -> Vec<Shift<'p>> {
        let shifts = (0..self.factor).map(|copy| {
            let mut shift = self.shift(copy);
            shift.known.extend(self.parts.handed.iter().map(|entry| (entry.1, None)));
            shift.known.extend(handed.iter().map(|own| (own.read, Some(own.found[copy as usize]))));
            shift
        });
        shifts.collect()
    }
}

/// Moves expressions on by `copy / factor` of an iteration.
struct Shift<'p> {
    of: Copies<'p>,
    copy: i64,
    known: FxHashMap<NodeId, Option<NodeId>>,
    assumed: Assumptions,
}

impl Shift<'_> {
    fn poly(&self, poly: &Poly) -> Option<Poly> {
        let stride = poly.coefficient(self.of.counter.symbol());
        (!stride.mentions(self.of.counter.symbol())).then_some(())?;
        Some(poly.plus_scaled(&stride.divided(self.of.factor)?, self.copy))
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

    /// The load of the shifted cell, which must see the stores that the rolled loop's will.
    fn load(&mut self, nodes: &mut Nodes, def: NodeId) -> Option<NodeId> {
        let Copies { scope, parts, order, .. } = self.of;
        let Some((_, access, stores_before)) = parts.loads.iter().find(|load| load.0 == def) else {
            return Some(def);
        };
        let cell = self.access(nodes, access)?;
        let place = self.of.place(*stores_before) as i64 + self.copy * self.of.per_copy() as i64;
        let crossed =
            |at: usize| (0..).zip(order).filter(move |&(new, &old)| (new < place) != (old < at));
        let twins = parts.loads.iter().filter(|load| {
            load.1.same_cell(&cell)
                && load.1.flags == cell.flags
                && (self.copy != 0 || load.0 == def)
        });
        let (twin, found, at) = twins.min_by_key(|load| crossed(load.2).count())?;
        // A shift backward only finds a candidate, which a shift forward then checks.
        let stores = crossed(*at).filter(|_| self.copy >= 0).map(|(_, &old)| &parts.stores[old]);
        let passed = stores.map(|store| may_swap(nodes, scope, found, &store.access));
        self.assumed.add(prove::legal("reroll-load-order", passed.collect())?);
        Some(*twin)
    }

    fn matches(&mut self, nodes: &mut Nodes, first: &Store, other: &Store) -> Option<()> {
        let same_cell = self.access(nodes, &first.access)?.same_cell(&other.access)
            && first.access.flags == other.access.flags;
        legal("reroll-same-cell", same_cell).then_some(())?;
        let when = first.when.map_or(Some(None), |when| self.node(nodes, when).map(Some))?;
        let same_value = self.node(nodes, first.value)? == other.value;
        (legal("reroll-same-value", same_value)
            && legal("reroll-same-condition", when == other.when))
        .then_some(())
    }
}

/// That two accesses, of which one at least is a store, may change places.
fn may_swap(nodes: &mut Nodes, scope: &Scope, a: &Access, b: &Access) -> Proof {
    legal("reroll-fault-order", !a.may_fault() && !b.may_fault()).then_some(())?;
    scope.separate(nodes, a, b)
}

/// Re-rolls the innermost loops of a kernel.
pub fn reroll(nodes: &mut Nodes, scope: &Scope, mut kernel: Kernel) -> Kernel {
    let branches = any(&kernel.body, |stmt| matches!(stmt, Stmt::If(..)));
    let live_out = branches.then(|| LiveOut::new(&kernel.body));
    scope.edit_loops(nodes, &mut kernel.body, &mut |nodes, lp, scope, out| {
        let Some((rolled, factor, assumed)) = rolled(nodes, scope, &lp, live_out.as_ref()) else {
            return out.push(Stmt::Loop(lp));
        };
        kernel.savings.rerolled.push((lp.header, factor as u64));
        kernel.assumptions.add(assumed);
        out.push(Stmt::Loop(rolled));
    });
    kernel
}

/// The loop re-rolled, by what factor, and what that assumes. It needs `live_out` if it branches.
fn rolled(
    nodes: &mut Nodes,
    scope: &Scope,
    lp: &Loop,
    live_out: Option<&LiveOut>,
) -> Option<(Loop, i64, Assumptions)> {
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
    let (mut flat, flattened) = flatten(nodes, &inside, &lp.body).ok()?;
    live_out.into_iter().for_each(|live_out| drop_joins(nodes, live_out, lp, &mut flat));
    let parts = take_apart(nodes, &flat)?;
    let roots = [parts.stores.len(), parts.updates.len(), parts.loads.len()];
    let roots = roots.into_iter().find(|&roots| roots > 0)?;
    let factors = (2..=roots.min(MAX_FACTOR)).rev();
    let mut factors =
        factors.filter(|factor| roots % factor == 0 && parts.updates.len() % factor == 0);
    factors.find_map(|factor| {
        let (times, factor) = (factor as f32, factor as i64);
        let written: Vec<usize> = (0..parts.stores.len()).collect();
        let sorted =
            by_address(&parts.stores, lp.counter, factor).filter(|order| *order != written);
        let (body, matched) = [written].iter().chain(&sorted).find_map(|order| {
            first_copy(
                nodes,
                Copies { scope: &inside, parts: &parts, counter: lp.counter, factor, order },
            )
        })?;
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

/// The stores in the order that a rolled loop would make them, judged by their addresses. LLVM
/// shuffles those of an unrolled body, and a vector stores all its lanes before the next vector.
fn by_address(stores: &[Store], counter: NodeId, factor: i64) -> Option<Vec<usize>> {
    let previous = stores.iter().map(|Store { access, .. }| {
        let step = access.stride(counter).divided(factor).filter(|step| !step.is_zero())?;
        let before = access.moved(&-&step, access.ty);
        Some(stores.iter().position(|other| other.access.same_cell(&before)))
    });
    let previous: Vec<Option<usize>> = previous.collect::<Option<_>>()?;
    // A store's copy is the number of steps back to one that has none before it.
    let chain = |store| std::iter::successors(Some(store), |&at| previous[at]).take(stores.len());
    let mut order: Vec<usize> = (0..stores.len()).collect();
    order.sort_by_cached_key(|&store| chain(store).enumerate().last());
    Some(order)
}

fn take_apart(nodes: &mut Nodes, body: &[Stmt]) -> Option<Parts> {
    let mut parts = Parts::default();
    // Only an irregular access may fault, and it keeps its side of each store. The others must be
    // safe anywhere, and no one must be able to tell which of two loads faulted.
    let all = accesses(body);
    let mut codes =
        all.iter().filter(|access| access.0.may_fault()).map(|access| access.0.flags.trap_code());
    let code = codes.next();
    let alike = codes.all(|other| Some(other) == code);
    let is_modelled = |access: &Access| match access.may_fault() {
        true => access.base.is_some() && alike,
        false => code.is_none() || access.in_extent,
    };
    let store = |stmt: &Stmt, when| match *stmt {
        Stmt::Store(value, ref access) if is_modelled(access) => {
            Some(Store { when, value, access: access.clone() })
        }
        _ => None,
    };
    for stmt in body {
        match *stmt {
            Stmt::Load(def, ref access) if is_modelled(access) => {
                parts.loads.push((def, access.clone(), parts.stores.len()))
            }
            Stmt::Store(..) => parts.stores.push(store(stmt, None)?),
            Stmt::If(cond, ref then, ref otherwise) if then.len() == 1 && otherwise.is_empty() => {
                parts.stores.push(store(&then[0], Some(cond))?)
            }
            Stmt::Get(def, var) if parts.handed.len() < MAX_HANDED => {
                let next = nodes.passed_on(body, var)?.1;
                (may_recur(nodes, next) || nodes.handed_on(body, var).is_some()).then_some(())?;
                parts.handed.push((var, def, one_by_one(nodes, next, MAX_FACTOR)));
            }
            Stmt::Set(var, _) if parts.handed.iter().any(|handed| handed.0 == var) => {}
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

/// The body of the rolled loop, if the parts are such copies of it.
fn first_copy(nodes: &mut Nodes, copies: Copies) -> Option<(Vec<Stmt>, Assumptions)> {
    let Copies { scope, parts, counter, factor, order } = copies;
    let handed = first_handed(nodes, copies)?;
    let mut shifts = copies.shifts(&handed);
    for (handed, &(.., last)) in handed.iter().zip(&parts.handed) {
        legal("reroll-same-handed", handed.through(nodes, &mut shifts) == Some(last))
            .then_some(())?;
    }
    let handed: Vec<NodeId> = handed.iter().map(|handed| handed.first).collect();
    let ordered: Vec<&Store> = order.iter().map(|&at| &parts.stores[at]).collect();
    let stores = &ordered[..copies.per_copy()];
    order[..stores.len()].is_sorted().then_some(())?;
    for (shift, theirs) in shifts.iter_mut().zip(ordered.chunks(stores.len().max(1))) {
        stores
            .iter()
            .zip(theirs)
            .try_for_each(|(first, other)| shift.matches(nodes, first, other))?;
    }
    let updates = first_updates(nodes, parts, &mut shifts)?;
    let pairs = (0..order.len()).flat_map(|late| (0..late).map(move |early| (early, late)));
    let swapped = pairs.filter(|&(early, late)| order[early] > order[late]);
    let apart =
        swapped.map(|(a, b)| may_swap(nodes, scope, &ordered[a].access, &ordered[b].access));
    let apart = prove::legal("reroll-sort-stores", apart.collect())?;

    let mut used = NodeSet::default();
    let roots = stores.iter().flat_map(|store| [store.when, Some(store.value), store.access.base]);
    let roots = roots.flatten().chain(updates.iter().map(|update| update.2));
    roots.chain(handed.iter().copied()).for_each(|root| nodes.reach(root, &mut used));
    for load in parts.loads.iter().rev() {
        if let Some(base) = load.1.base.filter(|_| used.contains(load.0)) {
            nodes.reach(base, &mut used);
        }
    }
    // A load that may fault must be made by some copy, even if nothing uses it.
    for &(def, ..) in parts.loads.iter().filter(|load| load.1.may_fault()) {
        let is_made = |shift: &Shift| {
            shift.known.iter().any(|(&first, &twin)| twin == Some(def) && used.contains(first))
        };
        legal("reroll-keeps-faults", shifts.iter().any(is_made)).then_some(())?;
    }
    let mut body: Vec<Stmt> =
        parts.handed.iter().map(|&(var, read, _)| Stmt::Get(read, var)).collect();
    for place in 0..=stores.len() {
        let loads = parts
            .loads
            .iter()
            .filter(|load| used.contains(load.0) && copies.place(load.2) == place);
        body.extend(loads.map(|load| Stmt::Load(load.0, load.1.clone())));
        body.extend(stores.get(place).map(|store| {
            let plain = Stmt::Store(store.value, store.access.clone());
            store.when.map_or(plain.clone(), |when| Stmt::If(when, vec![plain], Vec::new()))
        }));
    }
    body.extend(parts.handed.iter().zip(handed).map(|(&(var, ..), value)| Stmt::Set(var, value)));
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
    edit_bodies(&mut body, &mut |body| {
        body.iter_mut().for_each(|stmt| rewrite.shallow(nodes, stmt))
    });
    let mut divides = true;
    edit_accesses(&mut body, &mut |access| match slower(&access.offset) {
        Some(offset) => access.offset = offset,
        None => divides = false,
    });
    let assumed = shifts.into_iter().map(|shift| shift.assumed).chain([apart]).collect();
    divides.then_some((body, assumed))
}

/// Whether a recurrence that ends in `node` may be one that lanes can run: a choice or a running sum.
fn may_recur(nodes: &Nodes, node: NodeId) -> bool {
    use Opcode::*;
    matches!(nodes.plain(node), Some((Select | Smin | Smax | Umin | Umax | Iadd, _)))
}

/// A chain of up to so many `links`, with each `a | b ? new : old` as the two choices that LLVM joined.
fn one_by_one(nodes: &mut Nodes, node: NodeId, links: usize) -> NodeId {
    let Some((Opcode::Select, &[cond, new, old])) = nodes.plain(node).filter(|_| links > 0) else {
        return node;
    };
    let (cond, old) = match nodes.plain(cond) {
        Some((Opcode::Bor, &[first, second])) if !nodes[new].data => {
            (second, nodes.select(first, new, old))
        }
        _ => (cond, old),
    };
    let old = one_by_one(nodes, old, links - 1);
    nodes.select(cond, new, old)
}

/// A variable on its way through the copies.
#[derive(Clone)]
struct Handed {
    read: NodeId,
    /// What the first copy leaves in it.
    first: NodeId,
    /// What each copy finds in it.
    found: Vec<NodeId>,
}

impl Handed {
    /// What the last copy leaves, if each finds what the one before it left.
    fn through(&self, nodes: &mut Nodes, shifts: &mut [Shift]) -> Option<NodeId> {
        let mut copies = shifts.iter_mut().zip(&self.found);
        copies.try_fold(self.read, |left, (shift, &found)| {
            (left == found).then(|| shift.node(nodes, self.first))?
        })
    }
}

/// For each variable, a value for the first copy to leave that gives its value after the last.
fn first_handed(nodes: &mut Nodes, copies: Copies) -> Option<Vec<Handed>> {
    let all = &copies.parts.handed;
    let mut known = Vec::<Handed>::new();
    // One variable may take its value from another, which must be found first.
    while known.len() < all.len() {
        let mut open = all.iter().filter(|entry| known.iter().all(|other| other.read != entry.1));
        let next = open.find_map(|&(_, read, last)| {
            let mut candidates = Vec::from_iter(copies.shift(1 - copies.factor).node(nodes, last));
            candidates.extend(known.iter().map(|other| other.read));
            if may_recur(nodes, last) {
                // A recurrence is a chain of like operations, and the first copy's is one of its links.
                let (mut used, opcode) =
                    (NodeSet::default(), |id| nodes.plain(id).map(|plain| plain.0));
                nodes.reach(last, &mut used);
                let link =
                    |&id: &NodeId| opcode(id) == opcode(last) && nodes.depends(id, |id| id == read);
                candidates.extend(used.iter().filter(link).take(MAX_HANDED));
            }
            candidates.retain(|&first| nodes[first].ty == nodes[read].ty);
            candidates.into_iter().find_map(|first| {
                let mut found = vec![read];
                for mut shift in copies.shifts(&known) {
                    shift.known.insert(read, found.last().copied());
                    found.push(shift.node(nodes, first)?);
                }
                (found.pop() == Some(last) || waived("reroll-same-handed")).then_some(Handed {
                    read,
                    first,
                    found,
                })
            })
        });
        known.push(next?);
    }
    known.sort_by_key(|handed| all.iter().position(|entry| entry.1 == handed.read));
    Some(known)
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
