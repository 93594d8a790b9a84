//! Timing that other processes disturb as little as possible.

use std::time::{Duration, Instant};

/// Measures the time for which this thread runs. The processor clock leaves out the time lost to
/// other processes, and the wall clock leaves out the cost of reading the first, so the lesser counts.
pub struct Stopwatch {
    processor: Duration,
    wall: Instant,
}

fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

impl Stopwatch {
    pub fn start() -> Self {
        Stopwatch { processor: thread_time(), wall: Instant::now() }
    }

    pub fn elapsed(&self) -> Duration {
        self.wall.elapsed().min(thread_time() - self.processor)
    }
}

/// The processor time of the child processes that have ended so far.
pub fn children_time() -> Duration {
    // SAFETY: all zeros is a valid `rusage`, and the pointer is valid for the call.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    duration(usage.ru_utime) + duration(usage.ru_stime)
}
