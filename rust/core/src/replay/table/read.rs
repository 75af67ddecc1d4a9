//! The table reader's entry point: from a file's bytes to its routing.

use std::collections::HashSet;

use super::error::{TableError, filled};
use super::grouping::Keyed;
use super::header::{self, Header, Role};
use super::inference::{self, Reading};
use super::rows::Rows;
use super::{labels, order, parse, survey};

/// What the caller knows of a table.
#[derive(Clone, Copy, Debug, Default)]
pub struct TableOptions {
    /// The top-k, which decides how rows form tokens where the file is ambiguous.
    pub top_k: Option<usize>,
    /// The rows were made from JSON records, so messages count rows rather than lines.
    pub is_from_json: bool,
}

/// The routing in a table, in token order.
#[derive(Debug, Default)]
pub struct Table {
    /// The numbers of the layers that have rows.
    pub layers: Vec<u16>,
    /// The number of ids for each token and layer.
    pub top_k: usize,
    /// `[tokens, layers, top_k]`, with -1 where nothing was recorded.
    pub experts: Vec<i32>,
    /// The number of experts in a layer, if a line above the header gives it.
    pub num_experts: Option<u64>,
    /// Each token's step, if the table has steps.
    pub step: Option<Vec<i64>>,
    /// Each token's request, if the table shows requests.
    pub request: Option<Vec<i64>>,
    /// Whether each token belongs to a prompt.
    pub prefill: Vec<bool>,
    /// Warnings about what was dropped or is uncertain.
    pub notices: Vec<String>,
}

/// The positions of the column `names` that the reader recognises. `None` unless they include a
/// layer column and expert columns.
pub fn known_columns(names: &[&str]) -> Option<Vec<usize>> {
    let header = Header::from_names(names.iter().copied(), ',')?;
    let labels = header.labels.iter().map(|(_, at)| at);
    Some(labels.chain(header.expert_columns()).chain([&header.layer]).copied().collect())
}

impl Table {
    /// Reads a table. Returns `None` if the file has no header that names a layer and an expert.
    pub fn read(bytes: &[u8], options: TableOptions) -> Result<Option<Self>, TableError> {
        // The decoder and the CSV parser abort when they cannot allocate, so check first that the
        // memory they may need is available.
        std::hint::black_box(Vec::<u8>::new()).try_reserve_exact(bytes.len().saturating_mul(3))?;
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let Some(mut found) = header::find(&text)? else { return Ok(None) };
        survey::survey(&text[found.rows_start..], &mut found.header)?;
        let place = |at: usize| match lines_above(text.as_bytes(), found.rows_start + at) {
            above if options.is_from_json => format!("row {above}"),
            above => format!("line {}", above + 1),
        };
        let parsed =
            parse::parse(&text[found.rows_start..], &found.header).map_err(|(error, at)| {
                match error {
                    TableError::Invalid(cause) => {
                        TableError::Invalid(format!("{}: {cause}", place(at)))
                    }
                    other => other,
                }
            })?;
        let (mut rows, mut notices) = (parsed.rows, Vec::new());
        if rows.len() == 0 {
            return Err(TableError::Invalid("it has a header but no rows of numbers".into()));
        }
        if let count @ 1.. = parsed.skipped {
            let lines = if count == 1 {
                "line that is not a row,"
            } else {
                "lines that are not rows, the first"
            };
            notices.push(format!("skipped {count} {lines} at {}", place(parsed.first_skipped)));
        }
        drop(text);

        let layers = rows.number_layers();
        labels::settle(&mut rows, layers.len(), &mut notices)?;
        check_is_no_count_table(&rows, &found.header, layers.len())?;
        let read_with = |gpu| {
            let keyed = Keyed::new(&rows, &layers, gpu)?;
            inference::read(&keyed, options.top_k.filter(|&k| k > 0 && gpu.is_none()))
                .map(|reading| (keyed, reading))
        };
        // GPUs have tokens of their own under data parallelism. Otherwise they share each token's rows.
        let by_gpu = rows.label(Role::Gpu).and_then(|gpu| read_with(Some(gpu)).ok());
        let (keyed, mut reading) = by_gpu.map_or_else(|| read_with(None), Ok)?;
        check_is_a_choice(&reading, &found.header)?;

        notices.append(&mut reading.notices);
        if options.top_k.is_none() && reading.grouping.top_k == 1 {
            notices.extend(doubt_about_top_1(&rows, &found.header));
        }
        match (reading.cut_tokens, parsed.is_cut) {
            (0, false) => {}
            (0, true) => notices.push("it is cut short: dropped its last row".into()),
            (1, _) => notices.push("it is cut short: dropped its last token".into()),
            (count, _) => notices.push(format!("it is cut short: dropped its last {count} tokens")),
        }
        Ok(Some(Self {
            num_experts: found.num_experts,
            notices,
            ..Self::in_order(&keyed, reading)?
        }))
    }

