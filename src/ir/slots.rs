//! Which stack slots keep their address to themselves, and which values point into them.
//!
//! An address is followed through additions, subtractions of an index and block parameters. A slot
//! is *private* if all that ever happens to those values is that they are compared or accessed. No
//! callee and no other pointer can then reach it, and nothing can look at it after a trap. An index
//! added to a private slot's address is taken to stay within the slot.

use crate::ir::edges::successors;
use crate::ir::effects::{Effect, Effects};
use crate::ir::series::stack_address;
use crate::mutants::legal;
use cranelift_codegen::ir::{
    Block, DebugTag, ExceptionTableItem, Function, Inst, InstructionData, Opcode, StackSlot, Value,
};
use rustc_hash::{FxHashMap, FxHashSet};

/// What following the slots' addresses through some blocks has found.
#[derive(Default)]
pub struct Slots {
    pointers: FxHashMap<Value, StackSlot>,
    escaped: FxHashSet<StackSlot>,
    /// How many values the function had.
    values: usize,
}

impl Slots {
    /// Follows every slot through the whole function.
    pub fn of_function(func: &Function, effects: &Effects) -> Slots {
        let blocks: Vec<Block> = func.layout.blocks().collect();
        Slots::follow(func, effects, &blocks, |_| true, |_| None)
    }

    /// Follows the slots through `blocks`, and along the edges to the blocks that are `inside`.
    /// `known` names the slot behind a value that comes from elsewhere.
    pub fn follow(
        func: &Function,
        effects: &Effects,
        blocks: &[Block],
        inside: impl Fn(Block) -> bool,
        known: impl Fn(Value) -> Option<StackSlot>,
    ) -> Slots {
        let insts = || blocks.iter().flat_map(|&block| func.layout.block_insts(block));
        let mut pending = Vec::new();
        let mut derived = Vec::new();
        for inst in insts() {
            let results = func.dfg.inst_results(inst);
            pending.extend(func.dfg.inst_values(inst).filter_map(|v| Some((v, known(v)?))));
            pending
                .extend(stack_address(&func.dfg.insts[inst]).map(|(slot, _)| (results[0], slot)));
            match func.dfg.insts[inst] {
                InstructionData::Binary { opcode: Opcode::Iadd, args } => {
                    derived.extend(args.map(|arg| (arg, results[0])));
                }
                InstructionData::Binary { opcode: Opcode::Isub, args } => {
                    derived.push((args[0], results[0]));
                }
                _ => {}
            }
        }
        let mut passed = Vec::new();
        for (edge, target) in blocks.iter().flat_map(|&block| successors(func, block)) {
            let params = func.dfg.block_params(target).iter().filter(|_| inside(target));
            passed.extend(edge.args(func).iter().zip(params).map(|(a, &p)| (a.as_value(), p)));
        }
        derived.extend(passed.iter().filter_map(|&(arg, param)| Some((arg?, param))));
        derived.sort_unstable();

        let mut slots = Slots { values: func.dfg.num_values(), ..Slots::default() };
        while let Some((value, slot)) = pending.pop() {
            match slots.pointers.get(&value) {
                Some(&other) if other == slot => {}
                Some(&other) => slots.escaped.extend([slot, other]),
                None => {
                    slots.pointers.insert(value, slot);
                    let users = &derived[derived.partition_point(|pair| pair.0 < value)..];
                    let users = users.iter().take_while(|pair| pair.0 == value);
                    pending.extend(users.map(|pair| (pair.1, slot)));
                }
            }
        }
        for (arg, param) in passed {
            let slot = slots.pointee(param);
            if !legal("slots-mixed-parameter", slot == arg.and_then(|arg| slots.pointee(arg))) {
                slots.escaped.extend(slot);
            }
        }
        insts().for_each(|inst| slots.note_escapes(func, effects, inst));
        slots
    }

    fn note_escapes(&mut self, func: &Function, effects: &Effects, inst: Inst) {
        let args = func.dfg.inst_args(inst);
        let plain = || matches!(effects.of(func, inst), Effect::Load(_) | Effect::Store(_));
        let exposed = match func.dfg.insts[inst] {
            InstructionData::IntCompare { .. } => &[],
            InstructionData::Load { .. } if plain() => &[],
            InstructionData::Store { .. } if plain() => &args[..1],
            InstructionData::Binary { opcode: Opcode::Isub, .. } => &args[1..],
            InstructionData::Binary { opcode: Opcode::Iadd, .. }
                if args.iter().any(|&arg| self.pointee(arg).is_none()) =>
            {
                &[]
            }
            _ => args,
        };
        let exposed = exposed.iter().filter_map(|arg| self.pointers.get(arg));
        self.escaped.extend(exposed.filter(|_| !legal("slots-escape", false)));
        // An instruction that names a slot, other than to take its address, is not followed.
        let data = &func.dfg.insts[inst];
        self.escaped.extend(data.stack_slot().filter(|_| stack_address(data).is_none()));
        // The collector, a debugger and the unwinder find a slot without being handed its address.
        let mapped = func.dfg.user_stack_map_entries(inst).unwrap_or_default();
        self.escaped.extend(mapped.iter().map(|entry| entry.slot));
        self.escaped.extend(func.debug_tags.get(inst).iter().filter_map(|tag| match tag {
            DebugTag::StackSlot(slot) => Some(slot),
            DebugTag::User(_) => None,
        }));
        if let Some(table) = func.dfg.insts[inst].exception_table() {
            let contexts = func.dfg.exception_tables[table].items().filter_map(|item| match item {
                ExceptionTableItem::Context(value) => Some(value),
                _ => None,
            });
            self.escaped.extend(contexts.filter_map(|value| self.pointers.get(&value)));
        }
    }

    /// The slot that `value` points into. Only for a private slot is that certain.
    pub fn pointee(&self, value: Value) -> Option<StackSlot> {
        self.pointers.get(&value).copied()
    }

    /// Whether `value` is newer than this analysis.
    pub fn predates(&self, value: Value) -> bool {
        value.as_u32() as usize >= self.values
    }

    /// Whether the slot's address stays out of sight. A key lets the embedder find the slot.
    pub fn is_private(&self, func: &Function, slot: StackSlot) -> bool {
        !self.escaped.contains(&slot) && func.sized_stack_slots[slot].key.is_none()
    }
}
