//! A second version of a loop, for strides of one element.

use crate::analysis::poly::{Poly, Symbol};
use crate::mutants::waived;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Loop, Stmt, edit_accesses};
use cranelift_codegen::ir::Opcode;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I8;

#[derive(Clone)]
pub struct UnitStrides {
    /// The unknowns in the strides, each with its value in this version.
    values: Vec<(Symbol, i64)>,
    /// Whether they have those values.
    pub cond: NodeId,
    pub counter: NodeId,
}

impl UnitStrides {
    pub fn new(nodes: &mut Nodes, values: Vec<(Symbol, i64)>) -> Self {
        let tested = values.iter().skip(usize::from(waived("version-tests-stride")));
        let tests = tested.map(|&(symbol, value)| {
            nodes.compare(IntCC::Equal, &Poly::symbol(symbol), &Poly::constant(value))
        });
        let tests: Vec<NodeId> = tests.collect();
        let all = tests.into_iter().reduce(|a, b| nodes.binary(Opcode::Band, a, b));
        UnitStrides {
            values,
            cond: all.unwrap_or_else(|| nodes.int(I8, 1)),
            counter: nodes.counter(),
        }
    }

    /// The branch between this version and `lp`.
    pub fn versions(&self, nodes: &mut Nodes, lp: Loop) -> Stmt {
        let mut unit = lp.around(nodes, self.counter, &lp.body);
        let value = |symbol| self.values.iter().find(|value| value.0 == symbol);
        edit_accesses(&mut unit.body, &mut |access| {
            let offset = access.offset.substituted(|symbol| Some(Poly::constant(value(symbol)?.1)));
            if let Some(offset) = offset.filter(Poly::is_exact) {
                access.offset = offset;
            }
        });
        Stmt::If(self.cond, vec![Stmt::Loop(unit)], vec![Stmt::Loop(lp)])
    }
}
