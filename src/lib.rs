//! A loop optimizer for Cranelift IR: one call between building a function and compiling it.
//!
//! The optimized function returns the same bits or traps with the same code, makes the same calls,
//! and has the same memory at every call, trap and return. [`Facts`] state what CLIF cannot, and
//! permit more. [`Options`] choose the transforms and budgets. The [`Report`] says what happened to
//! each loop, and what would unblock it.
//!
//! It is built for Cranelift 0.135. For another series, turn default features off and name one of
//! `cranelift-133` to `cranelift-138`.
//!
//! ```
//! use cranelift_codegen::{Context, settings, settings::Configurable};
//!
//! let mut flags = settings::builder();
//! flags.set("opt_level", "speed")?;
//! let isa = cranelift_native::builder()?.finish(settings::Flags::new(flags))?;
//! // The sum of 0..=n.
//! let clif = "function %sum(i64) -> i64 {
//!     block0(v0: i64):
//!         v1 = iconst.i64 0
//!         v2 = iconst.i64 1
//!         jump block1(v1, v1)
//!     block1(v3: i64, v4: i64):
//!         v5 = iadd v4, v3
//!         v6 = iadd v3, v2
//!         v7 = icmp ne v3, v0
//!         brif v7, block1(v6, v5), block2
//!     block2:
//!         return v5
//!     }";
//! let mut context = Context::for_function(cranelift_reader::parse_functions(clif)?.remove(0));
//!
//! let mut optimizer = looplift::Optimizer::new(&*isa); // Keep it for the next function.
//! let report = optimizer.run(&mut context.func);
//! context.compile(&*isa, &mut Default::default()).map_err(|error| error.inner)?;
//!
//! assert!(report.to_string().starts_with("block1: applied delete [loop-deleted]"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]
#![warn(missing_docs)]

// The rest of the crate knows the chosen series by the usual names.
#[cfg(feature = "cranelift-135")]
pub extern crate cranelift_codegen;
#[cfg(feature = "cranelift-133")]
pub extern crate cranelift_codegen_133 as cranelift_codegen;
#[cfg(feature = "cranelift-134")]
pub extern crate cranelift_codegen_134 as cranelift_codegen;
#[cfg(feature = "cranelift-136")]
pub extern crate cranelift_codegen_136 as cranelift_codegen;
#[cfg(feature = "cranelift-137")]
pub extern crate cranelift_codegen_137 as cranelift_codegen;
#[cfg(feature = "cranelift-138")]
pub extern crate cranelift_codegen_138 as cranelift_codegen;
#[cfg(feature = "cranelift-133")]
extern crate cranelift_entity_133 as cranelift_entity;
#[cfg(feature = "cranelift-134")]
extern crate cranelift_entity_134 as cranelift_entity;
#[cfg(feature = "cranelift-136")]
extern crate cranelift_entity_136 as cranelift_entity;
#[cfg(feature = "cranelift-137")]
extern crate cranelift_entity_137 as cranelift_entity;
#[cfg(feature = "cranelift-138")]
extern crate cranelift_entity_138 as cranelift_entity;

mod analysis;
mod driver;
mod facts;
mod hint;
mod ir;
mod machine;
#[cfg(not(feature = "mutants"))]
mod mutants;
#[cfg(feature = "mutants")]
pub mod mutants;
mod nest;
mod options;
mod pack;
mod pass;
mod random;
mod report;
mod target;
mod transform;

pub use driver::Optimizer;
pub use facts::{Callee, Extent, Facts, LoopHint, NamedCallees, Place, Source};
pub use options::{Level, Options, SettingError};
pub use pass::Pass;
pub use report::{Remark, Report};

// Embedders compile on many threads, with an optimizer for each.
const _: () = {
    const fn is_send<T: Send>() {}
    is_send::<(Optimizer, Options, Level, Pass, SettingError)>();
    is_send::<(Facts, Callee, Extent, Place, Source, Report, Remark)>();
};
