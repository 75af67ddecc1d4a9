//! Routing from a table of text, with a row for each token and layer, or for each routed expert.
//!
//! Such files come from scripts of all kinds, so a column's name only suggests its meaning.
//! `header` finds the names, `survey` looks into the columns that they leave unexplained, `parse`
//! reads the rows, `labels` checks each name against its values, and `inference` tries the ways in
//! which the rows may make tokens, until one passes every check.

mod cells;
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

pub use error::TableError;
pub use read::{Table, TableOptions, known_columns};
