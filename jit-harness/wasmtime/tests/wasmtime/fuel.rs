//! Fuel left, and the point where it runs out, equal stock's exactly.

use crate::machine::*;
use looplift_wasmtime_host::Mode;
use std::task::{Context, Waker};
use wasmtime::{Trap, Val};

const PLENTY: u64 = 1 << 40;

fn pairs() -> impl Iterator<Item = Pair> {
    let metered = Mode { fuel: Some(PLENTY), ..Mode::default() };
    variants(metered).map(|(mode, set)| Pair::new(mode, set, &kernels(ONE_PAGE)))
}

/// The call's ending, and the fuel left.
fn call(pair: &mut Pair, name: &str, args: [i64; 3], fuel: u64) -> (Result<i64, Trap>, u64) {
    pair.compare((name, args, fuel), |machine| {
        machine.store.set_fuel(fuel).unwrap();
        (machine.call(name, &args), machine.store.get_fuel().unwrap())
    })
}

#[test]
fn fuel_runs_out_at_the_same_iteration() {
    for mut pair in pairs() {
        for name in pair.stock.functions() {
            for n in [1, 6, 35] {
                let args = [1000, 8016, n];
                let (ending, left) = call(&mut pair, &name, args, PLENTY);
                assert!(ending.is_ok(), "{name}: {ending:?}");
                // Every amount near none and near enough, where a charge made ahead could be off
                // by one, and a sample between.
                let needed = PLENTY - left;
                let between = (0..needed).step_by(needed as usize / 30 + 1);
                let near_enough = needed.saturating_sub(50)..needed + 50;
                for fuel in (0..30).chain(between).chain(near_enough) {
                    let (ending, _) = call(&mut pair, &name, args, fuel);
                    assert!(fuel <= needed || ending.is_ok());
                    assert!(fuel > 0 || ending == Err(Trap::OutOfFuel));
                }
            }
        }
    }
}

#[test]
fn the_earlier_of_a_fault_and_exhaustion_wins() {
    for mut pair in pairs() {
        for name in ["scale-add", "accumulate", "column-sums"] {
            let args = [1000, PAGE - 80, 64];
            let ending = |fuel| call(&mut pair, name, args, fuel).0;
            let endings: Vec<_> = (0..1500).step_by(11).chain([PLENTY]).map(ending).collect();
            assert_eq!(endings.first(), Some(&Err(Trap::OutOfFuel)));
            assert_eq!(endings.last(), Some(&Err(Trap::MemoryOutOfBounds)));
        }
    }
}

/// With a yield interval, running out is not the end: the loop resumes with more.
#[test]
fn a_refuelled_loop_yields_as_often() {
    for mut pair in pairs() {
        for name in ["scale-add", "sum", "column-sums", "triangle"] {
            for interval in [50, 700, 5000] {
                let (yields, ..) = pair.compare((name, interval), |machine| {
                    machine.store.set_fuel(PLENTY).unwrap();
                    machine.store.fuel_async_yield_interval(Some(interval)).unwrap();
                    let (func, args) = machine.prepare(name, &[1000, 8000, 100]);
                    let mut result = [Val::I64(0)];
                    let yields =
                        count_yields(func.call_async(&mut machine.store, &args, &mut result));
                    (yields, result[0].unwrap_i64(), machine.store.get_fuel().unwrap())
                });
                assert!(yields > 0 || interval == 5000);
            }
        }
    }
}

fn count_yields(call: impl Future<Output = wasmtime::Result<()>>) -> usize {
    let mut call = std::pin::pin!(call);
    let mut context = Context::from_waker(Waker::noop());
    (0..).take_while(|_| call.as_mut().poll(&mut context).map(Result::unwrap).is_pending()).count()
}
