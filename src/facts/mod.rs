//! What the embedder knows and permits beyond what CLIF says.

mod named;
mod text;

pub use named::NamedCallees;

use cranelift_codegen::ir::{AliasRegion, Block, FuncRef, Function, GlobalValue, Value, ValueDef};

/// What a callee does to memory. Unless [`Facts::may_not_return`] is also stated, it returns and
/// does not trap or throw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Callee {
    /// Touches no memory; its results depend on its arguments alone.
    Pure,
    /// Writes no memory; its results depend on its arguments and on memory.
    ReadOnly,
    /// Reads no memory, and writes only through the argument with this index. What it writes and
    /// returns depends on its arguments alone.
    WritesThrough(usize),
}

/// Where constant data lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// At a symbol, as `symbol_value` gives it.
    Symbol(GlobalValue),
    /// At an absolute address.
    Address(u64),
    /// Where the function's parameter with this index points.
    Param(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Root {
    Constant(u64),
    Param(usize),
    Value(Value),
    Symbol(GlobalValue),
}

/// How to obtain the base or the length of an [`Extent`]: a constant, a parameter, an SSA value or
/// a symbol, followed by any number of loads that cannot fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub(crate) root: Root,
    pub(crate) loads: Vec<(i32, Option<AliasRegion>)>,
}

impl Source {
    /// A fixed value.
    pub fn constant(value: u64) -> Self {
        Source { root: Root::Constant(value), loads: Vec::new() }
    }

    /// The function's parameter with this index.
    pub fn param(index: usize) -> Self {
        Source { root: Root::Param(index), loads: Vec::new() }
    }

    /// An SSA value. The extent then holds wherever the value's definition dominates, and serves
    /// the nests that come after that definition. A length narrower than a pointer is unsigned.
    pub fn value(value: Value) -> Self {
        Source { root: Root::Value(value), loads: Vec::new() }
    }

    /// The address of a symbol. The extent serves the nests that use its `symbol_value`.
    pub fn symbol(symbol: GlobalValue) -> Self {
        Source { root: Root::Symbol(symbol), loads: Vec::new() }
    }

    /// The word at `offset` from this value. Only a call may change that word.
    pub fn load(mut self, offset: i32, region: Option<AliasRegion>) -> Self {
        self.loads.push((offset, region));
        self
    }
}

/// A range of memory that can be read and written without faulting, and that no other thread uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub(crate) base: Source,
    pub(crate) length: Source,
    /// The bytes in one unit of the length.
    pub(crate) element_bytes: u32,
    pub(crate) guard_bytes: u64,
    pub(crate) sandbox: bool,
}

impl Extent {
    /// The `length` bytes from `base`.
    pub fn new(base: Source, length: Source) -> Self {
        Extent::slice(base, length, 1)
    }

    /// The `length` elements of `element_bytes` each from `base`.
    pub fn slice(base: Source, length: Source, element_bytes: u32) -> Self {
        Extent { base, length, element_bytes, guard_bytes: 0, sandbox: false }
    }

    /// Marks the extent as a sandbox, whose accesses must stay confined under speculation even if
    /// they carry no `select_spectre_guard`. At least `guard_bytes` on both sides of it are
    /// reserved and hold nothing.
    pub fn sandbox(mut self, guard_bytes: u64) -> Self {
        self.sandbox = true;
        self.guard_bytes = guard_bytes;
        self
    }
}

/// What a profile says of one loop. A wrong hint can cost speed, but never correctness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoopHint {
    millionths: u32,
    trips: u64,
}

impl LoopHint {
    /// A loop that takes `share` of the program's run time, from 0 to 1 and with its inner loops
    /// included, and typically runs `trips` iterations each time it is entered. A `trips` of 0
    /// means that the count is unknown.
    pub fn new(share: f64, trips: u64) -> Self {
        LoopHint { millionths: (share.clamp(0.0, 1.0) * 1e6).round() as u32, trips }
    }

    /// The loop's share of the run time, to the nearest millionth.
    pub fn share(self) -> f64 {
        f64::from(self.millionths) / 1e6
    }

