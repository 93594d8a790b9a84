//! Chooses the arguments of a kernel's calls, so that each guard is met and missed.

use super::ast::*;
use super::footprint::{self, Reach};
use super::style::{Interrupt, Lengths, MEMORY, Regions, Style};
use super::wild::{Values, extend};
use crate::fuzz::random::Random;
use cranelift_codegen::ir::Type;
use cranelift_codegen::ir::types::I64;
use std::ops::Range;

const CALLS: usize = 10;
const ATTEMPTS: usize = 40;
/// The bytes that callees read and write.
pub const CELL_BYTES: i64 = 8;
/// How far from the arena an access is still sure to fault.
const GUARDED: i128 = 8 << 30;

/// A parameter of every kernel. Signatures are few, so the harness's trampolines are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Param {
    /// The control page in Wasm, and otherwise the start of the data.
    Context,
    Pointer(usize),
    Size(usize),
    Scalar,
    /// Points at a few valid bytes, often inside an array.
    Cell,
    /// The fuel or the deadline in Wasm, and otherwise the length of the extent.
    Limit,
    Length(usize),
    Wild(usize),
}

pub fn signature(kernel: &Kernel, style: &Style) -> Vec<(Param, Type)> {
    let mut params = vec![(Param::Context, I64), (Param::Limit, I64)];
    params.extend((0..POINTERS).map(|at| (Param::Pointer(at), style.pointer())));
    params.extend((0..SIZES).map(|at| (Param::Size(at), style.index)));
    params.extend([(Param::Scalar, I64), (Param::Cell, I64)]);
    if style.has_lengths() {
        params.extend((0..POINTERS).map(|at| (Param::Length(at), style.index)));
    }
    if let Some(wild) = &kernel.wild {
        params.extend((0..3).map(Param::Wild).zip([wild.ty, wild.bound_type(), wild.ty]));
    }
    params
}

/// A trip count of at most `most`, usually next to a power of two.
pub fn count(random: &Random, most: i64) -> i64 {
    let edge =
        random.pick(&[1, 2, 4, 4, 8, 8, 16, 16, 32, 32, 64, 64, 128]) + random.between(-1, 1);
    if edge <= most && random.percent(70) { edge } else { random.between(0, most) }
}

/// The arguments of each call, as a case file spells them.
pub fn choose(random: &Random, kernel: &Kernel, style: &Style) -> Vec<String> {
    let signature = signature(kernel, style);
    let attempts = (0..ATTEMPTS).filter_map(|_| Call::new(random, kernel, style));
    attempts.take(CALLS).map(|call| call.spell(&signature)).collect()
}

/// An array's place in one call. Offsets count from the start of the arena.
#[derive(Clone, Default)]
struct Placed {
    element: i128,
    /// The offset of element 0.
    base: i128,
    /// The bytes that are touched, relative to the base.
    touched: Range<i128>,
    wraps: bool,
    length: i64,
}

impl Placed {
    fn size(&self) -> i128 {
        self.touched.end - self.touched.start
    }

    fn bytes(&self) -> Range<i128> {
        self.base + self.touched.start..self.base + self.touched.end
    }

    fn start_at(&mut self, offset: i128) {
        self.base = offset - offset.rem_euclid(self.element) - self.touched.start;
    }
}

struct Call<'a> {
    random: &'a Random,
    style: &'a Style,
    sizes: [i64; SIZES],
    wild: Values,
    arrays: [Placed; POINTERS],
    /// The offset where the extent or the Wasm memory ends.
    extent_end: i64,
}

