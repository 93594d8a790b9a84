//! Whether a schedule pays for its code, and from which sizes on it pays for its guard.

use super::cost::{Cost, Jams, stalls};
use super::form::kernel::Kernel;
use super::form::nodes::{Kind, Nodes};
use super::form::set::NodeSet;
use super::form::tree::{Loop, Stmt, accesses, any, loops_of, size, walk};
use super::lift::{INNER_IRREGULAR, Prelude};
use super::lower::{Action, Step};
use super::prove::guard::{Guard, stage};
use super::prove::{Space, Trust, greatest};
use super::schedule::{Context, Schedule};
use crate::analysis::poly::Poly;
use crate::options::Level;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::{Block, Opcode};

reasons! {
    TOO_SHORT "too-short" "the loop runs at most {0} times, too few to pay for a guard";
    pub NO_GAIN "no-gain" "a fast copy would take {0}% of the time, which does not pay for its code";
    GUARD_FAILS "guard-too-costly" "the guard would be too long, or could never pass";
}

/// The speed-up that a fast copy must promise, by level.
const MIN_GAIN: f32 = 1.3;
/// Unrolling and sharing addresses gain nothing on a short run, so they must promise more.
const MIN_SCALAR_GAIN: f32 = 1.6;
/// Most searches end before their fast copy, which then only takes registers from the code around.
const MIN_SEARCH_GAIN: f32 = 3.0;
const MIN_NUMERIC_GAIN: f32 = 1.05;
/// The speed-up that it must promise at the smallest sizes that it is used for, guard included.
const MIN_SMALL_GAIN: f32 = 1.1;
/// A loop that cannot run more often is left to full unrolling.
const MIN_TRIPS: i128 = 6;
/// The counts at which the two versions are compared.
const SIZES: [i64; 14] = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64];
/// A guard is long chains of dependent instructions, and the fast nest starts with spills.
const GUARD_INSTRUCTIONS_PER_CYCLE: f32 = 3.0;
const ENTRY_CYCLES: f32 = 6.0;

/// A fixed polynomial, and its least value for which the fast nest is worth entering.
pub type Size = (Poly, i64);
pub type Sizes = Vec<Size>;

/// The nest as it was written, which a schedule is compared with.
pub struct Original<'a> {
    context: &'a Context<'a>,
    kernel: &'a Kernel,
    pub cost: Cost,
    pub stalls: f32,
    is_search: bool,
    in_strips: bool,
}

impl<'a> Original<'a> {
    /// Refuses a loop that is too short for any schedule.
    pub fn new(
        nodes: &Nodes,
        context: &'a Context<'a>,
        kernel: &'a Kernel,
        prelude: &Prelude,
    ) -> Result<Self, Note> {
        let (root, target) = (kernel.root(), context.target);
        let most = nodes.interval(&root.count).1;
        if most < MIN_TRIPS && root.is_innermost() && !context.options.forced() {
            return Err(TOO_SHORT.with(most.max(0) as u64, 0));
        }
        let cost = Cost::of_original(nodes, target, kernel);
        let stalls = stalls(nodes, target.machine, &kernel.body, &Jams::new());
        let (is_search, in_strips) = (prelude.warm_up > 0, prelude.resumed.is_some());
        Ok(Original { context, kernel, cost, stalls, is_search, in_strips })
    }

    /// Whether full unrolling might compute the whole loop.
    pub fn may_fold(&self) -> bool {
        let simulated = self.context.options.unroll_max_iterations.into();
        self.kernel.root().count.as_constant().is_some_and(|count| count <= simulated)
            && accesses(&self.kernel.body).is_empty()
    }

    /// Whether it has a check, an exit or an address that depends on data.
    fn is_irregular(&self) -> bool {
        let irregular = |stmt: &Stmt| {
            stmt.is_pinned() || stmt.access().is_some_and(|access| access.base.is_some())
        };
        any(&self.kernel.root().body, irregular)
    }

    /// Whether unrolling, peeling or unswitching might make more of the nest than `schedule` does.
    pub fn may_become_regular(&self, schedule: &Schedule) -> bool {
        let branches = any(&self.kernel.root().body, |stmt| stmt.bodies().next().is_some());
        branches || self.is_irregular() || !schedule.refusals.is_empty()
    }

