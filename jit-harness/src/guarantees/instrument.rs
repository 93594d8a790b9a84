//! Makes a function report its work, its stores, its shared accesses and its polls.

use crate::case::CaseFunction;
use crate::jit::Event;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{
    AbiParam, AliasRegion, ExtFuncData, ExternalName, Function, Inst, InstBuilder, InstructionData,
    Opcode, Signature, Value,
};
use cranelift_codegen::isa::CallConv;

/// What a division or a square root costs beside a simple instruction.
const SLOW: u64 = 12;
/// A fill or a copy does one instruction's work for each `2^4` bytes.
const LOG_BYTES_PER_INST: i64 = 4;

/// The regions of a function that another thread may use.
#[derive(Default)]
pub struct Regions {
    shared: Vec<Option<AliasRegion>>,
    /// Those of them whose loads are compared with something, if the function polls.
    polled: Vec<Option<AliasRegion>>,
}

fn insts(func: &Function) -> impl Iterator<Item = Inst> {
    func.layout.blocks().flat_map(|block| func.layout.block_insts(block))
}

/// The region of a store that is not atomic, or of a load. A poll may become an atomic one.
fn region(func: &Function, inst: Inst) -> Option<Option<AliasRegion>> {
    match func.dfg.insts[inst] {
        data if data.opcode() == Opcode::Bitcast => None,
        InstructionData::Load { flags, .. }
        | InstructionData::LoadNoOffset { flags, .. }
        | InstructionData::Store { flags, .. } => Some(func.dfg.mem_flags[flags].alias_region()),
        _ => None,
    }
}

impl Regions {
    pub fn of(function: &CaseFunction) -> Regions {
        let func = &function.func;
        let loaded = |value| region(func, func.dfg.value_def(value).inst()?);
        let shared = function.stated("shared").into_iter().filter_map(|name| {
            match name.strip_prefix("region") {
                Some(number) => Some(Some(AliasRegion::from_u32(number.parse().ok()?))),
                None => loaded(Value::from_u32(name[1..].parse().ok()?)),
            }
        });
        let shared: Vec<_> = shared.collect();
        let polls = !function.stated("poll").is_empty();
        let tests =
            insts(func).filter(|&inst| polls && func.dfg.insts[inst].opcode() == Opcode::Icmp);
        let compared = tests.flat_map(|inst| func.dfg.inst_args(inst)).filter_map(|&v| loaded(v));
        Regions { polled: compared.filter(|region| shared.contains(region)).collect(), shared }
    }
}

fn work(opcode: Opcode) -> u64 {
    use Opcode::*;
    match opcode {
        Iconst | SequencePoint => 0,
        Sqrt | Fdiv | Udiv | Sdiv | Urem | Srem => SLOW,
        _ => 1,
    }
}

fn stored_bytes(func: &Function, opcode: Opcode, value: Value) -> u32 {
    match opcode {
        Opcode::Istore8 => 1,
        Opcode::Istore16 => 2,
        Opcode::Istore32 => 4,
        _ => func.dfg.value_type(value).bytes(),
    }
}

pub fn instrument(func: &mut Function, regions: &Regions, call_conv: CallConv) {
    let params = vec![AbiParam::new(I64); 3];
    let signature = func.import_signature(Signature { params, returns: Vec::new(), call_conv });
    let name = ExternalName::testcase("looplift_event");
    let callee =
        func.import_function(ExtFuncData { name, signature, colocated: false, patchable: false });
    let report = |at: &mut FuncCursor, event: Event, first: Value, second: u32| {
        let [event, second] = [event as i64, second.into()].map(|n| at.ins().iconst(I64, n));
        at.ins().call(callee, &[event, first, second]);
    };
    let mut pending = 0;
    for inst in insts(func).collect::<Vec<_>>() {
        let (data, region) = (func.dfg.insts[inst], region(func, inst));
        let is_in = |list: &[_]| region.is_some_and(|region| list.contains(&region));
        let mut at = FuncCursor::new(func).at_inst(inst);
        pending += work(data.opcode());
        if data.opcode().is_terminator() || is_in(&regions.shared) {
            let amount = at.ins().iconst(I64, std::mem::take(&mut pending) as i64);
            report(&mut at, Event::Work, amount, 0);
            if is_in(&regions.polled) {
                report(&mut at, Event::Poll, amount, 0);
            } else if is_in(&regions.shared) {
                report(&mut at, Event::SharedAccess, amount, 0);
            }
        }
        match data {
            InstructionData::Store { opcode, args: [value, address], offset, .. } => {
                let offset = at.ins().iconst(I64, i64::from(offset));
                let address = at.ins().iadd(address, offset);
                let bytes = stored_bytes(at.func, opcode, value);
                report(&mut at, Event::Store, address, bytes);
            }
            InstructionData::Call { func_ref, .. } => {
                let is_libcall =
                    matches!(at.func.dfg.ext_funcs[func_ref].name, ExternalName::LibCall(_));
                let length = at.func.dfg.inst_args(inst).get(2).copied();
                if let Some(length) =
                    length.filter(|&n| is_libcall && at.func.dfg.value_type(n) == I64)
                {
                    let shift = at.ins().iconst(I64, LOG_BYTES_PER_INST);
                    let amount = at.ins().ushr(length, shift);
                    report(&mut at, Event::Work, amount, 0);
                }
            }
            _ => {}
        }
    }
}
