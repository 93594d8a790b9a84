//! Engines, WASI and specification scripts for `looplift-wasmtime`.
//!
//! Instantiating WASI's generic code is slow, so it happens here, in a crate that does not depend
//! on looplift and is not rebuilt with it.
#![deny(unsafe_code)]
#![warn(missing_docs)]

mod artifact;
mod clock;
mod mode;
mod program;
mod script;

pub use artifact::Artifact;
pub use clock::cpu_time;
pub use looplift_wasmtime_hook::Plugin;
pub use mode::{Bounds, Mode, engine};
pub use program::{Ending, Invocation, Outcome, Program};
pub use script::run_script;
