//! Templates of one loop, or of a few side by side.

use super::ast::*;
use super::draft::Draft;
use cranelift_codegen::ir::Opcode::*;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8, I16, I32, I64};

pub type Template = fn(&Draft) -> Vec<Stmt>;

/// Each template with its weight and its name.
pub const TEMPLATES: &[(usize, (&str, Template))] = &[
    (10, ("map", map)),
    (4, ("narrow", narrow)),
    (6, ("carried", carried)),
    (9, ("reduction", reduction)),
    (3, ("recurrence", recurrence)),
    (4, ("winner", winner)),
    (2, ("prefix-sum", prefix_sum)),
    (2, ("window", window)),
    (2, ("strided", strided)),
    (3, ("guarded", guarded)),
    (5, ("conditional", conditional)),
    (4, ("interleaved", interleaved)),
    (4, ("search", search)),
    (3, ("fill-or-copy", fill_or_copy)),
    (6, ("invariants", invariants)),
    (4, ("order", order)),
    (6, ("closed-form", closed_form)),
    (3, ("short", short)),
    (2, ("first-iteration", first_iteration)),
    (3, ("checks", checks)),
    (4, ("siblings", siblings)),
    (8, ("soup", soup)),
];

fn map(d: &Draft) -> Vec<Stmt> {
    let statement = |_| {
        let place = d.streamed();
        d.assign(&place, d.value(d.promoted(place.ty), d.random.pick(&[1, 1, 2, 2, 3])))
    };
    vec![d.walk(|_| (0..d.random.pick(&[1, 1, 1, 2])).map(statement).collect())]
}

fn narrow(d: &Draft) -> Vec<Stmt> {
    let ty = d.random.pick(&[I8, I16]);
    let [a, b] = [(); 2].map(|()| d.array_of(ty));
    vec![d.walk(|i| {
        let value = d.widened(d.item(a, i), d.item(b, i));
        if d.random.percent(35) {
            let sum = d.variable(d.invariant(d.random.pick(&[I32, I32, I64])));
            return vec![d.assign(&sum, sum.clone().plus(d.cast(value, sum.ty)))];
        }
        vec![d.assign(&d.item(d.array_of(d.random.pick(&[ty, ty, ty, I16, I32])), i), value)]
    })]
}

/// Dependences at small distances, in each direction and each textual order.
fn carried(d: &Draft) -> Vec<Stmt> {
    let (a, b) = (d.array(), d.array());
    vec![d.walk(|i| {
        let near = |array| match d.random.below(8) {
            0 => d.item(array, i + d.size(SHIFT)),
            1 => d.item(array, i + d.random.pick(&[-17, -16, -8, -7, 7, 8, 15, 16])),
            2..5 => d.item(array, i + d.random.between(-4, 4)),
            _ => d.item(array, i),
        };
        let mut body = vec![d.assign(&near(a), d.combine(near(a), near(d.random.pick(&[a, b]))))];
        if d.random.percent(40) {
            body.push(d.assign(&near(b), d.combine(near(a), d.invariant(d.lane))));
            d.random.shuffle(&mut body);
        }
        if d.random.percent(20) {
            let joined = [(); 2].map(|()| d.temporary(d.promoted(d.lane)));
            let set = |var: &Expr| d.assign(var, d.cast(near(a), var.ty));
            let arm = || joined.iter().map(set).collect();
            body.push(Stmt::new(Kind::If, [d.invariant_condition()]).around(arm()).around(arm()));
            body.extend(joined.iter().map(|var| d.assign(&d.item(d.array(), i), var.clone())));
            body.rotate_left(1);
        }
        body
    })]
}

fn reduction(d: &Draft) -> Vec<Stmt> {
    let random = d.random;
    let widens = d.lane.is_int() && random.percent(35);
    let ty = if widens { random.pick(&[I32, I64]) } else { d.promoted(d.lane) };
    let statement = |_| {
        let (sum, term) = (d.variable(d.invariant(ty)), d.value(ty, random.below(3)));
        let next = match random.below(10) {
            0..4 => sum.clone().plus(term),
            4 => d.idiom(sum.clone(), term),
            5 => d.combine(term, sum.clone()),
            6 => sum.clone().plus(d.condition().select(term, Expr::constant(ty, 0))),
            _ => d.combine(sum.clone(), term),
        };
        match random.below(8) {
            0 => d.assign(&sum, d.condition().select(next, sum.clone())),
            1 => when(d.condition(), d.assign(&sum, next)),
            _ => d.assign(&sum, next),
        }
    };
    vec![d.walk(|_| (0..random.pick(&[1, 1, 1, 2])).map(statement).collect())]
}

