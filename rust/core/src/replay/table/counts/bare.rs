//! Checks that a table of bare numbers holds nothing but counts: no numbers of layers or experts,
//! and no sums.

use crate::replay::table::error::TableError;

/// A table that is no wider may have a row for each layer and expert, with its columns in any order.
const MAX_LONG_WIDTH: usize = 5;
/// No model has its layers with experts further apart.
const MAX_LAYER_STEP: f64 = 4.0;
pub(super) const SUM_COLUMN: &str = "its last column is the sum of the others";

/// Checks the first and the last row. `values` has rows of `width`.
pub(super) fn check_rows(values: &[f64], width: usize) -> Result<(), TableError> {
    let first = sorted(values[..width].to_vec());
    let cause = if first[0] <= 1.0 && first.windows(2).all(|pair| is_same(pair[0] + 1.0, pair[1])) {
        "its first row looks like the experts' numbers: head the columns expert_0, expert_1..."
    } else if used_rows(values, width) > 2
        && (0..width).all(|at| ends_in_sum(&column(values, width, at)))
    {
        "its last row is the sum of the others: remove it, or head the columns expert_0, expert_1..."
    } else {
        return Ok(());
    };
    Err(TableError::Invalid(cause.into()))
}

/// Why a column may not be an expert's, if there is such a column.
pub(super) fn doubt_about_columns(values: &[f64], width: usize) -> Option<String> {
    let mut outer = (0..width).filter(|&at| at == 0 || at == width - 1 || width <= MAX_LONG_WIDTH);
    if let Some(at) = outer.find(|&at| is_numbering(&column(values, width, at))) {
        return Some(format!("its column {} looks like the layers' numbers", at + 1));
    }
    (used_rows(values, width) > 1 && values.chunks(width).all(ends_in_sum))
        .then(|| SUM_COLUMN.into())
}

fn column(values: &[f64], width: usize, at: usize) -> Vec<f64> {
    values.chunks(width).map(|row| row[at]).collect()
}

fn used_rows(values: &[f64], width: usize) -> usize {
    values.chunks(width).filter(|row| row.iter().any(|&value| value > 0.0)).count()
}

/// Whether `values` are small, evenly spaced whole numbers that rise or come equally often.
fn is_numbering(values: &[f64]) -> bool {
    let ordered = sorted(values.to_vec());
    let runs: Vec<_> = ordered.chunk_by(|a, b| is_same(*a, *b)).collect();
    let [first, second, ..] = runs[..] else { return false };
    let step = second[0] - first[0];
    let is_even = runs.windows(2).all(|pair| is_same(pair[0][0] + step, pair[1][0]));
    // A model's numbers may also have gaps, or end with a multi-token prediction layer.
    let is_close = runs.len() == values.len()
        && values.len() > 2
        && values.windows(2).all(|pair| (1.0..=MAX_LAYER_STEP).contains(&(pair[1] - pair[0])));
    let is_regular = values.is_sorted() || runs.iter().all(|run| run.len() == first.len());
    values.iter().all(|value| value.fract() == 0.0)
        && first[0] < 128.0
        && (is_close
            || is_even && is_regular && step <= if runs.len() > 2 { MAX_LAYER_STEP } else { 1.0 })
}

/// Whether the last value is the sum of two or more others.
fn ends_in_sum(values: &[f64]) -> bool {
    values
        .split_last()
        .is_some_and(|(last, rest)| rest.len() > 1 && is_same(rest.iter().sum(), *last))
}

fn is_same(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-9 * a.abs()
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    values
}
