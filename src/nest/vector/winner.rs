//! Variables that one iteration decides: a minimum with its index, or the last match.
//!
//! ```text
//! for i { if a[i] < best { best = a[i]; at = i } }
//!   =>   each lane keeps its least element and that iteration; then the winning iteration runs again
//! ```
//!
//! The lanes only find out which iteration was the last to set the variables. Running it as it was
//! written then gives all of them their values, to the bit. Among equal keys the first wins, or the
//! last if the comparison admits equality. A NaN never wins, and nothing beats one that is there at
//! the start. The loop stores nothing, so the iteration reads what it read before.

use super::{Parts, Setting, Vectorizer};
use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::form::build::is_signed;
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::lanes::{is_lane_type, vector_of};
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Op};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::tree::{Loop, Stmt, Var, accesses, any, assigned, edit_bodies};
use crate::nest::form::variables::{is_carried, reduction};
use crate::nest::prove::{self, Trust, claim};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::types::{I8, I32, I64};

/// The cycles to compare the lanes and to run the winner again.
pub const WINNER_CYCLES: f32 = 16.0;

pub struct Winner {
    /// The statements that set the variables, for one iteration.
    replay: Vec<Stmt>,
    /// When an iteration sets them, unless it has a key.
    cond: NodeId,
    key: Option<Key>,
    /// Each lane's winning iteration so far, or -1.
    at: Var,
    pub assumptions: Assumptions,
}

/// What iterations compete on.
struct Key {
    /// Holds if its first operand beats the second.
    beats: Op,
    /// The key of this iteration.
    own: NodeId,
    /// The key to beat, in terms of a read of the original's variable.
    held: (NodeId, NodeId, Var),
    /// Each lane's best key so far.
    best: Var,
}

/// Whether `stmt` may be a choice between a variable's old value and a new one.
pub fn chooses(nodes: &Nodes, stmt: &Stmt) -> bool {
    matches!(*stmt, Stmt::Set(_, value) if matches!(nodes.plain(value), Some((Opcode::Select, _))))
}

impl Winner {
    /// If one iteration decides all that the flat `body` carries, sums aside, takes those variables out.
    pub fn take(
        nodes: &mut Nodes,
        setting: Setting,
        lp: &Loop,
        body: &mut Vec<Stmt>,
    ) -> Option<Winner> {
        (lp.is_innermost() && body.iter().any(|stmt| chooses(nodes, stmt))).then_some(())?;
        legal("winner-no-stores", accesses(body).iter().all(|access| !access.1)).then_some(())?;
        let mut chosen = Vec::<(Var, NodeId, NodeId)>::new();
        for var in assigned(body).into_iter().filter(|&var| reduction(body, var).is_none()) {
            if is_carried(body, var) || setting.live_out.contains(lp, var) {
                let (read, value) = nodes.passed_on(body, var)?;
                chosen.push((var, read, value));
            }
        }
        let is_read = |node| chosen.iter().any(|entry| entry.1 == node);
        let ours = |stmt: &Stmt| chosen.iter().any(|entry| stmt.var() == Some(entry.0));
        let sees =
            |stmt: &Stmt| !ours(stmt) && stmt.uses().iter().any(|&id| nodes.depends(id, is_read));
        (!any(body, sees)).then_some(())?;

        let (test, holds) =
            chosen.iter().find_map(|&(_, read, value)| match nodes.plain(value)? {
                (Opcode::Select, &[test, then, _]) => Some((test, then != read)),
                _ => None,
            })?;
        let cond = if holds { test } else { nodes.not(test) };
        let mut key = None;
        for &(var, read, value) in &chosen {
            // A choice of the least of two integers has become `smin`, and will again.
            let new = nodes.operands(value).into_iter().rfind(|&operand| operand != read)?;
            let [then, otherwise] = if holds { [new, read] } else { [read, new] };
            let alike = nodes.select(test, then, otherwise) == value;
            (legal("winner-one-condition", alike) && !nodes.depends(new, is_read)).then_some(())?;
            if nodes.depends(cond, |node| node == read) {
                key.is_none().then_some(())?;
                key = Some(Key::new(nodes, cond, (var, read, new))?);
            }
        }
        let is_wide = key.as_ref().is_some_and(|key| nodes[key.own].ty.bits() == 64);
        let room = &-&lp.count + if is_wide { i64::MAX >> 2 } else { i32::MAX.into() };
        let fits = claim(nodes, &room, &setting.scope.space, Trust::Possible);
        let assumptions = prove::legal("winner-index-fits", fits)?;
        // The lanes have added its terms to the loop's sums, but not to those that it starts itself.
        let (mut replay, mut sums) = (body.clone(), assigned(body));
        sums.retain(|var| reduction(body, *var).is_some());
        edit_bodies(&mut replay, &mut |body| {
            body.retain(|stmt| stmt.var().is_none_or(|var| !sums.contains(&var)))
        });
        body.retain(|stmt| !ours(stmt));
        let at = nodes.vars.push(if is_wide { I64 } else { I32 });
        Some(Winner { replay, cond, key, at, assumptions })
    }

