//! Templates that sit on the edge of one legality condition each, and fall on either side of it.

use super::ast::*;
use super::draft::Draft;
use super::singles::{Template, when};
use cranelift_codegen::ir::Opcode::*;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, I8, I8X16, I16, I32, I32X4, I64, I64X2, I128};

/// Each template with its weight and its name.
pub const TEMPLATES: &[(usize, (&str, Template))] = &[
    (3, ("pivot", pivot)),
    (3, ("chain", chain)),
    (4, ("same-cell", same_cell)),
    (3, ("like-statements", like_statements)),
    (3, ("locals", locals)),
    (3, ("leading", leading)),
    (3, ("updates", updates)),
    (2, ("odd-counters", odd_counters)),
    (2, ("narrow-limits", narrow_limits)),
    (2, ("reloads", reloads)),
    (3, ("odd-values", odd_values)),
    (1, ("implied-check", implied_check)),
];

/// Every iteration reads a cell that one of them stores.
fn pivot(d: &Draft) -> Vec<Stmt> {
    let (random, a) = (d.random, d.array());
    let cell = d.item(a, random.pick(&[d.size(1), random.between(0, 5).into()]));
    let sum = d.variable(d.invariant(cell.ty));
    vec![d.each(0, |i| {
        let update = |at: Affine| d.assign(&d.item(a, &at), d.item(a, &at).plus(cell.clone()));
        match random.below(3) {
            0 => vec![update(i.clone())],
            1 => vec![update(i.clone()), update(i + random.between(1, 3))],
            _ => vec![
                d.assign(&d.item(a, i), d.data(i)),
                d.assign(&sum, sum.clone().plus(cell.clone())),
            ],
        }
    })]
}

/// Each iteration loads what the one before stored, unless another store got there first.
fn chain(d: &Draft) -> Vec<Stmt> {
    let (random, a) = (d.random, d.array());
    let step = random.pick(&[1.into(), d.size(STRIDE), d.size(STRIDE) - 1]);
    vec![d.each(0, |i| {
        let at = i * &step;
        let next = d.combine(d.item(a, &at), d.invariant(d.lane));
        let mut body = vec![d.assign(&d.item(a, &at + &step), next)];
        if random.percent(60) {
            let other = d.item(random.pick(&[a, d.array()]), i + random.between(0, 2));
            body.insert(random.below(2), d.assign(&other, d.data(i)));
        }
        body
    })]
}

/// A cell is stored and then touched again, with something between that may see or change it.
fn same_cell(d: &Draft) -> Vec<Stmt> {
    let (random, a) = (d.random, d.array());
    let sum = d.variable(d.invariant(d.lane));
    vec![d.each(0, |i| {
        let cell = d.item(a, i);
        let other = d.item(random.pick(&[a, d.array()]), d.index());
        let read = |place: &Expr| d.assign(&sum, d.combine(sum.clone(), place.clone()));
        let between = match random.below(3) {
            0 => d.assign(&other, d.invariant(d.lane)),
            1 => read(&other),
            _ => Stmt::new(Kind::Break(0), [seldom(d, d.item(d.array(), i))]),
        };
        let last = random.pick(&[read(&cell), d.assign(&cell, d.invariant(d.lane))]);
        vec![d.assign(&cell, d.data(i)), between, last]
    })]
}

fn seldom(d: &Draft, element: Expr) -> Expr {
    d.cast(element, I32).with(Band, 15).compare(IntCC::Equal, Expr::constant(I32, 3))
}

/// Two copies of an iteration, as a scheduler leaves them: loads first, and terms in any order.
fn like_statements(d: &Draft) -> Vec<Stmt> {
    let (random, from, to) = (d.random, d.array_of(d.lane), d.array_of(d.lane));
    let values = [(); 2].map(|()| d.temporary(d.lane));
    let (sum, term) = (d.variable(d.invariant(d.lane)), d.invariant(d.lane));
    vec![d.each(0, |i| {
        let load = |at: usize| d.assign(&values[at], d.item(from, i * 2 + at as i64));
        let store = |at: usize, field: i64| {
            d.assign(&d.item(to, i * 2 + field), values[at].clone().plus(term.clone()))
        };
        let add = |at: usize| d.assign(&sum, sum.clone().plus(values[at].clone()));
        let mut uses = match random.percent(60) {
            true => vec![store(0, 0), store(1, random.pick(&[1, 1, 3, 41]))],
            false => vec![add(0), add(1)],
        };
        if random.percent(30) {
            uses.reverse();
        }
        [vec![load(0), load(1)], uses].concat()
    })]
}

/// Cells of a stack array, which lowering may reach through an address that has escaped.
fn locals(d: &Draft) -> Vec<Stmt> {
    let local = d.declare(d.lane, Home::Stack);
    vec![d.each(0, |i| {
        let cell = || d.at(local, d.random.between(0, 1));
        let statement = |_| d.assign(&cell(), cell().plus(d.cast(d.data(i + 1), d.lane)));
        (0..d.random.between(2, 3)).map(statement).collect()
    })]
}

