//! What an embedder or a user can do about a refusal, and the words for it.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

macro_rules! remedies {
    ($($name:ident $text:literal $plug_in:literal;)*) => {
        /// One change to the facts, the options or the input.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Remedy { $($name),* }

        /// Each remedy, with its words for an embedder and, if it has any, for a plug-in's user.
        const REMEDIES: &[(Remedy, &str, &str)] = &[$((Remedy::$name, $text, $plug_in)),*];
    };
}

remedies! {
    Pure "state which callees are `pure`" "";
    Extents "state each array's `extent`" "";
    FixedExtent "state an `extent` of constant length that holds the address" "";
    CanMove "mark the loads that are safe anywhere `notrap can_move`" "";
    Regions "give arrays that never overlap different alias regions" "";
    FatalFaults "state `faults-are-fatal` if nothing observes memory after a fault" "";
    NoRecursion "state `may-recurse false` if it cannot recurse" "";
    Reassociate "state `reassociate-floats` if the rounding may change"
        "set `LOOPLIFT_PERMIT=reassociate-floats` if the rounding may change";
    Growth "set `budget.growth=2000`" "add `budget.growth=2000` to `LOOPLIFT_SET`";
    LoopSize "set `budget.loop-size=20000`" "add `budget.loop-size=20000` to `LOOPLIFT_SET`";
    Rarity "set `budget.rarity=0`" "add `budget.rarity=0` to `LOOPLIFT_SET`";
    Threshold "set `unroll.threshold=2000`" "add `unroll.threshold=2000` to `LOOPLIFT_SET`";
    Iterations "set `unroll.max-iterations=512`" "add `unroll.max-iterations=512` to `LOOPLIFT_SET`";
    Numeric "set `level=numeric`" "set `LOOPLIFT=numeric`";
    Profile "give a `loop-hint` if the loop is hot" "in Wasmtime, set `LOOPLIFT_PROFILE` if the loop is hot";
    OptLevel "set Cranelift's `opt_level` flag to `speed`" "set the engine's optimization level to speed";
}

impl Remedy {
    pub fn suits_plug_ins(self) -> bool {
        !REMEDIES[self as usize].2.is_empty()
    }

    /// Whether the refusal alone is grounds to suggest it. The others are too often of no use.
    pub fn needs_no_trial(self) -> bool {
        !matches!(self, Remedy::Regions | Remedy::Iterations)
    }
}

/// A set of remedies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remedies(u32);

impl Remedies {
    pub fn with(self, remedy: Remedy) -> Remedies {
        Remedies(self.0 | 1 << remedy as u32)
    }

    pub fn iter(self) -> impl Iterator<Item = Remedy> {
        REMEDIES.iter().map(|entry| entry.0).filter(move |&remedy| self.with(remedy) == self)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hint {
    pub remedies: Remedies,
    /// Whether they are needed together, or are alternatives.
    pub together: bool,
    pub for_plug_in: bool,
}

impl Hint {
    pub fn text(self) -> Option<&'static str> {
        // Each text is made once and kept. There are only as many as there are sets of remedies.
        static TEXTS: Mutex<BTreeMap<Hint, &str>> = Mutex::new(BTreeMap::new());
        self.remedies.iter().next()?;
        let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        Some(*texts.entry(self).or_insert_with(|| {
            let entries = self.remedies.iter().map(|remedy| REMEDIES[remedy as usize]);
            let parts: Vec<_> =
                entries.map(|it| if self.for_plug_in { it.2 } else { it.1 }).collect();
            parts.join(if self.together { "; and " } else { "; or " }).leak()
        }))
    }
}
