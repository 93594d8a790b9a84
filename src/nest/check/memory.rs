//! The memory of one trial, and the contract's rules on what the fast kernel may touch.
//!
//! All versions start from the same bytes, which are drawn when they are first read. Each has its own
//! copy of what it stores.

use super::data::Data;
use super::ops::ones;
use super::{End, Stop};
use cranelift_codegen::ir::types::I8X16;
use cranelift_codegen::ir::{AliasRegion, MemFlagsData, StackSlot, Type};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::fmt;

pub const PAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Original,
    Lifted,
    Fast,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["the original", "the lifted kernel", "the fast kernel"][*self as usize])
    }
}

/// One load or store.
#[derive(Clone, Copy)]
pub struct Touch {
    pub address: u64,
    pub ty: Type,
    pub flags: MemFlagsData,
    pub slot: Option<StackSlot>,
}

/// What an access promises about the others that share a byte with it.
#[derive(Clone, Copy, PartialEq)]
struct Promise {
    region: Option<AliasRegion>,
    slot: Option<StackSlot>,
    readonly: bool,
    writes: bool,
}

impl Promise {
    fn admits(self, other: Promise) -> bool {
        self.region.zip(other.region).is_none_or(|(a, b)| a == b)
            && self.slot == other.slot
            && !(self.readonly && other.writes || other.readonly && self.writes)
    }
}

/// Sixteen aligned bytes. A set of them is a mask with all eight bits of each.
#[derive(Default)]
struct Line {
    initial: u128,
    drawn: u128,
    promises: SmallVec<[(Promise, u128); 2]>,
    /// These are indexed by [`Version`].
    stored: [u128; 3],
    written: [u128; 3],
    touched: [u128; 3],
}

impl Line {
    fn now(&self, version: Version) -> u128 {
        self.stored[version as usize] | self.initial & !self.written[version as usize]
    }
}

/// The lines of an access, each with the bytes of it that are touched.
fn lines(address: u64, ty: Type) -> impl Iterator<Item = (u64, u128)> {
    let (bytes, skipped) = (ones(ty.bits()), 8 * (address % 16) as u32);
    let second = bytes.checked_shr(128 - skipped).unwrap_or(0);
    let both = [(address & !15, bytes << skipped), ((address | 15).wrapping_add(1), second)];
    both.into_iter().filter(|line| line.1 != 0)
}

pub struct Memory {
    lines: FxHashMap<u64, Line>,
    data: Data,
    /// The region, base and length of each extent.
    pub extents: Vec<(Option<AliasRegion>, u64, u64)>,
    /// The page that faults.
    pub unmapped: Option<u64>,
    /// Whether the lifted kernel stored to each page that it touched.
    pages: FxHashMap<u64, bool>,
    /// The access of the lifted kernel that faulted.
    fault: Option<Touch>,
    /// The last byte of the latest access that only the fast kernel touches.
    pub stray: Option<u64>,
}

impl Memory {
    pub fn new(data: Data, unmapped: Option<u64>) -> Memory {
        let (lines, pages) = Default::default();
        Memory { lines, data, extents: Vec::new(), unmapped, pages, fault: None, stray: None }
    }

    /// What memory holds at the start. Bytes that are not yet decided come from `wanted`, or are drawn.
    pub fn initial(&mut self, address: u64, ty: Type, wanted: Option<u128>) -> u128 {
        let (turn, mut fresh, mut value) = (8 * (address % 16) as u32, wanted, 0);
        for (start, bytes) in lines(address, ty) {
            let line = self.lines.entry(start).or_default();
            if bytes & !line.drawn != 0 {
                let fresh = *fresh.get_or_insert_with(|| self.data.draw(ty));
                line.initial |= fresh.rotate_left(turn) & bytes & !line.drawn;
                line.drawn |= bytes;
            }
            value |= line.initial & bytes;
        }
        value.rotate_right(turn)
    }

    pub fn in_extent(&self, touch: &Touch) -> bool {
        self.extents.iter().any(|&(region, base, length)| {
            let end = touch.address.wrapping_sub(base).checked_add(touch.ty.bytes().into());
            region == touch.flags.alias_region() && end.is_some_and(|end| end <= length)
        })
    }

