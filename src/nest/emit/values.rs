//! Nodes as instructions.

use super::{Emitter, Values};
use crate::analysis::poly::Poly;
use crate::ir::clone::clone_inst;
use crate::ir::fold::iconst;
use crate::nest::form::build::commutes;
use crate::nest::form::nodes::{BUFFER_BYTES, Kind, NodeId, Op};
use cranelift_codegen::ir::immediates::{Ieee16, Ieee32, Ieee64};
use cranelift_codegen::ir::types::{F16, F32, F64, F128, I64, I128};
use cranelift_codegen::ir::{
    ConstantData, Endianness, Inst, InstBuilder, MemFlagsData, Opcode, StackSlotData,
    StackSlotKind, Type, Value,
};

impl Emitter<'_> {
    pub(super) fn values(&mut self, nodes: &[NodeId]) -> Values {
        nodes.iter().map(|&node| self.value(node)).collect()
    }

    pub(super) fn poly(&mut self, poly: &Poly) -> Value {
        self.typed(I64, poly.clone())
    }

    fn typed(&mut self, ty: Type, poly: Poly) -> Value {
        let node = self.nodes.affine(ty, poly);
        self.value(node)
    }

    pub(super) fn value(&mut self, node: NodeId) -> Value {
        if let Some(&value) = self.known.get(&node) {
            return value;
        }
        let ty = self.nodes[node].ty;
        let value = match self.nodes[node].kind.clone() {
            Kind::Value(value) => return value,
            Kind::Buffer => {
                let data = StackSlotData::new(StackSlotKind::ExplicitSlot, BUFFER_BYTES as u32, 4);
                let slot = self.buffer.expect("a schedule uses the buffer only if there is one");
                let slot = *slot.get_or_init(|| self.func.create_sized_stack_slot(data));
                self.at().ins().stack_addr(I64, slot, 0)
            }
            Kind::Affine(poly) => self.sum(ty, &poly),
            Kind::Apply(op, mut args) => {
                // Cranelift computes operands in order, and the deeper one first needs fewer registers.
                if matches!(op, Op::Plain(opcode) if commutes(opcode))
                    && self.nodes[args[1]].data
                    && self.nodes[args[1]].depth > self.nodes[args[0]].depth
                {
                    args.swap(0, 1);
                }
                let args = self.values(&args);
                self.operation(op, ty, &args)
            }
            Kind::Hoisted(_) if self.nodes[node].stage == 0 => {
                return self.hoisted_load(node, None);
            }
            Kind::Hoisted(_) | Kind::Resumed | Kind::Counter(_) | Kind::Def(_) => {
                unreachable!("{node} is used outside its scope")
            }
        };
        self.learn(node, value);
        value
    }

    /// Adds the fastest-changing term last, so that Cranelift can hoist the sum of the others.
    fn sum(&mut self, ty: Type, poly: &Poly) -> Value {
        let (nodes, constant) = (&self.nodes, poly.constant_term());
        let pace = |symbol: &u32| {
            let node = NodeId::of(*symbol);
            (self.counters.iter().position(|&counter| counter == node), !nodes[node].fixed, node)
        };
        let Some(last) = poly.symbols().max_by_key(pace) else {
            return iconst(&mut self.at(), ty, constant as u64);
        };
        if constant != 0 {
            let (rest, constant) =
                (self.typed(ty, poly.variable_part()), self.typed(ty, Poly::constant(constant)));
            return self.at().ins().iadd(rest, constant);
        }
        if poly.as_symbol().is_some() {
            let wide = self.value(NodeId::of(last));
            return self.at().ins().ireduce(ty, wide);
        }
        let (mut times, rest) = (poly.coefficient(last), poly.without(last));
        let subtract = !rest.is_zero() && times.as_constant().is_some_and(|times| times < 0);
        if subtract {
            times = -&times;
        }
        let mut term = self.typed(ty, Poly::symbol(last));
        if times.as_constant() != Some(1) {
            let times = self.typed(ty, times);
            term = self.at().ins().imul(term, times);
        }
        if rest.is_zero() {
            return term;
        }
        let rest = self.typed(ty, rest);
        self.plain(if subtract { Opcode::Isub } else { Opcode::Iadd }, ty, &[rest, term])
    }

    pub(super) fn plain(&mut self, opcode: Opcode, ty: Type, args: &[Value]) -> Value {
        let constraints = opcode.constraints();
        let control = match args {
            _ if !constraints.is_polymorphic() => cranelift_codegen::ir::types::INVALID,
            [_, second, _] if constraints.use_typevar_operand() => {
                self.func.dfg.value_type(*second)
            }
            [first, ..] if constraints.use_typevar_operand() => self.func.dfg.value_type(*first),
            _ => ty,
        };
        let mut at = self.at();
        let (inst, dfg) = match *args {
            [a] => at.ins().Unary(opcode, control, a),
            [a, b] => at.ins().Binary(opcode, control, a, b),
            _ => at.ins().Ternary(opcode, control, args[0], args[1], args[2]),
        };
        dfg.first_result(inst)
    }

    /// A copy of an instruction of the original, with other operands.
    pub(super) fn like(&mut self, inst: Inst, args: &[Value]) -> Value {
        let copy = clone_inst(self.func, inst);
        self.func.dfg.inst_args_mut(copy).copy_from_slice(args);
        self.func.layout.append_inst(copy, self.block);
        self.func.dfg.first_result(copy)
    }

    fn operation(&mut self, op: Op, ty: Type, args: &[Value]) -> Value {
        match op {
            Op::Plain(opcode) => self.plain(opcode, ty, args),
            Op::Icmp(cc) => self.at().ins().icmp(cc, args[0], args[1]),
            Op::Fcmp(cc) => {
                let [a, b] = [args[0], args[1]].map(|arg| self.in_register(arg));
                self.at().ins().fcmp(cc, a, b)
            }
            Op::Lane(Opcode::Extractlane, lane) => self.at().ins().extractlane(args[0], lane),
            Op::Lane(_, lane) => self.at().ins().insertlane(args[0], args[1], lane),
            Op::Bitcast => {
                let mut flags = MemFlagsData::new();
                if self.func.dfg.value_type(args[0]).lane_count() != ty.lane_count() {
                    flags.set_endianness(Endianness::Little);
                }
                self.at().ins().bitcast(ty, flags, args[0])
            }
            Op::Shuffle(bytes) => {
                let mask = self.func.dfg.immediates.push(ConstantData::from(&bytes[..]));
                self.at().ins().shuffle(args[0], args[1], mask)
            }
            // Cranelift recognizes this as `pmaddwd`.
            Op::Dot => {
                let products = [Opcode::SwidenLow, Opcode::SwidenHigh].map(|half| {
                    let wide = [args[0], args[1]].map(|arg| self.plain(half, ty, &[arg]));
                    self.plain(Opcode::Imul, ty, &wide)
                });
                self.plain(Opcode::IaddPairwise, ty, &products)
            }
            Op::Bits(bits) => self.bits(ty, bits),
            Op::Unlikely => args[0],
            Op::Like(inst) => self.like(inst, args),
        }
    }

    /// A float that compares as `value` does, and that is no load if the target needs that.
    fn in_register(&mut self, value: Value) -> Value {
        let ty = self.func.dfg.value_type(value);
        if !ty.is_vector() || !self.target.compares_need_alignment {
            return value;
        }
        let zero = self.bits(ty, 0);
        self.at().ins().fadd(value, zero)
    }

    fn bits(&mut self, ty: Type, bits: u128) -> Value {
        match ty {
            F16 => self.at().ins().f16const(Ieee16::with_bits(bits as u16)),
            F32 => self.at().ins().f32const(Ieee32::with_bits(bits as u32)),
            F64 => self.at().ins().f64const(Ieee64::with_bits(bits as u64)),
            // The only constant of this type that the nest tier makes is zero.
            I128 => {
                let zero = self.at().ins().iconst(I64, 0);
                self.at().ins().uextend(I128, zero)
            }
            _ => {
                let mut bytes = bits.to_le_bytes().to_vec();
                bytes.resize(ty.bytes() as usize, 0);
                let constant = self.func.dfg.constants.insert(bytes.into());
                if ty == F128 {
                    self.at().ins().f128const(constant)
                } else {
                    self.at().ins().vconst(ty, constant)
                }
            }
        }
    }
}
