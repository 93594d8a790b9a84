//! Dependence answers against enumeration, and emitted guards against wide arithmetic.

use super::depend::{Arrays, Distance, Graph, Scope};
use super::emit::{Entry, Setting, emit};
use super::form::kernel::{Assumptions, Clause};
use super::form::nodes::{NodeId, Nodes};
use super::form::tree::{Access, Confine, Leave, Loop, Stmt};
use super::prove::guard::Guard;
use super::prove::{Proof, Trust, require};
use crate::analysis::poly::{Poly, Symbol};
use crate::ir::edges::Edge;
use crate::ir::effects::Effects;
use crate::ir::fold::{arm_taken, evaluate};
use crate::ir::terminator;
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

/// Runs `test` on fresh tables whose symbols 0 to 3 are the skeleton's parameters.
fn each_nest(count: u64, mut test: impl FnMut(&mut Nodes, &Target, &mut Random)) {
    let flags = settings::Flags::new(settings::builder());
    let target = Target::new(&*cranelift_native::builder().unwrap().finish(flags).unwrap());
    for seed in 0..count {
        let mut nodes = Nodes::default();
        (0..4).for_each(|index| _ = nodes.value(Value::from_u32(index), I64, None));
        test(&mut nodes, &target, &mut Random(seed));
    }
}

fn emitted_guard(nodes: &mut Nodes, target: &Target, assumed: &Assumptions) -> Option<Function> {
    let mut func = cranelift_reader::parse_functions(SKELETON).unwrap().remove(0);
    let (prelude, sizes) = Default::default();
    let entry = Entry {
        prelude,
        sizes,
        guard: Guard::new(nodes, assumed)?,
        has_calls: false,
        few_rows: None,
    };
    let body = [Stmt::Exit(nodes.int(I8, 1), Leave::To(Block::from_u32(2)), [][..].into())];
    let (options, facts) = (Options::default(), Facts::new());
    let setting =
        Setting { effects: &Effects::new(&func, &facts), options: &options, target, buffer: None };
    emit(&mut func, setting, nodes, &body, Edge::only(Block::from_u32(0)), &entry, None);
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
    each_nest(1500, |nodes, target, random| {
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
        let required =
            |clause: &Vec<Poly>| require(nodes, clause.clone(), &Clause::new(), Trust::Possible);
        let proof: Proof = clauses.iter().map(required).collect();
        let Some(guard) = proof.and_then(|proof| emitted_guard(nodes, target, &proof)) else {
            return;
        };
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
    Stmt::Loop(Loop {
        counter,
        count,
        nonempty: false,
        body,
        header,
        weight: 1.0,
        trips: 8.0,
        scale: 1.0,
        is_remainder: false,
    })
}

fn admits(distance: Distance, actual: i64) -> bool {
    match distance {
        Distance::Exactly(exact) => actual == exact,
        Distance::Positive => actual > 0,
        Distance::Negative => actual < 0,
        Distance::Any => true,
    }
}

#[test]
fn every_dependence_is_an_edge_that_the_guard_does_not_rule_out() {
    let (mut dependent, mut enumerated) = (0, 0);
    each_nest(3000, |nodes, target, random| {
        // Symbols 0 and 1 are pointers, and 2 and 3 sizes.
        let [n, m] = [2, 3].map(Poly::symbol);
        let counters = [nodes.counter(), nodes.counter()];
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
                faults_commute: false,
                array: 0,
            }
        });
        let stores = accesses.clone().map(|access| Stmt::Store(nodes.zero(access.ty), access));
        let inner = counted(counters[1], counts[1].clone(), stores.into());
        let mut body = [counted(counters[0], counts[0].clone(), vec![inner])];
        let arrays = Arrays::find(nodes, &mut body);
        let reach = random.pick(&[None, None, Some(3)]);
        let graph = Graph::new(nodes, &Scope::new(&arrays), body[0].as_loop().unwrap(), reach);
        let assumed = graph.rule_out(|edge| edge.absent_if.is_some()).unwrap();
        let edges: Vec<_> = graph.edges.iter().filter(|edge| edge.absent_if.is_none()).collect();
        dependent += usize::from(!edges.is_empty());
        let Some(guard) = emitted_guard(nodes, target, &assumed) else { return };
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
                let carried = (1..=reach.unwrap_or(i64::MAX)).contains(&(q[0] - p[0]));
                for (from, to) in [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().filter(|_| carried) {
                    let gap = at(&accesses[to].offset, q) - at(&accesses[from].offset, p);
                    let apart = gap >= accesses[from].bytes() || -gap >= accesses[to].bytes();
                    let listed = edges.iter().any(|edge| {
                        (edge.from, edge.to) == (from, to)
                            && (0..2)
                                .all(|depth| admits(edge.distances[depth].1, q[depth] - p[depth]))
                    });
                    assert!(apart || listed, "{accesses:?} meet at {p:?} and {q:?} for {args:?}");
                }
            }
        }
    });
    assert!(dependent > 300 && enumerated > 5000, "{dependent} dependent, {enumerated} checked");
}

#[test]
fn no_stage_imports_a_later_one() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src/nest");
    let listing = std::fs::read_to_string(root.join("mod.rs")).unwrap();
    let stages: Vec<&str> =
        listing.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    assert!(stages.len() > 10);
    for (index, stage) in stages.iter().enumerate() {
        let files = match std::fs::read_dir(root.join(stage)) {
            Ok(entries) => {
                entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect()
            }
            Err(_) => vec![root.join(stage).with_extension("rs")],
        };
        for file in files {
            let (text, is_top) = (
                std::fs::read_to_string(&file).unwrap(),
                file.ends_with("mod.rs") || file.parent() == Some(&root),
            );
            for later in &stages[index + 1..] {
                let imports = text.contains(&format!("nest::{later}::"))
                    || is_top && text.contains(&format!("super::{later}::"));
                assert!(!imports, "{} imports {later}", file.display());
            }
        }
    }
}
