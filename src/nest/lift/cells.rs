//! Counters that a front end keeps in memory: in a VM's frame, or in a global.
//!
//! ```text
//! while frame.i < n { a[frame.i] = 0; frame.i += 1 }   =>   for i in frame.i..n { a[i] = 0 }; frame.i = n
//! ```
//!
//! The walk carries the value of such a *cell* as if every block had a parameter for it. The guard
//! loads its first value, and checks that no other store hits it. Its own stores stay, unless
//! nothing can see them before the nest ends. Then one store at the end does for all.
//!
//! A *meter* is a cell that moves one way and is only checked, as Wasmer's metering points are.
//! [`interrupts`](super::interrupts) removes its checks as it does those of fuel.

use super::loops::Param;
use super::shape::Shape;
use super::{CLOBBERED, Lift, Lifter, UNCOUNTED};
use crate::analysis::failure::is_failure;
use crate::analysis::flow::LoopId;
use crate::ir::defining_inst;
use crate::ir::edges::successors;
use crate::ir::effects::{self, Effect};
use crate::ir::fold::{constant, is_word, signed};
use crate::mutants::legal;
use crate::nest::depend::{Arrays, independent, never_alias};
use crate::nest::form::nodes::{Args, Hoisted, NodeId, Timing};
use crate::nest::form::tree::{Access, Confine, Stmt, Var, any, edit_bodies};
use crate::nest::prove::{self, Proof, Space};
use crate::transform::exit_test::as_sum;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Inst, InstructionData, Opcode, Type, Value, ValueDef};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// A set of cells fits in a byte.
const MAX_CELLS: usize = 8;

/// A pointer from before the nest, or the instruction that gives the address of a slot or a symbol.
#[derive(Clone, Copy, PartialEq)]
enum Base {
    Value(Value),
    Named(InstructionData),
}

/// The accesses to one integer at an invariant address.
pub struct Cell {
    place: (Base, i64),
    ty: Type,
    /// Each after those that dominate it.
    accesses: SmallVec<[Inst; 4]>,
    pub is_meter: bool,
}

/// What the walk knows of a cell.
pub struct Held {
    pub value: NodeId,
    /// Stands for the first value, until the first access shows that the guard may load it.
    unknown: NodeId,
    first: Option<Access>,
}

