//! Strength reduction: the registers that walk an innermost loop's arrays.
//!
//! Accesses that differ by a constant share a base and put the constant in the instruction. Where
//! the target can add two registers in an address, arrays with one stride share an index, which
//! also counts the iterations. Elsewhere each base is a pointer that advances.
//!
//! # Confinement
//!
//! A confined address is built on a base that is masked: it becomes null, or the start of its
//! sandbox, once the guard or the test of a loop around it has been mispredicted. That leaves the
//! innermost latch. Running past it moves an address by its stride for each iteration that the
//! processor runs ahead. If the guard region is too small for that, the latch also resets the
//! indices with `select_spectre_guard`, so that speculation only revisits the loop's own addresses.

use super::{Emitter, Values};
use crate::analysis::poly::Poly;
use crate::ir::fold::binary_imm;
use crate::mutants::legal;
use crate::nest::form::nodes::NodeId;
use crate::nest::form::tree::{Access, Confine, Loop, accesses};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, Opcode, Value};
use smallvec::SmallVec;

/// A count times a stride up to this cannot overflow.
const MAX_COUNTING_STRIDE: i64 = 1 << 20;

/// A register that advances in each iteration.
pub struct Cursor {
    stride: Poly,
    /// Whether it starts at zero.
    is_index: bool,
    pub start: Value,
    step: Value,
    pub now: Value,
}

/// Accesses that differ by small constants.
struct Group {
    first: Access,
    /// Added to the cursor, unless that is a pointer.
    base: Option<Value>,
    /// `None` if the address does not move.
    cursor: Option<usize>,
    /// The group moves this power of two faster than its cursor.
    shift: u32,
}

#[derive(Default)]
pub struct Walk {
    pub innermost: bool,
    /// The first is an index that counts the iterations.
    pub cursors: Vec<Cursor>,
    groups: Vec<Group>,
    /// The cursor that the latch tests, and its value after the last iteration.
    end: Option<(usize, Value)>,
    clamps: bool,
    /// The mask that the bases were built with.
    mask: Option<Value>,
}

