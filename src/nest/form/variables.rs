//! What a body does with its variables: which it carries, which are reductions, which live on.

use super::nodes::{NodeId, Nodes, Op};
use super::set::NodeSet;
use super::tree::{Stmt, Var, walk};
use crate::ir::fold::{is_word, mask};
use crate::mutants::legal;
use crate::report::{Note, Reason};
use cranelift_codegen::ir::types::F32;
use cranelift_codegen::ir::{Opcode, Type};

/// A value may be handed on for this many iterations, from one variable to the next.
const MAX_HANDED: u32 = 8;

/// Whether `body` may read `var` before it has set it, and whether it is sure to set it.
pub fn exposure(body: &[Stmt], var: Var) -> (bool, bool) {
    let (mut exposed, mut set) = (false, false);
    for stmt in body {
        let (reads, sets) = match stmt {
            Stmt::Set(written, _) => (false, *written == var),
            Stmt::Loop(lp) => (exposure(&lp.body, var).0, lp.nonempty && exposure(&lp.body, var).1),
            Stmt::If(_, then, otherwise) => {
                let (then, otherwise) = (exposure(then, var), exposure(otherwise, var));
                (then.0 || otherwise.0, then.1 && otherwise.1)
            }
            _ => (stmt.var() == Some(var), false),
        };
        exposed |= reads && !set;
        set |= sets;
    }
    (exposed, set)
}

/// Whether one iteration of `body` passes `var` to the next.
pub fn is_carried(body: &[Stmt], var: Var) -> bool {
    exposure(body, var).0
}

/// The one kind of update that `body` applies to `var`, if it does nothing else with it.
pub fn reduction(body: &[Stmt], var: Var) -> Option<Opcode> {
    let (mut kind, mut pure) = (None, true);
    walk(body, &mut |stmt| match *stmt {
        Stmt::Reduce(reduced, opcode, _) if reduced == var => {
            pure &= legal("order-mixed-updates", *kind.get_or_insert(opcode) == opcode)
        }
        _ => pure &= stmt.var() != Some(var),
    });
    kind.filter(|_| pure)
}

/// The operation that joins two operands of a reduction, or two partial results.
pub fn joining(opcode: Opcode) -> Opcode {
    if opcode == Opcode::Fsub { Opcode::Fadd } else { opcode }
}

impl Nodes {
    /// Appends a read of `var`, and returns its result.
    pub fn get(&mut self, var: Var, out: &mut Vec<Stmt>) -> NodeId {
        let def = self.def(self.vars[var]);
        out.push(Stmt::Get(def, var));
        def
    }

    /// Names the parameter that a variable stands for.
    pub fn blame(&self, reason: &'static Reason, var: Var) -> Note {
        self.names.get(&var).map_or(reason.note(), |&value| reason.about(value))
    }

    /// The read of `var` and the value that it is then set to, if `body` does nothing else with it.
    pub fn passed_on(&self, body: &[Stmt], var: Var) -> Option<(NodeId, NodeId)> {
        let mut uses = body.iter().filter(|stmt| stmt.any(&|stmt| stmt.var() == Some(var)));
        match (uses.next()?, uses.next()?, uses.next()) {
            (&Stmt::Get(read, _), &Stmt::Set(_, value), None) => Some((read, value)),
            _ => None,
        }
    }

    /// What each iteration leaves in `var` for the next, if that comes from the last few alone.
    pub fn handed_on(&self, body: &[Stmt], var: Var) -> Option<NodeId> {
        let value = self.passed_on(body, var)?.1;
        self.is_recent(body, value, MAX_HANDED - 1).then_some(value)
    }

    /// Whether `value` needs nothing from more than `iterations` back.
    fn is_recent(&self, body: &[Stmt], value: NodeId, iterations: u32) -> bool {
        let (mut used, mut reads) = (NodeSet::default(), Vec::new());
        self.reach(value, &mut used);
        walk(body, &mut |stmt| reads.extend(stmt.var().zip(stmt.def())));
        for left in (0..=iterations).rev() {
            let needed = std::mem::take(&mut used);
            for &(var, _) in reads.iter().filter(|read| needed.contains(read.1)) {
                match self.passed_on(body, var) {
                    Some((_, earlier)) if left > 0 && earlier != value => {
                        self.reach(earlier, &mut used)
                    }
                    _ => return false,
                }
            }
        }
        true
    }

    /// What each iteration adds to `var`, if that is an integer sum whose running value may be used.
    pub fn scanned(&self, body: &[Stmt], var: Var) -> Option<NodeId> {
        let (read, sum) = self.passed_on(body, var).filter(|_| is_word(self.vars[var]))?;
        // C does narrow arithmetic in `int`.
        let inside = |node, opcodes: &[Opcode]| match self.plain(node) {
            Some((opcode, &[inner])) if opcodes.contains(&opcode) => inner,
            _ => node,
        };
        let (Opcode::Iadd, &[a, b]) = self.plain(inside(sum, &[Opcode::Ireduce]))? else {
            return None;
        };
        let is_read = |node| inside(node, &[Opcode::Uextend, Opcode::Sextend]) == read;
        let term = if is_read(a) { b } else { is_read(b).then_some(a)? };
        self.is_recent(body, term, 0).then_some(term)
    }

    /// What neighbouring lanes get from each other through `var`, if they can.
    pub fn between_lanes(&self, body: &[Stmt], var: Var) -> Option<NodeId> {
        self.handed_on(body, var).or_else(|| self.scanned(body, var))
    }

    /// Whether the updates of a reduction may be done in any order.
    pub fn commutative(&self, opcode: Opcode) -> bool {
        match opcode {
            Opcode::Fadd | Opcode::Fsub => legal("reduce-float-order", self.reassociates),
            Opcode::Fmul => false,
            _ => true,
        }
    }

    /// Whether an update by the [`identity`](Nodes::identity) may stand for one by `operand` that is
    /// skipped. Any float operation would change the bits of a signalling NaN.
    pub fn has_identity(&self, operand: NodeId) -> bool {
        legal("reduce-skipped-float", self[operand].ty.is_int() || self.reassociates)
    }

    /// The operand that leaves a reduction as it is.
    pub fn identity(&mut self, opcode: Opcode, ty: Type) -> NodeId {
        let float = |value: f64| {
            if ty == F32 { u128::from((value as f32).to_bits()) } else { value.to_bits().into() }
        };
        let max = (mask(ty.bits()) >> 1) as i64;
        let bits = match opcode {
            Opcode::Imul => return self.int(ty, 1),
            Opcode::Band | Opcode::Umin => return self.int(ty, -1),
            Opcode::Smin => return self.int(ty, max),
            Opcode::Smax => return self.int(ty, !max),
            Opcode::Fadd => float(-0.0),
            Opcode::Fmul => float(1.0),
            Opcode::Fmin => float(f64::INFINITY),
            Opcode::Fmax => float(f64::NEG_INFINITY),
            _ => return self.zero(ty),
        };
        self.raw(Op::Bits(bits), ty, &[])
    }
}
