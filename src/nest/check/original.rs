//! Runs the original's instructions, to compare the lifted kernel with.

use super::kernel::compute;
use super::memory::{Memory, Touch, Version};
use super::ops::{Operand, apply, ones};
use super::values::Values;
use super::{End, Stop, Subject};
use crate::analysis::alias::Aliases;
use crate::facts::{Root, Source};
use crate::ir::edges::Edge;
use crate::ir::effects::Effect;
use crate::ir::fold::{is_word, signed};
use crate::ir::{defining_block, defining_inst, series, symbol_value, terminator};
use crate::nest::form::nodes::{Kind, NodeId, Op};
use crate::nest::form::tree::Leave;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Block, Inst, InstructionData, Opcode, Type, Value};
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

/// How far the definitions of values from before the nest are followed.
const MAX_DEPTH: u32 = 24;

pub struct Original<'r, 'a> {
    subject: &'r Subject<'a>,
    aliases: &'r Aliases<'a>,
    inputs: &'r [NodeId],
    pub values: &'r mut Values<'a>,
    pub memory: &'r mut Memory,
    version: Version,
    known: SecondaryMap<Value, Option<u128>>,
    /// How often the header has been entered.
    pub iterations: i64,
}

/// Whether the original can run on any inputs that pass the guard. It cannot if the lifter knew more
/// of them, from the branches before the nest or from an input's own definition.
pub fn can_run(subject: &Subject, inputs: &[NodeId]) -> bool {
    let func = &*subject.unit.func;
    let is_arithmetic = |inst| {
        let mut args = func.dfg.inst_args(inst).iter().chain(func.dfg.inst_results(inst));
        matches!(subject.unit.effects.of(func, inst), Effect::Pure | Effect::Check)
            && !func.dfg.insts[inst].opcode().can_load()
            && args.all(|&arg| is_word(func.dfg.value_type(arg)))
    };
    let is_computed = |&id: &NodeId| matches!(subject.nodes[id].kind, Kind::Value(value) if defining_inst(func, value).is_some_and(is_arithmetic));
    let is_param = |&id: &NodeId| {
        matches!(subject.nodes[id].kind, Kind::Value(value) if defining_inst(func, value).is_none()
            && Some(defining_block(func, value)) != func.layout.entry_block())
    };
    !(subject.counted_by_evolution
        || inputs.iter().any(is_computed)
        || inputs.iter().any(is_param) && (has_follower(subject) || has_invariant_param(subject)))
}

/// Whether a parameter of the root never changes. Scalar evolution reads it as its first value.
fn has_invariant_param(subject: &Subject) -> bool {
    let (unit, root) = (subject.unit, subject.root);
    let mut scev = unit.scev();
    unit.func.dfg.block_params(unit.flow.loops[root].header).iter().any(|&param| {
        scev.evolution_in(param, root).is_some_and(|expr| scev.exprs.is_invariant(expr, root))
    })
}

/// Whether a parameter of a loop may follow another, as `previous = i` does. Scalar evolution makes
/// it a counter if it knows how the two start.
fn has_follower(subject: &Subject) -> bool {
    let (func, flow) = (&*subject.unit.func, &subject.unit.flow);
    flow.body(subject.root).iter().filter_map(|&block| flow.headed_by(block)).any(|id| {
        let params = func.dfg.block_params(flow.loops[id].header);
        params.iter().enumerate().any(|(index, param)| {
            let (mut pending, mut seen) =
                (Vec::from_iter(flow.back_edge(id).value(func, index)), FxHashSet::default());
            while let Some(value) = pending.pop() {
                let inst = defining_inst(func, value)
                    .filter(|&inst| !func.dfg.insts[inst].opcode().can_load());
                if flow.defines(func, id, value) && seen.insert(value) {
                    pending.extend(inst.into_iter().flat_map(|inst| func.dfg.inst_args(inst)));
                }
            }
            !seen.contains(param) && params.iter().any(|other| seen.contains(other))
        })
    })
}

