//! Settings from environment variables and from a command line.

use crate::Profile;
use crate::output::Format;
use looplift::{Facts, Options, Pass};
use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

const TRACE_GUARDS: &str = "trace-guards";

type Grant = fn(&mut Facts) -> &mut Facts;

/// What `LOOPLIFT_PERMIT` may name.
const PERMISSIONS: [(&str, Grant); 2] = [
    ("reassociate-floats", Facts::reassociate_floats),
    ("fuse-multiply-add", Facts::fuse_multiply_add),
];

/// Settings as text, each under the name of its variable.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// `LOOPLIFT`: `off`, or a level.
    pub level: Option<String>,
    /// `LOOPLIFT_PASSES`: the only transforms to run, between commas.
    pub passes: Option<String>,
    /// `LOOPLIFT_DISABLE`: transforms not to run, between commas.
    pub disable: Option<String>,
    /// `LOOPLIFT_SET`: `key=value` pairs, between commas.
    pub set: Option<String>,
    /// `LOOPLIFT_PERMIT`: ways in which float results may change, between commas.
    pub permit: Option<String>,
    /// `LOOPLIFT_LIMIT`: the number of rewrites after which an engine stops rewriting.
    pub limit: Option<String>,
    /// `LOOPLIFT_REMARKS`: `text` or `json`.
    pub remarks: Option<String>,
    /// `LOOPLIFT_DUMP`: a directory for the CLIF of each function that has a loop.
    pub dump: Option<PathBuf>,
    /// `LOOPLIFT_PROFILE`: a file that `looplift-wasmtime profile` wrote.
    pub profile: Option<PathBuf>,
}

/// A [`Request`] that has been checked.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) options: Options,
    pub(crate) limited: bool,
    pub(crate) remarks: Option<Format>,
    pub(crate) dump: Option<PathBuf>,
    /// For each of [`PERMISSIONS`], whether it is given.
    permitted: [bool; 2],
    traces_guards: bool,
    profile: Option<Arc<Profile>>,
}

impl Settings {
    /// The profile to take hints from.
    pub fn profile(&self) -> Option<&Profile> {
        self.profile.as_deref()
    }

    /// Whether the bodies of callees are of any use.
    pub fn inlines(&self) -> bool {
        self.options.is_enabled(Pass::Inline)
    }

    /// `facts`, with the user's permissions.
    pub(crate) fn permitted<'a>(&self, facts: &'a Facts) -> Cow<'a, Facts> {
        let mut facts = Cow::Borrowed(facts);
        for ((_, grant), _) in PERMISSIONS.iter().zip(self.permitted).filter(|entry| entry.1) {
            grant(facts.to_mut());
        }
        facts
    }

    /// Whether guards call `%looplift_guard`, which no runtime can link.
    pub fn traces_guards(&self) -> bool {
        self.traces_guards
    }

    /// The same settings with `trace-guards=1`.
    pub fn tracing_guards(mut self) -> Self {
        self.options.set(TRACE_GUARDS, "1").expect("it is an option");
        Settings { traces_guards: true, ..self }
    }

    /// Text that differs whenever the output may, for the key of a runtime's cache.
    pub fn cache_key(&self) -> String {
        let profile = self.profile().map(Profile::digest);
        let Settings { options, permitted, .. } = self;
        format!("looplift {} {options:?} {permitted:?} {profile:?}", env!("CARGO_PKG_VERSION"))
    }
}

impl Request {
    /// Reads the environment. An empty variable counts as unset.
    pub fn from_env() -> Self {
        let raw = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| raw(name).map(|value| value.to_string_lossy().into_owned());
        Request {
            level: text("LOOPLIFT"),
            passes: text("LOOPLIFT_PASSES"),
            disable: text("LOOPLIFT_DISABLE"),
            set: text("LOOPLIFT_SET"),
            permit: text("LOOPLIFT_PERMIT"),
            limit: text("LOOPLIFT_LIMIT"),
            remarks: text("LOOPLIFT_REMARKS"),
            dump: raw("LOOPLIFT_DUMP").map(PathBuf::from),
            profile: raw("LOOPLIFT_PROFILE").map(PathBuf::from),
        }
    }

    /// Checks the request and creates the dump directory. `None` means that looplift is off.
    pub fn resolve(&self) -> Result<Option<Settings>, String> {
        if self.level.as_deref() == Some("off") {
            return Ok(None);
        }
        let mut pairs: Vec<(&str, &str)> = vec![("hints.plug-in", "1")];
        pairs.extend(self.remarks.as_ref().map(|_| ("hints.check", "1")));
        pairs.extend(self.level.as_deref().map(|level| ("level", level)));
        for pair in items(&self.set) {
            pairs.push(pair.split_once('=').ok_or(format!("expected key=value, found `{pair}`"))?);
        }
        pairs.extend(self.limit.as_deref().map(|limit| ("limit", limit)));
        // A level resets everything else, so it goes first.
        pairs.sort_by_key(|pair| pair.0 != "level");

        let mut options = Options::default();
        for (key, value) in &pairs {
            options.set(key, value).map_err(|error| error.to_string())?;
        }
        if self.passes.is_some() {
            options.enable_only(&passes(&self.passes)?);
        }
        for pass in passes(&self.disable)? {
            options.enable(pass, false);
        }
        let names = PERMISSIONS.map(|permission| permission.0);
        if let Some(name) = items(&self.permit).find(|name| !names.contains(name)) {
            return Err(format!("unknown permission `{name}`; they are {}", names.join(", ")));
        }
        let permitted = names.map(|name| items(&self.permit).any(|item| item == name));
        let remarks = self.remarks.as_deref().map(Format::parse).transpose()?;
        let profile = self.profile.as_deref().map(Profile::read).transpose()?.map(Arc::new);
        if let Some(directory) = &self.dump {
            std::fs::create_dir_all(directory)
                .map_err(|error| format!("cannot create {}: {error}", directory.display()))?;
        }
        let limited = pairs.iter().any(|pair| pair.0 == "limit");
        let tracing = pairs.iter().rfind(|pair| pair.0 == TRACE_GUARDS);
        let traces_guards = tracing.is_some_and(|pair| pair.1.parse() != Ok(0));
        let dump = self.dump.clone();
        Ok(Some(Settings { options, limited, remarks, dump, permitted, traces_guards, profile }))
    }
}

fn items(list: &Option<String>) -> impl Iterator<Item = &str> {
    list.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

fn passes(list: &Option<String>) -> Result<Vec<Pass>, String> {
    let unknown = |name| {
        let known: Vec<&str> = Pass::ALL.iter().map(|pass| pass.name()).collect();
        format!("unknown pass `{name}`; the passes are {}", known.join(", "))
    };
    let names = items(list).filter(|&name| name != "none");
    names.map(|name| Pass::from_name(name).ok_or_else(|| unknown(name))).collect()
}
