//! Utilities on Cranelift's IR that need no analysis.
//!
//! Whatever depends on Cranelift's unstable details lives here: how instructions and their tables
//! are copied, how edges are stored, and what each opcode and flag does. What differs between the
//! supported series is in [`series`] alone.

pub mod clone;
pub mod edges;
pub mod effects;
pub mod flags;
pub mod fold;
pub mod normalize;
mod opcodes;
pub mod series;
pub mod slots;

use cranelift_codegen::ir::{
    Block, Function, GlobalValue, Inst, InstructionData, Opcode, Value, ValueDef,
};

/// The instruction that ends `block`.
pub fn terminator(func: &Function, block: Block) -> Inst {
    func.layout.last_inst(block).expect("every block has a terminator")
}

/// The instruction that defines `value`, unless it is a block parameter.
pub fn defining_inst(func: &Function, value: Value) -> Option<Inst> {
    func.dfg.value_def(value).inst()
}

/// The block that defines `value`.
pub fn defining_block(func: &Function, value: Value) -> Block {
    match func.dfg.value_def(value) {
        ValueDef::Result(inst, _) => {
            func.layout.inst_block(inst).expect("a value in use is placed")
        }
        ValueDef::Param(block, _) => block,
        ValueDef::Union(..) => unreachable!("unions exist only inside Cranelift's egraph pass"),
    }
}

/// The instruction that gives the address of `symbol`.
pub fn symbol_value(symbol: GlobalValue) -> InstructionData {
    InstructionData::UnaryGlobalValue { opcode: Opcode::SymbolValue, global_value: symbol }
}

/// Removes `inst`, making its results aliases of `values`.
pub fn replace_inst(func: &mut Function, inst: Inst, values: &[Value]) {
    let results = smallvec::SmallVec::<[Value; 2]>::from_slice(func.dfg.inst_results(inst));
    func.dfg.clear_results(inst);
    for (result, &value) in results.into_iter().zip(values) {
        func.dfg.change_to_alias(result, value);
    }
    func.layout.remove_inst(inst);
}

/// Rewrites every value that `inst` uses, branch arguments included.
pub fn map_operands(func: &mut Function, inst: Inst, map: impl FnMut(Value) -> Value) {
    func.dfg.map_inst_values(inst, map);
}

/// Makes `inst` use what its operands are aliases of.
pub fn resolve_operands(func: &mut Function, inst: Inst) {
    if func.dfg.inst_values(inst).any(|value| func.dfg.value_is_alias(value)) {
        let resolved: smallvec::SmallVec<[Value; 8]> =
            func.dfg.inst_values(inst).map(|value| func.dfg.resolve_aliases(value)).collect();
        func.dfg.overwrite_inst_values(inst, resolved.into_iter());
    }
}

/// A new empty block placed before `next`.
pub fn block_before(func: &mut Function, next: Block) -> Block {
    let block = func.dfg.make_block();
    func.layout.insert_block(block, next);
    block
}

/// A new empty block placed after `previous`.
pub fn block_after(func: &mut Function, previous: Block) -> Block {
    let block = func.dfg.make_block();
    func.layout.insert_block_after(block, previous);
    block
}
