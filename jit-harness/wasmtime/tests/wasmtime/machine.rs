//! An instance to call, and a pair of them to compare.

use looplift_wasmtime_adapter::{Adapter, Request};
use looplift_wasmtime_host::{Bounds, Mode, Plugin, engine};
use std::sync::Arc;
use wasmtime::{Config, Engine, Extern, ExternType, Func, Instance, Memory, Module};
use wasmtime::{SharedMemory, Store, Trap, Val, ValType};

pub const PAGE: i64 = 65536;

/// The default decisions, then every legal transform under two choices of schedule.
pub const SETTINGS: [&str; 3] = ["verify=1", "verify=1,force=1", "verify=1,force=2,level=numeric"];

/// The usual memory.
pub const ONE_PAGE: &str = r#"(memory $m (export "m") 1)"#;

/// A module of `kernels.wat` after `memories`, which declares `$m`, or else `$dst` and `$src`.
pub fn kernels(memories: &str) -> String {
    let [dst, src] = if memories.contains("$dst") { ["$dst", "$src"] } else { ["$m"; 2] };
    let pointer = if memories.contains("i64") { "i64" } else { "i32" };
    let functions = include_str!("kernels.wat").replace("PTR", pointer);
    format!("(module {memories}\n{})", functions.replace("DST", dst).replace("SRC", src))
}

/// `base` in each bounds mode, each with each of [`SETTINGS`].
pub fn variants(base: Mode) -> impl Iterator<Item = (Mode, &'static str)> {
    Bounds::ALL
        .into_iter()
        .flat_map(move |bounds| SETTINGS.map(|set| (Mode { bounds, ..base }, set)))
}

pub fn adapter(request: &Request) -> Arc<Adapter> {
    Arc::new(Adapter::with_statistics(request.resolve().unwrap().unwrap()))
}

pub fn engine_with(config: &Config, adapter: &Arc<Adapter>) -> Engine {
    engine(config, Some(adapter.clone() as Arc<dyn Plugin>)).unwrap()
}

pub fn optimizing_engine(config: &Config, set: &str) -> Engine {
    engine_with(config, &adapter(&Request { set: Some(set.to_owned()), ..Request::default() }))
}

pub struct Machine {
    pub store: Store<()>,
    pub instance: Instance,
}

impl Machine {
    pub fn new(engine: &Engine, wat: &str) -> Self {
        Machine::instantiate(&Module::new(engine, wat).unwrap())
    }

