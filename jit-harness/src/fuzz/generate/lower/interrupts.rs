//! Fuel checks and epoch polls, as Wasmtime emits them.

use super::super::calls::Param;
use super::super::style::{Interrupt, control};
use super::Lower;
use super::callees::Import;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, Value};

/// Logs the fuel, so that running out at another point shows.
const REFUEL: Import = Import { role: "refuel", symbol: "observe", facts: &["fuel-check {}"] };
/// Leaves no trace, since the optimizer may poll less often.
const NEW_EPOCH: Import = Import { role: "poll", symbol: "pure_hash", facts: &["poll {}"] };

impl Lower<'_> {
    pub fn start_interrupts(&mut self) {
        if self.style.interrupt != Interrupt::None {
            let limit = self.b.declare_var(I64);
            self.b.def_var(limit, self.param(Param::Limit));
            self.limit = Some(limit);
        }
        if self.style.interrupt == Interrupt::Epoch {
            let region = self.region("epoch");
            self.fact(format_args!("shared {region}"));
        }
    }

    pub fn fuel_left(&mut self) -> Option<Value> {
        let fuel = self.limit.filter(|_| self.style.interrupt == Interrupt::Fuel)?;
        Some(self.b.use_var(fuel))
    }

    /// Pays for the code since the last branch.
    pub fn burn_fuel(&mut self) {
        if let (Some(fuel), Some(limit)) = (self.fuel_left(), self.limit) {
            let fuel = self.offset(fuel, self.random.between(1, 12));
            self.b.def_var(limit, fuel);
        }
    }

    /// The check at the head of a loop.
    pub fn interrupt(&mut self) {
        let Some(limit) = self.limit else { return };
        let (old, join) = (self.b.use_var(limit), self.b.create_block());
        let new = if self.style.interrupt == Interrupt::Fuel {
            let zero = self.int(I64, 0);
            self.proceed_rarely(IntCC::SignedGreaterThanOrEqual, old, zero, join);
            self.store_control("fuel", old, control::FUEL);
            let logged = self.call_import(&REFUEL, &[old]);
            let refilled = self.offset(logged, -self.random.pick(&[40, 300, 2000]));
            self.store_control("fuel", refilled, control::FUEL);
            self.load_control("fuel", I64, control::FUEL)
        } else {
            let epoch = self.load_control("epoch", I64, control::EPOCH);
            self.proceed_rarely(IntCC::UnsignedGreaterThanOrEqual, epoch, old, join);
            let field = control::DEADLINES + 8 * self.random.below(8) as i32;
            let deadline = self.load_control("deadline", I64, field);
            self.b.def_var(limit, deadline);
            self.proceed_rarely(IntCC::UnsignedGreaterThanOrEqual, epoch, deadline, join);
            self.call_import(&NEW_EPOCH, &[deadline])
        };
        self.b.def_var(limit, new);
        self.fall_into(join);
    }

    fn proceed_rarely(
        &mut self,
        cc: IntCC,
        a: Value,
        b: Value,
        join: cranelift_codegen::ir::Block,
    ) {
        let (condition, rare) = (self.b.ins().icmp(cc, a, b), self.b.create_block());
        if self.style.interrupt == Interrupt::Epoch {
            self.b.set_cold_block(rare);
        }
        self.b.ins().brif(condition, rare, &[], join, &[]);
        self.b.switch_to_block(rare);
    }
}
