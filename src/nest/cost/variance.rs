//! Which counters each value varies with, and so how many copies of it a jammed body has.

use crate::nest::form::nodes::{Kind, NodeId, Nodes};
use crate::nest::form::tree::{Access, Loop, Stmt, Var, assigned};
use rustc_hash::FxHashMap;

/// A set of counters.
pub type Mask = u64;

/// Which counters each node varies with.
#[derive(Default)]
pub struct Variance {
    counters: Vec<NodeId>,
    known: FxHashMap<NodeId, Mask>,
    pub vars: FxHashMap<Var, Mask>,
}

impl Variance {
    pub fn bit(&mut self, counter: NodeId) -> Mask {
        let index = self.counters.iter().position(|&known| known == counter).unwrap_or_else(|| {
            self.counters.push(counter);
            self.counters.len() - 1
        });
        1 << (index % 64)
    }

    pub fn of(&mut self, nodes: &Nodes, node: NodeId) -> Mask {
        if nodes[node].fixed {
            return 0;
        }
        self.known.get(&node).copied().unwrap_or_else(|| {
            let mask = match nodes[node].kind {
                Kind::Counter(_) => self.bit(node),
                _ => nodes
                    .operands(node)
                    .into_iter()
                    .fold(0, |mask, operand| mask | self.of(nodes, operand)),
            };
            self.known.insert(node, mask);
            mask
        })
    }

    pub fn of_access(&mut self, nodes: &Nodes, access: &Access) -> Mask {
        access
            .offset
            .symbols()
            .map(NodeId::of)
            .chain(access.base)
            .fold(0, |mask, node| mask | self.of(nodes, node))
    }

    /// Learns the results of the statements in `lp`, inside the loops with the counters `around`.
    pub fn learn(&mut self, nodes: &Nodes, lp: &Loop, around: &[NodeId]) {
        let mask =
            around.iter().chain([&lp.counter]).fold(0, |mask, &counter| mask | self.bit(counter));
        assigned(&lp.body).into_iter().for_each(|var| _ = self.vars.insert(var, mask));
        self.learn_body(nodes, &lp.body, &[around, &[lp.counter]].concat());
    }

    pub fn learn_body(&mut self, nodes: &Nodes, body: &[Stmt], around: &[NodeId]) {
        for stmt in body {
            let mask = match stmt {
                Stmt::Load(_, access) => self.of_access(nodes, access),
                Stmt::Get(_, var) => self.vars.get(var).copied().unwrap_or(0),
                Stmt::Loop(inner) => {
                    self.learn(nodes, inner, around);
                    continue;
                }
                _ => {
                    stmt.bodies().for_each(|arm| self.learn_body(nodes, arm, around));
                    stmt.uses().into_iter().fold(0, |mask, node| mask | self.of(nodes, node))
                }
            };
            self.known.extend(stmt.def().map(|def| (def, mask)));
        }
    }
}
