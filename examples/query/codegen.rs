//! A naive front end: one top-tested loop, which reloads each column's address and length and
//! checks the index at every access. looplift is what makes that fast.

use crate::syntax::{Expr, Query};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F64, I8, I64};
use cranelift_codegen::ir::{
    AbiParam, AliasRegionData, Block, FuncRef, Function, InstBuilder, MemFlagsData, Value,
};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{Linkage, Module};
use looplift::{Callee, Facts};

#[repr(C)]
pub struct Column {
    pub values: *mut f64,
    pub len: usize,
}

/// What a compiled query works on.
#[repr(C)]
pub struct Table {
    /// `x`, `y` and the output.
    pub columns: [Column; 3],
    pub sum: f64,
}

/// Runs a query on this many rows. Returns false if an index is out of bounds.
pub type Compiled = unsafe extern "C" fn(*mut Table, usize) -> bool;

struct Emitter<'a> {
    builder: FunctionBuilder<'a>,
    table: Value,
    out_of_bounds: Block,
    exp: FuncRef,
    /// Two alias regions say that writing a value cannot change a column's address or length.
    table_flags: MemFlagsData,
    value_flags: MemFlagsData,
}

impl Emitter<'_> {
    fn checked_address(&mut self, column: usize, row: Value) -> Value {
        let (builder, at) = (&mut self.builder, (column * size_of::<Column>()) as i32);
        let values = builder.ins().load(I64, self.table_flags, self.table, at);
        let len = builder.ins().load(I64, self.table_flags, self.table, at + 8);
        let in_bounds = builder.ins().icmp(IntCC::UnsignedLessThan, row, len);
        let next = builder.create_block();
        builder.ins().brif(in_bounds, next, &[], self.out_of_bounds, &[]);
        builder.switch_to_block(next);
        let offset = builder.ins().imul_imm_s(row, 8);
        builder.ins().iadd(values, offset)
    }

    fn expr(&mut self, expr: &Expr, row: Value) -> Value {
        match expr {
            Expr::Number(number) => self.builder.ins().f64const(*number),
            Expr::Column { index, ahead } => {
                let row = self.builder.ins().iadd_imm_s(row, i64::from(*ahead));
                let address = self.checked_address(*index, row);
                self.builder.ins().load(F64, self.value_flags, address, 0)
            }
            Expr::Exp(operand) => {
                let operand = self.expr(operand, row);
                let call = self.builder.ins().call(self.exp, &[operand]);
                self.builder.inst_results(call)[0]
            }
            Expr::Binary(operator, left, right) => {
                let (left, right) = (self.expr(left, row), self.expr(right, row));
                match operator {
                    '+' => self.builder.ins().fadd(left, right),
                    '-' => self.builder.ins().fsub(left, right),
                    '*' => self.builder.ins().fmul(left, right),
                    _ => self.builder.ins().fdiv(left, right),
                }
            }
        }
    }
}

/// Builds a [`Compiled`] in `func`, and returns what the language knows and CLIF cannot say.
pub fn build(
    query: &Query,
    func: &mut Function,
    module: &mut impl Module,
) -> Result<Facts, Box<dyn std::error::Error>> {
    let mut signature = module.make_signature();
    signature.params.push(AbiParam::new(F64));
    signature.returns.push(AbiParam::new(F64));
    let exp = module.declare_function("exp", Linkage::Import, &signature)?;
    let exp = module.declare_func_in_func(exp, func);
    let [table_flags, value_flags] = [(0, "table"), (1, "values")].map(|(user_id, name)| {
        let region =
            func.dfg.alias_regions.insert(AliasRegionData { user_id, description: name.into() });
        MemFlagsData::trusted().with_alias_region(Some(region))
    });
    func.signature.params = vec![AbiParam::new(I64); 2];
    func.signature.returns = vec![AbiParam::new(I8).uext()];

    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(func, &mut context);
    let [entry, header, body, done, out_of_bounds] = [(); 5].map(|()| builder.create_block());
    builder.set_cold_block(out_of_bounds);
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);
    let (table, rows) = (builder.block_params(entry)[0], builder.block_params(entry)[1]);
    let (counter, total) = (builder.declare_var(I64), builder.declare_var(F64));
    let (first_row, zero) = (builder.ins().iconst(I64, 0), builder.ins().f64const(0.0));
    builder.def_var(counter, first_row);
    builder.def_var(total, zero);
    builder.ins().jump(header, &[]);

    builder.switch_to_block(header);
    let row = builder.use_var(counter);
    let more = builder.ins().icmp(IntCC::UnsignedLessThan, row, rows);
    builder.ins().brif(more, body, &[], done, &[]);

    builder.switch_to_block(body);
    let mut emitter = Emitter { builder, table, out_of_bounds, exp, table_flags, value_flags };
    match query {
        Query::Map(expr) => {
            let value = emitter.expr(expr, row);
            let address = emitter.checked_address(2, row);
            emitter.builder.ins().store(value_flags, value, address, 0);
        }
        Query::Sum(expr) => {
            let (value, so_far) = (emitter.expr(expr, row), emitter.builder.use_var(total));
            let sum = emitter.builder.ins().fadd(so_far, value);
            emitter.builder.def_var(total, sum);
        }
    }
    let mut builder = emitter.builder;
    let next_row = builder.ins().iadd_imm_s(row, 1);
    builder.def_var(counter, next_row);
    builder.ins().jump(header, &[]);

    builder.switch_to_block(done);
    let sum = builder.use_var(total);
    builder.ins().store(table_flags, sum, table, std::mem::offset_of!(Table, sum) as i32);
    let yes = builder.ins().iconst(I8, 1);
    builder.ins().return_(&[yes]);

    builder.switch_to_block(out_of_bounds);
    let no = builder.ins().iconst(I8, 0);
    builder.ins().return_(&[no]);
    builder.seal_all_blocks();
    builder.finalize(module.target_config());

    // `exp` has no effects, and the language leaves the order of a sum open.
    let mut facts = Facts::new();
    facts.callee(exp, Callee::Pure).reassociate_floats();
    Ok(facts)
}
