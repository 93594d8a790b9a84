//! Prints looplift's time and peak allocation on functions of one size and of ten times that.
//!
//! ```text
//! cargo run --release --example scaling
//! ```

use looplift::Optimizer;
use looplift_cli::Target;
use looplift_cli::scaling::SHAPES;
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
                rewrites = Optimizer::new(&*isa).run(&mut func).rewrites();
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
    Ok(())
}
