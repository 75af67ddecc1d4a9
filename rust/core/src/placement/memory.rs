//! Allocation that fails with an error, where `vec!` would abort the process.

use super::PlacementError;

/// An empty vector with room for `capacity` items.
pub(crate) fn reserved<T>(capacity: usize) -> Result<Vec<T>, PlacementError> {
    let mut items = Vec::new();
    let bytes = capacity.saturating_mul(size_of::<T>());
    items.try_reserve_exact(capacity).map_err(|_| PlacementError::OutOfMemory(bytes))?;
    Ok(items)
}

/// `vec![value; len]`.
pub(crate) fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>, PlacementError> {
    let mut items = reserved(len)?;
    items.resize(len, value);
    Ok(items)
}

/// `items.collect()`.
pub(crate) fn collected<T>(
    items: impl ExactSizeIterator<Item = T>,
) -> Result<Vec<T>, PlacementError> {
    let mut all = reserved(items.len())?;
    all.extend(items);
    Ok(all)
}