impl Shape<'_> {
    /// Where an access is, if that is a constant offset from something that the nest does not change.
    fn place(self, root: LoopId, access: effects::Access) -> Option<(Base, i64)> {
        let inside = |value| self.flow.defines(self.func, root, value);
        let sum = as_sum(self.func, access.address);
        let (pointer, added) = sum.unwrap_or((access.address, 0));
        let offset = added.wrapping_add(access.offset.into());
        match defining_inst(self.func, pointer).map(|inst| self.func.dfg.insts[inst]) {
            Some(data) if matches!(data.opcode(), Opcode::StackAddr | Opcode::SymbolValue) => {
                Some((Base::Named(data), offset))
            }
            _ if !inside(pointer) => Some((Base::Value(pointer), offset)),
            _ => (!inside(access.address))
                .then_some((Base::Value(access.address), access.offset.into())),
        }
    }

    /// The cells of the nest that count, index or meter.
    pub fn cells(self, root: LoopId, meters: bool) -> Vec<Cell> {
        let (func, flow) = (self.func, self.flow);
        let located = |inst| {
            let (Effect::Load(access) | Effect::Store(access)) = self.effects.of(func, inst) else {
                return None;
            };
            let place = self.place(root, access)?;
            let moved =
                func.dfg.inst_results(inst).iter().chain(func.dfg.inst_args(inst)).next()?;
            let is_safe = access.flags.notrap() || !self.effects.facts.extents.is_empty();
            (is_safe && is_word(func.dfg.value_type(*moved))).then_some(())?;
            Some((place, Type::int_with_byte_size(access.bytes as u16)?))
        };
        let mut cells = Vec::<Cell>::new();
        let stores = flow.insts(func, root).filter(|&inst| self.is_store(inst));
        for (place, ty) in stores.filter_map(located) {
            if cells.len() < MAX_CELLS && cells.iter().all(|cell| cell.place != place) {
                cells.push(Cell { place, ty, accesses: SmallVec::new(), is_meter: false });
            }
        }
        if cells.is_empty() {
            return cells;
        }
        for (inst, key) in flow.insts(func, root).filter_map(|inst| Some((inst, located(inst)?))) {
            let home = cells.iter_mut().find(|cell| (cell.place, cell.ty) == key);
            home.into_iter().for_each(|cell| cell.accesses.push(inst));
        }
        cells.retain(|cell| cell.accesses.iter().any(|&inst| !self.is_store(inst)));
        if cells.is_empty() {
            return cells;
        }
        let (steering, checked) = self.uses_of(root, &cells);
        let loops = || flow.body(root).iter().filter_map(|&block| flow.headed_by(block));
        let useful = cells.into_iter().enumerate().filter_map(|(index, mut cell)| {
            let (steers, is_checked) = (steering >> index & 1 == 1, checked >> index & 1 == 1);
            cell.is_meter = meters && is_checked && !steers && cell.direction(self).is_some();
            let counts = || loops().any(|id| cell.step(self, id).is_some_and(|step| step != 0));
            (cell.is_meter || steers && (counts() || cell.is_stored_first(self))).then_some(cell)
        });
        useful.collect()
    }

    fn is_store(self, inst: Inst) -> bool {
        self.func.dfg.insts[inst].opcode().can_store()
    }

    /// The cells that an address or an ordinary branch depends on, and those that a check does.
    fn uses_of(self, root: LoopId, cells: &[Cell]) -> (u8, u8) {
        let (func, mut sources) = (self.func, FxHashMap::<Value, u8>::default());
        let (mut steering, mut checked) = (0, 0);
        for &block in self.flow.body(root) {
            let fails = || successors(func, block).any(|edge| is_failure(func, edge.1));
            for inst in func.layout.block_insts(block) {
                let of = |value: &Value| sources.get(value).copied().unwrap_or(0);
                let mut set = func.dfg.inst_args(inst).iter().fold(0, |set, arg| set | of(arg));
                match self.effects.of(func, inst) {
                    Effect::Load(access) | Effect::Store(access) => {
                        steering |= of(&access.address);
                        set = cells.iter().position(|cell| cell.has(inst)).map_or(0, |at| 1 << at);
                    }
                    Effect::Branch if set != 0 && !fails() => steering |= set,
                    Effect::Branch | Effect::Check => checked |= set,
                    _ => {}
                }
                if set != 0 {
                    sources.extend(func.dfg.inst_results(inst).iter().map(|&result| (result, set)));
                }
            }
        }
        (steering, checked)
    }
}

impl Cell {
    pub fn has(&self, inst: Inst) -> bool {
        self.accesses.contains(&inst)
    }

    fn stores(&self, shape: Shape) -> impl Iterator<Item = Inst> {
        self.accesses.iter().copied().filter(move |&inst| shape.is_store(inst))
    }

    /// Whether a store comes before all its other accesses, so that its first value is never read.
    fn is_stored_first(&self, shape: Shape) -> bool {
        let block = |inst| shape.func.layout.inst_block(inst).expect("it is in the nest");
        let first = self.accesses[0];
        shape.is_store(first)
            && self.accesses.iter().all(|&inst| shape.flow.dominates(block(first), block(inst)))
    }

    /// The constant that `store` adds to a load of the cell.
    fn added_by(&self, shape: Shape, store: Inst) -> Option<i64> {
        use Opcode::*;
        const MAX_OPERATIONS: usize = 5;
        let dfg = &shape.func.dfg;
        let (mut value, mut added) = (dfg.inst_args(store)[0], 0i64);
        for _ in 0..MAX_OPERATIONS {
            let ValueDef::Result(inst, 0) = dfg.value_def(value) else { break };
            let sign = match dfg.insts[inst].opcode() {
                _ if self.has(inst) => return Some(signed(added as u64, self.ty.bits())),
                Ireduce | Uextend | Sextend => 0,
                Iadd | SaddOverflow | UaddOverflow | UaddOverflowTrap => 1,
                Isub | SsubOverflow | UsubOverflow => -1,
                _ => break,
            };
            let (rest, amount) = match *dfg.inst_args(inst) {
                [a, b] if sign == 1 && constant(shape.func, a).is_some() => (b, Some(a)),
                [a, b] => (a, Some(b)),
                ref args => (args[0], None),
            };
            let amount = amount.map_or(Some(0), |amount| constant(shape.func, amount))?;
            (value, added) = (rest, added.wrapping_add((amount as i64).wrapping_mul(sign)));
        }
        None
    }

