//! The cost of a nest in cycles, as a function of its trip counts.
//!
//! [`Profile`] prices one iteration on the core, [`stalls`] adds what the caches lose over a whole
//! nest, and [`Cost`] puts the loops together, so that it can be asked about any sizes.

mod cache;
mod profile;
mod variance;

pub use cache::{best_tile, stalls};
pub use profile::{Jams, Prices, Profile};
pub use variance::Variance;

use super::form::kernel::Kernel;
use super::form::nodes::{Kind, Nodes, Op};
use super::form::tree::{Loop, Stmt};
use crate::target::Target;
use cranelift_codegen::ir::Block;
use std::rc::Rc;

/// The share of runs that are taken to reach a loop under a branch, which most often only skips it
/// when it is empty.
const REACHED: f32 = 0.9;
/// The share that takes the unlikely one of two loops.
const UNLIKELY: f32 = 0.25;

/// Trip counts for some of the original's loops, by header. The others run as long as expected.
pub type Trips<'a> = &'a [(Block, f32)];

/// The cost of the loops in one body, each with the share of its runs that reach it.
#[derive(Clone, Default)]
pub struct Cost(pub Vec<(f32, Rc<LoopCost>)>);

/// The cost of one loop, which does its iterations in groups.
pub struct LoopCost {
    length: Length,
    group: f32,
    /// An iteration is a group, outside the inner loops.
    pub prices: Prices,
    pub inner: Cost,
    /// The loop for what the groups leave over.
    remainder: Option<Rc<LoopCost>>,
}

/// What is known of a loop's count.
#[derive(Clone, Copy)]
struct Length {
    header: Block,
    is_constant: bool,
    expected: f32,
    scale: f32,
    most: f32,
}

impl Length {
    fn of(nodes: &Nodes, lp: &Loop) -> Length {
        let (is_constant, most) =
            (lp.count.as_constant().is_some(), nodes.interval(&lp.count).1 as f32);
        Length { header: lp.header, is_constant, expected: lp.trips, scale: lp.scale, most }
    }

    /// The count when the original's loop runs `trips` iterations.
    fn at(self, trips: f32) -> f32 {
        if self.is_constant { self.expected } else { (trips * self.scale).ceil().min(self.most) }
    }
}

impl Cost {
    pub fn cycles(&self, trips: Trips) -> f32 {
        self.0.iter().map(|(share, lp)| share * lp.cycles(trips)).sum()
    }

    /// The cost of the original, judged by the kernel that it was lifted to.
    pub fn of_original(nodes: &Nodes, target: &Target, kernel: &Kernel) -> Cost {
        let mut variance = Variance::default();
        variance.learn_body(nodes, &kernel.body, &[]);
        let factor =
            if kernel.savings.interrupts > 0 { target.machine.cold_call_factor } else { 1.0 };
        Cost::as_written(nodes, target, &mut variance, &kernel.body, factor)
    }

    fn as_written(
        nodes: &Nodes,
        target: &Target,
        variance: &mut Variance,
        body: &[Stmt],
        factor: f32,
    ) -> Cost {
        let loops = reached_loops(nodes, body).into_iter().map(|(share, lp)| {
            let profile = Profile::new(nodes, target, variance, lp, true);
            let mut prices = profile.prices(target, variance, &Jams::new());
            prices.iteration *= factor;
            let inner = Cost::as_written(nodes, target, variance, &lp.body, factor);
            (share, Rc::new(LoopCost::new(nodes, lp, prices, inner)))
        });
        Cost(loops.collect())
    }
}

/// The outermost loops of `body`, each with the share of its runs that reach it.
pub fn reached_loops<'k>(nodes: &Nodes, body: &'k [Stmt]) -> Vec<(f32, &'k Loop)> {
    let loops = body.iter().flat_map(|stmt| match stmt {
        Stmt::Loop(lp) => vec![(1.0, lp)],
        _ => {
            let arms: Vec<_> = stmt.bodies().map(|arm| reached_loops(nodes, arm)).collect();
            let taken = match stmt {
                _ if arms.iter().any(Vec::is_empty) => [REACHED; 2],
                Stmt::If(cond, ..) if matches!(nodes[*cond].kind, Kind::Apply(Op::Unlikely, _)) => {
                    [UNLIKELY, 1.0 - UNLIKELY]
                }
                _ => [0.5; 2],
            };
            let arms = arms.into_iter().zip(taken);
            arms.flat_map(|(arm, taken)| {
                arm.into_iter().map(move |(share, lp)| (share * taken, lp))
            })
            .collect()
        }
    });
    loops.collect()
}

impl LoopCost {
    /// A loop that does one iteration at a time.
    pub fn new(nodes: &Nodes, lp: &Loop, prices: Prices, inner: Cost) -> LoopCost {
        LoopCost { length: Length::of(nodes, lp), group: 1.0, prices, inner, remainder: None }
    }

    /// The same prices for groups of `group` of the iterations of `remainder`, which does the rest.
    pub fn in_groups(self, group: u32, remainder: &Rc<LoopCost>) -> LoopCost {
        LoopCost {
            length: remainder.length,
            group: group as f32,
            remainder: Some(remainder.clone()),
            ..self
        }
    }

    pub fn cycles(&self, trips: Trips) -> f32 {
        match trips.iter().find(|given| given.0 == self.length.header) {
            Some(given) => self.cycles_for(self.length.at(given.1), true, trips),
            None => {
                let Length { expected, is_constant, most, .. } = self.length;
                self.cycles_for(expected, is_constant || expected == most, trips)
            }
        }
    }

    /// If `count` is not `exact`, every remainder is as likely.
    fn cycles_for(&self, count: f32, exact: bool, trips: Trips) -> f32 {
        /// To work out a loop's share of the count, and test that it has any.
        const SPLIT: f32 = 1.0;
        let left = if exact { count % self.group } else { count.min((self.group - 1.0) / 2.0) };
        let groups = (count - left) / self.group;
        let Prices { setup, iteration, waiting, hidden } = self.prices;
        let own = match groups > 0.0 {
            true => {
                setup + groups * (iteration + self.inner.cycles(trips))
                    - hidden.min(groups * waiting)
            }
            false => 0.0,
        };
        let split = if self.length.is_constant { 0.0 } else { SPLIT };
        own + self
            .remainder
            .as_ref()
            .map_or(0.0, |rest| 2.0 * split + rest.cycles_for(left, exact, trips))
    }
}
