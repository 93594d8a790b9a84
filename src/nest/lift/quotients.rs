//! The index of a group, as the quotient of a counter that steps by the size of a group.
//!
//! ```text
//! for j in (0..n).step_by(g) { s = scales[(i * n + j) / g] }   =>   scales[i * (n / g) + k]
//! ```
//!
//! The division goes, and the address is affine again. That needs a positive divisor and a dividend
//! that is not negative. The guard also checks that the other loops step by whole groups.

use super::Lifter;
use crate::analysis::poly::Poly;
use crate::ir::fold::{is_word, mask};
use crate::mutants::{legal, waived};
use crate::nest::form::nodes::{FAR, NodeId};
use crate::pass::Pass;
use cranelift_codegen::ir::Opcode;

impl Lifter<'_, '_> {
    /// The result of the division `opcode`, if some counter moves its dividend by whole divisors.
    pub(super) fn group_index(&mut self, opcode: Opcode, args: &[NodeId]) -> Option<NodeId> {
        let (Opcode::Udiv | Opcode::Sdiv, &[dividend, divisor]) = (opcode, args) else {
            return None;
        };
        let ty = self.nodes[dividend].ty;
        (is_word(ty) && self.nodes[divisor].fixed && self.options.is_enabled(Pass::StrengthReduce))
            .then_some(())?;
        // The claims cover whole iterations, and a test above the bottom runs once more.
        let may_count = self.count_unknown() && !self.frame().at_bottom;
        legal("group-not-in-test", !may_count).then_some(())?;
        let quotient = self.try_claims(|lifter| {
            // An address made from the quotient could not tell that it had a Spectre guard.
            let dividend = lifter.affine(dividend).filter(|affine| !affine.1)?.0;
            let divisor = lifter.affine(divisor)?.0;
            // Within these ranges both are what they seem, with or without a sign.
            let most = ((mask(ty.bits()) >> 1) as i64).min(FAR);
            lifter.claim_within(&dividend, 0, most);
            lifter.claim_within(&divisor, 1, most);
            lifter.in_groups(&dividend, &divisor)
        })?;
        Some(self.nodes.affine(ty, quotient))
    }

    fn in_groups(&mut self, dividend: &Poly, divisor: &Poly) -> Option<Poly> {
        let size = divisor.as_symbol()?;
        let (mut quotient, rest) = (dividend.coefficient(size), dividend.without(size));
        (!self.nodes.is_fixed(&quotient)).then_some(())?;
        let positive = self.nodes.combine(Opcode::Smax, divisor, &Poly::constant(1));
        let mut start = rest.clone();
        for counter in rest
            .symbols()
            .filter(|&symbol| !self.nodes[NodeId::of(symbol)].fixed)
            .collect::<Vec<_>>()
        {
            let step = start.coefficient(counter);
            if step.is_zero() {
                continue;
            }
            (self.nodes.is_fixed(&step) && step.as_constant().is_none()).then_some(())?;
            let groups = self.nodes.combine(Opcode::Udiv, &step, &positive);
            self.claim_within(&step, 0, FAR);
            if !waived("group-whole-steps") {
                self.claim(&groups.times(divisor)? - &step);
            }
            quotient = &quotient + &groups.times(&Poly::symbol(counter))?;
            start = start.without(counter);
        }
        if !start.is_zero() {
            self.claim_within(&start, if waived("group-start") { -FAR } else { 0 }, FAR);
            quotient = &quotient + &self.nodes.combine(Opcode::Udiv, &start, &positive);
        }
        quotient.is_small().then_some(quotient)
    }
}
