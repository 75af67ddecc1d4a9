//! Tells a table of counts from a trace, where the header suits both.

use std::collections::HashSet;

use super::columns::{Columns, Counts};
use super::sheet::{Row, Sheet};
use crate::replay::table::cells::{shown, whole};
use crate::replay::table::error::TableError;

/// A row with more columns of experts than this seldom holds a token's routed ids.
const USUAL_TOP_K: usize = 16;
/// How many rows are looked at to tell counts from a trace.
const SAMPLE_ROWS: usize = 4096;

/// Whether the table is a trace. In one, a layer comes again for each token.
pub(super) fn is_trace(
    sheet: &Sheet<'_>,
    columns: &Columns,
    num_experts: Option<usize>,
) -> Result<bool, TableError> {
    let Some(layer) = columns.layer.filter(|_| sheet.may_be_trace()) else { return Ok(false) };
    let is_whole = |row: &Row| row.cells.len() >= sheet.header.len() && !sheet.is_header_again(row);
    let rows: Vec<_> = sheet.rows().take(SAMPLE_ROWS).filter(is_whole).collect();
    let repeats = |key: &[usize]| {
        let mut seen = HashSet::new();
        !rows
            .iter()
            .all(|row| seen.insert(key.iter().map(|&at| &row.cells[at]).collect::<Vec<_>>()))
    };
    match columns.counts {
        Counts::Wide(ref experts) => {
            let has_ids = |row: &&Row| {
                let mut seen = HashSet::new();
                let mut ids = experts.iter().map(|&(_, at)| whole(&row.cells[at]));
                ids.all(|id| id.is_some_and(|id| id < 0 || id < 1024 && seen.insert(id)))
            };
            let may_be_ids = experts.len() <= USUAL_TOP_K
                || 2 * rows.iter().filter(has_ids).count() > rows.len();
            Ok(num_experts != Some(experts.len())
                && (columns.token.is_some() || may_be_ids && repeats(&[layer])))
        }
        Counts::Long { expert, count: Some(count) } => {
            let has = |flag| rows.iter().any(|row| whole(&row.cells[count]) == Some(flag));
            let are_flags = rows.iter().all(|row| matches!(whole(&row.cells[count]), Some(0 | 1)));
            let key: Vec<_> = [layer, expert].into_iter().chain(columns.step).collect();
            let name = |at: usize| shown(&sheet.header[at]);
            match columns.token {
                Some(_) if are_flags || repeats(&[layer, expert]) => Ok(true),
                Some(token) => Err(TableError::Invalid(format!(
                    "its column {} suggests a trace, and {} a table of counts: remove or rename one",
                    name(token),
                    name(count)
                ))),
                None if are_flags && has(0) && has(1) && repeats(&key) => {
                    Err(TableError::Invalid(format!(
                        "its column {} has only 0 and 1, so it may be a flag in a trace. If it is, rename it; if not, add up the rows that repeat",
                        name(count)
                    )))
                }
                None => Ok(false),
            }
        }
        Counts::Long { expert, count: None } => {
            // A GPU counts its experts in one run of rows. A token's rank in the top-k changes
            // with each row, and its experts come again for other tokens.
            let run: Vec<_> = columns.gpus.iter().copied().chain([layer]).collect();
            let is_run = |a: &Row, b: &Row| run.iter().all(|&at| a.cells[at] == b.cells[at]);
            let has_counts = |&at: &usize| {
                let count = |row: &Row| whole(&row.cells[at]);
                let jumps = |pair: &[Row]| {
                    let both = count(&pair[0]).zip(count(&pair[1]));
                    is_run(&pair[0], &pair[1]) && both.is_some_and(|(a, b)| a.abs_diff(b) > 1)
                };
                2 * rows.windows(2).filter(|pair| jumps(pair)).count() > rows.len()
                    && !rows.iter().map(count).is_sorted()
            };
            Ok(repeats(&[&run[..], &[expert], columns.step.as_slice()].concat())
                || !columns.others(sheet.header.len()).iter().any(has_counts))
        }
    }
}
