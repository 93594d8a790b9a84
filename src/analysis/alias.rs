//! Whether two memory accesses can touch the same byte.
//!
//! They cannot if they name different regions, if one is `readonly`, if just one of them is in a
//! private stack slot, or if they lie at different constant offsets from one base. An access with
//! no region may touch any region.

use super::flow::Flow;
use crate::ir::effects::{Access, Effect, Effects};
use crate::ir::fold::{constant, signed};
use crate::ir::series::stack_address;
use crate::ir::slots::Slots;
use crate::ir::{defining_block, defining_inst};
use crate::mutants::legal;
use cranelift_codegen::ir::{
    Function, Inst, InstructionData, MemFlagsData, Opcode, StackSlot, Value, ValueListPool,
};
use smallvec::SmallVec;

/// Front ends spell an address out at each use. This covers `base + (i * n + j) * 8`, extended.
const MAX_COMPARED_DEPTH: u32 = 6;
/// How many additions are taken apart in one address.
const MAX_ADDITIONS: u32 = 8;

/// An access with its address taken apart as `frame + terms + offset`.
#[derive(Clone, Debug)]
pub struct Location {
    /// The slot whose address is a summand, private or not.
    pub frame: Option<StackSlot>,
    /// The summands that are not constant.
    pub terms: SmallVec<[Value; 3]>,
    pub offset: i64,
    pub bytes: u32,
    pub flags: MemFlagsData,
    /// The private slot that the access lies in.
    pub private: Option<StackSlot>,
    address_bits: u32,
}

impl Location {
    /// The slot and the offset in it, if both are fixed and the access fits.
    pub fn in_slot(&self, func: &Function) -> Option<(StackSlot, u32)> {
        let (slot, offset) = (self.frame?, u32::try_from(self.offset).ok()?);
        let fits = offset.checked_add(self.bytes)? <= func.sized_stack_slots[slot].size;
        (self.terms.is_empty() && fits).then_some((slot, offset))
    }
}

/// Answers alias queries about one region of a function, until the region is edited. It costs
/// nothing to make unless the function has stack slots.
pub struct Aliases<'a> {
    func: &'a Function,
    effects: &'a Effects<'a>,
    /// The slots in the whole function, and in the region as it is now.
    slots: Option<(&'a Slots, Slots)>,
}

impl<'a> Aliases<'a> {
    pub fn new(func: &'a Function, flow: &Flow, effects: &'a Effects<'a>) -> Self {
        let slots = (!func.sized_stack_slots.is_empty()).then(|| {
            let whole = effects.slots.get_or_init(|| Slots::of_function(func, effects));
            // Rewrites since then have made new values, but only within their own regions.
            let outside = |&value: &Value| {
                let block = defining_block(func, value);
                !flow.has(block) || block == flow.blocks()[0]
            };
            let known = |value| whole.pointee(value).filter(|_| outside(&value));
            (whole, Slots::follow(func, effects, flow.blocks(), |block| flow.has(block), known))
        });
        Aliases { func, effects, slots }
    }

    /// The slot that `address` points into, if that slot is private.
    pub fn private_slot(&self, address: Value) -> Option<StackSlot> {
        let (whole, here) = self.slots.as_ref()?;
        let slot = here.pointee(address).or_else(|| whole.pointee(address))?;
        (whole.is_private(self.func, slot) && here.is_private(self.func, slot)).then_some(slot)
    }

    /// Whether [`Self::private_slot`] can be trusted for an address from outside the region. It
    /// cannot if a rewrite made the address.
    pub fn has_traced(&self, address: Value) -> bool {
        self.slots.as_ref().is_none_or(|(whole, _)| !whole.predates(address))
    }

    /// Takes the address of `access` apart.
    pub fn locate(&self, access: &Access) -> Location {
        let Access { address, offset, bytes, flags } = *access;
        let (func, private) = (self.func, self.private_slot(address));
        let (mut frame, mut terms, mut offset) = (None, SmallVec::new(), i64::from(offset));
        let mut pending = SmallVec::<[Value; 8]>::from_slice(&[address]);
        let mut additions = 0;
        while let Some(value) = pending.pop() {
            match defining_inst(func, value).map(|inst| func.dfg.insts[inst]) {
                Some(InstructionData::UnaryImm { opcode: Opcode::Iconst, imm }) => {
                    offset = offset.wrapping_add(imm.bits());
                }
                Some(data)
                    if let (None, Some((stack_slot, start))) = (frame, stack_address(&data)) =>
                {
                    frame = Some(stack_slot);
                    offset = offset.wrapping_add(start.into());
                }
                Some(InstructionData::Binary { opcode, args }) if additions < MAX_ADDITIONS => {
                    additions += 1;
                    match (opcode, constant(func, args[1])) {
                        (Opcode::Iadd, _) => pending.extend(args),
                        (Opcode::Isub, Some(amount)) => {
                            offset = offset.wrapping_sub(amount as i64);
                            pending.push(args[0]);
                        }
                        _ => terms.push(value),
                    }
                }
                _ => terms.push(value),
            }
        }
        let address_bits = func.dfg.value_type(address).bits();
        let offset = signed(offset as u64, address_bits);
        Location { frame, terms, offset, bytes, flags, private, address_bits }
    }

