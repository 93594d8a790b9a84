//! Chooses a schedule: the order of a nest's iterations, and how many run side by side.
//!
//! Fusion, interchange and tiling each propose a draft of the nest. Every draft is given its best
//! lanes and copies, and the one with the lowest cost wins. Packed operands, a staggered jam and a
//! version for unit strides may then improve on the winner. A step is proposed only if the dependence
//! graph allows it, perhaps under assumptions that the step then carries.

mod fuse;
mod legality;
mod lockstep;
mod order;
mod panel;
mod stagger;
mod strides;
mod tile;

use super::cost::Cost;
use super::depend::Scope;
use super::form::kernel::Kernel;
use super::form::nodes::{NodeId, Nodes};
use super::form::tree::{Loop, Stmt, walk};
use super::lower::{Action, Step, apply};
use super::tidy::promote;
use crate::facts::Facts;
use crate::options::Options;
use crate::pass::Pass;
use crate::report::Note;
use crate::target::Target;
use cranelift_codegen::ir::Block;
use std::cell::Cell;

/// What stays the same while a nest is scheduled.
pub struct Context<'a> {
    pub scope: Scope<'a>,
    pub options: &'a Options,
    pub target: &'a Target,
    pub facts: &'a Facts,
    pub dice: &'a Dice,
    /// About how many instructions the fast nest may have.
    pub room: usize,
    /// Whether counts may be quotients of the outer counter, which only a staggered jam can use.
    pub ragged: bool,
    /// Whether the frame has room for the buffer.
    pub has_buffer: bool,
}

/// The `force` option's sequence of numbers.
pub struct Dice(pub Cell<u32>);

impl Dice {
    pub fn below(&self, bound: u32) -> u32 {
        let seed = self.0.get().wrapping_mul(747_796_405).wrapping_add(2_891_336_453);
        self.0.set(seed);
        (seed ^ seed >> 15).wrapping_mul(0x2c1b_3c6d).rotate_right(13) % bound
    }
}

/// Why a transform was not done to the loop with this header.
pub type Refusal = (Pass, Block, Note);

/// How a nest is to run.
pub struct Schedule {
    /// The steps that reorder the nest, and the kernel that they give.
    pub order: Vec<Step>,
    pub ordered: Kernel,
    /// The steps that then run iterations of that kernel side by side.
    pub lockstep: Vec<Step>,
    pub refusals: Vec<Refusal>,
    pub cost: Cost,
    /// The counts at which its cost is judged, for the loops where those are not the expected ones.
    pub trips: Vec<(Block, f32)>,
    /// The cycles that it is expected to lose to cache misses.
    pub stalls: f32,
    /// Its cycles, with a charge for its size. The lowest is chosen.
    score: f32,
}

impl Schedule {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.order.iter().chain(&self.lockstep)
    }

    /// Does without partial unrolling, which gains least for its code. Returns whether it had any.
    pub fn drop_unrolling(&mut self) -> bool {
        let steps = self.lockstep.len();
        self.lockstep.retain(|step| !matches!(step.action, Action::Unroll(_)));
        self.lockstep.len() < steps
    }

    pub fn is_staggered(&self) -> bool {
        self.order.iter().any(|step| matches!(step.action, Action::Stagger(_)))
    }
}

/// A kernel, with the steps that have reordered it so far.
#[derive(Clone)]
struct Draft {
    kernel: Kernel,
    steps: Vec<Step>,
}

impl Draft {
    /// The kernel that `schedule` ordered, after more `steps`, if there are any.
    fn after(
        nodes: &mut Nodes,
        context: &Context,
        schedule: &Schedule,
        steps: Vec<Step>,
    ) -> Option<Draft> {
        (!steps.is_empty()).then(|| {
            let draft = Draft { kernel: schedule.ordered.clone(), steps: schedule.order.clone() };
            steps.into_iter().fold(draft, |draft, step| draft.then(nodes, context, step))
        })
    }

