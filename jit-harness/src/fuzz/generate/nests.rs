//! Templates of nested loops.

use super::ast::*;
use super::draft::Draft;
use super::singles::Template;

/// Each template with its weight and its name.
pub const TEMPLATES: &[(usize, (&str, Template))] = &[
    (6, ("product", product)),
    (4, ("matrix-vector", matrix_vector)),
    (3, ("transpose", transpose)),
    (4, ("stencil", stencil)),
    (5, ("perfect", perfect)),
    (4, ("imperfect", imperfect)),
    (3, ("row-by-row", row_by_row)),
    (4, ("columns", columns)),
    (2, ("cube", cube)),
    (5, ("triangle", triangle)),
    (4, ("wavefront", wavefront)),
];

/// A two-dimensional view of an array.
struct Matrix<'a> {
    draft: &'a Draft<'a>,
    array: usize,
    /// The distance between rows; without one, they are found through a table of pointers.
    pitch: Option<Affine>,
}

impl<'a> Matrix<'a> {
    /// A matrix whose rows have about the size `columns`.
    fn new(draft: &'a Draft<'a>, columns: usize) -> Self {
        let random = draft.random;
        let pitch = draft.size(if random.percent(50) { columns } else { PITCH });
        let has_table = draft.style.has_row_table() && random.percent(35);
        Matrix { draft, array: draft.array(), pitch: (!has_table).then_some(pitch) }
    }

    fn at(&self, row: impl Into<Affine>, column: impl Into<Affine>) -> Expr {
        let row = row.into();
        match &self.pitch {
            Some(pitch) => self.draft.at(self.array, &row * pitch + column),
            None => {
                let access = Access { array: self.array, index: column.into(), row: Some(row) };
                Expr { op: Op::Element(access), ..self.draft.at(self.array, 0) }
            }
        }
    }
}

/// A loop over `0..count`, or sometimes over a part that an outer counter bounds.
fn inner(d: &Draft, count: usize, body: impl FnOnce(&Affine) -> Vec<Stmt>) -> Stmt {
    let outer = Affine::counter(d.random.below(d.depth.get().max(1))) + d.random.between(0, 1);
    match d.random.below(20) {
        0 | 1 => d.span(0, outer, body),
        2 | 3 => d.span(outer, d.size(count), body),
        4 => d.span(&outer, &outer + d.random.between(2, 5), body),
        _ => d.each(count, body),
    }
}

/// A perfect nest over `counts`, outermost first.
fn nest(d: &Draft, counts: &[usize], body: &dyn Fn() -> Vec<Stmt>) -> Vec<Stmt> {
    let Some((&count, rest)) = counts.split_first() else { return body() };
    let rest = |_: &Affine| nest(d, rest, body);
    vec![if d.depth.get() == 0 { d.each(count, rest) } else { inner(d, count, rest) }]
}

fn term(d: &Draft, a: Expr, b: Expr) -> Expr {
    let ty = d.promoted(d.lane);
    let (a, b) = (d.cast(a, ty), d.cast(b, ty));
    match d.random.below(8) {
        0 => d.combine(a, b),
        1 => a.times(d.invariant(ty)).times(b),
        _ => a.times(b),
    }
}

fn accumulate(d: &Draft, place: &Expr, term: Expr) -> Stmt {
    let old = d.cast(place.clone(), term.ty);
    d.assign(place, if d.random.percent(85) { old.plus(term) } else { d.combine(old, term) })
}

/// Sums `term` over a new loop into `place`, in one of the ways that compilers leave it.
fn sum_into(d: &Draft, place: &Expr, count: usize, term: impl Fn(&Affine) -> Expr) -> Vec<Stmt> {
    let random = d.random;
    let zero = || Expr::constant(d.lane, 0);
    if random.percent(30) {
        let sum = inner(d, count, |k| vec![accumulate(d, place, term(k))]);
        return if random.percent(50) { vec![d.assign(place, zero()), sum] } else { vec![sum] };
    }
    let sum = d.temporary(d.promoted(d.lane));
    let first = d.assign(&sum, if random.percent(50) { place.clone() } else { zero() });
    let store = d.assign(place, sum.clone());
    if random.percent(40) {
        return vec![first, inner(d, count, |k| vec![accumulate(d, &sum, term(k)), store])];
    }
    let last = if random.percent(25) { accumulate(d, place, sum.clone()) } else { store };
    vec![first, inner(d, count, |k| vec![accumulate(d, &sum, term(k))]), last]
}

