//! Makes one call of a case and reports how it ended.

use super::signals::{Catcher, Stop};
use super::{Arena, CallLog, Program, Tally};
use crate::case::{Call, Case};
use crate::target::Target;
use anyhow::{Result, ensure};
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::{
    AbiParam, Function, InstBuilder, MemFlagsData, Signature, TrapCode, types,
};
use cranelift_codegen::isa::CallConv;
use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

/// Trampolines are kept for this many signatures, so a long fuzzing run stays small.
const MAX_TRAMPOLINES: usize = 512;

/// How a call ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// With the bits of each result, zero-extended.
    Returned(Vec<u128>),
    /// At an instruction with a trap code, or with `stk_ovf` because the stack ran out.
    Trapped(TrapCode),
    /// `%throw_if` found no handler.
    Threw(u64),
    /// Anywhere else: a `notrap` access, or inside the C library.
    Crashed(&'static str),
    TimedOut,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Outcome::Returned(values) => match &values[..] {
                [] => write!(f, "returns"),
                [value] => write!(f, "returns {value:#x}"),
                _ => {
                    let values: Vec<_> = values.iter().map(|value| format!("{value:#x}")).collect();
                    write!(f, "returns [{}]", values.join(", "))
                }
            },
            Outcome::Trapped(code) => write!(f, "traps with {code}"),
            Outcome::Threw(payload) => write!(f, "throws {payload:#x}"),
            Outcome::Crashed(cause) => write!(f, "crashes with {cause}"),
            Outcome::TimedOut => write!(f, "runs out of time"),
        }
    }
}

/// All that a call did, apart from its writes to the arena.
pub struct Trace {
    pub outcome: Outcome,
    pub calls: CallLog,
    /// Whether it ended in a memory fault.
    pub faulted: bool,
    /// Whether that fault was a store to a read-only page of the arena.
    pub denied: bool,
    /// The time that it ran, without the setup.
    pub elapsed: Duration,
}

/// A thread's arena, stacks and trampolines, which are made once and reused.
pub struct Sandbox {
    pub arena: Arena,
    catcher: Catcher,
    log: CallLog,
    host: Target,
    trampolines: HashMap<Signature, Program>,
}

thread_local! {
    static SANDBOX: RefCell<Option<Sandbox>> = const { RefCell::new(None) };
}

impl Sandbox {
    /// Lends this thread's sandbox to `work`, which must not ask for it again.
    pub fn with<T>(work: impl FnOnce(&mut Sandbox) -> T) -> Result<T> {
        SANDBOX.with_borrow_mut(|slot| {
            let sandbox = match slot {
                Some(sandbox) => sandbox,
                None => slot.insert(Sandbox {
                    arena: Arena::new()?,
                    catcher: Catcher::new()?,
                    log: CallLog::preallocated(),
                    host: Target::host()?,
                    trampolines: HashMap::new(),
                }),
            };
            Ok(work(sandbox))
        })
    }

    /// Fills the arena afresh, runs the case's setup, then makes `call`. `timeout` is processor
    /// time for each of those.
    pub fn run(
        &mut self,
        case: &Case,
        program: &Program,
        call: &Call,
        timeout: Duration,
    ) -> Result<Trace> {
        self.prepare(case, program, timeout)?;
        self.invoke(case, program, call, timeout)
    }

    /// Like [`run`](Sandbox::run) for instrumented code, whose events in `call` it counts.
    pub fn tally(
        &mut self,
        case: &Case,
        program: &Program,
        call: &Call,
        timeout: Duration,
    ) -> Result<(Tally, Trace)> {
        self.prepare(case, program, timeout)?;
        let base = self.arena.base();
        let (tally, trace) =
            Tally::of(base, case.memory, || self.invoke(case, program, call, timeout));
        Ok((tally, trace?))
    }

    fn prepare(&mut self, case: &Case, program: &Program, timeout: Duration) -> Result<()> {
        self.set_up(case, program, timeout)?;
        case.read_only.iter().try_for_each(|range| self.arena.make_read_only(range))
    }

