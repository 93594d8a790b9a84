//! What a whole module says about each of its functions: its size, whether it may recurse, and the
//! small functions that its loops call.
//!
//! The call graph has a node for each function, one for each shape of signature, and one for the
//! host, which stands for everything outside the module.
//!
//! - An indirect call reaches the functions of its shape that have a reference.
//! - An import reaches the host, except WASI's, which never call back.
//! - The host reaches the exports, except `_start` and `_initialize`, which it calls once.
//! - If references can cross the module's boundary, an indirect call also reaches the host, and the
//!   host also reaches every function that has a reference.

use looplift::Facts;
use looplift_runner::on_cycle;
use looplift_wasmtime_hook::wasmtime_environ::wasmparser::{
    CompositeInnerType, ConstExpr, ElementItems, ExternalKind, FunctionBody, Operator, Parser,
    Payload, Result, TableInit, TypeRef, ValType,
};
use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;

/// How the names of WASI's modules start, in preview 1 and in components.
const WASI: [&str; 3] = ["wasi_snapshot_preview1", "wasi_unstable", "wasi:"];

/// The exports that a host calls once, before any other.
const ENTRY_POINTS: [&str; 2] = ["_start", "_initialize"];

const HOST: usize = 0;

/// A larger body would not fit `inline.max-size`, and is not translated for inlining.
const MAX_CALLEE_BYTES: usize = 400;

/// A function that the module defines.
struct Defined {
    node: usize,
    /// Where its body lies in the module.
    range: Range<usize>,
    has_loop: bool,
    /// The defined functions that it calls directly: in its loops, if it has any.
    callees: Vec<u32>,
    may_recurse: bool,
}

pub struct Survey {
    functions: Vec<Defined>,
    /// The size against which a function's share is reckoned.
    whole: u64,
    /// The mean size of a body with a loop.
    mean: u64,
    pub has_loop: bool,
    /// Whether its tables keep the elements that they start with.
    pub has_constant_tables: bool,
}

impl Survey {
    /// Surveys a module that starts at `offset` in its file.
    pub fn of(wasm: &[u8], offset: u64) -> Survey {
        let mut reader = Reader { successors: vec![Vec::new()], ..Reader::default() };
        // Wasmtime is about to reject a module that does not parse.
        let parsed = Parser::new(0).parse_all(wasm).try_for_each(|section| reader.read(section?));
        reader.add_indirect_calls();
        let cyclic = on_cycle(&reader.successors);
        let mut functions = reader.bodies;
        functions.iter_mut().for_each(|it| it.may_recurse = cyclic[it.node] || parsed.is_err());
        // A component's size is not known here. Counting all that precedes a module keeps the sum
        // of their shares to the logarithm of their number.
        let whole = offset + reader.looping_bytes;
        let looping = functions.iter().filter(|it| it.has_loop).count() as u64;
        let mean = reader.looping_bytes / looping.max(1);
        let has_constant_tables = !reader.tables_change && parsed.is_ok();
        Survey { functions, whole, mean, has_loop: reader.looping_bytes > 0, has_constant_tables }
    }

    /// Adds the facts about the defined function with this index.
    pub fn describe(&self, index: usize, facts: &mut Facts) {
        let Some(function) = self.functions.get(index) else {
            facts.module_share(0, 1).may_recurse(true);
            return;
        };
        // Half of the allowance goes by size and half in equal parts, since a small kernel earns
        // too little growth of its own. A function with no loop may get one by a bulk operation.
        let part = function.range.len() as u64 + if function.has_loop { self.mean } else { 0 };
        facts.module_share(part, (2 * self.whole).max(part)).may_recurse(function.may_recurse);
    }

