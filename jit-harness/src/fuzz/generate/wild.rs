//! Counters of any width, step and comparison, which may wrap.
//!
//! Nothing about such a loop promises that it ends, so each call's values are simulated first.

use crate::fuzz::random::Random;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Type, types};

/// Enough for an 8-bit counter to go all the way round.
const MAX_TRIPS: usize = 300;

/// The start, the bound and the step.
pub type Values = [i64; 3];

#[derive(Clone, Debug)]
pub struct Wild {
    pub ty: Type,
    /// The loop goes on while `counter cc bound`.
    pub cc: IntCC,
    pub bottom_tested: bool,
    /// Whether a test at the bottom sees the counter before its step.
    pub tests_old: bool,
    /// Whether the counter is extended as a signed number.
    pub signed: bool,
    /// Whether the counter is extended to 64 bits, the type of the bound, for the test.
    pub tests_wide: bool,
    /// Whether the body indexes with the counter, and not with the number of the iteration.
    pub indexes: bool,
    /// Which of the values are constants in the code.
    pub fixed: [bool; 3],
    /// Values with which the loop ends.
    pub witness: Values,
}

/// The low `bits` of `value`, extended.
pub fn extend(value: i64, bits: u32, signed: bool) -> i64 {
    let high = value << (64 - bits);
    if signed { high >> (64 - bits) } else { (high as u64 >> (64 - bits)) as i64 }
}

/// Whether `a cc b`, for numbers of this width.
pub fn holds(cc: IntCC, a: i64, b: i64, bits: u32) -> bool {
    let (a, b) = (a << (64 - bits), b << (64 - bits));
    let order = if cc == cc.unsigned() { (a as u64).cmp(&(b as u64)) } else { a.cmp(&b) };
    match cc.unsigned() {
        IntCC::Equal => order.is_eq(),
        IntCC::NotEqual => order.is_ne(),
        IntCC::UnsignedLessThan => order.is_lt(),
        IntCC::UnsignedLessThanOrEqual => order.is_le(),
        IntCC::UnsignedGreaterThan => order.is_gt(),
        _ => order.is_ge(),
    }
}

impl Wild {
    pub fn new(random: &Random) -> Wild {
        loop {
            let ty = random.pick(&[types::I8, types::I8, types::I16, types::I32, types::I64]);
            let mut wild = Wild {
                ty,
                cc: if random.percent(15) { IntCC::NotEqual } else { random.pick(IntCC::all()) },
                bottom_tested: random.percent(50),
                tests_old: random.percent(25),
                signed: random.percent(50),
                tests_wide: ty != types::I64 && random.percent(15),
                indexes: random.percent(60),
                fixed: [false; 3],
                witness: [0; 3],
            };
            wild.witness = wild.values(random);
            wild.fixed = [random.percent(40), random.percent(30), random.percent(80)];
            if wild.run(wild.witness, |_| {}).is_some_and(|trips| trips > 1 || random.percent(10)) {
                return wild;
            }
        }
    }

    /// Values that agree with the constants. The loop may not end with them.
    pub fn values(&self, random: &Random) -> Values {
        let choose = |at: usize, free| if self.fixed[at] { self.witness[at] } else { free };
        let magnitude = random.pick(&[1, 1, 1, 1, 1, 2, 2, 3, 4, 5, 7, 8, 64, 127, 0]);
        let step = choose(2, if random.percent(40) { -magnitude } else { magnitude });
        let trips = super::calls::count(random, 70);
        let span = trips * step + random.pick(&[0, 0, 0, 1, -1]);
        let edge = random.pick(&[0, 0, 1 << (self.ty.bits() - 1)]);
        let near_edge = match random.below(4) {
            0 => 0,
            1 => random.between(-2, 2),
            2 => random.between(-2, 2) - span,
            _ => -random.between(0, trips) * step,
        };
        let start = match self.fixed[1] {
            true => self.witness[1].wrapping_sub(span),
            false => near_edge.wrapping_add(edge),
        };
        let start = extend(choose(0, start), self.ty.bits(), self.signed);
        [start, choose(1, start.wrapping_add(span)), step]
    }

    /// The type of the comparison.
    pub fn bound_type(&self) -> Type {
        if self.tests_wide { types::I64 } else { self.ty }
    }

    /// Shows `visit` the extended counter of each iteration. Returns how many there are, if few.
    pub fn run(&self, [start, bound, step]: Values, mut visit: impl FnMut(i64)) -> Option<usize> {
        let wide = |counter| extend(counter, self.ty.bits(), self.signed);
        let goes_on = |counter| holds(self.cc, wide(counter), bound, self.bound_type().bits());
        let mut counter = start;
        for trips in 0..MAX_TRIPS {
            if !self.bottom_tested && !goes_on(counter) {
                return Some(trips);
            }
            visit(wide(counter));
            let next = counter.wrapping_add(step);
            if self.bottom_tested && !goes_on(if self.tests_old { counter } else { next }) {
                return Some(trips + 1);
            }
            counter = next;
        }
        None
    }
}
