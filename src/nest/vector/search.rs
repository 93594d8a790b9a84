//! Loops with an early exit: searches, comparisons, lengths, and checks on data.
//!
//! The vector loop only skips the groups of iterations in which nothing would leave. At the first
//! group that might, it stops before any store or update, and the scalar loop takes over and leaves
//! exactly as the original does. If the loop only reads, it takes over at the lane that leaves.
//!
//! Its loads run ahead of the exits, so they must not fault. Either they are inside an extent, or
//! the vector loop stays within the pages that the last scalar iteration touched, and the scalar
//! loop crosses to the next page.

use super::Vector;
use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::Nest;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, any, assigned};
use crate::nest::tidy::forward::Through;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;

reasons! {
    STORE_BEFORE_EXIT "store-before-exit" "the loop stores before it tests whether to leave";
    READ_AHEAD "cannot-read-ahead" "reading ahead of the exit might touch a page that the loop would not",
        hint "state the array's `extent`";
}

/// No target protects memory in smaller units.
const PAGE: i64 = 4096;
/// They are joined in one expression, whose depth must be bounded.
const MAX_TESTS: usize = 32;

pub struct Search {
    /// The number of iterations that the vector loop skipped.
    pub done: Var,
    /// The loads that run ahead outside any extent.
    paged: Vec<Access>,
}

impl Nest<'_> {
    /// Turns the flattened `body` into one that breaks where it would leave. `pinned` is the reason
    /// to give if more than exits pin it.
    pub(super) fn make_search(
        &mut self,
        lp: &Loop,
        body: &mut Vec<Stmt>,
        pinned: Note,
    ) -> Result<Search, Note> {
        let tests = |stmt: &Stmt| matches!(stmt, Stmt::Exit(..) | Stmt::Trap(..));
        let last = body.iter().rposition(tests).ok_or(pinned)?;
        let (head, tail) = body.split_at(last + 1);
        if any(tail, |stmt| stmt.may_leave())
            || head.iter().filter(|&s| tests(s)).count() > MAX_TESTS
        {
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
                    leaves = Some(
                        leaves.map_or(cond, |so_far| self.nodes.binary(Opcode::Bor, so_far, cond)),
                    );
                }
                Stmt::Load(_, ref access) => {
                    let stride = access.stride(lp.counter).as_constant();
                    let forward = access.base.is_none()
                        && stride.is_some_and(|stride| stride == 0 || stride == access.bytes());
                    if !access.in_extent
                        && !legal("search-reads-forward", forward && always(access))
                    {
                        return Err(READ_AHEAD.at(access.inst));
                    }
                    paged.extend((!access.in_extent).then(|| access.clone()));
                    reads.push(stmt.clone());
                }
                Stmt::Get(_, var)
                    if !updates.iter().any(|update: &Stmt| update.var() == Some(var)) =>
                {
                    reads.push(stmt.clone())
                }
                Stmt::Set(..) | Stmt::Reduce(..) => updates.push(stmt.clone()),
                Stmt::Store(..) if waived("search-store-before-exit") => reads.push(stmt.clone()),
                Stmt::Store(_, ref access) => return Err(STORE_BEFORE_EXIT.at(access.inst)),
                _ => return Err(pinned),
            }
        }
        let (done, zero) = (self.vars.push(I64), self.nodes.zero(I64));
        reads.push(Stmt::If(
            leaves.ok_or(pinned)?,
            vec![Stmt::Set(done, zero), Stmt::Break],
            Vec::new(),
        ));
        *body = [reads, updates, tail.to_vec()].concat();
        let kept = assigned(body);
        self.forward(body, Through::Variables);
        self.find_reductions(body, &kept);
        Ok(Search { done, paged })
    }

    /// Runs the vector loop over the whole groups in `length` iterations from `start`, and returns
    /// the iteration that it stopped at.
    fn skip(
        &mut self,
        vector: &Vector,
        done: Var,
        start: &Poly,
        length: &Poly,
        out: &mut Vec<Stmt>,
    ) -> Poly {
        let lanes = i64::from(vector.lanes);
        let count = self.nodes.quotient(length, lanes);
        out.push(Stmt::Set(done, self.nodes.affine(I64, &count * lanes)));
        out.extend(
            vector
                .before
                .iter()
                .cloned()
                .chain([Stmt::Loop(Loop { count, ..vector.main.clone() })])
                .chain(vector.after.iter().cloned()),
        );
        start + &self.get(done, out).poly()
    }

    pub(super) fn assemble_search(&mut self, scalar: &Loop, vector: Vector) -> Vec<Stmt> {
        let (lanes, mut out) = (i64::from(vector.lanes), Vec::new());
        let search = vector.search.as_ref().expect("it is a search");
        if search.paged.is_empty() {
            let stopped =
                self.skip(&vector, search.done, &Poly::default(), &scalar.count, &mut out);
            out.push(Stmt::Loop(scalar.part(
                &mut self.nodes,
                &stopped,
                &scalar.count - &stopped,
                lanes as f32,
            )));
            return out;
        }
        let (next, mut round) = (self.vars.push(I64), Vec::new());
        let start = self.get(next, &mut round).poly();
        // Its test for being empty confines a round that a mispredicted branch starts.
        let steps =
            self.nodes.combine(Opcode::Smin, &(&scalar.count - &start), &Poly::constant(lanes));
        round.push(Stmt::Loop(scalar.part(&mut self.nodes, &start, steps.clone(), lanes as f32)));
        let start = self.nodes.combine(Opcode::Iadd, &start, &steps);
        let mut length = &scalar.count - &start;
        for access in search.paged.iter().filter(|access| {
            access.offset.mentions(scalar.counter.symbol()) && !waived("search-stays-in-page")
        }) {
            // The next element follows the last byte that was read, in that byte's page or at its end.
            let address = Rewrite::counter(&mut self.nodes, scalar.counter, start.clone())
                .poly(&mut self.nodes, &access.offset);
            let room = self.nodes.combine(Opcode::Band, &-&address, &Poly::constant(PAGE - 1));
            let room = self.nodes.quotient(&room, access.bytes());
            length = self.nodes.combine(Opcode::Umin, &length, &room);
        }
        let moved = scalar.part(&mut self.nodes, &start, length.clone(), scalar.trips);
        let stopped = match self.vectorize(&Loop { trips: scalar.trips, ..moved }) {
            Ok(shifted @ Vector { search: Some(Search { done, .. }), .. })
                if shifted.lanes == vector.lanes =>
            {
                self.skip(&shifted, done, &start, &length, &mut round)
            }
            _ => start,
        };
        let finished = self.nodes.compare(IntCC::SignedGreaterThanOrEqual, &stopped, &scalar.count);
        round.extend([
            Stmt::If(finished, vec![Stmt::Break], Vec::new()),
            Stmt::Set(next, self.nodes.affine(I64, stopped)),
        ]);
        out.push(Stmt::Set(next, self.nodes.zero(I64)));
        out.push(Stmt::Loop(Loop { counter: self.nodes.counter(), ..scalar.with_body(round) }));
        out
    }
}