    /// Whether `a` and `b` are the same pure computation on the same values.
    pub fn same_value(&self, a: Value, b: Value) -> bool {
        self.same_within(a, b, MAX_COMPARED_DEPTH)
    }

    fn same_within(&self, a: Value, b: Value, depth: u32) -> bool {
        let dfg = &self.func.dfg;
        if a == b {
            return true;
        }
        let (Some(x), Some(y)) = (defining_inst(self.func, a), defining_inst(self.func, b)) else {
            return false;
        };
        depth > 0
            && dfg.insts[x].opcode() == dfg.insts[y].opcode()
            && dfg.value_type(a) == dfg.value_type(b)
            && dfg.inst_results(x).len() == 1
            && legal("alias-pure-base", matches!(self.effects.of(self.func, x), Effect::Pure))
            && same_operation(self.func, x, y)
            && (dfg.inst_args(x).iter().zip(dfg.inst_args(y)))
                .all(|(&a, &b)| self.same_within(a, b, depth - 1))
    }

    /// How many bytes after `a` the access `b` starts, if both have the same base.
    pub fn distance(&self, a: &Location, b: &Location) -> Option<i64> {
        if a.frame != b.frame || a.terms.len() != b.terms.len() {
            return None;
        }
        let mut unmatched = b.terms.clone();
        for &term in &a.terms {
            unmatched.swap_remove(unmatched.iter().position(|&t| self.same_value(term, t))?);
        }
        Some(signed(b.offset.wrapping_sub(a.offset) as u64, a.address_bits))
    }

    /// Whether one access may change a byte of the other, whatever values their addresses take.
    /// This is the question to ask about different iterations.
    pub fn may_ever_alias(&self, a: &Location, b: &Location) -> bool {
        let regions = a.flags.alias_region().zip(b.flags.alias_region());
        let frames = a.in_slot(self.func).zip(b.in_slot(self.func));
        let apart = regions.is_some_and(|(a, b)| a != b)
            || frames.is_some_and(|(a, b)| a.0 != b.0)
            || a.private != b.private
            || a.flags.readonly()
            || b.flags.readonly();
        !legal("alias-apart", apart)
    }

    /// Whether one access may change a byte of the other, while each value in their addresses
    /// stays what it is: within one iteration, or at any time if either address is invariant.
    pub fn may_alias(&self, a: &Location, b: &Location) -> bool {
        let apart = |gap: i64| gap >= i64::from(a.bytes) || gap <= -i64::from(b.bytes);
        self.may_ever_alias(a, b)
            && !self.distance(a, b).is_some_and(|gap| legal("alias-offsets", apart(gap)))
    }

    /// Whether an instruction with this effect may change `location`, as for [`Self::may_alias`].
    pub fn may_write(&self, effect: &Effect, location: &Location) -> bool {
        match effect {
            Effect::Store(access) => self.may_alias(&self.locate(access), location),
            _ => effect.may_write() && location.private.is_none() && !location.flags.readonly(),
        }
    }
}

/// Whether two instructions, neither of them a branch, differ in nothing but their operands.
pub fn same_operation(func: &Function, a: Inst, b: Inst) -> bool {
    match (func.dfg.insts[a], func.dfg.insts[b]) {
        (InstructionData::Call { func_ref: x, .. }, InstructionData::Call { func_ref: y, .. }) => {
            x == y
        }
        (mut x, y) if x.opcode() == y.opcode() && !x.opcode().is_call() => {
            // Only calls and terminators keep operands in the pool.
            let mut unused = ValueListPool::new();
            x.arguments_mut(&mut unused).copy_from_slice(func.dfg.inst_args(b));
            x.eq(&y, &unused)
        }
        _ => false,
    }
}
