//! Loads through an index, in a loop whose stores might hit the table or that might fault.
//!
//! ```text
//! for i { y[i] = t[x[i]] * s }
//!   =>   for i by 4 { if any of x[i..i+4] is outside the window { break }; y[i..i+4] = t[x[i..i+4]] * s }
//!        the scalar loop for the rest
//! ```
//!
//! The *window* is the range of indices around the table's start that lie inside its extent and clear
//! of all that the loop stores. It is worked out before the loop, so each group needs one comparison.
//! The lanes still compute their addresses as the original does, which keeps them confined.

use super::search::Search;
use crate::analysis::poly::Poly;
use crate::ir::fold::mask;
use crate::mutants::{legal, waived};
use crate::nest::depend::{never_alias, nothing_pinned};
use crate::nest::form::nodes::{MAX_COUNT, NodeId, Nodes};
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Access, Loop, Stmt, accesses};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;

/// A store's span, its stride times the count, stays far from wrapping.
const MAX_STRIDE: i64 = 1 << 16;

/// An address as `offset + (extended index << shift)`.
pub(super) struct Indexed {
    pub index: NodeId,
    extension: Option<Opcode>,
    shift: i64,
}

/// If the flat `body` of `lp` has such loads, makes it break at a group with an index outside its
/// window. Those loads then neither fault nor depend on any store.
pub(super) fn break_outside(nodes: &mut Nodes, lp: &Loop, body: &mut Vec<Stmt>) -> Option<Search> {
    let stores: Vec<Access> = accesses(body)
        .into_iter()
        .filter(|access| access.1)
        .map(|access| access.0.clone())
        .collect();
    let (mut checked, mut outside, mut may_fault) = (body.clone(), None, false);
    let mut tables = Vec::new();
    for stmt in &mut checked {
        let pinned = stmt.is_pinned();
        let Stmt::Load(_, load) = stmt else { continue };
        let rivals: Vec<&Access> =
            stores.iter().filter(|store| !never_alias(load, store)).collect();
        if load.base.is_none_or(|base| !nodes[base].data || lp.is_invariant(nodes, base))
            || rivals.is_empty() && !pinned
        {
            continue;
        }
        let leaves = is_outside(nodes, lp, load, &rivals)?;
        outside = Some(outside.map_or(leaves, |any| nodes.binary(Opcode::Bor, any, leaves)));
        may_fault |= load.may_fault();
        load.in_extent |= load.may_fault();
        tables.push(load.inst);
    }
    let (outside, mut used) = (outside?, NodeSet::default());
    nothing_pinned(&checked).ok()?;
    nodes.reach(outside, &mut used);
    let gives = |stmt: &Stmt| stmt.def().is_some_and(|def| used.contains(def));
    let last = checked.iter().rposition(|stmt| stmt.any(&gives))?;
    let is_first = accesses(&checked[..last]).iter().all(|access| !access.1);
    let (mut first, rest): (Vec<Stmt>, Vec<Stmt>) =
        checked.into_iter().partition(|stmt| stmt.any(&gives));
    // The indices of later lanes are loaded even if an earlier lane would fault.
    let is_safe = |stmt: &Stmt| match stmt {
        Stmt::Load(_, load) => load.base.is_none() && (load.in_extent || !may_fault),
        _ => false,
    };
    (legal("window-index-first", is_first) && first.iter().all(is_safe)).then_some(())?;
    let (done, zero) = (nodes.vars.push(I64), nodes.zero(I64));
    first.push(Stmt::If(outside, vec![Stmt::Set(done, zero), Stmt::Break], Vec::new()));
    *body = [first, rest].concat();
    Some(Search { done, paged: Vec::new(), tables })
}

pub(super) fn indexed(nodes: &Nodes, base: NodeId) -> Indexed {
    let (index, shift) = match nodes.plain(base) {
        Some((Opcode::Ishl, &[index, by])) if let Some(by @ 0..8) = nodes.constant(by) => {
            (index, by)
        }
        Some((Opcode::Imul, &[index, by]))
            if let Some(by @ (2 | 4 | 8 | 16)) = nodes.constant(by) =>
        {
            (index, by.ilog2().into())
        }
        _ => (base, 0),
    };
    match nodes.plain(index) {
        Some((opcode @ (Opcode::Uextend | Opcode::Sextend), &[index])) => {
            Indexed { index, extension: Some(opcode), shift }
        }
        _ => Indexed { index, extension: None, shift },
    }
}

