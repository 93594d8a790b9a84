//! Which parameters are counters and which exit counts a loop, as scalar evolution finds them.

use super::Lifter;
use super::cells::Cell;
use super::shape::{MAX_VISITS, Shape};
use crate::analysis::failure::is_failure;
use crate::analysis::flow::LoopId;
use crate::analysis::poly::Poly;
use crate::analysis::scev::{Atom, Expr, Scev, Sign};
use crate::ir::edges::{Edge, successors};
use crate::ir::effects::Effect;
use crate::ir::fold::is_word;
use crate::nest::form::nodes::NodeId;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Opcode, Type, Value, ValueDef};
use rustc_hash::FxHashMap;

pub struct Counts<'a> {
    shape: Shape<'a>,
    scev: Scev<'a>,
    exits: FxHashMap<LoopId, Option<Edge>>,
    /// Whether the nest rounds its outer counter, so that it might be counted as a ragged one.
    pub may_be_ragged: bool,
    /// The counters that are kept in memory.
    pub cells: Vec<Cell>,
}

impl<'a> Counts<'a> {
    pub fn new(shape: Shape<'a>, scev: Scev<'a>) -> Self {
        Counts { shape, scev, exits: FxHashMap::default(), may_be_ragged: false, cells: Vec::new() }
    }

    /// What each iteration adds to a parameter of the loop's header, if that is invariant.
    pub fn step(&mut self, id: LoopId, param: Value) -> Option<Expr> {
        let evolution = self.scev.evolution_in(param, id)?;
        self.scev.exprs.affine(evolution, id).map(|(_, step)| step)
    }

    /// The exit that tests the counters in every iteration. A latch's is preferred, and a failing
    /// exit is taken only if the loop has no other kind.
    pub fn exit(&mut self, id: LoopId) -> Option<Edge> {
        if let Some(&known) = self.exits.get(&id) {
            return known;
        }
        let Shape { func, flow, .. } = self.shape;
        let only_fails = flow.exits(func, id).all(|exit| is_failure(func, exit.1));
        let above = |&block: &_| flow.idom(block).filter(|&above| flow.contains(id, above));
        let blocks = std::iter::successors(Some(flow.back_edge(id).from), above);
        let shape = self.shape;
        let exit = blocks
            .filter(|&block| flow.loop_of(block) == Some(id) && shape.opcode(block) == Opcode::Brif)
            .filter_map(|block| successors(func, block).find(|edge| !flow.contains(id, edge.1)))
            .filter(|exit| only_fails || !is_failure(func, exit.1))
            .map(|exit| exit.0)
            .find(|&edge| self.tests_counters(id, edge) || self.scev.exit_count(edge).is_some());
        self.exits.insert(id, exit);
        exit
    }

    /// Whether the condition of `exit` varies with the loop's counters, and with nothing else.
    pub fn tests_counters(&mut self, id: LoopId, exit: Edge) -> bool {
        self.varies(id, self.shape.condition(exit.from), &mut { MAX_VISITS }) == Some(true)
    }

    /// Whether the loop is innermost, and may end other than by its count or by a failed check.
    pub fn is_search(&mut self, id: LoopId) -> bool {
        let (Shape { func, flow, .. }, test) = (self.shape, self.exit(id));
        flow.loops[id].height == 1
            && flow.exits(func, id).any(|exit| Some(exit.0) != test && !is_failure(func, exit.1))
    }

    /// Whether `value` depends on the loop's counters, or `None` if on anything else that varies.
    /// A load from an invariant address passes, since the guard may perform it.
    fn varies(&mut self, id: LoopId, value: Value, visits: &mut u32) -> Option<bool> {
        let Shape { func, flow, effects } = self.shape;
        *visits = visits.checked_sub(1)?;
        let inst = match func.dfg.value_def(value) {
            _ if !flow.defines(func, id, value) => return Some(false),
            ValueDef::Result(inst, _) => inst,
            _ => return self.step(id, value).map(|_| true),
        };
        let mut args = func.dfg.inst_args(inst).iter();
        let varies = args.try_fold(false, |any, &arg| Some(any | self.varies(id, arg, visits)?))?;
        match effects.of(func, inst) {
            Effect::Load(_) if let Some(cell) = self.cells.iter().find(|cell| cell.has(inst)) => {
                cell.step(self.shape, id).map(|step| step != 0)
            }
            Effect::Load(_) => (!varies).then_some(false),
            Effect::Pure | Effect::Check => Some(varies),
            _ => None,
        }
    }
}

impl Lifter<'_, '_> {
    /// The node for an expression over values from before a loop. `depth` is as for `import`.
    pub(super) fn expression(&mut self, expr: Expr, depth: u32) -> Option<NodeId> {
        let exprs = &self.counts.scev.exprs;
        let (poly, ty) = (exprs.poly(expr).clone(), Type::int(exprs.bits(expr) as u16)?);
        let mut sum = self.nodes.int(ty, poly.constant_term());
        for &(monomial, coefficient) in poly.variable_part().terms() {
            let mut term = self.nodes.int(ty, coefficient);
            for symbol in monomial.symbols() {
                let factor = self.atom(self.counts.scev.exprs.atom(symbol), ty, depth)?;
                term = self.nodes.binary(Opcode::Imul, term, factor);
            }
            sum = self.nodes.binary(Opcode::Iadd, sum, term);
        }
        Some(sum)
    }

    fn atom(&mut self, atom: Atom, ty: Type, depth: u32) -> Option<NodeId> {
        let Shape { func, flow, .. } = self.shape;
        let (node, sign) = match atom {
            Atom::Value(value, ..) if flow.defines(func, self.root, value) => {
                (self.value(value).ok()?, None)
            }
            Atom::Value(value, ..) => (self.import(value, depth), None),
            Atom::Extend(sign, inner) => (self.expression(inner, depth)?, Some(sign)),
            Atom::Op(opcode, a, b) => {
                let (a, b) = (self.expression(a, depth)?, self.expression(b, depth)?);
                (self.nodes.binary(opcode, a, b), None)
            }
            Atom::Counter(..) | Atom::Choose(..) => return None,
        };
        match sign {
            _ if !is_word(self.nodes[node].ty) => None,
            _ if self.nodes[node].ty.bits() >= ty.bits() => Some(self.nodes.resize(node, ty)),
            Some(Sign::Signed) => Some(self.nodes.unary(Opcode::Sextend, ty, node)),
            Some(Sign::Unsigned) => Some(self.nodes.unary(Opcode::Uextend, ty, node)),
            None => None,
        }
    }

    /// Scalar evolution's count of the back edges before `exit`, as one fixed symbol.
    pub(super) fn evolved_count(&mut self, exit: Edge, depth: u32) -> Option<Poly> {
        let count = self.counts.scev.exit_count(exit)?;
        let (back_edges, tests) = count.predicated();
        for test in tests {
            let (a, b) = (self.expression(test.a, depth)?, self.expression(test.b, depth)?);
            let holds = self.nodes.icmp(test.cc, a, b);
            self.assume(holds, true).then_some(())?;
        }
        let count =
            self.expression(back_edges.0, depth).filter(|&count| self.nodes[count].fixed)?;
        self.counted_by_evolution = true;
        let narrow = self.nodes[count].ty != I64;
        let wide = if narrow { self.nodes.unary(Opcode::Uextend, I64, count) } else { count };
        Some(self.nodes.constant(wide).map_or(wide.poly(), Poly::constant))
    }
}
