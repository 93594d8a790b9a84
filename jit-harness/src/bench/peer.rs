//! The same kernel from its C source, built by clang.

use super::Plan;
use crate::case::Case;
use crate::jit::Program;
use crate::target::Cpu;
use anyhow::{Context, Result, ensure};
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

/// These give clang CLIF's rules for aliasing and floats.
const FLAGS: [&str; 6] = [
    "-O3",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-semantic-interposition",
    "-fPIC",
];

/// A way to run clang.
#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// With the processor's widest vectors
    Native,
    /// With 128-bit vectors, Cranelift's limit
    #[value(name = "128")]
    Narrow,
    /// With no vectors
    Scalar,
    /// With the Polly loop optimizer
    Polly,
}

/// One of LLVM's programs: the one that `variable` names, or else Debian's.
fn tool(variable: &str) -> Command {
    let default = || format!("{}-19", variable.to_lowercase()).into();
    Command::new(std::env::var_os(variable).unwrap_or_else(default))
}

/// Runs a program, and returns its processor time.
fn run(command: &mut Command) -> Result<Duration> {
    let name = command.get_program().display().to_string();
    let start = children_time();
    let output = command.output().with_context(|| {
        format!("cannot run {name}; the variables CLANG, OPT and LLC name LLVM's programs")
    })?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let cause = errors.lines().find(|line| line.contains("error")).unwrap_or(errors.trim());
    ensure!(output.status.success(), "{name} failed: {cause}");
    Ok(children_time() - start)
}

fn clang(source: &Path, cpu: Option<Cpu>) -> Result<Command> {
    let features = match cpu.unwrap_or(Cpu::Native) {
        Cpu::Baseline => None,
        Cpu::Sse42 => Some("-march=x86-64-v2"),
        Cpu::Avx2 => Some("-march=x86-64-v3"),
        Cpu::Avx512 => Some("-march=x86-64-v4"),
        Cpu::Native if cfg!(target_arch = "aarch64") => Some("-mcpu=native"),
        Cpu::Native => Some("-march=native"),
    };
    let mut command = tool("CLANG");
    // An absolute path cannot be taken for an option.
    command.args(FLAGS).args(features).arg(std::path::absolute(source)?);
    Ok(command)
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Peer::Native => "clang",
            Peer::Narrow => "clang-128",
            Peer::Scalar => "clang-scalar",
            Peer::Polly => "polly",
        }
    }

    /// Builds and loads `source`, which must export what the case's setup and benchmarks call. The
    /// library stays loaded until the process ends.
    pub fn build(self, source: &Path, case: &Case, cpu: Option<Cpu>) -> Result<Program> {
        let flags: &[&str] = match self {
            Peer::Native => &[],
            Peer::Narrow => &["-mprefer-vector-width=128"],
            Peer::Scalar => &["-fno-vectorize", "-fno-slp-vectorize"],
            Peer::Polly => &["-mllvm", "-polly", "-mllvm", "-polly-vectorizer=stripmine"],
        };
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("peer.so");
        run(clang(source, cpu)?.args(flags).args(["-shared", "-lm", "-o"]).arg(&path))?;
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the path is a C string, and the library is code that the user asked to run.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        ensure!(!library.is_null(), "{}: cannot load what clang built", source.display());

        let mut entries = vec![0; case.functions.len()];
        let timed = case.checks.iter().filter(|check| check.timed).map(|check| &check.call);
        for call in timed.chain(&case.setup) {
            let name = case.functions[call.function].func.name.to_string();
            let symbol = CString::new(name.trim_start_matches('%'))?;
            // SAFETY: the handle is open and the name is a C string.
            entries[call.function] = unsafe { libc::dlsym(library, symbol.as_ptr()) } as usize;
            ensure!(entries[call.function] != 0, "{}: does not export {name}", source.display());
        }
        Ok(Program::foreign(entries))
    }
}

/// The time of `opt -O3` and `llc -O3` on the unoptimized IR of `source`, less their time on an
/// empty module, which is the cost of starting them. `None` if noise hides the difference.
pub(super) fn llvm_compile_ms(source: &Path, cpu: Option<Cpu>, plan: &Plan) -> Result<Option<f64>> {
    let directory = tempfile::tempdir()?;
    let path = |name: &str, extension: &str| directory.path().join(name).with_extension(extension);
    std::fs::write(path("empty", "c"), "")?;
    let modules = [("kernel", source), ("empty", &path("empty", "c"))];
    for (name, source) in modules {
        let front_end = ["-Xclang", "-disable-llvm-passes", "-emit-llvm", "-c", "-o"];
        run(clang(source, cpu)?.args(front_end).arg(path(name, "bc")))?;
    }
    let times = plan.minima(4, Duration::ZERO, |index| {
        let name = modules[index / 2].0;
        // Rounds start in order, so `opt` has written the input of `llc` before it is needed.
        let (mut command, from, to) = match index % 2 {
            0 => (tool("OPT"), "bc", "opt.bc"),
            _ => (tool("LLC"), "opt.bc", "o"),
        };
        let object = (to == "o").then_some("-filetype=obj");
        run(command.arg("-O3").args(object).arg(path(name, from)).arg("-o").arg(path(name, to)))
    })?;
    Ok(Some(times[0] + times[1] - times[2] - times[3]).filter(|&ms| ms > 0.0))
}

/// The processor time of the child processes that have ended so far.
fn children_time() -> Duration {
    // SAFETY: all zeros is a valid `rusage`, and the pointer is valid for the call.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let duration =
        |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    duration(usage.ru_utime) + duration(usage.ru_stime)
}
