//! Recovers the order of a table's tokens, and the request that each belongs to.

use std::collections::{BTreeMap, HashMap};

use super::grouping::{Grouping, Keyed};
use super::header::Role;

/// Each token's value in the label column of this `role`, if the table has one and it is numeric.
pub(super) fn numbers(keyed: &Keyed<'_>, first_rows: &[u32], role: Role) -> Option<Vec<i64>> {
    let label = keyed.rows.label(role).filter(|label| !label.has_text())?;
    Some(first_rows.iter().map(|&row| label.values[row as usize]).collect())
}

/// The permutation that sorts the tokens by their labels, or `None` if the file's order is right.
///
/// Token labels that are out of order may also be vocabulary ids, which must not be sorted. Those
/// are recognised by their gaps, and by having the same order in every layer.
pub(super) fn by_labels(keyed: &Keyed<'_>, grouping: &Grouping) -> Option<Vec<usize>> {
    let column = |role| numbers(keyed, &grouping.first_rows, role);
    let (steps, positions) = (column(Role::Step), column(Role::Token));
    let counter = positions.as_ref().or(steps.as_ref()).filter(|_| !grouping.has_repeats)?;
    let (requests, phases) =
        (requests_as_labelled(keyed, &grouping.first_rows), column(Role::Phase));
    let value =
        |column: &Option<Vec<i64>>, token: usize| column.as_ref().map_or(0, |values| values[token]);
    let rises = |key: &dyn Fn(usize) -> (i64, i64)| {
        let mut latest = HashMap::new();
        (0..counter.len()).all(|token| {
            let group = (value(&requests, token), value(&phases, token));
            latest.insert(group, key(token)).is_none_or(|before| before <= key(token))
        })
    };
    if rises(&|token| (0, counter[token])) || rises(&|token| (value(&steps, token), counter[token]))
    {
        return None;
    }

    let mut order: Vec<_> = (0..counter.len()).collect();
    order.sort_by_key(|&token| (value(&requests, token), counter[token]));
    let gaps = || {
        let neighbours =
            order.windows(2).filter(|pair| value(&requests, pair[0]) == value(&requests, pair[1]));
        neighbours.map(|pair| counter[pair[1]].abs_diff(counter[pair[0]]))
    };
    if grouping.out_of_turn.is_none() && gaps().any(|gap| gap != 1) {
        return None;
    }
    // A prompt and its answer may each be counted from 0.
    let is_by_phase = gaps().any(|gap| gap == 0);
    order.sort_by_key(|&token| {
        (value(&steps, token), value(&requests, token), is_by_phase && value(&phases, token) == 0)
    });
    Some(order)
}

/// Each token's request, numbered from 0. Without a request column, a new request starts wherever
/// the token positions restart.
pub(super) fn requests(keyed: &Keyed<'_>, first_rows: &[u32]) -> Option<Vec<i64>> {
    requests_as_labelled(keyed, first_rows).or_else(|| {
        let positions = numbers(keyed, first_rows, Role::Token)?;
        let has_other_labels =
            [Role::Step, Role::Phase].iter().any(|&role| keyed.rows.label(role).is_some());
        let starts = || {
            positions
                .windows(2)
                .map(|pair| (pair[1].checked_sub(pair[0]) != Some(1)).then_some(pair[1]))
        };
        let is_count = starts().flatten().all(|start| start == positions[0])
            && 2 * starts().flatten().count() < positions.len();
        let number = |request: &mut i64, start: Option<i64>| {
            *request += i64::from(start.is_some());
            Some(*request)
        };
        (is_count && !has_other_labels)
            .then(|| [None].into_iter().chain(starts()).scan(0, number).collect())
    })
}

/// Requests from the request and GPU columns. Under data parallelism, each GPU has its own
/// requests.
fn requests_as_labelled(keyed: &Keyed<'_>, first_rows: &[u32]) -> Option<Vec<i64>> {
    let columns = [keyed.gpu, keyed.rows.label(Role::Request)];
    let label = |&row: &u32| columns.map(|column| column.map(|label| label.values[row as usize]));
    let mut numbers: BTreeMap<_, _> = first_rows.iter().map(|row| (label(row), 0)).collect();
    numbers.values_mut().zip(0..).for_each(|(number, next)| *number = next);
    columns
        .iter()
        .any(Option::is_some)
        .then(|| first_rows.iter().map(|row| numbers[&label(row)]).collect())
}
