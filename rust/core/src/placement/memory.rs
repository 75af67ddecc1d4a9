//! Allocation that fails with an error, where `vec!` would abort the process.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::PlacementError;

/// Gives `items` room for `capacity` in all.
pub(crate) fn grow<T>(items: &mut Vec<T>, capacity: usize) -> Result<(), PlacementError> {
    let bytes = capacity.saturating_mul(size_of::<T>());
    let more = capacity.saturating_sub(items.len());
    items.try_reserve_exact(more).map_err(|_| PlacementError::OutOfMemory(bytes))
}

/// An empty vector with room for `capacity` items.
pub(crate) fn reserved<T>(capacity: usize) -> Result<Vec<T>, PlacementError> {
    let mut items = Vec::new();
    grow(&mut items, capacity)?;
    Ok(items)
}

/// `vec![value; len]`.
pub(crate) fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>, PlacementError> {
    let mut items = reserved(len)?;
    items.resize(len, value);
    Ok(items)
}

/// Zeros that start on a cache line, and whose pages take no memory until they are written.
#[derive(Default)]
pub(crate) struct Zeroed<T> {
    /// Longer than needed by a cache line: the allocator zeroes an aligned request by writing it.
    words: Vec<u64>,
    span: Range<usize>,
    item: PhantomData<T>,
}

impl<T: Pod> Zeroed<T> {
    pub fn new(len: usize) -> Result<Self, PlacementError> {
        const LINE: usize = 64;
        let bytes = len.saturating_mul(size_of::<T>());
        let words: Vec<u64> = bytemuck::try_zeroed_vec(bytes.saturating_add(LINE).div_ceil(8))
            .map_err(|()| PlacementError::OutOfMemory(bytes))?;
        let start = words.as_ptr().addr().wrapping_neg() % LINE;
        Ok(Self { words, span: start..start + bytes, item: PhantomData })
    }
}

impl<T: Pod> Deref for Zeroed<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        cast_slice(&cast_slice::<_, u8>(&self.words)[self.span.clone()])
    }
}

impl<T: Pod> DerefMut for Zeroed<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        cast_slice_mut(&mut cast_slice_mut::<_, u8>(&mut self.words)[self.span.clone()])
    }
}

/// `items.collect()`.
pub(crate) fn collected<T>(
    items: impl ExactSizeIterator<Item = T>,
) -> Result<Vec<T>, PlacementError> {
    let mut all = reserved(items.len())?;
    all.extend(items);
    Ok(all)
}