    /// 1 if all its stores add to it, and -1 if all subtract.
    pub fn direction(&self, shape: Shape) -> Option<i64> {
        let mut signs =
            self.stores(shape).map(|store| self.added_by(shape, store).map(i64::signum));
        let first = signs.next()?;
        first.filter(|&sign| sign != 0 && signs.all(|other| other == first))
    }

    /// What each iteration of a loop seems to add to it. The walk checks that, unless it is zero,
    /// which says that the loop does not store it.
    pub fn step(&self, shape: Shape, id: LoopId) -> Option<i64> {
        let (flow, latch) = (shape.flow, shape.flow.back_edge(id).from);
        self.stores(shape).try_fold(0i64, |step, store| {
            let block = shape.func.layout.inst_block(store)?;
            if !flow.contains(id, block) {
                return Some(step);
            }
            let always = flow.loop_of(block) == Some(id) && flow.dominates(block, latch);
            let added = self.added_by(shape, store).filter(|_| always && !self.is_meter)?;
            step.checked_add(added).filter(|&step| step != 0)
        })
    }
}

impl Lifter<'_, '_> {
    /// Gives each cell a first value that is not known yet.
    pub(super) fn start_cells(&mut self) {
        for cell in &self.counts.cells {
            let unknown = self.nodes.def(cell.ty);
            self.held.push(Held { value: unknown, unknown, first: None });
        }
    }

    /// The cells' values at this point.
    pub(super) fn held(&self) -> Args {
        self.held.iter().map(|held| held.value).collect()
    }

    /// Takes the cells' values off the end of `values`.
    pub(super) fn hold(&mut self, values: &mut Args) {
        let own = values.len() - self.held.len();
        self.held.iter_mut().zip(values.drain(own..)).for_each(|(held, value)| held.value = value);
    }

    /// `node`, with the first values that are known by now.
    fn resolved(&mut self, node: NodeId) -> NodeId {
        self.first_values.node(&mut self.nodes, node)
    }

    /// If the access belongs to a cell, the value that the cell has. A store then replaces it.
    pub(super) fn through_cell(
        &mut self,
        access: &Access,
        stored: Option<NodeId>,
    ) -> Lift<Option<NodeId>> {
        let Some(index) = self.counts.cells.iter().position(|cell| cell.has(access.inst)) else {
            return Ok(None);
        };
        let refusal = CLOBBERED.at(access.inst);
        let is_fixed = access.base.is_none() && self.nodes.is_fixed(&access.offset);
        (is_fixed && legal("frame-cannot-fault", !access.may_fault()))
            .then_some(())
            .ok_or(refusal)?;
        if self.held[index].first.is_none() {
            let zero = self.nodes.zero(access.ty);
            let first = if self.counts.cells[index].is_stored_first(self.shape) {
                zero
            } else {
                self.may_hoist(access).then_some(()).ok_or(refusal)?;
                let address = self.nodes.affine(I64, access.offset.clone());
                let (flags, confined) = (access.flags, access.confine != Confine::No);
                let load = Hoisted { address, flags, timing: Timing::Staged, confined };
                let first = self.nodes.hoist(load, access.ty);
                // Most counters start at zero.
                self.nodes.sampler.outer_counters.insert(first, (zero, zero, 0));
                first
            };
            self.first_values.nodes.insert(self.held[index].unknown, first);
            self.held[index].first = Some(access.clone());
        }
        let old = self.resolved(self.held[index].value);
        self.held[index].value = stored.unwrap_or(old);
        Ok(Some(old))
    }

    /// How a loop that is about to be entered represents each cell.
    pub(super) fn cell_params(
        &mut self,
        id: LoopId,
        counter: NodeId,
        taken: &mut SmallVec<[Var; 8]>,
        out: &mut Vec<Stmt>,
    ) -> SmallVec<[Param; 8]> {
        let params = (0..self.held.len()).map(|index| {
            let start = match self.held[index] {
                Held { value, first: Some(_), .. } => self.resolved(value),
                Held { value, .. } => value,
            };
            let (data, added) = self.nodes.split(start);
            let is_known = data.is_none_or(|data| data == self.held[index].unknown);
            match self.counts.cells[index].step(self.shape, id) {
                Some(step) if is_known || step == 0 => {
                    let added = added.plus_scaled(&counter.poly(), step);
                    Param::Counted(self.nodes.join(self.nodes[start].ty, data, added))
                }
                _ => {
                    let var = self.var_for(&[start], taken);
                    out.push(Stmt::Set(var, start));
                    Param::Carried(var)
                }
            }
        });
        params.collect()
    }

