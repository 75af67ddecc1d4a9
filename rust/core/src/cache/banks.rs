//! Slots in several buffers, for an engine that limits the size of one.

use std::ops::Range;

use super::division::Division;
use super::{Buffer, CacheError};

/// Where one part of a layer's experts is, in every slot that the layer uses.
#[derive(Clone, Copy, Debug)]
pub struct PartPlace {
    /// The part's index in the checkpoint's layout of the layer.
    pub part: usize,
    /// The part's address in slot 0.
    pub address: usize,
    /// The distance between consecutive slots, in bytes.
    pub stride: usize,
    /// The part's size.
    pub bytes: usize,
}

impl PartPlace {
    /// Its addresses in a `slot`.
    #[inline]
    pub fn in_slot(&self, slot: usize) -> Range<usize> {
        let start = self.address + slot * self.stride;
        start..start + self.bytes
    }
}

/// Those of a layer's slots that are in one buffer.
#[derive(Clone, Debug)]
pub struct Bank {
    /// Their numbers.
    pub slots: Range<usize>,
    /// Where the parts are, with the bank's first slot as slot 0.
    pub places: Vec<PartPlace>,
}

/// How many bytes of slots surely fit in `buffers`, if none is wider than `width`. The end of each
/// but the last may be left unused.
pub(super) fn usable_bytes(buffers: &[Buffer], width: usize) -> Result<usize, CacheError> {
    let mut bytes = 0;
    for (at, buffer) in buffers.iter().enumerate() {
        if buffers[..at].iter().any(|other| other.overlaps(buffer)) {
            return Err(CacheError::Buffers("the buffers overlap".into()));
        }
        bytes += buffer.range.len().saturating_sub(if at + 1 < buffers.len() { width } else { 0 });
    }
    Ok(bytes)
}

/// Lays the groups' slots in the `buffers`, one after another. For each group, returns the slots
/// that it has in each buffer, and the address of the first.
///
/// # Panics
/// If they take more than [`usable_bytes`].
pub(super) fn pack(
    division: &Division,
    buffers: Vec<Range<usize>>,
) -> Vec<Vec<(Range<usize>, usize)>> {
    let (mut buffers, mut free) = (buffers.into_iter(), 0..0);
    let mut groups = vec![Vec::new(); division.0.len()];
    for (group, runs) in division.0.iter().zip(&mut groups) {
        let mut placed = 0;
        while placed < group.slots {
            while free.len() < group.width {
                free = buffers.next().expect("the slots were counted to fit");
            }
            let count = (free.len() / group.width).min(group.slots - placed);
            runs.push((placed..placed + count, free.start));
            (placed, free.start) = (placed + count, free.start + count * group.width);
        }
    }
    groups
}
