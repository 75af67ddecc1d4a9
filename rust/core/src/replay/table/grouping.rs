//! Groups a table's rows into tokens under one assumed top-k, and checks that they fit it.

use std::collections::HashMap;

use super::error::{TableError, filled, push, unfit};
use super::header::Role;
use super::labels::MAX_CHOICES;
use super::rows::{Label, Rows};

/// Rows, each with a *key*: its request, step, token and phase. One key may stand for several
/// tokens, because a token counter restarts, a step holds a batch, or the table has no such
/// columns.
pub(super) struct Keyed<'a> {
    pub rows: &'a Rows,
    /// By layer: its number in the file.
    pub layers: &'a [u16],
    pub gpu: Option<&'a Label>,
    /// Each row's key, as an index.
    keys: Vec<u32>,
    /// By key and layer: how many rows it has.
    totals: Vec<u32>,
}

/// Tokens, in the order of their first rows.
pub(super) struct Grouping {
    pub top_k: usize,
    /// `[tokens, layers, top_k]`.
    pub experts: Vec<i32>,
    /// By token and layer: how many ids it has.
    pub counts: Vec<u16>,
    /// Each token's first and last row.
    pub first_rows: Vec<u32>,
    pub last_rows: Vec<u32>,
    /// Whether some key stands for several tokens.
    pub has_repeats: bool,
    /// The first row at which a layer's tokens are out of order.
    pub out_of_turn: Option<usize>,
    /// The first row at which a token's layers are out of order.
    pub out_of_layer_order: Option<usize>,
    /// The first row that is not adjacent to the other rows of its token and layer.
    pub apart: Option<usize>,
}

impl<'a> Keyed<'a> {
    /// With a `gpu`, each GPU has tokens of its own.
    pub fn new(
        rows: &'a Rows,
        layers: &'a [u16],
        gpu: Option<&'a Label>,
    ) -> Result<Self, TableError> {
        let roles = [Role::Request, Role::Step, Role::Token, Role::Phase];
        let labels = roles.iter().filter_map(|&role| rows.label(role)).chain(gpu);
        let columns: Vec<_> = labels.map(|label| &label.values[..]).collect();
        let (mut keys, mut known) = (filled(0, rows.len())?, HashMap::<[i64; 5], u32>::new());
        for row in 0..rows.len() {
            if row > 0 && columns.iter().all(|values| values[row - 1] == values[row]) {
                keys[row] = keys[row - 1];
            } else {
                let key = std::array::from_fn(|at| columns.get(at).map_or(0, |values| values[row]));
                let next = known.len() as u32;
                known.try_reserve(1)?;
                keys[row] = *known.entry(key).or_insert(next);
            }
        }
        let mut keyed = Self { rows, layers, gpu, keys, totals: Vec::new() };
        keyed.totals = keyed.room(0, known.len(), layers.len())?;
        for row in 0..rows.len() {
            let cell = keyed.cell(row);
            keyed.totals[cell] += 1;
        }
        Ok(keyed)
    }

    /// Allocates `count * each` values. Needing far more than the rows could fill shows that they
    /// do not form whole tokens, which is an error.
    fn room<T: Clone>(&self, value: T, count: usize, each: usize) -> Result<Vec<T>, TableError> {
        match count.checked_mul(each) {
            Some(len) if len <= 4 * self.rows.id_count() + (1 << 20) => filled(value, len),
            _ => Err(TableError::Invalid(
                "its rows do not make whole tokens: check that the rows of a token agree in request, step and token".into(),
            )),
        }
    }

    #[inline]
    fn cell(&self, row: usize) -> usize {
        self.keys[row] as usize * self.layers.len() + usize::from(self.rows.layers[row])
    }

    /// The most common number of ids in a list, or in a run of adjacent rows with one key and
    /// layer.
    pub fn usual_run(&self) -> usize {
        let rows = self.rows;
        if !rows.is_per_expert() {
            return commonest((0..rows.len()).map(|row| rows.ids(row).len()));
        }
        let ends = (1..=rows.len())
            .filter(|&end| end == rows.len() || self.cell(end) != self.cell(end - 1));
        commonest(ends.scan(0, |start, end| Some(end - std::mem::replace(start, end))))
    }

    /// The most common number of rows that a key has in a layer, adjacent or not.
    pub fn usual_total(&self) -> usize {
        commonest(self.totals.iter().filter(|&&total| total > 0).map(|&total| total as usize))
    }

