//! Parses counts as spreadsheets write them: with either decimal mark, and in groups of thousands.

use crate::replay::table::cells::shown;

/// Marks between groups of digits that are never decimal marks.
const SPACERS: [char; 5] = ['\'', '\u{2019}', ' ', '\u{a0}', '\u{202f}'];

/// Whether a cell is a number with one of the two decimal marks.
pub(super) fn is_number(cell: &str) -> bool {
    parse(cell, '.').or_else(|| parse(cell, ',')).is_some()
}

fn parse(cell: &str, decimal_mark: char) -> Option<f64> {
    if decimal_mark == '.'
        && let Ok(number) = cell.parse()
    {
        return Some(number);
    }
    let (whole, fraction) = cell.split_once(decimal_mark).unwrap_or((cell, ""));
    let is_mark = |c: char| matches!(c, '.' | ',') || SPACERS.contains(&c);
    if let Some((first, rest)) = whole.split_once(is_mark) {
        let is_grouped = (1..=3).contains(&first.len())
            && !first.starts_with('0')
            && rest.split(is_mark).all(|group| group.len() == 3);
        if !is_grouped {
            return None;
        }
    }
    let whole = whole.replace(is_mark, "");
    if fraction.is_empty() { whole } else { format!("{whole}.{fraction}") }.parse().ok()
}

/// Parses all of a table's counts with one decimal mark. An error has the index of its cell.
pub(super) fn counts(cells: &[&str], delimiter: char) -> Result<Vec<f64>, (usize, String)> {
    let mark = decimal_mark(cells, delimiter)?;
    let count = |(at, cell): (usize, &&str)| match parse(cell, mark) {
        Some(count) if (0.0..=f64::MAX).contains(&count) => Ok(count),
        Some(_) => Err((at, format!("the count must be finite and not negative, got {cell}"))),
        None if is_number(cell) => Err((
            at,
            format!("the count is {}, but others have the decimal mark '{mark}'", shown(cell)),
        )),
        None => Err((at, format!("the count is {}, not a number", shown(cell)))),
    };
    cells.iter().enumerate().map(count).collect()
}

fn decimal_mark(cells: &[&str], delimiter: char) -> Result<char, (usize, String)> {
    let is_marked = |cell: &&str| cell.contains(['.', ',']);
    let proof = |cell: &&str| match (parse(cell, '.'), parse(cell, ',')) {
        (Some(_), None) => Some('.'),
        (None, Some(_)) => Some(','),
        _ => None,
    };
    if let Some(mark) = cells.iter().filter(|cell| is_marked(cell)).find_map(proof) {
        return Ok(mark);
    }
    // What is left is like 1.234 or 1,234.
    let Some(at) = cells.iter().position(|cell| is_marked(cell) && is_number(cell)) else {
        return Ok('.');
    };
    let mark = if cells[at].contains('.') { '.' } else { ',' };
    let plain = cells.iter().filter(|cell| !is_marked(cell)).filter_map(|cell| parse(cell, '.'));
    let largest_plain = plain.fold(0.0, f64::max);
    let is_uniform = !cells.iter().any(|cell| cell.contains(other(mark)));
    // If every count has the mark, the two readings differ only in scale. Otherwise, points group
    // thousands only where the comma is the decimal mark, and there semicolons separate the cells.
    let is_grouping = largest_plain < 1000.0 && (mark == ',' || delimiter == ';');
    if is_uniform && (largest_plain == 0.0 || is_grouping) {
        return Ok(other(mark));
    }
    let cause = "may have decimals or a thousands mark: save the counts as plain numbers";
    Err((at, format!("the count {} {cause}", shown(cells[at]))))
}

fn other(mark: char) -> char {
    if mark == '.' { ',' } else { '.' }
}
