//! The nest tier's steps in order, and the decision whether their result pays for its guard.

use super::Nest;
use super::emit::Entry;
use super::form::nodes::Kind;
use super::form::set::NodeSet;
use super::form::tree::{Access, Loop, Stmt, accesses, any, size, walk};
use super::lift::shape::Shape;
use super::lift::{Lifted, lift};
use super::prove::guard::Guard;
use super::prove::needs::{Space, Trust};
use super::schedule::legality::read_later;
use super::screen::{INNER_IRREGULAR, screen};
use super::tidy::cells::Cells;
use super::tidy::forward::Through;
use super::warm_up::is_search;
use crate::analysis::flow::LoopId;
use crate::analysis::poly::Poly;
use crate::mutants::legal;
use crate::options::Level;
use crate::pass::Pass;
use crate::report::{Note, reasons};

reasons! {
    CHECKS "checks-guarded" "one guard replaces {0} checks";
    MEMORY "memory-guarded" "{0} loads or stores leave the loop behind an overlap guard";
    INTERRUPTS "interrupts-hoisted" "{0} fuel checks or polls leave the loop";
    ADDRESSES "addresses-shared" "the addresses advance with shared 64-bit counters";
    REROLLED "rerolled" "the body was {0} copies of one iteration";
    WINDOW "window-unrolled" "{0} short inner loops are unrolled";
    TOO_SHORT "too-short" "the loop runs at most {0} times, too few to pay for a guard";
    NO_GAIN "no-gain" "a fast copy would take {0}% of the time, which does not pay for its code";
    GUARD_FAILS "guard-too-costly" "the guard would be too long, or could never pass";
}

/// The speed-up that a fast copy must promise, by level.
const MIN_GAIN: f32 = 1.3;
/// Unrolling and sharing addresses gain nothing on a short run, so they must promise more.
const MIN_SCALAR_GAIN: f32 = 1.6;
/// Most searches end before their fast copy, which then only takes registers from the code around.
const MIN_SEARCH_GAIN: f32 = 3.0;
const MIN_NUMERIC_GAIN: f32 = 1.05;
/// What the calls of fuel checks and polls cost a loop in spills, measured on PolyBench.
const INTERRUPT_FACTOR: f32 = 1.4;
/// A loop that cannot run more often is left to full unrolling.
const MIN_TRIPS: i128 = 6;

/// A nest that is ready to be emitted.
pub struct Plan {
    pub body: Vec<Stmt>,
    pub entry: Entry,
    /// How many iterations a copy of the original runs first.
    pub warm_up: u32,
    /// About how many instructions it adds.
    pub size: usize,
}

fn root_of(body: &[Stmt]) -> Option<&Loop> {
    body.iter().find_map(|stmt| if let Stmt::Loop(lp) = stmt { Some(lp) } else { None })
}

