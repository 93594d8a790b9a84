//! Loops as language front ends write them: counters in a frame, meters, ring buffers, bitmaps,
//! tests of several regions, and described calls.
//!
//! The drafting language has none of these, so they are written as text. Each is now and then spoiled
//! into a near neighbour, and the calls make the arrays overlap each other and the frame.

use crate::fuzz::random::Random;
use std::fmt::Write;

const MEMORY: i64 = 32768;

/// The arrays are `v0`, `v1` and `v2`, the frame is `v3`, the count `v4`, and `v5` and `v6` are an
/// offset and a limit. `v7` is the arena.
const HEAD: &str = "\
function %kernel(i64, i64, i64, i64, i64, i64, i64, i64) -> i64 {
    region0 = 0 \"heap\"
    region1 = 1 \"frame\"
    fn0 = %pure_hash(i64) -> i64
    fn1 = %strnlen(i64, i64) -> i64
    fn2 = %observe(i64) -> i64
block0(v0: i64, v1: i64, v2: i64, v3: i64, v4: i64, v5: i64, v6: i64, v7: i64):
";

type Name = String;
type Template = fn(&mut Text) -> Name;

const TEMPLATES: &[(usize, (&str, Template))] = &[
    (3, ("frame", frame)),
    (2, ("meter", meter)),
    (4, ("ring", ring)),
    (1, ("groups", groups)),
    (2, ("rewrapped", rewrapped)),
    (4, ("bitmap", bitmap)),
    (1, ("regions", regions)),
    (2, ("described-calls", calls)),
];

struct Text<'a> {
    random: &'a Random,
    text: String,
    names: usize,
    /// The flags of accesses to the arrays and to the frame.
    heap: &'static str,
    frame: &'static str,
    /// The type of the elements, and their size.
    element: (&'static str, i64),
    /// The values that the calls give the limit, and the most iterations.
    limits: Vec<i64>,
    most: i64,
    /// Whether the loop still ends, and stays in the arena, if it stores over its frame.
    may_hit_frame: bool,
    /// The most iterations from a negative offset, if the calls may give one.
    most_from_negative: Option<i64>,
}

