//! Samples a table's first rows to find the roles of columns whose names are not recognised.

use super::error::TableError;
use super::header::{Header, Role};
use super::parse::parse;
use super::rows::{Label, Rows};

const SAMPLE_BYTES: usize = 1 << 18;
const MAX_OTHER_COLUMNS: usize = 16;
const COUNT_NAMES: &str = "count counts hits freq frequency tokens ntokens numtokens tokencount";

/// Updates the `header` from a sample of the rows in `text`. Errors in those rows are left for the
/// full parse to report.
pub(super) fn survey(text: &str, header: &mut Header) -> Result<(), TableError> {
    let start = &text.as_bytes()[..text.len().min(SAMPLE_BYTES)];
    let end = start.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')).unwrap_or(0);
    let columns: Vec<_> = header.other_columns().take(MAX_OTHER_COLUMNS).collect();
    let mut trial = Header { has_token_text: true, ..header.clone() };
    // Parse the unknown columns as requests, because that role accepts any text.
    trial.labels.extend(columns.iter().map(|&at| (Role::Request, at)));
    let Ok(mut rows) = parse(&text[..end], &trial).map(|parsed| parsed.rows) else { return Ok(()) };
    let others = rows.labels.split_off(header.labels.len());

    // One or two distinct words among numbers mark missing values, such as `n/a`.
    header.has_token_text = rows.label(Role::Token).is_some_and(|token| token.text_count() > 2);
    if !rows.is_per_expert() {
        return Ok(());
    }
    let runs = runs(&rows);
    if rows.label(Role::Token).is_none() && others.iter().any(|other| is_count(other, &runs)) {
        return Err(TableError::Counts);
    }
    if rows.has_token_labels()
        && rows.label(Role::Request).is_none()
        && let Some(at) = others.iter().position(|other| divides_evenly(other, &runs))
    {
        header.labels.push((Role::Request, columns[at]));
    }
    Ok(())
}

type Run = std::ops::Range<usize>;

/// The runs of adjacent rows that agree in layer, request, step and token. The last run is left
/// out, as it may continue past the sample.
fn runs(rows: &Rows) -> Vec<Run> {
    let is_key = |label: &&Label| matches!(label.role, Role::Request | Role::Step | Role::Token);
    let starts_run = |&row: &usize| {
        rows.layers[row - 1] != rows.layers[row]
            || rows.labels.iter().filter(is_key).any(|key| key.values[row - 1] != key.values[row])
    };
    let ends = (1..rows.len()).filter(starts_run);
    ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).collect()
}

/// Whether a column holds counts: it is named like one, and varies between a layer's experts by
/// more than a 0/1 flag would.
fn is_count(column: &Label, runs: &[Run]) -> bool {
    let varies =
        |run: &Run| column.values[run.clone()].windows(2).any(|pair| pair[0].abs_diff(pair[1]) > 1);
    COUNT_NAMES.split(' ').any(|name| name == column.name)
        && !column.has_text()
        && 2 * runs.iter().filter(|run| varies(run)).count() > runs.len()
}

/// Whether a column splits the runs into parts of equal length, as an index within a batch does.
/// That length is the real top-k.
fn divides_evenly(column: &Label, runs: &[Run]) -> bool {
    let parts = || runs.iter().flat_map(|run| column.values[run.clone()].chunk_by(i64::eq));
    let top_k = parts().next().map_or(0, <[i64]>::len);
    top_k > 1 && parts().all(|part| part.len() == top_k) && parts().count() > runs.len()
}
