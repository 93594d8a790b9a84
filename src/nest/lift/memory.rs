//! Loads and stores: their addresses, the extents they fall in, and the loads the guard performs.
//!
//! A length or a base pointer that is read in every iteration becomes a symbol, read once by the
//! guard, which then checks that no store of the nest can change it. The guard may read it only if
//! that cannot fault: it is inside an extent, or the original is sure to read it once everything
//! that the guard has checked so far holds.

use super::exact::Around;
use super::values::IMPORT_DEPTH;
use super::{BYTE_ORDER, Lift, Lifter, UNSUPPORTED};
use crate::analysis::poly::Poly;
use crate::facts::{Extent, Facts, Root, Source};
use crate::ir::effects::{self, Effect};
use crate::ir::fold::is_word;
use crate::ir::{defining_inst, symbol_value};
use crate::mutants::{legal, waived};
use crate::nest::depend::{Arrays, independent, never_alias};
use crate::nest::form::nodes::{FAR, Hoisted, NodeId, Op, Timing};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Access, Confine, Stmt, accesses, any, edit_accesses};
use crate::nest::prove::Space;
use crate::pass::Pass;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{Inst, InstructionData, MemFlagsData, Opcode, Type, Value};
use rustc_hash::FxHashSet;

/// With less reserved around a sandbox, an address that runs past its end counts as leaving it.
const MIN_GUARD_BYTES: u64 = 1 << 16;

impl Lifter<'_, '_> {
    pub(super) fn load(
        &mut self,
        inst: Inst,
        plain: effects::Access,
        out: &mut Vec<Stmt>,
    ) -> Lift<NodeId> {
        let dfg = &self.shape.func.dfg;
        let (opcode, ty) = (dfg.insts[inst].opcode(), dfg.value_type(dfg.first_result(inst)));
        let extension = match opcode {
            Opcode::Load => None,
            Opcode::Uload8 | Opcode::Uload16 | Opcode::Uload32 => Some(Opcode::Uextend),
            Opcode::Sload8 | Opcode::Sload16 | Opcode::Sload32 => Some(Opcode::Sextend),
            Opcode::Uload8x8 | Opcode::Uload16x4 | Opcode::Uload32x2 => Some(Opcode::UwidenLow),
            Opcode::Sload8x8 | Opcode::Sload16x4 | Opcode::Sload32x2 => Some(Opcode::SwidenLow),
            _ => return Err(UNSUPPORTED.at(inst)),
        };
        let stored = if extension.is_some() { narrow_type(plain.bytes) } else { ty };
        let access = self.access(inst, plain, stored)?;
        let known = self.through_cell(&access, None)?.or_else(|| self.hoist(&access));
        let value = known.unwrap_or_else(|| {
            self.sure &= !access.may_fault();
            let Some((cond, cells)) = self.choice(plain, &access) else {
                let def = self.nodes.def(stored);
                out.push(Stmt::Load(def, access));
                return def;
            };
            let var = self.nodes.vars.push(stored);
            let [then, otherwise] = cells.map(|cell| {
                let def = self.nodes.def(stored);
                vec![Stmt::Load(def, cell), Stmt::Set(var, def)]
            });
            out.push(Stmt::If(cond, then, otherwise));
            self.nodes.get(var, out)
        });
        match extension {
            Some(widen) if ty.is_vector() => {
                self.widened(value, widen, ty).ok_or(UNSUPPORTED.at(inst))
            }
            _ => Ok(extension.map_or(value, |opcode| self.nodes.unary(opcode, ty, value))),
        }
    }

    pub(super) fn store(
        &mut self,
        inst: Inst,
        plain: effects::Access,
        out: &mut Vec<Stmt>,
    ) -> Lift<()> {
        let mut value = self.value(self.shape.func.dfg.inst_args(inst)[0])?;
        if self.shape.func.dfg.insts[inst].opcode() != Opcode::Store {
            value = self.nodes.resize(value, narrow_type(plain.bytes));
        }
        let access = self.access(inst, plain, self.nodes[value].ty)?;
        self.through_cell(&access, Some(value))?;
        self.sure &= !access.may_fault();
        self.stored_uncounted |= self.count_unknown();
        out.push(match self.choice(plain, &access) {
            Some((cond, [then, otherwise])) => {
                Stmt::If(cond, vec![Stmt::Store(value, then)], vec![Stmt::Store(value, otherwise)])
            }
            None => Stmt::Store(value, access),
        });
        Ok(())
    }

