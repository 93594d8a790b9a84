//! The transforms of the CFG tier, and the unit of work that they and the nest tier edit.

pub mod barriers;
pub mod canonical;
pub mod checks;
pub mod delete;
pub mod dispatch;
pub mod exit_test;
pub mod exits;
pub mod expand;
pub mod flags;
pub mod fma;
pub mod if_convert;
pub mod indvars;
pub mod invariant;
pub mod latch;
pub mod lcssa;
pub mod licm;
pub mod peel;
pub mod promote;
pub mod rotate;
pub mod side_exits;
pub mod simplify;
pub mod snapshot;
pub mod thread;
pub mod unit;
pub mod unroll;
pub mod unswitch;
