//! Writing to the terminal and to files. `looplift-wasmtime` compiles this file too.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fmt::Display;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Writes to standard output. If the reader has gone, the text is dropped and the command goes on,
/// so that its files and exit status are still right.
pub fn print(text: impl Display) -> Result<()> {
    print_bytes(text.to_string().as_bytes())
}

fn print_bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("standard output"),
    }
}

/// Writes a line to standard error, where a failure to write cannot be reported.
pub fn note(line: impl Display) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Replaces a file in one step, so that it is never left half written. `-` is standard output.
pub fn write_file(path: &Path, bytes: &(impl AsRef<[u8]> + ?Sized)) -> Result<()> {
    let bytes = bytes.as_ref();
    if path == Path::new("-") {
        return print_bytes(bytes);
    }
    let replace = || -> io::Result<()> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            // A device or a pipe must be written to, not replaced.
            return fs::write(path, bytes);
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let directory = path.parent().unwrap_or(&path);
        fs::metadata(directory)?;
        let mut file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(directory)?;
        file.write_all(bytes)?;
        if let Some(old) = old {
            file.as_file().set_permissions(old.permissions())?;
        }
        file.persist(&path)?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Whether [`write_file`] would replace one file for both paths.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let replaced = |path: &Path| {
        if path == Path::new("-") {
            return None;
        }
        let existing = fs::canonicalize(path).ok();
        let new = || {
            let path = std::path::absolute(path).ok()?;
            Some(fs::canonicalize(path.parent()?).ok()?.join(path.file_name()?))
        };
        existing.map_or_else(new, |path| path.is_file().then_some(path))
    };
    replaced(a).is_some_and(|a| Some(a) == replaced(b))
}

/// A bar on standard error, drawn only if that is a terminal.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}");
    let bar = ProgressBar::new(steps as u64).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.expect("a valid template"))
}
