//! Addresses, bounds checks and memory flags.

use super::super::ast::{Access, Expr, GATHER_MASK, Home, Op, Term};
use super::super::calls::Param;
use super::super::style::{Lengths, Regions, Stop, Wasm, control};
use super::Lower;
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::types::{I16, I64};
use cranelift_codegen::ir::{
    Endianness, ExternalName, GlobalValue, GlobalValueData, InstBuilder, MemFlagsData, Opcode,
    StackSlot, TrapCode, Type, Value,
};

const STACK_ELEMENTS: u32 = 4;
const TABLE_ELEMENTS: u32 = 8;

/// Sets a flag by its name, which is the same in every series of Cranelift, unlike its setter.
fn with_flag(mut flags: MemFlagsData, name: &str) -> MemFlagsData {
    assert_eq!(flags.set_by_name(name), Ok(true));
    flags
}

/// An array outside the arena.
#[derive(Clone, Copy)]
pub enum Local {
    /// The array, and a twin that takes some of its accesses in a style that leaks slots.
    Stack([StackSlot; 2]),
    Table(GlobalValue),
}

pub struct Address {
    pub pointer: Value,
    pub offset: i32,
    pub flags: MemFlagsData,
}

/// The terms of an index, in bytes.
pub fn in_bytes(access: &Access, ty: Type) -> Vec<Term> {
    let scaled = |term: &Term| Term { coef: term.coef * i64::from(ty.bytes()), ..*term };
    access.index.terms.iter().map(scaled).collect()
}

