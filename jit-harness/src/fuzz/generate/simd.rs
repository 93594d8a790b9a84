//! Loops that are vectorized already, as LLVM writes them for WebAssembly.
//!
//! Each iteration handles a few neighbouring elements, in the low lanes of its vectors. Most lanes
//! do alike, so the loop can be re-rolled; now and then one constant, offset or shuffle is spoiled.

use super::FILL;
use crate::fuzz::random::Random;
use cranelift_codegen::ir::Type;
use cranelift_codegen::ir::types::{F32, I8, I16, I32, I64};

/// A value's name, and the type of its lanes.
type Vector = (String, Type);

/// The names of the arrays, the loop's counter, and the scalar parameter.
const ARRAYS: [&str; 3] = ["v0", "v1", "v2"];
const COUNTER: &str = "v10";
const SCALAR: &str = "v5";

/// A vector that passes from each iteration to the next, as `i8x16`.
struct Carried {
    param: String,
    start: String,
    next: String,
}

struct Writer<'r> {
    random: &'r Random,
    /// Elements in an iteration.
    lanes: u32,
    /// The lines of the block being written, and those before and after the loop.
    lines: Vec<String>,
    before: Vec<String>,
    after: Vec<String>,
    values: u32,
    carried: Vec<Carried>,
    /// The scalars that the result is a hash of.
    results: Vec<String>,
    flags: &'static str,
    /// Without AVX, stock Cranelift folds an unaligned load into `cmpps`, and the original faults.
    may_compare_loads: bool,
}

fn whole(lane: Type) -> Type {
    lane.by(128 / lane.bits()).expect("a lane has at most 64 bits")
}

