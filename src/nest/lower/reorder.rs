//! The steps that change the order of a nest's iterations, as edits of its tree.

use crate::analysis::poly::Poly;
use crate::nest::depend::Scope;
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Access, Loop, Stmt, Var, assigned, edit_bodies, stretches};
use crate::nest::tidy::{Through, forward, prune};
use cranelift_codegen::ir::Opcode;

pub fn fused(nodes: &mut Nodes, first: &Loop, second: &Loop) -> Loop {
    let body =
        [first.body.clone(), second.around(nodes, first.counter, &second.body).body].concat();
    Loop { weight: first.weight + second.weight, ..first.with_body(body) }
}

pub fn unswitched(nodes: &mut Nodes, lp: &Loop, counters: [NodeId; 2]) -> Stmt {
    let [Stmt::If(cond, then, otherwise)] = &lp.body[..] else {
        unreachable!("the body is a branch")
    };
    let [then, otherwise] =
        [(then, counters[0]), (otherwise, counters[1])].map(|(arm, counter)| {
            if arm.is_empty() {
                Vec::new()
            } else {
                vec![Stmt::Loop(lp.around(nodes, counter, arm))]
            }
        });
    Stmt::If(*cond, then, otherwise)
}

pub fn expand(
    nodes: &mut Nodes,
    scope: &Scope,
    lp: &mut Loop,
    var: Var,
    cell: &Access,
) -> Assumptions {
    edit_bodies(&mut lp.body, &mut |body| {
        for stmt in std::mem::take(body) {
            match stmt {
                _ if stmt.var() != Some(var) => body.push(stmt),
                Stmt::Get(def, _) => body.push(Stmt::Load(def, cell.clone())),
                Stmt::Set(_, value) => body.push(Stmt::Store(value, cell.clone())),
                Stmt::Reduce(_, opcode, value) => {
                    let old = nodes.def(cell.ty);
                    let new = nodes.binary(opcode, old, value);
                    body.extend([Stmt::Load(old, cell.clone()), Stmt::Store(new, cell.clone())]);
                }
                _ => unreachable!("no other statement names a variable"),
            }
        }
    });
    let assumed = forward(nodes, &scope.inside(lp), &mut lp.body, Through::Memory);
    let kept = assigned(&lp.body);
    prune(nodes, &mut lp.body, &kept);
    assumed
}

pub fn with_load_sunk(mut lp: Loop, def: NodeId) -> Loop {
    let at =
        lp.body.iter().position(|stmt| stmt.def() == Some(def)).expect("the load is in the body");
    let load = lp.body.remove(at);
    lp.body[at].bodies_mut().for_each(|inner| inner.insert(0, load.clone()));
    lp
}

pub fn distributed(nodes: &mut Nodes, lp: &Loop, counters: &[NodeId]) -> Vec<Stmt> {
    let parts = stretches(&lp.body).zip(counters);
    parts.map(|(part, &counter)| Stmt::Loop(lp.around(nodes, counter, part))).collect()
}

pub fn interchanged(lp: &Loop, depth: usize) -> Loop {
    let band = lp.band();
    let sunk = lp.with_body(band[depth].body.clone());
    band[1..=depth].iter().rfold(sunk, |inner, outer| outer.with_body(vec![Stmt::Loop(inner)]))
}

/// The loops of the band keep their counters.
pub fn tiled(nodes: &mut Nodes, lp: &Loop, lengths: [Option<i64>; 2]) -> Vec<Stmt> {
    let band = lp.band();
    let mut loops: Vec<Loop> = band.iter().map(|lp| lp.with_body(Vec::new())).collect();
    let (mut body, mut strips) = (band[band.len() - 1].body.clone(), Vec::new());
    for (inner, length) in loops[band.len() - 2..].iter_mut().zip(lengths) {
        strips.extend(length.map(|length| cut_into_strips(nodes, inner, &mut body, length)));
    }
    let loops = strips.into_iter().chain(loops);
    loops.rfold(body, |body, lp| vec![Stmt::Loop(Loop { body, ..lp })])
}

/// Makes `inner`, and the `body` that uses its counter, run one strip. Returns an empty loop over the strips.
pub fn cut_into_strips(
    nodes: &mut Nodes,
    inner: &mut Loop,
    body: &mut Vec<Stmt>,
    length: i64,
) -> Loop {
    let (counter, size) = (nodes.counter(), length as f32);
    let (start, count) =
        (&counter.poly() * length, nodes.quotient(&(&inner.count + (length - 1)), length));
    let (trips, scale) = ((inner.trips / size).ceil(), inner.scale / size);
    let strips = Loop { counter, count, trips, scale, ..inner.with_body(Vec::new()) };
    *body = Rewrite::counter(nodes, inner.counter, &start + &inner.counter.poly())
        .copy_all(nodes, body);
    inner.count = match inner.count.as_constant() {
        Some(count) if count % length == 0 => Poly::constant(length),
        _ => nodes.combine(Opcode::Smin, &(&inner.count - &start), &Poly::constant(length)),
    };
    // An empty loop has no strip.
    (inner.nonempty, inner.trips) = (true, inner.trips / trips.max(1.0));
    strips
}
