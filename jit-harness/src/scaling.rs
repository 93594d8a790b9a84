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

impl Shape {
    /// The function at this size.
    pub fn build(&self, size: usize) -> Function {
        let mut writer = Writer { text: String::new(), values: 4, blocks: 1, headers: Vec::new() };
        (self.write)(&mut writer, size);
        let text = format!(
            "function %large(i64, i64, i64) {{\nblock0(v0: i64, v1: i64, v2: i64):\n\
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
        let next = self.value(format_args!("iadd v{i}, v4"));
        let more = self.value(format_args!("icmp ult v{next}, v2"));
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
