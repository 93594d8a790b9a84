//! What the optimizer did and did not do.

use crate::hint::{Hint, Remedy};
use crate::pass::Pass;
use cranelift_codegen::ir::{Block, Function, Inst, Opcode, SourceLoc, Value};
use rustc_hash::FxHashSet;
use std::fmt;

/// One kind of decision. Each transform declares its own beside the code that takes them.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Reason {
    pub code: &'static str,
    /// `{0}` and `{1}` stand for the note's numbers, `{v}` for its value and `{op}` for its opcode.
    pub text: &'static str,
    /// The facts and options of which each might change the decision.
    pub remedies: &'static [Remedy],
}

/// Declares [`Reason`]s: `NAME "code" "text"`, then optionally `, hint Remedy | Remedy`.
macro_rules! reasons {
    ($($vis:vis $name:ident $code:literal $text:literal $(, hint $($remedy:ident)|+)?;)*) => {
        $($vis static $name: $crate::report::Reason = $crate::report::Reason {
            code: $code,
            text: $text,
            remedies: &[$($($crate::hint::Remedy::$remedy),+)?],
        };)*
    };
}
pub(crate) use reasons;

/// A reason with its particulars: a refusal, or the account of a rewrite.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Note {
    pub reason: &'static Reason,
    pub inst: Option<Inst>,
    pub value: Option<Value>,
    pub opcode: Option<Opcode>,
    pub numbers: [u64; 2],
    pub hint: Hint,
}

impl Note {
    /// The same, with the opcode of the instruction that it is at or that defines its value.
    pub fn naming(self, func: &Function) -> Note {
        let inst = self.inst.or_else(|| func.dfg.value_def(self.value?).inst());
        Note { opcode: inst.map(|inst| func.dfg.insts[inst].opcode()), ..self }
    }
}

impl Reason {
    pub fn note(&'static self) -> Note {
        Note {
            reason: self,
            inst: None,
            value: None,
            opcode: None,
            numbers: [0; 2],
            hint: Hint::default(),
        }
    }

    pub fn at(&'static self, inst: Inst) -> Note {
        Note { inst: Some(inst), ..self.note() }
    }

    pub fn about(&'static self, value: Value) -> Note {
        Note { value: Some(value), ..self.note() }
    }

    pub fn with(&'static self, first: u64, second: u64) -> Note {
        Note { numbers: [first, second], ..self.note() }
    }
}

/// One decision about one loop. `Display` gives it as a sentence.
#[derive(Clone, Debug)]
pub struct Remark {
    pub(crate) pass: Option<Pass>,
    pub(crate) applied: bool,
    pub(crate) header: Block,
    pub(crate) srcloc: SourceLoc,
    pub(crate) note: Note,
}

impl Remark {
    /// The transform that decided, or `None` if no transform was offered the loop.
    pub fn pass(&self) -> Option<Pass> {
        self.pass
    }

    /// Whether the loop was rewritten.
    pub fn applied(&self) -> bool {
        self.applied
    }

    /// A stable name for the reason, such as `illegal-dependence`.
    pub fn code(&self) -> &'static str {
        self.note.reason.code
    }

    /// The header of the loop, as the input numbered it.
    pub fn header(&self) -> Block {
        self.header
    }

    /// The location of the instruction that decided the matter, or else of the loop.
    pub fn srcloc(&self) -> SourceLoc {
        self.srcloc
    }

    /// The facts or options that would remove this obstacle. Under the `hints.check` option they
    /// have been tried, and are all that the loop needs to improve.
    pub fn hint(&self) -> Option<&'static str> {
        self.note.hint.text()
    }
}

impl fmt::Display for Remark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.note.fmt(f)
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Note { reason, value, opcode, numbers, .. } = *self;
        let value = value.map_or_else(|| "a value".to_owned(), |value| value.to_string());
        let opcode = opcode.map_or_else(|| "instruction".to_owned(), |it| format!("`{it}`"));
        let text = reason.text.replace("{0}", &numbers[0].to_string()).replace("{op}", &opcode);
        f.write_str(&text.replace("{1}", &numbers[1].to_string()).replace("{v}", &value))
    }
}

