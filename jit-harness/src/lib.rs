//! Checks and measures looplift's transforms on native code.
//!
//! ```
//! use looplift_cli::{Case, Settings, oracle};
//!
//! let text = "; call: %id(7) == 7\nfunction %id(i64) -> i64 {\nblock0(v0: i64):\nreturn v0\n}";
//! let case = Case::parse("id.clif", text)?;
//! let settings = Settings::default();
//! let verdict = oracle::check(&case, &settings.options(&case), &settings.target(&case)?);
//! assert!(verdict.failure.is_none());
//! # anyhow::Ok(())
//! ```

pub mod bench;
mod blame;
pub mod case;
pub mod cli;
pub mod cross;
pub mod expect;
pub mod failure;
pub mod filetest;
pub mod fuzz;
pub mod guarantees;
pub mod html;
pub mod jit;
mod machine_code;
pub mod optimize;
pub mod oracle;
pub mod panics;
pub mod reduce;
pub mod remarks;
pub mod scaling;
pub mod settings;
pub mod target;

pub use case::Case;
pub use settings::Settings;
pub use target::Target;
