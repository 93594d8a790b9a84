//! Optimizes a function ahead of time and writes an object file for this machine.
//!
//! ```text
//! cargo run --release --example object -- saxpy.o
//! cc main.c saxpy.o    # void saxpy(float *y, const float *x, float a, size_t n);
//! ```

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, I64};
use cranelift_codegen::ir::{AbiParam, Function, InstBuilder, MemFlagsData};
use cranelift_codegen::isa::TargetFrontendConfig;
use cranelift_codegen::settings::{self, Configurable, Flags};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_module::{Linkage, Module};
use cranelift_object::{ObjectBuilder, ObjectModule};
use looplift::{Facts, Optimizer};
use std::error::Error;

/// `for i in 0..n { y[i] += a * x[i] }`
fn build_saxpy(func: &mut Function, config: TargetFrontendConfig) {
    func.signature.params = [I64, I64, F32, I64].map(AbiParam::new).to_vec();
    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(func, &mut context);
    let [entry, header, body, exit] = [(); 4].map(|()| builder.create_block());
    builder.append_block_params_for_function_params(entry);
    let [y, x, a, n] = [0, 1, 2, 3].map(|index| builder.block_params(entry)[index]);
    let i = builder.append_block_param(header, I64);

    builder.switch_to_block(entry);
    let zero = builder.ins().iconst(I64, 0);
    builder.ins().jump(header, &[zero.into()]);

    builder.switch_to_block(header);
    let more = builder.ins().icmp(IntCC::UnsignedLessThan, i, n);
    builder.ins().brif(more, body, &[], exit, &[]);

    builder.switch_to_block(body);
    let offset = builder.ins().imul_imm_s(i, 4);
    let addresses = [y, x].map(|array| builder.ins().iadd(array, offset));
    let [old, factor] = addresses.map(|at| builder.ins().load(F32, MemFlagsData::new(), at, 0));
    let product = builder.ins().fmul(a, factor);
    let new = builder.ins().fadd(old, product);
    builder.ins().store(MemFlagsData::new(), new, addresses[0], 0);
    let next = builder.ins().iadd_imm_s(i, 1);
    builder.ins().jump(header, &[next.into()]);

    builder.switch_to_block(exit);
    builder.ins().return_(&[]);
    builder.seal_all_blocks();
    builder.finalize(config);
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: object OUT.o")?;
    let mut flags = settings::builder();
    flags.set("opt_level", "speed")?;
    flags.enable("is_pic")?;
    let isa = cranelift_native::builder()?.finish(Flags::new(flags))?;
    let mut optimizer = Optimizer::new(&*isa);
    let mut module = ObjectModule::new(ObjectBuilder::new(
        isa,
        "saxpy",
        cranelift_module::default_libcall_names(),
    )?);
    let mut context = module.make_context();
    build_saxpy(&mut context.func, module.target_config());

    // As in C, a fault ends the program, so nothing sees the order of the accesses before it.
    let report = optimizer.run_with(&mut context.func, Facts::new().faults_are_fatal());
    for remark in report.remarks() {
        println!("{}: {remark}", if remark.applied() { "applied" } else { "missed" });
    }

    let id = module.declare_function("saxpy", Linkage::Export, &context.func.signature)?;
    module.define_function(id, &mut context)?;
    std::fs::write(&path, module.finish().emit()?)?;
    println!("wrote {}", path.display());
    Ok(())
}
