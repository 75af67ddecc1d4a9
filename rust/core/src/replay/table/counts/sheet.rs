//! Finds where a table of counts starts, and splits it into rows of cells.

use csv::ReaderBuilder;

use super::columns::is_header;
use super::numbers::is_number;
use crate::replay::table::cells::{numbered_name, shown, trimmed};
use crate::replay::table::error::TableError;
use crate::replay::table::header::{Header, MAX_HEADER_BYTES, MAX_LINES_ABOVE, plain};

/// The comma comes late, as it may also be part of a number.
const DELIMITERS: [char; 5] = [';', '\t', '|', ',', ' '];

/// A table's text, from its header or first row on.
pub(super) struct Sheet<'a> {
    /// The header's cells. Empty if the table has only numbers.
    pub header: Vec<String>,
    pub delimiter: char,
    /// The number of lines above `body`.
    lines_above: usize,
    /// The text below the header.
    body: &'a str,
    pub is_from_json: bool,
}

pub(super) struct Row {
    pub line: usize,
    pub cells: Vec<String>,
}

impl<'a> Sheet<'a> {
    /// Passes over titles and log lines. The header is the last line that may be one before the
    /// first row. Returns `None` if the text has no table.
    pub fn find(text: &'a str, is_from_json: bool) -> Result<Option<Self>, TableError> {
        let (mut found, mut above, mut start) = (None::<Self>, Vec::new(), 0);
        for (at, line) in text.split_inclusive('\n').take(MAX_LINES_ABOVE).enumerate() {
            let rest = &text[start..];
            start += line.len();
            if line.len() > MAX_HEADER_BYTES
                || line.trim_start_matches("data:").trim().starts_with('{')
            {
                return Ok(None);
            }
            let sheet = |header, delimiter, lines_above, body| Self {
                header,
                delimiter,
                lines_above,
                body,
                is_from_json,
            };
            // numpy writes a header as a comment.
            let splits = DELIMITERS.map(|mark| (mark, split(line.trim_start_matches('#'), mark)));
            let is_numbers =
                |cells: &[String]| cells.len() > 1 && cells.iter().all(|cell| is_number(cell));
            let header = splits
                .iter()
                .find(|(_, cells)| is_header(cells) && (found.is_none() || !is_numbers(cells)));
            if let Some((delimiter, cells)) = header {
                found = Some(sheet(cells.clone(), *delimiter, at + 1, &text[start..]));
            } else if is_comment(line) {
                above.push((at + 1, line));
            } else if let Some(found) = found.as_mut() {
                // numpy writes the header as it was given, whatever the rows' delimiter.
                let width = found.header.len();
                let other =
                    splits.iter().find(|(_, cells)| cells.len() == width && is_numbers(cells));
                found.delimiter = other.map_or(found.delimiter, |(delimiter, _)| *delimiter);
                let cells = split(line, found.delimiter);
                let has_number = |cell: &String| is_number(cell) || numbered_name(cell).is_some();
                if 2 * cells.len() > width && cells.iter().any(has_number) {
                    break;
                }
            } else if let Some((delimiter, cells)) =
                splits.iter().find(|(_, cells)| is_numbers(cells))
            {
                check_are_titles(&above, *delimiter, cells.len())?;
                return Ok(Some(sheet(Vec::new(), *delimiter, at, rest)));
            } else if !line.trim().is_empty() {
                above.push((at + 1, line));
            }
        }
        Ok(found)
    }

    /// The rows, without blank ones and comments. Those of a wrong width are not refused yet.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let numbered = (self.lines_above + 1..).zip(self.body.lines());
        numbered.filter(|(_, text)| !is_comment(text)).filter_map(move |(line, text)| {
            let mut cells = all_cells(text, self.delimiter);
            while cells.len() > self.header.len() && cells.pop_if(|cell| cell.is_empty()).is_some()
            {
            }
            let is_rule = |cell: &String| {
                cell.is_empty() || cell.len() > 1 && cell.chars().all(|c| "-=:+".contains(c))
            };
            (!cells.iter().all(is_rule)).then_some(Row { line, cells })
        })
    }

    /// Whether a `row` is the header again, as in concatenated files.
    pub fn is_header_again(&self, row: &Row) -> bool {
        row.cells.iter().map(|cell| plain(cell)).eq(self.header.iter().map(|cell| plain(cell)))
    }

    /// Whether the reader of traces knows the header's names.
    pub fn may_be_trace(&self) -> bool {
        Header::from_names(self.header.iter().map(String::as_str), ',').is_some()
    }

    /// A `line`, as messages name it.
    pub fn place(&self, line: usize) -> String {
        if self.is_from_json {
            format!("record {}", line - usize::from(!self.header.is_empty()))
        } else {
            format!("line {line}")
        }
    }

    /// An error about one line.
    pub fn fault(&self, line: usize, cause: impl std::fmt::Display) -> TableError {
        TableError::Invalid(format!("{}: {cause}", self.place(line)))
    }
}

/// A spreadsheet's error, such as `#DIV/0!` or `#####`, is no comment.
fn is_comment(line: &str) -> bool {
    let Some(rest) = line.trim_start().strip_prefix('#') else { return line.starts_with("```") };
    let word = rest.split(DELIMITERS).next().unwrap_or_default();
    let is_overflow = word.starts_with("##")
        && word.chars().all(|c| c == '#')
        && rest.contains(|c: char| c.is_ascii_digit())
        && !rest.contains(char::is_alphabetic);
    !(word.ends_with(['!', '?']) || word == "N/A" || is_overflow)
}

/// Refuses a line above a table of bare numbers that may be its header, or a damaged row.
fn check_are_titles(
    above: &[(usize, &str)],
    delimiter: char,
    width: usize,
) -> Result<(), TableError> {
    for (at, &(number, line)) in above.iter().enumerate().rev() {
        let cells = split(line.trim_start_matches('#'), delimiter);
        let numbers = cells.iter().filter(|cell| is_number(cell)).count();
        let is_row = !is_comment(line) && numbers > 1 && 2 * numbers > cells.len();
        if is_row || at + 1 == above.len() && cells.len() == width {
            let advice = match cells.iter().find(|cell| !is_number(cell)) {
                Some(odd) if is_row && cells.windows(2).all(|pair| pair != ["0", "1"]) => {
                    format!("{} is no count", shown(odd))
                }
                _ => "a header is `layer,expert,count`, or `layer,0,1,...` with a row for each layer and a column for each expert".into(),
            };
            return Err(TableError::Invalid(format!(
                "line {number} is neither numbers nor a header: {advice}"
            )));
        }
    }
    Ok(())
}

/// A line's cells, without empty ones at its end.
fn split(line: &str, delimiter: char) -> Vec<String> {
    let mut cells = all_cells(line, delimiter);
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    cells
}

/// Each line is split by itself, so that a stray quote cannot swallow the rows below it.
fn all_cells(line: &str, delimiter: char) -> Vec<String> {
    let is_kept = |cell: &&str| delimiter != ' ' || !cell.is_empty();
    let own = |cell: &str| trimmed(cell).to_owned();
    if !line.contains('"') {
        return line.split(delimiter).filter(is_kept).map(own).collect();
    }
    let mut builder = ReaderBuilder::new();
    let mut reader =
        builder.delimiter(delimiter as u8).has_headers(false).from_reader(line.as_bytes());
    let record = reader.records().flatten().next().unwrap_or_default();
    record.iter().filter(is_kept).map(own).collect()
}
