//! Facts as lines of text, for CLIF files and dumps.

use super::{Callee, Extent, Facts, LoopHint, Place, Root, Source};
use crate::options::SettingError;
use cranelift_codegen::ir::{AliasRegion, Block, FuncRef, Function, GlobalValue, Value};
use std::fmt;

type Parsed<T> = Result<T, SettingError>;

fn expected<T>(found: Option<T>, what: &str, word: &str) -> Parsed<T> {
    found.ok_or_else(|| SettingError(format!("expected {what}, found `{word}`")))
}

fn number(word: &str) -> Parsed<u64> {
    let parsed = word.strip_prefix("0x").map_or(word.parse(), |hex| u64::from_str_radix(hex, 16));
    expected(parsed.ok(), "a number", word)
}

/// The number in a name such as `fn3`, which must be below `count`.
fn entity(word: &str, prefix: &str, count: usize) -> Parsed<u32> {
    let index = word.strip_prefix(prefix).and_then(|digits| digits.parse::<u32>().ok());
    let declared = index.filter(|&index| (index as usize) < count);
    expected(declared, &format!("a `{prefix}N` that the function has"), word)
}

fn param(word: &str, func: &Function) -> Parsed<usize> {
    Ok(entity(word, "param", func.signature.params.len())? as usize)
}

fn region(word: &str, func: &Function) -> Parsed<AliasRegion> {
    entity(word, "region", func.dfg.alias_regions.len()).map(AliasRegion::from_u32)
}

fn source(word: &str, func: &Function) -> Parsed<Source> {
    let mut parts = word.split("->");
    let root = parts.next().unwrap_or_default();
    let mut source = if root.starts_with("param") {
        Source::param(param(root, func)?)
    } else if root.starts_with("gv") {
        Source::symbol(GlobalValue::from_u32(entity(root, "gv", func.global_values.len())?))
    } else if root.starts_with('v') {
        Source::value(Value::from_u32(entity(root, "v", func.dfg.num_values())?))
    } else {
        Source::constant(number(root)?)
    };
    for part in parts {
        let (offset, name) = part.split_once(':').map_or((part, None), |(a, b)| (a, Some(b)));
        let offset = expected(offset.parse().ok(), "an offset", offset)?;
        source = source.load(offset, name.map(|name| region(name, func)).transpose()?);
    }
    Ok(source)
}

fn bytes(word: &str) -> Parsed<Vec<u8>> {
    let byte = |at: usize| u8::from_str_radix(word.get(at..at + 2)?, 16).ok();
    expected((0..word.len()).step_by(2).map(byte).collect(), "pairs of hex digits", word)
}

