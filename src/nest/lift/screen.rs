//! Refuses most loops with one look at each instruction, since lifting costs many times that.

use super::calls::UNBOUNDED;
use super::counts::Counts;
use super::shape::Shape;
use super::{INNER_EXIT, UNCOUNTED};
use crate::analysis::failure::is_failure;
use crate::analysis::flow::LoopId;
use crate::ir::effects::Effect;
use crate::options::{Level, Options};
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::ir::{Opcode, Value};
use rustc_hash::FxHashSet;

reasons! {
    TOO_MANY "too-many-accesses" "the nest has {0} accesses, and the budget is {1}",
        hint Numeric;
    pub INNER_IRREGULAR "irregular-nest" "the nest has checks or addresses that depend on data, so its inner loops are taken one by one";
    IRREGULAR "irregular-access" "an address is loaded or computed anew in each iteration, and is not known to advance by a fixed step";
}

/// Dependence tests compare all pairs of accesses.
const MAX_ACCESSES: usize = 64;
const MAX_NUMERIC_ACCESSES: usize = 192;
/// A loop of more instructions with an irregular address is seldom a filter or a plain lookup.
const MAX_IRREGULAR_SIZE: usize = 160;

/// What the scan found in a nest that is worth lifting.
#[derive(Clone, Copy)]
pub struct Screened {
    /// The number of instructions.
    pub size: usize,
    pub stores: bool,
    /// Whether it is one loop, with an index that seems to wrap round.
    pub wraps: bool,
    pub has_invariant_call: bool,
}

