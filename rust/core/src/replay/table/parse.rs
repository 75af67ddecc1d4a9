//! Parses the text below a header into rows of numbers. The `csv` crate splits it into cells.

use csv::{ReaderBuilder, StringRecord};

use super::cells::{digits, is_open, list_items, numbered_name, shown, trimmed, whole};
use super::error::TableError;
use super::header::{Experts, Header, Role};
use super::rows::{Label, Rows};

const MAX_LINE_BYTES: usize = 1 << 20;
/// The most cells that an unquoted list, such as `[3, 2]`, may span.
const MAX_LIST_CELLS: usize = 64;

/// The result of parsing the text below a header.
pub(super) struct Parsed {
    pub rows: Rows,
    /// The number of lines that are not rows, such as comments and log lines, and the byte offset
    /// of the first.
    pub skipped: usize,
    pub first_skipped: usize,
    /// Whether the text ends within a row, which was left out.
    pub is_cut: bool,
}

/// A row that cannot be read, and the byte at which it starts.
pub(super) type Fault = (TableError, usize);

/// Parses with CSV quoting, and again without it if that fails. Many programs never quote a cell,
/// so a `"` in a token's text is only text. Taken for a quote, it would swallow the rows up to the
/// next one.
pub(super) fn parse(text: &str, header: &Header) -> Result<Parsed, Fault> {
    // Limit the length of a line here, as the `csv` crate's record buffer grows without bound.
    let is_unbroken = |chunk: &[u8]| !chunk.iter().any(|byte| matches!(byte, b'\n' | b'\r'));
    if let Some(at) = text.as_bytes().chunks_exact(MAX_LINE_BYTES).position(is_unbroken) {
        return Err((invalid("it is longer than the limit of 1 MiB"), at * MAX_LINE_BYTES));
    }
    let attempt = |has_quotes| Parser::new(header).run(text, has_quotes);
    if !text.contains('"') {
        return attempt(false).map_err(|stop| stop.fault);
    }
    attempt(true).or_else(|quoted| {
        attempt(false).map_err(|plain| if quoted.swallowed_rows { plain } else { quoted }.fault)
    })
}

struct Stop {
    fault: Fault,
    swallowed_rows: bool,
}

struct Parser<'a> {
    header: &'a Header,
    rows: Rows,
    /// By label: whether it must be a number.
    is_numeric: Vec<bool>,
    /// Where layers have names: the text on either side of the number.
    layer_name: Option<[String; 2]>,
    /// The current row's labels and ids.
    labels: Vec<i64>,
    ids: Vec<i32>,
}

impl<'a> Parser<'a> {
    fn new(header: &'a Header) -> Self {
        let labels = header.labels.iter().map(|&(role, at)| Label::new(role, &header.names[at]));
        // Beside a position, `token` may be the token's text.
        let tokens = header.labels.iter().filter(|(role, _)| *role == Role::Token).count();
        let is_alone = tokens == 1 && !header.has_token_text;
        let is_numeric = |&(role, at): &(Role, usize)| {
            role == Role::Step || (role == Role::Token && is_alone && header.names[at] != "tokenid")
        };
        Self {
            header,
            rows: Rows::with_labels(labels.collect()),
            is_numeric: header.labels.iter().map(is_numeric).collect(),
            layer_name: None,
            labels: vec![0; header.labels.len()],
            ids: Vec::new(),
        }
    }

