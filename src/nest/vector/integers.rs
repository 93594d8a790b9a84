//! Integers in the narrowest lanes that give the same bits.
//!
//! An expression is asked for some number of low bits. Sums, products and bitwise operations need
//! no more of their operands than that. An expression whose range fits fewer bits is computed in
//! those, and extended. Neither goes below the width that its inputs have in memory, since
//! narrowing each input would cost more than narrowing the result.

use super::{Parts, Vectorizer, int_vector};
use crate::analysis::poly::Poly;
use crate::ir::fold::{is_word, mask};
use crate::mutants::{legal, waived};
use crate::nest::form::build::is_signed;
use crate::nest::form::nodes::{Kind, NodeId, Op};
use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, I8, I8X16, I32, I32X4};
use cranelift_codegen::ir::{Opcode, Type};

const WIDTHS: [u32; 4] = [8, 16, 32, 64];

fn int(bits: u32) -> Type {
    int_vector(bits).lane_type()
}

impl Vectorizer<'_> {
    fn fits(&self, node: NodeId, bits: u32, signed: bool) -> bool {
        self.nodes.fits(node, bits, signed)
    }

    /// The narrowest lanes that hold all of `nodes` whole, and whether they extend with the sign.
    pub(super) fn snug(&mut self, nodes: &[NodeId], may_be_signed: bool) -> (u32, bool) {
        let least = nodes.iter().fold(self.floor(), |least, &node| least.max(self.native(node)));
        let full = self.ty(nodes[0]).bits();
        let narrower = WIDTHS.into_iter().filter(|&bits| bits >= least && bits < full);
        let mut choices = narrower
            .flat_map(|bits| [(bits, true), (bits, false)])
            .filter(|choice| may_be_signed || !choice.1);
        choices
            .find(|&(bits, signed)| nodes.iter().all(|&node| self.fits(node, bits, signed)))
            .unwrap_or((full.max(least), may_be_signed))
    }

    /// The width of the widest input that the node is computed from, but no more than its own.
    fn native(&mut self, node: NodeId) -> u32 {
        if let Some(&known) = self.natives.get(&node) {
            return known;
        }
        let bits = self.ty(node).bits();
        let native = match self.nodes[node].kind.clone() {
            _ if !self.varies(node) || self.is_logic(node) => 8,
            Kind::Affine(_) | Kind::Counter(_) => 8,
            Kind::Apply(Op::Plain(Opcode::Select), args) => {
                self.native(args[1]).max(self.native(args[2]))
            }
            Kind::Apply(Op::Plain(_), args) if is_word(self.ty(args[0])) => {
                args.iter().map(|&arg| self.native(arg)).fold(8, u32::max)
            }
            _ => bits,
        };
        self.natives.insert(node, native.min(bits));
        native.min(bits)
    }

    /// Whether the node is 0 or 1, from comparisons alone.
    fn is_logic(&self, node: NodeId) -> bool {
        let nodes = &self.nodes;
        match &nodes[node].kind {
            Kind::Apply(Op::Icmp(_) | Op::Fcmp(_), _) => true,
            Kind::Apply(
                Op::Plain(
                    Opcode::Uextend
                    | Opcode::Sextend
                    | Opcode::Ireduce
                    | Opcode::Band
                    | Opcode::Bor
                    | Opcode::Bxor,
                ),
                args,
            ) => args.iter().all(|&arg| nodes.is_boolean(arg)),
            Kind::Apply(Op::Plain(Opcode::Select), args) => {
                nodes.is_boolean(args[1]) && nodes.is_boolean(args[2])
            }
            _ => false,
        }
    }

    /// The low `bits` bits of the node, extended with zeros if it is a narrower boolean.
    pub(super) fn low(&mut self, node: NodeId, bits: u32) -> Option<Parts> {
        if let Some(known) = self.lows.get(&(node, bits)) {
            return known.clone();
        }
        self.lows.insert((node, bits), None);
        let parts = self.derive_low(node, bits);
        self.lows.insert((node, bits), parts.clone());
        parts
    }

    fn derive_low(&mut self, node: NodeId, bits: u32) -> Option<Parts> {
        if !self.varies(node) {
            let scalar = self.uniform(node);
            let scalar = match self.ty(node).bits() < bits {
                true => self.nodes.unary(Opcode::Uextend, int(bits), scalar),
                false => self.nodes.resize(scalar, int(bits)),
            };
            return self.splat(scalar);
        }
        if let Some(&scan) = self.scans.iter().find(|scan| scan.sum == node)
            && bits <= self.ty(node).bits()
        {
            return self.running(scan).and_then(|(sums, _)| self.truncate(sums, bits, None));
        }
        if self.is_logic(node) {
            let (mask, one) = (self.mask(node, bits)?, self.splat_int(1, bits)?);
            return self.map(Opcode::Band, &[&mask, &one]);
        }
        if let Some(parts) = self.saturating(node, bits) {
            return Some(parts);
        }
        let (snug, signed) = self.snug(&[node], true);
        let width = snug.min(bits).max(self.native(node)).max(self.floor());
        (width <= self.ty(node).bits()).then_some(())?;
        let parts = if width == bits { self.compute(node, width)? } else { self.low(node, width)? };
        if width < bits {
            return self.extend(parts, bits, signed);
        }
        let exact = [true, false]
            .into_iter()
            .find(|&signed| self.fits(node, bits, signed) && bits < self.ty(node).bits());
        self.truncate(parts, bits, exact)
    }

    fn splat_int(&mut self, value: i64, bits: u32) -> Option<Parts> {
        let scalar = self.nodes.int(int(bits), value);
        self.splat(scalar)
    }

    pub(super) fn extend(&mut self, mut parts: Parts, bits: u32, signed: bool) -> Option<Parts> {
        let signed = signed && !waived("vector-extension-sign");
        let halves = if signed {
            [Opcode::SwidenLow, Opcode::SwidenHigh]
        } else {
            [Opcode::UwidenLow, Opcode::UwidenHigh]
        };
        while self.ty(parts[0]).lane_bits() < bits {
            let ty = int_vector(self.ty(parts[0]).lane_bits() * 2);
            let pairs = parts.iter().flat_map(|&part| halves.map(|half| (half, part)));
            parts = pairs
                .map(|(half, part)| self.op(Op::Plain(half), ty, &[part]))
                .collect::<Option<_>>()?;
        }
        Some(parts)
    }

    /// `exact` says whether the values fit `bits` as signed or as unsigned, if they do.
    fn truncate(&mut self, mut parts: Parts, bits: u32, mut exact: Option<bool>) -> Option<Parts> {
        while self.ty(parts[0]).lane_bits() > bits {
            let from = self.ty(parts[0]).lane_bits();
            let ty = int_vector(from / 2);
            // Narrowing saturates, so what does not fit is masked first.
            if from < 64 && !legal("vector-narrow-saturates", exact.is_some()) {
                let low = self.splat_int(mask(bits) as i64, from)?;
                (parts, exact) = (self.map(Opcode::Band, &[&parts, &low])?, Some(false));
            }
            let opcode = if exact == Some(true) || from / 2 > bits {
                Opcode::Snarrow
            } else {
                Opcode::Unarrow
            };
            let narrowed = parts.chunks(2).map(|pair| match from {
                64 => self.shuffle(pair[0], pair[1], ty, |lane| 2 * lane),
                _ => self.op(Op::Plain(opcode), ty, pair),
            });
            parts = narrowed.collect::<Option<_>>()?;
        }
        Some(parts)
    }

    /// The node's low `bits`, from operands in lanes that hold them whole.
    fn refit(&mut self, parts: Parts, bits: u32, signed: bool) -> Option<Parts> {
        let parts = self.extend(parts, bits, signed)?;
        self.truncate(parts, bits, None)
    }

    fn shift(&mut self, opcode: Opcode, parts: &Parts, by: NodeId) -> Option<Parts> {
        parts.iter().map(|&part| self.plain(opcode, &[part, by])).collect()
    }

    /// The node's own operation, in lanes of `bits`, which is no more than its width.
    fn compute(&mut self, node: NodeId, bits: u32) -> Option<Parts> {
        use Opcode::*;
        let (op, args) = match self.nodes[node].kind.clone() {
            Kind::Def(_) => return self.result(node),
            Kind::Apply(op, args) => (op, args),
            _ => return self.nodes.poly(node).and_then(|poly| self.ramp(&poly, bits)),
        };
        let (full, from) = (self.ty(node).bits(), self.ty(*args.first()?));
        let Op::Plain(opcode) = op else {
            (op == Op::Bitcast).then_some(())?;
            return Some(
                self.value(args[0])?
                    .into_iter()
                    .map(|part| self.nodes.cast(part, int_vector(bits)))
                    .collect(),
            );
        };
        (is_word(from) || from == F32).then_some(())?;
        match opcode {
            Uextend | Sextend if bits > from.bits() => {
                let narrow = self.low(args[0], from.bits().max(self.floor()))?;
                self.extend(narrow, bits, opcode == Sextend)
            }
            Uextend | Sextend | Ireduce => self.low(args[0], bits),
            Ineg | Bnot => self.low(args[0], bits).and_then(|a| self.map(opcode, &[&a])),
            Band if self
                .nodes
                .constant(args[1])
                .is_some_and(|kept| !kept as u64 & mask(bits) == 0) =>
            {
                self.low(args[0], bits)
            }
            Iadd | Isub | Imul | Band | Bor | Bxor => {
                let (a, b) = (self.low(args[0], bits)?, self.low(args[1], bits)?);
                self.map(opcode, &[&a, &b]).or_else(|| {
                    (bits == 8).then_some(())?;
                    let (a, b) = (self.extend(a, 16, false)?, self.extend(b, 16, false)?);
                    self.map(opcode, &[&a, &b]).and_then(|wide| self.truncate(wide, 8, None))
                })
            }
            Select | FcvtToSintSat if let Some(converted) = self.truncated(node) => {
                self.truncate(converted, bits, None)
            }
            Select if let Some(simpler) = self.without_blend(args[0], [args[1], args[2]]) => {
                self.low(simpler, bits)
            }
            Select => {
                let (mask, a, b) =
                    (self.mask(args[0], bits)?, self.low(args[1], bits)?, self.low(args[2], bits)?);
                match self.nodes.constant(args[2]) {
                    Some(0) => self.map(Band, &[&mask, &a]),
                    _ => self.map(Bitselect, &[&mask, &a, &b]),
                }
            }
            Smin | Smax | Umin | Umax | Iabs => {
                let is_signed = matches!(opcode, Smin | Smax | Iabs);
                let (width, signed) = self.snug(&args, true);
                let operands: Vec<Parts> =
                    args.iter().map(|&arg| self.low(arg, width)).collect::<Option<_>>()?;
                let result = match opcode {
                    Iabs if !signed => operands[0].clone(),
                    Smin | Smax if is_signed && !legal("vector-order-of-narrow", signed) => self
                        .map(
                            if opcode == Smin { Umin } else { Umax },
                            &[&operands[0], &operands[1]],
                        )?,
                    _ => self.map(opcode, &operands.iter().collect::<Vec<_>>())?,
                };
                self.refit(result, bits, signed && opcode != Iabs)
            }
            Ishl | Ushr | Sshr | Rotl | Rotr
                if !self.varies(args[1]) && is_word(self.ty(args[1])) =>
            {
                self.shifted(opcode, args[0], args[1], bits)
            }
            Bswap => {
                let (a, top) = (self.value(args[0])?, full as usize / 8 - 1);
                let swapped = a.into_iter().map(|part| {
                    self.shuffle(part, part, I8X16, |byte| byte ^ top)
                        .map(|bytes| self.nodes.cast(bytes, int_vector(full)))
                });
                swapped
                    .collect::<Option<_>>()
                    .and_then(|swapped| self.truncate(swapped, bits, None))
            }
            Popcnt => {
                let counts = self.value(args[0])?.into_iter().map(|part| self.count_ones(part));
                counts
                    .collect::<Option<_>>()
                    .and_then(|counts| self.truncate(counts, bits, Some(false)))
            }
            FcvtToSintSat | FcvtToUintSat if full == 32 => {
                self.value(args[0]).and_then(|a| self.each(op, I32X4, &[&a]))
            }
            Udiv | Urem | Sdiv | Srem => self.divided(opcode, args[0], args[1], bits),
            _ => None,
        }
    }

    /// A choice as one with fewer blends, which take up to three instructions each.
    fn without_blend(&mut self, cond: NodeId, [then, otherwise]: [NodeId; 2]) -> Option<NodeId> {
        let nodes = &mut *self.nodes;
        match nodes.plain(then)? {
            (Opcode::Select, &[also, inner, other]) if other == otherwise => {
                let both = nodes.binary(Opcode::Band, cond, also);
                Some(nodes.select(both, inner, otherwise))
            }
            (opcode @ (Opcode::Iadd | Opcode::Isub | Opcode::Bor | Opcode::Bxor), &[old, by])
                if old == otherwise && nodes[by].fixed =>
            {
                let zero = nodes.zero(nodes[by].ty);
                let by = nodes.select(cond, by, zero);
                Some(nodes.binary(opcode, old, by))
            }
            _ => None,
        }
    }

    /// The bits that are set in each lane: those of each byte, added up in pairs.
    fn count_ones(&mut self, vector: NodeId) -> Option<NodeId> {
        let (ty, bytes) = (self.ty(vector), self.nodes.cast(vector, I8X16));
        let mut counts = self.plain(Opcode::Popcnt, &[bytes])?;
        // x86 has one instruction for each of these.
        for (bits, signed) in
            [(16, false), (32, true)].into_iter().filter(|step| step.0 <= ty.lane_bits())
        {
            let halves = self.extend([counts][..].into(), bits, signed)?;
            counts = self.plain(Opcode::IaddPairwise, &halves)?;
        }
        if ty.lane_bits() == 64 {
            let (pairs, half) = (self.nodes.cast(counts, ty), self.nodes.int(I32, 32));
            let low = self.plain(Opcode::Ishl, &[pairs, half])?;
            let sums = self.plain(Opcode::Iadd, &[pairs, low])?;
            counts = self.plain(Opcode::Ushr, &[sums, half])?;
        }
        Some(counts)
    }

    /// Division by a constant: of a 16-bit number as a product, and by a power of two as shifts.
    fn divided(&mut self, opcode: Opcode, a: NodeId, b: NodeId, bits: u32) -> Option<Parts> {
        let (ty, nodes) = (self.ty(a), &mut self.nodes);
        let (divisor, (least, most)) =
            (nodes.constant(b).filter(|&divisor| divisor > 1)?, nodes[a].range);
        let signed = matches!(opcode, Opcode::Sdiv | Opcode::Srem) && least < 0;
        let quotient = if (divisor as u64).is_power_of_two() {
            let (shift, sign, low) = (
                nodes.int(ty, divisor.trailing_zeros().into()),
                nodes.int(ty, (ty.bits() - 1).into()),
                nodes.int(ty, divisor - 1),
            );
            let negative = nodes.binary(Opcode::Sshr, a, sign);
            let bias = nodes.binary(Opcode::Band, negative, low);
            let biased = if signed { nodes.binary(Opcode::Iadd, a, bias) } else { a };
            nodes.binary(if signed { Opcode::Sshr } else { Opcode::Ushr }, biased, shift)
        } else {
            // With `magic = ceil(2^shift / divisor)`, the quotient is exact while the error times
            // the dividend is below `2^shift`.
            (least >= 0 && ty.bits() >= 32).then_some(())?;
            let (most, divisor) = (most as u128, divisor as u128);
            let (shift, magic) = (1..32)
                .map(|shift| (shift, (1u128 << shift).div_ceil(divisor)))
                .find(|&(shift, magic)| {
                legal("vector-division-error", (magic * divisor - (1 << shift)) * most < 1 << shift)
                    && magic * most < 1 << 32
            })?;
            let (magic, shift) = (nodes.int(ty, magic as i64), nodes.int(ty, shift));
            let product = nodes.binary(Opcode::Imul, a, magic);
            nodes.binary(Opcode::Ushr, product, shift)
        };
        let whole = nodes.binary(Opcode::Imul, quotient, b);
        let result = if matches!(opcode, Opcode::Udiv | Opcode::Sdiv) {
            quotient
        } else {
            nodes.binary(Opcode::Isub, a, whole)
        };
        self.low(result, bits)
    }

    fn shifted(&mut self, opcode: Opcode, a: NodeId, by: NodeId, bits: u32) -> Option<Parts> {
        let full = self.ty(a).bits();
        let Some(by) = self.nodes.constant(by).map(|by| by as u32 % full) else {
            let (a, by) = (self.low(a, full)?, self.uniform(by));
            return self
                .shift(opcode, &a, by)
                .and_then(|shifted| self.truncate(shifted, bits, None));
        };
        let (amount, rest) =
            (self.nodes.int(I32, by.into()), self.nodes.int(I32, (full - by).into()));
        match opcode {
            Opcode::Ishl if by >= bits => self.splat_int(0, bits),
            Opcode::Ishl => self.low(a, bits).and_then(|a| self.shift(opcode, &a, amount)),
            Opcode::Rotl | Opcode::Rotr => {
                let (a, (left, right)) = (
                    self.low(a, full)?,
                    if opcode == Opcode::Rotl { (amount, rest) } else { (rest, amount) },
                );
                let (high, low) =
                    (self.shift(Opcode::Ishl, &a, left)?, self.shift(Opcode::Ushr, &a, right)?);
                self.map(Opcode::Bor, &[&high, &low])
                    .and_then(|rotated| self.truncate(rotated, bits, None))
            }
            _ => {
                let (snug, signed) = self.snug(&[a], opcode == Opcode::Sshr);
                let native = self.native(a);
                let enough = WIDTHS.into_iter().find(|&width| {
                    width >= native && legal("vector-shift-bits", width >= bits + by)
                });
                if let Some(width) = enough.filter(|&width| width <= snug) {
                    let shifted =
                        self.low(a, width).and_then(|a| self.shift(Opcode::Ushr, &a, amount))?;
                    return self.truncate(shifted, bits, (width == bits + by).then_some(false));
                }
                if by >= snug && !signed {
                    return self.splat_int(0, bits);
                }
                let amount = self.nodes.int(I32, by.min(snug - 1).into());
                let shifted = self.low(a, snug).and_then(|a| {
                    self.shift(if signed { Opcode::Sshr } else { Opcode::Ushr }, &a, amount)
                })?;
                self.refit(shifted, bits, signed)
            }
        }
    }

    /// A polynomial in the counter, whose lanes are consecutive iterations.
    fn ramp(&mut self, poly: &Poly, bits: u32) -> Option<Parts> {
        let (ty, symbol) = (int_vector(bits), self.counter.symbol());
        poly.symbols()
            .all(|other| other == symbol || !self.varies(NodeId::of(other)))
            .then_some(())?;
        let slope = poly.coefficient(symbol);
        if slope.mentions(symbol) {
            let [slope, counter, rest] = [slope, Poly::symbol(symbol), poly.without(symbol)]
                .map(|poly| self.ramp(&poly, bits));
            let product = self.map(Opcode::Imul, &[&slope?, &counter?])?;
            return self.map(Opcode::Iadd, &[&product, &rest?]);
        }
        let first = self.nodes.affine(int(bits), poly.clone());
        let first = self.uniform(first);
        let step = slope.as_constant().unwrap_or(1) as u64;
        let offsets = (0..self.parts(bits) as u32).map(|part| {
            self.constant(ty, |lane| u64::from(part * ty.lane_count() + lane).wrapping_mul(step))
        });
        let mut offsets: Parts = offsets.collect();
        if slope.as_constant().is_none() {
            let slope = self.nodes.affine(int(bits), slope);
            let slope = self.splat(slope)?;
            offsets = self.map(Opcode::Imul, &[&offsets, &slope])?;
        }
        let first = self.splat(first)?;
        self.map(Opcode::Iadd, &[&first, &offsets])
    }

    /// Saturating and averaging arithmetic on bytes or 16-bit words, which C spells in `int`.
    fn saturating(&mut self, node: NodeId, bits: u32) -> Option<Parts> {
        use Opcode::*;
        (bits <= 16 && self.ty(node).bits() > bits).then_some(())?;
        let nodes = &self.nodes;
        let with_constant = |node, wanted: &[Opcode]| match nodes.plain(node)? {
            (opcode, &[a, b]) if wanted.contains(&opcode) => Some((a, nodes.constant(b)?)),
            _ => None,
        };
        if let Some((sum, 1)) = with_constant(node, &[Ushr, Sshr])
            && let Some((sum, 1)) = with_constant(sum, &[Iadd])
            && let Some((Iadd, &[a, b])) = nodes.plain(sum)
            && legal("vector-average-fits", self.fits(a, bits, false) && self.fits(b, bits, false))
        {
            let (a, b) = (self.low(a, bits)?, self.low(b, bits)?);
            return self.map(AvgRound, &[&a, &b]);
        }
        // Peel the clamps, in either order. One that is missing must be implied by the range.
        let (mut inner, mut least, mut most) = (node, None, None);
        for _ in 0..2 {
            let unsigned = with_constant(inner, &[Umin]).filter(|&(a, _)| nodes[a].range.0 >= 0);
            if let Some((a, limit)) =
                with_constant(inner, &[Smin]).or(unsigned).filter(|_| most.is_none())
            {
                (inner, most) = (a, Some(limit));
            } else if let Some((a, limit)) =
                with_constant(inner, &[Smax]).filter(|_| least.is_none())
            {
                (inner, least) = (a, Some(limit));
            }
        }
        let (range, top) = (nodes[inner].range, mask(bits) as i64);
        let clamps = |low: i64, high: i64| {
            least.map_or(range.0 >= low, |least| least == low)
                && most.map_or(range.1 <= high, |most| most == high)
        };
        let signed = [(false, 0, top), (true, !(top >> 1), top >> 1)]
            .into_iter()
            .find(|limits| {
                inner != node && legal("vector-clamp-limits", clamps(limits.1, limits.2))
            })?
            .0;
        if let Some((opcode @ (Iadd | Isub), &[a, b])) = nodes.plain(inner)
            && self.fits(a, bits, signed)
            && self.fits(b, bits, signed)
        {
            let (a, b) = (self.low(a, bits)?, self.low(b, bits)?);
            return self.map(
                [[UsubSat, UaddSat], [SsubSat, SaddSat]][usize::from(signed)]
                    [usize::from(opcode == Iadd)],
                &[&a, &b],
            );
        }
        let width = [16, 32].into_iter().find(|&width| {
            width > bits && width >= self.native(inner) && self.fits(inner, width, true)
        })?;
        self.low(inner, width).and_then(|wide| self.truncate(wide, bits, Some(signed)))
    }

    /// All ones in the lanes where the node is not zero.
    pub(super) fn mask(&mut self, node: NodeId, bits: u32) -> Option<Parts> {
        if let Some(known) = self.masks.get(&(node, bits)) {
            return known.clone();
        }
        self.masks.insert((node, bits), None);
        let parts = self
            .derive_mask(node, bits)
            .and_then(|parts| self.extend(parts, bits, true))
            .and_then(|parts| self.truncate(parts, bits, Some(true)));
        self.masks.insert((node, bits), parts.clone());
        parts
    }

    /// x86 compares signed lanes strictly, and unsigned ones by their minimum or maximum. So a
    /// constant moves by one, unless that takes wider lanes.
    fn cheaper_test(&mut self, cc: IntCC, args: &mut [NodeId]) -> Option<IntCC> {
        use IntCC::*;
        let (limit, (least, most)) = (self.nodes.constant(args[1])?, self.nodes[args[0]].range);
        let (cheaper, step) = match cc {
            SignedLessThanOrEqual => (SignedLessThan, 1),
            SignedGreaterThanOrEqual => (SignedGreaterThan, -1),
            UnsignedLessThan if limit != 0 => (UnsignedLessThanOrEqual, -1),
            UnsignedGreaterThan if limit != -1 => (UnsignedGreaterThanOrEqual, 1),
            _ => return None,
        };
        let next = limit.checked_add(step)?;
        legal("vector-moved-limit", (least..=most).contains(&next)).then_some(())?;
        args[1] = self.nodes.int(self.ty(args[0]), next);
        Some(cheaper)
    }

    /// The mask in whatever lanes it comes in, `bits` if there is a choice.
    pub(super) fn derive_mask(&mut self, node: NodeId, bits: u32) -> Option<Parts> {
        if !self.varies(node) {
            let scalar = self.uniform(node);
            let scalar = self.nodes.raw(Op::Plain(Opcode::Bmask), int(bits), &[scalar]);
            return self.splat(scalar);
        }
        match self.nodes[node].kind.clone() {
            Kind::Apply(Op::Icmp(cc), mut args) if is_word(self.ty(args[0])) => {
                let cc = self.cheaper_test(cc, &mut args).unwrap_or(cc);
                let (width, signed) = self.snug(&args, true);
                let cc = if is_signed(cc) && !legal("vector-compare-narrow", signed) {
                    cc.unsigned()
                } else {
                    cc
                };
                // A boolean, and what it is compared with, may be narrower than any lane.
                let extension = if is_signed(cc) { Opcode::Sextend } else { Opcode::Uextend };
                let [a, b] = [args[0], args[1]].map(|arg| match self.ty(arg).bits() < width {
                    true => self.nodes.unary(extension, int(width), arg),
                    false => arg,
                });
                let (a, b) = (self.low(a, width)?, self.low(b, width)?);
                self.each(Op::Icmp(cc), int_vector(width), &[&a, &b])
            }
            Kind::Apply(mut op @ Op::Fcmp(_), mut args) => {
                // Cranelift has one instruction for a choice by `lt`.
                if op == Op::Fcmp(FloatCC::GreaterThan) {
                    op = Op::Fcmp(FloatCC::LessThan);
                    args.swap(0, 1);
                }
                let (a, b) = (self.value(args[0])?, self.value(args[1])?);
                self.each(op, self.ty(a[0]).as_int(), &[&a, &b])
            }
            Kind::Apply(Op::Plain(opcode), args) if self.is_logic(node) => {
                let masks: Vec<Parts> =
                    args.iter().map(|&arg| self.mask(arg, bits)).collect::<Option<_>>()?;
                match &masks[..] {
                    [a, b] => self.map(opcode, &[a, b]),
                    [cond, a, _] if self.nodes.constant(args[2]) == Some(0) => {
                        self.map(Opcode::Band, &[cond, a])
                    }
                    [cond, _, b] if self.nodes.constant(args[1]) == Some(1) => {
                        self.map(Opcode::Bor, &[cond, b])
                    }
                    [cond, a, b] => self.map(Opcode::Bitselect, &[cond, a, b]),
                    _ => masks.into_iter().next(),
                }
            }
            _ => {
                let zero = self.nodes.zero(self.ty(node));
                let test = self.nodes.raw(Op::Icmp(IntCC::NotEqual), I8, &[node, zero]);
                is_word(self.ty(node)).then(|| self.derive_mask(test, bits))?
            }
        }
    }

    /// Vectors of `bits` whose lanes add up to the sum of the node over all lanes.
    pub(super) fn partial_sums(&mut self, node: NodeId, bits: u32) -> Option<Parts> {
        if let Some((Opcode::Imul, &[a, b])) = self.nodes.plain(node)
            && (bits, self.floor() <= 16) == (32, true)
            && legal("vector-dot-fits", self.fits(a, 16, true) && self.fits(b, 16, true))
        {
            let (a, b) = (self.low(a, 16)?, self.low(b, 16)?);
            return self.each(Op::Dot, I32X4, &[&a, &b]);
        }
        let (snug, mut signed) = self.snug(&[node], true);
        let Some(mut parts) = self.low(node, snug).filter(|_| snug < bits) else {
            return self.low(node, bits);
        };
        for width in WIDTHS.into_iter().filter(|&width| width > snug && width <= bits) {
            let widened = self.extend(parts, width, signed)?;
            let pairwise = |pair: &[NodeId]| {
                let fused = (width < 64).then(|| self.plain(Opcode::IaddPairwise, pair)).flatten();
                fused.or_else(|| self.plain(Opcode::Iadd, pair))
            };
            // Twice the lanes' width has room for the sum of two, as a signed number.
            (parts, signed) = (widened.chunks(2).map(pairwise).collect::<Option<_>>()?, true);
        }
        Some(parts)
    }
}
