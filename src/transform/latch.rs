//! Keeps a latch to one branch, by testing its counter in a way that Cranelift leaves alone.
//!
//! ```text
//! do { ...; i += 4 } while (i != 64)    =>    do { ...; i += 4 } while (i < 64)
//! ```
//!
//! Cranelift turns `i + 4 != 64` into `i != 60`. The old and the new counter are then live at once,
//! and the loop ends in `cmp; je; mov; jmp`. It does not do that to an ordering, which is the same
//! test if the counter steps from a constant exactly onto the bound without wrapping. A comparison
//! with zero becomes a branch on the counter itself.

use super::exit_test::{ExitTest, as_sum};
use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::ir::fold::{constant, iconst, signed};
use crate::ir::terminator;
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::reasons;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::InstBuilder;
use cranelift_codegen::ir::condcodes::IntCC;

/// In a longer loop, a move and a jump make no difference.
const MAX_LOOP: usize = 160;
/// A counter with a longer step walks down a column, and the loop waits for the cache instead.
const MAX_STEP: u64 = 512;

reasons! {
    RETESTED "latch-shortened" "the latch now tests the new counter, which saves a move and a jump";
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let Some((test, bound, ordering)) = plan(unit, id) else { return Outcome::nothing() };
    let (func, stay) = (&mut *unit.func, test.exit.sibling());
    let [(header, next), (exit, results)] =
        [stay, test.exit].map(|e| (e.target(func), e.args(func)));
    let branch = terminator(func, stay.from);
    let (ty, srcloc) = (func.dfg.value_type(test.value), func.srcloc(branch));
    let mut at = FuncCursor::new(func).with_srcloc(srcloc).at_inst(branch);
    let goes_on = ordering.map_or(test.value, |cc| {
        let bound = iconst(&mut at, ty, bound);
        at.ins().icmp(cc, test.value, bound)
    });
    func.replace(branch).brif(goes_on, header, &next, exit, &results);
    Outcome::of(Pass::Rotate, Ok(RETESTED.note()))
}

/// The latch's test, its bound, and the ordering that replaces it unless the bound is zero.
fn plan(unit: &Unit, id: LoopId) -> Option<(ExitTest, u64, Option<IntCC>)> {
    let func = &*unit.func;
    let test = ExitTest::of(unit, id, unit.flow.back_edge(id).from)?;
    let bound = constant(func, test.bound?).filter(|_| test.cc == IntCC::NotEqual)?;
    let (param, step) = as_sum(func, test.value)?;
    let (start, _) = unit.counter(id, param).filter(|counter| counter.1 == step)?;
    let tight = || {
        unit.flow.loops[id].height == 1 && unit.size(id) <= MAX_LOOP && unit.warm_call(id).is_none()
    };
    (unit.options.forced() || step.unsigned_abs() <= MAX_STEP && tight()).then_some(())?;
    if bound == 0 {
        return Some((test, bound, None));
    }
    let (start, bits) = (constant(func, start)?, func.dfg.value_type(param).bits());
    let arrives = |distance: i128| {
        legal("latch-exact-steps", distance % i128::from(step) == 0)
            && legal("latch-no-wrap", distance / i128::from(step) > 0)
    };
    let cc = if step > 0 { IntCC::SignedLessThan } else { IntCC::SignedGreaterThan };
    if arrives(i128::from(bound) - i128::from(start)) {
        Some((test, bound, Some(cc.unsigned())))
    } else {
        let distance = i128::from(signed(bound, bits)) - i128::from(signed(start, bits));
        arrives(distance).then_some((test, bound, Some(cc)))
    }
}