/// A float sum that may be reassociated. It must be the whole kernel.
pub fn exact_sum(d: &Draft) -> Vec<Stmt> {
    d.kernel.borrow_mut().exact_sums = true;
    let sum = d.variable(Expr::constant(d.lane, d.random.between(0, 4)));
    vec![d.each(0, |i| {
        let element = || d.at(d.array_of(d.lane), i);
        let term = if d.random.percent(50) { element().times(element()) } else { element() };
        vec![d.assign(&sum, sum.clone().binary(d.random.pick(&[Fadd, Fadd, Fsub]), term))]
    })]
}

/// Values from the previous iteration, and values from the last one.
fn recurrence(d: &Draft) -> Vec<Stmt> {
    let [previous, current] = [(); 2].map(|()| d.temporary(d.promoted(d.lane)));
    let previous =
        if d.random.percent(50) { d.variable(d.invariant(previous.ty)) } else { previous };
    vec![d.walk(|i| {
        let mut body = vec![
            d.assign(&current, d.value(current.ty, d.random.below(2))),
            d.assign(&d.item(d.array(), i), d.combine(current.clone(), previous.clone())),
            d.assign(&previous, current.clone()),
        ];
        match d.random.below(6) {
            0 => d.random.shuffle(&mut body),
            1 => body[2] = d.assign(&d.variable(d.constant(current.ty)), current.clone()),
            2 => body = vec![when(d.condition(), d.assign(&d.some_variable(), d.data(i)))],
            _ => {}
        }
        body
    })]
}

/// A best element with its place and more, or the last that matches.
fn winner(d: &Draft) -> Vec<Stmt> {
    let (random, array) = (d.random, d.array());
    let ty = d.promoted(d.at(array, 0).ty);
    let (best, place) =
        (d.variable(d.invariant(ty)), d.variable(Expr::constant(d.style.index, -1)));
    vec![d.walk(|i| {
        let (key, cc) = (d.cast(d.item(array, i), ty), random.pick(IntCC::all()));
        let wins = match random.below(6) {
            0 => key.clone().compare(cc, d.invariant(ty)),
            1 | 2 => best.clone().compare(cc, key.clone()),
            _ => key.clone().compare(cc, best.clone()),
        };
        let kept = if random.percent(90) { key } else { d.value(ty, 0) };
        let mut updates = vec![(place.clone(), d.data(i)), (best.clone(), kept)];
        if random.percent(25) {
            updates.insert(0, (d.variable(d.invariant(ty)), d.value(ty, 1)));
        }
        let mut body = if random.percent(50) {
            let sets = updates.into_iter().map(|(var, new)| d.assign(&var, new)).collect();
            vec![Stmt::new(Kind::If, [wins]).around(sets).around(vec![])]
        } else {
            let choose = |(var, new): (Expr, Expr)| {
                let wins = if random.percent(92) { wins.clone() } else { d.condition() };
                d.assign(&var, wins.select(d.cast(new, var.ty), var.clone()))
            };
            updates.into_iter().map(choose).collect()
        };
        body.extend(random.percent(15).then(|| d.plain_statement()));
        if random.percent(30) {
            let sum = d.variable(d.invariant(d.promoted(d.int_type())));
            let add = d.assign(&sum, sum.clone().plus(d.value(sum.ty, 0)));
            body.push(if random.percent(50) { when(d.invariant_condition(), add) } else { add });
        }
        body
    })]
}

/// A running sum that is stored before or after its update.
fn prefix_sum(d: &Draft) -> Vec<Stmt> {
    let sum = d.variable(d.invariant(d.promoted(d.int_type())));
    vec![d.walk(|i| {
        let add = d.assign(&sum, sum.clone().plus(d.value(sum.ty, d.random.below(2))));
        let mut body = vec![add, d.assign(&d.item(d.some_array(), i), sum.clone())];
        d.random.shuffle(&mut body);
        body
    })]
}

