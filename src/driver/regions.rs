//! Chooses the nests of a function to work on.

use crate::analysis::flow::{Flow, LoopId};
use crate::analysis::frequency;
use crate::analysis::matches::{follows_data, only_moves_data};
use crate::analysis::remainder::is_remainder;
use crate::analysis::survey::is_cold;
use crate::facts::{Callee, Facts};
use crate::ir::defining_inst;
use crate::ir::edges::successors;
use crate::ir::effects::{Effect, Effects};
use crate::options::{Level, Options};
use crate::pass::Pass;
use crate::report::{Note, reasons};
use crate::transform::unit::{MAX_HEIGHT, MAX_LOOPS};
use cranelift_codegen::ir::{Block, Function, Inst, InstructionData, Opcode, Value};
use cranelift_entity::{EntitySet, SecondaryMap};

/// A loop counts as at least the square of any block's parameters, in units of this many.
const PARAMETER_UNIT: u32 = 8;
/// What `budget.loop-size` is at least for a hot loop.
const HOT_LOOP_SIZE: u32 = 4000;
/// An innermost loop with this many float operations in a block is a kernel, however it is reached.
const KERNEL_BLOCK: u32 = 8;
/// With this many it is treated as hot.
const DENSE_BLOCK: u32 = 64;
/// In a smaller function, any loop may be what the function is for.
const LARGE_FUNCTION: usize = 400;

reasons! {
    TOO_LARGE "loop-too-large" "the loop has {0} instructions, and the budget is {1}",
        hint LoopSize;
    TOO_DEEP "nest-too-deep" "the nest is {0} loops deep, and the budget is {1}";
    TOO_MANY "too-many-loops" "the nest has {0} loops, and the budget is {1}";
    OPAQUE_CALL "opaque-call" "the loop makes a call that may do anything, which leaves little to gain",
        hint Pure | Numeric | Profile;
    SELDOM "seldom-reached" "so many branches lead past the loop that it seems to run less than once in {0} calls",
        hint Rarity | Profile;
    NEGLIGIBLE "cold-in-profile" "the profile gives the loop less than a thousandth of the run time";
    REMAINDER "remainder-loop" "the loop seems only to finish one that another compiler unrolled or vectorized",
        hint Profile;
    TOKEN "short-token" "the loop only copies, fills or compares inside a loop that seems to parse, so its runs seem short",
        hint Profile;
    IRREDUCIBLE "irreducible" "the loop holds a cycle with two entries";
    HANDLER_ADDRESS "handler-address" "the function takes the address of an exception handler";
}

/// Whether any branch goes backward in the layout, as one in every cycle must.
pub fn may_have_loops(func: &Function) -> bool {
    let mut seen = EntitySet::<Block>::with_capacity(func.dfg.num_blocks());
    func.layout.blocks().any(|block| {
        seen.insert(block);
        successors(func, block).any(|(_, target)| seen.contains(target))
    })
}

/// The outermost loops that fit the budgets and may gain.
#[derive(Default)]
pub struct Selection {
    pub roots: Vec<LoopId>,
    /// The headers of the loops inside those that run too little to be worked on by themselves.
    pub passed_over: EntitySet<Block>,
    /// The loops that were refused or passed over, and why.
    pub refused: Vec<(LoopId, Note)>,
}

/// What one scan finds in a loop and the loops inside it.
#[derive(Clone, Copy, Default)]
struct Contents {
    size: u32,
    loops: u32,
    /// A call of which nothing is known, outside cold blocks.
    opaque_call: Option<Inst>,
    /// Whether it makes a call that writes nothing, or an invariant lookup in a table. Either may be
    /// worth hoisting in any company.
    described_call: bool,
    /// The most scalar float operations in one of its own blocks.
    arithmetic: u32,
}

fn scan(func: &Function, flow: &Flow, effects: &Effects) -> SecondaryMap<LoopId, Contents> {
    let mut all = SecondaryMap::<LoopId, Contents>::with_capacity(flow.loops.len());
    for &block in flow.blocks() {
        let Some(id) = flow.loop_of(block) else { continue };
        let contents = &mut all[id];
        // Analyses cost more than linearly in the number of parameters.
        let params = (func.dfg.num_block_params(block) as u32).min(1 << 12);
        contents.size = contents.size.max(params * params / PARAMETER_UNIT.pow(2));
        let mut arithmetic = 0;
        for inst in func.layout.block_insts(block) {
            contents.size += 1;
            let data = &func.dfg.insts[inst];
            // A jump table costs like one instruction for each entry.
            if let InstructionData::BranchTable { table, .. } = *data {
                contents.size += func.dfg.jump_tables[table].as_slice().len() as u32;
            } else if matches!(data.opcode(), Opcode::Fadd | Opcode::Fsub | Opcode::Fmul) {
                arithmetic += u32::from(!func.dfg.ctrl_typevar(inst).is_vector());
                contents.arithmetic = contents.arithmetic.max(arithmetic);
            } else if let InstructionData::Call { func_ref, .. } = data
                && effects.facts.lazy_inits.contains(func_ref)
            {
                let is_fixed = |&arg: &Value| is_fixed(func, flow, id, arg);
                contents.described_call |= func.dfg.inst_args(inst).iter().all(is_fixed);
            } else if data.opcode().is_call() {
                if let Effect::Call { behaviour, .. } = effects.of(func, inst) {
                    contents.described_call |= !matches!(behaviour, Callee::WritesThrough(_));
                } else if contents.opaque_call.is_none() && !is_cold(func, effects.facts, block) {
                    contents.opaque_call = Some(inst);
                }
            }
        }
    }
    for (id, info) in flow.loops.iter().rev() {
        all[id].loops += 1;
        if let Some(parent) = info.parent {
            let (inner, outer) = (all[id], &mut all[parent]);
            outer.size += inner.size;
            outer.loops += inner.loops;
            outer.opaque_call = outer.opaque_call.or(inner.opaque_call);
            outer.described_call |= inner.described_call;
        }
    }
    all
}