    /// Forms tokens by taking a key's ids in each layer `top_k` at a time. With a `choice` column,
    /// whose values are ranks in the top-k, a token has one row for each rank.
    pub fn group(&self, top_k: usize, choice: Option<&Label>) -> Result<Grouping, TableError> {
        let (rows, layers) = (self.rows, self.layers.len());
        if top_k > MAX_CHOICES {
            let fact = format!("it has {top_k} ids for one token in a layer");
            return Err(TableError::NeedsTopK { fact, condition: "those are several tokens" });
        }
        let choices = choice.and_then(|label| label.distinct(top_k)).unwrap_or_default();
        let lanes = choices.len().max(1);
        let rows_each = if rows.is_per_expert() && choice.is_none() { top_k as u32 } else { 1 };
        // The index of a row's counter, and the row's rank in the top-k if `choice` gives it.
        let counter = |row: usize| {
            let place = choice
                .map_or(0, |label| choices.partition_point(|&other| other < label.values[row]));
            (self.cell(row) * lanes + place, place)
        };
        let mut seen = self.room(0_u32, self.totals.len(), lanes)?;
        (0..rows.len()).for_each(|row| seen[counter(row).0] += 1);
        // By key: where its tokens start in `numbers`.
        let mut starts = vec![0];
        for counts in seen.chunks(layers * lanes) {
            let tokens = counts.iter().max().map_or(0, |most| most.div_ceil(rows_each));
            let end = starts[starts.len() - 1] + tokens as usize;
            push(&mut starts, end)?;
        }
        seen.fill(0);

        let tokens = starts[starts.len() - 1];
        let mut grouping = Grouping {
            top_k,
            experts: self.room(-1, tokens, layers * top_k)?,
            counts: filled(0, tokens * layers)?,
            first_rows: Vec::new(),
            last_rows: filled(0, tokens)?,
            has_repeats: tokens >= starts.len(),
            out_of_turn: None,
            out_of_layer_order: None,
            apart: None,
        };
        let (mut numbers, mut latest_layer) = (filled(u32::MAX, tokens)?, filled(0, tokens)?);
        let mut latest_token = vec![0; layers];
        for row in 0..rows.len() {
            let ((at, place), layer, ids) =
                (counter(row), usize::from(rows.layers[row]), rows.ids(row));
            if ids.len() > top_k {
                return Err(self.uneven(row, layer, ids.len(), top_k));
            }
            let (turn, place) = (seen[at] / rows_each, place + (seen[at] % rows_each) as usize);
            seen[at] += 1;
            let number = &mut numbers[starts[self.keys[row] as usize] + turn as usize];
            if *number == u32::MAX {
                *number = grouping.first_rows.len() as u32;
                push(&mut grouping.first_rows, row as u32)?;
            }
            let (token, note) = (*number as usize, |first: &mut Option<usize>, is_so: bool| {
                *first = first.or(is_so.then_some(row));
            });
            let routing = token * layers + layer;
            if grouping.counts[routing] == 0 {
                note(
                    &mut grouping.out_of_turn,
                    std::mem::replace(&mut latest_token[layer], token) > token,
                );
                note(
                    &mut grouping.out_of_layer_order,
                    std::mem::replace(&mut latest_layer[token], layer) > layer,
                );
            } else {
                note(&mut grouping.apart, choice.is_none() && self.cell(row - 1) != self.cell(row));
            }
            grouping.experts[routing * top_k + place..][..ids.len()].copy_from_slice(ids);
            grouping.counts[routing] += ids.len() as u16;
            grouping.last_rows[token] = row as u32;
        }
        Ok(grouping)
    }

    pub fn is_prefill(&self, row: usize) -> bool {
        self.rows.label(Role::Phase).is_some_and(|phase| phase.values[row] == 1)
    }

    /// Describes the token of a `row`, for an error message.
    pub fn token_at(&self, row: usize) -> String {
        let labels = [Role::Token, Role::Step].into_iter().filter_map(|role| self.rows.label(role));
        let mut numbered = labels.filter(|label| !label.has_text());
        let label = numbered.next().map(|label| format!(" ({} {})", label.name, label.values[row]));
        format!("the token of row {}{}", row + 1, label.unwrap_or_default())
    }

    pub fn uneven(&self, row: usize, layer: usize, count: usize, top_k: usize) -> TableError {
        let (token, layer) = (self.token_at(row), self.layers[layer]);
        unfit(format!(
            "its top-k is not the same throughout: {token} has {count} in layer {layer}, where most have {top_k}"
        ))
    }
}

impl Grouping {
    pub fn tokens(&self) -> usize {
        self.first_rows.len()
    }

    /// The fraction of top-k lists that name an expert twice, and the fraction of all ids that are
    /// such repeats. A router never repeats an expert, so repeats suggest that the rows of several
    /// tokens were taken for one.
    pub fn duplicates(&self) -> (f64, f64) {
        let (mut lists, mut repeats, mut sorted) = (0, 0, Vec::new());
        for ids in self.experts.chunks(self.top_k) {
            ids.clone_into(&mut sorted);
            sorted.sort_unstable();
            let count = sorted.windows(2).filter(|pair| pair[0] == pair[1] && pair[0] >= 0).count();
            (lists, repeats) = (lists + usize::from(count > 0), repeats + count);
        }
        (lists as f64 / self.counts.len() as f64, repeats as f64 / self.experts.len() as f64)
    }
}

/// The most common value. Ties go to the largest, as truncating a file only lowers a count.
fn commonest(values: impl Iterator<Item = usize>) -> usize {
    let mut counts = std::collections::BTreeMap::new();
    for value in values {
        *counts.entry(value).or_insert(0_usize) += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map_or(1, |(value, _)| value)
}