fn product(d: &Draft) -> Vec<Stmt> {
    let [c, a, b] = [1, 2, 1].map(|columns| Matrix::new(d, columns));
    let transposed = d.random.percent(25);
    let factors = |i: &Affine, j: &Affine, k: &Affine| {
        term(d, a.at(i, k), if transposed { b.at(j, k) } else { b.at(k, j) })
    };
    match d.random.below(5) {
        0 | 1 => {
            let mut order = [0, 1, 2];
            d.random.shuffle(&mut order);
            let [i, j, k] = [0, 1, 2].map(|count| {
                Affine::counter(order.iter().position(|&at| at == count).expect("a permutation"))
            });
            nest(d, &order, &|| vec![accumulate(d, &c.at(&i, &j), factors(&i, &j, &k))])
        }
        2 => vec![d.each(0, |i| {
            let scale =
                |j: &Affine| vec![d.assign(&c.at(i, j), term(d, c.at(i, j), d.invariant(d.lane)))];
            let add = |k: &Affine| {
                vec![inner(d, 1, |j| vec![accumulate(d, &c.at(i, j), factors(i, j, k))])]
            };
            vec![inner(d, 1, scale), d.each(2, add)]
        })],
        _ => {
            let [i, j] = [0, 1].map(Affine::counter);
            nest(d, &[0, 1], &|| sum_into(d, &c.at(&i, &j), 2, |k| factors(&i, &j, k)))
        }
    }
}

/// Sums along rows or down columns, and substitution, which reads what it has just written.
fn matrix_vector(d: &Draft) -> Vec<Stmt> {
    let (a, y, by_column) = (Matrix::new(d, 1), d.array(), d.random.percent(50));
    let x = if d.random.percent(15) { y } else { d.array() };
    vec![d.each(0, |i| {
        let element = |j: &Affine| if by_column { a.at(j, i) } else { a.at(i, j) };
        let mut body = sum_into(d, &d.at(y, i), 1, |j| term(d, element(j), d.at(x, j)));
        if d.random.percent(25) {
            let z = d.some_array();
            let update = |j: &Affine| accumulate(d, &d.at(z, j), term(d, element(j), d.at(y, i)));
            body.push(inner(d, 1, |j| vec![update(j)]));
        }
        body
    })]
}

fn transpose(d: &Draft) -> Vec<Stmt> {
    let (a, b) = (Matrix::new(d, 1), Matrix::new(d, 0));
    let [i, j] = [0, 1].map(Affine::counter);
    nest(d, &[0, 1], &|| match d.random.below(6) {
        0 => {
            let saved = d.temporary(d.lane);
            let (upper, lower) = (a.at(&i, &j), a.at(&j, &i));
            vec![
                d.assign(&saved, upper.clone()),
                d.assign(&upper, lower.clone()),
                d.assign(&lower, saved),
            ]
        }
        1 | 2 => vec![d.assign(&b.at(&j, &i), d.combine(b.at(&j, &i), a.at(&j, &i)))],
        3 => vec![d.assign(&a.at(&i, &j), b.at(&j, &i))],
        _ => vec![d.assign(&b.at(&j, &i), a.at(&i, &j))],
    })
}

