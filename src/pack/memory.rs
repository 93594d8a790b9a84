//! The accesses of a region, in groups that lie at constant distances from each other.
//!
//! A Wasm address is `base + uextend(x + c) + offset`. Two that share `base` and `x` are a constant
//! apart only if neither sum wraps, which the guard tests for each group.

use super::graph::{Graph, Id};
use super::linear::{Forms, Terms};
use crate::analysis::alias::Location;
use cranelift_codegen::ir::types::I32;
use cranelift_codegen::ir::{AliasRegion, Inst, MemFlagsData, Opcode, StackSlot};
use std::ops::Range;

/// Accesses further apart than this are taken to be in different arrays.
const MAX_DISTANCE: u64 = 1 << 16;

/// What the accesses of a group have in common.
#[derive(PartialEq)]
pub struct Key {
    /// The summands of the address, but for the index and constants.
    pub terms: Terms,
    /// Those of the 32-bit index, if there is one.
    pub index: Option<Terms>,
    pub region: Option<AliasRegion>,
    /// What else decides which accesses may alias these.
    readonly: bool,
    slots: [Option<StackSlot>; 2],
}

/// An address taken apart.
pub struct Address {
    pub key: Key,
    /// The address operand, without its Spectre guard.
    pub pointer: Id,
    /// The condition of that guard.
    pub check: Option<Id>,
    /// The extended index, and the constant in it.
    pub index: Option<(Id, i32)>,
    /// The constant outside the index: that of `pointer`, and the instruction's own.
    constant: i64,
    pub immediate: i32,
}

impl Address {
    pub fn new(
        graph: &Graph,
        forms: &mut Forms,
        (operand, immediate): (Id, i32),
        location: &Location,
        slot: Option<StackSlot>,
    ) -> Address {
        let (pointer, check) = match graph.operands(operand, Opcode::SelectSpectreGuard) {
            Some(&[check, null, pointer]) if graph.constant(null) == Some(0) => {
                (pointer, Some(check))
            }
            _ => (operand, None),
        };
        let mut form = forms.of(graph, pointer);
        let narrow = |&(id, coefficient): &(Id, i64)| {
            let narrow = graph.operands(id, Opcode::Uextend)?[0];
            (coefficient == 1 && graph[narrow].ty == I32).then_some((id, narrow))
        };
        let index = form.terms.iter().rev().find_map(narrow).map(|(id, narrow)| {
            form.terms.retain(|term| term.0 != id);
            (id, forms.of(graph, narrow))
        });
        Address {
            index: index.as_ref().map(|(id, form)| (*id, form.constant as i32)),
            key: Key {
                terms: form.terms,
                index: index.map(|(_, form)| form.terms),
                region: location.flags.alias_region(),
                readonly: location.flags.readonly(),
                slots: [location.private, slot],
            },
            pointer,
            check,
            constant: form.constant.wrapping_add(immediate.into()),
            immediate,
        }
    }
}

/// One access of the original. A store of a vector has one for each lane.
#[derive(Clone)]
pub struct Site {
    pub inst: Inst,
    /// `None` for a load that must run as it was written.
    pub group: Option<usize>,
    pub offset: i64,
    pub bytes: i64,
    /// What it stores or loads.
    pub value: Id,
    pub writes: bool,
    /// Whether a later store replaces it.
    pub overwritten: bool,
    /// The address as written.
    pub operand: Id,
    pub immediate: i32,
    pub flags: MemFlagsData,
    /// The condition under which its Spectre guard makes it fault.
    pub check: Option<Id>,
}

impl Site {
    pub fn range(&self) -> Range<i64> {
        self.offset..self.offset + self.bytes
    }
}

pub fn overlap(a: &Range<i64>, b: &Range<i64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// Offsets in a group count from its first access.
pub struct Group {
    pub key: Key,
    pub location: Location,
    /// The constants of the first access, in its index and outside.
    first: (i32, i64),
    /// The address with the least index, and the offset that it points to.
    pub anchor: (Id, i64),
    /// Each extended index, and how far it is above the first one.
    pub indices: Vec<(Id, i64)>,
    /// The least constant outside an index.
    pub least_constant: i64,
    /// From the first byte that is accessed to the last.
    pub hull: Range<i64>,
    /// The extent that the guard must find it in, if it needs one.
    pub extent: Option<usize>,
    /// Its accesses, by index.
    pub sites: Vec<usize>,
}

impl Group {
    pub fn new(address: Address, location: Location) -> Group {
        Group {
            first: (address.index.map_or(0, |index| index.1), address.constant),
            anchor: (address.pointer, -i64::from(address.immediate)),
            indices: address.index.iter().map(|index| (index.0, 0)).collect(),
            least_constant: address.constant,
            hull: 0..location.bytes.into(),
            key: address.key,
            location,
            extent: None,
            sites: Vec::new(),
        }
    }

    /// How far the index of `address` is above the first one.
    fn rise(&self, address: &Address) -> i64 {
        address.index.map_or(0, |index| index.1.wrapping_sub(self.first.0).into())
    }

    /// The offset of `address`, if it belongs here.
    pub fn offset(&self, address: &Address) -> Option<i64> {
        let (inside, outside) = (self.rise(address), address.constant.wrapping_sub(self.first.1));
        let near = inside.unsigned_abs().max(outside.unsigned_abs()) <= MAX_DISTANCE;
        (near && self.key == address.key).then(|| inside + outside)
    }

    /// Takes in an access to `range`.
    pub fn add(&mut self, address: &Address, range: Range<i64>) {
        let rise = self.rise(address);
        if self.least_index().is_some_and(|least| rise < least.1) {
            self.anchor = (address.pointer, range.start - i64::from(address.immediate));
        }
        self.indices.extend(address.index.map(|index| (index.0, rise)));
        self.least_constant = self.least_constant.min(address.constant);
        self.hull = self.hull.start.min(range.start)..self.hull.end.max(range.end);
    }

    /// The index of the anchor, and how far it is above the first one.
    pub fn least_index(&self) -> Option<(Id, i64)> {
        self.indices.iter().copied().min_by_key(|index| index.1)
    }

    /// The least index, and the offset that the other summands reach with it alone.
    pub fn origin(&self) -> Option<(Id, i64)> {
        self.least_index().map(|(id, rise)| (id, rise.wrapping_sub(self.first.1)))
    }
}
