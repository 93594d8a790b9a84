//! looplift inside Wasmtime, against stock Wasmtime.

mod calls;
mod command_line;
mod epochs;
mod facts;
mod faults;
mod fuel;
mod gc;
mod machine;
mod memories;
mod promises;
mod recursion;
