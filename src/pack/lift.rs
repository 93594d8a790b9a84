//! Turns straight-line code into a function from the memory on entry to a set of stores.
//!
//! Within a group of accesses every dependence is known, so a load of what the region has stored
//! becomes that value, and an overwritten store goes. Different groups are assumed not to overlap,
//! and branches and checks to go the usual way. The guard tests both.

use super::cost::Work;
use super::graph::{Graph, Id, Op};
use super::linear::Forms;
use super::memory::{Address, Group, Site, overlap};
use super::split::Pieces;
use crate::analysis::accessible::{describes_extent, is_accessible};
use crate::analysis::alias::{Aliases, Location};
use crate::analysis::flow::LoopId;
use crate::facts::{Root, Source};
use crate::ir::defining_inst;
use crate::ir::effects::{Access, Effect};
use crate::ir::flags::rebuilt;
use crate::ir::fold::is_word;
use crate::mutants::legal;
use crate::transform::unit::Unit;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I64};
use cranelift_codegen::ir::{Endianness, Inst, InstructionData, Opcode, Type, Value};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The guard compares groups in pairs, and their accesses too.
const MAX_GROUPS: usize = 24;
const MAX_SITES: usize = 512;
/// How far the arithmetic of addresses is followed to before the region.
const IMPORT_DEPTH: u32 = 6;

/// What a region does.
#[derive(Default)]
pub struct Lifted {
    pub graph: Graph,
    pub forms: Forms,
    pub groups: Vec<Group>,
    /// In the original's order.
    pub sites: Vec<Site>,
    /// Values that the guard must find to be nonzero, or else zero.
    pub conditions: Vec<(Id, bool)>,
    /// What the original costs.
    pub work: Work,
}

pub struct Lifter<'a> {
    unit: &'a Unit<'a>,
    aliases: &'a Aliases<'a>,
    id: LoopId,
    pub lifted: Lifted,
    values: FxHashMap<Value, Id>,
    pieces: Pieces,
    has_stored: bool,
}

fn is_supported(ty: Type) -> bool {
    let lane = ty.lane_type();
    (is_word(lane) || lane == F32 || lane == F64)
        && (ty == lane || ty.is_vector() && ty.bits() == 128)
}

impl<'a> Lifter<'a> {
    pub fn new(unit: &'a Unit<'a>, aliases: &'a Aliases<'a>, id: LoopId) -> Self {
        let (lifted, values, pieces) = Default::default();
        Lifter { unit, aliases, id, lifted, values, pieces, has_stored: false }
    }

    pub fn value(&mut self, value: Value) -> Id {
        self.import(value, IMPORT_DEPTH)
    }

    pub fn bind(&mut self, value: Value, id: Id) {
        self.values.insert(value, id);
    }

    fn import(&mut self, value: Value, depth: u32) -> Id {
        use Opcode::*;
        if let Some(&id) = self.values.get(&value) {
            return id;
        }
        let (func, ty) = (&*self.unit.func, self.unit.func.dfg.value_type(value));
        let follow = |&inst: &Inst| match func.dfg.insts[inst].opcode() {
            Iconst | F32const | F64const | Vconst => true,
            Iadd | Isub | Imul | Ishl | Bor | Band | Uextend | SelectSpectreGuard | Load => {
                depth > 0 && ty.is_int() && matches!(self.unit.effects.of(func, inst), Effect::Pure)
            }
            _ => false,
        };
        let inst = defining_inst(func, value).filter(follow);
        let id = inst.and_then(|inst| self.pure(inst, depth.saturating_sub(1)));
        let graph = &mut self.lifted.graph;
        let varies = || self.unit.flow.defines(func, self.id, value);
        let id = id.unwrap_or_else(|| graph.input(value, ty, varies()));
        if graph.constant(id).is_none() {
            graph[id].known.get_or_insert(value);
        }
        self.values.insert(value, id);
        id
    }

    /// Assumes that `value` is nonzero, or else zero.
    pub fn assume(&mut self, value: Value, nonzero: bool) -> Option<()> {
        let id = self.value(value);
        let (graph, id) = (&self.lifted.graph, self.lifted.graph.condition(id));
        (legal("pack-early-condition", !graph[id].loaded) && is_word(graph[id].ty)).then_some(())?;
        self.lifted.conditions.push((id, nonzero));
        self.lifted.work.branch();
        Some(())
    }

