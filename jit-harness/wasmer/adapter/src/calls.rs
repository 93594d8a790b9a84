//! Which functions of a module may recurse.
//!
//! The call graph has a node for each function and one for the outside. Imports and indirect calls
//! reach the outside, which reaches whatever is exported or has a reference. `_start` is the
//! exception, since a host calls it once.

use crate::Module;
use looplift::cranelift_codegen::ir::{Function, Opcode, types};
use looplift_runner::on_cycle;
use wasmer_compiler::wasmparser::{BinaryReader, FunctionBody, Operator};
use wasmer_types::entity::EntityRef;
use wasmer_types::{ExportIndex, GlobalInit};

/// For each function, whether it may be on the stack twice. `None` if a body does not parse.
pub fn recursive(module: &Module<'_>) -> Option<Vec<bool>> {
    let info = module.info;
    let outside = info.functions.len();
    let mut callees = vec![Vec::new(); outside + 1];
    callees[..info.num_imported_functions].fill(vec![outside]);
    for (local, body) in module.bodies.iter() {
        let caller = info.func_index(local).index();
        let body = FunctionBody::new(BinaryReader::new(body.data, 0));
        for operator in body.get_operators_reader().ok()? {
            use Operator::*;
            let (from, to) = match operator.ok()? {
                Call { function_index } | ReturnCall { function_index } => {
                    (caller, function_index as usize)
                }
                CallIndirect { .. }
                | ReturnCallIndirect { .. }
                | CallRef { .. }
                | ReturnCallRef { .. } => (caller, outside),
                RefFunc { function_index } => (outside, function_index as usize),
                _ => continue,
            };
            callees[from].push(to);
        }
    }

    let exported = info.exports.iter().filter_map(|(name, export)| match export {
        ExportIndex::Function(index) if name != "_start" => Some(index),
        _ => None,
    });
    let in_globals = info.global_initializers.values().filter_map(|value| match value {
        GlobalInit::RefFunc(index) => Some(index),
        _ => None,
    });
    let active = info.table_initializers.iter().map(|segment| &segment.elements);
    let in_tables = active.chain(info.passive_elements.values()).flatten();
    callees[outside].extend(exported.chain(in_globals).chain(in_tables).map(|index| index.index()));
    // A null element, or an index that Wasmer is about to reject.
    callees.iter_mut().for_each(|callees| callees.retain(|&callee| callee <= outside));
    Some(on_cycle(&callees))
}

/// Whether the function's only calls raise traps. Any call of Wasm code passes a context pointer.
pub fn is_leaf(func: &Function) -> bool {
    let raises = |call| {
        let next = func.layout.next_inst(call).map(|next| func.dfg.insts[next].opcode());
        matches!(func.dfg.inst_variable_args(call), &[code] if func.dfg.value_type(code) == types::I32)
            && next == Some(Opcode::Trap)
    };
    let insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
    insts.filter(|&inst| func.dfg.insts[inst].opcode().is_call()).all(raises)
}
