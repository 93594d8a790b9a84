//! Finds the nodes of a directed graph that lie on a cycle.

/// For each node, whether it reaches itself. This is Tarjan's algorithm for strongly connected
/// components, with a stack of its own because a module may chain a million calls.
pub fn on_cycle(successors: &[Vec<usize>]) -> Vec<bool> {
    const UNSEEN: usize = usize::MAX;
    const DONE: usize = usize::MAX - 1;
    let mut cyclic = vec![false; successors.len()];
    // For a node in `open`, the lowest position there that it is known to reach.
    let mut low = vec![UNSEEN; successors.len()];
    let (mut open, mut path) = (Vec::new(), Vec::new());
    for root in 0..successors.len() {
        let mut next = Some(root).filter(|&root| low[root] == UNSEEN);
        loop {
            if let Some(node) = next.take() {
                low[node] = open.len();
                path.push((node, open.len(), 0));
                open.push(node);
            }
            let Some(&mut (node, position, ref mut edge)) = path.last_mut() else { break };
            match successors[node].get(*edge) {
                // The edge is looked at again when its target is finished.
                Some(&target) if low[target] == UNSEEN => next = Some(target),
                Some(&target) => {
                    cyclic[node] |= target == node;
                    low[node] = low[node].min(low[target]);
                    *edge += 1;
                }
                None => {
                    path.pop();
                    if low[node] == position {
                        let several = open.len() - position > 1;
                        for member in open.drain(position..) {
                            cyclic[member] |= several;
                            low[member] = DONE;
                        }
                    }
                }
            }
        }
    }
    cyclic
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_graph_of_four_nodes_agrees_with_its_closure() {
        for edges in 0..=u16::MAX {
            let row = |from: usize| (0..4).filter(|to| edges >> (4 * from + to) & 1 == 1).collect();
            let successors: Vec<Vec<usize>> = (0..4).map(row).collect();
            let reaches_itself = |node: usize| {
                let mut reached = successors[node].clone();
                for _ in 0..3 {
                    reached.extend(reached.clone().iter().flat_map(|&via| &successors[via]));
                    reached.sort_unstable();
                    reached.dedup();
                }
                reached.contains(&node)
            };
            assert_eq!(
                super::on_cycle(&successors),
                [0, 1, 2, 3].map(reaches_itself),
                "{edges:#x}"
            );
        }
    }
}
