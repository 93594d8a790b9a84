//! Compiles a case for this machine and runs it where it can do little harm.

mod arena;
mod handlers;
mod imports;
mod log;
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod machine;
mod program;
mod sandbox;
mod signals;
mod tally;
mod throw;

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("the harness catches traps on x86-64 and aarch64 Linux only");

pub use arena::Arena;
pub use imports::take_guard_counts;
pub use log::CallLog;
pub use program::{Program, compile, disassemble, frame_size, loses_a_store};
pub use sandbox::{Outcome, Sandbox, Trace, trampoline};
pub use tally::{Event, Tally};
