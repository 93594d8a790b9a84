//! Fuses float products with the sums that use them, where the embedder permits it.
//!
//! ```text
//! y[i] = a * x[i] + y[i]    =>    y[i] = fma(a, x[i], y[i])
//! ```
//!
//! That rounds once in place of twice. It runs last, on fast copies and their originals alike. A
//! lone running sum stays, since on many processors `fma` takes longer than the addition it replaces.

use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::ir::defining_inst;
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::reasons;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{Inst, InstBuilder, InstructionData, Opcode, Value, types};

/// With this many running sums side by side, the latency of each is hidden.
const ENOUGH_SUMS: usize = 4;

reasons! {
    FUSED "multiply-add-fused" "fused {0} products with the sums that use them";
}

/// `factors[0] * factors[1] + addend`, perhaps with one side subtracted.
struct Candidate {
    sum: Inst,
    factors: [Value; 2],
    addend: Value,
    /// Which operand of the sum the product is.
    side: usize,
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let permitted = legal("fma-permitted", unit.effects.facts.fuse_multiply_add);
    if !permitted || !unit.target.fused_multiply_add || flow.loops[id].height > 1 {
        return Outcome::nothing();
    }
    let candidates = flow.insts(func, id).filter_map(|sum| {
        let InstructionData::Binary { opcode: Opcode::Fadd | Opcode::Fsub, args } =
            func.dfg.insts[sum]
        else {
            return None;
        };
        let types = [types::F32, types::F64, types::F32X4, types::F64X2];
        types.contains(&func.dfg.value_type(args[0])).then_some(())?;
        (0..2).find_map(|side| match func.dfg.insts[defining_inst(func, args[side])?] {
            InstructionData::Binary { opcode: Opcode::Fmul, args: factors }
                if !unit.are_invariant(id, &factors) =>
            {
                Some(Candidate { sum, factors, addend: args[1 - side], side })
            }
            _ => None,
        })
    });
    let mut candidates: Vec<Candidate> = candidates.collect();
    let params = func.dfg.block_params(flow.loops[id].header);
    if candidates.iter().filter(|found| params.contains(&found.addend)).count() < ENOUGH_SUMS {
        let mut running = params.to_vec();
        candidates.retain(|found| {
            let continues = running.contains(&found.addend);
            running.extend(continues.then(|| func.dfg.first_result(found.sum)));
            !continues
        });
    }
    let func = &mut *unit.func;
    for &Candidate { sum, factors: [mut a, b], mut addend, side } in &candidates {
        if func.dfg.insts[sum].opcode() == Opcode::Fsub {
            let (negated, srcloc) =
                (if side == 0 { &mut addend } else { &mut a }, func.srcloc(sum));
            *negated = FuncCursor::new(func).with_srcloc(srcloc).at_inst(sum).ins().fneg(*negated);
        }
        func.replace(sum).fma(a, b, addend);
    }
    match candidates.len() {
        0 => Outcome::nothing(),
        count => Outcome::of(Pass::Fma, Ok(FUSED.with(count as u64, 0))),
    }
}
