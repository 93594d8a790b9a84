//! Turns a kernel into CLIF, in a given style.
//!
//! The lowered function is its own reference, so two styles need not agree. Lowering only has to
//! keep within the trip counts and the footprint that the kernel has.

mod callees;
mod expr;
mod interrupts;
mod loops;
mod memory;
mod shadows;
mod stmt;

use super::ast::{Kernel, SIZES, Term};
use super::calls::{self, Param};
use super::style::{Style, control};
use crate::fuzz::random::Random;
use cranelift_codegen::ir::types::{I64, I128};
use cranelift_codegen::ir::{
    AbiParam, AliasRegion, AliasRegionData, Block, Endianness, FuncRef, Function, InstBuilder,
    MemFlagsData, StackSlot, StackSlotData, StackSlotKind, Type, UserFuncName, Value,
};
use cranelift_codegen::isa::CallConv;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};

/// The kernel and what it calls, and the directives that belong in front of it.
pub struct Lowered {
    pub text: String,
    pub directives: Vec<String>,
}

/// Where a variable or a counter is kept.
#[derive(Clone, Copy)]
enum Place {
    Variable(Variable),
    Slot(StackSlot, Type),
}

/// A strength-reduced sum of `terms`, which are in bytes, and of an array's base if it has one.
struct Cursor {
    array: Option<usize>,
    terms: Vec<Term>,
    place: Place,
}

/// A loop that is being lowered.
struct Frame {
    counter: Place,
    exit: Block,
    /// Where the next iteration starts, once some statement has asked for it.
    next: Option<Block>,
    /// If going on takes a back edge of its own: the header, and what to add to which places.
    back_edge: Option<(Block, Vec<(Place, Value)>)>,
}

struct Lower<'a> {
    b: FunctionBuilder<'a>,
    random: &'a Random,
    kernel: &'a Kernel,
    style: &'a Style,
    params: Vec<(Param, Value)>,
    vars: Vec<Place>,
    /// The stack slot or the symbol of each array that has one.
    locals: Vec<Option<memory::Local>>,
    cursors: Vec<Cursor>,
    frames: Vec<Frame>,
    /// The block that computes the result.
    done: Block,
    /// The fuel or the deadline.
    limit: Option<Variable>,
    callees: Vec<(&'static str, FuncRef)>,
    directives: Vec<String>,
    /// The text of the functions that the kernel calls.
    helpers: String,
}

pub fn lower(random: &Random, kernel: &Kernel, style: &Style) -> Lowered {
    let mut func = Function::new();
    func.name = UserFuncName::testcase("kernel");
    let signature = calls::signature(kernel, style);
    func.signature.call_conv = CallConv::SystemV;
    func.signature.params = signature.iter().map(|param| AbiParam::new(param.1)).collect();
    func.signature.returns.push(AbiParam::new(I64));
    let mut context = FunctionBuilderContext::new();
    let mut b = FunctionBuilder::new(&mut func, &mut context);
    let (entry, done) = (b.create_block(), b.create_block());
    b.append_block_params_for_function_params(entry);
    b.switch_to_block(entry);
    let params =
        signature.iter().map(|param| param.0).zip(b.block_params(entry).to_vec()).collect();
    let (vars, locals, cursors, frames, callees, directives, helpers, limit) = Default::default();
    let mut lower = Lower {
        b,
        random,
        kernel,
        style,
        params,
        vars,
        locals,
        cursors,
        frames,
        done,
        limit,
        callees,
        directives,
        helpers,
    };
    lower.prologue();
    lower.body(&kernel.body);
    lower.epilogue();
    lower.state_permissions();
    let Lower { mut b, directives, helpers, .. } = lower;
    // `finalize` differs by series, and only adds stack maps, of which there are none.
    b.seal_all_blocks();
    Lowered { text: format!("{}{helpers}", func.display()), directives }
}

