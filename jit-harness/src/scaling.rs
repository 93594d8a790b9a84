//! Functions that are large in one dimension each, to show that cost grows in proportion.

use cranelift_codegen::ir::Function;
use std::fmt::Write;

/// One dimension.
pub struct Shape {
    pub name: &'static str,
    /// The largest size that is measured.
    pub largest: usize,
    write: fn(&mut Writer, usize),
}

pub const SHAPES: &[Shape] = &[
    Shape { name: "loops in a function", largest: 20_000, write: in_a_row },
    Shape {
        name: "loops in a loop",
        largest: 20_000,
        write: |w, count| w.counted(|w, _| in_a_row(w, count)),
    },
    Shape { name: "depth of a nest", largest: 20_000, write: nested },
    Shape { name: "instructions in a loop", largest: 200_000, write: arithmetic },
    Shape { name: "exits from a loop", largest: 20_000, write: exits },
    Shape { name: "accesses in a loop", largest: 20_000, write: accesses },
    // The sizes above pass the budget for one loop; these stay below it, where the analyses run.
    Shape { name: "instructions, within budget", largest: 1400, write: arithmetic },
    Shape { name: "exits, within budget", largest: 300, write: exits },
    Shape { name: "accesses, within budget", largest: 600, write: accesses },
    Shape { name: "depth, within budget", largest: 200, write: nested },
];

/// Shapes that gain from a fast copy again and again, and so press on the budgets.
pub const COSTLY: &[Shape] = &[
    Shape { name: "64x64x64 products in a function", largest: 1000, write: constant_products },
    Shape { name: "loops over 100 memories", largest: 10_000, write: many_memories },
    Shape { name: "nests of depth 8", largest: 500, write: deep_nests },
];

/// One function of a module in which each is a matrix product.
pub const PRODUCT: Shape =
    Shape { name: "functions of one product", largest: 3000, write: |w, _| product(w, 2) };

const MEMORIES: usize = 100;

impl Shape {
    /// The function at this size.
    pub fn build(&self, size: usize) -> Function {
        let mut writer =
            Writer { text: String::new(), values: 4, blocks: 1, regions: 0, headers: Vec::new() };
        (self.write)(&mut writer, size);
        let regions = (0..writer.regions).map(|n| format!("region{n} = {n} \"memory\"\n"));
        let regions: String = regions.collect();
        let text = format!(
            "function %large(i64, i64, i64) {{\n{regions}block0(v0: i64, v1: i64, v2: i64):\n\
             v3 = iconst.i64 0\nv4 = iconst.i64 8\n{}jump block1\nblock1:\nreturn\n}}",
            writer.text
        );
        cranelift_reader::parse_functions(&text).expect("valid CLIF").swap_remove(0)
    }
}

/// Writes the body of a function in which `v0` and `v1` are arrays of `v2` bytes, `v3` is 0, `v4`
/// is 8, and `block1` returns.
struct Writer {
    text: String,
    /// The highest numbers in use.
    values: usize,
    blocks: usize,
    /// How many alias regions are in use.
    regions: usize,
    /// The headers of the open loops.
    headers: Vec<usize>,
}

impl Writer {
    fn fresh(&mut self) -> usize {
        self.values += 1;
        self.values
    }

    /// Branches to `target` if `condition` holds, and otherwise goes on in a new block.
    fn branch(&mut self, condition: usize, target: &str) {
        self.blocks += 1;
        let next = self.blocks;
        self.line(format_args!("brif v{condition}, {target}, block{next}\nblock{next}:"));
    }

    fn line(&mut self, line: std::fmt::Arguments) {
        writeln!(self.text, "{line}").expect("a string takes any text");
    }

    fn value(&mut self, instruction: std::fmt::Arguments) -> usize {
        let value = self.fresh();
        self.line(format_args!("v{value} = {instruction}"));
        value
    }

    /// Starts a loop. Returns its counter.
    fn open(&mut self) -> usize {
        let i = self.fresh();
        self.blocks += 1;
        let header = self.blocks;
        self.headers.push(header);
        self.line(format_args!("jump block{header}(v3)\nblock{header}(v{i}: i64):"));
        i
    }

    fn close(&mut self, i: usize) {
        self.close_at(i, 2);
    }

    fn close_at(&mut self, i: usize, bound: usize) {
        let next = self.value(format_args!("iadd v{i}, v4"));
        let more = self.value(format_args!("icmp ult v{next}, v{bound}"));
        let header = self.headers.pop().expect("an open loop");
        self.branch(more, &format!("block{header}(v{next})"));
    }