    /// Checks that an iteration has taken each cell that counts to its next value.
    pub(super) fn check_steps(&mut self, id: LoopId, params: &[Param]) -> Lift<()> {
        for (index, param) in params.iter().enumerate() {
            let step = self.counts.cells[index].step(self.shape, id).filter(|&step| step != 0);
            let (Param::Counted(old), Some(step)) = (*param, step) else { continue };
            let [old, new] = [old, self.held[index].value].map(|node| {
                let node = self.resolved(node);
                self.affine(node).map(|affine| affine.0)
            });
            let bits = self.counts.cells[index].ty.bits();
            let excess = old.zip(new).map(|(old, new)| (&(&new - &old) + -step).wrapped(bits));
            if !legal("frame-step", excess.is_some_and(|excess| excess.is_zero())) {
                return Err(UNCOUNTED.note());
            }
        }
        Ok(())
    }

    /// Puts the cells' first values into `body`.
    pub(super) fn resolve_cells(&mut self, body: &mut Vec<Stmt>) -> Lift<()> {
        // An arm that is never taken may hold all of a cell's accesses.
        if self.held.iter().any(|held| held.first.is_none()) {
            return Err(UNCOUNTED.note());
        } else if !self.held.is_empty() {
            let (nodes, rewrite) = (&mut self.nodes, &mut self.first_values);
            edit_bodies(body, &mut |body| {
                body.iter_mut().for_each(|stmt| rewrite.shallow(nodes, stmt));
            });
        }
        Ok(())
    }

    /// That no other store, or with `writes` false no other load, touches a cell.
    fn is_alone(&mut self, arrays: &Arrays, index: usize, cell: &Access, writes: bool) -> Proof {
        let (own, anywhere) = (&self.counts.cells[index], Space::default());
        let others = arrays.sites.iter().filter(|site| {
            site.writes == writes && !own.has(site.access.inst) && !never_alias(cell, &site.access)
        });
        let pairs = others.map(|site| [(cell, &anywhere), (&site.access, &site.space)]);
        pairs.map(|pair| independent(&mut self.nodes, pair, &[])).collect()
    }

    /// Guards each cell against the other stores, and moves its own to the end of `body` if that
    /// cannot be seen. Returns whether any moved.
    pub(super) fn guard_cells(&mut self, arrays: &Arrays, body: &mut Vec<Stmt>) -> Lift<bool> {
        let mut moved = false;
        for index in 0..self.held.len() {
            let cell = self.held[index].first.clone().expect("every cell was met");
            self.nodes.note_pointers(&cell.offset, &[]);
            let alone = prove::legal("frame-not-stored", self.is_alone(arrays, index, &cell, true));
            self.assumptions.add(alone.ok_or(CLOBBERED.at(cell.inst))?);

            let own = &self.counts.cells[index];
            let Some(store) = sure_store(body, own).cloned() else { continue };
            if !legal("frame-unobserved", !any(&body[..body.len() - 1], Stmt::may_leave)) {
                continue;
            }
            let unread = prove::legal("frame-not-read", self.is_alone(arrays, index, &cell, false));
            let Some(assumed) = unread else { continue };
            self.assumptions.add(assumed);
            let own = &self.counts.cells[index];
            edit_bodies(body, &mut |body| {
                body.retain(|stmt| !stmt.access().is_some_and(|access| own.has(access.inst)))
            });
            let last = self.resolved(self.held[index].value);
            body.insert(body.len() - 1, Stmt::Store(last, store));
            moved = true;
        }
        Ok(moved)
    }
}

/// A store to the cell that every run of `body` makes.
fn sure_store<'b>(body: &'b [Stmt], cell: &Cell) -> Option<&'b Access> {
    body.iter().find_map(|stmt| match stmt {
        Stmt::Store(_, access) => Some(access).filter(|access| cell.has(access.inst)),
        Stmt::Loop(lp) if legal("frame-surely-stored", lp.nonempty) => sure_store(&lp.body, cell),
        _ => None,
    })
}