impl Nest<'_> {
    /// `None` if the nest is better left for the second visit.
    pub(super) fn plan(
        &mut self,
        shape: Shape,
        id: LoopId,
        early: bool,
    ) -> Result<Option<Plan>, Note> {
        let original_size = screen(shape, id, self.options)?;
        let warm_up = match self.options.search_warm_up {
            _ if !is_search(shape, id) => 0,
            _ if self.options.forced() => self.random(4),
            iterations => iterations,
        };
        let lifted = lift(self, shape, id, original_size, warm_up > 0)?;
        let Lifted { mut body, checks_removed, loads_hoisted, interrupts_removed, resumed, poll } =
            lifted;
        let root = root_of(&body).expect("a lifted nest has a loop").with_body(Vec::new());
        let (most, forced) = (self.nodes.interval(&root.count).1, self.options.forced());
        let innermost = shape.flow.loops[id].height == 1;
        if most < MIN_TRIPS && innermost && !forced {
            return Err(TOO_SHORT.with(most.max(0) as u64, 0));
        }
        let simulated = root
            .count
            .as_constant()
            .is_some_and(|count| count <= self.options.unroll_max_iterations.into());
        if early && simulated && accesses(&body).is_empty() {
            return Ok(None);
        }
        self.forward(&mut body, Through::Variables);
        self.prune(&mut body, &[]);
        self.faults_commute = self.may_reorder_faults(&body);
        let before = self.original_cycles(&body)
            * if interrupts_removed > 0 { INTERRUPT_FACTOR } else { 1.0 };
        let irregular = any(&body, |stmt| {
            self.is_pinned(stmt) && !is_last(stmt, &body)
                || stmt.access().is_some_and(|access| access.base.is_some())
        });

        let mut promoted = loads_hoisted as u64;
        self.tidy(&mut body, &root, &mut promoted);
        let after = self.schedule(&mut body, &mut promoted);
        let reordered = self.notes.iter().any(|note| {
            note.2.is_ok()
                && matches!(note.0, Pass::Vectorize | Pass::Interchange | Pass::Jam | Pass::Tile)
        });
        let scalar = !(reordered || forced && self.random(2) == 0);
        if scalar && irregular && !innermost {
            return Err(INNER_IRREGULAR.note());
        }
        let wanted = match self.options.level {
            Level::Numeric => MIN_NUMERIC_GAIN,
            _ if warm_up > 0 => MIN_SEARCH_GAIN,
            _ if scalar && checks_removed + interrupts_removed == 0 && promoted == 0 => {
                MIN_SCALAR_GAIN
            }
            _ => MIN_GAIN,
        };
        if before < wanted * after && !forced {
            return Err(NO_GAIN.with((100.0 * after / before) as u64, 0));
        }
        if scalar && early && self.may_improve(shape, id, irregular) {
            return Ok(None);
        }
        for (pass, amount, reason) in [
            (Pass::GuardChecks, checks_removed as u64, &CHECKS),
            (Pass::GuardMemory, promoted, &MEMORY),
            (Pass::Interrupts, interrupts_removed as u64, &INTERRUPTS),
            (
                Pass::StrengthReduce,
                u64::from(
                    self.options.is_enabled(Pass::StrengthReduce) && !accesses(&body).is_empty(),
                ),
                &ADDRESSES,
            ),
        ] {
            if amount > 0 {
                self.note(pass, &root, Ok(reason.with(amount, 0)));
            }
        }
        if self.notes.iter().all(|note| note.2.is_err()) {
            return Err(NO_GAIN.with(100, 0));
        }
        let mut guard = Guard::plan(self).ok_or(GUARD_FAILS.note())?;
        let saving = (before - after) / root.trips.max(1.0);
        let threshold = self
            .threshold(&root.count, &guard, saving)
            .filter(|_| innermost && !forced && resumed.is_none());
        if let Some((count, least)) = &threshold {
            if !self.claim(&(count + -least), &Space::default(), Trust::Possible) {
                return Err(TOO_SHORT.with(most.max(0) as u64, 0));
            }
            guard = Guard::plan(self).ok_or(GUARD_FAILS.note())?;
        }
        let size =
            guard.cost() + self.instructions(&body) + original_size * usize::from(warm_up > 0);
        let entry = Entry {
            entry: shape.flow.entry(id),
            guard,
            threshold,
            poll,
            resumed,
            has_calls: interrupts_removed > 0,
        };
        Ok(Some(Plan { body, entry, warm_up, size }))
    }

    /// Whether unrolling, peeling or unswitching might make more of the nest first.
    fn may_improve(&self, shape: Shape, id: LoopId, irregular: bool) -> bool {
        let diamond = |&block: &cranelift_codegen::ir::Block| {
            shape.flow.preds(block).len() > 1 && shape.flow.headed_by(block).is_none()
        };
        irregular
            || shape.flow.loops[id].height > 1
            || shape.flow.body(id).iter().any(diamond)
            || self.notes.iter().any(|note| note.2.is_err())
    }

    fn may_reorder_faults(&self, body: &[Stmt]) -> bool {
        let all = accesses(body);
        let mut codes = all
            .iter()
            .filter(|access| access.0.may_fault())
            .map(|access| access.0.flags.trap_code());
        let first = codes.next();
        let alike = legal("faults-same-code", codes.all(|code| Some(code) == first));
        // `notrap` may hold only because an earlier access would have faulted.
        let anywhere = |access: &Access| {
            access.may_fault()
                || access.in_extent
                || access.slot.is_some()
                || access.flags.can_move()
        };
        let unshielded = first.is_none() || all.iter().all(|access| anywhere(access.0));
        self.facts.faults_are_fatal
            || alike
                && legal("faults-shield-notrap", unshielded)
                && legal("faults-no-stores", all.iter().all(|access| !access.1))
    }

    /// Brings the nest to the form that schedules are found in.
    fn tidy(&mut self, body: &mut Vec<Stmt>, root: &Loop, promoted: &mut u64) {
        let enabled = |pass| self.options.is_enabled(pass);
        let (windows, cells, rerolls) =
            (enabled(Pass::Unroll), enabled(Pass::GuardMemory), enabled(Pass::Reroll));
        let unrolled: u64 = body
            .iter_mut()
            .map(|stmt| {
                if let (Stmt::Loop(lp), true) = (stmt, windows) {
                    self.unroll_tiny_loops(lp)
                } else {
                    0
                }
            })
            .sum();
        if unrolled > 0 {
            self.note(Pass::Unroll, root, Ok(WINDOW.with(unrolled, 0)));
            self.collect_sites(body, &Space::default());
            self.forward(body, if cells { Through::Memory } else { Through::Variables });
        }
        if cells {
            *promoted += self.promote(body, Cells::StoredOnly);
        }
        self.narrow_variables(body);
        self.simplify(body);
        if rerolls {
            self.edit_in_space(body, &mut Space::default(), &mut |nest, mut lp, space, out| {
                if let Some(factor) = nest.reroll(&mut lp, space) {
                    nest.note(Pass::Reroll, &lp, Ok(REROLLED.with(factor, 0)));
                }
                out.push(Stmt::Loop(lp));
            });
        }
    }

    fn simplify(&mut self, body: &mut Vec<Stmt>) {
        if !self.vars.is_empty() {
            self.forward(body, Through::Variables);
            self.prune(body, &[]);
            self.find_reductions(body, &[]);
            self.sum_known_amounts(body);
        }
        self.prune(body, &[]);
        self.read_later = read_later(body);
    }

    /// Reorders, jams and vectorizes. Returns the cycles that the result should take.
    fn schedule(&mut self, body: &mut Vec<Stmt>, promoted: &mut u64) -> f32 {
        let options = self.options;
        let nested = root_of(body).is_some_and(|root| !root.is_innermost());
        let through = |furthest| {
            if options.is_enabled(Pass::GuardMemory) { furthest } else { Through::Variables }
        };
        if nested && options.is_enabled(Pass::Fuse) {
            self.fuse(body);
        }
        if nested && options.is_enabled(Pass::Interchange) {
            self.reorder(body);
        }
        self.collect_sites(body, &Space::default());
        self.forward(body, through(Through::Memory));
        let tilings = if nested && options.is_enabled(Pass::Tile) {
            self.plan_tiles(body)
        } else {
            Vec::new()
        };
        self.apply_tiles(body, &tilings);
        if options.is_enabled(Pass::GuardMemory) {
            *promoted += self.promote(body, Cells::All) + self.split_at_pivots(body);
        }
        self.simplify(body);
        let plan = self.choose(body);
        *body = self.carry_out(std::mem::take(body), &plan.choices, false);
        self.forward(body, through(Through::Reductions));
        self.prune(body, &[]);
        plan.cycles
    }

    /// The count below which the guard would cost more than the fast loop saves.
    fn threshold(&self, count: &Poly, guard: &Guard, saving: f32) -> Option<(Poly, i64)> {
        const GUARD_INSTRUCTIONS_PER_CYCLE: f32 = 3.0;
        const SETUP_CYCLES: f32 = 6.0;
        let least = ((guard.cost() as f32 / GUARD_INSTRUCTIONS_PER_CYCLE + SETUP_CYCLES) / saving)
            .clamp(4.0, 64.0) as i64;
        (!guard.is_empty() && self.nodes.interval(count).0 < least.into())
            .then(|| (count.clone(), least))
    }

    fn instructions(&self, body: &[Stmt]) -> usize {
        let (mut nodes, mut loops) = (NodeSet::default(), 0);
        walk(body, &mut |stmt| {
            stmt.uses().into_iter().for_each(|node| self.nodes.reach(node, &mut nodes));
            loops += usize::from(matches!(stmt, Stmt::Loop(_)));
        });
        size(body)
            + 8 * loops
            + nodes.iter().filter(|&node| !matches!(self.nodes[node].kind, Kind::Def(_))).count()
    }
}

/// Whether the statement is outside the nest's loops, where it pins nothing.
fn is_last(stmt: &Stmt, body: &[Stmt]) -> bool {
    body.iter().any(|top| std::ptr::eq(top, stmt))
}
