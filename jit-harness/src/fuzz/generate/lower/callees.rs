//! Calls, and the facts about their callees.
//!
//! Nearly all callees are the harness's or the C library's, so that they cost no compile time.

use super::super::ast::{Callee, Stmt};
use super::super::calls::{CELL_BYTES, Param};
use super::super::style::control;
use super::Lower;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    AbiParam, BlockArg, ExceptionTableData, ExceptionTableItem, ExtFuncData, ExternalName, FuncRef,
    InstBuilder, Signature, Value,
};
use cranelift_codegen::isa::CallConv;

const PARTIAL: &str = "
function %partial(i64) -> i64 system_v {
block0(v0: i64):
    v1 = iconst.i64 7
    v2 = band v0, v1
    trapz v2, user7
    return v2
}
";

/// Its flags are true for one call, although its caller writes the cell between calls.
const PEEK: &str = "
function %peek(i64) -> i64 system_v {
block0(v0: i64):
    v1 = load.i64 notrap readonly can_move v0
    return v1
}
";

/// A callee in one role. Its parameters and its result, if it has one, are `i64`s.
pub struct Import {
    /// Tells apart two uses of one symbol, which may have different facts.
    pub role: &'static str,
    pub symbol: &'static str,
    /// With `{}` for the callee.
    pub facts: &'static [&'static str],
}

impl Lower<'_> {
    fn import(&mut self, import: &Import, params: usize) -> FuncRef {
        if let Some(known) = self.callees.iter().find(|callee| callee.0 == import.role) {
            return known.1;
        }
        let mut signature = Signature::new(CallConv::SystemV);
        signature.params = vec![AbiParam::new(I64); params];
        signature.returns.extend((import.symbol != "observe_memory").then(|| AbiParam::new(I64)));
        let signature = self.b.import_signature(signature);
        let name = ExternalName::testcase(import.symbol);
        let data = ExtFuncData { name, signature, colocated: false, patchable: false };
        let callee = self.b.import_function(data);
        self.callees.push((import.role, callee));
        if self.random.percent(90) {
            import.facts.iter().for_each(|fact| self.fact(fact.replace("{}", &callee.to_string())));
        }
        let bodies = [("partial", PARTIAL), ("peek", PEEK)];
        if let Some(&(_, body)) = bodies.iter().find(|body| body.0 == import.symbol) {
            let inlines = self.helpers.is_empty() && self.random.percent(50);
            self.directives.extend(inlines.then(|| "callees: inline".to_owned()));
            self.helpers += body;
        }
        callee
    }

    /// The callee's result, or else its last argument.
    pub fn call_import(&mut self, import: &Import, args: &[Value]) -> Value {
        let callee = self.import(import, args.len());
        let call = self.b.ins().call(callee, args);
        self.b.inst_results(call).first().copied().unwrap_or(args[args.len() - 1])
    }

    pub fn call(&mut self, callee: Callee, argument: Value) -> Value {
        let plain = |symbol, facts| Import { role: symbol, symbol, facts };
        let cell = self.param(Param::Cell);
        let bytes = self.int(I64, if callee == Callee::Resize { 1 } else { CELL_BYTES });
        match callee {
            Callee::Observe => self.call_import(&plain("observe", &[]), &[argument]),
            Callee::Inspect => self.call_import(&plain("observe_memory", &[]), &[cell, bytes]),
            Callee::Pure => self.call_import(&plain("pure_hash", &["pure {}"]), &[argument]),
            Callee::Partial => {
                self.call_import(&plain("partial", &["pure {}", "may-not-return {}"]), &[argument])
            }
            Callee::Read if self.random.percent(50) => {
                self.call_import(&plain("peek", &["read-only {}"]), &[cell])
            }
            Callee::Read => self.call_import(&plain("strnlen", &["read-only {}"]), &[cell, bytes]),
            Callee::Write => {
                self.call_import(
                    &plain("memset", &["writes-through {} 0"]),
                    &[cell, argument, bytes],
                );
                argument
            }
            Callee::Resize => {
                // Replacing its second byte leaves the bound above 4,000 and below the old one.
                let field =
                    self.offset(self.param(Param::Context), (control::HEAP_BOUND + 1).into());
                let byte = self.int(I64, 0x10);
                let resize = Import { role: "resize", symbol: "memset", facts: &[] };
                self.call_import(&resize, &[field, byte, bytes]);
                argument
            }
        }
    }

    /// Calls a function that throws if `throws` is not zero, and then runs `handler`.
    pub fn try_call(&mut self, throws: Value, handler: &[Stmt]) {
        let callee = self.import(&Import { role: "throw", symbol: "throw_if", facts: &[] }, 1);
        let payload = self.resize(throws, I64, false);
        let [normal, caught, join] = [(); 3].map(|()| self.b.create_block());
        self.b.append_block_param(normal, I64);
        self.b.append_block_param(caught, I64);
        let dfg = &mut self.b.func.dfg;
        let returned = dfg.block_call(normal, &[BlockArg::TryCallRet(0)]);
        let item = ExceptionTableItem::Default(dfg.block_call(caught, &[BlockArg::TryCallExn(0)]));
        let table = ExceptionTableData::new(dfg.ext_funcs[callee].signature, returned, [item]);
        let table = dfg.exception_tables.push(table);
        self.b.ins().try_call(callee, &[payload], table);
        self.b.switch_to_block(caught);
        self.body(handler);
        self.b.ins().jump(join, &[]);
        self.b.switch_to_block(normal);
        self.fall_into(join);
    }
}
