//! Statements. Values cross loop iterations and branches only in variables.
//!
//! A statement's result, a [`Def`](super::nodes::Kind::Def) node, can be used by the statements
//! after it in the same body and inside them.

use super::nodes::{Args, NodeId, Nodes};
use crate::analysis::poly::Poly;
use cranelift_codegen::ir::{
    Block, Inst, LibCall, MemFlagsData, Opcode, StackSlot, TrapCode, Type,
};
use cranelift_entity::entity_impl;
use smallvec::SmallVec;

/// More iterations than any processor's reorder buffer holds.
const SPECULATED_ITERATIONS: u64 = 1024;

/// A mutable variable. One that was never set holds zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Var(u32);
entity_impl!(Var, "var");

/// How an address is kept in its sandbox when a branch of the fast nest is mispredicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Confine {
    No,
    /// It becomes null.
    ToNull,
    /// It becomes `base`, around which `guard_bytes` are reserved.
    ToBase {
        base: NodeId,
        guard_bytes: u64,
    },
}

/// A load or store of `ty` at `base + offset`.
#[derive(Clone, Debug)]
pub struct Access {
    /// The part of the address that is not affine, if any.
    pub base: Option<NodeId>,
    /// A true integer if there is no `base`.
    pub offset: Poly,
    pub ty: Type,
    pub flags: MemFlagsData,
    /// The instruction of the original that this stands for.
    pub inst: Inst,
    pub confine: Confine,
    /// Whether the guard proves it inside an extent in every iteration, even those that skip it.
    pub in_extent: bool,
    /// The private stack slot that it touches.
    pub slot: Option<StackSlot>,
    /// Whether it may change places although it may fault, since no one could tell which did.
    pub faults_commute: bool,
    /// Accesses that add the same pointers to their offset have the same number.
    pub array: u32,
}

impl Access {
    pub fn bytes(&self) -> i64 {
        self.ty.bytes().into()
    }

    pub fn may_fault(&self) -> bool {
        !self.flags.notrap() && !self.in_extent
    }

    pub fn same_cell(&self, other: &Access) -> bool {
        self.ty == other.ty && self.distance(other) == Some(0)
    }

    /// How many bytes after this access `other` starts, if that is constant.
    pub fn distance(&self, other: &Access) -> Option<i64> {
        fn variable(
            access: &Access,
        ) -> impl Iterator<Item = &(crate::analysis::poly::Monomial, i64)> {
            access.offset.terms().iter().filter(|term| term.0.degree() != 0)
        }
        let alike = self.base == other.base && variable(self).eq(variable(other));
        alike.then(|| other.offset.constant_term().wrapping_sub(self.offset.constant_term()))
    }

    /// How far the address moves in one iteration of a loop, `base` aside.
    pub fn stride(&self, counter: NodeId) -> Poly {
        self.offset.coefficient(counter.symbol())
    }

    /// Whether the address is the same in every iteration of the loop.
    pub fn is_invariant(&self, nodes: &Nodes, lp: &Loop) -> bool {
        let parts = self.offset.symbols().map(NodeId::of).chain(self.base);
        parts.into_iter().all(|part| lp.is_invariant(nodes, part))
    }

    /// Whether speculation past the latch of a loop could take the access out of its sandbox.
    pub fn needs_clamp(&self, counter: NodeId) -> bool {
        let stride = self.stride(counter);
        match self.confine {
            Confine::No => false,
            Confine::ToNull => !stride.is_zero(),
            Confine::ToBase { guard_bytes, .. } => stride.as_constant().is_none_or(|stride| {
                stride.unsigned_abs() > guard_bytes / 2 / SPECULATED_ITERATIONS
            }),
        }
    }

    /// An access of `ty`, `bytes` further on.
    pub fn moved(&self, bytes: &Poly, ty: Type) -> Access {
        Access { offset: &self.offset + bytes, ty, ..self.clone() }
    }
}

#[derive(Clone, Debug)]
pub struct Loop {
    /// Runs from 0, and names the loop.
    pub counter: NodeId,
    /// From 0 to [`MAX_COUNT`](super::nodes::MAX_COUNT) whenever the loop is reached.
    pub count: Poly,
    pub nonempty: bool,
    pub body: Vec<Stmt>,
    /// The header of the loop in the original.
    pub header: Block,
    /// How many instructions the original spends on one iteration, inner loops aside.
    pub weight: f32,
    /// How many iterations to expect.
    pub trips: f32,
    /// Its iterations for each one of the original's: 4 after re-rolling by four.
    pub scale: f32,
    /// Whether it runs the iterations that whole groups leave over.
    pub is_remainder: bool,
}

