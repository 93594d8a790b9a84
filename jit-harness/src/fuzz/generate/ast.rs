//! The small structured language that programs are drafted in.
//!
//! Expressions and statements each have one shape, with their children in vectors, so that one
//! walk serves mutation, range analysis and strength reduction.

use super::wild::Wild;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::{Opcode, Type, types};
use std::ops::{Add, Mul, Sub};

/// The arrays that a kernel can be passed.
pub const POINTERS: usize = 4;
/// The run-time sizes. The first [`COUNTS`] of them bound loops.
pub const SIZES: usize = 6;
pub const COUNTS: usize = 3;
/// The size that separates the rows of a matrix.
pub const PITCH: usize = 3;
/// The size that is added to indices: small, or next to the point where they wrap.
pub const SHIFT: usize = 4;
/// The size that serves as a step or a stride.
pub const STRIDE: usize = 5;
/// Keeps a data-dependent part of an index small.
pub const GATHER_MASK: i64 = 15;
/// Keeps a data-dependent loop bound small.
pub const BOUND_MASK: i64 = 31;

/// `coef * size * counter`. A counter is named by the depth of its loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    pub coef: i64,
    pub size: Option<usize>,
    pub counter: Option<usize>,
}

/// An index or a loop bound.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affine {
    pub terms: Vec<Term>,
    pub constant: i64,
}

impl Affine {
    pub fn size(size: usize) -> Self {
        Affine { terms: vec![Term { coef: 1, size: Some(size), counter: None }], constant: 0 }
    }

    pub fn counter(depth: usize) -> Self {
        Affine { terms: vec![Term { coef: 1, size: None, counter: Some(depth) }], constant: 0 }
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    fn parts(&self) -> impl Iterator<Item = Term> {
        let constant = Term { coef: self.constant, size: None, counter: None };
        self.terms.iter().copied().chain([constant])
    }

    fn push(&mut self, term: Term) {
        if term.size.is_none() && term.counter.is_none() {
            self.constant += term.coef;
        } else if term.coef != 0 {
            self.terms.push(term);
        }
    }
}

impl From<i64> for Affine {
    fn from(constant: i64) -> Self {
        Affine { terms: Vec::new(), constant }
    }
}

impl From<&Affine> for Affine {
    fn from(affine: &Affine) -> Self {
        affine.clone()
    }
}

impl<T: Into<Affine>> Add<T> for Affine {
    type Output = Affine;
    fn add(mut self, other: T) -> Affine {
        other.into().parts().for_each(|term| self.push(term));
        self
    }
}

impl<T: Into<Affine>> Add<T> for &Affine {
    type Output = Affine;
    fn add(self, other: T) -> Affine {
        self.clone() + other
    }
}

impl<T: Into<Affine>> Sub<T> for Affine {
    type Output = Affine;
    fn sub(self, other: T) -> Affine {
        self + &other.into() * -1
    }
}

/// Where both factors have a size, or both a counter, the product keeps the first.
impl<T: Into<Affine>> Mul<T> for &Affine {
    type Output = Affine;
    fn mul(self, other: T) -> Affine {
        let (other, mut product) = (other.into(), Affine::default());
        for a in self.parts() {
            for b in other.parts() {
                let (size, counter) = (a.size.or(b.size), a.counter.or(b.counter));
                product.push(Term { coef: a.coef * b.coef, size, counter });
            }
        }
        product
    }
}

/// Where an array lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// In the arena, behind the pointer parameter with this number.
    Pointer(usize),
    /// In a stack slot. Indices are masked to fit.
    Stack,
    /// In a constant symbol. Indices are masked to fit.
    Table,
    /// At this constant address of a Wasm memory. Indices are constants too.
    Static(i64),
}

#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub ty: Type,
    pub home: Home,
}

/// One element of an array.
#[derive(Clone, Debug)]
pub struct Access {
    pub array: usize,
    pub index: Affine,
    /// The entry of the table of row pointers that the index is relative to.
    pub row: Option<Affine>,
}

