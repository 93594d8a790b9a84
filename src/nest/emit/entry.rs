//! The guard, and the way into the fast nest or back to the original.
//!
//! Each condition is a number that is negative when it fails, so the guard is an `or` of them and
//! one branch for each load that must wait for the conditions before it.

use super::anchor::anchor_invariants;
use super::{Emitter, Values, confines, plain_flags};
use crate::analysis::poly::{Poly, Symbol};
use crate::ir::edges::{Edge, funnel};
use crate::ir::effects::Effects;
use crate::ir::terminator;
use crate::nest::Nest;
use crate::nest::form::nodes::{Kind, NodeId, Timing};
use crate::nest::form::tree::Stmt;
use crate::nest::prove::guard::{Guard, stage};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{Block, ExternalName, Function, InstBuilder, Value};
use std::collections::BTreeMap;

/// How the fast nest is attached to the original.
pub struct Entry {
    pub entry: Edge,
    pub back_edge: Edge,
    pub guard: Guard,
    /// A count, and the least value for which the rest of the guard is worth evaluating.
    pub threshold: Option<(Poly, i64)>,
    /// Whether the guard is passed again between strips.
    pub strips: bool,
    /// The header's parameter that changes when a poll fires.
    pub deadline: Option<usize>,
}

/// Emits `body` behind its guard. Returns the headers of the new loops.
pub fn emit(
    func: &mut Function,
    effects: &Effects,
    nest: &mut Nest,
    body: &[Stmt],
    entry: &Entry,
) -> Vec<Block> {
    let header = entry.entry.target(func);
    let srcloc = func.srcloc(terminator(func, entry.back_edge.from));
    let guard = funnel(func, &[entry.entry]);
    let jump = terminator(func, guard);
    func.layout.remove_inst(jump);
    let starts = Values::from_slice(func.dfg.block_params(guard));
    let mut emitter = Emitter {
        func,
        nest,
        block: guard,
        header,
        guard,
        srcloc,
        known: Default::default(),
        learned: Vec::new(),
        vars: Default::default(),
        counters: Vec::new(),
        mask: None,
        walk: Default::default(),
        breaks: Vec::new(),
        headers: vec![guard],
        innermost: Vec::new(),
    };
    if entry.strips {
        for (index, &start) in starts.iter().enumerate() {
            let param = emitter.func.dfg.block_params(header)[index];
            let node = emitter.nest.nodes.value(param, emitter.func.dfg.value_type(param), None);
            emitter.learn(node, start);
        }
    }
    let fallback = emitter.new_block([]).0;
    emitter.check(entry, fallback, confines(body));
    let guarded = emitter.block != guard;
    emitter.trace(guarded, 1);
    emitter.body(body);
    emitter.block = fallback;
    emitter.trace(guarded, 0);
    emitter.jump(header, &starts);
    if let Some(deadline) = entry.deadline.filter(|_| entry.strips) {
        emitter.retry_after_poll(entry.back_edge, deadline);
    }
    for lp in emitter.innermost.iter().filter(|_| !emitter.nest.target.hoists_invariants) {
        anchor_invariants(emitter.func, effects, lp);
    }
    emitter.headers
}

impl Emitter<'_, '_> {
    fn trace(&mut self, guarded: bool, side: i64) {
        if guarded && self.nest.options.trace_guards != 0 {
            let side = self.at().ins().iconst(I8, side);
            self.call(ExternalName::testcase("looplift_guard"), &[side], None);
        }
    }

    /// Sends the original back to the guard once it has handled a poll.
    fn retry_after_poll(&mut self, back_edge: Edge, deadline: usize) {
        self.block = funnel(self.func, &[back_edge]);
        let jump = terminator(self.func, self.block);
        self.func.layout.remove_inst(jump);
        let next = Values::from_slice(self.func.dfg.block_params(self.block));
        let old = self.func.dfg.block_params(self.header)[deadline];
        let fired = self.at().ins().icmp(IntCC::NotEqual, next[deadline], old);
        self.leave_if(fired, self.guard, &next);
        self.jump(self.header, &next);
    }

    fn or(&mut self, so_far: Option<Value>, value: Value) -> Option<Value> {
        Some(so_far.map_or(value, |so_far| self.at().ins().bor(so_far, value)))
    }

