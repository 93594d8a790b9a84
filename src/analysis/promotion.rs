//! When a memory cell may live in a register while a loop runs. Both tiers promote by these rules.
//!
//! ```text
//! loop { *p = *p + a[i] }    =>    x = *p; loop { x = x + a[i] }; *p = x
//! ```
//!
//! A *cell* is the set of a loop's accesses to the same bytes at an invariant address. Each tier
//! first shows that nothing else in the loop writes those bytes: the CFG tier by alias analysis, and
//! the nest tier by its guard. Each load then gives what the last store wrote, or else what was there
//! on entry. What remains is whether the load before the loop and the store after it can be seen.

use crate::mutants::{legal, waived};

/// What a tier has shown about one cell.
#[derive(Clone, Copy)]
pub struct Evidence {
    /// It lies in a private stack slot, which no call, trap or other thread sees.
    pub private: bool,
    /// It lies in an extent, so no other thread uses it.
    pub exclusive: bool,
    /// A load of it cannot fault, wherever it is placed.
    pub readable: bool,
    /// The loop is sure to access it, and before anything whose order with a fault could be seen.
    pub accessed_first: bool,
    /// A store at an exit cannot fault, or no one could tell that fault from the loop's own.
    pub writable: bool,
    /// Each exit follows one of its stores.
    pub stored_before_exits: bool,
    /// Nothing else in the loop reads it, or leaves by a way that shows memory.
    pub unobserved: bool,
}

/// When the store after the loop runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitStore {
    Always,
    /// Only if the value has changed, since the original may never store, and a clean page must
    /// stay clean.
    IfChanged,
}

impl Evidence {
    /// Whether the cell may be loaded before the loop.
    pub fn may_load_first(self) -> bool {
        legal("promote-first-load-safe", self.readable || self.accessed_first)
    }

    /// What may replace the loop's stores, if they may go.
    pub fn exit_store(self) -> Option<ExitStore> {
        let stored = self.private || self.stored_before_exits;
        let may_go = legal("promote-unobserved", self.unobserved)
            && legal("promote-exit-store-safe", self.writable)
            && legal("promote-no-new-store", stored || self.exclusive);
        let always = stored || waived("promote-dirties-page");
        may_go.then_some(if always { ExitStore::Always } else { ExitStore::IfChanged })
    }
}
