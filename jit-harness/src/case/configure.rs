//! Combines a case's own settings with those of the command line, which take precedence.

use super::Case;
use crate::settings::{Settings, is_option};
use crate::target::{self, Target};
use anyhow::Result;
use looplift::Options;

impl Settings {
    /// The library options for `case`: its own directives, then these settings.
    pub fn options(&self, case: &Case) -> Options {
        let layers = [&case.settings, self];
        let mut options = Options::default();
        // A level resets everything else, so it goes first wherever it was written.
        for layer in layers {
            let set = layer.set.iter().filter(|entry| entry.0 == "level").map(|entry| &entry.1);
            for level in set.chain(&layer.level) {
                options.set("level", level).expect("checked when parsed");
            }
        }
        for layer in layers {
            for (key, value) in layer.set.iter().filter(|(key, _)| is_option(key) && key != "level")
            {
                options.set(key, value).expect("checked when parsed");
            }
            if let Some(passes) = &layer.passes {
                options.enable_only(passes);
            }
            for &pass in &layer.disable {
                options.enable(pass, false);
            }
        }
        options
    }

    /// The machines that `case` is for, never none. Those that can run here come first.
    pub fn targets(&self, case: &Case) -> Result<Vec<Target>> {
        let flags = case.settings.set.iter().chain(&self.set).filter(|entry| !is_option(&entry.0));
        let flags: Vec<_> = flags.cloned().collect();
        let builders = if self.target.is_some() || self.cpu.is_some() || case.isas.is_empty() {
            vec![target::builder(self.target.clone(), self.cpu)?]
        } else {
            let listed = case.isas.iter();
            listed.map(|isa| cranelift_codegen::isa::Builder::from_target_isa(&**isa)).collect()
        };
        let targets = builders.into_iter().map(|isa| Target::new(isa, &case.flags, &flags));
        let mut targets = targets.collect::<Result<Vec<_>>>()?;
        targets.sort_by_cached_key(|target| target.runs_here().is_err());
        Ok(targets)
    }

    /// The first of [`targets`](Settings::targets).
    pub fn target(&self, case: &Case) -> Result<Target> {
        Ok(self.targets(case)?.swap_remove(0))
    }
}
