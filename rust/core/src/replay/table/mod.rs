//! Reads routing from a text table, with a row for each token and layer, or for each routed expert.
//!
//! Such files come from scripts of all kinds, so a column's name only suggests its meaning.
//! `header` finds the names, `survey` samples the columns with unknown names, `parse` reads the
//! rows, `labels` checks each name against its values, and `inference` tries ways to group the rows
//! into tokens until one passes every check. A *label* is a column that describes a row, such as
//! its request, step or token.
//!
//! `counts` reads tables of how often each expert was used, with the same names and cells.

mod cells;
mod counts;
mod error;
mod grouping;
mod header;
mod inference;
mod labels;
mod order;
mod parse;
mod read;
mod rows;
mod survey;
#[cfg(test)]
mod tests;

pub use counts::{CountTable, names_counts};
pub use error::TableError;
pub use read::{Table, TableOptions, known_columns};