impl<'r, 'a> Original<'r, 'a> {
    pub fn new(
        subject: &'r Subject<'a>,
        aliases: &'r Aliases<'a>,
        inputs: &'r [NodeId],
        values: &'r mut Values<'a>,
        memory: &'r mut Memory,
    ) -> Self {
        let known = SecondaryMap::new();
        Original {
            subject,
            aliases,
            inputs,
            values,
            memory,
            version: Version::Original,
            known,
            iterations: 0,
        }
    }

    /// The base or length of an extent.
    pub fn source(&mut self, source: &Source) -> Option<u64> {
        let func = self.values.func;
        let root = match source.root {
            Root::Constant(value) => value,
            Root::Param(index) => {
                let param = *func.dfg.block_params(func.layout.entry_block()?).get(index)?;
                self.value(param, 0).ok()? as u64
            }
            Root::Value(stated) => {
                let named = self.subject.unit.named.iter().find(|name| name.0 == stated)?;
                self.value(named.1, 0).ok()? as u64
            }
            Root::Symbol(symbol) => {
                let is = |id: &&NodeId| matches!(self.values.nodes[**id].kind, Kind::Apply(Op::Like(inst), _) if func.dfg.insts[inst] == symbol_value(symbol));
                self.values.input(*self.inputs.iter().find(is)?) as u64
            }
        };
        Some(source.loads.iter().fold(root, |address, load| {
            self.memory.initial(address.wrapping_add_signed(load.0.into()), I64, None) as u64
        }))
    }

    /// The arguments that the nest is entered with.
    pub fn starts(&mut self) -> Result<Vec<u128>, Stop> {
        let (func, flow, root) = (self.values.func, &self.subject.unit.flow, self.subject.root);
        let args = flow.entry(root).values(func).ok_or(Stop::Inconclusive)?;
        let params = func.dfg.block_params(flow.loops[root].header).iter().zip(args);
        params
            .map(|(&param, arg)| self.input(param).map_or_else(|| self.value(arg, 0), Ok))
            .collect()
    }

    /// Runs from the header until control leaves the nest, on the memory of `version`.
    pub fn run(
        &mut self,
        version: Version,
        mut args: Vec<u128>,
        steps: usize,
    ) -> Result<End, Stop> {
        let (func, flow, root) = (self.values.func, &self.subject.unit.flow, self.subject.root);
        let (mut block, limit) = (flow.loops[root].header, self.values.steps + steps);
        self.version = version;
        while flow.contains(root, block) {
            if self.values.steps > limit {
                return Err(Stop::Inconclusive);
            }
            self.enter(block, &args);
            self.iterations += i64::from(block == flow.loops[root].header);
            let (mut arm, mut polls) = (0, false);
            for inst in func.layout.block_insts(block) {
                match (func.dfg.insts[inst], self.subject.unit.effects.of(func, inst)) {
                    (InstructionData::Jump { .. }, _) => {}
                    (InstructionData::Brif { arg, .. }, _) => {
                        arm = u32::from(polls || self.value(arg, 0)? == 0)
                    }
                    // Only a poll's load is shared in a lifted nest, and no deadline passes here.
                    (InstructionData::Load { .. }, Effect::Opaque) => polls = true,
                    (data, effect) if data.opcode().is_call() && effect.may_write() => {
                        return Ok(End::Call);
                    }
                    _ => match self.instruction(inst, 0) {
                        Ok(()) => {}
                        Err(stop) => return stop.into_end(),
                    },
                }
            }
            (block, args) = self.follow(Edge { from: block, arm })?;
        }
        Ok(End::Exit(Leave::To(block), args))
    }