impl Text<'_> {
    fn line(&mut self, line: String) {
        writeln!(self.text, "    {line}").expect("a string takes any text");
    }

    fn name(&mut self, prefix: &str) -> Name {
        self.names += 1;
        format!("{prefix}{}", 7 + self.names)
    }

    fn def(&mut self, instruction: String) -> Name {
        let name = self.name("v");
        self.line(format!("{name} = {instruction}"));
        name
    }

    fn int(&mut self, value: i64) -> Name {
        self.def(format!("iconst.i64 {value}"))
    }

    fn op(&mut self, opcode: &str, a: &str, b: &str) -> Name {
        self.def(format!("{opcode} {a}, {b}"))
    }

    fn with(&mut self, opcode: &str, a: &str, constant: i64) -> Name {
        let constant = self.int(constant);
        self.op(opcode, a, &constant)
    }

    /// `usual`, or now and then one of its neighbours.
    fn mostly<T: Clone>(&self, usual: T, others: &[T]) -> T {
        if self.random.percent(88) { usual } else { self.random.pick(others) }
    }

    fn address(&mut self, array: &str, index: &str, size: i64) -> Name {
        let offset = self.with("imul", index, size);
        self.op("iadd", array, &offset)
    }

    fn load_at(&mut self, (ty, _): (&str, i64), flags: &str, address: &str) -> Name {
        let value = self.def(format!("load.{ty} {flags} {address}"));
        if ty == "i64" { value } else { self.def(format!("uextend.i64 {value}")) }
    }

    fn store_at(&mut self, (ty, _): (&str, i64), flags: &str, value: &str, address: &str) {
        let narrow =
            if ty == "i64" { value.into() } else { self.def(format!("ireduce.{ty} {value}")) };
        self.line(format!("store {flags} {narrow}, {address}"));
    }

    fn load(&mut self, array: &str, index: &str) -> Name {
        let address = self.address(array, index, self.element.1);
        self.load_at(self.element, self.heap, &address)
    }

    fn store(&mut self, value: &str, array: &str, index: &str) {
        let address = self.address(array, index, self.element.1);
        self.store_at(self.element, self.heap, value, &address);
    }

    /// A condition on the element at `index`.
    fn condition(&mut self, index: &str) -> Name {
        let element = self.load("v0", index);
        let low = self.with("band", &element, self.random.pick(&[1, 4, 31]));
        self.with(self.random.pick(&["icmp eq", "icmp ne"]), &low, 0)
    }

    /// Branches on `cond`, and returns what the arms give.
    fn branch(&mut self, cond: &str, mut arm: impl FnMut(&mut Self, bool) -> Name) -> Name {
        let [then, otherwise, join] = [(); 3].map(|()| self.name("block"));
        self.line(format!("brif {cond}, {then}, {otherwise}"));
        for (block, taken) in [(then, true), (otherwise, false)] {
            self.line(format!("{block}:"));
            let value = arm(self, taken);
            self.line(format!("jump {join}({value})"));
        }
        let merged = self.name("v");
        self.line(format!("{join}({merged}: i64):"));
        merged
    }

    /// A loop that carries three values while `test` holds, tested at the top or at the bottom.
    fn repeat(
        &mut self,
        starts: [&str; 3],
        test: impl Fn(&mut Self, &[Name; 3]) -> Name,
        body: impl FnOnce(&mut Self, &[Name; 3]) -> [Name; 3],
    ) -> [Name; 3] {
        let [header, inside, after] = [(); 3].map(|()| self.name("block"));
        let [now, results] = [(); 2].map(|()| [(); 3].map(|()| self.name("v")));
        let typed = |names: &[Name; 3]| format!("{}: i64", names.join(": i64, "));
        let at_top = self.random.percent(50);
        self.line(format!("jump {header}({})", starts.join(", ")));
        self.line(format!("{header}({}):", typed(&now)));
        if at_top {
            let stays = test(self, &now);
            self.line(format!("brif {stays}, {inside}, {after}({})", now.join(", ")));
            self.line(format!("{inside}:"));
        }
        let next = body(self, &now);
        let (stays, next) = (if at_top { self.int(1) } else { test(self, &next) }, next.join(", "));
        self.line(format!("brif {stays}, {header}({next}), {after}({next})"));
        self.line(format!("{after}({}):", typed(&results)));
        results
    }

    /// A loop over `0..v4` that also carries a sum and an index. Returns the two, mixed.
    fn count(
        &mut self,
        index: &str,
        body: impl FnOnce(&mut Self, &[Name; 3]) -> [Name; 2],
    ) -> Name {
        let zero = self.int(0);
        let test = |text: &mut Self, now: &[Name; 3]| text.op("icmp slt", &now[0], "v4");
        let [_, sum, index] = self.repeat([&zero, &zero, index], test, |text, now| {
            let [sum, index] = body(text, now);
            [text.with("iadd", &now[0], 1), sum, index]
        });
        self.op("bxor", &sum, &index)
    }

    /// Adds `value` to the sum, or stores it, or both.
    fn consume(&mut self, value: &str, index: &str, sum: &str) -> Name {
        let mode = self.random.below(3);
        if mode > 0 {
            self.store(value, "v1", index);
        }
        if mode < 2 { self.op("iadd", sum, value) } else { sum.into() }
    }

    /// A loop whose counter is the slot at `offset` of the frame.
    fn in_frame(&mut self, offset: i64, sum: &str, depth: u32) -> Name {
        let ty = self.random.pick(&[("i64", 8), ("i64", 8), ("i32", 4)]);
        let (slot, start) = (format!("v3+{offset}"), self.int(self.random.between(0, 2)));
        self.store_at(ty, self.frame, &start, &slot);
        let test = |text: &mut Self, _: &[Name; 3]| {
            let counter = text.load_at(ty, text.frame, &slot);
            text.op("icmp ult", &counter, "v4")
        };
        let [sum, ..] = self.repeat([sum, "v5", "v5"], test, |text, now| {
            let index = text.load_at(ty, text.frame, &slot);
            let mut sum = now[0].clone();
            if depth > 0 {
                sum = text.in_frame(offset + 8, &sum, depth - 1);
            }
            let element = text.load("v0", &index);
            // A store over a counter only moves it on.
            let value = if text.element == ty && depth == 0 {
                text.with("iadd", &index, 5)
            } else {
                element.clone()
            };
            sum = text.op("iadd", &sum, &element);
            sum = text.consume(&value, &index, &sum);
            text.may_hit_frame = text.element == ty && offset == 0 && depth == 0;
            if text.random.percent(15) {
                let fails = text.condition(&index);
                text.line(format!("trapnz {fails}, user1"));
            }
            let old = text.load_at(ty, text.frame, &slot);
            for _ in 0..text.mostly(1, &[2]) {
                let next = text.with("iadd", &old, text.mostly(1, &[2]));
                text.store_at(ty, text.frame, &next, &slot);
            }
            [sum, now[1].clone(), now[2].clone()]
        });
        sum
    }

    /// Moves the meter by a few points, down or up, unless that would pass its limit.
    fn charge(&mut self, down: bool) {
        let [exhausted, paid] = [(); 2].map(|()| self.name("block"));
        let (points, cost) =
            (self.load_at(("i64", 8), self.frame, "v3"), self.random.between(1, 9));
        let fails = match down {
            true => self.with(
                self.mostly("icmp ult", &["icmp ule", "icmp slt", "icmp ugt"]),
                &points,
                cost,
            ),
            false => self.op(self.mostly("icmp ugt", &["icmp uge", "icmp sgt"]), &points, "v6"),
        };
        self.line(format!("brif {fails}, {exhausted}, {paid}"));
        self.line(format!("{exhausted}:"));
        self.store_at(("i32", 4), self.frame, "v4", "v3+16");
        self.line(format!("trap user2\n{paid}:"));
        let left = self.with(if down { "isub" } else { "iadd" }, &points, cost);
        self.store_at(("i64", 8), self.frame, &left, "v3");
    }

    /// `index` wrapped round by a mask, a remainder or a comparison with `bound`.
    fn wrapped(&mut self, index: &str, bound: &str, step: i64) -> Name {
        match self.random.below(6) {
            0 | 1 => {
                let mask = self.with("iadd", bound, -1);
                self.op("band", index, &mask)
            }
            2 => self.op(self.random.pick(&["urem", "srem"]), index, bound),
            form => {
                let (wraps, other) = if step < 0 {
                    (self.with("icmp slt", index, 0), self.op("iadd", index, bound))
                } else {
                    let cc = self.random.pick(&["icmp eq", "icmp uge", "icmp sge", "icmp sgt"]);
                    let other = if form == 3 { self.op("isub", index, bound) } else { self.int(0) };
                    (self.op(cc, index, bound), other)
                };
                match self.random.percent(50) {
                    true => self.def(format!("select {wraps}, {other}, {index}")),
                    false => self.branch(
                        &wraps,
                        |_, taken| if taken { other.clone() } else { index.into() },
                    ),
                }
            }
        }
    }

    /// The address of the word that holds a bit, and the bit's place in it.
    fn bit(&mut self, array: &str, index: &str, size: i64) -> (Name, Name) {
        let (index, bits) = (self.op("iadd", index, "v5"), 8 * size);
        let index = match self.random.below(3) {
            0 => index,
            1 => self.op("isub", &index, "v5"),
            _ => self.with("iadd", &index, self.random.pick(&[8, 8, 3])),
        };
        let (word, place) = match self.random.below(4) {
            0 => (self.with("sdiv", &index, bits), self.with("srem", &index, bits)),
            _ => {
                let place = self.with("iadd", &index, self.mostly(0, &[1, 8]));
                let word = self.with("ushr", &index, bits.ilog2().into());
                (word, self.with("band", &place, self.mostly(bits - 1, &[3, 63])))
            }
        };
        (self.address(array, &word, self.mostly(size, &[1, 2])), place)
    }

    fn read_bit(&mut self, index: &str, word: (&str, i64)) -> Name {
        let (address, place) = self.bit("v2", index, word.1);
        let loaded = self.load_at(word, self.heap, &address);
        let masked = if self.random.percent(50) {
            let shifted = self.op("ushr", &loaded, &place);
            self.with("band", &shifted, self.mostly(1, &[3]))
        } else {
            let one = self.int(self.mostly(1, &[3]));
            let bit = self.op("ishl", &one, &place);
            self.op("band", &loaded, &bit)
        };
        self.with(self.random.pick(&["icmp ne", "icmp ne", "icmp eq"]), &masked, 0)
    }

    fn write_bit(&mut self, index: &str, word: (&str, i64), cond: &str) {
        let ((address, place), one) =
            (self.bit("v1", index, word.1), self.int(self.mostly(1, &[3])));
        let (bit, truth) = (self.op("ishl", &one, &place), self.def(format!("uextend.i64 {cond}")));
        let (hole, placed) = (self.def(format!("bnot {bit}")), self.op("ishl", &truth, &place));
        let update = |text: &mut Self, steps: &[(&str, &Name)]| {
            let old = text.load_at(word, text.heap, &address);
            let new = steps.iter().fold(old, |value, (opcode, by)| text.op(opcode, &value, by));
            text.store_at(word, text.heap, &new, &address);
            new
        };
        match self.random.below(6) {
            0 => update(self, &[(self.random.pick(&["bor", "bxor", "bor", "band"]), &placed)]),
            1 => update(self, &[("band", &hole), ("bor", &placed)]),
            2 => [("band", &hole), ("bxor", &placed)].map(|step| update(self, &[step])).concat(),
            form => self.branch(cond, |text, taken| {
                if taken || form == 3 {
                    update(
                        text,
                        &[if taken == (form != 5) { ("bor", &bit) } else { ("band", &hole) }],
                    );
                }
                one.clone()
            }),
        };
    }
}

