//! Bounds on the work of an iteration, for hosts that meter it or interrupt it.
//!
//! Unlike the cost model, this does not predict a speed. It adds up a pessimistic price for each
//! operation, so that no body, however large or slow, looks small.

use crate::machine::{CACHE_LINE, Port, Price};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Op};
use crate::nest::form::prices::price;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Loop, Stmt, walk};
use crate::target::Target;

/// An access to a new line in each iteration, which may miss the caches. One in sequence costs 1.
const SCATTERED_ACCESS: f32 = 16.0;
/// A division or a trapping conversion.
const CHECKED_OPERATION: f32 = 20.0;
/// Under fuel, an iteration's whole work is at most this many times what it is sure to do and pay
/// for, plus a few cycles.
const UNCHARGED_FACTOR: f32 = 4.0;
const UNCHARGED_CYCLES: f32 = 12.0;
/// Under fuel, the most work on fixed values, which the guard may do whether or not the nest would.
const UNCHARGED_FIXED_CYCLES: f32 = 512.0;

/// Cycles for one iteration of a loop, inner loops aside.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// With every arm of every branch.
    pub all: f32,
    /// The part that the original does whichever way it branches, unless it traps.
    sure: f32,
}

struct Meter<'a> {
    nodes: &'a Nodes,
    target: &'a Target,
    seen: NodeSet,
    /// Whether the work on fixed values counts.
    fixed: bool,
}

impl Meter<'_> {
    fn node(&mut self, id: NodeId) -> f32 {
        let node = &self.nodes[id];
        if node.fixed && !self.fixed || !self.seen.insert(id) {
            return 0.0;
        }
        let own = match &node.kind {
            _ if node.fixed != self.fixed => 0.0,
            Kind::Apply(Op::Bits(_), _) => 0.0,
            Kind::Apply(op, args) => {
                match price(self.target, self.nodes, *op, node.ty, args).unwrap_or(Price::UNKNOWN) {
                    Price { port: Port::Divider, latency, .. } => latency,
                    Price { latency, .. } => latency / 2.0,
                }
            }
            Kind::Affine(poly) => poly.symbols().count() as f32 / 2.0,
            _ => 0.0,
        };
        self.nodes.operands(id).into_iter().fold(own, |sum, operand| sum + self.node(operand))
    }

    fn body(&mut self, body: &[Stmt], lp: &Loop) -> Work {
        let (mut work, mut may_have_left) = (Work::default(), false);
        for stmt in body {
            let own = match (stmt, stmt.access()) {
                (_, Some(access)) => match access.stride(lp.counter).as_constant() {
                    Some(stride) if access.base.is_none() => {
                        1.0 + SCATTERED_ACCESS
                            * (stride.unsigned_abs() as f32 / CACHE_LINE).min(1.0)
                            / 2.0
                    }
                    _ => SCATTERED_ACCESS,
                },
                (Stmt::Checked(..) | Stmt::Pure(..), _) => CHECKED_OPERATION,
                (Stmt::Get(..) | Stmt::Set(..), _) => 0.0,
                _ => 1.0,
            };
            let mut own = Work { all: own, sure: own };
            let operands: f32 = stmt.uses().into_iter().map(|node| self.node(node)).sum();
            (own.all, own.sure) = (own.all + operands, own.sure + operands);
            if let Stmt::If(cond, then, otherwise) = stmt {
                let (then, otherwise) = (self.body(then, lp), self.body(otherwise, lp));
                // Invariants leave the arms of an innermost loop, and lanes run the arms on data.
                let stays = self.nodes[*cond].fixed && !lp.is_innermost() || stmt.has_loop();
                own.all += then.all + otherwise.all;
                own.sure +=
                    if stays { then.sure + otherwise.sure } else { then.sure.min(otherwise.sure) };
            }
            work.all += own.all;
            work.sure += if may_have_left { 0.0 } else { own.sure };
            may_have_left |= lp.is_innermost() && stmt.any(&|stmt| matches!(stmt, Stmt::Exit(..)));
        }
        work
    }
}

impl Work {
    pub fn new(nodes: &Nodes, target: &Target, lp: &Loop) -> Work {
        let body =
            Meter { nodes, target, seen: NodeSet::default(), fixed: false }.body(&lp.body, lp);
        // The latch.
        Work { all: body.all + 1.0, sure: body.sure + 1.0 }
    }
}

/// Whether the fuel that the original uses pays for all that a fast copy might do, up to a small
/// factor. A fast copy may run both arms of a branch, run ahead of an exit, and hoist from either.
pub fn is_charged(nodes: &Nodes, target: &Target, body: &[Stmt], guard: &Assumptions) -> bool {
    let mut meter = Meter { nodes, target, seen: NodeSet::default(), fixed: true };
    let guarded = guard.clauses().flatten().flat_map(|poly| poly.symbols());
    let mut fixed: f32 = guarded.map(|symbol| meter.node(NodeId::of(symbol))).sum();
    let mut charged = true;
    walk(body, &mut |stmt| {
        fixed += stmt.uses().into_iter().map(|node| meter.node(node)).sum::<f32>();
        if let Stmt::Loop(lp) = stmt {
            let work = Work::new(nodes, target, lp);
            charged &= work.all <= UNCHARGED_FACTOR * work.sure + UNCHARGED_CYCLES;
        }
    });
    charged && fixed <= UNCHARGED_FIXED_CYCLES
}
