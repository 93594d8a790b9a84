//! Bitmaps with one bit for each iteration, as Arrow has for validity and for booleans.
//!
//! ```text
//! for i in 0..n { s += valid[i / 8] >> i % 8 & 1 ? a[i] : 0 }
//!   =>   for i in 0..n/8 { s += lanes_of(valid[i]) ? a[8i..8i+8] : 0 }
//! ```
//!
//! Each bitmap is replaced by a *stand-in*, an imaginary array with one 16-bit element for each bit,
//! and that loop is vectorized like any other. A load of eight elements then becomes a load of the
//! words that hold their bits, and a store of eight becomes an update of one word. Both touch only
//! words that the lanes' own iterations do. The dependence graph cannot follow these addresses, so
//! the guard keeps each whole bitmap apart from the loop's other accesses.

mod bits;

use super::{Setting, Vector, groups};
use crate::analysis::poly::Poly;
use crate::ir::fold::mask;
use crate::mutants::{legal, waived};
use crate::nest::depend::{Order, Scope, independent, never_alias, nothing_pinned, sites};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{FAR, Kind, NodeId, Nodes, Op};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, accesses, assigned, edit_bodies, walk};
use crate::nest::prove::{self, Proof, Space, Trust, claim};
use crate::nest::tidy::{forward_variables, prune};
use bits::Bitmap;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I16, I16X8, I32, I64};
use cranelift_codegen::ir::{Opcode, StackSlot, Type};

/// Stand-ins lie `2^SPACING` bytes apart, in a stack slot that no function has.
const SPACING: u32 = 48;
const STAND_IN_SLOT: u32 = u32::MAX - 1;
/// A bitmap that is written has three: whether the bit is stored, and what it becomes if it was
/// clear and if it was set.
const STAND_INS: usize = 3;

/// A bitmap, and whether the loop writes it.
type Used = (Bitmap, bool);

/// The vector form of the whole groups of an innermost loop that has bitmaps.
pub(super) fn vectorize(nodes: &mut Nodes, setting: Setting, lp: &Loop) -> Option<Vector> {
    let (all, mut bitmaps) = (accesses(&lp.body), Vec::<Used>::new());
    for &(access, writes) in all.iter().filter(|access| access.0.base.is_some()) {
        match bitmaps.iter_mut().find(|used| used.0.access.same_cell(access)) {
            Some(used) if used.0.access.flags == access.flags => used.1 |= writes,
            Some(_) => return None,
            None => bitmaps.extend(Bitmap::of(nodes, lp, access).map(|bitmap| (bitmap, writes))),
        }
    }
    (!bitmaps.is_empty() && lp.is_innermost() && nothing_pinned(&lp.body).is_ok()).then_some(())?;
    let standing = lp.with_body(with_stand_ins(nodes, lp, &bitmaps)?);
    let assumed = assumptions(nodes, setting.scope, &standing, &bitmaps)?;
    let setting = Setting { has_scalar_form: false, ..setting };
    let (mut vector, None) = groups(nodes, setting, &standing).ok()? else { return None };
    vector.main.body = without_stand_ins(nodes, lp.counter, &vector.main.body, &bitmaps)?;
    let main = vector.statements.iter_mut().find(|stmt| stmt.as_loop().is_some())?;
    *main = Stmt::Loop(vector.main.clone());
    vector.assumptions.add(assumed);
    Some(vector)
}

fn stand_in(lp: &Loop, bitmap: &Bitmap, number: usize) -> Access {
    let offset = &(&lp.counter.poly() * 2) + ((number as i64 + 1) << SPACING);
    let slot = Some(StackSlot::from_u32(STAND_IN_SLOT));
    Access { base: None, offset, ty: I16, slot, ..bitmap.access.clone() }
}

/// The number of the stand-in that `access` is to, and the iteration of its first element.
fn element(access: &Access) -> Option<(usize, Poly)> {
    access.slot.filter(|slot| slot.as_u32() == STAND_IN_SLOT)?;
    let number = access.offset.constant_term() >> SPACING;
    Some((number as usize - 1, (&access.offset + -(number << SPACING)).divided(2)?))
}

fn used_by(nodes: &Nodes, body: &[Stmt]) -> NodeSet {
    let mut used = NodeSet::default();
    walk(body, &mut |stmt| stmt.uses().into_iter().for_each(|node| nodes.reach(node, &mut used)));
    used
}

