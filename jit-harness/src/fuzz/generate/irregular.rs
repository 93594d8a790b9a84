//! Loops whose addresses depend on data: filters with a running position, loads through an index,
//! and accesses through a choice of pointers.
//!
//! The drafting language bounds every index, so these are written as text. The calls put the three
//! arrays apart, on each other's heels and, where accesses may fault, against the end of memory.

use crate::fuzz::random::Random;
use std::fmt::Write;

const MEMORY: i64 = 16384;
/// The parameters that point at the output, the input and the table.
const OUT: &str = "v2";
const IN: &str = "v3";
const TABLE: &str = "v4";

/// How addresses are formed, and what is promised of them.
#[derive(Clone, Copy, PartialEq)]
enum Front {
    Trusting,
    Trapping,
    WithExtent,
    Wasm,
    CheckedWasm,
}

/// The values that pass between iterations: a running position, a hash and a meter.
type State = [String; 3];

/// Writes one iteration. All that it draws comes from `random`, so copies with one seed are alike.
type Iteration = fn(&mut Body, &Random, &str, State) -> State;

struct Body {
    text: String,
    count: usize,
    front: Front,
    /// The type of the running position.
    position: &'static str,
}

impl Body {
    fn line(&mut self, line: String) {
        writeln!(self.text, "    {line}").expect("a string takes any text");
    }

    fn fresh(&mut self, prefix: &str) -> String {
        self.count += 1;
        format!("{prefix}{}", 20 + self.count)
    }

    fn define(&mut self, instruction: String) -> String {
        let name = self.fresh("v");
        self.line(format!("{name} = {instruction}"));
        name
    }

    fn with(&mut self, opcode: &str, value: &str, ty: &str, constant: i64) -> String {
        let constant = self.define(format!("iconst.{ty} {constant}"));
        self.define(format!("{opcode} {value}, {constant}"))
    }

    /// The flags and the address of an element.
    fn element(&mut self, array: &str, index: &str, bytes: i64) -> (&'static str, String) {
        if !matches!(self.front, Front::Wasm | Front::CheckedWasm) {
            let start = self.define(format!("uextend.i64 {array}"));
            let start = self.define(format!("iadd v0, {start}"));
            let index = self.define(format!("sextend.i64 {index}"));
            let offset = self.with("imul", &index, "i64", bytes);
            let flags = if self.front == Front::Trusting { "notrap" } else { "region0" };
            return (flags, self.define(format!("iadd {start}, {offset}")));
        }
        let offset = self.with("ishl", index, "i32", bytes.ilog2().into());
        let offset = self.define(format!("iadd {array}, {offset}"));
        let offset = self.define(format!("uextend.i64 {offset}"));
        let mut address = self.define(format!("iadd v0, {offset}"));
        if self.front == Front::CheckedWasm {
            let bound = self.with("isub", "v1", "i64", bytes);
            let beyond = self.define(format!("icmp ugt {offset}, {bound}"));
            let null = self.define("iconst.i64 0".to_owned());
            address = self.define(format!("select_spectre_guard {beyond}, {null}, {address}"));
        }
        ("little region0", address)
    }

    fn load(&mut self, array: &str, index: &str, bytes: i64) -> String {
        let (flags, address) = self.element(array, index, bytes);
        let opcode = ["uload8.i32", "sload16.i32", "load.i32", "load.i64"][bytes.ilog2() as usize];
        let value = self.define(format!("{opcode} {flags} {address}"));
        if bytes == 8 { self.define(format!("ireduce.i32 {value}")) } else { value }
    }

    fn store(&mut self, value: &str, array: &str, index: &str, bytes: i64) {
        let (flags, address) = self.element(array, index, bytes);
        let opcode = ["istore8", "istore16", "store", "store"][bytes.ilog2() as usize];
        let value = if bytes == 8 { &self.define(format!("uextend.i64 {value}")) } else { value };
        self.line(format!("{opcode} {flags} {value}, {address}"));
    }

    fn store_at(&mut self, value: &str, array: &str, position: &str, bytes: i64) {
        let index = match self.position {
            "i32" => position.to_owned(),
            _ => self.define(format!("uextend.i32 {position}")),
        };
        self.store(value, array, &index, bytes);
    }

    /// A test that about `v6` of 256 values pass.
    fn test(&mut self, value: &str) -> String {
        let low = self.with("band", value, "i32", 255);
        self.define(format!("icmp ult {low}, v6"))
    }

    fn hashed(&mut self, hash: &str, value: &str) -> String {
        let spread = self.with("imul", hash, "i32", 31);
        self.define(format!("bxor {spread}, {value}"))
    }
}

fn width(random: &Random) -> i64 {
    random.pick(&[1, 2, 4, 4, 4, 8])
}

