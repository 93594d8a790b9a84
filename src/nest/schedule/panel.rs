//! Finds the products whose operand is worth [packing](crate::nest::lower::Panel).
//!
//! A product is three loops around a load that one of them, the *rows*, does not move. Of the other
//! two, the *columns* walk along the result and the *terms* add to one cell of it. The nest is made
//! perfect first. Blocking it is then legal where tiling is, and packing if nothing stores to the operand.

use super::order::alone_in_band;
use super::tile::fully_permutable;
use super::{Context, Draft, Schedule};
use crate::analysis::poly::Poly;
use crate::machine::{CACHE_LINE, Machine};
use crate::nest::depend::{Scope, sites};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::lanes::is_lane_type;
use crate::nest::form::nodes::{BUFFER_BYTES, NodeId, Nodes, buffer_slot};
use crate::nest::form::tree::{Access, Loop, Stmt, accesses, assigned, loops_of};
use crate::nest::lower::{Action, Panel, Step};
use crate::nest::prove;
use cranelift_codegen::ir::Inst;

/// With fewer iterations of any loop, copying cannot pay.
const MIN_TRIPS: f32 = 16.0;
/// What packing must promise, since it takes stack.
pub(super) const MIN_GAIN: f32 = 1.15;
/// An operand whose columns are neighbours is packed only if misses take this share of the time. Its
/// rival can keep broadcasts out of the inner loop, which gains more than the model sees.
const MIN_STALLS: f32 = 0.5;

/// What looks like a product, before its nest is made perfect.
struct Product {
    /// The two loops around the innermost, outer first.
    counters: [NodeId; 2],
    /// The load of the operand, and whether its columns lie apart.
    load: Inst,
    is_strided: bool,
}

/// The draft with its products blocked and packed, if it has any that `rival` may run badly: because
/// it misses the cache, or because the operand's columns are not neighbours.
pub(super) fn pack_operands(
    nodes: &mut Nodes,
    context: &Context,
    original: &Draft,
    rival: &Schedule,
) -> Option<Draft> {
    let (mut found, mut draft) = (Vec::new(), None::<Draft>);
    find_products(context, &original.kernel.body, &mut Vec::new(), &mut found);
    let misses = rival.stalls > MIN_STALLS * (rival.cost.cycles(&[]) + rival.stalls);
    found.retain(|product| match context.options.forced() {
        true => context.dice.below(2) == 0,
        false => misses || product.is_strided,
    });
    for Product { counters, load, .. } in found {
        let current = draft.as_ref().unwrap_or(original);
        let packed =
            alone_in_band(nodes, context, current, counters, load).and_then(|(draft, outer)| {
                let (lp, scope) = draft.find(nodes, context, outer)?;
                let (panel, assumed) = may_pack(nodes, context, &scope, lp, load)?;
                let step = Step::new(lp, Action::Panel(panel), assumed);
                Some(draft.then(nodes, context, step))
            });
        draft = packed.or(draft);
    }
    draft
}

fn find_products<'k>(
    context: &Context,
    body: &'k [Stmt],
    around: &mut Vec<&'k Loop>,
    found: &mut Vec<Product>,
) {
    for lp in loops_of(body) {
        around.push(lp);
        if let [.., outer, middle, inner] = around[..]
            && inner.is_innermost()
            && [outer, middle, inner]
                .iter()
                .all(|lp| lp.trips >= MIN_TRIPS || context.options.forced())
            && let Some(([_, columns, _], load)) = roles([outer, middle, inner])
        {
            let is_strided = load.stride(columns) != Poly::constant(load.bytes());
            let counters = [outer.counter, middle.counter];
            found.push(Product { counters, load: load.inst, is_strided });
        }
        find_products(context, &lp.body, around, found);
        around.pop();
    }
}

/// The counters of the rows, the columns and the terms, and the one load that moves with the last two.
fn roles(loops: [&Loop; 3]) -> Option<([NodeId; 3], &Access)> {
    let moves = |access: &Access, lp: &Loop| access.offset.mentions(lp.counter.symbol());
    let all = accesses(&loops[0].body);
    [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]].into_iter().find_map(
        |order| {
            let [rows, columns, terms] = order.map(|at| loops[at]);
            let (result, _) = *all.iter().find(|&&(access, writes)| {
                writes
                    && access.stride(columns.counter) == Poly::constant(access.bytes())
                    && moves(access, rows)
                    && !moves(access, terms)
            })?;
            let mut operands = loops[2].body.iter().filter_map(|stmt| match stmt {
                Stmt::Load(_, load) if moves(load, columns) && moves(load, terms) => Some(load),
                _ => None,
            });
            let (operand, None) = (operands.next()?, operands.next()) else { return None };
            let fits = operand.slot != Some(buffer_slot())
                && operand.base.is_none()
                && result.base.is_none()
                && is_lane_type(operand.ty);
            (fits && !moves(operand, rows))
                .then(|| ([rows, columns, terms].map(|lp| lp.counter), operand))
        },
    )
}

/// Checks that the band under `lp` may be blocked, with the operand that `load` reads packed.
fn may_pack(
    nodes: &mut Nodes,
    context: &Context,
    scope: &Scope,
    lp: &Loop,
    load: Inst,
) -> Option<(Panel, Assumptions)> {
    let band: [&Loop; 3] = lp.band().try_into().ok()?;
    let ((counters, operand), body) = (roles(band)?, &band[2].body);
    let is_affine = |symbol| nodes.is_counter(symbol) || nodes[NodeId::of(symbol)].fixed;
    let is_plain = operand.offset.symbols().all(is_affine) && operand.inst == load;
    (is_plain && band[2].is_innermost() && assigned(body).is_empty()).then_some(())?;
    let permutable = fully_permutable(nodes, scope, &band).ok()?;
    let all = sites(nodes, &lp.body, &scope.space.inside(lp));
    let site = all.iter().find(|site| !site.writes && site.access.same_cell(operand))?;
    let stores = all.iter().filter(|site| site.writes);
    let spared = stores.map(|store| scope.separate_inside(nodes, [site, store], None)).collect();
    let spared = prove::legal("panel-not-stored", spared)?;
    let mut lengths = strip_lengths(context.target.machine, operand.bytes());
    if context.options.forced() {
        lengths = lengths.map(|length| length.min(2 << context.dice.below(4)));
    }
    let is_operand =
        |stmt: &Stmt| matches!(stmt, Stmt::Load(_, access) if access.same_cell(operand));
    let strips = [0, 1, 2].map(|at| (counters[at], lengths[at]));
    Some((Panel { strips, operand: body.iter().position(is_operand)? }, permutable.and(spared)))
}

/// A panel's row is a cache line, and the block of the other operand takes about half the second cache.
fn strip_lengths(machine: &Machine, bytes: i64) -> [i64; 3] {
    let terms = BUFFER_BYTES / CACHE_LINE as i64;
    let rows = machine.caches[1].bytes as i64 / 2 / (terms * bytes);
    [(rows as u64).next_power_of_two() as i64, CACHE_LINE as i64 / bytes, terms]
}
