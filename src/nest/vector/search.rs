//! Loops with an early exit: searches, comparisons, lengths, and checks on data.
//!
//! The vector loop only skips the groups of iterations in which nothing would leave. At the first
//! group that might, it stops before any store or update, and the scalar loop takes over and leaves
//! exactly as the original does. If the loop only reads, it takes over at the lane that leaves.
//!
//! Its loads run ahead of the exits, so they must not fault. Either they are inside an extent, or
//! the vector loop stays within the pages that the last scalar iteration touched, and the scalar
//! loop crosses to the next page.

use super::{PAGE, Setting, Vector, groups};
use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::depend::Scope;
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::Nodes;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, any, assigned};
use crate::nest::prove;
use crate::nest::tidy::{find_reductions, forward_variables};
use crate::report::{Note, reasons};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Inst, Opcode};

reasons! {
    STORE_BEFORE_EXIT "store-before-exit" "the loop stores before it tests whether to leave, and the test may read that store";
    READ_AHEAD "cannot-read-ahead" "reading ahead of the exit might touch a page that the loop would not",
        hint Extents;
}

/// They are joined in one expression, whose depth must be bounded.
const MAX_TESTS: usize = 32;

pub struct Search {
    /// The number of iterations that the vector loop skipped.
    pub done: Var,
    /// The loads that run ahead outside any extent.
    pub paged: Vec<Access>,
    /// The loads through an index that the break keeps in their [windows](super::windows).
    pub tables: Vec<Inst>,
}

impl Search {
    pub fn reads_table(&self, stmt: &Stmt) -> bool {
        matches!(stmt, Stmt::Load(_, load) if load.base.is_some() && self.tables.contains(&load.inst))
    }
}

/// Turns the flattened `body` into one that breaks where it would leave. `pinned` is the reason
/// to give if more than exits pin it. Stores and updates move behind the break.
pub(super) fn break_at_exits(
    nodes: &mut Nodes,
    scope: &Scope,
    lp: &Loop,
    body: &mut Vec<Stmt>,
    assumed: &mut Assumptions,
    pinned: Note,
) -> Result<Search, Note> {
    let tests = |stmt: &Stmt| matches!(stmt, Stmt::Exit(..) | Stmt::Trap(..));
    let last = body.iter().rposition(tests).ok_or(pinned)?;
    let (head, tail) = body.split_at(last + 1);
    if any(tail, |stmt| stmt.may_leave()) || head.iter().filter(|&s| tests(s)).count() > MAX_TESTS {
        return Err(pinned);
    }
    // Flattening may have moved a load out of a branch, and then no iteration need touch it.
    let always = |cell: &Access| {
        lp.body.iter().filter_map(Stmt::access).any(|access| access.same_cell(cell))
    };
    let (mut reads, mut updates, mut paged, mut leaves) =
        (Vec::new(), Vec::new(), Vec::new(), None);
    for stmt in head {
        match *stmt {
            Stmt::Exit(cond, ..) | Stmt::Trap(cond, ..) => {
                leaves =
                    Some(leaves.map_or(cond, |so_far| nodes.binary(Opcode::Bor, so_far, cond)));
            }
            Stmt::Load(_, ref access) => {
                let stride = access.stride(lp.counter).as_constant();
                let forward = access.base.is_none()
                    && stride.is_some_and(|stride| stride == 0 || stride == access.bytes());
                if !access.in_extent && !legal("search-reads-forward", forward && always(access)) {
                    return Err(READ_AHEAD.at(access.inst));
                }
                for store in updates.iter().filter_map(Stmt::access) {
                    let apart = scope.inside(lp).separate(nodes, store, access);
                    assumed.add(
                        prove::legal("search-store-before-exit", apart)
                            .ok_or(STORE_BEFORE_EXIT.at(store.inst))?,
                    );
                }
                paged.extend((!access.in_extent).then(|| access.clone()));
                reads.push(stmt.clone());
            }
            Stmt::Get(_, var) if !updates.iter().any(|update: &Stmt| update.var() == Some(var)) => {
                reads.push(stmt.clone())
            }
            Stmt::Set(..) | Stmt::Reduce(..) => updates.push(stmt.clone()),
            Stmt::Store(..) if !stmt.may_leave() => updates.push(stmt.clone()),
            _ => return Err(pinned),
        }
    }
    let (done, zero) = (nodes.vars.push(I64), nodes.zero(I64));
    reads.push(Stmt::If(
        leaves.ok_or(pinned)?,
        vec![Stmt::Set(done, zero), Stmt::Break],
        Vec::new(),
    ));
    *body = [reads, updates, tail.to_vec()].concat();
    let kept = assigned(body);
    forward_variables(nodes, body);
    find_reductions(nodes, body, &kept);
    Ok(Search { done, paged, tables: Vec::new() })
}

