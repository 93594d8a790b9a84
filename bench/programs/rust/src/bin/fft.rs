//! Transforms signals of three lengths forward and back with RustFFT.
#![no_main]

use rustfft::{FftPlanner, num_complex::Complex32};

#[unsafe(no_mangle)]
extern "C" fn _start() {
    let (mut below, mut planner) = (workload::random(), FftPlanner::new());
    let mut signal: Vec<_> = (0..4096).map(|_| Complex32::from(below(256) as f32)).collect();
    workload::measure(|| {
        for length in [4096, 1000, 1536] {
            let plans = [planner.plan_fft_forward(length), planner.plan_fft_inverse(length)];
            for _ in 0..2000 {
                plans.iter().for_each(|plan| plan.process(&mut signal[..length]));
                signal[..length].iter_mut().for_each(|sample| *sample /= length as f32);
            }
        }
        signal.iter().flat_map(|sample| sample.re.to_le_bytes()).collect()
    });
}