    /// The small functions with no loop that this one's loops call, and that those call in turn.
    /// Their bytes are bounded by the caller's own, and so is the work of finding them.
    pub fn small_callees(&self, index: u32) -> Vec<(u32, Range<usize>)> {
        let caller = self.functions.get(index as usize).filter(|it| it.has_loop && !it.may_recurse);
        let Some(caller) = caller else { return Vec::new() };
        let mut room = MAX_CALLEE_BYTES + 2 * caller.range.len();
        let (mut pending, mut seen) = (VecDeque::from(caller.callees.clone()), HashSet::new());
        let mut found = Vec::new();
        while let Some(index) = pending.pop_front() {
            let Some(callee) = self.functions.get(index as usize) else { continue };
            let fits = callee.range.len() <= MAX_CALLEE_BYTES.min(room);
            if fits && !callee.has_loop && seen.insert(index) {
                room -= callee.range.len();
                pending.extend(&callee.callees);
                found.push((index, callee.range.clone()));
            }
        }
        found
    }
}

/// A signature's parameters and results. References count as one type, so that a subtype has the
/// shape of its supertype.
type Shape = [Vec<ValType>; 2];

#[derive(Default)]
struct Reader {
    successors: Vec<Vec<usize>>,
    shapes: HashMap<Shape, usize>,
    /// For each type, the node of its shape.
    types: Vec<usize>,
    /// For each function, its own node and that of its shape.
    functions: Vec<(usize, usize)>,
    imported: usize,
    bodies: Vec<Defined>,
    /// The functions that have a reference.
    referenced: Vec<u32>,
    /// Whether references may come from the host, or go to it.
    open: bool,
    /// Whether the module or its host may change a table.
    tables_change: bool,
    /// The bytes of the bodies that have a loop, among which the allowance is shared.
    looping_bytes: u64,
}

impl Reader {
    fn read(&mut self, section: Payload<'_>) -> Result<()> {
        match section {
            Payload::TypeSection(groups) => {
                for group in groups {
                    group?.types().for_each(|ty| self.add_type(&ty.composite_type.inner));
                }
            }
            Payload::ImportSection(imports) => {
                for import in imports.into_imports() {
                    let import = import?;
                    self.add_import(import.module, import.ty);
                }
            }
            Payload::FunctionSection(types) => {
                for ty in types {
                    self.add_function(ty?);
                }
            }
            Payload::TableSection(tables) => {
                for table in tables {
                    if let TableInit::Expr(initial) = table?.init {
                        self.read_constant(&initial)?;
                    }
                }
            }
            Payload::GlobalSection(globals) => {
                for global in globals {
                    let global = global?;
                    self.open |= global.ty.content_type.is_reference_type();
                    self.read_constant(&global.init_expr)?;
                }
            }
            Payload::ExportSection(exports) => {
                for export in exports {
                    let export = export?;
                    self.open |= export.kind == ExternalKind::Table;
                    self.tables_change |= export.kind == ExternalKind::Table;
                    let called =
                        matches!(export.kind, ExternalKind::Func | ExternalKind::FuncExact);
                    if called && !ENTRY_POINTS.contains(&export.name) {
                        self.add_call(HOST, export.index);
                    }
                }
            }
            Payload::ElementSection(segments) => {
                for segment in segments {
                    self.read_elements(segment?.items)?;
                }
            }
            Payload::CodeSectionEntry(body) => self.read_body(&body)?,
            _ => {}
        }
        Ok(())
    }

    fn add_type(&mut self, ty: &CompositeInnerType) {
        let erase = |&ty: &ValType| if ty.is_reference_type() { ValType::FUNCREF } else { ty };
        let shape = match ty {
            CompositeInnerType::Func(func) => {
                [func.params(), func.results()].map(|types| types.iter().map(erase).collect())
            }
            _ => Shape::default(),
        };
        let node = *self.shapes.entry(shape).or_insert_with(|| {
            self.successors.push(Vec::new());
            self.successors.len() - 1
        });
        self.types.push(node);
    }

    fn add_import(&mut self, module: &str, ty: TypeRef) {
        match ty {
            TypeRef::Func(ty) | TypeRef::FuncExact(ty) => {
                let node = self.add_function(ty);
                self.imported += 1;
                if !WASI.iter().any(|start| module.starts_with(start)) {
                    self.successors[node].push(HOST);
                }
            }
            TypeRef::Table(_) => (self.open, self.tables_change) = (true, true),
            TypeRef::Global(global) => self.open |= global.content_type.is_reference_type(),
            TypeRef::Memory(_) | TypeRef::Tag(_) => {}
        }
    }