    /// Adds the next instruction. If it does not fit, the region must end before it.
    pub fn push(&mut self, inst: Inst) -> Option<()> {
        let func = &*self.unit.func;
        self.lifted.graph.origin = Some(inst);
        let id = match (self.unit.effects.of(func, inst), func.dfg.insts[inst]) {
            (Effect::Store(access), _) => return self.store(inst, access),
            (Effect::Load(access), _) => self.load(inst, access)?,
            (Effect::Pure, InstructionData::Load { arg, offset, flags, .. }) => {
                let bytes = func.dfg.value_type(func.dfg.first_result(inst)).bytes();
                let flags = func.dfg.mem_flags[flags];
                self.load(inst, Access { address: arg, offset: offset.into(), bytes, flags })?
            }
            (Effect::Pure, _) => {
                let old = self.lifted.graph.len();
                let id = self.pure(inst, IMPORT_DEPTH)?;
                let Lifted { graph, work, .. } = &mut self.lifted;
                if id.as_u32() as usize >= old {
                    work.add(self.unit.target, graph, id);
                }
                self.pieces.simplify(graph, id)
            }
            (Effect::Check, InstructionData::CondTrap { opcode, arg, .. }) => {
                return self.assume(arg, opcode == Opcode::Trapz);
            }
            _ => return None,
        };
        self.bind(func.dfg.first_result(inst), id);
        Some(())
    }

    fn pure(&mut self, inst: Inst, depth: u32) -> Option<Id> {
        use InstructionData as Data;
        let dfg = &self.unit.func.dfg;
        let (&[result], operands) = (dfg.inst_results(inst), dfg.inst_args(inst)) else {
            return None;
        };
        let mut types = operands.iter().chain([&result]).map(|&value| dfg.value_type(value));
        types.all(is_supported).then_some(())?;
        let args: SmallVec<[Id; 3]> = operands.iter().map(|&arg| self.import(arg, depth)).collect();
        let (graph, ty) = (&mut self.lifted.graph, dfg.value_type(result));
        let op = match dfg.insts[inst] {
            Data::UnaryImm { imm, .. } => return Some(graph.int(ty, imm.bits())),
            Data::UnaryIeee32 { imm, .. } => Op::Const(imm.bits().into()),
            Data::UnaryIeee64 { imm, .. } => Op::Const(imm.bits().into()),
            Data::UnaryConst { constant_handle, .. } => {
                let bytes = dfg.constants.get(constant_handle).as_slice();
                Op::Const(u128::from_le_bytes(bytes.try_into().ok()?))
            }
            Data::Ternary { opcode: Opcode::Select, .. } => return Some(select(graph, &args)),
            Data::Unary { opcode, .. }
            | Data::Binary { opcode, .. }
            | Data::Ternary { opcode, .. } => Op::Plain(opcode),
            Data::IntCompare { cond, .. } => Op::Icmp(cond),
            Data::FloatCompare { cond, .. } => Op::Fcmp(cond),
            Data::LoadNoOffset { opcode: Opcode::Bitcast, flags, .. } => {
                let little = dfg.mem_flags[flags].explicit_endianness() != Some(Endianness::Big);
                let alike = graph[args[0]].ty.is_vector() == ty.is_vector();
                return (legal("pack-cast-order", little) && alike)
                    .then(|| graph.view(args[0], ty));
            }
            Data::BinaryImm8 { opcode: Opcode::Extractlane, imm, .. } => Op::Extract(imm),
            Data::TernaryImm8 { opcode: Opcode::Insertlane, imm, .. } => Op::Insert(imm),
            Data::Shuffle { imm, .. } => {
                Op::Shuffle(dfg.immediates[imm].as_slice().try_into().ok()?)
            }
            Data::Load { flags, offset, .. }
                if dfg.mem_flags[flags].explicit_endianness() != Some(Endianness::Big) =>
            {
                Op::Steady(dfg.mem_flags[flags], offset.into())
            }
            data if args.is_empty() => Op::Nullary(data),
            _ => return None,
        };
        Some(graph.node(op, ty, &args))
    }

