//! Deletes a loop that is finite and has no effect.
//!
//! ```text
//! s = 0; for i in 0..n { s += i }; use(s)        use(choose(n, 2))
//! ```
//!
//! Nothing in the loop may write or trap, and some exit must have a count: a loop that never ends
//! is behaviour. Each value that leaves must come from before the loop or, with `indvars` on, have
//! a closed form. The preheader then goes straight to the exit. If the exits differ, all need
//! counts, and the one taken is the first in the body whose count is the least.
//!
//! Straight-line code of bounded size replaces a loop, so this always applies.

use super::expand::Expander;
use super::indvars::Live;
use super::unit::{Outcome, Unit};
use crate::analysis::flow::LoopId;
use crate::analysis::scev::{Expr, Scev, Sign};
use crate::ir::edges::{Args, Edge};
use crate::ir::effects::Effect;
use crate::ir::{block_after, terminator};
use crate::mutants::legal;
use crate::pass::Pass;
use crate::report::{Note, reasons};
use cranelift_codegen::cursor::Cursor;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::{Block, InstBuilder, Value};
use smallvec::SmallVec;

reasons! {
    DELETED "loop-deleted" "the loop ends and has no effect, so it was deleted";
    CLOSED_FORMS "closed-forms" "replaced the loop's {0} results with closed forms";
    MAY_NOT_END "may-not-end" "the loop has no effect, but it was not proved to end";
    EXIT_UNKNOWN "exit-unknown" "the loop has no effect, but which exit it takes is not known";
    NO_CLOSED_FORM "no-closed-form" "the loop only computes {v}, for which no closed form is known";
    NO_COUNT "no-closed-form" "the loop only computes {v}, but its trip count is not known";
}

#[derive(Clone, Copy, PartialEq)]
enum Argument {
    Same(Value),
    Closed(Expr),
}

struct Exit {
    edge: Edge,
    target: Block,
    args: SmallVec<[Argument; 4]>,
    /// The exit's count and the loop's, which are equal if it is taken. The last exit has none.
    condition: Option<(Expr, Expr)>,
}

pub fn run(unit: &mut Unit, id: LoopId) -> Outcome {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let idle = |inst| match unit.effects.of(func, inst) {
        Effect::Branch => true,
        effect => effect.is_removable() && !func.dfg.insts[inst].opcode().is_terminator(),
    };
    // An inner loop that could go has gone by now.
    if !legal("delete-innermost", flow.loops[id].height == 1)
        || !legal("delete-no-effects", flow.insts(func, id).all(idle))
    {
        return Outcome::nothing();
    }
    // A loop that reads memory and has a result is a search or a reduction, with no closed form.
    let reads = flow.insts(func, id).any(|inst| func.dfg.insts[inst].opcode().can_load());
    if reads && !Live::leaving(unit, id).is_empty() && !unit.options.forced() {
        return Outcome::nothing();
    }
    let mut scev = unit.scev();
    let exits = match plan(unit, &mut scev, id) {
        Ok(exits) => exits,
        Err(note) => return Outcome::of(Pass::Delete, Err(note)),
    };
    let exprs = scev.exprs;
    let preheader = flow.entry(id).from;
    let jump = terminator(func, preheader);
    let mut expander = Expander::before(unit.func, &exprs, jump);
    let mut closed = 0;
    for exit in exits {
        let args = exit.args.iter().map(|&arg| match arg {
            Argument::Same(value) => value.into(),
            Argument::Closed(expr) => {
                closed += 1;
                expander.expand(expr).into()
            }
        });
        let args: Args = args.collect();
        let block = expander.at.current_block().expect("the cursor is at the jump");
        let Some((count, least)) = exit.condition else {
            Edge::only(block).set(expander.at.func, exit.target, &args);
            break;
        };
        let (count, least) = (expander.expand(count), expander.expand(least));
        let taken = expander.at.ins().icmp(IntCC::Equal, count, least);
        let rest = block_after(expander.at.func, block);
        expander.at.func.layout.remove_inst(jump);
        expander.at.func.layout.append_inst(jump, rest);
        expander.at.goto_bottom(block);
        expander.at.ins().brif(taken, exit.target, &args, rest, &[]);
        expander.at.goto_inst(jump);
    }
    let mut outcome = Outcome::of(Pass::Delete, Ok(DELETED.note()));
    if closed > 0 {
        outcome.push(Pass::Indvars, Ok(CLOSED_FORMS.with(closed, 0)));
    }
    outcome
}

fn plan(unit: &Unit, scev: &mut Scev, id: LoopId) -> Result<SmallVec<[Exit; 2]>, Note> {
    let (func, flow) = (&*unit.func, &*unit.flow);
    let mut exits = SmallVec::<[Exit; 2]>::new();
    for (edge, target) in flow.exits(func, id) {
        let values = edge.values(func).expect("the loop has no calls that branch");
        let args = values.into_iter().map(|value| {
            if !flow.defines(func, id, value) {
                return Ok(Argument::Same(value));
            }
            let allowed = unit.options.is_enabled(Pass::Indvars);
            let closed = allowed.then(|| scev.exit_value(edge, value)).flatten();
            closed.map(Argument::Closed).ok_or_else(|| match scev.exact_count(edge) {
                Some(_) => NO_CLOSED_FORM.about(value),
                None => NO_COUNT.about(value),
            })
        });
        exits.push(Exit { edge, target, args: args.collect::<Result<_, _>>()?, condition: None });
    }
    let ends = exits.iter().any(|exit| scev.exact_count(exit.edge).is_some());
    if exits.is_empty() || !legal("delete-finite", ends) {
        return Err(MAY_NOT_END.note());
    }
    let alike =
        exits.iter().all(|exit| (exit.target, &exit.args) == (exits[0].target, &exits[0].args));
    if legal("delete-same-exit", alike) {
        exits.truncate(1);
        return Ok(exits);
    }
    let least = scev.loop_count(id).and_then(|count| count.exact()).ok_or(EXIT_UNKNOWN.note())?.0;
    let last = exits.len() - 1;
    for exit in &mut exits[..last] {
        let count = scev.exact_count(exit.edge).ok_or(EXIT_UNKNOWN.note())?.0;
        let count = scev.exprs.resize(count, Sign::Unsigned, scev.exprs.bits(least));
        exit.condition = Some((count, least));
    }
    Ok(exits)
}