impl Emitter<'_> {
    /// How far past a shared base an access may lie.
    fn reach(&self, confine: Confine) -> i64 {
        match confine {
            _ if !self.target.indexed_addresses => 4096,
            Confine::ToNull => 4096 - 16,
            Confine::ToBase { guard_bytes, .. } => (guard_bytes / 4).min(1 << 30) as i64,
            Confine::No => 1 << 30,
        }
    }

    fn within(&self, first: &Access, access: &Access) -> Option<i32> {
        let distance = first.distance(access).filter(|_| first.confine == access.confine)?;
        (0..self.reach(first.confine)).contains(&distance).then_some(distance as i32)
    }

    /// An address that is masked if it must be confined.
    fn masked(&mut self, address: &Poly, confine: Confine) -> Value {
        let (Some(mask), false) = (self.mask, confine == Confine::No) else {
            return self.poly(address);
        };
        let base =
            if let Confine::ToBase { base, .. } = confine { base.poly() } else { Poly::default() };
        let (index, base) = (self.poly(&(address - &base)), self.poly(&base));
        let index = self.at().ins().band(index, mask);
        self.at().ins().iadd(base, index)
    }

    pub(super) fn address(&mut self, access: &Access) -> (Value, i32) {
        // The guard may excuse an arm that is not taken, so an access there needs the arm's own mask.
        let in_arm = access.confine != Confine::No && self.mask != self.walk.mask;
        let mut groups = self.walk.groups.iter().filter(|_| legal("spectre-arm", !in_arm));
        if let Some((group, offset)) =
            groups.find_map(|group| Some((group, self.within(&group.first, access)?)))
        {
            let (base, shift) = (group.base, i64::from(group.shift));
            let address = match (base, group.cursor.map(|cursor| self.walk.cursors[cursor].now)) {
                (Some(base), Some(mut index)) => {
                    if shift > 0 {
                        index = binary_imm(&mut self.at(), Opcode::Ishl, index, shift);
                    }
                    self.at().ins().iadd(base, index)
                }
                (base, pointer) => base.or(pointer).expect("a group has a base or a pointer"),
            };
            return (address, offset);
        }
        let folded = i32::try_from(access.offset.constant_term())
            .ok()
            .filter(|_| access.confine == Confine::No)
            .unwrap_or(0);
        let rest = &access.offset + -i64::from(folded);
        let address = match access.base {
            // Only a filter confines such an access, and its base is less than a page.
            Some(base) if access.confine != Confine::No => {
                let (group, base) = (self.masked(&rest, access.confine), self.value(base));
                self.at().ins().iadd(group, base)
            }
            Some(base) => {
                let address = self.nodes.join(I64, Some(base), rest);
                self.value(address)
            }
            None => self.masked(&rest, access.confine),
        };
        (address, folded)
    }

    fn cursor(&mut self, walk: &mut Walk, stride: &Poly, pointer: Option<Value>) -> usize {
        let shared = walk
            .cursors
            .iter()
            .position(|cursor| pointer.is_none() && cursor.is_index && cursor.stride == *stride);
        shared.unwrap_or_else(|| {
            let (start, step) =
                (pointer.unwrap_or_else(|| self.poly(&Poly::default())), self.poly(stride));
            walk.cursors.push(Cursor {
                stride: stride.clone(),
                is_index: pointer.is_none(),
                start,
                step,
                now: start,
            });
            walk.cursors.len() - 1
        })
    }

    /// Emits, in the preheader, the bases and steps that the loop's accesses need.
    pub(super) fn plan_walk(&mut self, lp: &Loop, count: Value) -> Walk {
        let mut walk = Walk { innermost: lp.is_innermost(), mask: self.mask, ..Walk::default() };
        self.cursor(&mut walk, &Poly::constant(1), None);
        let mut all: SmallVec<[&Access; 8]> = SmallVec::new();
        if walk.innermost {
            all.extend(accesses(&lp.body).into_iter().map(|access| access.0));
        }
        let simple = |symbol| {
            symbol == lp.counter.symbol()
                || !self.nodes.depends(NodeId::of(symbol), |node| node == lp.counter)
        };
        let linear = |access: &Access| {
            access.base.is_none()
                && access.offset.symbols().all(simple)
                && !access.stride(lp.counter).mentions(lp.counter.symbol())
        };
        // What is left out here is computed in full, from a counter that the latch must then reset.
        walk.clamps = all.iter().any(|access| {
            !legal("spectre-latch", !access.needs_clamp(lp.counter))
                || access.confine != Confine::No && access.base.is_none() && !linear(access)
        });
        all.retain(|access| linear(access));
        all.sort_by_key(|access| access.offset.constant_term());
        let mut firsts = SmallVec::<[Access; 8]>::new();
        for access in all {
            if !firsts.iter().any(|first| self.within(first, access).is_some()) {
                // Cranelift would add a base's constant again in the loop, so it goes in the offset.
                let constant = access.offset.constant_term();
                let folds = access.confine == Confine::No
                    && (0..self.reach(access.confine) / 2).contains(&constant);
                firsts.push(
                    access.moved(&Poly::constant(if folds { -constant } else { 0 }), access.ty),
                );
            }
        }
        let strides: SmallVec<[Poly; 8]> =
            firsts.iter().map(|first| first.stride(lp.counter)).collect();
        // Each cursor would need a reset of its own, which costs more than a shift.
        let rising = strides.iter().filter_map(Poly::as_constant).filter(|&stride| stride > 0);
        let unit = rising.min().filter(|_| walk.clamps);
        for (first, stride) in firsts.into_iter().zip(&strides) {
            let times = unit.and_then(|unit| stride.divided(unit)?.as_constant());
            let shift =
                times.filter(|&times| times > 0 && times.count_ones() == 1).map_or(0, i64::ilog2);
            let stride = &stride.divided(1 << shift).expect("the stride is a multiple of the unit");
            let base = self.masked(&first.offset.without(lp.counter.symbol()), first.confine);
            let alone = stride.as_constant().is_none()
                && strides.iter().filter(|other| *other == stride).count() == 1;
            let pointer =
                (!walk.clamps && (alone || !self.target.indexed_addresses)).then_some(base);
            let cursor = (!stride.is_zero()).then(|| self.cursor(&mut walk, stride, pointer));
            walk.groups.push(Group {
                first,
                base: Some(base).filter(|_| pointer.is_none() || cursor.is_none()),
                cursor,
                shift,
            });
        }

        let counts = |cursor: &Cursor| {
            cursor.stride.as_constant().filter(|stride| (1..MAX_COUNTING_STRIDE).contains(stride))
        };
        let used = |index: &usize| walk.groups.iter().any(|group| group.cursor == Some(*index));
        let tested = (0..walk.cursors.len())
            .filter(used)
            .find(|&index| counts(&walk.cursors[index]).is_some())
            .unwrap_or(0);
        let cursor = &walk.cursors[tested];
        let mut end = self.at().ins().imul(count, cursor.step);
        // Cranelift makes `n / 16 * 16` a mask, and would then repeat it in every iteration.
        let undoes = |(opcode, args): (Opcode, &[NodeId])| {
            let by = self.nodes.constant(*args.last()?).filter(|by| (1..8).contains(by))?;
            (opcode == Opcode::Ushr && cursor.stride.as_constant() == Some(1 << by)).then_some(())
        };
        if lp
            .count
            .as_symbol()
            .and_then(|count| undoes(self.nodes.plain(NodeId::of(count))?))
            .is_some()
        {
            end = self.at().ins().smax(end, cursor.step);
        }
        if let Some(mask) = self.mask.filter(|_| walk.clamps) {
            end = self.at().ins().band(end, mask);
        }
        walk.end = Some((tested, self.at().ins().iadd(cursor.start, end)));
        walk
    }

    /// The loop's counter, from the tested cursor if a shift gives it.
    pub(super) fn iteration(&mut self, walk: &Walk) -> Value {
        let cursor = &walk.cursors[walk.end.map_or(0, |end| end.0)];
        match cursor.stride.as_constant().map(|stride| stride as u64) {
            Some(stride) if cursor.is_index && stride > 1 && stride.is_power_of_two() => {
                binary_imm(
                    &mut self.at(),
                    Opcode::Ushr,
                    cursor.now,
                    i64::from(stride.trailing_zeros()),
                )
            }
            _ => walk.cursors[0].now,
        }
    }

    /// Emits the latch's test, and the next values of the loop's own parameters.
    pub(super) fn advance(&mut self, walk: &Walk) -> (Value, Values) {
        let mut next: Values = walk
            .cursors
            .iter()
            .map(|cursor| self.at().ins().iadd(cursor.now, cursor.step))
            .collect();
        let (tested, end) = walk.end.expect("the walk was planned");
        // Cranelift would turn an equality test of an index into one of its old value.
        let cc =
            if walk.cursors[tested].is_index { IntCC::SignedLessThan } else { IntCC::NotEqual };
        let more = self.at().ins().icmp(cc, next[tested], end);
        if walk.clamps {
            next.iter_mut().for_each(|value| *value = self.clamp(more, true, *value));
        }
        if let Some(mask) = self.mask.filter(|_| !walk.innermost) {
            next.push(self.clamp(more, true, mask));
        }
        (more, next)
    }
}
