//! Times the test kernels with and without looplift, in each style of memory.

use looplift_wasmer_tests::{Pair, kernels_in};
use std::time::{Duration, Instant};
use wasmer::sys::vm::MemoryStyle;

const KERNELS: [(&str, u32); 4] =
    [("scale", 50_000), ("sum", 50_000), ("saxpy", 50_000), ("square", 100)];
const ROUNDS: usize = 300;

fn main() {
    for style in [MemoryStyle::Static, MemoryStyle::Dynamic { offset_guard_size: 1 << 16 }] {
        let mut pair = Pair::new(&kernels_in("(memory $a 8)"), style, "", |_| ());
        println!("{style:?}");
        for (name, n) in KERNELS {
            // Subnormal floats would be slow on both sides, so `saxpy` gets zeros.
            let zeros = vec![0; if name == "saxpy" { 8 << 16 } else { 0 }];
            let args = [0, 262_400, n];
            let mut best = [Duration::MAX; 2];
            for _ in 0..ROUNDS {
                for (best, machine) in best.iter_mut().zip([&mut pair.stock, &mut pair.lifted]) {
                    let memory = machine.instance.exports.get_memory("a").unwrap();
                    memory.view(&machine.store).write(0, &zeros).unwrap();
                    let start = Instant::now();
                    machine.call(name, &args).unwrap();
                    *best = start.elapsed().min(*best);
                }
            }
            pair.call(name, &args).unwrap();
            println!("  {name:8}{:5.2}x", best[0].div_duration_f64(best[1]));
        }
    }
}
