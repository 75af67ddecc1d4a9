//! Checks the role that each label column's name suggests against the column's values.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::error::TableError;
use super::header::Role;
use super::rows::{Label, Rows};

/// The most distinct values in a column that holds top-k ranks or GPU ids.
pub(super) const MAX_CHOICES: usize = 1024;

/// Keeps at most one column for each of the request, step, token and phase. Columns of top-k ranks
/// or GPU ids are kept only if their values confirm that role.
pub(super) fn settle(
    rows: &mut Rows,
    layers: usize,
    notices: &mut Vec<String>,
) -> Result<(), TableError> {
    if layers > 1 {
        drop_row_counters(rows, notices);
    }
    settle_tokens(rows);
    let has_phase = rows.label(Role::Phase).is_some();
    rows.labels.retain(|label| !(has_phase && label.role == Role::Prefill));
    for label in rows.labels.iter_mut().filter(|label| label.role == Role::Prefill) {
        label.role = Role::Phase;
    }
    settle_sequence(rows);
    settle_choices(rows, notices)
}

/// Drops labels that increase at every change of layer: they count rows rather than tokens.
fn drop_row_counters(rows: &mut Rows, notices: &mut Vec<String>) {
    let layers = &rows.layers;
    rows.labels.retain(|label| {
        let mut pairs = label.values.windows(2).zip(layers.windows(2));
        let is_counter = matches!(label.role, Role::Request | Role::Step | Role::Token)
            && pairs.all(|(value, layer)| value[0] + i64::from(layer[0] != layer[1]) <= value[1]);
        if is_counter {
            notices
                .push(format!("ignored the column '{}': it counts rows, not tokens", label.name));
        }
        !is_counter
    });
}

/// Picks one of several candidate token columns, preferring numbers to the tokens' text. `pos` may
/// instead be the rank in the top-k, if it increases between adjacent rows that agree in the other
/// column.
fn settle_tokens(rows: &mut Rows) {
    let mut columns: Vec<_> =
        (0..rows.labels.len()).filter(|&at| rows.labels[at].role == Role::Token).collect();
    columns.sort_by_key(|&at| rows.labels[at].has_text());
    if let [first, second, ..] = columns[..]
        && rows.is_per_expert()
    {
        let (position, token) = (&rows.labels[first], &rows.labels[second]);
        let changes = |&row: &usize| {
            rows.layers[row - 1] == rows.layers[row]
                && token.values[row - 1] == token.values[row]
                && position.values[row - 1] + 1 == position.values[row]
        };
        if !token.has_text()
            && 5 * (1..rows.len()).filter(changes).count() > 2 * rows.len()
            && position.distinct(32).is_some()
        {
            rows.labels[columns.remove(0)].role = Role::Choice;
        }
    }
    let mut unused = (0..).map(|at| columns.iter().skip(1).any(|&column| column == at));
    rows.labels.retain(|_| unused.next() == Some(false));
}

/// Decides whether `seq` is a sequence's id or a position within one. A position changes with every
/// token.
fn settle_sequence(rows: &mut Rows) {
    let Some(at) = rows.labels.iter().position(|label| matches!(&*label.name, "seq" | "sequence"))
    else {
        return;
    };
    // If `seq` is a request's id, its value comes back in the first layer with another token.
    let others: Vec<_> =
        [Role::Step, Role::Token].iter().filter_map(|&role| rows.label(role)).collect();
    let (values, mut seen) = (&rows.labels[at].values, HashMap::new());
    let starts = (0..rows.len()).filter(|&row| rows.layers[row] == 0);
    let mut before = None;
    let is_position = starts.take(10_000).all(|row| {
        let labels: Vec<_> = others.iter().map(|label| label.values[row]).collect();
        let goes_on =
            rows.is_per_expert() && before.replace(row).is_some_and(|last| last + 1 == row);
        seen.insert(values[row], labels.clone()).is_none_or(|earlier| goes_on && earlier == labels)
    });
    if is_position && seen.len() > 4 {
        if rows.label(Role::Token).is_some() {
            rows.labels.remove(at);
        } else {
            rows.labels[at].role = Role::Token;
        }
    }
}

/// Finds the columns that hold ranks in the top-k. The names are ambiguous: `rank` may be a GPU's,
/// `k` may be the top-k itself, and `slot` may be a cache slot. Only a top-k rank differs between
/// all adjacent rows of a token in a layer.
fn settle_choices(rows: &mut Rows, notices: &mut Vec<String>) -> Result<(), TableError> {
    let is_candidate = |label: &Label| matches!(label.role, Role::Choice | Role::Gpu);
    rows.labels.retain(|label| {
        !is_candidate(label) || label.distinct(MAX_CHOICES).is_some_and(|all| all.len() > 1)
    });
    let may_be_gpu = |label: &Label| label.role == Role::Gpu || label.name == "rank";
    if let Some(gpu) = rows.labels.iter().find(|label| may_be_gpu(label) && are_copies(rows, label))
    {
        notices.push(format!(
            "every value of '{}' has the same rows, so only the first was read",
            gpu.name
        ));
        *rows = rows.filtered(|row| gpu.values[row] == gpu.values[0])?;
        return settle_choices(rows, notices);
    }
    let same = |label: &Label, row: usize| label.values[row - 1] == label.values[row];
    let is_choice = |choice: &Label| {
        let others = || rows.labels.iter().filter(|label| !is_candidate(label));
        let repeats = |row: usize| {
            same(choice, row)
                && rows.layers[row - 1] == rows.layers[row]
                && others().all(|label| same(label, row))
        };
        rows.is_per_expert() && !(1..rows.len()).any(repeats)
    };
    let role_of = |label: &Label| match label {
        _ if !is_candidate(label) => Some(label.role),
        _ if is_choice(label) => Some(Role::Choice),
        _ => may_be_gpu(label).then_some(Role::Gpu),
    };
    let mut roles = rows.labels.iter().map(role_of).collect::<Vec<_>>().into_iter();
    rows.labels.retain_mut(|label| roles.next().flatten().map(|role| label.role = role).is_some());
    Ok(())
}

/// Whether every GPU wrote the same rows, as happens under tensor parallelism.
fn are_copies(rows: &Rows, gpu: &Label) -> bool {
    let gpus = gpu.distinct(MAX_CHOICES).unwrap_or_default();
    let mut digests = vec![DefaultHasher::new(); gpus.len()];
    for (row, value) in gpu.values.iter().enumerate() {
        let digest = &mut digests[gpus.partition_point(|other| other < value)];
        digest.write_u16(rows.layers[row]);
        Hash::hash_slice(rows.ids(row), digest);
    }
    digests.windows(2).all(|pair| pair[0].finish() == pair[1].finish())
}
