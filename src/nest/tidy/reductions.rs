//! Recognizes reductions, and takes those that add a known amount out of their loops.
//!
//! `x = get v; ...; set v, x + a` becomes `reduce v, add, a` when nothing else uses `x`. A variable
//! that a loop touches only by such statements, all of one commutative kind, does not depend on the
//! order of the iterations.

use crate::analysis::poly::Poly;
use crate::ir::fold::{is_word, mask};
use crate::mutants::legal;
use crate::nest::Nest;
use crate::nest::form::nodes::{NodeId, Op};
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Stmt, Var, any, assigned, edit_bodies, walk};
use cranelift_codegen::ir::types::{F32, F64};
use cranelift_codegen::ir::{Opcode, Type};
use smallvec::SmallVec;

type Steps = SmallVec<[(Opcode, NodeId); 4]>;

/// The operation that joins two operands of a reduction, or two partial results.
pub fn joining(opcode: Opcode) -> Opcode {
    if opcode == Opcode::Fsub { Opcode::Fadd } else { opcode }
}

impl Nest<'_> {
    /// Whether the updates of a reduction may be done in any order.
    pub fn commutative(&self, opcode: Opcode) -> bool {
        match opcode {
            Opcode::Fadd | Opcode::Fsub => {
                legal("reduce-float-order", self.facts.reassociate_floats)
            }
            Opcode::Fmul => false,
            _ => true,
        }
    }

    /// Whether an update by the [`identity`](Nest::identity) may stand for one by `operand` that is
    /// skipped. Any float operation would change the bits of a signalling NaN.
    pub fn has_identity(&self, operand: NodeId) -> bool {
        legal(
            "reduce-skipped-float",
            self.nodes[operand].ty.is_int() || self.facts.reassociate_floats,
        )
    }

    /// The operand that leaves a reduction as it is.
    pub fn identity(&mut self, opcode: Opcode, ty: Type) -> NodeId {
        let float = |value: f64| {
            if ty == F32 { u128::from((value as f32).to_bits()) } else { value.to_bits().into() }
        };
        let max = (mask(ty.bits()) >> 1) as i64;
        let bits = match opcode {
            Opcode::Imul => return self.nodes.int(ty, 1),
            Opcode::Band | Opcode::Umin => return self.nodes.int(ty, -1),
            Opcode::Smin => return self.nodes.int(ty, max),
            Opcode::Smax => return self.nodes.int(ty, !max),
            Opcode::Fadd => float(-0.0),
            Opcode::Fmul => float(1.0),
            Opcode::Fmin => float(f64::INFINITY),
            Opcode::Fmax => float(f64::NEG_INFINITY),
            _ => return self.nodes.zero(ty),
        };
        self.nodes.raw(Op::Bits(bits), ty, &[])
    }

    pub fn find_reductions(&mut self, body: &mut Vec<Stmt>, kept: &[Var]) {
        for var in assigned(body) {
            let ty = self.vars[var];
            if is_word(ty) || ty == F32 || ty == F64 {
                let mut used = NodeSet::default();
                walk(body, &mut |stmt| {
                    if stmt.assigned() != Some(var) {
                        stmt.uses().into_iter().for_each(|node| self.nodes.reach(node, &mut used));
                    }
                });
                self.convert(body, var, None, &used);
            }
        }
        self.prune(body, kept);
    }

    /// `current` is the result of a read of `var` that no write has followed.
    fn convert(
        &mut self,
        body: &mut Vec<Stmt>,
        var: Var,
        mut current: Option<NodeId>,
        used: &NodeSet,
    ) {
        for mut stmt in std::mem::take(body) {
            let writes = stmt.any(&|stmt| stmt.assigned() == Some(var));
            match stmt {
                Stmt::Get(def, read) if read == var => current = Some(def),
                Stmt::Set(written, value) if written == var => {
                    let read = current.take().filter(|&read| !used.contains(read));
                    if let Some(steps) = read.and_then(|read| self.steps(value, read)) {
                        body.extend(
                            steps
                                .into_iter()
                                .map(|(opcode, operand)| Stmt::Reduce(var, opcode, operand)),
                        );
                        continue;
                    }
                }
                _ if writes => {
                    let inside = current
                        .take()
                        .filter(|_| legal("reduce-stale-read", matches!(stmt, Stmt::If(..))));
                    stmt.bodies_mut().for_each(|inner| self.convert(inner, var, inside, used));
                }
                _ => {}
            }
            body.push(stmt);
        }
    }

    /// The updates that take `start` to `value`.
    fn steps(&mut self, value: NodeId, start: NodeId) -> Option<Steps> {
        use Opcode::*;
        if value == start {
            return Some(Steps::new());
        }
        let ty = self.nodes[value].ty;
        let (opcode, args) = self
            .nodes
            .plain(value)
            .map(|(opcode, args)| (opcode, SmallVec::<[_; 3]>::from_slice(args)))?;
        let derived: SmallVec<[bool; 3]> =
            args.iter().map(|&arg| self.nodes.depends(arg, |node| node == start)).collect();
        let (chain, step) = match (opcode, &derived[..]) {
            // C does narrow arithmetic in `int`.
            (Ireduce, _) => {
                let (inner, &[a, b]) = self.nodes.plain(args[0])? else { return None };
                let fit = |signed| {
                    [a, b].iter().all(|&operand| self.nodes.fits(operand, ty.bits(), signed))
                };
                let inner = match inner {
                    Iadd | Isub | Imul | Band | Bor | Bxor => inner,
                    Smin | Smax | Umin | Umax if legal("reduce-narrow-order", fit(true)) => inner,
                    Smin | Umin if fit(false) => Umin,
                    Smax | Umax if fit(false) => Umax,
                    _ => return None,
                };
                let (a, b) = (self.nodes.resize(a, ty), self.nodes.resize(b, ty));
                let narrow = self.nodes.binary(inner, a, b);
                return self.steps(narrow, start);
            }
            (Select, [false, true, true]) => {
                return self.choose_steps(args[0], [args[1], args[2]], start);
            }
            (Isub, [true, false]) => (args[0], (Iadd, self.nodes.unary(Ineg, ty, args[1]))),
            (Fsub, [true, false]) => (args[0], (Fsub, args[1])),
            (
                Iadd | Imul | Band | Bor | Bxor | Smin | Smax | Umin | Umax | Fadd | Fmul | Fmin
                | Fmax,
                &[first, second],
            ) if first != second => (args[usize::from(second)], (opcode, args[usize::from(first)])),
            _ => return None,
        };
        let mut steps = self.steps(chain, start)?;
        steps.push(step);
        Some(steps)
    }

    /// The updates for a choice between two values that both derive from `start`.
    fn choose_steps(&mut self, cond: NodeId, arms: [NodeId; 2], start: NodeId) -> Option<Steps> {
        // One arm usually extends the other, and looking for that first keeps long chains linear.
        let (mut steps, own) = match (self.steps(arms[0], arms[1]), self.steps(arms[1], arms[0])) {
            (Some(extra), _) => (self.steps(arms[1], start)?, [extra, Steps::new()]),
            (_, Some(extra)) => (self.steps(arms[0], start)?, [Steps::new(), extra]),
            _ if self.nodes[arms[0]].depth.max(self.nodes[arms[1]].depth) > 16 => return None,
            _ => (Steps::new(), [self.steps(arms[0], start)?, self.steps(arms[1], start)?]),
        };
        let (opcode, operand) = *own.iter().flatten().next()?;
        let alike = own.iter().all(|arm| {
            arm.iter().all(|step| step.0 == opcode) && (arm.len() < 2 || self.commutative(opcode))
        });
        let clean =
            own.iter().flatten().all(|step| !self.nodes.depends(step.1, |node| node == start));
        let exact = self.has_identity(operand) || own.iter().all(|arm| !arm.is_empty());
        (legal("reduce-mixed-arms", alike) && clean && exact).then_some(())?;
        let identity = self.identity(opcode, self.nodes[operand].ty);
        let [then, otherwise] = own.map(|arm| {
            arm.into_iter()
                .map(|step| step.1)
                .reduce(|a, b| self.nodes.binary(joining(opcode), a, b))
                .unwrap_or(identity)
        });
        steps.push((opcode, self.nodes.select(cond, then, otherwise)));
        Some(steps)
    }

    /// Replaces additions of a known amount in each iteration, such as of fuel, with one product.
    pub fn sum_known_amounts(&mut self, body: &mut Vec<Stmt>) {
        edit_bodies(body, &mut |body| {
            for mut stmt in std::mem::take(body) {
                let whole = std::slice::from_ref(&stmt);
                let vars =
                    if stmt.bodies().next().is_some() { assigned(whole) } else { SmallVec::new() };
                let leaves = any(whole, |stmt| matches!(stmt, Stmt::Break));
                for var in vars.into_iter().filter(|_| !leaves) {
                    let otherwise = |stmt: &Stmt| {
                        stmt.var() == Some(var) && !matches!(stmt, Stmt::Reduce(_, Opcode::Iadd, _))
                    };
                    if legal("reduce-sum-is-read", !stmt.any(&otherwise))
                        && let Some(total) = self.take_known_amount(&mut stmt, var)
                    {
                        body.push(Stmt::Reduce(
                            var,
                            Opcode::Iadd,
                            self.nodes.affine(self.vars[var], total),
                        ));
                    }
                }
                body.push(stmt);
            }
        });
    }

    fn take_known_amount(&mut self, stmt: &mut Stmt, var: Var) -> Option<Poly> {
        let (times, counter) = match stmt {
            Stmt::Loop(lp) => ([lp.count.clone(), Poly::default()], Some(lp.counter)),
            Stmt::If(cond, ..) if self.nodes[*cond].fixed => {
                let taken = self.nodes.symbol(*cond);
                ([taken.clone(), &-&taken + 1], None)
            }
            _ => return None,
        };
        let mut total = None;
        for (body, times) in stmt.bodies_mut().zip(times) {
            body.retain_mut(|stmt| {
                let Stmt::Reduce(reduced, _, value) = stmt else { return true };
                let (data, amount) = self.nodes.split(*value);
                let known = *reduced == var
                    && !amount.is_zero()
                    && counter.is_none_or(|counter| !amount.mentions(counter.symbol()));
                let sum = amount
                    .times(&times)
                    .filter(|_| known)
                    .map(|product| &product + total.as_ref().unwrap_or(&Poly::default()));
                let Some(sum) = sum.filter(Poly::is_small) else { return true };
                (total, *value) = (Some(sum), data.unwrap_or(*value));
                data.is_some()
            });
        }
        total
    }
}