    fn run(mut self, text: &str, has_quotes: bool) -> Result<Parsed, Stop> {
        let mut reader = ReaderBuilder::new()
            .delimiter(self.header.delimiter as u8)
            .has_headers(false)
            .flexible(true)
            .quoting(has_quotes)
            .from_reader(text.as_bytes());
        let (mut record, mut skipped, mut first_skipped) = (StringRecord::new(), 0, 0);
        let mut is_cut = false;
        loop {
            let start = reader.position().byte() as usize;
            let stop = |error, swallowed_rows| Stop { fault: (error, start), swallowed_rows };
            if !reader.read_record(&mut record).map_err(|error| stop(invalid(error), false))? {
                return Ok(Parsed { rows: self.rows, skipped, first_skipped, is_cut });
            }
            let (line, rest) = text[start..].split_at(reader.position().byte() as usize - start);
            if has_quotes && record.as_slice().contains(['\n', '\r']) {
                let rows = line.split(['\n', '\r']).filter(|line| self.header.fits(line));
                if rows.take(2).count() == 2 {
                    return Err(stop(invalid("a quote is not closed"), true));
                }
            }
            let is_narrow = record.len() < self.header.names.len();
            let added = if record.len() == self.header.names.len() && self.header.delimiter != ' ' {
                self.add(&record)
            } else {
                self.fitted(&record).and_then(|fitted| self.add(&fitted))
            };
            let Err(error) = added else { continue };
            let is_last = rest.trim_start().is_empty() && self.rows.len() > 0;
            if error == TableError::OutOfMemory {
                return Err(stop(error, false));
            } else if record.iter().all(|cell| trimmed(cell).is_empty()) {
                // A blank row.
            } else if let Some(other) = self.header_in(line) {
                if other.names != self.header.names {
                    return Err(stop(
                        invalid("it is a header with other columns: split the file there"),
                        false,
                    ));
                }
            } else if !self.is_meant_as_row(&record) {
                first_skipped = if skipped == 0 { start } else { first_skipped };
                skipped += 1;
            } else if is_last && (is_narrow || !text.ends_with(['\n', '\r'])) {
                is_cut = true;
            } else {
                return Err(stop(error, false));
            }
        }
    }

    /// Recognises a second header, as in concatenated files. A log line with spaces between its
    /// words does not count as one.
    fn header_in(&self, line: &str) -> Option<Header> {
        let header = Header::from_line(line.trim_matches(['\n', '\r', '\u{feff}']))?;
        (header.delimiter != ' ' || header.names.len() == self.header.names.len()).then_some(header)
    }

    /// Whether a `record` that failed to parse was meant as a row: it is not a comment, and has a
    /// number where a row has one.
    fn is_meant_as_row(&self, record: &StringRecord) -> bool {
        let header = self.header;
        let cells: Vec<_> =
            record.iter().filter(|cell| header.delimiter != ' ' || !cell.is_empty()).collect();
        let counters =
            header.labels.iter().filter(|(role, _)| matches!(role, Role::Step | Role::Token));
        let mut columns =
            (counters.map(|(_, at)| at)).chain(header.expert_columns()).chain([&header.layer]);
        let is_number = |cell: &&str| {
            let start = trimmed(cell).trim_start_matches(['[', '-']);
            whole(start).is_some()
                || (cells.len() >= header.names.len() && start.starts_with(char::is_numeric))
        };
        !record.as_slice().trim_start().starts_with('#')
            && columns.any(|&at| cells.get(at).is_some_and(is_number))
    }

    /// Fits a `record` to the header's number of columns, where that is unambiguous: a list that
    /// was written without quotes is joined into one cell again.
    fn fitted(&self, record: &StringRecord) -> Result<StringRecord, TableError> {
        let Header { delimiter, ref names, full_width, ref experts, .. } = *self.header;
        let given: Vec<_> =
            record.iter().filter(|cell| delimiter != ' ' || !cell.is_empty()).collect();
        let (width, mut cells, mut at) = (names.len(), StringRecord::new(), 0);
        let mut spare = given.len().saturating_sub(width);
        while at < given.len() {
            let (mut cell, mut taken) = (given[at].to_owned(), 1);
            if cells.len() + 1 == width
                && matches!(experts, Experts::List(list) if *list == cells.len())
            {
                (cell, taken) = (given[at..].join(","), given.len() - at);
            } else if spare > 0 && is_open(&cell) {
                let parts = &given[at..=at + spare.min(given.len() - at - 1)];
                let closes = |&count: &usize| !is_open(&parts[..count].join(","));
                if let Some(count) = (2..=parts.len().min(MAX_LIST_CELLS)).find(closes) {
                    (cell, taken) = (parts[..count].join(","), count);
                }
            }
            cells.push_field(&cell);
            (at, spare) = (at + taken, spare.saturating_sub(taken - 1));
        }
        let is_harmless = |(at, cell): (usize, &str)| {
            trimmed(cell).is_empty() || (at < full_width && whole(cell).is_none())
        };
        if cells.len() < width || !cells.iter().enumerate().skip(width).all(is_harmless) {
            let advice = if cells.len() > width {
                ": name every column, and quote lists and text"
            } else {
                ""
            };
            return Err(invalid(format!(
                "it has {} cells for {width} columns{advice}",
                cells.len()
            )));
        }
        Ok(cells)
    }

