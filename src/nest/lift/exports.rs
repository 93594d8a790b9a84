//! What the code after a nest reads of a vector that leaves it.
//!
//! A vectorized sum is followed by shuffles that add up its lanes, and a recurrence by a read of
//! its last lane. Then the nest need only leave some vector with the same total, or the same lane,
//! which frees a schedule to use other lanes.

use super::Lifter;
use super::vectors::{is_plain_cast, shuffle_mask};
use crate::ir::edges::successors;
use crate::mutants::legal;
use crate::nest::form::nodes::{Args, NodeId};
use cranelift_codegen::ir::types::{I8, I16, I32, I64};
use cranelift_codegen::ir::{Block, Function, Inst, InstructionData, Opcode, Type, Value};
use rustc_hash::FxHashMap;
use std::cell::Cell;

/// The uses of a value can only be found by a scan, so that of a larger function is not made.
const MAX_FUNCTION_SIZE: usize = 20_000;
/// How many instructions may be looked at for one nest, however many vectors leave it.
const MAX_VISITS: usize = 2 * MAX_FUNCTION_SIZE;
/// How many vectors and block parameters may lie between the nest and what reads its lanes.
const MAX_STEPS: u32 = 24;

/// For each lane of a vector, the set of the exported lanes that it combines. `None` if it has one
/// twice, or part of one.
type Sources = Vec<Option<u16>>;

/// Follows an exported vector, read as lanes of one type.
struct Reader<'f> {
    func: &'f Function,
    /// The instructions that use any vector.
    users: &'f [Inst],
    ty: Type,
    steps: u32,
    visits: &'f Cell<usize>,
    /// The one operation that combines lanes, and the one set of them that is extracted.
    opcode: Option<Opcode>,
    read: Option<u16>,
}

impl Reader<'_> {
    /// Checks every use of `root` and of the vectors made from it.
    fn follow(&mut self, root: Value) -> Option<()> {
        self.visits.set(self.visits.get().checked_sub(self.users.len())?);
        let (dfg, count) = (&self.func.dfg, 16 / self.ty.bytes() as usize);
        let whole: Sources = (0..count).map(|lane| Some(1 << lane)).collect();
        let mut known = FxHashMap::from_iter([(root, whole.clone())]);
        let operands = |inst| dfg.inst_values(inst).map(|value| dfg.resolve_aliases(value));
        for (at, &inst) in self.users.iter().enumerate() {
            if !operands(inst).any(|value| known.contains_key(&value)) {
                continue;
            }
            self.steps = self.steps.checked_sub(1)?;
            let sources = |value| known.get(&dfg.resolve_aliases(value));
            if matches!(dfg.insts[inst].opcode(), Opcode::Jump | Opcode::Brif) {
                for (edge, target) in successors(self.func, self.func.layout.inst_block(inst)?) {
                    for (&arg, &param) in
                        edge.values(self.func)?.iter().zip(dfg.block_params(target))
                    {
                        if let Some(passed) = sources(arg) {
                            legal("export-passed-whole", *passed == whole)
                                .then(|| self.follow(param))??;
                        }
                    }
                }
                continue;
            }
            let lanes = dfg.inst_args(inst).iter().map(|&arg| sources(arg).cloned());
            let lanes: Sources =
                lanes.flat_map(|own| own.unwrap_or(vec![Some(0); count])).collect();
            if let InstructionData::BinaryImm8 { opcode: Opcode::Extractlane, arg, imm } =
                dfg.insts[inst]
            {
                (dfg.value_type(arg).lane_bits() == self.ty.bits()).then_some(())?;
                let read = lanes[usize::from(imm)]?;
                legal("export-one-reading", *self.read.get_or_insert(read) == read).then_some(())?;
                continue;
            }
            let made = self.result(inst, &lanes)?;
            let result = dfg.first_result(inst);
            // The layout need not follow dominance, and an earlier use would have been missed.
            let used_above =
                self.users[..at].iter().any(|&user| operands(user).any(|v| v == result));
            (!used_above).then(|| known.insert(result, made))?;
        }
        Some(())
    }

    /// The sources of the vector that `inst` makes, from those of all its operands' lanes.
    fn result(&mut self, inst: Inst, lanes: &[Option<u16>]) -> Option<Sources> {
        use Opcode::*;
        let (func, size) = (self.func, self.ty.bytes() as usize);
        match func.dfg.insts[inst].opcode() {
            Bitcast if is_plain_cast(func, inst) => Some(lanes.to_vec()),
            Shuffle => {
                let picked = |bytes: &[u8]| {
                    let lane = usize::from(bytes[0]) / size;
                    let whole = bytes
                        .iter()
                        .map(|&byte| usize::from(byte))
                        .eq(lane * size..(lane + 1) * size);
                    lanes[lane].filter(|_| whole)
                };
                Some(shuffle_mask(func, inst)?.chunks(size).map(picked).collect())
            }
            opcode @ (Iadd | Imul | Smin | Smax | Umin | Umax | Band | Bor | Bxor) => {
                let own_lanes = matches!(opcode, Band | Bor | Bxor)
                    || func.dfg.ctrl_typevar(inst).lane_type() == self.ty;
                let alike = own_lanes && *self.opcode.get_or_insert(opcode) == opcode;
                legal("export-one-operation", alike).then_some(())?;
                let (left, right) = lanes.split_at(lanes.len() / 2);
                let joined = |(&a, &b): (&Option<u16>, &Option<u16>)| {
                    legal("export-lane-once", a? & b? == 0).then_some(a? | b?)
                };
                Some(left.iter().zip(right).map(joined).collect())
            }
            _ => None,
        }
    }
}

