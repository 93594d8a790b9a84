//! Counters that compiled code keeps in this process's memory.
//!
//! The code holds their addresses, so it must never be serialized, and a plug-in must keep its
//! counters for as long as it lives: an engine outlives its code, and a plug-in its engine. Updates
//! are plain loads and stores, since one thread runs a program.

use looplift::cranelift_codegen::cursor::FuncCursor;
use looplift::cranelift_codegen::ir::types::{I8, I64};
use looplift::cranelift_codegen::ir::{AliasRegionData, InstBuilder, MemFlagsData, Value};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

/// A clone is the same counter.
#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    pub fn new(value: u64) -> Self {
        Counter(Arc::new(value.into()))
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn emit_get(&self, at: &mut FuncCursor<'_>) -> Value {
        let (flags, address) = access(at, self.0.as_ptr().cast());
        at.ins().load(I64, flags, address, 0)
    }

    pub fn emit_set(&self, at: &mut FuncCursor<'_>, value: Value) {
        let (flags, address) = access(at, self.0.as_ptr().cast());
        at.ins().store(flags, value, address, 0);
    }

    /// Returns the new count.
    pub fn emit_add(&self, at: &mut FuncCursor<'_>, amount: i64) -> Value {
        let (old, amount) = (self.emit_get(at), at.ins().iconst(I64, amount));
        let new = at.ins().iadd(old, amount);
        self.emit_set(at, new);
        new
    }

    pub fn emit_raise(&self, at: &mut FuncCursor<'_>, value: Value) {
        let old = self.emit_get(at);
        let new = at.ins().umax(old, value);
        self.emit_set(at, new);
    }
}

/// A set of pages. Those that are a multiple of 16 GiB apart count as one.
pub struct Pages(Box<[AtomicU8]>);

impl Pages {
    const SHIFT: i64 = 12;
    const COUNT: i64 = 1 << 22;

    pub fn new() -> Self {
        Pages((0..Pages::COUNT).map(|_| AtomicU8::new(0)).collect())
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|mark| u64::from(mark.load(Ordering::Relaxed))).sum()
    }

    pub fn emit_insert(&self, at: &mut FuncCursor<'_>, address: Value) {
        let (flags, marks) = access(at, self.0.as_ptr().cast());
        let [shift, mask] = [Pages::SHIFT, Pages::COUNT - 1].map(|n| at.ins().iconst(I64, n));
        let page = at.ins().ushr(address, shift);
        let index = at.ins().band(page, mask);
        let (mark, one) = (at.ins().iadd(marks, index), at.ins().iconst(I8, 1));
        at.ins().store(flags, one, mark, 0);
    }
}

/// Counters have an alias region of their own, so Cranelift treats the program's accesses as before.
fn access(at: &mut FuncCursor<'_>, pointer: *const u8) -> (MemFlagsData, Value) {
    let region = AliasRegionData { user_id: u32::MAX, description: "counters".into() };
    let region = at.func.dfg.alias_regions.insert(region);
    let address = at.ins().iconst(I64, pointer.expose_provenance() as i64);
    (MemFlagsData::trusted().with_alias_region(Some(region)), address)
}
