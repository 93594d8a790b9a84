//! The time that a thread has spent running.

use rustix::time::{ClockId, clock_gettime};
use std::time::Duration;

/// This thread's CPU time so far. It stands still while another thread has the core.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("it is not negative")
}
