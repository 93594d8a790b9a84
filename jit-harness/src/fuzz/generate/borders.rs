//! Small loops that each sit on the border of one rule, and fall on either side of it at random.
//!
//! The drafting language cannot spell these, and its mutations would seldom come near them.

use crate::fuzz::random::Random;

const MEMORY: i64 = 16384;

/// The arrays are `v0`, `v1` and `v2`, the count is `v3`, and `v4` is a small number. The loop's
/// counter is `v10` and its sum `v11`; `v12`, `v13` and `v14` are the addresses of its elements.
const HEAD: &str = "\
block0(v0: i64, v1: i64, v2: i64, v3: i64, v4: i64):
    v5 = iconst.i64 0
    v6 = iconst.i64 1
    v7 = iconst.i64 STRIDE
    v8 = ireduce.i32 v4
    jump block1(v5, v4)
block1(v10: i64, v11: i64):
    v15 = imul v10, v7
    v12 = iadd v0, v15
    v13 = iadd v1, v15
    v14 = iadd v2, v15
";

/// The latch, after a body that leaves the new sum in `v90`.
const LATCH: &str = "\
    v91 = iadd v10, v6
    v92 = icmp slt v91, v3
    brif v92, block1(v91, v90), block9
block9:
    return v90
";

/// One program, less what all of them share.
#[derive(Default)]
struct Border {
    directives: Vec<String>,
    declarations: &'static str,
    /// The blocks of the kernel, and the functions that it calls.
    blocks: String,
    helpers: &'static str,
    /// Whether the first array, or the second, may run off the end of the arena.
    may_fault: [bool; 2],
}

type Template = fn(&Random) -> Border;

const TEMPLATES: &[(&str, Template)] = &[
    ("guarded-conversion", guarded_conversion),
    ("clamped-conversion", clamped_conversion),
    ("narrow-latch", narrow_latch),
    ("count-and-flag", count_and_flag),
    ("quotient-in-test", quotient_in_test),
    ("lazy-table", lazy_table),
    ("poll-lookalike", poll_lookalike),
    ("initialized", initialized),
    ("mixed-widths", mixed_widths),
    ("overlapping-copies", overlapping_copies),
    ("stores-in-both-arms", stores_in_both_arms),
    ("load-behind-check", load_behind_check),
    ("rarely-stored-cell", rarely_stored_cell),
];

/// A counted loop around `body`, whose elements are `stride` bytes apart.
fn counted(stride: i64, body: String) -> Border {
    let blocks = format!("{}{body}\n{LATCH}", HEAD.replace("STRIDE", &stride.to_string()));
    Border { blocks, ..Border::default() }
}

fn with(directives: &[&str], border: Border) -> Border {
    Border { directives: directives.iter().map(|&line| line.into()).collect(), ..border }
}

/// A trapping conversion behind a test of its range, which may be too loose.
fn guarded_conversion(random: &Random) -> Border {
    let (power, test) = (random.pick(&[30, 31, 31, 32, 40]), random.pick(&["lt", "lt", "le"]));
    counted(
        4,
        format!(
            "    v20 = load.f32 notrap v13
    v21 = fabs v20
    v22 = f32const 0x1.0p{power}
    v23 = fcmp {test} v21, v22
    v24 = iconst.i32 {}
    brif v23, block2, block3(v24)
block2:
    v25 = fcvt_to_sint.i32 v20
    jump block3(v25)
block3(v26: i32):
    store notrap v26, v12
    v90 = iadd v11, v6",
            random.pick(&[i32::MIN, i32::MIN, 0])
        ),
    )
}

/// A saturating conversion of a float that a choice has limited, and that may be a NaN.
fn clamped_conversion(random: &Random) -> Border {
    let (power, nans) = (random.pick(&[7, 30, 31, 33]), random.pick(&[0, 0x7f80_0000]));
    counted(
        4,
        format!(
            "    v20 = load.i32 notrap v13
    v21 = iconst.i32 {nans}
    v22 = bor v20, v21
    v23 = bitcast.f32 v22
    v24 = f32const 0x1.0p{power}
    v25 = fcmp lt v24, v23
    v26 = select v25, v24, v23
    v27 = fcvt_to_sint_sat.i32 v26
    store notrap v27, v12
    v90 = iadd v11, v6"
        ),
    )
}

/// A byte that steps until it equals a constant, perhaps after passing it.
fn narrow_latch(random: &Random) -> Border {
    let (start, step) = (random.between(-128, 127), random.pick(&[1, 3, 5, -1, -3]));
    let bound = (start + step * random.between(1, 255)) as i8;
    let blocks = format!(
        "block0(v0: i64, v1: i64, v2: i64, v3: i64, v4: i64):
    v5 = iconst.i8 {start}
    jump block1(v5, v4)
block1(v10: i8, v11: i64):
    store notrap v10, v0
    v12 = rotl v11, v10
    v13 = bxor v12, v3
    v14 = iconst.i8 {step}
    v15 = iadd v10, v14
    v16 = iconst.i8 {bound}
    v17 = icmp ne v15, v16
    brif v17, block1(v15, v13), block2
block2:
    return v13
"
    );
    with(&["passes: rotate"], Border { blocks, ..Border::default() })
}

