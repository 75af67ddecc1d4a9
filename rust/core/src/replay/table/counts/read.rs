//! The entry point: from a file's bytes to its counts.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::columns::{Columns, Counts};
use super::sheet::{Row, Sheet};
use super::traces::is_trace;
use super::{bare, numbers, others};
use crate::replay::table::cells::{numbered_name, shown, whole};
use crate::replay::table::error::{TableError, filled};

const MAX_BYTES: usize = 128 << 20;
const MAX_COUNTS: usize = 1 << 27;
/// A table's cells take up to this many times its size in memory.
const GROWTH: usize = 32;

/// How often each expert was used.
#[derive(Debug)]
pub struct CountTable {
    /// `[steps, layers, experts]`
    pub shape: [usize; 3],
    /// The counts, in C order. Rows with the same step, layer and expert are added.
    pub values: Vec<f64>,
    /// The layers' numbers in rising order, if the table gives them.
    pub layers: Option<Vec<usize>>,
    /// Warnings about what is uncertain.
    pub notices: Vec<String>,
}

impl CountTable {
    /// Reads a table, or returns `None` if the file may be a trace instead. If its rows were made
    /// from JSON records, messages count those rather than lines.
    pub fn read(
        bytes: &[u8],
        num_experts: Option<usize>,
        is_from_json: bool,
    ) -> Result<Option<Self>, TableError> {
        // A trace may be far larger than any table of counts, and its start is enough to tell.
        let start = &bytes[..bytes.len().min(MAX_BYTES)];
        let (mut text, ..) = encoding_rs::UTF_8.decode(start);
        if !text.contains('\n') {
            text = text.replace('\r', "\n").into();
        }
        let Some(sheet) = Sheet::find(&text, is_from_json)? else { return Ok(None) };
        let columns = match sheet.header[..] {
            [] => None,
            _ => match Columns::of(&sheet.header, sheet.may_be_trace())? {
                Some(columns) if !is_trace(&sheet, &columns, num_experts)? => Some(columns),
                _ => return Ok(None),
            },
        };
        if bytes.len() > MAX_BYTES {
            return Err(invalid(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20)));
        }
        // Small allocations abort when they fail, so check first that there is room for them all.
        std::hint::black_box(Vec::<u8>::new()).try_reserve_exact(text.len() * GROWTH)?;
        let has_layers = columns.as_ref().is_some_and(|columns| columns.layer.is_some());
        let reader = Reader { rows: rows(&sheet, has_layers)?, sheet: &sheet, num_experts };
        match &columns {
            None => reader.bare(),
            Some(columns @ Columns { counts: Counts::Wide(experts), .. }) => {
                reader.wide(columns, experts)
            }
            Some(columns @ Columns { counts: Counts::Long { expert, count }, .. }) => {
                reader.long(columns, *expert, count.ok_or(TableError::Counts)?)
            }
        }
        .map(Some)
    }
}

/// All rows, each as wide as the header or else as the first.
fn rows(sheet: &Sheet<'_>, has_layers: bool) -> Result<Vec<Row>, TableError> {
    let mut rows = Vec::<Row>::new();
    for row in sheet.rows() {
        let width = rows.first().map_or(sheet.header.len(), |first| first.cells.len());
        if sheet.is_header_again(&row) {
            if !has_layers {
                return Err(sheet.fault(
                    row.line,
                    "the header comes again, and no column `layer` says which rows belong together",
                ));
            }
        } else if width > 0 && row.cells.len() != width {
            let (place, cells) = (sheet.place(row.line), row.cells.len());
            return Err(invalid(format!("{place} has {cells} cells, not {width}")));
        } else {
            rows.push(row);
        }
    }
    if rows.is_empty() { Err(invalid("it has a header but no rows".into())) } else { Ok(rows) }
}

struct Reader<'a> {
    sheet: &'a Sheet<'a>,
    /// Never empty, and all of one width.
    rows: Vec<Row>,
    num_experts: Option<usize>,
}

