//! The contents of memory, and of the inputs that steer nothing.

use super::ops::from_lanes;
use crate::random::Random;
use cranelift_codegen::ir::Type;

/// A source of data with one character. Copies give the same sequence.
#[derive(Clone)]
pub struct Data {
    random: Random,
    style: Style,
    /// Numbers that the nest may compare with: its constants and inputs.
    notable: Vec<u64>,
    /// Whether floats must be random, so that no sum depends on the sign of a zero.
    random_floats: bool,
}

#[derive(Clone, Copy)]
enum Style {
    /// Tells any two expressions apart.
    Random,
    /// Passes checks on indices, and makes indirect accesses collide.
    Small,
    /// Meets limits and takes rare branches.
    Notable,
    /// Keeps a search going, or a branch one way, for a few vectors.
    Mostly(u64),
}

impl Data {
    pub fn new(random: &mut Random, notable: Vec<u64>, random_floats: bool) -> Data {
        let usual = [0, 1, 1, random.next()][random.below(4)];
        let styles =
            [Style::Random, Style::Random, Style::Small, Style::Notable, Style::Mostly(usual)];
        Data { style: random.pick(&styles), random: Random(random.next()), notable, random_floats }
    }

    pub fn draw(&mut self, ty: Type) -> u128 {
        from_lanes(ty, |_| Some(self.lane(ty.lane_type()))).unwrap_or(0)
    }

    fn lane(&mut self, ty: Type) -> u64 {
        let random = &mut self.random;
        match self.style {
            _ if ty.is_float() && self.random_floats => random.next(),
            Style::Random => random.next(),
            Style::Small => random.below(6) as u64,
            Style::Mostly(usual) if random.below(24) != 0 => usual,
            _ => {
                let near = match random.below(4) {
                    0 => return random.next(),
                    1 if !self.notable.is_empty() => random.pick(&self.notable),
                    2 => 1 << (ty.bits().min(64) - 1),
                    _ => 0,
                };
                near.wrapping_add(random.pick(&[0, 0, 1, u64::MAX]))
            }
        }
    }
}
