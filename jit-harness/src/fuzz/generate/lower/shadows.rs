//! A second counter, spelled as a dynamic language would, that may end its loop early.

use super::Lower;
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{Block, InstBuilder, Opcode, Value};
use cranelift_frontend::Variable;

const TAG: i64 = 0x7ff9 << 48;

/// A counter that has been given its start.
pub enum Shadow {
    Float(Variable),
    Boxed(Variable),
    Masked(Variable),
}

impl Lower<'_> {
    fn float(&mut self, choices: &[f64]) -> Value {
        self.b.ins().f64const(self.random.pick(choices))
    }

    pub(super) fn start_shadow(&mut self) -> Shadow {
        let (kind, start): (fn(Variable) -> Shadow, _) = match self.random.pick(&[0, 0, 1, 2]) {
            0 => (
                Shadow::Float,
                self.float(&[0.0, 0.0, 1.0, -3.0, -0.0, 0.5, 9_007_199_254_740_990.0]),
            ),
            1 => (Shadow::Boxed, self.int(I64, self.random.pick(&[TAG, TAG + 0xffff_fffe, 1]))),
            _ => (Shadow::Masked, self.int(I32, self.random.pick(&[0, 250, -3]))),
        };
        let var = self.b.declare_var(self.b.func.dfg.value_type(start));
        self.b.def_var(var, start);
        kind(var)
    }

    /// Tests the counter and advances it.
    pub(super) fn step_shadow(&mut self, shadow: Shadow, exit: Block) {
        let (Shadow::Float(var) | Shadow::Boxed(var) | Shadow::Masked(var)) = shadow;
        let now = self.b.use_var(var);
        let (index, next) = match shadow {
            Shadow::Float(_) => {
                let bound = self.float(&[7.0, 20.5, -4.5, 300.0, 1e300, f64::NAN]);
                let cc = self.random.pick(&[
                    FloatCC::LessThan,
                    FloatCC::LessThanOrEqual,
                    FloatCC::GreaterThan,
                ]);
                let (stays, more) = (self.b.ins().fcmp(cc, now, bound), self.b.create_block());
                self.branch(stays, more, exit);
                self.b.switch_to_block(more);
                let step = self.float(&[1.0, 1.0, 2.0, -1.0, 0.5]);
                (self.b.ins().fcvt_to_sint_sat(I32, now), self.b.ins().fadd(now, step))
            }
            Shadow::Boxed(_) => {
                let by = self.random.pick(&[48, 32, 2]);
                let test =
                    (IntCC::Equal, self.with(Opcode::Ushr, now, by), self.int(I64, TAG >> by));
                self.proceed_while(test, exit);
                let payload = self.b.ins().ireduce(I32, now);
                let next = self.with(Opcode::Iadd, payload, 1);
                let wide = self.b.ins().uextend(I64, next);
                (payload, self.with(Opcode::Bor, wide, self.random.pick(&[TAG, TAG, TAG + 2])))
            }
            Shadow::Masked(_) => {
                let low = self.with(Opcode::Band, now, self.random.pick(&[7, 255, 253]));
                (low, self.with(Opcode::Iadd, now, self.random.pick(&[1, 2, 3, -1])))
            }
        };
        let last = self.int(I32, self.random.pick(&[3, 6, 13, 260]));
        self.proceed_while((IntCC::NotEqual, index, last), exit);
        self.b.def_var(var, next);
    }
}
