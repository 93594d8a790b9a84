//! The machine that code is compiled for.

use anyhow::{Result, anyhow, bail};
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable, Flags, SetError};
use target_lexicon::{Architecture, Triple};

/// A level of processor features. All but the first and last are for x86-64.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    Baseline,
    #[value(name = "sse4.2")]
    Sse42,
    Avx2,
    Avx512,
    Native,
}

/// One machine, at the two optimization levels that the oracle compares.
#[derive(Clone)]
pub struct Target {
    /// At `opt_level=speed`, unless the user set another level.
    pub speed: OwnedTargetIsa,
    /// At `opt_level=none`.
    pub none: OwnedTargetIsa,
}

/// What the harness needs whatever the file says: calls that the JIT can link, any signature, and
/// no verifier inside the timed compile, since inputs and outputs are verified on their own.
const FIXED_FLAGS: [(&str, &str); 8] = [
    ("opt_level", "speed"),
    ("enable_verifier", "false"),
    ("is_pic", "false"),
    ("use_colocated_libcalls", "false"),
    ("probestack_strategy", "inline"),
    ("preserve_frame_pointers", "true"),
    ("enable_llvm_abi_extensions", "true"),
    ("enable_multi_ret_implicit_sret", "true"),
];

pub(crate) fn default_flags() -> Flags {
    Flags::new(settings::builder())
}

pub(crate) fn parse_triple(text: &str) -> Result<Triple> {
    let triple: Triple = text.parse().map_err(|error| anyhow!("{error}"))?;
    isa::lookup(triple.clone())?;
    Ok(triple)
}

/// Whether `key` is a shared flag or a flag of some architecture. A bad value is an error.
pub(crate) fn is_flag(key: &str, value: &str) -> Result<bool> {
    let isas = isa::ALL_ARCHITECTURES.iter().filter_map(|name| isa::lookup_by_name(name).ok());
    let shared = settings::builder().set(key, value);
    for result in std::iter::once(shared).chain(isas.map(|mut isa| isa.set(key, value))) {
        match result {
            Ok(()) => return Ok(true),
            Err(SetError::BadName(_)) => {}
            Err(error) => bail!("`{key}` cannot be `{value}`: {error}"),
        }
    }
    Ok(false)
}

/// The host with its own features by default; a named target starts from its baseline.
pub fn builder(triple: Option<Triple>, cpu: Option<Cpu>) -> Result<isa::Builder> {
    let cpu = cpu.unwrap_or(if triple.is_some() { Cpu::Baseline } else { Cpu::Native });
    let triple = triple.unwrap_or_else(Triple::host);
    let architecture = triple.architecture;
    let mut isa = isa::lookup(triple)?;
    let presets: &[&str] = match cpu {
        Cpu::Baseline => &[],
        Cpu::Native if architecture == Triple::host().architecture => {
            cranelift_native::infer_native_flags(&mut isa).map_err(|error| anyhow!(error))?;
            &[]
        }
        _ if cpu == Cpu::Native || architecture != Architecture::X86_64 => {
            bail!("this --cpu does not apply to {architecture}")
        }
        Cpu::Sse42 => &["x86-64-v2"],
        Cpu::Avx2 => &["x86-64-v3", "has_avx"],
        _ => &["x86-64-v4", "has_avx", "has_avx512f"],
    };
    for preset in presets {
        isa.enable(preset)?;
    }
    Ok(isa)
}

impl Target {
    /// This machine, with all of its features.
    pub fn host() -> Result<Target> {
        Target::new(builder(None, None)?, &default_flags(), &[])
    }

    /// `isa` with a file's `shared` flags, then `overrides`. An override that is neither a shared
    /// flag nor one of this architecture's is ignored.
    pub fn new(
        mut isa: isa::Builder,
        shared: &Flags,
        overrides: &[(String, String)],
    ) -> Result<Target> {
        let mut flags = settings::builder();
        for flag in shared.iter() {
            flags.set(flag.name, &flag.value_string())?;
        }
        for (key, value) in FIXED_FLAGS {
            flags.set(key, value)?;
        }
        for (key, value) in overrides {
            match flags.set(key, value).or_else(|_| isa.set(key, value)) {
                Ok(()) | Err(SetError::BadName(_)) => {}
                Err(error) => bail!("`{key}` cannot be `{value}`: {error}"),
            }
        }
        let speed = isa.finish(Flags::new(flags.clone()))?;
        flags.set("opt_level", "none")?;
        Ok(Target { speed, none: isa.finish(Flags::new(flags))? })
    }

    /// If this machine cannot run the target's code, why: a phrase such as "is for s390x".
    pub fn runs_here(&self) -> Result<(), String> {
        let architecture = self.speed.triple().architecture;
        if architecture != Triple::host().architecture {
            return Err(format!("is for {architecture}"));
        }
        let host = Target::host().map_err(|error| format!("needs a supported host: {error}"))?;
        let pairs = self.speed.isa_flags().into_iter().zip(host.speed.isa_flags());
        for (wanted, present) in pairs.filter(|pair| pair.0.name.starts_with("has_")) {
            if wanted.as_bool() == Some(true) && present.as_bool() == Some(false) {
                return Err(format!("needs {}, which this processor lacks", wanted.name));
            }
        }
        Ok(())
    }
}
