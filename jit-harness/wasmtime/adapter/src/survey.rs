//! What a whole module says about each of its functions: its size, and whether it may recurse.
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
use std::collections::HashMap;

/// How the names of WASI's modules start, in preview 1 and in components.
const WASI: [&str; 3] = ["wasi_snapshot_preview1", "wasi_unstable", "wasi:"];

/// The exports that a host calls once, before any other.
const ENTRY_POINTS: [&str; 2] = ["_start", "_initialize"];

const HOST: usize = 0;

pub struct Survey {
    /// For each defined function, the bytes of its body and whether it may recurse.
    functions: Vec<(u64, bool)>,
    /// The size against which a function's share is reckoned.
    whole: u64,
    pub has_loop: bool,
}

impl Survey {
    /// Surveys a module that starts at `offset` in its file.
    pub fn of(wasm: &[u8], offset: u64) -> Survey {
        let mut reader = Reader { successors: vec![Vec::new()], ..Reader::default() };
        // Wasmtime is about to reject a module that does not parse.
        let parsed = Parser::new(0).parse_all(wasm).try_for_each(|section| reader.read(section?));
        reader.add_indirect_calls();
        let cyclic = on_cycle(&reader.successors);
        let describe = |&(node, bytes): &(usize, u64)| (bytes, cyclic[node] || parsed.is_err());
        // A component's size is not known here. Counting all that precedes a module keeps the sum
        // of their shares to the logarithm of their number.
        let whole = offset + reader.looping_bytes;
        let functions = reader.bodies.iter().map(describe).collect();
        Survey { functions, whole, has_loop: reader.looping_bytes > 0 }
    }

    /// Adds the facts about the defined function with this index.
    pub fn describe(&self, index: usize, facts: &mut Facts) {
        let (bytes, may_recurse) = self.functions.get(index).copied().unwrap_or((0, true));
        // A function with no loop of its own may still get one, by inlining or a bulk operation.
        facts.module_share(bytes, self.whole.max(bytes)).may_recurse(may_recurse);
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
    /// For each defined function, its node and the bytes of its body.
    bodies: Vec<(usize, u64)>,
    /// The functions that have a reference.
    referenced: Vec<u32>,
    /// Whether references may come from the host, or go to it.
    open: bool,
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
            TypeRef::Table(_) => self.open = true,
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
        let bytes = body.as_bytes().len() as u64;
        self.bodies.push((node, bytes));
        let with_this_body = self.looping_bytes + bytes;
        for operator in body.get_operators_reader()? {
            match operator? {
                Loop { .. } => self.looping_bytes = with_this_body,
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
                TableGet { .. } | TableSet { .. } | TableFill { .. } | TableGrow { .. } => {
                    self.open = true;
                }
                ArrayNewElem { .. } | ArrayInitElem { .. } => self.open = true,
                _ => {}
            }
        }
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
