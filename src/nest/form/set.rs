//! Sets of nodes. A nest has a few hundred, so a set is a few words.

use super::nodes::NodeId;
use smallvec::SmallVec;

#[derive(Default)]
pub struct NodeSet(SmallVec<[u64; 8]>);

fn place(id: NodeId) -> (usize, u64) {
    (id.as_u32() as usize / 64, 1 << (id.as_u32() % 64))
}

impl NodeSet {
    /// Returns whether the node is new.
    pub fn insert(&mut self, id: NodeId) -> bool {
        let (word, bit) = place(id);
        if word >= self.0.len() {
            self.0.resize(word + 1, 0);
        }
        let new = self.0[word] & bit == 0;
        self.0[word] |= bit;
        new
    }

    pub fn contains(&self, id: NodeId) -> bool {
        let (word, bit) = place(id);
        self.0.get(word).is_some_and(|word| word & bit != 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = NodeId> {
        self.0.iter().zip(0..).flat_map(|(&word, at)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests
                .take_while(|&rest| rest != 0)
                .map(move |rest| NodeId::from_u32(64 * at + rest.trailing_zeros()))
        })
    }
}