/// Whether the index of `load` lies outside the window that its extent and `stores` leave.
fn is_outside(nodes: &mut Nodes, lp: &Loop, load: &Access, stores: &[&Access]) -> Option<NodeId> {
    let is_invariant = |nodes: &Nodes, poly: &Poly| {
        poly.symbols().all(|symbol| lp.is_invariant(nodes, NodeId::of(symbol)))
    };
    // A checked address is null if the check fails, whatever the window says.
    let is_checked = |node| matches!(nodes.plain(node), Some((Opcode::SelectSpectreGuard, _)));
    (is_invariant(nodes, &load.offset) && !nodes.depends(load.base?, is_checked)).then_some(())?;
    let Indexed { index, extension, shift } = indexed(nodes, load.base?);
    // A 32-bit address has the table's start inside the extension.
    let (ty, start) = (nodes[index].ty, nodes.split(index).1);
    let start =
        if is_invariant(nodes, &start) && extension.is_some() { start } else { Poly::default() };
    let start = nodes.affine(ty, start);
    let start = extension.map_or(start, |opcode| nodes.unary(opcode, I64, start));
    let start = nodes.symbol(start);
    let anchor = load.offset.plus_scaled(&start, 1 << shift);

    // The bytes that are free below the anchor and above it. All differences are modulo 2^64.
    let mut room = [Poly::constant(MAX_COUNT), Poly::constant(MAX_COUNT)];
    let mut limit = |nodes: &mut Nodes, free: NodeId, sides: [Poly; 2]| {
        for (room, side) in room.iter_mut().zip(sides) {
            let (side, none) = (nodes.affine(I64, side), nodes.zero(I64));
            let side = nodes.select(free, side, none);
            *room = nodes.combine(Opcode::Umin, room, &nodes.as_poly(side));
        }
    };
    if load.may_fault() && !waived("window-in-extent") {
        let (base, length) = nodes.extent_of(load)?;
        let below = &anchor - &base;
        let inside = nodes.compare(IntCC::UnsignedLessThanOrEqual, &below, &length);
        limit(nodes, inside, [below.clone(), &length - &below]);
    }
    for store in stores.iter().filter(|_| !waived("window-misses-stores")) {
        let stride = store.stride(lp.counter).as_constant();
        let stride = stride.filter(|stride| (-MAX_STRIDE..=MAX_STRIDE).contains(stride))?;
        let first = store.offset.without(lp.counter.symbol());
        (store.base.is_none() && is_invariant(nodes, &first)).then_some(())?;
        let low = first.plus_scaled(&(&lp.count + -1), stride.min(0));
        let length = &(&(&lp.count + -1) * stride.abs()) + store.bytes();
        let past = &anchor - &low;
        let outside = nodes.compare(IntCC::UnsignedGreaterThanOrEqual, &past, &length);
        limit(nodes, outside, [&past - &length, -&past]);
    }

    let [below, above] =
        room.map(|room| nodes.combine(Opcode::Ushr, &room, &Poly::constant(shift)));
    let spare = if waived("window-last-element") { 0 } else { (load.bytes() - 1) >> shift };
    let (mut low, mut end) = (&start - &below, &(&start + &above) + -spare);
    if let Some(opcode) = extension {
        let most = (mask(ty.bits()) >> u32::from(opcode == Opcode::Sextend)) as i64;
        low = nodes.combine(
            Opcode::Smax,
            &low,
            &Poly::constant(if opcode == Opcode::Sextend { !most } else { 0 }),
        );
        end = nodes.combine(Opcode::Smin, &end, &Poly::constant(most));
    }
    let length = nodes.combine(Opcode::Smax, &(&end - &low), &Poly::default());
    let [low, length] = [low, length].map(|bound| nodes.affine(ty, bound));
    let place = nodes.binary(Opcode::Isub, index, low);
    Some(nodes.icmp(IntCC::UnsignedGreaterThanOrEqual, place, length))
}
