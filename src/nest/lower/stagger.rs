//! Jamming for inner loops that cannot start or finish together.
//!
//! ```text
//! for i { pre(i); for k in 0..n(i) { f(i, k) }; post(i) }
//!   =>   for i by 2 { pre(i); f(i, 0..lag); pre(i+1)
//!                     for k in 0..shared { f(i, k+lag); f(i+1, k) }
//!                     the rest of f(i); post(i); the rest of f(i+1); post(i+1) }
//! ```
//!
//! In a triangle, the copies share the iterations that all of them have. With a lag, each copy
//! trails the one before it, which skews the nest into a wavefront. Either way every chain of
//! dependent operations keeps its order, and several advance at once.

use crate::analysis::poly::Poly;
use crate::ir::fold::{self, is_word, mask};
use crate::mutants::waived;
use crate::nest::depend::Scope;
use crate::nest::form::kernel::Assumptions;
use crate::nest::form::nodes::{FAR, Kind, NodeId, Nodes, Op};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Loop, Stmt, any, assigned, edit_loops, walk};
use crate::nest::form::variables::is_carried;
use crate::nest::prove::{self, Proof, Space, Trust, claim};
use crate::nest::tidy::forward_variables;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{Opcode, Type};

/// No copy runs more iterations by itself, before or after the shared loop.
const MAX_ALONE: i64 = 32;

/// One iteration of the outer loop, cut around an inner loop.
#[derive(Clone)]
pub struct Row {
    pub before: Vec<Stmt>,
    pub inner: Loop,
    pub after: Vec<Stmt>,
}

/// Neighbouring iterations of an outer loop.
#[derive(Clone)]
pub struct Group {
    /// The loop over the groups, with no body yet.
    pub main: Loop,
    pub rows: Vec<Row>,
    /// Whether the first group runs as it was written, because it may skip its inner loops.
    peels: bool,
    /// By how many iterations each row trails the one before it.
    pub lag: i64,
    pub assumptions: Assumptions,
}

impl Group {
    /// `copies` iterations of `lp`, if each is sure to reach the loop with the counter `inner`.
    pub fn new(
        nodes: &mut Nodes,
        scope: &Scope,
        lp: &Loop,
        inner: NodeId,
        copies: i64,
    ) -> Option<Group> {
        let peels = any(
            &lp.body,
            |stmt| matches!(*stmt, Stmt::If(cond, ..) if stmt.has_loop() && !lp.is_invariant(nodes, cond)),
        );
        let mut main = lp.groups(nodes, copies);
        main.count = &main.count + -i64::from(peels);
        main.trips = (main.trips - f32::from(peels)).max(0.0);
        let (space, mut assumptions) = (scope.space.inside(&main), Assumptions::default());
        let (mut used, mut private) = (NodeSet::default(), assigned(&lp.body));
        walk(&lp.body, &mut |stmt| stmt.uses().iter().for_each(|&id| nodes.reach(id, &mut used)));
        private.retain(|var| !is_carried(&lp.body, *var));

        let mut first = &(&lp.counter.poly() + i64::from(peels)) * copies;
        // Strips have a power of two of rows, so those before this one nearly always made whole groups.
        let has_quotients = used.iter().any(|id| nodes.as_quotient(id.symbol()).is_some());
        if let Some(done) = used.iter().find(|&id| has_quotients && nodes[id].kind == Kind::Resumed)
        {
            let excess = &(&nodes.quotient(&done.poly(), copies) * copies) - &done.poly();
            assumptions.add(claim(nodes, &excess, &scope.space, Trust::Possible)?);
            first = &first + &excess;
        }

        let rows = (0..copies).map(|copy| {
            let mut rewrite = Rewrite::counter(nodes, lp.counter, &first + copy);
            // Operands have smaller numbers than their users.
            for node in used.iter() {
                if let Some((value, assumed)) = settled(nodes, &mut rewrite, &space, node) {
                    rewrite.nodes.insert(node, value);
                    assumptions.add(assumed);
                }
            }
            // The last copy keeps the variables, and so leaves their last values.
            for &var in private.iter().filter(|_| copy + 1 < copies) {
                rewrite.vars.insert(var, nodes.vars.push(nodes.vars[var]));
            }
            let mut before = rewrite.copy_all(nodes, &lp.body);
            forward_variables(nodes, &mut before);
            let is_inner = |stmt: &Stmt| stmt.as_loop().is_some_and(|lp| lp.counter == inner);
            let mut after = before.split_off(before.iter().position(is_inner)?);
            let inner = after.remove(0).as_loop()?.clone();
            Some(Row { before: minor(nodes, before), inner, after: minor(nodes, after) })
        });
        let rows = rows.collect::<Option<_>>()?;
        Some(Group { main, rows, peels, lag: 0, assumptions })
    }