impl<'a> Call<'a> {
    fn new(random: &'a Random, kernel: &Kernel, style: &'a Style) -> Option<Self> {
        let sizes = sizes(random, kernel.depth);
        let wild = kernel.wild.as_ref().map_or([0; 3], |wild| {
            if random.percent(15) { wild.witness } else { wild.values(random) }
        });
        let reach = footprint::measure(kernel, style, &sizes, wild)?;
        let extent_end = match style.wasm {
            Some(wasm) => style.data + wasm.bound,
            None => style.writable - random.pick(&[0, 0, 0, 8, 1024]),
        };
        let mut call = Call { random, style, sizes, wild, arrays: Default::default(), extent_end };
        let mut used = Vec::new();
        for array in &kernel.arrays {
            if let Home::Pointer(at) = array.home {
                call.arrays[at] = call.measure(array.ty, reach[at]);
                used.extend((call.arrays[at].size() > 0).then_some(at));
            }
        }
        random.shuffle(&mut used);
        call.place(&used)?;
        call.keeps_promises(&used).then_some(call)
    }

    fn measure(&self, ty: Type, reach: Reach) -> Placed {
        let (random, style, element) = (self.random, self.style, i128::from(ty.bytes()));
        // An array that is never touched is at a bad address, which exposes a speculated access.
        let mut placed = Placed { element, base: (2 * MEMORY).into(), ..Placed::default() };
        let Some(mut indices) = reach.indices else { return placed };
        let slack = random.weighted(&[(12, 0), (3, 5), (1, -1), (1, -count(random, 20))]);
        placed.length = (indices.high + 1 + i128::from(slack)).clamp(0, 1 << 30) as i64;
        let protects = style.has_lengths() && style.exact_checks && style.lengths != Lengths::Cell;
        if protects && indices.within(-1 << 30, 1 << 30) {
            indices.low = indices.low.max(0);
            indices.high = indices.high.min((placed.length - 1).into()).max(indices.low - 1);
        } else {
            placed.wraps = reach.wraps;
        }
        placed.touched = indices.low * element..(indices.high + 1) * element;
        placed
    }

    /// Lays the arrays side by side, then may make two overlap or push one over an edge.
    fn place(&mut self, used: &[usize]) -> Option<()> {
        let (random, style) = (self.random, self.style);
        let pick =
            |low: i64, high: i128| i128::from(random.between(low, high.clamp(1, 4096) as i64));
        let limit = i128::from(random.pick(&[self.extent_end, self.extent_end, style.writable]));
        let (from_end, gap) = (random.percent(50), random.pick(&[0, 0, 24, 136]));
        let mut at = if from_end { limit } else { style.data.into() };
        for &array in used {
            let array = &mut self.arrays[array];
            if from_end {
                array.start_at(at - array.size());
                at = array.bytes().start - gap;
            } else {
                array.start_at(at + array.element - 1);
                at = array.bytes().end + gap;
            }
        }
        if !(style.data.into()..=limit).contains(&at) && random.percent(80) {
            return None;
        }
        match (random.below(10), used) {
            (0..3, &[.., other, moved]) if style.regions != Regions::PerArray => {
                let (other, array) = (self.arrays[other].clone(), &mut self.arrays[moved]);
                let distance =
                    array.element * i128::from(count(random, 33) * random.pick(&[1, -1]));
                array.start_at(match random.below(8) {
                    0 => other.bytes().end - array.element,
                    1 => other.bytes().start - array.size() + array.element,
                    2 => other.bytes().start + pick(0, other.size()),
                    3 => other.base + array.touched.start,
                    4 | 5 => other.base + array.touched.start + array.element * (pick(0, 4) - 2),
                    _ => other.base + array.touched.start + distance,
                });
            }
            (3 | 4, &[edge, ..]) if !style.notrap[edge] => {
                let array = &mut self.arrays[edge];
                let beyond = if random.percent(40) { array.element } else { pick(1, array.size()) };
                array.start_at(match random.below(8) {
                    0 => i128::from(style.data) - beyond,
                    1 => i128::from(MEMORY) - array.size() + beyond,
                    2 => i128::from(MEMORY) - array.size(),
                    _ => limit - array.size() + beyond,
                });
            }
            _ => {}
        }
        if let (true, &[.., array]) = (style.misaligned, used) {
            self.arrays[array].base += pick(0, 6) - 3;
        }
        Some(())
    }