    /// LLVM turns `c ? a[i] : b[i]` into `(c ? a : b)[i]`. For such an access, the condition and the
    /// affine access of each arm.
    fn choice(&mut self, plain: effects::Access, access: &Access) -> Option<(NodeId, [Access; 2])> {
        let (mut parts, address) = (NodeSet::default(), self.value(plain.address).ok()?);
        self.nodes
            .reach(access.base.filter(|_| self.options.is_enabled(Pass::IfConvert))?, &mut parts);
        let nodes = &self.nodes;
        let mut choices = parts.iter().filter(|&node| !nodes[node].fixed).filter_map(|node| {
            let (Opcode::Select, &[cond, a, b]) = nodes.plain(node)? else { return None };
            (nodes[a].fixed && nodes[b].fixed).then_some((node, cond, [a, b]))
        });
        let (choice, cond, arms) = choices.next()?;
        let addresses = arms.map(|arm| {
            let mut rewrite = Rewrite::default();
            rewrite.nodes.insert(choice, arm);
            rewrite.node(&mut self.nodes, address)
        });
        self.try_claims(|lifter| {
            let [a, b] = addresses.map(|at| lifter.access_at(access.inst, plain, access.ty, at));
            (a.base.is_none() && b.base.is_none()).then_some((cond, [a, b]))
        })
    }

    /// A `readonly` load that is safe wherever its address exists.
    pub(super) fn pure_load(&mut self, inst: Inst, address: NodeId) -> Lift<NodeId> {
        let dfg = &self.shape.func.dfg;
        let InstructionData::Load { arg, offset, flags, .. } = dfg.insts[inst] else {
            return Err(UNSUPPORTED.at(inst));
        };
        self.check_byte_order(inst, dfg.mem_flags[flags])?;
        let ty = dfg.value_type(dfg.first_result(inst));
        // Such a load must not see an address that the original would not have computed.
        let known = legal("hoist-movable-address", self.shape.is_invariant(self.root, arg))
            && self.nodes[address].stage == 0;
        let poly = self.nodes.poly(address).filter(|_| known).ok_or(UNSUPPORTED.at(inst))?;
        self.declare_extents();
        Ok(self.hoisted(
            &(&poly + i64::from(offset)),
            ty,
            dfg.mem_flags[flags],
            Timing::Anytime,
            false,
        ))
    }

    fn hoisted(
        &mut self,
        address: &Poly,
        ty: Type,
        flags: MemFlagsData,
        timing: Timing,
        confined: bool,
    ) -> NodeId {
        let address = self.nodes.affine(I64, address.clone());
        let load = Hoisted { address, flags, timing, confined };
        *self.loaded.entry((address, ty)).or_insert_with(|| self.nodes.hoist(load, ty))
    }

    fn source(&mut self, source: &Source) -> Option<Poly> {
        let func = self.shape.func;
        let mut node = match source.root {
            Root::Constant(value) => self.nodes.int(I64, value as i64),
            Root::Param(index) => {
                self.import(*func.dfg.block_params(func.layout.entry_block()?).get(index)?, 0)
            }
            Root::Value(stated) => {
                let named = self.unit.named.iter().find(|name| name.0 == stated)?;
                self.import(named.1, IMPORT_DEPTH)
            }
            Root::Symbol(symbol) => {
                let inst = *self.nullary.get(&(symbol_value(symbol), I64))?;
                self.nodes.raw(Op::Like(inst), I64, &[])
            }
        };
        if source.loads.is_empty()
            && self.nodes[node].ty.is_int()
            && self.nodes[node].ty.bits() < 64
        {
            node = self.nodes.unary(Opcode::Uextend, I64, node);
        }
        (self.nodes[node].ty == I64).then_some(())?;
        for &(offset, region) in &source.loads {
            let address = &self.nodes.symbol(node) + i64::from(offset);
            let flags = MemFlagsData::new().with_notrap().with_alias_region(region);
            node = self.hoisted(&address, I64, flags, Timing::Anytime, false);
        }
        Some(self.nodes.symbol(node))
    }

    /// Makes symbols of the extents' bases and lengths, so that the nest's own loads find them.
    fn declare_extents(&mut self) {
        let extents = &self.shape.effects.facts.extents;
        self.extents.resize(extents.len(), None);
        // One that names a symbol is known only once the walk has met that.
        for (index, (_, extent)) in extents.iter().enumerate() {
            if self.extents[index].is_none() {
                let span = self.source(&extent.base).zip(self.source(&extent.length));
                self.extents[index] =
                    span.map(|(base, length)| (base, &length * extent.element_bytes.into()));
            }
        }
    }

