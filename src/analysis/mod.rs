//! Analyses. They read the function and never change it.

pub mod accessible;
pub mod alias;
pub mod dominators;
pub mod failure;
pub mod flow;
pub mod frequency;
pub mod matches;
pub mod poly;
pub mod promotion;
pub mod remainder;
pub mod scev;
pub mod survey;

#[cfg(test)]
mod tests;