impl Lower<'_> {
    fn prologue(&mut self) {
        self.set_up_memory();
        if self.style.sizes_in_memory {
            for size in 0..SIZES {
                let value = self.param(Param::Size(size));
                self.store_control("sizes", value, control::SIZES + 8 * size as i32);
            }
        }
        for first in &self.kernel.vars {
            let value = self.expr(first);
            let place = self.place(value);
            self.vars.push(place);
        }
        self.start_interrupts();
    }

    fn epilogue(&mut self) {
        self.fall_into(self.done);
        let kept = (0..self.vars.len()).filter(|var| !self.kernel.temporaries.contains(var));
        let places: Vec<Place> = kept.map(|var| self.vars[var]).collect();
        let mut results: Vec<Value> = places.into_iter().map(|place| self.get(place)).collect();
        results.extend(self.stack_elements());
        results.extend(self.fuel_left());
        let mut hash = self.int(I64, 0);
        for mut value in results {
            let ty = self.type_of(value);
            if ty.is_float() {
                value = self.b.ins().bitcast(ty.as_int(), MemFlagsData::new(), value);
            }
            if ty.bits() == 128 {
                let flags = MemFlagsData::new().with_endianness(Endianness::Little);
                let whole =
                    if ty == I128 { value } else { self.b.ins().bitcast(I128, flags, value) };
                let (low, high) = self.b.ins().isplit(whole);
                value = self.add(low, high);
            }
            let (value, scaled) = (self.resize(value, I64, false), self.scale(hash, 1_000_003));
            hash = self.add(scaled, value);
        }
        self.b.ins().return_(&[hash]);
    }

    fn state_permissions(&mut self) {
        let permissions = [
            ("faults-are-fatal", if self.style.faults_are_fatal { 100 } else { 0 }),
            ("drop-spectre-guards", 30),
            ("memory-libcalls", 40),
            ("reassociate-floats", if self.kernel.exact_sums { 100 } else { 0 }),
        ];
        for (permission, percent) in permissions {
            if self.random.percent(percent) {
                self.fact(permission);
            }
        }
        // With no such fact, a kernel that makes a call is compiled to measure its frame.
        if let Some(may) = self.random.weighted(&[(16, Some(false)), (1, Some(true)), (3, None)]) {
            self.fact(format_args!("may-recurse {may}"));
        }
        if self.random.percent(4) {
            self.fact(format_args!("module-share 1 {}", self.random.pick(&[10, 100, 10_000])));
        }
        // A profile may say anything.
        for block in (0..self.b.func.dfg.num_blocks()).filter(|_| self.random.percent(2)) {
            let share = self.random.pick(&[0.0, 0.005, 0.3, 1.0]);
            let trips = self.random.pick(&[0, 1, 3, 100, u64::MAX]);
            if self.b.func.layout.is_block_inserted(Block::from_u32(block as u32)) {
                self.fact(format_args!("loop-hint block{block} {share} {trips}"));
            }
        }
    }

    fn fact(&mut self, fact: impl std::fmt::Display) {
        self.directives.push(format!("fact: {fact}"));
    }

    fn param(&self, wanted: Param) -> Value {
        self.params.iter().find(|param| param.0 == wanted).expect("in the signature").1
    }

    fn type_of(&self, value: Value) -> Type {
        self.b.func.dfg.value_type(value)
    }

    fn region(&mut self, name: &str) -> AliasRegion {
        let regions = &mut self.b.func.dfg.alias_regions;
        let known = regions.iter().find(|region| region.1.description == name).map(|found| found.0);
        known.unwrap_or_else(|| {
            let (user_id, description) = (regions.len() as u32, name.to_owned().into());
            regions.insert(AliasRegionData { user_id, description })
        })
    }

    fn slot(&mut self, bytes: u32) -> StackSlot {
        self.b.create_sized_stack_slot(StackSlotData::new(StackSlotKind::ExplicitSlot, bytes, 3))
    }

    /// A new place that holds `first`.
    fn place(&mut self, first: Value) -> Place {
        let ty = self.type_of(first);
        let place = match self.style.variables_in_slots {
            true => Place::Slot(self.slot(ty.bytes()), ty),
            false => Place::Variable(self.b.declare_var(ty)),
        };
        self.set(place, first);
        place
    }

    fn get(&mut self, place: Place) -> Value {
        match place {
            Place::Variable(variable) => self.b.use_var(variable),
            Place::Slot(slot, ty) => self.load_slot(ty, slot, 0),
        }
    }

    fn set(&mut self, place: Place, value: Value) {
        match place {
            Place::Variable(variable) => self.b.def_var(variable, value),
            Place::Slot(slot, _) => self.store_slot(value, slot, 0),
        }
    }

    /// Adds to each place its amount.
    fn advance(&mut self, steps: &[(Place, Value)]) {
        for &(place, amount) in steps {
            let old = self.get(place);
            let new = self.add(old, amount);
            self.set(place, new);
        }
    }

    fn fall_into(&mut self, block: Block) {
        self.b.ins().jump(block, &[]);
        self.b.switch_to_block(block);
    }

    fn branch(&mut self, condition: Value, then: Block, otherwise: Block) {
        let widens = self.style.wasm.is_some() && self.type_of(condition).bits() == 8;
        let condition =
            if widens { self.resize(condition, self.style.index, false) } else { condition };
        self.b.ins().brif(condition, then, &[], otherwise, &[]);
    }

    /// Goes on in a new block if `condition` is `wanted`, and otherwise leaves for `elsewhere`.
    fn proceed_if(&mut self, condition: Value, wanted: bool, elsewhere: Block) {
        let next = self.b.create_block();
        let (then, otherwise) = if wanted { (next, elsewhere) } else { (elsewhere, next) };
        self.branch(condition, then, otherwise);
        self.b.switch_to_block(next);
    }

    /// Runs what `emit` emits only if `condition` is not zero.
    fn when(&mut self, condition: Value, emit: impl FnOnce(&mut Self)) {
        match self.known(condition) {
            Some(0) => {}
            Some(_) => emit(self),
            None => {
                let join = self.b.create_block();
                self.proceed_if(condition, true, join);
                emit(self);
                self.fall_into(join);
            }
        }
    }
}
