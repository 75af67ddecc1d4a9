//! Reads a table of how often each expert was used.
//!
//! Nothing in a layout shows that its counts were misread, so this reader is strict: each line
//! below the header is a row or a comment, and a name or number with two meanings is an error.
//! `sheet` finds the header and splits the rows, `columns` reads the names, `numbers` the counts,
//! `traces` tells a trace from counts, `bare` checks a table that has no header, and `others` the
//! columns that are not read.

mod bare;
mod columns;
mod numbers;
mod others;
mod read;
mod sheet;
mod traces;

pub use columns::names_counts;
pub use read::CountTable;
