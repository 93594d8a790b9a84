//! The stages of a nest as text for people, which the `dump-nest` option asks for.

mod text;

use super::depend::{Distance, Graph, Scope};
use super::form::kernel::{Clause, Kernel};
use super::form::nodes::{NodeId, Nodes};
use super::form::tree::{Stmt, walk};
use super::lower::{Action, Step};
use super::profit::{Original, Sizes};
use super::prove::guard::Guard;
use super::schedule::Schedule;
use super::vector::Style;
use cranelift_codegen::ir::Function;
use text::{Text, counter, number};

/// Collects a section for each stage. It does no work unless it was made with a function.
pub struct Dump<'a> {
    func: Option<&'a Function>,
    text: String,
}

/// A kernel by itself.
pub fn kernel(title: &str, func: &Function, nodes: &Nodes, kernel: &Kernel) -> String {
    let mut dump = Dump::new(Some(func));
    dump.kernel(title, nodes, kernel);
    dump.text
}

/// The name of an input.
pub fn node(func: &Function, nodes: &Nodes, id: NodeId) -> String {
    Text::new(func, nodes).node(id)
}

impl<'a> Dump<'a> {
    pub fn new(func: Option<&'a Function>) -> Self {
        Dump { func, text: String::new() }
    }

    /// The sections so far, if there are any.
    pub fn finish(self) -> Option<String> {
        Some(self.text).filter(|text| !text.is_empty())
    }

    fn section(&mut self, title: &str, nodes: &Nodes, write: impl FnOnce(&mut Text)) {
        let Some(func) = self.func else { return };
        let mut text = Text::new(func, nodes);
        write(&mut text);
        let lines = if text.out.is_empty() { "  none\n" } else { &text.out };
        self.text += &format!("{title}:\n{lines}");
    }

    /// A kernel, with the assumptions under which it equals the original.
    pub fn kernel(&mut self, title: &str, nodes: &Nodes, kernel: &Kernel) {
        self.section(title, nodes, |text| {
            text.assumptions(kernel.assumptions.clauses());
            text.body(&kernel.body);
        });
    }

    /// The kernel that is scheduled, if tidying changed it, and the dependences of its loops.
    pub fn dependences(&mut self, nodes: &Nodes, scope: &Scope, lifted: &Kernel, tidied: &Kernel) {
        let Some(func) = self.func else { return };
        if kernel("", func, nodes, lifted) != kernel("", func, nodes, tidied) {
            self.kernel("tidied", nodes, tidied);
        }
        // Asking adds nodes, whose numbers decide the order of operands in the output.
        let (mut nodes, arrays, mut counters) = (nodes.clone(), scope.arrays.clone(), Vec::new());
        let scope = Scope::new(&arrays);
        walk(&tidied.body, &mut |stmt| counters.extend(stmt.as_loop().map(|lp| lp.counter)));
        let graphs = counters.into_iter().filter_map(|id| {
            let (lp, scope) = scope.find(&mut nodes, &tidied.body, id)?;
            Some((lp, Graph::new(&mut nodes, &scope, lp, None)))
        });
        let graphs: Vec<_> = graphs.collect();
        self.section("dependences", &nodes, |text| {
            for (lp, graph) in &graphs {
                let none = if graph.edges.is_empty() { " none" } else { "" };
                text.line(&format!("carried by {} ({}):{none}", counter(lp.counter), lp.header));
                text.indented(|text| edges(text, graph));
            }
        });
    }

    /// The steps with what each is the first to assume, what was refused, and the cost beside the original's.
    pub fn schedule(&mut self, nodes: &Nodes, schedule: &Schedule, original: &Original) {
        self.section("schedule", nodes, |text| {
            let mut assumed = Vec::new();
            for step in schedule.steps() {
                let action = action(text, step);
                text.line(&format!("{} ({}): {action}", counter(step.counter), step.header));
                let new = step.assumptions.clauses().filter(|clause| !assumed.contains(clause));
                text.indented(|text| text.assumptions(new));
                assumed.extend(step.assumptions.clauses());
            }
            for (pass, header, note) in &schedule.refusals {
                text.line(&format!("{header}: cannot {}: {note}", pass.name()));
            }
            let (before, after) = original.cycles(schedule);
            text.line(&format!(
                "cost: {after:.0} cycles ({:.0} in cache misses); original: {before:.0} ({:.0})",
                schedule.stalls.abs(),
                original.stalls.abs(),
            ));
        });
    }

