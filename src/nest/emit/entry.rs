//! The guard, and the way into the fast nest or back to the original.
//!
//! Each condition is a number that is negative when it fails, so the guard is an `or` of them and
//! one branch for each load that must wait for the conditions before it.

use super::anchor::anchor_invariants;
use super::{Emitter, Setting, Values, confines, plain_flags};
use crate::analysis::poly::{Poly, Symbol};
use crate::ir::clone::clone_blocks;
use crate::ir::edges::{Edge, funnel, successors};
use crate::ir::fold::{binary_imm, icmp_imm};
use crate::ir::{map_operands, terminator};
use crate::mutants::waived;
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Timing};
use crate::nest::form::tree::Stmt;
use crate::nest::lift::{Poll, Prelude};
use crate::nest::profit::{Size, Sizes};
use crate::nest::prove::guard::{Guard, stage};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{
    Block, ExternalName, Function, InstBuilder, InstructionData, Opcode, Value,
};
use std::collections::BTreeMap;

/// How the fast nest is attached to the original.
pub struct Entry {
    pub prelude: Prelude,
    /// They are tested first, so that a small job pays for little else.
    pub sizes: Sizes,
    pub guard: Guard,
    /// Whether the original makes calls, as its fuel checks and polls do.
    pub has_calls: bool,
    /// A size below which the original runs with fast inner loops. Their setup would slow a job that
    /// is small in every way, so the other tests fall back to a plain copy.
    pub few_rows: Option<Size>,
}

/// Emits `body` behind its guard, on `edge`. If the guard fails, `plain_copy` runs, or else the
/// original. Returns the headers of the new loops.
pub fn emit(
    func: &mut Function,
    Setting { effects, options, target, buffer }: Setting,
    nodes: &mut Nodes,
    body: &[Stmt],
    edge: Edge,
    entry: &Entry,
    plain_copy: Option<Block>,
) -> Vec<Block> {
    let header = edge.target(func);
    let srcloc = func.srcloc(terminator(func, header));
    let guard = funnel(func, &[edge]);
    let jump = terminator(func, guard);
    func.layout.remove_inst(jump);
    let mut starts = Values::from_slice(func.dfg.block_params(guard));
    let mut emitter = Emitter {
        func,
        nodes,
        options,
        target,
        buffer,
        is_cold: false,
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
        detaches: entry.has_calls,
    };
    if let Some(resumed) = entry.prelude.resumed {
        let jump = terminator(emitter.func, edge.from);
        let none = FuncCursor::new(emitter.func).at_inst(jump).ins().iconst(I64, 0);
        edge.push(emitter.func, none);
        let done = emitter.func.dfg.append_block_param(guard, I64);
        emitter.learn(resumed, done);
    }
    if let Some(poll) = entry.prelude.poll.as_ref().filter(|_| !waived("poll-before-guard")) {
        emitter.poll(poll, &mut starts);
    }
    for (index, &start) in starts.iter().enumerate() {
        let param = emitter.func.dfg.block_params(header)[index];
        let node = emitter.nodes.value(param, emitter.func.dfg.value_type(param), None);
        emitter.learn(node, start);
    }
    if let Some(size) = &entry.few_rows {
        let short = emitter.is_below(size);
        emitter.leave_if(short, header, &starts);
    }
    let unguarded = emitter.block;
    let fallback = emitter.new_block([]).0;
    emitter.check(entry, fallback, confines(body));
    let guarded = emitter.block != unguarded;
    emitter.trace(guarded, 1);
    emitter.body(body);
    emitter.block = fallback;
    emitter.trace(guarded, 0);
    emitter.jump(plain_copy.unwrap_or(header), &starts);
    for lp in emitter.innermost.iter().filter(|_| !emitter.target.hoists_invariants) {
        anchor_invariants(emitter.func, effects, lp);
    }
    emitter.headers
}

