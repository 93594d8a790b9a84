//! Merges the stores to neighbouring fields of a record into one wider store.
//!
//! ```text
//! out[step * i] = r; out[step * i + 1] = g; ...   =>   u32 at out[step * i] = r | g << 8 | ...
//! ```
//!
//! With a stride that is known only at run time, a vector loop stores one lane at a time. It then
//! makes one store for each record and not for each field, and records may even overlap.

use crate::mutants::legal;
use crate::nest::form::kernel::Kernel;
use crate::nest::form::nodes::{NodeId, Nodes};
use crate::nest::form::tree::{Access, Loop, Stmt, any, edit_loops};
use cranelift_codegen::ir::{Opcode, Type};

/// The widest record. Lanes of more bytes cost more to fill than their stores save.
const MAX_BYTES: i64 = 4;

/// `kernel` with its records merged, if it has any. The target must be little-endian.
pub fn merge_records(nodes: &mut Nodes, kernel: &Kernel) -> Option<Kernel> {
    let has_record = |lp: &Loop| (0..lp.body.len()).any(|at| fields(lp, at).is_some());
    any(&kernel.body, |stmt| stmt.as_loop().is_some_and(has_record)).then_some(())?;
    let mut kernel = kernel.clone();
    edit_loops(&mut kernel.body, &mut |lp, out| {
        let (mut body, mut at) = (Vec::new(), 0);
        while at < lp.body.len() {
            let fields = fields(&lp, at);
            body.push(
                fields.as_ref().map_or_else(|| lp.body[at].clone(), |all| merged(nodes, all)),
            );
            at += fields.map_or(1, |all| all.len());
        }
        out.push(Stmt::Loop(lp.with_body(body)));
    });
    Some(kernel)
}

/// The stores from statement `at` on that fill a record, lowest first.
fn fields(lp: &Loop, at: usize) -> Option<Vec<(NodeId, &Access)>> {
    let Stmt::Store(_, first) = &lp.body[at] else { return None };
    let is_strided = first.base.is_none() && first.stride(lp.counter).as_constant().is_none();
    (is_strided && first.ty.is_int() && lp.is_innermost()).then_some(())?;
    let size = first.bytes();
    let mut counts = [4, 2].into_iter().filter(|&count| count as i64 * size <= MAX_BYTES);
    counts.find_map(|count| {
        let stores = lp.body.get(at..at + count)?.iter().map(|stmt| match stmt {
            Stmt::Store(value, access) if access.ty == first.ty && access.flags == first.flags => {
                let is_safe = legal("record-cannot-fault", !access.may_fault());
                (is_safe && access.confine == first.confine && access.slot == first.slot)
                    .then_some((first.distance(access)?, *value, access))
            }
            _ => None,
        });
        let mut stores: Vec<_> = stores.collect::<Option<_>>()?;
        stores.sort_by_key(|store| store.0);
        let adjacent = stores.windows(2).all(|pair| pair[1].0.wrapping_sub(pair[0].0) == size);
        legal("record-adjacent", adjacent)
            .then(|| stores.into_iter().map(|store| (store.1, store.2)).collect())
    })
}

fn merged(nodes: &mut Nodes, fields: &[(NodeId, &Access)]) -> Stmt {
    let lowest = fields[0].1;
    let bits = lowest.ty.bits() as usize;
    let ty = Type::int((bits * fields.len()) as u16).expect("a record has the size of an integer");
    let mut record = nodes.unary(Opcode::Uextend, ty, fields[0].0);
    for (index, &(value, _)) in fields.iter().enumerate().skip(1) {
        let (wide, by) =
            (nodes.unary(Opcode::Uextend, ty, value), nodes.int(ty, (index * bits) as i64));
        let placed = nodes.binary(Opcode::Ishl, wide, by);
        record = nodes.binary(Opcode::Bor, record, placed);
    }
    let in_extent = fields.iter().all(|field| field.1.in_extent);
    Stmt::Store(record, Access { ty, in_extent, ..lowest.clone() })
}
