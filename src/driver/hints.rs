//! Gives refusals their hints. Under `hints.check`, it follows each on a copy of the input first.

use crate::facts::{Callee, Extent, Facts, LoopHint, Source};
use crate::hint::{Hint, Remedies, Remedy};
use crate::ir::edges::successors;
use crate::ir::{defining_inst, flags};
use crate::options::{Level, Options};
use crate::pass::Pass;
use crate::report::{Remark, Report};
use cranelift_codegen::ir::{
    AliasRegionData, Block, Function, Inst, InstructionData, Opcode, Value, ValueDef,
};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

/// The most times that one function is optimized again.
const MAX_TRIALS: usize = 16;
/// The most remedies in one hint.
const MAX_REMEDIES: usize = 3;
/// The most values that are visited in search of an address's pointer.
const MAX_VISITS: usize = 64;

/// The remedies of a refusal that its reader can apply.
fn remedies<'a>(remark: &Remark, options: &'a Options) -> impl Iterator<Item = Remedy> + use<'a> {
    remark.note.reason.remedies.iter().copied().filter(|&remedy| {
        (options.plug_in_hints == 0 || remedy.suits_plug_ins())
            && (remedy != Remedy::Numeric || options.level < Level::Numeric)
    })
}

fn hint(remedies: Remedies, together: bool, options: &Options) -> Hint {
    Hint { remedies, together, for_plug_in: options.plug_in_hints != 0 }
}

/// Gives each refusal the remedies for its own obstacle.
pub fn suggest(report: &mut Report, options: &Options) {
    for remark in &mut report.remarks {
        let likely = remedies(remark, options).filter(|remedy| remedy.needs_no_trial());
        remark.note.hint = hint(likely.fold(Remedies::default(), Remedies::with), false, options);
    }
}

/// An input, and what became of it under each set of remedies.
pub struct Trials<'a, Run> {
    func: &'a Function,
    facts: &'a Facts,
    options: &'a Options,
    run: Run,
    reports: BTreeMap<Remedies, Rc<Report>>,
}

impl<'a, Run: FnMut(&mut Function, &Facts, Options) -> Report> Trials<'a, Run> {
    pub fn new(func: &'a Function, facts: &'a Facts, options: &'a Options, run: Run) -> Self {
        Trials { func, facts, options, run, reports: BTreeMap::new() }
    }

    /// Gives each refusal the fewest remedies that improve its loop. If there are none, it gets no
    /// hint, and the obstacles that lie behind it are reported too.
    pub fn check(&mut self, report: &mut Report) {
        for at in 0..report.remarks.len() {
            let remark = report.remarks[at].clone();
            if remark.note.reason.remedies == [Remedy::OptLevel] {
                continue;
            }
            let (found, behind) = self.search(report, &remark);
            report.remarks[at].note.hint = hint(found.unwrap_or_default(), true, self.options);
            for mut obstacle in behind.into_iter().filter(|_| found.is_none()) {
                obstacle.note.hint = Hint::default();
                report.add(obstacle);
            }
        }
    }

    fn search(&mut self, report: &Report, remark: &Remark) -> (Option<Remedies>, Vec<Remark>) {
        let (none, mut behind) = (Remedies::default(), Vec::new());
        let mut queue: VecDeque<_> =
            remedies(remark, self.options).map(|it| none.with(it)).collect();
        while let Some(set) = queue.pop_front() {
            let Some(trial) = self.trial(set) else { continue };
            let in_the_way = trial.remarks.iter().filter(|other| {
                let alike =
                    other.pass == remark.pass || other.pass.is_none() || remark.pass.is_none();
                !other.applied && other.header == remark.header && alike
            });
            let remains = in_the_way.clone().any(|other| other.pass == remark.pass);
            if !remains && improves(report, &trial, remark.header) {
                return (Some(set), behind);
            }
            for other in in_the_way {
                let larger = remedies(other, self.options).map(|remedy| set.with(remedy));
                queue.extend(larger.filter(|&it| it != set && it.iter().count() <= MAX_REMEDIES));
                behind.push(other.clone());
            }
        }
        (None, behind)
    }

    fn trial(&mut self, set: Remedies) -> Option<Rc<Report>> {
        if !self.reports.contains_key(&set) && self.reports.len() < MAX_TRIALS {
            let (mut func, mut facts) = (self.func.clone(), self.facts.clone());
            let mut options = self.options.clone();
            (options.check_hints, options.dump_nest, options.verify) = (0, 0, 0);
            options.limit = u32::MAX;
            set.iter().for_each(|remedy| follow(remedy, &mut func, &mut facts, &mut options));
            self.reports.insert(set, Rc::new((self.run)(&mut func, &facts, options)));
        }
        self.reports.get(&set).cloned()
    }
}

/// Whether `after` has a rewrite that `before` lacks, in this loop or one around or inside it.
fn improves(before: &Report, after: &Report, header: Block) -> bool {
    let parent = |&header: &Block| before.loops.iter().find(|lp| lp.0 == header)?.1;
    let is_in = |inner, outer| std::iter::successors(Some(inner), parent).any(|it| it == outer);
    let key = |remark: &Remark| (remark.applied, remark.header, remark.pass);
    after.remarks.iter().any(|new| {
        new.applied
            && new.pass != Some(Pass::Rotate)
            && before.remarks.iter().all(|old| key(old) != key(new))
            && (is_in(new.header, header) || is_in(header, new.header))
    })
}

