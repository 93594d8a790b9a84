//! Compiles functions and links them in memory.

use super::handlers::{Handler, Handlers};
use super::imports;
use crate::case::{Case, PAGE};
use crate::machine_code;
use anyhow::{Context as _, Result, anyhow, ensure};
use cranelift_codegen::ir::{ExternalName, Function, GlobalValueData, TrapCode};
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_codegen::{CompiledCode, Context};
use cranelift_jit::{ArenaMemoryProvider, JITBuilder, JITModule};
use cranelift_module::{DataDescription, Linkage, Module, ModuleRelocTarget};
use std::collections::HashMap;

/// Every function starts a cache line, so that its speed does not depend on its neighbours' sizes.
const ALIGNMENT: u64 = 64;

/// Compiles one function, with a listing in the result's `vcode` if `disasm`.
pub fn compile(func: Function, isa: &dyn TargetIsa, disasm: bool) -> Result<CompiledCode> {
    let name = func.name.clone();
    let mut context = Context::for_function(func);
    context.set_disasm(disasm);
    let result = crate::panics::catch(|| {
        context.compile(isa, &mut Default::default()).map(drop).map_err(|error| error.inner)
    });
    result
        .map_err(|panic| anyhow!("Cranelift panicked on {name} at {panic}"))?
        .map_err(|error| anyhow!("Cranelift cannot compile {name}: {error}"))?;
    context.take_compiled_code().context("no code")
}

/// The bytes of stack that one call of the function takes.
pub fn frame_size(func: &Function, isa: &dyn TargetIsa) -> Result<u32> {
    let code = compile(func.clone(), isa, false)?;
    let layout = code.buffer.frame_layout().context("no frame layout")?;
    Ok(layout.frame_to_fp_offset + 2 * u32::from(isa.pointer_bytes()))
}

/// Whether Cranelift's own optimizer deletes a store from one of these functions. It deletes one
/// that writes back what was just loaded, although a read-only page would have made it trap.
pub fn loses_a_store(functions: &[Function], isa: &dyn TargetIsa) -> bool {
    let stores = |func: &Function| {
        let insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
        insts.filter(|&inst| func.dfg.insts[inst].opcode().can_store()).count()
    };
    functions.iter().any(|func| {
        let mut context = Context::for_function(func.clone());
        context.optimize(isa, &mut Default::default()).is_ok()
            && stores(&context.func) < stores(func)
    })
}

/// Cranelift's listing of the machine code of each function.
pub fn disassemble(functions: &[Function], isa: &dyn TargetIsa) -> Result<String> {
    let mut text = String::new();
    for func in functions {
        let code = compile(func.clone(), isa, true)?;
        let size = code.code_buffer().len();
        text += &format!("; {}, {size} bytes\n{}\n", func.name, code.vcode.unwrap_or_default());
    }
    Ok(text)
}

/// A case's functions as code that can be called. Dropping it frees the code.
#[derive(Default)]
pub struct Program {
    module: Option<JITModule>,
    entries: Vec<usize>,
    traps: HashMap<usize, TrapCode>,
    pub(super) handlers: Handlers,
    /// The size of each function's machine code.
    pub code_bytes: Vec<usize>,
}

/// Clears `colocated` on what lives outside the module, and may be too far away for it.
fn with_far_imports(func: &Function, is_defined: impl Fn(&str) -> bool) -> Function {
    let mut copy = func.clone();
    let near = |name: &ExternalName| is_defined(&name.display(Some(&func.params)).to_string());
    for callee in copy.dfg.ext_funcs.values_mut() {
        callee.colocated &= near(&callee.name);
    }
    for global in copy.global_values.values_mut() {
        if let GlobalValueData::Symbol { name, colocated, .. } = global {
            *colocated &= near(name);
        }
    }
    copy
}

impl Program {
    /// Compiles `functions`, which are the case's own or stand in for them one for one.
    pub fn new(case: &Case, functions: &[Function], isa: &OwnedTargetIsa) -> Result<Program> {
        let place = |index: usize| format!("{}:{}", case.name, case.functions[index].line);
        Program::link(functions, &case.data, isa, place)
    }

    /// Code that lives elsewhere, with an address for each function of a case.
    pub fn foreign(entries: Vec<usize>) -> Program {
        let mut program = Program::default();
        program.entries = entries;
        program
    }

