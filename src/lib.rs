//! A loop optimizer for Cranelift IR.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod driver;
mod facts;
mod options;
mod pass;
mod report;

pub use driver::Optimizer;
pub use facts::{Callee, Extent, Facts, Place, Source};
pub use options::{Level, Options, SettingError};
pub use pass::Pass;
pub use report::{Remark, Report};
