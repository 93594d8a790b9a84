//! Estimates the cycles that a loop takes, for any number of copies of it and of the loops around.
//!
//! A body is summarized once: what each piece of work uses, and which counters it varies with. A
//! piece that does not vary with a jammed loop is shared by its copies. The time of an iteration is
//! that of the busiest resource, or of the longest chain from one iteration to the next.

use super::variance::{Mask, Variance};
use crate::analysis::poly::Poly;
use crate::machine::{CACHE_LINE, Port, Price};
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Op};
use crate::nest::form::prices::price;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Access, Loop, Stmt, assigned, walk};
use crate::nest::form::variables::{is_carried, reduction};
use crate::target::Target;
use cranelift_codegen::ir::{Opcode, Type};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// A store that is more iterations back than this has reached the cache.
const MAX_FORWARDED_ITERATIONS: i64 = 32;

/// The loops whose iterations run side by side, each with how many.
pub type Jams = SmallVec<[(NodeId, u32); 3]>;

/// What a loop costs in cycles.
#[derive(Clone, Copy)]
pub struct Prices {
    pub setup: f32,
    pub iteration: f32,
    /// The part of an iteration that is spent waiting for the one before.
    pub waiting: f32,
    /// How much of a run's waiting the code after it can fill.
    pub hidden: f32,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    instructions: f32,
    vector: f32,
    loads: f32,
    stores: f32,
    branches: f32,
    /// Cycles in which nothing else is sure to be done.
    stalls: f32,
    /// General and vector registers that are held for the whole loop, and for one iteration.
    held: [f32; 2],
    loaded: [f32; 2],
}

/// The accesses that move together.
struct Stream {
    mask: Mask,
    first: Access,
    bytes: f32,
    /// Whether it seems to walk down rows that a table points at, while an outer loop moves along them.
    is_column: bool,
}

/// A summary of one loop.
pub struct Profile {
    counter: NodeId,
    innermost: bool,
    usage: SmallVec<[(Mask, Usage); 6]>,
    /// The counters that every store varies with, whose copies therefore finish one by one.
    stored: Option<Mask>,
    /// The latency of each chain through the iterations, and the counters whose copies lengthen it.
    chains: SmallVec<[(Mask, f32); 2]>,
    streams: Vec<Stream>,
    /// Its instructions in the original, if it is to be priced as it stands there.
    original: Option<f32>,
    pub statements: usize,
}

fn class(ty: Type) -> usize {
    usize::from(!ty.is_int())
}

struct Profiler<'p> {
    nodes: &'p Nodes,
    target: &'p Target,
    variance: &'p mut Variance,
    lp: &'p Loop,
    own: Mask,
    profile: Profile,
    seen: NodeSet,
}

