//! Analyses. They read the function and never change it.

pub mod alias;
pub mod dominators;
pub mod flow;
pub mod poly;
pub mod slots;
