//! Loops over a Wasm memory that mix scalars with whole and half-empty vectors.
//!
//! The drafting language has no vectors, so these are written as text. Three pointers walk the
//! memory, and the calls make them overlap, wrap and run off its end.

use crate::fuzz::random::Random;
use std::fmt::Write;

const MEMORY: i64 = 8192;
const VECTORS: [(&str, &str); 4] =
    [("f32x4", "f32"), ("i32x4", "i32"), ("f64x2", "f64"), ("i64x2", "i64")];

const HEAD: &str = "\
; fact: extent region0 param0 param1 sandbox 33554432
function %kernel(i64, i64, i32, i32, i32, i32) -> i64 {
    region0 = 0 \"heap\"
block0(v0: i64, v1: i64, v2: i32, v3: i32, v4: i32, v5: i32):
    v6 = iconst.i64 0
    v1000 = iconst.i64 BELOW
    v1001 = isub v0, v1000
    v1002 = iconst.i64 SPARE
    v1003 = isub v1, v1002
    jump block1(v2, v3, v4, v5, v6)
block1(v7: i32, v8: i32, v9: i32, v10: i32, v11: i64):
";

struct Body<'a> {
    random: &'a Random,
    text: String,
    count: usize,
    /// The vectors so far, each with its index in [`VECTORS`].
    vectors: Vec<(String, usize)>,
    /// The type of most of them.
    usual: usize,
    checks_bounds: bool,
    /// The values that indices are added to, and that the checks compare them with.
    base: &'static str,
    bound: &'static str,
}

impl Body<'_> {
    fn define(&mut self, instruction: String) -> String {
        self.count += 1;
        let name = format!("v{}", 11 + self.count);
        writeln!(self.text, "    {name} = {instruction}").expect("a string takes any text");
        name
    }

    fn plus(&mut self, value: &str, amount: i64) -> String {
        let amount = self.define(format!("iconst.i32 {amount}"));
        self.define(format!("iadd {value}, {amount}"))
    }

    /// An address `offset` bytes from one of the pointers.
    fn address(&mut self, pointer: i64, offset: i64, bytes: i64) -> String {
        let outside = if offset > 0 && self.random.percent(30) { offset } else { 0 };
        let index = self.plus(&format!("v{pointer}"), offset - outside);
        let index = self.define(format!("uextend.i64 {index}"));
        let mut address = self.define(format!("iadd {}, {index}", self.base));
        if self.checks_bounds {
            let size = self.define(format!("iconst.i64 {}", bytes + outside));
            let bound = self.define(format!("isub {}, {size}", self.bound));
            let beyond = self.define(format!("icmp ugt {index}, {bound}"));
            address = self.define(format!("select_spectre_guard {beyond}, v6, {address}"));
        }
        format!("{address}+{outside}")
    }

    fn anywhere(&mut self, bytes: i64) -> String {
        let step = self.random.pick(&[bytes, bytes, bytes, 4]);
        self.address(self.random.between(7, 9), step * self.random.between(-1, 3), bytes)
    }

    fn kind(&self) -> usize {
        if self.random.percent(85) { self.usual } else { self.random.below(VECTORS.len()) }
    }

    /// A recent vector, as type `ty`.
    fn operand(&mut self, ty: &str) -> String {
        let recent = &self.vectors[self.vectors.len().saturating_sub(4)..];
        let (name, kind) = self.random.pick(recent);
        if VECTORS[kind].0 == ty {
            name
        } else {
            self.define(format!("bitcast.{ty} little {name}"))
        }
    }

    fn scalar(&mut self, lane: &str) -> String {
        let address = self.anywhere(if lane.ends_with("32") { 4 } else { 8 });
        self.define(format!("load.{lane} little region0 {address}"))
    }

    fn load(&mut self) {
        let kind = self.random.pick(&[self.kind(), self.kind(), 3]);
        let (ty, lane) = VECTORS[kind];
        let instruction = match self.random.below(6) {
            0 | 1 => format!("load.{ty} little region0 {}", self.anywhere(16)),
            2 => format!("splat.{ty} {}", self.scalar(lane)),
            3 => format!(
                "vconst.{ty} {:#034x}",
                u128::from(self.random.bits()) * 0x1_0000_0003_0000_0001 % (1 << 126)
            ),
            _ => format!("scalar_to_vector.{ty} {}", self.scalar(lane)),
        };
        let name = self.define(instruction);
        self.vectors.push((name, kind));
    }

    fn compute(&mut self) {
        let (random, kind) = (self.random, self.kind());
        let (ty, lane) = VECTORS[kind];
        let instruction = match (random.below(10), lane.starts_with('f')) {
            (0, _) => {
                let size = random.pick(&[4, 4, 8, 2]);
                let starts = (0..16 / size).map(|_| random.below(32 / size) * size);
                let bytes: Vec<String> =
                    starts.flat_map(|at| at..at + size).map(|at| at.to_string()).collect();
                let (a, b) = (self.operand("i8x16"), self.operand("i8x16"));
                let shuffled = self.define(format!("shuffle {a}, {b}, [{}]", bytes.join(" ")));
                format!("bitcast.{ty} little {shuffled}")
            }
            (1, _) => format!(
                "insertlane {}, {}, {}",
                self.operand(ty),
                self.scalar(lane),
                random.below(2)
            ),
            (2, true) => format!("{} {}", random.pick(&["fneg", "fabs", "sqrt"]), self.operand(ty)),
            (2, false) => {
                format!("{} {}, v5", random.pick(&["ishl", "sshr", "ushr"]), self.operand(ty))
            }
            (_, is_float) => {
                let opcodes = if is_float {
                    ["fadd", "fsub", "fmul", "fmin"]
                } else {
                    ["iadd", "isub", "imul", "bxor"]
                };
                format!("{} {}, {}", random.pick(&opcodes), self.operand(ty), self.operand(ty))
            }
        };
        let name = self.define(instruction);
        self.vectors.push((name, kind));
    }

    fn store(&mut self) {
        let (random, pointer) = (self.random, self.random.between(7, 9));
        let (ty, bytes) = random.pick(&[
            ("i64x2", 8),
            ("i64x2", 8),
            ("f32x4", 4),
            ("i32x4", 4),
            ("i16x8", 2),
            ("i8x16", 16),
        ]);
        let (vector, first) = (self.operand(ty), random.between(-1, 2));
        for index in 0..random.between(1, (16 / bytes).min(4)) {
            let lane = if random.percent(80) { index } else { random.between(0, 16 / bytes - 1) };
            let value = if bytes == 16 {
                vector.clone()
            } else {
                self.define(format!("extractlane {vector}, {lane}"))
            };
            let address = self.address(pointer, (first + index) * bytes, bytes);
            writeln!(self.text, "    store little region0 {value}, {address}")
                .expect("a string takes any text");
        }
    }
}

