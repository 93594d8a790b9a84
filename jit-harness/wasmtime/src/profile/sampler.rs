//! Counts and times the loops of stock code.
//!
//! Each loop counts its entries and iterations. The code also keeps the offset of the loop that it
//! is in in one word, which another thread samples.

use super::loops::Loops;
use crate::counters::Counter;
use looplift::cranelift_codegen::cursor::{Cursor, FuncCursor};
use looplift::cranelift_codegen::ir::types::I64;
use looplift::cranelift_codegen::ir::{Block, Function, Inst, InstBuilder};
use looplift_wasmtime_adapter::{Body, LoopProfile, Plugin, Profile, Survey};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const SAMPLE_PERIOD: Duration = Duration::from_micros(100);

/// Stands for an offset while the program is in no loop.
const NO_LOOP: u32 = 0;

#[derive(Default)]
struct Counted {
    function: String,
    parent: Option<u32>,
    entries: Counter,
    iterations: Counter,
}

/// One loop after the run.
pub struct Measured {
    pub function: String,
    pub parent: Option<u32>,
    /// The share of the time without its inner loops.
    pub own_share: f64,
    pub profile: LoopProfile,
}

/// The number of samples at each offset.
pub type Samples = HashMap<u32, u64>;

#[derive(Default)]
pub struct Sampler {
    current: Counter,
    loops: Mutex<BTreeMap<u32, Counted>>,
    modules: Mutex<BTreeSet<String>>,
}

impl Sampler {
    /// Samples while `run` runs.
    pub fn sample<T>(&self, run: impl FnOnce() -> T) -> (T, Samples) {
        let (running, ended) = channel::<()>();
        std::thread::scope(|scope| {
            let sampler = scope.spawn(move || {
                let mut samples = Samples::new();
                while ended.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    *samples.entry(self.current.get() as u32).or_default() += 1;
                }
                samples
            });
            let result = run();
            drop(running);
            (result, sampler.join().unwrap())
        })
    }

    /// Every loop, in order of offset.
    pub fn measured(&self, samples: &Samples) -> Vec<Measured> {
        let loops = self.loops.lock().unwrap();
        let all_samples = samples.values().sum::<u64>().max(1) as f64;
        let all_iterations =
            loops.values().map(|lp| lp.iterations.get()).sum::<u64>().max(1) as f64;
        // An inner loop starts after its parent, so going backwards meets it first.
        let mut inner: HashMap<Option<u32>, [f64; 2]> = HashMap::new();
        let measure = |(&offset, lp): (&u32, &Counted)| {
            let (entries, iterations) = (lp.entries.get(), lp.iterations.get());
            let own_share = samples.get(&offset).map_or(0.0, |&count| count as f64 / all_samples);
            let [time, trips] = inner.remove(&Some(offset)).unwrap_or_default();
            let (share, iteration_share) =
                (own_share + time, iterations as f64 / all_iterations + trips);
            let siblings = inner.entry(lp.parent).or_default();
            *siblings = [siblings[0] + share, siblings[1] + iteration_share];
            let profile = LoopProfile { offset, share, iteration_share, entries, iterations };
            Measured { function: lp.function.clone(), parent: lp.parent, own_share, profile }
        };
        let mut measured: Vec<Measured> = loops.iter().rev().map(measure).collect();
        measured.reverse();
        measured
    }

    pub fn profile(&self, measured: &[Measured]) -> Profile {
        let loops = measured.iter().map(|lp| lp.profile.clone()).collect();
        Profile::new(self.modules.lock().unwrap().clone(), loops)
    }

    /// Keeps `current` right in `block`: at its start if it may be wrong there, and after calls.
    fn track(&self, func: &mut Function, loops: &Loops, block: Block) {
        let offset = loops.offset_of(block);
        let is_call = |inst: Inst| func.dfg.insts[inst].opcode().is_call();
        let stale = func.layout.entry_block() == Some(block)
            || (loops.cfg.pred_iter(block))
                .any(|from| loops.offset_of(from.block) != offset || is_call(from.inst));
        let calls = func.layout.block_insts(block).filter(|&inst| is_call(inst));
        let after_calls = calls.filter_map(|call| func.layout.next_inst(call));
        let first = func.layout.first_inst(block).filter(|_| stale);
        for inst in first.into_iter().chain(after_calls).collect::<Vec<_>>() {
            let mut at = FuncCursor::new(func).at_inst(inst);
            let offset = at.ins().iconst(I64, i64::from(offset.unwrap_or(NO_LOOP)));
            self.current.emit_set(&mut at, offset);
        }
    }
}

impl Plugin for Sampler {
    fn survey(&self, wasm: &[u8], offset: u64) -> Result<Survey, String> {
        self.modules.lock().unwrap().insert(Profile::digest_of_module(wasm, offset));
        Ok(Arc::new(()))
    }

    fn optimize(&self, body: Body<'_>) {
        let loops = Loops::of(body.func);
        for block in body.func.layout.blocks().collect::<Vec<_>>() {
            self.track(body.func, &loops, block);
        }
        let mut all = self.loops.lock().unwrap();
        for (&lp, &(jump, offset)) in &loops.entries {
            let parent = loops.analysis.loop_parent(lp).and_then(|it| loops.entries.get(&it));
            let counted = all.entry(offset).or_default();
            (counted.function, counted.parent) = (body.symbol.to_owned(), parent.map(|it| it.1));
            let mut at = FuncCursor::new(body.func).at_inst(jump);
            counted.entries.emit_add(&mut at, 1);
            at.goto_first_insertion_point(loops.analysis.loop_header(lp));
            counted.iterations.emit_add(&mut at, 1);
        }
    }

    fn cache_key(&self) -> &'static str {
        "sampler"
    }
}
