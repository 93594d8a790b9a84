//! Chooses, for each loop, whether it runs in vector lanes and how many copies of it are jammed.
//!
//! The search tries every combination over the innermost three levels, with at most one vector
//! loop on any path, and takes the cheapest that is legal. Copies must pay for their code.

use super::cost::{Jams, Profile, Variance};
use super::legality::Lockstep;
use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::nodes::NodeId;
use crate::nest::form::tree::{Loop, Stmt, accesses, any};
use crate::nest::prove::depend::{Order, Relation};
use crate::nest::prove::needs::Clause;
use crate::nest::tidy::forward::Through;
use crate::options::Level;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use smallvec::SmallVec;
use std::rc::Rc;

reasons! {
    VECTORIZED "vectorized" "{0} iterations run at once in vector lanes";
    VECTORIZED_OUTER "vectorized-outer" "{0} iterations of this outer loop run at once in vector lanes";
    JAMMED "jammed" "{0} iterations run side by side through the inner loop";
    UNROLLED "partly-unrolled" "the loop is unrolled by {0}";
    SCALAR_IS_FASTER "vectors-do-not-pay" "vector code would be no faster";
}

/// What a hundred more statements must save, as a share of the time, in other and in numeric code.
const CODE_PRICE: f32 = 0.12;
const NUMERIC_CODE_PRICE: f32 = 0.025;
/// No jammed body is larger.
const MAX_STATEMENTS: usize = 400;

/// What to do with one loop.
#[derive(Clone, Copy)]
pub struct Choice {
    pub counter: NodeId,
    /// 1 for scalar code.
    pub lanes: u32,
    pub copies: u32,
}

/// A way to run a loop and those inside it.
#[derive(Clone, Default)]
pub struct Plan {
    pub cycles: f32,
    /// About how many statements the fast loops have.
    statements: f32,
    pub choices: SmallVec<[Choice; 4]>,
    needs: SmallVec<[Rc<Vec<Clause>>; 3]>,
}

impl Plan {
    fn add(&mut self, other: Plan, share: f32) {
        self.cycles += other.cycles * share;
        self.statements += other.statements;
        self.choices.extend(other.choices);
        self.needs.extend(other.needs);
    }
}

type Verdict = Result<Rc<Vec<Clause>>, Note>;

/// A loop, with what has been found out about it.
struct Candidate {
    lp: Loop,
    profile: Profile,
    height: u32,
    /// Each inner loop, with the share of iterations that reach it.
    inner: Vec<(f32, Candidate)>,
    /// The loop in vector form, and its number of lanes.
    vector: Option<Result<(u32, Box<Candidate>), Note>>,
    /// Whether lockstep is legal, by the jammed loops around and by whether it is for lanes.
    verdicts: Vec<(SmallVec<[NodeId; 2]>, bool, Verdict)>,
}

struct Search<'s, 'a> {
    nest: &'s mut Nest<'a>,
    variance: Variance,
    around: Vec<NodeId>,
    /// Whether the loops are nested, and so likely to be where a program spends its time.
    nested: bool,
}

impl Search<'_, '_> {
    fn candidate(&mut self, lp: Loop, as_original: bool) -> Candidate {
        let profile = Profile::new(self.nest, &mut self.variance, &lp, as_original);
        let inner = self.candidates(&lp.body, 1.0, as_original);
        let height = 1 + inner.iter().map(|inner| inner.1.height).max().unwrap_or(0);
        Candidate { lp, profile, height, inner, vector: None, verdicts: Vec::new() }
    }

    fn candidates(
        &mut self,
        body: &[Stmt],
        share: f32,
        as_original: bool,
    ) -> Vec<(f32, Candidate)> {
        let mut found = Vec::new();
        for stmt in body {
            match stmt {
                Stmt::Loop(lp) => found.push((share, self.candidate(lp.clone(), as_original))),
                _ => stmt
                    .bodies()
                    .for_each(|arm| found.extend(self.candidates(arm, share * 0.9, as_original))),
            }
        }
        found
    }