    /// The typical number of iterations, if it is known.
    pub fn trips(self) -> Option<u64> {
        Some(self.trips).filter(|&trips| trips != 0)
    }
}

/// Facts and permissions for one function. A false fact can cause a miscompile.
///
/// `Display` writes one fact a line, in the form that [`Facts::parse_line`] reads.
///
/// ```
/// use cranelift_codegen::ir::{AliasRegion, FuncRef};
/// use looplift::{Callee, Extent, Facts, Source};
///
/// let heap = AliasRegion::from_u32(0);
/// let mut facts = Facts::new();
/// facts.callee(FuncRef::from_u32(0), Callee::Pure);
/// facts.extent(Some(heap), Extent::new(Source::param(0), Source::param(1)));
/// assert_eq!(facts.to_string(), "pure fn0\nextent region0 param0 param1\n");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    pub(crate) callees: std::collections::BTreeMap<FuncRef, Callee>,
    pub(crate) may_not_return: std::collections::BTreeSet<FuncRef>,
    pub(crate) constants: Vec<(Place, Vec<u8>)>,
    pub(crate) extents: Vec<(Option<AliasRegion>, Extent)>,
    pub(crate) shared_regions: Vec<AliasRegion>,
    pub(crate) shared_loads: Vec<Value>,
    pub(crate) fuel_checks: Vec<FuncRef>,
    pub(crate) polls: Vec<FuncRef>,
    pub(crate) lazy_inits: Vec<FuncRef>,
    pub(crate) faults_are_fatal: bool,
    pub(crate) reassociate_floats: bool,
    pub(crate) fuse_multiply_add: bool,
    pub(crate) drop_spectre_guards: bool,
    pub(crate) memory_libcalls: bool,
    pub(crate) module_share: Option<(u64, u64)>,
    pub(crate) may_recurse: Option<bool>,
    pub(crate) cold: bool,
    pub(crate) loop_hints: std::collections::BTreeMap<Block, LoopHint>,
}

impl Facts {
    /// No facts: only what CLIF itself says.
    pub fn new() -> Self {
        Facts::default()
    }

    /// States what a callee does to memory.
    pub fn callee(&mut self, callee: FuncRef, behaviour: Callee) -> &mut Self {
        self.callees.insert(callee, behaviour);
        self
    }

    /// Weakens [`callee`](Facts::callee): this one may trap, throw or never return.
    pub fn may_not_return(&mut self, callee: FuncRef) -> &mut Self {
        self.may_not_return.insert(callee);
        self
    }

    /// States that `place` always holds `bytes`.
    pub fn constant_data(&mut self, place: Place, bytes: impl Into<Vec<u8>>) -> &mut Self {
        self.constants.push((place, bytes.into()));
        self
    }

    /// States that accesses to `region` cannot fault inside `extent`. `None` means the accesses
    /// that name no region. A region may have several extents.
    pub fn extent(&mut self, region: Option<AliasRegion>, extent: Extent) -> &mut Self {
        self.extents.push((region, extent));
        self
    }

    /// States that another thread may use `region`, so that its accesses stay as they are.
    pub fn shared_region(&mut self, region: AliasRegion) -> &mut Self {
        self.shared_regions.push(region);
        self
    }

    /// States that another thread may change what the load that defines `result` reads. This
    /// covers the load's whole region, or every access with no region if it has none.
    pub fn shared_load(&mut self, result: Value) -> &mut Self {
        self.shared_loads.push(result);
        self
    }

    /// Permits charging fuel ahead. A fuel check branches on `icmp sge fuel, 0` to a path that
    /// calls `refuel` and rejoins; between checks, `fuel` only has constants added to it.
    pub fn fuel_check(&mut self, refuel: FuncRef) -> &mut Self {
        self.fuel_checks.push(refuel);
        self
    }

    /// Permits polling less often: at least once every `poll.interval` innermost iterations. A
    /// poll branches, on a comparison of a shared load with a deadline, to a path that may call
    /// `handler` and rejoins.
    pub fn poll(&mut self, handler: FuncRef) -> &mut Self {
        self.polls.push(handler);
        self
    }

