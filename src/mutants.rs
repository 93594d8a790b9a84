//! A switch that disables one legality condition, to measure whether the tests notice.

/// `condition`, which a transform's correctness depends on. In a build with the `mutants` feature
/// it is taken as true if `LOOPLIFT_MUTANT` is `name`.
#[inline(always)]
pub fn legal(name: &'static str, condition: bool) -> bool {
    condition || ignored(name)
}

/// Whether to skip a step that correctness depends on, such as adding a clause to a guard. Always
/// false but in a build with the `mutants` feature.
#[inline(always)]
pub fn waived(name: &'static str) -> bool {
    ignored(name)
}

#[cfg(feature = "mutants")]
fn ignored(name: &str) -> bool {
    use std::sync::LazyLock;
    static MUTANT: LazyLock<Option<String>> =
        LazyLock::new(|| std::env::var("LOOPLIFT_MUTANT").ok());
    MUTANT.as_deref() == Some(name)
}

#[cfg(not(feature = "mutants"))]
#[inline(always)]
fn ignored(_: &str) -> bool {
    false
}