/// The most stores to `cell` that one run of `body` makes.
fn most_stores(body: &[Stmt], cell: &Access) -> usize {
    let of = |stmt: &Stmt| match stmt {
        Stmt::Store(_, access) => usize::from(access.same_cell(cell)),
        _ => stmt.bodies().map(|arm| most_stores(arm, cell)).max().unwrap_or(0),
    };
    body.iter().map(of).sum()
}

fn with_stand_ins(nodes: &mut Nodes, lp: &Loop, bitmaps: &[Used]) -> Option<Vec<Stmt>> {
    let (mut body, mut all_words, mut rewrite) = (lp.body.clone(), Vec::new(), Rewrite::default());
    let mut masked = Rewrite::default();
    for node in used_by(nodes, &body).iter() {
        masked.nodes.extend(bits::with_mask_inside(nodes, node).map(|same| (node, same)));
    }
    edit_bodies(&mut body, &mut |body| {
        body.iter_mut().for_each(|stmt| masked.shallow(nodes, stmt))
    });
    let used: Vec<NodeId> = used_by(nodes, &body).iter().collect();
    for (number, (bitmap, writes)) in bitmaps.iter().enumerate() {
        let is_ours = |stmt: &Stmt| stmt.access().is_some_and(|it| it.same_cell(&bitmap.access));
        let mut words = Vec::new();
        walk(&body, &mut |stmt| words.extend(stmt.def().filter(|_| is_ours(stmt))));
        let array = |part| stand_in(lp, bitmap, STAND_INS * number + part);
        if *writes {
            legal("bitmap-one-store", most_stores(&body, &bitmap.access) == 1).then_some(())?;
            let vars = [(); STAND_INS].map(|()| nodes.vars.push(I16));
            replace_stores(nodes, &mut body, bitmap, &words, vars)?;
            let starts = vars.into_iter().zip([0, 0, -1]);
            body.splice(..0, starts.map(|(var, start)| Stmt::Set(var, nodes.int(I16, start))));
            for (part, var) in vars.into_iter().enumerate() {
                let value = nodes.get(var, &mut body);
                body.push(Stmt::Store(value, array(part)));
            }
        } else {
            let at = body.iter().position(is_ours)?;
            let (element, zero) = (nodes.def(I16), nodes.zero(I16));
            body.insert(at, Stmt::Load(element, array(0)));
            let is_set = nodes.icmp(IntCC::SignedLessThan, element, zero);
            for (&node, &word) in used.iter().flat_map(|node| words.iter().map(move |w| (node, w)))
            {
                let Some(if_set) = bitmap.tests(nodes, node, word) else { continue };
                let (truth, ty) = (if if_set { is_set } else { nodes.not(is_set) }, nodes[node].ty);
                let value = if ty == I8 { truth } else { nodes.unary(Opcode::Uextend, ty, truth) };
                rewrite.nodes.insert(node, value);
            }
            // The stand-in is read where the iteration is sure to read the word, and before any test.
            let mut earlier = body[..at].iter();
            (!earlier.any(|stmt| stmt.any(&is_ours))).then_some(())?;
        }
        edit_bodies(&mut body, &mut |body| body.retain(|stmt| !is_ours(stmt)));
        all_words.append(&mut words);
    }
    edit_bodies(&mut body, &mut |body| {
        body.iter_mut().for_each(|stmt| rewrite.shallow(nodes, stmt))
    });
    let used = used_by(nodes, &body);
    all_words.iter().all(|&word| !used.contains(word)).then_some(())?;
    forward_variables(nodes, &mut body);
    prune(nodes, &mut body, &assigned(&lp.body));
    Some(body)
}

/// Has each store to the bitmap set the three `vars` for its stand-ins instead.
fn replace_stores(
    nodes: &mut Nodes,
    body: &mut Vec<Stmt>,
    bitmap: &Bitmap,
    words: &[NodeId],
    vars: [Var; STAND_INS],
) -> Option<()> {
    let (stored, ones, zero) = (nodes.int(I8, 1), nodes.int(I16, -1), nodes.zero(I16));
    for mut stmt in std::mem::take(body) {
        if let Stmt::Store(value, access) = &stmt
            && access.same_cell(&bitmap.access)
        {
            let [if_clear, if_set] = bitmap.written(nodes, *value, words)?;
            let values = [stored, if_clear, if_set].map(|cond| nodes.select(cond, ones, zero));
            body.extend(vars.into_iter().zip(values).map(|(var, value)| Stmt::Set(var, value)));
            continue;
        }
        stmt.bodies_mut().try_for_each(|arm| replace_stores(nodes, arm, bitmap, words, vars))?;
        body.push(stmt);
    }
    Some(())
}

