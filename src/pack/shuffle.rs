//! Brings lanes together from the vectors that hold them.
//!
//! Halves are joined by interleaving whole vectors wherever that works. Those steps serve several
//! results at once, so four rows become four columns in eight shuffles.

use super::graph::{Graph, Id};
use smallvec::SmallVec;

/// A vector, and a byte in it.
pub type Place = (Id, u8);
pub type Places = SmallVec<[Place; 4]>;

/// A place where the elements of `size` bytes at `places` lie in a row. Their number is a power
/// of two, and the place is a multiple of their total size.
pub fn join(graph: &mut Graph, places: &[Place], size: u8) -> Place {
    let (first, total) = (places[0], size * places.len() as u8);
    let in_row = places.iter().zip(0..).all(|(&place, n)| place == (first.0, first.1 + n * size));
    if in_row && first.1.is_multiple_of(total) {
        return first;
    }
    let other = places.iter().map(|place| place.0).find(|&vector| vector != first.0);
    let second = other.unwrap_or(first.0);
    if places.iter().all(|place| place.0 == first.0 || place.0 == second) {
        let bytes = pattern(places, size);
        if other.is_none() || total == 16 && is_one_instruction(bytes) {
            return (graph.shuffle(first.0, second, bytes), 0);
        }
    }
    let (half, size_of_half) = (places.len() / 2, total / 2);
    let (a, b) = (join(graph, &places[..half], size), join(graph, &places[half..], size));
    if a.1 == b.1 {
        return (graph.shuffle(a.0, b.0, interleaving(size_of_half, a.1 & 8)), a.1 % 8 * 2);
    }
    (graph.shuffle(a.0, b.0, pattern(&[a, b], size_of_half)), 0)
}

/// A vector that starts with the elements at `places`.
pub fn join_low(graph: &mut Graph, places: &[Place], size: u8) -> Id {
    match join(graph, places, size) {
        (vector, 0) => vector,
        place => graph.shuffle(place.0, place.0, pattern(&[place], size * places.len() as u8)),
    }
}

/// The shuffle that repeats the elements at `places`, which are in two vectors at most.
fn pattern(places: &[Place], size: u8) -> [u8; 16] {
    std::array::from_fn(|at| {
        let (vector, start) = places[at / usize::from(size) % places.len()];
        start + at as u8 % size + if vector == places[0].0 { 0 } else { 16 }
    })
}

/// The shuffle that alternates elements of two vectors, from byte `from` of each.
fn interleaving(size: u8, from: u8) -> [u8; 16] {
    std::array::from_fn(|at| {
        let at = at as u8;
        from + at / (2 * size) * size + at % size + at / size % 2 * 16
    })
}

/// Whether x86 has one instruction for it: a permutation, `shufps`, a blend, an unpack or `palignr`.
pub fn is_one_instruction(bytes: [u8; 16]) -> bool {
    let moves = |size: usize| {
        let is_whole = |part: &[u8]| {
            (0..size).all(|at| usize::from(part[at]) == usize::from(part[0]) / size * size + at)
        };
        bytes.chunks(size).all(is_whole)
    };
    let from_first = |at: usize| bytes[at] < 16;
    (0..16).all(from_first)
        || moves(4) && from_first(0) == from_first(4) && from_first(8) == from_first(12)
        || moves(2) && (0..16).all(|at| usize::from(bytes[at] % 16) == at)
        || [1, 2, 4].into_iter().any(|size| bytes == interleaving(size, bytes[0] & 8))
        || bytes.windows(2).all(|pair| pair[1] == pair[0].wrapping_add(1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pack::graph::Op;
    use cranelift_codegen::ir::types::I8X16;

    fn evaluate(graph: &Graph, id: Id) -> [u8; 16] {
        match graph[id].op {
            Op::Const(bits) => bits.to_le_bytes(),
            Op::Shuffle(bytes) => {
                let sources = [0, 1].map(|index| evaluate(graph, graph[id].args[index])).concat();
                bytes.map(|at| sources[usize::from(at)])
            }
            _ => unreachable!("only shuffles are made"),
        }
    }

    /// Four vectors that hold the numbers from 0 to 63.
    fn rows(graph: &mut Graph) -> [Id; 4] {
        [0, 16, 32, 48].map(|first: u8| {
            let bytes = std::array::from_fn(|at| first + at as u8);
            graph.node(Op::Const(u128::from_le_bytes(bytes)), I8X16, &[])
        })
    }

    #[test]
    fn any_elements_end_up_in_a_row() {
        let (mut graph, mut state) = (Graph::default(), 1u32);
        let rows = rows(&mut graph);
        let mut below = |limit: u8| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as u8 % limit
        };
        for _ in 0..4000 {
            let size = 1 << below(4);
            let (count, used) = (1 << below(5 - u8::ilog2(size) as u8), 1 + below(4));
            let starts: Vec<u8> = (0..count).map(|_| below(used) * 16 + below(17 - size)).collect();
            let places: Places =
                starts.iter().map(|at| (rows[usize::from(at / 16)], at % 16)).collect();
            let joined = join_low(&mut graph, &places, size);
            let wanted: Vec<u8> = starts.iter().flat_map(|&start| start..start + size).collect();
            assert_eq!(evaluate(&graph, joined)[..wanted.len()], wanted);
        }
    }

    #[test]
    fn a_transposition_takes_eight_shuffles() {
        let mut graph = Graph::default();
        let rows = rows(&mut graph);
        let columns = [0, 4, 8, 12].map(|at| join_low(&mut graph, &rows.map(|row| (row, at)), 4));
        assert_eq!(graph.needed(columns).len(), rows.len() + 8);
    }
}
