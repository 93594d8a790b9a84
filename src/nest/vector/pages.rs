//! Runs a loop with masked accesses one page at a time.
//!
//! ```text
//! repeat { vectors, until some masked array reaches the end of its page;  one group as scalars }
//! ```
//!
//! No vector then lies in two pages, so none needs a test for that, or code for single lanes. The
//! scalar iterations that cross to the next page also serve as the remainder.

use super::PAGE;
use crate::analysis::poly::Poly;
use crate::mutants::waived;
use crate::nest::form::nodes::Nodes;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, walk};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;

/// The cycles to find the length of a round, and to finish it.
pub const ROUND_CYCLES: f32 = 8.0;

/// The iterations that one run of the vector loop may take.
pub struct Round {
    /// The accesses that stay in one page throughout.
    pub accesses: Vec<Access>,
    pub start: Poly,
    pub length: Poly,
    /// Holds `start`, and the statement that reads it.
    next: Var,
    read: Vec<Stmt>,
}

impl Round {
    /// The round for `lp`, if its flat `body` has a masked access that touches the lanes that are clear.
    pub fn new(nodes: &mut Nodes, lp: &Loop, body: &[Stmt]) -> Option<Round> {
        let mut accesses = Vec::<Access>::new();
        walk(body, &mut |stmt| {
            if let Stmt::If(cond, then, _) = stmt
                && !lp.is_invariant(nodes, *cond)
                && let Some(first @ (Stmt::Load(_, access) | Stmt::Store(_, access))) = then.first()
                && (access.in_extent || first.def().is_some())
                && access
                    .stride(lp.counter)
                    .as_constant()
                    .is_some_and(|by| by.unsigned_abs() == access.bytes() as u64)
            {
                accesses.push(access.clone());
            }
        });
        (!accesses.is_empty()).then_some(())?;
        let (next, mut read) = (nodes.vars.push(I64), Vec::new());
        let start = nodes.get(next, &mut read).poly();
        let (mut length, mut rooms) = (&lp.count - &start, Vec::new());
        for access in accesses.iter().filter(|_| !waived("round-stays-in-page")) {
            let address =
                Rewrite::counter(nodes, lp.counter, start.clone()).poly(nodes, &access.offset);
            // Counted from the byte that it starts with, toward the end of the page that it heads for.
            let ahead = match access.stride(lp.counter).constant_term() > 0 {
                true => &-&address + -1,
                false => &address + (access.bytes() - 1),
            };
            let beyond = nodes.combine(Opcode::Band, &ahead, &Poly::constant(PAGE - 1));
            let room = nodes.quotient(&(&beyond + 1), access.bytes());
            if !rooms.contains(&room) {
                length = nodes.combine(Opcode::Umin, &length, &room);
                rooms.push(room);
            }
        }
        Some(Round { accesses, start, length, next, read })
    }

    /// All the rounds of `lp`. Each starts with `vector`, which runs whole groups of `lanes`.
    pub fn repeated(
        self,
        nodes: &mut Nodes,
        lp: &Loop,
        lanes: i64,
        vector: Vec<Stmt>,
    ) -> Vec<Stmt> {
        let stopped = self.start.plus_scaled(&nodes.quotient(&self.length, lanes), lanes);
        let steps = nodes.combine(Opcode::Smin, &(&lp.count - &stopped), &Poly::constant(lanes));
        let scalar = lp.part(nodes, &stopped, steps.clone(), lanes as f32);
        let done = &stopped + &steps;
        let finished = nodes.compare(IntCC::SignedGreaterThanOrEqual, &done, &lp.count);
        let end = vec![
            Stmt::Loop(Loop { is_remainder: true, ..scalar }),
            Stmt::If(finished, vec![Stmt::Break], Vec::new()),
            Stmt::Set(self.next, nodes.affine(I64, done)),
        ];
        let rounds =
            Loop { counter: nodes.counter(), ..lp.with_body([self.read, vector, end].concat()) };
        vec![Stmt::Set(self.next, nodes.zero(I64)), Stmt::Loop(rounds)]
    }
}
