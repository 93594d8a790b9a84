//! What Cargo is asked to do. It runs in the current directory, so the user's mirrors apply.

use anyhow::{Context, Result, ensure};
use semver::{Version, VersionReq};
use serde::Deserialize;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A package, as both `cargo metadata` and a lock file list it.
#[derive(Deserialize)]
pub struct Package {
    pub name: String,
    pub version: Version,
    source: Option<String>,
    manifest_path: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Packages {
    #[serde(alias = "package")]
    packages: Vec<Package>,
}

fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.arg("--quiet").output().context("cannot run cargo")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "cargo: {}", errors.trim().trim_start_matches("error: "));
    Ok(String::from_utf8(output.stdout)?)
}

/// The manifest at the root of the current workspace.
pub fn root_manifest() -> Result<PathBuf> {
    let path = output(cargo().args(["locate-project", "--workspace", "--message-format=plain"]))?;
    Ok(path.trim_end_matches(['\r', '\n']).into())
}

/// The packages of the lock file beside `manifest`.
pub fn locked(manifest: &Path) -> Result<Vec<Package>> {
    let path = manifest.with_file_name("Cargo.lock");
    if !path.exists() {
        output(cargo().arg("generate-lockfile").arg("--manifest-path").arg(manifest))?;
    }
    let read = || anyhow::Ok(toml_edit::de::from_slice::<Packages>(&std::fs::read(&path)?)?);
    Ok(read().with_context(|| format!("cannot read {}", path.display()))?.packages)
}

/// Calls `ask` with the manifest of a package that depends on `name` alone, and picks `name` from
/// its answer.
fn resolve(
    name: &str,
    requirement: &VersionReq,
    ask: impl FnOnce(&Path) -> Result<Vec<Package>>,
) -> Result<Package> {
    let scratch = tempfile::tempdir()?;
    let manifest = scratch.path().join("Cargo.toml");
    let text = format!(
        "[package]\nname = 'looplift-install'\nedition = '2021'\n[lib]\npath = 'lib.rs'\n[workspace]\n\
         [dependencies]\n{name} = {{ version = '{requirement}', default-features = false }}\n"
    );
    std::fs::write(&manifest, text)?;
    let packages = ask(&manifest).with_context(|| format!("cannot get {name} {requirement}"))?;
    let found = packages.into_iter().find(|p| p.name == name && p.source.is_some());
    found.with_context(|| format!("Cargo's configuration patches {name} already"))
}

pub fn newest_version(name: &str, requirement: &VersionReq) -> Result<Version> {
    Ok(resolve(name, requirement, locked)?.version)
}

/// The newest version of a crate that meets `requirement`, and where Cargo unpacked it.
pub fn download(name: &str, requirement: &VersionReq) -> Result<(Version, PathBuf)> {
    let package = resolve(name, requirement, |manifest| {
        let options = ["metadata", "--format-version=1", "--manifest-path"];
        let json = output(cargo().args(options).arg(manifest))?;
        Ok(serde_json::from_str::<Packages>(&json)?.packages)
    })?;
    let manifest = package.manifest_path.context("cargo metadata gave no path")?;
    Ok((package.version, manifest.with_file_name("")))
}

/// Installs the crate `command`, with the crate `backend` taken from `path`.
pub fn install(
    command: &str,
    version: &Version,
    backend: &str,
    path: &Path,
    options: &[String],
) -> Result<()> {
    let path = toml_edit::Value::from(path.to_str().context("the path is not UTF-8")?);
    let patch = format!("patch.crates-io.{backend}.path={path}");
    // Without `--force`, Cargo would keep a stock command of the same version and report success.
    // Newer runtimes ask for a newer Rust than they need.
    let defaults = ["--force", "--ignore-rust-version"];
    let status = cargo()
        .args(["install", &format!("{command}@{version}"), "--config", &patch])
        .args(defaults.iter().filter(|&flag| !options.iter().any(|option| option == flag)))
        .args(options)
        .status()
        .context("cannot run cargo")?;
    ensure!(status.success(), "cargo could not install {command} {version}");
    Ok(())
}
