//! Inlines the small callees that are all that stands between a loop and the other transforms.
//!
//! ```text
//! for i in 0..n { set(out, i, get(a, i) * 2) }    =>    for i in 0..n { check; check; out[i] = a[i] * 2 }
//! ```
//!
//! An innermost loop qualifies if every call outside its failure paths is direct, and has a body
//! that is small, has no loop, and itself only calls such bodies. Either all of them are inlined or
//! none is, since one call that stays blocks the loop as before. Cranelift's inliner does the work.
//!
//! The same effects run in the same order, unless a callee looks at its own frame. But a call also
//! keeps Cranelift from merging [fragile](crate::transform::barriers) accesses, so a function with
//! those keeps its calls. So does one that may recurse, whose frame must not grow unmeasured.
//!
//! `readonly` and `can_move` speak of one call of the callee. Its caller may write that memory, or
//! test the pointer first, so inlined accesses lose both unless they read a context that the two share.

use super::budget::{Budget, Size};
use super::regions::may_have_loops;
use super::stack::may_recurse;
use super::steps::locate;
use crate::analysis::failure::is_failure;
use crate::analysis::flow::Flow;
use crate::analysis::survey::is_cold;
use crate::facts::Facts;
use crate::ir::effects::Effects;
use crate::ir::fold::constant;
use crate::ir::{flags, series};
use crate::mutants::legal;
use crate::options::Options;
use crate::pass::Pass;
use crate::report::{Note, Remark, Report, reasons};
use crate::transform::barriers::Fragile;
use crate::transform::unit::GROWTH;
use cranelift_codegen::Context;
use cranelift_codegen::inline::{Inline, InlineCommand};
use cranelift_codegen::ir::{
    ArgumentPurpose, Block, FuncRef, Function, Inst, InstructionData, Opcode, SourceLoc, Type,
    Value,
};
use rustc_hash::FxHashSet;
use std::borrow::Cow;

/// How deep wrappers may nest.
const MAX_DEPTH: u32 = 3;
/// A loop may gain this many times what one callee may have.
const CALLEES_PER_LOOP: usize = 8;
/// This much of a callee's stack slots counts as one instruction.
const BYTES_PER_INST: usize = 8;

reasons! {
    INLINED "inlined" "inlined the loop's {0} calls, which adds {1} instructions";
    NO_BODY "callee-unknown" "the loop makes a call whose body was not given, or that is not a plain direct call";
    NOT_SMALL "callee-too-large" "a callee has a loop, or with its own callees it has more than {0} instructions";
    OWN_FRAME "callee-needs-frame" "a callee reads its own frame, return address or global values";
    RECURSIVE "may-recurse" "the function may recurse, and inlining could enlarge its frame",
        hint NoRecursion;
    FRAGILE "calls-order-accesses" "without the calls, Cranelift could merge shared accesses, or loads that name no region";
}

pub struct Inliner<'a, 'body> {
    /// Gives the body that a reference in a function names.
    pub bodies: &'a dyn Fn(&Function, FuncRef) -> Option<&'body Function>,
    pub facts: &'a Facts,
    pub options: &'a Options,
    pub pointer: Type,
}

