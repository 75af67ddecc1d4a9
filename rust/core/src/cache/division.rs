//! Dividing memory into slots, for layers whose experts differ in size.
//!
//! Layers of one size form a group that shares slots of that size. Groups of nearly one size are
//! merged, as one large pool misses less than several small ones.

use std::collections::BTreeMap;

/// The share of memory that merging may waste.
const ALLOWANCE: f64 = 0.01;

/// Layers that share slots.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group {
    /// Of a slot.
    pub width: usize,
    pub slots: usize,
    /// Over all of its layers: how many there are, and their size.
    experts: usize,
    expert_bytes: usize,
}

/// Groups, narrowest first. There is at least one, and each has a slot.
#[derive(Debug)]
pub(super) struct Division(pub Vec<Group>);

impl Division {
    /// Slots of one `width`.
    pub fn even(width: usize, slots: usize) -> Option<Self> {
        (slots > 0).then(|| Self(vec![Group { width, slots, experts: 1, expert_bytes: width }]))
    }

    /// Divides `bytes` so that each group holds about the same share of its experts. `layers` has
    /// each one's least width of a slot, and the size of one of its `experts`. There is no division
    /// if the widest slot does not fit.
    pub fn new(layers: &[(usize, usize)], experts: usize, bytes: usize) -> Option<Self> {
        let mut by_width = BTreeMap::new();
        for &(width, size) in layers.iter().filter(|&&(width, _)| width > 0) {
            let group = by_width.entry(width).or_insert(Group {
                width,
                slots: 1,
                experts: 0,
                expert_bytes: 0,
            });
            group.experts += experts;
            group.expert_bytes += experts * size;
        }
        let mut division = Self(by_width.into_values().collect());
        (division.0.last()?.width <= bytes).then(|| {
            division.merge(bytes);
            division.fill(bytes);
            division
        })
    }

    /// The group of the layers that need this `width`.
    pub fn group_for(&self, width: usize) -> usize {
        self.0.partition_point(|group| group.width < width).min(self.0.len() - 1)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|group| group.width * group.slots).sum()
    }

    /// The size of the experts in the slots, when each group's come evenly from its layers.
    pub fn held_bytes(&self) -> f64 {
        let held =
            |group: &Group| group.expert_bytes as f64 * group.slots as f64 / group.experts as f64;
        self.0.iter().map(held).sum()
    }

    /// What a slot for every expert would take.
    fn whole_bytes(&self) -> usize {
        self.0.iter().map(|group| group.width * group.experts).sum()
    }

    /// Merges neighbours, least wasteful first: within the allowance, and until each has a slot.
    fn merge(&mut self, bytes: usize) {
        let whole = self.whole_bytes();
        // With room for every expert, sharing gains nothing.
        let allowed =
            if bytes >= whole { whole } else { whole + (whole as f64 * ALLOWANCE) as usize };
        let waste = |pair: &[Group]| (pair[1].width - pair[0].width) * pair[0].experts;
        while let Some((at, waste)) =
            self.0.windows(2).map(waste).enumerate().min_by_key(|&(_, waste)| waste)
            && (self.whole_bytes() + waste <= allowed || self.bytes() > bytes)
        {
            let narrower = self.0.remove(at);
            self.0[at].experts += narrower.experts;
            self.0[at].expert_bytes += narrower.expert_bytes;
        }
    }

    /// Adds a slot at a time, to the group that holds the least share of its experts.
    fn fill(&mut self, bytes: usize) {
        let mut left = bytes - self.bytes();
        while let Some(poorest) = (self.0.iter_mut())
            .filter(|group| group.slots < group.experts && group.width <= left)
            .min_by(|a, b| (a.slots * b.experts).cmp(&(b.slots * a.experts)))
        {
            poorest.slots += 1;
            left -= poorest.width;
        }
    }
}
