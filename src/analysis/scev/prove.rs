//! Ranges and comparisons at a point of the program.
//!
//! What is known there comes from the branches and checks that dominate it, and from the exit
//! counts of the loops around it. All of that rests on control flow, so none of it holds under
//! speculation.

use super::lift::sign_of;
use super::linear::{Knowledge, Mark, Sum};
use super::{Atom, Condition, Expr, Exprs, Scev, Sign, Test};
use crate::analysis::flow::LoopId;
use crate::ir::fold::is_word;
use crate::mutants::legal;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Block, Inst, Opcode, Value, ValueDef};
use smallvec::SmallVec;

/// A cursor in the dominator tree. Moving to a nearby point costs only the difference.
pub struct Prover {
    known: Knowledge,
    /// Whether it reasons about evolutions, or about local expressions and without exit counts.
    resolves: bool,
    /// The dominators of the current point, each with what was known before entering it and the
    /// next of its instructions to learn from.
    path: Vec<(Block, Mark, Option<Inst>)>,
}

impl Prover {
    /// A prover for evolutions.
    pub fn new() -> Self {
        Prover { known: Knowledge::default(), resolves: true, path: Vec::new() }
    }

    /// A prover for local expressions, which exit counts may use while they are being computed.
    pub(super) fn local() -> Self {
        Prover { resolves: false, ..Prover::new() }
    }

    /// Moves to just before `inst`.
    pub fn move_to(&mut self, scev: &mut Scev, inst: Inst) {
        let (layout, flow) = (&scev.func.layout, scev.flow);
        let target = layout.inst_block(inst).expect("the instruction is placed");
        while let Some(&(block, mark, next)) = self.path.last() {
            let passed =
                block == target && next.is_none_or(|next| layout.pp_cmp(next, inst).is_gt());
            if flow.dominates(block, target) && !passed {
                break;
            }
            self.known.forget(mark);
            self.path.pop();
        }
        let top = self.path.last().map(|entry| entry.0);
        let chain = std::iter::successors(Some(target), |&block| flow.idom(block));
        let chain: SmallVec<[Block; 8]> = chain.take_while(|&block| Some(block) != top).collect();
        for &block in chain.iter().rev() {
            self.advance(scev, None);
            self.path.push((block, self.known.mark(), layout.first_inst(block)));
            self.enter(scev, block);
        }
        self.advance(scev, Some(inst));
    }

    fn enter(&mut self, scev: &mut Scev, block: Block) {
        let (func, flow) = (scev.func, scev.flow);
        match (flow.preds(block), flow.headed_by(block)) {
            ([], _) => scev.conditions.iter().for_each(|&known| self.assume(scev, known)),
            (&[edge], _) => {
                Condition::of_edge(func, edge).into_iter().for_each(|g| self.assume(scev, g))
            }
            (_, Some(id)) if self.resolves => {
                let counter = self.known.counter(id);
                for (edge, _) in flow.exits(func, id) {
                    let own = flow.loop_of(edge.from) == Some(id);
                    let Some(count) = own.then(|| scev.exact_count(edge)).flatten() else {
                        continue;
                    };
                    let count = scev.resolve(count.0);
                    let count = self.known.lift(scev, count, Sign::Unsigned);
                    self.known.order(&counter, 0, &count);
                }
            }
            _ => {}
        }
    }

    /// Learns from the checks of the current block, up to `stop`.
    fn advance(&mut self, scev: &mut Scev, stop: Option<Inst>) {
        let func = scev.func;
        while let Some(entry) = self.path.last_mut()
            && let Some(inst) = entry.2.filter(|&inst| Some(inst) != stop)
        {
            entry.2 = func.layout.next_inst(inst);
            let args = func.dfg.inst_args(inst);
            match func.dfg.insts[inst].opcode() {
                _ if self.known.is_full() => {}
                Opcode::UaddOverflowTrap if is_word(func.dfg.value_type(args[0])) => {
                    let most = Sign::Unsigned.limits(func.dfg.value_type(args[0]).bits()).1;
                    if let Some(sum) = self.true_sum(scev, args, Sign::Unsigned, 1) {
                        self.known.order(&sum, 0, &Sum::constant(most));
                    }
                }
                Opcode::Urem if is_word(func.dfg.value_type(args[0])) => {
                    let (a, b) = (scev.local(func.dfg.first_result(inst)), scev.local(args[1]));
                    self.learn(scev, Test { cc: IntCC::UnsignedLessThan, a, b });
                }
                _ => Condition::of_trap(func, inst).into_iter().for_each(|g| self.assume(scev, g)),
            }
        }
    }