    /// Appends the statements by which each lane finds its own winner.
    pub fn track(&self, nodes: &mut Nodes, lp: &Loop, body: &mut Vec<Stmt>) {
        let mut wins = self.cond;
        if let Some(key) = &self.key {
            let best = nodes.get(key.best, body);
            wins = nodes.apply(key.beats, I8, &[key.own, best]);
            body.push(Stmt::Set(key.best, nodes.select(wins, key.own, best)));
        }
        let (earlier, now) =
            (nodes.get(self.at, body), nodes.affine(nodes.vars[self.at], lp.counter.poly()));
        body.push(Stmt::Set(self.at, nodes.select(wins, now, earlier)));
    }

    /// Whether the variable is one that [`track`](Winner::track) added.
    pub fn owns(&self, var: Var) -> bool {
        var == self.at || self.key.as_ref().is_some_and(|key| key.best == var)
    }
}

impl Key {
    /// The key, if `cond` orders some function of a variable's `new` value and of the one it `read`.
    fn new(
        nodes: &mut Nodes,
        cond: NodeId,
        (var, read, new): (Var, NodeId, NodeId),
    ) -> Option<Key> {
        use FloatCC::{GreaterThan, GreaterThanOrEqual, LessThan, LessThanOrEqual};
        let Kind::Apply(op, args) = nodes[cond].kind.clone() else { return None };
        let swaps = nodes.depends(args[0], |node| node == read);
        let beats = match op {
            Op::Icmp(cc) if !matches!(cc, IntCC::Equal | IntCC::NotEqual) => {
                Op::Icmp(if swaps { cc.swap_args() } else { cc })
            }
            Op::Fcmp(cc @ (LessThan | LessThanOrEqual | GreaterThan | GreaterThanOrEqual)) => {
                Op::Fcmp(if swaps { cc.swap_args() } else { cc })
            }
            _ => return None,
        };
        let (mut own, mut held) = if swaps { (args[1], args[0]) } else { (args[0], args[1]) };
        let mut updated = Rewrite::default();
        updated.nodes.insert(read, new);
        let other =
            |node| node != read && matches!(nodes[node].kind, Kind::Def(_) | Kind::Counter(_));
        (is_lane_type(nodes[own].ty) && !nodes.depends(held, other)).then_some(())?;
        legal("winner-keeps-its-key", updated.node(nodes, held) == own).then_some(())?;
        if let (Op::Icmp(cc), true) = (beats, nodes[own].ty.bits() < 32) {
            let extension = if is_signed(cc) { Opcode::Sextend } else { Opcode::Uextend };
            [own, held] = [own, held].map(|narrow| nodes.unary(extension, I32, narrow));
        }
        Some(Key { beats, own, held: (held, read, var), best: nodes.vars.push(nodes[own].ty) })
    }