/// What a kernel can call. Each takes one `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callee {
    /// Is logged.
    Observe,
    /// Logs the bytes of the cell.
    Inspect,
    Pure,
    /// Is pure, but traps on some arguments.
    Partial,
    /// Reads the cell.
    Read,
    /// Writes the cell.
    Write,
    /// Lowers the bound of a Wasm memory.
    Resize,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// An integer, or the nearest float to a quarter of it.
    Const(i64),
    Var(usize),
    /// The scalar parameter.
    Scalar,
    Affine(Affine),
    /// An argument, if there is one, is masked and added to the index.
    Element(Access),
    Inst(Opcode),
    Icmp(IntCC),
    Fcmp(FloatCC),
    Call(Callee),
}

#[derive(Clone, Debug)]
pub struct Expr {
    pub ty: Type,
    pub op: Op,
    pub args: Vec<Expr>,
}

impl Expr {
    pub fn leaf(ty: Type, op: Op) -> Expr {
        Expr { ty, op, args: Vec::new() }
    }

    pub fn constant(ty: Type, value: i64) -> Expr {
        Expr::leaf(ty, Op::Const(value))
    }

    pub fn unary(self, opcode: Opcode, ty: Type) -> Expr {
        Expr { ty, op: Op::Inst(opcode), args: vec![self] }
    }

    pub fn binary(self, opcode: Opcode, other: Expr) -> Expr {
        Expr { ty: self.ty, op: Op::Inst(opcode), args: vec![self, other] }
    }

    pub fn with(self, opcode: Opcode, constant: i64) -> Expr {
        let constant = Expr::constant(self.ty, constant);
        self.binary(opcode, constant)
    }

    pub fn plus(self, other: Expr) -> Expr {
        let opcode = if self.ty.is_float() { Opcode::Fadd } else { Opcode::Iadd };
        self.binary(opcode, other)
    }

    pub fn times(self, other: Expr) -> Expr {
        let opcode = if self.ty.is_float() { Opcode::Fmul } else { Opcode::Imul };
        self.binary(opcode, other)
    }

    /// Floats take the ordered comparison that is nearest to `cc`.
    pub fn compare(self, cc: IntCC, other: Expr) -> Expr {
        let op = match cc.unsigned() {
            _ if self.ty.is_int() => Op::Icmp(cc),
            IntCC::Equal => Op::Fcmp(FloatCC::Equal),
            IntCC::NotEqual => Op::Fcmp(FloatCC::NotEqual),
            IntCC::UnsignedLessThan => Op::Fcmp(FloatCC::LessThan),
            IntCC::UnsignedLessThanOrEqual => Op::Fcmp(FloatCC::LessThanOrEqual),
            IntCC::UnsignedGreaterThan => Op::Fcmp(FloatCC::GreaterThan),
            _ => Op::Fcmp(FloatCC::GreaterThanOrEqual),
        };
        Expr { ty: types::I8, op, args: vec![self, other] }
    }

    pub fn select(self, then: Expr, otherwise: Expr) -> Expr {
        Expr { ty: then.ty, op: Op::Inst(Opcode::Select), args: vec![self, then, otherwise] }
    }

    pub fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Expr)) {
        visit(self);
        self.args.iter().for_each(|arg| arg.visit(visit));
    }
}

/// How a counted loop decides to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `while i < n`.
    Top,
    /// `while i != n`, for a unit step.
    TopExact,
    /// `if i < n { do ... while i < n }`.
    Rotated,
    /// Rotated, until the counter equals its last value.
    Counter,
    /// Rotated, until a strength-reduced pointer equals its last value.
    Pointer,
    /// Rotated, until a count of the remaining iterations is zero.
    Countdown,
}

/// Where an unrolled loop runs the iterations that do not fill a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remainder {
    After,
    Before,
    MiddleExit,
}

