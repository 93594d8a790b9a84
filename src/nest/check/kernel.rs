//! Runs a kernel.

use super::memory::{Memory, Touch, Version};
use super::ops::{Operand, apply, decode, ones, real};
use super::values::Values;
use super::{End, Stop};
use crate::nest::form::nodes::{BUFFER_BYTES, NodeId, Op, buffer_slot};
use crate::nest::form::tree::{Access, Loop, Stmt, Var};
use cranelift_codegen::ir::types::I8;
use cranelift_codegen::ir::{
    Function, Inst, InstructionData, LibCall, MemFlagsData, Opcode, TrapCode,
};
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

pub struct Run<'r, 'a> {
    values: &'r mut Values<'a>,
    memory: &'r mut Memory,
    version: Version,
    vars: SecondaryMap<Var, u128>,
    /// The bytes of the buffer that have been stored.
    buffer: FxHashMap<u64, u8>,
    /// The number of steps at which it gives up.
    limit: usize,
    /// Bytes that would tell more at the start of a page, each with its access: in the lifted kernel
    /// those that may fault, and in the fast one those that the lifted one does not touch.
    pub edges: Vec<(&'a Access, u64)>,
}

/// The result of an instruction of the original that has one.
pub fn compute(
    func: &Function,
    inst: Inst,
    args: &[Operand],
    reassociates: bool,
) -> Result<u128, Stop> {
    use Opcode::*;
    let (op, ty) = (decode(func, inst), func.dfg.value_type(func.dfg.first_result(inst)));
    // A callee is taken to hash its arguments.
    if let InstructionData::Call { func_ref, .. } = func.dfg.insts[inst] {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((func_ref, args));
        return Ok(u128::from(hash) & ones(ty.bits()));
    }
    op.and_then(|op| apply(op, ty, args, reassociates)).ok_or_else(|| {
        let Some(Op::Plain(opcode)) = op.filter(|_| ty.bits() <= 64) else {
            return Stop::Inconclusive;
        };
        let (from, last) = args[args.len() - 1];
        Stop::End(End::Trap(match (opcode, real(last as u64, from.bits())) {
            (Udiv | Urem | Sdiv | Srem, _) if last == 0 => TrapCode::INTEGER_DIVISION_BY_ZERO,
            (FcvtToSint | FcvtToUint, Some(real)) if real.is_nan() => {
                TrapCode::BAD_CONVERSION_TO_INTEGER
            }
            (Sdiv, _) | (FcvtToSint | FcvtToUint, Some(_)) => TrapCode::INTEGER_OVERFLOW,
            _ => return Stop::Inconclusive,
        }))
    })
}

impl<'r, 'a> Run<'r, 'a> {
    pub fn new(
        values: &'r mut Values<'a>,
        memory: &'r mut Memory,
        version: Version,
        steps: usize,
    ) -> Self {
        let limit = values.steps + steps;
        let (vars, buffer, edges) = Default::default();
        Run { values, memory, version, vars, buffer, limit, edges }
    }

    pub fn kernel(&mut self, body: &'a [Stmt]) -> Result<End, Stop> {
        self.values.set_anywhere(None);
        let stop = self.body(body).expect_err("a verified kernel ends by leaving");
        self.values.set_anywhere(Some(0));
        stop.into_end()
    }

    fn get(&mut self, id: NodeId) -> Result<u128, Stop> {
        self.values.get(id).ok_or(Stop::Inconclusive)
    }

    fn all(&mut self, ids: &[NodeId]) -> Result<Vec<u128>, Stop> {
        ids.iter().map(|&id| self.get(id)).collect()
    }

    fn step(&mut self) -> Result<(), Stop> {
        self.values.steps += 1;
        if self.values.steps > self.limit { Err(Stop::Inconclusive) } else { Ok(()) }
    }

    fn body(&mut self, body: &'a [Stmt]) -> Result<(), Stop> {
        body.iter().try_for_each(|stmt| self.statement(stmt))
    }