/// With `guesses`, it also looks for counters in memory and for indices that wrap.
pub fn screen(
    shape: Shape,
    counts: &mut Counts,
    id: LoopId,
    options: &Options,
    guesses: bool,
) -> Result<Screened, Note> {
    let (func, flow, facts) = (shape.func, shape.flow, shape.effects.facts);
    let (mut interrupts, mut call) = (false, None);
    for inst in flow.insts(func, id).filter(|&inst| func.dfg.insts[inst].opcode().is_call()) {
        match shape.is_handler(inst) {
            true => interrupts = true,
            false => call = Some(shape.callee(inst).map(|_| inst)?),
        }
    }
    if let Some(call) = call.filter(|_| interrupts) {
        return Err(UNBOUNDED.at(call));
    }
    if guesses && options.is_enabled(Pass::GuardMemory) {
        counts.cells = shape.cells(id, call.is_none() && options.is_enabled(Pass::Interrupts));
    }
    let innermost = flow.loops[id].height == 1;
    let (mut counted, mut by_lanes) = (true, false);
    // The values that vary, and those of them that are not functions of the counters.
    let (mut varying, mut data) = (FxHashSet::<Value>::default(), FxHashSet::<Value>::default());
    let (mut size, mut accesses, mut stores, mut checks, mut irregular) =
        (0, 0, false, interrupts, None);
    // Those that derive from a parameter that is no counter, and from a load but not by a comparison.
    let (mut carried, mut loaded) = (FxHashSet::<Value>::default(), FxHashSet::<Value>::default());
    // Whether an address is neither a running position nor an index that a load alone gives.
    let mut is_wild = false;
    // The values that derive from an index that may wrap.
    let (mut wrapped, mut wraps, mut has_invariant_call) = (FxHashSet::default(), false, false);
    let rings = guesses && innermost && options.is_enabled(Pass::StrengthReduce);
    for &block in flow.body(id) {
        if let Some(lp) = flow.headed_by(block) {
            let test = counts.exit(lp);
            // A search may run ahead page by page, but an extent needs a bound to be checked against.
            if test.is_none() && !(innermost && (facts.extents.is_empty() || options.forced())) {
                return Err(UNCOUNTED.note());
            }
            counted &= test.is_some();
            for (_, target) in flow.exits(func, lp).filter(|exit| Some(exit.0) != test) {
                checks |= is_failure(func, target);
                if flow.contains(id, target) && !is_failure(func, target) {
                    return Err(INNER_EXIT.note());
                }
            }
            for &param in func.dfg.block_params(block) {
                varying.insert(param);
                if innermost
                    && counts.step(lp, param).is_none()
                    && shape.vector_step(lp, param).is_none()
                {
                    match rings && shape.ring_step(lp, param).is_some() {
                        true => wrapped.insert(param),
                        false => data.insert(param) && carried.insert(param),
                    };
                }
            }
        } else {
            varying.extend(func.dfg.block_params(block));
            if !wrapped.is_empty() {
                wrapped.extend(func.dfg.block_params(block));
            }
        }
        for inst in func.layout.block_insts(block) {
            let (opcode, args) = (func.dfg.insts[inst].opcode(), func.dfg.inst_args(inst));
            size += 1;
            by_lanes |= matches!(opcode, Opcode::Insertlane | Opcode::Extractlane);
            checks |= matches!(
                opcode,
                Opcode::Trapz
                    | Opcode::Trapnz
                    | Opcode::UaddOverflowTrap
                    | Opcode::SelectSpectreGuard
            );
            if !args.iter().any(|arg| varying.contains(arg)) {
                stores |= opcode.can_store();
                has_invariant_call |= opcode.is_call();
                continue;
            }
            if opcode.can_load() || opcode.can_store() {
                let (Effect::Load(access) | Effect::Store(access)) = shape.effects.of(func, inst)
                else {
                    continue;
                };
                (accesses, stores) = (accesses + 1, stores | opcode.can_store());
                irregular = irregular.or(data.contains(&access.address).then_some(inst));
                is_wild |= loaded.contains(&access.address)
                    && (opcode.can_store() || carried.contains(&access.address));
                wraps |= wrapped.contains(&access.address) && !data.contains(&access.address);
            } else if rings && shape.may_wrap(inst, options.forced())
                || !wrapped.is_empty() && args.iter().any(|arg| wrapped.contains(arg))
            {
                wrapped.extend(func.dfg.inst_results(inst));
            }
            varying.extend(func.dfg.inst_results(inst));
            let (reads, results) =
                (opcode.can_load() || opcode.is_call(), func.dfg.inst_results(inst));
            // The lifter makes two regular accesses of one through a choice of pointers.
            let chooses =
                opcode == Opcode::Select && !args[1..].iter().any(|arg| varying.contains(arg));
            if reads || !chooses && args.iter().any(|arg| data.contains(arg)) {
                data.extend(results);
                if args.iter().any(|arg| carried.contains(arg)) {
                    carried.extend(results);
                }
                let compares = matches!(opcode, Opcode::Icmp | Opcode::Fcmp);
                if reads || !compares && args.iter().any(|arg| loaded.contains(arg)) {
                    loaded.extend(results);
                }
            }
        }
    }
    // Accesses of single lanes become a few when the loop is re-rolled.
    let budget = if options.level == Level::Numeric || by_lanes {
        MAX_NUMERIC_ACCESSES
    } else {
        MAX_ACCESSES
    };
    let wraps = wraps && counts.exit(id).is_some_and(|test| counts.tests_counters(id, test));
    let screened = Screened { size, stores, wraps, has_invariant_call };
    let is_tame =
        counted && stores && !is_wild && size <= MAX_IRREGULAR_SIZE && !counts.is_search(id);
    match irregular {
        _ if accesses > budget => Err(TOO_MANY.with(accesses as u64, budget as u64)),
        _ if options.forced() => Ok(screened),
        _ if !counted && accesses == 0 => Err(UNCOUNTED.note()),
        // Rows reached through a table can be reordered only if nothing is stored.
        Some(inst) if !innermost && stores => Err(INNER_IRREGULAR.at(inst)),
        Some(inst) if innermost && !checks && !is_tame && options.level < Level::Numeric => {
            Err(IRREGULAR.at(inst))
        }
        _ => Ok(screened),
    }
}