fn frame(text: &mut Text) -> Name {
    let depth = text.random.pick(&[0, 0, 1]);
    text.most = if depth == 0 { 70 } else { 20 };
    text.in_frame(0, "v5", depth)
}

fn meter(text: &mut Text) -> Name {
    let down = text.random.percent(75);
    text.limits =
        vec![-1, 1 << 40, 1 << 40, text.random.between(0, 300), text.random.between(0, 3000)];
    text.most = 24;
    text.store_at(("i64", 8), text.frame, if down { "v6" } else { "v5" }, "v3");
    let inner = |text: &mut Text| {
        text.count("v5", |text, now| {
            let mut element = text.load("v0", &now[0]);
            if text.random.percent(30) {
                let cond = text.condition(&now[0]);
                element = text.branch(&cond, |text, taken| {
                    text.charge(text.mostly(down, &[!down]));
                    text.with("iadd", &element, taken.into())
                });
            }
            let sum = text.consume(&element, &now[0], &now[1]);
            text.charge(down);
            [sum, now[2].clone()]
        })
    };
    if text.random.percent(60) {
        return inner(text);
    }
    text.count("v5", |text, now| {
        text.charge(down);
        let sum = inner(text);
        [text.op("iadd", &now[1], &sum), now[2].clone()]
    })
}