    /// An instance whose imports, which must be memories, are new.
    pub fn instantiate(module: &Module) -> Self {
        let mut store = Store::new(module.engine(), ());
        let make = |import: wasmtime::ImportType<'_>| match import.ty() {
            ExternType::Memory(ty) if ty.is_shared() => {
                SharedMemory::new(module.engine(), ty).unwrap().into()
            }
            ty => Memory::new(&mut store, ty.unwrap_memory().clone()).unwrap().into(),
        };
        let imports: Vec<Extern> = module.imports().map(make).collect();
        // Initializing an instance is metered too.
        store.set_fuel(u64::MAX).ok();
        store.set_epoch_deadline(1);
        let instance = Instance::new(&mut store, module, &imports).unwrap();
        Machine { store, instance }
    }

    pub fn functions(&self) -> Vec<String> {
        let exports = self.instance.module(&self.store).exports();
        exports.filter(|export| export.ty().func().is_some()).map(|f| f.name().to_owned()).collect()
    }

    /// A function, and `args` in the types that it takes.
    pub fn prepare(&mut self, name: &str, args: &[i64]) -> (Func, Vec<Val>) {
        let func = self.instance.get_func(&mut self.store, name).unwrap();
        let convert = |(ty, &arg)| match ty {
            ValType::I32 => Val::I32(arg as i32),
            _ => Val::I64(arg),
        };
        (func, func.ty(&self.store).params().zip(args).map(convert).collect())
    }

    /// Calls a function that returns an `i64`.
    pub fn call(&mut self, name: &str, args: &[i64]) -> Result<i64, Trap> {
        let (func, args) = self.prepare(name, args);
        let mut result = [Val::I64(0)];
        match func.call(&mut self.store, &args, &mut result) {
            Ok(()) => Ok(result[0].unwrap_i64()),
            Err(error) => Err(error.downcast().unwrap()),
        }
    }

    /// Visits each exported memory, or the first and last page of a huge one.
    fn visit_memories(&mut self, mut visit: impl FnMut(&mut [u8])) {
        let exports = self.instance.exports(&mut self.store).map(|export| export.into_extern());
        for export in exports.collect::<Vec<_>>() {
            let bytes = match &export {
                Extern::Memory(memory) => memory.data_mut(&mut self.store),
                // SAFETY: the bytes are in `UnsafeCell`s, and no other thread has this memory.
                Extern::SharedMemory(memory) => unsafe {
                    let cells = memory.data();
                    std::slice::from_raw_parts_mut(cells.as_ptr().cast_mut().cast(), cells.len())
                },
                _ => continue,
            };
            let (length, page) = (bytes.len(), PAGE as usize);
            if length > 1 << 30 {
                visit(&mut bytes[..page]);
                visit(&mut bytes[length - page..]);
            } else {
                visit(bytes);
            }
        }
    }

    /// Fills the memories with bytes of which about one in forty is zero.
    pub fn reset(&mut self) {
        static PATTERN: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
            let byte = |i: i64| if i % 41 == 20 { 0 } else { ((i * 2_654_435_761) >> 24) as u8 };
            (0..PAGE).map(byte).collect()
        });
        self.visit_memories(|bytes| {
            for page in bytes.chunks_mut(PAGE as usize) {
                page.copy_from_slice(&PATTERN[..page.len()]);
            }
        });
    }

    /// The contents of the memories and of the global `steps`.
    pub fn state(&mut self) -> Vec<u8> {
        let mut state = Vec::new();
        self.visit_memories(|bytes| state.extend_from_slice(bytes));
        if let Some(steps) = self.instance.get_global(&mut self.store, "steps") {
            state.extend(steps.get(&mut self.store).unwrap_i64().to_le_bytes());
        }
        state
    }
}

/// One module on stock Wasmtime and under looplift.
pub struct Pair {
    pub stock: Machine,
    pub optimized: Machine,
    label: String,
}

impl Pair {
    pub fn new(mode: Mode, set: &str, wat: &str) -> Self {
        let mut config = mode.config();
        config.wasm_custom_page_sizes(true);
        Pair::with_config(&config, &mode.to_string(), set, wat)
    }

    pub fn with_config(config: &Config, label: &str, set: &str, wat: &str) -> Self {
        let stock = Machine::new(&engine(config, None).unwrap(), wat);
        let optimized = Machine::new(&optimizing_engine(config, set), wat);
        Pair { stock, optimized, label: format!("{label}, {set}") }
    }

    /// Does `action` to both from a fresh fill. What it returns, and what it leaves, must agree.
    pub fn compare<T: PartialEq + std::fmt::Debug>(
        &mut self,
        what: impl std::fmt::Debug,
        action: impl Fn(&mut Machine) -> T,
    ) -> T {
        let [expected, found] = [&mut self.stock, &mut self.optimized].map(|machine| {
            machine.reset();
            (action(machine), machine.state())
        });
        assert_eq!(found.0, expected.0, "{what:?} ({})", self.label);
        let first = || found.1.iter().zip(&expected.1).position(|(a, b)| a != b);
        assert!(found.1 == expected.1, "{what:?} ({}): byte {:?} differs", self.label, first());
        found.0
    }

    pub fn call(&mut self, name: &str, args: &[i64]) -> Result<i64, Trap> {
        self.compare((name, args), |machine| machine.call(name, args))
    }
}
