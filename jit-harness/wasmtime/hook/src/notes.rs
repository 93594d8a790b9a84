//! What the patched back end keeps about a function, from its translation until it is compiled.

use crate::cranelift_codegen::ir::{AliasRegion, AliasRegionData, Function};
use crate::cranelift_codegen::isa::TargetIsa;
use crate::wasmtime_environ::wasmparser::{
    BinaryReader, FuncToValidate, FuncValidator, FunctionBody, ValidatorId, ValidatorResources,
    WasmModuleResources,
};
use crate::wasmtime_environ::{
    DefinedFuncIndex, FuncKey, FunctionBodyData, ModuleTranslation, StaticModuleIndex, Tunables,
};
use crate::{Body, GcHeap, LoadChain, Memory, Plugin, Survey};
use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

/// What Wasmtime keeps in an alias region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contents {
    /// Globals, tables and other state that only the store's own thread uses.
    StoreState,
    /// A linear memory of the function's own module.
    LinearMemory,
    /// A linear memory that code inlined from another module uses. It may be shared.
    ForeignMemory,
    /// The fields, elements and lengths of GC objects.
    GcHeap,
    /// The bases or the lengths of linear memories.
    MemoryDefinition,
    /// The counter that another thread advances.
    EpochCounter,
    /// Anything else, such as the embedder's own memory.
    Opaque,
}

/// The contents of a function's alias regions, by `user_id`. Where ids are hashes, a region may
/// hold several kinds.
#[derive(Clone, Debug, Default)]
pub struct Regions(BTreeSet<(u32, Contents)>);

impl Regions {
    /// Notes that the region with this id holds `contents`.
    pub fn add(&mut self, id: u32, contents: Contents) {
        self.0.insert((id, contents));
    }

    /// What the region with this id is known to hold.
    pub fn contents(&self, id: u32) -> impl Iterator<Item = Contents> + Clone {
        let first = self.0.range((id, Contents::StoreState)..);
        first.take_while(move |entry| entry.0 == id).map(|entry| entry.1)
    }

    /// Whether any region holds `contents`.
    pub fn any_holds(&self, contents: Contents) -> bool {
        self.0.iter().any(|entry| entry.1 == contents)
    }
}

/// What is known about one function beyond its CLIF.
pub struct Notes {
    module: StaticModuleIndex,
    memories: Vec<Memory>,
    gc_heap: Option<GcHeap>,
    regions: Regions,
    callees: Vec<Arc<Callee>>,
    survey: Survey,
}

/// A function that was translated once more, for a plug-in to inline.
type Callee = (Function, Notes);

impl Notes {
    /// Adds the regions of a function that is inlined into this one.
    pub fn absorb(&mut self, callee: &Notes) {
        for &(id, contents) in &callee.regions.0 {
            let foreign = contents == Contents::LinearMemory && callee.module != self.module;
            self.regions.add(id, if foreign { Contents::ForeignMemory } else { contents });
        }
    }

    /// Makes `func` declare the regions, memories and GC heap of a callee of its own module.
    fn adopt(&mut self, func: &mut Function, callee: Arc<Callee>) {
        let (body, notes) = &*callee;
        let declare =
            |(_, data): (_, &AliasRegionData)| func.dfg.alias_regions.insert(data.clone());
        let regions: Vec<AliasRegion> = body.dfg.alias_regions.iter().map(declare).collect();
        let rename = |region: AliasRegion| regions[region.as_u32() as usize];
        let chain = |chain: &LoadChain| -> LoadChain {
            chain.iter().map(|&(offset, region)| (offset, region.map(rename))).collect()
        };
        for Memory { ty, region, base, length } in &notes.memories {
            let (region, base, length) = (rename(*region), chain(base), chain(length));
            if !self.memories.iter().any(|known| known.base == base) {
                self.memories.push(Memory { ty: *ty, region, base, length });
            }
        }
        if let (None, Some(heap)) = (&self.gc_heap, &notes.gc_heap) {
            self.gc_heap = Some(GcHeap { base: chain(&heap.base), length: chain(&heap.length) });
        }
        self.absorb(notes);
        self.callees.push(callee);
    }

    /// Adds the region of an inlined callee that has no notes.
    pub fn absorb_opaque(&mut self, id: u32) {
        self.regions.add(id, Contents::Opaque);
    }

