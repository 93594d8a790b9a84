//! Runs a script of the WebAssembly specification.

use crate::Mode;
use anyhow::Result;
use std::path::Path;
use wasmtime::Engine;
use wasmtime_wast::{Async, SpectestConfig, WastContext};

/// Runs the `.wast` script `text` up to its first failure. `mode` must have configured `engine`.
pub fn run_script(engine: &Engine, mode: Mode, path: &Path, text: &[u8]) -> Result<()> {
    mode.start_clock(engine);
    let mut context = WastContext::new(engine, Async::No, move |store| mode.prepare(store));
    context
        .register_spectest(&SpectestConfig { use_shared_memory: true, suppress_prints: true })?;
    // Wasmtime rejects an invalid module in words of its own. The messages of traps still count.
    context.generate_dwarf(false).ignore_error_messages(true);
    Ok(context.run_wast(&path.to_string_lossy(), text)?)
}