    /// States that `fill` is the slow path of lookups in tables that nothing else changes. A lookup
    /// branches on a loaded element and, if it is zero, calls `fill` and rejoins. What it gives must
    /// depend on the element's address alone, so that one lookup can serve a whole loop.
    pub fn lazy_init(&mut self, fill: FuncRef) -> &mut Self {
        self.lazy_inits.push(fill);
        self
    }

    /// States that nothing observes memory or the trap code after a memory access faults.
    pub fn faults_are_fatal(&mut self) -> &mut Self {
        self.faults_are_fatal = true;
        self
    }

    /// Permits float sums to be added in another order, which changes their rounding.
    pub fn reassociate_floats(&mut self) -> &mut Self {
        self.reassociate_floats = true;
        self
    }

    /// Permits a float product and a sum to become one `fma`, which rounds once.
    pub fn fuse_multiply_add(&mut self) -> &mut Self {
        self.fuse_multiply_add = true;
        self
    }

    /// Permits fast loops that are not confined under speculation.
    pub fn drop_spectre_guards(&mut self) -> &mut Self {
        self.drop_spectre_guards = true;
        self
    }

    /// States that the `Memset` and `Memmove` libcalls can be called.
    pub fn memory_libcalls(&mut self) -> &mut Self {
        self.memory_libcalls = true;
        self
    }

    /// States that this function is `part` of a module of size `whole`, in any one unit, such as
    /// bytes of source. The function then gets that share of the module's allowance of compile
    /// time and code, whatever the order in which functions are compiled.
    pub fn module_share(&mut self, part: u64, whole: u64) -> &mut Self {
        self.module_share = Some((part, whole));
        self
    }

    /// States whether the function can be on the stack twice, which limits how much its frame may
    /// grow. Without this fact, it can if it makes a call.
    pub fn may_recurse(&mut self, may: bool) -> &mut Self {
        self.may_recurse = Some(may);
        self
    }

    /// Hints that the function takes no time worth saving, so that it is not even looked at.
    pub fn cold(&mut self) -> &mut Self {
        self.cold = true;
        self
    }

    /// Gives what a profile says of the loop that `header` heads. A block that heads no loop is
    /// ignored.
    pub fn loop_hint(&mut self, header: Block, hint: LoopHint) -> &mut Self {
        self.loop_hints.insert(header, hint);
        self
    }

    /// Each SSA value that an extent names and `func` has, with what it is an alias of.
    pub(crate) fn named_values(&self, func: &Function) -> Vec<(Value, Value)> {
        const MAX_ALIASES: usize = 64;
        let sources = self.extents.iter().flat_map(|(_, extent)| [&extent.base, &extent.length]);
        let named = sources.filter_map(|source| {
            let Root::Value(stated) = source.root else { return None };
            let valid = |value| Some(value).filter(|&value| func.dfg.value_is_valid(value));
            let original =
                |&value: &Value| valid(func.dfg.value_alias_dest_for_serialization(value)?);
            Some((stated, std::iter::successors(valid(stated), original).take(MAX_ALIASES).last()?))
        });
        named.collect()
    }

    /// Whether the values that facts name would survive the removal of aliases and trivial parameters.
    pub(crate) fn name_only_lasting_values(&self, func: &Function) -> bool {
        let stated = self.named_values(func).into_iter().map(|name| name.0);
        let mut named = stated.chain(self.shared_loads.iter().copied());
        named.all(|value| {
            let (dfg, entry) = (&func.dfg, func.layout.entry_block());
            dfg.value_is_valid(value)
                && dfg.value_is_real(value)
                && !matches!(dfg.value_def(value), ValueDef::Param(block, _) if Some(block) != entry)
        })
    }

    /// Whether the profile gives the loop at least a hundredth of the run time.
    pub(crate) fn is_hot(&self, header: Block) -> bool {
        self.loop_hints.get(&header).is_some_and(|hint| hint.millionths >= 10_000)
    }

    /// Whether it gives the loop less than a thousandth.
    pub(crate) fn is_negligible(&self, header: Block) -> bool {
        self.loop_hints.get(&header).is_some_and(|hint| hint.millionths < 1000)
    }
}
