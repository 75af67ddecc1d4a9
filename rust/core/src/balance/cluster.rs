//! The GPUs and nodes that one layer is spread over.

use std::ops::Range;

use super::error::BalanceError;

/// The most slots that a layer may have.
pub const MAX_SLOTS: usize = 1 << 14;

/// Checked sizes. Without the rule that keeps a group on one node, there is one node and one group.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cluster {
    pub experts: usize,
    pub slots: usize,
    pub gpus: usize,
    pub nodes: usize,
    pub groups: usize,
    pub slots_per_gpu: usize,
}

impl Cluster {
    pub fn new(
        experts: usize,
        slots: usize,
        gpus: usize,
        nodes: usize,
        groups: usize,
        may_split_groups: bool,
    ) -> Result<Self, BalanceError> {
        let sizes = [("gpus", gpus), ("slots", slots), ("nodes", nodes), ("groups", groups)];
        for (name, value) in sizes {
            if !(1..=MAX_SLOTS).contains(&value) {
                return Err(BalanceError::Range { name, max: MAX_SLOTS, value });
            }
        }
        if slots < experts {
            return Err(BalanceError::TooFewSlots { slots, experts });
        }
        if !slots.is_multiple_of(gpus) {
            return Err(BalanceError::UnevenSlots { slots, gpus });
        }
        if !gpus.is_multiple_of(nodes) {
            return Err(BalanceError::UnevenNodes { nodes, gpus });
        }
        if !experts.is_multiple_of(groups) {
            return Err(BalanceError::UnevenGroups { groups, experts });
        }
        let keeps_groups = nodes > 1 && groups.is_multiple_of(nodes) && !may_split_groups;
        let (nodes, groups) = if keeps_groups { (nodes, groups) } else { (1, 1) };
        Ok(Self { experts, slots, gpus, nodes, groups, slots_per_gpu: slots / gpus })
    }

    pub fn gpus_per_node(&self) -> usize {
        self.gpus / self.nodes
    }

    pub fn group_size(&self) -> usize {
        self.experts / self.groups
    }

    /// Whether one GPU has room for all the experts of its node.
    pub fn is_roomy(&self) -> bool {
        self.slots_per_gpu >= self.experts / self.nodes
    }

    pub fn slots_of_gpu(&self, gpu: usize) -> Range<usize> {
        nth_range(gpu, self.slots_per_gpu)
    }

    pub fn slots_of_node(&self, node: usize) -> Range<usize> {
        nth_range(node, self.slots / self.nodes)
    }

    /// The experts of `node`, in order. `homes` has the node of each group.
    pub fn experts_of_node(&self, homes: &[usize], node: usize) -> Vec<usize> {
        let mut experts = Vec::with_capacity(self.experts / self.nodes);
        for group in (0..self.groups).filter(|&group| homes[group] == node) {
            experts.extend(nth_range(group, self.group_size()));
        }
        experts
    }
}

fn nth_range(index: usize, len: usize) -> Range<usize> {
    index * len..(index + 1) * len
}
