//! Vector instructions as nodes, and vectors of counters.
//!
//! LLVM computes the addresses of a gather in a vector, `<0, 1, 2, 3>` stepped by 4. Taken as a
//! function of the loop's counter, each of its lanes is an affine address again.

use super::Lifter;
use super::shape::Shape;
use crate::analysis::flow::LoopId;
use crate::ir::defining_inst;
use crate::nest::form::nodes::{NodeId, Op};
use cranelift_codegen::ir::types::I64X2;
use cranelift_codegen::ir::{
    ConstantData, Endianness, Function, Inst, InstructionData, Opcode, Type, Value,
};

/// Whether `inst` is a `bitcast` between vectors that keeps every byte in its place in memory.
pub fn is_plain_cast(func: &Function, inst: Inst) -> bool {
    let InstructionData::LoadNoOffset { opcode: Opcode::Bitcast, arg, flags } =
        func.dfg.insts[inst]
    else {
        return false;
    };
    [arg, func.dfg.first_result(inst)].iter().all(|&value| func.dfg.value_type(value).is_vector())
        && func.dfg.mem_flags[flags].explicit_endianness() != Some(Endianness::Big)
}

fn sixteen_bytes(data: &ConstantData) -> Option<[u8; 16]> {
    data.as_slice().try_into().ok()
}

/// The bytes that a `shuffle` picks.
pub fn shuffle_mask(func: &Function, inst: Inst) -> Option<[u8; 16]> {
    let InstructionData::Shuffle { imm, .. } = func.dfg.insts[inst] else { return None };
    sixteen_bytes(&func.dfg.immediates[imm]).filter(|bytes| bytes.iter().all(|&byte| byte < 32))
}

fn vector_constant(func: &Function, inst: Inst) -> Option<u128> {
    let InstructionData::UnaryConst { opcode: Opcode::Vconst, constant_handle } =
        func.dfg.insts[inst]
    else {
        return None;
    };
    sixteen_bytes(func.dfg.constants.get(constant_handle)).map(u128::from_le_bytes)
}

impl Shape<'_> {
    /// The type in which each iteration adds one constant to every lane of a parameter of the
    /// header, and that constant.
    pub fn vector_step(self, id: LoopId, param: Value) -> Option<(Type, i64)> {
        let func = self.func;
        func.dfg.value_type(param).is_vector().then_some(())?;
        let uncast = |value: Value| {
            let cast = |value| defining_inst(func, value).filter(|&inst| is_plain_cast(func, inst));
            let sources = |&value: &Value| Some(func.dfg.inst_args(cast(value)?)[0]);
            std::iter::successors(Some(value), sources).take(4).last().unwrap_or(value)
        };
        let next = uncast(self.flow.back_edge(id).value(func, func.dfg.value_def(param).num())?);
        let InstructionData::Binary { opcode: Opcode::Iadd, args } =
            func.dfg.insts[defining_inst(func, next)?]
        else {
            return None;
        };
        let (args, ty) = (args.map(uncast), func.dfg.value_type(next));
        let step = args[1 - args.iter().position(|&arg| arg == param)?];
        let step = vector_constant(func, defining_inst(func, step)?)?;
        let same_lanes = step.rotate_left(ty.lane_bits()) == step;
        same_lanes.then_some((ty, step as i64))
    }
}

impl Lifter<'_, '_> {
    /// The node for a vector instruction with an immediate, if it is one that the nest tier knows.
    pub(super) fn vector_op(&mut self, inst: Inst, ty: Type, args: &[NodeId]) -> Option<NodeId> {
        let (func, nodes) = (self.shape.func, &mut self.nodes);
        Some(match func.dfg.insts[inst] {
            InstructionData::BinaryImm8 { opcode: Opcode::Extractlane, imm, .. } => {
                let plain = nodes.raw(Op::Lane(Opcode::Extractlane, imm), ty, args);
                let lane = (args[0], ty, imm.into());
                (!nodes[plain].data)
                    .then(|| self.lanes.lane(nodes, lane))
                    .flatten()
                    .unwrap_or(plain)
            }
            InstructionData::TernaryImm8 { opcode: Opcode::Insertlane, imm, .. } => {
                nodes.raw(Op::Lane(Opcode::Insertlane, imm), ty, args)
            }
            InstructionData::Shuffle { .. } => {
                nodes.raw(Op::Shuffle(shuffle_mask(func, inst)?), ty, args)
            }
            _ if is_plain_cast(func, inst) => nodes.cast(args[0], ty),
            _ => nodes.raw(Op::Bits(vector_constant(func, inst)?), ty, args),
        })
    }

    /// A vector of counters that began as `start`, as a function of the loop's `counter`.
    pub(super) fn vector_counter(
        &mut self,
        id: LoopId,
        param: Value,
        start: NodeId,
        counter: NodeId,
    ) -> Option<NodeId> {
        let (ty, step) = self.shape.vector_step(id, param).filter(|_| self.knows_lanes())?;
        let nodes = &mut self.nodes;
        let added = nodes.affine(ty.lane_type(), &counter.poly() * step);
        let (first, added) = (nodes.cast(start, ty), nodes.unary(Opcode::Splat, ty, added));
        let now = nodes.binary(Opcode::Iadd, first, added);
        Some(nodes.cast(now, nodes[start].ty))
    }

    /// The vector of type `ty` that a load such as `uload8x8` makes of its eight bytes.
    pub(super) fn widened(&mut self, loaded: NodeId, widen: Opcode, ty: Type) -> Option<NodeId> {
        self.knows_lanes().then_some(())?;
        let low = self.nodes.unary(Opcode::ScalarToVector, I64X2, loaded);
        let narrow = self.nodes.cast(low, ty.split_lanes()?);
        Some(self.nodes.unary(widen, ty, narrow))
    }

    /// Lanes are numbered from the lowest address, which takes a little-endian target.
    pub(super) fn knows_lanes(&self) -> bool {
        self.target.endianness == Endianness::Little
    }
}