    fn in_order(
        keyed: &Keyed<'_>,
        Reading { mut grouping, .. }: Reading,
    ) -> Result<Self, TableError> {
        if let Some(order) = order::by_labels(keyed, &grouping) {
            let width = keyed.layers.len() * grouping.top_k;
            let mut sorted = filled(0, grouping.experts.len())?;
            for (ids, token) in sorted.chunks_mut(width).zip(&order) {
                ids.copy_from_slice(&grouping.experts[token * width..][..width]);
            }
            grouping.experts = sorted;
            grouping.first_rows = order.iter().map(|&token| grouping.first_rows[token]).collect();
        }
        let rows = &grouping.first_rows;
        Ok(Self {
            layers: keyed.layers.to_vec(),
            top_k: grouping.top_k,
            step: order::numbers(keyed, rows, Role::Step),
            request: order::requests(keyed, rows),
            prefill: rows.iter().map(|&row| keyed.is_prefill(row as usize)).collect(),
            experts: grouping.experts,
            ..Self::default()
        })
    }
}

/// The number of lines above the first non-empty line at or after byte `start`.
fn lines_above(text: &[u8], start: usize) -> usize {
    let start = start + text[start..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
    let ends_line =
        |&at: &usize| text[at] == b'\n' || (text[at] == b'\r' && text.get(at + 1) != Some(&b'\n'));
    (0..start).filter(ends_line).count()
}

/// Refuses a table of per-expert counts. Such a table has no token labels, and names each expert of
/// a layer once, or each layer once.
fn check_is_no_count_table(rows: &Rows, header: &Header, layers: usize) -> Result<(), TableError> {
    let has_tokens = rows.has_token_labels() || rows.label(Role::Choice).is_some();
    let is_counts = if rows.is_per_expert() {
        let mut seen = HashSet::new();
        header.other_columns().next().is_some()
            && (0..rows.len())
                .take(1 << 20)
                .all(|row| seen.insert((rows.layers[row], rows.ids(row)[0])))
    } else {
        rows.len() == layers
    };
    if is_counts && !has_tokens && rows.id_count() >= 4 * layers {
        return Err(TableError::Counts);
    }
    Ok(())
}

/// A notice for a table that was read as top-1 but has a column with an unknown name. That column
/// may hold the rest of the top-k, or the only token label.
fn doubt_about_top_1(rows: &Rows, header: &Header) -> Option<String> {
    let mut names = header.other_columns().map(|at| &header.names[at]);
    let name = names.find(|name| name.contains("expert") || !rows.has_token_labels())?;
    Some(format!("read it as top-1, without its column '{name}': give the top-k if that is wrong"))
}

/// Refuses tables of per-step counts or router scores, which have a row for every expert.
fn check_is_a_choice(reading: &Reading, header: &Header) -> Result<(), TableError> {
    let (grouping, mut seen) = (&reading.grouping, HashSet::new());
    let has_few = grouping.experts.iter().all(|&id| {
        seen.insert(id);
        seen.len() <= grouping.top_k
    });
    if has_few
        && grouping.top_k >= 4
        && grouping.tokens() > 1
        && header.other_columns().next().is_some()
    {
        return Err(TableError::AllExperts(grouping.top_k));
    }
    Ok(())
}