    fn load(&mut self, inst: Inst, access: Access) -> Option<Id> {
        let (func, facts) = (&*self.unit.func, self.unit.effects.facts);
        let ty = func.dfg.value_type(func.dfg.first_result(inst));
        let extension = match func.dfg.insts[inst].opcode() {
            Opcode::Load => None,
            Opcode::Uload8 | Opcode::Uload16 | Opcode::Uload32 => Some(Opcode::Uextend),
            Opcode::Sload8 | Opcode::Sload16 | Opcode::Sload32 => Some(Opcode::Sextend),
            _ => return None,
        };
        let (mut site, address, location) = self.site(inst, access, ty)?;
        let graph = &mut self.lifted.graph;
        // A pure load is safe only at an address that the original computes.
        let is_pure = matches!(self.unit.effects.of(func, inst), Effect::Pure)
            && legal("pack-steady-address", self.unit.are_invariant(self.id, &[access.address]));
        if extension.is_none() && (is_pure || describes_extent(func, facts, &location)) {
            return Some(graph.node(Op::Steady(access.flags, access.offset), ty, &[site.operand]));
        }
        let stored = if extension.is_some() { integer(access.bytes) } else { ty };
        let index = self.lifted.sites.len();
        site.value = match self.place(&mut site, address, location) {
            Some(group) => self.read(group, site.offset, stored)?,
            None if legal("pack-kept-before-stores", !self.has_stored) => {
                self.lifted.graph.node(Op::Kept(index), stored, &[])
            }
            None => return None,
        };
        let value = site.value;
        self.lifted.work.load(stored);
        self.record(site);
        let graph = &mut self.lifted.graph;
        Some(extension.map_or(value, |opcode| graph.node(Op::Plain(opcode), ty, &[value])))
    }

    /// What `group` holds at `offset` now.
    fn read(&mut self, group: usize, offset: i64, ty: Type) -> Option<Id> {
        let Lifted { graph, groups, sites, .. } = &mut self.lifted;
        let range = offset..offset + i64::from(ty.bytes());
        let mut stores = groups[group].sites.iter().rev().map(|&site| &sites[site]);
        match stores.find(|site| site.writes && overlap(&site.range(), &range)) {
            None => Some(graph.node(Op::Load(group, offset), ty, &[])),
            Some(store) => legal("pack-forward-whole", store.range() == range)
                .then(|| graph.cast(store.value, ty)),
        }
    }

    fn store(&mut self, inst: Inst, access: Access) -> Option<()> {
        let dfg = &self.unit.func.dfg;
        let stored = dfg.inst_args(inst)[0];
        let (mut site, address, location) = self.site(inst, access, dfg.value_type(stored))?;
        let mut value = self.value(stored);
        let group = self.place(&mut site, address, location)?;
        let Lifted { graph, groups, sites, .. } = &mut self.lifted;
        let (range, earlier) = (site.range(), groups[group].sites.iter().copied());
        let hit: SmallVec<[usize; 4]> =
            earlier.filter(|&at| sites[at].writes && overlap(&sites[at].range(), &range)).collect();
        let covered =
            |&at: &usize| range.start <= sites[at].offset && sites[at].range().end <= range.end;
        legal("pack-overwrite-whole", hit.iter().all(covered)).then_some(())?;
        hit.into_iter().for_each(|at| sites[at].overwritten = true);
        if graph[value].ty.bytes() != access.bytes {
            value = graph.node(Op::Plain(Opcode::Ireduce), integer(access.bytes), &[value]);
        }
        let pieces = self.pieces.split(graph, value);
        let bytes = site.bytes / pieces.len() as i64;
        for (value, index) in pieces.into_iter().zip(0..) {
            let offset = site.offset + index * bytes;
            self.record(Site { offset, bytes, value, writes: true, ..site.clone() });
        }
        self.lifted.work.store();
        self.has_stored = true;
        Some(())
    }

    fn record(&mut self, site: Site) {
        if let Some(group) = site.group {
            self.lifted.groups[group].sites.push(self.lifted.sites.len());
        }
        self.lifted.sites.push(site);
    }

    /// Describes an access of a value of type `ty`, which is in no group yet.
    fn site(&mut self, inst: Inst, access: Access, ty: Type) -> Option<(Site, Address, Location)> {
        let Access { offset: immediate, flags, .. } = access;
        let operand = self.value(access.address);
        let Lifted { graph, forms, sites, .. } = &mut self.lifted;
        let little = legal("pack-byte-order", flags.explicit_endianness() != Some(Endianness::Big));
        (little && is_supported(ty) && graph[operand].ty == I64 && sites.len() < MAX_SITES)
            .then_some(())?;
        let mut location = self.aliases.locate(&access);
        // Wasmtime calls the header of a GC object `readonly` even right after it has stored it.
        if !legal("pack-readonly-initialized", flags.can_move()) {
            location.flags = rebuilt(flags, false, false);
        }
        let slot = location.in_slot(self.unit.func).map(|place| place.0);
        let address = Address::new(graph, forms, (operand, immediate), &location, slot);
        let site = Site {
            inst,
            group: None,
            offset: 0,
            bytes: access.bytes.into(),
            value: operand,
            writes: false,
            overwritten: false,
            operand,
            immediate,
            flags,
            check: address.check.map(|check| graph.condition(check)),
        };
        Some((site, address, location))
    }

