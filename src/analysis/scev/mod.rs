//! Scalar evolution: each integer value as a function of the iteration numbers of its loops.
//!
//! The analysis is lazy, and has two levels so that no answer depends on itself or on the order of
//! the questions:
//!
//! 1. A value's *local* expression treats header parameters as unknowns. A loop's recurrences and
//!    exit counts are solved from local expressions, and give the local expressions of its exit
//!    parameters. All of that depends only on what comes earlier in the program.
//! 2. A value's *evolution* substitutes the recurrences into its local expression.
//!
//! Expressions wrap as the program does. Whatever needs true integers goes through [`Prover`].

mod condition;
mod count;
mod describe;
mod expr;
mod lift;
mod linear;
mod prove;
mod rewrite;
mod roots;
mod solve;
#[cfg(test)]
mod tests;
mod values;

pub use condition::{Condition, Test, conditions};
pub use count::BackEdges;
pub use describe::describe;
pub use expr::{Atom, Expr, Exprs, Sign};
pub use prove::Prover;
pub use roots::factorial_parts;

use crate::analysis::flow::{Flow, LoopId};
use crate::ir::edges::Edge;
use crate::ir::fold::is_word;
use crate::mutants::legal;
use cranelift_codegen::ir::{Function, Value};
use expr::MAX_ORDER;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use solve::ExitCount;

type Recurrences = SmallVec<[(Value, Expr); 4]>;

/// The analysis of one region, whose loops are canonical and in LCSSA form.
pub struct Scev<'a> {
    pub exprs: Exprs,
    func: &'a Function,
    flow: &'a Flow,
    /// What is known to hold on entry to the region.
    conditions: &'a [Condition],
    locals: FxHashMap<Value, Expr>,
    recurrences: FxHashMap<LoopId, Recurrences>,
    exit_counts: FxHashMap<Edge, Option<ExitCount>>,
}

impl<'a> Scev<'a> {
    /// Costs nothing until it is asked something.
    pub fn new(func: &'a Function, flow: &'a Flow, conditions: &'a [Condition]) -> Self {
        let (exprs, locals, recurrences, exit_counts) = Default::default();
        Scev { exprs, func, flow, conditions, locals, recurrences, exit_counts }
    }

    /// The evolution of `value` in all the loops around it, if it is an integer of up to 64 bits.
    pub fn evolution(&mut self, value: Value) -> Option<Expr> {
        let local = is_word(self.func.dfg.value_type(value)).then(|| self.local(value))?;
        Some(self.resolve(local))
    }

    /// The evolution of `value` in one loop, in terms of values from before that loop.
    pub fn evolution_in(&mut self, value: Value, id: LoopId) -> Option<Expr> {
        let local = is_word(self.func.dfg.value_type(value)).then(|| self.local(value))?;
        Some(self.resolve_in(local, id))
    }

    /// What `value` is when `edge` leaves the loop that it starts in, in terms of values from
    /// before that loop. Other exits do not matter: if this one is taken, it is at its own count.
    pub fn exit_value(&mut self, edge: Edge, value: Value) -> Option<Expr> {
        let id = self.flow.loop_of(edge.from)?;
        let evolution = self.evolution_in(value, id)?;
        if self.exprs.is_invariant(evolution, id) {
            return Some(evolution);
        }
        let count = self.exact_count(edge)?;
        self.exprs.at_iteration(evolution, id, count.0)
    }

    fn resolve(&mut self, mut expr: Expr) -> Expr {
        let mut scope = self.exprs.scope(expr);
        while let Some(id) = scope {
            expr = self.resolve_in(expr, id);
            scope = self.flow.loops[id].parent;
        }
        expr
    }

    fn resolve_in(&mut self, expr: Expr, id: LoopId) -> Expr {
        if self.exprs.is_invariant(expr, id) {
            return expr;
        }
        if !self.recurrences.contains_key(&id) {
            let solved = self.solve(id);
            self.recurrences.insert(id, solved);
        }
        substitute(&mut self.exprs, expr, id, &self.recurrences[&id])
    }

    /// The recurrences of the header's parameters. Each round may build on the ones before it.
    fn solve(&mut self, id: LoopId) -> Recurrences {
        let (func, flow) = (self.func, self.flow);
        let (entry, back_edge) = (flow.entry(id), flow.back_edge(id));
        let mut open = SmallVec::<[(Value, Value, Expr); 4]>::new();
        for (index, &param) in func.dfg.block_params(flow.loops[id].header).iter().enumerate() {
            if let (Some(start), Some(next)) =
                (entry.value(func, index), back_edge.value(func, index))
                && is_word(func.dfg.value_type(param))
            {
                open.push((param, start, self.local(next)));
            }
        }
        let mut solved = Recurrences::new();
        for _ in 0..MAX_ORDER {
            let before = solved.len();
            open.retain(|&mut (param, start, next)| {
                let next = substitute(&mut self.exprs, next, id, &solved);
                let recurrence = self.solve_param(id, param, start, next);
                solved.extend(recurrence.map(|expr| (param, expr)));
                recurrence.is_none()
            });
            if solved.len() == before {
                break;
            }
        }
        solved
    }

    fn solve_param(&mut self, id: LoopId, param: Value, start: Value, next: Expr) -> Option<Expr> {
        let this = self.local(param);
        let step = self.exprs.sub(next, this);
        if let Some(mut parts) = self.exprs.chain(step, id) {
            parts.insert(0, self.local(start));
            return self.exprs.recurrence(&parts, id);
        }
        // The parameter trails another recurrence, and is one itself if its start fits.
        let mut parts = self.exprs.chain(next, id)?;
        for k in (1..parts.len()).rev() {
            parts[k - 1] = self.exprs.sub(parts[k - 1], parts[k]);
        }
        legal("scev-trailing-start", parts[0] == self.local(start)).then_some(())?;
        self.exprs.recurrence(&parts, id)
    }
}

/// `expr` with the solved parameters of the loop replaced, or as it is if that grows too large.
fn substitute(exprs: &mut Exprs, expr: Expr, id: LoopId, solved: &[(Value, Expr)]) -> Expr {
    if solved.is_empty() {
        return expr;
    }
    let rewritten = exprs.rewrite(expr, id, &|exprs, atom, bits| {
        let found = solved.iter().find(|entry| matches!(atom, Atom::Value(v, ..) if v == entry.0));
        Some(found.map_or_else(|| exprs.of_atom(atom, bits), |entry| entry.1))
    });
    rewritten.unwrap_or(expr)
}
