//! Templates whose mistakes show only as a fault, each with the style that lets one happen.
//!
//! A random style seldom has trapping accesses, no extent and a read-only page all at once.

use super::ast::*;
use super::draft::Draft;
use super::singles::{Template, when};
use super::style::{MEMORY, Style};
use crate::fuzz::random::Random;
use cranelift_codegen::ir::Opcode::*;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};

pub type Scene = (&'static str, fn(&Random) -> Style, Template);

/// Each scene with its weight.
pub const SCENES: &[(usize, Scene)] = &[
    (8, ("skipped-access", Style::trapping, skipped_access)),
    (1, ("empty-triangle", Style::trusting, empty_triangle)),
    (1, ("static-cell", Style::fixed_wasm, static_cell)),
];

/// An access that some or all iterations skip, and that would fault if they did not.
fn skipped_access(d: &Draft) -> Vec<Stmt> {
    let (random, ty) = (d.random, d.int_type());
    let (a, sum) = (d.array_of(ty), d.variable(d.invariant(ty)));
    let add = |term| d.assign(&sum, sum.clone().plus(term));
    vec![d.each(0, |i| {
        let early = d.data(i).compare(IntCC::SignedLessThan, d.data(Affine::size(1)));
        let (element, cell) = (d.at(a, i), d.at(a, 0));
        let set = |place: &Expr| d.assign(place, d.data(i + random.between(0, 3)));
        match random.below(7) {
            0 => vec![when(early, add(element))],
            1 => vec![when(early, set(&element))],
            2 => {
                let never = d.data(i).compare(IntCC::SignedGreaterThan, d.data(Affine::size(1)));
                vec![add(cell.clone()), when(never, set(&cell))]
            }
            3 => {
                let either = Stmt::new(Kind::If, [d.data(i).with(Band, 1)]);
                vec![either.around(vec![set(&element)]).around(vec![set(&element)])]
            }
            4 => vec![add(element), add(d.at(a, i + random.between(1, 3)))],
            5 => vec![add(cell.clone()), Stmt::new(Kind::Break(0), [early]), set(&cell)],
            _ => vec![set(&d.at(d.array(), i)), d.assign(&cell, d.invariant(ty))],
        }
    })]
}

/// An offset that is loaded only in an inner loop, which may never run.
fn empty_triangle(d: &Draft) -> Vec<Stmt> {
    let (offsets, a, sum) = (d.array_of(I32), d.array_of(I64), d.variable(d.invariant(I64)));
    let inner = |j: &Affine| {
        let element = Expr { args: vec![d.at(offsets, 0)], ..d.at(a, j) };
        vec![d.assign(&sum, sum.clone().plus(element))]
    };
    vec![d.each(0, |i| vec![d.span(0, i, inner)])]
}

/// A global variable at the very end of a Wasm memory, or just past it.
fn static_cell(d: &Draft) -> Vec<Stmt> {
    let cells = d.declare(I64, Home::Static(MEMORY - d.style.data));
    let (cell, sum) = (d.at(cells, d.random.between(-2, 1)), d.variable(d.invariant(I64)));
    let place = d.random.pick(&[&sum, &cell]);
    let update = d.assign(place, sum.clone().plus(cell.clone()));
    vec![d.each(0, |_| vec![d.plain_statement(), when(d.rare_condition(), update)])]
}