    /// The group with inner loops of one count, each `lag` iterations behind the one before. The
    /// iterations that this leaves out move to the code around them.
    pub fn aligned(&self, nodes: &mut Nodes, scope: &Scope, lag: i64) -> Option<Group> {
        let (first, last) = (&self.rows[0].inner.count, self.rows.len() as i64 - 1);
        let lead = |row: i64| lag * (last - row);
        // How many more iterations than the first row's count each has left after its lead.
        let spare = (0..).zip(&self.rows).map(|(at, row)| {
            let longer = (&row.inner.count - first).as_constant()?;
            (longer.unsigned_abs() <= MAX_ALONE as u64).then(|| longer - lead(at))
        });
        let spare: Vec<i64> = spare.collect::<Option<_>>()?;
        let least = *spare.iter().min()?;
        let (count, mut group) = (first + least, Group { lag, ..self.clone() });
        let whole = self.rows.iter().find(|row| row.inner.count == count);
        if whole.is_none() {
            let fits = claim(nodes, &count, &scope.space.inside(&self.main), Trust::Likely);
            group.assumptions.add(prove::legal("stagger-rows-are-long", fits)?);
        }
        let (counter, nonempty) = (nodes.counter(), whole.is_some_and(|row| row.inner.nonempty));
        for ((at, row), spare) in (0..).zip(&mut group.rows).zip(spare) {
            let mut alone = |start: &Poly, count: i64| {
                let part = row.inner.part(nodes, start, Poly::constant(count), 0.0);
                minor(nodes, vec![Stmt::Loop(part)])
            };
            row.before.extend(alone(&Poly::default(), lead(at)));
            row.after.splice(..0, alone(&(&count + lead(at)), spare - least));
            let body = Rewrite::counter(nodes, row.inner.counter, &counter.poly() + lead(at))
                .copy_all(nodes, &row.inner.body);
            row.inner = Loop { counter, count: count.clone(), nonempty, body, ..row.inner };
        }
        Some(group)
    }

    /// What replaces `lp`, once the group is aligned.
    pub fn statements(&self, nodes: &mut Nodes, lp: &Loop) -> Vec<Stmt> {
        let all = |part: fn(&Row) -> &Vec<Stmt>| self.rows.iter().flat_map(part).cloned();
        let shared = self.rows[0].inner.with_body(all(|row| &row.inner.body).collect());
        let body = all(|row| &row.before).chain([Stmt::Loop(shared)]).chain(all(|row| &row.after));
        let mut out = vec![Stmt::Loop(self.main.with_body(body.collect()))];
        let copies = Poly::constant(self.rows.len() as i64);
        if self.peels {
            let first = lp.part(nodes, &Poly::default(), copies.clone(), 0.0);
            out.splice(..0, minor(nodes, vec![Stmt::Loop(first)]));
            let any_group = nodes.compare(IntCC::SignedGreaterThanOrEqual, &lp.count, &copies);
            out = vec![Stmt::If(any_group, out, Vec::new())];
        }
        let rest = lp.remainder(nodes, copies.constant_term()).map(Stmt::Loop);
        out.extend(minor(nodes, Vec::from_iter(rest)));
        out
    }
}

/// `body` with its loops set apart as remainders, which no later step touches.
fn minor(nodes: &mut Nodes, mut body: Vec<Stmt>) -> Vec<Stmt> {
    edit_loops(&mut body, &mut |lp, out| match lp.count.as_constant() {
        Some(..=0) => {}
        Some(1) => out
            .extend(Rewrite::counter(nodes, lp.counter, Poly::default()).copy_all(nodes, &lp.body)),
        count => {
            let (counter, trips) = (nodes.counter(), count.map_or(lp.trips, |count| count as f32));
            out.push(Stmt::Loop(Loop {
                is_remainder: true,
                trips,
                ..lp.around(nodes, counter, &lp.body)
            }));
        }
    });
    body
}

/// What a quotient or a comparison of counters comes to after `rewrite`, anywhere in `space`.
fn settled(
    nodes: &mut Nodes,
    rewrite: &mut Rewrite,
    space: &Space,
    node: NodeId,
) -> Option<(NodeId, Assumptions)> {
    (!nodes[node].data && !nodes[node].fixed).then_some(())?;
    let Kind::Apply(op @ (Op::Icmp(_) | Op::Plain(Opcode::Ushr)), args) = nodes[node].kind.clone()
    else {
        return None;
    };
    let ty = Some(nodes[args[0]].ty).filter(|&ty| is_word(ty))?;
    let [a, b] = [args[0], args[1]].map(|arg| {
        let arg = rewrite.node(nodes, arg);
        nodes.poly(arg)
    });
    let (a, b) = (a?, b?);
    let Op::Icmp(cc) = op else {
        let divisor = 1 << b.as_constant().filter(|by| ty == I64 && (1..8).contains(by))?;
        a.variable_part().divided(divisor)?;
        let (exact, quotient) = (is_natural(nodes, &a, ty, space)?, nodes.quotient(&a, divisor));
        return Some((nodes.affine(I64, quotient), exact));
    };
    let at_least =
        |gap: &Poly, least: i64| claim(nodes, &(gap + -least), space, Trust::Proved).is_some();
    let (above, below) = (&a - &b, &b - &a);
    let possible = [
        (!at_least(&above, 0), (0, 1)),
        (!at_least(&above, 1) && !at_least(&below, 1), (0, 0)),
        (!at_least(&below, 0), (1, 0)),
    ];
    let mut outcomes =
        possible.iter().filter(|case| case.0).map(|&(_, (a, b))| fold::compare(cc, a, b, 8));
    let outcome = outcomes.next()?;
    (outcomes.all(|other| other == outcome) || waived("stagger-branch-is-settled")).then_some(())?;
    let exact = is_natural(nodes, &a, ty, space)?.and(is_natural(nodes, &b, ty, space)?);
    Some((nodes.int(I8, outcome.into()), exact))
}

/// That a number of type `ty` equals its polynomial, whether it is read as signed or unsigned.
fn is_natural(nodes: &Nodes, poly: &Poly, ty: Type, space: &Space) -> Proof {
    let most = ((mask(ty.bits()) >> 1) as i64).min(FAR);
    [poly, &(&-poly + most)]
        .into_iter()
        .map(|side| claim(nodes, side, space, Trust::Likely))
        .collect()
}
