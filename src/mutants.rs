//! A switch that disables one legality condition, to measure whether the tests notice.

/// `condition`, which a transform's correctness depends on. In a build with the `mutants` feature
/// it is taken as true if it is the one being ignored.
#[inline(always)]
pub(crate) fn legal(name: &'static str, condition: bool) -> bool {
    condition || waived(name)
}

/// Whether to skip a step that correctness depends on, such as adding a clause to a guard. Always
/// false but in a build with the `mutants` feature.
#[cfg(not(feature = "mutants"))]
#[inline(always)]
pub(crate) fn waived(_: &'static str) -> bool {
    false
}

#[cfg(feature = "mutants")]
pub use switch::*;

#[cfg(feature = "mutants")]
mod switch {
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    thread_local! {
        static IGNORED: RefCell<Option<String>> = std::env::var("LOOPLIFT_MUTANT").ok().into();
        static CONSULTED: RefCell<BTreeSet<&'static str>> = RefCell::default();
    }

    pub(crate) fn waived(name: &'static str) -> bool {
        CONSULTED.with_borrow_mut(|all| all.insert(name));
        IGNORED.with_borrow(|ignored| ignored.as_deref() == Some(name))
    }

    /// Sets the condition that this thread ignores. At first it is `LOOPLIFT_MUTANT`.
    pub fn ignore(name: Option<&str>) {
        IGNORED.set(name.map(str::to_owned));
    }

    /// The conditions that could have changed one of this thread's decisions since the last call.
    pub fn take_consulted() -> BTreeSet<&'static str> {
        CONSULTED.take()
    }
}
