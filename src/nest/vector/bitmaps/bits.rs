//! Recognizes the accesses and the expressions that read or write one bit of a bitmap.

use crate::analysis::poly::Poly;
use crate::ir::fold::{is_word, mask};
use crate::mutants::legal;
use crate::nest::form::nodes::{Kind, NodeId, Nodes, Op};
use crate::nest::form::tree::{Access, Loop};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I8;
use cranelift_codegen::ir::{Opcode, Type};

/// How many operations may lie between the load of a word and its store.
const MAX_DEPTH: u32 = 10;

/// An access to the word that holds bit number `index`, which goes up by one in each iteration.
pub struct Bitmap {
    pub access: Access,
    pub index: Poly,
    /// The narrowest type that the index or the word's offset passes through.
    pub index_type: Type,
    node: NodeId,
}

/// The low bits of an expression, for each of the two values that the loaded bit may have had.
#[derive(Clone, Copy)]
struct Bits {
    /// The iteration's own bit, as a condition.
    own: [NodeId; 2],
    /// Each of the other bits, if it is known.
    others: [Option<bool>; 2],
}

/// If `node` keeps only the lowest bit of some logic, the same logic on the lowest bits.
pub fn with_mask_inside(nodes: &mut Nodes, node: NodeId) -> Option<NodeId> {
    fn lowest(nodes: &mut Nodes, node: NodeId, depth: u32) -> NodeId {
        match nodes.plain(node) {
            Some((opcode @ (Opcode::Band | Opcode::Bor | Opcode::Bxor), &[a, b])) if depth > 0 => {
                let [a, b] = [a, b].map(|arg| lowest(nodes, arg, depth - 1));
                nodes.binary(opcode, a, b)
            }
            _ => {
                let one = nodes.int(nodes[node].ty, 1);
                nodes.binary(Opcode::Band, node, one)
            }
        }
    }
    let (Opcode::Band, &[a, b]) = nodes.plain(node)? else { return None };
    let is_bit = |arg| nodes.constant(arg) == Some(1) || nodes.is_boolean(arg);
    (is_word(nodes[node].ty) && (is_bit(a) || is_bit(b))).then(|| match nodes.constant(b) {
        Some(1) => lowest(nodes, a, 3),
        _ => lowest(nodes, node, 3),
    })
}

impl Bitmap {
    /// `access` as one to a bitmap, if its address is `array + (index / bits) * bytes`.
    pub fn of(nodes: &mut Nodes, lp: &Loop, access: &Access) -> Option<Bitmap> {
        use Opcode::*;
        let (mut node, mut scale) = (access.base.filter(|_| is_word(access.ty))?, 1i64);
        let (bits, mut index_type, mut divided) = (access.ty.bits(), nodes[node].ty, false);
        (!nodes[node].data).then_some(())?;
        while let Some((opcode, args)) = nodes.plain(node) {
            let by = args.get(1).and_then(|&by| nodes.constant(by));
            match (opcode, by) {
                (Uextend | Sextend | Ireduce, _) => {}
                (Ishl, Some(by @ 0..4)) if !divided && scale == 1 => scale = 1 << by,
                (Imul, Some(by)) if !divided && scale == 1 => scale = by,
                (Ushr | Sshr, Some(by)) if !divided && by == bits.ilog2().into() => divided = true,
                (Sdiv, Some(by)) if !divided && by == bits.into() => divided = true,
                _ => return None,
            }
            node = args[0];
            index_type = std::cmp::min_by_key(index_type, nodes[node].ty, |ty| ty.bits());
        }
        let index = nodes.poly(node).filter(|_| divided)?;
        let steps = index.coefficient(lp.counter.symbol()).as_constant() == Some(1);
        let array = Access { base: None, ..access.clone() };
        let is_bitmap =
            legal("bitmap-steps", steps) && legal("bitmap-words", scale == access.bytes());
        (is_bitmap && array.is_invariant(nodes, lp)).then(|| Bitmap {
            access: access.clone(),
            index,
            index_type,
            node,
        })
    }

    fn bits(&self) -> u32 {
        self.access.ty.bits()
    }

    /// `node` without the conversions that keep its low `bits` bits.
    fn plain(nodes: &Nodes, mut node: NodeId, bits: u32) -> NodeId {
        while let Some((Opcode::Uextend | Opcode::Sextend | Opcode::Ireduce, &[inner])) =
            nodes.plain(node)
            && nodes[inner].ty.bits().min(nodes[node].ty.bits()) >= bits
        {
            node = inner;
        }
        node
    }

    /// What `shift` shifts, if it does so by the place of the iteration's bit in its word.
    fn shifted(&self, nodes: &mut Nodes, shift: NodeId, opcodes: &[Opcode]) -> Option<NodeId> {
        let (opcode, &[value, amount]) = nodes.plain(shift)? else { return None };
        let (width, bits) = (nodes[shift].ty.bits(), i64::from(self.bits()));
        (opcodes.contains(&opcode) && width >= self.bits()).then_some(())?;
        let amount = Bitmap::plain(nodes, amount, 8);
        let place = match nodes.plain(amount) {
            Some((Opcode::Band, &[place, low])) if nodes.constant(low) == Some(bits - 1) => place,
            Some((Opcode::Urem, &[place, by])) if nodes.constant(by) == Some(bits) => place,
            Some((Opcode::Srem, &[place, by])) if nodes.constant(by) == Some(bits) => {
                Some(place).filter(|&place| place == self.node)?
            }
            // A shift takes its amount modulo the width.
            _ => Some(amount).filter(|_| legal("bitmap-shift-wraps", width == self.bits()))?,
        };
        let place = Bitmap::plain(nodes, place, 8);
        let gap = (&nodes.poly(place)? - &self.index).wrapped(self.bits().ilog2());
        legal("bitmap-own-bit", gap.is_zero()).then_some(value)
    }

