//! The one place where facts about true integers come from: a proof, or a clause for the guard.
//!
//! A claim is that a polynomial is not negative anywhere in an iteration space. Counters are
//! eliminated from the inside out, each replaced by its first or its last value according to the
//! sign of its coefficient. What is left mentions only fixed symbols, and is either decided by
//! their ranges or left to the guard.

use crate::analysis::poly::Poly;
use crate::mutants::{self, waived};
use crate::nest::form::kernel::{Assumptions, Clause};
use crate::nest::form::nodes::{FAR, Kind, NodeId, Nodes};
use crate::nest::form::tree::Loop;
use cranelift_codegen::ir::Opcode;
use smallvec::SmallVec;

/// The assumptions under which something holds, or `None` if it may not.
pub type Proof = Option<Assumptions>;

/// Where a claim has to hold.
#[derive(Clone, Default)]
pub struct Space {
    /// Counters with their counts, outer first. A count may mention the counters before it.
    pub loops: SmallVec<[(NodeId, Poly); 4]>,
    /// The place is not reached at all if one of these is not negative.
    pub unless: Clause,
}

/// Whether a clause may go to the guard.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// No: it must be proved.
    Proved,
    /// If it holds for plausible values.
    Likely,
    /// Unless it is known to be false.
    Possible,
}

impl Space {
    /// The space of the loop's body.
    pub fn inside(&self, lp: &Loop) -> Space {
        let mut inside = self.clone();
        inside.loops.push((lp.counter, lp.count.clone()));
        inside
    }

    /// The space of the arm that runs when `cond` is `taken`.
    pub fn arm(&self, nodes: &mut Nodes, cond: NodeId, taken: bool) -> Space {
        let mut arm = self.clone();
        arm.unless.extend(nodes.skipped_if(cond, taken));
        arm
    }
}

/// A proof that correctness depends on, as [`mutants::legal`] marks a condition.
pub fn legal(name: &'static str, proof: Proof) -> Proof {
    proof.or_else(|| waived(name).then(Assumptions::default))
}

/// A fixed polynomial that `poly` is never below in `space`, and what that assumes.
pub fn least(
    nodes: &Nodes,
    poly: &Poly,
    space: &Space,
    trust: Trust,
) -> Option<(Poly, Assumptions)> {
    let (mut bound, mut assumed) = (poly.clone(), Assumptions::default());
    for (counter, count) in space.loops.iter().rev() {
        while let Some((lower, sound)) = without_derived(nodes, &bound, *counter, space, trust) {
            bound = lower;
            assumed.add(sound);
        }
        let symbol = counter.symbol();
        let slope = bound.coefficient(symbol);
        if slope.is_zero() {
            continue;
        }
        if slope.mentions(symbol) {
            return None;
        }
        let (rises, sign_known) = rises(nodes, &slope, space, trust)?;
        assumed.add(sign_known);
        bound = bound.without(symbol);
        if !mutants::legal("needs-last-iteration", rises) {
            bound = &bound + &at_last_iteration(nodes, &slope, count)?;
        }
    }
    (bound.is_exact() && bound.is_small() && nodes.is_fixed(&bound)).then_some((bound, assumed))
}

pub fn greatest(
    nodes: &Nodes,
    poly: &Poly,
    space: &Space,
    trust: Trust,
) -> Option<(Poly, Assumptions)> {
    least(nodes, &-poly, space, trust).map(|(bound, assumed)| (-&bound, assumed))
}

