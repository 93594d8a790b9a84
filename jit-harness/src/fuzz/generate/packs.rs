//! Templates of like statements side by side, in any order and with some lanes that differ.

use super::ast::*;
use super::draft::Draft;
use super::singles::Template;
use cranelift_codegen::ir::Opcode::*;
use cranelift_codegen::ir::Type;

/// Each template with its weight and its name.
pub const TEMPLATES: &[(usize, (&str, Template))] = &[
    (5, ("channels", channels)),
    (2, ("channel-sums", channel_sums)),
    (2, ("butterflies", butterflies)),
    (2, ("rows", rows)),
];

/// The numbers of some lanes, usually as many as fill a vector.
fn lanes(d: &Draft, ty: Type) -> Vec<i64> {
    let full = (16 / i64::from(ty.bytes())).min(8);
    let mut lanes: Vec<i64> = (0..d.random.pick(&[full, full, full, 2, 3, 4, 5])).collect();
    if d.random.percent(30) {
        d.random.shuffle(&mut lanes);
    }
    lanes
}

/// An expression on the elements of pixels of `width` lanes, as lane 0 computes it.
fn model(d: &Draft, ty: Type, pixel: &Affine, arrays: &[usize]) -> Expr {
    let element = || d.cast(d.item(d.random.pick(arrays), pixel), ty);
    let mut value = match d.random.below(4) {
        0 => d.value(ty, 2),
        1 => d.idiom(element(), element()),
        _ => d.combine(element(), d.invariant(ty)),
    };
    for _ in 0..d.random.below(3) {
        value = d.combine(value, element());
    }
    value
}

/// `model` for another lane. Some operands change places, and some operations differ.
fn for_lane(d: &Draft, model: &Expr, lane: i64, width: i64) -> Expr {
    let args = model.args.iter().map(|arg| for_lane(d, arg, lane, width)).collect();
    let mut expr = Expr { args, ..model.clone() };
    match &mut expr.op {
        Op::Element(access)
            if matches!(d.kernel.borrow().arrays[access.array].home, Home::Pointer(_)) =>
        {
            // Each array is walked in a way of its own: straight, reversed, in pairs or strided.
            access.index.constant += match (access.array as i64 + width + access.index.constant) % 7
            {
                0 => width - 1 - lane,
                1 => lane ^ 1,
                2 => 2 * lane,
                _ => lane,
            };
        }
        Op::Const(value) if d.random.percent(25) => *value ^= lane,
        Op::Inst(opcode) if expr.args.len() == 2 && expr.args[0].ty == expr.args[1].ty => {
            match (*opcode, d.random.below(20)) {
                (Iadd, 0..3) => *opcode = Isub,
                (Fadd, 0..3) => *opcode = Fsub,
                (Iadd | Imul | Band | Fadd | Fmul | Isub | Fsub, 3..7) => expr.args.swap(0, 1),
                (Iadd | Imul | Ishl | Bor | Band | Fadd | Fmul, 7) => return expr.args.remove(0),
                _ => {}
            }
        }
        _ => {}
    }
    expr
}

/// Sometimes adds what keeps the loop from being packed as a whole.
fn disturb(d: &Draft, mut body: Vec<Stmt>) -> Vec<Stmt> {
    if d.random.percent(35) {
        let at = d.random.pick(&[0, body.len(), d.random.below(body.len())]);
        body.insert(at, d.statement(1));
    }
    body
}

fn channels(d: &Draft) -> Vec<Stmt> {
    let (out, arrays) = (d.array(), [d.some_array(), d.some_array()]);
    vec![d.walk(|i| {
        let ty = d.promoted(d.item(out, i).ty);
        let lanes = lanes(d, ty);
        let width = lanes.len() as i64;
        let pixel = i * d.random.pick(&[width, width, width, 1, 0]);
        let model = model(d, ty, &pixel, &arrays);
        let (mut body, mut late) = (Vec::new(), Vec::new());
        let reads_first = d.random.percent(40);
        for lane in lanes {
            let (place, value) = (d.item(out, &pixel + lane), for_lane(d, &model, lane, width));
            if reads_first {
                let temporary = d.temporary(ty);
                body.push(d.assign(&temporary, value));
                late.push(d.assign(&place, temporary));
            } else {
                body.push(d.assign(&place, value));
            }
        }
        body.extend(late);
        disturb(d, body)
    })]
}

fn channel_sums(d: &Draft) -> Vec<Stmt> {
    let (ty, arrays) = (d.promoted(d.lane), [d.array(), d.some_array()]);
    vec![d.walk(|i| {
        let lanes = lanes(d, ty);
        let width = lanes.len() as i64;
        let model = model(d, ty, &(i * width), &arrays);
        let sums: Vec<Expr> = lanes.iter().map(|_| d.variable(d.invariant(ty))).collect();
        let add = |(&lane, sum): (&i64, &Expr)| {
            let old = if d.random.percent(90) { sum.clone() } else { d.random.pick(&sums) };
            d.assign(sum, old.plus(for_lane(d, &model, lane, width)))
        };
        disturb(d, lanes.iter().zip(&sums).map(add).collect())
    })]
}

/// Sums and differences of pairs, in place or not, with stores between the loads.
fn butterflies(d: &Draft) -> Vec<Stmt> {
    let [top, bottom, twiddles] = [d.array_of(d.lane), d.array_of(d.lane), d.some_array()];
    let ty = d.promoted(d.lane);
    let minus = if ty.is_float() { Fsub } else { Isub };
    vec![d.walk(|i| {
        let at = |array, part: i64| d.item(array, i * 2 + part);
        let get = |array, part| d.cast(at(array, part), ty);
        let turned = [(); 2].map(|()| d.temporary(ty));
        let product = |a, b| get(bottom, a).times(get(twiddles, b));
        let mut body = vec![
            d.assign(&turned[0], product(0, 0).binary(minus, product(1, 1))),
            d.assign(&turned[1], product(0, 1).plus(product(1, 0))),
        ];
        for (part, turned) in (0..).zip(turned) {
            body.push(d.assign(&at(bottom, part), get(top, part).binary(minus, turned.clone())));
            body.push(d.assign(&at(top, part), get(top, part).plus(turned)));
        }
        disturb(d, body)
    })]
}

/// Unlike statements on one row in each iteration, which are alike from row to row.
fn rows(d: &Draft) -> Vec<Stmt> {
    let (out, source, width) = (d.array(), d.some_array(), d.random.pick(&[2, 4, 4, 8]));
    let pitch = d.random.pick(&[width.into(), d.size(PITCH)]);
    vec![d.walk(|i| {
        let ty = d.promoted(d.item(source, i).ty);
        let element = || d.cast(d.item(source, i * width + d.random.between(0, width - 1)), ty);
        let results: Vec<Expr> = (0..width).map(|_| d.temporary(ty)).collect();
        let value = || d.combine(d.combine(element(), d.constant(ty)), element());
        let mut body: Vec<Stmt> = results.iter().map(|result| d.assign(result, value())).collect();
        body.extend(
            (0..).zip(results).map(|(k, result)| d.assign(&d.item(out, i * &pitch + k), result)),
        );
        body
    })]
}