    /// Whether `candidate` may run in lockstep inside the loops that `jams` lists.
    fn verdict(&mut self, candidate: &mut Candidate, jams: &Jams, lanes: Option<u32>) -> Verdict {
        let jammed: SmallVec<[NodeId; 2]> = jams.iter().map(|jam| jam.0).collect();
        if let Some(known) =
            candidate.verdicts.iter().find(|known| known.0 == jammed && known.1 == lanes.is_some())
        {
            return known.2.clone();
        }
        let same = self
            .around
            .iter()
            .filter(|counter| legal("lockstep-under-jam", !jammed.contains(counter)));
        let outer: Relation = same.map(|&counter| (counter, Order::Same)).collect();
        let (allowed, needs) = self.nest.tentatively(|nest| match lanes {
            Some(lanes) if candidate.height == 1 => {
                nest.vectors_allowed(&candidate.lp, &outer, lanes)
            }
            _ => {
                let lockstep = lanes.map_or(Lockstep::Copies, |_| Lockstep::OuterLanes);
                nest.nothing_pinned(&candidate.lp.body)?;
                nest.lockstep_allowed(&candidate.lp, &outer, lockstep)
            }
        });
        let verdict = allowed.map(|()| Rc::new(needs));
        candidate.verdicts.push((jammed, lanes.is_some(), verdict.clone()));
        verdict
    }

    /// The best plan for `trips` iterations of the loop as it is, whatever is done inside it.
    fn as_it_is(
        &mut self,
        candidate: &mut Candidate,
        jams: &Jams,
        trips: f32,
        scalar: bool,
    ) -> Plan {
        let copies: u32 = jams.iter().map(|jam| jam.1).product();
        let mut plan = Plan {
            cycles: candidate.profile.cycles(self.nest, &mut self.variance, jams),
            statements: (candidate.profile.statements * copies as usize) as f32,
            ..Plan::default()
        };
        self.around.push(candidate.lp.counter);
        for (share, inner) in &mut candidate.inner {
            let inner = if scalar {
                self.best(inner, jams)
            } else {
                self.as_it_is(inner, jams, inner.lp.trips, false)
            };
            plan.add(inner, *share);
        }
        self.around.pop();
        plan.cycles = plan.cycles * trips + candidate.profile.setup(&mut self.variance, jams);
        plan
    }

    /// The plan with `copies` of the loop side by side. `single` is the plan with one.
    fn jammed(
        &mut self,
        candidate: &mut Candidate,
        jams: &Jams,
        copies: u32,
        single: &Plan,
        scalar: bool,
    ) -> Option<Plan> {
        let (counter, trips) = (candidate.lp.counter, candidate.lp.trips);
        let total: u32 = jams.iter().map(|jam| jam.1).product();
        let fits = (total * copies) as usize * candidate.profile.statements <= MAX_STATEMENTS
            && total * copies <= 16;
        (fits && (trips >= 2.0 * copies as f32 || self.nest.options.forced())).then_some(())?;
        let left = candidate
            .lp
            .count
            .as_constant()
            .map_or((copies - 1) as f32 / 2.0, |count| (count % i64::from(copies)) as f32);
        let wider: Jams = jams.iter().copied().chain([(counter, copies)]).collect();
        let mut plan = self.as_it_is(candidate, &wider, (trips - left) / copies as f32, scalar);
        if left > 0.0 {
            plan.cycles += single.cycles * left / trips.max(1.0) + 2.0;
            plan.statements += single.statements;
        }
        Some(plan)
    }

    fn score(&mut self, plan: &Plan) -> f32 {
        if self.nest.options.forced() {
            return self.nest.random(1000) as f32;
        }
        let price = if self.nest.options.level == Level::Numeric || self.nested {
            NUMERIC_CODE_PRICE
        } else {
            CODE_PRICE
        };
        plan.cycles * (1.0 + price * plan.statements / 100.0)
    }

