//! Long fills and copies as calls to `memset` and `memmove`, which use the widest moves there are.

use crate::analysis::poly::Poly;
use crate::mutants::{legal, waived};
use crate::nest::Nest;
use crate::nest::form::nodes::{Kind, NodeId, Op};
use crate::nest::form::tree::{Access, Confine, Loop, Stmt};
use crate::pass::Pass;
use crate::report::reasons;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I32, I64};
use cranelift_codegen::ir::{LibCall, Opcode};

reasons! {
    LIBRARY "library-call" "a run of {0} bytes or more is one call to memset or memmove";
}

/// Below this, the vector loop is done before the call would have started.
const LONG: i64 = 256;

impl Nest<'_> {
    /// `inline` does the work of `lp`. If that is a fill or a copy, it is kept for the short runs.
    pub(super) fn call_library_if_long(&mut self, lp: &Loop, inline: Vec<Stmt>) -> Vec<Stmt> {
        let Some((call, cond)) = self.library_call(lp).filter(|_| self.facts.memory_libcalls)
        else {
            return inline;
        };
        self.note(Pass::Vectorize, lp, Ok(LIBRARY.with(LONG as u64, 0)));
        vec![Stmt::If(cond, vec![call], inline)]
    }

    fn library_call(&mut self, lp: &Loop) -> Option<(Stmt, NodeId)> {
        let start = |access: &Access| {
            let plain =
                access.base.is_none() && access.confine == Confine::No && !access.may_fault();
            (plain && access.stride(lp.counter).as_constant() == Some(access.bytes()))
                .then(|| access.offset.without(lp.counter.symbol()))
        };
        let Stmt::Store(value, to) = lp.body.last()? else { return None };
        let (target, bytes) = (start(to)?, &lp.count * to.bytes());
        let mut cond =
            self.nodes.compare(IntCC::SignedGreaterThanOrEqual, &bytes, &Poly::constant(LONG));
        let (libcall, source) = match &lp.body[..] {
            [_] => (LibCall::Memset, self.repeated_byte(*value, lp)?),
            [Stmt::Load(def, from), _] if def == value => {
                // Copying upward into its own source, the loop repeats a pattern and `memmove` does not.
                let source = start(from)?;
                let clear = self.nodes.compare(
                    IntCC::UnsignedGreaterThanOrEqual,
                    &(&target - &source),
                    &bytes,
                );
                if !waived("memmove-overlap") {
                    cond = self.nodes.binary(Opcode::Band, cond, clear);
                }
                (LibCall::Memmove, self.nodes.affine(I64, source))
            }
            _ => return None,
        };
        let args = [self.nodes.affine(I64, target), source, self.nodes.affine(I64, bytes)];
        Some((Stmt::Call(libcall, args.into()), cond))
    }

    /// The byte that every byte of `value` is, in every iteration.
    fn repeated_byte(&mut self, value: NodeId, lp: &Loop) -> Option<NodeId> {
        let ty = self.nodes[value].ty;
        let bits = match self.nodes[value].kind {
            _ if ty == I8 && !self.nodes.depends(value, |node| node == lp.counter) => {
                return Some(self.nodes.unary(Opcode::Uextend, I32, value));
            }
            Kind::Apply(Op::Bits(bits), _) => bits,
            _ => self.nodes.constant(value)? as u128,
        };
        let bytes = &bits.to_le_bytes()[..ty.bytes() as usize];
        legal("memset-one-byte", bytes.iter().all(|&byte| byte == bytes[0]))
            .then(|| self.nodes.int(I32, bytes[0].into()))
    }
}
