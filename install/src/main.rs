//! `looplift-install`: puts looplift into an application's WebAssembly runtime.
//!
//! It copies the runtime's Cranelift back end from the registry, adds the lines that call looplift,
//! and tells Cargo to use the copy.

mod application;
mod cargo;
mod host;
mod patch;
mod tree;

use anyhow::{Context, Result, ensure};
use application::Application;
use clap::Parser;
use host::Host;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tree::Tree;

/// The library and the plug-ins, by their paths in the repository.
const SOURCES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// Where they go inside the patched crate.
const SOURCE_DIRECTORY: &str = "looplift";

/// The manifest of the crate whose version joins the key of a runtime's cache.
const RUNNER: &str = "jit-harness/wasmtime/runner/Cargo.toml";

const EXAMPLES: &str = "Examples:
  looplift-install wasmtime --write      in an application that uses Wasmtime
  looplift-install wasmer --write        in one that uses Wasmer
  looplift-install wasmtime 48.0.12      for that version, printing the [patch] lines
  looplift-install wasmtime --command    installs the `wasmtime` command with looplift in it";

/// Puts looplift into an application's WebAssembly runtime
#[derive(Parser)]
#[command(name = "looplift-install", version, after_help = EXAMPLES)]
struct Args {
    /// The runtime: wasmtime or wasmer
    host: String,
    /// Its version (48.0.12), or a series (48) for the newest of that [default: from Cargo.lock]
    #[arg(id = "release", value_name = "VERSION")]
    version: Option<String>,
    /// Add the [patch] lines to the workspace's Cargo.toml, instead of printing them
    #[arg(long)]
    write: bool,
    /// Where to put the patched crate [default: patches/looplift-HOST in the workspace]
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
    /// Install the runtime's own command, with `cargo install`
    #[arg(long, conflicts_with = "write")]
    command: bool,
    /// Depend on this checkout of looplift, instead of on a copy inside the patched crate
    #[arg(long, value_name = "DIR")]
    checkout: Option<PathBuf>,
    /// The crate to link: `adapter` is looplift, and `hook` takes a plug-in at run time
    #[arg(long, value_parser = ["adapter", "hook"], default_value = "adapter")]
    plugin: String,
    /// Options for `cargo install`
    #[arg(last = true, requires = "command")]
    cargo_options: Vec<String>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let install = if args.command { install_command } else { patch_application };
    match Host::named(&args.host).and_then(|host| install(&args, &host)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            note(format_args!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}

/// Writes a line to standard error, where a failure to write cannot be reported.
fn note(line: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "{line}");
}

fn patch_application(args: &Args, host: &Host) -> Result<()> {
    let requirement = match &args.version {
        Some(version) => host.requirement(version)?,
        None => host.requirement(&Application::find()?.locked_version(&host.backend)?)?,
    };
    // The [patch] lines give this path as it is, so a relative one is relative to the workspace.
    let default = Path::new("patches").join(format!("looplift-{}", args.host));
    let (directory, path) = match &args.into {
        Some(directory) => (directory.clone(), std::path::absolute(directory)?),
        None => (Application::find()?.root().join(&default), default),
    };
    let path = path.to_str().context("Cargo takes only paths that are UTF-8")?;
    let edit = |application: Application| application.with_patch(&host.backend, path);
    let manifest = args.write.then(|| Application::find().and_then(edit)).transpose()?;

    let version = prepare(args, host, &requirement, &directory)?;
    let Some(manifest) = manifest else {
        return Ok(write!(std::io::stdout(), "{}", application::patch_lines(&host.backend, path))?);
    };
    manifest.save()?;
    note(format_args!("{} {version} now has looplift in it, from {path}", args.host));
    if Application::find()?.locked_version(&host.backend).ok() != Some(version.to_string()) {
        let name = &args.host;
        note(format_args!("Cargo uses it only after `cargo update {name} --precise {version}`"));
    }
    Ok(())
}

fn install_command(args: &Args, host: &Host) -> Result<()> {
    let command = host.command.as_ref().context("this host has no command to install")?;
    let requirement = match &args.version {
        Some(version) => host.requirement(version)?,
        None => host.newest().versions.clone(),
    };
    // The command pins its back end, and may be published later, so its version decides.
    let version = cargo::newest_version(command, &requirement)?;
    let scratch = tempfile::tempdir()?;
    let directory = args.into.clone().unwrap_or_else(|| scratch.path().join("backend"));
    prepare(args, host, &host.requirement(&version.to_string())?, &directory)?;
    let path = std::path::absolute(directory)?;
    cargo::install(command, &version, &host.backend, &path, &args.cargo_options)
}

/// Makes `directory` a patched copy of the back end, and returns its version.
fn prepare(
    args: &Args,
    host: &Host,
    requirement: &semver::VersionReq,
    directory: &Path,
) -> Result<semver::Version> {
    let (version, source) = cargo::download(&host.backend, requirement)?;
    let mut tree = Tree::read(&source)?;
    let misfit = || format!("the patch does not fit {} {version}", host.backend);
    for edit in host.edits.iter().filter(|edit| edit.is_for(&version)) {
        tree.edit(&edit.file, |text| edit.apply(text)).with_context(misfit)?;
    }

    let root = match &args.checkout {
        Some(checkout) => std::path::absolute(checkout)?,
        None => {
            for (name, bytes) in SOURCES {
                tree.add(&format!("{SOURCE_DIRECTORY}/{name}"), bytes);
            }
            tree.edit(&format!("{SOURCE_DIRECTORY}/{RUNNER}"), stamp)?;
            PathBuf::from(SOURCE_DIRECTORY)
        }
    };
    let plugin = root.join("jit-harness").join(&args.host).join(&args.plugin);
    let missing = args.checkout.is_some() && !plugin.is_dir();
    ensure!(!missing, "{} is not a directory", plugin.display());
    let dependency = toml_edit::InlineTable::from_iter::<[(_, toml_edit::Value); 4]>([
        ("package", format!("looplift-{}-{}", args.host, args.plugin).into()),
        ("path", plugin.to_str().context("Cargo takes only paths that are UTF-8")?.into()),
        ("default-features", false.into()),
        ("features", toml_edit::Array::from_iter([&host.release(&version)?.feature]).into()),
    ]);
    let table = dependency.into_table();
    tree.edit("Cargo.toml", |text| Ok(format!("{text}\n[dependencies.looplift-plugin]\n{table}")))?;
    tree.write(directory).with_context(|| format!("cannot write {}", directory.display()))?;
    Ok(version)
}

/// Adds a hash of the sources to a manifest's version. Two commits may have one version, and code
/// that the older one left in a cache must not outlive an upgrade.
fn stamp(manifest: &str) -> Result<String> {
    let mut document: toml_edit::DocumentMut = manifest.parse()?;
    let version = &mut document["package"]["version"];
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(SOURCES);
    *version = format!("{}+{hash:016x}", version.as_str().context("it has no version")?).into();
    Ok(document.to_string())
}
