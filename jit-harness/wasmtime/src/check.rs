//! `check`: a program must do under looplift, in every bounds mode, what it does on stock Wasmtime.

use crate::compiler::{Compiler, Input, about};
use crate::options::Options;
use crate::{Status, complain, say};
use anyhow::Result;
use looplift_wasmtime_adapter::Settings;
use looplift_wasmtime_host::{Bounds, Ending, Mode};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Skip a program that needs more fuel than this on stock Wasmtime
    #[arg(long, value_name = "FUEL", conflicts_with = "fuel")]
    skip_above: Option<u64>,
    /// WASI commands (.wasm or .wat). Each runs once on stock Wasmtime, in the mode that --bounds
    /// names, then with looplift in all three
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
    let expected = stock.program(input)?.0.run(&invocation)?;
    if args.skip_above.is_some() && expected.ending == Ending::OutOfFuel {
        return Ok((Status::Success, "skipped, runs too long".to_owned()));
    }
    let (mut loops, mut changed) = (0, 0);
    for bounds in Bounds::ALL {
        let compiler = Compiler::new(Mode { bounds, ..mode }, settings.clone());
        let (program, cost) = compiler.program(input)?;
        if let Some(difference) = program.run(&invocation)?.difference(&expected) {
            return Ok((Status::Difference, format!("DIFFERS: {compiler}: {difference}")));
        }
        loops = cost.statistics.loops;
        changed = cost.statistics.loops_changed.max(changed);
    }
    Ok((Status::Success, format!("same, {changed} of {loops} loops changed, {}", expected.ending)))
}
