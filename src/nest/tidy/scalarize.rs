//! Turns a kernel that is already vectorized back into scalar statements, one for each lane.
//!
//! ```text
//! for k { v += widen(a[4k..4k+4]) }  s = v[0] + v[1] + v[2] + v[3]
//!   =>   for k { s0 += a[4k]; s1 += a[4k+1]; s2 += a[4k+2]; s3 += a[4k+3] }  s = s0 + s1 + s2 + s3
//! ```
//!
//! That alone is slower. But once the sums are merged and the loop is re-rolled, the vectorizer can
//! choose its own lanes: sixteen bytes at a step, narrow arithmetic, and shuffles for records.

use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::form::lanes::{Lanes, is_lane_type};
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Stmt, Var, edit_bodies, walk};
use cranelift_codegen::ir::Type;
use cranelift_codegen::ir::types::I32;
use rustc_hash::FxHashMap;

/// How far back a value is followed to find the type of its lanes.
const TYPE_DEPTH: u32 = 8;

struct Scalarizer<'n> {
    nodes: &'n mut Nodes,
    lanes: Lanes,
    /// The variables that replace each vector variable.
    vars: FxHashMap<Var, Vec<Var>>,
    /// The lane type of a vector that is only moved about: the narrowest that the kernel stores.
    usual: Type,
    /// From what the statements use to its scalar form.
    rewrite: Rewrite,
}

/// `body` with no vector statement, unless one has no scalar form.
pub fn scalarize(nodes: &mut Nodes, body: &[Stmt]) -> Option<Vec<Stmt>> {
    let (lanes, vars, rewrite) = Default::default();
    let mut scalarizer = Scalarizer { nodes, lanes, vars, usual: I32, rewrite };
    scalarizer.split_variables(body);
    let mut body = scalarizer.body(body)?;
    // Only now is it known which parts of each load are used.
    let Scalarizer { nodes, lanes, .. } = scalarizer;
    edit_bodies(&mut body, &mut |body| {
        for stmt in std::mem::take(body) {
            let Stmt::Load(def, access) = &stmt else {
                body.push(stmt);
                continue;
            };
            body.extend((!nodes[*def].ty.is_vector()).then(|| stmt.clone()));
            let parts = lanes.loaded.iter().filter(|((whole, ..), _)| whole == def);
            body.extend(
                parts.map(|&((_, ty, at), part)| Stmt::Load(part, lane_of(access, ty, at))),
            );
        }
    });
    Some(body)
}

fn lane_of(access: &Access, ty: Type, index: u32) -> Access {
    access.moved(&Poly::constant((index * ty.bytes()).into()), ty)
}

impl Scalarizer<'_> {
    fn natural_type(&self, node: NodeId) -> Option<Type> {
        self.lanes.natural_type(self.nodes, node, TYPE_DEPTH).filter(|&ty| is_lane_type(ty))
    }

    /// Gives each vector variable lanes of the type that it is last computed in.
    fn split_variables(&mut self, body: &[Stmt]) {
        let mut types = Vec::<(Var, Type)>::new();
        walk(body, &mut |stmt| match *stmt {
            Stmt::Set(var, value) if self.nodes.vars[var].is_vector() => {
                types.extend(self.natural_type(value).map(|ty| (var, ty)))
            }
            Stmt::Store(value, _) if let Some(ty) = self.natural_type(value) => {
                self.usual = std::cmp::min_by_key(self.usual, ty, |ty| ty.bits())
            }
            _ => {}
        });
        for var in self.nodes.vars.keys().collect::<Vec<_>>() {
            let whole = self.nodes.vars[var];
            if whole.is_vector() && whole.bits() == 128 {
                let ty =
                    types.iter().rfind(|entry| entry.0 == var).map_or(self.usual, |entry| entry.1);
                let lanes = (0..16 / ty.bytes()).map(|_| self.nodes.vars.push(ty));
                self.vars.insert(var, lanes.collect());
            }
        }
    }

    fn body(&mut self, body: &[Stmt]) -> Option<Vec<Stmt>> {
        let mut out = Vec::new();
        body.iter().try_for_each(|stmt| self.statement(stmt, &mut out))?;
        Some(out)
    }

    fn statement(&mut self, stmt: &Stmt, out: &mut Vec<Stmt>) -> Option<()> {
        match *stmt {
            Stmt::Get(def, var) if let Some(vars) = self.vars.get(&var) => {
                let lanes: Vec<NodeId> = vars.iter().map(|&var| self.nodes.get(var, out)).collect();
                self.lanes.given(self.nodes, def, &lanes);
            }
            Stmt::Set(var, value) if let Some(vars) = self.vars.get(&var) => {
                let lanes = self.lanes.all(self.nodes, value, self.nodes.vars[vars[0]])?;
                out.extend(vars.iter().zip(lanes).map(|(&var, lane)| Stmt::Set(var, lane)));
            }
            Stmt::Store(value, ref access) => {
                let ty = self.natural_type(value).unwrap_or(self.usual);
                // A store that faults writes nothing, but its first lanes might.
                legal(
                    "scalarize-store-faults",
                    ty.bytes() == access.ty.bytes() || !access.may_fault(),
                )
                .then_some(())?;
                let access = self.access(access)?;
                let lanes = (0..).zip(self.lanes.all(self.nodes, value, ty)?);
                out.extend(lanes.map(|(at, lane)| Stmt::Store(lane, lane_of(&access, ty, at))));
            }
            Stmt::Load(def, ref access) => {
                legal("scalarize-load-faults", !access.ty.is_vector() || !access.may_fault())
                    .then_some(())?;
                self.lanes.loads.insert(def);
                out.push(Stmt::Load(def, self.access(access)?));
            }
            Stmt::Reduce(var, ..) if self.vars.contains_key(&var) => return None,
            _ => {
                for node in stmt.uses() {
                    let new = self.value(node)?;
                    self.rewrite.nodes.insert(node, new);
                }
                let mut copy = stmt.clone();
                self.rewrite.shallow(self.nodes, &mut copy);
                copy.bodies_mut().try_for_each(|inner| self.body(inner).map(|new| *inner = new))?;
                out.push(copy);
            }
        }
        Some(())
    }

    fn access(&mut self, access: &Access) -> Option<Access> {
        let base = access.base.map_or(Some(None), |base| self.value(base).map(Some))?;
        access.offset.symbols().all(|symbol| !self.nodes[NodeId::of(symbol)].data).then_some(())?;
        Some(Access { base, ..access.clone() })
    }

    /// The same value from scalars. A vector that leaves the nest is put together again.
    fn value(&mut self, node: NodeId) -> Option<NodeId> {
        let whole = self.nodes[node].ty;
        if !whole.is_vector() || !self.nodes[node].data {
            return self.lanes.scalar(self.nodes, node);
        }
        let lanes =
            self.lanes.all(self.nodes, node, self.natural_type(node).unwrap_or(self.usual))?;
        let vector = self.nodes.vector(&lanes);
        Some(self.nodes.cast(vector, whole))
    }
}