/// That no index wraps, that each written bitmap starts at a whole byte, and that nothing else in
/// `lp` meets a bitmap.
fn assumptions(nodes: &mut Nodes, scope: &Scope, lp: &Loop, bitmaps: &[Used]) -> Proof {
    let (inside, mut assumed) = (scope.inside(lp).space, Assumptions::default());
    let others = sites(nodes, &lp.body, &inside).into_iter();
    let others = others.filter(|site| element(&site.access).is_none());
    let mut others: Vec<(Access, Space, bool)> =
        others.map(|site| (site.access, site.space, site.writes)).collect();
    let same: Vec<_> = scope.space.loops.iter().map(|outer| (outer.0, Order::Same)).collect();
    for (Bitmap { access, index, index_type, .. }, writes) in bitmaps {
        let most = (mask(index_type.bits()) >> 1).min(FAR as u64) as i64;
        for side in [index.clone(), &-index + most] {
            let proof = claim(nodes, &side, &inside, Trust::Possible);
            assumed.add(prove::legal("bitmap-index-fits", proof)?);
        }
        let (start, bits) = (index.without(lp.counter.symbol()), access.ty.bits().into());
        if *writes && start.divided(8).is_none() && !waived("bitmap-whole-bytes") {
            let place = nodes.combine(Opcode::Band, &start, &Poly::constant(7));
            assumed.add(claim(nodes, &-&place, &scope.space, Trust::Possible)?);
        }
        let first = nodes.quotient(&start, bits);
        let end = nodes.quotient(&(&(&start + &lp.count) + (bits - 1)), bits);
        let (word, mut space) = (nodes.counter(), scope.space.clone());
        space.loops.push((word, &end - &first));
        let offset = access.offset.plus_scaled(&(&first + &word.poly()), access.bytes());
        let whole = Access { base: None, offset, ..access.clone() };
        for (other, own, stores) in &others {
            if (*writes || *stores) && !never_alias(&whole, other) {
                let apart = independent(nodes, [(&whole, &space), (other, own)], &same);
                assumed.add(prove::legal("bitmap-apart", apart)?);
            }
        }
        others.push((whole, space, *writes));
    }
    Some(assumed)
}

/// The vector `body` with its stand-ins turned back into bitmaps.
fn without_stand_ins(
    nodes: &mut Nodes,
    counter: NodeId,
    body: &[Stmt],
    bitmaps: &[Used],
) -> Option<Vec<Stmt>> {
    let (mut out, mut rewrite) = (Vec::new(), Rewrite::default());
    // For each eight bits that are written: the bitmap, the first iteration, and the stand-ins' bits.
    let mut written = Vec::<(usize, Poly, [Option<NodeId>; STAND_INS])>::new();
    for stmt in body {
        let Some((number, first)) = stmt.access().and_then(element) else {
            (!stmt.any(&|inner| inner.access().and_then(element).is_some())).then_some(())?;
            let mut copy = vec![stmt.clone()];
            edit_bodies(&mut copy, &mut |body| {
                body.iter_mut().for_each(|stmt| rewrite.shallow(nodes, stmt))
            });
            out.append(&mut copy);
            continue;
        };
        (stmt.access()?.ty == I16X8).then_some(())?;
        let (which, part) = (number / STAND_INS, number % STAND_INS);
        if let Stmt::Store(lanes, _) = *stmt {
            let known = written.iter().position(|group| (group.0, &group.1) == (which, &first));
            let at = known.unwrap_or_else(|| {
                written.push((which, first, [None; STAND_INS]));
                written.len() - 1
            });
            let lanes = rewrite.node(nodes, lanes);
            written[at].2[part] = Some(high_bits(nodes, lanes));
        } else {
            let lanes = read(nodes, counter, &bitmaps[which].0, &first, &mut out);
            rewrite.nodes.insert(stmt.def()?, lanes);
        }
    }
    for (which, first, [stored, if_clear, if_set]) in written {
        write(nodes, counter, &bitmaps[which].0, &first, [stored?, if_clear?, if_set?], &mut out);
    }
    Some(out)
}

