//! Plans a reduction: which values each step combines, and on which node. It does no I/O.

use std::collections::BTreeMap;

/// An input, or the result of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Input(usize),
    Step(usize),
}

/// A step comes after those whose results it takes, and the last one gives the output.
#[derive(Debug)]
pub struct Step {
    pub inputs: Vec<Value>,
    pub node: usize,
}

/// Where an input is, and its size.
#[derive(Clone, Copy)]
pub struct Leaf {
    pub node: usize,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
struct Item {
    value: Value,
    node: usize,
    /// For a result, this is the sum of its inputs, which is the best guess there is.
    bytes: u64,
}

struct Planner {
    steps: Vec<Step>,
    fan_in: usize,
    received_bytes: BTreeMap<usize, u64>,
}

/// Neighbours on one node are combined there first. Only if `commutative` are inputs reordered to make neighbours.
pub fn plan(leaves: &[Leaf], fan_in: usize, commutative: bool) -> Vec<Step> {
    let item = |(index, leaf): (usize, &Leaf)| Item { value: Value::Input(index), node: leaf.node, bytes: leaf.bytes };
    let mut items: Vec<_> = leaves.iter().enumerate().map(item).collect();
    if commutative {
        items.sort_by_key(|item| item.node);
    }
    let mut planner = Planner { steps: Vec::new(), fan_in, received_bytes: BTreeMap::new() };
    let by_node = items.chunk_by(|a, b| a.node == b.node).flat_map(|run| planner.reduce(run.to_vec())).collect();
    let root = planner.reduce(by_node);
    // One input alone still goes through the combiner, which may sort or convert it.
    if planner.steps.is_empty() && !root.is_empty() {
        planner.combine(&root);
    }
    planner.steps
}

impl Planner {
    /// Combines the items until at most one is left.
    fn reduce(&mut self, mut items: Vec<Item>) -> Vec<Item> {
        while items.len() > 1 {
            let groups = items.chunks(self.fan_in);
            items = groups.map(|group| if let [only] = group { *only } else { self.combine(group) }).collect();
        }
        items
    }

    /// Adds a step on the holder that will have received least in all, which both follows the bytes and spreads the
    /// load.
    fn combine(&mut self, group: &[Item]) -> Item {
        let bytes = group.iter().fold(0u64, |sum, item| sum.saturating_add(item.bytes));
        let mut held = BTreeMap::<usize, u64>::new();
        for item in group {
            let sum = held.entry(item.node).or_default();
            *sum = sum.saturating_add(item.bytes);
        }
        let so_far = |node| self.received_bytes.get(&node).copied().unwrap_or(0);
        let costs = held.into_iter().map(|(node, held)| (so_far(node).saturating_add(bytes - held), node));
        let (received, node) = costs.min().unwrap_or_default();
        self.received_bytes.insert(node, received);
        self.steps.push(Step { inputs: group.iter().map(|item| item.value).collect(), node });
        Item { value: Value::Step(self.steps.len() - 1), node, bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(steps: &[Step], value: Value) -> Vec<usize> {
        match value {
            Value::Input(index) => vec![index],
            Value::Step(index) => steps[index].inputs.iter().flat_map(|&input| order(steps, input)).collect(),
        }
    }

    fn dealt(count: usize, nodes: usize) -> Vec<Leaf> {
        (0..count).map(|index| Leaf { node: index * index / 3 % nodes, bytes: 10 }).collect()
    }

    #[test]
    fn every_input_is_used_once_and_in_order() {
        for (count, fan_in) in [(1, 2), (2, 4), (5, 4), (17, 2), (64, 3), (100_000, 4)] {
            for commutative in [false, true] {
                let steps = plan(&dealt(count, 7), fan_in, commutative);
                assert!(steps.iter().all(|step| step.inputs.len() <= fan_in));
                let mut used = order(&steps, Value::Step(steps.len() - 1));
                if commutative {
                    used.sort_unstable();
                }
                assert!(used.into_iter().eq(0..count));
            }
        }
    }

    #[test]
    fn a_commutative_reduction_reads_inputs_where_they_are() {
        let leaves = dealt(200, 7);
        for step in plan(&leaves, 4, true) {
            assert!(
                step.inputs.iter().all(|input| !matches!(*input, Value::Input(at) if leaves[at].node != step.node))
            );
        }
    }

    #[test]
    fn a_step_goes_to_its_largest_input() {
        let leaves = [Leaf { node: 0, bytes: 1 }, Leaf { node: 1, bytes: 100 }, Leaf { node: 2, bytes: 1 }];
        assert_eq!(plan(&leaves, 4, false)[0].node, 1);
    }
}
