//! Dominators of a graph whose nodes are numbered in reverse postorder.

/// A dominator tree that answers queries in constant time.
#[derive(Default)]
pub struct Dominators {
    parent: Vec<u32>,
    depth: Vec<u32>,
    /// An ancestor chosen so that any climb takes logarithmically many steps.
    skip: Vec<u32>,
    /// Each node's subtree is `first..first + size` in preorder.
    first: Vec<u32>,
    size: Vec<u32>,
}

impl Dominators {
    /// Cooper, Harvey and Kennedy's iteration. One sweep is exact unless a cycle is irreducible.
    pub fn compute<P: Iterator<Item = u32>>(&mut self, nodes: usize, preds: impl Fn(u32) -> P) {
        for table in [&mut self.parent, &mut self.depth, &mut self.skip] {
            table.clear();
            table.resize(nodes, 0);
        }
        for node in 1..nodes as u32 {
            let forward = preds(node).filter(|&pred| pred < node);
            let parent = forward.reduce(|a, b| self.common(a, b));
            self.attach(node, parent.expect("a reachable node has an earlier predecessor"));
        }
        self.number();
        let settled = |tree: &Self, node: u32| {
            preds(node).all(|pred| tree.dominates(tree.parent[node as usize], pred))
        };
        while !(1..nodes as u32).all(|node| settled(self, node)) {
            // Later nodes keep stale skip links during a sweep, so it climbs by parents alone.
            for node in 1..nodes as u32 {
                let parent = preds(node).fold(self.parent[node as usize], |a, b| self.climb(a, b));
                self.parent[node as usize] = parent;
            }
            self.number();
        }
    }

    fn attach(&mut self, node: u32, parent: u32) {
        let (node, up) = (node as usize, parent as usize);
        let once = self.skip[up] as usize;
        let twice = self.skip[once];
        let even =
            self.depth[up] - self.depth[once] == self.depth[once] - self.depth[twice as usize];
        self.parent[node] = parent;
        self.depth[node] = self.depth[up] + 1;
        self.skip[node] = if even { twice } else { parent };
    }

    fn common(&self, mut a: u32, mut b: u32) -> u32 {
        while a != b {
            if self.depth[a as usize] < self.depth[b as usize] {
                std::mem::swap(&mut a, &mut b);
            }
            let (far_a, far_b) = (self.skip[a as usize], self.skip[b as usize]);
            if self.depth[a as usize] > self.depth[b as usize] {
                let fits = self.depth[far_a as usize] >= self.depth[b as usize];
                a = if fits { far_a } else { self.parent[a as usize] };
            } else if far_a != far_b {
                (a, b) = (far_a, far_b);
            } else {
                (a, b) = (self.parent[a as usize], self.parent[b as usize]);
            }
        }
        a
    }

    fn climb(&self, mut a: u32, mut b: u32) -> u32 {
        while a != b {
            let later = if a > b { &mut a } else { &mut b };
            *later = self.parent[*later as usize];
        }
        a
    }

    fn number(&mut self) {
        let nodes = self.parent.len();
        self.size.clear();
        self.size.resize(nodes, 1);
        for node in (1..nodes).rev() {
            self.size[self.parent[node] as usize] += self.size[node];
        }
        self.first.clear();
        self.first.resize(nodes, 0);
        // `depth` is spent, and becomes the next free preorder number under each node.
        (self.first[0], self.depth[0]) = (0, 1);
        for node in 1..nodes {
            let parent = self.parent[node] as usize;
            self.first[node] = self.depth[parent];
            self.depth[parent] += self.size[node];
            self.depth[node] = self.first[node] + 1;
        }
    }

    pub fn parent(&self, node: u32) -> Option<u32> {
        (node != 0).then(|| self.parent[node as usize])
    }

    pub fn dominates(&self, a: u32, b: u32) -> bool {
        self.first[b as usize].wrapping_sub(self.first[a as usize]) < self.size[a as usize]
    }

    /// The node's place in a preorder walk of the tree.
    pub fn preorder(&self, node: u32) -> u32 {
        self.first[node as usize]
    }
}