impl Facts {
    /// Adds the fact that one line of text states about `func`.
    ///
    /// | Line | Method |
    /// |---|---|
    /// | `pure fn0`, `read-only fn0`, `writes-through fn0 ARG` | [`callee`](Facts::callee) |
    /// | `may-not-return fn0` | [`may_not_return`](Facts::may_not_return) |
    /// | `constant PLACE HEX`, at `gv0`, `param0` or an address | [`constant_data`](Facts::constant_data) |
    /// | `extent region0\|none BASE LENGTH[*BYTES] [sandbox GUARD]` | [`extent`](Facts::extent) |
    /// | `shared region0`, `shared v7` | [`shared_region`](Facts::shared_region), [`shared_load`](Facts::shared_load) |
    /// | `fuel-check fn0`, `poll fn0` | [`fuel_check`](Facts::fuel_check), [`poll`](Facts::poll) |
    /// | `lazy-init fn0` | [`lazy_init`](Facts::lazy_init) |
    /// | `module-share PART WHOLE` | [`module_share`](Facts::module_share) |
    /// | `may-recurse true\|false` | [`may_recurse`](Facts::may_recurse) |
    /// | `loop-hint block1 SHARE TRIPS` | [`loop_hint`](Facts::loop_hint) |
    /// | `cold`, `faults-are-fatal`, `reassociate-floats`, `fuse-multiply-add`, `drop-spectre-guards`, `memory-libcalls` | The same names |
    ///
    /// `BASE` and `LENGTH` are a number, `paramN`, `vN` or `gvN`, then `->OFFSET` or
    /// `->OFFSET:regionN` for each load. With `*BYTES`, the length counts elements of that size.
    pub fn parse_line(&mut self, line: &str, func: &Function) -> Result<&mut Self, SettingError> {
        let callee = |word| entity(word, "fn", func.dfg.ext_funcs.len()).map(FuncRef::from_u32);
        let words: Vec<&str> = line.split_whitespace().collect();
        Ok(match words[..] {
            ["pure", name] => self.callee(callee(name)?, Callee::Pure),
            ["read-only", name] => self.callee(callee(name)?, Callee::ReadOnly),
            ["writes-through", name, arg] => {
                let name = callee(name)?;
                let count = func.dfg.signatures[func.dfg.ext_funcs[name].signature].params.len();
                let index = arg.parse().ok().filter(|&index| index < count);
                let index = expected(index, "the index of an argument", arg)?;
                self.callee(name, Callee::WritesThrough(index))
            }
            ["may-not-return", name] => self.may_not_return(callee(name)?),
            ["constant", place, hex] => {
                let place = if place.starts_with("gv") {
                    let index = entity(place, "gv", func.global_values.len())?;
                    Place::Symbol(GlobalValue::from_u32(index))
                } else if place.starts_with("param") {
                    Place::Param(param(place, func)?)
                } else {
                    Place::Address(number(place)?)
                };
                self.constant_data(place, bytes(hex)?)
            }
            ["extent", name, base, length, ref rest @ ..] => {
                let name = (name != "none").then(|| region(name, func)).transpose()?;
                let (length, size) = length.split_once('*').unwrap_or((length, "1"));
                let size = expected(size.parse().ok(), "the size of an element", size)?;
                let extent = Extent::slice(source(base, func)?, source(length, func)?, size);
                match rest {
                    [] => self.extent(name, extent),
                    ["sandbox", guard] => self.extent(name, extent.sandbox(number(guard)?)),
                    _ => return expected(None, "`sandbox GUARD`", &rest.join(" ")),
                }
            }
            ["shared", name] if name.starts_with('v') => {
                self.shared_load(Value::from_u32(entity(name, "v", func.dfg.num_values())?))
            }
            ["shared", name] => self.shared_region(region(name, func)?),
            ["fuel-check", name] => self.fuel_check(callee(name)?),
            ["lazy-init", name] => self.lazy_init(callee(name)?),
            ["poll", name] => self.poll(callee(name)?),
            ["module-share", part, whole] => self.module_share(number(part)?, number(whole)?),
            ["may-recurse", may] => {
                self.may_recurse(expected(may.parse().ok(), "`true` or `false`", may)?)
            }
            ["loop-hint", header, share, trips] => {
                let header = Block::from_u32(entity(header, "block", func.dfg.num_blocks())?);
                let fraction = share.parse().ok().filter(|share| (0.0..=1.0).contains(share));
                let share = expected(fraction, "a share from 0 to 1", share)?;
                self.loop_hint(header, LoopHint::new(share, number(trips)?))
            }
            ["cold"] => self.cold(),
            ["faults-are-fatal"] => self.faults_are_fatal(),
            ["reassociate-floats"] => self.reassociate_floats(),
            ["fuse-multiply-add"] => self.fuse_multiply_add(),
            ["drop-spectre-guards"] => self.drop_spectre_guards(),
            ["memory-libcalls"] => self.memory_libcalls(),
            _ => return expected(None, "a known fact with its arguments", line.trim()),
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.root {
            Root::Constant(value) => write!(f, "{value}")?,
            Root::Param(index) => write!(f, "param{index}")?,
            Root::Value(value) => write!(f, "{value}")?,
            Root::Symbol(symbol) => write!(f, "{symbol}")?,
        }
        self.loads.iter().try_for_each(|&(offset, region)| match region {
            Some(region) => write!(f, "->{offset}:{region}"),
            None => write!(f, "->{offset}"),
        })
    }
}

impl fmt::Display for Facts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, behaviour) in &self.callees {
            match behaviour {
                Callee::Pure => writeln!(f, "pure {name}")?,
                Callee::ReadOnly => writeln!(f, "read-only {name}")?,
                Callee::WritesThrough(arg) => writeln!(f, "writes-through {name} {arg}")?,
            }
        }
        self.may_not_return.iter().try_for_each(|name| writeln!(f, "may-not-return {name}"))?;
        for (place, bytes) in &self.constants {
            match place {
                Place::Symbol(symbol) => write!(f, "constant {symbol} ")?,
                Place::Address(address) => write!(f, "constant {address:#x} ")?,
                Place::Param(index) => write!(f, "constant param{index} ")?,
            }
            bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
            writeln!(f)?;
        }
        for (region, extent) in &self.extents {
            let region = region.map_or_else(|| "none".to_owned(), |region| region.to_string());
            write!(f, "extent {region} {} {}", extent.base, extent.length)?;
            if extent.element_bytes != 1 {
                write!(f, "*{}", extent.element_bytes)?;
            }
            if extent.sandbox {
                write!(f, " sandbox {}", extent.guard_bytes)?;
            }
            writeln!(f)?;
        }
        self.shared_regions.iter().try_for_each(|name| writeln!(f, "shared {name}"))?;
        self.shared_loads.iter().try_for_each(|name| writeln!(f, "shared {name}"))?;
        self.fuel_checks.iter().try_for_each(|name| writeln!(f, "fuel-check {name}"))?;
        self.polls.iter().try_for_each(|name| writeln!(f, "poll {name}"))?;
        self.lazy_inits.iter().try_for_each(|name| writeln!(f, "lazy-init {name}"))?;
        if let Some((part, whole)) = self.module_share {
            writeln!(f, "module-share {part} {whole}")?;
        }
        if let Some(may) = self.may_recurse {
            writeln!(f, "may-recurse {may}")?;
        }
        for (header, hint) in &self.loop_hints {
            writeln!(f, "loop-hint {header} {} {}", hint.share(), hint.trips)?;
        }
        [
            (self.cold, "cold"),
            (self.faults_are_fatal, "faults-are-fatal"),
            (self.reassociate_floats, "reassociate-floats"),
            (self.fuse_multiply_add, "fuse-multiply-add"),
            (self.drop_spectre_guards, "drop-spectre-guards"),
            (self.memory_libcalls, "memory-libcalls"),
        ]
        .iter()
        .filter(|permission| permission.0)
        .try_for_each(|permission| writeln!(f, "{}", permission.1))
    }
}