    fn first_wins(&self) -> bool {
        use IntCC::{UnsignedGreaterThan, UnsignedLessThan};
        let strict = match self.beats {
            Op::Icmp(cc) => matches!(cc.unsigned(), UnsignedLessThan | UnsignedGreaterThan),
            other => matches!(other, Op::Fcmp(FloatCC::LessThan | FloatCC::GreaterThan)),
        };
        strict && !waived("winner-ties")
    }
}

impl Vectorizer<'_> {
    /// Gives a variable its own value in every lane, from `start`. Returns what they are `after`.
    fn own_lanes(
        &mut self,
        var: Var,
        start: NodeId,
        before: &mut Vec<Stmt>,
        after: &mut Vec<Stmt>,
    ) -> Option<Parts> {
        let ends = self.splat(start)?.into_iter().map(|start| {
            let part = self.nodes.vars.push(self.ty(start));
            self.vars.entry(var).or_default().push(part);
            before.push(Stmt::Set(part, start));
            self.nodes.get(part, after)
        });
        Some(ends.collect())
    }

    /// Appends the code that starts the lanes `before` the loop, and that runs the winner `after` it.
    pub(super) fn spread_winner(
        &mut self,
        winner: &Winner,
        lp: &Loop,
        before: &mut Vec<Stmt>,
        after: &mut Vec<Stmt>,
    ) -> Option<()> {
        let none = self.nodes.int(self.nodes.vars[winner.at], -1);
        let (mut places, mut opcode) =
            (self.own_lanes(winner.at, none, before, after)?, Opcode::Smax);
        if let Some(key) = &winner.key {
            let ((held, read, var), mut at_start) = (key.held, Rewrite::default());
            at_start.nodes.insert(read, self.nodes.get(var, before));
            let start = at_start.node(self.nodes, held);
            let keys = self.own_lanes(key.best, start, before, after)?;
            let best = Parts::from_elem(self.best_of(key.beats, &keys)?, keys.len());
            let differs = if self.ty(start).is_int() {
                Op::Icmp(IntCC::NotEqual)
            } else {
                Op::Fcmp(FloatCC::NotEqual)
            };
            let beaten = self.each(differs, self.ty(places[0]), &[&keys, &best])?;
            places = self.map(Opcode::Bor, &[&places, &beaten])?;
            opcode = if key.first_wins() { Opcode::Umin } else { opcode };
        }
        let place = self.joined(opcode, places).and_then(|all| self.across(opcode, all))?;

        // If no iteration set the variables, the first does nothing again. The upper limit matters
        // only under speculation.
        let nodes = &mut *self.nodes;
        let place = nodes.symbol(place);
        let place = nodes.combine(Opcode::Smin, &place, &(&lp.count + -1));
        let place = nodes.combine(Opcode::Smax, &place, &Poly::default());
        let replay = Rewrite::counter(nodes, lp.counter, place).copy_all(nodes, &winner.replay);
        let lanes = Poly::constant(self.lanes.into());
        let ran = nodes.compare(IntCC::SignedGreaterThanOrEqual, &lp.count, &lanes);
        after.push(Stmt::If(ran, replay, Vec::new()));
        Some(())
    }

    /// The best of all `keys`, in every lane.
    fn best_of(&mut self, beats: Op, keys: &Parts) -> Option<NodeId> {
        let ty = vector_of(self.ty(keys[0]).lane_type());
        let better = |this: &mut Self, a: NodeId, b: NodeId| {
            let mask = this.op(beats, ty.as_int(), &[a, b])?;
            let mask = this.nodes.cast(mask, ty);
            this.plain(Opcode::Bitselect, &[mask, a, b])
        };
        let best = keys[1..].iter().try_fold(keys[0], |best, &part| better(self, best, part))?;
        (0..ty.lane_count().ilog2()).try_fold(best, |best, bit| {
            let other = self.shuffle(best, best, ty, |lane| lane ^ (1 << bit))?;
            better(self, best, other)
        })
    }
}
