//! The random numbers behind a seed.

use std::cell::Cell;

/// SplitMix64, written out so that a seed names the same program whatever a dependency does.
/// Drawing takes `&self`, which lets the templates nest their choices inside one expression.
pub struct Random(Cell<u64>);

impl Random {
    /// The stream for program `index` of a campaign.
    pub fn new(seed: u64, index: u64) -> Self {
        let campaign = Random(Cell::new(seed)).bits();
        Random(Cell::new(Random(Cell::new(campaign ^ index)).bits()))
    }

    pub fn bits(&self) -> u64 {
        self.0.set(self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mut bits = self.0.get();
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    pub fn below(&self, count: usize) -> usize {
        (self.bits() % count as u64) as usize
    }

    /// Both ends are included.
    pub fn between(&self, low: i64, high: i64) -> i64 {
        low + self.below((high - low + 1) as usize) as i64
    }

    pub fn percent(&self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Picks with a probability in proportion to each choice's weight.
    pub fn weighted<T: Clone>(&self, choices: &[(usize, T)]) -> T {
        let mut ticket = self.below(choices.iter().map(|choice| choice.0).sum());
        for (weight, choice) in choices {
            match ticket.checked_sub(*weight) {
                Some(rest) => ticket = rest,
                None => return choice.clone(),
            }
        }
        unreachable!("the ticket is below the sum of the weights")
    }

    pub fn shuffle<T>(&self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.below(last + 1)));
    }
}