/// The directives and the function of one case.
pub fn case(random: &Random, flags: &str) -> String {
    let (usual, checks_bounds) = (random.below(VECTORS.len()), random.percent(30));
    // The memory may lie across index 2^32, so that a part of a record wraps to its unmapped base.
    let below = if !checks_bounds && random.percent(20) { (1 << 32) - 2000 } else { 0 };
    // The checks may be stricter than the extent.
    let spare = random.pick(&[0, 0, MEMORY - 2040]);
    let head = HEAD.replace("BELOW", &below.to_string()).replace("SPARE", &spare.to_string());
    let mut body = Body {
        random,
        text: if below == 0 { head } else { head.replace(" sandbox 33554432", "") },
        count: 0,
        vectors: Vec::new(),
        usual,
        checks_bounds,
        base: if below == 0 { "v0" } else { "v1001" },
        bound: if spare == 0 { "v1" } else { "v1003" },
    };
    for _ in 0..random.between(1, 3) {
        (0..random.between(1, 3)).for_each(|_| body.load());
        (0..random.between(1, 4)).for_each(|_| body.compute());
        body.store();
    }
    let last = body.operand("i64x2");
    let last = body.define(format!("extractlane {last}, 0"));
    let hash = if random.percent(30) {
        body.define(format!("bxor v11, {last}"))
    } else {
        "v11".to_owned()
    };
    let step = random.pick(&[4, 8, 8, 16, 32, -8]);
    let [a, b, c] = ["v7", "v8", "v9"]
        .map(|pointer| body.plus(pointer, random.pick(&[step, step, step, 0, 16])));
    let left = body.plus("v10", -1);
    let mut text = format!(
        "; template: lanes\n; memory: {MEMORY}\n; set: force={}\n",
        random.between(1, 1000)
    );
    text += "; set: enable_nan_canonicalization=true\n; passes: pack\n";
    if !flags.is_empty() {
        text += &format!("; set: {flags}\n");
    }
    for _ in 0..10 {
        let near = random.pick(&[2000, 2000, 2000, 8, MEMORY - 80]);
        let [a, b, c] = [4000, 5000, 6000].map(|apart| {
            let apart = if below == 0 && spare == 0 { apart } else { apart / 2 - 1800 };
            let offset =
                if random.percent(45) { apart } else { near + 2 * random.between(-20, 20) };
            (offset + below) as i32
        });
        text +=
            &format!("; call: %kernel(mem, {MEMORY}, {a}, {b}, {c}, {})\n", random.between(1, 10));
    }
    let latch = format!("    brif {left}, block1({a}, {b}, {c}, {left}, {hash}), block2\n");
    format!("{text}{}{latch}block2:\n    return {hash}\n}}\n", body.text)
}
