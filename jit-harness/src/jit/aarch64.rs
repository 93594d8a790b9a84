//! Entering and leaving the code under test on aarch64.

use std::arch::naked_asm;

/// Saves the callee-saved registers, stores the stack pointer in `saved`, and calls
/// `trampoline(callee, slots)` on `stack`. Clears `saved` and returns through [`leave`].
#[unsafe(naked)]
pub unsafe extern "C" fn enter(
    callee: usize,
    slots: *mut u128,
    trampoline: usize,
    stack: usize,
    saved: *mut usize,
) {
    naked_asm!(
        "stp x29, x30, [sp, #-160]!",
        "stp x19, x20, [sp, #16]", "stp x21, x22, [sp, #32]", "stp x23, x24, [sp, #48]",
        "stp x25, x26, [sp, #64]", "stp x27, x28, [sp, #80]",
        "stp d8, d9, [sp, #96]", "stp d10, d11, [sp, #112]",
        "stp d12, d13, [sp, #128]", "stp d14, d15, [sp, #144]",
        "mov x9, sp",
        "str x9, [x4]",
        "sub sp, x3, #16",
        "str x4, [sp]",
        "blr x2",
        "ldr x4, [sp]",
        "ldr x0, [x4]",
        "str xzr, [x4]",
        "b {leave}",
        leave = sym leave,
    )
}

/// Returns from the [`enter`] that stored `saved`.
#[unsafe(naked)]
pub unsafe extern "C" fn leave(saved: usize) -> ! {
    naked_asm!(
        "mov sp, x0",
        "ldp x19, x20, [sp, #16]",
        "ldp x21, x22, [sp, #32]",
        "ldp x23, x24, [sp, #48]",
        "ldp x25, x26, [sp, #64]",
        "ldp x27, x28, [sp, #80]",
        "ldp d8, d9, [sp, #96]",
        "ldp d10, d11, [sp, #112]",
        "ldp d12, d13, [sp, #128]",
        "ldp d14, d15, [sp, #144]",
        "ldp x29, x30, [sp], #160",
        "ret",
    )
}

/// Jumps to an exception handler with its two payloads.
#[unsafe(naked)]
pub unsafe extern "C" fn resume(
    first: u64,
    second: u64,
    pc: usize,
    frame: usize,
    stack: usize,
) -> ! {
    naked_asm!("mov x29, x3", "mov sp, x4", "br x2")
}

pub fn pc(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.pc as usize
}

/// Makes a signal handler return into `leave(saved)`.
pub fn redirect(context: &mut libc::ucontext_t, saved: usize) {
    context.uc_mcontext.pc = leave as *const () as u64;
    context.uc_mcontext.regs[0] = saved as u64;
}
