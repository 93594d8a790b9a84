//! The habits of the compiler that a program pretends to come from, and what it promises.
//!
//! The arena starts with an optional control page, which holds what a program must not overwrite:
//! a Wasm context, slices, sizes and row pointers. The arrays lie in the rest.

use super::ast::POINTERS;
use crate::case::PAGE;
use crate::fuzz::random::Random;
use cranelift_codegen::ir::{Type, types};

/// The size of every arena: a constant, so that no run has to change page protections.
pub const MEMORY: i64 = 8 * PAGE as i64;

/// Offsets in the control page.
pub mod control {
    pub const HEAP_BASE: i32 = 56;
    pub const HEAP_BOUND: i32 = 64;
    pub const FUEL: i32 = 72;
    pub const EPOCH: i32 = 80;
    /// Eight words, so that some deadlines have passed and some have not.
    pub const DEADLINES: i32 = 88;
    /// A base and a length for each array.
    pub const SLICES: i32 = 160;
    pub const SIZES: i32 = 224;
    /// The pointer to row 0.
    pub const ROWS: i32 = 512;
    pub const FIRST_ROW: i64 = -8;
    pub const LAST_ROW: i64 = 80;
}

/// How a failed check stops the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Trapnz,
    Trapz,
    /// A branch to a block that only traps.
    TrapBlock,
    /// A branch to a cold block that makes a call first.
    ColdCall,
    /// `select_spectre_guard` makes the address null.
    Spectre,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupt {
    None,
    Fuel,
    Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wasm {
    /// The length of the linear memory.
    pub bound: i64,
    /// Whether the code has the bound as a constant.
    pub fixed: bool,
    /// Whether the base is loaded without `readonly`.
    pub may_move: bool,
}

/// Where the length of a checked array is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lengths {
    Parameters,
    /// Beside the base, in the control page.
    Slices,
    /// In the cell, which a store to an array may overwrite.
    Cell,
}

/// What remains of an index in a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    None,
    /// A pointer for each array and each loop.
    Pointers,
    /// In innermost loops, a byte offset that the arrays share.
    Offsets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regions {
    None,
    One,
    PerArray,
}

#[derive(Clone, Debug)]
pub struct Style {
    pub wasm: Option<Wasm>,
    /// The type of counters and sizes.
    pub index: Type,
    /// Whether an index is computed in its own type and then extended, as a signed number or not.
    /// Otherwise addresses are computed in bytes, in the width of a pointer.
    pub late_extension: Option<bool>,
    pub reduction: Reduction,
    /// Whether a constant part of an index becomes the offset of the access.
    pub folds_offsets: bool,
    /// Whether loads extend and stores truncate.
    pub fuses_conversions: bool,
    pub variables_in_slots: bool,
    /// Whether some accesses to a stack array use an address that hides where it came from.
    pub leaks_slots: bool,
    pub sizes_in_memory: bool,
    pub checks: Option<Stop>,
    /// Whether each check rules out every access outside the array.
    pub exact_checks: bool,
    pub lengths: Lengths,
    pub interrupt: Interrupt,
    pub regions: Regions,
    pub notrap: [bool; POINTERS],
    /// Whether arrays that the kernel does not write are `readonly`.
    pub readonly: bool,
    pub aligned: bool,
    pub misaligned: bool,
    /// The offset where the control page ends and the arrays may start.
    pub data: i64,
    /// The offset where the writable part of the arena ends.
    pub writable: i64,
    /// The distance in bytes between row pointers.
    pub row_pitch: i64,
    pub states_extent: bool,
    pub faults_are_fatal: bool,
    /// Whether accesses to one array differ in their trap codes, and in whether they say `notrap`.
    pub mixes_flags: bool,
    /// Whether some loads from an array leave out its region.
    pub omits_regions: bool,
}

impl Style {
    pub fn new(random: &Random) -> Style {
        let mut style = Style::front_end(random);
        if random.percent(40) {
            style.become_wasm(random);
        }
        style
    }

    /// A front end with no checks and no extent, whose accesses may all fault.
    pub fn trapping(random: &Random) -> Style {
        Style {
            notrap: [false; POINTERS],
            readonly: false,
            writable: random.pick(&[MEMORY, MEMORY - PAGE as i64]),
            faults_are_fatal: random.percent(50),
            mixes_flags: random.percent(50),
            ..Style::trusting(random)
        }
    }

    /// A front end with no checks and no extent, whose accesses never fault.
    pub fn trusting(random: &Random) -> Style {
        Style {
            checks: None,
            notrap: [true; POINTERS],
            writable: MEMORY,
            states_extent: false,
            ..Style::front_end(random)
        }
    }

