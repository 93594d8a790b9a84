//! `wast`: specification scripts must pass wherever they pass on stock Wasmtime.

use crate::compiler::Input;
use crate::options::Options;
use crate::{Status, complain, one_line, say};
use anyhow::Result;
use looplift_wasmtime_adapter::{Adapter, Settings};
use looplift_wasmtime_host::{Mode, Plugin, engine, run_script};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Do not count a script as failed if it fails without looplift too
    #[arg(long)]
    skip_stock_failures: bool,
    /// The .wast files
    #[arg(required = true)]
    scripts: Vec<PathBuf>,
}

pub fn main(args: &Args) -> Result<Status> {
    let (mode, settings) = (args.options.mode, args.options.settings()?);
    let mut status = Status::Success;
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for path in &args.scripts {
        let input = match Input::read(path) {
            Ok(input) => input,
            Err(error) => {
                status = status.max(complain(&error));
                continue;
            }
        };
        let Err(error) = run(&input, mode, settings.as_ref()) else {
            passed += 1;
            continue;
        };
        let stock_fails = settings.is_none() || run(&input, mode, None).is_err();
        let verdict = if stock_fails { "fails on stock Wasmtime" } else { "FAILS with looplift" };
        say(format_args!("{}: {verdict}: {}", path.display(), one_line(&error)))?;
        if stock_fails && args.skip_stock_failures {
            skipped += 1;
        } else {
            failed += 1;
            status = Status::Difference;
        }
    }
    say(format_args!("{passed} passed, {failed} failed, {skipped} skipped"))?;
    Ok(status)
}

fn run(script: &Input<'_>, mode: Mode, settings: Option<&Settings>) -> Result<()> {
    // The core scripts assert that what a proposal adds is invalid, so as in the specification's
    // own layout a proposal is on only for the scripts in its directory.
    let under = |name: &str| script.path.iter().any(|part| part == name);
    let mut config = mode.config();
    config.wasm_custom_page_sizes(under("custom-page-sizes"));
    config.wasm_wide_arithmetic(under("wide-arithmetic"));
    let plugin = settings.map(|all| Arc::new(Adapter::new(all.clone())) as Arc<dyn Plugin>);
    run_script(&engine(&config, plugin)?, mode, script.path, &script.bytes)
}