    /// If `node` is a test of the iteration's bit in `word`, whether it holds when the bit is set.
    pub fn tests(&self, nodes: &mut Nodes, node: NodeId, word: NodeId) -> Option<bool> {
        let is_word = |nodes: &Nodes, node| Bitmap::plain(nodes, node, self.bits()) == word;
        let Kind::Apply(op, args) = nodes[node].kind.clone() else { return None };
        match (op, nodes.constant(*args.get(1)?)?) {
            (Op::Plain(Opcode::Band), 1) => {
                let shift = Bitmap::plain(nodes, args[0], 8);
                let value = self.shifted(nodes, shift, &[Opcode::Ushr, Opcode::Sshr])?;
                is_word(nodes, value).then_some(true)
            }
            (Op::Icmp(cc @ (IntCC::Equal | IntCC::NotEqual)), 0) => {
                let masked = Bitmap::plain(nodes, args[0], self.bits());
                let (Opcode::Band, &[a, b]) = nodes.plain(masked)? else { return None };
                let bit = [(a, b), (b, a)].into_iter().find(|pair| is_word(nodes, pair.0))?.1;
                let one =
                    self.shifted(nodes, Bitmap::plain(nodes, bit, self.bits()), &[Opcode::Ishl])?;
                (nodes.constant(one) == Some(1)).then_some(cc == IntCC::NotEqual)
            }
            _ => None,
        }
    }

    /// If `value` is one of `words` with at most the iteration's bit changed, what that bit becomes
    /// if it was clear and if it was set.
    pub fn written(
        &self,
        nodes: &mut Nodes,
        value: NodeId,
        words: &[NodeId],
    ) -> Option<[NodeId; 2]> {
        let Bits { own, others } = self.evaluate(nodes, value, words, MAX_DEPTH)?;
        legal("bitmap-keeps-others", others == [Some(false), Some(true)]).then_some(own)
    }

    fn evaluate(
        &self,
        nodes: &mut Nodes,
        node: NodeId,
        words: &[NodeId],
        depth: u32,
    ) -> Option<Bits> {
        use Opcode::*;
        let node = Bitmap::plain(nodes, node, self.bits());
        let [no, yes] = [0, 1].map(|truth| nodes.int(I8, truth));
        let all = mask(self.bits());
        match nodes.constant(node).map(|constant| constant as u64 & all) {
            _ if nodes[node].ty.bits() < self.bits() => return None,
            _ if words.contains(&node) => {
                return Some(Bits { own: [no, yes], others: [Some(false), Some(true)] });
            }
            Some(0) => return Some(Bits { own: [no; 2], others: [Some(false); 2] }),
            Some(low) if low == all => {
                return Some(Bits { own: [yes; 2], others: [Some(true); 2] });
            }
            _ => {}
        }
        if let Some(bit) = self.shifted(nodes, node, &[Ishl]).filter(|&bit| nodes.is_boolean(bit)) {
            return Some(Bits { own: [nodes.truth(bit); 2], others: [Some(false); 2] });
        }
        let hole = self.shifted(nodes, node, &[Rotl]).and_then(|hole| nodes.constant(hole));
        if hole == Some(-2) {
            return Some(Bits { own: [no; 2], others: [Some(true); 2] });
        }
        let (opcode, args) = nodes.plain(node).map(|(opcode, args)| (opcode, args.to_vec()))?;
        let depth = depth.checked_sub(1)?;
        let of = |nodes: &mut Nodes, arg| self.evaluate(nodes, arg, words, depth);
        let (opcode, a, b) = match (opcode, &args[..]) {
            (Bmask, &[bit]) => return Some(Bits { own: [nodes.truth(bit); 2], others: [None; 2] }),
            (Ineg, &[bit]) | (Isub, &[_, bit])
                if nodes.is_boolean(bit)
                    && (opcode == Ineg || nodes.constant(args[0]) == Some(0)) =>
            {
                return Some(Bits { own: [nodes.truth(bit); 2], others: [None; 2] });
            }
            (Select, &[cond, a, b]) => {
                let (a, b) = (of(nodes, a)?, of(nodes, b)?);
                let own = [0, 1].map(|old| match (a.own[old], b.own[old]) {
                    pair if pair == (yes, no) => cond,
                    (a, b) => nodes.select(cond, a, b),
                });
                let others =
                    [0, 1].map(|old| a.others[old].filter(|_| a.others[old] == b.others[old]));
                return Some(Bits { own, others });
            }
            (Bnot, &[a]) => (Bxor, of(nodes, a)?, Bits { own: [yes; 2], others: [Some(true); 2] }),
            (Band | Bor | Bxor, &[a, b]) => (opcode, of(nodes, a)?, of(nodes, b)?),
            _ => return None,
        };
        let own = [0, 1].map(|old| match (opcode, [a.own[old], b.own[old]]) {
            (Band, pair) if pair.contains(&no) => no,
            (Bor, pair) if pair.contains(&yes) => yes,
            (_, [a, b]) => nodes.binary(opcode, a, b),
        });
        let others = [0, 1].map(|old| match (opcode, a.others[old], b.others[old]) {
            (Band, Some(false), _) | (Band, _, Some(false)) => Some(false),
            (Bor, Some(true), _) | (Bor, _, Some(true)) => Some(true),
            (Bxor, a, b) => Some(a? != b?),
            (_, a, b) => a.and(b),
        });
        Some(Bits { own, others })
    }
}
