//! A loop optimizer for Cranelift IR.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod analysis;
mod driver;
mod facts;
mod ir;
mod mutants;
mod nest;
mod options;
mod pass;
mod report;
mod target;
mod transform;

pub use driver::Optimizer;
pub use facts::{Callee, Extent, Facts, Place, Source};
pub use options::{Level, Options, SettingError};
pub use pass::Pass;
pub use report::{Remark, Report};