    /// An exit's scalar arguments, and then the lanes that the code after it extracts, up to its first
    /// branch. The lifter may replace a vector by any other that gives the same.
    pub fn observed(&mut self, end: End) -> Result<End, Stop> {
        let End::Exit(leave @ Leave::To(mut block), mut args) = end else { return Ok(end) };
        let (func, effects) = (self.values.func, self.subject.unit.effects);
        let params = func.dfg.block_params(block).iter().zip(&args);
        let scalars = params.filter(|param| !func.dfg.value_type(*param.0).is_vector());
        let mut seen: Vec<u128> = scalars.map(|param| *param.1).collect();
        for _ in 0..MAX_DEPTH {
            self.enter(block, &args);
            for inst in func.layout.block_insts(block) {
                let opcode = func.dfg.insts[inst].opcode();
                if matches!(effects.of(func, inst), Effect::Pure) && !opcode.can_load() {
                    self.instruction(inst, 0)?;
                    if opcode == Opcode::Extractlane {
                        seen.push(self.value(func.dfg.first_result(inst), 0)?);
                    }
                }
            }
            if func.dfg.insts[terminator(func, block)].opcode() != Opcode::Jump {
                break;
            }
            (block, args) = self.follow(Edge::only(block))?;
        }
        Ok(End::Exit(leave, seen))
    }

    fn enter(&mut self, block: Block, args: &[u128]) {
        for (&param, &arg) in self.values.func.dfg.block_params(block).iter().zip(args) {
            self.known[param] = Some(arg);
        }
    }

    fn follow(&mut self, edge: Edge) -> Result<(Block, Vec<u128>), Stop> {
        let passed = edge.values(self.values.func).ok_or(Stop::Inconclusive)?;
        let args = passed.iter().map(|&arg| self.value(arg, 0)).collect::<Result<_, _>>()?;
        Ok((edge.target(self.values.func), args))
    }

    fn input(&self, value: Value) -> Option<u128> {
        let (func, nodes) = (self.values.func, self.values.nodes);
        let is = |&id: &NodeId| match nodes[id].kind {
            Kind::Value(own) => own == value,
            Kind::Apply(Op::Like(own), _) => defining_inst(func, value)
                .is_some_and(|inst| func.dfg.insts[inst] == func.dfg.insts[own]),
            _ => false,
        };
        self.inputs.iter().copied().find(is).map(|id| self.values.input(id))
    }

    fn value(&mut self, value: Value, depth: u32) -> Result<u128, Stop> {
        if let Some(known) = self.known[value] {
            return Ok(known);
        }
        let (func, effects) = (self.values.func, self.subject.unit.effects);
        let pure = defining_inst(func, value)
            .filter(|&inst| matches!(effects.of(func, inst), Effect::Pure));
        match (self.input(value), pure) {
            (None, Some(inst)) if depth < MAX_DEPTH => self.instruction(inst, depth + 1)?,
            (None, Some(_)) => return Err(Stop::Inconclusive),
            // The kernels do not depend on it, so any value must do.
            (input, _) => self.known[value] = input.or(Some(1)),
        }
        self.known[value].ok_or(Stop::Inconclusive)
    }

