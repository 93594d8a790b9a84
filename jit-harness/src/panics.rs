//! Turns a panic in the optimizer or in Cranelift into a message.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static MESSAGE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs `work`. A panic becomes its message and location, and is printed only if
/// `RUST_BACKTRACE` is `full`.
pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let default = panic::take_hook();
        let verbose = std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value == "full");
        panic::set_hook(Box::new(move |info| {
            let place = info.location().map(|at| at.to_string()).unwrap_or_default();
            MESSAGE.set(format!("{place}: {}", info.payload_as_str().unwrap_or("panic")));
            if verbose || !CATCHING.get() {
                default(info);
            }
        }));
    });
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHING.set(outer);
    result.map_err(|_| MESSAGE.take())
}
