//! Prints looplift's time and peak allocation on functions of one size and of ten times that,
//! then what whole compilations of the costliest shapes take beside stock Cranelift's.
//!
//! ```text
//! cargo run --release --example scaling
//! ```

use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::TargetIsa;
use looplift::{Facts, Optimizer};
use looplift_cli::scaling::{COSTLY, PRODUCT, SHAPES};
use looplift_cli::{Target, jit};
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

/// Each figure is the least of this many runs.
const RUNS: usize = 3;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() -> anyhow::Result<()> {
    let isa = Target::host()?.speed;
    growth(&*isa);
    println!(
        "\n{:<34}{:>8}{:>10}{:>8}{:>8}{:>8}",
        "shape", "size", "stock ms", "time", "memory", "code"
    );
    for shape in COSTLY {
        for size in [shape.largest / 10, shape.largest] {
            against_stock(shape.name, size, &shape.build(size), 1, &*isa)?;
        }
    }
    for count in [PRODUCT.largest / 10, PRODUCT.largest] {
        against_stock(PRODUCT.name, count, &PRODUCT.build(1), count, &*isa)?;
    }
    Ok(())
}

/// Compiles a module of `count` copies of `input` both ways, and prints the ratios.
fn against_stock(
    name: &str,
    size: usize,
    input: &Function,
    count: usize,
    isa: &dyn TargetIsa,
) -> anyhow::Result<()> {
    let mut facts = Facts::new();
    facts.module_share(1, count as u64);
    let cost = |optimize: bool| {
        let (before, start) = (LIVE.load(Relaxed), Instant::now());
        PEAK.store(before, Relaxed);
        let (mut optimizer, mut module) = (Optimizer::new(isa), Vec::new());
        for _ in 0..count {
            let mut func = input.clone();
            if optimize {
                optimizer.run_with(&mut func, &facts);
            }
            module.extend_from_slice(jit::compile(func, isa, false)?.code_buffer());
        }
        let ms = start.elapsed().as_secs_f64() * 1e3;
        anyhow::Ok([ms, (PEAK.load(Relaxed) - before) as f64, module.len() as f64])
    };
    let (stock, ours) = (cost(false)?, cost(true)?);
    let ratios: String = (0..3).map(|at| format!("{:>7.1}x", ours[at] / stock[at])).collect();
    println!("{name:<34}{size:>8}{:>10.0}{ratios}", stock[0]);
    Ok(())
}

fn growth(isa: &dyn TargetIsa) {
    println!(
        "{:<28}{:>8}{:>10}{:>11}{:>10}{:>8}{:>8}",
        "shape", "size", "ms", "peak KiB", "rewrites", "time", "memory"
    );
    for shape in SHAPES {
        let mut smaller: Option<(f64, f64)> = None;
        for size in [shape.largest / 10, shape.largest] {
            let input = shape.build(size);
            let (mut ms, mut kib, mut rewrites) = (f64::INFINITY, 0.0, 0);
            for _ in 0..RUNS {
                let (mut func, before) = (input.clone(), LIVE.load(Relaxed));
                PEAK.store(before, Relaxed);
                let start = Instant::now();
                rewrites = Optimizer::new(isa).run(&mut func).rewrites();
                ms = ms.min(start.elapsed().as_secs_f64() * 1e3);
                kib = (PEAK.load(Relaxed) - before) as f64 / 1024.0;
            }
            let growth = smaller
                .replace((ms, kib))
                .map(|old| format!("{:>7.1}x{:>7.1}x", ms / old.0, kib / old.1));
            println!(
                "{:<28}{size:>8}{ms:>10.2}{kib:>11.0}{rewrites:>10}{}",
                shape.name,
                growth.unwrap_or_default()
            );
        }
    }
}
