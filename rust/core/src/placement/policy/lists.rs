//! Doubly linked lists of keys, linked by index.

use std::hint::black_box;

use super::{Key, PlacementError};
use crate::placement::memory::collected;

#[derive(Clone, Copy)]
struct Links {
    previous: u32,
    next: u32,
}

/// Several lists over one set of keys; a key is in at most one.
pub(crate) struct Lists {
    /// A node per key, then a head per list. Each list is a ring through its head, and a key in no
    /// list is a ring of its own, so that linking and unlinking never branch.
    nodes: Vec<Links>,
    keys: u32,
}

impl Lists {
    pub fn new(keys: usize, lists: usize) -> Result<Self, PlacementError> {
        let nodes = (0..(keys + lists) as u32).map(|node| Links { previous: node, next: node });
        Ok(Self { nodes: collected(nodes)?, keys: keys as u32 })
    }

    #[inline]
    pub fn front(&self, list: usize) -> Option<Key> {
        self.after(self.keys + list as u32)
    }

    #[inline]
    pub fn back(&self, list: usize) -> Option<Key> {
        Some(self.nodes[self.keys as usize + list].previous).filter(|&node| node < self.keys)
    }

    #[inline]
    pub fn after(&self, key: Key) -> Option<Key> {
        Some(self.nodes[key as usize].next).filter(|&node| node < self.keys)
    }

    /// Takes each of `keys` out of its list, if it is in one.
    #[inline]
    pub fn remove(&mut self, keys: &[Key]) {
        let nodes = self.nodes.as_mut_slice();
        if keys.len() > 1 {
            // Each unlinking waits for the one before. Reading ahead overlaps their cache misses.
            black_box(keys.iter().fold(0, |any, &key| any | nodes[key as usize].next));
        }
        for &key in keys {
            let alone = Links { previous: key, next: key };
            let Links { previous, next } = std::mem::replace(&mut nodes[key as usize], alone);
            nodes[previous as usize].next = next;
            nodes[next as usize].previous = previous;
        }
    }

    /// Puts `keys`, which are in no list, into `list`: ahead of `before`, or at the back.
    #[inline]
    pub fn insert(&mut self, list: usize, keys: &[Key], before: Option<Key>) {
        let next = before.unwrap_or(self.keys + list as u32);
        let nodes = self.nodes.as_mut_slice();
        let mut previous = nodes[next as usize].previous;
        for &key in keys {
            nodes[previous as usize].next = key;
            nodes[key as usize].previous = previous;
            previous = key;
        }
        nodes[previous as usize].next = next;
        nodes[next as usize].previous = previous;
    }
}
