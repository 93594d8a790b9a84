//! Chooses, for each loop, whether it runs in vector lanes and how many copies of it are jammed.
//!
//! The search tries every combination over the innermost three levels, with at most one vector
//! loop on any path, and takes the cheapest that is legal. Copies must pay for their code.

use super::legality::{
    copies_overlap, even_inner_loops, may_jam, may_nest, may_vectorize, stores_retire,
};
use super::{Context, Draft, Refusal, Schedule};
use crate::nest::cost::{Cost, Jams, LoopCost, Profile, Variance, reached_loops, stalls};
use crate::nest::depend::{Graph, LiveOut, Scope, nothing_pinned};
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Loop, Stmt, accesses, any};
use crate::nest::lower::{Action, Step};
use crate::nest::vector::{LONG_RUNS, Setting, Style, Vector, library_call, vectorize};
use crate::options::Level;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::Block;
use std::cell::OnceCell;
use std::rc::Rc;

reasons! {
    SCALAR_IS_FASTER "vectors-do-not-pay" "vector code would be no faster";
}

/// What a hundred more statements must save, as a share of the time, in other and in numeric code.
const CODE_PRICE: f32 = 0.12;
const NUMERIC_CODE_PRICE: f32 = 0.025;
/// Code costs more, up to so many times, in a nest that takes less than this share of its neighbour's time.
const MAX_MINOR_PRICE: f32 = 16.0;
const MINOR_SHARE: f32 = 1.0 / 8.0;
/// No jammed body has more statements or copies.
const MAX_STATEMENTS: usize = 400;
const MAX_COPIES: u32 = 16;

/// A way to run a loop and those inside it.
#[derive(Clone)]
struct Variant {
    cost: Rc<LoopCost>,
    /// About how many statements the fast loops have.
    statements: f32,
    /// Outer loops first.
    steps: Vec<Step>,
}

type Verdict = Result<Assumptions, Note>;

/// A loop's vector form, and its main loop as a candidate for copies.
type InLanes<'a> = Result<(Rc<Vector>, Box<Candidate<'a>>), Note>;

/// A loop, with what has been found out about it so far.
struct Candidate<'a> {
    lp: Loop,
    scope: Scope<'a>,
    profile: Profile,
    height: u32,
    /// Each inner loop, with the share of iterations that reach it.
    inner: Vec<(f32, Candidate<'a>)>,
    graph: OnceCell<Graph>,
    /// Whether it may be jammed.
    jam: OnceCell<Verdict>,
    /// With its statements in their order, and sorted.
    in_lanes: [Form<'a>; 2],
}

/// A vector form of a loop, and whether it is legal.
#[derive(Default)]
struct Form<'a> {
    vector: OnceCell<InLanes<'a>>,
    verdict: OnceCell<Verdict>,
}

/// The loops around that are jammed, with how many copies each has.
type Jammed<'c, 'a> = [(&'c Candidate<'a>, u32)];

struct Chooser<'n, 'a> {
    nodes: &'n mut Nodes,
    context: &'a Context<'a>,
    live_out: LiveOut,
    variance: Variance,
    /// The share of the time that one statement must save.
    code_price: f32,
    /// The loops that have their copies already.
    staggered: Vec<NodeId>,
    /// See [`Schedule::trips`].
    trips: Vec<(Block, f32)>,
}

/// The best lanes and copies for a kernel whose order is settled.
pub(super) fn choose(nodes: &mut Nodes, context: &Context, draft: Draft) -> Schedule {
    let Draft { kernel, steps: order } = draft;
    // Nested loops are likely to be where a program spends its time.
    let nested = any(&kernel.body, |stmt| stmt.as_loop().is_some_and(|lp| !lp.is_innermost()));
    let numeric = nested || context.options.level == Level::Numeric;
    let code_price = if numeric { NUMERIC_CODE_PRICE } else { CODE_PRICE } / 100.0;
    let (live_out, mut variance) = (LiveOut::new(&kernel.body), Variance::default());
    variance.learn_body(nodes, &kernel.body, &[]);
    let staggered = order.iter().filter(|step| matches!(step.action, Action::Stagger(_)));
    let staggered = staggered.map(|step| step.counter).collect();
    let trips = Vec::new();
    let mut chooser = Chooser { nodes, context, live_out, variance, code_price, staggered, trips };
    let (mut cost, mut statements, mut steps, mut refusals) =
        (Cost::default(), 0.0, Vec::new(), Vec::new());
    let candidates = chooser.candidates(&context.scope, &kernel.body);
    let mut times = vec![1.0; candidates.len()];
    for (time, (_, candidate)) in times.iter_mut().zip(&candidates).filter(|_| candidates.len() > 1)
    {
        *time = chooser.single(candidate, &[], false).cost.cycles(&[]).max(1.0);
    }
    let longest = times.iter().copied().fold(0.0, f32::max);
    for ((share, candidate), time) in candidates.into_iter().zip(times) {
        chooser.code_price =
            code_price * (MINOR_SHARE * longest / time).clamp(1.0, MAX_MINOR_PRICE);
        let best = chooser.best(&candidate, &[]);
        explain(&candidate, &best.steps, &mut refusals);
        cost.0.push((share, best.cost));
        statements += best.statements;
        steps.extend(best.steps);
    }
    // Copies are made of the vector forms, so those come first.
    steps.sort_by_key(|step| !matches!(step.action, Action::Vectorize(..)));
    let mut groups = Jams::new();
    for step in &steps {
        let times = match &step.action {
            Action::Vectorize(vector, _) => vector.lanes,
            Action::Jam(copies) => *copies,
            _ => continue,
        };
        match groups.iter_mut().find(|group| group.0 == step.counter) {
            Some(group) => group.1 *= times,
            None => groups.push((step.counter, times)),
        }
    }
    let trips = chooser.trips;
    let stalls = stalls(nodes, context.target.machine, &kernel.body, &groups);
    let score = (cost.cycles(&[]) + stalls) * (1.0 + code_price * statements);
    Schedule { order, ordered: kernel, lockstep: steps, refusals, cost, trips, stalls, score }
}

