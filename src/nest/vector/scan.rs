//! Integer prefix sums.
//!
//! ```text
//! for i { s += a[i]; b[i] = s }
//!   =>   for i by 4 { v = a[i..i+4]; v += v moved up 1 lane; v += v moved up 2; b[i..i+4] = s + v; s += v[3] }
//! ```
//!
//! Only the last addition waits for the vector before.

use super::{Parts, Vectorizer};
use crate::mutants::waived;
use crate::nest::form::nodes::NodeId;
use cranelift_codegen::ir::Opcode;

/// A running sum in one iteration of the vector loop.
#[derive(Clone, Copy)]
pub struct Scan {
    /// The scalar sum before and after its iteration adds `term`.
    pub read: NodeId,
    pub sum: NodeId,
    pub term: NodeId,
    /// The sum before the first lane, in every lane.
    pub carry: NodeId,
}

impl Vectorizer<'_> {
    /// The sum after each lane, and the carry for the next iteration.
    pub(super) fn running(
        &mut self,
        Scan { term, mut carry, .. }: Scan,
    ) -> Option<(Parts, NodeId)> {
        let ty = self.ty(carry);
        let (count, zero) = (ty.lane_count() as usize, self.constant(ty, |_| 0));
        let sums = self.value(term)?.into_iter().map(|mut sums| {
            for bit in u32::from(waived("scan-every-lane"))..count.ilog2() {
                let moved = self.shuffle(zero, sums, ty, |lane| count + lane - (1 << bit))?;
                sums = self.plain(Opcode::Iadd, &[sums, moved])?;
            }
            let total = self.shuffle(sums, sums, ty, |_| count - 1)?;
            let before = carry;
            carry = self.plain(Opcode::Iadd, &[before, total])?;
            self.plain(Opcode::Iadd, &[sums, before])
        });
        Some((sums.collect::<Option<_>>()?, carry))
    }

    /// The sum before each lane.
    pub(super) fn running_before(&mut self, scan: Scan) -> Option<Parts> {
        let (sums, terms) = (self.running(scan)?.0, self.value(scan.term)?);
        self.map(Opcode::Isub, &[&sums, &terms])
    }
}
