//! Removes the checks that ranges and dominating conditions prove.
//!
//! ```text
//! for i in 0..n { if i >=u n { trap }; a[i] = 0 }        for i in 0..n { a[i] = 0 }
//! ```
//!
//! A check is a conditional trap, a branch around a cold or trapping block, or an addition that
//! traps on overflow. One that cannot fire does nothing, so it can go. A proof may rest on a check
//! that goes too, since what that check established still holds.
//!
//! Those proofs rely on branches, which may be mispredicted. So a `select_spectre_guard` goes only
//! if the embedder permits it, or if data flow alone keeps its condition false.

use super::unit::{Outcome, Unit};
use crate::analysis::failure::is_failure;
use crate::analysis::flow::LoopId;
use crate::analysis::scev::{Condition, Prover, Scev};
use crate::ir::edges::Edge;
use crate::ir::fold::{constant, is_word, mask};
use crate::ir::{defining_inst, replace_inst};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::reasons;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Block, Function, Inst, InstBuilder, InstructionData, Opcode, Value};
use smallvec::SmallVec;

/// How many instructions are followed to bound a value by data flow.
const DATA_FLOW_DEPTH: u32 = 5;

reasons! {
    REMOVED "checks-proved" "removed {0} checks that cannot fail, and {1} stay";
    UNPROVED "check-not-proved" "{0} checks stay, as nothing before them shows that they pass";
}

enum Edit {
    Remove,
    Take(Edge),
    PlainAdd,
    Replace(Value),
}

struct Planner<'a> {
    unit: &'a Unit<'a>,
    scev: Scev<'a>,
    prover: Prover,
    /// The loads of the current block that a check has already read.
    tested: SmallVec<[Value; 8]>,
}

/// Handles the whole nest at its outermost loop, so that one walk of the prover serves all of it.
pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, flow) = (&*unit.func, &*unit.flow);
    if flow.loops[id].parent.is_some() {
        return Outcome::nothing();
    }
    let mut planner =
        Planner { unit, scev: unit.scev(), prover: Prover::new(), tested: SmallVec::new() };
    let (mut edits, mut unproved) = (SmallVec::<[(Inst, Edit); 4]>::new(), 0);
    // Beside an inner loop or a call, a check costs too little to be worth a proof.
    let tight = |id: LoopId| flow.loops[id].height == 1 && unit.warm_call(id).is_none();
    let loops = flow.loops.keys().filter(|&inner| match unit.options.forced() {
        true => inner == id,
        false => flow.contains(id, flow.loops[inner].header) && tight(inner),
    });
    for &block in loops.flat_map(|id| flow.body(id)) {
        planner.tested.clear();
        for inst in func.layout.block_insts(block) {
            match planner.plan(block, inst) {
                Some(Some(edit)) => edits.push((inst, edit)),
                Some(None) => unproved += 1,
                None => {}
            }
        }
    }
    drop(planner);
    let outcome = match (edits.len() as u64, unproved) {
        (0, 0) => Outcome::nothing(),
        (0, _) => Outcome::of(Pass::Checks, Err(UNPROVED.with(unproved, 0))),
        (removed, _) => Outcome::of(Pass::Checks, Ok(REMOVED.with(removed, unproved))),
    };
    let func = &mut *unit.func;
    for (inst, edit) in edits {
        match edit {
            Edit::Remove => func.layout.remove_inst(inst),
            Edit::Take(edge) => edge.make_unconditional(func),
            Edit::Replace(value) => replace_inst(func, inst, &[value]),
            Edit::PlainAdd => {
                let (a, b) = (func.dfg.inst_args(inst)[0], func.dfg.inst_args(inst)[1]);
                func.replace(inst).iadd(a, b);
            }
        }
    }
    outcome
}