impl Lower<'_> {
    /// Declares and fills what the accesses need, and states what is known about it.
    pub fn set_up_memory(&mut self) {
        let style = self.style;
        for (number, array) in self.kernel.arrays.iter().enumerate() {
            let local = match array.home {
                Home::Stack => {
                    let slot = self.stack_array(array.ty);
                    let twin = if style.leaks_slots { self.stack_array(array.ty) } else { slot };
                    Some(Local::Stack([slot, twin]))
                }
                Home::Table => Some(self.table(number, array.ty)),
                Home::Pointer(_) | Home::Static(_) => None,
            };
            self.locals.push(local);
            let Home::Pointer(at) = array.home else { continue };
            if style.has_lengths() && style.lengths == Lengths::Slices {
                let slice = control::SLICES + 16 * at as i32;
                self.store_control("slices", self.param(Param::Pointer(at)), slice);
                self.store_control("slices", self.param(Param::Length(at)), slice + 8);
            }
            let region = self.flags(number).alias_region();
            if at == 0 || style.regions == Regions::PerArray {
                let name = region.map_or("none".to_owned(), |region| region.to_string());
                if region.is_some() && self.random.percent(5) {
                    self.fact(format_args!("shared {name}"));
                } else if style.states_extent {
                    let extent = self.extent();
                    self.fact(format_args!("extent {name} {extent}"));
                }
            }
        }
        if style.has_lengths() && style.lengths == Lengths::Cell {
            let cell = self.param(Param::Cell);
            let length = self.int(I16, self.random.pick(&[20, 300, 5000]));
            self.b.ins().store(MemFlagsData::trusted(), length, cell, 0);
        }
    }

    fn extent(&mut self) -> String {
        let Some(wasm) = self.style.wasm else { return "param0 param1".to_owned() };
        let base = format!("param0->{}:{}", control::HEAP_BASE, self.region("base"));
        let bound = match wasm.fixed {
            true => wasm.bound.to_string(),
            false => format!("param0->{}:{}", control::HEAP_BOUND, self.region("bound")),
        };
        let guard =
            if self.style.checks.is_none() || self.random.percent(30) { 32 << 20 } else { 0 };
        format!("{base} {bound} sandbox {guard}")
    }

    pub fn load_slot(&mut self, ty: Type, slot: StackSlot, offset: i32) -> Value {
        let address = self.b.ins().stack_addr(I64, slot, offset);
        self.b.ins().load(ty, MemFlagsData::new().with_notrap(), address, 0)
    }

    pub fn store_slot(&mut self, value: Value, slot: StackSlot, offset: i32) {
        let address = self.b.ins().stack_addr(I64, slot, offset);
        self.b.ins().store(MemFlagsData::new().with_notrap(), value, address, 0);
    }

    fn stack_array(&mut self, ty: Type) -> StackSlot {
        let slot = self.slot(STACK_ELEMENTS * ty.bytes());
        for at in 0..STACK_ELEMENTS {
            let value = self.expr(&Expr::constant(ty, at.into()));
            self.store_slot(value, slot, (at * ty.bytes()) as i32);
        }
        slot
    }

    /// The address of a stack array or of its twin, which may escape on the way.
    fn stack_base(&mut self, slots: [StackSlot; 2]) -> Value {
        let address = |this: &mut Self, at: usize| this.b.ins().stack_addr(I64, slots[at], 0);
        let hidden = |this: &mut Self| {
            let twin = address(this, 1);
            this.b.ins().umax(twin, twin)
        };
        match if self.style.leaks_slots { self.random.below(5) } else { 0 } {
            0 => address(self, 0),
            1 | 2 => address(self, 1),
            3 => hidden(self),
            _ => {
                let (either, first) = (self.b.declare_var(I64), address(self, 0));
                self.b.def_var(either, first);
                self.when(self.param(Param::Scalar), |this| {
                    let twin = hidden(this);
                    this.b.def_var(either, twin);
                });
                self.b.use_var(either)
            }
        }
    }

    /// One element of each stack array.
    pub fn stack_elements(&mut self) -> Vec<Value> {
        let mut elements = Vec::new();
        for (array, local) in self.kernel.arrays.iter().zip(self.locals.clone()) {
            if let Some(Local::Stack(slots)) = local {
                let offset = self.random.below(STACK_ELEMENTS as usize) as u32 * array.ty.bytes();
                for slot in slots {
                    elements.push(self.load_slot(array.ty, slot, offset as i32));
                }
            }
        }
        elements
    }

    fn table(&mut self, number: usize, ty: Type) -> Local {
        let name = format!("table{number}");
        let byte = |_| format!("{:02x}", self.random.pick(&[0, 0, 1, self.random.bits() as u8]));
        let hex: String = (0..TABLE_ELEMENTS * ty.bytes()).map(byte).collect();
        let symbol = self.b.create_global_value(GlobalValueData::Symbol {
            name: ExternalName::testcase(&name),
            offset: 0.into(),
            colocated: false,
            tls: false,
        });
        self.directives.push(format!("data: %{name} {hex}"));
        // A fact may cover the start of the symbol only.
        let known = self.random.pick(&[hex.len(), hex.len(), hex.len(), hex.len() / 2 + 2]);
        self.fact(format_args!("constant {symbol} {}", &hex[..known]));
        Local::Table(symbol)
    }

    /// The context, and the flags and offset that reach `offset` in the control page from it.
    fn control(&mut self, region: &str, offset: i32) -> Address {
        let mut flags = MemFlagsData::trusted();
        if self.style.regions != Regions::None {
            flags.set_alias_region(Some(self.region(region)));
        }
        let context = if self.style.wasm.is_some() { 0 } else { self.style.data as i32 };
        Address { pointer: self.param(Param::Context), offset: offset - context, flags }
    }

    pub fn load_control(&mut self, region: &str, ty: Type, offset: i32) -> Value {
        let Address { pointer, offset, flags } = self.control(region, offset);
        self.b.ins().load(ty, flags, pointer, offset)
    }

    pub fn store_control(&mut self, region: &str, value: Value, offset: i32) {
        let Address { pointer, offset, flags } = self.control(region, offset);
        self.b.ins().store(flags, value, pointer, offset);
    }

    fn flags(&mut self, array: usize) -> MemFlagsData {
        let style = self.style;
        let mut flags = MemFlagsData::new();
        let at = match self.kernel.arrays[array].home {
            Home::Pointer(at) => at,
            Home::Static(_) => 0,
            Home::Stack => return MemFlagsData::trusted(),
            Home::Table => return with_flag(MemFlagsData::trusted(), "readonly"),
        };
        match style.regions {
            Regions::None => {}
            Regions::One => flags.set_alias_region(Some(self.region("heap"))),
            Regions::PerArray => flags.set_alias_region(Some(self.region(&format!("array{at}")))),
        }
        if style.wasm.is_some() {
            flags.set_endianness(Endianness::Little);
        }
        if style.mixes_flags && self.random.percent(50) {
            flags = flags.with_trap_code(Some(TrapCode::unwrap_user(self.random.pick(&[7, 8]))));
        } else if style.notrap[at] {
            flags.set_notrap();
        }
        if style.aligned {
            flags = with_flag(flags, "aligned");
        }
        if style.readonly && !self.kernel.writes(array) {
            flags = with_flag(flags, "readonly");
        }
        flags
    }

    pub fn load(&mut self, element: &Expr, opcode: Opcode, ty: Type) -> Value {
        let Address { pointer, offset, mut flags } = self.address(element);
        if self.style.omits_regions && self.random.percent(60) {
            flags.set_alias_region(None);
        }
        let ins = self.b.ins();
        match opcode {
            Opcode::Uload8 => ins.uload8(ty, flags, pointer, offset),
            Opcode::Sload8 => ins.sload8(ty, flags, pointer, offset),
            Opcode::Uload16 => ins.uload16(ty, flags, pointer, offset),
            Opcode::Sload16 => ins.sload16(ty, flags, pointer, offset),
            Opcode::Uload32 => ins.uload32(flags, pointer, offset),
            Opcode::Sload32 => ins.sload32(flags, pointer, offset),
            _ => ins.load(ty, flags, pointer, offset),
        }
    }

    pub fn store(&mut self, element: &Expr, value: &Expr) {
        let truncates =
            self.style.fuses_conversions && matches!(value.op, Op::Inst(Opcode::Ireduce));
        let value = self.expr(if truncates { &value.args[0] } else { value });
        let Address { pointer, offset, flags } = self.address(element);
        let ins = self.b.ins();
        match (truncates, element.ty.bits()) {
            (false, _) => ins.store(flags, value, pointer, offset),
            (true, 8) => ins.istore8(flags, value, pointer, offset),
            (true, 16) => ins.istore16(flags, value, pointer, offset),
            (true, _) => ins.istore32(flags, value, pointer, offset),
        };
    }

    /// The address of an element, after any check.
    pub fn address(&mut self, element: &Expr) -> Address {
        let Op::Element(access) = &element.op else { unreachable!("only elements have addresses") };
        let (style, bytes) = (self.style, i64::from(element.ty.bytes()));
        let flags = self.flags(access.array);
        let gathered = element.args.first().map(|arg| {
            let value = self.expr(arg);
            self.with(Opcode::Band, value, GATHER_MASK)
        });
        if let (Home::Static(start), Some(wasm)) =
            (self.kernel.arrays[access.array].home, style.wasm)
        {
            let index = self.int(I64, start + access.index.constant * bytes);
            return Address { pointer: self.heap(wasm, index, 0, bytes), offset: 0, flags };
        }
        let local = self.locals[access.array];
        if local.is_some() || style.late_extension.is_some() {
            let start = gathered.map(|value| self.resize(value, style.index, false));
            let index = self.sum(start, &access.index.terms, style.index);
            let index = self.offset(index, access.index.constant);
            if let Some(Local::Table(symbol)) = local
                && self.known(index) == Some(0)
            {
                return self.checked_symbol(symbol, flags);
            }
            let pointer = match local {
                Some(local) => self.local_element(local, index, bytes),
                None => self.indexed_element(access, index, bytes),
            };
            return Address { pointer, offset: 0, flags };
        }

        let terms = in_bytes(access, element.ty);
        let mut pointer = match access.row {
            Some(_) => {
                let row = self.base(access);
                self.sum(Some(row), &terms, I64)
            }
            None => self.walked(Some(access.array), &terms),
        };
        if let Some(gathered) = gathered {
            let gathered = self.resize(gathered, style.pointer(), false);
            let gathered = self.scale(gathered, bytes);
            pointer = self.add(pointer, gathered);
        }
        let constant = access.index.constant * bytes;
        let folds = style.folds_offsets && (constant > 0 || style.wasm.is_none());
        let offset = if folds { constant } else { 0 };
        let pointer = self.offset(pointer, constant - offset);
        match style.wasm {
            Some(wasm) => {
                Address { pointer: self.heap(wasm, pointer, offset, bytes), offset: 0, flags }
            }
            None => Address { pointer, offset: offset as i32, flags },
        }
    }

    fn array_param(&self, array: usize) -> usize {
        let Home::Pointer(at) = self.kernel.arrays[array].home else {
            unreachable!("a local array")
        };
        at
    }

    /// An array's base plus `terms`, from the cursors that already hold parts of that sum.
    pub fn walked(&mut self, mut array: Option<usize>, terms: &[Term]) -> Value {
        let (mut rest, mut parts) = (terms.to_vec(), Vec::new());
        for cursor in self.cursors.iter().rev() {
            let mut left = rest.clone();
            let mut take = |term| left.iter().position(|t| t == term).map(|at| left.remove(at));
            if (cursor.array.is_none() || cursor.array == array)
                && cursor.terms.iter().all(|term| take(term).is_some())
            {
                array = array.filter(|_| cursor.array.is_none());
                rest = left;
                parts.push(cursor.place);
            }
        }
        let mut sum = array.map(|array| self.param(Param::Pointer(self.array_param(array))));
        for place in parts.into_iter().rev() {
            let part = self.get(place);
            sum = Some(sum.map_or(part, |sum| self.add(sum, part)));
        }
        self.sum(sum, &rest, self.style.pointer())
    }

    /// The address of element 0 of a native array, or of its row.
    fn base(&mut self, access: &Access) -> Value {
        let at = self.array_param(access.array);
        if self.style.has_lengths() && self.style.lengths == Lengths::Slices {
            return self.load_control("slices", I64, control::SLICES + 16 * at as i32);
        }
        let base = self.param(Param::Pointer(at));
        let Some(row) = &access.row else { return base };
        // The table holds each row's distance from the base, so one table serves every array.
        let Address { pointer, offset, flags } = self.control("rows", control::ROWS);
        let row = self.affine(row, I64);
        let entry = self.scale(row, 8);
        let entry = self.add(pointer, entry);
        let distance = self.b.ins().load(I64, flags, entry, offset);
        self.add(base, distance)
    }

    fn local_element(&mut self, local: Local, index: Value, bytes: i64) -> Value {
        let (base, count) = match local {
            Local::Stack(slots) => (self.stack_base(slots), STACK_ELEMENTS),
            Local::Table(symbol) => (self.b.ins().symbol_value(I64, symbol), TABLE_ELEMENTS),
        };
        let index = self.with(Opcode::Band, index, (count - 1).into());
        let index = self.resize(index, I64, false);
        let offset = self.scale(index, bytes);
        self.add(base, offset)
    }

    /// A movable access to a symbol, whose address is null unless a check on the way traps.
    fn checked_symbol(&mut self, symbol: GlobalValue, flags: MemFlagsData) -> Address {
        let base = self.b.ins().symbol_value(I64, symbol);
        let (back, zero) = (self.b.ins().ineg(base), self.int(I64, 0));
        let passes = self.param(Param::Scalar);
        let shift = self.b.ins().select(passes, zero, back);
        let pointer = self.b.ins().uadd_overflow_trap(base, shift, TrapCode::INTEGER_OVERFLOW);
        Address { pointer, offset: 0, flags: with_flag(flags, "can_move") }
    }

    fn indexed_element(&mut self, access: &Access, index: Value, bytes: i64) -> Value {
        let (style, at) = (self.style, self.array_param(access.array));
        let outside = style.checks.and_then(|stop| {
            let length = match style.lengths {
                Lengths::Parameters => self.param(Param::Length(at)),
                Lengths::Slices => {
                    self.load_control("slices", style.index, control::SLICES + 16 * at as i32 + 8)
                }
                Lengths::Cell => {
                    let cell = self.param(Param::Cell);
                    self.b.ins().uload16(style.index, MemFlagsData::trusted(), cell, 0)
                }
            };
            use IntCC::*;
            let loose = [UnsignedGreaterThan, SignedGreaterThanOrEqual, Equal];
            let cc = if style.exact_checks {
                UnsignedGreaterThanOrEqual
            } else {
                self.random.pick(&loose)
            };
            let code =
                if at % 2 == 0 { TrapCode::HEAP_OUT_OF_BOUNDS } else { TrapCode::unwrap_user(9) };
            self.check(stop, (cc, index, length), code)
        });
        let base = self.base(access);
        let index = self.resize(index, I64, style.late_extension == Some(true));
        let offset = self.scale(index, bytes);
        let pointer = self.add(base, offset);
        self.confine(outside, pointer)
    }

    /// Wasmtime's address of the `bytes` at `index + offset`.
    fn heap(&mut self, wasm: Wasm, index: Value, offset: i64, bytes: i64) -> Value {
        use IntCC::{UnsignedGreaterThan, UnsignedGreaterThanOrEqual};
        let index = self.resize(index, I64, false);
        let (reach, code) = (offset + bytes, TrapCode::HEAP_OUT_OF_BOUNDS);
        let outside = self.style.checks.and_then(|stop| {
            let bound = match wasm.fixed {
                true => self.int(I64, wasm.bound),
                false => self.load_control("bound", I64, control::HEAP_BOUND),
            };
            let test = match self.style.exact_checks {
                _ if reach == 1 => (UnsignedGreaterThanOrEqual, index, bound),
                false => (UnsignedGreaterThan, index, bound),
                true if wasm.fixed => (UnsignedGreaterThan, index, self.offset(bound, -reach)),
                // Wasmtime takes this form for the memories that may be empty.
                true if wasm.bound % 4096 != 0 && wasm.may_move => {
                    let reach = self.int(I64, reach);
                    (
                        UnsignedGreaterThan,
                        self.b.ins().uadd_overflow_trap(index, reach, code),
                        bound,
                    )
                }
                true => (UnsignedGreaterThan, index, self.with(Opcode::Isub, bound, reach)),
            };
            self.check(stop, test, code)
        });
        let Address { pointer, offset: field, flags } = self.control("base", control::HEAP_BASE);
        let flags = if wasm.may_move { flags } else { with_flag(flags, "readonly") };
        let base = self.b.ins().load(I64, with_flag(flags, "can_move"), pointer, field);
        let pointer = self.b.ins().iadd(base, index);
        let pointer = self.offset(pointer, offset);
        self.confine(outside, pointer)
    }

    /// Stops if the comparison holds, or returns it for [`confine`](Self::confine).
    fn check(
        &mut self,
        stop: Stop,
        (cc, a, b): (IntCC, Value, Value),
        code: TrapCode,
    ) -> Option<Value> {
        let condition = self.compare(if stop == Stop::Trapz { cc.complement() } else { cc }, a, b);
        match stop {
            Stop::Spectre => return Some(condition),
            Stop::Trapz => _ = self.b.ins().trapz(condition, code),
            _ => self.stop_if(stop, condition, code),
        }
        None
    }

    fn confine(&mut self, outside: Option<Value>, pointer: Value) -> Value {
        let Some(outside) = outside else { return pointer };
        let null = self.int(I64, 0);
        self.b.ins().select_spectre_guard(outside, null, pointer)
    }
}