/// Says why each innermost loop stays scalar, and why an outer one could not be jammed.
fn explain(candidate: &Candidate, steps: &[Step], refusals: &mut Vec<Refusal>) {
    let mut own = steps.iter().filter(|step| step.counter == candidate.lp.counter);
    let refused = |verdict: &OnceCell<Verdict>| verdict.get()?.as_ref().err().copied();
    if own.clone().any(|step| matches!(step.action, Action::Vectorize(..))) {
        return;
    } else if let Some(vector) =
        candidate.in_lanes[0].vector.get().filter(|_| candidate.height == 1)
    {
        let why = vector.as_ref().err().copied().or(refused(&candidate.in_lanes[0].verdict));
        refusals.push((
            Pass::Vectorize,
            candidate.lp.header,
            why.unwrap_or(SCALAR_IS_FASTER.note()),
        ));
    } else if own.next().is_none() {
        refusals.extend(refused(&candidate.jam).map(|why| (Pass::Jam, candidate.lp.header, why)));
    }
    candidate.inner.iter().for_each(|inner| explain(&inner.1, steps, refusals));
}

impl<'a> Chooser<'_, 'a> {
    fn candidate(&mut self, scope: Scope<'a>, lp: &Loop) -> Candidate<'a> {
        let profile = Profile::new(self.nodes, self.context.target, &mut self.variance, lp, false);
        let inner = self.candidates(&scope.inside(lp), &lp.body);
        let height = 1 + inner.iter().map(|inner| inner.1.height).max().unwrap_or(0);
        let (graph, jam, in_lanes) = Default::default();
        Candidate { lp: lp.clone(), scope, profile, height, inner, graph, jam, in_lanes }
    }

    fn candidates(&mut self, scope: &Scope<'a>, body: &[Stmt]) -> Vec<(f32, Candidate<'a>)> {
        let candidates = reached_loops(self.nodes, body).into_iter().filter_map(|(share, lp)| {
            let (_, scope) = scope.find(self.nodes, body, lp.counter)?;
            Some((share, self.candidate(scope, lp)))
        });
        candidates.collect()
    }

    fn graph<'c>(&mut self, of: &'c Candidate) -> &'c Graph {
        of.graph.get_or_init(|| Graph::new(self.nodes, &of.scope, &of.lp, None))
    }

    fn may_jam(&mut self, of: &Candidate) -> Verdict {
        let verdict = of.jam.get_or_init(|| {
            nothing_pinned(&of.lp.body)?;
            self.live_out.variables_allow(self.nodes, &of.lp, &of.lp.body, false)?;
            even_inner_loops(self.nodes, &of.lp)?;
            may_jam(self.graph(of))
        });
        verdict.clone()
    }

    fn may_vectorize(&mut self, of: &Candidate, form: &Form, vector: &Vector) -> Verdict {
        let verdict = form.verdict.get_or_init(|| {
            even_inner_loops(self.nodes, &of.lp)?;
            let assumed = if vector.style == Style::Filter {
                Assumptions::default()
            } else if of.height > 1 {
                may_vectorize(self.graph(of), of.lp.counter, &vector.lane_order)?
            } else {
                let graph =
                    Graph::new(self.nodes, &of.scope, &of.lp, Some(i64::from(vector.lanes) - 1));
                let legal = may_vectorize(&graph, of.lp.counter, &vector.lane_order)?;
                let forced = self.context.options.forced();
                if forced {
                    legal
                } else {
                    legal.and(stores_retire(self.nodes, &graph, of.lp.counter))
                }
            };
            Ok(assumed.and(vector.assumptions.clone()))
        });
        verdict.clone()
    }

    /// Adds to `verdict` that the loop may run in lockstep inside those that are `jammed`. Each
    /// iteration of an innermost loop stays ahead of the next, so that always may.
    fn nested(&mut self, of: &Candidate, jammed: &Jammed, verdict: Verdict) -> Verdict {
        let mut around = jammed.iter().filter(|_| of.height > 1);
        around.try_fold(verdict?, |so_far, outer| {
            Ok(so_far.and(may_nest(self.graph(outer.0), of.lp.counter)?))
        })
    }

    /// The loop with the last of `jammed` copies of its body. With `search`, the best is done to
    /// the loops inside, and otherwise nothing.
    fn price(
        &mut self,
        of: &Candidate<'a>,
        jammed: &Jammed<'_, 'a>,
        search: bool,
    ) -> (LoopCost, f32, Vec<Step>) {
        let jams: Jams = jammed.iter().map(|(outer, copies)| (outer.lp.counter, *copies)).collect();
        let copies: u32 = jams.iter().map(|jam| jam.1).product();
        let (mut inner, mut steps) = (Cost::default(), Vec::new());
        let mut statements = (of.profile.statements * copies as usize) as f32;
        for (share, candidate) in &of.inner {
            let variant = if search {
                self.best(candidate, jammed)
            } else {
                self.single(candidate, jammed, false)
            };
            inner.0.push((*share, variant.cost));
            statements += variant.statements;
            steps.extend(variant.steps);
        }
        let prices = of.profile.prices(self.context.target, &mut self.variance, &jams);
        (LoopCost::new(self.nodes, &of.lp, prices, inner), statements, steps)
    }

    /// The loop one iteration at a time.
    fn single(&mut self, of: &Candidate<'a>, jammed: &Jammed<'_, 'a>, search: bool) -> Variant {
        let (cost, statements, steps) = self.price(of, jammed, search);
        Variant { cost: Rc::new(cost), statements, steps }
    }

    /// The loop with `copies` side by side, and `rest` for the iterations left over. It runs
    /// `lanes` of the scalar loop's iterations in each copy. The caller adds the step.
    fn copied(
        &mut self,
        of: &Candidate<'a>,
        jammed: &Jammed<'_, 'a>,
        [lanes, copies]: [u32; 2],
        rest: &Variant,
    ) -> Option<Variant> {
        let total = copies * jammed.iter().map(|outer| outer.1).product::<u32>();
        let fits = total as usize * of.profile.statements <= MAX_STATEMENTS && total <= MAX_COPIES;
        let is_long =
            of.lp.trips >= 2.0 * copies as f32 || of.lp.trips == copies as f32 && of.height > 1;
        (fits && (is_long || self.context.options.forced())).then_some(())?;
        let (cost, statements, steps) =
            self.price(of, &[jammed, &[(of, copies)]].concat(), lanes == 1);
        let exact = of.lp.count.as_constant().is_some_and(|count| count % i64::from(copies) == 0);
        let statements = statements + if exact { 0.0 } else { rest.statements };
        Some(Variant {
            cost: Rc::new(cost.in_groups(lanes * copies, &rest.cost)),
            statements,
            steps,
        })
    }

    fn score(&self, variant: &Variant) -> f32 {
        if self.context.options.forced() {
            return self.context.dice.below(1000) as f32;
        }
        // What does not fit the growth budget would be refused altogether.
        let excess = (variant.statements / self.context.room as f32).max(1.0);
        variant.cost.cycles(&self.trips)
            * (1.0 + self.code_price * variant.statements)
            * excess.powi(4)
    }

    fn best(&mut self, of: &Candidate<'a>, jammed: &Jammed<'_, 'a>) -> Variant {
        let (options, outer) = (self.context.options, of.height > 1);
        let single = self.single(of, jammed, true);
        // A loop that moves no address repeats the whole job, which is its caller's business.
        let moves = || {
            accesses(&of.lp.body)
                .iter()
                .any(|access| access.0.offset.mentions(of.lp.counter.symbol()))
        };
        let is_settled = of.lp.is_remainder || self.staggered.contains(&of.lp.counter);
        if is_settled || of.height > 3 || outer && (jammed.len() > 1 || !moves()) {
            return single;
        }
        let factors: &[u32] = match of.height {
            _ if !options.is_enabled(if outer { Pass::Jam } else { Pass::PartialUnroll }) => &[],
            3 => &[2, 4],
            _ => &[2, 4, 8],
        };
        let mut best = None;
        if options.is_enabled(Pass::Vectorize) && of.height <= 2 {
            best = self.best_in_lanes(of, false, jammed, factors, &single);
            if !outer && of.in_lanes[0].verdict.get().is_some_and(Result::is_err) {
                best = self.best_in_lanes(of, true, jammed, factors, &single);
            }
        }
        let mut best = best.unwrap_or_else(|| (self.score(&single), single.clone()));
        for &copies in factors {
            let verdict = if outer { self.may_jam(of) } else { Ok(Assumptions::default()) };
            let Ok(assumed) = self.nested(of, jammed, verdict) else { break };
            let Some(mut variant) = self.copied(of, jammed, [1, copies], &single) else { break };
            variant.steps.insert(0, Step::new(&of.lp, copies_action(outer, copies), assumed));
            let score = self.score(&variant);
            if score < best.0 {
                best = (score, variant);
            }
        }
        best.1
    }

    /// The best variant with the loop in lanes, and its score, if that is legal and beats `scalar`.
    fn best_in_lanes(
        &mut self,
        of: &Candidate<'a>,
        sorts: bool,
        jammed: &Jammed<'_, 'a>,
        factors: &[u32],
        scalar: &Variant,
    ) -> Option<(f32, Variant)> {
        let form = &of.in_lanes[usize::from(sorts)];
        let (vector, main) =
            form.vector.get_or_init(|| self.vector_form(of, sorts)).as_ref().ok()?;
        let stalls =
            |(outer, copies): &(&Candidate, u32)| copies_overlap(&of.lp, outer.lp.counter, *copies);
        (self.context.options.forced() || !jammed.iter().any(stalls)).then_some(())?;
        (jammed.is_empty() || vector.style == Style::Whole).then_some(())?;
        if vector.style == Style::Filter && self.trips.iter().all(|trips| trips.0 != of.lp.header) {
            self.trips.push((of.lp.header, LONG_RUNS * of.lp.trips / of.lp.scale));
        }
        let bar = self.score(scalar);
        // The inner loops of a remainder stay as they are.
        let rest = if of.height > 1 { self.single(of, jammed, false) } else { scalar.clone() };
        let (mut cost, mut statements, _) = self.price(main, jammed, false);
        cost.prices.setup += vector.setup;
        if vector.style == Style::Filter && any(&of.lp.body, |stmt| matches!(stmt, Stmt::If(..))) {
            // A profile lets other work hide a misprediction, and sparing those is a filter's point.
            let spared = self.context.target.machine.misprediction * vector.lanes as f32;
            cost.prices.iteration -= spared.min(cost.inner.cycles(&[]) / 3.0);
        }
        if of.lp.count.as_constant().is_none_or(|count| count % i64::from(vector.lanes) != 0) {
            statements += rest.statements;
        }
        let once = Variant {
            cost: Rc::new(cost.in_groups(vector.lanes, &rest.cost)),
            statements,
            steps: Vec::new(),
        };
        let mut best = (self.score(&once), once.clone(), 1);
        for &copies in
            factors.iter().filter(|_| matches!(vector.style, Style::Whole | Style::Paged))
        {
            let Some(variant) = self.copied(main, jammed, [vector.lanes, copies], &once) else {
                break;
            };
            let score = self.score(&variant);
            if score < best.0 {
                best = (score, variant, copies);
            }
        }
        if vector.style == Style::Filter && self.context.options.forced() {
            // It has one variant, against four of the scalar loop.
            best.0 /= 4.0;
        }
        let (score, mut variant, copies) = Some(best).filter(|best| best.0 < bar)?;
        let verdict = self.may_vectorize(of, form, vector);
        let assumed = self.nested(of, jammed, verdict).ok()?;
        // Jammed copies share their branches, and each would need its own test for the call.
        let calls = self.context.facts.memory_libcalls && jammed.is_empty();
        let call = calls.then(|| library_call(self.nodes, &of.lp)).flatten();
        variant.steps.push(Step::new(&of.lp, Action::Vectorize(vector.clone(), call), assumed));
        if copies > 1 {
            variant.steps.push(Step::new(
                &of.lp,
                copies_action(of.height > 1, copies),
                Assumptions::default(),
            ));
        }
        Some((score, variant))
    }

    fn vector_form(&mut self, of: &Candidate<'a>, sorts: bool) -> InLanes<'a> {
        let setting = Setting {
            target: self.context.target,
            scope: &of.scope,
            live_out: &self.live_out,
            has_scalar_form: true,
            sorts,
        };
        let vector = vectorize(self.nodes, setting, &of.lp)?;
        let around: Vec<NodeId> = of.scope.space.loops.iter().map(|lp| lp.0).collect();
        self.variance.learn(self.nodes, &vector.main, &around);
        let main = self.candidate(of.scope.clone(), &vector.main);
        Ok((Rc::new(vector), Box::new(main)))
    }
}

fn copies_action(outer: bool, copies: u32) -> Action {
    if outer { Action::Jam(copies) } else { Action::Unroll(copies) }
}
