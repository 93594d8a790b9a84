//! Emits the nodes of a plan as instructions.

use super::graph::{Id, Op};
use super::guard::Test;
use super::plan::Plan;
use crate::analysis::flow::LoopId;
use crate::facts::Root;
use crate::ir::fold::iconst;
use crate::ir::{block_after, terminator};
use crate::mutants::legal;
use crate::transform::unit::Unit;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::types::{F32, F64, I64};
use cranelift_codegen::ir::{
    AliasRegion, Block, Endianness, Function, InstBuilder, InstructionData, MemFlagsData,
    SourceLoc, Type, Value,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub struct Emitter<'a> {
    pub func: &'a mut Function,
    pub plan: &'a mut Plan,
    pub values: FxHashMap<Id, Value>,
    /// The unfinished block that instructions are added to.
    pub block: Block,
    srcloc: SourceLoc,
}

/// The flags of an access that cannot fault.
fn safe(region: Option<AliasRegion>) -> MemFlagsData {
    MemFlagsData::new().with_notrap().with_alias_region(region)
}

/// The preheader of the outermost loop around `id`, or `id` itself, that makes no call.
pub fn before_calls(unit: &Unit, id: Option<LoopId>) -> Option<Block> {
    let is_call = |inst| unit.func.dfg.insts[inst].opcode().is_call();
    let has_no_call =
        |&id: &LoopId| legal("pack-extent-current", !unit.flow.insts(unit.func, id).any(is_call));
    let around = std::iter::successors(id, |&id| unit.flow.loops[id].parent);
    around.take_while(has_no_call).last().map(|id| unit.flow.entry(id).from)
}

impl<'a> Emitter<'a> {
    /// Starts at the end of `block`. The bases and lengths of extents are read there, or at the
    /// end of `preheader`.
    pub fn new(
        unit: &'a mut Unit,
        plan: &'a mut Plan,
        block: Block,
        preheader: Option<Block>,
    ) -> Self {
        let (func, facts) = (&mut *unit.func, unit.effects.facts);
        let srcloc =
            plan.lifted.sites.first().map(|site| func.srcloc(site.inst)).unwrap_or_default();
        let (graph, mut values) = (&plan.lifted.graph, FxHashMap::default());
        for id in graph.needed(plan.guard.tests.iter().map(|test| test.fails)) {
            let Op::Extent(extent, is_base) = graph[id].op else { continue };
            let extent = &facts.extents[extent].1;
            let source = if is_base { &extent.base } else { &extent.length };
            let mut at = match preheader.map(|preheader| terminator(func, preheader)) {
                Some(jump) => FuncCursor::new(func).at_inst(jump),
                None => FuncCursor::new(func).at_bottom(block),
            };
            let root = match (source.root, at.func.layout.entry_block()) {
                (Root::Param(index), Some(entry)) => at.func.dfg.block_params(entry)[index],
                (Root::Constant(value), _) => iconst(&mut at, I64, value),
                _ => unreachable!("a function with a loop has an entry"),
            };
            let load =
                |pointer, &(offset, region)| at.ins().load(I64, safe(region), pointer, offset);
            values.insert(id, source.loads.iter().fold(root, load));
        }
        Emitter { func, plan, values, block, srcloc }
    }

