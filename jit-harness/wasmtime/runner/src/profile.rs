//! Where a program spent its time, as a file and as hints.
//!
//! A loop is known by the offset of its `loop` instruction, which is the source location of the
//! jump that enters it. That holds in every bounds mode, with or without metering, and after
//! inlining. A profile only ever becomes hints, so a wrong one cannot change what a program does.

use looplift::cranelift_codegen::ir::{Function, InstructionData};
use looplift::{Facts, LoopHint};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

/// The version of the format, which changes when an older reader would misread it.
const VERSION: u32 = 1;

/// The largest file that is read: about a million loops.
const MAX_BYTES: u64 = 128 << 20;

/// A function is cold unless one of its loops has this share of the time or of the iterations.
const HOT_SHARE: f64 = 0.001;

/// One loop's part in a run.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct LoopProfile {
    /// The byte offset of its `loop` instruction.
    pub offset: u32,
    /// Its share of the run time, from 0 to 1, with its inner loops and without its callees.
    pub share: f64,
    /// Its share of all loops' iterations, with its inner loops. A short run has few samples of
    /// its time, and this tells the loops that they missed from those that hardly ran.
    pub iteration_share: f64,
    /// How often it was entered.
    pub entries: u64,
    /// How often its header ran.
    pub iterations: u64,
}

impl LoopProfile {
    /// The mean number of iterations for each entry, or 0 if it never ran.
    pub fn trips(&self) -> u64 {
        self.iterations.saturating_add(self.entries / 2).checked_div(self.entries).unwrap_or(0)
    }
}

/// The loops of one module, or of the modules of one component.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Profile {
    looplift_profile: u32,
    modules: BTreeSet<String>,
    /// In order of offset.
    loops: Vec<LoopProfile>,
}

impl Profile {
    /// A profile of the modules that have these [digests](Profile::digest_of_module).
    pub fn new(modules: BTreeSet<String>, mut loops: Vec<LoopProfile>) -> Self {
        loops.sort_by_key(|lp| lp.offset);
        Profile { looplift_profile: VERSION, modules, loops }
    }

    /// Reads a file that holds [`Profile::to_json`].
    pub fn read(path: &Path) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            looplift_profile: u32,
        }
        let read = || -> Result<Self, Box<dyn std::error::Error>> {
            let mut bytes = Vec::new();
            std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_BYTES {
                return Err(format!("it is larger than {} MiB", MAX_BYTES >> 20).into());
            }
            let version = serde_json::from_slice::<Header>(&bytes)?.looplift_profile;
            if version != VERSION {
                return Err(format!("its format is version {version}, not {VERSION}").into());
            }
            let Profile { modules, loops, .. } = serde_json::from_slice(&bytes)?;
            Ok(Profile::new(modules, loops))
        };
        read().map_err(|error| format!("cannot read the profile {}: {error}", path.display()))
    }

    /// The stored form.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it is plain data") + "\n"
    }

    /// Names a core module that starts at `offset` in its file.
    pub fn digest_of_module(wasm: &[u8], offset: u64) -> String {
        format!("{:x}", Sha256::new_with_prefix(offset.to_le_bytes()).chain_update(wasm).finalize())
    }

    /// Text that differs between any two profiles.
    pub(crate) fn digest(&self) -> String {
        format!("{:x}", Sha256::digest(self.to_json()))
    }

    /// Fails unless the run included this module.
    pub fn check_module(&self, wasm: &[u8], offset: u64) -> Result<(), String> {
        if self.modules.contains(&Profile::digest_of_module(wasm, offset)) {
            return Ok(());
        }
        Err("the profile is of another module; make a new one with `looplift-wasmtime profile`"
            .into())
    }

    /// Adds the hints for `func`, whose source locations must be byte offsets.
    pub fn add_hints(&self, func: &Function, facts: &mut Facts) {
        let mut hot = false;
        for inst in func.layout.blocks().filter_map(|block| func.layout.last_inst(block)) {
            let InstructionData::Jump { destination, .. } = func.dfg.insts[inst] else { continue };
            let offset = func.srcloc(inst).bits();
            if let Ok(at) = self.loops.binary_search_by_key(&offset, |lp| lp.offset) {
                let lp = &self.loops[at];
                let share = lp.share.max(lp.iteration_share);
                hot |= share >= HOT_SHARE;
                let header = destination.block(&func.dfg.value_lists);
                facts.loop_hint(header, LoopHint::new(share, lp.trips()));
            }
        }
        if !hot {
            facts.cold();
        }
    }
}