/// `if test(in[i]) { ... }`, with a few statements of any kind in the arm.
fn branching_filter(body: &mut Body, random: &Random, i: &str, state: State) -> State {
    let ([mut position, mut hash, mut meter], bytes) = (state, width(random));
    let value = body.load(IN, i, bytes);
    if random.percent(30) {
        meter = body.with("iadd", &meter, "i32", 3);
    }
    if random.percent(8) {
        hash = body.hashed(&hash, i);
    }
    let (test, [arm, join]) = (body.test(&value), [(); 2].map(|()| body.fresh("block")));
    body.line(format!("brif {test}, {arm}, {join}({position}, {hash}, {meter})\n{arm}:"));
    for _ in 0..random.between(1, 3) {
        match random.below(12) {
            0..6 => {
                let (stored, own) = (random.pick(&[i, &value]), width(random));
                body.store_at(stored, OUT, &position, random.pick(&[bytes, own]));
                position = body.with("iadd", &position, body.position, random.pick(&[1, 1, 1, 2]));
            }
            6 | 7 => {
                let index = body.with("iadd", i, "i32", random.pick(&[-1, 0, 1, 5, 63, 64]));
                hash = body.hashed(&hash, &value);
                body.store(&hash, random.pick(&[IN, OUT, OUT]), &index, bytes);
            }
            8 => hash = body.hashed(&hash, random.pick(&[&value, &meter])),
            9 => meter = body.with("iadd", &meter, "i32", 5),
            _ => {
                let rare = body.with("band", &hash, "i32", 0x3f0);
                body.line(format!("trapz {rare}, user1"));
                hash = body.hashed(&hash, &value);
            }
        }
    }
    let ([a, b, c], ty) = ([(); 3].map(|()| body.fresh("v")), body.position);
    body.line(format!(
        "jump {join}({position}, {hash}, {meter})\n{join}({a}: {ty}, {b}: i32, {c}: i32):"
    ));
    [a, b, c]
}

/// `out[count] = x; count += test(in[i])`, with the store on either side of the load.
fn overwriting_filter(body: &mut Body, random: &Random, i: &str, state: State) -> State {
    let ([position, mut hash, meter], bytes) = (state, width(random));
    let (stores_first, own) = (random.percent(50), width(random));
    let stored_bytes = random.pick(&[bytes, bytes, own]);
    if stores_first {
        body.store_at(i, OUT, &position, stored_bytes);
    }
    let value = body.load(IN, i, bytes);
    if !stores_first && random.percent(30) {
        let (test, other) = (body.test(&value), body.load(TABLE, i, bytes));
        let either = body.define(format!("select {test}, {value}, {other}"));
        body.store_at(&either, OUT, &position, stored_bytes);
    } else if !stores_first {
        body.store_at(&value, OUT, &position, stored_bytes);
    }
    if random.percent(25) {
        body.store_at(&value, TABLE, &position, width(random));
    }
    let test = body.test(&value);
    if random.percent(20) {
        let other = body.load(TABLE, i, bytes);
        let next = body.hashed(&hash, &other);
        hash = body.define(format!("select {test}, {next}, {hash}"));
    }
    let step = match body.position {
        "i8" => test,
        ty => body.define(format!("uextend.{ty} {test}")),
    };
    [body.define(format!("iadd {position}, {step}")), hash, meter]
}

/// A filter whose position has a Spectre guard of its own: one that masks the index, or one that
/// makes the address null and may go by the data.
fn guarded_position(body: &mut Body, random: &Random, i: &str, state: State) -> State {
    let [position, hash, meter] = state;
    let value = body.load(IN, i, 1);
    let wide = body.define(format!("uextend.i64 {position}"));
    let (zero, out) =
        (body.define("iconst.i64 0".into()), body.define(format!("uextend.i64 {OUT}")));
    let out = body.define(format!("iadd v0, {out}"));
    let address = if random.percent(50) {
        let beyond = body.with("icmp uge", &wide, "i64", random.pick(&[100, 200]));
        let index = body.define(format!("select_spectre_guard {beyond}, {zero}, {wide}"));
        body.define(format!("iadd {out}, {index}"))
    } else {
        let beyond = match random.percent(50) {
            true => body.with("icmp uge", &value, "i32", 254),
            false => body.with("icmp uge", &wide, "i64", 300),
        };
        let address = body.define(format!("iadd {out}, {wide}"));
        body.define(format!("select_spectre_guard {beyond}, {zero}, {address}"))
    };
    body.line(format!("istore8 region0 {i}, {address}"));
    let (test, stays) = (body.test(&value), position.clone());
    let next = body.with("iadd", &position, body.position, 1);
    [body.define(format!("select {test}, {next}, {stays}")), hash, meter]
}

