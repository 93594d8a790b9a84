//! `wast`: specification scripts must pass wherever they pass on stock Wasmtime.

use crate::compiler::Input;
use crate::options::Options;
use crate::{Status, complain, one_line, say, watchdog};
use anyhow::{Context, Result};
use looplift_wasmtime_adapter::{Adapter, Settings};
use looplift_wasmtime_host::{Plugin, engine, run_script};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Do not count a script as failed if it fails without looplift too
    #[arg(long)]
    skip_stock_failures: bool,
    /// Count a script as failed if it runs this long
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = watchdog::seconds)]
    timeout: Duration,
    /// The .wast files
    #[arg(required = true)]
    scripts: Vec<PathBuf>,
}

pub fn main(args: &Args) -> Result<Status> {
    let settings = args.options.settings()?;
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
        let Err(error) = run(&input, args, settings.as_ref()) else {
            passed += 1;
            continue;
        };
        let stock_fails = settings.is_none() || run(&input, args, None).is_err();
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

fn run(script: &Input<'_>, args: &Args, settings: Option<&Settings>) -> Result<()> {
    let mode = args.options.mode;
    // The core scripts assert that what a proposal adds is invalid, so as in the specification's
    // own layout a proposal is on only for the scripts in its directory.
    let under = |name: &str| script.path.iter().any(|part| part == name);
    let mut config = mode.config();
    config.wasm_custom_page_sizes(under("custom-page-sizes"));
    config.wasm_wide_arithmetic(under("wide-arithmetic"));
    let plugin = settings.map(|all| Arc::new(Adapter::new(all.clone())) as Arc<dyn Plugin>);
    let (engine, path, text) =
        (engine(&config, plugin)?, script.path.to_owned(), script.bytes.clone());
    watchdog::within(args.timeout, move || run_script(&engine, mode, &path, &text))
        .with_context(|| format!("it does not end within {:?}", args.timeout))?
}