impl Profiler<'_> {
    fn at(&mut self, mask: Mask) -> &mut Usage {
        let usage = &mut self.profile.usage;
        let index = usage.iter().position(|entry| entry.0 == mask).unwrap_or_else(|| {
            usage.push((mask, Usage::default()));
            usage.len() - 1
        });
        &mut usage[index].1
    }

    fn spend(&mut self, mask: Mask, Price { count, port, .. }: Price, share: f32) {
        let usage = self.at(mask);
        match port {
            Port::Divider => {
                (usage.instructions, usage.stalls) =
                    (usage.instructions + share, usage.stalls + count * share)
            }
            Port::Vector => {
                (usage.instructions, usage.vector) =
                    (usage.instructions + count * share, usage.vector + count * share)
            }
            Port::Scalar => usage.instructions += count * share,
        }
    }

    fn node(&mut self, node: NodeId, share: f32) {
        let nodes = self.nodes;
        if nodes.constant(node).is_some() || !self.seen.insert(node) {
            return;
        }
        let mask = self.variance.of(self.nodes, node);
        let inside = mask & self.own != 0 || nodes[node].data && !self.lp.is_invariant(nodes, node);
        match &nodes[node].kind {
            _ if !inside => self.at(mask).held[class(nodes[node].ty)] += 1.0,
            Kind::Apply(op, args) => {
                let price = price(self.target, self.nodes, *op, nodes[node].ty, args)
                    .unwrap_or(Price::UNKNOWN);
                self.spend(mask | self.own, price, share);
                args.iter().for_each(|&arg| self.node(arg, share));
            }
            Kind::Affine(_) | Kind::Counter(_) => {
                self.spend(mask, Price { count: 1.5, ..Price::UNKNOWN }, share)
            }
            _ => {}
        }
    }

    fn access(&mut self, access: &Access, stores: bool, share: f32) {
        let mask = self.variance.of_access(self.nodes, access) | self.own;
        let usage = self.at(mask);
        usage.instructions += share;
        if stores {
            usage.stores += share;
            self.profile.stored = Some(self.profile.stored.unwrap_or(mask) & mask);
        } else {
            usage.loads += share;
            usage.loaded[class(access.ty)] += f32::from(share > 0.0);
        }
        access.base.into_iter().for_each(|base| self.node(base, share));
        // A choice among a few neighbours moves with them.
        let is_far =
            |base: &NodeId| self.nodes[*base].range.0 < 0 || self.nodes[*base].range.1 >= 128;
        let access = &Access { base: access.base.filter(is_far), ..access.clone() };
        let nodes = self.nodes;
        let is_outer = |id: NodeId| id != self.lp.counter && nodes.is_counter(id.symbol());
        let is_column = access.base.is_some_and(|base| {
            let mut parts = access.offset.symbols().map(NodeId::of).chain([base]);
            nodes[base].range.1 > i64::from(u16::MAX)
                && parts.any(|part| nodes.depends(part, is_outer))
        });
        let near = |stream: &&mut Stream| {
            stream
                .first
                .distance(access)
                .is_some_and(|distance| distance.unsigned_abs() < 2 * CACHE_LINE as u64)
        };
        match self.profile.streams.iter_mut().find(near) {
            Some(stream) => {
                stream.bytes = stream.bytes.max(
                    stream.first.distance(access).unwrap_or(0).abs() as f32 + access.bytes() as f32,
                )
            }
            None => self.profile.streams.push(Stream {
                mask,
                first: access.clone(),
                bytes: access.bytes() as f32,
                is_column,
            }),
        }
    }

    fn body(&mut self, body: &[Stmt], share: f32) {
        for stmt in body.iter().filter(|stmt| !matches!(stmt, Stmt::Loop(_))) {
            self.profile.statements += usize::from(share > 0.0);
            let all = stmt
                .uses()
                .into_iter()
                .fold(self.own, |mask, node| mask | self.variance.of(self.nodes, node));
            match stmt {
                Stmt::Load(_, access) => self.access(access, false, share),
                Stmt::Store(value, access) => {
                    self.access(access, true, share);
                    self.node(*value, share);
                }
                &Stmt::Reduce(var, opcode, value) => {
                    let price = price(
                        self.target,
                        self.nodes,
                        Op::Plain(opcode),
                        self.nodes.vars[var],
                        &[value, value],
                    );
                    self.spend(
                        all | self.variance.vars.get(&var).copied().unwrap_or(0),
                        price.unwrap_or(Price::UNKNOWN),
                        share,
                    );
                    self.node(value, share);
                }
                // An exit's arguments are computed only when it is taken.
                Stmt::Exit(cond, ..) | Stmt::Trap(cond, ..) | Stmt::If(cond, ..) => {
                    // A second test of one condition is predicted from the first.
                    let is_new = !self.seen.contains(*cond);
                    self.node(*cond, share);
                    self.at(all).instructions += share;
                    self.at(all).branches += share;
                    if let Stmt::If(_, then, otherwise) = stmt
                        && !matches!(then.last(), Some(Stmt::Break))
                    {
                        self.at(all).stalls += if self.nodes[*cond].data && is_new {
                            self.target.machine.misprediction * share
                        } else {
                            0.0
                        };
                        let taken = match self.nodes[*cond].kind {
                            Kind::Apply(Op::Unlikely, _) => 0.0,
                            // Some lane of a vector is usually set.
                            Kind::Apply(Op::Plain(Opcode::VanyTrue), _) => 0.9,
                            // Its lanes differ about as often as a scalar branch is taken to be random.
                            Kind::Apply(Op::Plain(Opcode::VallTrue), _) => {
                                1.0 - self.target.machine.misprediction
                                    / self.target.machine.even_misprediction
                            }
                            _ => 0.5,
                        };
                        // What the likelier arm computes is not counted again.
                        self.body(otherwise, share * (1.0 - taken));
                        self.body(then, share * taken);
                    }
                }
                Stmt::Pure(..) => {
                    self.spend(all, Price::CALL, share);
                    stmt.uses().into_iter().for_each(|node| self.node(node, share));
                }
                Stmt::Checked(..) => {
                    self.spend(all, Price { port: Port::Divider, ..Price::UNKNOWN }, share);
                    stmt.uses().into_iter().for_each(|node| self.node(node, share));
                }
                _ => stmt.uses().into_iter().for_each(|node| self.node(node, share)),
            }
        }
    }

    /// The cycles from `start` to `node`, if it depends on it.
    fn latency(
        &self,
        node: NodeId,
        start: NodeId,
        known: &mut FxHashMap<NodeId, Option<f32>>,
    ) -> Option<f32> {
        let nodes = self.nodes;
        let Kind::Apply(op, args) = &nodes[node].kind else {
            return (node == start).then_some(0.0);
        };
        known.get(&node).copied().unwrap_or_else(|| {
            let before = args
                .iter()
                .filter(|&&arg| nodes[arg].data)
                .filter_map(|&arg| self.latency(arg, start, known))
                .reduce(f32::max);
            let total = before.map(|before| {
                before
                    + price(self.target, self.nodes, *op, nodes[node].ty, args)
                        .unwrap_or(Price::UNKNOWN)
                        .latency
            });
            known.insert(node, total);
            total
        })
    }

    /// The cycles for each iteration that a load spends waiting on an earlier iteration's store.
    fn forwarding(&self, def: NodeId, cell: &Access, store: &Stmt) -> Option<f32> {
        let Stmt::Store(value, access) = store else { return None };
        let (machine, stride) = (self.target.machine, cell.stride(self.lp.counter));
        let (back, exact) = match stride.as_constant().filter(|&stride| stride != 0) {
            _ if cell.base.is_some() => return None,
            _ if access.same_cell(&cell.moved(&stride, cell.ty)) => (1, true),
            Some(stride) => {
                let gap = cell.distance(access)?;
                let (back, rest) = (gap.checked_div(stride)?, gap.checked_rem(stride)?.abs());
                let overlaps = rest < cell.bytes() || stride.abs() - rest < access.bytes();
                (overlaps && (1..MAX_FORWARDED_ITERATIONS).contains(&back)).then_some(())?;
                (back, rest == 0 && access.bytes() >= cell.bytes())
            }
            None => return None,
        };
        let through = self.latency(*value, def, &mut FxHashMap::default());
        let cycles = match exact {
            true => through? + machine.forwarding[usize::from(cell.ty.is_vector())],
            false => through.unwrap_or(0.0) + machine.blocked_forwarding,
        };
        Some(cycles / back as f32)
    }

    fn chains(&mut self) {
        let (nodes, body) = (self.nodes, &self.lp.body);
        for var in assigned(body) {
            let mask = self.variance.vars.get(&var).copied().unwrap_or(0);
            let sums = reduction(body, var).filter(|&opcode| nodes.commutative(opcode));
            if !is_carried(body, var) {
                continue;
            }
            self.at(mask & !self.own).held[class(nodes.vars[var])] += 1.0;
            let (mut read, mut cycles) = (None, 0.0);
            walk(body, &mut |stmt| match *stmt {
                Stmt::Get(def, got) if got == var => read = Some(def),
                Stmt::Set(set, value) if set == var => {
                    cycles += read
                        .and_then(|read| self.latency(value, read, &mut FxHashMap::default()))
                        .unwrap_or(0.0);
                }
                Stmt::Reduce(reduced, opcode, value) if reduced == var => {
                    let op = Op::Plain(opcode);
                    cycles += price(self.target, self.nodes, op, nodes.vars[var], &[value, value])
                        .unwrap_or(Price::UNKNOWN)
                        .latency;
                }
                _ => {}
            });
            self.profile.chains.push((if sums.is_some() { 0 } else { self.own }, cycles));
        }
        for stmt in body {
            let Stmt::Load(def, cell) = stmt else { continue };
            let waits = body.iter().filter_map(|store| self.forwarding(*def, cell, store));
            let longest = waits.reduce(f32::max);
            self.profile.chains.extend(longest.map(|cycles| (self.own, cycles)));
        }
        if self.profile.streams.iter().any(|stream| stream.first.needs_clamp(self.lp.counter)) {
            self.profile.chains.push((0, 3.0));
            self.at(0).instructions += 3.0;
        }
    }
}