/// The last few elements, kept in variables.
fn window(d: &Draft) -> Vec<Stmt> {
    let ty = d.promoted(d.lane);
    let last: Vec<Expr> =
        (0..d.random.between(2, 4)).map(|_| d.variable(d.invariant(ty))).collect();
    vec![d.walk(|i| {
        let all = last.iter().cloned().reduce(|a, b| d.combine(a, b)).expect("there are some");
        let mut body: Vec<Stmt> =
            last.windows(2).map(|pair| d.assign(&pair[0], pair[1].clone())).collect();
        body.push(d.assign(&last[last.len() - 1], d.value(ty, d.random.below(2))));
        body.insert(d.random.below(body.len() + 1), d.assign(&d.item(d.some_array(), i), all));
        if d.random.percent(15) {
            d.random.shuffle(&mut body);
        }
        body
    })]
}

/// Strides that are known only at run time.
fn strided(d: &Draft) -> Vec<Stmt> {
    vec![d.each(0, |i| {
        let element = || {
            let stride = d.random.pick(&[d.size(STRIDE), d.size(STRIDE), d.size(SHIFT), 1.into()]);
            d.item(d.some_array(), &(i + d.random.pick(&[0, 0, 0, 1, -1])) * stride)
        };
        let place = element();
        vec![d.assign(&place, d.combine(element(), element()))]
    })]
}

/// Loads that only some iterations make.
fn guarded(d: &Draft) -> Vec<Stmt> {
    vec![d.walk(|i| {
        let place = if d.random.percent(50) { d.some_variable() } else { d.item(d.array(), i) };
        let term = d.cast(d.item(d.array(), d.index()), d.promoted(place.ty));
        vec![when(d.condition(), d.assign(&place, d.cast(place.clone(), term.ty).plus(term)))]
    })]
}

pub fn when(condition: Expr, then: Stmt) -> Stmt {
    Stmt::new(Kind::If, [condition]).around(vec![then]).around(vec![])
}

fn conditional(d: &Draft) -> Vec<Stmt> {
    vec![d.walk(|i| {
        let place = d.item(d.array(), i);
        let ty = d.promoted(place.ty);
        let set = |place: &Expr| d.assign(place, d.value(ty, d.random.below(2)));
        let diamond = |place| {
            Stmt::new(Kind::If, [d.condition()]).around(vec![set(place)]).around(vec![set(place)])
        };
        match d.random.below(6) {
            0 => vec![when(d.condition(), set(&place))],
            1 => {
                vec![when(place.clone().compare(IntCC::Equal, d.invariant(place.ty)), set(&place))]
            }
            2 => vec![diamond(&place)],
            3 => vec![set(&place), when(d.condition(), set(&place))],
            _ => {
                let merged = d.temporary(ty);
                vec![diamond(&merged), d.assign(&place, merged.clone())]
            }
        }
    })]
}

fn interleaved(d: &Draft) -> Vec<Stmt> {
    let (random, fields) = (d.random, d.random.between(2, 4));
    let (from, to) = (d.array(), d.some_array());
    let stride = if random.percent(25) { d.size(1) } else { fields.into() };
    vec![d.walk(|i| {
        let field = |array, field| match array == to {
            true => d.item(array, i * stride.clone() + field),
            false => d.item(array, i * fields + field),
        };
        let any_field = || field(from, random.between(0, fields - 1));
        let like = d.combine(field(from, 0), d.invariant(d.lane));
        let mode = random.below(4);
        let statement = |at| match mode {
            0 => d.assign(&field(to, at), d.combine(d.item(from, i), d.constant(d.lane))),
            1 => d.assign(&field(to, at), d.combine(any_field(), any_field())),
            _ => {
                let args = vec![field(from, at), like.args[1].clone()];
                d.assign(&field(to, at), Expr { args, ..like.clone() })
            }
        };
        if random.percent(30) {
            let all = (1..fields).fold(field(from, 0), |sum, at| d.combine(sum, field(from, at)));
            return vec![d.assign(&d.item(to, i), all)];
        }
        (0..fields - i64::from(random.percent(15))).map(statement).collect()
    })]
}

fn search_body(d: &Draft, i: &Affine, stores: bool) -> Vec<Stmt> {
    d.kernel.borrow_mut().searches = true;
    let (random, array) = (d.random, d.array());
    let ty = d.promoted(d.at(array, 0).ty);
    let element = |array| d.cast(d.at(array, i), ty);
    let found = match random.below(6) {
        0 => element(array).compare(IntCC::NotEqual, element(d.array())),
        1 => element(array).compare(random.pick(IntCC::all()), d.invariant(ty)),
        2 | 3 => element(array).compare(IntCC::Equal, Expr::leaf(ty, Op::Scalar)),
        _ => element(array).compare(IntCC::Equal, Expr::constant(ty, 0)),
    };
    let position = d.variable(Expr::constant(d.style.index, -1));
    let mut body = vec![d.assign(&position, d.data(i)), Stmt::new(Kind::Break(0), [found])];
    if stores && random.percent(20) {
        body.insert(random.below(3), d.assign(&d.at(d.array(), i), element(array)));
    }
    body
}