    /// Puts `site` in a group, if the guard can show that it does not fault.
    fn place(&mut self, site: &mut Site, address: Address, location: Location) -> Option<usize> {
        let facts = self.unit.effects.facts;
        legal("pack-early-address", !self.lifted.graph[site.operand].loaded).then_some(())?;
        let in_sandbox = location.private.is_none()
            && facts.extents.iter().any(|entry| entry.0 == address.key.region && entry.1.sandbox);
        let safe = site.flags.notrap() || is_accessible(self.unit.func, facts, &location);
        let extent = match legal("pack-cannot-fault", safe) && site.check.is_none() && !in_sandbox {
            true => None,
            false => Some(self.extent(&address)?),
        };
        let groups = &mut self.lifted.groups;
        let found = (0..groups.len()).find_map(|at| Some((at, groups[at].offset(&address)?)));
        let group = match found {
            Some((group, offset)) => {
                site.offset = offset;
                groups[group].add(&address, site.range());
                group
            }
            None if groups.len() < MAX_GROUPS => {
                groups.push(Group::new(address, location));
                groups.len() - 1
            }
            None => return None,
        };
        groups[group].extent = groups[group].extent.or(extent);
        site.group = Some(group);
        site.group
    }

    /// The extent that `address` most likely lies in.
    fn extent(&self, address: &Address) -> Option<usize> {
        let (func, graph) = (&*self.unit.func, &self.lifted.graph);
        let params = func.dfg.block_params(func.layout.entry_block()?);
        let is_usable = |source: &Source| match source.root {
            Root::Constant(_) => true,
            Root::Param(index) => params.get(index).is_some_and(|&p| func.dfg.value_type(p) == I64),
            Root::Value(_) | Root::Symbol(_) => false,
        };
        let extents = self.unit.effects.facts.extents.iter().enumerate();
        let ours: SmallVec<[_; 2]> = extents
            .filter(|(_, (region, extent))| {
                *region == address.key.region
                    && extent.element_bytes == 1
                    && is_usable(&extent.base)
                    && is_usable(&extent.length)
            })
            .collect();
        let terms = &address.key.terms;
        let based = ours.iter().find(|(_, (_, extent))| {
            terms.iter().any(|term| is_source(graph, params, term.0, &extent.base))
        });
        based.or(ours.first().filter(|_| ours.len() == 1)).map(|entry| entry.0)
    }
}

/// Whether `id` is what `source` gives while the region runs.
pub fn is_source(graph: &Graph, params: &[Value], mut id: Id, source: &Source) -> bool {
    for &(wanted, _) in source.loads.iter().rev() {
        match graph[id].op {
            Op::Steady(_, offset) if offset == wanted && graph[id].ty == I64 => {
                id = graph[id].args[0]
            }
            _ => return false,
        }
    }
    match source.root {
        Root::Constant(value) => graph.constant(id) == Some(value.into()),
        Root::Param(index) => params.get(index).is_some_and(|&p| graph[id].op == Op::Input(p)),
        Root::Value(_) | Root::Symbol(_) => false,
    }
}

fn integer(bytes: u32) -> Type {
    Type::int_with_byte_size(bytes as u16).expect("a narrow access has the size of an integer")
}

/// A `select`, as a minimum or maximum if it is one.
fn select(graph: &mut Graph, args: &[Id]) -> Id {
    let (test, then, otherwise) = (graph.condition(args[0]), args[1], args[2]);
    let ordered = match (graph[test].op, &graph[test].args[..]) {
        (Op::Icmp(cc), compared) if compared == [then, otherwise] => Some(cc),
        (Op::Icmp(cc), compared) if compared == [otherwise, then] => {
            Some(cranelift_codegen::ir::condcodes::CondCode::swap_args(cc))
        }
        _ => None,
    };
    let opcode = match ordered {
        Some(IntCC::SignedLessThan | IntCC::SignedLessThanOrEqual) => Opcode::Smin,
        Some(IntCC::SignedGreaterThan | IntCC::SignedGreaterThanOrEqual) => Opcode::Smax,
        Some(IntCC::UnsignedLessThan | IntCC::UnsignedLessThanOrEqual) => Opcode::Umin,
        Some(IntCC::UnsignedGreaterThan | IntCC::UnsignedGreaterThanOrEqual) => Opcode::Umax,
        _ => return graph.plain(Opcode::Select, &[test, then, otherwise]),
    };
    graph.plain(opcode, &[then, otherwise])
}