    fn view(&self, scev: &mut Scev, local: Expr) -> Expr {
        if self.resolves { scev.resolve(local) } else { local }
    }

    fn assume(&mut self, scev: &mut Scev, known: Condition) {
        if !self.known.is_full() {
            scev.tests(known).into_iter().flatten().for_each(|test| self.learn(scev, test));
        }
    }

    fn learn(&mut self, scev: &mut Scev, test: Test) {
        let test = test.map(|side| self.view(scev, side));
        self.known.tests.push(test);
        let sign = test.order().map_or(Sign::Unsigned, |order| order.0);
        let [a, b] = [test.a, test.b].map(|side| self.known.lift(scev, side, sign));
        for (low, high, forward) in [(&a, &b, true), (&b, &a, false)] {
            match test.order() {
                Some((_, less, gap)) if less == forward => self.known.order(low, gap, high),
                None if test.cc == IntCC::Equal => self.known.order(low, 0, high),
                None if self.known.is_ordered(low, 0, high) => self.known.order(low, 1, high),
                _ => {}
            }
        }
    }

    /// Asks a question, and forgets the unknowns that it introduced.
    fn ask<T>(&mut self, question: impl FnOnce(&mut Self) -> T) -> T {
        let mark = self.known.mark();
        let answer = question(self);
        self.known.forget(mark);
        answer
    }

    /// The least and greatest value of `expr` here.
    pub fn range(&mut self, scev: &mut Scev, expr: Expr, sign: Sign) -> (i128, i128) {
        let (least, most) = sign.limits(scev.exprs.bits(expr));
        let (low, high) = self.ask(|prover| {
            let sum = prover.known.lift(scev, expr, sign);
            prover.known.bounds(&sum)
        });
        (low.clamp(least, most), high.clamp(least, most))
    }

    /// Whether `test` is sure to hold here.
    pub fn proves(&mut self, scev: &mut Scev, test: Test) -> bool {
        if self.known.tests.iter().any(|&known| known == test || known == test.swapped()) {
            return true;
        }
        let ordered = |prover: &mut Self, scev: &mut Scev, sign, low, gap, high| {
            prover.ask(|prover| {
                let [low, high] = [low, high].map(|side| prover.known.lift(scev, side, sign));
                prover.known.is_ordered(&low, gap, &high)
            })
        };
        let Test { a, b, .. } = test;
        match test.order() {
            Some((sign, true, gap)) => ordered(self, scev, sign, a, gap, b),
            Some((sign, false, gap)) => ordered(self, scev, sign, b, gap, a),
            None if test.cc == IntCC::Equal => {
                [(a, b), (b, a)].iter().all(|&(x, y)| ordered(self, scev, Sign::Unsigned, x, 0, y))
            }
            None => {
                let difference = scev.exprs.sub(a, b);
                scev.exprs.as_constant(difference).is_some_and(|gap| gap != 0)
                    || [Sign::Unsigned, Sign::Signed].into_iter().any(|sign| {
                        ordered(self, scev, sign, a, 1, b) || ordered(self, scev, sign, b, 1, a)
                    })
            }
        }
    }

    /// Whether `known` is sure to hold here.
    pub fn holds(&mut self, scev: &mut Scev, known: Condition) -> bool {
        if let ValueDef::Result(inst, 1) = scev.func.dfg.value_def(known.0) {
            return !known.1 && self.never_overflows(scev, inst);
        }
        let mut proves = |scev: &mut Scev, test: Test| {
            let test = test.map(|side| self.view(scev, side));
            self.proves(scev, test)
        };
        // A conjunction fails if any of its parts does.
        let Some(opposite) = scev.tests(Condition(known.0, !known.1)) else { return false };
        if opposite.len() > 1 {
            return opposite.into_iter().any(|test| proves(scev, test.negated()));
        }
        scev.tests(known).is_some_and(|tests| tests.into_iter().all(|test| proves(scev, test)))
    }