fn search(d: &Draft) -> Vec<Stmt> {
    vec![d.walk(|i| search_body(d, i, true))]
}

/// A search with no bound, which the end of the arena stops. It must be the whole kernel.
pub fn unbounded_search(d: &Draft) -> Vec<Stmt> {
    vec![d.endless(|i| search_body(d, &(i * d.random.pick(&[1, 1, 2, 3, -1])), false))]
}

fn fill_or_copy(d: &Draft) -> Vec<Stmt> {
    let to = d.array_of(d.lane);
    vec![d.walk(|i| {
        let value = match d.random.below(6) {
            0 => Expr::constant(d.lane, d.random.pick(&[0, -1, 0x0101_0101_0101_0101])),
            1 => d.invariant(d.lane),
            2 => d.item(to, i + d.random.between(-2, 2)),
            _ => d.item(d.array_of(d.lane), d.index()),
        };
        vec![d.assign(&d.item(to, i), value)]
    })]
}

/// Loads, stores and branches that could leave the loop.
fn invariants(d: &Draft) -> Vec<Stmt> {
    let random = d.random;
    let cell = d.at(d.array(), random.between(0, 2));
    let statement = |i: &Affine| {
        let plain = match random.below(6) {
            0 | 1 => d.assign(&cell, d.combine(cell.clone(), d.value(cell.ty, 0))),
            2 => d.assign(&cell, d.value(cell.ty, 0)),
            3 => d.assign(&d.at(d.some_array(), 0), d.invariant(d.lane)),
            _ => d.assign(&d.item(d.some_array(), i), d.combine(d.streamed(), cell.clone())),
        };
        match random.below(8) {
            0 => when(d.invariant_condition(), plain),
            1 => when(d.condition(), plain),
            2 => Stmt::new(Kind::If, [d.invariant_condition()])
                .around(vec![plain])
                .around(vec![d.plain_statement()]),
            _ => plain,
        }
    };
    vec![d.walk(|i| {
        let mut body = vec![statement(i)];
        match random.below(4) {
            0 => body.push(statement(i)),
            1 | 2 => body.insert(random.below(2), d.statement(0)),
            _ => {}
        }
        body
    })]
}

/// Invariant stores, loads and divisions among things that must not be overtaken, in any order.
fn order(d: &Draft) -> Vec<Stmt> {
    let (random, cell) = (d.random, d.at(d.array(), 0));
    let sum = d.variable(d.invariant(d.promoted(cell.ty)));
    let add = |term| d.assign(&sum, d.combine(sum.clone(), term));
    let statement = |_| match random.below(9) {
        0..3 => d.assign(&cell, d.invariant(cell.ty)),
        3 | 4 => add(cell.clone()),
        5 => add(Expr::leaf(random.pick(&[I32, I64]), Op::Scalar).with(Sdiv, -1)),
        6 => Stmt::new(Kind::Check(4), [d.rare_condition()]),
        7 => when(d.rare_condition(), add(Expr::leaf(I64, Op::Scalar).with(Sdiv, -1))),
        _ => d.statement(1),
    };
    vec![d.walk(|_| (0..random.between(2, 3)).map(statement).collect())]
}

/// Sums of counters and of each other, with no memory.
fn closed_form(d: &Draft) -> Vec<Stmt> {
    let (random, ty) = (d.random, d.int_type());
    let body = |i: &Affine| {
        let mut last = d.cast(d.data(i), ty);
        let statement = |_| {
            let var = d.variable(d.invariant(if random.percent(75) { ty } else { I64 }));
            let term = match random.below(6) {
                0 | 1 => d.invariant(ty),
                2 => Expr::constant(ty, 1),
                3 => last.clone().times(last.clone()),
                _ => last.clone(),
            };
            last = var.clone();
            match random.below(8) {
                0 => d.assign(&var, term),
                1 => d.assign(&var, d.combine(var.clone(), term)),
                _ => d.assign(&var, var.clone().plus(d.cast(term, var.ty))),
            }
        };
        let mut body: Vec<Stmt> = (0..random.between(0, 3)).map(statement).collect();
        if random.percent(20) {
            let cc = random.pick(IntCC::all());
            let stop = d.data(i).compare(cc, d.data(d.size(1)));
            body.insert(random.below(body.len() + 1), Stmt::new(Kind::Break(0), [stop]));
        }
        body
    };
    vec![if random.percent(60) { d.wild(body) } else { d.walk(body) }]
}