/// A loop with a closed form, whose test also has an invariant.
fn count_and_flag(random: &Random) -> Border {
    let blocks = format!(
        "block0(v0: i64, v1: i64, v2: i64, v3: i64, v4: i64):
    v5 = iconst.i64 0
    v6 = iconst.i64 1
    v7 = iconst.i64 {}
    jump block1(v5, v4)
block1(v10: i64, v11: i64):
    v12 = iadd v11, v7
    v13 = iadd v10, v6
    v14 = icmp {} v13, v3
    v15 = icmp {} v4, v7
    v16 = band v14, v15
    brif v16, block1(v13, v12), block2
block2:
    return v12
",
        random.between(1, 6),
        random.pick(&["ne", "slt", "ult"]),
        random.pick(&["ne", "slt", "ugt"])
    );
    Border { blocks, ..Border::default() }
}

/// A position that steps by a divisor, with the quotient in the loop's own test.
fn quotient_in_test(random: &Random) -> Border {
    let (divide, test) = random.pick(&[("sdiv", "slt"), ("udiv", "ult")]);
    let blocks = format!(
        "block0(v0: i64, v1: i64, v2: i64, v3: i64, v4: i64):
    v5 = iconst.i32 0
    v6 = ireduce.i32 v3
    v7 = ireduce.i32 v4
    jump block1(v5, v4)
block1(v10: i32, v11: i64):
    v12 = {divide} v10, v7
    v13 = icmp {test} v12, v6
    brif v13, block2, block3
block2:
    v14 = sextend.i64 v12
    v15 = iadd v0, v14
    v16 = uload8.i64 notrap v15
    v17 = iadd v11, v16
    v18 = iadd v10, v7
    jump block1(v18, v17)
block3:
    return v11
"
    );
    Border { blocks, ..Border::default() }
}

/// A lookup in a table that is filled in on demand. The table is at the start of the arena.
fn lazy_table(random: &Random) -> Border {
    let (writes, tells_arm) = (random.percent(35), random.percent(30));
    let (flags, store) = if writes { ("", "store v28, v24") } else { ("readonly can_move", "") };
    let (found, filled) = if tells_arm { ("v5", "v6") } else { ("v6", "v6") };
    let body = format!(
        "    v19 = band {}, v7
    v20 = iadd v2, v19
    v21 = load.i64 v20
    brif v21, block3(v21, {found}), block2
block2 cold:
    v22 = call fn0(v20)
    jump block3(v22, {filled})
block3(v24: i64, v25: i64):
    v26 = load.i64 {flags} v24
    v27 = iadd v26, v25
    v28 = iadd v27, v11
    v90 = call fn1(v28)
    {store}",
        random.pick(&["v3", "v3", "v15"])
    );
    let declarations = "    fn0 = %make(i64) -> i64\n    fn1 = %observe(i64) -> i64\n";
    let helpers = "\
function %make(i64) -> i64 {
block0(v0: i64):
    v1 = iconst.i64 64
    v2 = iadd v0, v1
    store v2, v0
    return v2
}
";
    let directives = ["fact: lazy-init fn0", "setup: %fill(mem, mem+64, 0, 0, 0)"];
    with(&directives, Border { declarations, helpers, ..counted(8, body) })
}

/// A poll that never fires, and then a branch on a shared word that may be another poll.
fn poll_lookalike(random: &Random) -> Border {
    let (region, offset) = random.pick(&[("region0", 0), ("region1", 64), ("region1", 64)]);
    let body = format!(
        "    v20 = load.i64 notrap aligned region0 v2
    v21 = icmp uge v20, v3
    brif v21, block2, block3
block2 cold:
    v22 = call fn0(v2)
    jump block3
block3:
    v23 = load.i64 notrap aligned {region} v2+{offset}
    v24 = icmp uge v23, v3
    brif v24, block4, block6(v11)
block4:
    v25 = iadd v11, v10
    v26 = load.i64 notrap aligned region0 v2
    v27 = icmp uge v26, v3
    brif v27, block5, block6(v25)
block5 cold:
    v28 = call fn0(v2)
    jump block6(v25)
block6(v29: i64):
    v90 = rotl v29, v6"
    );
    let declarations =
        "    region0 = 0 \"epoch\"\n    region1 = 1 \"heap\"\n    fn0 = %pure_hash(i64) -> i64\n";
    let facts = ["fact: poll fn0", "fact: shared region0", "fact: shared region1"];
    let directives = [&facts[..], &["setup: %fill(mem, mem+64, 0, 0, 0)"]].concat();
    with(&directives, Border { declarations, ..counted(8, body) })
}

