//! The memory that a case works on.

use crate::case::MAX_MEMORY;
use anyhow::{Context, Result};
use std::io::Error;
use std::ops::Range;

/// Inaccessible on both sides of the arena: more than any 32-bit index and offset can reach.
const GUARD: usize = 8 << 30;

/// Reserved address space, inaccessible until [`protect`](Mapping::protect)ed.
pub(super) struct Mapping {
    pub start: usize,
    pub len: usize,
}

pub(super) const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

impl Mapping {
    pub fn reserve(len: usize) -> Result<Mapping> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping affects no existing memory.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::last_os_error()).context("cannot reserve address space");
        }
        Ok(Mapping { start: start as usize, len })
    }

    pub fn protect(&mut self, range: Range<usize>, protection: i32) -> Result<()> {
        assert!(range.end <= self.len);
        if range.is_empty() {
            // Linux accepts an empty range, but qemu-user does not.
            return Ok(());
        }
        // SAFETY: the range is inside this mapping, and `&mut self` rules out borrows of it.
        match unsafe { libc::mprotect((self.start + range.start) as _, range.len(), protection) } {
            0 => Ok(()),
            _ => Err(Error::last_os_error()).context("cannot protect memory"),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping.
        unsafe { libc::munmap(self.start as _, self.len) };
    }
}

/// An arena at a fixed address, which is resized by changing its protection.
pub struct Arena {
    mapping: Mapping,
    len: usize,
    has_read_only: bool,
    pattern: Vec<u8>,
    remembered: Vec<u8>,
    /// What the arena is filled with in place of the pattern, while this has the arena's length.
    pub start: Vec<u8>,
}

impl Arena {
    pub(super) fn new() -> Result<Arena> {
        let mapping = Mapping::reserve(GUARD + MAX_MEMORY + GUARD)?;
        Ok(Arena {
            mapping,
            len: 0,
            has_read_only: false,
            pattern: vec![],
            remembered: vec![],
            start: vec![],
        })
    }

    /// The address of the first byte.
    pub fn base(&self) -> usize {
        self.mapping.start + GUARD
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `reset` made this much readable, and code runs only under `&mut Sandbox`.
        unsafe { std::slice::from_raw_parts(self.base() as *const u8, self.len) }
    }

    /// Makes the arena `len` writable bytes that hold the initial pattern.
    pub(super) fn reset(&mut self, len: usize) -> Result<()> {
        assert!(len <= MAX_MEMORY);
        if len != self.len || self.has_read_only {
            self.mapping.protect(GUARD..GUARD + len, READ_WRITE)?;
            self.mapping.protect(GUARD + len..GUARD + len.max(self.len), libc::PROT_NONE)?;
            (self.len, self.has_read_only) = (len, false);
        }
        let missing = self.pattern.len() as u64..len as u64;
        self.pattern.extend(missing.map(|i| ((i + 1).wrapping_mul(2_654_435_761) >> 24) as u8));
        let contents = if self.start.len() == len { &self.start } else { &self.pattern };
        // SAFETY: both ranges are `len` bytes long, and the arena is writable.
        unsafe { (self.base() as *mut u8).copy_from_nonoverlapping(contents.as_ptr(), len) };
        Ok(())
    }

    pub(super) fn make_read_only(&mut self, range: &Range<usize>) -> Result<()> {
        self.has_read_only = true;
        self.mapping.protect(GUARD + range.start..GUARD + range.end, libc::PROT_READ)
    }

    /// Keeps a copy of the contents for [`first_change`](Arena::first_change).
    pub fn remember(&mut self) {
        let mut copy = std::mem::take(&mut self.remembered);
        self.bytes().clone_into(&mut copy);
        self.remembered = copy;
    }

    /// The first offset that differs from the remembered contents, with the new and the old byte.
    pub fn first_change(&self) -> Option<(usize, u8, u8)> {
        if self.bytes() == self.remembered {
            return None;
        }
        let offset = self.bytes().iter().zip(&self.remembered).position(|(new, old)| new != old)?;
        Some((offset, self.bytes()[offset], self.remembered[offset]))
    }
}
