//! `check`: a program must do under looplift, in every bounds mode, what it does on stock Wasmtime,
//! and use no more of what a host limits.

mod meter;

use crate::compiler::{Compiler, Input, about};
use crate::options::Options;
use crate::{Status, complain, say, watchdog};
use anyhow::Result;
use looplift_wasmtime_adapter::{Adapter, Settings};
use looplift_wasmtime_host::{Bounds, Ending, Invocation, Mode, Program};
use meter::Meter;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The meter finds a loop that does not end, unless counting is what makes it end. So a plain run
/// is also given up after this many times stock's time, plus [`PATIENCE`].
const SLOWDOWN: u32 = 100;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Skip a program that needs more fuel than this on stock Wasmtime
    #[arg(long, value_name = "FUEL", conflicts_with = "fuel")]
    skip_above: Option<u64>,
    /// WASI commands (.wasm or .wat). Each runs once on stock Wasmtime, in the mode that --bounds
    /// names, then with looplift in all three, then on both with counters
    #[arg(required = true)]
    modules: Vec<PathBuf>,
}

pub fn main(args: &Args) -> Result<Status> {
    let settings = args.options.settings()?;
    let mut status = Status::Success;
    for path in &args.modules {
        let checked = Input::read(path).and_then(|all| about(path, check(args, &settings, &all)));
        status = status.max(match checked {
            Ok((status, verdict)) => {
                say(format!("{}: {verdict}", path.display())).map(|()| status)?
            }
            Err(error) => complain(&error),
        });
    }
    Ok(status)
}

fn check(args: &Args, settings: &Option<Settings>, input: &Input<'_>) -> Result<(Status, String)> {
    let mode = args.options.mode;
    let invocation = args.options.repeatable_invocation(input.path);
    let stock = Compiler::new(Mode { fuel: args.skip_above.or(mode.fuel), ..mode }, None);
    let (program, start) = (stock.program(input)?.0, Instant::now());
    let expected = program.run(&invocation)?;
    let limit = start.elapsed() * SLOWDOWN + PATIENCE;
    if args.skip_above.is_some() && expected.ending == Ending::OutOfFuel {
        return Ok((Status::Success, "skipped, runs too long".to_owned()));
    }
    let differs = |compiler, how| Ok((Status::Difference, format!("DIFFERS: {compiler}: {how}")));

    // Without --fuel or --epoch, the counted runs have both.
    let plain = mode.fuel.is_none() && !mode.epoch;
    let metered = if plain { Mode { fuel: Some(u64::MAX), epoch: true, ..mode } } else { mode };
    let counted = Compiler::new(Mode { bounds: Bounds::Guard, ..metered }, settings.clone());
    if let Some(excess) = compare_usage(&counted, input, &invocation)? {
        return differs(counted, excess);
    }

    let (mut loops, mut changed) = (0, 0);
    for bounds in Bounds::ALL {
        let compiler = Compiler::new(Mode { bounds, ..mode }, settings.clone());
        let ((program, cost), invocation) = (compiler.program(input)?, invocation.clone());
        let Some(outcome) = watchdog::within(limit, move || program.run(&invocation)) else {
            return differs(compiler, format!("does not end within {} s", limit.as_secs()));
        };
        if let Some(difference) = outcome?.difference(&expected) {
            return differs(compiler, difference);
        }
        loops = cost.statistics.loops;
        changed = cost.statistics.loops_changed.max(changed);
    }
    Ok((Status::Success, format!("same, {changed} of {loops} loops changed, {}", expected.ending)))
}

/// Runs the program with counters, on stock Wasmtime and with looplift, and says how they differ.
fn compare_usage(
    compiler: &Compiler,
    input: &Input<'_>,
    invocation: &Invocation,
) -> Result<Option<String>> {
    let run = |adapter, limit| {
        let meter = Arc::new(Meter::new(adapter, limit));
        let (artifact, _) = compiler.build(input, Some(meter.clone()))?;
        anyhow::Ok((Program::new(artifact, compiler.mode)?.run(invocation)?, meter.usage()))
    };
    let (expected, stock) = run(None, u64::MAX)?;
    let (outcome, usage) = run(compiler.settings.clone().map(Adapter::new), stock.hang_limit())?;
    // Frames differ, so a program that overflows its stack gets less far on one side.
    if expected.ending == Ending::Trap(wasmtime::Trap::StackOverflow.to_string()) {
        return Ok(None);
    }
    Ok(usage.excess(&stock, compiler.mode).or_else(|| outcome.difference(&expected)))
}
