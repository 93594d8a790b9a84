//! The two ways in which a case throws an exception.

use super::machine;
use super::signals::{self, log};
use std::arch::naked_asm;

/// Throws by returning to the handler, so the callee-saved registers need no unwinding.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
pub(super) unsafe extern "C" fn throw_if(payload: u64) -> u64 {
    naked_asm!(
        "mov rsi, [rsp]",
        "push rdi",
        "call {target}",
        "mov [rsp + 8], rax",
        "pop rax",
        "xor edx, edx",
        "ret",
        target = sym throw_target,
    )
}

/// Throws by returning to the handler, so the callee-saved registers need no unwinding.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
pub(super) unsafe extern "C" fn throw_if(payload: u64) -> u64 {
    naked_asm!(
        "str x0, [sp, #-16]!",
        "mov x1, x30",
        "bl {target}",
        "mov x30, x0",
        "ldr x0, [sp], #16",
        "mov x1, #0",
        "ret",
        target = sym throw_target,
    )
}

/// Where `%throw_if` returns to: its return address, or the handler of the `try_call` there.
extern "C" fn throw_target(payload: u64, return_address: usize) -> usize {
    log("throw_if", payload);
    if payload == 0 {
        return return_address;
    }
    // SAFETY: as in `signals::log`.
    let handlers = unsafe { &*(*signals::active()).handlers };
    match handlers.find(return_address, 0) {
        Some(handler) => handler.address,
        None => signals::abandon(signals::Stop::Threw(payload)),
    }
}

/// The `%__cranelift_throw` of Cranelift's runtests, which searches the frames from `frame` up to
/// `last_frame`. It restores no registers, so the `try_call` must use the `tail` convention.
pub(super) unsafe extern "C" fn unwind(
    last_frame: usize,
    mut frame: usize,
    mut pc: usize,
    tag: u32,
    first: u64,
    second: u64,
) {
    // SAFETY: as in `signals::log`. A frame starts with its caller's frame pointer and return address.
    unsafe {
        let handlers = &*(*signals::active()).handlers;
        while frame < last_frame {
            if let Some(handler) = handlers.find(pc, tag) {
                machine::resume(first, second, handler.address, frame, frame - handler.frame_size);
            }
            [frame, pc] = *(frame as *const [usize; 2]);
        }
    }
    signals::abandon(signals::Stop::Threw(first))
}