fn stencil(d: &Draft) -> Vec<Stmt> {
    let (a, b, random) = (Matrix::new(d, 1), Matrix::new(d, 1), d.random);
    let (in_place, by_column) = (random.percent(50), random.percent(40));
    let sweep = |to: &Matrix, from: &Matrix| {
        d.span(1, d.size(usize::from(by_column)) - 1, |i| {
            vec![d.span(1, d.size(usize::from(!by_column)) - 1, |j| {
                let (i, j) = if by_column { (j, i) } else { (i, j) };
                let near = || from.at(i + random.between(-1, 1), j + random.between(-1, 1));
                let sum = (0..random.between(1, 3)).fold(near(), |sum, _| sum.plus(near()));
                vec![d.assign(&to.at(i, j), d.combine(sum, d.constant(d.lane)))]
            })]
        })
    };
    let step = || match in_place {
        true => vec![sweep(&a, &a)],
        false if random.percent(30) => vec![sweep(&b, &a), sweep(&a, &b)],
        false => vec![sweep(&b, &a)],
    };
    if random.percent(30) { vec![d.each(2, |_| step())] } else { step() }
}

/// An element of one of `matrices`, with subscripts near the counters in scope.
fn element(d: &Draft, matrices: &[Matrix]) -> Expr {
    let (random, depth) = (d.random, d.depth.get());
    let subscript = |usual: usize| {
        let counter = Affine::counter(if random.percent(75) { usual } else { random.below(depth) });
        match random.below(20) {
            0..6 => counter + random.between(-2, 2),
            6 => counter + Affine::counter(random.below(depth)),
            7 => random.between(0, 2).into(),
            8 => &counter * random.pick(&[2, -1]),
            _ => counter,
        }
    };
    matrices[random.below(matrices.len())]
        .at(subscript(depth - 1), subscript(depth.saturating_sub(2)))
}

fn update(d: &Draft, matrices: &[Matrix]) -> Stmt {
    let source = || element(d, matrices);
    let place = if d.random.percent(12) { d.some_variable() } else { source() };
    let value = d.value_from(d.promoted(place.ty), d.random.below(2), &source);
    match d.random.below(3) {
        _ if matches!(place.op, Op::Var(_)) => accumulate(d, &place, value),
        0 => accumulate(d, &place, value),
        _ => d.assign(&place, d.combine(source(), value)),
    }
}

fn matrices<'a>(d: &'a Draft<'a>) -> Vec<Matrix<'a>> {
    (0..d.random.between(1, 3)).map(|_| Matrix::new(d, PITCH)).collect()
}

fn perfect(d: &Draft) -> Vec<Stmt> {
    let matrices = matrices(d);
    let counts = &[0, 1, 2, 0][..d.random.pick(&[2, 2, 2, 3, 3, 4])];
    nest(d, counts, &|| (0..d.random.pick(&[1, 1, 2])).map(|_| update(d, &matrices)).collect())
}

fn imperfect(d: &Draft) -> Vec<Stmt> {
    fn level(d: &Draft, matrices: &[Matrix], below: usize) -> Vec<Stmt> {
        let mut body = vec![update(d, matrices)];
        if below > 0 {
            let child = |below| inner(d, d.depth.get() % COUNTS, |_| level(d, matrices, below));
            body.truncate(d.random.below(2));
            body.push(child(below - 1));
            match d.random.below(4) {
                0 => body.push(child(0)),
                1 => body.push(update(d, matrices)),
                _ => {}
            }
        }
        body
    }
    let matrices = matrices(d);
    vec![d.each(0, |_| level(d, &matrices, d.random.pick(&[1, 1, 1, 2, 2, 3])))]
}

/// Two loops over each row that could fuse, if their lengths and the distances allow.
fn row_by_row(d: &Draft) -> Vec<Stmt> {
    let (a, b, random) = (Matrix::new(d, 1), Matrix::new(d, 1), d.random);
    // A loop of constant length has no test in front of it to keep it from its neighbour.
    let length = random.pick(&[d.size(1), 5.into(), 9.into()]);
    vec![d.each(0, |i| {
        let first = d.span(0, &length, |j| vec![accumulate(d, &a.at(i, j), d.invariant(d.lane))]);
        let mut second = d.span(0, &length, |j| {
            vec![accumulate(d, &b.at(i, j), a.at(i, j + random.pick(&[0, 0, -1, 1])))]
        });
        second.kind = first.kind.clone();
        if let (Kind::Counted(counted), true) = (&mut second.kind, random.percent(25)) {
            counted.high.constant -= 1;
        }
        vec![first, second]
    })]
}

