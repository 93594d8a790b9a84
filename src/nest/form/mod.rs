//! The form of a nest: a tree of statements over a shared graph of pure expressions.

pub mod build;
pub mod kernel;
pub mod lanes;
pub mod nodes;
pub mod prices;
mod ranges;
pub mod rewrite;
pub mod sample;
pub mod set;
pub mod tree;
pub mod variables;