    /// Whether `known` holds here in each iteration of the loop from number `first` on.
    pub fn holds_from(
        &mut self,
        scev: &mut Scev,
        known: Condition,
        id: LoopId,
        first: u32,
    ) -> bool {
        self.ask(|prover| {
            let counter = prover.known.counter(id);
            prover.known.order(&Sum::constant(first.into()), 0, &counter);
            prover.holds(scev, known)
        })
    }

    /// Whether `inst` is an addition or subtraction with an overflow check that cannot fire.
    pub fn never_overflows(&mut self, scev: &mut Scev, inst: Inst) -> bool {
        let dfg = &scev.func.dfg;
        let (sign, factor) = match dfg.insts[inst].opcode() {
            Opcode::UaddOverflow | Opcode::UaddOverflowTrap => (Sign::Unsigned, 1),
            Opcode::SaddOverflow => (Sign::Signed, 1),
            Opcode::UsubOverflow => (Sign::Unsigned, -1),
            Opcode::SsubOverflow => (Sign::Signed, -1),
            _ => return false,
        };
        let (args, ty) = (dfg.inst_args(inst), dfg.ctrl_typevar(inst));
        is_word(ty)
            && self.ask(|prover| {
                let sum = prover.true_sum(scev, args, sign, factor);
                let fits =
                    sum.is_some_and(|sum| prover.known.is_within(&sum, sign.limits(ty.bits())));
                legal("scev-overflow", fits)
            })
    }

    /// `args[0] + factor * args[1]`, without wrapping.
    fn true_sum(
        &mut self,
        scev: &mut Scev,
        args: &[Value],
        sign: Sign,
        factor: i128,
    ) -> Option<Sum> {
        let [a, b] = [args[0], args[1]].map(|arg| {
            let local = scev.local(arg);
            let expr = self.view(scev, local);
            self.known.lift(scev, expr, sign)
        });
        a.plus(&b, factor)
    }

    /// `expr` with each extension moved inside the recurrence that it extends, where that is
    /// proved not to wrap here.
    pub fn widened(&mut self, scev: &mut Scev, expr: Expr) -> Expr {
        let bits = scev.exprs.bits(expr);
        let mut wide = SmallVec::<[(Atom, Expr); 2]>::new();
        for symbol in scev.exprs.poly(expr).clone().symbols() {
            let atom = scev.exprs.atom(symbol);
            let Atom::Extend(sign, inner) = atom else { continue };
            wide.extend(
                self.ask(|prover| prover.widen(scev, inner, sign, bits)).map(|e| (atom, e)),
            );
        }
        let mut replace = |exprs: &mut Exprs, atom| {
            let found = wide.iter().find(|entry| entry.0 == atom);
            Some(found.map_or_else(|| exprs.of_atom(atom, bits), |entry| entry.1))
        };
        scev.exprs.map_atoms(expr, bits, &mut replace).unwrap_or(expr)
    }

    fn widen(&mut self, scev: &mut Scev, narrow: Expr, sign: Sign, bits: u32) -> Option<Expr> {
        let poly = scev.exprs.poly(narrow);
        poly.terms().iter().all(|term| term.0.degree() <= 1).then_some(())?;
        let (_, reading) = self.known.unwrapped(scev, narrow, sign)?;
        let wide = scev.exprs.map_atoms(narrow, bits, &mut |exprs, atom| {
            let (width, sign) = match atom {
                Atom::Counter(_, 1) | Atom::Extend(..) => (bits, reading),
                Atom::Value(_, width, _) => (width, reading),
                Atom::Op(opcode, a, _) => (exprs.bits(a), sign_of(opcode)),
                _ => return None,
            };
            let own = exprs.of_atom(atom, width);
            Some(exprs.resize(own, sign, bits))
        })?;
        // The wide form is congruent to the narrow one, so it is the extension if it is in range.
        let sum = self.known.lift(scev, wide, Sign::Signed);
        self.known.is_within(&sum, sign.limits(scev.exprs.bits(narrow))).then_some(wide)
    }
}
