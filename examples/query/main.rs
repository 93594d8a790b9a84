//! A JIT for queries over two columns, timed with and without looplift.
//!
//! ```text
//! cargo run --release --example query
//! cargo run --release --example query -- 'sum (x - y) * (x - y)'
//! ```

mod codegen;
mod syntax;

use codegen::{Column, Compiled, Table};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::Module;
use looplift::Optimizer;
use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use syntax::Query;

const QUERIES: [&str; 5] = [
    "map 2 * x + y",
    "map (x + x[1] + x[2]) * 0.25",
    "map x * exp(0.05 * 10)",
    "sum x * y",
    "map x[100] - x",
];
const ROWS: usize = 1024;
/// The input columns have a few more rows than a query visits, so that it can look ahead.
const SPARE_ROWS: usize = 8;
const ROUNDS: usize = 2000;

extern "C" fn exp(x: f64) -> f64 {
    x.exp()
}

fn compile(
    query: &Query,
    module: &mut JITModule,
    optimizer: Option<&mut Optimizer>,
) -> Result<Compiled, Box<dyn Error>> {
    let mut context = module.make_context();
    let facts = codegen::build(query, &mut context.func, module)?;

    // This is the whole integration: one call between building a function and compiling it.
    if let Some(optimizer) = optimizer {
        let report = optimizer.run_with(&mut context.func, &facts);
        for remark in report.remarks().iter().filter(|remark| remark.applied()) {
            println!("    {remark}");
        }
    }

    let id = module.declare_anonymous_function(&context.func.signature)?;
    module.define_function(id, &mut context)?;
    module.finalize_definitions()?;
    // SAFETY: `codegen::build` gave the function this signature, and the module outlives its uses.
    Ok(unsafe { std::mem::transmute::<*const u8, Compiled>(module.get_finalized_function(id)) })
}

/// What one run did: whether it stayed in bounds, its sum, and the bits of its output.
type Answer = (bool, f64, Vec<u64>);

fn execute(code: Compiled, columns: &mut [Vec<f64>; 3]) -> (Duration, Answer) {
    columns[2].fill(0.0);
    let raw =
        columns.each_mut().map(|values| Column { values: values.as_mut_ptr(), len: values.len() });
    let mut table = Table { columns: raw, sum: 0.0 };
    let start = Instant::now();
    // SAFETY: the code checks every index against these lengths.
    let in_bounds = unsafe { code(&mut table, ROWS) };
    (
        start.elapsed(),
        (in_bounds, table.sum, columns[2].iter().map(|value| value.to_bits()).collect()),
    )
}

fn run(queries: &[String]) -> Result<(), Box<dyn Error>> {
    let mut builder = JITBuilder::with_flags(
        &[("opt_level", "speed")],
        cranelift_module::default_libcall_names(),
    )?;
    builder.symbol("exp", exp as *const u8);
    let mut module = JITModule::new(builder);
    let mut optimizer = Optimizer::new(module.isa());
    let column =
        |step: usize| (0..ROWS + SPARE_ROWS).map(|row| (1 + row * step % 101) as f64).collect();
    let mut columns = [column(37), column(59), vec![0.0; ROWS]];

    for text in queries {
        let query = syntax::parse(text).map_err(|error| format!("`{text}`: {error}"))?;
        println!("{text}");
        let versions = [
            compile(&query, &mut module, None)?,
            compile(&query, &mut module, Some(&mut optimizer))?,
        ];
        let [old, new] = versions.map(|code| execute(code, &mut columns).1);
        // Only a sum may differ, by the rounding that `reassociate_floats` permits.
        if old.0 != new.0 || old.2 != new.2 || (old.1 - new.1).abs() > 1e-9 * old.1.abs().max(1.0) {
            return Err(format!("`{text}`: the two versions disagree").into());
        }
        if !new.0 {
            println!("    => both stop with an index out of bounds, after writing the same rows");
            continue;
        }
        let mut best = [Duration::MAX; 2];
        for _ in 0..ROUNDS {
            for (best, code) in best.iter_mut().zip(versions) {
                *best = execute(code, &mut columns).0.min(*best);
            }
        }
        let [stock, optimized] = best;
        let speedup = stock.div_duration_f64(optimized);
        println!("    => {stock:.2?} without looplift, {optimized:.2?} with it: {speedup:.2}x");
    }
    Ok(())
}

fn main() -> ExitCode {
    let mut queries: Vec<String> = std::env::args().skip(1).collect();
    if queries.is_empty() {
        queries.extend(QUERIES.map(String::from));
    }
    match run(&queries) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

#[test]
fn both_versions_agree_on_every_bundled_query() {
    run(&QUERIES.map(String::from)).unwrap();
}