impl Reader<'_> {
    fn bare(&self) -> Result<CountTable, TableError> {
        let width = self.rows[0].cells.len();
        let values = self.counts(&(0..width).collect::<Vec<_>>())?;
        let is_json = self.sheet.is_from_json;
        if !is_json {
            bare::check_rows(&values, width)?;
        }
        if self.num_experts != Some(width)
            && let Some(doubt) = bare::doubt_about_columns(&values, width)
        {
            let form = if doubt == bare::SUM_COLUMN {
                "remove it"
            } else if is_json {
                "save the counts as an object by layer"
            } else {
                "give the table a header"
            };
            let flag = self
                .num_experts
                .map_or(", or give --num-experts if every column is an expert", |_| "");
            return Err(invalid(format!("{doubt}: {form}{flag}")));
        }
        Ok(CountTable {
            shape: [1, self.rows.len(), width],
            values,
            layers: None,
            notices: Vec::new(),
        })
    }

    fn wide(&self, columns: &Columns, experts: &[(i64, usize)]) -> Result<CountTable, TableError> {
        if let Some((wanted, &(number, _))) =
            (0..).zip(experts).find(|(wanted, (number, _))| number != wanted)
        {
            return Err(invalid(if number < wanted {
                format!("it has two columns for expert {number}")
            } else {
                format!("it has no column for expert {wanted}: each needs one, and the first is 0")
            }));
        }
        let counts = self.counts(&experts.iter().map(|&(_, at)| at).collect::<Vec<_>>())?;
        let width = experts.len();
        Ok(self.add_up(columns, width, counts.chunks(width).map(|row| (0, row)))?.0)
    }

    fn long(
        &self,
        columns: &Columns,
        expert: usize,
        count: usize,
    ) -> Result<CountTable, TableError> {
        let (experts, counts) = (self.indices(expert, "expert")?, self.counts(&[count])?);
        let listed: BTreeSet<_> = experts.iter().copied().collect();
        let found = listed.last().map_or(0, |last| last + 1);
        if !listed.contains(&0)
            && listed.len() + 1 == found
            && self.num_experts.is_none_or(|given| given < found)
        {
            return Err(invalid(format!(
                "its experts go from 1 to {}: number them from 0{}",
                found - 1,
                if self.num_experts.is_none() {
                    ", or give --num-experts if expert 0 was never used"
                } else {
                    ""
                }
            )));
        }
        let width = found.max(self.num_experts.unwrap_or(0));
        let (mut table, has_gpus) =
            self.add_up(columns, width, experts.iter().copied().zip(counts.chunks(1)))?;
        let layers = columns.layer.map_or(Ok(Vec::new()), |at| self.indices(at, "layer"))?;

        let known = 3 + usize::from(columns.step.is_some());
        let is_flat =
            |row: &[f64]| row[..found].iter().all(|count| count.total_cmp(&row[0]).is_eq());
        if self.sheet.header.len() > known
            && found > 1
            && table.values.chunks(width).all(is_flat)
            && counts.iter().any(|&count| count > 0.0)
            && self.varies_elsewhere(&layers, &[expert, count])
        {
            return Err(invalid(format!(
                "its column {} is the same for all experts of a layer. If another one has their counts, name only that one `count`",
                shown(&self.sheet.header[count])
            )));
        }
        others::check_count_is_clear(self.sheet, &self.rows, columns, count, &layers)?;
        let pairs: HashSet<_> = layers.iter().zip(&experts).collect();
        let (is_half, is_full) = (2 * found <= width, pairs.len() == table.shape[1] * found);
        if is_half && (is_full || has_gpus) || found < width && is_full && has_gpus {
            return Err(invalid(format!(
                "its layers have only experts 0 to {} of {width}. If each GPU counts its own from 0, number them as the model does; if the others are unused, give them rows",
                found - 1
            )));
        }
        if self.num_experts.is_none() && pairs.len() < table.shape[1] * width {
            table.notices.push(format!(
                "some experts have no row, and count as unused. If a layer has more than {width} experts, give --num-experts"
            ));
        }
        Ok(table)
    }

    /// Whether a named column that is not among the `known` has numbers that differ between
    /// neighbouring rows of most `layers`, as counts do.
    fn varies_elsewhere(&self, layers: &[usize], known: &[usize]) -> bool {
        let header = &self.sheet.header;
        (0..header.len()).filter(|at| !known.contains(at) && !header[*at].is_empty()).any(|at| {
            let differs = |(rows, layers): &(&[Row], &[usize])| {
                layers[0] == layers[1]
                    && rows[0].cells[at] != rows[1].cells[at]
                    && numbers::is_number(&rows[0].cells[at])
            };
            8 * self.rows.windows(2).zip(layers.windows(2)).filter(differs).count()
                > self.rows.len()
        })
    }

    /// `counts` has, for each row, the first expert that it counts and the counts from there on.
    /// Also returns whether rows of different GPUs were added.
    fn add_up<'a>(
        &self,
        columns: &Columns,
        width: usize,
        counts: impl Iterator<Item = (usize, &'a [f64])> + Clone,
    ) -> Result<(CountTable, bool), TableError> {
        let layers = columns
            .layer
            .map_or(Ok((0..self.rows.len()).collect()), |at| self.indices(at, "layer"))?;
        // A step may have any label, such as a time.
        let label = |row: &'_ Row| {
            let cell = &row.cells[columns.step?];
            Some(whole(cell).ok_or_else(|| cell.clone()))
        };
        let steps: Vec<_> = self.rows.iter().map(label).collect();
        let (layer_at, step_at) = (ranks(&layers), ranks(&steps));
        let shape = [step_at.len(), layer_at.len(), width];
        let len = shape.iter().fold(1_usize, |len, &size| len.saturating_mul(size));
        if len > MAX_COUNTS {
            return Err(invalid(format!("it describes {len} counts; the limit is {MAX_COUNTS}")));
        }
        let keys = counts.clone().map(|(first, _)| first).zip(steps.iter().zip(&layers));
        let has_gpus = others::check_repeats(self.sheet, &self.rows, columns, keys)?;
        let mut notices = Vec::new();
        if has_gpus && self.num_experts.is_none() {
            notices.push(format!(
                "the rows of several ranks are added, as counts of the same {width} experts. That is wrong if each rank numbers its own experts from 0: give --num-experts or --model to check it"
            ));
        }
        let mut values = filled(0.0, len)?;
        for ((first, counts), (step, layer)) in counts.zip(steps.iter().zip(&layers)) {
            let start = (step_at[step] * shape[1] + layer_at[layer]) * width + first;
            values[start..].iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
        }
        let layers = columns.layer.map(|_| layer_at.into_keys().copied().collect());
        Ok((CountTable { shape, values, layers, notices }, has_gpus))
    }

    /// The counts in these `columns`, row by row.
    fn counts(&self, columns: &[usize]) -> Result<Vec<f64>, TableError> {
        let cells = self.rows.iter().flat_map(|row| columns.iter().map(|&at| &*row.cells[at]));
        numbers::counts(&cells.collect::<Vec<_>>(), self.sheet.delimiter)
            .map_err(|(at, cause)| self.sheet.fault(self.rows[at / columns.len()].line, cause))
    }

    /// A column of layers or experts. If they have names, these must differ only in their number,
    /// or `mtp.layers.0` would be added to `model.layers.0`.
    fn indices(&self, column: usize, what: &str) -> Result<Vec<usize>, TableError> {
        let parse = |cell| match whole(cell) {
            Some(number) => Some((number, ["", ""])),
            None => numbered_name(cell),
        };
        let first = parse(&self.rows[0].cells[column]).map(|(_, name)| name);
        let mut indices = Vec::new();
        for Row { line, cells } in &self.rows {
            let cell = &cells[column];
            let cause = match parse(cell).map(|(number, name)| (usize::try_from(number), name)) {
                Some((Ok(number), name)) if Some(name) == first => {
                    indices.push(number);
                    continue;
                }
                Some((Ok(_), _)) => {
                    format!("but the first is named like {}", shown(&self.rows[0].cells[column]))
                }
                _ => "not a whole number from 0 up".into(),
            };
            return Err(self.sheet.fault(*line, format!("the {what} is {}, {cause}", shown(cell))));
        }
        Ok(indices)
    }
}

/// Each distinct item, with its position among them in rising order.
fn ranks<T: Ord>(items: &[T]) -> BTreeMap<&T, usize> {
    items.iter().collect::<BTreeSet<_>>().into_iter().zip(0..).collect()
}

fn invalid(cause: String) -> TableError {
    TableError::Invalid(cause)
}