impl Emitter<'_> {
    fn trace(&mut self, guarded: bool, side: i64) {
        if guarded && self.options.trace_guards != 0 {
            let side = self.at().ins().iconst(I8, side);
            self.call(ExternalName::testcase("looplift_guard"), &[side], None);
        }
    }

    /// Emits a copy of the loop's poll, and updates the deadline among `starts`.
    fn poll(&mut self, poll: &Poll, starts: &mut Values) {
        let dfg = &self.func.dfg;
        let branch = terminator(self.func, poll.block);
        let (now, test) =
            (dfg.first_result(poll.load), dfg.value_def(dfg.inst_args(branch)[0]).unwrap_inst());
        let InstructionData::Load { arg, offset, flags, .. } = dfg.insts[poll.load] else {
            unreachable!("a poll loads")
        };
        let (flags, ty) = (dfg.mem_flags[flags], dfg.value_type(now));
        let mut copies = clone_blocks(self.func, &poll.slow, self.header);
        copies.values.extend(
            poll.deadline
                .map(|index| (self.func.dfg.block_params(self.header)[index], starts[index])),
        );
        // Cranelift could take a plain load for redundant with an earlier one.
        let address = binary_imm(&mut self.at(), Opcode::Iadd, arg, i64::from(offset));
        copies.values.insert(now, self.at().ins().atomic_load(ty, flags, address));
        for inst in [test, branch] {
            let copy = copies.inst(self.func, inst);
            self.func.layout.append_inst(copy, self.block);
        }
        let slow = Edge { from: self.block, arm: 0 };
        slow.retarget(self.func, copies.block(poll.slow[0]));
        let old_join = slow.sibling().target(self.func);
        let (join, deadline) = self.new_block(poll.deadline.map(|_| ty));
        let mut rejoining = vec![slow.sibling()];
        for block in poll.slow.iter().map(|&block| copies.block(block)) {
            for inst in self.func.layout.block_insts(block).collect::<Vec<_>>() {
                map_operands(self.func, inst, |value| copies.value(value));
            }
            rejoining.extend(
                successors(self.func, block).filter(|edge| edge.1 == old_join).map(|edge| edge.0),
            );
        }
        rejoining.into_iter().for_each(|edge| edge.retarget(self.func, join));
        poll.deadline.into_iter().for_each(|index| starts[index] = deadline[0]);
        self.block = join;
    }

    fn or(&mut self, so_far: Option<Value>, value: Value) -> Option<Value> {
        Some(so_far.map_or(value, |so_far| self.at().ins().bor(so_far, value)))
    }

    pub(super) fn hoisted_load(&mut self, node: NodeId, failed: Option<Value>) -> Value {
        let Kind::Hoisted(index) = self.nodes[node].kind else { unreachable!("{node} is no load") };
        let (load, ty) = (self.nodes.hoisted[index as usize].clone(), self.nodes[node].ty);
        let mut address = self.value(load.address);
        if let Some(failed) = failed.filter(|_| load.confined) {
            address = self.clamp(failed, false, address);
        }
        let value = match load.timing {
            Timing::Anytime => self.at().ins().load(ty, load.flags, address, 0),
            Timing::Staged => self.at().ins().load(ty, plain_flags(load.flags), address, 0),
        };
        self.learn(node, value);
        value
    }

    fn is_below(&mut self, (count, least): &Size) -> Value {
        let count = self.poly(count);
        icmp_imm(&mut self.at(), IntCC::SignedLessThan, count, *least)
    }

    /// Branches to `fallback` unless the whole guard holds.
    fn check(&mut self, entry: &Entry, fallback: Block, confined: bool) {
        let (mut sign, mut failed) = (None, None);
        for now in 0..=self.nodes.stages.len() as u32 {
            if let Some(index) = now.checked_sub(1) {
                self.hoisted_load(self.nodes.stages[index as usize], failed);
            }
            for size in &entry.sizes {
                if stage(self.nodes, std::slice::from_ref(&size.0)) == now {
                    let short = self.is_below(size);
                    self.leave_if(short, fallback, &[]);
                }
            }
            for node in self.nodes.loaded.clone() {
                if self.nodes[node].stage == 0 {
                    self.value(node);
                }
            }
            let before = sign;
            sign = self.conditions(&entry.guard, now, sign);
            if let Some(sign) = sign.filter(|_| sign != before) {
                let negative = icmp_imm(&mut self.at(), IntCC::SignedLessThan, sign, 0);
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
            let (node, poly) = (&self.nodes[NodeId::of(symbol)], Poly::symbol(symbol));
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
            let high = binary_imm(&mut self.at(), Opcode::Ushr, all?, i64::from(width));
            let negated = self.at().ins().ineg(high);
            sign = self.or(sign, negated);
        }
        for clause in &guard.clauses {
            if stage(self.nodes, clause) == now {
                let alternatives: Values = clause.iter().map(|poly| self.poly(poly)).collect();
                let all_fail =
                    alternatives.into_iter().reduce(|a, b| self.at().ins().band(a, b))?;
                sign = self.or(sign, all_fail);
            }
        }
        sign
    }
}
