//! `looplift opt`.

use super::output::{is_same_file, note, write_file};
use crate::optimize::optimize;
use crate::{Case, Settings, html, jit, remarks};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  looplift opt in.clif -o out.clif --remarks
  looplift opt in.clif --passes licm,rotate --set verify=1
  looplift opt in.clif --dump-nest -o /dev/null
  looplift opt in.clif --target aarch64 --disasm
  looplift opt in.clif --report report.html -o /dev/null";

/// Print the optimized CLIF
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A CLIF file, or - for standard input
    file: PathBuf,
    /// Write to this file, which is replaced only once the output is complete
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    /// Explain each decision on standard error
    #[arg(long, value_name = "FORMAT", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "text")]
    remarks: Option<Format>,
    /// Print each lifted nest, its dependences, schedule, fast kernel and guard on standard error
    #[arg(long)]
    dump_nest: bool,
    /// Print the machine code in place of the CLIF
    #[arg(long)]
    disasm: bool,
    /// Also write a web page with the loops, the remarks, and the code before and after
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Format {
    Text,
    Json,
}

pub fn main(args: Args) -> Result<ExitCode> {
    if let Some(report) = &args.report {
        let name = report.display();
        ensure!(!is_same_file(report, &args.output), "--report and --output both name {name}");
    }
    let mut case = Case::load(&args.file)?;
    // Nothing is linked here, so libcalls may be colocated if the file says so.
    if case.flags.use_colocated_libcalls() {
        case.settings.set.insert(0, ("use_colocated_libcalls".to_owned(), "true".to_owned()));
    }
    let isa = args.settings.target(&case)?.speed;
    case.verify(&*isa)?;
    let mut options = args.settings.options(&case);
    if args.dump_nest || args.report.is_some() {
        options.set("dump-nest", "1")?;
    }
    if args.remarks.is_some() || args.report.is_some() {
        options.set("hints.check", "1")?;
    }
    let optimized = optimize(&case, &options, &*isa)?;
    if args.dump_nest || args.report.is_none() {
        for (function, report) in case.functions.iter().zip(&optimized.reports) {
            for (header, text) in report.nests() {
                let (line, name) = (function.line_of(*header), &function.func.name);
                note(format!("{}:{line}: {name} {header}\n{text}", case.name));
            }
        }
    }
    match args.remarks {
        Some(Format::Text) => remarks::locate(&case, &optimized.reports).iter().for_each(note),
        Some(Format::Json) => {
            note(serde_json::to_string_pretty(&remarks::locate(&case, &optimized.reports))?);
        }
        None => {}
    }
    let functions = &optimized.functions;
    let text =
        if args.disasm { jit::disassemble(functions, &*isa)? } else { case.print(functions) };
    if let Some(path) = &args.report {
        write_file(path, &html::report(&case, &optimized, &*isa))?;
    }
    write_file(&args.output, &text)?;
    Ok(ExitCode::SUCCESS)
}
