//! The errors of the table reader, and allocation helpers that report running out of memory.

use std::collections::TryReserveError;

/// A table that cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TableError {
    /// The file is not valid.
    #[error("{0}")]
    Invalid(String),
    /// The file may be valid, but cannot be read unless the user gives the top-k.
    #[error("{fact}. If {condition}")]
    NeedsTopK {
        /// What was found.
        fact: String,
        /// The condition under which giving the top-k would help.
        condition: &'static str,
    },
    /// The file has counts, where a trace was wanted.
    #[error(
        "it is a table of counts for each expert, with no order of tokens, so it is not a trace"
    )]
    Counts,
    /// The file has a row for each of this many experts, where a choice among them was wanted.
    #[error(
        "every token has all of the same {0} experts, so it holds counts or scores, not the experts that were chosen"
    )]
    AllExperts(usize),
    /// The file is too large for the memory that is left.
    #[error("there is not enough memory for its rows")]
    OutOfMemory,
}

impl From<TryReserveError> for TableError {
    fn from(_: TryReserveError) -> Self {
        Self::OutOfMemory
    }
}

/// The error for rows that do not fit the top-k that most rows suggest.
pub(super) fn unfit(fact: String) -> TableError {
    TableError::NeedsTopK { fact, condition: "no row is missing, doubled or moved" }
}

/// Like `items.push(item)`, but returns an error instead of aborting when memory runs out.
#[inline]
pub(super) fn push<T>(items: &mut Vec<T>, item: T) -> Result<(), TableError> {
    items.try_reserve(1)?;
    items.push(item);
    Ok(())
}

/// Like `vec![value; len]`, but returns an error instead of aborting when memory runs out.
pub(super) fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>, TableError> {
    crate::placement::filled(value, len).map_err(|_| TableError::OutOfMemory)
}
