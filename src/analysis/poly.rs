//! Polynomials with integer coefficients over numbered symbols.
//!
//! Arithmetic is always right modulo 2^64, which is what program values need. It is also right
//! over the true integers unless [`Poly::is_exact`] says that a coefficient overflowed.

use crate::ir::fold::signed;
use smallvec::SmallVec;
use std::cmp::Ordering;
use std::ops::{Add, Mul, Neg, Sub};

/// A variable. Its meaning is up to whoever builds the polynomial.
pub type Symbol = u32;

/// Covers the address of an element in an array of four dimensions.
const MAX_DEGREE: usize = 4;
/// Keeps each operation cheap, and repeated squaring from exploding.
const MAX_TERMS: usize = 24;

/// A product of symbols: each plus one, in descending order, padded with zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Monomial([u32; MAX_DEGREE]);

impl Monomial {
    pub const ONE: Monomial = Monomial([0; MAX_DEGREE]);

    pub fn of(symbol: Symbol) -> Self {
        Monomial([symbol + 1, 0, 0, 0])
    }

    /// The factors, a repeated one as often as it occurs.
    pub fn symbols(self) -> impl Iterator<Item = Symbol> {
        self.0.into_iter().take_while(|&entry| entry != 0).map(|entry| entry - 1)
    }

    pub fn degree(self) -> usize {
        self.symbols().count()
    }

    fn times(mut self, other: Monomial) -> Option<Monomial> {
        let degree = self.degree();
        for (index, symbol) in other.symbols().enumerate() {
            *self.0.get_mut(degree + index)? = symbol + 1;
        }
        self.0.sort_unstable_by(|a, b| b.cmp(a));
        Some(self)
    }

    /// The monomial with one factor `symbol` removed, if it has one.
    pub fn without(mut self, symbol: Symbol) -> Option<Monomial> {
        let index = self.0.iter().position(|&entry| entry == symbol + 1)?;
        self.0.copy_within(index + 1.., index);
        self.0[MAX_DEGREE - 1] = 0;
        Some(self)
    }
}

/// A sum of terms, kept sorted and free of zeros so that equal polynomials compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Poly {
    terms: SmallVec<[(Monomial, i64); 3]>,
    overflowed: bool,
}

impl Poly {
    pub fn term(monomial: Monomial, coefficient: i64) -> Self {
        let terms = (coefficient != 0).then_some((monomial, coefficient));
        Poly { terms: terms.into_iter().collect(), overflowed: false }
    }

    pub fn constant(value: i64) -> Self {
        Poly::term(Monomial::ONE, value)
    }

    pub fn symbol(symbol: Symbol) -> Self {
        Poly::term(Monomial::of(symbol), 1)
    }

    /// The terms, the constant one first.
    pub fn terms(&self) -> &[(Monomial, i64)] {
        &self.terms
    }

    pub fn is_zero(&self) -> bool {
        self.terms.is_empty()
    }

    /// Whether the coefficients are the true results of the operations that made them.
    pub fn is_exact(&self) -> bool {
        !self.overflowed
    }

    /// Whether it is small enough to keep working with.
    pub fn is_small(&self) -> bool {
        self.terms.len() <= MAX_TERMS
    }

    pub fn constant_term(&self) -> i64 {
        self.terms.first().filter(|term| term.0 == Monomial::ONE).map_or(0, |term| term.1)
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.terms.iter().all(|term| term.0 == Monomial::ONE).then(|| self.constant_term())
    }

    /// The symbol that the polynomial is, if it is exactly one.
    pub fn as_symbol(&self) -> Option<Symbol> {
        match self.terms[..] {
            [(monomial, 1)] if monomial.degree() == 1 => monomial.symbols().next(),
            _ => None,
        }
    }

