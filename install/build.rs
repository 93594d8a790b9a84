//! Embeds the library and each host's plug-in, so that the installed command needs no checkout.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// What Cargo needs to build the library, and the runner that all plug-ins share.
const LIBRARY: [&str; 6] =
    ["Cargo.toml", "LICENSE", "build.rs", "examples", "src", "jit-harness/wasmtime/runner"];

/// The hosts: each is a directory of `jit-harness` that has a `patch.toml`.
const HOSTS: [&str; 2] = ["wasmer", "wasmtime"];

/// What is taken from a host's directory, if it is there.
const PLUGIN: [&str; 3] = ["patch.toml", "adapter", "hook"];

fn main() -> std::io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("it is in the repository");
    let plugins = HOSTS.iter().flat_map(|host| PLUGIN.map(|p| format!("jit-harness/{host}/{p}")));
    let mut table = String::from("&[\n");
    for part in LIBRARY.map(String::from).into_iter().chain(plugins) {
        let part = root.join(part);
        if !part.exists() {
            continue;
        }
        println!("cargo::rerun-if-changed={}", part.display());
        let entries = WalkDir::new(part).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(|entry| entry.file_name() != "target") {
            let path = entry?.into_path();
            if path.is_file() {
                let name = path.strip_prefix(root).expect("the walk started there");
                let name = name.to_string_lossy().replace('\\', "/");
                writeln!(table, "({name:?}, include_bytes!({path:?})),").expect("it is a string");
            }
        }
    }
    let directory = PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it"));
    std::fs::write(directory.join("sources.rs"), table + "]")
}