    fn then(mut self, nodes: &mut Nodes, context: &Context, step: Step) -> Draft {
        self.kernel = apply(nodes, &context.scope, self.kernel, &step);
        self.steps.push(step);
        self
    }

    /// The counters of its loops, each after those inside it.
    fn counters(&self) -> Vec<NodeId> {
        let mut counters = Vec::new();
        walk(&self.kernel.body, &mut |stmt| counters.extend(stmt.as_loop().map(|lp| lp.counter)));
        counters.reverse();
        counters
    }

    fn find<'c>(
        &self,
        nodes: &mut Nodes,
        context: &Context<'c>,
        counter: NodeId,
    ) -> Option<(&Loop, Scope<'c>)> {
        context.scope.find(nodes, &self.kernel.body, counter)
    }
}

/// The cheapest legal schedule for any of the tidied forms of a kernel.
pub fn schedule(nodes: &mut Nodes, context: &Context, mut forms: Vec<Kernel>) -> Schedule {
    if context.options.forced() {
        forms.drain(..forms.len() - 1);
    }
    cheapest(forms.into_iter().map(|kernel| schedule_form(nodes, context, kernel)))
}

fn cheapest(schedules: impl Iterator<Item = Schedule>) -> Schedule {
    schedules.min_by(|a, b| a.score.total_cmp(&b.score)).expect("the nest as it is is a draft")
}

fn schedule_form(nodes: &mut Nodes, context: &Context, kernel: Kernel) -> Schedule {
    let (options, mut refusals) = (context.options, Vec::new());
    let nested = kernel.body.iter().filter_map(Stmt::as_loop).any(|root| !root.is_innermost());
    let enabled = |pass| nested && !context.ragged && options.is_enabled(pass);
    let mut drafts = vec![Draft { kernel, steps: Vec::new() }];
    if enabled(Pass::Fuse) {
        drafts.extend(fuse::fuse(nodes, context, &drafts[0]));
    }
    if enabled(Pass::Interchange) {
        drafts.extend(order::sort_loops(nodes, context, &drafts[drafts.len() - 1], &mut refusals));
    }
    if enabled(Pass::Tile) {
        let tiled = drafts
            .iter()
            .rev()
            .take(2)
            .find_map(|draft| tile::tile(nodes, context, draft, &mut refusals));
        drafts.extend(tiled);
    }
    let unordered = (enabled(Pass::Tile) && context.has_buffer).then(|| drafts[0].clone());
    if options.forced() {
        drafts.drain(..drafts.len() - 1);
    }
    let finish = |nodes: &mut Nodes, draft: Draft| {
        let kernel = promote(nodes, &context.scope, options, draft.kernel);
        lockstep::choose(nodes, context, Draft { kernel, ..draft })
    };
    let mut best = cheapest(drafts.into_iter().map(|draft| finish(nodes, draft)));
    if let Some(draft) =
        unordered.and_then(|draft| panel::pack_operands(nodes, context, &draft, &best))
        && let packed = finish(nodes, draft)
        && (options.forced() || packed.score * panel::MIN_GAIN < best.score)
    {
        (best, refusals) = (packed, Vec::new());
    }
    if nested
        && options.is_enabled(Pass::Jam)
        && let Some(draft) = stagger::stagger(nodes, context, &best)
    {
        let staggered = lockstep::choose(nodes, context, draft);
        best = if options.forced() { staggered } else { cheapest([best, staggered].into_iter()) };
    }
    if options.is_enabled(Pass::Vectorize)
        && !best.is_staggered()
        && let Some(draft) = strides::version(nodes, context, &best)
        && let mut versioned = lockstep::choose(nodes, context, draft)
        && strides::settle(nodes, &mut versioned)
    {
        best = if options.forced() { versioned } else { cheapest([best, versioned].into_iter()) };
    }
    best.refusals.splice(..0, refusals);
    best
}