impl Profile {
    /// Summarizes the statements of `lp` that are outside its inner loops.
    pub fn new(
        nodes: &Nodes,
        target: &Target,
        variance: &mut Variance,
        lp: &Loop,
        as_original: bool,
    ) -> Profile {
        let profile = Profile {
            counter: lp.counter,
            innermost: lp.is_innermost(),
            usage: SmallVec::new(),
            stored: None,
            chains: SmallVec::new(),
            streams: Vec::new(),
            original: as_original.then_some(lp.weight),
            statements: 0,
        };
        let own = variance.bit(lp.counter);
        let mut profiler =
            Profiler { nodes, target, variance, lp, own, profile, seen: NodeSet::default() };
        profiler.body(&lp.body, 1.0);
        if profiler.profile.innermost {
            profiler.chains();
        }
        profiler.profile.statements += profiler.seen.iter().count();
        profiler.profile
    }

    /// What the jammed loop costs, inner loops aside.
    pub fn prices(&self, target: &Target, variance: &mut Variance, jams: &Jams) -> Prices {
        let (iteration, waiting) = self.cycles(target, variance, jams);
        Prices {
            setup: self.setup(variance, jams),
            iteration,
            waiting,
            hidden: target.machine.run_ahead,
        }
    }

    fn setup(&self, variance: &mut Variance, jams: &Jams) -> f32 {
        let bases: f32 =
            self.streams.iter().map(|stream| copies(variance, jams, stream.mask)).sum();
        if self.original.is_some() { 1.0 } else { 1.5 + bases / 3.0 }
    }

