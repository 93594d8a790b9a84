//! Loops: top-tested, rotated, strength-reduced and unrolled.

use super::super::ast::*;
use super::super::calls::Param;
use super::super::style::Reduction;
use super::memory::in_bytes;
use super::{Cursor, Frame, Lower, Place};
use cranelift_codegen::ir::condcodes::{CondCode, IntCC};
use cranelift_codegen::ir::types::I32;
use cranelift_codegen::ir::{Block, InstBuilder, JumpTableData, Opcode, TrapCode, Value};

/// What each iteration adds to which places. The counter comes first.
type Steps = Vec<(Place, Value)>;

/// How the test at the top of a loop is spelled.
#[derive(Clone, Copy, PartialEq)]
enum Top {
    Plain,
    /// It sets the tag of an `Option`, which a jump table reads.
    Tag,
    /// The test and the body are states, between which the header dispatches.
    States,
    /// The last iteration also sets a flag, as an inclusive range does.
    Flag,
    /// A counter that meets its end exactly also leaves at zero, as a slice iterator does.
    Null,
    /// A second test follows, against a bound near the first.
    Twice,
    /// Another counter runs beside it.
    Shadowed,
}

impl Lower<'_> {
    pub fn any_loop(&mut self, stmt: &Stmt) {
        let index = self.style.index;
        let (exit, cursors) = (self.b.create_block(), self.cursors.len());
        let (first, step) = match &stmt.kind {
            Kind::Counted(counted) if counted.down => (&counted.high + -1, &counted.step * -1),
            Kind::Counted(counted) => (counted.low.clone(), counted.step.clone()),
            _ => (0.into(), 1.into()),
        };
        let (first, step_value) = (self.affine(&first, index), self.affine(&step, index));
        let counter = self.place(first);
        self.frames.push(Frame { counter, exit, next: None, back_edge: None });
        let mut steps = vec![(counter, step_value)];
        if !matches!(stmt.kind, Kind::Wild(_)) {
            self.start_cursors(stmt, &step, &mut steps);
        }
        self.burn_fuel();
        let result = match &stmt.kind {
            Kind::Counted(counted) => {
                self.counted(stmt, counted, &steps);
                counted.result.map(|var| (var, counter))
            }
            &Kind::Wild(var) => Some((var, self.wild(stmt, var, &steps))),
            Kind::While => {
                self.top_tested(stmt, &steps, |this, counter| {
                    let bound = this.expr(&stmt.args[0]);
                    (IntCC::UnsignedLessThan, counter, this.with(Opcode::Band, bound, BOUND_MASK))
                });
                None
            }
            _ => {
                let header = self.header();
                self.iteration(&stmt.bodies[0]);
                self.advance(&steps);
                self.b.ins().jump(header, &[]);
                None
            }
        };
        self.b.switch_to_block(exit);
        if let Some((var, place)) = result {
            let last = self.get(place);
            self.set(self.vars[var], last);
        }
        self.frames.pop();
        self.cursors.truncate(cursors);
    }

    fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("inside a loop")
    }

    /// Starts a cursor for each walk through memory that the innermost open loop takes part in.
    fn start_cursors(&mut self, stmt: &Stmt, step: &Affine, steps: &mut Steps) {
        let (depth, body) = (self.frames.len() - 1, &stmt.bodies[0]);
        let shared = match self.style.reduction {
            Reduction::None => return,
            Reduction::Offsets => !any(body, Stmt::is_loop),
            Reduction::Pointers => false,
        };
        let mut walks = Vec::new();
        visit_exprs(body, &mut |expr| {
            let Op::Element(access @ Access { row: None, .. }) = &expr.op else { return };
            let mut terms = in_bytes(access, expr.ty);
            terms.retain(|term| {
                if shared { term.counter == Some(depth) } else { term.counter <= Some(depth) }
            });
            let walk = ((!shared).then_some(access.array), terms);
            let moves = walk.1.iter().any(|term| term.counter == Some(depth));
            if moves && self.locals[access.array].is_none() && !walks.contains(&walk) {
                walks.push(walk);
            }
        });
        let ty = self.style.pointer();
        let mut cursors = Vec::new();
        for (array, terms) in walks {
            let moving = terms.iter().filter(|term| term.counter == Some(depth));
            let stride = moving.fold(Affine::default(), |stride, term| {
                stride + &term.size.map_or(1.into(), Affine::size) * term.coef
            });
            let (first, stride) = (self.walked(array, &terms), self.affine(&stride, ty));
            let stride = match step.as_constant() {
                Some(step) => self.scale(stride, step),
                None => {
                    let step = self.affine(step, ty);
                    self.b.ins().imul(stride, step)
                }
            };
            let place = self.place(first);
            steps.push((place, stride));
            cursors.push(Cursor { array, terms, place });
        }
        self.cursors.extend(cursors);
    }

    fn header(&mut self) -> Block {
        let header = self.b.create_block();
        self.fall_into(header);
        self.interrupt();
        header
    }

    fn iteration(&mut self, body: &[Stmt]) {
        self.body(body);
        if let Some(next) = self.frame().next.take() {
            self.fall_into(next);
        }
        self.burn_fuel();
    }

    /// Branches to `more` if the comparison holds and to `done` if not, in either spelling.
    fn test(&mut self, (cc, a, b): (IntCC, Value, Value), more: Block, done: Block) {
        if self.random.percent(25) {
            let stops = self.compare(cc.complement(), a, b);
            self.branch(stops, done, more);
        } else {
            let goes_on = self.compare(cc, a, b);
            self.branch(goes_on, more, done);
        }
    }

    pub(super) fn proceed_while(&mut self, test: (IntCC, Value, Value), done: Block) {
        let more = self.b.create_block();
        self.test(test, more, done);
        self.b.switch_to_block(more);
    }

    /// Goes on in `cases[index]`.
    fn switch(&mut self, index: Value, cases: [Block; 2]) {
        let [first, second] = cases.map(|block| self.b.func.dfg.block_call(block, &[]));
        let default = self.b.func.dfg.block_call(cases[1], &[]);
        let table = self.b.create_jump_table(JumpTableData::new(default, &[first, second]));
        self.b.ins().br_table(index, table);
    }

    /// Opens a loop and its body, with the test spelled as one front end or another would. Returns
    /// the header and the counter.
    fn top_test(
        &mut self,
        steps: &Steps,
        test: impl Fn(&mut Self, Value) -> (IntCC, Value, Value),
    ) -> (Block, Value) {
        let form = self.random.weighted(&[
            (20, Top::Plain),
            (1, Top::Tag),
            (1, Top::States),
            (1, Top::Flag),
            (2, Top::Null),
            (2, Top::Twice),
            (3, Top::Shadowed),
        ]);
        let (state, zero, one) = (self.b.declare_var(I32), self.int(I32, 0), self.int(I32, 1));
        self.b.def_var(state, zero);
        let shadow = (form == Top::Shadowed).then(|| self.start_shadow());
        let (header, exit) = (self.header(), self.frame().exit);
        let [tests, passed, failed, join, body] = [(); 5].map(|()| self.b.create_block());
        let current = self.b.use_var(state);
        match form {
            Top::States => self.switch(current, [tests, body]),
            Top::Flag => _ = self.b.ins().brif(current, exit, &[], tests, &[]),
            _ => _ = self.b.ins().jump(tests, &[]),
        }
        self.b.switch_to_block(tests);
        let counter = self.get(steps[0].0);
        let goes_on = test(self, counter);
        self.test(goes_on, passed, if form == Top::Tag { failed } else { exit });
        self.b.switch_to_block(passed);
        match form {
            Top::Plain | Top::Shadowed => {
                shadow.into_iter().for_each(|it| self.step_shadow(it, exit))
            }
            Top::Twice => {
                let (cc, value, bound) = goes_on;
                let near = self.with(Opcode::Iadd, bound, self.random.pick(&[-2, 0, 3]));
                self.proceed_while((self.random.pick(&[cc, cc, cc.unsigned()]), value, near), exit);
            }
            Top::Null if goes_on.0 != IntCC::NotEqual => {}
            Top::Null => {
                let null = self.int(self.style.index, 0);
                self.proceed_while((IntCC::NotEqual, counter, null), exit);
            }
            Top::Flag => {
                let next = self.add(counter, steps[0].1);
                let more = test(self, next);
                self.test(more, body, failed);
                self.b.switch_to_block(failed);
                self.b.def_var(state, one);
                self.fall_into(body);
            }
            Top::Tag => {
                self.b.def_var(state, one);
                self.b.ins().jump(join, &[]);
                self.b.switch_to_block(failed);
                self.b.def_var(state, zero);
                self.fall_into(join);
                let tag = self.b.use_var(state);
                self.switch(tag, [exit, body]);
                self.b.switch_to_block(body);
            }
            Top::States => {
                self.b.def_var(state, one);
                self.b.ins().jump(header, &[]);
                self.b.switch_to_block(body);
                self.b.def_var(state, zero);
            }
        }
        (header, self.get(steps[0].0))
    }

    fn top_tested(
        &mut self,
        stmt: &Stmt,
        steps: &Steps,
        test: impl Fn(&mut Self, Value) -> (IntCC, Value, Value),
    ) {
        let (header, counter) = self.top_test(steps, test);
        self.frame().back_edge = Some((header, steps.clone()));
        self.iteration(&stmt.bodies[0]);
        let checked = matches!(&stmt.kind, Kind::Counted(counted) if counted.unsigned);
        if checked && self.style.has_lengths() && self.random.percent(40) {
            let next =
                self.b.ins().uadd_overflow_trap(counter, steps[0].1, TrapCode::INTEGER_OVERFLOW);
            self.set(steps[0].0, next);
            self.advance(&steps[1..]);
        } else {
            self.advance(steps);
        }
        self.b.ins().jump(header, &[]);
    }

    /// The comparison with which `counter` is still in range.
    fn in_range(&mut self, counted: &Counted, counter: Value) -> (IntCC, Value, Value) {
        use IntCC::*;
        let (cc, bound) = match (counted.down, counted.form) {
            (false, Form::TopExact) => (NotEqual, counted.high.clone()),
            (true, Form::TopExact) => (NotEqual, &counted.low + -1),
            (true, _) if self.random.percent(50) => (SignedGreaterThan, &counted.low + -1),
            (true, _) => (SignedGreaterThanOrEqual, counted.low.clone()),
            _ if counted.unsigned => (UnsignedLessThan, counted.high.clone()),
            _ if self.random.percent(12) => (SignedLessThanOrEqual, &counted.high + -1),
            _ => (SignedLessThan, counted.high.clone()),
        };
        (cc, counter, self.affine(&bound, self.style.index))
    }

    fn counted(&mut self, stmt: &Stmt, counted: &Counted, steps: &Steps) {
        if matches!(counted.form, Form::Top | Form::TopExact) {
            return self.top_tested(stmt, steps, |this, counter| this.in_range(counted, counter));
        }
        let (exit, index) = (self.frame().exit, self.style.index);
        let (low, high) = (self.affine(&counted.low, index), self.affine(&counted.high, index));
        let cc = if counted.unsigned { IntCC::UnsignedLessThan } else { IntCC::SignedLessThan };
        let enters = self.compare(cc, low, high);
        self.when(enters, |this| match counted.step.as_constant() {
            Some(step) if counted.form != Form::Rotated => {
                let length = this.sub(high, low);
                let length = this.offset(length, step - 1);
                let trips = this.divide(Opcode::Udiv, length, step);
                this.unrolled(stmt, counted, steps, trips);
            }
            _ => {
                let (header, done) = (this.header(), this.b.create_block());
                this.iteration(&stmt.bodies[0]);
                this.advance(steps);
                let counter = this.get(steps[0].0);
                let test = this.in_range(counted, counter);
                this.test(test, header, done);
                this.b.switch_to_block(done);
            }
        });
        self.b.ins().jump(exit, &[]);
    }

    /// Runs `trips` iterations, which is not zero, as LLVM's unroller would.
    fn unrolled(&mut self, stmt: &Stmt, counted: &Counted, steps: &Steps, trips: Value) {
        let factor = counted.unroll;
        if factor == 1 || counted.remainder == Remainder::MiddleExit {
            return self.rounds(stmt, counted, steps, trips, factor);
        }
        let left = self.divide(Opcode::Urem, trips, factor);
        let whole = match self.known(trips) {
            None if factor.count_ones() == 1 => self.with(Opcode::Band, trips, -factor),
            _ => self.sub(trips, left),
        };
        let remainder = |this: &mut Self| {
            let copies =
                this.known(left).or((factor == 2).then_some(1)).filter(|&copies| copies < 3);
            this.when(left, |this| match copies {
                None => this.rounds(stmt, counted, steps, left, 1),
                Some(copies) => (0..copies).for_each(|_| {
                    this.iteration(&stmt.bodies[0]);
                    this.advance(steps);
                }),
            });
        };
        if counted.remainder == Remainder::Before {
            remainder(self);
        }
        let enters = match self.random.percent(50) {
            true => whole,
            false => {
                let factor = self.int(self.style.index, factor);
                self.compare(IntCC::UnsignedGreaterThanOrEqual, trips, factor)
            }
        };
        self.when(enters, |this| this.rounds(stmt, counted, steps, whole, factor));
        if counted.remainder == Remainder::After {
            remainder(self);
        }
    }

    /// A rotated loop of `copies` bodies that runs `trips` of them. Unless the loop may exit in
    /// the middle, that is a multiple of `copies`.
    fn rounds(&mut self, stmt: &Stmt, counted: &Counted, steps: &Steps, trips: Value, copies: i64) {
        let (index, mut steps) = (self.style.index, steps.clone());
        let moves = |step: &(Place, Value)| self.known(step.1).is_some_and(|stride| stride != 0);
        let tested = match counted.form {
            Form::Pointer => steps.iter().rposition(moves).unwrap_or(0),
            Form::Countdown => steps.len(),
            _ => 0,
        };
        let last = if let Some(&(place, stride)) = steps.get(tested) {
            let (first, stride) = (self.get(place), self.known(stride).expect("a constant stride"));
            let trips = self.resize(trips, self.type_of(first), true);
            let distance = self.scale(trips, stride);
            self.add(first, distance)
        } else {
            steps.push((self.place(trips), self.int(index, -1)));
            self.int(index, 0)
        };
        // With a counter that is a multiple of the copies, LLVM adds to it with `bor`.
        let start = self.get(steps[0].0);
        let ors = copies.count_ones() == 1
            && self.known(start) == Some(0)
            && self.known(steps[0].1) == Some(1);
        let (chains, odd) = (self.random.percent(25), self.random.between(0, copies - 1));
        let (header, done) = (self.header(), self.b.create_block());
        let firsts: Vec<Value> = steps.iter().map(|step| self.get(step.0)).collect();
        for copy in 1..=copies {
            let spoiled = stmt.bodies.get(1).filter(|_| copies > 1 && copy - 1 == odd);
            self.iteration(spoiled.unwrap_or(&stmt.bodies[0]));
            for (at, (&(place, stride), &first)) in steps.iter().zip(&firsts).enumerate() {
                let next = if at == 0 && ors && copy < copies {
                    self.with(Opcode::Bor, first, copy)
                } else {
                    let from = if chains { self.get(place) } else { first };
                    let distance = self.scale(stride, if chains { 1 } else { copy });
                    self.add(from, distance)
                };
                self.set(place, next);
            }
            let may_end = match self.known(trips) {
                Some(trips) => (trips - copy) % copies == 0,
                None => copy == copies || counted.remainder == Remainder::MiddleExit,
            };
            let test = (IntCC::NotEqual, self.get(steps[tested].0), last);
            match (may_end, copy == copies) {
                (true, true) => self.test(test, header, done),
                (true, false) => self.proceed_while(test, done),
                (false, true) => _ = self.b.ins().jump(header, &[]),
                (false, false) => {}
            }
        }
        self.b.switch_to_block(done);
    }

    /// A loop that the kernel's wild counter controls. Returns the place of that counter.
    fn wild(&mut self, stmt: &Stmt, var: usize, steps: &Steps) -> Place {
        let wild = self.kernel.wild.as_ref().expect("drafted with the loop");
        let [start, bound, step] = [0, 1, 2].map(|at| {
            let param = self.param(Param::Wild(at));
            if wild.fixed[at] { self.int(self.type_of(param), wild.witness[at]) } else { param }
        });
        let (raw, exit) = (self.place(start), self.frame().exit);
        let test = |this: &mut Self, counter| {
            (wild.cc, this.resize(counter, wild.bound_type(), wild.signed), bound)
        };
        let header = self.header();
        let old = self.get(raw);
        if !wild.bottom_tested {
            let test = test(self, old);
            self.proceed_while(test, exit);
        }
        self.set(self.vars[var], old);
        if wild.indexes {
            let index = self.resize(old, self.style.index, wild.signed);
            self.set(steps[0].0, index);
        }
        self.iteration(&stmt.bodies[0]);
        self.advance(&steps[usize::from(wild.indexes)..]);
        let next = match self.known(step) {
            Some(step) if self.random.percent(25) => self.with(Opcode::Isub, old, -step),
            _ if wild.ty.bits() >= 32 && self.random.percent(8) => {
                self.b.ins().uadd_overflow_trap(old, step, TrapCode::INTEGER_OVERFLOW)
            }
            _ => self.b.ins().iadd(old, step),
        };
        self.set(raw, next);
        if wild.bottom_tested {
            let test = test(self, if wild.tests_old { old } else { next });
            self.test(test, header, exit);
        } else {
            self.b.ins().jump(header, &[]);
        }
        raw
    }
}