/// The outcome of optimizing one function. `Display` gives one line for each remark.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub(crate) remarks: Vec<Remark>,
    pub(crate) loops: Vec<(Block, Option<Block>)>,
    pub(crate) nests: Vec<(Block, String)>,
    pub(crate) rewrites: u32,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for remark in &self.remarks {
            let verdict = if remark.applied { "applied" } else { "missed" };
            let pass = remark.pass.map_or("none", Pass::name);
            write!(f, "{}: {verdict} {pass} [{}]: {remark}", remark.header, remark.code())?;
            match remark.hint() {
                Some(hint) => writeln!(f, " (hint: {hint})")?,
                None => writeln!(f)?,
            }
        }
        Ok(())
    }
}

impl Report {
    /// Records a decision. A transform may visit a loop again, or its copies, and refuse again.
    pub(crate) fn add(&mut self, remark: Remark) {
        const LOOKBACK: usize = 64;
        let key = |remark: &Remark| (remark.header, remark.pass, remark.code());
        let mut recent = self.remarks.iter().rev().take(LOOKBACK);
        if remark.applied || !recent.any(|earlier| key(earlier) == key(&remark)) {
            self.remarks.push(remark);
        }
    }

    /// Drops the refusals of each transform that also rewrote the same loop, earlier or later.
    pub(crate) fn settle(&mut self) {
        let key = |remark: &Remark| (remark.header, remark.pass);
        let applied: FxHashSet<_> = self.remarks.iter().filter(|r| r.applied).map(key).collect();
        self.remarks.retain(|remark| remark.applied || !applied.contains(&key(remark)));
    }

    /// The present end of the report.
    pub(crate) fn mark(&self) -> usize {
        self.remarks.len()
    }

    pub(crate) fn applied_since(&self, mark: usize) -> impl Iterator<Item = Pass> {
        self.remarks[mark..].iter().filter(|remark| remark.applied).filter_map(Remark::pass)
    }

    /// Turns the rewrites since `mark`, which have been undone, into refusals for this reason.
    /// With no reason, it drops them.
    pub(crate) fn retract(&mut self, mark: usize, reason: Option<Note>) {
        for remark in self.remarks.split_off(mark) {
            match reason {
                _ if !remark.applied => self.remarks.push(remark),
                Some(note) => self.add(Remark { applied: false, note, ..remark }),
                None => {}
            }
        }
    }

    /// Puts the decisions of an earlier call on the same function, such as
    /// [`Optimizer::inline`](crate::Optimizer::inline), in front of these.
    pub fn after(mut self, earlier: Report) -> Report {
        self.remarks.splice(0..0, earlier.remarks);
        self.rewrites += earlier.rewrites;
        self
    }

    /// The decisions, in the order they were taken.
    pub fn remarks(&self) -> &[Remark] {
        &self.remarks
    }

    /// The input's loops, outer before inner: each one's header, and its parent's.
    pub fn loops(&self) -> &[(Block, Option<Block>)] {
        &self.loops
    }

    /// Under the `dump-nest` option, the header of each nest that was lifted, and its stages as text
    /// for people. The remarks say whether the rewrite was kept.
    pub fn nests(&self) -> &[(Block, String)] {
        &self.nests
    }

    /// How many of the input's loops were rewritten.
    pub fn loops_changed(&self) -> usize {
        let applied = self.remarks.iter().filter(|remark| remark.applied);
        applied.map(|remark| remark.header).collect::<FxHashSet<_>>().len()
    }

    /// The number of rewrites, as the `limit` option counts them: with those that were undone.
    pub fn rewrites(&self) -> u32 {
        self.rewrites
    }
}
