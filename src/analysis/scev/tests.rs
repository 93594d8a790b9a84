//! The analysis against enumeration of 8-bit loops, and against itself in another order.

use super::{Atom, Expr, Prover, Scev, Sign, describe};
use crate::analysis::flow::Flow;
use crate::ir::fold::{compare, mask};
use crate::random::Random;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Function, Value};

fn parse(text: &str) -> (Function, Flow) {
    let func = cranelift_reader::parse_functions(text).unwrap().remove(0);
    let mut flow = Flow::default();
    flow.compute(&func, func.layout.entry_block().unwrap(), |_| false);
    (func, flow)
}

/// What the exit test compares with the bound.
#[derive(Clone, Copy, Debug)]
enum Tested {
    Counter,
    Next,
    Sum,
    Extended(Sign),
}

/// `do { sum += i; next = i + step } while (tested cc bound)`. An input that is `None` is a
/// parameter. A `guarded` loop is entered only if `start cc bound`.
#[derive(Clone, Copy, Debug)]
struct Shape {
    inputs: [Option<u8>; 3],
    cc: IntCC,
    tested: Tested,
    guarded: bool,
}

/// The numbers of the counter, its next value and the sum.
const WATCHED: [u32; 3] = [10, 12, 13];
const SIGNS: [Sign; 2] = [Sign::Unsigned, Sign::Signed];

impl Shape {
    fn text(self) -> String {
        let inputs = self.inputs.iter().zip(0..).map(|(input, index)| match input {
            Some(value) => format!("v{} = iconst.i8 {value}\n", index + 3),
            None => format!("v{} = iadd v{index}, v6\n", index + 3),
        });
        let (inputs, cc): (String, _) = (inputs.collect(), self.cc);
        let guard = if self.guarded { format!("icmp {cc} v3, v5") } else { "iconst.i8 1".into() };
        let extended =
            |op| format!("v14 = {op}.i16 v10\n v15 = {op}.i16 v5\n v16 = icmp {cc} v14, v15");
        let test = match self.tested {
            Tested::Counter => format!("v16 = icmp {cc} v10, v5"),
            Tested::Next => format!("v16 = icmp {cc} v12, v5"),
            Tested::Sum => format!("v16 = icmp {cc} v13, v5"),
            Tested::Extended(Sign::Unsigned) => extended("uextend"),
            Tested::Extended(Sign::Signed) => extended("sextend"),
        };
        format!(
            "function %f(i8, i8, i8) {{
            block0(v0: i8, v1: i8, v2: i8):
                v6 = iconst.i8 0\n {inputs} v7 = {guard}\n trapz v7, user1\n jump block1(v3, v6)
            block1(v10: i8, v11: i8):
                v12 = iadd v10, v4\n v13 = iadd v11, v10\n {test}
                brif v16, block1(v12, v13), block2
            block2:
                return
            }}"
        )
    }

    /// Shows `visit` the watched values of each iteration, and returns the back edges taken, unless
    /// the loop repeats itself for ever.
    fn run(self, [mut i, step, bound]: [u8; 3], mut visit: impl FnMut([u8; 3])) -> Option<u64> {
        let mut sum = 0u8;
        (0..512).find(|_| {
            sum = sum.wrapping_add(i);
            let values = [i, i.wrapping_add(step), sum];
            visit(values);
            i = values[1];
            let (tested, sign, bits) = match self.tested {
                Tested::Counter => (values[0], Sign::Unsigned, 8),
                Tested::Next => (values[1], Sign::Unsigned, 8),
                Tested::Sum => (values[2], Sign::Unsigned, 8),
                Tested::Extended(sign) => (values[0], sign, 16),
            };
            let [a, b] = [tested, bound].map(|byte| sign.read(byte.into(), 8) as u64 & mask(bits));
            !compare(self.cc, a, b, bits)
        })
    }

    /// Checks every answer on each of `arguments`, and returns how many had a count.
    fn check(self, arguments: impl Iterator<Item = [u8; 3]>) -> usize {
        let (func, flow) = parse(&self.text());
        let (mut scev, mut prover) = (Scev::new(&func, &flow, &[]), Prover::new());
        let id = flow.loops.keys().next().unwrap();
        let exit = flow.exits(&func, id).next().unwrap().0;
        let (count, most, multiple) =
            (scev.loop_count(id), scev.max_count(id), scev.trip_multiple(id));
        prover.move_to(&mut scev, crate::ir::terminator(&func, exit.from));
        let watched = WATCHED.map(Value::from_u32).map(|value| {
            let evolution = scev.evolution(value).unwrap();
            let ranges = SIGNS.map(|sign| prover.range(&mut scev, evolution, sign));
            let allowed: Vec<bool> = (0..256)
                .map(|byte| {
                    (0..2).all(|s| (ranges[s].0..=ranges[s].1).contains(&SIGNS[s].read(byte, 8)))
                })
                .collect();
            (allowed, scev.exit_value(exit, value))
        });
        let mut counted = 0;
        for arguments in arguments {
            let inputs = [0, 1, 2].map(|index| self.inputs[index].unwrap_or(arguments[index]));
            if self.guarded && !compare(self.cc, inputs[0].into(), inputs[2].into(), 8) {
                continue;
            }
            let mut last = [0; 3];
            let actual = self.run(inputs, |values| {
                last = values;
                let in_range = (0..3).all(|index| watched[index].0[usize::from(values[index])]);
                assert!(in_range, "range: {self:?} on {inputs:?} gives {values:?}");
            });
            let leaf = |atom| match atom {
                Atom::Value(value, ..) => Some(inputs[value.as_u32() as usize].into()),
                _ => None,
            };
            let value = |expr: Expr| scev.exprs.evaluate(expr, &leaf).unwrap();
            let Some((count, assumptions)) = count.as_ref().map(|count| count.predicated()) else {
                continue;
            };
            if !assumptions
                .iter()
                .all(|t| compare(t.cc, value(t.a), value(t.b), scev.exprs.bits(t.a)))
            {
                continue;
            }
            counted += 1;
            let count = value(count.0);
            assert_eq!(Some(count), actual, "count: {self:?} on {inputs:?}");
            assert!(most.is_none_or(|most| count <= most.0.0), "maximum: {self:?} on {inputs:?}");
            assert_eq!(u128::from(count + 1) % multiple.0, 0, "multiple: {self:?} on {inputs:?}");
            for ((_, form), actual) in watched.iter().zip(last) {
                let right = form.is_none_or(|form| value(form) == u64::from(actual));
                assert!(right, "exit value: {self:?} on {inputs:?}");
            }
        }
        counted
    }
}