    /// Whether the flags and facts hold, and every stray access faults.
    fn keeps_promises(&self, used: &[usize]) -> bool {
        let style = self.style;
        let reach = |at: usize| match (&self.arrays[at], footprint::window(style)) {
            (&Placed { wraps: true, base, element, .. }, Some(all)) => {
                base + all.low * element..base + (all.high + 1) * element
            }
            (array, _) => array.bytes(),
        };
        // A Wasm address cannot leave the guarded range or reach the control page.
        style.wasm.is_some()
            || used.iter().all(|&at| {
                let bytes = reach(at);
                let (low, high) = match style.notrap[at] {
                    true => (style.data.into(), style.writable.into()),
                    false => (if style.data > 0 { style.data.into() } else { -GUARDED }, GUARDED),
                };
                let apart = |&other: &usize| {
                    other == at
                        || reach(other).end <= bytes.start
                        || bytes.end <= reach(other).start
                };
                low <= bytes.start
                    && bytes.end <= high
                    && (style.regions != Regions::PerArray || used.iter().all(apart))
            })
    }

    fn spell(&self, signature: &[(Param, Type)]) -> String {
        let (random, style) = (self.random, self.style);
        let address = |offset: i128| format!("mem{:+}", offset as i64);
        let argument = |&(param, ty): &(Param, Type)| {
            let number = match param {
                Param::Context if style.wasm.is_some() => return address(0),
                Param::Context => return address(style.data.into()),
                Param::Cell => {
                    let near =
                        self.arrays[random.below(2)].bytes().start + random.pick(&[0, 8, 16]);
                    let last = style.writable - CELL_BYTES;
                    return address(near.clamp(style.data.into(), last.into()) & !7);
                }
                Param::Pointer(at) if style.wasm.is_none() => return address(self.arrays[at].base),
                Param::Pointer(at) => (self.arrays[at].base - i128::from(style.data)) as i64,
                Param::Size(at) => self.sizes[at],
                Param::Length(at) => self.arrays[at].length,
                Param::Wild(at) => self.wild[at],
                Param::Scalar if random.percent(30) => random.bits() as i64,
                Param::Scalar => random.pick(&[0, 0, 1, 2, 3, 7, -1, -1, 100, i64::MIN, 1 << 31]),
                Param::Limit => match style.interrupt {
                    Interrupt::None => self.extent_end - style.data,
                    Interrupt::Fuel if random.percent(50) => -1 << 40,
                    Interrupt::Fuel => -random.between(0, 40) * random.pick(&[1, 5, 40]),
                    Interrupt::Epoch => random.pick(&[-1, -1, 0]),
                },
            };
            extend(number, ty.bits(), true).to_string()
        };
        signature.iter().map(argument).collect::<Vec<_>>().join(", ")
    }
}

fn sizes(random: &Random, depth: usize) -> [i64; SIZES] {
    let most = [0, 130, 34, 13, 6][depth.min(4)];
    let mut sizes = [0; SIZES];
    for size in &mut sizes[..COUNTS] {
        *size = if random.percent(2) { -1 } else { count(random, most) };
    }
    match random.below(8) {
        0 | 1 => sizes = [sizes[0]; SIZES],
        2 | 3 => sizes[random.below(COUNTS)] = count(random, 70),
        _ => {}
    }
    let widest = sizes[..COUNTS].iter().copied().max().unwrap_or(0);
    sizes[PITCH] = match random.below(12) {
        0 => random.between(-2, 2),
        1 => sizes[random.below(COUNTS)] + random.between(-1, 0),
        2 => -widest,
        _ => widest + random.pick(&[0, 0, 1, 4]),
    };
    sizes[SHIFT] = match random.below(8) {
        0 => i64::from(i32::MAX) - count(random, most),
        1 => sizes[0] + random.between(-1, 1),
        _ => count(random, 17) * random.pick(&[1, -1]),
    };
    sizes[STRIDE] = random.pick(&[1, 1, 1, 1, 2, 2, 3, 5, 0, -1]);
    sizes
}
