//! The checker: a second opinion on each nest, under the `verify` option.
//!
//! It knows nothing of dependences, proofs or schedules. It picks small inputs that pass the guard,
//! interprets the original, the lifted kernel and the fast kernel, and compares how they leave and
//! what they leave in memory. A trial that meets an unknown operation, runs too long or breaks a
//! promise of the function's flags is inconclusive, and never a failure. See `docs/checker.md`.

mod data;
mod inputs;
mod kernel;
mod memory;
mod ops;
mod original;
mod values;
mod verify;

#[cfg(test)]
mod tests;

use super::form::kernel::Kernel;
use super::form::nodes::{Kind, Nodes, Timing};
use super::form::tree::{Access, Leave};
use super::print;
use super::prove::guard::Guard;
use crate::analysis::alias::Aliases;
use crate::analysis::flow::LoopId;
use crate::ir::series;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::TrapCode;
use data::Data;
use inputs::Inputs;
use kernel::Run;
use memory::{Memory, Touch, Version};
use original::Original;

/// What one nest may take for each unit of `verify`, and what one run of its lifted kernel may.
const STEPS: usize = 60_000;
const RUN_STEPS: usize = 15_000;
const TRIALS: usize = 48;
/// How often the guard is tried on numbers that are too large to run.
const HUGE_TRIALS: usize = 16;

/// A planned nest.
pub struct Subject<'a> {
    pub unit: &'a Unit<'a>,
    pub root: LoopId,
    pub nodes: &'a Nodes,
    /// The lifted kernel and the fast one.
    pub kernels: [&'a Kernel; 2],
    pub guard: &'a Guard,
    /// Whether a count may rest on the branches before the nest.
    pub counted_by_evolution: bool,
}

/// How a run leaves the nest.
#[derive(Debug, PartialEq)]
enum End {
    Exit(Leave, Vec<u128>),
    Trap(TrapCode),
    /// The original calls out, as when its fuel is spent.
    Call,
}

/// Why a run does not go on to its next statement.
enum Stop {
    End(End),
    Break,
    Inconclusive,
    Wrong(String),
}

impl Stop {
    fn into_end(self) -> Result<End, Stop> {
        if let Stop::End(end) = self { Ok(end) } else { Err(self) }
    }
}

/// Under the `verify` option, panics unless the kernel that `stage` gave is well formed.
pub fn verify(unit: &Unit, root: LoopId, stage: &str, nodes: &Nodes, kernel: &Kernel) {
    let header = unit.flow.loops[root].header;
    if unit.options.verify != 0
        && let Err(error) = verify::verify(unit.func, header, nodes, kernel)
    {
        let text = print::kernel(stage, unit.func, nodes, kernel);
        panic!("the checker rejects {header}: the {stage} kernel is malformed: {error}\n{text}");
    }
}

/// Under the `verify` option, panics if the versions of the nest differ, and else says what was tried.
pub fn check(subject: &Subject) -> Option<String> {
    let Subject { unit, root, nodes, kernels: [lifted, fast], .. } = *subject;
    (unit.options.verify != 0).then_some(())?;
    verify(unit, root, "fast", nodes, fast);
    Some(match compare(subject) {
        Ok([0, ..]) => "found no inputs that pass the guard".to_owned(),
        Ok([trials, fast, original]) => {
            format!(
                "{trials} trials: lifted and fast agree in {fast}, original and lifted in {original}"
            )
        }
        Err(error) => panic!(
            "the checker rejects {}: {error}{}{}",
            unit.flow.loops[root].header,
            print::kernel("lifted", unit.func, nodes, lifted),
            print::kernel("fast", unit.func, nodes, fast),
        ),
    })
}

/// The trials, those that compared the two kernels, and those that also compared the original.
type Tally = [usize; 3];