    /// Whether the original touched the page of `address`.
    pub fn original_touched_page(&self, address: u64) -> bool {
        let same = |start: u64| start / PAGE == address / PAGE;
        self.lines
            .iter()
            .any(|(&start, line)| same(start) && line.touched[Version::Original as usize] != 0)
    }

    /// Stores `value`, or with `None` loads. Returns what the bytes then hold.
    pub fn access(
        &mut self,
        version: Version,
        touch: Touch,
        value: Option<u128>,
    ) -> Result<u128, Stop> {
        let Touch { address, ty, flags, slot } = touch;
        let (turn, index, writes) = (8 * (address % 16) as u32, version as usize, value.is_some());
        if ty.bits() > 128 {
            return Err(Stop::Inconclusive);
        }
        if self.unmapped.is_some_and(|page| lines(address, ty).any(|line| line.0 / PAGE == page)) {
            let code = flags.trap_code().filter(|_| !self.in_extent(&touch));
            self.fault = self.fault.or(Some(touch).filter(|_| version == Version::Lifted));
            return Err(code.map_or(Stop::Inconclusive, |code| Stop::End(End::Trap(code))));
        }
        if !writes {
            self.initial(address, ty, None);
        }
        let promise =
            Promise { region: flags.alias_region(), slot, readonly: flags.readonly(), writes };
        let mut result = 0;
        for (start, bytes) in lines(address, ty) {
            let line = self.lines.entry(start).or_default();
            // Inputs that make the function's flags false prove nothing.
            if line.promises.iter().any(|other| other.1 & bytes != 0 && !promise.admits(other.0)) {
                return Err(Stop::Inconclusive);
            }
            match line.promises.iter_mut().find(|other| other.0 == promise) {
                Some(same) => same.1 |= bytes,
                None => line.promises.push((promise, bytes)),
            }
            if let Some(value) = value {
                line.stored[index] = line.stored[index] & !bytes | value.rotate_left(turn) & bytes;
                line.written[index] |= bytes;
            }
            line.touched[index] |= bytes;
            result |= line.now(version) & bytes;
            let stray =
                bytes & !if writes { line.written } else { line.touched }[Version::Lifted as usize];
            match version {
                Version::Lifted => *self.pages.entry(start / PAGE).or_default() |= writes,
                Version::Fast if stray != 0 => {
                    self.check_stray(&touch, start + u64::from(stray.ilog2() / 8), writes)?
                }
                _ => {}
            }
        }
        Ok(result.rotate_right(turn))
    }

    /// Checks a byte that the fast kernel reads or writes, and the lifted one does not.
    fn check_stray(&mut self, touch: &Touch, byte: u64, writes: bool) -> Result<(), Stop> {
        self.stray = Some(byte);
        let (page, in_extent) = (self.pages.get(&(byte / PAGE)), self.in_extent(touch));
        // No one can tell which of two loads faulted if they trap alike.
        let faults_alike =
            self.fault.is_some_and(|fault| fault.flags.trap_code() == touch.flags.trap_code());
        let wrong = match writes {
            _ if touch.slot.is_some() => return Ok(()),
            true if !in_extent => "invents a store outside any extent",
            true if page != Some(&true) => "stores to a page that should stay clean",
            false if page.is_none() && !in_extent && !touch.flags.can_move() && !faults_alike => {
                "reads a page that may not be mapped"
            }
            _ => return Ok(()),
        };
        Err(Stop::Wrong(format!("the fast kernel {wrong}, at {byte:#x}")))
    }

    /// A byte that the two versions leave different.
    pub fn difference(&mut self, a: Version, b: Version) -> Option<u64> {
        let written = |line: &Line| line.written[a as usize] != line.written[b as usize];
        let uneven: Vec<u64> =
            self.lines.iter().filter(|line| written(line.1)).map(|line| *line.0).collect();
        uneven.into_iter().for_each(|start| _ = self.initial(start, I8X16, None));
        let differences = self.lines.iter().filter_map(|(start, line)| {
            let bits = line.now(a) ^ line.now(b);
            (bits != 0).then(|| start + u64::from(bits.trailing_zeros() / 8))
        });
        differences.min()
    }
}