    /// Wasm with guard pages and a memory that fills the arena and cannot grow.
    pub fn fixed_wasm(random: &Random) -> Style {
        let mut style = Style::trusting(random);
        style.become_wasm(random);
        let wasm = Some(Wasm { bound: MEMORY - style.data, fixed: true, may_move: false });
        Style { wasm, index: types::I32, checks: None, ..style }
    }

    fn front_end(random: &Random) -> Style {
        use Stop::*;
        let index = random.pick(&[types::I32, types::I64]);
        let checks = random.percent(35).then(|| {
            random.pick(&[Trapnz, Trapnz, Trapz, Trapz, TrapBlock, TrapBlock, ColdCall, Spectre])
        });
        let late = checks.is_some() || random.percent(55);
        let regions =
            random.weighted(&[(6, Regions::None), (2, Regions::One), (3, Regions::PerArray)]);
        let trust =
            if checks == Some(Spectre) { 0 } else { random.pick(&[0, 0, 100, 100, 100, 60]) };
        let control = random.percent(if checks.is_some() { 70 } else { 35 });
        let cell = usize::from(regions == Regions::None && trust == 0);
        let lengths = random.weighted(&[
            (2, Lengths::Parameters),
            (3 * usize::from(control), Lengths::Slices),
            (cell, Lengths::Cell),
        ]);
        let misaligned = random.percent(10);
        Style {
            wasm: None,
            index,
            late_extension: late.then(|| random.percent(70)),
            reduction: match late {
                true => Reduction::None,
                false => random.pick(&[Reduction::None, Reduction::Pointers, Reduction::Offsets]),
            },
            folds_offsets: random.percent(50),
            fuses_conversions: random.percent(40),
            variables_in_slots: random.percent(8),
            leaks_slots: random.percent(50),
            sizes_in_memory: control && random.percent(15),
            checks,
            exact_checks: random.percent(85),
            lengths,
            interrupt: Interrupt::None,
            regions,
            notrap: std::array::from_fn(|_| random.percent(trust)),
            readonly: regions == Regions::PerArray && random.percent(30),
            aligned: !misaligned && random.percent(50),
            misaligned,
            data: if control { PAGE as i64 } else { 0 },
            writable: if trust == 0 && random.percent(12) { MEMORY - PAGE as i64 } else { MEMORY },
            row_pitch: 8 * random.pick(&[0, 1, 4, 20, 33, 40]),
            states_extent: trust < 100 && random.percent(65),
            faults_are_fatal: random.percent(20),
            mixes_flags: random.percent(15),
            omits_regions: random.percent(8),
        }
    }

    fn become_wasm(&mut self, random: &Random) {
        let memory64 = random.percent(8);
        let checks = (memory64 || random.percent(55))
            .then(|| random.pick(&[Stop::Spectre, Stop::Spectre, Stop::Trapnz, Stop::ColdCall]));
        let data = PAGE as i64;
        let bound = self.writable - data - random.pick(&[0, 0, 0, 8, 1024]);
        *self = Style {
            wasm: Some(Wasm { bound, fixed: random.percent(15), may_move: random.percent(40) }),
            index: if memory64 { types::I64 } else { types::I32 },
            late_extension: None,
            reduction: random.weighted(&[
                (1, Reduction::None),
                (2, Reduction::Pointers),
                (2, Reduction::Offsets),
            ]),
            fuses_conversions: true,
            variables_in_slots: false,
            sizes_in_memory: false,
            checks,
            exact_checks: memory64 || self.exact_checks,
            interrupt: random.weighted(&[
                (3, Interrupt::None),
                (1, Interrupt::Fuel),
                (1, Interrupt::Epoch),
            ]),
            regions: Regions::One,
            notrap: [false; POINTERS],
            readonly: false,
            aligned: false,
            data,
            states_extent: random.percent(93),
            faults_are_fatal: random.percent(3),
            mixes_flags: false,
            omits_regions: false,
            ..*self
        };
    }

    /// Whether accesses are checked against the lengths of their own arrays.
    pub fn has_lengths(&self) -> bool {
        self.wasm.is_none() && self.checks.is_some()
    }

    pub fn has_row_table(&self) -> bool {
        self.wasm.is_none() && self.data > 0 && self.checks.is_none()
    }

    /// The type of an array's parameter, and of arithmetic on addresses.
    pub fn pointer(&self) -> Type {
        if self.wasm.is_some() { self.index } else { types::I64 }
    }
}
