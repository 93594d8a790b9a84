//! The analysis as text for people.

use super::count::MaxBackEdges;
use super::solve::ExitCount;
use super::{Atom, Expr, Prover, Scev, Sign, Test};
use crate::analysis::flow::LoopId;
use crate::ir::edges::Edge;
use crate::ir::fold::{constant, mask};
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Block, Inst, Opcode, Value};

/// One paragraph for each loop of the region: its counts, its exits and its integer values.
pub fn describe(scev: &mut Scev) -> String {
    let mut lines = Vec::new();
    for id in scev.flow.loops.keys() {
        scev.describe_counts(id, &mut lines);
        scev.describe_values(id, &mut lines);
    }
    lines.iter().flat_map(|line| [line, "\n"]).collect()
}

impl Scev<'_> {
    fn describe_counts(&mut self, id: LoopId, lines: &mut Vec<String>) {
        let (func, flow) = (self.func, self.flow);
        let info = &flow.loops[id];
        let parent = info.parent.map(|parent| format!(", inside {}", flow.loops[parent].header));
        lines.push(format!("loop {}{}", info.header, parent.unwrap_or_default()));
        let count = self.loop_count(id);
        lines.push(format!("  back edges: {}", self.show_count(count.as_ref())));
        if let Some(exact) = count.and_then(|count| count.exact()) {
            let trips = match self.exprs.as_constant(exact.0) {
                Some(count) => MaxBackEdges(count).trips().0.to_string(),
                None if self.most(id, exact).0 < mask(self.exprs.bits(exact.0)) => {
                    let trips = self.exprs.linear(exact.0, 1, 1);
                    self.show_resolved(trips, false)
                }
                // The sum may not fit the count's type.
                None => format!("1 + {}", self.show_resolved(exact.0, true)),
            };
            lines.push(format!("  trip count: {trips}"));
        }
        let most = self.max_count(id).map(|(most, _)| most.trips().0.to_string());
        lines.push(format!("  maximum trip count: {}", most.as_deref().unwrap_or("unknown")));
        lines.push(format!("  trip multiple: {}", self.trip_multiple(id).0));
        for (edge, _) in flow.exits(func, id) {
            let count = self.count_in(id, edge);
            let mut line = format!(
                "  exit from {}: back edges {}",
                edge.from,
                self.show_count(count.as_ref())
            );
            if let Some(exact) = count.and_then(|count| count.exact()) {
                line += &format!(", at most {}", self.most(id, exact).0);
            }
            lines.push(line);
        }
    }

    fn describe_values(&mut self, id: LoopId, lines: &mut Vec<String>) {
        let (func, flow) = (self.func, self.flow);
        let mut prover = Prover::new();
        let exits: Vec<(Edge, Block)> = flow.exits(func, id).collect();
        let only_exit = if let [(edge, _)] = exits[..] { Some(edge) } else { None };
        for &block in flow.body(id).iter().filter(|&&block| flow.loop_of(block) == Some(id)) {
            let exit = only_exit.filter(|edge| flow.dominates(block, edge.from));
            for (index, inst) in func.layout.block_insts(block).enumerate() {
                let params = if index == 0 { func.dfg.block_params(block) } else { &[] };
                let values = params.iter().chain(func.dfg.inst_results(inst));
                for &value in values.filter(|&&value| constant(func, value).is_none()) {
                    let text = self.show_value(&mut prover, value, inst, exit);
                    lines.extend(text.map(|text| format!("  {value} = {text}")));
                }
            }
        }
        for (edge, target) in exits.into_iter().filter(|exit| flow.loop_of(exit.0.from) == Some(id))
        {
            let branch = crate::ir::terminator(func, edge.from);
            for (index, &param) in func.dfg.block_params(target).iter().enumerate() {
                let Some(value) = edge.value(func, index) else { continue };
                let name = self.input_name(target, param);
                let text = self.show_value(&mut prover, value, branch, Some(edge));
                lines.extend(text.map(|text| format!("  {name} from {} = {text}", edge.from)));
            }
        }
    }

    /// The parameter beyond the region that `param` is only passed on to, or else `param`.
    fn input_name(&self, block: Block, param: Value) -> Value {
        let (func, edge) = (self.func, Edge::only(block));
        let jumps = func.dfg.insts[crate::ir::terminator(func, block)].opcode() == Opcode::Jump;
        if !jumps || self.flow.has(edge.target(func)) {
            return param;
        }
        let index = edge.args(func).iter().position(|arg| arg.as_value() == Some(param));
        index.map_or(param, |index| func.dfg.block_params(edge.target(func))[index])
    }

    fn show_value(
        &mut self,
        prover: &mut Prover,
        value: Value,
        at: Inst,
        exit: Option<Edge>,
    ) -> Option<String> {
        let evolution = self.evolution(value)?;
        prover.move_to(self, at);
        let widened = prover.widened(self, evolution);
        let mut text = self.show(widened, false);
        if text == value.to_string() {
            text = "unknown".to_owned();
        }
        for (sign, name) in [(Sign::Unsigned, "unsigned"), (Sign::Signed, "signed")] {
            let (low, high) = prover.range(self, evolution, sign);
            if (low, high) != sign.limits(self.exprs.bits(evolution)) {
                text += &format!("; {name} [{low}, {high}]");
            }
        }
        if let Some(last) = exit.and_then(|edge| self.exit_value(edge, value)) {
            text += &format!("; exit value {}", self.show_resolved(last, false));
        }
        Some(text)
    }

    fn show_count(&mut self, count: Option<&ExitCount>) -> String {
        let Some((count, assumptions)) = count.map(ExitCount::predicated) else {
            return "unknown".to_owned();
        };
        let mut text = match self.exprs.as_constant(count.0) {
            Some(count) => count.to_string(),
            None => self.show_resolved(count.0, false),
        };
        for (index, &test) in assumptions.iter().enumerate() {
            text += if index == 0 { " if " } else { " and " };
            text += &self.show_test(test);
        }
        text
    }

    fn show_test(&mut self, Test { cc, a, b }: Test) -> String {
        let [a, b] = [a, b].map(|side| match self.exprs.as_constant(side) {
            Some(value) if cc.unsigned() == cc && cc != IntCC::Equal => value.to_string(),
            _ => self.show_resolved(side, true),
        });
        format!("{a} {cc} {b}")
    }

    fn show_resolved(&mut self, local: Expr, operand: bool) -> String {
        let resolved = self.resolve(local);
        self.show(resolved, operand)
    }

    /// Terms and operands are sorted as text, which does not depend on when each was interned.
    /// An `operand` that is a sum gets parentheses.
    fn show(&mut self, expr: Expr, operand: bool) -> String {
        if let Some(id) = self.exprs.scope(expr)
            && let Some(chain) = self.exprs.chain(expr, id)
        {
            let parts: Vec<String> = chain.iter().map(|&part| self.show(part, false)).collect();
            return format!("{{{}}}<{}>", parts.join(",+,"), self.flow.loops[id].header);
        }
        let (poly, bits) = (self.exprs.poly(expr).clone(), self.exprs.bits(expr));
        let mut terms = Vec::new();
        for &(monomial, coefficient) in poly.terms() {
            let atoms =
                monomial.symbols().map(|symbol| self.show_atom(self.exprs.atom(symbol), bits));
            let mut factors: Vec<String> = atoms.collect();
            factors.sort();
            terms.push((factors.is_empty(), coefficient < 0, factors, coefficient.unsigned_abs()));
        }
        terms.sort();
        let mut text = String::new();
        for (is_constant, negative, mut factors, size) in terms {
            if is_constant || size != 1 {
                factors.insert(0, size.to_string());
            }
            text +=
                [["", "-"], [" + ", " - "]][usize::from(!text.is_empty())][usize::from(negative)];
            text += &factors.join("*");
        }
        match poly.terms().len() {
            0 => "0".to_owned(),
            2.. if operand => format!("({text})"),
            _ => text,
        }
    }

    fn show_atom(&mut self, atom: Atom, bits: u32) -> String {
        let (text, width) = match atom {
            Atom::Value(value, width, _) => (value.to_string(), width),
            Atom::Counter(id, k) => {
                let zeros = "0,+,".repeat(k as usize);
                (format!("{{{zeros}1}}<{}>", self.flow.loops[id].header), bits)
            }
            Atom::Choose(n, k) => (format!("choose({}, {k})", self.show(n, false)), bits),
            Atom::Extend(sign, inner) => {
                let opcode = if sign == Sign::Signed { Opcode::Sextend } else { Opcode::Uextend };
                (format!("{opcode}({})", self.show(inner, false)), bits)
            }
            Atom::Op(opcode, a, b) => {
                let mut sides = [a, b].map(|side| self.show(side, false));
                if super::expr::commutes(opcode) {
                    sides.sort();
                }
                (format!("{opcode}({})", sides.join(", ")), self.exprs.bits(a))
            }
        };
        if width > bits { format!("ireduce({text})") } else { text }
    }
}
