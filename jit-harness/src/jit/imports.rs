//! The functions that the harness gives to a case.

use super::log::mix;
use super::signals::{self, log};
use super::throw;
use std::cell::Cell;
use std::ffi::CString;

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
        "throw_if" => throw::throw_if as *const u8,
        "__cranelift_throw" => throw::unwind as *const u8,
        #[cfg(target_arch = "x86_64")]
        "__cranelift_x86_pshufb" => super::machine::pshufb as *const u8,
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
