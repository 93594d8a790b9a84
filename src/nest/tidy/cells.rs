//! Keeps memory cells in variables across an innermost loop.
//!
//! A cell at one address is loaded before the loop and stored after it. A cell that one iteration
//! stores and the next loads is carried between them. Both need the loop's other accesses to miss
//! the cell, which the guard can see to.

use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, accesses, any, edit_bodies, edit_loops};
use crate::nest::prove::needs::Trust;
use cranelift_codegen::ir::condcodes::IntCC;

/// Which cells to take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cells {
    /// Those that the loop only stores. LLVM leaves such a store beside each sum that it carries.
    StoredOnly,
    All,
}

impl Nest<'_> {
    /// Returns how many cells were taken out of loops.
    pub fn promote(&mut self, body: &mut Vec<Stmt>, cells: Cells) -> u64 {
        let mut promoted = 0;
        edit_loops(body, &mut |mut lp, out| {
            let (mut before, mut after) = (Vec::new(), Vec::new());
            let mut at = if lp.is_innermost() { 0 } else { usize::MAX };
            while let Some(stmt) = lp.body.get(at) {
                if let Some(cell) = stmt.access().cloned() {
                    let early = !any(&lp.body[..at], |stmt| self.is_pinned(stmt));
                    let taken =
                        self.promote_cell(&mut lp, &cell, early, cells, [&mut before, &mut after])
                            || cells == Cells::All && early && self.carry(&mut lp, at, &mut before);
                    promoted += u64::from(taken);
                }
                at += 1;
            }
            if lp.nonempty || before.is_empty() && after.is_empty() {
                out.extend(before.into_iter().chain([Stmt::Loop(lp)]).chain(after));
            } else {
                let runs =
                    self.nodes.compare(IntCC::SignedGreaterThan, &lp.count, &Poly::default());
                before.push(Stmt::Loop(Loop { nonempty: true, ..lp }));
                before.append(&mut after);
                out.push(Stmt::If(runs, before, Vec::new()));
            }
        });
        promoted
    }

    /// Whether the address is the same in every iteration.
    pub fn is_still(&self, access: &Access, lp: &Loop) -> bool {
        let inside = |node| node == lp.counter || any(&lp.body, |stmt| stmt.def() == Some(node));
        !access.offset.mentions(lp.counter.symbol())
            && access.base.is_none_or(|base| !self.nodes.depends(base, inside))
    }

    /// `cell` is accessed in every iteration; `early` if before anything that may leave the loop.
    fn promote_cell(
        &mut self,
        lp: &mut Loop,
        cell: &Access,
        early: bool,
        cells: Cells,
        around: [&mut Vec<Stmt>; 2],
    ) -> bool {
        if !self.is_still(cell, lp) {
            return false;
        }
        let all = accesses(&lp.body);
        let touches = |writing: bool| {
            all.iter().any(|&(access, writes)| writes == writing && access.same_cell(cell))
        };
        let (loads, stores) = (touches(false), touches(true));
        let always_stored = lp
            .body
            .iter()
            .any(|stmt| matches!(stmt, Stmt::Store(_, access) if access.same_cell(cell)));
        let movable = match stores {
            true => {
                legal("cell-exact-at-exits", !any(&lp.body, |stmt| self.is_pinned(stmt)))
                    && legal(
                        "cell-invents-store",
                        always_stored || cell.in_extent || cell.slot.is_some(),
                    )
            }
            false => legal(
                "cell-load-is-safe",
                cell.in_extent || early && (!cell.may_fault() || self.faults_commute),
            ),
        };
        let alone = movable
            && !(cells == Cells::StoredOnly && loads)
            && self.attempt(|nest| {
                let mut others = all
                    .iter()
                    .filter(|&&(other, writes)| !other.same_cell(cell) && (writes || stores));
                others.all(|(other, _)| {
                    legal("cell-is-alone", nest.separate(cell, other, Some(lp.counter)))
                })
            });
        drop(all);
        if !alone {
            return false;
        }
        let [before, after] = around;
        let var = self.mirror(lp, cell).filter(|_| !loads);
        if var.is_some() {
            edit_bodies(&mut lp.body, &mut |body| {
                body.retain(|stmt| !stmt.access().is_some_and(|access| access.same_cell(cell)))
            });
        }
        let var = var.unwrap_or_else(|| self.keep_in_var(lp, cell, loads, before));
        if stores {
            let last = self.get(var, after);
            after.push(Stmt::Store(last, cell.clone()));
        }
        true
    }

    /// A variable that ends each iteration with the value that the cell does.
    fn mirror(&self, lp: &Loop, cell: &Access) -> Option<Var> {
        let touches = |stmt: &Stmt| stmt.access().is_some_and(|access| access.same_cell(cell));
        let Stmt::Store(stored, _) = *lp.body.iter().rfind(|stmt| stmt.any(&touches))? else {
            return None;
        };
        let sets = lp.body.iter().rev().map_while(|stmt| {
            if let Stmt::Set(var, value) = *stmt { Some((var, value)) } else { None }
        });
        let sets: Vec<_> = sets.collect();
        let last = |var: Var| sets.iter().find(|set| set.0 == var).map(|set| set.1);
        sets.iter().map(|set| set.0).find(|&var| last(var) == Some(stored))
    }

    fn keep_in_var(
        &mut self,
        lp: &mut Loop,
        cell: &Access,
        loads: bool,
        before: &mut Vec<Stmt>,
    ) -> Var {
        let var = self.vars.push(cell.ty);
        if loads {
            let first = self.nodes.def(cell.ty);
            before.extend([Stmt::Load(first, cell.clone()), Stmt::Set(var, first)]);
        }
        edit_bodies(&mut lp.body, &mut |body| {
            for stmt in body {
                match stmt {
                    Stmt::Load(def, access) if access.same_cell(cell) => {
                        *stmt = Stmt::Get(*def, var)
                    }
                    Stmt::Store(value, access) if access.same_cell(cell) => {
                        *stmt = Stmt::Set(var, *value)
                    }
                    _ => {}
                }
            }
        });
        var
    }

    /// Carries the value for the load at `at` from the previous iteration's store, if that store
    /// depends on it. Without the recurrence the loop may vectorize, which is better.
    fn carry(&mut self, lp: &mut Loop, at: usize, before: &mut Vec<Stmt>) -> bool {
        let Stmt::Load(def, cell) = lp.body[at].clone() else { return false };
        let stride = cell.stride(lp.counter);
        if cell.base.is_some()
            || cell.may_fault()
            || stride.is_zero()
            || !self.nodes.is_fixed(&stride)
        {
            return false;
        }
        let next = cell.moved(&stride, cell.ty);
        let feeds = lp.body.iter().find_map(|stmt| match stmt {
            Stmt::Store(value, access) if access.same_cell(&next) => Some(*value),
            _ => None,
        });
        let Some(value) = feeds.filter(|&value| self.nodes.depends(value, |node| node == def))
        else {
            return false;
        };
        let stores: Vec<&Access> = accesses(&lp.body)
            .into_iter()
            .filter(|access| access.1)
            .map(|access| access.0)
            .collect();
        let unless = self.sites.all[cell.site as usize].space.unless.clone();
        let alone = stores.iter().filter(|store| store.same_cell(&next)).count() == 1
            && self.attempt(|nest| {
                let apart =
                    [&stride + -cell.bytes(), &-&stride + -cell.bytes()].into_iter().collect();
                let mut others = stores.iter().filter(|store| !store.same_cell(&next));
                legal("carry-cells-apart", nest.require(apart, &unless, Trust::Likely))
                    && others.all(|store| {
                        legal("carry-is-alone", nest.separate(&cell, store, Some(lp.counter)))
                    })
            });
        if alone {
            let (var, first) = (self.vars.push(cell.ty), self.nodes.def(cell.ty));
            let start =
                Access { offset: cell.offset.without(lp.counter.symbol()), mixed: true, ..cell };
            before.extend([Stmt::Load(first, start), Stmt::Set(var, first)]);
            lp.body[at] = Stmt::Get(def, var);
            lp.body.push(Stmt::Set(var, value));
        }
        alone
    }
}
