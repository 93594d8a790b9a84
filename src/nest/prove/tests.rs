//! Dependence answers against enumeration, and emitted guards against wide arithmetic.

use super::depend::Order;
use super::guard::Guard;
use super::needs::{Space, Trust};
use crate::analysis::poly::{Poly, Symbol};
use crate::ir::edges::Edge;
use crate::ir::effects::Effects;
use crate::ir::fold::{arm_taken, evaluate};
use crate::ir::terminator;
use crate::nest::Nest;
use crate::nest::emit::{Entry, emit};
use crate::nest::form::nodes::NodeId;
use crate::nest::form::tree::{Access, Confine, Leave, Loop, Stmt};
use crate::random::Random;
use crate::target::Target;
use crate::{Facts, Options};
use cranelift_codegen::ir::types::{I8, I16, I32, I64};
use cranelift_codegen::ir::{Block, Function, Inst, MemFlagsData, Value};
use cranelift_codegen::settings;
use rustc_hash::FxHashMap;

/// A guard goes in front of `block1`, and leads to `block2` if it passes.
const SKELETON: &str = "function %f(i64, i64, i64, i64) {
    block0(v0: i64, v1: i64, v2: i64, v3: i64):
        jump block1
    block1:
        brif v0, block1, block2
    block2:
        return
    }";

/// Runs `test` on fresh nests whose symbols 0 to 3 are the skeleton's parameters.
fn each_nest(count: u64, mut test: impl FnMut(&mut Nest, &mut Random)) {
    let flags = settings::Flags::new(settings::builder());
    let target = Target::new(&*cranelift_native::builder().unwrap().finish(flags).unwrap());
    let (options, facts) = (Options::default(), Facts::new());
    for seed in 0..count {
        let mut nest = Nest::new(&options, &target, &facts);
        (0..4).for_each(|index| _ = nest.nodes.value(Value::from_u32(index), I64, None));
        test(&mut nest, &mut Random(seed));
    }
}

fn emitted_guard(nest: &mut Nest) -> Option<Function> {
    let mut func = cranelift_reader::parse_functions(SKELETON).unwrap().remove(0);
    let (entry, guard) = (Edge::only(Block::from_u32(0)), Guard::plan(nest)?);
    let entry =
        Entry { entry, guard, threshold: None, poll: None, resumed: None, has_calls: false };
    let body = [Stmt::Exit(nest.nodes.int(I8, 1), Leave::To(Block::from_u32(2)), [][..].into())];
    let effects = Effects::new(&func, nest.facts);
    emit(&mut func, &effects, nest, &body, &entry);
    Some(func)
}

fn passes(guard: &Function, args: [i64; 4]) -> bool {
    let mut values: FxHashMap<Value, u64> =
        (0..).map(Value::from_u32).zip(args.map(|arg| arg as u64)).collect();
    let mut from = Block::from_u32(0);
    while !matches!(from.as_u32(), 1 | 2) {
        let branch = terminator(guard, from);
        for inst in guard.layout.block_insts(from).filter(|&inst| inst != branch) {
            let result = evaluate(guard, inst, |value| values.get(&value).copied());
            values.insert(guard.dfg.first_result(inst), result.expect("a guard never traps"));
        }
        let tested = guard.dfg.inst_args(branch).first();
        let arm = tested.map_or(0, |value| arm_taken(guard, branch, values[value]).unwrap());
        from = Edge { from, arm }.target(guard);
    }
    from.as_u32() == 2
}

/// `None` if even 128 bits are too few.
fn wide_value(poly: &Poly, symbol: impl Fn(Symbol) -> i64) -> Option<i128> {
    poly.terms().iter().try_fold(0i128, |sum, &(monomial, coefficient)| {
        let mut factors = monomial.symbols().map(|at| i128::from(symbol(at)));
        sum.checked_add(factors.try_fold(coefficient.into(), i128::checked_mul)?)
    })
}

/// A number near zero, near a power of two, or anywhere.
fn awkward(random: &mut Random) -> i64 {
    let near = match random.below(4) {
        0 => 0,
        1 => random.next() as i64 >> random.below(64),
        _ => (1i64 << random.below(64)).wrapping_mul(random.pick(&[1, -1])),
    };
    near.wrapping_add(random.below(5) as i64 - 2)
}

