//! A table's rows, as columns of numbers.

use std::collections::HashMap;
use std::ops::Range;

use super::error::{TableError, push};
use super::header::Role;

/// A column that describes each row, such as its request, step or token.
pub(super) struct Label {
    pub role: Role,
    pub name: String,
    /// By row. Each distinct text that is not a number has a value of its own, below all numbers.
    pub values: Vec<i64>,
    texts: HashMap<String, i64>,
}

impl Label {
    pub fn new(role: Role, name: &str) -> Self {
        Self { role, name: name.to_owned(), values: Vec::new(), texts: HashMap::new() }
    }

    pub fn value_of_text(&mut self, text: &str) -> Result<i64, TableError> {
        if let Some(&value) = self.texts.get(text) {
            return Ok(value);
        }
        let value = i64::MIN + self.texts.len() as i64;
        self.texts.try_reserve(1)?;
        self.texts.insert(text.to_owned(), value);
        Ok(value)
    }

    pub fn has_text(&self) -> bool {
        !self.texts.is_empty()
    }

    /// How many distinct values are not numbers.
    pub fn text_count(&self) -> usize {
        self.texts.len()
    }

    /// Its distinct values in rising order, unless there are more than `limit`.
    pub fn distinct(&self, limit: usize) -> Option<Vec<i64>> {
        let mut distinct = Vec::new();
        for value in &self.values {
            if let Err(at) = distinct.binary_search(value) {
                distinct.insert(at, *value);
                if distinct.len() > limit {
                    return None;
                }
            }
        }
        Some(distinct)
    }
}

/// Every vector but `ids` has a value for each row.
#[derive(Default)]
pub(super) struct Rows {
    /// The layer's number in the file, until [`Self::number_layers`].
    pub layers: Vec<u16>,
    pub labels: Vec<Label>,
    ids: Vec<i32>,
    /// Where each row's ids end. Empty as long as every row holds a single expert of a token's
    /// top-k.
    ends: Vec<u32>,
}

impl Rows {
    pub fn with_labels(labels: Vec<Label>) -> Self {
        Self { labels, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.layers.len()
    }

    pub fn id_count(&self) -> usize {
        self.ids.len()
    }

    /// Whether a row names one of a token's top-k experts, rather than all of them.
    pub fn is_per_expert(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn ids(&self, row: usize) -> &[i32] {
        &self.ids[self.span(row)]
    }

    #[inline]
    fn span(&self, row: usize) -> Range<usize> {
        if self.is_per_expert() {
            return row..row + 1;
        }
        row.checked_sub(1).map_or(0, |before| self.ends[before] as usize)..self.ends[row] as usize
    }

    /// Adds a row. `is_list` says that it has all of a token's top-k `ids`.
    #[inline]
    pub fn add(
        &mut self,
        layer: u16,
        labels: &[i64],
        ids: &[i32],
        is_list: bool,
    ) -> Result<(), TableError> {
        self.ids.try_reserve(ids.len())?;
        self.ids.extend_from_slice(ids);
        if is_list || !self.is_per_expert() {
            for row in self.ends.len()..self.len() {
                push(&mut self.ends, row as u32 + 1)?;
            }
            push(&mut self.ends, self.ids.len() as u32)?;
        }
        for (label, &value) in self.labels.iter_mut().zip(labels) {
            push(&mut label.values, value)?;
        }
        push(&mut self.layers, layer)
    }

    /// The rows that `keep` chooses.
    pub fn filtered(&self, keep: impl Fn(usize) -> bool) -> Result<Self, TableError> {
        let empty = |label: &Label| Label {
            texts: label.texts.clone(),
            ..Label::new(label.role, &label.name)
        };
        let (mut kept, mut labels) =
            (Self::with_labels(self.labels.iter().map(empty).collect()), Vec::new());
        for row in (0..self.len()).filter(|&row| keep(row)) {
            labels.clear();
            labels.extend(self.labels.iter().map(|label| label.values[row]));
            kept.add(self.layers[row], &labels, self.ids(row), !self.is_per_expert())?;
        }
        Ok(kept)
    }

    /// Renumbers the layers that have rows from 0, and returns their original numbers.
    pub fn number_layers(&mut self) -> Vec<u16> {
        let mut index = vec![None; 1 << u16::BITS];
        for &layer in &self.layers {
            index[usize::from(layer)] = Some(0);
        }
        let numbers: Vec<_> = (0..=u16::MAX).filter(|&n| index[usize::from(n)].is_some()).collect();
        for (at, &number) in numbers.iter().enumerate() {
            index[usize::from(number)] = Some(at as u16);
        }
        for layer in &mut self.layers {
            *layer = index[usize::from(*layer)].unwrap_or_default();
        }
        numbers
    }

    /// Whether a column numbers the tokens or their steps.
    pub fn has_token_labels(&self) -> bool {
        self.label(Role::Token).or(self.label(Role::Step)).is_some()
    }

    pub fn label(&self, role: Role) -> Option<&Label> {
        self.labels.iter().find(|label| label.role == role)
    }
}