/// Where a statement that leaves the nest goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leave {
    /// An exit block of the original, or its header to finish the job there.
    To(Block),
    /// Back to the guard, for the next strip. The arguments are those of the original's header, and
    /// then the number of iterations done.
    Again,
}

#[derive(Clone, Debug)]
pub enum Stmt {
    Load(NodeId, Access),
    Store(NodeId, Access),
    Get(NodeId, Var),
    Set(Var, NodeId),
    /// `var = var opcode value`.
    Reduce(Var, Opcode, NodeId),
    /// An operation that may trap, or a call that must keep its place, done like this instruction
    /// of the original.
    Checked(NodeId, Inst, Args),
    /// A call that has no effect, and whose result depends on its operands alone.
    Pure(NodeId, Inst, Args),
    /// Traps if the condition holds.
    Trap(NodeId, TrapCode, Inst),
    /// Leaves the nest if the condition holds.
    Exit(NodeId, Leave, SmallVec<[NodeId; 4]>),
    /// Leaves the innermost loop around it.
    Break,
    Call(LibCall, Args),
    If(NodeId, Vec<Stmt>, Vec<Stmt>),
    Loop(Loop),
}

impl Stmt {
    /// The bodies directly inside.
    pub fn bodies(&self) -> impl Iterator<Item = &Vec<Stmt>> {
        let bodies = match self {
            Stmt::If(_, then, otherwise) => [Some(then), Some(otherwise)],
            Stmt::Loop(inner) => [Some(&inner.body), None],
            _ => [None, None],
        };
        bodies.into_iter().flatten()
    }

    pub fn bodies_mut(&mut self) -> impl Iterator<Item = &mut Vec<Stmt>> {
        let bodies = match self {
            Stmt::If(_, then, otherwise) => [Some(then), Some(otherwise)],
            Stmt::Loop(inner) => [Some(&mut inner.body), None],
            _ => [None, None],
        };
        bodies.into_iter().flatten()
    }

    pub fn as_loop(&self) -> Option<&Loop> {
        if let Stmt::Loop(inner) = self { Some(inner) } else { None }
    }

    pub fn access(&self) -> Option<&Access> {
        match self {
            Stmt::Load(_, access) | Stmt::Store(_, access) => Some(access),
            _ => None,
        }
    }

    pub fn def(&self) -> Option<NodeId> {
        match *self {
            Stmt::Load(def, _)
            | Stmt::Get(def, _)
            | Stmt::Checked(def, ..)
            | Stmt::Pure(def, ..) => Some(def),
            _ => None,
        }
    }

    pub fn assigned(&self) -> Option<Var> {
        match *self {
            Stmt::Set(var, _) | Stmt::Reduce(var, ..) => Some(var),
            _ => None,
        }
    }

    /// The variable that the statement reads or writes.
    pub fn var(&self) -> Option<Var> {
        match *self {
            Stmt::Get(_, var) => Some(var),
            _ => self.assigned(),
        }
    }

    /// Whether control may stop or leave here, so that what ran before is observable.
    pub fn may_leave(&self) -> bool {
        match self {
            Stmt::Load(_, access) | Stmt::Store(_, access) => access.may_fault(),
            Stmt::Checked(..) | Stmt::Trap(..) | Stmt::Exit(..) | Stmt::Break | Stmt::Call(..) => {
                true
            }
            _ => false,
        }
    }

    /// Whether the statement must keep its place among the stores and among its kind.
    pub fn is_pinned(&self) -> bool {
        self.may_leave() && !self.access().is_some_and(|access| access.faults_commute)
    }

    /// The nodes that this statement uses, those of inner statements aside.
    pub fn uses(&self) -> SmallVec<[NodeId; 6]> {
        let mut uses = SmallVec::new();
        match self {
            Stmt::Store(value, _)
            | Stmt::Set(_, value)
            | Stmt::Reduce(_, _, value)
            | Stmt::Trap(value, ..)
            | Stmt::If(value, ..) => uses.push(*value),
            Stmt::Checked(_, _, args) | Stmt::Pure(_, _, args) | Stmt::Call(_, args) => {
                uses.extend_from_slice(args)
            }
            Stmt::Exit(cond, _, args) => uses.extend(args.iter().chain([cond]).copied()),
            Stmt::Loop(inner) => uses.extend(inner.count.symbols().map(NodeId::of)),
            Stmt::Load(..) | Stmt::Get(..) | Stmt::Break => {}
        }
        if let Some(access) = self.access() {
            uses.extend(access.base.into_iter().chain(access.offset.symbols().map(NodeId::of)));
        }
        uses
    }

