//! What the optimizer may do, and its budgets.

use crate::pass::Pass;
use std::fmt;

/// How much code growth and compile time to spend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// Only the transforms that do not copy a loop.
    Cheap,
    /// Every transform, where a clear gain is expected.
    #[default]
    Default,
    /// Every transform with larger budgets, assuming that loops run long.
    Numeric,
}

/// An option or a fact that could not be understood.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingError(pub(crate) String);

impl fmt::Display for SettingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for SettingError {}

macro_rules! options {
    ($($field:ident $key:literal = $default:literal / $numeric:literal, max $max:expr, $help:literal;)*) => {
        /// Settings for an [`Optimizer`](crate::Optimizer).
        ///
        /// ```
        /// use looplift::{Level, Options, Pass};
        ///
        /// let mut options = Options::new(Level::Numeric);
        /// options.enable(Pass::Peel, false);
        /// options.set("unroll.threshold", "300")?;
        /// assert!(options.is_enabled(Pass::Vectorize) && !options.is_enabled(Pass::Peel));
        /// # Ok::<(), looplift::SettingError>(())
        /// ```
        #[derive(Clone, Debug)]
        pub struct Options {
            pub(crate) level: Level,
            enabled: u64,
            $(#[doc = $help] pub(crate) $field: u32,)*
        }

        impl Options {
            /// The keys that [`set`](Options::set) takes, each with its meaning.
            pub const KEYS: &[(&str, &str)] = &[
                ("level", "`cheap`, `default` or `numeric`. Resets every other setting."),
                ("passes", "The only transforms to run, joined by `+`, or `none`."),
                ("enable", "Transforms to turn on, joined by `+`."),
                ("disable", "Transforms to turn off, joined by `+`."),
                $(($key, $help)),*
            ];

            /// The settings of a level.
            pub fn new(level: Level) -> Self {
                let numeric = level == Level::Numeric;
                let mut options =
                    Options { level, enabled: 0, $($field: if numeric { $numeric } else { $default }),* };
                for &pass in Pass::ALL {
                    options.enable(pass, pass.level() <= level);
                }
                options
            }

            fn number(&mut self, key: &str) -> Option<(&mut u32, u32)> {
                match key {
                    $($key => Some((&mut self.$field, $max)),)*
                    _ => None,
                }
            }
        }
    };
}

options! {
    unroll_threshold "unroll.threshold" = 64 / 150, max 10_000,
        "A loop unrolls fully if the result costs at most this many instructions.";
    unroll_max_iterations "unroll.max-iterations" = 64 / 128, max 10_000,
        "The most iterations that are simulated.";
    unroll_percent_saved "unroll.percent-saved" = 40 / 35, max 100,
        "The share of the rolled dynamic cost that must be saved to earn the discount.";
    unroll_discount "unroll.discount" = 300 / 600, max 10_000,
        "What that saving adds to the threshold.";
    peel_max_iterations "peel.max-iterations" = 2 / 4, max 64,
        "The most iterations that are peeled from one loop.";
    inline_max_size "inline.max-size" = 80 / 200, max 2000,
        "The most instructions in a callee that is inlined, with its own callees.";
    search_warm_up "search.warm-up" = 16 / 0, max 1024,
        "A loop that may end early runs this many iterations before it tries its fast copy.";
    max_loop_size "budget.loop-size" = 1500 / 4000, max 20_000,
        "A loop of more instructions than this is left alone, though not the loops inside it.";
    max_growth "budget.growth" = 100 / 400, max 10_000,
        "The percentage by which a function may grow, beyond a fixed allowance for small ones.";
    rarity "budget.rarity" = 8 / 0, max 1_000_000,
        "In a large function, a loop that seems to be entered less than once in this many runs is left alone. 0 leaves none.";
    poll_interval "poll.interval" = 16_777_216 / 16_777_216, max u32::MAX,
        "The most innermost iterations that may run between two polls. Costly ones poll sooner, about once a millisecond.";
    check_hints "hints.check" = 0 / 0, max 1,
        "If 1, each hint is tried on a copy of the function, and is given only if the loop then improves. This takes many times as long.";
    plug_in_hints "hints.plug-in" = 0 / 0, max 1,
        "If 1, hints name only what the user of a WebAssembly plug-in can set.";
    force "force" = 0 / 0, max u32::MAX,
        "For testing. If not 0, legal transforms apply whatever they cost, and the value seeds the choice of schedule.";
    limit "limit" = 4_294_967_295 / 4_294_967_295, max u32::MAX,
        "For bisection. The optimizer stops rewriting after this many rewrites, counted over all of its runs.";
    trace_guards "trace-guards" = 0 / 0, max 1,
        "For testing. If 1, each guard calls `%looplift_guard` with 1 when it passes and 0 when it fails.";
    dump_nest "dump-nest" = 0 / 0, max 1,
        "If 1, the report has each lifted nest as text, with its dependences, schedule, fast kernel and guard.";
    verify "verify" = 0 / 0, max 1000,
        "For testing. If not 0, runs Cranelift's verifier after each rewrite and the checker on each nest, and panics on an error. The value multiplies the checker's effort.";
}

impl Default for Options {
    fn default() -> Self {
        Options::new(Level::Default)
    }
}

/// Reads `KEY=VALUE` settings separated by commas, as an embedder's own flag might carry them.
///
/// ```
/// let options: looplift::Options = "level=cheap, verify=1".parse()?;
/// assert!(!options.is_enabled(looplift::Pass::Unroll));
/// let options: looplift::Options = "disable=peel+tile".parse()?;
/// assert!(!options.is_enabled(looplift::Pass::Tile));
/// assert!("verify".parse::<looplift::Options>().is_err());
/// # Ok::<(), looplift::SettingError>(())
/// ```
impl std::str::FromStr for Options {
    type Err = SettingError;

    fn from_str(text: &str) -> Result<Self, SettingError> {
        let mut options = Options::default();
        for setting in text.split(',').map(str::trim).filter(|setting| !setting.is_empty()) {
            let malformed = || SettingError(format!("expected KEY=VALUE, not `{setting}`"));
            let (key, value) = setting.split_once('=').ok_or_else(malformed)?;
            options.set(key.trim(), value.trim())?;
        }
        Ok(options)
    }
}

impl Options {
    /// Turns one transform on or off.
    pub fn enable(&mut self, pass: Pass, on: bool) -> &mut Self {
        let bit = 1 << pass as u32;
        self.enabled = if on { self.enabled | bit } else { self.enabled & !bit };
        self
    }

    /// Turns these transforms on and all others off.
    pub fn enable_only(&mut self, passes: &[Pass]) -> &mut Self {
        self.enabled = passes.iter().fold(0, |bits, &pass| bits | 1 << pass as u32);
        self
    }

    /// Whether a transform is on.
    pub fn is_enabled(&self, pass: Pass) -> bool {
        self.enabled >> pass as u32 & 1 == 1
    }

    /// Sets one of [`KEYS`](Options::KEYS) from text.
    pub fn set(&mut self, key: &str, value: &str) -> Result<&mut Self, SettingError> {
        let bad = |wanted: &str| SettingError(format!("`{key}` takes {wanted}, not `{value}`"));
        if key == "level" {
            *self = Options::new(match value {
                "cheap" => Level::Cheap,
                "default" => Level::Default,
                "numeric" => Level::Numeric,
                _ => return Err(bad("cheap, default or numeric")),
            });
            return Ok(self);
        }
        if matches!(key, "passes" | "enable" | "disable") {
            let names = value.split('+').map(str::trim).filter(|&name| name != "none");
            let passes: Option<Vec<Pass>> = names.map(Pass::from_name).collect();
            let known: Vec<&str> = Pass::ALL.iter().map(|pass| pass.name()).collect();
            let passes = passes.ok_or_else(|| bad(&format!("some of {}", known.join("+"))))?;
            if key == "passes" {
                self.enabled = 0;
            }
            for pass in passes {
                self.enable(pass, key != "disable");
            }
            return Ok(self);
        }
        let Some((field, max)) = self.number(key) else {
            let keys: Vec<&str> = Options::KEYS.iter().map(|entry| entry.0).collect();
            let keys = keys.join(", ");
            return Err(SettingError(format!("unknown option `{key}`; the options are {keys}")));
        };
        let number = value.parse().ok().filter(|&number| number <= max);
        *field = number.ok_or_else(|| bad(&format!("a whole number from 0 to {max}")))?;
        Ok(self)
    }

    /// The value of one of the numeric [`KEYS`](Options::KEYS).
    pub fn get(&self, key: &str) -> Option<u32> {
        self.clone().number(key).map(|(value, _)| *value)
    }

    /// These settings with only the transforms of `level`, if that turns some off and leaves some on.
    pub(crate) fn restricted_to(&self, level: Level) -> Option<Options> {
        let enabled = self.enabled & Options::new(level).enabled;
        (enabled != self.enabled && enabled != 0).then(|| Options { enabled, ..self.clone() })
    }

    /// The settings of `level`, except where these differ from their own level's.
    pub(crate) fn at_level(&self, level: Level) -> Options {
        let (usual, mut options) = (Options::new(self.level), Options::new(level));
        let changed = self.enabled ^ usual.enabled;
        options.enabled = options.enabled & !changed | self.enabled & changed;
        for &(key, _) in Options::KEYS {
            let own = self.get(key).filter(|&own| Some(own) != usual.get(key));
            if let Some(((field, _), own)) = options.number(key).zip(own) {
                *field = own;
            }
        }
        options
    }

    /// Whether profitability is to be ignored.
    pub(crate) fn forced(&self) -> bool {
        self.force != 0
    }
}
