//! looplift inside Wasmtime, against stock Wasmtime.

mod command_line;
mod epochs;
mod facts;
mod faults;
mod fuel;
mod machine;
mod memories;
mod promises;
mod recursion;
