//! The parts that templates are put together from: arrays, variables, indices and loops.

use super::ast::*;
use super::style::Style;
use super::wild::Wild;
use crate::fuzz::random::Random;
use cranelift_codegen::ir::types::{F32, F64, I8, I16, I32, I64};
use cranelift_codegen::ir::{Opcode, Type};
use std::cell::{Cell, RefCell};

/// The most expressions that the copies of an unrolled body may hold together.
const MAX_UNROLLED: usize = 64;

/// A kernel in the making. Methods take `&self`, so that they nest.
pub struct Draft<'a> {
    pub random: &'a Random,
    pub style: &'a Style,
    pub kernel: RefCell<Kernel>,
    /// The type of most elements.
    pub lane: Type,
    /// The number of loops around what is being drafted.
    pub depth: Cell<usize>,
    /// What the loops around a one-dimensional template add to its indices.
    pub origin: RefCell<Affine>,
    /// The sizes that are constants in the code.
    fixed: [Option<i64>; SIZES],
    mixes_types: bool,
    /// The factor that this program's loops are unrolled by.
    unroll: i64,
}

impl<'a> Draft<'a> {
    pub fn new(random: &'a Random, style: &'a Style) -> Self {
        let share = random.pick(&[0, 0, 0, 0, 40, 100]);
        let mut fixed = [None; SIZES];
        for count in &mut fixed[..COUNTS] {
            *count = random.percent(share).then(|| super::calls::count(random, 18).max(1));
        }
        fixed[PITCH] = random.percent(share).then(|| random.pick(&[8, 18, 20, 24, 32]));
        let unrolls = random.percent(if style.wasm.is_some() { 50 } else { 6 });
        Draft {
            random,
            style,
            kernel: RefCell::default(),
            lane: random.pick(&[I8, I8, I16, I32, I32, I32, I64, I64, F32, F32, F64, F64]),
            depth: Cell::new(0),
            origin: RefCell::default(),
            fixed,
            mixes_types: random.percent(25),
            unroll: if unrolls { random.pick(&[2, 2, 2, 3, 4, 4, 5, 8]) } else { 1 },
        }
    }

    pub fn size(&self, size: usize) -> Affine {
        self.fixed[size].map_or_else(|| Affine::size(size), Affine::from)
    }

    pub fn any_count(&self) -> Affine {
        self.size(self.random.below(COUNTS))
    }

    /// The type of one more array or variable.
    pub fn element_type(&self) -> Type {
        match self.mixes_types && self.random.percent(60) {
            true => self.random.pick(&[I8, I8, I16, I16, I32, I32, I64, F32, F64]),
            false => self.lane,
        }
    }

    /// The type that arithmetic on elements of type `ty` is done in.
    pub fn promoted(&self, ty: Type) -> Type {
        if ty.bits() < 32 && (self.style.wasm.is_some() || self.random.percent(40)) {
            I32
        } else {
            ty
        }
    }

    pub fn int_type(&self) -> Type {
        if self.lane.is_int() { self.lane } else { self.random.pick(&[I8, I16, I32, I64]) }
    }

    fn pointers(&self) -> Vec<usize> {
        let arrays = &self.kernel.borrow().arrays;
        (0..arrays.len()).filter(|&at| matches!(arrays[at].home, Home::Pointer(_))).collect()
    }

    pub fn declare(&self, ty: Type, home: Home) -> usize {
        let arrays = &mut self.kernel.borrow_mut().arrays;
        arrays.push(Array { ty, home });
        arrays.len() - 1
    }

    /// A new array, or an old one of any type once the pointers have run out.
    pub fn array_of(&self, ty: Type) -> usize {
        match self.pointers() {
            all if all.len() == POINTERS => self.random.pick(&all),
            some => self.declare(ty, Home::Pointer(some.len())),
        }
    }

    pub fn array(&self) -> usize {
        self.array_of(self.element_type())
    }

    /// An array that may already be in use.
    pub fn some_array(&self) -> usize {
        let old = self.pointers();
        if old.is_empty() || self.random.percent(55) {
            self.array()
        } else {
            self.random.pick(&old)
        }
    }

    pub fn at(&self, array: usize, index: impl Into<Affine>) -> Expr {
        let ty = self.kernel.borrow().arrays[array].ty;
        Expr::leaf(ty, Op::Element(Access { array, index: index.into(), row: None }))
    }

    /// An element of a one-dimensional template's array.
    pub fn item(&self, array: usize, index: impl Into<Affine>) -> Expr {
        let origin = if array == 1 { Affine::default() } else { self.origin.borrow().clone() };
        self.at(array, origin + index)
    }

    pub fn variable(&self, first: Expr) -> Expr {
        let vars = &mut self.kernel.borrow_mut().vars;
        let var = Expr::leaf(first.ty, Op::Var(vars.len()));
        vars.push(first);
        var
    }

    /// A variable whose last value usually does not reach the result.
    pub fn temporary(&self, ty: Type) -> Expr {
        let var = self.variable(Expr::constant(ty, 0));
        if let (Op::Var(number), true) = (&var.op, self.random.percent(85)) {
            self.kernel.borrow_mut().temporaries.push(*number);
        }
        var
    }

    fn variable_number(&self, ty: Type) -> usize {
        self.variable(Expr::constant(ty, 0));
        self.kernel.borrow().vars.len() - 1
    }

    pub fn assign(&self, place: &Expr, value: Expr) -> Stmt {
        Stmt::new(Kind::Assign, [place.clone(), self.cast(value, place.ty)])
    }

