//! `expect:` lines: what the optimizer should have decided, and what it should have left.

use crate::settings::parse_pass;
use anyhow::{Context, Result, anyhow, bail, ensure};
use cranelift_codegen::dominator_tree::DominatorTree;
use cranelift_codegen::flowgraph::ControlFlowGraph;
use cranelift_codegen::ir::{Function, Inst, Opcode, Type, types};
use cranelift_codegen::loop_analysis::LoopAnalysis;
use looplift::{Pass, Report};
use std::collections::BTreeSet;
use std::str::FromStr;

/// One claim about an optimized function.
#[derive(Clone, Debug)]
pub enum Expectation {
    Remark { applied: bool, pass: Option<Pass>, code: Option<String> },
    NotApplied(Pass),
    Loops(usize),
    InLoops(Pattern, usize),
    SomeLoop { has: Vec<Pattern>, lacks: Vec<Pattern> },
    Contains(String),
    Lacks(String),
    Analysis(String),
}

/// An opcode, perhaps with a type. `load` and `store` stand for every opcode that does so.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    opcode: Opcode,
    ty: Option<Type>,
}

impl FromStr for Pattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        use types::{F16, F32, F64, F128, I8, I16, I32, I64, I128};
        let (name, suffix) = text.split_once('.').map_or((text, None), |(a, b)| (a, Some(b)));
        let opcode = name.parse().map_err(|_| anyhow!("unknown opcode `{name}`"))?;
        let ty = suffix.map(|suffix| {
            let lanes = [I8, I16, I32, I64, I128, F16, F32, F64, F128].into_iter();
            let mut all = lanes.flat_map(|lane| (0..5).filter_map(move |log| lane.by(1 << log)));
            all.find(|ty| ty.to_string() == suffix)
                .with_context(|| format!("unknown type `{suffix}`"))
        });
        Ok(Pattern { opcode, ty: ty.transpose()? })
    }
}

impl Pattern {
    fn matches(self, func: &Function, inst: Inst) -> bool {
        let opcode = func.dfg.insts[inst].opcode();
        let kind = match self.opcode {
            Opcode::Load => opcode.can_load(),
            Opcode::Store => opcode.can_store(),
            wanted => opcode == wanted,
        };
        let result = func.dfg.inst_results(inst).first().map(|&value| func.dfg.value_type(value));
        kind && self.ty.is_none_or(|ty| ty == func.dfg.ctrl_typevar(inst) || Some(ty) == result)
    }
}

impl FromStr for Expectation {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let count =
            |word: &str| word.parse().map_err(|_| anyhow!("expected a count, found `{word}`"));
        let rest = || text.split_once(char::is_whitespace).unwrap_or_default().1.trim().to_owned();
        let words: Vec<&str> =
            text.split([' ', '\t', ',']).filter(|word| !word.is_empty()).collect();
        Ok(match words[..] {
            [kind @ ("applied" | "missed"), pass, ref code @ ..] if code.len() <= 1 => {
                Expectation::Remark {
                    applied: kind == "applied",
                    pass: (pass != "none").then(|| parse_pass(pass)).transpose()?,
                    code: code.first().map(|code| code.to_string()),
                }
            }
            ["not-applied", pass] => Expectation::NotApplied(parse_pass(pass)?),
            ["loops", n] => Expectation::Loops(count(n)?),
            ["in-loops", pattern, n] => Expectation::InLoops(pattern.parse()?, count(n)?),
            ["some-loop", ref list @ ..] if !list.is_empty() => {
                let no = list.iter().position(|&word| word == "no").unwrap_or(list.len());
                let patterns = |words: &[&str]| -> Result<Vec<Pattern>> {
                    words.iter().filter(|&&word| word != "no").map(|word| word.parse()).collect()
                };
                Expectation::SomeLoop { has: patterns(&list[..no])?, lacks: patterns(&list[no..])? }
            }
            ["contains", _, ..] => Expectation::Contains(rest()),
            ["lacks", _, ..] => Expectation::Lacks(rest()),
            ["analysis", _, ..] => Expectation::Analysis(rest()),
            _ => bail!("unknown or incomplete expectation `{text}`"),
        })
    }
}

/// The instructions that a loop holds directly.
struct Body {
    insts: Vec<Inst>,
    innermost: bool,
}

fn loop_bodies(func: &Function) -> Vec<Body> {
    let cfg = ControlFlowGraph::with_function(func);
    let domtree = DominatorTree::with_function(func, &cfg);
    let mut loops = LoopAnalysis::new();
    loops.compute(func, &cfg, &domtree);
    let mut bodies: Vec<_> =
        loops.loops().map(|_| Body { insts: Vec::new(), innermost: true }).collect();
    for parent in loops.loops().filter_map(|id| loops.loop_parent(id)) {
        bodies[parent.as_u32() as usize].innermost = false;
    }
    for block in func.layout.blocks().filter(|&block| domtree.is_reachable(block)) {
        if let Some(id) = loops.innermost_loop(block) {
            bodies[id.as_u32() as usize].insts.extend(func.layout.block_insts(block));
        }
    }
    bodies
}

fn summary(report: &Report) -> String {
    let remarks = report.remarks().iter().map(|remark| {
        let kind = if remark.applied() { "applied" } else { "missed" };
        format!("{kind} {} {}", remark.pass().map_or("none", Pass::name), remark.code())
    });
    format!("the remarks are [{}]", Vec::from_iter(BTreeSet::from_iter(remarks)).join(", "))
}

impl Expectation {
    /// Checks the claim against the optimized `func`. The error says what was found.
    pub fn check(
        &self,
        func: &Function,
        report: &Report,
        analysis: impl FnOnce() -> Result<String>,
    ) -> Result<()> {
        let count = |body: &Body, pattern: &Pattern| {
            body.insts.iter().filter(|&&inst| pattern.matches(func, inst)).count()
        };
        let mut remarks = report.remarks().iter();
        match self {
            Expectation::Remark { applied, pass, code } => {
                let found = remarks.any(|remark| {
                    (remark.applied(), remark.pass()) == (*applied, *pass)
                        && code.as_ref().is_none_or(|code| code == remark.code())
                });
                ensure!(found, summary(report));
            }
            Expectation::NotApplied(pass) => {
                let found = remarks.any(|remark| remark.applied() && remark.pass() == Some(*pass));
                ensure!(!found, summary(report));
            }
            Expectation::Loops(wanted) => {
                let found = loop_bodies(func).len();
                ensure!(found == *wanted, "found {found}; {}", summary(report));
            }
            Expectation::InLoops(pattern, wanted) => {
                let found: usize = loop_bodies(func).iter().map(|body| count(body, pattern)).sum();
                ensure!(found == *wanted, "found {found}; {}", summary(report));
            }
            Expectation::SomeLoop { has, lacks } => {
                let found = loop_bodies(func).iter().filter(|body| body.innermost).any(|body| {
                    has.iter().all(|pattern| count(body, pattern) > 0)
                        && lacks.iter().all(|pattern| count(body, pattern) == 0)
                });
                ensure!(found, "no innermost loop is like that; {}", summary(report));
            }
            Expectation::Contains(text) => {
                ensure!(func.to_string().contains(text), "the function lacks that text");
            }
            Expectation::Lacks(text) => {
                ensure!(!func.to_string().contains(text), "the function contains that text");
            }
            Expectation::Analysis(text) => {
                let analysis = analysis()?;
                ensure!(analysis.contains(text), "the analysis is:\n{}", analysis.trim_end());
            }
        }
        Ok(())
    }
}
