//! Statements other than loops.

use super::super::ast::{Callee, Kind, Op, Stmt};
use super::super::style::Stop;
use super::Lower;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{AtomicRmwOp, Block, InstBuilder, JumpTableData, TrapCode, Value};

impl Lower<'_> {
    pub fn body(&mut self, body: &[Stmt]) {
        body.iter().for_each(|stmt| self.statement(stmt));
    }

    fn statement(&mut self, stmt: &Stmt) {
        match stmt.kind {
            Kind::Assign => match stmt.args[0].op {
                Op::Var(var) => {
                    let value = self.expr(&stmt.args[1]);
                    self.set(self.vars[var], value);
                }
                _ => self.store(&stmt.args[0], &stmt.args[1]),
            },
            Kind::Atomic => self.atomic(stmt),
            Kind::Fence => _ = self.b.ins().fence(),
            _ if stmt.is_loop() => self.any_loop(stmt),
            _ => {
                let value = self.expr(&stmt.args[0]);
                self.control_flow(stmt, value);
            }
        }
    }

    /// A statement that acts on `value`, its only argument.
    fn control_flow(&mut self, stmt: &Stmt, value: Value) {
        match stmt.kind {
            Kind::If if stmt.bodies[1].is_empty() => self.when(value, |this| {
                this.body(&stmt.bodies[0]);
                this.burn_fuel();
            }),
            Kind::If => {
                let [then, otherwise, join] = [(); 3].map(|()| self.b.create_block());
                self.branch(value, then, otherwise);
                self.arms(stmt, [then, otherwise], join);
            }
            Kind::Switch => {
                let [first, second, join] = [(); 3].map(|()| self.b.create_block());
                let exit = self.frames.last().map_or(join, |frame| frame.exit);
                let last = self.random.pick(&[first, join, join, exit]);
                let calls =
                    [first, second, join, last].map(|to| self.b.func.dfg.block_call(to, &[]));
                let table = self.b.create_jump_table(JumpTableData::new(calls[3], &calls[..3]));
                self.b.ins().br_table(value, table);
                self.arms(stmt, [first, second], join);
            }
            Kind::Break(outer) => {
                let frame = self.frames.iter().rev().nth(outer);
                self.proceed_if(value, false, frame.map_or(self.done, |frame| frame.exit));
            }
            Kind::Continue => self.continue_if(value),
            Kind::Check(code) => {
                let stop = self.random.pick(&[
                    Stop::Trapnz,
                    Stop::Trapnz,
                    Stop::TrapBlock,
                    Stop::ColdCall,
                ]);
                self.stop_if(stop, value, TrapCode::unwrap_user(code));
            }
            Kind::Tangle => self.tangle(stmt, value),
            Kind::Try => self.try_call(value, &stmt.bodies[0]),
            _ => {}
        }
    }

    fn arms(&mut self, stmt: &Stmt, blocks: [Block; 2], join: Block) {
        for (block, body) in blocks.into_iter().zip(&stmt.bodies) {
            self.b.switch_to_block(block);
            self.body(body);
            self.burn_fuel();
            self.b.ins().jump(join, &[]);
        }
        self.b.switch_to_block(join);
    }

    fn continue_if(&mut self, condition: Value) {
        let Some(frame) = self.frames.last_mut() else { return };
        match frame.back_edge.clone() {
            Some((header, steps)) if self.random.percent(60) => {
                let [latch, rest] = [(); 2].map(|()| self.b.create_block());
                self.branch(condition, latch, rest);
                self.b.switch_to_block(latch);
                self.advance(&steps);
                self.b.ins().jump(header, &[]);
                self.b.switch_to_block(rest);
            }
            _ => {
                let next = *frame.next.get_or_insert_with(|| self.b.create_block());
                self.proceed_if(condition, false, next);
            }
        }
    }

    pub fn stop_if(&mut self, stop: Stop, condition: Value, code: TrapCode) {
        if stop == Stop::Trapnz {
            self.b.ins().trapnz(condition, code);
            return;
        }
        let [failed, passed] = [(); 2].map(|()| self.b.create_block());
        let condition = match self.style.wasm {
            Some(_) => {
                let zero = self.int(self.type_of(condition), 0);
                self.b.ins().icmp(IntCC::NotEqual, condition, zero)
            }
            None => condition,
        };
        self.b.ins().brif(condition, failed, &[], passed, &[]);
        self.b.switch_to_block(failed);
        if stop == Stop::ColdCall {
            self.b.set_cold_block(failed);
            // A front end's panic handler is told the index; Wasmtime's is told a constant.
            let reported = match self.frames.last().filter(|_| self.style.wasm.is_none()) {
                Some(frame) => self.get(frame.counter),
                None => self.int(I64, 1),
            };
            let reported = self.resize(reported, I64, false);
            self.call(Callee::Observe, reported);
        }
        self.b.ins().trap(code);
        self.b.switch_to_block(passed);
    }

    fn tangle(&mut self, stmt: &Stmt, enters_first: Value) {
        let [rounds, step] = [self.random.between(1, 3), -1].map(|value| self.int(I32, value));
        let left = self.place(rounds);
        let [first, second, after] = [(); 3].map(|()| self.b.create_block());
        self.branch(enters_first, first, second);
        self.b.switch_to_block(first);
        self.body(&stmt.bodies[0]);
        self.fall_into(second);
        self.body(&stmt.bodies[1]);
        self.advance(&[(left, step)]);
        let more = self.get(left);
        self.branch(more, first, after);
        self.b.switch_to_block(after);
    }

    fn atomic(&mut self, stmt: &Stmt) {
        let (ty, value) = (stmt.args[0].ty, self.expr(&stmt.args[1]));
        let address = self.address(&stmt.args[0]);
        let (flags, pointer) = (address.flags, self.offset(address.pointer, address.offset.into()));
        let seen = match self.random.below(4) {
            0 => self.b.ins().atomic_load(ty, flags, pointer),
            1 => {
                self.b.ins().atomic_store(flags, value, pointer);
                value
            }
            2 => self.b.ins().atomic_cas(flags, pointer, value, value),
            _ => self.b.ins().atomic_rmw(ty, flags, AtomicRmwOp::Add, pointer, value),
        };
        if let Some(var) = self.kernel.vars.iter().position(|var| var.ty == ty) {
            self.advance(&[(self.vars[var], seen)]);
        }
    }
}