    /// Compiles and links. `place` says where a function came from, for errors.
    pub fn link(
        functions: &[Function],
        data: &[(String, Vec<u8>)],
        isa: &OwnedTargetIsa,
        place: impl Fn(usize) -> String,
    ) -> Result<Program> {
        // Functions come first and data after them; of two with one name, the first counts.
        let names = functions.iter().map(|func| func.name.to_string());
        let mut symbols = HashMap::new();
        for (index, name) in names.chain(data.iter().map(|data| data.0.clone())).enumerate() {
            symbols.entry(name).or_insert(index);
        }
        let mut compiled = Vec::new();
        for (index, func) in functions.iter().enumerate() {
            let func = with_far_imports(func, |name| symbols.contains_key(name));
            compiled.push(compile(func, &**isa, false).with_context(|| place(index))?);
        }

        let alignment = compiled.iter().map(machine_code::alignment).max().unwrap_or(0);
        ensure!(
            alignment as usize <= PAGE,
            "{}: the harness aligns functions to at most {PAGE} bytes, not {alignment}",
            place(0)
        );
        // One reservation keeps colocated symbols within reach of each other.
        let sizes = compiled.iter().map(|code| code.code_buffer().len());
        let total: usize = sizes
            .chain(data.iter().map(|data| data.1.len()))
            .map(|n| n + 256 + alignment as usize)
            .sum();
        let mut builder =
            JITBuilder::with_isa(isa.clone(), cranelift_module::default_libcall_names());
        builder
            .memory_provider(Box::new(ArenaMemoryProvider::new_with_size(8 * total + (1 << 20))?));
        builder.symbol_lookup_fn(Box::new(imports::lookup));
        let mut program = Program::default();
        let module = program.module.insert(JITModule::new(builder));

        let mut ids = Vec::new();
        for func in functions {
            ids.push(module.declare_anonymous_function(&func.signature)?);
        }
        let mut defined: Vec<ModuleRelocTarget> = ids.iter().map(|&id| id.into()).collect();
        for (_, bytes) in data {
            let id = module.declare_anonymous_data(false, false)?;
            let mut description = DataDescription::new();
            description.define(bytes.as_slice().into());
            description.set_align(ALIGNMENT);
            module.define_data(id, &description)?;
            defined.push(id.into());
        }
        for (index, (func, code)) in functions.iter().zip(&compiled).enumerate() {
            let relocs = machine_code::relocations(code, ids[index], |name| {
                let text = name.display(Some(&func.params)).to_string();
                match symbols.get(&text) {
                    Some(&symbol) => Ok(defined[symbol].clone()),
                    None => import(module, name, &text).with_context(|| place(index)),
                }
            })?;
            let alignment = ALIGNMENT.max(machine_code::alignment(code));
            module.define_function_bytes(ids[index], alignment, code.code_buffer(), &relocs)?;
        }
        crate::panics::catch(|| module.finalize_definitions().map_err(anyhow::Error::from))
            .map_err(|panic| anyhow!("{}: cannot link: {panic}", place(0)))??;

        program.entries =
            ids.iter().map(|&id| module.get_finalized_function(id) as usize).collect();
        for (index, code) in compiled.iter().enumerate() {
            program.record(program.entries[index], code);
        }
        Ok(program)
    }

    /// Notes the size, traps and exception handlers of the function at `entry`.
    fn record(&mut self, entry: usize, code: &CompiledCode) {
        let address = |offset: u32| entry + offset as usize;
        self.code_bytes.push(code.code_buffer().len());
        self.traps.extend(code.buffer.traps().iter().map(|trap| (address(trap.offset), trap.code)));
        for site in code.buffer.call_sites() {
            let handlers = site.exception_handlers.iter().filter_map(|handler| {
                let (tag, at) = machine_code::landing_pad(handler)?;
                Some(Handler { tag, address: address(at), frame_size: site.frame_offset? as usize })
            });
            self.handlers.0.insert(address(site.ret_addr), handlers.collect());
        }
    }

    /// The address of the function with this index.
    pub fn entry(&self, function: usize) -> usize {
        self.entries[function]
    }

    pub(super) fn trap(&self, pc: usize) -> Option<TrapCode> {
        self.traps.get(&pc).copied()
    }
}

/// Declares a name that the case does not define.
fn import(module: &mut JITModule, name: &ExternalName, text: &str) -> Result<ModuleRelocTarget> {
    let symbol = match name {
        ExternalName::LibCall(libcall) => cranelift_module::default_libcall_names()(*libcall),
        _ => text.trim_start_matches('%').to_owned(),
    };
    imports::lookup(&symbol)
        .with_context(|| format!("{text} is in neither the file nor the C library"))?;
    // Only the address matters, and one name may be called with several signatures.
    Ok(module.declare_data(&symbol, Linkage::Import, false, false)?.into())
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Some(module) = self.module.take() {
            // SAFETY: calls borrow the program, so none is in progress.
            unsafe { module.free_memory() };
        }
    }
}