/// Something invariant that could go before the loop, behind something that it must not overtake.
fn leading(d: &Draft) -> Vec<Stmt> {
    let (random, cell) = (d.random, d.at(d.array(), 0));
    let sum = d.variable(d.invariant(I64));
    let add = |term| d.assign(&sum, sum.clone().plus(d.cast(term, I64)));
    let scalar = || Expr::leaf(I64, Op::Scalar);
    vec![d.each(0, |i| {
        let check = |code, condition| Stmt::new(Kind::Check(code), [condition]);
        let first = match random.below(6) {
            0 => add(cell.clone()),
            1 => add(d.item(d.array(), i)),
            2 => d.assign(&d.item(d.array(), i), d.data(i)),
            3 => Stmt::new(Kind::Break(0), [d.data(i).compare(IntCC::Equal, d.data(0))]),
            _ => check(1, d.data(i).compare(IntCC::Equal, d.data(random.between(0, 1)))),
        };
        let second = match random.below(10) {
            0 | 1 => d.assign(&cell, d.invariant(cell.ty)),
            2 => add(d.at(d.array(), 0)),
            3 => add(Expr::constant(I64, 7).binary(Udiv, scalar())),
            // Only the least number overflows, and the scalar is often even.
            4 => when(d.rare_condition(), add(scalar().with(Ishl, 63).with(Sdiv, -1))),
            5 => Stmt::new(Kind::Break(0), [d.invariant_condition()]),
            8 => add(d.at(d.declare(I64, Home::Table), 0)),
            6 | 7 => add(Expr { ty: I64, op: Op::Call(Callee::Partial), args: vec![scalar()] }),
            _ => check(2, d.invariant_condition()),
        };
        vec![first, second]
    })]
}

/// Updates of one variable that are nearly a reduction.
fn updates(d: &Draft) -> Vec<Stmt> {
    let (random, ty) = (d.random, d.int_type());
    let (a, sum) = (d.array_of(ty), d.variable(d.invariant(ty)));
    let saved = d.temporary(ty);
    let update = |old: &Expr, i: &Affine| {
        old.clone().binary(random.pick(&[Iadd, Bxor]), d.cast(d.item(a, i), ty))
    };
    vec![d.each(0, |i| {
        let inner = |body: &dyn Fn(&Affine) -> Expr| d.each(1, |j| vec![d.assign(&sum, body(j))]);
        match random.below(5) {
            0 => vec![d.assign(&sum, update(&sum, i)), d.assign(&sum, update(&sum, &(i + 1)))],
            1 => vec![d.assign(&sum, d.condition().select(update(&sum, i), update(&sum, i)))],
            2 => vec![d.assign(&saved, sum.clone()), inner(&|j| update(&saved, j))],
            3 => vec![d.assign(&sum, update(&sum, i).with(Iadd, 3))],
            _ => vec![when(d.condition(), d.assign(&sum, d.item(a, i)))],
        }
    })]
}

/// A counter's previous value, and `|` where an addition may have been meant.
fn odd_counters(d: &Draft) -> Vec<Stmt> {
    let (random, index, a) = (d.random, d.style.index, d.array());
    let previous = d.variable(Expr::constant(index, random.pick(&[-1, 0, 5])));
    vec![d.each(0, |i| {
        let odd = d.data(i * 2 + d.size(1)).with(Bor, 1);
        let limit = d.data(d.size(1) + 2 * random.between(0, 9) + 1);
        let cc = IntCC::UnsignedGreaterThanOrEqual;
        match random.percent(50) {
            true => vec![d.assign(&d.item(a, i), previous.clone()), d.assign(&previous, d.data(i))],
            false => vec![
                Stmt::new(Kind::Check(1), [odd.compare(cc, limit)]),
                d.assign(&d.item(a, i), d.data(i)),
            ],
        }
    })]
}

/// Narrow elements whose ranges decide which narrow vector operation is exact.
fn narrow_limits(d: &Draft) -> Vec<Stmt> {
    let (random, ty) = (d.random, d.random.pick(&[I8, I16]));
    let [a, b] = [(); 2].map(|()| d.array_of(ty));
    vec![d.each(0, |i| {
        let [x, y] = [a, b].map(|array| d.cast(d.item(array, i), I32));
        let value = match random.below(3) {
            0 => x.with(Band, 0xffff).with(Udiv, random.pick(&[7, 14, 19, 101, 255, 1000])),
            1 => x.binary(random.pick(&[Smin, Smax]), y),
            _ => x.compare(random.pick(IntCC::all()), y),
        };
        vec![d.assign(&d.item(a, i), value)]
    })]
}

