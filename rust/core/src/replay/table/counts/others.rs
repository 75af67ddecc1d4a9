//! Checks that the columns which are not read could not change what a table of counts means.

use std::collections::HashMap;
use std::hash::Hash;

use super::columns::Columns;
use super::numbers::is_number;
use super::sheet::{Row, Sheet};
use crate::replay::table::cells::shown;
use crate::replay::table::error::TableError;
use crate::replay::table::header::{REQUEST_NAMES, plain};

/// Beside requests, these divide the tokens that one layer has seen.
const PHASE_NAMES: &str = "phase prefill isprefill";
/// Parts of the names of flags for layers that are numbered apart from the model's.
const DRAFT_WORDS: [&str; 3] = ["mtp", "draft", "nextn"];

/// Refuses a second column of numbers that differ within one of the rows' `layers`, unless the
/// `count` column has exactly that name. A name like `total` or `n` may mean something else.
pub(super) fn check_count_is_clear(
    sheet: &Sheet<'_>,
    rows: &[Row],
    columns: &Columns,
    count: usize,
    layers: &[usize],
) -> Result<(), TableError> {
    let may_be_counts = |&at: &usize| {
        let name = plain(&sheet.header[at]);
        let is_label = at == 0 && matches!(&*name, "" | "unnamed0")
            || ["id", "idx", "index"].iter().any(|end| name.ends_with(end));
        let mut firsts = HashMap::new();
        let cells = rows.iter().map(|row| &row.cells[at]).zip(layers);
        let mut numbers = cells.filter(|(cell, _)| is_number(cell));
        !is_label && numbers.any(|(cell, layer)| *firsts.entry(layer).or_insert(cell) != cell)
    };
    if plain(&sheet.header[count]) == "count" {
        return Ok(());
    }
    columns.others(sheet.header.len()).into_iter().find(may_be_counts).map_or(Ok(()), |other| {
        Err(TableError::Invalid(format!(
            "both its columns {} and {} may hold the counts: name the right one `count`, and remove the other",
            shown(&sheet.header[count]),
            shown(&sheet.header[other])
        )))
    })
}

/// Checks the rows that have equal `keys`, and so are added. Text that tells them apart may name
/// another module with the same layer number. Returns whether some come from different GPUs.
pub(super) fn check_repeats<K: Hash + Eq>(
    sheet: &Sheet<'_>,
    rows: &[Row],
    columns: &Columns,
    keys: impl Iterator<Item = K>,
) -> Result<bool, TableError> {
    let mut others = Vec::new();
    for at in columns.others(sheet.header.len()) {
        let name = plain(&sheet.header[at]);
        if ![REQUEST_NAMES, PHASE_NAMES].iter().any(|all| all.split(' ').any(|one| one == name)) {
            others.push((at, DRAFT_WORDS.iter().any(|word| name.contains(word))));
        }
    }
    if others.is_empty() && columns.gpus.is_empty() {
        return Ok(false);
    }
    let is_text = |cell: &str| !cell.is_empty() && !is_number(cell.trim_end_matches(['%', ' ']));
    let (mut firsts, mut has_gpus) = (HashMap::new(), false);
    for (row, key) in rows.iter().zip(keys) {
        let first: &Row = firsts.entry(key).or_insert(row);
        has_gpus |= columns.gpus.iter().any(|&at| first.cells[at] != row.cells[at]);
        for &(at, is_flag) in &others {
            let (old, new) = (&first.cells[at], &row.cells[at]);
            if old != new && (is_flag || is_text(old) || is_text(new)) {
                return Err(TableError::Invalid(format!(
                    "{} would be added to {}, but its {} is {}, not {}: give each layer a number of its own, or remove that column if they belong together",
                    sheet.place(row.line),
                    sheet.place(first.line),
                    shown(&sheet.header[at]),
                    shown(new),
                    shown(old)
                )));
            }
        }
    }
    Ok(has_gpus)
}
