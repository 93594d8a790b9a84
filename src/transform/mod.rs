//! The transforms of the CFG tier, and the unit of work that they and the nest tier edit.

pub mod canonical;
pub mod lcssa;
pub mod simplify;
pub mod unit;
pub mod unroll;