/// A `readonly` load of a header that the same iteration has just stored, as Wasmtime's GC has.
fn initialized(random: &Random) -> Border {
    let opcode = random.pick(&["iadd", "bxor", "isub"]);
    let body = format!(
        "    store notrap v8, v12
    v20 = load.i64 notrap v2
    v21 = load.i64 notrap v2+8
    v22 = {opcode} v20, v11
    v23 = {opcode} v21, v11
    store notrap v22, v12+8
    store notrap v23, v12+16
    v24 = uload32 notrap {} v12
    v90 = iadd v11, v24",
        random.pick(&["readonly", ""])
    );
    with(&["passes: pack"], counted(24, body))
}

/// A vector loop that also stores a scalar, which may be narrower than any of its lanes.
fn mixed_widths(random: &Random) -> Border {
    let scalar = random.pick(&["f16const 0x1.8p0", "f32const 0x1.8p0", "iconst.i8 3"]);
    counted(
        16,
        format!(
            "    v20 = {}load16x4 notrap v13
    store notrap v20, v12
    v21 = {scalar}
    store notrap v21, v14
    v90 = iadd v11, v6",
            random.pick(&["u", "s"])
        ),
    )
}

/// Two copies of a word's store and a byte's, sorted by kind. A byte may lie in the next copy's word.
fn overlapping_copies(random: &Random) -> Border {
    let (half, at) = (random.pick(&[4, 8]), random.pick(&[0, 3, 4, 5, 8]));
    counted(
        2 * half,
        format!(
            "    v20 = ireduce.i8 v3
    store notrap v8, v12
    store notrap v8, v12+{half}
    store notrap v20, v12+{at}
    store notrap v20, v12+{}
    v90 = iadd v11, v6",
            at + half
        ),
    )
}

/// Stores to one cell in both arms. The first is reached only at its start, and may promise more.
fn stores_in_both_arms(random: &Random) -> Border {
    let body = format!(
        "    v20 = load.i32 notrap v13
    v21 = icmp eq v10, v5
    brif v21, block2, block3
block2:
    store {} v8, v12
    jump block4
block3:
    store v20, v12
    jump block4
block4:
    v90 = iadd v11, v6",
        random.pick(&["notrap", "", "user7"])
    );
    Border { may_fault: [true, false], ..counted(4, body) }
}

/// An invariant load that may fault, before or after a check that may fail at once.
fn load_behind_check(random: &Random) -> Border {
    let mut lines = ["    trapz v20, user1", "    v21 = load.i64 v1+4000"];
    random.shuffle(&mut lines);
    let body = format!(
        "    v19 = iadd v10, v6\n    v20 = bxor v19, v4\n{}\n    v90 = iadd v11, v21",
        lines.join("\n")
    );
    let fact = random.pick(&["fact: faults-are-fatal", "fact: may-recurse false"]);
    with(&["passes: licm,rotate", fact], Border { may_fault: [false, true], ..counted(8, body) })
}

/// A cell that may always be read, and that some calls never store to.
fn rarely_stored_cell(random: &Random) -> Border {
    let flags = random.pick(&["notrap can_move region1", "notrap region1"]);
    let body = format!(
        "    v20 = uload8.i32 notrap region0 v13
    v21 = iconst.i32 6
    v22 = band v8, v21
    v23 = band v20, v22
    brif v23, block2, block3
block2:
    v24 = load.i64 {flags} v2
    v25 = iadd v24, v10
    store {flags} v25, v2
    jump block3
block3:
    v90 = iadd v11, v6"
    );
    let declarations = "    region0 = 0 \"in\"\n    region1 = 1 \"cell\"\n";
    with(&["passes: promote"], Border { declarations, ..counted(1, body) })
}

/// The name of a template, and a case made from it.
pub fn case(random: &Random, flags: &str) -> (&'static str, String) {
    let (name, template) = random.pick(TEMPLATES);
    let Border { directives, declarations, blocks, helpers, may_fault } = template(random);
    let mut lines = vec![format!("template: {name}"), format!("memory: {MEMORY}")];
    lines.extend(["set: verify=1".to_owned()].into_iter().chain(directives));
    lines.extend(random.percent(75).then(|| format!("set: force={}", random.between(1, 1 << 30))));
    lines.extend((!flags.is_empty()).then(|| format!("set: {flags}")));
    for _ in 0..8 {
        let [first, second] =
            [(4096, may_fault[0]), (8192, may_fault[1])].map(|(usual, faults)| {
                if faults && random.percent(40) {
                    MEMORY - 4 * random.between(1, 40)
                } else {
                    usual
                }
            });
        let (count, number) =
            (super::calls::count(random, 130).max(1), random.pick(&[1, 1, 2, 5, 7]));
        lines.push(format!("call: %kernel(mem+{first}, mem+{second}, mem, {count}, {number})"));
    }
    let header: String = lines.iter().flat_map(|line| ["; ", line, "\n"]).collect();
    let signature = "function %kernel(i64, i64, i64, i64, i64) -> i64";
    (name, format!("{header}{signature} {{\n{declarations}{blocks}}}\n{helpers}"))
}
