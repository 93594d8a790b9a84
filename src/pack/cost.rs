//! The cycles that a region takes, from the prices in [`machine`](crate::machine).

use super::graph::{Graph, Id, Op};
use super::shuffle::is_one_instruction;
use crate::machine::{Port, Price};
use crate::target::{Target, Vectors};
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Opcode, Type};
use cranelift_entity::SecondaryMap;

/// Registers that addresses, counters and intermediate results take from loaded values.
const RESERVED_REGISTERS: [u32; 2] = [6, 4];

/// The instructions for `op` on vectors with lanes of type `lane`, if it compiles to no call.
pub fn vector_count(target: &Target, op: Op, lane: Type) -> Option<f32> {
    use Opcode::*;
    let (bits, x86) = (lane.bits(), target.vectors != Vectors::Neon);
    let avx512 = target.vectors == Vectors::Avx512;
    let either = |on_x86: f32, on_arm: f32| if x86 { on_x86 } else { on_arm };
    Some(match op {
        Op::Shuffle(bytes) if !is_one_instruction(bytes) => either(3.0, 2.0),
        Op::Shuffle(_) => 1.0,
        Op::Extract(0) if lane.is_float() => 0.0,
        Op::Extract(_) | Op::Insert(_) | Op::Plain(Splat) if !lane.is_float() => 2.0,
        Op::Extract(_) | Op::Insert(_) | Op::Plain(Splat) => 1.0,
        Op::Icmp(IntCC::Equal | IntCC::SignedGreaterThan | IntCC::SignedLessThan) => 1.0,
        Op::Icmp(_) => either(if bits == 64 { 4.0 } else { 3.0 }, 1.0),
        Op::Fcmp(_) if target.compares_need_alignment => return None,
        Op::Fcmp(
            FloatCC::Equal
            | FloatCC::NotEqual
            | FloatCC::LessThan
            | FloatCC::LessThanOrEqual
            | FloatCC::GreaterThan
            | FloatCC::GreaterThanOrEqual,
        ) => 1.0,
        Op::Plain(opcode) => match opcode {
            Iadd | Isub | Band | Bor | Bxor | Bnot | Ineg | Fadd | Fsub | Fmul | Fdiv | Sqrt
            | Fneg | Fabs | Ceil | Floor | Trunc | Nearest | ScalarToVector | SwidenLow
            | UwidenLow | FvpromoteLow | Fvdemote => 1.0,
            Imul if bits == 8 && x86 => return None,
            Imul if bits == 64 => either(if avx512 { 3.0 } else { 8.0 }, 7.0),
            Imul => either(if bits == 32 { 2.0 } else { 1.0 }, 1.0),
            Smin | Smax | Umin | Umax | Iabs if bits == 64 => either(5.0, 2.0),
            Smin | Smax | Umin | Umax | Iabs => 1.0,
            Ishl | Ushr => either(if bits == 8 { 2.0 } else { 1.0 }, 1.0),
            Sshr => either(if bits == 8 || bits == 64 && !avx512 { 5.0 } else { 1.0 }, 1.0),
            Bitselect => either(2.0, 1.0),
            Fmin | Fmax => either(8.0, 1.0),
            Fma if target.fused_multiply_add => 1.0,
            FcvtFromSint if bits == 32 => 1.0,
            FcvtFromUint | FcvtToSintSat if bits == 32 => either(7.0, 1.0),
            _ => return None,
        },
        _ => return None,
    })
}

/// The price of a node that is not a load.
pub fn price(target: &Target, graph: &Graph, id: Id) -> Price {
    let node = &graph[id];
    let from = node.args.first().map_or(node.ty, |&arg| graph[arg].ty);
    let opcode = match node.op {
        Op::Plain(opcode) => opcode,
        Op::Icmp(_) => Opcode::Icmp,
        _ => Opcode::Nop,
    };
    let count = match node.op {
        _ if node.args.is_empty() || node.known.is_some() => 0.0,
        Op::Cast if node.ty.is_vector() => 0.0,
        _ if node.ty.is_vector() || from.is_vector() => {
            vector_count(target, node.op, node.ty.lane_type()).unwrap_or(2.0)
        }
        // It becomes part of an address.
        Op::Plain(Opcode::Iadd) if node.ty == I64 && !node.loaded => 0.0,
        Op::Plain(Opcode::FcvtToSintSat | Opcode::FcvtToUintSat) => 3.0,
        _ => return target.machine.scalar(opcode, from, node.ty),
    };
    Price::of(opcode, node.ty, count, Port::Vector)
}

/// What a run of code asks of each part of the core.
#[derive(Clone, Default)]
pub struct Work {
    instructions: f32,
    vector: f32,
    shuffles: f32,
    divider: f32,
    loads: f32,
    stores: f32,
    /// Integers, and floats or vectors, loaded since the last store. Cranelift computes a value only
    /// where it is first needed, so they all wait in registers.
    waiting: [u32; 2],
    most_waiting: [u32; 2],
}

impl Work {
    pub fn add(&mut self, target: &Target, graph: &Graph, id: Id) {
        if !graph[id].varies && target.hoists_invariants {
            return;
        }
        let Price { count, port, .. } = price(target, graph, id);
        self.instructions += if port == Port::Divider { 1.0 } else { count };
        match port {
            Port::Scalar => {}
            Port::Vector => self.vector += count,
            Port::Divider => self.divider += count,
        }
        use Opcode::{Splat, SwidenLow, UwidenLow};
        if let Op::Shuffle(_)
        | Op::Insert(_)
        | Op::Extract(_)
        | Op::Plain(Splat | SwidenLow | UwidenLow) = graph[id].op
        {
            self.shuffles += count;
        }
    }

    pub fn load(&mut self, ty: Type) {
        let class = usize::from(!ty.is_int());
        self.waiting[class] += 1;
        self.most_waiting[class] = self.most_waiting[class].max(self.waiting[class]);
        self.loads += 1.0;
    }

    pub fn store(&mut self) {
        self.waiting = [0; 2];
        self.stores += 1.0;
    }

    pub fn branch(&mut self) {
        self.instructions += 1.0;
    }

    pub fn cycles(&self, target: &Target) -> f32 {
        let registers = [target.general_registers, target.vector_registers];
        let spilled = |class: usize| {
            self.most_waiting[class].saturating_sub(registers[class] - RESERVED_REGISTERS[class])
        };
        let (machine, spills) = (target.machine, (spilled(0) + spilled(1)) as f32);
        let (loads, stores) = (self.loads + spills, self.stores + spills);
        let bounds = [
            (self.instructions + loads + stores) / machine.issue_width,
            self.vector / machine.vector_ports,
            // At most half of the vector ports move lanes.
            self.shuffles * 2.0 / machine.vector_ports,
            loads / machine.load_ports,
            stores / machine.store_ports,
        ];
        bounds.into_iter().fold(self.divider, f32::max)
    }
}

/// The longest latency from a parameter of the loop to one of the values in `next`.
pub fn recurrence(target: &Target, graph: &Graph, next: &[Id]) -> f32 {
    let mut ready = SecondaryMap::<Id, Option<f32>>::new();
    for id in graph.needed(next.iter().copied()) {
        ready[id] = match graph[id].op {
            Op::Input(_) | Op::Carried(_) => graph[id].varies.then_some(0.0),
            _ => (graph[id].args.iter().filter_map(|&arg| ready[arg]).reduce(f32::max))
                .map(|start| start + price(target, graph, id).latency),
        };
    }
    next.iter().filter_map(|&id| ready[id]).fold(0.0, f32::max)
}