#[test]
fn sampled_8_bit_loops_agree_with_enumeration() {
    use Tested::*;
    let (mut random, mut counted) = (Random(1), 0);
    for _ in 0..6000 {
        let inputs = [2, 6, 2].map(|odds| (random.below(odds) != 0).then(|| random.byte()));
        let tested = [Counter, Next, Sum, Extended(Sign::Unsigned), Extended(Sign::Signed)];
        let (cc, tested) = (IntCC::all()[random.below(10)], tested[random.below(5)]);
        let shape = Shape { inputs, cc, tested, guarded: random.below(2) == 0 };
        counted += shape.check((0..64).map(|_| [(); 3].map(|()| random.byte())));
    }
    assert!(counted > 80_000, "only {counted} runs had a count");
}

#[test]
#[ignore = "takes minutes"]
fn all_8_bit_loops_agree_with_enumeration() {
    for &cc in IntCC::all() {
        for step in 0..=255 {
            let shape = |start| Shape {
                inputs: [start, Some(step), None],
                cc,
                tested: Tested::Counter,
                guarded: false,
            };
            let bounds = |start| (0..=255).map(move |bound| [start, step, bound]);
            shape(None).check((0..=255).flat_map(bounds));
            for start in 0..=255 {
                shape(Some(start)).check(bounds(start));
            }
        }
    }
}

#[test]
fn the_first_zero_of_a_recurrence_agrees_with_enumeration() {
    let mut random = Random(2);
    for _ in 0..20_000 {
        let chain: Vec<u64> = (0..2 + random.below(4)).map(|_| random.byte().into()).collect();
        let mut state = chain.clone();
        let actual = (0..2048).find(|_| {
            let zero = state[0] & 0xff == 0;
            (1..state.len()).for_each(|k| state[k - 1] = state[k - 1].wrapping_add(state[k]));
            zero
        });
        assert_eq!(super::roots::first_zero(&chain, 8), actual, "{chain:?}");
    }
    assert_eq!(super::roots::first_zero(&[1, 3, 2], 64), Some(u32::MAX.into()));
}

/// A triangular nest, with a join, an exit parameter and a sum that both loops carry.
const NEST: &str = "
    function %f(i32, i32) -> i32 {
    block0(v0: i32, v1: i32):
        v2 = iconst.i32 0\n v3 = iconst.i32 1\n jump block1(v2, v1)
    block1(v4: i32, v5: i32):
        v6 = icmp slt v4, v0\n brif v6, block2, block8(v5)
    block2:
        jump block3(v2, v5)
    block3(v7: i32, v8: i32):
        v9 = iadd v8, v0\n v10 = iadd v7, v3\n v11 = imul v7, v4\n v12 = sextend.i64 v7
        v13 = icmp ne v7, v4\n brif v13, block3(v10, v9), block4(v9, v10)
    block4(v14: i32, v15: i32):
        brif v1, block5, block6
    block5:
        jump block7(v15)
    block6:
        v16 = iadd v3, v4\n jump block7(v16)
    block7(v17: i32):
        jump block1(v17, v14)
    block8(v18: i32):
        return v18
    }";

#[test]
fn answers_do_not_depend_on_the_order_of_questions() {
    let (func, flow) = parse(NEST);
    let expected = describe(&mut Scev::new(&func, &flow, &[]));
    assert!(expected.contains("v17 = {1,+,1}<block1>"), "{expected}");
    assert!(expected.contains("v5 = {v1,+,v0,+,v0}<block1>"), "{expected}");
    let mut random = Random(3);
    for _ in 0..200 {
        let mut scev = Scev::new(&func, &flow, &[]);
        let mut values: Vec<Value> = (0..19).map(Value::from_u32).collect();
        let mut answers = Vec::new();
        while !values.is_empty() {
            let value = values.swap_remove(random.below(values.len()));
            answers.push((value, scev.evolution(value)));
            if random.below(8) == 0 {
                scev.max_count(flow.loops.keys().nth(random.below(2)).unwrap());
            }
        }
        assert_eq!(describe(&mut scev), expected);
        assert!(answers.iter().all(|&(value, answer)| scev.evolution(value) == answer));
        let [joined, stepped] = [17, 16].map(|number| scev.evolution(Value::from_u32(number)));
        assert_eq!(joined, stepped);
    }
}