/// `out[i] = table[f(in[i])] * 3 + i`.
fn lookup(body: &mut Body, random: &Random, i: &str, state: State) -> State {
    let [position, mut hash, meter] = state;
    if random.percent(12) {
        body.store(i, OUT, i, 4);
    }
    let index = body.load(IN, i, width(random));
    let index = body.with("band", &index, "i32", random.pick(&[7, 15, 63, 255]));
    let index = match random.below(5) {
        0 => body.define(format!("ineg {index}")),
        1 => body.with("iadd", &index, "i32", -4),
        _ => index,
    };
    let value = body.load(TABLE, &index, width(random));
    if random.percent(15) {
        body.load(TABLE, &index, 8);
    }
    if random.percent(20) {
        hash = body.define(format!("iadd {hash}, {value}"));
    }
    let value = body.with("imul", &value, "i32", 3);
    let value = body.define(format!("iadd {value}, {i}"));
    let place = if random.percent(15) { &body.define(format!("ineg {i}")) } else { i };
    body.store(&value, OUT, place, width(random));
    [position, hash, meter]
}

/// `out[i] = (test ? in : table)[i]`, or a store through such a choice.
fn chosen_pointer(body: &mut Body, random: &Random, i: &str, state: State) -> State {
    let bytes = width(random);
    let own = body.load(OUT, i, bytes);
    let test = body.test(random.pick(&[i, &own, &own]));
    let array = body.define(format!("select {test}, {IN}, {TABLE}"));
    if random.percent(30) {
        body.store(&own, &array, i, bytes);
    } else {
        let value = body.load(&array, i, bytes);
        let sum = body.define(format!("iadd {own}, {value}"));
        body.store(&sum, OUT, i, bytes);
    }
    state
}

fn call(random: &Random, front: Front, copies: i64) -> String {
    let count = random.pick(&[9, 40, 64, 65, 128, 129, 200, 200]) / copies * copies;
    let at_end = front != Front::Trusting && random.percent(35);
    let near = if at_end { MEMORY - random.pick(&[16, 64, 300, 800]) } else { 6000 };
    let arrays = [3000, 6000, 10000].map(|apart| {
        let gap = random.pick(&[0, 1, 4, 4, 8, 32]) * random.between(-9, 9);
        if random.percent(45) { apart } else { near + gap }
    });
    let ([out, input, table], limit) = (arrays, random.pick(&[0, 12, 128, 128, 220, 256]));
    let first = random.pick(&[0, 0, 0, 240]);
    format!("; call: %kernel(mem, {MEMORY}, {out}, {input}, {table}, {count}, {limit}, {first})\n")
}

/// The template's name, and the directives and the function of one case.
pub fn case(random: &Random, flags: &str) -> (&'static str, String) {
    use Front::*;
    let (name, iteration) = random.weighted::<(&str, Iteration)>(&[
        (4, ("branching-filter", branching_filter)),
        (3, ("overwriting-filter", overwriting_filter)),
        (1, ("guarded-position", guarded_position)),
        (3, ("lookup", lookup)),
        (1, ("chosen-pointer", chosen_pointer)),
    ]);
    let front =
        random.pick(&[Trusting, Trusting, Trapping, WithExtent, Wasm, Wasm, Wasm, CheckedWasm]);
    let ty = random.pick(&["i32", "i32", "i32", "i16", "i8"]);
    let mut body = Body { text: String::new(), count: 0, front, position: ty };
    let (copies, seed) = (random.pick(&[1, 1, 1, 2, 4]), random.bits());
    let mut state = ["v11", "v12", "v13"].map(str::to_owned);
    for copy in 0..copies {
        let i = body.with("iadd", "v10", "i32", copy);
        state = iteration(&mut body, &Random::new(seed, 0), &i, state);
    }
    let next = body.with("iadd", "v10", "i32", copies);
    let more = body.define(format!("icmp slt {next}, v5"));
    let [position, hash, meter] = state;

    let mut text = format!("; template: {name}\n; memory: {MEMORY}\n; set: verify=1\n");
    if random.percent(75) {
        text += &format!("; set: force={}\n", random.between(1, 1 << 30));
    }
    if !flags.is_empty() {
        text += &format!("; set: {flags}\n");
    }
    text.extend((0..10).map(|_| call(random, front, copies)));
    text += match front {
        Trusting | Trapping => "",
        WithExtent => "; fact: extent region0 param0 param1\n",
        Wasm => "; fact: extent region0 param0 param1 sandbox 33554432\n",
        CheckedWasm => "; fact: extent region0 param0 param1 sandbox 0\n",
    };
    let first = if ty == "i32" { "iadd v7, v8".to_owned() } else { format!("ireduce.{ty} v7") };
    text += &format!(
        "function %kernel(i64, i64, i32, i32, i32, i32, i32, i32) -> {ty}, i32, i32 {{
    region0 = 0 \"heap\"
block0(v0: i64, v1: i64, v2: i32, v3: i32, v4: i32, v5: i32, v6: i32, v7: i32):
    v8 = iconst.i32 0
    v9 = {first}
    jump block1(v8, v9, v5, v8)
block1(v10: i32, v11: {ty}, v12: i32, v13: i32):
{}    brif {more}, block1({next}, {position}, {hash}, {meter}), block2
block2:
    return {position}, {hash}, {meter}
}}
",
        body.text
    );
    (name, text)
}
