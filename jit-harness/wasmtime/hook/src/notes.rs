//! What the patched back end keeps about a function, from its translation until it is compiled.

use crate::cranelift_codegen::ir::Function;
use crate::cranelift_codegen::isa::TargetIsa;
use crate::wasmtime_environ::wasmparser::ValidatorId;
use crate::wasmtime_environ::{ModuleTranslation, StaticModuleIndex, Tunables};
use crate::{Body, Memory, Plugin, Survey};
use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

/// What Wasmtime keeps in an alias region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contents {
    /// Globals, tables and other state that only the store's own thread uses.
    StoreState,
    /// A linear memory of the function's own module.
    LinearMemory,
    /// A linear memory that code inlined from another module uses. It may be shared.
    ForeignMemory,
    /// The bases or the lengths of linear memories.
    MemoryDefinition,
    /// The counter that another thread advances.
    EpochCounter,
    /// Anything else, such as the GC heap or the embedder's own memory.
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
    regions: Regions,
    survey: Survey,
}

impl Notes {
    /// Adds the regions of a function that is inlined into this one.
    pub fn absorb(&mut self, callee: &Notes) {
        for &(id, contents) in &callee.regions.0 {
            let foreign = contents == Contents::LinearMemory && callee.module != self.module;
            self.regions.add(id, if foreign { Contents::ForeignMemory } else { contents });
        }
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
        Body { func, symbol, memories, regions, survey: &**survey, isa, tunables }
    }
}

/// A module's survey, made by the first thread that needs it.
type Pending = OnceLock<Result<Survey, String>>;

thread_local! {
    /// Wasmtime does not say when it has finished a module, so a survey lives for as long as it is
    /// the last that some thread used.
    static LAST_USED: Cell<Option<Arc<Pending>>> = const { Cell::new(None) };
}

/// A plug-in inside an engine.
pub struct Installed {
    /// The plug-in.
    pub plugin: Arc<dyn Plugin>,
    /// Each compile has a validator of its own, whose id is never used again.
    surveys: Mutex<HashMap<(ValidatorId, StaticModuleIndex), Weak<Pending>>>,
}

impl Installed {
    /// For a new engine.
    pub fn new(plugin: Arc<dyn Plugin>) -> Self {
        Installed { plugin, surveys: Mutex::default() }
    }

    /// The notes on a function of `translation`.
    pub fn notes(
        &self,
        translation: &ModuleTranslation<'_>,
        memories: Vec<Memory>,
        regions: Regions,
    ) -> Result<Notes, String> {
        let module = translation.module_index();
        let pending = self.pending((translation.get_types().as_ref().id(), module));
        let survey = || self.plugin.survey(translation.wasm, translation.wasm_module_offset);
        let survey = pending.get_or_init(survey).clone();
        LAST_USED.set(Some(pending));
        Ok(Notes { module, memories, regions, survey: survey? })
    }

    fn pending(&self, key: (ValidatorId, StaticModuleIndex)) -> Arc<Pending> {
        let mut surveys = self.surveys.lock().unwrap_or_else(PoisonError::into_inner);
        surveys.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            surveys.retain(|_, survey| survey.strong_count() > 0);
            let pending = Arc::default();
            surveys.insert(key, Arc::downgrade(&pending));
            pending
        })
    }
}
