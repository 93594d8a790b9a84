//! Random polynomials, against evaluation in 128-bit arithmetic.

use crate::analysis::poly::{Poly, Symbol};
use crate::random::Random;

const SEEDS: u64 = 5000;
const SYMBOLS: usize = 3;

type Point = [i128; SYMBOLS];

/// The value at `point`, modulo 2^128.
fn value(poly: &Poly, point: Point) -> i128 {
    let terms = poly.terms().iter().map(|&(monomial, coefficient)| {
        monomial.symbols().fold(i128::from(coefficient), |x, s| x.wrapping_mul(point[s as usize]))
    });
    terms.fold(0, i128::wrapping_add)
}

fn number(random: &mut Random) -> i64 {
    match random.below(12) {
        0 => [i64::MIN, i64::MAX, 1 << 32, 1 << 62][random.below(4)],
        1 => random.next() as i64,
        _ => random.below(9) as i64 - 4,
    }
}

/// A random expression as a polynomial, and what its operations give at `point`.
fn expression(random: &mut Random, point: Point, depth: u32) -> (Poly, i128) {
    let (symbol, constant) = (random.below(SYMBOLS), number(random));
    if depth == 0 {
        return match random.below(3) {
            0 => (Poly::constant(constant), constant.into()),
            _ => (Poly::symbol(symbol as Symbol), point[symbol]),
        };
    }
    let (a, x) = expression(random, point, depth - 1);
    let (b, y) = expression(random, point, depth - 1);
    match (random.below(7), a.times(&b)) {
        (0 | 1, Some(product)) => (product, x.wrapping_mul(y)),
        (2, _) => (&a - &b, x.wrapping_sub(y)),
        (3, _) => (a.plus_scaled(&b, constant), x.wrapping_add(y.wrapping_mul(constant.into()))),
        (4, _) => (&-&a + constant, i128::from(constant).wrapping_sub(x)),
        _ => (&a + &b, x.wrapping_add(y)),
    }
}

/// A polynomial is right modulo 2^64, and altogether if it claims to be exact.
fn assert_gives(poly: &Poly, point: Point, expected: i128) {
    assert_eq!(value(poly, point) as u64, expected as u64, "{poly:?}");
    assert!(!poly.is_exact() || value(poly, point) == expected, "{poly:?}");
    assert!(poly.terms().is_sorted_by(|a, b| a.0 < b.0), "{poly:?}");
    assert!(poly.terms().iter().all(|term| term.1 != 0), "{poly:?}");
}

fn for_each_pair(mut check: impl FnMut(Point, (Poly, i128), (Poly, i128))) {
    for seed in 0..SEEDS {
        let mut random = Random(seed);
        let point = [(); SYMBOLS].map(|()| number(&mut random).into());
        check(point, expression(&mut random, point, 3), expression(&mut random, point, 2));
    }
}

#[test]
fn arithmetic_agrees_with_wide_integers() {
    let mut counts = [0, 0];
    for_each_pair(|point, (a, x), (b, _)| {
        assert_gives(&a, point, x);
        counts[usize::from(a.is_exact())] += 1;
        assert_eq!((&(&a + &b) - &b).terms(), a.terms());
        if let (Some(ab), Some(ba)) = (a.times(&b), b.times(&a)) {
            assert_eq!(ab.terms(), ba.terms());
        }
    });
    assert!(counts.iter().all(|&count| count > 100), "too few of one kind: {counts:?}");
}

#[test]
fn substitution_agrees_with_evaluation() {
    for_each_pair(|point, (a, _), (b, y)| {
        if let Some(result) = a.at(0, &b) {
            assert_gives(&result, point, value(&a, [y, point[1], point[2]]));
        }
    });
}

#[test]
fn the_parts_add_up() {
    for_each_pair(|point, (a, _), _| {
        let whole = value(&a, point);
        let varying = value(&a.coefficient(1), point).wrapping_mul(point[1]);
        assert_gives(&a.without(1), point, whole.wrapping_sub(varying));
        assert_gives(&a.variable_part(), point, whole.wrapping_sub(a.constant_term().into()));
        assert!(!a.without(1).mentions(1));
    });
}

#[test]
fn wrapping_and_division_keep_the_value() {
    for_each_pair(|point, (a, x), _| {
        assert_eq!(value(&a.clone().wrapped(8), point) as u8, x as u8);
        assert_eq!(value(&a.clone().wrapped(32), point) as u32, x as u32);
        for divisor in [-1, 0, 2, 3] {
            if let Some(quotient) = a.divided(divisor) {
                assert_eq!(value(&quotient, point).wrapping_mul(divisor.into()), value(&a, point));
            }
        }
    });
    assert_eq!(Poly::constant(6).divided(3), Some(Poly::constant(2)));
    assert_eq!(Poly::constant(i64::MIN).divided(-1), None);
}