/// A position that steps by the limit, and is divided by it.
fn groups(text: &mut Text) -> Name {
    text.limits = vec![0, 1, 2, 3, 8, 32, -1, -4, 1 << 58];
    let start = text.mostly(0, &[-3, -70, i64::MAX - 130]);
    let start = text.with("iadd", "v5", start);
    text.count(&start, |text, [i, sum, position]| {
        let step = text.mostly("v6", &["v5", "v4"]);
        let next = text.op("iadd", position, step);
        let row = text.op("imul", i, "v5");
        let dividend = match text.random.percent(50) {
            true => text.op("iadd", position, &row),
            false => position.clone(),
        };
        let group = text.op(text.random.pick(&["udiv", "sdiv"]), &dividend, "v6");
        [text.consume(&group, i, sum), next]
    })
}

/// A counter that is narrowed or tagged again at each step.
fn rewrapped(text: &mut Text) -> Name {
    let random = text.random;
    let (form, bits) = (random.below(7), random.pick(&[8, 8, 16, 32]));
    let tag_bits = if form == 6 { random.between(1, 3) } else { 0 };
    let wrap = |text: &mut Text, value: &str| match form {
        0 | 1 => text.with("band", value, (1 << bits) - 1),
        2 | 3 => {
            let narrow = text.def(format!("ireduce.i{bits} {value}"));
            text.def(format!("{}extend.i64 {narrow}", if form == 2 { "u" } else { "s" }))
        }
        4 | 5 => {
            let high = text.with("ishl", value, 64 - bits);
            text.with(if form == 4 { "ushr" } else { "sshr" }, &high, 64 - bits)
        }
        _ => {
            let shifted = text.with("ishl", value, tag_bits);
            text.with("bor", &shifted, text.mostly(1, &[0, 3]))
        }
    };
    let first = text.with("iadd", "v5", if bits == 8 { random.pick(&[0, 100, 250]) } else { 0 });
    let wrapped = wrap(text, &first);
    let (start, zero) = (text.mostly(wrapped, &[first]), text.int(0));
    let cycles = bits == 8 && form < 6 && random.percent(60);
    let payload = |text: &mut Text, word: &str| match tag_bits {
        0 => word.to_owned(),
        _ => text.with("sshr", word, tag_bits),
    };
    let test = |text: &mut Text, now: &[Name; 3]| {
        let index = payload(text, &now[0]);
        text.op(if cycles { "icmp ne" } else { "icmp slt" }, &index, "v4")
    };
    let [word, sum, _] = text.repeat([&start, &zero, &zero], test, |text, now| {
        let index = payload(text, &now[0]);
        let element = text.load("v0", &index);
        let value = text.op("iadd", &element, &now[0]);
        let (sum, stepped) = (text.consume(&value, &index, &now[1]), text.with("iadd", &index, 1));
        [wrap(text, &stepped), sum, now[2].clone()]
    });
    text.op("bxor", &word, &sum)
}

