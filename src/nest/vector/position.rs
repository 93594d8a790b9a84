//! Addresses that follow a running position, as in `out[count++]`.
//!
//! No polynomial in the counters gives such an address. But it only moves forward, and by at most one
//! step in each iteration, so its value at the start of a group bounds it for the whole group.

use super::filter::GROUP;
use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, any, assigned};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;

/// No step is longer, so a group's span is far below what any extension wraps at.
const MAX_STEP: i64 = 1 << 16;

/// A store whose address rises with one variable.
pub struct Position {
    var: Var,
    /// The variable's value at the start of an iteration, and what an active one adds to it.
    read: NodeId,
    step: i64,
    address: NodeId,
    /// The bytes that the address then moves, unless it wraps, and the bytes that are stored.
    stride: i64,
    bytes: i64,
    may_wrap: bool,
    /// Where the store goes instead if it has a check, and that fails.
    on_failure: Option<NodeId>,
}

impl Position {
    /// The position of `store`, which is in the body `active` of `lp`.
    pub fn of(nodes: &mut Nodes, lp: &Loop, active: &[Stmt], store: &Access) -> Option<Position> {
        let is_invariant = |symbol| lp.is_invariant(nodes, NodeId::of(symbol));
        store.offset.symbols().all(is_invariant).then_some(())?;
        let (base, on_failure) = match nodes.plain(store.base?) {
            Some((Opcode::SelectSpectreGuard, &[_, null, checked] | &[_, checked, null]))
                if nodes.constant(null) == Some(0) =>
            {
                (checked, Some(nodes.affine(I64, store.offset.clone())))
            }
            _ => (store.base?, None),
        };
        assigned(active).into_iter().find_map(|var| {
            let (read, next) = nodes.passed_on(active, var)?;
            let (from, step) = nodes.split(next);
            let step = step.as_constant().filter(|step| from == Some(read) && *step > 0)?;
            // The check too must go by the position alone.
            let is_other = |node| {
                node == lp.counter || node != read && any(&lp.body, |stmt| stmt.def() == Some(node))
            };
            legal("position-alone", !nodes.depends(store.base?, is_other)).then_some(())?;
            let (slope, may_wrap) = slope(nodes, lp, base, read)?;
            let stride = slope.checked_mul(step).filter(|&stride| stride <= MAX_STEP)?;
            let address = nodes.join(I64, Some(base), store.offset.clone());
            Some(Position {
                var,
                read,
                step,
                address,
                stride,
                bytes: store.bytes(),
                may_wrap,
                on_failure,
            })
        })
    }

    /// Whether, in the group that the counter of `lp` names, the store may write what `load` reads in
    /// a later iteration, up to the next group's first. With `same_iteration`, also in its own.
    pub fn may_reach(
        &self,
        nodes: &mut Nodes,
        lp: &Loop,
        load: &Access,
        same_iteration: bool,
        out: &mut Vec<Stmt>,
    ) -> Option<NodeId> {
        let advance =
            load.stride(lp.counter).as_constant().filter(|by| (0..=MAX_STEP).contains(by))?;
        let start = load.offset.without(lp.counter.symbol());
        let is_invariant = |symbol| lp.is_invariant(nodes, NodeId::of(symbol));
        (load.base.is_none() && start.symbols().all(is_invariant)).then_some(())?;
        let now = nodes.get(self.var, out);
        let [first, last] = [0, GROUP - 1].map(|steps| {
            let value = nodes.join(nodes[now].ty, Some(now), Poly::constant(steps * self.step));
            let mut rewrite = Rewrite::default();
            rewrite.nodes.insert(self.read, value);
            rewrite.node(nodes, self.address)
        });
        // The store may trail the load, as when an array is compacted in place, or be well ahead.
        let gained = if waived("position-gains") { 0 } else { (self.stride - advance).max(0) };
        let behind = i64::from(!same_iteration) * advance - self.bytes - (GROUP - 1) * gained;
        let ahead = GROUP * advance + load.bytes();
        let nearest = &start.plus_scaled(&lp.counter.poly(), GROUP * advance) + (behind + 1);
        let (nearest, span) = (nodes.affine(I64, nearest), nodes.int(I64, ahead - behind - 1));
        let is_near = |nodes: &mut Nodes, address| {
            let gap = nodes.binary(Opcode::Isub, address, nearest);
            nodes.icmp(IntCC::UnsignedLessThan, gap, span)
        };
        let mut near = is_near(nodes, first);
        if let Some(address) = self.on_failure.filter(|_| !waived("position-on-failure")) {
            let also = is_near(nodes, address);
            near = nodes.binary(Opcode::Bor, near, also);
        }
        if !self.may_wrap {
            return Some(near);
        }
        let (moved, whole) =
            (nodes.binary(Opcode::Isub, last, first), nodes.int(I64, (GROUP - 1) * self.stride));
        let wraps = nodes.icmp(IntCC::NotEqual, moved, whole);
        Some(nodes.binary(Opcode::Bor, near, wraps))
    }
}

/// What `node` gains when `read` gains one, and whether it has an extension, where it may wrap. There
/// is at most one, so a wrap can only set the address back, and comparing two ends finds it.
fn slope(nodes: &Nodes, lp: &Loop, node: NodeId, read: NodeId) -> Option<(i64, bool)> {
    if node == read {
        return Some((1, false));
    }
    let (opcode, args) = nodes.plain(node)?;
    let (inner, factor) = match (opcode, args) {
        (Opcode::Uextend | Opcode::Sextend | Opcode::Ireduce, &[inner]) => (inner, 1),
        (Opcode::Iadd | Opcode::Isub, &[inner, by]) if lp.is_invariant(nodes, by) => (inner, 1),
        (Opcode::Iadd, &[by, inner]) if lp.is_invariant(nodes, by) => (inner, 1),
        (Opcode::Imul, &[inner, by]) => (inner, nodes.constant(by)?),
        (Opcode::Ishl, &[inner, by]) => {
            (inner, 1 << nodes.constant(by).filter(|by| (0..8).contains(by))?)
        }
        _ => return None,
    };
    let (slope, wraps) = slope(nodes, lp, inner, read)?;
    let extends = matches!(opcode, Opcode::Uextend | Opcode::Sextend);
    let slope = slope.checked_mul(factor).filter(|slope| (1..=MAX_STEP).contains(slope))?;
    (!(wraps && extends)).then_some((slope, wraps || extends))
}
