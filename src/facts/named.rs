//! What callees do, stated once by name for all the functions of a module.

use super::{Callee, Facts};
use cranelift_codegen::ir::{ExternalName, Function, UserExternalName};
use std::collections::BTreeMap;

/// The functions of C's math library that take and return only numbers. Each has an `f` twin.
const LIBM: &str = "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp \
    exp2 expm1 fabs fdim floor fma fmax fmin fmod hypot ldexp log log10 log1p log2 logb nearbyint \
    nextafter pow remainder rint round scalbn sin sinh sqrt tan tanh tgamma trunc";

/// A table of callees by name, for [`Facts::named_callees`].
///
/// ```
/// use looplift::{Callee, Facts, NamedCallees};
///
/// let clif = "function %f() {
///         fn0 = %sinf(f32) -> f32
///         fn1 = u0:7(i64) -> i64
///         fn2 = %puts(i64)
///     block0:
///         return
///     }";
/// let func = cranelift_reader::parse_functions(clif)?.remove(0);
/// let mut table = NamedCallees::libm();
/// table.state("lookup", Callee::ReadOnly);
/// let mut facts = Facts::new();
/// facts.named_callees(&func, &table, |name| (name.index == 7).then_some("lookup"));
/// assert_eq!(facts.to_string(), "pure fn0\nread-only fn1\n");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NamedCallees(BTreeMap<String, Callee>);

impl NamedCallees {
    /// An empty table.
    pub fn new() -> Self {
        NamedCallees::default()
    }

    /// `sin`, `powf` and the rest of C's math library, as [`Callee::Pure`]. That is true only if
    /// the program neither reads `errno` nor uses the floating-point environment.
    pub fn libm() -> Self {
        let names = LIBM.split_whitespace().flat_map(|name| [name.to_owned(), format!("{name}f")]);
        NamedCallees(names.map(|name| (name, Callee::Pure)).collect())
    }

    /// States what the function with this name does to memory.
    pub fn state(&mut self, name: impl Into<String>, behaviour: Callee) -> &mut Self {
        self.0.insert(name.into(), behaviour);
        self
    }
}

impl Facts {
    /// States what `table` knows of each callee that `func` declares. `name_of` gives the name of
    /// a user-defined one; with `cranelift-module`, that is the name in its declaration.
    pub fn named_callees<'a>(
        &mut self,
        func: &Function,
        table: &NamedCallees,
        name_of: impl Fn(&UserExternalName) -> Option<&'a str>,
    ) -> &mut Self {
        for (callee, data) in &func.dfg.ext_funcs {
            let known = match &data.name {
                ExternalName::User(name) => name_of(&func.params.user_named_funcs()[*name])
                    .and_then(|name| table.0.get(name)),
                ExternalName::TestCase(name) => {
                    table.0.get(name.to_string().trim_start_matches('%'))
                }
                _ => None,
            };
            self.callees.extend(known.map(|&behaviour| (callee, behaviour)));
        }
        self
    }
}