    /// Converts without trapping.
    pub fn cast(&self, value: Expr, to: Type) -> Expr {
        use Opcode::*;
        let either = |signed, unsigned| if self.random.percent(60) { signed } else { unsigned };
        let from = value.ty;
        let opcode = match (from.is_int(), to.is_int()) {
            _ if from == to => return value,
            (true, true) if from.bits() > to.bits() => Ireduce,
            (true, true) => either(Sextend, Uextend),
            (false, false) if to == F64 => Fpromote,
            (false, false) => Fdemote,
            _ if from.bits().min(to.bits()) < 32 => return self.cast(self.cast(value, I32), to),
            (true, false) => either(FcvtFromSint, FcvtFromUint),
            (false, true) => either(FcvtToSintSat, FcvtToUintSat),
        };
        value.unary(opcode, to)
    }

    /// The innermost counter, or zero outside every loop.
    pub fn counter(&self) -> Affine {
        self.depth.get().checked_sub(1).map(Affine::counter).unwrap_or_default()
    }

    pub fn data(&self, affine: impl Into<Affine>) -> Expr {
        Expr::leaf(self.style.index, Op::Affine(affine.into()))
    }

    /// Usually the innermost counter, sometimes another walk by it.
    pub fn index(&self) -> Affine {
        let (i, random) = (self.counter(), self.random);
        match random.below(40) {
            0..4 => i + random.between(-3, 4),
            4 | 5 => i + self.size(SHIFT),
            6 => self.size(0) - i - 1,
            7 => &i * random.between(2, 4) + random.between(0, 2),
            8 => &i * self.size(STRIDE),
            9 => random.between(0, 3).into(),
            _ => i,
        }
    }

    fn inside(&self, body: impl FnOnce(&Affine) -> Vec<Stmt>) -> Vec<Stmt> {
        let depth = self.depth.replace(self.depth.get() + 1);
        let body = body(&Affine::counter(depth));
        self.depth.set(depth);
        let kernel = &mut self.kernel.borrow_mut();
        kernel.depth = kernel.depth.max(depth + 1);
        body
    }

    /// A counted loop over `low..high`, in a form that suits the style.
    pub fn span(
        &self,
        low: impl Into<Affine>,
        high: impl Into<Affine>,
        body: impl FnOnce(&Affine) -> Vec<Stmt>,
    ) -> Stmt {
        let (random, body) = (self.random, self.inside(body));
        let (low, high): (Affine, Affine) = (low.into(), high.into());
        let mut size = 0;
        visit_exprs(&body, &mut |_| size += 1);
        let fits = size * self.unroll as usize <= MAX_UNROLLED && !any(&body, Stmt::is_loop);
        let unroll = if fits { self.unroll } else { 1 };
        let mut form = match self.style.wasm.is_some() || unroll > 1 || random.percent(15) {
            true => random.pick(&[Form::Counter, Form::Counter, Form::Pointer, Form::Countdown]),
            false => random.weighted(&[(7, Form::Top), (1, Form::TopExact), (2, Form::Rotated)]),
        };
        if unroll == 1 && random.percent(10) {
            form = Form::Rotated;
        }
        let step = match random.below(30) {
            0 | 1 if form != Form::TopExact => random.between(2, 4).into(),
            2 if matches!(form, Form::Top | Form::Rotated) => self.size(STRIDE),
            _ => 1.into(),
        };
        let from_zero = low.as_constant() == Some(0) && high.constant >= 0;
        let down = random.percent(10);
        let counted = Counted {
            unsigned: from_zero && !down && random.percent(40),
            form: if form == Form::TopExact && !from_zero { Form::Top } else { form },
            remainder: random.weighted(&[
                (3, Remainder::After),
                (1, Remainder::Before),
                (1, Remainder::MiddleExit),
            ]),
            result: random.percent(8).then(|| self.variable_number(self.style.index)),
            low,
            high,
            step,
            down,
            unroll,
        };
        Stmt::new(Kind::Counted(counted), []).around(body)
    }

    /// A loop over `0..count`.
    pub fn each(&self, count: usize, body: impl FnOnce(&Affine) -> Vec<Stmt>) -> Stmt {
        self.span(0, self.size(count), body)
    }

    /// A loop with the kernel's wild counter.
    pub fn wild(&self, body: impl FnOnce(&Affine) -> Vec<Stmt>) -> Stmt {
        let ty = self.kernel.borrow_mut().wild.get_or_insert_with(|| Wild::new(self.random)).ty;
        Stmt::new(Kind::Wild(self.variable_number(ty)), []).around(self.inside(body))
    }

    pub fn endless(&self, body: impl FnOnce(&Affine) -> Vec<Stmt>) -> Stmt {
        Stmt::new(Kind::Endless, []).around(self.inside(body))
    }

    /// Any kind of loop that ends.
    pub fn walk(&self, body: impl FnOnce(&Affine) -> Vec<Stmt>) -> Stmt {
        match self.random.below(40) {
            0..5 => self.wild(body),
            5 => {
                let bound = self.cast(self.at(self.some_array(), 0), self.style.index);
                Stmt::new(Kind::While, [bound]).around(self.inside(body))
            }
            6 | 7 => self.span(self.size(1), self.size(0), body),
            8 | 9 => self.span(1, self.size(0) - self.random.between(0, 1), body),
            10 => self.span(0, self.size(0) + 1, body),
            _ => self.each(0, body),
        }
    }
}
