//! Counts what instrumented code reports through `%looplift_event`.

use std::cell::Cell;

/// The first argument of an event, which says what the other two are.
#[derive(Clone, Copy)]
pub enum Event {
    /// An amount of work.
    Work,
    /// The address and size of a store.
    Store,
    SharedAccess,
    Poll,
}

/// What one call did.
#[derive(Clone, Default)]
pub struct Tally {
    pub work: u64,
    pub shared_accesses: u64,
    /// The most work between two polls, or between a poll and either end of the call.
    pub longest_stretch: u64,
    /// Whether each byte of the arena was stored to.
    pub stored: Vec<bool>,
    last_poll: u64,
    base: usize,
}

thread_local! {
    static CURRENT: Cell<*mut Tally> = const { Cell::new(std::ptr::null_mut()) };
}

impl Tally {
    /// Counts this thread's events during `run`, for an arena of `len` bytes at `base`.
    pub fn of<T>(base: usize, len: usize, run: impl FnOnce() -> T) -> (Tally, T) {
        // A timeout may abandon `event` anywhere, so it must not allocate.
        let mut tally = Tally { stored: vec![false; len], base, ..Tally::default() };
        CURRENT.set(&raw mut tally);
        let result = run();
        CURRENT.set(std::ptr::null_mut());
        tally.end_stretch();
        (tally, result)
    }

    fn end_stretch(&mut self) {
        self.longest_stretch = self.longest_stretch.max(self.work - self.last_poll);
        self.last_poll = self.work;
    }
}

pub(super) extern "C" fn event(kind: u64, first: usize, second: usize) {
    // SAFETY: `Tally::of` keeps its tally alive, and does not touch it, while the pointer is set.
    let Some(tally) = (unsafe { CURRENT.get().as_mut() }) else { return };
    if kind == Event::Work as u64 {
        tally.work += first as u64;
    } else if kind == Event::Store as u64 {
        let offsets = (0..second).map(|at| first.wrapping_add(at).wrapping_sub(tally.base));
        let len = tally.stored.len();
        offsets.filter(|&at| at < len).for_each(|at| tally.stored[at] = true);
    } else if kind == Event::SharedAccess as u64 {
        tally.shared_accesses += 1;
    } else {
        tally.end_stretch();
    }
}