impl Writer<'_> {
    fn fresh(&mut self) -> String {
        self.values += 1;
        format!("v{}", self.values)
    }

    fn inst(&mut self, text: String) -> String {
        let name = self.fresh();
        self.lines.push(format!("{name} = {text}"));
        name
    }

    /// Writes into the lines that `place` picks.
    fn elsewhere<T>(
        &mut self,
        place: fn(&mut Self) -> &mut Vec<String>,
        write: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let body = std::mem::take(&mut self.lines);
        let result = write(self);
        let written = std::mem::replace(&mut self.lines, body);
        place(self).extend(written);
        result
    }

    /// 0, or seldom 1.
    fn spoil(&self) -> u32 {
        (self.random.below(150) == 0).into()
    }

    /// A type of which a vector holds all of an iteration's elements.
    fn lane_type(&self) -> Type {
        let types = [I8, I8, I16, I32, F32].into_iter().filter(|ty| ty.bits() * self.lanes <= 128);
        self.random.pick(&types.collect::<Vec<_>>())
    }

    fn cast(&mut self, value: &str, lane: Type) -> String {
        self.inst(format!("bitcast.{} little {value}", whole(lane)))
    }

    fn constant(&mut self, ty: Type, lane: impl Fn(u32) -> u64) -> String {
        let mask = u64::MAX >> (64 - ty.bits());
        let lanes = (0..128 / ty.bits()).map(|at| u128::from(lane(at) & mask) << (at * ty.bits()));
        let bits = lanes.sum::<u128>() ^ u128::from(self.spoil()) << ty.bits();
        self.inst(format!("vconst.{} {bits:#034x}", whole(ty)))
    }

    /// Lanes of type `ty`, counted through `a` and then `b`.
    fn shuffle(&mut self, a: &str, b: &str, ty: Type, pick: impl Fn(u32) -> u32) -> String {
        let (a, b, size) = (self.cast(a, I8), self.cast(b, I8), ty.bytes());
        let mut bytes: Vec<u32> = (0..16).map(|at| pick(at / size) * size + at % size).collect();
        bytes[self.random.below(8)] ^= u32::from(self.random.percent(4)) << self.random.below(4);
        let bytes: Vec<String> = bytes.iter().map(|byte| (byte % 32).to_string()).collect();
        let shuffled = self.inst(format!("shuffle {a}, {b}, [{}]", bytes.join(" ")));
        self.cast(&shuffled, ty)
    }

    fn carry(&mut self, start: String, next: impl FnOnce(&mut Self, &str) -> String) -> String {
        let (start, param) =
            (self.elsewhere(|w| &mut w.before, |w| w.cast(&start, I8)), self.fresh());
        let value = next(self, &param);
        let next = self.cast(&value, I8);
        self.carried.push(Carried { param, start, next });
        value
    }

    /// The address and offset of each of the iteration's elements, which are `step` bytes apart.
    fn addresses(&mut self, array: &str, step: u32, offset: u32) -> Vec<String> {
        let lanes = self.lanes;
        if lanes == 4 && self.random.percent(25) {
            let start =
                self.elsewhere(|w| &mut w.before, |w| w.constant(I32, |at| (at * step).into()));
            let mut indices = String::new();
            self.carry(start, |w, param| {
                indices = w.cast(param, I32);
                let stride = w.constant(I32, |_| (lanes * step).into());
                w.inst(format!("iadd {indices}, {stride}"))
            });
            let addresses = (0..lanes).map(|lane| {
                let index = self.inst(format!("extractlane {indices}, {lane}"));
                let index = self.inst(format!("uextend.i64 {index}"));
                format!("{}+{offset}", self.inst(format!("iadd {array}, {index}")))
            });
            return addresses.collect();
        }
        let stride = self.inst(format!("iconst.i64 {}", lanes * step));
        let index = self.inst(format!("imul {COUNTER}, {stride}"));
        let address = self.inst(format!("iadd {array}, {index}"));
        (0..lanes)
            .map(|lane| format!("{address}+{}", offset + lane * step + self.spoil()))
            .collect()
    }

    fn load(&mut self, ty: Type) -> String {
        let (array, flags, size) = (self.random.pick(&ARRAYS), self.flags, ty.bytes());
        let (fields, bytes) = (self.random.pick(&[1, 1, 1, 2, 3]), self.lanes * size);
        let at = self.addresses(array, fields * size, self.random.pick(&[0, 0, size]));
        match (fields, Type::int_with_byte_size(bytes as u16)) {
            (1, _) if bytes == 16 && ty.bits() > 8 && ty.is_int() && self.random.percent(30) => {
                let at = self.addresses(array, size / 2, 0);
                let sign = self.random.pick(&["u", "s"]);
                self.inst(format!("{sign}load{}x{} {flags} {}", ty.bits() / 2, self.lanes, at[0]))
            }
            (1, _) if bytes == 16 => self.inst(format!("load.{} {flags} {}", whole(ty), at[0])),
            (1, Some(packed)) => {
                let low = self.inst(format!("load.{packed} {flags} {}", at[0]));
                let vector = self.inst(format!("scalar_to_vector.{} {low}", whole(packed)));
                self.cast(&vector, ty)
            }
            _ => at.iter().zip(0..).fold(String::new(), |vector, (at, lane)| {
                let scalar = self.inst(format!("load.{ty} {flags} {at}"));
                self.inst(match lane {
                    0 => format!("splat.{} {scalar}", whole(ty)),
                    _ => format!("insertlane {vector}, {scalar}, {lane}"),
                })
            }),
        }
    }

    fn invariant(&mut self, ty: Type) -> String {
        let value = self.random.pick(&[0, 1, 3, 127, 255, -1, -128, 0x4049_0fdb]) as u64;
        if ty.is_float() || self.random.percent(60) {
            return self.constant(ty, |_| if ty.is_float() { 0x4049_0fdb } else { value });
        }
        let scalar = self.inst(format!("ireduce.{ty} {SCALAR}"));
        self.inst(format!("splat.{} {scalar}", whole(ty)))
    }

    fn value(&mut self, ty: Type, depth: u32) -> String {
        let (random, lanes) = (self.random, self.lanes);
        let Some(depth) = depth.checked_sub(1) else { return self.load(ty) };
        match random.below(12) {
            0..=2 => {
                let from = self.lane_type();
                let value = self.value(from, depth);
                self.converted((value, from), ty)
            }
            3 => {
                let [a, b] = [depth, 0].map(|depth| self.value(ty, depth));
                let mask = match ty.is_float() {
                    true => {
                        let [a, b] = [&a, &b].map(|value| match self.may_compare_loads {
                            true => value.clone(),
                            false => self.inst(format!("fabs {value}")),
                        });
                        self.inst(format!("fcmp {} {a}, {b}", random.pick(&["lt", "ge", "ne"])))
                    }
                    false => {
                        self.inst(format!("icmp {} {a}, {b}", random.pick(&["slt", "ugt", "eq"])))
                    }
                };
                let (mask, other) = (self.cast(&mask, ty), self.invariant(ty));
                self.inst(match random.below(3) {
                    0 => format!("band {mask}, {other}"),
                    _ => format!("bitselect {mask}, {a}, {}", random.pick(&[b, other])),
                })
            }
            4 if ty.is_int() => {
                let (value, by) = (self.value(ty, depth), random.below(40));
                let by = self.inst(format!("iconst.i32 {by}"));
                self.inst(format!("{} {value}, {by}", random.pick(&["ishl", "ushr", "sshr"])))
            }
            5 => {
                let (value, count) = (self.value(ty, depth), 128 / ty.bits());
                let start = self.elsewhere(|w| &mut w.before, |w| w.invariant(ty));
                let mut previous = String::new();
                self.carry(start, |w, param| {
                    let pick = |lane| if lane == 0 { lanes - 1 } else { count + lane - 1 };
                    previous = w.shuffle(param, &value, ty, pick);
                    value.clone()
                });
                if random.percent(50) {
                    let last = random.pick(&[lanes - 1, lanes - 1, lanes - 1, 0]);
                    self.elsewhere(|w| &mut w.after, |w| w.report(&value, ty, last));
                }
                previous
            }
            _ => {
                let a = self.value(ty, depth);
                let b =
                    if random.percent(35) { self.invariant(ty) } else { self.value(ty, depth / 2) };
                let all = "iadd isub band bor bxor smin umax";
                let opcodes = match ty {
                    F32 => "fadd fsub fmul fmin".to_owned(),
                    I32 => format!("{all} imul imul imul"),
                    I16 => format!("{all} imul imul sadd_sat usub_sat avg_round"),
                    _ => format!("{all} uadd_sat ssub_sat avg_round"),
                };
                self.inst(format!(
                    "{} {a}, {b}",
                    random.pick(&opcodes.split(' ').collect::<Vec<_>>())
                ))
            }
        }
    }

    fn converted(&mut self, (value, from): Vector, to: Type) -> String {
        let sign = self.random.pick(&["s", "u"]);
        let step = match (from, from.bits().cmp(&to.bits())) {
            _ if from == to => return value,
            (F32, _) => (self.inst(format!("fcvt_to_sint_sat.i32x4 {value}")), I32),
            (_, std::cmp::Ordering::Equal) => {
                (self.inst(format!("fcvt_from_sint.f32x4 {value}")), F32)
            }
            (_, std::cmp::Ordering::Less) => {
                (self.inst(format!("{sign}widen_low {value}")), if from == I8 { I16 } else { I32 })
            }
            _ => {
                let half = if from == I32 { I16 } else { I8 };
                match self.random.percent(50) {
                    true => (self.inst(format!("{sign}narrow {value}, {value}")), half),
                    false => (self.shuffle(&value, &value, half, |lane| 2 * lane), half),
                }
            }
        };
        self.converted(step, to)
    }

    fn report(&mut self, vector: &str, ty: Type, lane: u32) {
        let vector = self.cast(vector, ty.as_int());
        let scalar = self.inst(format!("extractlane {vector}, {lane}"));
        let wide = self.inst(format!("uextend.i64 {scalar}"));
        self.results.push(wide);
    }

    fn store(&mut self, array: &str, fields: u32, field: u32, ty: Type) {
        let (value, flags, size) =
            (self.value(ty, self.random.below(4) as u32), self.flags, ty.bytes());
        let at = self.addresses(array, fields * size, field * size);
        let (value, at) = match (fields, Type::int_with_byte_size((self.lanes * size) as u16)) {
            (1, _) if self.lanes * size == 16 => {
                return self.lines.push(format!("store {flags} {value}, {}", at[0]));
            }
            (1, Some(packed)) => (self.cast(&value, packed), &at[..1]),
            _ => (value, &at[..]),
        };
        for (lane, at) in at.iter().enumerate() {
            let scalar = self.inst(format!("extractlane {value}, {lane}"));
            self.lines.push(format!("store {flags} {scalar}, {at}"));
        }
    }

    /// A vector of sums, and the shuffles that add up its lanes after the loop.
    fn sum(&mut self) {
        let (random, mut count) = (self.random, self.lanes);
        let ty = Type::int((128 / count) as u16).expect("there are 4 to 16 lanes");
        let opcodes = ["iadd", "iadd", "iadd", "smax", "umin", "bxor"];
        let (opcode, mut term) = (random.pick(&opcodes), self.value(ty, random.below(3) as u32));
        if ty == I32 && random.percent(40) {
            let factors = [0, 1].map(|_| random.pick(&[I8, I16])).map(|narrow| {
                let loaded = self.load(narrow);
                self.converted((loaded, narrow), ty)
            });
            term = self.inst(format!("imul {}, {}", factors[0], factors[1]));
        }
        let start = self.elsewhere(|w| &mut w.before, |w| w.invariant(ty));
        let mut total = self.carry(start, |w, param| {
            let so_far = w.cast(param, ty);
            w.inst(format!("{opcode} {so_far}, {term}"))
        });
        self.elsewhere(
            |w| &mut w.after,
            |w| {
                while count > 1 && random.percent(97) {
                    count /= 2;
                    let by = if random.percent(97) { count } else { 1 };
                    let upper =
                        w.shuffle(
                            &total,
                            &total,
                            ty,
                            |lane| if lane < count { lane + by } else { 0 },
                        );
                    if random.percent(3) {
                        w.report(&total, ty, 1);
                    }
                    let opcode = if random.percent(97) { opcode } else { random.pick(&opcodes) };
                    total = w.inst(format!("{opcode} {total}, {upper}"));
                }
                w.report(&total, ty, 0);
            },
        );
    }

    /// The function around the loop, which an outer one repeats if `nested`.
    fn function(mut self, nested: bool) -> String {
        let hash = self.elsewhere(
            |w| &mut w.after,
            |w| {
                let factor = w.inst(format!("iconst.{I64} 31"));
                std::mem::take(&mut w.results).iter().fold("v8".to_owned(), |hash, result| {
                    let scaled = w.inst(format!("imul {hash}, {factor}"));
                    w.inst(format!("iadd {scaled}, {result}"))
                })
            },
        );
        let list = |each: fn(&Carried) -> String| self.carried.iter().map(each).collect::<String>();
        let [before, body, after] =
            [&self.before, &self.lines, &self.after].map(|lines| lines.join("\n    "));
        let again = match nested {
            true => format!("v14 = icmp ult v13, v4\n    brif v14, block1(v13, {hash}), block4"),
            false => "jump block4".to_owned(),
        };
        format!(
            "function %kernel(i64, i64, i64, i64, i64, i64) -> i64 {{
    region0 = 0 \"heap\"
block0(v0: i64, v1: i64, v2: i64, v3: i64, v4: i64, v5: i64):
    v6 = iconst.i64 0
    v9 = iconst.i64 1
    jump block1(v6, v6)
block1(v7: i64, v8: i64):
    {before}
    jump block2(v6{})
block2({COUNTER}: i64{}):
    {body}
    v11 = iadd {COUNTER}, v9
    v12 = icmp ult v11, v3
    brif v12, block2(v11{}), block3
block3:
    {after}
    v13 = iadd v7, v9
    {again}
block4:
    return {hash}
}}
",
            list(|carried| format!(", {}", carried.start)),
            list(|carried| format!(", {}: i8x16", carried.param)),
            list(|carried| format!(", {}", carried.next)),
        )
    }
}

