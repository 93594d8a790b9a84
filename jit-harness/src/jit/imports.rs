//! The functions that the harness gives to a case, and the log of calls to them.

use super::{machine, signals};
use std::cell::Cell;
use std::ffi::CString;

/// Calls past this many are only counted and hashed.
const KEPT: usize = 1 << 16;

/// The calls that one run made to the harness's imports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallLog {
    /// The first calls: each one's import and argument.
    pub calls: Vec<(&'static str, u64)>,
    pub count: u64,
    hash: u64,
}

impl CallLog {
    /// Allocates up front, because a timeout may abandon `push` at any instruction.
    pub(super) fn preallocated() -> Self {
        CallLog { calls: Vec::with_capacity(KEPT), count: 0, hash: 0 }
    }

    pub(super) fn clear(&mut self) {
        self.calls.clear();
        (self.count, self.hash) = (0, 0);
    }

    fn push(&mut self, import: &'static str, argument: u64) {
        if self.calls.len() < KEPT {
            self.calls.push((import, argument));
        }
        self.count += 1;
        self.hash = mix(self.hash ^ argument).wrapping_add(import.len() as u64);
    }

    /// How this log differs from the original's, if it does.
    pub fn difference(&self, original: &CallLog) -> Option<String> {
        if self == original {
            return None;
        }
        let at = self.calls.iter().zip(&original.calls).take_while(|(a, b)| a == b).count();
        if at == KEPT {
            let counts = format!("{} calls against {}", self.count, original.count);
            return Some(format!("its calls differ after the first {KEPT} ({counts})"));
        }
        let show = |log: &CallLog| match log.calls.get(at) {
            Some((import, argument)) => format!("%{import}({argument:#x})"),
            None => "missing".to_owned(),
        };
        Some(format!("call {} is {}, but the original's is {}", at + 1, show(self), show(original)))
    }
}

fn mix(value: u64) -> u64 {
    let product = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

fn log(import: &'static str, argument: u64) {
    // SAFETY: imports are called only by code that `signals::call` is running on this thread.
    unsafe { (*(*signals::active()).log).push(import, argument) }
}

extern "C" fn observe(argument: u64) -> u64 {
    log("observe", argument);
    argument
}

extern "C" fn observe_memory(address: *const u8, len: usize) {
    // SAFETY: none is promised. A bad address is a crash of the code under test, which is caught.
    let bytes = (0..len).map(|at| unsafe { address.wrapping_add(at).read_volatile() });
    log("observe_memory", bytes.fold(0, |hash, byte| mix(hash ^ u64::from(byte))));
}

extern "C" fn pure_hash(argument: u64) -> u64 {
    mix(argument)
}

thread_local! {
    static GUARD_COUNTS: Cell<[u64; 2]> = const { Cell::new([0; 2]) };
}

/// What a guard calls under `trace-guards`. It is not logged, since the original has no such call.
extern "C" fn looplift_guard(fast: u64) {
    let mut counts = GUARD_COUNTS.get();
    counts[(fast & 1) as usize] += 1;
    GUARD_COUNTS.set(counts);
}

/// How often this thread's traced guards chose the fallback and the fast side, since it last asked.
pub fn take_guard_counts() -> [u64; 2] {
    GUARD_COUNTS.take()
}

/// Where `%throw_if` returns to: its return address, or the handler of the `try_call` there.
pub(super) extern "C" fn throw_target(payload: u64, return_address: usize) -> usize {
    log("throw_if", payload);
    if payload == 0 {
        return return_address;
    }
    // SAFETY: as in `log`.
    let program = unsafe { &*(*signals::active()).program };
    match program.handler(return_address, 0) {
        Some(handler) => handler.address,
        None => signals::abandon(signals::Stop::Threw(payload)),
    }
}

/// The `%__cranelift_throw` of Cranelift's runtests, which searches the frames from `frame` up to
/// `last_frame`. It restores no registers, so the `try_call` must use the `tail` convention.
unsafe extern "C" fn unwind(
    last_frame: usize,
    mut frame: usize,
    mut pc: usize,
    tag: u32,
    first: u64,
    second: u64,
) {
    // SAFETY: as in `log`. A frame starts with its caller's frame pointer and return address.
    unsafe {
        let program = &*(*signals::active()).program;
        while frame < last_frame {
            if let Some(handler) = program.handler(pc, tag) {
                machine::resume(first, second, handler.address, frame, frame - handler.frame_size);
            }
            [frame, pc] = *(frame as *const [usize; 2]);
        }
    }
    signals::abandon(signals::Stop::Threw(first))
}

/// Stands in for the C functions that would end the harness along with the case.
extern "C" fn exit() {
    signals::abandon(signals::Stop::Exited)
}

/// The address of a name that the case does not define.
pub(super) fn lookup(name: &str) -> Option<*const u8> {
    Some(match name {
        "observe" => observe as *const u8,
        "observe_memory" => observe_memory as *const u8,
        "pure_hash" => pure_hash as *const u8,
        "looplift_guard" => looplift_guard as *const u8,
        "looplift_event" => super::tally::event as *const u8,
        "throw_if" => machine::throw_if as *const u8,
        "__cranelift_throw" => unwind as *const u8,
        #[cfg(target_arch = "x86_64")]
        "__cranelift_x86_pshufb" => machine::pshufb as *const u8,
        "exit" | "_exit" | "_Exit" | "quick_exit" | "abort" => exit as *const u8,
        _ => {
            let name = CString::new(name).ok()?;
            // SAFETY: both names are C strings. Opening libm also searches libc.
            let address = unsafe {
                libc::dlsym(libc::dlopen(c"libm.so.6".as_ptr(), libc::RTLD_NOW), name.as_ptr())
            };
            return (!address.is_null()).then_some(address as *const u8);
        }
    })
}
