//! Lanes that lie in different rows: loads a vector from each row, and transposes those.
//!
//! ```text
//! for i by 4 { for j { s += <w[i][j], w[i+1][j], w[i+2][j], w[i+3][j]> * x[j] } }
//!   =>   for i by 4 { for j by 4 { c0..c3 = transpose(w[i][j..j+4], .., w[i+3][j..j+4]); s += c0 * x[j]; .. } }
//! ```
//!
//! That takes four loads and eight shuffles where single lanes take sixteen of each. It reads the
//! same bytes, and each sum keeps its order.

use super::{Parts, Vectorizer};
use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::form::lanes::vector_of;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Stmt, edit_loops};
use cranelift_codegen::ir::Type;

/// Whether neighbouring lanes of the loop with this counter are a whole vector or more apart.
fn in_rows(access: &Access, counter: NodeId) -> bool {
    access.stride(counter).as_constant().is_none_or(|stride| stride.unsigned_abs() >= 16)
}

/// Unrolls each inner loop that only reads, and does so along rows, until it reads a vector of each.
/// `counter` is that of the loop in lanes.
pub fn unroll_along_rows(nodes: &mut Nodes, counter: NodeId, body: &mut Vec<Stmt>) {
    edit_loops(body, &mut |lp, out| {
        let along_row = |access: &&Access| {
            access.stride(lp.counter).as_constant() == Some(access.bytes())
                && in_rows(access, counter)
        };
        let size =
            lp.body.iter().filter_map(Stmt::access).filter(along_row).map(Access::bytes).min();
        // Narrower lanes would take too many copies.
        let copies = size.filter(|size| (4..=8).contains(size)).map(|size| 16 / size);
        let plain = lp.body.iter().all(only_reads);
        let Some(copies) = copies.filter(|&copies| plain && lp.trips >= copies as f32) else {
            return out.push(Stmt::Loop(lp));
        };
        let (mut main, rest) = (lp.groups(nodes, copies), lp.remainder(nodes, copies));
        for copy in 0..copies {
            let iteration = &(&lp.counter.poly() * copies) + copy;
            main.body
                .extend(Rewrite::counter(nodes, lp.counter, iteration).copy_all(nodes, &lp.body));
        }
        out.extend([main].into_iter().chain(rest).map(Stmt::Loop));
    });
}

fn only_reads(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::Load(..) | Stmt::Get(..) | Stmt::Set(..) | Stmt::Reduce(..))
}

impl Vectorizer<'_> {
    /// If `body` starts with a load, and the loads of the rest of its 16 bytes follow, does them all.
    pub(super) fn load_columns(&mut self, body: &[Stmt], out: &mut Vec<Stmt>) -> Option<()> {
        let access = body[0].access().filter(|access| in_rows(access, self.counter))?;
        let (size, ty) = (access.bytes(), vector_of(access.ty));
        let promises = |of: &Access| (of.ty, of.flags, of.in_extent, of.confine);
        let ahead = body.iter().take_while(|stmt| legal("transpose-past-store", only_reads(stmt)));
        let siblings = ahead.filter_map(|stmt| match stmt {
            Stmt::Load(def, other) if promises(other) == promises(access) => {
                Some((access.distance(other)?, *def)).filter(|_| !self.defs.contains_key(def))
            }
            _ => None,
        });
        let siblings: Vec<(i64, NodeId)> = siblings.collect();
        let at = |distance: i64| siblings.iter().find(|sibling| sibling.0 == distance);
        // A longer run of columns is cut into vectors from its start.
        let before = (1..).take_while(|&back| at(-back * size).is_some()).count() as i64;
        let start = -(before * size % 16);
        let columns = (start..start + 16).step_by(size as usize).map(|column| Some(at(column)?.1));
        let columns: Vec<NodeId> = columns.collect::<Option<_>>()?;

        let ((first, stride), count) = (self.first_lane(access)?, columns.len());
        let (mut loads, mut parts) = (Vec::new(), vec![Parts::new(); count]);
        for part in 0..self.parts(access.ty.bits()) {
            let offset = |row: usize| -> Poly { &(&stride * (part * count + row) as i64) + start };
            let rows =
                (0..count).map(|row| self.read(&first, &offset(row), ty, &mut loads)).collect();
            let transposed = self.interleaved(rows, ty)?;
            parts.iter_mut().zip(transposed).for_each(|(parts, column)| parts.push(column));
        }
        self.defs.extend(columns.into_iter().zip(parts));
        out.append(&mut loads);
        Some(())
    }

    /// The first lane of each vector, then the second of each, and so on, in as many vectors. Their
    /// number is a power of two. If it is the number of lanes, this transposes them.
    pub(super) fn interleaved(
        &mut self,
        mut vectors: Vec<NodeId>,
        ty: Type,
    ) -> Option<Vec<NodeId>> {
        let (count, total) = (ty.lane_count() as usize, vectors.len());
        for _ in 0..total.trailing_zeros() {
            let zips = (0..total).map(|at| {
                let (a, b) = (vectors[at / 2], vectors[at / 2 + total / 2]);
                self.shuffle(a, b, ty, |lane| at % 2 * count / 2 + lane / 2 + lane % 2 * count)
            });
            vectors = zips.collect::<Option<_>>()?;
        }
        Some(vectors)
    }
}