/// Whether `value` is a constant or comes from before the loop, perhaps extended.
fn is_fixed(func: &Function, flow: &Flow, id: LoopId, value: Value) -> bool {
    match defining_inst(func, value).map(|inst| func.dfg.insts[inst]) {
        Some(InstructionData::UnaryImm { .. }) => true,
        Some(InstructionData::Unary { arg, .. }) => !flow.defines(func, id, arg),
        _ => !flow.defines(func, id, value),
    }
}

/// Whether the function is part of a program, and not a kernel on its own.
pub fn is_in_program(func: &Function, facts: &Facts) -> bool {
    func.dfg.num_insts() > LARGE_FUNCTION || facts.module_share.is_some()
}

/// Whether most of the function's loops are taken not to be worth their compile time.
pub fn is_frugal(func: &Function, facts: &Facts, options: &Options) -> bool {
    is_in_program(func, facts) && options.level < Level::Numeric && !options.forced()
}

pub fn choose(func: &Function, flow: &Flow, effects: &Effects, options: &Options) -> Selection {
    let mut selection = Selection::default();
    let contents = scan(func, flow, effects);
    let names_handler = !func.dfg.exception_tables.is_empty()
        && (flow.blocks().iter().flat_map(|&block| func.layout.block_insts(block)))
            .any(|inst| func.dfg.insts[inst].opcode() == Opcode::GetExceptionHandlerAddress);
    // Most loops of a large program make calls. Beside a call that may do anything, only a private
    // stack slot or a described callee offers more than a few cycles.
    let thorough =
        options.forced() || options.level == Level::Numeric || !func.sized_stack_slots.is_empty();
    let choosy = options.rarity != 0 && !options.forced() && func.dfg.num_insts() > LARGE_FUNCTION;
    let entries = std::cell::LazyCell::new(|| frequency::entries(func, flow));
    // The loops inside a nest multiply its worth.
    let seldom = |id: LoopId| {
        let worth = entries[id] * frequency::REPEATS.powi(flow.loops[id].height as i32 - 1);
        worth * (options.rarity as f32) < 1.0
    };
    let in_program = is_in_program(func, effects.facts) && !options.forced();
    let frugal = is_frugal(func, effects.facts, options);
    let (mut covered, mut parsing) = (EntitySet::<LoopId>::new(), EntitySet::<LoopId>::new());
    for (id, info) in flow.loops.iter() {
        let in_parser = info.parent.is_some_and(|parent| parsing.contains(parent));
        if frugal && (2..=MAX_HEIGHT).contains(&info.height) && follows_data(func, flow, id) {
            parsing.insert(id);
        }
        let Contents { size, loops, opaque_call, described_call, arithmetic } = contents[id];
        let hot = effects.facts.is_hot(info.header);
        // Packing gains several times over in such a block, whatever else the loop holds.
        let packs =
            |least| info.height == 1 && arithmetic >= least && options.is_enabled(Pass::Pack);
        let hot = hot || packs(DENSE_BLOCK);
        let max_size = options.max_loop_size.max(if hot { HOT_LOOP_SIZE } else { 0 });
        let is_guessed = !effects.facts.loop_hints.contains_key(&info.header);
        let too_brief = || match is_guessed {
            true if in_program && is_remainder(func, flow, id) => Some(REMAINDER.note()),
            true => (in_parser && info.height == 1 && only_moves_data(func, flow, id))
                .then(|| TOKEN.note()),
            false => effects.facts.is_negligible(info.header).then(|| NEGLIGIBLE.note()),
        };
        let refusal = if info.parent.is_some_and(|parent| covered.contains(parent)) {
            covered.insert(id);
            let Some(note) = too_brief() else { continue };
            selection.passed_over.insert(info.header);
            note
        } else if names_handler {
            HANDLER_ADDRESS.note()
        } else if info.irreducible {
            IRREDUCIBLE.note()
        } else if size > max_size {
            TOO_LARGE.with(size.into(), max_size.into())
        } else if info.height > MAX_HEIGHT {
            TOO_DEEP.with(info.height.into(), MAX_HEIGHT.into())
        } else if loops > MAX_LOOPS {
            TOO_MANY.with(loops.into(), MAX_LOOPS.into())
        } else if let Some(call) = opaque_call.filter(|_| !thorough && !hot && !described_call) {
            OPAQUE_CALL.at(call)
        } else if choosy && is_guessed && !packs(KERNEL_BLOCK) && seldom(id) {
            SELDOM.with(options.rarity.into(), 0)
        } else if let Some(note) = too_brief() {
            note
        } else {
            covered.insert(id);
            selection.roots.push(id);
            continue;
        };
        selection.refused.push((id, refusal));
    }
    selection
}
