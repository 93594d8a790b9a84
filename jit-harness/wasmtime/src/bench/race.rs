//! Runs two jobs at once on one core.
//!
//! A shared machine's speed drifts by more than most differences that are worth measuring. Threads
//! that take turns on a core every few milliseconds meet the same drift, and each one's CPU time
//! leaves out the other's.

use anyhow::Result;
use std::sync::atomic::{AtomicU32, Ordering};

/// Repeats `job(0)` and `job(1)` until each has run `rounds` times, and returns what they gave. The
/// faster runs more often, so that the slower never has the core to itself.
pub fn race<T: Send>(rounds: u32, job: impl Fn(usize) -> Result<T> + Sync) -> Result<[Vec<T>; 2]> {
    let unfinished = AtomicU32::new(2);
    let pin = pinner();
    let side = |at| {
        pin();
        let mut results = Vec::new();
        // Dropped on an error or a panic too, which must not leave the other side running.
        let mut pending = Some(Pending(&unfinished));
        while unfinished.load(Ordering::Relaxed) > 0 {
            let result = job(at)?;
            // A run that outlasted the other side was partly alone.
            results.extend((unfinished.load(Ordering::Relaxed) > 0).then_some(result));
            pending.take_if(|_| results.len() >= rounds as usize);
        }
        anyhow::Ok(results)
    };
    let [first, second] = std::thread::scope(|scope| {
        let threads = [0, 1].map(|at| scope.spawn(move || side(at)));
        threads.map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    Ok([first?, second?])
}

/// A side that has not yet run its rounds.
struct Pending<'a>(&'a AtomicU32);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A function that keeps the thread that calls it on the core that this thread is on now.
#[cfg(target_os = "linux")]
fn pinner() -> impl Fn() + Sync {
    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    move || sched_setaffinity(None, &core).expect("this process may use that core")
}

/// Elsewhere the two sides run at once, on whichever cores they get.
#[cfg(not(target_os = "linux"))]
fn pinner() -> impl Fn() + Sync {
    || ()
}
