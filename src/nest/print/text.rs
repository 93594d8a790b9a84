//! Expressions and statements as lines of text.
//!
//! `v3` is a value of the original, `i7` a counter, `t9` the result of a statement and `var2` a
//! variable. A long expression gets a name such as `n12`, on a line before its first use.

use crate::analysis::poly::{Poly, Symbol};
use crate::nest::form::kernel::Clause;
use crate::nest::form::nodes::{Kind, MAX_COUNT, NodeId, Nodes, Op};
use crate::nest::form::tree::{Access, Confine, Leave, Stmt};
use cranelift_codegen::ir::types::{F32, F64, I64};
use cranelift_codegen::ir::{Function, Type};
use rustc_hash::FxHashMap;

/// A longer expression is named, so shared operands cannot make the text grow exponentially.
const MAX_INLINE: usize = 60;
const MAX_FACTOR: usize = 24;

pub struct Text<'a> {
    func: &'a Function,
    nodes: &'a Nodes,
    pub out: String,
    depth: usize,
    /// How to refer to each node met so far.
    known: FxHashMap<NodeId, String>,
}

pub fn counter(id: NodeId) -> String {
    format!("i{}", id.as_u32())
}

/// A large number is written as a power of two if it is one, or one less than one.
pub fn number(value: i64) -> String {
    let (sign, size) = (if value < 0 { "-" } else { "" }, value.unsigned_abs());
    match size {
        ..0x10_0000 => value.to_string(),
        _ if size.is_power_of_two() => format!("{sign}2^{}", size.ilog2()),
        _ if (size + 1).is_power_of_two() && value > 0 => format!("2^{}-1", size.ilog2() + 1),
        _ => format!("{sign}{size:#x}"),
    }
}

impl<'a> Text<'a> {
    pub fn new(func: &'a Function, nodes: &'a Nodes) -> Self {
        Text { func, nodes, out: String::new(), depth: 1, known: FxHashMap::default() }
    }

    pub fn line(&mut self, line: &str) {
        self.out += &format!("{:1$}{line}\n", "", 2 * self.depth);
    }

    pub fn indented(&mut self, write: impl FnOnce(&mut Self)) {
        self.depth += 1;
        write(self);
        self.depth -= 1;
    }

    fn list(&mut self, ids: &[NodeId]) -> String {
        ids.iter().map(|&id| self.node(id)).collect::<Vec<_>>().join(", ")
    }

    pub fn node(&mut self, id: NodeId) -> String {
        if let Some(known) = self.known.get(&id) {
            return known.clone();
        }
        let (nodes, ty) = (self.nodes, self.nodes[id].ty);
        let text = match &nodes[id].kind {
            Kind::Value(value) => value.to_string(),
            Kind::Counter(_) => counter(id),
            Kind::Buffer => "buffer".to_owned(),
            Kind::Resumed => "resumed".to_owned(),
            Kind::Def(_) => format!("t{}", id.as_u32()),
            Kind::Hoisted(index) => {
                format!("hoisted.{ty}[{}]", self.node(nodes.hoisted[*index as usize].address))
            }
            Kind::Affine(poly) if poly.as_constant().is_some() || ty == I64 => self.poly(poly),
            Kind::Affine(poly) => format!("{ty}({})", self.poly(poly)),
            Kind::Apply(op, args) => self.apply(*op, ty, args),
        };
        self.shorten(id, text, MAX_INLINE)
    }

    /// How to refer to the node from here on: by `text`, or by a name if that is too long.
    fn shorten(&mut self, id: NodeId, mut text: String, most: usize) -> String {
        if text.len() > most {
            self.line(&format!("{id} = {text}"));
            text = id.to_string();
        }
        self.known.insert(id, text.clone());
        text
    }

    fn apply(&mut self, op: Op, ty: Type, args: &[NodeId]) -> String {
        let converts = args.last().is_none_or(|&arg| self.nodes[arg].ty != ty);
        let name = match op {
            Op::Plain(opcode) if converts => format!("{opcode}.{ty}"),
            Op::Plain(opcode) => opcode.to_string(),
            Op::Icmp(cc) => format!("icmp.{cc}"),
            Op::Fcmp(cc) => format!("fcmp.{cc}"),
            Op::Lane(opcode, lane) => format!("{opcode}.{lane}"),
            Op::Bitcast => format!("bitcast.{ty}"),
            Op::Shuffle(bytes) => format!("shuffle{bytes:?}").replace(' ', ""),
            Op::Bits(bits) if ty == F32 => return format!("{:?}", f32::from_bits(bits as u32)),
            Op::Bits(bits) if ty == F64 => return format!("{:?}", f64::from_bits(bits as u64)),
            Op::Bits(bits) => return format!("{ty}({bits:#x})"),
            Op::Unlikely => "unlikely".to_owned(),
            Op::Dot => "dot".to_owned(),
            Op::Like(inst) => format!("{}.{ty}", self.func.dfg.insts[inst].opcode()),
        };
        format!("{name}({})", self.list(args))
    }

