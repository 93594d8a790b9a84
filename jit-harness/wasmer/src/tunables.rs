//! Wasmer's default memories are static. Others take tunables of the application's own.

use std::ptr::NonNull;
use wasmer::sys::vm::{
    MemoryStyle, TableStyle, VMMemory, VMMemoryDefinition, VMTable, VMTableDefinition,
};
use wasmer::sys::{BaseTunables, Tunables};
use wasmer::{MemoryError, MemoryType, TableType};

pub struct Styled(pub MemoryStyle);

impl Tunables for Styled {
    fn memory_style(&self, _: &MemoryType) -> MemoryStyle {
        self.0
    }

    fn table_style(&self, ty: &TableType) -> TableStyle {
        BaseTunables::new().table_style(ty)
    }

    fn create_host_memory(
        &self,
        ty: &MemoryType,
        style: &MemoryStyle,
    ) -> Result<VMMemory, MemoryError> {
        BaseTunables::new().create_host_memory(ty, style)
    }

    unsafe fn create_vm_memory(
        &self,
        ty: &MemoryType,
        style: &MemoryStyle,
        place: NonNull<VMMemoryDefinition>,
    ) -> Result<VMMemory, MemoryError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { BaseTunables::new().create_vm_memory(ty, style, place) }
    }

    fn create_host_table(&self, ty: &TableType, style: &TableStyle) -> Result<VMTable, String> {
        BaseTunables::new().create_host_table(ty, style)
    }

    unsafe fn create_vm_table(
        &self,
        ty: &TableType,
        style: &TableStyle,
        place: NonNull<VMTableDefinition>,
    ) -> Result<VMTable, String> {
        // SAFETY: the caller's promise is passed on.
        unsafe { BaseTunables::new().create_vm_table(ty, style, place) }
    }
}