    fn instruction(&mut self, inst: Inst, depth: u32) -> Result<(), Stop> {
        use Opcode::*;
        let func = self.values.func;
        let (data, results) = (func.dfg.insts[inst], func.dfg.inst_results(inst));
        let mut args = SmallVec::<[Operand; 3]>::new();
        for &arg in func.dfg.inst_args(inst) {
            args.push((func.dfg.value_type(arg), self.value(arg, depth)?));
        }
        self.values.steps += 1;
        let trap = |traps: bool| match data.trap_code() {
            Some(code) if traps => Err(Stop::End(End::Trap(code))),
            _ => Ok(()),
        };
        let computed = match data.opcode() {
            Nop => return Ok(()),
            Trapz | Trapnz => return trap((args[0].1 == 0) == (data.opcode() == Trapz)),
            opcode @ (UaddOverflowTrap | UaddOverflow | SaddOverflow | UsubOverflow
            | SsubOverflow)
                if is_word(args[0].0) =>
            {
                let bits = args[0].0.bits();
                let number = |value: u128| match opcode {
                    SaddOverflow | SsubOverflow => signed(value as u64, bits).into(),
                    _ => (value & ones(bits)) as i128,
                };
                let sign = if matches!(opcode, UsubOverflow | SsubOverflow) { -1 } else { 1 };
                let exact: i128 = number(args[0].1) + sign * number(args[1].1);
                let overflows = number(exact as u128) != exact;
                if let InstructionData::IntAddTrap { code, .. } = data
                    && overflows
                {
                    return Err(Stop::End(End::Trap(code)));
                }
                [exact as u128, overflows.into()]
            }
            opcode if opcode.can_load() || opcode.can_store() => [self.access(inst, &args)?, 0],
            _ if results.len() != 1 => return Err(Stop::Inconclusive),
            _ => [self.input_or_compute(inst, &args)?, 0],
        };
        for (&result, value) in results.iter().zip(computed) {
            self.known[result] = Some(value & ones(func.dfg.value_type(result).bits()));
        }
        Ok(())
    }

    /// An address, such as a stack slot's, is an input even if the nest computes it.
    fn input_or_compute(&self, inst: Inst, args: &[Operand]) -> Result<u128, Stop> {
        let func = self.values.func;
        compute(func, inst, args, self.values.nodes.reassociates).or_else(|stop| match args {
            [] => self.input(func.dfg.first_result(inst)).ok_or(stop),
            _ => Err(stop),
        })
    }

    fn access(&mut self, inst: Inst, args: &[Operand]) -> Result<u128, Stop> {
        let (func, unit) = (self.values.func, self.subject.unit);
        let (opcode, flags) = (func.dfg.insts[inst].opcode(), series::flags(func, inst));
        let (whole, stored) = match opcode.can_store() {
            true => (args[0].0, Some(args[0].1)),
            false => (func.dfg.value_type(func.dfg.first_result(inst)), None),
        };
        let (offset, ty) = match (unit.effects.of(func, inst), func.dfg.insts[inst]) {
            (Effect::Pure, InstructionData::Load { offset, .. }) => (offset.into(), Some(whole)),
            (Effect::Load(access) | Effect::Store(access), _) => {
                let narrow = Type::int_with_byte_size(access.bytes as u16);
                (access.offset, if access.bytes == whole.bytes() { Some(whole) } else { narrow })
            }
            _ => (0, None),
        };
        let (ty, flags) = ty.zip(flags).ok_or(Stop::Inconclusive)?;
        let address = (args[args.len() - 1].1 as u64).wrapping_add_signed(offset.into());
        let slot = self.aliases.private_slot(func.dfg.inst_args(inst)[args.len() - 1]);
        let foreign = flags.explicit_endianness().is_some_and(|own| own != unit.target.endianness);
        let ordered =
            |value: u128| if foreign { value.swap_bytes() >> (128 - ty.bits()) } else { value };
        self.values.steps += 2;
        let touch = Touch { address, ty, flags, slot };
        let value = ordered(self.memory.access(self.version, touch, stored.map(ordered))?);
        let extension = match opcode {
            Opcode::Sload8 | Opcode::Sload16 | Opcode::Sload32 => (Opcode::Sextend, Some(ty)),
            Opcode::Sload8x8 | Opcode::Sload16x4 | Opcode::Sload32x2 => {
                (Opcode::SwidenLow, whole.split_lanes())
            }
            Opcode::Uload8x8 | Opcode::Uload16x4 | Opcode::Uload32x2 => {
                (Opcode::UwidenLow, whole.split_lanes())
            }
            _ => return Ok(value),
        };
        let extended = extension
            .1
            .and_then(|from| apply(Op::Plain(extension.0), whole, &[(from, value)], false));
        extended.ok_or(Stop::Inconclusive)
    }
}
