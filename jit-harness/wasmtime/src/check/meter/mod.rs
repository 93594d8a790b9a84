//! Counts what a run uses, with no clock: instructions, stack and pages.
//!
//! The counts go into each function after looplift has run, or in its place for stock Wasmtime.
//! They are of CLIF, so on both sides they include what Cranelift goes on to remove.

use crate::counters::{Counter, Pages};
use looplift::cranelift_codegen::cursor::{Cursor, FuncCursor};
use looplift::cranelift_codegen::ir::condcodes::IntCC;
use looplift::cranelift_codegen::ir::types::I64;
use looplift::cranelift_codegen::ir::{Inst, InstBuilder, InstructionData, TrapCode};
use looplift_wasmtime_adapter::{Adapter, Body, Contents, Plugin, Regions, Survey};
use looplift_wasmtime_host::Mode;

/// Under fuel, looplift may run this many times stock's instructions. Guards, and arms that
/// if-conversion runs on both sides, account for it.
const WORK_FACTOR: u64 = 4;
/// Beyond this many times, it is taken to hang.
const HANG_FACTOR: u64 = 1000;
/// Instructions that do not count against either: a fraction of a millisecond.
const WORK_ALLOWANCE: u64 = 1 << 20;
/// The instructions that may run between two polls: several milliseconds, where looplift aims at one.
const POLL_GAP: u64 = 1 << 25;
/// Beyond twice stock's stack, for the frames of functions that do not recurse.
const STACK_ALLOWANCE: u64 = 64 << 10;
/// Memories lie elsewhere in each run, so a few pages may count as one in only one of them.
const PAGE_ALLOWANCE: u64 = 8;

/// What one run used.
#[derive(Clone, Copy)]
pub struct Usage {
    instructions: u64,
    /// The most instructions with no poll for epochs among them.
    poll_gap: u64,
    stack_bytes: u64,
    /// The pages of linear memory that compiled code stored to.
    pages: u64,
}

impl Usage {
    /// The instructions after which a run that should do the same is stopped.
    pub fn hang_limit(&self) -> u64 {
        self.instructions.saturating_mul(HANG_FACTOR).saturating_add(WORK_ALLOWANCE)
    }

    /// The resources of which this run used more than a host allows for, given `stock`'s use.
    pub fn excess(&self, stock: &Usage, mode: Mode) -> Option<String> {
        let over = |what: &str, count: fn(&Usage) -> u64, limit: u64| {
            let (found, wanted) = (count(self), count(stock));
            (found > limit).then(|| format!("{found} {what}, where stock has {wanted}"))
        };
        if self.instructions > stock.hang_limit() {
            return Some(format!("does not end within {HANG_FACTOR} times stock's instructions"));
        }
        let work = stock.instructions * WORK_FACTOR + WORK_ALLOWANCE;
        let gap = POLL_GAP.max(stock.poll_gap * WORK_FACTOR);
        let excesses = [
            mode.fuel.and(over("instructions for the same fuel", |it| it.instructions, work)),
            over("instructions between two polls", |it| it.poll_gap, gap).filter(|_| mode.epoch),
            over("bytes of stack", |it| it.stack_bytes, 2 * stock.stack_bytes + STACK_ALLOWANCE),
            over("pages written", |it| it.pages, stock.pages + PAGE_ALLOWANCE),
        ];
        excesses.into_iter().flatten().reduce(|all, next| format!("{all}; {next}"))
    }
}

/// A plug-in for one run of one program. Its engine must take traps by signal.
pub struct Meter {
    adapter: Option<Adapter>,
    /// The program traps after this many instructions.
    limit: u64,
    instructions: Counter,
    last_poll: Counter,
    poll_gap: Counter,
    /// The highest frame pointer, and the complement of the lowest stack pointer.
    stack: [Counter; 2],
    pages: Pages,
}

