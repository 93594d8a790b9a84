//! Gives up on code that does not end.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

/// What `job` returns, or `None` if it is still running after `limit`. Nothing can stop code that
/// does not poll, so its thread then runs on until the process exits.
pub fn within<T: Send + 'static>(
    limit: Duration,
    job: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    // As much as a main thread has.
    const STACK_BYTES: usize = 8 << 20;
    let (sender, receiver) = channel();
    let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
    let thread = builder.spawn(move || drop(sender.send(job()))).expect("a thread can start");
    match receiver.recv_timeout(limit) {
        Ok(result) => Some(result),
        Err(RecvTimeoutError::Timeout) => None,
        Err(RecvTimeoutError::Disconnected) => {
            std::panic::resume_unwind(thread.join().unwrap_err())
        }
    }
}

/// Reads a command-line option.
pub fn seconds(text: &str) -> anyhow::Result<Duration> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    Ok(Duration::try_from_secs_f64(text.parse()?)?.min(100 * YEAR))
}
