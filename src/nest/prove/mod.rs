//! Reasoning about true integers. A prover changes nothing: it returns what it had to assume.

mod claims;
pub mod guard;

pub use claims::{Proof, Space, Trust, bounded, claim, greatest, least, legal, require};
