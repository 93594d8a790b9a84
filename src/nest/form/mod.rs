//! The lifted form of a nest: a tree of statements over a shared graph of pure expressions.

pub mod build;
pub mod nodes;
mod ranges;
pub mod rewrite;
pub mod set;
pub mod tree;
