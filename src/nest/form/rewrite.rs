//! Substitution in expressions and statements: the nest tier's way of copying.

use super::nodes::{Kind, NodeId, Nodes};
use super::tree::{Access, Loop, Stmt, Var};
use crate::analysis::poly::Poly;
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::types::I64;
use rustc_hash::FxHashMap;

/// A substitution of nodes for counters and results, and of variables for variables.
#[derive(Clone, Default)]
pub struct Rewrite {
    /// What was substituted, and what has been derived from that.
    pub nodes: FxHashMap<NodeId, NodeId>,
    pub vars: FxHashMap<Var, Var>,
}

impl Rewrite {
    /// Substitutes `value` for `counter`.
    pub fn counter(nodes: &mut Nodes, counter: NodeId, value: Poly) -> Self {
        let mut rewrite = Rewrite::default();
        rewrite.nodes.insert(counter, nodes.affine(I64, value));
        rewrite
    }

    pub fn node(&mut self, nodes: &mut Nodes, id: NodeId) -> NodeId {
        if nodes[id].fixed || self.nodes.is_empty() {
            return id;
        }
        if let Some(&known) = self.nodes.get(&id) {
            return known;
        }
        let ty = nodes[id].ty;
        let new = match nodes[id].kind.clone() {
            Kind::Affine(poly) => {
                let poly = self.poly(nodes, &poly);
                nodes.affine(ty, poly)
            }
            Kind::Apply(op, old) => {
                let mut args = old.clone();
                args.iter_mut().for_each(|arg| *arg = self.node(nodes, *arg));
                if args == old { id } else { nodes.apply(op, ty, &args) }
            }
            _ => return id,
        };
        self.nodes.insert(id, new);
        new
    }

    pub fn poly(&mut self, nodes: &mut Nodes, poly: &Poly) -> Poly {
        if poly.symbols().all(|symbol| self.node(nodes, NodeId::of(symbol)).symbol() == symbol) {
            return poly.clone();
        }
        let expanded = poly.substituted(|symbol| {
            let new = self.node(nodes, NodeId::of(symbol));
            Some(nodes.symbol(new))
        });
        // Too large to multiply out: each replacement becomes a symbol of its own.
        let opaque =
            || poly.substituted(|symbol| Some(self.node(nodes, NodeId::of(symbol)).poly()));
        expanded.or_else(opaque).expect("renaming symbols keeps a polynomial's size")
    }

    pub fn access(&mut self, nodes: &mut Nodes, access: &mut Access) {
        access.base = access.base.map(|base| self.node(nodes, base));
        access.offset = self.poly(nodes, &access.offset);
    }

    /// Applies the substitution to one statement, but not to those inside it.
    pub fn shallow(&mut self, nodes: &mut Nodes, stmt: &mut Stmt) {
        if let Stmt::Get(_, var) | Stmt::Set(var, _) | Stmt::Reduce(var, ..) = stmt {
            *var = self.vars.get(var).copied().unwrap_or(*var);
        }
        if let Stmt::Load(_, access) | Stmt::Store(_, access) = stmt {
            self.access(nodes, access);
        }
        if let Stmt::Exit(_, _, args) = stmt {
            args.iter_mut().for_each(|arg| *arg = self.node(nodes, *arg));
        }
        match stmt {
            Stmt::Store(value, _)
            | Stmt::Set(_, value)
            | Stmt::Reduce(_, _, value)
            | Stmt::Trap(value, ..)
            | Stmt::Exit(value, ..)
            | Stmt::If(value, ..) => *value = self.node(nodes, *value),
            Stmt::Checked(_, _, args) | Stmt::Pure(_, _, args) | Stmt::Call(_, args) => {
                args.iter_mut().for_each(|arg| *arg = self.node(nodes, *arg));
            }
            Stmt::Loop(inner) => inner.count = self.poly(nodes, &inner.count),
            Stmt::Load(..) | Stmt::Get(..) | Stmt::Break => {}
        }
    }

    /// A copy of `stmt` under the substitution, with fresh results.
    pub fn copy(&mut self, nodes: &mut Nodes, stmt: &Stmt) -> Stmt {
        let mut copy = match stmt {
            Stmt::If(cond, then, otherwise) => {
                Stmt::If(*cond, self.copy_all(nodes, then), self.copy_all(nodes, otherwise))
            }
            Stmt::Loop(inner) => Stmt::Loop(inner.with_body(self.copy_all(nodes, &inner.body))),
            _ => stmt.clone(),
        };
        self.shallow(nodes, &mut copy);
        if let Stmt::Load(def, _)
        | Stmt::Get(def, _)
        | Stmt::Checked(def, ..)
        | Stmt::Pure(def, ..) = &mut copy
        {
            let fresh = nodes.def(nodes[*def].ty);
            self.nodes.insert(*def, fresh);
            *def = fresh;
        }
        copy
    }

    pub fn copy_all(&mut self, nodes: &mut Nodes, body: &[Stmt]) -> Vec<Stmt> {
        body.iter().map(|stmt| self.copy(nodes, stmt)).collect()
    }
}

impl Loop {
    /// A new loop that runs `count` of this one's iterations, from iteration `start`.
    pub fn part(&self, nodes: &mut Nodes, start: &Poly, count: Poly, trips: f32) -> Loop {
        let counter = nodes.counter();
        let body = Rewrite::counter(nodes, self.counter, start + &counter.poly())
            .copy_all(nodes, &self.body);
        let trips = count.as_constant().map_or(trips, |count| count as f32);
        Loop { counter, count, nonempty: false, body, trips, ..*self }
    }

    /// A loop like this one around a copy of `part`, with another counter.
    pub fn around(&self, nodes: &mut Nodes, counter: NodeId, part: &[Stmt]) -> Loop {
        let body = Rewrite::counter(nodes, self.counter, counter.poly()).copy_all(nodes, part);
        Loop { counter, ..self.with_body(body) }
    }

    /// An empty loop, with the same counter, over this one's whole groups of `factor` iterations.
    /// `factor` is a power of two.
    pub fn groups(&self, nodes: &mut Nodes, factor: i64) -> Loop {
        let count = nodes.quotient(&self.count, factor);
        let (trips, scale) = (self.trips / factor as f32, self.scale / factor as f32);
        Loop { count, nonempty: false, body: Vec::new(), trips, scale, ..*self }
    }

    /// A loop for the iterations that those groups leave over, if there can be any.
    pub fn remainder(&self, nodes: &mut Nodes, factor: i64) -> Option<Loop> {
        let done = &nodes.quotient(&self.count, factor) * factor;
        let mut left = &self.count - &done;
        if left.as_constant().is_none() {
            left = nodes.combine(Opcode::Band, &self.count, &Poly::constant(factor - 1));
        }
        let trips = self.trips.min((factor - 1) as f32 / 2.0);
        (!left.is_zero())
            .then(|| Loop { is_remainder: true, ..self.part(nodes, &done, left, trips) })
    }
}