/// Does what a remedy says. The facts may be false, so the result is only looked at.
fn follow(remedy: Remedy, func: &mut Function, facts: &mut Facts, options: &mut Options) {
    match remedy {
        Remedy::Pure => {
            let has_role = |it| facts.fuel_checks.contains(it) || facts.polls.contains(it);
            let all: Vec<_> = func.dfg.ext_funcs.keys().collect();
            let plain: Vec<_> = all.iter().filter(|callee| !has_role(callee)).collect();
            for &callee in plain {
                facts.callees.entry(callee).or_insert(Callee::Pure);
            }
        }
        Remedy::Extents | Remedy::FixedExtent => {
            for (inst, pointer) in pointers(func) {
                let region =
                    func.dfg.insts[inst].memflags_data(&func.dfg).and_then(|it| it.alias_region());
                let extent =
                    (region, Extent::new(Source::value(pointer), Source::constant(1 << 31)));
                if !facts.extents.contains(&extent) {
                    facts.extents.push(extent);
                }
            }
        }
        Remedy::CanMove | Remedy::Regions => mark_accesses(remedy, func, facts),
        Remedy::FatalFaults => facts.faults_are_fatal = true,
        Remedy::NoRecursion => facts.may_recurse = Some(false),
        Remedy::Reassociate => facts.reassociate_floats = true,
        Remedy::Growth => options.max_growth = 2000,
        Remedy::LoopSize => options.max_loop_size = 20_000,
        Remedy::Rarity => options.rarity = 0,
        Remedy::Threshold => options.unroll_threshold = 2000,
        Remedy::Iterations => options.unroll_max_iterations = 512,
        Remedy::Numeric => *options = options.at_level(Level::Numeric),
        Remedy::Profile if facts.loop_hints.is_empty() => {
            facts.loop_hints.extend(func.layout.blocks().map(|it| (it, LoopHint::new(0.5, 0))));
        }
        Remedy::Profile | Remedy::OptLevel => {}
    }
}

/// Lets each load move, or gives each pointer's accesses a region. Those that have one keep it.
fn mark_accesses(remedy: Remedy, func: &mut Function, facts: &mut Facts) {
    let unnamed: Vec<_> = facts.extents.iter().filter(|it| it.0.is_none()).cloned().collect();
    for (inst, pointer) in pointers(func) {
        let (mut data, dfg) = (func.dfg.insts[inst], &mut func.dfg);
        let is_load = data.opcode().can_load();
        let (InstructionData::Load { flags: id, .. } | InstructionData::Store { flags: id, .. }) =
            &mut data
        else {
            continue;
        };
        let old = dfg.mem_flags[*id];
        let new = match remedy {
            Remedy::CanMove if is_load => flags::rebuilt(old, old.readonly(), true).with_notrap(),
            Remedy::Regions if old.alias_region().is_none() => {
                let (user_id, known) = (!pointer.as_u32(), dfg.alias_regions.len());
                let region = AliasRegionData { user_id, description: "array".into() };
                let region = Some(dfg.alias_regions.insert(region));
                if dfg.alias_regions.len() > known {
                    facts.extents.extend(unnamed.iter().map(|it| (region, it.1.clone())));
                }
                old.with_alias_region(region)
            }
            _ => continue,
        };
        *id = dfg.mem_flags.insert(new).unwrap_or(*id);
        dfg.insts[inst] = data;
    }
}

/// Each plain access, with the likeliest pointer among the terms of its address.
fn pointers(func: &Function) -> Vec<(Inst, Value)> {
    let mut incoming = FxHashMap::<Block, Vec<_>>::default();
    for (edge, target) in func.layout.blocks().flat_map(|block| successors(func, block)) {
        incoming.entry(target).or_default().push(edge);
    }
    let pointer = |address| {
        let (mut stack, mut seen, mut roots) = (vec![address], Vec::new(), Vec::new());
        while let Some(value) = stack.pop().filter(|_| seen.len() < MAX_VISITS) {
            let value = func.dfg.resolve_aliases(value);
            if seen.contains(&value) {
                continue;
            }
            seen.push(value);
            if let ValueDef::Param(block, index) = func.dfg.value_def(value) {
                match incoming.get(&block) {
                    Some(edges) => {
                        stack.extend(edges.iter().filter_map(|it| it.value(func, index)))
                    }
                    None => roots.push(value),
                }
                continue;
            }
            let inst = defining_inst(func, value)?;
            match (func.dfg.insts[inst].opcode(), func.dfg.inst_args(inst)) {
                (Opcode::Iadd, &[a, b]) => stack.extend([b, a]),
                (Opcode::Isub, &[a, _]) | (Opcode::SelectSpectreGuard, &[_, _, a]) => stack.push(a),
                (Opcode::Load | Opcode::SymbolValue | Opcode::Call, _) => roots.push(value),
                _ => {}
            }
        }
        roots.into_iter().min()
    };
    let insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
    let found = insts.filter_map(|inst| match func.dfg.insts[inst] {
        InstructionData::Load { arg: address, .. }
        | InstructionData::Store { args: [_, address], .. } => Some((inst, pointer(address)?)),
        _ => None,
    });
    found.collect()
}