    fn check_byte_order(&self, inst: Inst, flags: MemFlagsData) -> Lift<()> {
        let native = flags.explicit_endianness().is_none_or(|own| own == self.target.endianness);
        if legal("lift-byte-order", native) { Ok(()) } else { Err(BYTE_ORDER.at(inst)) }
    }

    fn access(&mut self, inst: Inst, plain: effects::Access, ty: Type) -> Lift<Access> {
        self.check_byte_order(inst, plain.flags)?;
        let address = self.value(plain.address)?;
        if self.nodes[address].ty != I64 {
            return Err(UNSUPPORTED.at(inst));
        }
        Ok(self.access_at(inst, plain, ty, address))
    }

    fn access_at(
        &mut self,
        inst: Inst,
        plain: effects::Access,
        ty: Type,
        address: NodeId,
    ) -> Access {
        self.declare_extents();
        let affine = self.try_claims(|lifter| lifter.affine(address));
        let (base, offset) = match &affine {
            Some((poly, _)) => (None, poly.clone()),
            None => self.nodes.split(address),
        };
        let offset = (&offset + i64::from(plain.offset)).wrapped(64);
        let slot = self.aliases.private_slot(plain.address);
        let mut access = Access {
            base,
            offset,
            ty,
            flags: plain.flags,
            inst,
            confine: Confine::No,
            in_extent: false,
            slot,
            faults_commute: false,
            array: 0,
        };
        if let Some((_, guarded)) = affine {
            let moving = access.offset.filter(|term, _| {
                term.symbols().any(|symbol| !self.nodes[NodeId::of(symbol)].fixed)
            });
            self.claim_within(&moving, -FAR / 2, FAR / 2);
            self.place_in_extent(&mut access, guarded);
        }
        access
    }

    /// Claims that the access is inside its region's extent, and decides how to confine it.
    fn place_in_extent(&mut self, access: &mut Access, guarded: bool) {
        let facts = self.shape.effects.facts;
        let known = facts.extents.iter().zip(&self.extents);
        let ours = known
            .filter(|(extent, _)| extent.0 == access.flags.alias_region() && access.slot.is_none());
        let ours: Vec<(&Extent, &(Poly, Poly))> =
            ours.filter_map(|(extent, span)| Some((&extent.1, span.as_ref()?))).collect();
        let is_based = |base: &Poly| {
            base.as_constant().is_none()
                && base.symbols().all(|symbol| access.offset.mentions(symbol))
        };
        let based = ours.iter().filter(|(_, span)| is_based(&span.0));
        let based = based.min_by_key(|(_, span)| (&access.offset - &span.0).constant_term() as u64);
        let only = ours.first().filter(|_| ours.len() == 1 && access.may_fault());
        // A sandbox confines its region even where its base or length is not known.
        let region = access.flags.alias_region();
        let in_sandbox = access.slot.is_none()
            && facts.extents.iter().any(|entry| entry.0 == region && entry.1.sandbox);
        if !facts.drop_spectre_guards && (guarded || in_sandbox) {
            access.confine = match based
                .and_then(|(extent, span)| Some((extent, span.0.as_symbol()?)))
            {
                Some((extent, base)) if extent.sandbox && extent.guard_bytes >= MIN_GUARD_BYTES => {
                    Confine::ToBase { base: NodeId::of(base), guard_bytes: extent.guard_bytes }
                }
                _ => Confine::ToNull,
            };
        }
        let Some((base, length)) = based.or(only).map(|extent| extent.1.clone()) else { return };
        let index = &access.offset - &base;
        // With this one claim, an index that is below the length needs no check that it fits 32 bits.
        if length.as_constant().is_none() && self.bases.keys().any(|base| base.1 == I32) {
            self.claim_within(&length, 0, 1 << 32);
        }
        if !waived("extent-start") {
            self.claim_in_any_arm(index.clone());
        }
        if !waived("extent-end") {
            self.claim_in_any_arm(&(&length - &index) + -access.bytes());
        }
        access.in_extent = true;
    }

    /// The symbol for a load that the guard can perform instead.
    fn hoist(&mut self, access: &Access) -> Option<NodeId> {
        let nodes = &mut self.nodes;
        (access.base.is_none() && is_word(access.ty) && nodes.is_fixed(&access.offset))
            .then_some(())?;
        let address = nodes.affine(I64, access.offset.clone());
        if let Some(&known) = self.loaded.get(&(address, access.ty)) {
            return Some(known);
        }
        let wanted =
            self.options.is_enabled(Pass::GuardMemory) && !self.pinned_loads.contains(&access.inst);
        (wanted && self.steers(access.inst) && self.may_hoist(access)).then_some(())?;
        self.watched.push(access.clone());
        Some(self.hoisted(
            &access.offset,
            access.ty,
            access.flags,
            Timing::Staged,
            access.confine != Confine::No,
        ))
    }