    fn counted(&mut self, body: impl FnOnce(&mut Self, usize)) {
        let i = self.open();
        body(self, i);
        self.close(i);
    }

    /// `v0[i] = update(v1[i])`.
    fn map(&mut self, i: usize, update: impl FnOnce(&mut Self, usize) -> usize) {
        let [to, from] = [0, 1].map(|array| self.value(format_args!("iadd v{array}, v{i}")));
        let old = self.value(format_args!("load.i64 notrap v{from}"));
        let new = update(self, old);
        self.line(format_args!("store notrap v{new}, v{to}"));
    }
}

fn increment(w: &mut Writer, i: usize) {
    w.map(i, |w, old| w.value(format_args!("iadd v{old}, v4")));
}

fn in_a_row(w: &mut Writer, count: usize) {
    (0..count).for_each(|_| w.counted(increment));
}

fn nested(w: &mut Writer, depth: usize) {
    let counters: Vec<usize> = (0..depth).map(|_| w.open()).collect();
    increment(w, counters[depth - 1]);
    counters.into_iter().rev().for_each(|i| w.close(i));
}

/// One long chain, on the counter and then on data, so that a recursive walk would overflow.
fn arithmetic(w: &mut Writer, count: usize) {
    w.counted(|w, i| {
        w.map(i, |w, old| {
            let sum = (0..count / 2).fold(i, |last, _| w.value(format_args!("iadd v{last}, v{i}")));
            let opcodes = ["bxor", "iadd"].into_iter().cycle().take(count / 2);
            opcodes.fold(sum, |last, opcode| w.value(format_args!("{opcode} v{last}, v{old}")))
        });
    });
}

fn exits(w: &mut Writer, count: usize) {
    w.counted(|w, i| {
        for exit in 0..count {
            let limit = w.value(format_args!("iconst.i64 {}", 1000 + exit));
            let leaves = w.value(format_args!("icmp ugt v{i}, v{limit}"));
            w.branch(leaves, "block1");
        }
        increment(w, i);
    });
}

fn accesses(w: &mut Writer, count: usize) {
    w.counted(|w, i| {
        let [to, from] = [0, 1].map(|array| w.value(format_args!("iadd v{array}, v{i}")));
        for offset in (0..).step_by(64).take(count / 2) {
            let value = w.value(format_args!("load.i64 notrap v{from}+{offset}"));
            w.line(format_args!("store notrap v{value}, v{to}+{offset}"));
        }
    });
}

/// `v0 += v1 * v1`, for square matrices of `f64` whose rows have as many bytes as the value `row`.
fn product(w: &mut Writer, row: usize) {
    let three = w.value(format_args!("iconst.i64 3"));
    let side = w.value(format_args!("ushr v{row}, v{three}"));
    let [i, j, k] = [(); 3].map(|()| w.open());
    let [c, a, b] = [(0, i, j), (1, i, k), (1, k, j)].map(|(array, down, across)| {
        let start = w.value(format_args!("imul v{down}, v{side}"));
        let offset = w.value(format_args!("iadd v{start}, v{across}"));
        w.value(format_args!("iadd v{array}, v{offset}"))
    });
    let [old, x, y] = [c, a, b].map(|address| w.value(format_args!("load.f64 notrap v{address}")));
    let term = w.value(format_args!("fmul v{x}, v{y}"));
    let sum = w.value(format_args!("fadd v{old}, v{term}"));
    w.line(format_args!("store notrap v{sum}, v{c}"));
    [k, j, i].into_iter().for_each(|counter| w.close_at(counter, row));
}

fn constant_products(w: &mut Writer, count: usize) {
    let row = w.value(format_args!("iconst.i64 512"));
    (0..count).for_each(|_| product(w, row));
}

fn many_memories(w: &mut Writer, count: usize) {
    w.regions = MEMORIES;
    for region in (0..MEMORIES).cycle().take(count) {
        w.counted(|w, i| {
            let address = w.value(format_args!("iadd v0, v{i}"));
            let old = w.value(format_args!("load.i64 notrap region{region} v{address}"));
            let new = w.value(format_args!("iadd v{old}, v4"));
            w.line(format_args!("store notrap region{region} v{new}, v{address}"));
        });
    }
}

fn deep_nests(w: &mut Writer, count: usize) {
    for _ in 0..count {
        let counters = [(); 8].map(|()| w.open());
        let index = counters.into_iter().reduce(|index, i| {
            let start = w.value(format_args!("imul v{index}, v2"));
            w.value(format_args!("iadd v{start}, v{i}"))
        });
        increment(w, index.expect("eight counters"));
        counters.into_iter().rev().for_each(|i| w.close(i));
    }
}