/// A whole case file. `flags` are as for [`generate`](super::generate).
pub fn case(random: &Random, flags: &str) -> String {
    let faults = random.percent(8);
    let mut writer = Writer {
        random,
        lanes: random.pick(&[4, 4, 4, 8, 16]),
        lines: Vec::new(),
        before: Vec::new(),
        after: Vec::new(),
        values: 20,
        carried: Vec::new(),
        results: Vec::new(),
        flags: if faults { "little region0" } else { "notrap little region0" },
        may_compare_loads: !flags.contains("has_avx=false"),
    };
    for _ in 0..random.pick(&[1, 1, 2]) {
        let (array, ty, fields) =
            (random.pick(&ARRAYS), writer.lane_type(), random.pick(&[1, 1, 2, 3]));
        match random.percent(40) {
            true => writer.sum(),
            false => (0..fields).for_each(|field| writer.store(array, fields, field, ty)),
        }
    }
    let mut lines = vec!["template: vector-input".to_owned()];
    lines.extend(random.percent(70).then(|| format!("set: force={}", random.between(1, 1 << 30))));
    lines.push(format!("set: enable_nan_canonicalization=true {flags}"));
    lines.push("setup: %fill(mem, end, 0xbfffffffbfffffff, 0, 0)".to_owned());
    for _ in 0..6 {
        let (first, near) = (4 * random.between(2048, 3072), random.percent(40));
        let others =
            [1, 2].map(|at| first + if near { 4 * random.between(-12, 12) } else { at * 8192 });
        let last =
            if faults && random.percent(50) { 65536 - random.between(1, 90) } else { others[1] };
        let (count, rows) = (random.pick(&[1, 2, 3, 4, 5, 9, 17, 40]), random.between(1, 3));
        let arrays = format!("mem+{first}, mem+{}, mem+{last}", others[0]);
        lines.push(format!("call: %kernel({arrays}, {count}, {rows}, {:#x})", random.bits()));
    }
    let header: String = lines.iter().flat_map(|line| ["; ", line, "\n"]).collect();
    format!("{header}{}\n{FILL}", writer.function(random.percent(40)))
}