    /// The function as the plug-in sees it.
    pub fn body<'a>(
        &'a self,
        func: &'a mut Function,
        symbol: &'a str,
        isa: &'a dyn TargetIsa,
        tunables: &'a Tunables,
    ) -> Body<'a> {
        let Notes { memories, regions, survey, .. } = self;
        let (gc_heap, survey) = (self.gc_heap.as_ref(), &**survey);
        let callees = self.callees.iter().map(|callee| &callee.0).collect();
        Body { func, symbol, memories, gc_heap, callees, regions, survey, isa, tunables }
    }
}

/// What is made once for a module, by the first thread that needs it.
#[derive(Default)]
struct Shared {
    survey: OnceLock<Result<Survey, String>>,
    callees: Mutex<HashMap<u32, Option<Arc<Callee>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// Wasmtime does not say when it has finished a module, so what it shares lives for as long as it is
    /// the last that some thread used.
    static LAST_USED: Cell<Option<Arc<Shared>>> = const { Cell::new(None) };
}

/// A plug-in inside an engine.
pub struct Installed {
    /// The plug-in.
    pub plugin: Arc<dyn Plugin>,
    /// Each compile has a validator of its own, whose id is never used again.
    modules: Mutex<HashMap<(ValidatorId, StaticModuleIndex), Weak<Shared>>>,
}

impl Installed {
    /// For a new engine.
    pub fn new(plugin: Arc<dyn Plugin>) -> Self {
        Installed { plugin, modules: Mutex::default() }
    }

    /// The notes on a function of `translation`.
    pub fn notes(
        &self,
        translation: &ModuleTranslation<'_>,
        memories: Vec<Memory>,
        gc_heap: Option<GcHeap>,
        regions: Regions,
    ) -> Result<Notes, String> {
        let (module, shared) = (translation.module_index(), self.shared(translation));
        let survey = || self.plugin.survey(translation.wasm, translation.wasm_module_offset);
        let survey = shared.survey.get_or_init(survey).clone();
        LAST_USED.set(Some(shared));
        Ok(Notes { module, memories, gc_heap, regions, callees: Vec::new(), survey: survey? })
    }

    /// Adds to the notes on `func`, which `validator` has checked, the callees that the plug-in asks
    /// for. One that does not translate is left out, and fails the compile when its own turn comes.
    pub fn add_callees<'data>(
        &self,
        notes: &mut Notes,
        func: &mut Function,
        translation: &ModuleTranslation<'data>,
        validator: &FuncValidator<ValidatorResources>,
        translate: &dyn Fn(FuncKey, FunctionBodyData<'data>) -> Option<Callee>,
    ) {
        let (module, features) = (&translation.module, *validator.features());
        let own = validator.index() - module.num_imported_funcs as u32;
        for (callee, range) in self.plugin.callees(&notes.survey, own) {
            let translated = || {
                let defined = DefinedFuncIndex::from_u32(callee);
                let (index, resources) =
                    (module.func_index(defined).as_u32(), validator.resources().clone());
                let ty = resources.type_index_of_function(index)?;
                let offset = translation.wasm_module_offset + range.start as u64;
                let reader =
                    BinaryReader::new_features(translation.wasm.get(range)?, offset as _, features);
                let validator = FuncToValidate { resources, index, ty, features };
                let input = FunctionBodyData { body: FunctionBody::new(reader), validator };
                translate(FuncKey::DefinedWasmFunction(notes.module, defined), input).map(Arc::new)
            };
            let shared = self.shared(translation);
            let known = lock(&shared.callees).get(&callee).cloned();
            let body = known.unwrap_or_else(translated);
            lock(&shared.callees).insert(callee, body.clone());
            if let Some(body) = body {
                notes.adopt(func, body);
            }
        }
    }

    fn shared(&self, translation: &ModuleTranslation<'_>) -> Arc<Shared> {
        let key = (translation.get_types().as_ref().id(), translation.module_index());
        let mut modules = lock(&self.modules);
        modules.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            modules.retain(|_, shared| shared.strong_count() > 0);
            let shared = Arc::default();
            modules.insert(key, Arc::downgrade(&shared));
            shared
        })
    }
}