/// A second load of one address, after a store or a fill that may have changed it.
fn reloads(d: &Draft) -> Vec<Stmt> {
    let (random, a) = (d.random, d.array_of(I64));
    let (sum, first) = (d.variable(d.invariant(I64)), d.variable(d.invariant(I64)));
    let mix = |term| d.assign(&sum, sum.clone().with(Imul, 3).plus(d.cast(term, I64)));
    match random.below(3) {
        0 => vec![d.each(0, |i| {
            let load = when(first.clone().with(Band, 1), d.assign(&first, d.item(a, i)));
            let store = d.assign(&d.item(random.pick(&[a, d.array()]), i), d.data(i));
            vec![d.assign(&first, d.item(a, i)), store, load, mix(first.clone())]
        })],
        1 => {
            let (index, kept) = (d.at(d.array_of(I32), 0), d.temporary(I32));
            let at = |index: &Expr, offset| Expr { args: vec![index.clone()], ..d.at(a, offset) };
            let body = |i: &Affine| {
                let store = d.assign(&at(&index, 1), d.data(i));
                vec![mix(at(&kept, 0)), store, d.assign(&index, d.data(i))]
            };
            vec![d.assign(&kept, index.clone()), d.each(0, body)]
        }
        _ => vec![d.each(0, |i| {
            let (cell, length) = (d.at(a, random.between(0, 40)), random.between(30, 50));
            let fill = d.span(0, length, |j| vec![d.assign(&d.at(a, j), Expr::constant(I64, 0))]);
            vec![d.assign(&cell, d.data(i + 1)), fill, mix(cell)]
        })],
    }
}

/// A counter that comes round, a truth that is not 1, and a NaN that any operation would change.
fn odd_values(d: &Draft) -> Vec<Stmt> {
    let (random, sum) = (d.random, d.variable(d.invariant(I64)));
    let mix = |term| d.assign(&sum, sum.clone().with(Imul, 3).plus(d.cast(term, I64)));
    match random.below(3) {
        0 => {
            let phase = d.variable(d.invariant(I8));
            let step = d.assign(&phase, phase.clone().with(Iadd, random.pick(&[1, 8, 32, 64])));
            vec![d.each(0, |_| vec![mix(phase.clone()), step])]
        }
        1 => vec![d.each(0, |i| {
            let (found, zero) = (d.temporary(I32), Expr::constant(I32, 0));
            let search = d.each(1, |j| {
                let bits = d.cast(d.at(d.array(), i + j), I32).with(Band, 3);
                let leave = Stmt::new(Kind::Break(0), [found.clone()]);
                vec![d.assign(&found, bits), leave, d.assign(&found, zero.clone())]
            });
            let is_one = found.clone().compare(IntCC::Equal, Expr::constant(I32, 1));
            vec![d.assign(&found, zero), search, when(is_one, mix(d.data(i)))]
        })],
        _ => {
            let total = d.variable(Expr::constant(I32, 0x7fa0_0001).unary(Bitcast, F32));
            vec![d.each(0, |i| {
                let next = total.clone().plus(d.cast(d.item(d.array(), i), F32));
                vec![d.assign(&total, d.rare_condition().select(next, total.clone()))]
            })]
        }
    }
}

/// A check in an inner loop, under a branch on the outer counter that may or may not imply it.
fn implied_check(d: &Draft) -> Vec<Stmt> {
    let (random, index) = (d.random, d.style.index);
    let greatest = i64::MAX >> (64 - index.bits());
    vec![d.each(0, |i| {
        let compare =
            |cc, limits: &[i64]| d.data(i).compare(cc, Expr::constant(index, random.pick(limits)));
        let check = Stmt::new(Kind::Check(1), [compare(IntCC::SignedGreaterThan, &[-5, 3, 4, 9])]);
        let inner = d.each(1, |j| vec![check, d.assign(&d.at(d.array(), j), d.data(i))]);
        vec![when(compare(IntCC::SignedLessThan, &[5, greatest]), inner)]
    })]
}

/// A loop over 128-bit integers or vectors. It must be the whole kernel, as other templates and
/// mutations choose operations that these types lack.
pub fn wide(d: &Draft) -> Vec<Stmt> {
    let (random, ty) = (d.random, d.random.pick(&[I128, I128, I8X16, I32X4, I64X2]));
    let widened = |value: Expr| match ty {
        I128 => d.cast(d.cast(value, I64), I128),
        _ => d.cast(value, ty.lane_type()).unary(Splat, ty),
    };
    let scalar = || widened(Expr::leaf(I64, Op::Scalar));
    let (a, b, sum) = (d.array_of(ty), d.array_of(ty), d.variable(scalar()));
    let join = |x: Expr, y: Expr| x.binary(random.pick(&[Iadd, Iadd, Isub, Bxor, Band]), y);
    let statement = |i: &Affine| {
        let place = random.pick(&[sum.clone(), d.at(a, i), d.at(a, i + 1), d.at(a, 0)]);
        let term = random.pick(&[d.at(a, i), d.at(b, i), d.at(b, 0), widened(d.data(i)), scalar()]);
        let update = d.assign(&place, join(place.clone(), term));
        if random.percent(20) { when(d.invariant_condition(), update) } else { update }
    };
    vec![d.each(0, |i| (0..random.between(1, 2)).map(|_| statement(i)).collect())]
}