/// A few iterations over constant data and a stack array.
fn short(d: &Draft) -> Vec<Stmt> {
    let random = d.random;
    let (table, local) = (d.declare(d.int_type(), Home::Table), d.declare(d.lane, Home::Stack));
    let sum = d.variable(d.invariant(d.promoted(d.lane)));
    let count = random.pick(&[1, 2, 3, 4, 4, 5, 8]);
    vec![d.span(0, count, |i| {
        let source = || random.pick(&[d.at(table, i), d.at(local, d.index()), d.streamed()]);
        let place = if random.percent(40) { d.at(local, i) } else { sum.clone() };
        let value = d.combine(place.clone(), d.value_from(sum.ty, 1, &source));
        let update = d.assign(&place, value);
        let odd = d.at(table, i).with(Band, 1);
        vec![if random.percent(35) { when(odd, update) } else { update }]
    })]
}

/// Something that is different in the first iterations only.
fn first_iteration(d: &Draft) -> Vec<Stmt> {
    let [first, second] = [(); 2].map(|()| d.variable(Expr::constant(I32, 1)));
    vec![d.walk(|i| {
        let cc = d.random.pick(&[IntCC::Equal, IntCC::SignedLessThan, IntCC::UnsignedGreaterThan]);
        let early = d.data(i).compare(cc, d.data(d.random.between(0, 2)));
        vec![
            when(d.random.pick(&[first.clone(), second.clone(), early]), d.statement(0)),
            d.plain_statement(),
            d.assign(&second, first.clone()),
            d.assign(&first, Expr::constant(I32, 0)),
        ]
    })]
}

/// Checks on the counter that the loop's own test may or may not imply.
fn checks(d: &Draft) -> Vec<Stmt> {
    let random = d.random;
    let test = |i: &Affine| {
        use IntCC::*;
        let cc = random.pick(&[UnsignedGreaterThanOrEqual, SignedGreaterThanOrEqual, Equal]);
        let cc = if random.percent(30) { random.pick(IntCC::all()) } else { cc };
        let limit = random.pick(&[d.size(0), d.size(0), d.size(1), 0.into(), 16.into()]);
        let index = d.data(i * random.pick(&[1, 1, 1, 2, -1]) + random.pick(&[0, 0, 1, -1]));
        let index =
            if random.percent(15) { index.with(random.pick(&[Band, Urem]), 16) } else { index };
        let ty = random.pick(&[index.ty, index.ty, index.ty, I64, I8]);
        d.cast(index, ty).compare(cc, d.cast(d.data(limit), ty))
    };
    vec![d.walk(|i| {
        let check = |code| Stmt::new(Kind::Check(code), [test(i)]);
        let mut body = vec![check(1), d.plain_statement()];
        match random.below(4) {
            0 => body.push(check(2)),
            1 => body.push(when(test(i), check(2))),
            _ => {}
        }
        random.shuffle(&mut body);
        body
    })]
}

/// Loops over the same range that could fuse, if the distances allow.
fn siblings(d: &Draft) -> Vec<Stmt> {
    let (a, b) = (d.array(), d.array());
    let first =
        d.each(0, |i| vec![d.assign(&d.item(b, i), d.combine(d.item(a, i), d.value(d.lane, 0)))]);
    let mut second = d.each(0, |i| {
        let near = |array| d.item(array, i + d.random.pick(&[0, 0, 0, 1, -1, 2]));
        let place = d.random.pick(&[near(a), near(d.array()), d.some_variable()]);
        vec![d.assign(&place, d.combine(place.clone(), near(b)))]
    });
    if d.random.percent(80) {
        second.kind = first.kind.clone();
    }
    vec![first, second]
}

fn soup(d: &Draft) -> Vec<Stmt> {
    vec![d.walk(|_| (0..d.random.between(2, 4)).map(|_| d.statement(2)).collect())]
}