impl Lifter<'_, '_> {
    /// The arguments for `target`, with each vector cut down to what is read of it.
    pub(super) fn exported(&mut self, target: Block, mut args: Args) -> Args {
        let (func, dfg) = (self.shape.func, &self.shape.func.dfg);
        let is_vector = |value| dfg.value_type(value).is_vector();
        let params = dfg.block_params(target);
        if dfg.num_insts() > MAX_FUNCTION_SIZE || !params.iter().any(|&param| is_vector(param)) {
            return args;
        }
        let insts = func.layout.blocks().flat_map(|block| func.layout.block_insts(block));
        let users: Vec<Inst> = insts.filter(|&inst| dfg.inst_values(inst).any(is_vector)).collect();
        let visits = &Cell::new(MAX_VISITS);
        for (arg, &param) in args.iter_mut().zip(params) {
            let full_width = is_vector(param) && dfg.value_type(param).bits() == 128;
            let readers = [I32, I16, I8, I64].into_iter().filter(|_| full_width);
            let mut readers = readers.map(|ty| Reader {
                func,
                users: &users,
                ty,
                steps: MAX_STEPS,
                visits,
                opcode: None,
                read: None,
            });
            *arg = readers.find_map(|reader| self.cut_down(*arg, param, reader)).unwrap_or(*arg);
        }
        args
    }

    fn cut_down(&mut self, vector: NodeId, param: Value, mut reader: Reader) -> Option<NodeId> {
        reader.follow(param)?;
        let (nodes, ty, read) = (&mut self.nodes, reader.ty, reader.read?);
        let count = 16 / ty.bytes();
        let lanes = if read.is_power_of_two() {
            vec![nodes.extract(vector, ty, read.trailing_zeros()); count as usize]
        } else {
            let opcode =
                reader.opcode.filter(|_| legal("export-all-lanes", read.count_ones() == count))?;
            let mut lanes = vec![nodes.identity(opcode, ty); count as usize];
            let all: Vec<NodeId> = (0..count).map(|at| nodes.extract(vector, ty, at)).collect();
            lanes[0] = all.into_iter().reduce(|a, b| nodes.binary(opcode, a, b))?;
            lanes
        };
        let rebuilt = nodes.vector(&lanes);
        Some(nodes.cast(rebuilt, nodes[vector].ty))
    }
}
