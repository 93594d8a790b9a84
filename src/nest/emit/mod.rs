//! The one emitter: writes a guard and a fresh nest in front of the original.
//!
//! It knows nothing of schedules or vectors, which have already been spelled out in the tree.

mod addresses;
mod anchor;
mod entry;
mod values;
mod warm_up;

pub use crate::transform::unit::Setting;
pub use entry::{Entry, emit};
pub use warm_up::warm_up;

use super::form::nodes::{Kind, NodeId, Nodes, Op, buffer_slot};
use super::form::tree::{Access, Confine, Leave, Loop, Stmt, Var, accesses, any, assigned};
use crate::ir::block_before;
use crate::ir::edges::{Edge, as_args};
use crate::ir::fold::{icmp_imm, is_word};
use crate::mutants::waived;
use crate::options::Options;
use crate::target::Target;
use addresses::Walk;
use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, ExtFuncData, ExternalName, Function, Inst, InstBuilder, MemFlagsData, Opcode,
    Signature, SourceLoc, StackSlot, Type, Value,
};
use cranelift_codegen::isa::CallConv;
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::cell::OnceCell;

type Values = SmallVec<[Value; 8]>;

struct Emitter<'e> {
    func: &'e mut Function,
    nodes: &'e mut Nodes,
    options: &'e Options,
    target: &'e Target,
    buffer: Option<&'e OnceCell<StackSlot>>,
    block: Block,
    /// Whether the blocks being made seldom run.
    is_cold: bool,
    /// The original's header. New blocks go before it.
    header: Block,
    /// Where [`Leave::Again`] goes.
    guard: Block,
    srcloc: SourceLoc,
    /// The nodes computed in the blocks that dominate this one, and the order they were added in.
    known: FxHashMap<NodeId, Value>,
    learned: Vec<NodeId>,
    vars: SecondaryMap<Var, Option<Value>>,
    /// The counters of the loops around, outer first.
    counters: Vec<NodeId>,
    /// All ones unless a branch on the way here was mispredicted, if anything is confined.
    mask: Option<Value>,
    /// How the innermost loop around walks its arrays.
    walk: Walk,
    /// For each loop around, the block after it and the variables that it passes there.
    breaks: Vec<(Block, SmallVec<[Var; 8]>)>,
    headers: Vec<Block>,
    innermost: Vec<anchor::Emitted>,
    /// Whether floats are copied on their way into and out of the nest.
    detaches: bool,
}

fn confines(body: &[Stmt]) -> bool {
    any(body, |stmt| stmt.access().is_some_and(|access| access.confine != Confine::No))
}

/// Whether the loop stores confined data to the buffer, and is not around the loops that read it.
fn fills_buffer(lp: &Loop) -> bool {
    let all = accesses(&lp.body);
    let mut own = all.iter().filter(|access| access.0.slot == Some(buffer_slot())).peekable();
    own.peek().is_some() && own.all(|&(access, writes)| writes && access.confine != Confine::No)
}

/// The flags of a new access: the original's region and trap, and no promise about the address.
fn plain_flags(flags: MemFlagsData) -> MemFlagsData {
    MemFlagsData::new().with_trap_code(flags.trap_code()).with_alias_region(flags.alias_region())
}

