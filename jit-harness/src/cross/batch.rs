//! Packs compiled cases into an aarch64 object file, with a script that tells the driver what to run.
//!
//! The object exports one table, `looplift_entries`, with the address of every function and
//! trampoline. The script names them by their index in it; `driver.c` describes its lines.

use crate::case::{Arg, Call, Case, Expected};
use crate::jit::{compile, trampoline};
use crate::machine_code;
use crate::target::{self, Target};
use anyhow::{Result, ensure};
use cranelift_codegen::CompiledCode;
use cranelift_codegen::ir::{ExternalName, Function, Signature};
use cranelift_module::{
    DataDescription, FuncId, Linkage, Module, ModuleRelocTarget, default_libcall_names,
};
use cranelift_object::{ObjectBuilder, ObjectModule};
use std::collections::HashMap;
use std::fmt::Write;

const ALIGNMENT: u64 = 16;

pub struct Compiled {
    pub func: Function,
    pub code: CompiledCode,
}

pub struct Batch {
    module: ObjectModule,
    entries: Vec<FuncId>,
    trampolines: HashMap<Signature, usize>,
    script: String,
}

impl Batch {
    pub fn new() -> Result<Batch> {
        let isa = target::builder(Some(target::parse_triple("aarch64-unknown-linux-gnu")?), None)?;
        let isa = Target::new(isa, &target::default_flags(), &[])?.none;
        let module = ObjectModule::new(ObjectBuilder::new(isa, "cases", default_libcall_names())?);
        Ok(Batch {
            module,
            entries: Vec::new(),
            trampolines: HashMap::new(),
            script: String::new(),
        })
    }

    /// Adds the checks of case number `index`, for each version of its functions.
    pub fn add(&mut self, index: usize, case: &Case, versions: &[Vec<Compiled>]) -> Result<()> {
        let mut data = Vec::new();
        for (name, bytes) in &case.data {
            let id = self.module.declare_anonymous_data(false, false)?;
            let mut description = DataDescription::new();
            description.define(bytes.as_slice().into());
            description.set_align(ALIGNMENT);
            self.module.define_data(id, &description)?;
            data.push((name.clone(), id.into()));
        }
        let mut script = format!("case {index} {}\n", case.memory);
        for range in &case.read_only {
            writeln!(script, "read-only {} {}", range.start, range.end)?;
        }
        let mut firsts = Vec::new();
        for functions in versions {
            firsts.push(self.define(functions, &data, &mut script)?);
        }
        for (number, check) in case.checks.iter().enumerate() {
            if check.expected == Expected::Hangs {
                continue;
            }
            for (version, &first) in firsts.iter().enumerate() {
                writeln!(script, "begin {number} {version}")?;
                for setup in &case.setup {
                    self.invoke("setup", case, setup, first, &mut script)?;
                }
                self.invoke("call", case, &check.call, first, &mut script)?;
            }
        }
        self.script += &script;
        Ok(())
    }

    fn invoke(
        &mut self,
        verb: &str,
        case: &Case,
        call: &Call,
        first: usize,
        script: &mut String,
    ) -> Result<()> {
        let signature = &case.functions[call.function].func.signature;
        ensure!(call.args.len() + signature.returns.len() <= 256, "too many parameters to emulate");
        if !self.trampolines.contains_key(signature) {
            let func = trampoline(signature, self.module.isa().default_call_conv());
            let code = compile(func.clone(), self.module.isa(), false)?;
            let entry = self.define(&[Compiled { func, code }], &[], script)?;
            self.trampolines.insert(signature.clone(), entry);
        }
        let (through, callee) = (self.trampolines[signature], first + call.function);
        write!(
            script,
            "{verb} {through} {callee} {} {}",
            call.args.len(),
            signature.returns.len()
        )?;
        for arg in &call.args {
            match *arg {
                Arg::Bits(bits) => write!(script, " 0 {} {}", bits as u64, bits >> 64)?,
                Arg::Arena(offset) => write!(script, " 1 {} 0", offset as u64)?,
            }
        }
        Ok(writeln!(script)?)
    }

    /// Defines functions that may call each other. Returns the entry of the first.
    fn define(
        &mut self,
        functions: &[Compiled],
        data: &[(String, ModuleRelocTarget)],
        script: &mut String,
    ) -> Result<usize> {
        let (first, mut symbols) = (self.entries.len(), Vec::new());
        for Compiled { func, .. } in functions {
            let id = self.module.declare_anonymous_function(&func.signature)?;
            self.entries.push(id);
            symbols.push((func.name.to_string(), id.into()));
        }
        symbols.extend_from_slice(data);
        for (entry, Compiled { func, code }) in (first..).zip(functions) {
            let id = self.entries[entry];
            let relocs =
                machine_code::relocations(code, id, |name| self.resolve(name, func, &symbols))?;
            let alignment = ALIGNMENT.max(machine_code::alignment(code));
            self.module.define_function_bytes(id, alignment, code.code_buffer(), &relocs)?;
            for trap in code.buffer.traps() {
                writeln!(script, "trap {entry} {} {}", trap.offset, trap.code.as_raw())?;
            }
            for site in code.buffer.call_sites() {
                for handler in site.exception_handlers {
                    if let Some((None | Some(0), at)) = machine_code::landing_pad(handler) {
                        writeln!(script, "handler {entry} {} {at}", site.ret_addr)?;
                    }
                }
            }
        }
        Ok(first)
    }

    fn resolve(
        &mut self,
        name: &ExternalName,
        func: &Function,
        symbols: &[(String, ModuleRelocTarget)],
    ) -> Result<ModuleRelocTarget> {
        let text = name.display(Some(&func.params)).to_string();
        if let Some((_, defined)) = symbols.iter().find(|symbol| symbol.0 == text) {
            return Ok(defined.clone());
        }
        let symbol = match name {
            ExternalName::LibCall(libcall) => default_libcall_names()(*libcall),
            _ => text.trim_start_matches('%').to_owned(),
        };
        // Only the address matters, and one name may be called with several signatures.
        let signature = self.module.make_signature();
        Ok(self.module.declare_function(&symbol, Linkage::Import, &signature)?.into())
    }

    /// The object file and the script.
    pub fn finish(mut self) -> Result<(Vec<u8>, String)> {
        let mut table = DataDescription::new();
        table.define(vec![0; 8 * (self.entries.len() + 1)].into());
        table.set_align(8);
        for (offset, &id) in (0..).step_by(8).zip(&self.entries) {
            let function = self.module.declare_func_in_data(id, &mut table);
            table.write_function_addr(offset, function);
        }
        let id = self.module.declare_data("looplift_entries", Linkage::Export, true, false)?;
        self.module.define_data(id, &table)?;
        Ok((self.module.finish().emit()?, self.script))
    }
}