    /// The statements of the fast nest. Its assumptions are left to the guard.
    pub fn fast(&mut self, nodes: &Nodes, body: &[Stmt]) {
        self.section("fast", nodes, |text| text.body(body));
    }

    /// What the checker tried, if it ran.
    pub fn check(&mut self, nodes: &Nodes, summary: Option<String>) {
        if let Some(summary) = summary {
            self.section("check", nodes, |text| text.line(&summary));
        }
    }

    /// What is tested on the way into the fast nest.
    pub fn guard(&mut self, nodes: &Nodes, guard: &Guard, sizes: &Sizes) {
        self.section("sizes", nodes, |text| {
            for (count, least) in sizes {
                let count = text.poly(count);
                text.line(&format!("{count} >= {least}"));
            }
        });
        self.section("guard", nodes, |text| {
            for (&symbol, (least, most)) in &guard.ranges {
                let symbol = text.node(NodeId::of(symbol));
                text.line(&format!("{} <= {symbol} <= {}", number(*least), number(*most)));
            }
            for clause in &guard.clauses {
                let clause = text.clause(clause);
                text.line(&clause);
            }
        });
    }
}

/// Edges that the same assumptions rule out are listed together, after those that nothing does.
fn edges(text: &mut Text, graph: &Graph) {
    let mut groups: Vec<(Option<Vec<&Clause>>, Vec<String>)> = vec![(None, Vec::new())];
    for edge in &graph.edges {
        let [from, to] = [edge.from, edge.to].map(|index| {
            let site = &graph.sites[index];
            format!("{} {}", if site.writes { "store" } else { "load" }, text.place(&site.access))
        });
        let distances = edge.distances.iter().map(|&(id, distance)| match distance {
            Distance::Exactly(distance) => format!("{}: {distance}", counter(id)),
            Distance::Positive => format!("{}: +", counter(id)),
            Distance::Negative => format!("{}: -", counter(id)),
            Distance::Any => format!("{}: *", counter(id)),
        });
        let line = format!("{from} -> {to}  ({})", distances.collect::<Vec<_>>().join(", "));
        let absent_if = edge.absent_if.as_ref().map(|assumed| assumed.clauses().collect());
        match groups.iter_mut().find(|group| group.0 == absent_if) {
            Some(group) => group.1.push(line),
            None => groups.push((absent_if, vec![line])),
        }
    }
    for (absent_if, lines) in groups {
        let Some(clauses) = absent_if else {
            lines.iter().for_each(|line| text.line(line));
            continue;
        };
        let clauses: Vec<String> = text.clauses(clauses.into_iter());
        let condition =
            if clauses.is_empty() { "nothing overflows".to_owned() } else { clauses.join("; ") };
        text.line(&format!("absent if {condition}:"));
        text.indented(|text| lines.iter().for_each(|line| text.line(line)));
    }
}

fn action(text: &mut Text, step: &Step) -> String {
    let counters =
        |ids: &[NodeId]| ids.iter().map(|&id| counter(id)).collect::<Vec<_>>().join(", ");
    match &step.action {
        Action::Fuse => "fuse with the loop before".to_owned(),
        Action::Unswitch(arms) => format!("unswitch into {}", counters(arms)),
        Action::Expand(var, cell) => format!("keep {var} in {}", text.place(cell)),
        Action::SinkLoad(def) => format!("sink the load of {}", text.node(*def)),
        Action::Distribute(parts) => format!("distribute into {}", counters(parts)),
        Action::Interchange(depth) => format!("interchange, {depth} deeper"),
        Action::Tile(strips) => {
            let [rows, columns] = strips.map(|strip| strip.map_or("all".into(), |n| n.to_string()));
            format!("tile, {rows} by {columns}")
        }
        Action::Panel(panel) => {
            let strips = panel.strips.map(|(id, length)| format!("{} by {length}", counter(id)));
            format!("pack an operand, with {}", strips.join(", "))
        }
        Action::Vectorize(vector, _) if vector.style == Style::Filter => {
            format!("filter in groups of {}", vector.lanes)
        }
        Action::Vectorize(vector, call) => {
            let call = if call.is_some() { ", or call the library" } else { "" };
            format!("vectorize in {} lanes{call}", vector.lanes)
        }
        Action::Stagger(group) => {
            format!("stagger {} rows, with a lag of {}", group.rows.len(), group.lag)
        }
        Action::Version(unit) => {
            format!("run as {} if {}", counter(unit.counter), text.node(unit.cond))
        }
        Action::Jam(copies) => format!("unroll by {copies} and jam"),
        Action::Unroll(copies) => format!("unroll by {copies}"),
    }
}