impl Inliner<'_, '_> {
    /// Inlines into at most `allowed` loops. `flow` is the function's, and is left stale.
    pub fn run(&self, func: &mut Function, flow: &mut Flow, allowed: u32, report: &mut Report) {
        // The other transforms may double the result, which keeps it within three times.
        let size = Size::of(func, flow.blocks());
        let budget = Budget::new(size, self.facts, self.options);
        let mut room = budget.headroom(size, size).unwrap_or(0) / 2;
        let mut chosen = FxHashSet::default();
        for (id, info) in flow.loops.iter().filter(|(_, info)| info.height == 1) {
            let calls = warm_calls(func, self.facts, flow.body(id).iter().copied());
            let header = info.header;
            if calls.is_empty() || report.rewrites >= allowed || self.facts.is_negligible(header) {
                continue;
            }
            let result = self.growth(func, &calls).and_then(|added| {
                room = room.checked_sub(added).ok_or(GROWTH.with(added as u64, room as u64))?;
                chosen.extend(calls.iter().copied());
                report.rewrites += 1;
                Ok(INLINED.with(calls.len() as u64, added as u64))
            });
            let (Ok(note) | Err(note)) = result;
            let (applied, srcloc) = (result.is_ok(), locate(func, header, &note));
            report.add(Remark { pass: Some(Pass::Inline), applied, header, srcloc, note });
        }
        if chosen.is_empty() {
            return;
        }
        let inlined = self.apply(func, chosen).filter(|new| !flags::table_is_crowded(new));
        let Some((mut inlined, entry)) = inlined.zip(func.layout.entry_block()) else {
            return report.retract(0, None);
        };
        inlined.dfg.resolve_all_aliases();
        flow.compute(&inlined, entry, |_| false);
        let fragile = || Fragile::find(&inlined, flow, &Effects::new(func, self.facts));
        if may_recurse(&inlined, self.facts) {
            report.retract(0, Some(RECURSIVE.note()));
        } else if !legal("inline-fragile", !fragile().relies_on_calls()) {
            report.retract(0, Some(FRAGILE.note()));
        } else {
            *func = inlined;
        }
    }

    /// The instructions that inlining the calls of one loop adds.
    fn growth(&self, func: &Function, calls: &[Inst]) -> Result<usize, Note> {
        let most = self.options.inline_max_size as usize;
        calls.iter().try_fold(0, |added, &call| {
            let at = |note| Note { inst: Some(call), ..note };
            let added = added + self.size(func, call, 0).map_err(at)?;
            let fits = added <= most * CALLEES_PER_LOOP;
            if fits { Ok(added) } else { Err(at(NOT_SMALL.with(most as u64, 0))) }
        })
    }

    /// The size of the callee of `call`, with its own callees.
    fn size(&self, caller: &Function, call: Inst, depth: u32) -> Result<usize, Note> {
        use Opcode::*;
        let InstructionData::Call { opcode: Call, func_ref, .. } = caller.dfg.insts[call] else {
            return Err(NO_BODY.note());
        };
        let declared = &caller.dfg.ext_funcs[func_ref];
        let body = (self.bodies)(caller, func_ref).filter(|body| {
            body.signature == caller.dfg.signatures[declared.signature]
                && body.layout.entry_block().is_some()
                && !declared.patchable
        });
        let body = body.ok_or(NO_BODY.note())?;
        let most = self.options.inline_max_size as usize;
        let too_large = NOT_SMALL.with(most as u64, 0);
        let insts = || body.layout.blocks().flat_map(|block| body.layout.block_insts(block));
        let slots = body.sized_stack_slots.values().map(|slot| slot.size as usize / BYTES_PER_INST);
        let tables = body.dfg.jump_tables.values().map(|table| table.as_slice().len());
        let mut size = insts().take(most + 1).count() + slots.chain(tables).sum::<usize>();
        if size > most || depth == MAX_DEPTH || has_loop(body) {
            return Err(too_large);
        }
        let needs_frame = insts().any(|inst| {
            let opcode = body.dfg.insts[inst].opcode();
            matches!(opcode, GetFramePointer | GetStackPointer | GetReturnAddress)
                || matches!(opcode, GetExceptionHandlerAddress | StackSwitch)
        });
        if !legal("inline-own-frame", !needs_frame) || !series::expands_fully(body) {
            return Err(OWN_FRAME.note());
        }
        for inner in warm_calls(body, &Facts::new(), body.layout.blocks()) {
            size += self.size(body, inner, depth + 1)?;
            if size > most {
                return Err(too_large);
            }
        }
        Ok(size)
    }

    /// `func` with these planned calls inlined, unless Cranelift's tables overflow.
    fn apply(&self, func: &Function, calls: FxHashSet<Inst>) -> Option<Function> {
        let mut context = Context::for_function(func.clone());
        let mut chosen = Chosen { inliner: self, calls, starts: Vec::new() };
        context.inline(&mut chosen).ok()?;
        // Cranelift's inliner gives its copies no source locations.
        let mut end = context.func.dfg.num_insts();
        for (start, srcloc) in chosen.starts.into_iter().rev() {
            for inst in (start..end).filter(|_| !srcloc.is_default()) {
                context.func.set_srcloc(Inst::from_u32(inst as u32), srcloc);
            }
            end = start;
        }
        Some(context.func)
    }
}