    fn statement(&mut self, stmt: &'a Stmt) -> Result<(), Stop> {
        let nodes = self.values.nodes;
        self.step()?;
        match *stmt {
            Stmt::Load(def, ref access) => {
                let value = self.access(access, None)?;
                self.values.set(def, value);
            }
            Stmt::Store(value, ref access) => {
                let value = self.get(value)?;
                self.access(access, Some(value))?;
            }
            Stmt::Get(def, var) => self.values.set(def, self.vars[var]),
            Stmt::Set(var, value) => self.vars[var] = self.get(value)?,
            Stmt::Reduce(var, opcode, value) => {
                let ty = nodes.vars[var];
                let args = [(ty, self.vars[var]), (ty, self.get(value)?)];
                self.vars[var] = apply(Op::Plain(opcode), ty, &args, nodes.reassociates)
                    .ok_or(Stop::Inconclusive)?;
            }
            Stmt::Checked(def, inst, ref args) | Stmt::Pure(def, inst, ref args) => {
                let args: Vec<Operand> =
                    args.iter().map(|&arg| nodes[arg].ty).zip(self.all(args)?).collect();
                self.values.set(def, compute(self.values.func, inst, &args, nodes.reassociates)?);
            }
            Stmt::Trap(cond, ..) | Stmt::Exit(cond, ..) if self.get(cond)? == 0 => {}
            Stmt::Trap(_, code, _) => return Err(Stop::End(End::Trap(code))),
            Stmt::Exit(_, leave, ref args) => {
                return Err(Stop::End(End::Exit(leave, self.all(args)?)));
            }
            Stmt::Break => return Err(Stop::Break),
            Stmt::Call(libcall, ref args) => {
                let args = self.all(args)?;
                self.call(libcall, &args)?;
            }
            Stmt::If(cond, ref then, ref otherwise) => {
                let taken = self.get(cond)? != 0;
                self.body(if taken { then } else { otherwise })?;
            }
            Stmt::Loop(ref lp) => match self.repeat(lp) {
                Err(Stop::Break) => {}
                other => other?,
            },
        }
        Ok(())
    }

    fn repeat(&mut self, lp: &'a Loop) -> Result<(), Stop> {
        let count = self.values.poly(&lp.count).ok_or(Stop::Inconclusive)?;
        if lp.nonempty && count < 1 {
            let (version, header) = (self.version, lp.header);
            return Err(Stop::Wrong(format!(
                "{version} omits the test before {header}, whose count is {count}"
            )));
        }
        (0..count).try_for_each(|iteration| {
            self.values.set(lp.counter, iteration as u128);
            self.step().and_then(|()| self.body(&lp.body))
        })
    }

    fn access(&mut self, access: &'a Access, value: Option<u128>) -> Result<u128, Stop> {
        let base = access.base.map_or(Ok(0), |base| self.get(base))? as u64;
        let address =
            base.wrapping_add(self.values.poly(&access.offset).ok_or(Stop::Inconclusive)? as u64);
        if access.slot == Some(buffer_slot()) {
            return self.in_buffer(address, access.ty.bytes().into(), value);
        }
        let touch = Touch { address, ty: access.ty, flags: access.flags, slot: access.slot };
        if access.in_extent && !self.memory.in_extent(&touch) {
            return Err(Stop::Wrong(format!(
                "{} leaves its extent, at {address:#x}",
                self.version
            )));
        }
        self.values.steps += 2;
        let result = self.memory.access(self.version, touch, value);
        let may_fault = self.version == Version::Lifted && access.may_fault();
        self.edges.extend(
            self.memory.stray.take().or(may_fault.then_some(address)).map(|byte| (access, byte)),
        );
        result
    }

    fn in_buffer(&mut self, start: u64, bytes: u64, value: Option<u128>) -> Result<u128, Stop> {
        if start > BUFFER_BYTES as u64 - bytes {
            return Err(Stop::Wrong(format!("{} leaves the buffer, at {start:#x}", self.version)));
        }
        self.buffer.extend(
            value.into_iter().flat_map(|value| (start..start + bytes).zip(value.to_le_bytes())),
        );
        let held = (start..start + bytes)
            .rev()
            .try_fold(0, |high, at| Some(high << 8 | u128::from(*self.buffer.get(&at)?)));
        held.ok_or_else(|| {
            Stop::Wrong(format!("{} reads the buffer before storing, at {start:#x}", self.version))
        })
    }

    fn call(&mut self, libcall: LibCall, args: &[u128]) -> Result<(), Stop> {
        let (LibCall::Memset | LibCall::Memmove, &[target, source, length]) = (libcall, args)
        else {
            return Err(Stop::Inconclusive);
        };
        let mut bytes = Vec::new();
        for at in 0..length {
            self.step()?;
            bytes.push(if libcall == LibCall::Memset {
                source
            } else {
                self.byte(source + at, None)?
            });
        }
        (target..)
            .zip(bytes)
            .try_for_each(|(address, byte)| self.byte(address, Some(byte)).map(drop))
    }

    fn byte(&mut self, address: u128, value: Option<u128>) -> Result<u128, Stop> {
        let flags = MemFlagsData::new().with_notrap();
        let touch = Touch { address: address as u64, ty: I8, flags, slot: None };
        self.memory.access(self.version, touch, value)
    }
}
