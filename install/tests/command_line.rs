//! The command, run in a new application. It downloads the hosts' back ends and builds nothing.

use std::fs;
use std::process::Command;
use tempfile::TempDir;

const MANIFEST: &str = "[package]\r\nname = 'app' # ours\r\nedition = '2021'\r\n\r\n\
    [lib]\r\npath = 'lib.rs'\r\n\r\n[dependencies]\r\n";

struct Application(TempDir);

impl Application {
    fn new(dependencies: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("Cargo.toml"), [MANIFEST, dependencies].concat()).unwrap();
        Application(directory)
    }

    fn using(host: &str, version: &str) -> Self {
        let features = "default-features = false, features = ['cranelift']";
        Application::new(&format!("{host} = {{ version = '={version}', {features} }}\r\n"))
    }

    /// Runs a command line that must exit with `status`, and returns its two outputs as one.
    #[track_caller]
    fn run(&self, program: &str, line: &str, status: i32) -> String {
        let output =
            Command::new(program).args(line.split(' ')).current_dir(&self.0).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}: {text}");
        text
    }

    #[track_caller]
    fn install(&self, line: &str, status: i32) -> String {
        self.run(env!("CARGO_BIN_EXE_looplift-install"), line, status)
    }

    fn manifest(&self) -> String {
        fs::read_to_string(self.0.path().join("Cargo.toml")).unwrap()
    }
}

#[test]
fn each_supported_version_is_patched_from_the_lock_file() {
    for (host, version, cranelift) in [
        ("wasmtime", "48.0.11", 135),
        ("wasmtime", "48.0.12", 135),
        ("wasmtime", "51.0.2", 138),
        ("wasmer", "7.4.2", 135),
        ("wasmer", "7.5.0", 136),
    ] {
        let backend = if host == "wasmer" { "wasmer-compiler" } else { "wasmtime-internal" };
        let directory = format!("patches/looplift-{host}");
        let patch =
            format!("[patch.crates-io]\n{backend}-cranelift = {{ path = \"{directory}\" }}\n");
        let application = Application::using(host, version);
        let before = application.manifest();
        assert_eq!(application.install(host, 0), patch);
        assert_eq!(application.manifest(), before);
        for _ in 0..2 {
            application.install(&format!("{host} --write"), 0);
            assert_eq!(
                application.manifest(),
                format!("{before}\r\n{}", patch.replace('\n', "\r\n"))
            );
        }
        let runner = application.run(env!("CARGO"), "tree --package looplift-runner --depth 0", 0);
        assert!(runner.contains(concat!("v", env!("CARGO_PKG_VERSION"), "+")), "{runner}");
        let tree = application.run(env!("CARGO"), "tree --package looplift --depth 1", 0);
        assert!(tree.contains(&format!("{directory}/looplift)")), "{tree}");
        assert!(tree.contains(&format!("cranelift-codegen v0.{cranelift}.")), "{tree}");
    }
}

#[test]
fn what_cannot_be_patched_is_refused_and_left_alone() {
    let application =
        Application::new("[patch.crates-io]\nwasmtime-internal-cranelift.path = 'x'\n");
    let directory = application.0.path();
    fs::write(directory.join("Cargo.lock"), "[[package]]\nname = 'app'\nversion = '0.0.0'")
        .unwrap();
    let before = application.manifest();
    for (line, cause) in [
        ("wasm3", "unknown host `wasm3`"),
        ("wasmtime", "Cargo.lock has no wasmtime-internal-cranelift"),
        ("wasmtime 48.0.10", "version 48.0.10 is not supported"),
        ("wasmtime 47", "version 47 is not supported"),
        ("wasmtime 48 --write", "patches wasmtime-internal-cranelift already"),
        ("wasmtime 48 --into .", "files that looplift-install did not make"),
    ] {
        let error = application.install(line, 2);
        assert!(error.contains(cause) && error.lines().count() == 1, "{line}: {error}");
    }
    assert_eq!((application.manifest(), directory.read_dir().unwrap().count()), (before, 2));
}