/// The calls that `blocks` make outside failure paths and the slow paths of interrupts.
fn warm_calls(func: &Function, facts: &Facts, blocks: impl Iterator<Item = Block>) -> Vec<Inst> {
    let warm = blocks.filter(|&block| !is_cold(func, facts, block) && !is_failure(func, block));
    let insts = warm.flat_map(|block| func.layout.block_insts(block));
    insts.filter(|&inst| func.dfg.insts[inst].opcode().is_call()).collect()
}

fn has_loop(func: &Function) -> bool {
    let Some(entry) = func.layout.entry_block().filter(|_| may_have_loops(func)) else {
        return false;
    };
    let mut flow = Flow::default();
    flow.compute(func, entry, |_| false);
    !flow.loops.is_empty() || !flow.is_reducible()
}

/// Clears `readonly` and `can_move`, but on accesses at a constant distance from `context` or from
/// a pointer that is read from it. `None` if an access has flags that cannot be rebuilt.
fn drop_promises(body: &mut Function, context: Option<Value>) -> Option<()> {
    body.dfg.resolve_all_aliases();
    let mut rooted = FxHashSet::from_iter(context);
    let insts: Vec<Inst> = body.layout.blocks().flat_map(|b| body.layout.block_insts(b)).collect();
    for inst in insts {
        let mut data = body.dfg.insts[inst];
        match &mut data {
            InstructionData::Binary { opcode: Opcode::Iadd, args: [a, b] }
                if rooted.contains(&*a) && constant(body, *b).is_some() =>
            {
                rooted.insert(body.dfg.first_result(inst));
            }
            InstructionData::Load { arg: address, flags: id, .. }
            | InstructionData::Store { args: [_, address], flags: id, .. } => {
                let old = body.dfg.mem_flags[*id];
                if legal("inline-context-flags", rooted.contains(&*address)) {
                    let is_fixed = old.readonly() && old.can_move();
                    rooted.extend(body.dfg.inst_results(inst).iter().filter(|_| is_fixed));
                } else if old.readonly() || old.can_move() {
                    let new = flags::are_known(old).then(|| flags::rebuilt(old, false, false))?;
                    *id = body.dfg.mem_flags.insert(new).ok()?;
                    body.dfg.insts[inst] = data;
                }
            }
            _ => {}
        }
    }
    Some(())
}

struct Chosen<'a, 'body> {
    inliner: &'a Inliner<'a, 'body>,
    calls: FxHashSet<Inst>,
    /// For each call that was inlined, the number of its first new instruction, and its location.
    starts: Vec<(usize, SourceLoc)>,
}

impl Inline for Chosen<'_, '_> {
    fn inline(
        &mut self,
        caller: &Function,
        call: Inst,
        _: Opcode,
        callee: FuncRef,
        args: &[Value],
    ) -> InlineCommand<'_> {
        let body = self.calls.contains(&call).then(|| (self.inliner.bodies)(caller, callee));
        let flattened = body.flatten().and_then(|body| {
            let calls = warm_calls(body, &Facts::new(), body.layout.blocks());
            self.inliner.apply(body, calls.into_iter().collect())
        });
        let Some(mut body) = flattened else { return InlineCommand::KeepCall };
        series::expand_old_forms(&mut body, self.inliner.pointer);
        let index = body.signature.special_param_index(ArgumentPurpose::VMContext);
        let passed = index.map(|index| caller.dfg.resolve_aliases(args[index]));
        let is_shared = passed == caller.special_param(ArgumentPurpose::VMContext);
        let context = body.special_param(ArgumentPurpose::VMContext).filter(|_| is_shared);
        if drop_promises(&mut body, context).is_none() {
            return InlineCommand::KeepCall;
        }
        self.starts.push((caller.dfg.num_insts(), caller.srcloc(call)));
        InlineCommand::Inline { callee: Cow::Owned(body), visit_callee: false }
    }
}