    fn best(&mut self, candidate: &mut Candidate, jams: &Jams) -> Plan {
        let (counter, height, trips) = (candidate.lp.counter, candidate.height, candidate.lp.trips);
        let enabled = |pass| self.nest.options.is_enabled(pass);
        let (may_vectorize, may_copy) = (
            enabled(Pass::Vectorize),
            enabled(if height == 1 { Pass::PartialUnroll } else { Pass::Jam }),
        );
        let single = self.as_it_is(candidate, jams, trips, true);
        let mut best = (self.score(&single), single.clone());
        // A loop that moves no address repeats the whole job, which is its caller's business.
        let moves = height == 1
            || accesses(&candidate.lp.body)
                .iter()
                .any(|access| access.0.offset.mentions(counter.symbol()));
        if height > 3 || !moves || height > 1 && jams.len() > 1 {
            return best.1;
        }
        let factors: &[u32] = if !may_copy {
            &[]
        } else if height == 3 {
            &[2, 4]
        } else {
            &[2, 4, 8]
        };
        let mut consider = |search: &mut Self,
                            candidate: &mut Candidate,
                            mut plan: Plan,
                            lanes: u32,
                            copies: u32| {
            let score = search.score(&plan);
            if score >= best.0 {
                return Ok(());
            }
            if lanes > 1 || height > 1 {
                plan.needs.push(search.verdict(candidate, jams, (lanes > 1).then_some(lanes))?);
            }
            plan.choices.push(Choice { counter, lanes, copies });
            best = (score, plan);
            Ok::<(), Note>(())
        };
        if may_vectorize && height <= 2 {
            let vector = candidate.vector.take().unwrap_or_else(|| self.vector_form(&candidate.lp));
            candidate.vector = Some(vector.map(|(lanes, mut vector)| {
                let vector_trips = vector.lp.trips;
                let once = self.as_it_is(&mut vector, jams, vector_trips, false);
                let searches = any(&vector.lp.body, |stmt| matches!(stmt, Stmt::Break));
                let mut plans = vec![(1, once.clone())];
                plans.extend(factors.iter().filter(|_| !searches).filter_map(|&copies| {
                    Some((copies, self.jammed(&mut vector, jams, copies, &once, false)?))
                }));
                for (copies, mut plan) in plans {
                    let left = trips - vector_trips * lanes as f32;
                    plan.cycles += single.cycles * left / trips.max(1.0) + 2.0;
                    plan.statements += if left > 0.0 {
                        single.statements.min(candidate.profile.statements as f32 * 4.0)
                    } else {
                        0.0
                    };
                    if consider(self, candidate, plan, lanes, copies).is_err() {
                        break;
                    }
                }
                (lanes, vector)
            }));
        }
        for &copies in factors {
            if height > 1 && self.verdict(candidate, jams, None).is_err() {
                break;
            }
            if let Some(plan) = self.jammed(candidate, jams, copies, &single, true) {
                _ = consider(self, candidate, plan, 1, copies);
            }
        }
        best.1
    }

    fn vector_form(&mut self, lp: &Loop) -> Result<(u32, Box<Candidate>), Note> {
        let vector = self.nest.tentatively(|nest| nest.vectorize(lp)).0?;
        self.variance.learn(self.nest, &vector.main, &self.around);
        Ok((vector.lanes, Box::new(self.candidate(vector.main, false))))
    }

    /// Says of each loop what was chosen, or why an innermost one stays scalar.
    fn explain(&mut self, candidate: &Candidate, plan: &Plan, in_lanes: bool) {
        let choice = plan.choices.iter().find(|choice| choice.counter == candidate.lp.counter);
        let (lanes, copies) =
            choice.map_or((1, 1), |choice| (u64::from(choice.lanes), u64::from(choice.copies)));
        let (lp, outer) = (&candidate.lp, candidate.height > 1);
        let refusal = |for_lanes: bool| {
            candidate
                .verdicts
                .iter()
                .filter(|verdict| verdict.1 == for_lanes)
                .find_map(|verdict| verdict.2.clone().err())
        };
        if lanes > 1 {
            self.nest.note(
                Pass::Vectorize,
                lp,
                Ok(if outer { &VECTORIZED_OUTER } else { &VECTORIZED }.with(lanes, 0)),
            );
        } else if let Some(vector) = candidate.vector.as_ref().filter(|_| !outer && !in_lanes) {
            let why = vector.as_ref().err().copied().or(refusal(true));
            self.nest.note(Pass::Vectorize, lp, Err(why.unwrap_or(SCALAR_IS_FASTER.note())));
        }
        match (copies > 1, outer) {
            (true, true) => self.nest.note(Pass::Jam, lp, Ok(JAMMED.with(copies, 0))),
            (true, false) => self.nest.note(Pass::PartialUnroll, lp, Ok(UNROLLED.with(copies, 0))),
            (false, true) if lanes == 1 => {
                refusal(false).into_iter().for_each(|why| self.nest.note(Pass::Jam, lp, Err(why)))
            }
            _ => {}
        }
        candidate
            .inner
            .iter()
            .for_each(|inner| self.explain(&inner.1, plan, in_lanes || lanes > 1));
    }
}

