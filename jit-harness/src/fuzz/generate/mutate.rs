//! Small changes that move a template toward its illegal neighbour.
//!
//! A change need only keep the types right. Ranges and trip counts are worked out afterwards, so
//! the calls fit whatever the kernel has become.

use super::ast::*;
use super::draft::Draft;
use super::values::{FLOAT_OPS, INT_OPS};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};

impl Draft<'_> {
    /// Makes one change somewhere in `body`, more often in a loop than around it.
    pub fn mutate(&self, body: &mut Vec<Stmt>) {
        let random = self.random;
        let (at, inside) = (random.below(body.len().max(1)), self.depth.get() > 0);
        let Some(stmt) = body.get_mut(at) else { return body.push(self.plain_statement()) };
        if !stmt.bodies.is_empty() && random.percent(if inside { 75 } else { 92 }) {
            let depth = self.depth.replace(self.depth.get() + usize::from(stmt.is_loop()));
            let which = random.below(stmt.bodies.len());
            self.mutate(&mut stmt.bodies[which]);
            return self.depth.set(depth);
        }
        match (random.below(10), &mut stmt.kind) {
            (0, _) if inside => body.insert(at + random.below(2), self.statement(1)),
            (1, _) if inside => body.insert(at + random.below(2), self.plain_statement()),
            (2, _) if at > 0 => body.swap(at, at - 1),
            (_, Kind::Counted(counted)) => match random.below(3) {
                0 => counted.low.constant += 1,
                1 => counted.high.constant += random.pick(&[-1, 1]),
                _ => (counted.down, counted.unsigned) = (!counted.down, false),
            },
            _ => self.mutate_arguments(&mut body[at]),
        }
    }

    /// Gives some unrolled loops one copy that differs from the others.
    pub fn spoil_copies(&self, body: &mut [Stmt]) {
        for stmt in body {
            let depth = self.depth.replace(self.depth.get() + usize::from(stmt.is_loop()));
            stmt.bodies.iter_mut().for_each(|body| self.spoil_copies(body));
            if matches!(&stmt.kind, Kind::Counted(counted) if counted.unroll > 1)
                && self.random.percent(20)
            {
                let mut odd = stmt.bodies[0].clone();
                self.mutate(&mut odd);
                stmt.bodies.push(odd);
            }
            self.depth.set(depth);
        }
    }

    fn mutate_arguments(&self, stmt: &mut Stmt) {
        if stmt.args.is_empty() {
            return;
        }
        let which = self.random.below(stmt.args.len());
        let is_place = which == 0 && matches!(stmt.kind, Kind::Assign | Kind::Atomic);
        let mut expr = &mut stmt.args[which];
        while !expr.args.is_empty() && !is_place && self.random.percent(70) {
            let which = self.random.below(expr.args.len());
            expr = &mut expr.args[which];
        }
        if !is_place && self.random.percent(12) {
            *expr = self.cast(self.some_variable(), expr.ty);
        } else {
            self.mutate_node(expr);
        }
    }

    fn mutate_node(&self, expr: &mut Expr) {
        let random = self.random;
        match &mut expr.op {
            Op::Const(value) => *value = value.wrapping_add(random.pick(&[-1, 1])),
            Op::Affine(affine) => self.mutate_index(affine),
            Op::Element(access) => {
                let arrays = &self.kernel.borrow().arrays;
                let other = random.below(arrays.len());
                let in_arena = |array: usize| matches!(arrays[array].home, Home::Pointer(_));
                let alike =
                    arrays[other].ty == expr.ty && in_arena(other) && in_arena(access.array);
                match &mut access.row {
                    _ if alike && other != access.array && random.percent(40) => {
                        access.array = other
                    }
                    Some(row) if random.percent(50) => row.constant += random.pick(&[-1, 1]),
                    _ => self.mutate_index(&mut access.index),
                }
            }
            Op::Inst(opcode @ Opcode::Sextend) => *opcode = Opcode::Uextend,
            Op::Inst(opcode @ Opcode::Uextend) => *opcode = Opcode::Sextend,
            Op::Inst(Opcode::Select) => expr.args.swap(1, 2),
            Op::Inst(_) if expr.args.len() == 2 && random.percent(30) => expr.args.swap(0, 1),
            Op::Inst(opcode) if expr.args.len() == 2 => {
                *opcode = random.pick(if expr.ty.is_int() { INT_OPS } else { FLOAT_OPS });
            }
            Op::Icmp(cc) => *cc = random.pick(IntCC::all()),
            // The unordered comparisons, which not every target lowers, are left out.
            Op::Fcmp(cc) => {
                *cc = random.pick(&[FloatCC::NotEqual, FloatCC::LessThan, FloatCC::Ordered])
            }
            _ => {}
        }
    }

    fn mutate_index(&self, index: &mut Affine) {
        let random = self.random;
        let which = random.below(index.terms.len().max(1));
        match (random.below(8), index.terms.get_mut(which)) {
            (0, Some(term)) => term.coef *= random.pick(&[2, 3, -1]),
            (1, Some(term)) if term.counter.is_some() => {
                term.counter = Some(random.below(self.depth.get().max(1)));
            }
            (2, Some(_)) => _ = index.terms.remove(which),
            (3, Some(&mut term)) if term.size.is_some() => {
                index.terms.push(Term { coef: random.pick(&[-1, 1]), counter: None, ..term });
            }
            _ => index.constant += random.pick(&[-2, -1, -1, 1, 1, 2, 4]),
        }
    }
}
