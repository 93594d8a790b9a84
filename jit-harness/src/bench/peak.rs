//! The most that Cranelift's 128-bit float multiplies and adds can do on this machine.

use super::Plan;
use crate::jit::Program;
use crate::{Case, Settings};
use anyhow::Result;

/// Half multiply and half add. With their operand they fit x86-64's 16 vector registers, and they
/// cover a latency of 3 on four pipes or of 4 on two.
const CHAINS: usize = 14;
/// Steps of each chain in one iteration, which makes the loop's own cost small.
const STEPS: usize = 4;
const ITERATIONS: usize = 200_000;

/// Billions of operations a second. Multiplies and adds are separate, as the contract requires.
#[derive(serde::Serialize)]
pub struct Peak {
    pub f32_gflops: f64,
    pub f64_gflops: f64,
}

/// A loop of independent chains that touches no memory.
fn source(lane: &str, vector: &str) -> String {
    let value = |step: usize, chain: usize| format!("v{}", 100 + step * CHAINS + chain);
    let each = |item: &dyn Fn(usize) -> String| (0..CHAINS).map(item).collect::<String>();
    let operations = (0..STEPS).map(|step| {
        each(&|chain| {
            let opcode = ["fmul", "fadd"][chain % 2];
            format!("{} = {opcode} {}, v3\n", value(step + 1, chain), value(step, chain))
        })
    });
    format!(
        "; bench: %peak(mem, {ITERATIONS}, 1.0)
        function %peak(i64, i64, {lane}) {{
        block0(v0: i64, v1: i64, v2: {lane}):
            v3 = splat.{vector} v2
            v4 = iconst.i64 1
            jump block1(v1{starts})
        block1(v5: i64{params}):
            {operations}
            v6 = isub v5, v4
            brif v6, block1(v6{ends}), block2
        block2:
            {stores}
            return
        }}",
        starts = ", v3".repeat(CHAINS),
        params = each(&|chain| format!(", {}: {vector}", value(0, chain))),
        operations = operations.collect::<String>(),
        ends = each(&|chain| format!(", {}", value(STEPS, chain))),
        stores = each(&|chain| format!("store {}, v0+{}\n", value(STEPS, chain), 16 * chain)),
    )
}

/// Times that loop for each width of float.
pub fn measure(plan: &Plan, settings: &Settings) -> Result<Peak> {
    let gflops = |lane: &str, lanes: usize| -> Result<f64> {
        let case = Case::parse("peak", &source(lane, &format!("{lane}x{lanes}")))?;
        let program = Program::new(&case, &case.originals(), &settings.target(&case)?.speed)?;
        let ms = plan.run_times(&case, &case.checks[0].call, &[&program])?[0];
        Ok((ITERATIONS * STEPS * CHAINS * lanes) as f64 / ms / 1e6)
    };
    Ok(Peak { f32_gflops: gflops("f32", 4)?, f64_gflops: gflops("f64", 2)? })
}
