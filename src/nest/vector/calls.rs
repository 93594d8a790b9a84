//! Calls that have no effect: one for each lane, in the order of the lanes.

use super::{Parts, Vectorizer};
use crate::nest::form::lanes::vector_of;
use crate::nest::form::nodes::{Args, NodeId, Op};
use crate::nest::form::tree::Stmt;
use cranelift_codegen::ir::{Inst, Opcode, Type};

impl Vectorizer<'_> {
    /// The results, of type `ty`, of a call in every lane.
    pub(super) fn calls(
        &mut self,
        ty: Type,
        callee: Inst,
        args: &[NodeId],
        out: &mut Vec<Stmt>,
    ) -> Option<Parts> {
        let mut results = Vec::new();
        for lane in 0..self.lanes {
            let args: Args =
                args.iter().map(|&arg| self.argument(arg, lane)).collect::<Option<_>>()?;
            results.push(self.nodes.def(ty));
            out.push(Stmt::Pure(results[lane as usize], callee, args));
        }
        let ty = vector_of(ty);
        let parts = results.chunks(ty.lane_count() as usize).map(|lanes| {
            let first = self.op(Op::Plain(Opcode::Splat), ty, &lanes[..1])?;
            (1..).zip(&lanes[1..]).try_fold(first, |vector, (index, &lane)| {
                self.op(Op::Lane(Opcode::Insertlane, index), ty, &[vector, lane])
            })
        });
        parts.collect()
    }

    /// The node's value in one lane. What follows from the counter alone is computed as a scalar.
    fn argument(&mut self, node: NodeId, lane: u32) -> Option<NodeId> {
        if !self.varies(node) {
            Some(self.uniform(node))
        } else if self.nodes[node].data {
            self.value(node).and_then(|parts| self.lane(&parts, lane as usize))
        } else {
            Some(self.at_lane(lane).node(self.nodes, node))
        }
    }
}