#[test]
fn a_guard_that_passes_implies_its_clauses_over_the_true_integers() {
    let mut sides = [0, 0];
    each_nest(1500, |nest, random| {
        let poly = |random: &mut Random| {
            (0..1 + random.below(3)).fold(Poly::constant(awkward(random)), |sum, _| {
                let factors = (0..1 + random.below(2)).map(|_| random.below(4) as Symbol);
                let term = factors.map(Poly::symbol).reduce(|a, b| a.times(&b).unwrap()).unwrap();
                sum.plus_scaled(&term, random.pick(&[1, 1, -1, -1, 4, -8, 1000, -(1 << 33)]))
            })
        };
        let clauses: Vec<Vec<Poly>> = (0..1 + random.below(3))
            .map(|_| (0..1 + random.below(2)).map(|_| poly(random)).collect())
            .collect();
        let unless = Default::default();
        let accepted =
            clauses.iter().all(|clause| nest.require(clause[..].into(), &unless, Trust::Possible));
        let Some(guard) = emitted_guard(nest).filter(|_| accepted) else { return };
        for _ in 0..100 {
            let args = [(); 4].map(|()| awkward(random));
            let passed = passes(&guard, args);
            sides[usize::from(passed)] += 1;
            let holds = |poly| wide_value(poly, |at| args[at as usize]).is_some_and(|v| v >= 0);
            let all_hold = clauses.iter().all(|clause| clause.iter().any(holds));
            assert!(all_hold || !passed, "{clauses:?} at {args:?}\n{guard}");
        }
    });
    assert!(sides.iter().all(|&count| count > 5000), "{sides:?}");
}

fn counted(counter: NodeId, count: Poly, body: Vec<Stmt>) -> Stmt {
    let header = Block::from_u32(1);
    Stmt::Loop(Loop { counter, count, nonempty: false, body, header, weight: 1.0, trips: 8.0 })
}

fn relates(order: Option<Order>, first: i64, second: i64) -> bool {
    match order {
        None => true,
        Some(Order::Same) => first == second,
        Some(Order::Earlier) => second < first,
        Some(Order::Later(most)) => (1..=most.unwrap_or(i64::MAX)).contains(&(second - first)),
    }
}

#[test]
fn accesses_called_independent_never_meet_where_the_guard_passes() {
    let (mut dependent, mut enumerated) = (0, 0);
    each_nest(3000, |nest, random| {
        // Symbols 0 and 1 are pointers, and 2 and 3 sizes.
        let [n, m] = [2, 3].map(Poly::symbol);
        let counters = [nest.nodes.counter(), nest.nodes.counter()];
        let [i, j] = counters.map(|counter| counter.poly());
        let counts = [n.clone(), random.pick(&[&m, &n, &(&i + 1), &(&n - &i)]).clone()];
        let row = random.pick(&[&m, &n, &Poly::constant(100)]).clone();
        let accesses = [0, 1].map(|site| {
            let index = |random: &mut Random| {
                let moving =
                    random.pick(&[&i, &j, &i, &j, &(&i + &j), &-&j, &Poly::default()]).clone();
                &moving + random.pick(&[0, 0, 0, 1, -1, 2])
            };
            let element = &index(random).times(&row).unwrap() + &index(random);
            let start = &Poly::symbol(random.pick(&[0, 0, site])) + random.pick(&[0, 0, 0, 2]);
            Access {
                base: None,
                offset: start.plus_scaled(&element, 4),
                ty: random.pick(&[I32, I32, I32, I16, I64]),
                flags: MemFlagsData::new().with_notrap(),
                inst: Inst::from_u32(0),
                confine: Confine::No,
                in_extent: false,
                slot: None,
                site,
                mixed: false,
            }
        });
        let stores = accesses.clone().map(|access| Stmt::Store(nest.nodes.zero(access.ty), access));
        let inner = counted(counters[1], counts[1].clone(), stores.into());
        let mut body = [counted(counters[0], counts[0].clone(), vec![inner])];
        nest.collect_sites(&mut body, &Space::default());
        let later = [None, Some(3)].map(|most| Some(Order::Later(most)));
        let kinds = [None, Some(Order::Same), Some(Order::Earlier), later[0], later[1]];
        let orders = [random.pick(&kinds), random.pick(&kinds)];
        let relation: Vec<_> =
            counters.iter().zip(orders).filter_map(|(&at, order)| Some((at, order?))).collect();
        if !nest.independent(0, 1, &relation) {
            return dependent += 1;
        }
        let Some(guard) = emitted_guard(nest) else { return };
        for _ in 0..20 {
            let [n, m] = [(); 2].map(|()| 1 + random.below(5) as i64);
            let args = [4096, 4096 + random.below(240) as i64 - 120, n, m];
            if !passes(&guard, args) {
                continue;
            }
            enumerated += 1;
            let at = |poly: &Poly, [i, j]: [i64; 2]| {
                let value = |symbol: Symbol| [&args[..], &[i, j]].concat()[symbol as usize];
                wide_value(poly, value).unwrap() as i64
            };
            let points: Vec<[i64; 2]> =
                (0..n).flat_map(|i| (0..at(&counts[1], [i, 0])).map(move |j| [i, j])).collect();
            for (&p, &q) in points.iter().flat_map(|p| points.iter().map(move |q| (p, q))) {
                if (0..2).all(|depth| relates(orders[depth], p[depth], q[depth])) {
                    let gap = at(&accesses[1].offset, q) - at(&accesses[0].offset, p);
                    let apart = gap >= accesses[0].bytes() || -gap >= accesses[1].bytes();
                    assert!(apart, "{accesses:?} {orders:?} meet at {p:?} and {q:?} for {args:?}");
                }
            }
        }
    });
    assert!(dependent > 300 && enumerated > 5000, "{dependent} dependent, {enumerated} checked");
}
