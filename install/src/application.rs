//! The Cargo workspace that the command runs in.

use crate::cargo;
use anyhow::{Context, Result, bail, ensure};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use toml_edit::{DocumentMut, InlineTable, Item, Table};

pub struct Application {
    manifest: PathBuf,
}

/// A manifest's new text.
pub struct Edited {
    path: PathBuf,
    text: String,
}

impl Application {
    pub fn find() -> Result<Application> {
        let manifest = cargo::root_manifest();
        Ok(Application { manifest: manifest.context("run this in an application's workspace")? })
    }

    pub fn root(&self) -> &Path {
        self.manifest.parent().expect("a manifest is in a directory")
    }

    /// The version of the crate `name` that the application uses.
    pub fn locked_version(&self, name: &str) -> Result<String> {
        let packages = cargo::locked(&self.manifest)?.into_iter().filter(|p| p.name == name);
        let lock = self.root().join("Cargo.lock");
        match &packages.map(|package| package.version.to_string()).collect::<Vec<_>>()[..] {
            [version] => Ok(version.clone()),
            [] => bail!("{} has no {name}; does the application use Cranelift?", lock.display()),
            all => bail!("{} has {name} {}; name one version", lock.display(), all.join(" and ")),
        }
    }

    /// The manifest with the crate `name` taken from `path`.
    pub fn with_patch(self, name: &str, path: &str) -> Result<Edited> {
        let edit = || add_patch(&fs::read_to_string(&self.manifest)?, name, path);
        let text = edit().with_context(|| self.manifest.display().to_string())?;
        Ok(Edited { path: self.manifest, text })
    }
}

impl Edited {
    /// Replaces the manifest in one step, so that it is never left half written.
    pub fn save(&self) -> Result<()> {
        let replace = || {
            let path = fs::canonicalize(&self.path)?;
            let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
            file.write_all(self.text.as_bytes())?;
            file.as_file().set_permissions(fs::metadata(&path)?.permissions())?;
            anyhow::Ok(file.persist(path).map(drop)?)
        };
        replace().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The lines that take the crate `name` from `path`.
pub fn patch_lines(name: &str, path: &str) -> String {
    add_patch("", name, path).expect("an empty manifest has no patch yet")
}

fn add_patch(manifest: &str, name: &str, path: &str) -> Result<String> {
    let mut document: DocumentMut = manifest.parse()?;
    let mut table: &mut dyn toml_edit::TableLike = document.as_table_mut();
    for key in ["patch", "crates-io"] {
        let mut new = Table::new();
        new.set_implicit(true);
        let inner = table.entry(key).or_insert(Item::Table(new)).as_table_like_mut();
        table = inner.with_context(|| format!("`{key}` is not a table"))?;
    }
    if let Some(old) = table.get(name) {
        ensure!(old.get("path").and_then(Item::as_str) == Some(path), "it patches {name} already");
        return Ok(manifest.to_owned());
    }
    table.insert(name, toml_edit::value(InlineTable::from_iter([("path", path)])));
    let ending = if manifest.contains("\r\n") { "\r\n" } else { "\n" };
    Ok(document.to_string().lines().flat_map(|line| [line, ending]).collect())
}
