//! A runtime that looplift plugs into, as its `patch.toml` describes it.

use crate::SOURCES;
use crate::patch::Edit;
use anyhow::{Context, Result, anyhow};
use semver::{Version, VersionReq};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    /// The crate to patch.
    pub backend: String,
    /// The crate of the runtime's own command.
    pub command: Option<String>,
    /// Oldest first.
    #[serde(rename = "release")]
    releases: Vec<Release>,
    #[serde(rename = "edit")]
    pub edits: Vec<Edit>,
}

/// Versions that one feature of the plug-in serves.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Release {
    /// What a user calls them, such as `48`.
    series: String,
    pub versions: VersionReq,
    pub feature: String,
}

impl Host {
    pub fn named(name: &str) -> Result<Host> {
        let all = SOURCES.iter().filter_map(|&(path, text)| {
            Some((path.strip_prefix("jit-harness/")?.strip_suffix("/patch.toml")?, text))
        });
        let names = all.clone().map(|host| host.0).collect::<Vec<_>>().join(", ");
        let (_, text) = (all.into_iter().find(|host| host.0 == name))
            .with_context(|| format!("unknown host `{name}`; the hosts are {names}"))?;
        Ok(toml_edit::de::from_slice(text)?)
    }

    /// The versions that a user means by `text`: one, or the supported ones of a series.
    pub fn requirement(&self, text: &str) -> Result<VersionReq> {
        if let Some(release) = self.releases.iter().find(|release| release.series == text) {
            return Ok(release.versions.clone());
        }
        let version = Version::parse(text).map_err(|_| self.unsupported(text))?;
        self.release(&version)?;
        Ok(VersionReq::parse(&format!("={version}"))?)
    }

    pub fn release(&self, version: &Version) -> Result<&Release> {
        let found = self.releases.iter().find(|release| release.versions.matches(version));
        found.ok_or_else(|| self.unsupported(&version.to_string()))
    }

    pub fn newest(&self) -> &Release {
        self.releases.last().expect("a host has a release")
    }

    fn unsupported(&self, version: &str) -> anyhow::Error {
        let known: Vec<_> = self.releases.iter().map(|r| r.versions.to_string()).collect();
        anyhow!("version {version} is not supported; looplift takes {}", known.join(" or "))
    }
}
