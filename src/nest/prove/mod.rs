//! Reasoning about true integers: what is proved, and what the guard must check instead.

pub mod depend;
pub mod guard;
pub mod needs;
pub mod sample;

#[cfg(test)]
mod tests;
