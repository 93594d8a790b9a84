//! The names of the transforms, and the level at which each starts to run.

use crate::options::Level;

macro_rules! passes {
    ($($variant:ident $name:literal $level:ident $summary:literal,)*) => {
        /// A transform that [`Options`](crate::Options) can turn on or off.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Pass {
            $(#[doc = $summary] $variant,)*
        }

        impl Pass {
            /// Every transform.
            pub const ALL: &[Pass] = &[$(Pass::$variant),*];

            /// The name used in options and remarks.
            pub fn name(self) -> &'static str {
                match self { $(Pass::$variant => $name),* }
            }

            /// One sentence on what the transform does.
            pub fn summary(self) -> &'static str {
                match self { $(Pass::$variant => $summary),* }
            }

            /// The lowest level that runs the transform.
            pub fn level(self) -> Level {
                match self { $(Pass::$variant => Level::$level),* }
            }
        }
    };
}

passes! {
    Indvars "indvars" Cheap "Replaces exit values with closed forms, merges equal counters and rewrites exit tests.",
    Delete "delete" Cheap "Deletes loops that are finite and compute nothing.",
    Checks "checks" Cheap "Removes checks that ranges and dominating conditions prove.",
    IfConvert "if-convert" Cheap "Turns invariant or small unpredictable diamonds into selects.",
    Licm "licm" Cheap "Hoists invariant loads, stores, divisions, checks, calls and fences.",
    Promote "promote" Cheap "Keeps memory cells and stack slots in block parameters.",
    Rotate "rotate" Cheap "Moves a loop's test from the top to the bottom.",
    Unroll "unroll" Default "Unrolls a loop fully when simulating it shows a saving.",
    Peel "peel" Default "Peels the first iterations when that simplifies the rest.",
    Unswitch "unswitch" Default "Makes one loop for each side of an invariant branch.",
    GuardChecks "guard-checks" Default "Replaces the checks in a counted nest with one guard.",
    GuardMemory "guard-memory" Default "Hoists, promotes and reuses memory values behind an overlap guard.",
    StrengthReduce "strength-reduce" Default "Widens counters and shares pointers between accesses.",
    Interrupts "interrupts" Default "Charges fuel once per nest and polls once per strip.",
    Reroll "reroll" Default "Recovers the loop that another compiler unrolled.",
    Distribute "distribute" Default "Splits a loop so that a part of it can be reordered.",
    Fuse "fuse" Default "Joins neighbouring loops that walk the same memory.",
    Interchange "interchange" Default "Permutes the loops of a nest.",
    Tile "tile" Default "Blocks a nest for the cache.",
    Jam "jam" Default "Runs several iterations of an outer loop side by side.",
    Vectorize "vectorize" Default "Runs iterations of an inner or outer loop in vector lanes.",
    PartialUnroll "partial-unroll" Default "Unrolls a counted loop by a small factor, with a remainder.",
    Thread "thread" Cheap "Sends an edge past a branch whose outcome it decides.",
    Inline "inline" Default "Inlines the small callees that block a loop, when their bodies are given.",
    Fma "fma" Cheap "Fuses float products with sums, when that is permitted.",
    Pack "pack" Default "Packs like statements side by side into vector operations.",
}

impl Pass {
    /// The transform with this [`name`](Pass::name).
    pub fn from_name(name: &str) -> Option<Pass> {
        Pass::ALL.iter().copied().find(|pass| pass.name() == name)
    }
}
