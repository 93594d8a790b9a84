//! What one function may cost: the code that it gains, and the time that looplift spends on it.
//!
//! Each budget is a multiple of the function's size plus an allowance, which lets a small kernel be
//! versioned and unrolled. A module of many small kernels would multiply that allowance, so its
//! functions share one, in proportion to their sizes and to their part in a profile. Time is
//! estimated from sizes and never measured, so the output does not depend on the machine.

use crate::facts::Facts;
use crate::options::Options;
use cranelift_codegen::ir::{Block, Function};

/// The instructions that one function may gain whatever its size, and that a module's may together.
const GROWTH: Allowance = Allowance { function: 8_000, module: 64_000 };
/// The same for effort, whose unit is the time that Cranelift takes to compile one instruction.
const EFFORT: Allowance = Allowance { function: 100_000, module: 500_000 };
/// A function that takes all of the run time gets this many more of the module's allowance, and
/// may have this many of a function's.
const HOT_FACTOR: f64 = 4.0;
/// The effort that each instruction earns, as a percentage of `budget.growth`.
const EFFORT_PERCENT: usize = 50;
/// Cranelift's own cost is more than linear, so instructions past this many earn half as much.
const LARGE: usize = 10_000;
/// A block costs Cranelift a copy of its analyses' state, so blocks have a budget of their own:
/// one for this many instructions of the allowance.
const INSTS_PER_BLOCK: usize = 8;

struct Allowance {
    function: usize,
    module: usize,
}

impl Allowance {
    fn share(&self, facts: &Facts) -> usize {
        let by_size = match facts.module_share {
            Some((part, whole)) if part < whole => self.module as f64 * part as f64 / whole as f64,
            _ => self.module as f64,
        };
        let heat = facts.loop_hints.values().map(|hint| hint.share()).fold(0.0, f64::max);
        let by_heat = (self.module as f64 * heat).min(self.function as f64) * HOT_FACTOR;
        by_size.min(self.function as f64).max(by_heat) as usize
    }
}

/// An amount of code.
#[derive(Clone, Copy)]
pub struct Size {
    pub insts: usize,
    pub blocks: usize,
}

impl Size {
    pub fn of(func: &Function, blocks: &[Block]) -> Size {
        let insts = blocks.iter().map(|&block| func.layout.block_insts(block).count()).sum();
        Size { insts, blocks: blocks.len() }
    }
}

/// What is left for one function.
pub struct Budget {
    growth: Size,
    effort: usize,
}

impl Budget {
    pub fn new(size: Size, facts: &Facts, options: &Options) -> Self {
        let earning = size.insts - size.insts.saturating_sub(LARGE) / 2;
        let insts = earning * options.max_growth as usize / 100;
        let allowance = GROWTH.share(facts);
        let blocks = size.blocks * insts / size.insts + allowance / INSTS_PER_BLOCK;
        let effort = EFFORT.share(facts) + insts * EFFORT_PERCENT / 100;
        Budget {
            growth: Size { insts: insts + allowance, blocks },
            effort: if options.forced() { usize::MAX } else { effort },
        }
    }

    /// What would be left if code of size `before` became `after`, or `None` if that is too much.
    fn left(&self, before: Size, after: Size) -> Option<Size> {
        let (insts, blocks) = (self.growth.insts, self.growth.blocks);
        Some(Size {
            insts: insts.checked_sub(after.insts.saturating_sub(before.insts))?,
            blocks: blocks.checked_sub(after.blocks.saturating_sub(before.blocks))?,
        })
    }

    /// How many more instructions code may gain that has gone from `before` to `after`.
    pub fn headroom(&self, before: Size, after: Size) -> Option<usize> {
        self.left(before, after).map(|left| left.insts.min(left.blocks * INSTS_PER_BLOCK))
    }

    /// Pays for code that has gone from `before` to `after`, and stays.
    pub fn keep(&mut self, before: Size, after: Size) {
        self.growth = self.left(before, after).unwrap_or(Size { insts: 0, blocks: 0 });
    }

    /// Pays for work that is about to be done, unless too little is left.
    pub fn spend(&mut self, effort: usize) -> bool {
        self.effort.checked_sub(effort).map(|left| self.effort = left).is_some()
    }

    /// Pays for work that has been done.
    pub fn charge(&mut self, effort: usize) {
        self.effort = self.effort.saturating_sub(effort);
    }
}
