//! Seeded tests of the analyses against independent answers.

mod graphs;
mod polynomials;