/// Work down each column that involves one of its own cells, or the next column's.
fn columns(d: &Draft) -> Vec<Stmt> {
    let (a, random) = (Matrix::new(d, 0), d.random);
    let (row, kept) = (random.between(0, 2), d.temporary(d.lane));
    let rows = random.pick(&[d.size(1), 5.into()]);
    vec![d.each(0, |j| {
        let cell = || random.pick(&[a.at(row, j), a.at(row, j + 1), d.at(d.array(), j)]);
        let down = |body: &dyn Fn(&Affine) -> Stmt| d.span(0, &rows, |i| vec![body(i)]);
        match random.below(4) {
            0 => vec![d.assign(&kept, cell()), down(&|i| accumulate(d, &a.at(i, j), kept.clone()))],
            1 => vec![
                d.assign(&kept, d.invariant(d.lane)),
                down(&|i| accumulate(d, &kept, a.at(i, j))),
                d.assign(&cell(), kept.clone()),
            ],
            2 => vec![
                down(&|i| accumulate(d, &a.at(i, j), cell())),
                d.assign(&cell(), a.at(row + 1, j)),
            ],
            _ => vec![down(&|i| {
                let near = a.at(i + random.between(-1, 1), j + random.pick(&[-1, 1]));
                accumulate(d, &a.at(i, j), near)
            })],
        }
    })]
}

/// A stencil in three dimensions that updates in place, with one dependence in any direction.
fn cube(d: &Draft) -> Vec<Stmt> {
    let (a, random) = (d.array(), d.random);
    let [i, k, j] = [0, 1, 2].map(Affine::counter);
    let at =
        |shift: [i64; 3]| d.at(a, &(&i + shift[0]) * 100 + &(&k + shift[1]) * 14 + &j + shift[2]);
    let near = at([(); 3].map(|()| random.pick(&[-1, -1, 0, 1, 1])));
    let update = accumulate(d, &at([0; 3]), d.cast(near, d.promoted(d.lane)));
    vec![d.span(0, 5, |_| vec![d.span(0, 5, |_| vec![d.span(0, 11, |_| vec![update])])])]
}

/// Substitution: each row sums over those before it, or reaches a little too far.
fn triangle(d: &Draft) -> Vec<Stmt> {
    let (a, x, random) = (Matrix::new(d, 0), d.array(), d.random);
    let sum = d.temporary(d.promoted(d.lane));
    vec![d.each(0, |i| {
        let near = |index: &Affine| d.at(x, index + random.pick(&[0, 0, 0, 0, 0, 1, -1, 2]));
        let (first, stores) = (near(i), random.percent(40));
        let row = d.span(0, i + random.pick(&[0, 0, 0, 1]), |k| {
            let element = if random.percent(70) { a.at(i, k) } else { a.at(k, i) };
            let add = accumulate(d, &sum, term(d, element, near(k)));
            [add].into_iter().chain(stores.then(|| d.assign(&d.at(x, i), sum.clone()))).collect()
        });
        vec![d.assign(&sum, first), row, d.assign(&near(i), d.combine(sum.clone(), a.at(i, i)))]
    })]
}

/// A recurrence along each row that reads the rows around it, with work at the row's ends.
fn wavefront(d: &Draft) -> Vec<Stmt> {
    let (a, random, last) = (Matrix::new(d, PITCH), d.random, d.temporary(d.lane));
    let columns = random.pick(&[d.size(1), d.size(1), 9.into(), 14.into()]);
    vec![d.span(1, d.size(0), |i| {
        let edge =
            || a.at(i + random.between(-1, 1), random.pick(&[0.into(), 2.into(), &columns + -1]));
        let row = d.span(2, &columns, |j| {
            let near = || a.at(i + random.pick(&[-1, -1, 1]), j + random.between(-2, 2));
            let value = d.combine(last.clone(), d.combine(near(), near()));
            vec![d.assign(&last, value), d.assign(&a.at(i, j), last.clone())]
        });
        let end = random.percent(30).then(|| d.assign(&edge(), last.clone()));
        [d.assign(&last, edge()), row].into_iter().chain(end).collect()
    })]
}
