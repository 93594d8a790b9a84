//! Blocks a product for both levels of the cache, and packs one operand into a panel on the stack.
//!
//! ```text
//! for i { for j { for k { c[i][j] += a[i][k] * b[j][k] } } }
//!   =>   for I { for K { for J {
//!            for j in J { for k in K { panel[k][j] = b[j][k] } }
//!            for i in I { for j in J { for k in K { c[i][j] += a[i][k] * panel[k][j] } } } } } }
//! ```
//!
//! The panel stays in the first cache for all the rows of a block, and the block of `a` in the second
//! for all the panels. Whatever the operand's layout, its columns are now neighbours, and so lanes.

use super::reorder::cut_into_strips;
use crate::analysis::poly::Poly;
use crate::machine::CACHE_LINE;
use crate::nest::form::nodes::{Kind, NodeId, Nodes, buffer_slot};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Confine, Loop, Stmt};
use cranelift_codegen::ir::MemFlagsData;
use cranelift_codegen::ir::types::I64;

/// How to block a band of three loops.
#[derive(Clone)]
pub struct Panel {
    /// The counters of the rows, the columns and the terms, each with the length of its strips.
    pub strips: [(NodeId, i64); 3],
    /// The place in the innermost body of the load that is packed. It is the same for every row.
    pub operand: usize,
}

impl Panel {
    /// The statements that replace the band under `lp`. Its loops keep their counters.
    pub(super) fn statements(&self, nodes: &mut Nodes, lp: &Loop) -> Vec<Stmt> {
        let band = lp.band();
        let mut body = band[2].body.clone();
        let [(rows, by_rows), (columns, by_columns), (terms, by_terms)] =
            self.strips.map(|(counter, length)| {
                let lp =
                    band.iter().find(|lp| lp.counter == counter).expect("the loop is in the band");
                let mut lp = lp.with_body(Vec::new());
                let is_long =
                    lp.count.as_constant().is_none_or(|count| count > length || count < 1);
                let strips = is_long.then(|| {
                    let trips = lp.trips;
                    let strips = cut_into_strips(nodes, &mut lp, &mut body, length);
                    // Only the last strip has a remainder.
                    lp.trips = trips.min(length as f32);
                    Loop { trips: trips / lp.trips.max(1.0), ..strips }
                });
                (lp, strips)
            });
        let Stmt::Load(_, operand) = &mut body[self.operand] else {
            unreachable!("the operand is a load")
        };
        let start = nodes.intern(Kind::Buffer, I64).poly();
        let row = start.plus_scaled(&terms.counter.poly(), CACHE_LINE as i64);
        let packed = Access {
            offset: row.plus_scaled(&columns.counter.poly(), operand.bytes()),
            flags: MemFlagsData::new().with_notrap(),
            confine: if operand.confine == Confine::No { Confine::No } else { Confine::ToNull },
            in_extent: false,
            slot: Some(buffer_slot()),
            ..operand.clone()
        };
        let source = std::mem::replace(operand, packed.clone());
        let along_terms = source.stride(terms.counter) == Poly::constant(source.bytes());
        let order = if along_terms { [&columns, &terms] } else { [&terms, &columns] };
        let copy = copy_loops(nodes, order, source, packed);

        let nested = |body, lp: Loop| vec![Stmt::Loop(Loop { body, ..lp })];
        let block = [rows, columns, terms].into_iter().rfold(body, nested);
        let strips = [by_rows, by_terms, by_columns].into_iter().flatten();
        strips.rfold([copy, block].concat(), nested)
    }
}

/// Loops like `order`, outer first, that copy `source` to `packed`.
fn copy_loops(nodes: &mut Nodes, order: [&Loop; 2], source: Access, packed: Access) -> Vec<Stmt> {
    let (value, mut rewrite) = (nodes.def(source.ty), Rewrite::default());
    let [outer, inner] = order.map(|lp| {
        let counter = nodes.counter();
        rewrite.nodes.insert(lp.counter, counter);
        Loop { counter, ..lp.with_body(Vec::new()) }
    });
    let body = rewrite.copy_all(nodes, &[Stmt::Load(value, source), Stmt::Store(value, packed)]);
    // The copy is a small part of the work, so it gets no jammed copies.
    let body = vec![Stmt::Loop(Loop { body, ..inner })];
    vec![Stmt::Loop(Loop { body, is_remainder: true, ..outer })]
}
