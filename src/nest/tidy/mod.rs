//! Rewrites of a kernel that keep the order of iterations.

mod calls;
mod cells;
mod extrema;
mod flatten;
mod forward;
mod narrow;
mod prune;
mod records;
mod reductions;
mod reroll;
mod scalarize;
mod split;
mod totals;

pub use flatten::{CONDITIONAL_LOAD, drop_joins, flatten};
pub use forward::{Through, forward, forward_variables};
pub use prune::prune;
pub use records::merge_records;
pub use reductions::find_reductions;

use super::depend::Scope;
use super::form::kernel::Kernel;
use super::form::lanes::rearranges_lanes;
use super::form::nodes::Nodes;
use super::form::rewrite::Rewrite;
use super::form::tree::{Stmt, edit_loops, size};
use crate::analysis::poly::Poly;
use crate::options::Options;
use crate::pass::Pass;
use cells::Cells;

/// An inner loop unrolls fully if it has at most this many iterations and makes no more statements.
const SHORT_COUNT: i64 = 5;
const SHORT_STATEMENTS: usize = 96;

/// Removes the copies between variables that lifting leaves. The root stays, even if it is empty.
pub fn clean(nodes: &mut Nodes, mut kernel: Kernel) -> Kernel {
    let root = kernel.root().with_body(Vec::new());
    forward_variables(nodes, &mut kernel.body);
    prune(nodes, &mut kernel.body, &[]);
    if !kernel.body.iter().any(Stmt::has_loop) {
        kernel.body.insert(0, Stmt::Loop(root));
    }
    kernel
}

/// The forms of a kernel that schedules are found in: as it is, and if it is vectorized already and
/// can be re-rolled, as scalar loops.
pub fn tidy(nodes: &mut Nodes, scope: &Scope, options: &Options, kernel: &Kernel) -> Vec<Kernel> {
    let mut forms = vec![normal_form(nodes, scope, options, kernel.clone())];
    if [Pass::Reroll, Pass::Vectorize].into_iter().all(|pass| options.is_enabled(pass))
        && rearranges_lanes(nodes, &kernel.body)
        && let Some(mut body) = scalarize::scalarize(nodes, &kernel.body)
    {
        prune(nodes, &mut body, &[]);
        let scalar = normal_form(nodes, scope, options, Kernel { body, ..kernel.clone() });
        if scalar.savings.rerolled.len() > forms[0].savings.rerolled.len() {
            forms.push(scalar);
        }
    }
    forms
}

fn normal_form(nodes: &mut Nodes, scope: &Scope, options: &Options, mut kernel: Kernel) -> Kernel {
    if options.is_enabled(Pass::Unroll) {
        kernel.savings.short_loops = unroll_short_loops(nodes, &mut kernel.body);
    }
    if kernel.savings.short_loops > 0 {
        kernel = share_accesses(nodes, scope, options, kernel, Through::Memory);
    }
    if options.is_enabled(Pass::GuardMemory) {
        kernel = cells::promote(nodes, scope, kernel, Cells::StoredOnly);
    }
    if options.is_enabled(Pass::IfConvert) {
        kernel = extrema::flatten_extrema(nodes, scope, kernel);
    }
    narrow::narrow_variables(nodes, &mut kernel.body);
    kernel = simplify(nodes, kernel);
    if !options.is_enabled(Pass::Reroll) {
        return kernel;
    }
    if totals::merge_sums(nodes, &mut kernel.body) {
        kernel = simplify(nodes, kernel);
    }
    reroll::reroll(nodes, scope, kernel)
}

/// Takes what accesses it can out of the innermost loops, once it is settled which those are.
pub fn promote(nodes: &mut Nodes, scope: &Scope, options: &Options, kernel: Kernel) -> Kernel {
    let mut kernel = share_accesses(nodes, scope, options, kernel, Through::Memory);
    if options.is_enabled(Pass::GuardMemory) {
        kernel = cells::promote(nodes, scope, kernel, Cells::All);
        kernel = split::split_at_crossings(nodes, scope, kernel);
    }
    kernel = simplify(nodes, kernel);
    if options.is_enabled(Pass::Licm) {
        calls::hoist_calls(nodes, &mut kernel);
    }
    kernel
}

/// [`forward`] over a whole kernel, as far as the options allow.
pub fn share_accesses(
    nodes: &mut Nodes,
    scope: &Scope,
    options: &Options,
    mut kernel: Kernel,
    through: Through,
) -> Kernel {
    match options.is_enabled(Pass::GuardMemory) {
        true => kernel.assumptions.add(forward(nodes, scope, &mut kernel.body, through)),
        false => forward_variables(nodes, &mut kernel.body),
    }
    kernel
}

fn simplify(nodes: &mut Nodes, mut kernel: Kernel) -> Kernel {
    if !nodes.vars.is_empty() {
        forward_variables(nodes, &mut kernel.body);
        prune(nodes, &mut kernel.body, &[]);
        find_reductions(nodes, &mut kernel.body, &[]);
        reductions::sum_known_amounts(nodes, &mut kernel.body);
    }
    prune(nodes, &mut kernel.body, &[]);
    kernel
}

/// Unrolls the short loops inside the root, such as a stencil's window. Returns how many.
fn unroll_short_loops(nodes: &mut Nodes, body: &mut [Stmt]) -> u64 {
    let mut unrolled = 0;
    for inside in body.iter_mut().flat_map(Stmt::bodies_mut) {
        edit_loops(inside, &mut |lp, out| match lp.count.as_constant() {
            Some(count)
                if count <= SHORT_COUNT
                    && lp.is_innermost()
                    && count as usize * size(&lp.body) <= SHORT_STATEMENTS =>
            {
                unrolled += 1;
                for iteration in 0..count {
                    let mut rewrite =
                        Rewrite::counter(nodes, lp.counter, Poly::constant(iteration));
                    out.extend(rewrite.copy_all(nodes, &lp.body));
                }
            }
            _ => out.push(Stmt::Loop(lp)),
        });
    }
    unrolled
}