impl Meter {
    pub fn new(adapter: Option<Adapter>, limit: u64) -> Self {
        let [instructions, last_poll, poll_gap, top, bottom] = [0; 5].map(Counter::new);
        let (stack, pages) = ([top, bottom], Pages::new());
        Meter { adapter, limit, instructions, last_poll, poll_gap, stack, pages }
    }

    pub fn usage(&self) -> Usage {
        let instructions = self.instructions.get();
        Usage {
            instructions,
            poll_gap: self.poll_gap.get().max(instructions - self.last_poll.get()),
            stack_bytes: self.stack[0].get().saturating_sub(!self.stack[1].get()),
            pages: self.pages.count(),
        }
    }

    fn count_frame(&self, at: &mut FuncCursor<'_>) {
        let (top, bottom) = (at.ins().get_frame_pointer(I64), at.ins().get_stack_pointer(I64));
        let bottom = at.ins().bnot(bottom);
        self.stack[0].emit_raise(at, top);
        self.stack[1].emit_raise(at, bottom);
    }

    fn count_instructions(&self, at: &mut FuncCursor<'_>, count: usize) {
        let total = self.instructions.emit_add(at, count as i64);
        let limit = at.ins().iconst(I64, self.limit as i64);
        let past = at.ins().icmp(IntCC::UnsignedGreaterThan, total, limit);
        at.ins().trapnz(past, TrapCode::INTEGER_OVERFLOW);
    }

    /// Counts `inst` if it polls or stores to a linear memory. The counts follow it, because a
    /// store that traps writes nothing.
    fn count_access(&self, at: &mut FuncCursor<'_>, inst: Inst, regions: &Regions) {
        let (dfg, data) = (&at.func.dfg, at.func.dfg.insts[inst]);
        let region = data.memflags().and_then(|flags| dfg.mem_flags[flags].alias_region());
        let Some(id) = region.map(|region| dfg.alias_regions[region].user_id) else { return };
        let holds = |wanted| regions.contents(id).any(|contents| contents == wanted);
        at.goto_after_inst(inst);
        if let InstructionData::Store { args: [_, address], offset, .. } = data {
            if holds(Contents::LinearMemory) || holds(Contents::ForeignMemory) {
                let offset = at.ins().iconst(I64, i64::from(offset));
                let address = at.ins().iadd(address, offset);
                self.pages.emit_insert(at, address);
            }
        } else if holds(Contents::EpochCounter) {
            let (now, last) = (self.instructions.emit_get(at), self.last_poll.emit_get(at));
            let gap = at.ins().isub(now, last);
            self.poll_gap.emit_raise(at, gap);
            self.last_poll.emit_set(at, now);
        }
    }
}

impl Plugin for Meter {
    fn survey(&self, wasm: &[u8], offset: u64) -> Result<Survey, String> {
        self.adapter.as_ref().map_or(Ok(std::sync::Arc::new(())), |it| it.survey(wasm, offset))
    }

    fn callees(&self, survey: &Survey, function: u32) -> Vec<(u32, std::ops::Range<usize>)> {
        self.adapter.as_ref().map_or_else(Vec::new, |it| it.callees(survey, function))
    }

    fn optimize(&self, mut body: Body<'_>) {
        if let Some(adapter) = &self.adapter {
            adapter.run(&mut body);
        }
        let mut at = FuncCursor::new(body.func);
        for block in at.func.layout.blocks().collect::<Vec<_>>() {
            let insts: Vec<Inst> = at.func.layout.block_insts(block).collect();
            at.goto_first_insertion_point(block);
            if at.func.layout.entry_block() == Some(block) {
                self.count_frame(&mut at);
            }
            self.count_instructions(&mut at, insts.len());
            for inst in insts {
                self.count_access(&mut at, inst, body.regions);
            }
        }
    }

    fn cache_key(&self) -> &'static str {
        "meter"
    }
}

#[cfg(test)]
mod tests;
