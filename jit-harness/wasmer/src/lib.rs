//! Runs one module in Wasmer with and without looplift, and compares all that a host can see.

mod tunables;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use wasmer::sys::vm::{MemoryStyle, TrapCode};
use wasmer::sys::{Cranelift, EngineBuilder, Features, NativeEngineExt};
use wasmer::{Engine, Extern, Imports, Instance, Memory, Module, Store, Value};

/// A module of the kernels, with two memories that `declarations` name `$a` and `$b`.
pub fn kernels(declarations: &str) -> String {
    let exports = r#"(export "a" (memory $a)) (export "b" (memory $b))"#;
    format!("(module {declarations} {exports} {})", include_str!("kernels.wat"))
}

/// The kernels with one memory.
pub fn kernels_in(declaration: &str) -> String {
    kernels(declaration).replace("$b", "$a")
}

/// A compiler with looplift at `level`, or `off`, whatever the environment says.
pub fn compiler(level: &str, options: &str) -> Cranelift {
    let mut compiler = Cranelift::new();
    compiler.looplift.set(|request| {
        (request.level, request.set) = (Some(level.to_owned()), Some(options.to_owned()));
    });
    compiler
}

/// An engine whose memories all have this style.
pub fn engine(compiler: Cranelift, style: MemoryStyle) -> Engine {
    let mut features = Features::new();
    features.multi_memory(true).threads(true);
    let mut engine: Engine = EngineBuilder::new(compiler).set_features(Some(features)).into();
    engine.set_tunables(tunables::Styled(style));
    engine
}

/// An instance, in a store of its own.
pub struct Machine {
    pub store: Store,
    pub instance: Instance,
    /// Each transform that applied, as `function:pass`.
    pub applied: BTreeSet<String>,
}

impl Machine {
    /// Instantiates `wat`. Imports are memories, and those with one name are one memory.
    pub fn new(mut compiler: Cranelift, style: MemoryStyle, wat: &str) -> Machine {
        let applied = Arc::new(Mutex::new(Vec::new()));
        let log = applied.clone();
        compiler.looplift.observe(move |name, report| {
            let passes = report.remarks().iter().filter(|r| r.applied()).filter_map(|r| r.pass());
            log.lock().unwrap().extend(passes.map(|pass| format!("{name}:{}", pass.name())));
        });
        let mut store = Store::new(engine(compiler, style));
        let module = Module::new(&store, wat).unwrap();
        let mut imports = Imports::new();
        for import in module.imports().memories() {
            if !imports.exists(import.module(), import.name()) {
                let memory = Memory::new(&mut store, *import.ty()).unwrap();
                imports.define(import.module(), import.name(), memory);
            }
        }
        let instance = Instance::new(&mut store, &module, &imports).unwrap();
        let applied = applied.lock().unwrap().drain(..).collect();
        Machine { store, instance, applied }
    }

    /// Fills the memories with words that differ and are finite as floats.
    pub fn fill(&mut self) {
        for (seed, (_, memory)) in self.instance.exports.iter().memories().enumerate() {
            let view = memory.view(&self.store);
            let word = |at: u32| at.wrapping_add(seed as u32).wrapping_mul(2654435761) >> 3;
            let words = 0..(view.data_size() / 4) as u32;
            view.write(0, &words.flat_map(|at| word(at).to_le_bytes()).collect::<Vec<_>>())
                .unwrap();
        }
    }

    pub fn call(&mut self, name: &str, args: &[u32]) -> Result<i32, TrapCode> {
        let args: Vec<Value> = args.iter().map(|&arg| Value::I32(arg as i32)).collect();
        let function = self.instance.exports.get_function(name).unwrap();
        let results = function.call(&mut self.store, &args);
        Ok(results.map_err(|error| error.to_trap().expect("only traps stop a kernel"))?[0]
            .unwrap_i32())
    }

    /// The bytes of each exported memory and global.
    fn state(&mut self) -> Vec<Vec<u8>> {
        let bytes = |(_, export): (_, &Extern)| match export {
            Extern::Memory(memory) => memory.view(&self.store).copy_to_vec().unwrap(),
            Extern::Global(global) => global.get(&mut self.store).to_string().into_bytes(),
            _ => Vec::new(),
        };
        self.instance.exports.iter().map(bytes).collect()
    }
}

/// One module in stock Wasmer, and with looplift.
pub struct Pair {
    pub stock: Machine,
    pub lifted: Machine,
}

impl Pair {
    /// `adjust` may change both compilers.
    pub fn new(
        wat: &str,
        style: MemoryStyle,
        options: &str,
        adjust: impl Fn(&mut Cranelift),
    ) -> Pair {
        let [stock, lifted] = ["off", "default"].map(|level| {
            let mut compiler = compiler(level, options);
            adjust(&mut compiler);
            let mut machine = Machine::new(compiler, style, wat);
            machine.fill();
            machine
        });
        assert!(stock.applied.is_empty());
        Pair { stock, lifted }
    }

    /// Calls both sides, which must end alike and leave the same memories and globals.
    pub fn call(&mut self, name: &str, args: &[u32]) -> Result<i32, TrapCode> {
        let outcome = self.stock.call(name, args);
        assert_eq!(self.lifted.call(name, args), outcome, "{name}{args:?}");
        assert!(
            self.lifted.state() == self.stock.state(),
            "the state after {name}{args:?} differs"
        );
        outcome
    }
}