    fn hoisted_load(&mut self, node: NodeId, failed: Option<Value>) {
        let Kind::Hoisted(index) = self.nest.nodes[node].kind else { return };
        let (load, ty) =
            (self.nest.nodes.hoisted[index as usize].clone(), self.nest.nodes[node].ty);
        let mut address = self.value(load.address);
        if let Some(failed) = failed.filter(|_| load.confined) {
            address = self.clamp(failed, false, address);
        }
        let value = match load.timing {
            // Cranelift would take a plain load for redundant with an earlier one.
            Timing::Volatile => self.at().ins().atomic_load(ty, load.flags, address),
            Timing::Anytime => self.at().ins().load(ty, load.flags, address, 0),
            Timing::Staged => self.at().ins().load(ty, plain_flags(load.flags), address, 0),
        };
        self.learn(node, value);
    }

    /// Branches to `fallback` unless the whole guard holds.
    fn check(&mut self, entry: &Entry, fallback: Block, confined: bool) {
        for node in self.nest.nodes.loaded.clone() {
            if self.nest.nodes[node].stage == 0 {
                self.hoisted_load(node, None);
            }
        }
        let (mut sign, mut failed) = (None, None);
        for now in 0..=self.nest.nodes.stages.len() as u32 {
            if let Some(index) = now.checked_sub(1) {
                self.hoisted_load(self.nest.nodes.stages[index as usize], failed);
            }
            if let Some((count, least)) = &entry.threshold
                && stage(&self.nest.nodes, &[count.clone()].into_iter().collect()) == now
            {
                let count = self.poly(count);
                let short = self.at().ins().icmp_imm_s(IntCC::SignedLessThan, count, *least);
                self.leave_if(short, fallback, &[]);
            }
            let before = sign;
            sign = self.conditions(&entry.guard, now, sign);
            if let Some(sign) = sign.filter(|_| sign != before) {
                let negative = self.at().ins().icmp_imm_s(IntCC::SignedLessThan, sign, 0);
                self.leave_if(negative, fallback, &[]);
                failed = Some(negative);
            }
        }
        if confined {
            let ones = self.at().ins().iconst(I64, -1);
            self.mask = Some(failed.map_or(ones, |failed| self.clamp(failed, false, ones)));
        }
    }

    /// `sign` joined with the conditions of one stage.
    fn conditions(&mut self, guard: &Guard, now: u32, mut sign: Option<Value>) -> Option<Value> {
        // Symbols that must fit the same number of bits are checked together.
        let mut widths = BTreeMap::<u32, Vec<Symbol>>::new();
        for (&symbol, &(least, most)) in &guard.ranges {
            let (node, poly) = (&self.nest.nodes[NodeId::of(symbol)], Poly::symbol(symbol));
            if node.stage != now {
                continue;
            }
            if least == 0 && most > 0 && (most as u64 + 1).is_power_of_two() && most < i64::MAX {
                widths.entry(most.count_ones()).or_default().push(symbol);
                continue;
            }
            // Either difference may wrap, but then the symbol's own sign shows the failure.
            let known = node.range;
            let mut sides = Vec::new();
            if least > known.0 {
                sides.push(&poly + least.wrapping_neg());
                sides.extend(
                    (i128::from(known.0) - i128::from(least) < i64::MIN.into())
                        .then(|| poly.clone()),
                );
            }
            if most < known.1 {
                sides.push(&-&poly + most);
                sides.extend(
                    (i128::from(most) - i128::from(known.1) < i64::MIN.into())
                        .then(|| &-&poly + -1),
                );
            }
            for side in sides {
                let side = self.poly(&side);
                sign = self.or(sign, side);
            }
        }
        for (width, symbols) in widths {
            let all = symbols.into_iter().fold(None, |all, symbol| {
                let value = self.value(NodeId::of(symbol));
                self.or(all, value)
            });
            let high = self.at().ins().ushr_imm_u(all?, i64::from(width));
            let negated = self.at().ins().ineg(high);
            sign = self.or(sign, negated);
        }
        for clause in &guard.clauses {
            if stage(&self.nest.nodes, clause) == now {
                let alternatives: Values = clause.iter().map(|poly| self.poly(poly)).collect();
                let all_fail =
                    alternatives.into_iter().reduce(|a, b| self.at().ins().band(a, b))?;
                sign = self.or(sign, all_fail);
            }
        }
        sign
    }
}