    /// The cycles of one iteration, and those of them in which it only waits for the one before.
    fn cycles(&self, target: &Target, variance: &mut Variance, jams: &Jams) -> (f32, f32) {
        let machine = target.machine;
        let own = variance.bit(self.counter);
        let mut total = Usage::default();
        for &(mask, usage) in &self.usage {
            let times = copies(variance, jams, mask);
            total.instructions += usage.instructions * times;
            total.vector += usage.vector * times;
            total.loads += usage.loads * times;
            total.stores += usage.stores * times;
            total.branches += usage.branches * times;
            total.stalls += usage.stalls * times;
            // Cranelift leaves loads where they are, and computes a value just before it is stored.
            let finished =
                self.stored.map_or(0, |stored| if mask & stored == stored { stored } else { own });
            for class in 0..2 {
                total.held[class] += usage.held[class] * times
                    + usage.loaded[class] * copies(variance, jams, mask & !finished);
            }
        }
        let mut strides = SmallVec::<[Poly; 4]>::new();
        let mut lines = 0.0;
        for stream in &self.streams {
            let stride = stream.first.stride(self.counter);
            let (mut bases, mut rows, mut bytes) = (1.0, 1.0, stream.bytes);
            for &(counter, copies) in jams
                .iter()
                .filter(|jam| jam.0 != self.counter && stream.mask & variance.bit(jam.0) != 0)
            {
                match stream
                    .first
                    .stride(counter)
                    .as_constant()
                    .filter(|_| stream.first.base.is_none())
                {
                    Some(step) if (step.unsigned_abs() as f32) < CACHE_LINE => {
                        bytes += step.abs() as f32 * (copies - 1) as f32
                    }
                    Some(_) => rows *= copies as f32,
                    None => (rows, bases) = (rows * copies as f32, bases * copies as f32),
                }
            }
            let share = stride
                .as_constant()
                .map_or(1.0, |stride| stride.unsigned_abs() as f32 / CACHE_LINE);
            let per_step = if share < 1.0 && stream.first.base.is_none() {
                share * machine.line
            } else if stride.is_zero() && !stream.is_column {
                // A running position is sequential, and most tables are in the first cache.
                machine.line / 2.0
            } else {
                (bytes / CACHE_LINE).ceil() * machine.strided_line
            };
            lines += rows * per_step * copies(variance, jams, own);
            total.held[0] += bases
                * if stride.as_constant().is_none() { copies(variance, jams, own) } else { 1.0 };
            if !stride.is_zero() && !strides.contains(&stride) {
                strides.push(stride);
            }
        }
        total.instructions += 1.0 + strides.len().max(1) as f32;
        total.held[0] += 1.0 + strides.len() as f32;
        if let Some(weight) = self.original {
            total.instructions = weight;
        } else if self.innermost {
            let registers = [target.general_registers, target.vector_registers];
            let spilled: f32 = (0..2)
                .map(|class| (total.held[class] + 2.0 - registers[class] as f32).max(0.0))
                .sum();
            // Each copy reloads a spilled value, and the allocator often stores it again too.
            let spills = spilled * (1.5 * copies(variance, jams, own) - 0.5);
            total.loads += 2.0 * spills;
            total.stores += spills;
            total.instructions += 3.0 * spills;
        }
        let chain = self
            .chains
            .iter()
            .map(|&(mask, cycles)| cycles * copies(variance, jams, mask))
            .fold(1.0, f32::max);
        let issue = total.instructions / machine.issue_width;
        let ports = [
            issue,
            total.vector / machine.vector_ports,
            total.loads / machine.load_ports,
            total.stores / machine.store_ports,
            total.branches / machine.branch_ports,
            total.stalls,
        ];
        let busiest = ports
            .into_iter()
            .chain([1.0, if self.innermost { lines } else { 0.0 }])
            .fold(0.0, f32::max);
        // No resource is ever used perfectly, so fewer instructions are always a little better.
        (busiest.max(chain) + issue / 4.0, (chain - busiest).max(0.0))
    }
}

/// How many copies there are of something that varies with `mask`.
fn copies(variance: &mut Variance, jams: &Jams, mask: Mask) -> f32 {
    jams.iter().filter(|jam| mask & variance.bit(jam.0) != 0).map(|jam| jam.1 as f32).product()
}
