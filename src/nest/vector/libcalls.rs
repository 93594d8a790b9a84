//! Long fills and copies as calls to `memset` and `memmove`, which use the widest moves there are.

use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Op};
use crate::nest::form::tree::{Access, Confine, Loop, Stmt};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I32, I64};
use cranelift_codegen::ir::{LibCall, Opcode};

/// Below this many bytes, the vector loop is done before the call would have started.
pub const LONG_RUN: i64 = 256;

/// If `lp` is a fill or a copy, the call that does its work, and when to make it.
pub fn library_call(nodes: &mut Nodes, lp: &Loop) -> Option<(Stmt, NodeId)> {
    let start = |access: &Access| {
        let plain = access.base.is_none() && access.confine == Confine::No && !access.may_fault();
        (plain && access.stride(lp.counter).as_constant() == Some(access.bytes()))
            .then(|| access.offset.without(lp.counter.symbol()))
    };
    let Stmt::Store(value, to) = lp.body.last()? else { return None };
    let (target, bytes) = (start(to)?, &lp.count * to.bytes());
    let mut cond =
        nodes.compare(IntCC::SignedGreaterThanOrEqual, &bytes, &Poly::constant(LONG_RUN));
    let (libcall, source) = match &lp.body[..] {
        [_] => (LibCall::Memset, repeated_byte(nodes, *value, lp)?),
        [Stmt::Load(def, from), _] if def == value => {
            // Copying upward into its own source, the loop repeats a pattern and `memmove` does not.
            let source = start(from)?;
            let clear =
                nodes.compare(IntCC::UnsignedGreaterThanOrEqual, &(&target - &source), &bytes);
            if !waived("memmove-overlap") {
                cond = nodes.binary(Opcode::Band, cond, clear);
            }
            (LibCall::Memmove, nodes.affine(I64, source))
        }
        _ => return None,
    };
    let args = [nodes.affine(I64, target), source, nodes.affine(I64, bytes)];
    Some((Stmt::Call(libcall, args.into()), cond))
}

/// The byte that every byte of `value` is, in every iteration.
fn repeated_byte(nodes: &mut Nodes, value: NodeId, lp: &Loop) -> Option<NodeId> {
    let ty = nodes[value].ty;
    let bits = match nodes[value].kind {
        _ if ty == I8 && !nodes.depends(value, |node| node == lp.counter) => {
            return Some(nodes.unary(Opcode::Uextend, I32, value));
        }
        Kind::Apply(Op::Bits(bits), _) => bits,
        _ => nodes.constant(value)? as u128,
    };
    let bytes = &bits.to_le_bytes()[..ty.bytes() as usize];
    legal("memset-one-byte", bytes.iter().all(|&byte| byte == bytes[0]))
        .then(|| nodes.int(I32, bytes[0].into()))
}