impl Nest<'_> {
    fn search<T>(
        &mut self,
        body: &[Stmt],
        as_original: bool,
        mut each: impl FnMut(&mut Search, &mut Candidate) -> T,
    ) -> Vec<(f32, T)> {
        let nested = any(body, |stmt| matches!(stmt, Stmt::Loop(lp) if !lp.is_innermost()));
        let mut search =
            Search { nest: self, variance: Variance::default(), around: Vec::new(), nested };
        search.variance.learn_body(search.nest, body, &[]);
        let candidates = search.candidates(body, 1.0, as_original);
        candidates
            .into_iter()
            .map(|(share, mut candidate)| (share, each(&mut search, &mut candidate)))
            .collect()
    }

    /// The cycles that the original takes, judged by `body` as it was lifted.
    pub fn original_cycles(&mut self, body: &[Stmt]) -> f32 {
        let plans = self.search(body, true, |search, candidate| {
            search.as_it_is(candidate, &Jams::new(), candidate.lp.trips, false)
        });
        plans.iter().map(|(share, plan)| share * plan.cycles).sum()
    }

    /// The best plan for `body`, whose sites must be current. The guard takes on what it needs.
    pub fn choose(&mut self, body: &[Stmt]) -> Plan {
        let mut whole = Plan::default();
        let plans = self.search(body, false, |search, candidate| {
            let plan = search.best(candidate, &Jams::new());
            search.explain(candidate, &plan, false);
            plan
        });
        plans.into_iter().for_each(|(share, plan)| whole.add(plan, share));
        whole.needs.iter().for_each(|needs| self.needs.extend(needs.iter().cloned()));
        whole
    }

    /// Rewrites `body` as the plan says. A remainder of an outer loop gets no further copies.
    pub fn carry_out(
        &mut self,
        body: Vec<Stmt>,
        choices: &[Choice],
        is_remainder: bool,
    ) -> Vec<Stmt> {
        let mut out = Vec::new();
        for mut stmt in body {
            match stmt {
                Stmt::Loop(lp) => self.carry_out_loop(lp, choices, is_remainder, &mut out),
                _ => {
                    stmt.bodies_mut().for_each(|arm| {
                        *arm = self.carry_out(std::mem::take(arm), choices, is_remainder)
                    });
                    out.push(stmt);
                }
            }
        }
        out
    }

    fn carry_out_loop(
        &mut self,
        mut lp: Loop,
        choices: &[Choice],
        is_remainder: bool,
        out: &mut Vec<Stmt>,
    ) {
        let choice = choices.iter().find(|choice| choice.counter == lp.counter);
        let (lanes, copies) = choice.map_or((1, 1), |choice| (choice.lanes, choice.copies));
        let copies = if is_remainder && lp.is_innermost() { 1 } else { i64::from(copies) };
        let copied = |nest: &mut Self, mut lp: Loop, choices: &[Choice]| {
            if copies == 1 {
                lp.body = nest.carry_out(std::mem::take(&mut lp.body), choices, is_remainder);
                return vec![Stmt::Loop(lp)];
            }
            let (mut main, rest) = nest.jam(&lp, copies);
            nest.forward(&mut main.body, Through::Memory);
            main.body = nest.carry_out(std::mem::take(&mut main.body), choices, is_remainder);
            let rest = rest.map(|mut rest| {
                rest.body = nest.carry_out(std::mem::take(&mut rest.body), choices, true);
                Stmt::Loop(rest)
            });
            [Stmt::Loop(main)].into_iter().chain(rest).collect()
        };
        // Jamming the loops around can make a body that no longer vectorizes. It then stays scalar.
        match (lanes > 1).then(|| self.vectorize(&lp)) {
            Some(Ok(vector)) if vector.lanes <= lanes => {
                self.sites.jammed.push(lp.counter);
                let main = copied(self, vector.main.clone(), &[]);
                out.extend(self.assemble(&lp, vector, main));
            }
            Some(_) => {
                lp.body = self.carry_out(std::mem::take(&mut lp.body), &[], true);
                out.push(Stmt::Loop(lp));
            }
            None => out.extend(copied(self, lp, choices)),
        }
    }
}