    /// Fixed terms come first, then those of each counter, then the constant.
    pub fn poly(&mut self, poly: &Poly) -> String {
        let (nodes, mut text, mut terms) = (self.nodes, String::new(), poly.terms().to_vec());
        let varies = |symbol: &Symbol| !nodes[NodeId::of(*symbol)].fixed;
        terms.sort_by_key(|&(monomial, coefficient)| {
            (monomial.degree() == 0, monomial.symbols().filter(varies).max(), coefficient != 1)
        });
        for (monomial, coefficient) in terms {
            let size = coefficient.unsigned_abs();
            let mut factors = Vec::from_iter(
                (size != 1 || monomial.degree() == 0)
                    .then(|| number(size.wrapping_neg() as i64)[1..].to_owned()),
            );
            let mut symbols: Vec<Symbol> = monomial.symbols().collect();
            symbols.sort_by_key(varies);
            for symbol in symbols.into_iter().map(NodeId::of) {
                let is_sum = matches!(nodes[symbol].kind, Kind::Affine(_));
                let factor = self.node(symbol);
                let factor = self.shorten(symbol, factor, MAX_FACTOR);
                factors.push(if is_sum { format!("({factor})") } else { factor });
            }
            text += match (text.is_empty(), coefficient < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            text += &factors.join("*");
        }
        if text.is_empty() { "0".to_owned() } else { text }
    }

    /// `a - b + 1 >= 0` reads as `a + 1 >= b`.
    pub fn clause(&mut self, clause: &Clause) -> String {
        let sides = clause.iter().map(|poly| {
            let more = poly.filter(|_, coefficient| coefficient > 0);
            format!("{} >= {}", self.poly(&more), self.poly(&(&more - poly)))
        });
        sides.collect::<Vec<_>>().join(" or ")
    }

    /// The clauses, but for those that only keep numbers from being huge. The guard shows those.
    pub fn clauses<'c>(&mut self, clauses: impl Iterator<Item = &'c Clause>) -> Vec<String> {
        let telling = clauses.filter(|clause| clause[0].constant_term() < MAX_COUNT / 2);
        telling.map(|clause| self.clause(clause)).collect()
    }

    /// A line for each of those.
    pub fn assumptions<'c>(&mut self, clauses: impl Iterator<Item = &'c Clause>) {
        self.clauses(clauses).iter().for_each(|clause| self.line(&format!("assume {clause}")));
    }

    pub fn place(&mut self, access: &Access) -> String {
        let base = access.base.map(|base| self.node(base) + " + ").unwrap_or_default();
        format!("{}[{base}{}]", access.ty, self.poly(&access.offset))
    }

    fn remarks(access: &Access) -> String {
        let region = access.flags.alias_region().map(|region| region.to_string());
        let all = [
            region.as_deref(),
            access.may_fault().then_some("may fault"),
            access.in_extent.then_some("in extent"),
            (access.confine != Confine::No).then_some("confined"),
        ];
        let all: Vec<&str> = all.into_iter().flatten().collect();
        if all.is_empty() { String::new() } else { format!("  ; {}", all.join(", ")) }
    }

    pub fn body(&mut self, body: &[Stmt]) {
        body.iter().for_each(|stmt| self.statement(stmt));
    }

    fn statement(&mut self, stmt: &Stmt) {
        let line = match stmt {
            Stmt::Load(def, access) => {
                format!("{} = {}{}", self.node(*def), self.place(access), Text::remarks(access))
            }
            Stmt::Store(value, access) => {
                format!("{} = {}{}", self.place(access), self.node(*value), Text::remarks(access))
            }
            Stmt::Get(def, var) => format!("{} = {var}", self.node(*def)),
            Stmt::Set(var, value) => format!("{var} = {}", self.node(*value)),
            Stmt::Reduce(var, opcode, value) => format!("{var} {opcode}= {}", self.node(*value)),
            Stmt::Checked(def, inst, args) => {
                let value = self.apply(Op::Like(*inst), self.nodes[*def].ty, args);
                format!("{} = {value}  ; may trap", self.node(*def))
            }
            Stmt::Pure(def, inst, args) => {
                let value = self.apply(Op::Like(*inst), self.nodes[*def].ty, args);
                format!("{} = {value}", self.node(*def))
            }
            Stmt::Trap(cond, code, _) => format!("trap {code} if {}", self.node(*cond)),
            Stmt::Exit(cond, leave, args) => {
                let target = match leave {
                    Leave::To(block) => block.to_string(),
                    Leave::Again => "guard".to_owned(),
                };
                let exit = format!("exit to {target}({})", self.list(args));
                match self.nodes.constant(*cond) {
                    Some(1) => exit,
                    _ => format!("{exit} if {}", self.node(*cond)),
                }
            }
            Stmt::Break => "break".to_owned(),
            Stmt::Call(libcall, args) => format!("call {libcall}({})", self.list(args)),
            Stmt::If(cond, ..) => format!("if {}:", self.node(*cond)),
            Stmt::Loop(lp) => {
                let part = if lp.is_remainder { ", remainder" } else { "" };
                let (counter, count) = (counter(lp.counter), self.poly(&lp.count));
                format!("for {counter} in 0..{count}:  ; {}{part}", lp.header)
            }
        };
        self.line(&line);
        for (index, body) in stmt.bodies().enumerate() {
            if index == 1 && !body.is_empty() {
                self.line("else:");
            }
            self.indented(|text| text.body(body));
        }
    }
}
