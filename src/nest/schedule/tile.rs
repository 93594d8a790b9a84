//! Cache tiling.
//!
//! ```text
//! for i { for j { t[j][i] = a[i][j] } }   =>   for J by 16 { for i { for j in J..J+16 { ... } } }
//! ```
//!
//! The inner loops of a perfect band are cut into strips, and the loops over the strips go outside
//! the band. That is legal if no dependence goes backward in any loop of the band. It pays for
//! a transpose, whose innermost loop touches a new line in each step that only the loop around it
//! comes back to, and for a product, whose outermost loop sweeps one array again and again. A short
//! loop makes one strip, so small sizes pay only for the outer tests.

use super::reorder::{TRIANGULAR, band, same_iteration};
use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::nodes::NodeId;
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Loop, Stmt, accesses, assigned, edit_loops};
use crate::nest::prove::depend::{Order, Relation};
use crate::nest::prove::needs::Space;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::Opcode;

reasons! {
    TILED "tiled" "the nest is blocked for the cache, in tiles of {0} by {1}";
}

/// Rows and columns of a transpose's tile. Few lines are in use at once, as rows whose length is a
/// power of two all compete for the same cache sets.
const TRANSPOSE_TILE: [i64; 2] = [256, 8];
/// Rows of a product's tile, and the bytes in each. The tile fits a second-level cache of 256 KiB.
const PRODUCT_ROWS: i64 = 32;
const PRODUCT_ROW_BYTES: i64 = 4096;

/// The strip lengths for the last two loops of the band that starts with a given loop.
#[derive(Clone, Copy)]
pub struct Tiling {
    outer: NodeId,
    sizes: [i64; 2],
}

impl Nest<'_> {
    /// Finds the bands that are worth tiling and may be. Sites must be current.
    pub fn plan_tiles(&mut self, body: &mut Vec<Stmt>) -> Vec<Tiling> {
        let mut tilings = Vec::new();
        self.edit_in_space(body, &mut Space::default(), &mut |nest, lp, space, out| {
            let loops = band(&lp);
            let free = !tilings
                .iter()
                .any(|tiling: &Tiling| loops.iter().any(|lp| lp.counter == tiling.outer));
            if let Some(sizes) = nest.tile_sizes(&loops).filter(|_| free) {
                let (allowed, needs) =
                    nest.tentatively(|nest| nest.fully_permutable(&loops, space));
                nest.needs.extend(needs.into_iter().filter(|_| allowed.is_ok()));
                tilings.extend(allowed.is_ok().then_some(Tiling { outer: lp.counter, sizes }));
                nest.note(
                    Pass::Tile,
                    &lp,
                    allowed.map(|()| TILED.with(sizes[0] as u64, sizes[1] as u64)),
                );
            }
            out.push(Stmt::Loop(lp));
        });
        tilings
    }

    /// Checks that no dependence goes forward in one loop of the band and backward in a later one.
    fn fully_permutable(&mut self, band: &[&Loop], space: &Space) -> Result<(), Note> {
        let body = &band[band.len() - 1].body;
        self.nothing_pinned(body)?;
        let mut relation = same_iteration(space);
        for (index, outer) in band.iter().enumerate() {
            relation.push((outer.counter, Order::Later(None)));
            for inner in &band[index + 1..] {
                if inner.count.mentions(outer.counter.symbol()) {
                    return Err(TRIANGULAR.note());
                }
                let backward: Relation =
                    relation.iter().copied().chain([(inner.counter, Order::Earlier)]).collect();
                let allowed = self.no_dependence(body, body, &backward);
                if !legal("tile-direction", allowed.is_ok()) {
                    return allowed;
                }
            }
            relation.last_mut().expect("it was just pushed").1 = Order::Same;
        }
        Ok(())
    }

    fn tile_sizes(&mut self, band: &[&Loop]) -> Option<[i64; 2]> {
        let &[.., rows, columns] = band else { return None };
        let body = &columns.body;
        (columns.is_innermost() && band.len() <= 3 && assigned(body).is_empty()).then_some(())?;
        if self.options.forced() {
            return (self.random(4) == 0).then(|| [1 << self.random(3), 2 << self.random(3)]);
        }
        let share = |access, lp: &Loop| self.line_share(access, lp.counter, body);
        let long = |lp: &Loop, size: i64| self.nodes.interval(&lp.count).1 > 2 * i128::from(size);
        let all = accesses(body);
        if let [outer, _, _] = band {
            let swept = all.iter().find(|access| {
                share(access.0, outer) == 0.0
                    && share(access.0, rows) == 1.0
                    && share(access.0, columns) > 0.0
            })?;
            let fits =
                rows.count.as_constant().zip(columns.count.as_constant()).is_some_and(|(a, b)| {
                    a.saturating_mul(b).saturating_mul(swept.0.bytes()) <= 1 << 19
                });
            return (!fits && long(rows, PRODUCT_ROWS))
                .then(|| [PRODUCT_ROWS, PRODUCT_ROW_BYTES / swept.0.bytes()]);
        }
        let crosses = |along: &Loop, down: &Loop| {
            all.iter().any(|access| {
                share(access.0, down) == 1.0 && (0.001..0.5).contains(&share(access.0, along))
            })
        };
        let large = |lp: &Loop| lp.count.as_constant().is_none_or(|count| count > 256);
        (crosses(rows, columns) && crosses(columns, rows) && large(columns))
            .then_some(TRANSPOSE_TILE)
    }

    /// Cuts the planned bands into tiles. Their loops keep their counters.
    pub fn apply_tiles(&mut self, body: &mut Vec<Stmt>, tilings: &[Tiling]) {
        edit_loops(body, &mut |lp, out| {
            let Some(tiling) = tilings.iter().find(|tiling| tiling.outer == lp.counter) else {
                return out.push(Stmt::Loop(lp));
            };
            let mut loops: Vec<Loop> =
                band(&lp).into_iter().map(|lp| lp.with_body(Vec::new())).collect();
            let mut body = band(&lp).last().expect("a band has a loop").body.clone();
            let (first, mut strips) = (loops.len() - 2, Vec::new());
            for (inner, size) in loops[first..].iter_mut().zip(tiling.sizes) {
                let counter = self.nodes.counter();
                let start = &counter.poly() * size;
                let count = self.nodes.quotient(&(&inner.count + (size - 1)), size);
                strips.push(Loop {
                    counter,
                    count,
                    trips: (inner.trips / size as f32).ceil(),
                    ..inner.with_body(Vec::new())
                });
                body = Rewrite::counter(
                    &mut self.nodes,
                    inner.counter,
                    &start + &inner.counter.poly(),
                )
                .copy_all(&mut self.nodes, &body);
                inner.count = self.nodes.combine(
                    Opcode::Umin,
                    &(&inner.count - &start),
                    &Poly::constant(size),
                );
                (inner.nonempty, inner.trips) = (true, inner.trips.min(size as f32));
            }
            out.extend(
                strips
                    .into_iter()
                    .chain(loops)
                    .rfold(body, |body, lp| vec![Stmt::Loop(Loop { body, ..lp })]),
            );
        });
    }
}