    pub fn at(&mut self) -> FuncCursor<'_> {
        FuncCursor::new(self.func).with_srcloc(self.srcloc).at_bottom(self.block)
    }

    pub fn all(&mut self, ids: impl IntoIterator<Item = Id>) -> Vec<Value> {
        ids.into_iter().map(|id| self.value(id)).collect()
    }

    pub fn value(&mut self, root: Id) -> Value {
        let mut pending = SmallVec::<[Id; 16]>::from_slice(&[root]);
        while let Some(&id) = pending.last() {
            let node = &self.plan.lifted.graph[id];
            let missing = node.args.iter().find(|arg| !self.values.contains_key(arg));
            let value = match (self.values.get(&id).copied().or(node.known), missing) {
                (Some(value), _) => value,
                (None, None) => self.instruction(id),
                (None, Some(&arg)) => {
                    pending.push(arg);
                    continue;
                }
            };
            self.values.insert(id, value);
            pending.pop();
        }
        self.values[&root]
    }

    /// Emits a node whose operands have values.
    fn instruction(&mut self, id: Id) -> Value {
        let node = &self.plan.lifted.graph[id];
        let (op, ty) = (node.op, node.ty);
        let args: SmallVec<[Value; 3]> = node.args.iter().map(|arg| self.values[arg]).collect();
        if let Op::Load(group, offset) = op {
            let (flags, pointer, displacement) = self.address(group, offset);
            return self.at().ins().load(ty, flags, pointer, displacement);
        }
        let mut at = self.at();
        let data = match (op, &args[..]) {
            (Op::Const(bits), _) => return constant(&mut at, ty, bits),
            (Op::Icmp(cc), &[a, b]) => return at.ins().icmp(cc, a, b),
            (Op::Fcmp(cc), &[a, b]) => return at.ins().fcmp(cc, a, b),
            (Op::Cast, &[value]) => {
                let flags = MemFlagsData::new().with_endianness(Endianness::Little);
                return at.ins().bitcast(ty, flags, value);
            }
            (Op::Extract(lane), &[vector]) => return at.ins().extractlane(vector, lane),
            (Op::Insert(lane), &[vector, value]) => {
                return at.ins().insertlane(vector, value, lane);
            }
            (Op::Shuffle(bytes), &[a, b]) => {
                let bytes = at.func.dfg.immediates.push(bytes[..].into());
                return at.ins().shuffle(a, b, bytes);
            }
            (Op::Steady(flags, offset), &[pointer]) => {
                return at.ins().load(ty, flags, pointer, offset);
            }
            (Op::Nullary(data), _) => data,
            (Op::Plain(opcode), &[arg]) => InstructionData::Unary { opcode, arg },
            (Op::Plain(opcode), &[a, b]) => InstructionData::Binary { opcode, args: [a, b] },
            (Op::Plain(opcode), &[a, b, c]) => InstructionData::Ternary { opcode, args: [a, b, c] },
            _ => unreachable!("{id} is given its value before it is used"),
        };
        let by_operand = data.opcode().constraints().requires_typevar_operand();
        let controlling = if by_operand { at.func.dfg.value_type(args[0]) } else { ty };
        let inst = at.func.dfg.make_inst(data);
        at.func.dfg.make_inst_results(inst, controlling);
        at.insert_inst(inst);
        at.func.dfg.first_result(inst)
    }

    fn address(&mut self, group: usize, offset: i64) -> (MemFlagsData, Value, i32) {
        let (pointer, displacement) = self.plan.guard.address(&mut self.plan.lifted, group, offset);
        (safe(self.plan.lifted.groups[group].key.region), self.value(pointer), displacement)
    }

    /// Goes on in a new block if the tests that `chosen` accepts pass.
    pub fn test(&mut self, chosen: impl Fn(&Test) -> bool, fallback: Block) {
        for test in self.plan.guard.tests.clone().into_iter().filter(chosen) {
            let fails = self.value(test.fails);
            let next = block_after(self.func, self.block);
            self.at().ins().brif(fails, fallback, &[], next, &[]);
            self.block = next;
        }
    }

    /// Emits the loads that may fault, then the other loads and all arithmetic, then the stores.
    pub fn body(&mut self) {
        for site in self.plan.guard.kept.clone() {
            let site = self.plan.lifted.sites[site].clone();
            let (pointer, ty) = (self.value(site.operand), self.plan.lifted.graph[site.value].ty);
            let srcloc = self.func.srcloc(site.inst);
            // It must stay behind the tests, even if the original could move.
            let flags = safe(site.flags.alias_region()).with_trap_code(site.flags.trap_code());
            let value =
                self.at().with_srcloc(srcloc).ins().load(ty, flags, pointer, site.immediate);
            self.values.insert(site.value, value);
        }
        self.all(self.plan.packed.roots().collect::<Vec<_>>());
        for index in 0..self.plan.packed.writes.len() {
            let write = &self.plan.packed.writes[index];
            let value = self.values[&write.value];
            let (flags, pointer, displacement) = self.address(write.group, write.offset);
            self.at().ins().store(flags, value, pointer, displacement);
        }
    }
}

fn constant(at: &mut FuncCursor, ty: Type, bits: u128) -> Value {
    match ty {
        F32 => at.ins().f32const(Ieee32::with_bits(bits as u32)),
        F64 => at.ins().f64const(Ieee64::with_bits(bits as u64)),
        _ if ty.is_vector() => {
            let handle = at.func.dfg.constants.insert(bits.to_le_bytes()[..].into());
            at.ins().vconst(ty, handle)
        }
        _ => iconst(at, ty, bits as u64),
    }
}