    fn add_function(&mut self, ty: u32) -> usize {
        let node = self.successors.len();
        self.successors.push(Vec::new());
        self.functions.push((node, self.shape(ty)));
        node
    }

    fn shape(&self, ty: u32) -> usize {
        self.types.get(ty as usize).copied().unwrap_or(HOST)
    }

    fn add_call(&mut self, caller: usize, callee: u32) {
        self.successors[caller].extend(self.functions.get(callee as usize).map(|callee| callee.0));
    }

    fn read_elements(&mut self, items: ElementItems<'_>) -> Result<()> {
        match items {
            ElementItems::Functions(all) => {
                all.into_iter().try_for_each(|index| index.map(|i| self.referenced.push(i)))
            }
            ElementItems::Expressions(_, all) => {
                all.into_iter().try_for_each(|constant| self.read_constant(&constant?))
            }
        }
    }

    fn read_constant(&mut self, constant: &ConstExpr<'_>) -> Result<()> {
        for operator in constant.get_operators_reader() {
            if let Operator::RefFunc { function_index } = operator? {
                self.referenced.push(function_index);
            }
        }
        Ok(())
    }

    fn read_body(&mut self, body: &FunctionBody<'_>) -> Result<()> {
        use Operator::*;
        let Some(&(node, _)) = self.functions.get(self.imported + self.bodies.len()) else {
            return Ok(());
        };
        #[allow(clippy::useless_conversion, reason = "offsets are `u64` in Wasmtime 51")]
        let (start, bytes): (usize, _) =
            (body.range().start.try_into().unwrap_or(0), body.as_bytes().len());
        // The number of open blocks, and how many there were around the outermost open loop.
        let (mut depth, mut around_loop, mut has_loop) = (0i32, None, false);
        let mut calls = Vec::new();
        for operator in body.get_operators_reader()? {
            let operator = operator?;
            if let Call { function_index } = operator {
                let defined = function_index.checked_sub(self.imported as u32);
                calls.extend(defined.map(|index| (index, around_loop.is_some())));
            }
            match operator {
                Block { .. } | If { .. } | Try { .. } | TryTable { .. } => depth += 1,
                Loop { .. } => {
                    (around_loop, has_loop) = (around_loop.or(Some(depth)), true);
                    depth += 1;
                }
                End | Delegate { .. } => {
                    depth -= 1;
                    around_loop = around_loop.filter(|&around| around < depth);
                }
                // A tail call frees its caller's frame, but its callee may return to one that stays.
                Call { function_index } | ReturnCall { function_index } => {
                    self.add_call(node, function_index);
                }
                CallIndirect { type_index, .. } | ReturnCallIndirect { type_index, .. } => {
                    let shape = self.shape(type_index);
                    self.successors[node].push(shape);
                }
                CallRef { type_index } | ReturnCallRef { type_index } => {
                    let shape = self.shape(type_index);
                    self.successors[node].push(shape);
                    self.open = true;
                }
                // A reference that is a value can go anywhere.
                RefFunc { function_index } => {
                    self.referenced.push(function_index);
                    self.open = true;
                }
                TableSet { .. } | TableFill { .. } | TableGrow { .. } => {
                    (self.open, self.tables_change) = (true, true);
                }
                TableCopy { .. } | TableInit { .. } => self.tables_change = true,
                TableGet { .. } | ArrayNewElem { .. } | ArrayInitElem { .. } => self.open = true,
                _ => {}
            }
        }
        self.looping_bytes += if has_loop { bytes as u64 } else { 0 };
        let callees = calls.iter().filter(|call| call.1 == has_loop).map(|call| call.0).collect();
        let range = start..start + bytes;
        self.bodies.push(Defined { node, range, has_loop, callees, may_recurse: true });
        Ok(())
    }

    fn add_indirect_calls(&mut self) {
        let referenced = self.referenced.iter().filter_map(|&at| self.functions.get(at as usize));
        for &(node, shape) in referenced {
            self.successors[shape].push(node);
            self.successors[HOST].extend(self.open.then_some(node));
        }
        for &shape in self.shapes.values() {
            self.successors[shape].extend(self.open.then_some(HOST));
        }
    }
}