/// The access of an iteration, and the number of its bit.
fn in_iteration(nodes: &mut Nodes, counter: NodeId, bitmap: &Bitmap, at: Poly) -> (Access, Poly) {
    let (mut rewrite, mut access) = (Rewrite::counter(nodes, counter, at), bitmap.access.clone());
    rewrite.access(nodes, &mut access);
    (access, rewrite.poly(nodes, &bitmap.index))
}

/// Shifts by `by` modulo the width, which is often zero.
fn shift(nodes: &mut Nodes, opcode: Opcode, word: NodeId, by: &Poly) -> NodeId {
    let by = nodes.affine(I64, by.clone().wrapped(nodes[word].ty.bits().ilog2()));
    nodes.binary(opcode, word, by)
}

fn convert(nodes: &mut Nodes, node: NodeId, ty: Type) -> NodeId {
    match nodes[node].ty.bits() < ty.bits() {
        true => nodes.unary(Opcode::Uextend, ty, node),
        false => nodes.resize(node, ty),
    }
}

/// Eight lanes whose signs are the bits of the iterations from `first`.
fn read(
    nodes: &mut Nodes,
    counter: NodeId,
    bitmap: &Bitmap,
    first: &Poly,
    out: &mut Vec<Stmt>,
) -> NodeId {
    let (access, index) = in_iteration(nodes, counter, bitmap, first.clone());
    let word = nodes.def(access.ty);
    out.push(Stmt::Load(word, access));
    let mut bits = shift(nodes, Opcode::Ushr, word, &index);
    if !legal("bitmap-straddles", index.divided(8).is_some()) {
        // If the last lane's word is the same one, its bits land above these eight or on themselves.
        let (access, _) = in_iteration(nodes, counter, bitmap, first + 7);
        let next = nodes.def(access.ty);
        out.push(Stmt::Load(next, access));
        let rest = shift(nodes, Opcode::Ishl, next, &-&index);
        bits = nodes.binary(Opcode::Bor, bits, rest);
    }
    let bits = convert(nodes, bits, I16);
    let factors = (0..8).map(|lane| (0x8000 >> lane) << (16 * lane)).sum();
    let lanes = [
        nodes.raw(Op::Plain(Opcode::Splat), I16X8, &[bits]),
        nodes.raw(Op::Bits(factors), I16X8, &[]),
    ];
    nodes.raw(Op::Plain(Opcode::Imul), I16X8, &lanes)
}

/// The signs of eight lanes.
fn high_bits(nodes: &mut Nodes, lanes: NodeId) -> NodeId {
    match nodes[lanes].kind {
        Kind::Apply(Op::Bits(0), _) => nodes.zero(I32),
        Kind::Apply(Op::Bits(u128::MAX), _) => nodes.int(I32, 0xff),
        _ => nodes.raw(Op::Plain(Opcode::VhighBits), I32, &[lanes]),
    }
}

/// Updates the eight bits of the iterations from `first`, which lie in one word.
fn write(
    nodes: &mut Nodes,
    counter: NodeId,
    bitmap: &Bitmap,
    first: &Poly,
    [stored, if_clear, if_set]: [NodeId; STAND_INS],
    out: &mut Vec<Stmt>,
) {
    let (access, index) = in_iteration(nodes, counter, bitmap, first.clone());
    let (ty, mut update) = (access.ty, Vec::new());
    let index = if ty == I8 { Poly::default() } else { index };
    let flips = convert(nodes, if_clear, ty);
    let mut new = shift(nodes, Opcode::Ishl, flips, &index);
    if if_clear != if_set || ty != I8 {
        let (old, byte) = (nodes.def(ty), nodes.int(I32, 0xff));
        update.push(Stmt::Load(old, access.clone()));
        let depends = nodes.binary(Opcode::Bxor, if_clear, if_set);
        let cleared = nodes.binary(Opcode::Bxor, depends, byte);
        let cleared = convert(nodes, cleared, ty);
        let cleared = shift(nodes, Opcode::Ishl, cleared, &index);
        let kept = nodes.unary(Opcode::Bnot, ty, cleared);
        let kept = nodes.binary(Opcode::Band, old, kept);
        new = nodes.binary(Opcode::Bxor, kept, new);
    }
    update.push(Stmt::Store(new, access));
    match nodes.constant(stored) == Some(0xff) || waived("bitmap-invents-store") {
        true => out.append(&mut update),
        false => out.push(Stmt::If(nodes.truth(stored), update, Vec::new())),
    }
}
