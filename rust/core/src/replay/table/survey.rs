//! What a table's first rows say about the columns whose names say too little.

use super::error::TableError;
use super::header::{Header, Role};
use super::parse::parse;
use super::rows::{Label, Rows};

const SAMPLE_BYTES: usize = 1 << 18;
const MAX_OTHER_COLUMNS: usize = 16;
const COUNT_NAMES: &str = "count counts hits freq frequency tokens ntokens numtokens tokencount";

/// Amends the `header` of the rows in `text`. Faults in those are left for the full reading to find.
pub(super) fn survey(text: &str, header: &mut Header) -> Result<(), TableError> {
    let start = &text.as_bytes()[..text.len().min(SAMPLE_BYTES)];
    let end = start.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')).unwrap_or(0);
    let columns: Vec<_> = header.other_columns().take(MAX_OTHER_COLUMNS).collect();
    let mut trial = Header { has_token_text: true, ..header.clone() };
    // A request's label may be any text.
    trial.labels.extend(columns.iter().map(|&at| (Role::Request, at)));
    let Ok(mut rows) = parse(&text[..end], &trial).map(|parsed| parsed.rows) else { return Ok(()) };
    let others = rows.labels.split_off(header.labels.len());

    // One or two words among numbers are gaps, such as `n/a`.
    header.has_token_text = rows.label(Role::Token).is_some_and(|token| token.text_count() > 2);
    if !rows.is_per_expert() {
        return Ok(());
    }
    let runs = runs(&rows);
    if rows.label(Role::Token).is_none() && others.iter().any(|other| is_count(other, &runs)) {
        return Err(TableError::counts());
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

/// Neighbouring rows that agree in their layer, request, step and token, but for the last such run,
/// which may go on below the sample.
fn runs(rows: &Rows) -> Vec<Run> {
    let is_key = |label: &&Label| matches!(label.role, Role::Request | Role::Step | Role::Token);
    let starts_run = |&row: &usize| {
        rows.layers[row - 1] != rows.layers[row]
            || rows.labels.iter().filter(is_key).any(|key| key.values[row - 1] != key.values[row])
    };
    let ends = (1..rows.len()).filter(starts_run);
    ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).collect()
}

/// It has a count's name, and differs between the experts of a layer by more than a flag does.
fn is_count(column: &Label, runs: &[Run]) -> bool {
    let varies =
        |run: &Run| column.values[run.clone()].windows(2).any(|pair| pair[0].abs_diff(pair[1]) > 1);
    COUNT_NAMES.split(' ').any(|name| name == column.name)
        && !column.has_text()
        && 2 * runs.iter().filter(|run| varies(run)).count() > runs.len()
}

/// A batch's index, under any name, cuts the runs into parts of one length: the real top-k.
fn divides_evenly(column: &Label, runs: &[Run]) -> bool {
    let parts = || runs.iter().flat_map(|run| column.values[run.clone()].chunk_by(i64::eq));
    let top_k = parts().next().map_or(0, <[i64]>::len);
    top_k > 1 && parts().all(|part| part.len() == top_k) && parts().count() > runs.len()
}