fn ring(text: &mut Text) -> Name {
    let random = text.random;
    (text.limits, text.most) = (vec![1, 4, 16, 17, 64, 64, 100, 128, 128], 260);
    let bound =
        if random.percent(60) { "v6".into() } else { text.int(random.pick(&[8, 64, 61, 128])) };
    let (step, carried) = (random.pick(&[1, 1, 1, 1, 2, -1]), random.percent(50));
    // An unsigned test sends a carried negative position a whole ring lower at each step.
    text.most_from_negative = Some(if carried { 6 } else { text.most });
    text.count("v5", |text, [i, sum, position]| {
        let moved = text.with("iadd", position, step);
        let next = if carried { text.wrapped(&moved, &bound, step) } else { moved };
        let index = |text: &mut Text| match carried {
            true => random.pick(&[position, position, &next]).clone(),
            false => {
                let shifted = text.with("iadd", position, random.pick(&[0, 0, 1, -9, 40]));
                text.wrapped(&shifted, &bound, step)
            }
        };
        let (head, element) = (index(text), text.load("v0", i));
        let old = text.load("v2", &head);
        if random.percent(60) {
            let tail = if random.percent(50) { head } else { index(text) };
            text.store(&element, "v2", &tail);
        }
        let mixed = text.op("iadd", &old, &element);
        [text.consume(&mixed, i, sum), next.clone()]
    })
}

fn bitmap(text: &mut Text) -> Name {
    let random = text.random;
    let word = random.pick(&[("i8", 1), ("i8", 1), ("i8", 1), ("i32", 4), ("i64", 8)]);
    text.most = 140;
    text.count("v5", |text, [i, sum, index]| {
        let mut cond = if random.percent(60) { text.read_bit(i, word) } else { text.condition(i) };
        if random.percent(50) {
            if random.percent(40) {
                let other = text.read_bit(i, word);
                cond = text.op("band", &cond, &other);
            }
            text.write_bit(i, word, &cond);
            return [sum.clone(), index.clone()];
        }
        let (element, zero) = (text.load("v0", i), text.int(0));
        let chosen = text.def(format!("select {cond}, {element}, {zero}"));
        [text.consume(&chosen, i, sum), index.clone()]
    })
}

fn regions(text: &mut Text) -> Name {
    text.limits = vec![0, 8, 64, 256, 1024, 1024];
    text.count("v5", |text, [i, sum, index]| {
        let address = text.address("v0", i, text.element.1);
        let end = text.with("iadd", &address, text.element.1);
        let mut regions = ["v0", "v1", "v2"];
        text.random.shuffle(&mut regions);
        let [first, second] = [regions[0], regions[1]].map(|start| {
            let limit = text.op("iadd", start, "v6");
            [text.op("icmp uge", &address, start), text.op("icmp ule", &end, &limit)]
        });
        let [inside, other] = [&first, &second].map(|[a, b]| text.op("band", a, b));
        if text.random.percent(50) {
            let either = text.op(text.mostly("bor", &["bxor", "band"]), &inside, &other);
            text.line(format!("trapz {either}, user3"));
        } else {
            text.branch(&inside, |text, taken| {
                second
                    .iter()
                    .filter(|_| !taken)
                    .for_each(|test| text.line(format!("trapz {test}, user3")));
                i.clone()
            });
        }
        let element = text.load_at(text.element, text.heap, &address);
        [text.consume(&element, i, sum), index.clone()]
    })
}