/// The counter visits `low..high`, or those values from the top down.
#[derive(Clone, Debug)]
pub struct Counted {
    pub low: Affine,
    pub high: Affine,
    /// Positive. Only [`Form::Top`] and [`Form::Rotated`] take one that is not a constant.
    pub step: Affine,
    pub down: bool,
    pub unsigned: bool,
    pub form: Form,
    pub unroll: i64,
    pub remainder: Remainder,
    /// The variable that receives the counter's final value.
    pub result: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Kind {
    /// Writes the second argument to the first, an element or a variable.
    Assign,
    /// Evaluates the argument.
    Evaluate,
    If,
    /// A `br_table` over the bodies.
    Switch,
    /// A second body, if there is one, stands in for one of the unrolled copies.
    Counted(Counted),
    /// Runs the kernel's [`Wild`] counter, which it copies to this variable.
    Wild(usize),
    /// Counts from zero while below the argument, which is masked and evaluated each time.
    While,
    /// Counts from zero until the body leaves or runs off the arena.
    Endless,
    /// If the argument holds, leaves this many loops beyond the innermost, or else returns.
    Break(usize),
    Continue,
    /// Traps with this user code if the argument holds.
    Check(u8),
    /// An irreducible cycle of two bodies; the argument picks the one that is entered.
    Tangle,
    /// A `try_call` that throws if the argument holds, with the body as its handler.
    Try,
    /// An atomic operation on the first argument, with the second.
    Atomic,
    Fence,
}

#[derive(Clone, Debug)]
pub struct Stmt {
    pub kind: Kind,
    pub args: Vec<Expr>,
    pub bodies: Vec<Vec<Stmt>>,
}

impl Stmt {
    pub fn new(kind: Kind, args: impl Into<Vec<Expr>>) -> Stmt {
        Stmt { kind, args: args.into(), bodies: Vec::new() }
    }

    pub fn around(mut self, body: Vec<Stmt>) -> Stmt {
        self.bodies.push(body);
        self
    }

    pub fn is_loop(&self) -> bool {
        matches!(self.kind, Kind::Counted(_) | Kind::Wild(_) | Kind::While | Kind::Endless)
    }
}

/// Visits every statement in or under `body`.
pub fn visit<'a>(body: &'a [Stmt], each: &mut impl FnMut(&'a Stmt)) {
    for stmt in body {
        each(stmt);
        stmt.bodies.iter().for_each(|body| visit(body, each));
    }
}

/// Visits every expression in or under `body`.
pub fn visit_exprs<'a>(body: &'a [Stmt], each: &mut impl FnMut(&'a Expr)) {
    visit(body, &mut |stmt| stmt.args.iter().for_each(|arg| arg.visit(each)));
}

/// Whether some statement in or under `body` passes `test`.
pub fn any(body: &[Stmt], test: impl Fn(&Stmt) -> bool) -> bool {
    let mut found = false;
    visit(body, &mut |stmt| found |= test(stmt));
    found
}

/// A whole program. Its result is a hash of its variables.
#[derive(Default)]
pub struct Kernel {
    pub arrays: Vec<Array>,
    /// Each variable's first value.
    pub vars: Vec<Expr>,
    /// The variables that the result leaves out.
    pub temporaries: Vec<usize>,
    pub body: Vec<Stmt>,
    pub wild: Option<Wild>,
    /// The depth of the deepest loop.
    pub depth: usize,
    /// It looks for a zero, so the arena should end in one.
    pub searches: bool,
    /// Its float sums round nowhere if the data have few bits, so any order gives the same bits.
    pub exact_sums: bool,
}

impl Kernel {
    /// Whether the kernel may write to an array, itself or through a callee.
    pub fn writes(&self, array: usize) -> bool {
        let mut found = any(&self.body, |stmt| {
            matches!(stmt.kind, Kind::Assign | Kind::Atomic)
                && matches!(&stmt.args[0].op, Op::Element(access) if access.array == array)
        });
        visit_exprs(&self.body, &mut |expr| found |= matches!(expr.op, Op::Call(Callee::Write)));
        found
    }
}