    /// Whether the guard can load from the fixed address of an access without faulting.
    pub(super) fn may_hoist(&self, access: &Access) -> bool {
        // An earlier load may have decided that this one runs, and is not yet known to be current.
        let stale = self.stored_uncounted && !self.nodes.stages.is_empty();
        // Claims about a strip wait for its length, which may need this load.
        let scopes = self.claims.iter().map(|it| it.1).chain(self.choices.iter().map(|it| it.1));
        let waiting = self.rings.is_some() && scopes.into_iter().any(|it| self.is_in_ring(it));
        let unconditional =
            self.surroundings(self.scope).all(|around| matches!(around, Around::Loop(..)));
        let reached =
            legal("hoist-sure-to-run", self.sure && !waiting) && legal("hoist-after-stale", !stale);
        let safe = access.in_extent && unconditional || access.flags.notrap() && reached;
        legal("hoist-cannot-fault", safe)
    }

    /// Whether an address or a branch of the nest depends on the load.
    fn steers(&mut self, load: Inst) -> bool {
        let (shape, root) = (self.shape, self.root);
        let steering = self.steering.get_or_insert_with(|| {
            let dfg = &shape.func.dfg;
            let mut pending = Vec::<Value>::new();
            for inst in shape.flow.insts(shape.func, root) {
                match shape.effects.of(shape.func, inst) {
                    Effect::Load(access) | Effect::Store(access) => pending.push(access.address),
                    Effect::Branch | Effect::Check => pending.extend(dfg.inst_args(inst)),
                    _ => {}
                }
            }
            let mut steering = FxHashSet::default();
            while let Some(value) = pending.pop() {
                let inst = defining_inst(shape.func, value)
                    .filter(|_| shape.flow.defines(shape.func, root, value));
                if let Some(inst) = inst.filter(|&inst| steering.insert(inst)) {
                    pending.extend(dfg.inst_args(inst));
                }
            }
            steering
        });
        steering.contains(&load)
    }

    /// Guards the hoisted loads against the nest's stores, and returns those that a store may hit.
    pub(super) fn clobbered_loads(&mut self, arrays: &Arrays) -> Vec<Inst> {
        let (mut clobbered, anywhere) = (Vec::new(), Space::default());
        for load in std::mem::take(&mut self.watched) {
            self.nodes.note_pointers(&load.offset, &[]);
            let stores = arrays.sites.iter().filter(|site| site.writes);
            let spared = stores.filter(|store| !never_alias(&load, &store.access)).map(|store| {
                independent(
                    &mut self.nodes,
                    [(&load, &anywhere), (&store.access, &store.space)],
                    &[],
                )
            });
            match crate::nest::prove::legal("hoist-not-stored", spared.collect()) {
                Some(assumed) => self.assumptions.add(assumed),
                None => clobbered.push(load.inst),
            }
        }
        clobbered
    }
}

/// Lets the accesses that may fault change places, if no one could tell which of them did.
pub fn commute_faults(body: &mut [Stmt], facts: &Facts) {
    let all = accesses(body);
    let faulting = all.iter().filter(|access| access.0.may_fault());
    let mut codes = faulting.map(|access| access.0.flags.trap_code());
    let first = codes.next();
    let alike = legal("faults-same-code", codes.all(|code| Some(code) == first));
    // `notrap` may hold only because an earlier access would have faulted.
    let anywhere = |access: &Access| {
        access.may_fault() || access.in_extent || access.slot.is_some() || access.flags.can_move()
    };
    let calls = || any(body, |stmt| matches!(stmt, Stmt::Pure(..)));
    let unshielded = first.is_none() || all.iter().all(|access| anywhere(access.0)) && !calls();
    let commute = facts.faults_are_fatal
        || alike
            && legal("faults-shield-notrap", unshielded)
            && legal("faults-no-stores", all.iter().all(|access| !access.1));
    drop(all);
    edit_accesses(body, &mut |access| access.faults_commute = commute);
}

fn narrow_type(bytes: u32) -> Type {
    Type::int_with_byte_size(bytes as u16).expect("a narrow access has the size of an integer")
}
