//! Works out what each column of a table of counts holds, from its name.

use crate::replay::table::cells::{digits, shown};
use crate::replay::table::error::TableError;
use crate::replay::table::header::{
    GPU_NAMES, Header, LAYER_NAMES, ONE_EXPERT_NAMES, STEP_NAMES, TOKEN_NAMES, plain, positions,
};

/// Names that only tables of counts use, beside those of traces.
const MORE_LAYER_NAMES: &str = "moelayerid moelayeridx moelayerindex moelayernum";
const MORE_EXPERT_NAMES: &str = "logicalexpert logicalexpertid logicalexpertidx logicalexpertindex";
const MORE_STEP_NAMES: &str =
    "stepindex iter iterid iteridx iterationid iterationidx window windowid windowidx";
const MORE_GPU_NAMES: &str = "rank rankid globalrank workerid node nodeid host hostname";

/// Where a table has its counts.
pub(super) enum Counts {
    /// A row for each layer and expert. `count` is `None` if no column is named like one.
    Long { expert: usize, count: Option<usize> },
    /// A row for each layer. For each heading such as `7` or `expert_7`: its number and its column,
    /// in order of number.
    Wide(Vec<(i64, usize)>),
}

pub(super) struct Columns {
    pub layer: Option<usize>,
    pub step: Option<usize>,
    /// A column that is named like a trace's tokens.
    pub token: Option<usize>,
    /// The columns that say which GPU or host counted the row.
    pub gpus: Vec<usize>,
    pub counts: Counts,
}

/// Whether these `cells` name the columns of counts, or those of a trace.
pub(super) fn is_header(cells: &[String]) -> bool {
    let names: Vec<_> = cells.iter().map(|cell| plain(cell)).collect();
    let numbered = numbered(cells);
    let has_layer = !layers(&names).is_empty();
    // Without a layer's column, the numbers themselves must show that they are headings.
    let has_only_experts =
        numbered.len() + usize::from(names.first().is_some_and(String::is_empty)) == names.len()
            && (numbered.iter().all(|&(_, at)| digits(&cells[at]).is_none())
                || numbered.len() > 2
                    && numbered.iter().map(|&(number, _)| number).eq(0..numbered.len() as i64)
                    && numbered.is_sorted_by_key(|&(_, at)| at));
    (numbered.len() > 1 && (has_layer || has_only_experts))
        || (has_layer && !experts(&names).is_empty())
        || Header::from_names(cells.iter().map(String::as_str), ',').is_some()
}

/// Whether these column `names` may be those of a table of counts.
pub fn names_counts(names: &[String]) -> bool {
    let plain: Vec<_> = names.iter().map(|name| plain(name)).collect();
    let is_long = !experts(&plain).is_empty() && plain.iter().any(|name| is_count(name));
    !layers(&plain).is_empty() && (is_long || numbered(names).len() > 1)
}

impl Columns {
    /// Returns `None` for a header that only a trace can have. Two columns for one role are an error.
    pub fn of(header: &[String], may_be_trace: bool) -> Result<Option<Self>, TableError> {
        let names: Vec<_> = header.iter().map(|cell| plain(cell)).collect();
        let only = |what, columns: Vec<usize>| match columns[..] {
            [first, second, ..] => Err(TableError::Invalid(format!(
                "both its columns {} and {} may hold the {what}: remove or rename one",
                shown(&header[first]),
                shown(&header[second])
            ))),
            _ => Ok(columns.first().copied()),
        };
        let token = positions(&names, TOKEN_NAMES).first().copied();
        let counted: Vec<_> = (0..names.len()).filter(|&at| is_count(&names[at])).collect();
        let (experts, numbered) = (experts(&names), numbered(header));
        let is_long = !experts.is_empty();
        let gpus = [positions(&names, GPU_NAMES), positions(&names, MORE_GPU_NAMES)].concat();
        let is_uncounted = counted.is_empty() && (gpus.is_empty() || token.is_some());
        if may_be_trace && (if is_long { is_uncounted } else { numbered.len() < 2 }) {
            return Ok(None);
        }
        // A trace may have several columns that are named like these.
        let is_likely_trace = may_be_trace && (token.is_some() || is_long && counted.is_empty());
        let only = |what, columns: Vec<usize>| {
            if is_likely_trace { Ok(columns.first().copied()) } else { only(what, columns) }
        };
        let counts = match only("expert", experts)? {
            Some(expert) => Counts::Long { expert, count: only("counts", counted)? },
            None => Counts::Wide(numbered),
        };
        // pandas gives its index no heading.
        let layer = only("layer", layers(&names))?.or(names[0].is_empty().then_some(0));
        let step = only(
            "step",
            [positions(&names, STEP_NAMES), positions(&names, MORE_STEP_NAMES)].concat(),
        )?;
        Ok(Some(Self { layer, step, token, gpus, counts }))
    }

    /// The columns, of `width` in all, that have none of these roles.
    pub fn others(&self, width: usize) -> Vec<usize> {
        let mut is_other = vec![true; width];
        let own = match &self.counts {
            Counts::Long { expert, count } => count.iter().chain([expert]).copied().collect(),
            Counts::Wide(experts) => experts.iter().map(|&(_, at)| at).collect::<Vec<_>>(),
        };
        for &at in own.iter().chain(&self.layer).chain(&self.step).chain(&self.gpus) {
            is_other[at] = false;
        }
        (0..width).filter(|&at| is_other[at]).collect()
    }
}

fn layers(names: &[String]) -> Vec<usize> {
    [positions(names, LAYER_NAMES), positions(names, MORE_LAYER_NAMES)].concat()
}

fn experts(names: &[String]) -> Vec<usize> {
    [positions(names, ONE_EXPERT_NAMES), positions(names, MORE_EXPERT_NAMES)].concat()
}

/// Whether a name is one like `count`, `num_tokens` or `total_expert_load`. pandas renames a second
/// `count` to `count.1`.
fn is_count(name: &str) -> bool {
    let name = name.trim_end_matches(char::is_numeric);
    let without = |name: &str, starts: [&str; 3]| -> Vec<String> {
        let rests = starts.iter().filter_map(|start| name.strip_prefix(start));
        rests.chain([name]).map(String::from).collect()
    };
    let stems = without(name, ["total", "num", "n"]);
    let mut stems = stems.iter().flat_map(|stem| without(stem, ["token", "logical", "expert"]));
    matches!(name, "freq" | "frequency" | "n" | "total" | "usage")
        || stems.any(|stem| {
            matches!(
                &*stem,
                "count" | "counts" | "load" | "loads" | "tokens" | "hits" | "activations"
            )
        })
}

fn numbered(cells: &[String]) -> Vec<(i64, usize)> {
    let number = |cell: &String| {
        let name = plain(cell);
        // `plain` would also make a whole number of 1.5 or -1.
        digits(name.strip_prefix("expert").or(name.strip_prefix('e')).unwrap_or(cell))
    };
    let mut numbered: Vec<_> =
        cells.iter().enumerate().filter_map(|(at, cell)| Some((number(cell)?, at))).collect();
    numbered.sort_unstable();
    numbered
}