    /// Whether `test` holds for this statement or one inside it.
    pub fn any(&self, test: &impl Fn(&Stmt) -> bool) -> bool {
        test(self) || self.bodies().flatten().any(|inner| inner.any(test))
    }

    pub fn has_loop(&self) -> bool {
        self.any(&|stmt| matches!(stmt, Stmt::Loop(_)))
    }
}

/// Visits every statement in order, each before those inside it.
pub fn walk<'a>(body: &'a [Stmt], visit: &mut impl FnMut(&'a Stmt)) {
    for stmt in body {
        visit(stmt);
        stmt.bodies().for_each(|inner| walk(inner, visit));
    }
}

/// Edits every body, inner ones first.
pub fn edit_bodies(body: &mut Vec<Stmt>, edit: &mut impl FnMut(&mut Vec<Stmt>)) {
    body.iter_mut().flat_map(Stmt::bodies_mut).for_each(|inner| edit_bodies(inner, edit));
    edit(body);
}

/// Edits every access.
pub fn edit_accesses(body: &mut [Stmt], edit: &mut impl FnMut(&mut Access)) {
    for stmt in body {
        match stmt {
            Stmt::Load(_, access) | Stmt::Store(_, access) => edit(access),
            _ => stmt.bodies_mut().for_each(|inner| edit_accesses(inner, edit)),
        }
    }
}

/// `body` cut into *stretches*: each statement that holds a loop, and each run of the others.
pub fn stretches(body: &[Stmt]) -> impl Iterator<Item = &[Stmt]> {
    body.chunk_by(|a, b| !a.has_loop() && !b.has_loop())
}

/// Replaces every loop, inner ones first, by the statements that `edit` appends.
pub fn edit_loops(body: &mut Vec<Stmt>, edit: &mut impl FnMut(Loop, &mut Vec<Stmt>)) {
    edit_bodies(body, &mut |body| {
        if body.iter().any(|stmt| matches!(stmt, Stmt::Loop(_))) {
            for stmt in std::mem::take(body) {
                match stmt {
                    Stmt::Loop(inner) => edit(inner, body),
                    other => body.push(other),
                }
            }
        }
    });
}

pub fn any(body: &[Stmt], test: impl Fn(&Stmt) -> bool) -> bool {
    body.iter().any(|stmt| stmt.any(&test))
}

/// The outermost loops of `body`, whichever arms they are in.
pub fn loops_of(body: &[Stmt]) -> Vec<&Loop> {
    let loops = body.iter().flat_map(|stmt| match stmt {
        Stmt::Loop(inner) => vec![inner],
        _ => stmt.bodies().flat_map(|arm| loops_of(arm)).collect(),
    });
    loops.collect()
}

pub fn size(body: &[Stmt]) -> usize {
    let mut size = 0;
    walk(body, &mut |_| size += 1);
    size
}

/// The variables that `body` may change, in order of number.
pub fn assigned(body: &[Stmt]) -> SmallVec<[Var; 8]> {
    let mut vars = SmallVec::<[Var; 8]>::new();
    walk(body, &mut |stmt| vars.extend(stmt.assigned()));
    vars.sort_unstable();
    vars.dedup();
    vars
}

/// Every access, with whether it is a store.
pub fn accesses(body: &[Stmt]) -> SmallVec<[(&Access, bool); 8]> {
    let mut all = SmallVec::new();
    walk(body, &mut |stmt| {
        all.extend(stmt.access().map(|access| (access, matches!(stmt, Stmt::Store(..)))))
    });
    all
}

impl Loop {
    pub fn is_innermost(&self) -> bool {
        !self.body.iter().any(Stmt::has_loop)
    }

    /// Whether the node is the same in every iteration.
    pub fn is_invariant(&self, nodes: &Nodes, node: NodeId) -> bool {
        let defined = |node: NodeId| any(&self.body, |stmt| stmt.def() == Some(node));
        !nodes.depends(node, |node| node == self.counter || nodes[node].data && defined(node))
    }

    /// The loops directly inside, whichever arms they are in.
    pub fn inner_loops(&self) -> Vec<&Loop> {
        loops_of(&self.body)
    }

    /// The loop and those perfectly nested in it, outer first.
    pub fn band(&self) -> Vec<&Loop> {
        std::iter::successors(Some(self), |lp| match &lp.body[..] {
            [Stmt::Loop(inner)] => Some(inner),
            _ => None,
        })
        .collect()
    }

    /// A loop like this one, with another body.
    pub fn with_body(&self, body: Vec<Stmt>) -> Loop {
        Loop { body, count: self.count.clone(), ..*self }
    }
}