/// Appends the vector loop, and returns the number of iterations that it skips.
fn skip(nodes: &mut Nodes, vector: &Vector, search: &Search, out: &mut Vec<Stmt>) -> Poly {
    let whole = &vector.main.count * vector.lanes.into();
    out.push(Stmt::Set(search.done, nodes.affine(I64, whole)));
    out.extend_from_slice(&vector.statements);
    nodes.get(search.done, out).poly()
}

/// Adds the scalar iterations that find the exit, and that cross from one page to the next.
pub(super) fn finish(
    nodes: &mut Nodes,
    setting: Setting,
    scalar: &Loop,
    vector: &mut Vector,
    search: &Search,
) -> Result<(), Note> {
    let (lanes, mut out) = (i64::from(vector.lanes), Vec::new());
    if search.paged.is_empty() {
        let stopped = skip(nodes, vector, search, &mut out);
        out.push(Stmt::Loop(scalar.part(nodes, &stopped, &scalar.count - &stopped, lanes as f32)));
        vector.statements = out;
        return Ok(());
    }
    let (next, mut round) = (nodes.vars.push(I64), Vec::new());
    let start = nodes.get(next, &mut round).poly();
    // Its test for being empty confines a round that a mispredicted branch starts.
    let steps = nodes.combine(Opcode::Smin, &(&scalar.count - &start), &Poly::constant(lanes));
    round.push(Stmt::Loop(scalar.part(nodes, &start, steps.clone(), lanes as f32)));
    let start = nodes.combine(Opcode::Iadd, &start, &steps);
    let mut length = &scalar.count - &start;
    let moving =
        search.paged.iter().filter(|access| access.offset.mentions(scalar.counter.symbol()));
    for access in moving.filter(|_| !waived("search-stays-in-page")) {
        // The next element follows the last byte that was read, in that byte's page or at its end.
        let address =
            Rewrite::counter(nodes, scalar.counter, start.clone()).poly(nodes, &access.offset);
        let room = nodes.combine(Opcode::Band, &-&address, &Poly::constant(PAGE - 1));
        let room = nodes.quotient(&room, access.bytes());
        length = nodes.combine(Opcode::Umin, &length, &room);
    }
    let in_page = scalar.part(nodes, &start, length, scalar.trips);
    let (in_page, search) = match groups(nodes, setting, &Loop { trips: scalar.trips, ..in_page })?
    {
        (in_page, Some(search)) if in_page.lanes == vector.lanes => (in_page, search),
        _ => return Err(READ_AHEAD.note()),
    };
    let stopped = &start + &skip(nodes, &in_page, &search, &mut round);
    let finished = nodes.compare(IntCC::SignedGreaterThanOrEqual, &stopped, &scalar.count);
    round.push(Stmt::If(finished, vec![Stmt::Break], Vec::new()));
    round.push(Stmt::Set(next, nodes.affine(I64, stopped)));
    let rounds = Loop { counter: nodes.counter(), ..scalar.with_body(round) };
    vector.statements = vec![Stmt::Set(next, nodes.zero(I64)), Stmt::Loop(rounds)];
    vector.assumptions.add(in_page.assumptions);
    Ok(())
}
