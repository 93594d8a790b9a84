//! Names the program that a thread was working on when the whole process dies.

use std::cell::Cell;
use std::sync::Once;

thread_local! {
    static LINE: Cell<*const [u8]> = const { Cell::new(&[]) };
}

/// Runs `work`. If it panics or aborts, as on running out of memory or stack, says that on
/// standard error with `name`.
pub fn on_death<T>(name: &str, work: impl FnOnce() -> T) -> T {
    struct Scope(*const [u8]);
    impl Drop for Scope {
        fn drop(&mut self) {
            if std::thread::panicking() {
                announce();
            }
            LINE.set(self.0);
        }
    }
    extern "C" fn aborted(_: i32) {
        announce();
    }
    static HANDLER: Once = Once::new();
    // SAFETY: the handler makes one system call. When it returns, `abort` ends the process.
    HANDLER.call_once(|| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = aborted as *const () as usize;
        action.sa_flags = libc::SA_ONSTACK | libc::SA_RESETHAND;
        libc::sigaction(libc::SIGABRT, &action, std::ptr::null_mut());
    });
    let line = format!("error: the harness died on {name}\n");
    let _scope = Scope(LINE.replace(line.as_bytes()));
    work()
}

/// Writes this thread's line, once. A signal handler may call this.
pub fn announce() {
    let line = LINE.replace(&[]);
    // SAFETY: `on_death` keeps the line alive while the pointer is set.
    unsafe { libc::write(libc::STDERR_FILENO, line.cast(), line.len()) };
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    const CHILD: &str = "LOOPLIFT_TEST_ABORT";

    #[test]
    fn an_abort_names_the_program() {
        if std::env::var_os(CHILD).is_some() {
            super::on_death("first.clif", || {});
            super::on_death("second.clif", || std::process::abort());
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg("an_abort_names_the_program").env(CHILD, "1").output().unwrap();
        assert_eq!(output.status.code(), None);
        assert_eq!(output.stderr, b"error: the harness died on second.clif\n");
    }
}
