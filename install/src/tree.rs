//! A directory's files, held in memory until all of them are right.

use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// Marks a directory as one that may be replaced.
const MARKER: &str = ".looplift-install";

#[derive(PartialEq)]
pub struct Tree(BTreeMap<PathBuf, Vec<u8>>);

impl Tree {
    pub fn read(directory: &Path) -> Result<Tree> {
        let mut files = BTreeMap::new();
        for entry in WalkDir::new(directory) {
            let path = entry?.into_path();
            if path.is_file() {
                files.insert(path.strip_prefix(directory)?.to_owned(), fs::read(&path)?);
            }
        }
        Ok(Tree(files))
    }

    pub fn add(&mut self, name: &str, bytes: &[u8]) {
        self.0.insert(name.into(), bytes.to_vec());
    }

    pub fn edit(&mut self, name: &str, edit: impl FnOnce(&str) -> Result<String>) -> Result<()> {
        let bytes = self.0.get_mut(Path::new(name)).with_context(|| format!("no file {name}"))?;
        *bytes = edit(std::str::from_utf8(bytes)?).with_context(|| name.to_owned())?.into_bytes();
        Ok(())
    }

    /// Replaces `directory` as a whole, if it is missing, empty or was written like this before.
    pub fn write(mut self, directory: &Path) -> Result<()> {
        self.add(MARKER, b"looplift-install made this directory, and replaces all of it.\n");
        let directory = &fs::canonicalize(directory).or_else(|_| std::path::absolute(directory))?;
        if directory.exists() {
            let ours = directory.join(MARKER).exists() || directory.read_dir()?.next().is_none();
            ensure!(ours, "it holds files that looplift-install did not make");
            // Cargo goes by modification times, so an unchanged copy must stay as it is.
            if Tree::read(directory)? == self {
                return Ok(());
            }
        }
        let parent = directory.parent().context("it has no parent")?;
        fs::create_dir_all(parent)?;
        let scratch = tempfile::tempdir_in(parent)?;
        let staged = scratch.path().join("new");
        for (name, bytes) in &self.0 {
            let path = staged.join(name);
            fs::create_dir_all(path.parent().expect("it was joined to one"))?;
            fs::write(path, bytes)?;
        }
        if directory.exists() {
            fs::rename(directory, scratch.path().join("old"))?;
        }
        Ok(fs::rename(staged, directory)?)
    }
}
