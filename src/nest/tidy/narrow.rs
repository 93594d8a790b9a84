//! Narrows the variables that are wider than their loops need, so that they show as reductions.

use crate::ir::fold::{is_word, mask};
use crate::mutants::legal;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::rewrite::Rewrite;
use crate::nest::form::set::NodeSet;
use crate::nest::form::tree::{Stmt, Var, assigned, edit_loops};
use cranelift_codegen::ir::types::{I8, I16};
use cranelift_codegen::ir::{Opcode, Type};

/// Gives a narrow type to each variable whose loop looks only at its low bits, and sets it to
/// values that those bits hold. WebAssembly carries a C `short` in 32 bits.
pub fn narrow_variables(nodes: &mut Nodes, body: &mut Vec<Stmt>) {
    edit_loops(body, &mut |mut lp, out| {
        let mut after = Vec::new();
        for var in assigned(&lp.body).into_iter().filter(|_| lp.nonempty) {
            let Some((ty, extension)) = narrow_type(nodes, &lp.body, var) else { continue };
            let (narrow, wide, mut rewrite) =
                (nodes.vars.push(ty), nodes.vars[var], Rewrite::default());
            let start = nodes.get(var, out);
            out.push(Stmt::Set(narrow, nodes.resize(start, ty)));
            for stmt in &mut lp.body {
                match *stmt {
                    Stmt::Get(def, read) if read == var => {
                        let low = nodes.def(ty);
                        rewrite.nodes.insert(def, nodes.unary(extension, wide, low));
                        *stmt = Stmt::Get(low, narrow);
                    }
                    Stmt::Set(written, value) if written == var => {
                        let value = rewrite.node(nodes, value);
                        *stmt = Stmt::Set(narrow, nodes.resize(value, ty));
                    }
                    _ => rewrite.shallow(nodes, stmt),
                }
            }
            let last = nodes.get(narrow, &mut after);
            after.push(Stmt::Set(var, nodes.unary(extension, wide, last)));
        }
        out.push(Stmt::Loop(lp));
        out.append(&mut after);
    });
}

fn narrow_type(nodes: &Nodes, body: &[Stmt], var: Var) -> Option<(Type, Opcode)> {
    let mut uses = body.iter().filter(|stmt| stmt.var() == Some(var));
    let (&Stmt::Get(def, _), &Stmt::Set(_, value), None) =
        (uses.next()?, uses.next()?, uses.next())
    else {
        return None;
    };
    let wide = nodes.vars[var];
    let fits = |&(ty, extension): &(Type, Opcode)| {
        is_word(wide)
            && ty.bits() < wide.bits()
            && nodes.fits(value, ty.bits(), extension == Opcode::Sextend)
    };
    let (ty, extension) = [I8, I16]
        .into_iter()
        .flat_map(|ty| [(ty, Opcode::Sextend), (ty, Opcode::Uextend)])
        .find(fits)?;
    let mut used = NodeSet::default();
    for stmt in body {
        (stmt.bodies().next().is_none() && !stmt.uses().contains(&def)).then_some(())?;
        stmt.uses().into_iter().for_each(|node| nodes.reach(node, &mut used));
    }
    let sees_low_bits = |user: NodeId| match nodes.plain(user) {
        Some((Opcode::Ireduce, _)) => nodes[user].ty.bits() <= ty.bits(),
        Some((Opcode::Band, &[_, low])) => {
            nodes.constant(low).is_some_and(|low| low as u64 <= mask(ty.bits()))
        }
        _ => false,
    };
    let mut users = used.iter().filter(|&node| nodes.operands(node).contains(&def));
    legal("narrow-variable-low-bits", users.all(sees_low_bits)).then_some((ty, extension))
}