    /// The expected cycles of the original and of `schedule`.
    pub fn cycles(&self, schedule: &Schedule) -> (f32, f32) {
        let trips = &schedule.trips;
        (self.cost.cycles(trips) + self.stalls, schedule.cost.cycles(trips) + schedule.stalls)
    }

    /// Checks that `schedule` gains enough. Returns whether it leaves the iterations in their order.
    pub fn check_gain(&self, schedule: &Schedule) -> Result<bool, Note> {
        let (options, savings) = (self.context.options, &schedule.ordered.savings);
        let in_order =
            schedule.steps().all(|step| matches!(step.action, Action::Unroll(_) | Action::Fuse));
        let is_scalar = in_order && !(options.forced() && self.context.dice.below(2) == 0);
        if is_scalar && self.is_irregular() && !self.kernel.root().is_innermost() {
            return Err(INNER_IRREGULAR.note());
        }
        let saves = savings.checks + savings.interrupts + savings.accesses + savings.calls > 0;
        let wanted = match options.level {
            Level::Numeric => MIN_NUMERIC_GAIN,
            _ if self.is_search => MIN_SEARCH_GAIN,
            _ if is_scalar && !saves => MIN_SCALAR_GAIN,
            _ => MIN_GAIN,
        };
        let (before, after) = self.cycles(schedule);
        if before < wanted * after && !options.forced() {
            return Err(NO_GAIN.with((100.0 * after / before) as u64, 0));
        }
        Ok(is_scalar)
    }

    /// The guard of `fast`, and the sizes to test before it.
    pub fn guard(
        &self,
        nodes: &mut Nodes,
        schedule: &Schedule,
        fast: &Kernel,
    ) -> Result<(Guard, Sizes), Note> {
        let guard = Guard::new(nodes, &fast.assumptions).ok_or(GUARD_FAILS.note())?;
        if self.context.options.forced() {
            return Ok((guard, Sizes::new()));
        }
        let entry = if guard.is_empty() {
            0.0
        } else {
            (guard.instructions() + guard.spills()) as f32 / GUARD_INSTRUCTIONS_PER_CYCLE
                + ENTRY_CYCLES
        };
        let pays = |trips: &[(Block, f32)]| {
            self.cost.cycles(trips) >= MIN_SMALL_GAIN * (schedule.cost.cycles(trips) + entry)
        };
        let mut dimensions = Vec::new();
        let root = self.kernel.root();
        match self.in_strips {
            true => {
                find_dimensions(nodes, &root.body, &Space::default().inside(root), &mut dimensions)
            }
            false => find_dimensions(nodes, &self.kernel.body, &Space::default(), &mut dimensions),
        }
        let (before, after) = self.cycles(schedule);
        if before < after + entry {
            return Err(NO_GAIN.with((100.0 * (after + entry) / before) as u64, 0));
        }
        // Without a guard the original goes, which is worth more than its speed on a short run.
        let sizes =
            if guard.is_empty() { Sizes::new() } else { break_even(nodes, &dimensions, pays) };
        match sizes
            .iter()
            .map(|(count, least)| (nodes.interval(count).1, *least))
            .find(|size| size.0 < size.1.into())
        {
            Some((most, _)) => Err(TOO_SHORT.with(most.max(0) as u64, 0)),
            None => Ok((guard, sizes)),
        }
    }

    /// The inner loops that gain by their own steps, if the guard might fail on a long run: because
    /// arrays overlap that a smaller nest could share, or because polls would be too far apart.
    pub fn loops_to_retry(&self, schedule: &Schedule, fast: &Kernel) -> Vec<Block> {
        // A reordered nest's inner loops are not the ones that gain.
        let may_overlap =
            schedule.order.is_empty() && self.context.scope.arrays.assumed_apart(&fast.assumptions);
        let gains = |step: &&Step| match &step.action {
            Action::Vectorize(vector, _) => {
                self.in_strips || may_overlap && vector.main.is_innermost()
            }
            _ => false,
        };
        schedule.lockstep.iter().filter(gains).map(|step| step.header).collect()
    }

