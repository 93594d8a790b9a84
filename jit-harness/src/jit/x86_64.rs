//! Entering and leaving the code under test on x86-64.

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
        "push rbp", "push rbx", "push r12", "push r13", "push r14", "push r15",
        "mov [r8], rsp",
        "lea rsp, [rcx - 16]",
        "mov [rsp], r8",
        "call rdx",
        "mov r8, [rsp]",
        "mov rdi, [r8]",
        "mov qword ptr [r8], 0",
        "jmp {leave}",
        leave = sym leave,
    )
}

/// Returns from the [`enter`] that stored `saved`.
#[unsafe(naked)]
pub unsafe extern "C" fn leave(saved: usize) -> ! {
    naked_asm!(
        "mov rsp, rdi",
        "cld",
        "pop r15",
        "pop r14",
        "pop r13",
        "pop r12",
        "pop rbx",
        "pop rbp",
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
    naked_asm!(
        "mov rbp, rcx",
        "mov rsp, r8",
        "mov rcx, rdx",
        "mov rax, rdi",
        "mov rdx, rsi",
        "jmp rcx"
    )
}

/// The libcall that code for a processor without SSSE3 uses for byte shuffles.
#[unsafe(naked)]
pub unsafe extern "C" fn pshufb() {
    naked_asm!("pshufb xmm0, xmm1", "ret")
}

pub fn pc(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.gregs[libc::REG_RIP as usize] as usize
}

/// Makes a signal handler return into `leave(saved)`.
pub fn redirect(context: &mut libc::ucontext_t, saved: usize) {
    context.uc_mcontext.gregs[libc::REG_RIP as usize] = leave as *const () as i64;
    context.uc_mcontext.gregs[libc::REG_RDI as usize] = saved as i64;
}