    /// Fills the arena afresh and runs the case's setup.
    pub fn set_up(&mut self, case: &Case, program: &Program, timeout: Duration) -> Result<()> {
        self.arena.reset(case.memory)?;
        self.log.clear();
        for setup in &case.setup {
            let outcome = self.invoke(case, program, setup, timeout)?.outcome;
            ensure!(matches!(outcome, Outcome::Returned(_)), "the setup {} {outcome}", setup.text);
        }
        Ok(())
    }

    fn invoke(
        &mut self,
        case: &Case,
        program: &Program,
        call: &Call,
        timeout: Duration,
    ) -> Result<Trace> {
        let signature = &case.functions[call.function].func.signature;
        let code = (self.trampoline(signature)?, program.entry(call.function));
        let mut slots: Vec<u128> =
            call.args.iter().map(|arg| arg.bits(self.arena.base())).collect();
        slots.resize(signature.params.len() + signature.returns.len(), 0);
        // SAFETY: the trampoline and the slots were made for this signature. Running the case's
        // code is what the user asked for.
        let (stop, elapsed) = unsafe {
            self.catcher.call(code, &mut slots, &program.handlers, &mut self.log, timeout)
        };
        let (mut faulted, mut denied) = (false, false);
        let outcome = match stop {
            None => Outcome::Returned(slots.split_off(signature.params.len())),
            Some(Stop::Timeout) => Outcome::TimedOut,
            Some(Stop::Threw(payload)) => Outcome::Threw(payload),
            Some(Stop::Exited) => Outcome::Crashed("a call of exit or abort"),
            Some(Stop::Signal { number, pc, address }) => {
                faulted = matches!(number, libc::SIGSEGV | libc::SIGBUS);
                denied = faulted && address.wrapping_sub(self.arena.base()) < case.memory;
                let overflow = faulted && self.catcher.is_overflow(address);
                let code = if overflow { Some(TrapCode::STACK_OVERFLOW) } else { program.trap(pc) };
                code.map(Outcome::Trapped).unwrap_or(Outcome::Crashed(match number {
                    libc::SIGSEGV => "SIGSEGV",
                    libc::SIGBUS => "SIGBUS",
                    libc::SIGILL => "SIGILL",
                    libc::SIGFPE => "SIGFPE",
                    _ => "SIGTRAP",
                }))
            }
        };
        Ok(Trace { outcome, calls: self.log.clone(), faulted, denied, elapsed })
    }

    /// The address of the [`trampoline`] for `signature`.
    fn trampoline(&mut self, signature: &Signature) -> Result<usize> {
        if let Some(program) = self.trampolines.get(signature) {
            return Ok(program.entry(0));
        }
        let func = trampoline(signature, self.host.none.default_call_conv());
        let program =
            Program::link(&[func], &[], &self.host.none, |_| format!("calling {signature}"))?;
        if self.trampolines.len() == MAX_TRAMPOLINES {
            self.trampolines.clear();
        }
        Ok(self.trampolines.entry(signature.clone()).or_insert(program).entry(0))
    }
}

/// A C function that calls its first argument, which has `signature`. Its second points at 16-byte
/// slots: the arguments, then room for the results.
pub fn trampoline(signature: &Signature, call_conv: CallConv) -> Function {
    let mut func = Function::new();
    func.signature.call_conv = call_conv;
    func.signature.params = vec![AbiParam::new(types::I64); 2];
    let callee_signature = func.import_signature(signature.clone());
    let block = func.dfg.make_block();
    func.layout.append_block(block);
    let [callee, slots] = [(); 2].map(|()| func.dfg.append_block_param(block, types::I64));
    let mut cursor = FuncCursor::new(&mut func).at_bottom(block);
    let flags = MemFlagsData::trusted();
    let mut offsets = (0..).step_by(16);
    let params = signature.params.iter().zip(&mut offsets);
    let args: Vec<_> =
        params.map(|(param, at)| cursor.ins().load(param.value_type, flags, slots, at)).collect();
    let call = cursor.ins().call_indirect(callee_signature, callee, &args);
    for (result, at) in cursor.func.dfg.inst_results(call).to_vec().into_iter().zip(offsets) {
        cursor.ins().store(flags, result, slots, at);
    }
    cursor.ins().return_(&[]);
    func
}