    /// For a packed product, the test among `sizes` that turns away a row or two. Such a run is a
    /// matrix times a vector, and the inner loops still gain.
    pub fn few_rows(&self, nodes: &Nodes, schedule: &Schedule, sizes: &Sizes) -> Option<Size> {
        let root = self.kernel.root();
        let is_packed = schedule.order.iter().any(|step| match &step.action {
            Action::Panel(panel) => step.header == root.header && panel.strips[0].0 == step.counter,
            _ => false,
        });
        let tested = sizes.iter().find(|size| size.0 == root.count).map(|size| size.1);
        let least = tested.or(self.context.options.forced().then_some(2))?;
        let is_known_first = stage(nodes, std::slice::from_ref(&root.count)) == 0;
        (is_packed && is_known_first).then(|| (root.count.clone(), least))
    }
}

/// The loops that have one count.
struct Dimension {
    count: Poly,
    headers: Vec<Block>,
}

/// Adds the loops of `body` whose count is known only at run time. A triangle counts by its base.
fn find_dimensions(nodes: &Nodes, body: &[Stmt], space: &Space, found: &mut Vec<Dimension>) {
    for lp @ &Loop { header, .. } in loops_of(body) {
        let longest = greatest(nodes, &lp.count, space, Trust::Proved).map(|longest| longest.0);
        if let Some(count) = longest.filter(|count| count.as_constant().is_none()) {
            match found.iter_mut().find(|dimension| dimension.count == count) {
                Some(dimension) => dimension.headers.push(header),
                None => found.push(Dimension { count, headers: vec![header] }),
            }
        }
        find_dimensions(nodes, &lp.body, &space.inside(lp), found);
    }
}

/// The least count in each dimension from which the fast nest `pays` while the others are long. If
/// it does not pay when all are that short, also the least product of the counts.
fn break_even(
    nodes: &mut Nodes,
    dimensions: &[Dimension],
    pays: impl Fn(&[(Block, f32)]) -> bool,
) -> Sizes {
    let trips = |dimension: &Dimension, size: i64| {
        dimension.headers.iter().map(|&header| (header, size as f32)).collect::<Vec<_>>()
    };
    let least =
        |pays: &dyn Fn(i64) -> bool| SIZES.into_iter().rev().take_while(|&size| pays(size)).last();
    let largest = SIZES[SIZES.len() - 1];
    let alone = dimensions
        .iter()
        .map(|dimension| least(&|size| pays(&trips(dimension, size))).unwrap_or(largest));
    let mut sizes: Sizes =
        dimensions.iter().map(|dimension| dimension.count.clone()).zip(alone).collect();
    // A remainder loop is always short, and says nothing of the size of the job.
    let long = dimensions
        .iter()
        .zip(&sizes)
        .filter(|(dimension, _)| nodes.interval(&dimension.count).1 > largest.into());
    let long: Vec<(&Dimension, i64)> =
        long.map(|(dimension, size)| (dimension, size.1)).take(3).collect();
    let together = |size: i64| {
        pays(
            &long
                .iter()
                .flat_map(|&(dimension, own)| trips(dimension, own.max(size)))
                .collect::<Vec<_>>(),
        )
    };
    if long.len() > 1 && !together(1) {
        let size = least(&together).unwrap_or(largest);
        let volume: i64 = long.iter().map(|dimension| dimension.1.max(size)).product();
        let capped = long.iter().map(|(dimension, _)| {
            nodes.combine(Opcode::Smin, &dimension.count, &Poly::constant(volume))
        });
        let product = capped
            .collect::<Vec<_>>()
            .iter()
            .try_fold(Poly::constant(1), |product, count| product.times(count));
        sizes.extend(product.map(|product| (product, volume)));
    }
    sizes.retain(|(count, least)| *least > 1 && nodes.interval(count).0 < (*least).into());
    sizes
}

/// About how many instructions `body` becomes.
pub fn instructions(nodes: &Nodes, body: &[Stmt]) -> usize {
    const PER_LOOP: usize = 8;
    let (mut used, mut loops) = (NodeSet::default(), 0);
    walk(body, &mut |stmt| {
        stmt.uses().into_iter().for_each(|node| nodes.reach(node, &mut used));
        loops += usize::from(stmt.as_loop().is_some());
    });
    size(body)
        + PER_LOOP * loops
        + used.iter().filter(|&node| !matches!(nodes[node].kind, Kind::Def(_))).count()
}