    /// Every occurrence of a symbol.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol> {
        self.terms.iter().flat_map(|term| term.0.symbols())
    }

    pub fn mentions(&self, symbol: Symbol) -> bool {
        self.symbols().any(|other| other == symbol)
    }

    /// The terms that `keep` accepts.
    pub fn filter(&self, mut keep: impl FnMut(Monomial, i64) -> bool) -> Poly {
        let terms = self.terms.iter().copied().filter(|term| keep(term.0, term.1)).collect();
        Poly { terms, overflowed: self.overflowed }
    }

    /// All but the constant term.
    pub fn variable_part(&self) -> Poly {
        self.filter(|monomial, _| monomial != Monomial::ONE)
    }

    /// The `c` in `self = c * symbol + rest`, where `rest` does not mention `symbol`.
    pub fn coefficient(&self, symbol: Symbol) -> Poly {
        let terms = self.terms.iter().filter_map(|term| Some((term.0.without(symbol)?, term.1)));
        let mut terms: SmallVec<_> = terms.collect();
        terms.sort_unstable();
        Poly { terms, overflowed: self.overflowed }
    }

    /// The value when `symbol` is zero.
    pub fn without(&self, symbol: Symbol) -> Poly {
        self.filter(|monomial, _| monomial.without(symbol).is_none())
    }

    /// The same value modulo 2^`bits`, with each coefficient the signed number nearest zero.
    pub fn wrapped(mut self, bits: u32) -> Poly {
        self.terms.retain(|term| {
            term.1 = signed(term.1 as u64, bits);
            term.1 != 0
        });
        self.overflowed = false;
        self
    }

    /// The quotient, if `divisor` divides every coefficient.
    pub fn divided(&self, divisor: i64) -> Option<Poly> {
        let mut quotient = self.clone();
        for term in &mut quotient.terms {
            (term.1.checked_rem(divisor)? == 0).then(|| term.1 /= divisor)?;
        }
        Some(quotient)
    }

    /// `self + other * factor`.
    pub fn plus_scaled(&self, other: &Poly, factor: i64) -> Poly {
        let mut sum =
            Poly { terms: SmallVec::new(), overflowed: self.overflowed | other.overflowed };
        let (mut left, mut right) = (&self.terms[..], &other.terms[..]);
        loop {
            let order = match (left.first(), right.first()) {
                (Some(a), Some(b)) => a.0.cmp(&b.0),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
                (None, None) => return sum,
            };
            let (mut monomial, mut exact) = (Monomial::ONE, 0i128);
            if order.is_le() {
                (monomial, exact, left) = (left[0].0, left[0].1.into(), &left[1..]);
            }
            if order.is_ge() {
                exact += i128::from(right[0].1) * i128::from(factor);
                (monomial, right) = (right[0].0, &right[1..]);
            }
            sum.overflowed |= i128::from(exact as i64) != exact;
            if exact as i64 != 0 {
                sum.terms.push((monomial, exact as i64));
            }
        }
    }

    /// The product, unless its degree or size is out of bounds.
    pub fn times(&self, other: &Poly) -> Option<Poly> {
        let mut product =
            Poly { terms: SmallVec::new(), overflowed: self.overflowed | other.overflowed };
        for &(monomial, coefficient) in &other.terms {
            let terms = self.terms.iter().map(|term| Some((term.0.times(monomial)?, term.1)));
            let mut shifted = Poly { terms: terms.collect::<Option<_>>()?, overflowed: false };
            shifted.terms.sort_unstable();
            product = product.plus_scaled(&shifted, coefficient);
        }
        product.is_small().then_some(product)
    }

    /// Replaces each symbol for which `replacement` gives a polynomial, all at once.
    pub fn substituted(&self, mut replacement: impl FnMut(Symbol) -> Option<Poly>) -> Option<Poly> {
        let mut sum = Poly { terms: SmallVec::new(), overflowed: self.overflowed };
        for &(monomial, coefficient) in &self.terms {
            let mut factors = monomial.symbols().map(|s| replacement(s).unwrap_or(Poly::symbol(s)));
            let first = factors.next().unwrap_or(Poly::constant(1));
            let product = factors.try_fold(first, |product, factor| product.times(&factor))?;
            sum = sum.plus_scaled(&product, coefficient);
        }
        sum.is_small().then_some(sum)
    }

    /// The value when `symbol` is `value`.
    pub fn at(&self, symbol: Symbol, value: &Poly) -> Option<Poly> {
        if !self.mentions(symbol) {
            return Some(self.clone());
        }
        self.substituted(|other| (other == symbol).then(|| value.clone()))
    }
}

impl Add<&Poly> for &Poly {
    type Output = Poly;
    fn add(self, other: &Poly) -> Poly {
        self.plus_scaled(other, 1)
    }
}

impl Sub<&Poly> for &Poly {
    type Output = Poly;
    fn sub(self, other: &Poly) -> Poly {
        self.plus_scaled(other, -1)
    }
}

impl Add<i64> for &Poly {
    type Output = Poly;
    fn add(self, constant: i64) -> Poly {
        self + &Poly::constant(constant)
    }
}

impl Mul<i64> for &Poly {
    type Output = Poly;
    fn mul(self, factor: i64) -> Poly {
        Poly::default().plus_scaled(self, factor)
    }
}

impl Neg for &Poly {
    type Output = Poly;
    fn neg(self) -> Poly {
        self * -1
    }
}