impl Planner<'_> {
    /// If `inst` is a check, how to remove it if that is proved right.
    fn plan(&mut self, block: Block, inst: Inst) -> Option<Option<Edit>> {
        let func = &*self.unit.func;
        let args = func.dfg.inst_args(inst);
        Some(match func.dfg.insts[inst].opcode() {
            Opcode::Trapz | Opcode::Trapnz => {
                self.holds(inst, Condition::of_trap(func, inst)?).then_some(Edit::Remove)
            }
            Opcode::UaddOverflowTrap => {
                let by_data = upper(func, args[0], DATA_FLOW_DEPTH).zip(upper(
                    func,
                    args[1],
                    DATA_FLOW_DEPTH,
                ));
                let most = mask(func.dfg.ctrl_typevar(inst).bits());
                let fits =
                    by_data.and_then(|(a, b)| a.checked_add(b)).is_some_and(|sum| sum <= most);
                let fits = fits || {
                    self.prover.move_to(&mut self.scev, inst);
                    self.prover.never_overflows(&mut self.scev, inst)
                };
                fits.then_some(Edit::PlainAdd)
            }
            Opcode::SelectSpectreGuard => {
                let may_go = legal("checks-spectre", self.unit.effects.facts.drop_spectre_guards);
                let unused = is_false_by_data(func, args[0])
                    || (may_go && self.holds(inst, Condition(args[0], false)));
                unused.then_some(Edit::Replace(args[2]))
            }
            Opcode::Brif => {
                let arms = [0, 1].map(|arm| Edge { from: block, arm });
                let is_check = arms.iter().any(|&edge| is_failure(func, edge.target(func)));
                let likely = |edge: &Edge| is_failure(func, edge.sibling().target(func));
                let forced = self.unit.options.forced();
                let taken = arms.into_iter().filter(|edge| forced || likely(edge)).find(|&edge| {
                    Condition::of_edge(func, edge).is_some_and(|wanted| self.holds(inst, wanted))
                });
                (is_check || taken.is_some()).then_some(taken.map(Edit::Take))?
            }
            _ => return None,
        })
    }

    fn holds(&mut self, inst: Inst, wanted: Condition) -> bool {
        if self.is_hopeless(inst, wanted.0) && !self.unit.options.forced() {
            return false;
        }
        self.prover.move_to(&mut self.scev, inst);
        legal("checks-proved", self.prover.holds(&mut self.scev, wanted))
    }

    /// Whether the condition reads a whole word that was just loaded or returned, of which nothing
    /// can be known yet. Most checks in real code are like that, and this spares their analysis.
    fn is_hopeless(&mut self, check: Inst, condition: Value) -> bool {
        let func = &*self.unit.func;
        let compared =
            defining_inst(func, condition).filter(|&i| func.dfg.insts[i].opcode() == Opcode::Icmp);
        let own = [condition];
        let mut fresh = false;
        for &value in compared.map_or(&own[..], |inst| func.dfg.inst_args(inst)) {
            let Some(inst) = defining_inst(func, value) else { continue };
            let opcode = func.dfg.insts[inst].opcode();
            if (opcode == Opcode::Load || opcode.is_call())
                && func.layout.inst_block(inst) == func.layout.inst_block(check)
                && !self.tested.contains(&value)
            {
                self.tested.push(value);
                fresh = true;
            }
        }
        fresh
    }
}

/// Whether `condition` compares a value with a constant that its own operands keep it below.
fn is_false_by_data(func: &Function, condition: Value) -> bool {
    let Some(inst) = defining_inst(func, condition) else { return false };
    let InstructionData::IntCompare { cond, args: [a, b], .. } = func.dfg.insts[inst] else {
        return false;
    };
    let (value, limit, strict) = match cond {
        IntCC::UnsignedGreaterThan => (a, b, true),
        IntCC::UnsignedGreaterThanOrEqual => (a, b, false),
        IntCC::UnsignedLessThan => (b, a, true),
        IntCC::UnsignedLessThanOrEqual => (b, a, false),
        _ => return false,
    };
    let below = |limit| {
        upper(func, value, DATA_FLOW_DEPTH)
            .is_some_and(|most| most < limit || (strict && most == limit))
    };
    constant(func, limit).is_some_and(|limit| legal("checks-data-flow", below(limit)))
}

/// The greatest unsigned value that the instructions which define `value` can give.
fn upper(func: &Function, value: Value, depth: u32) -> Option<u64> {
    let ty = func.dfg.value_type(value);
    let whole = is_word(ty).then(|| mask(ty.bits()))?;
    let narrowed = defining_inst(func, value).filter(|_| depth > 0).and_then(|inst| {
        let args = func.dfg.inst_args(inst);
        let of = |index: usize| upper(func, args[index], depth - 1);
        let shift = || Some(constant(func, args[1])? % u64::from(ty.bits()));
        match func.dfg.insts[inst].opcode() {
            Opcode::Iconst => constant(func, value),
            Opcode::Uextend | Opcode::Ireduce => of(0),
            Opcode::Uload8 => Some(mask(8)),
            Opcode::Uload16 => Some(mask(16)),
            Opcode::Uload32 => Some(mask(32)),
            Opcode::Band | Opcode::Umin => Some(of(0)?.min(of(1)?)),
            Opcode::Iadd | Opcode::Bor | Opcode::Bxor => of(0)?.checked_add(of(1)?),
            Opcode::Imul => of(0)?.checked_mul(of(1)?),
            Opcode::Ishl => of(0)?.checked_mul(1 << shift()?),
            Opcode::Ushr => Some(of(0)? >> shift()?),
            _ => None,
        }
    });
    Some(narrowed.map_or(whole, |most| most.min(whole)))
}
