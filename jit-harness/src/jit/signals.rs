//! Gets control back from code that traps, crashes or runs too long.
//!
//! The code runs on a stack of its own, so an overflow harms nothing. The handler runs on a third
//! stack, notes what happened, and resumes the thread where the call would have returned.

use super::arena::{Mapping, READ_WRITE};
use super::handlers::Handlers;
use super::log::CallLog;
use super::machine;
use anyhow::{Context, Result};
use std::cell::Cell;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

const STACK: usize = 8 << 20;
/// As large as the largest frame that Cranelift makes, so that none can step over it.
const STACK_GUARD: usize = 2 << 30;
const HANDLER_STACK: usize = 256 << 10;
const TIMER: i32 = libc::SIGVTALRM;
const SIGNALS: [i32; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, TIMER];

/// Why a call did not return.
#[derive(Clone, Copy)]
pub(super) enum Stop {
    Signal { number: i32, pc: usize, address: usize },
    Timeout,
    Threw(u64),
    Exited,
}

/// The call in progress on a thread.
pub(super) struct Activation {
    pub handlers: *const Handlers,
    log: *mut CallLog,
    /// The harness's stack pointer, or zero when there is nothing to return to.
    saved: usize,
    stop: Option<Stop>,
}

thread_local! {
    static ACTIVE: Cell<*mut Activation> = const { Cell::new(null_mut()) };
}

static PREVIOUS: OnceLock<[libc::sigaction; SIGNALS.len()]> = OnceLock::new();

pub(super) fn active() -> *mut Activation {
    ACTIVE.get()
}

/// Ends the call in progress from inside an import.
pub(super) fn abandon(stop: Stop) -> ! {
    // SAFETY: imports run only under `call`, and hold nothing that needs dropping.
    unsafe {
        (*active()).stop = Some(stop);
        machine::leave(std::mem::take(&mut (*active()).saved))
    }
}

unsafe extern "C" fn handle(
    number: i32,
    info: *mut libc::siginfo_t,
    context: *mut libc::ucontext_t,
) {
    // SAFETY: the kernel passes valid pointers, and `call` keeps the activation alive.
    unsafe {
        let Some(activation) = active().as_mut().filter(|activation| activation.saved != 0) else {
            // A fault of the harness itself happens again, under the handler that was there before.
            let index = SIGNALS.iter().position(|&signal| signal == number && signal != TIMER);
            if let (Some(index), Some(previous)) = (index, PREVIOUS.get()) {
                crate::blame::announce();
                libc::sigaction(number, &previous[index], null_mut());
            }
            return;
        };
        let (pc, address) = (machine::pc(&*context), (*info).si_addr() as usize);
        let stop =
            if number == TIMER { Stop::Timeout } else { Stop::Signal { number, pc, address } };
        activation.stop.get_or_insert(stop);
        machine::redirect(&mut *context, std::mem::take(&mut activation.saved));
    }
}

/// One thread's stacks, and a timer that counts its processor time, so that a busy machine does
/// not cause timeouts.
pub(super) struct Catcher {
    stacks: Mapping,
    timer: libc::timer_t,
}

impl Catcher {
    pub fn new() -> Result<Catcher> {
        // From low to high: guard, stack, guard, the handler's stack.
        let mut stacks = Mapping::reserve(2 * STACK_GUARD + STACK + HANDLER_STACK)?;
        let handler_stack = stacks.len - HANDLER_STACK;
        stacks.protect(STACK_GUARD..STACK_GUARD + STACK, READ_WRITE)?;
        stacks.protect(handler_stack..stacks.len, READ_WRITE)?;
        // SAFETY: plain system calls on zero-initialized C structures.
        unsafe {
            PREVIOUS.get_or_init(|| {
                SIGNALS.map(|signal| {
                    let (mut action, mut previous): (libc::sigaction, _) = (zeroed(), zeroed());
                    action.sa_sigaction = handle as *const () as usize;
                    action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
                    libc::sigaddset(&mut action.sa_mask, TIMER);
                    libc::sigaction(signal, &action, &mut previous);
                    previous
                })
            });
            let (mut event, mut timer): (libc::sigevent, _) = (zeroed(), null_mut());
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = TIMER;
            event.sigev_notify_thread_id = libc::gettid();
            if libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut timer) != 0 {
                return Err(std::io::Error::last_os_error()).context("cannot create a timer");
            }
            let ss_sp = (stacks.start + handler_stack) as _;
            let stack = libc::stack_t { ss_sp, ss_flags: 0, ss_size: HANDLER_STACK };
            libc::sigaltstack(&stack, null_mut());
            Ok(Catcher { stacks, timer })
        }
    }

    /// Whether a fault at `address` means that the stack ran out.
    pub fn is_overflow(&self, address: usize) -> bool {
        address.wrapping_sub(self.stacks.start) < STACK_GUARD
    }

    /// Starts the timer, or stops it if `time` is zero. It repeats, in case it first fires just
    /// before the call starts.
    fn set_timer(&self, time: Duration) {
        let time =
            libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        let setting = libc::itimerspec { it_interval: time, it_value: time };
        // SAFETY: the timer lives as long as `self`.
        unsafe { libc::timer_settime(self.timer, 0, &setting, null_mut()) };
    }

    /// Calls `trampoline(callee, slots)`. Returns what stopped it, if anything, and its duration.
    ///
    /// # Safety
    /// The trampoline must fit the callee and the slots. The callee can do whatever native code can.
    pub unsafe fn call(
        &mut self,
        (trampoline, callee): (usize, usize),
        slots: &mut [u128],
        handlers: &Handlers,
        log: &mut CallLog,
        timeout: Duration,
    ) -> (Option<Stop>, Duration) {
        let mut activation = Activation { handlers, log, saved: 0, stop: None };
        let activation = &raw mut activation;
        let stack = self.stacks.start + STACK_GUARD + STACK;
        self.set_timer(timeout);
        let start = Instant::now();
        ACTIVE.set(activation);
        // SAFETY: the caller's promise. Every way out restores the registers that `enter` saved.
        let stop = unsafe {
            let saved = &raw mut (*activation).saved;
            machine::enter(callee, slots.as_mut_ptr(), trampoline, stack, saved);
            (*activation).stop
        };
        ACTIVE.set(null_mut());
        let elapsed = start.elapsed();
        self.set_timer(Duration::ZERO);
        (stop, elapsed)
    }
}

impl Drop for Catcher {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and the handler's stack is retired before it is unmapped.
        unsafe {
            libc::timer_delete(self.timer);
            let disabled = libc::stack_t { ss_flags: libc::SS_DISABLE, ..zeroed() };
            libc::sigaltstack(&disabled, null_mut());
        }
    }
}

/// Records a call that the running code makes to the harness.
pub(super) fn log(import: &'static str, argument: u64) {
    // SAFETY: imports are called only by code that `call` is running on this thread.
    unsafe { (*(*active()).log).push(import, argument) }
}