    #[inline]
    fn add(&mut self, cells: &StringRecord) -> Result<(), TableError> {
        let cell = &cells[self.header.layer];
        let layer = whole(cell).map_or_else(|| self.named_layer(cell), Ok)?;
        let layer =
            u16::try_from(layer).map_err(|_| invalid(format!("layer {layer} is out of range")))?;
        let is_list = self.read_ids(cells)?;
        for (at, &(role, column)) in self.header.labels.iter().enumerate() {
            let (cell, label) = (&cells[column], &mut self.rows.labels[at]);
            self.labels[at] = match role {
                Role::Phase | Role::Prefill => i64::from(is_prefill(role, cell)?),
                _ if self.is_numeric[at] => number(cell, &label.name)?,
                // An id such as 12e4 is text.
                Role::Request => {
                    digits(trimmed(cell)).map_or_else(|| label.value_of_text(trimmed(cell)), Ok)?
                }
                _ => whole(cell).map_or_else(|| label.value_of_text(cell.trim()), Ok)?,
            };
        }
        self.rows.add(layer, &self.labels, &self.ids, is_list)
    }

    /// Parses a layer given by name. All names must differ only in their number, or two layers
    /// could be taken for one.
    fn named_layer(&mut self, cell: &str) -> Result<i64, TableError> {
        let is_first = self.rows.len() == 0;
        match numbered_name(cell) {
            Some((layer, name)) if is_first => {
                self.layer_name = Some(name.map(str::to_owned));
                Ok(layer)
            }
            Some((layer, name)) if self.layer_name.as_ref().is_some_and(|first| *first == name) => {
                Ok(layer)
            }
            _ if !is_first && self.layer_name.is_some() => {
                Err(invalid(format!("layer {} is not named like those above it", shown(cell))))
            }
            _ => number(cell, "layer"),
        }
    }

    /// Reads a row's expert ids. Returns whether they are a list, even of one id.
    #[inline]
    fn read_ids(&mut self, cells: &StringRecord) -> Result<bool, TableError> {
        self.ids.clear();
        let mut add = |cell: &str| {
            let id = number(cell, "an expert")?;
            let checked = i32::try_from(id).ok().filter(|&id| id >= -1);
            self.ids.push(checked.ok_or_else(|| invalid(format!("expert {id} is out of range")))?);
            Ok::<_, TableError>(())
        };
        // In a table of lists, `3,0` is a list too, not a number with a decimal comma.
        let is_one = |cell: &str| {
            whole(cell).is_some() && (self.rows.is_per_expert() || !cell.contains(','))
        };
        let is_list = match &self.header.experts {
            &Experts::One(at) if is_one(&cells[at]) => {
                add(&cells[at])?;
                false
            }
            &(Experts::One(at) | Experts::List(at)) => {
                let cell = &cells[at];
                let unclear = || invalid(format!("{} is not one list of experts", shown(cell)));
                list_items(cell).ok_or_else(unclear)?.try_for_each(add)?;
                self.ids.len() > 1 || whole(cell).is_none()
            }
            Experts::Several(columns) => {
                let given = columns.iter().map(|&at| &cells[at]);
                given.filter(|cell| !cell.trim_start().is_empty()).try_for_each(add)?;
                true
            }
        };
        if self.ids.is_empty() { Err(invalid("it names no expert")) } else { Ok(is_list) }
    }
}

#[inline]
fn number(cell: &str, what: &str) -> Result<i64, TableError> {
    whole(cell).ok_or_else(|| invalid(format!("{what} is {}, not a whole number", shown(cell))))
}

fn is_prefill(role: Role, cell: &str) -> Result<bool, TableError> {
    let (name, prefill, decode): (_, &[_], &[_]) = match role {
        Role::Phase => ("phase", &["prefill", "prompt", "extend"], &["decode"]),
        _ => ("prefill", &["true", "yes"], &["false", "no"]),
    };
    let is_among =
        |words: &[&str]| words.iter().any(|word| trimmed(cell).eq_ignore_ascii_case(word));
    match whole(cell) {
        // In a `phase` column 0 is prefill; in a `prefill` column 1 is.
        Some(number @ (0 | 1)) => Ok((number == 0) == (role == Role::Phase)),
        _ if is_among(prefill) => Ok(true),
        _ if is_among(decode) => Ok(false),
        _ => Err(invalid(format!(
            "{name} is {}, not {}, {}, 0 or 1",
            shown(cell),
            prefill[0],
            decode[0]
        ))),
    }
}

#[cold]
#[allow(clippy::needless_pass_by_value, reason = "it is made for map_err")]
fn invalid(cause: impl ToString) -> TableError {
    TableError::Invalid(cause.to_string())
}
