//! Parses a cell as a number or a list of numbers, in the forms that programs and spreadsheets
//! write.

/// A cell without the spaces and quotes around it.
pub(super) fn trimmed(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}'))
}

/// The number of a cell that has only digits.
#[inline]
pub(super) fn digits(cell: &str) -> Option<i64> {
    let next =
        |number: i64, byte: u8| byte.is_ascii_digit().then(|| number * 10 + i64::from(byte - b'0'));
    if (1..=18).contains(&cell.len()) { cell.bytes().try_fold(0, next) } else { None }
}

/// Parses a whole number. 7 may be written `7.0`, `7,00`, `7.0e+00`, `np.int64(7)` or `tensor(7,
/// device='cpu')`.
#[inline]
pub(super) fn whole(cell: &str) -> Option<i64> {
    digits(cell).or_else(|| spelled_out(trimmed(cell)))
}

fn spelled_out(text: &str) -> Option<i64> {
    if let Ok(number) = text.parse() {
        return Some(number);
    }
    if let Some((kind, inner)) = text.strip_suffix(')').and_then(|call| call.split_once('(')) {
        return if kind.is_empty() { None } else { inner.split(", d").next()?.parse().ok() };
    }
    // Accept a decimal comma before one or two zeros only: with three it may separate thousands.
    if let Some((number, "0" | "00")) = text.split_once(',') {
        return number.parse().ok();
    }
    let number: f64 = text.parse().ok()?;
    (number.fract() == 0.0 && number.abs() < 2_f64.powi(53)).then_some(number as i64)
}

/// The number in a module's name such as `model.layers.7.mlp`, and the text on either side of it.
pub(super) fn numbered_name(cell: &str) -> Option<(i64, [&str; 2])> {
    let (text, is_digit) = (trimmed(cell), |c: char| c.is_ascii_digit());
    let (start, end) = (text.find(is_digit)?, text.rfind(is_digit)? + 1);
    let number = digits(&text[start..end]).filter(|_| text.starts_with(char::is_alphabetic))?;
    Some((number, [&text[..start], &text[end..]]))
}

/// The items of `3 2`, `3|2`, `[3, 2]`, `(3, 2)` or `tensor([3, 2], device='cpu')`. `None` if a
/// bracket is not closed, or if there are several lists.
pub(super) fn list_items(cell: &str) -> Option<impl Iterator<Item = &str>> {
    let mut text = trimmed(cell);
    if let Some((_, rest)) = text.split_once('[') {
        let (inner, after) = rest.trim_start_matches('[').split_once(']')?;
        if after.contains('[') {
            return None;
        }
        text = inner;
    } else if let Some(rest) = text.strip_prefix(['(', '{']) {
        text = rest.strip_suffix([')', '}'])?;
    }
    let separates = |c: char| c.is_whitespace() || matches!(c, ',' | ';' | '|');
    Some(text.split(separates).filter(|item| !item.is_empty()))
}

/// Whether `text` opens a bracket or a quotation that it does not close.
pub(super) fn is_open(text: &str) -> bool {
    let count = |marks: &[char]| text.matches(marks).count();
    count(&['[', '(', '{']) > count(&[']', ')', '}'])
        || (text.trim_start().starts_with('"') && count(&['"']) % 2 == 1)
}

/// A cell quoted and shortened for an error message.
pub(super) fn shown(cell: &str) -> String {
    let mut characters = cell.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let start: String = characters.by_ref().take(40).collect();
    format!("'{start}{}'", if characters.next().is_some() { "..." } else { "" })
}
