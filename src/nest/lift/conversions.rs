//! Conversions to an integer that a branch keeps from trapping.
//!
//! A C cast must not trap, so LLVM writes `(int)x` for WebAssembly as
//! `if |x| < 2^31 { fcvt_to_sint x } else { INT_MIN }`. Under that test the saturating conversion
//! gives the same, and it is pure, so the loop can be vectorized.

use crate::mutants::legal;
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Op};
use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::types::{F32, F64};
use cranelift_codegen::ir::{Opcode, Type};

/// The result of the trapping conversion `opcode` of `x` to `ty`, if `conditions` rule the trap out.
pub fn safe_conversion(
    nodes: &mut Nodes,
    (opcode, ty, x): (Opcode, Type, NodeId),
    conditions: &[NodeId],
) -> Option<NodeId> {
    let conjuncts = conditions.iter().flat_map(|&cond| match nodes.plain(cond) {
        Some((Opcode::Band, &[a, b])) => [a, b],
        _ => [cond; 2],
    });
    let compared: Vec<_> =
        conjuncts.filter_map(|cond| compared_with_constant(nodes, cond)).collect();
    let below = |value, bits: u32| {
        let limit = (1u128 << bits) as f64;
        compared.iter().any(|&(cc, left, bound)| {
            (cc, left) == (FloatCC::LessThan, value) && legal("convert-in-range", bound <= limit)
        })
    };
    let saturating = match opcode {
        _ if !matches!(ty.bits(), 32 | 64) => return None,
        Opcode::FcvtToSint if below(nodes.find(Opcode::Fabs, nodes[x].ty, x)?, ty.bits() - 1) => {
            Opcode::FcvtToSintSat
        }
        Opcode::FcvtToUint
            if below(x, ty.bits()) && compared.contains(&(FloatCC::GreaterThanOrEqual, x, 0.0)) =>
        {
            Opcode::FcvtToUintSat
        }
        _ => return None,
    };
    Some(nodes.unary(saturating, ty, x))
}

fn compared_with_constant(nodes: &Nodes, cond: NodeId) -> Option<(FloatCC, NodeId, f64)> {
    let Kind::Apply(Op::Fcmp(cc), args) = &nodes[cond].kind else { return None };
    let Kind::Apply(Op::Bits(bits), _) = nodes[args[1]].kind else { return None };
    let bound = match nodes[args[1]].ty {
        F32 => f32::from_bits(bits as u32).into(),
        F64 => f64::from_bits(bits as u64),
        _ => return None,
    };
    Some((*cc, args[0], bound))
}