/// A polynomial that `poly` is never below, less one function of `counter`: the outcome of a branch,
/// or else a quotient. Either is replaced by its least or its greatest value.
fn without_derived(
    nodes: &Nodes,
    poly: &Poly,
    counter: NodeId,
    space: &Space,
    trust: Trust,
) -> Option<(Poly, Assumptions)> {
    let derived = poly.symbols().map(NodeId::of).filter(|&id| {
        matches!(nodes[id].kind, Kind::Apply(..))
            && !nodes[id].data
            && nodes.depends(id, |node| node == counter)
    });
    let node = derived.max_by_key(|&id| nodes.is_boolean(id))?;
    let (symbol, slope) = (node.symbol(), poly.coefficient(node.symbol()));
    let (whole, group) = match nodes.is_boolean(node) {
        true => (Poly::constant(1), 1),
        false => nodes.as_quotient(symbol)?,
    };
    let is_affine = |symbol| nodes.is_counter(symbol) || nodes[NodeId::of(symbol)].fixed;
    (!slope.mentions(symbol) && whole.symbols().all(is_affine)).then_some(())?;
    let (rises, sign_known) = rises(nodes, &slope, space, trust)?;
    if mutants::legal("needs-greatest-quotient", rises) {
        return Some((poly.without(symbol), sign_known));
    }
    let most = slope.divided(group).unwrap_or(slope).times(&whole)?;
    Some((&poly.without(symbol) + &most, sign_known.and(claim(nodes, &whole, space, trust)?)))
}

/// At most `slope * (count - 1)`, for a slope that is not positive. The count of a tile is a
/// minimum and that of whole groups a quotient; either is replaced by the count that it came from.
fn at_last_iteration(nodes: &Nodes, slope: &Poly, count: &Poly) -> Option<Poly> {
    let derived = count.symbols().find_map(|symbol| {
        let node = NodeId::of(symbol);
        let (whole, group) = match nodes.plain(node).filter(|_| !nodes[node].fixed)? {
            (Opcode::Smin, &[whole, _]) => (whole, 1),
            (Opcode::Ushr, &[whole, by]) => {
                (whole, 1 << nodes.constant(by).filter(|by| (0..8).contains(by))?)
            }
            _ => return None,
        };
        (count.coefficient(symbol).as_constant() == Some(1)).then_some(())?;
        Some((count.without(symbol), nodes.as_poly(whole), slope.divided(group)?))
    });
    let Some((rest, whole, each)) = derived else { return slope.times(&(count + -1)) };
    Some(&(&at_last_iteration(nodes, &each, &whole)? + &each) + &slope.times(&(&rest + -1))?)
}

/// Whether `slope` is never negative, or never positive.
fn rises(nodes: &Nodes, slope: &Poly, space: &Space, trust: Trust) -> Option<(bool, Assumptions)> {
    if let Some(constant) = slope.as_constant() {
        return Some((constant >= 0, Assumptions::default()));
    }
    let trust = if trust == Trust::Proved { trust } else { Trust::Likely };
    if waived("needs-slope-sign") {
        return Some((true, Assumptions::default()));
    }
    let rising = claim(nodes, slope, space, trust).map(|assumed| (true, assumed));
    rising.or_else(|| Some((false, claim(nodes, &-slope, space, trust)?)))
}

/// That `poly` is not negative anywhere in `space`.
pub fn claim(nodes: &Nodes, poly: &Poly, space: &Space, trust: Trust) -> Proof {
    let (least, assumed) = least(nodes, poly, space, trust)?;
    Some(assumed.and(require(nodes, [least], &space.unless, trust)?))
}

/// That one of the fixed `alternatives` is not negative, or else `unless` holds.
pub fn require(
    nodes: &Nodes,
    alternatives: impl IntoIterator<Item = Poly>,
    unless: &Clause,
    trust: Trust,
) -> Proof {
    let mut clause = Clause::new();
    for poly in alternatives.into_iter().filter(Poly::is_exact) {
        match nodes.interval(&poly) {
            (0.., _) => return Some(Assumptions::default()),
            (_, 0..) => clause.push(poly),
            _ => {}
        }
    }
    if clause.is_empty() || trust == Trust::Proved {
        return None;
    }
    clause.extend(unless.iter().cloned());
    (trust != Trust::Likely || nodes.likely(&clause)).then(|| Assumptions::of(clause))
}

/// That a fixed polynomial is within [`FAR`] of zero.
pub fn bounded(nodes: &Nodes, fixed: &Poly, unless: &Clause) -> Proof {
    let sides = [fixed + FAR, &-fixed + FAR];
    sides.into_iter().map(|side| require(nodes, [side], unless, Trust::Possible)).collect()
}