impl Emitter<'_> {
    fn at(&mut self) -> FuncCursor<'_> {
        FuncCursor::new(self.func).with_srcloc(self.srcloc).at_bottom(self.block)
    }

    fn new_block(&mut self, params: impl IntoIterator<Item = Type>) -> (Block, Values) {
        let block = block_before(self.func, self.header);
        if self.is_cold {
            self.func.layout.set_cold(block);
        }
        (block, params.into_iter().map(|ty| self.func.dfg.append_block_param(block, ty)).collect())
    }

    fn learn(&mut self, node: NodeId, value: Value) {
        self.known.insert(node, value);
        self.learned.push(node);
    }

    /// Runs `emit` for blocks that do not dominate what follows them.
    fn scoped(&mut self, emit: impl FnOnce(&mut Self)) {
        let (learned, mask) = (self.learned.len(), self.mask);
        emit(self);
        for node in self.learned.split_off(learned) {
            self.known.remove(&node);
        }
        self.mask = mask;
    }

    fn var(&mut self, var: Var) -> Value {
        self.vars[var].unwrap_or_else(|| {
            let zero = self.nodes.zero(self.nodes.vars[var]);
            self.value(zero)
        })
    }

    /// The register allocator gives a parameter and all its arguments one home. If the original
    /// passes the same parameter across a call, that home is the stack, so a copy keeps them apart.
    fn detached(&mut self, value: Value) -> Value {
        let float = matches!(self.func.dfg.value_type(value), F32 | F64);
        if self.detaches && float { self.at().ins().fcopysign(value, value) } else { value }
    }

    fn read(&mut self, vars: &[Var]) -> Values {
        vars.iter().map(|&var| self.var(var)).collect()
    }

    fn write(&mut self, vars: &[Var], values: &[Value]) {
        vars.iter().zip(values).for_each(|(&var, &value)| self.vars[var] = Some(value));
    }

    fn block_for(&mut self, vars: &[Var]) -> (Block, Values) {
        let types: SmallVec<[Type; 8]> = vars.iter().map(|&var| self.nodes.vars[var]).collect();
        self.new_block(types)
    }

    fn jump(&mut self, target: Block, args: &[Value]) {
        self.at().ins().jump(target, &as_args(args));
    }

    /// Branches away if `cond` holds, and goes on in a new block, which Cranelift lays out next.
    fn leave_if(&mut self, cond: Value, target: Block, args: &[Value]) {
        let next = self.new_block([]).0;
        self.at().ins().brif(cond, target, &as_args(args), next, &[]);
        self.block = next;
    }

    /// `value` if `cond` is `truth`, and otherwise zero, even under speculation.
    fn clamp(&mut self, cond: Value, truth: bool, value: Value) -> Value {
        let zero = self.at().ins().iconst(I64, 0);
        let (then, otherwise) = if truth { (value, zero) } else { (zero, value) };
        self.at().ins().select_spectre_guard(cond, then, otherwise)
    }

    fn call(&mut self, name: ExternalName, args: &[Value], returns: Option<Type>) {
        let (flags, is_libcall) = (&self.target.flags, matches!(name, ExternalName::LibCall(_)));
        let colocated = is_libcall && flags.use_colocated_libcalls();
        let mut signature = Signature::new(match is_libcall {
            true => CallConv::for_libcall(flags, self.target.call_conv),
            false => self.target.call_conv,
        });
        signature.params.extend(args.iter().map(|&arg| match self.func.dfg.value_type(arg) {
            I64 => AbiParam::new(I64),
            narrow => AbiParam::new(narrow).uext(),
        }));
        signature.returns.extend(returns.map(AbiParam::new));
        let signature = self.func.import_signature(signature);
        let callee =
            self.func.import_function(ExtFuncData { name, signature, colocated, patchable: false });
        self.at().ins().call(callee, args);
    }

    fn locate(&mut self, inst: Inst) {
        self.srcloc = self.func.srcloc(inst);
    }

    /// Returns whether control can reach the end.
    fn body(&mut self, body: &[Stmt]) -> bool {
        body.iter().all(|stmt| self.statement(stmt))
    }

    fn statement(&mut self, stmt: &Stmt) -> bool {
        match stmt {
            Stmt::Load(def, access) => self.load(*def, access),
            Stmt::Store(value, access) => {
                let (value, (address, offset)) = (self.value(*value), self.address(access));
                self.locate(access.inst);
                self.at().ins().store(plain_flags(access.flags), value, address, offset);
            }
            Stmt::Get(def, var) => {
                let value = self.var(*var);
                self.learn(*def, value);
            }
            Stmt::Set(var, node) => {
                let value = self.value(*node);
                self.vars[*var] =
                    Some(if self.nodes[*node].fixed { self.detached(value) } else { value });
            }
            Stmt::Reduce(var, opcode, value) => {
                let (old, value, ty) = (self.var(*var), self.value(*value), self.nodes.vars[*var]);
                self.vars[*var] = Some(self.plain(*opcode, ty, &[old, value]));
            }
            Stmt::Checked(def, inst, args) | Stmt::Pure(def, inst, args) => {
                let args = self.values(args);
                let value = self.like(*inst, &args);
                self.learn(*def, value);
            }
            Stmt::Trap(cond, code, inst) => {
                let cond = self.value(*cond);
                self.locate(*inst);
                self.at().ins().trapnz(cond, *code);
            }
            Stmt::Exit(cond, leave, args) => {
                let (args, always) = (self.values(args), self.nodes.constant(*cond) == Some(1));
                let target = if let Leave::To(block) = *leave { block } else { self.guard };
                if always {
                    let args: Values = args.iter().map(|&arg| self.detached(arg)).collect();
                    self.jump(target, &args);
                    return false;
                }
                let cond = self.value(*cond);
                self.leave_if(cond, target, &args);
            }
            Stmt::Break => {
                let (after, vars) = self.breaks.last().cloned().expect("a break is inside a loop");
                let values = self.read(&vars);
                self.jump(after, &values);
                return false;
            }
            Stmt::Call(libcall, args) => {
                let args = self.values(args);
                self.call(ExternalName::LibCall(*libcall), &args, Some(I64));
            }
            Stmt::If(cond, then, otherwise) => self.branch(*cond, [then, otherwise], stmt),
            Stmt::Loop(inner) => self.repeat(inner),
        }
        true
    }

    fn load(&mut self, def: NodeId, access: &Access) {
        let (address, offset) = self.address(access);
        self.locate(access.inst);
        let flags = plain_flags(access.flags);
        // Cranelift fuses an extension into a load only if nothing comes between them.
        let extensions = [Opcode::Uextend, Opcode::Sextend]
            .into_iter()
            .flat_map(|opcode| [(opcode, I64), (opcode, I32)]);
        let mut extensions = extensions.filter(|_| is_word(access.ty));
        let extended = extensions
            .find_map(|(opcode, ty)| Some((self.nodes.find(opcode, ty, def)?, opcode, ty)));
        let mut at = self.at();
        let Some((extended, opcode, ty)) = extended else {
            let value = at.ins().load(access.ty, flags, address, offset);
            return self.learn(def, value);
        };
        let wide = match (opcode, access.bytes()) {
            (Opcode::Uextend, 1) => at.ins().uload8(ty, flags, address, offset),
            (Opcode::Uextend, 2) => at.ins().uload16(ty, flags, address, offset),
            (Opcode::Uextend, _) => at.ins().uload32(flags, address, offset),
            (_, 1) => at.ins().sload8(ty, flags, address, offset),
            (_, 2) => at.ins().sload16(ty, flags, address, offset),
            (_, _) => at.ins().sload32(flags, address, offset),
        };
        let narrow = at.ins().ireduce(access.ty, wide);
        self.learn(extended, wide);
        self.learn(def, narrow);
    }

    fn branch(&mut self, cond: NodeId, arms: [&Vec<Stmt>; 2], whole: &Stmt) {
        let vars = assigned(std::slice::from_ref(whole));
        let (before, test) = (self.read(&vars), self.value(cond));
        let blocks = [self.new_block([]).0, self.new_block([]).0];
        let (join, merged) = self.block_for(&vars);
        let (was_cold, is_rare) =
            (self.is_cold, matches!(self.nodes[cond].kind, Kind::Apply(Op::Unlikely, _)));
        self.at().ins().brif(test, blocks[0], &[], blocks[1], &[]);
        for (index, arm) in arms.into_iter().enumerate() {
            (self.block, self.is_cold) = (blocks[index], was_cold || is_rare && index == 0);
            if self.is_cold {
                self.func.layout.set_cold(self.block);
            }
            self.write(&vars, &before);
            self.scoped(|emitter| {
                // The guard's claims about an arm may rest on its condition, unless that is data,
                // or a rare case that the vectorizer set apart.
                if let Some(mask) =
                    emitter.mask.filter(|_| !emitter.nodes[cond].data && !is_rare && confines(arm))
                {
                    emitter.mask = Some(emitter.clamp(test, index == 0, mask));
                }
                if emitter.body(arm) {
                    let values = emitter.read(&vars);
                    emitter.jump(join, &values);
                }
            });
        }
        (self.block, self.is_cold) = (join, was_cold);
        self.write(&vars, &merged);
    }

    /// Emits a loop with its test at the bottom.
    fn repeat(&mut self, lp: &Loop) {
        let vars = assigned(&lp.body);
        let starts = self.read(&vars);
        let count = self.poly(&lp.count);
        let (after, results) = self.block_for(&vars);
        // If a loop that fills the buffer ends too soon, what follows would read stale stack.
        let fills = self.mask.is_some() && fills_buffer(lp) && !waived("spectre-buffer");
        let mask_after = fills.then(|| self.func.dfg.append_block_param(after, I64));
        self.scoped(|emitter| {
            emitter.mask = emitter.mask.filter(|_| confines(&lp.body));
            if !lp.nonempty && emitter.nodes.interval(&lp.count).0 < 1 {
                let empty = icmp_imm(&mut emitter.at(), IntCC::SignedLessThanOrEqual, count, 0);
                let mut passed = starts.clone();
                passed.extend(
                    emitter.mask.filter(|_| fills).map(|mask| emitter.clamp(empty, true, mask)),
                );
                emitter.leave_if(empty, after, &passed);
                emitter.mask = emitter.mask.map(|mask| emitter.clamp(empty, false, mask));
            }
            let mut walk = emitter.plan_walk(lp, count);
            let mut entering: Values = walk.cursors.iter().map(|cursor| cursor.start).collect();
            entering.extend(emitter.mask.filter(|_| !walk.innermost));
            let own = entering.len();
            entering.extend_from_slice(&starts);
            let types: SmallVec<[Type; 8]> =
                entering.iter().map(|&value| emitter.func.dfg.value_type(value)).collect();
            let (header, params) = emitter.new_block(types);
            emitter.jump(header, &entering);
            let entry = Edge::only(emitter.block);
            emitter.block = header;
            emitter.headers.push(header);
            walk.cursors.iter_mut().zip(&params).for_each(|(cursor, &param)| cursor.now = param);
            if own > walk.cursors.len() {
                emitter.mask = Some(params[own - 1]);
            }
            emitter.write(&vars, &params[own..]);
            let counter = emitter.iteration(&walk);
            emitter.learn(lp.counter, counter);

            let outer = std::mem::replace(&mut emitter.walk, walk);
            emitter.counters.push(lp.counter);
            emitter.breaks.push((after, vars.clone()));
            let goes_on = emitter.body(&lp.body);
            emitter.breaks.pop();
            emitter.counters.pop();
            let walk = std::mem::replace(&mut emitter.walk, outer);
            if goes_on {
                let (more, mut next) = emitter.advance(&walk);
                let mut values = emitter.read(&vars);
                next.extend_from_slice(&values);
                values.extend(
                    emitter.mask.filter(|_| fills).map(|mask| emitter.clamp(more, false, mask)),
                );
                emitter.at().ins().brif(more, header, &as_args(&next), after, &as_args(&values));
                if walk.innermost {
                    let made = header.as_u32()..emitter.func.dfg.num_blocks() as u32;
                    let back_edge = Edge { from: emitter.block, arm: 0 };
                    emitter.innermost.push(anchor::Emitted {
                        entry,
                        back_edge,
                        blocks: made.map(Block::from_u32).collect(),
                    });
                }
            }
        });
        (self.block, self.mask) = (after, mask_after.or(self.mask));
        self.write(&vars, &results);
    }
}