/// An error says what is wrong, and on which inputs.
fn compare(subject: &Subject) -> Result<Tally, String> {
    let Some(inputs) = Inputs::find(subject) else { return Ok([0; 3]) };
    let unit = subject.unit;
    let aliases = Aliases::new(unit.func, unit.flow, unit.effects);
    let has_original = original::can_run(subject, &inputs.all);
    let mut checker = Checker { subject, aliases, inputs, has_original, tally: [0; 3] };
    checker.run(unit.options.verify as usize).map(|()| checker.tally).map_err(|error| {
        let Inputs { all, values, .. } = &checker.inputs;
        let line = |&id| {
            format!("  {} = {:#x}\n", print::node(unit.func, subject.nodes, id), values.input(id))
        };
        format!("{error}\ninputs:\n{}", all.iter().map(line).collect::<String>())
    })
}

struct Checker<'s, 'a> {
    subject: &'s Subject<'a>,
    aliases: Aliases<'a>,
    inputs: Inputs<'a>,
    has_original: bool,
    tally: Tally,
}

/// A byte that is worth putting at the start of a page, and whether that page should be unmapped.
type Edge<'a> = (&'a Access, u64, bool);

impl<'a> Checker<'_, 'a> {
    fn run(&mut self, effort: usize) -> Result<(), String> {
        let (fast, start) = (self.subject.kernels[1], self.inputs.values.steps);
        for _ in 0..HUGE_TRIALS * effort {
            self.inputs.with_huge_inputs(|inputs| guard_implies(inputs, fast))?;
        }
        while self.tally[0] < TRIALS * effort && self.inputs.values.steps < start + STEPS * effort {
            let data = self.inputs.advance();
            // The same data runs again with a page boundary where it matters, and then with a second.
            let (mut edge, mut unmapped) = (self.trial(data.clone(), None)?, None);
            for _ in 0..2 {
                let Some((access, byte, unmap)) = edge else { break };
                let Some(page) = self.inputs.start_page_at(&access.offset, byte) else { break };
                unmapped = unmapped.or(unmap.then_some(page));
                edge = self.trial(data.clone(), unmapped)?.filter(|_| unmap);
            }
        }
        Ok(())
    }

    fn trial(&mut self, data: Data, unmapped: Option<u64>) -> Result<Option<Edge<'a>>, String> {
        guard_implies(&mut self.inputs, self.subject.kernels[1])?;
        self.tally[0] += 1;
        let mut edge = None;
        match self.run_versions(&mut Memory::new(data, unmapped), &mut edge) {
            Err(Stop::Wrong(error)) => Err(error),
            _ => Ok(edge),
        }
    }

    fn run_versions(
        &mut self,
        memory: &mut Memory,
        edge: &mut Option<Edge<'a>>,
    ) -> Result<(), Stop> {
        let Subject { unit, nodes, kernels: [lifted, fast], .. } = *self.subject;
        let hoisted = self.prepare(memory).ok_or(Stop::Inconclusive)?;
        let Inputs { values, random, all, .. } = &mut self.inputs;
        let steps = RUN_STEPS * (unit.options.verify as usize).isqrt();
        let mut run = Run::new(values, memory, Version::Lifted, steps);
        let (expected, faults) = (run.kernel(&lifted.body)?, run.edges);
        let mut run = Run::new(values, memory, Version::Fast, 4 * steps);
        let (end, strays) = (run.kernel(&fast.body)?, run.edges);
        agree(memory, (Version::Lifted, &expected), (Version::Fast, &end))?;
        self.tally[1] += 1;
        let may_unmap =
            memory.unmapped.is_none() && !faults.is_empty() && !unit.effects.facts.faults_are_fatal;
        *edge = match strays.last() {
            Some(&(access, byte)) if !may_unmap || random.below(2) == 0 => {
                Some((access, byte, false))
            }
            _ => may_unmap.then(|| random.pick(&faults)).map(|(access, byte)| (access, byte, true)),
        };

        // The original takes longest, and cannot start in the middle of its job.
        let resumed =
            all.iter().any(|&id| nodes[id].kind == Kind::Resumed && values.input(id) != 0);
        if !self.has_original || resumed || random.below(2) == 0 {
            return Ok(());
        }
        let (header, root) = (unit.flow.loops[self.subject.root].header, lifted.root());
        let count = values.poly(&root.count).filter(|_| root.header == header);
        let mut original = Original::new(self.subject, &self.aliases, all, values, memory);
        let starts = original.starts()?;
        let whole = original.run(Version::Original, starts, 2 * steps);
        let (mut whole, mut end) = match expected {
            End::Exit(leave, args) if leave == Leave::Again || leave == Leave::To(header) => {
                (whole?, original.run(Version::Lifted, args, 2 * steps)?)
            }
            _ if count.is_some_and(|count| original.iterations - 1 > count) => {
                return Err(Stop::Wrong(
                    "the original runs past the lifted kernel's count".to_owned(),
                ));
            }
            end => (whole?, end),
        };
        if whole != end {
            (whole, end) = (original.observed(whole)?, original.observed(end)?);
        }
        agree(memory, (Version::Original, &whole), (Version::Lifted, &end))?;
        self.tally[2] += 1;
        let is_unsafe =
            |load: &&Touch| !memory.in_extent(load) && !memory.original_touched_page(load.address);
        hoisted.iter().find(is_unsafe).map_or(Ok(()), |load| {
            Err(Stop::Wrong(format!(
                "the guard reads a page that may not be mapped, at {:#x}",
                load.address
            )))
        })
    }

    /// Puts the hoisted loads' values in memory and finds the extents. Returns the loads that are
    /// safe only because the original would make them.
    fn prepare(&mut self, memory: &mut Memory) -> Option<Vec<Touch>> {
        let (nodes, mut staged) = (self.subject.nodes, Vec::new());
        let Inputs { values, all, .. } = &mut self.inputs;
        for (load, &id) in nodes.hoisted.iter().zip(&nodes.loaded) {
            let (address, ty, value) =
                (values.get(load.address)? as u64, nodes[id].ty, values.input(id));
            (memory.initial(address, ty, Some(value)) == value).then_some(())?;
            let touch = Touch { address, ty, flags: load.flags, slot: None };
            if load.timing == Timing::Staged {
                staged.push(touch);
            } else {
                // Flags or facts promise that no store changes it.
                let flags = series::with_bits(false, true, false);
                memory.access(Version::Original, Touch { flags, ..touch }, None).ok()?;
            }
        }
        let mut original = Original::new(self.subject, &self.aliases, all, values, memory);
        let extents =
            self.subject.unit.effects.facts.extents.iter().filter_map(|(region, extent)| {
                let length =
                    original.source(&extent.length)?.saturating_mul(extent.element_bytes.into());
                Some((*region, original.source(&extent.base)?, length))
            });
        memory.extents = extents.collect();
        Some(staged)
    }
}

/// Checks that each assumption holds over the true integers, given that the guard has passed.
fn guard_implies(inputs: &mut Inputs, kernel: &Kernel) -> Result<(), String> {
    let values = &mut inputs.values;
    let mut clauses = kernel.assumptions.clauses();
    match clauses
        .position(|clause| clause.iter().all(|poly| values.exact(poly).is_some_and(|at| at < 0)))
    {
        Some(index) => Err(format!("the guard passes, but assumption {} is false", index + 1)),
        None => Ok(()),
    }
}

fn agree(memory: &mut Memory, a: (Version, &End), b: (Version, &End)) -> Result<(), Stop> {
    let wrong = match memory.difference(a.0, b.0) {
        _ if a.1 != b.1 => format!("{} ends with {:x?}, and {} with {:x?}", a.0, a.1, b.0, b.1),
        Some(byte) => format!("{} and {} leave different bytes at {byte:#x}", a.0, b.0),
        None => return Ok(()),
    };
    Err(Stop::Wrong(wrong))
}