fn calls(text: &mut Text) -> Name {
    text.most = 40;
    text.count("v5", |text, [i, sum, index]| {
        let mut value = text.load("v0", i);
        for _ in 0..text.random.between(1, 3) {
            let argument = match text.random.below(6) {
                0 => text.load("v2", "v5"),
                _ => text.random.pick(&[&value, &value, i, sum, index]).clone(),
            };
            let call = |text: &mut Text| match text.random.below(12) {
                0 => text.def(format!("call fn2({argument})")),
                1..4 => {
                    let (low, most) = (text.with("band", &argument, 15), text.int(300));
                    let start = text.address("v1", &low, 1);
                    text.def(format!("call fn1({start}, {most})"))
                }
                _ => text.def(format!("call fn0({argument})")),
            };
            let result = if text.random.percent(15) {
                let cond = text.condition(i);
                text.branch(&cond, |text, taken| if taken { call(text) } else { argument.clone() })
            } else {
                call(text)
            };
            value = text.op("iadd", &value, &result);
        }
        [text.consume(&value, i, sum), index.clone()]
    })
}

/// The name of a template, and a case made from it.
pub fn case(random: &Random, flags: &str) -> (&'static str, String) {
    let (name, template) = random.weighted(TEMPLATES);
    let (has_regions, has_extent) = (random.percent(25), random.percent(25));
    let heap = [["notrap", "notrap region0"], ["", "region0"]]
        [usize::from(has_extent || random.percent(8))];
    let mut text = Text {
        random,
        text: HEAD.to_owned(),
        names: 0,
        heap: heap[usize::from(has_regions)],
        frame: if has_regions { "notrap region1" } else { "notrap" },
        element: random.pick(&[("i8", 1), ("i16", 2), ("i32", 4), ("i32", 4), ("i64", 8)]),
        limits: vec![0],
        most: 70,
        may_hit_frame: true,
        most_from_negative: None,
    };
    let result = template(&mut text);
    let mut lines = vec![format!("template: {name}"), format!("memory: {MEMORY}")];
    lines.extend(
        ["set: verify=1", "fact: pure fn0", "fact: read-only fn1", "fact: may-recurse false"]
            .map(Into::into),
    );
    lines.extend(random.percent(70).then(|| format!("set: force={}", random.between(1, 1 << 30))));
    lines.extend((!flags.is_empty()).then(|| format!("set: {flags}")));
    let region = if has_regions { "region0" } else { "none" };
    let extent = random.pick(&["param7 32768", "v7 4096*8"]);
    lines.extend(has_extent.then(|| format!("fact: extent {region} {extent}")));
    for _ in 0..10 {
        let first = 8192 + 8 * random.between(0, 8);
        let near =
            |apart| if random.percent(75) { apart } else { first + 8 * random.between(-6, 12) };
        let (second, third) = (near(16384), near(24576));
        let under = if text.may_hit_frame && random.percent(50) { second } else { first };
        let hits = !has_regions && random.percent(25) && (text.may_hit_frame || second == 16384);
        let frame = if hits { under + 8 * random.between(0, 4) } else { 512 };
        let (count, limit) = (super::calls::count(random, text.most), random.pick(&text.limits));
        let unusual = if text.most_from_negative.is_some() { -5 } else { 1 };
        let offset = random.pick(&[0, 0, 0, 8, 3, 15, 63, 64, 120, unusual]);
        let count = match text.most_from_negative {
            Some(most) if offset < 0 => count.min(most),
            _ => count,
        };
        lines.push(format!(
            "call: %kernel(mem+{first}, mem+{second}, mem+{third}, mem+{frame}, {count}, {offset}, {limit}, mem)"
        ));
    }
    let header: String = lines.iter().flat_map(|line| ["; ", line, "\n"]).collect();
    (name, format!("{header}{}    return {result}\n}}\n", text.text))
}
