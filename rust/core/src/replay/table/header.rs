//! Finds a table's header line, and infers the role of each column from its name.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::cells::{numbered_name, whole};
use super::error::TableError;

pub(super) const DELIMITERS: [char; 5] = [',', ';', '\t', '|', ' '];
/// How far into a file the header is looked for, and how long it may be.
pub(super) const MAX_LINES_ABOVE: usize = 10_000;
pub(super) const MAX_HEADER_BYTES: usize = 100_000;

/// The meaning of a label column, judging by its name. Its values may still show otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Request,
    Step,
    Token,
    /// "prefill" or "decode".
    Phase,
    /// True or false.
    Prefill,
    /// Which of a token's top-k experts the row names.
    Choice,
    /// Which GPU wrote the row.
    Gpu,
}

/// Lists of column names, in lower case and without punctuation. The likeliest for a role is first.
pub(super) const LAYER_NAMES: &str = "layerindex layeridx layerid layernum layer moelayer";
pub(super) const REQUEST_NAMES: &str = "requestid request reqid req rid promptid seqid sequenceid turn \
                             sequence seq requestidx promptidx seqidx conversationid conversation";
pub(super) const TOKEN_NAMES: &str = "pos position tokenpos tokenposition tokenindex tokenidx tokennum tokenno \
                           tok token tokenid";
pub(super) const STEP_NAMES: &str = "iteration forwardpassid forwardpass stepid stepidx step";
pub(super) const GPU_NAMES: &str =
    "gpu gpuid gpurank dprank tprank eprank localrank device deviceid worker";
const LABEL_NAMES: [(Role, &str); 7] = [
    (Role::Request, REQUEST_NAMES),
    (Role::Step, STEP_NAMES),
    (Role::Token, TOKEN_NAMES),
    (Role::Phase, "phase"),
    (Role::Prefill, "isprefill prefill"),
    (Role::Choice, "k kidx topkidx topkindex topkrank expertrank choice variable slot rank"),
    (Role::Gpu, GPU_NAMES),
];
pub(super) const ONE_EXPERT_NAMES: &str =
    "expert expertid expertidx expertindex selectedexpert routedexpert";
/// `topk` is last because, next to another column of ids, it holds the number k instead.
const LIST_NAMES: &str = "topkids expertids topkindices expertindices topkexperts selectedexperts \
                          routedexperts experts topk";
/// The names of numbered columns such as `expert_0`, one per top-k rank, without the number.
const NUMBERED_NAMES: &str =
    "expert expertid expertidx topexpert topkid topkids topk topid experts e top";

static NUM_EXPERTS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)\b(?:n_experts?|num_experts)"?\s*[=:]\s*(\d+)"#).expect("it is valid")
});

/// Where a row has its expert ids.
#[derive(Clone, Debug)]
pub(super) enum Experts {
    /// One column, whose name suggests a single id.
    One(usize),
    /// One column, whose name suggests a list of ids.
    List(usize),
    /// One column per top-k rank.
    Several(Vec<usize>),
}

/// The positions of a table's columns.
#[derive(Clone, Debug)]
pub(super) struct Header {
    pub delimiter: char,
    /// The normalised column names, up to the last column that has one.
    pub names: Vec<String>,
    /// The number of columns, including unnamed ones at the end.
    pub full_width: usize,
    pub layer: usize,
    pub experts: Experts,
    /// The label columns and their positions. Those of one role are in order of likelihood.
    pub labels: Vec<(Role, usize)>,
    /// Whether the tokens are labelled with their text.
    pub has_token_text: bool,
}

/// A header, where its rows start, and what the lines above it say.
pub(super) struct Found {
    pub header: Header,
    /// The byte at which the rows start.
    pub rows_start: usize,
    /// From a line above, such as `n_expert=128`.
    pub num_experts: Option<u64>,
}

/// Finds the header: the last line that names a layer and an expert column before a row that fits
/// it. Earlier such lines may be titles or log lines. Returns `None` if there is no header, or if
/// the text is JSON.
pub(super) fn find(text: &str) -> Result<Option<Found>, TableError> {
    let (mut candidates, mut num_experts, mut end) = (Vec::<Found>::new(), None, 0);
    let mut has_json = false;
    for line in text.split_inclusive(['\n', '\r']).take(2 * MAX_LINES_ABOVE) {
        end += line.len();
        if line.len() > MAX_HEADER_BYTES {
            has_json = true;
            continue;
        }
        let is_json = line.trim_start().starts_with('{') || line.starts_with("data: {");
        has_json |= is_json;
        let fitting = candidates.iter().enumerate().rev().take(4).find_map(|(at, found)| {
            found.header.delimiter_of(line).filter(|_| !is_json).map(|delimiter| (at, delimiter))
        });
        if let Some((at, delimiter)) = fitting {
            let mut found = candidates.swap_remove(at);
            found.header.delimiter = delimiter;
            return found.header.check().map(|()| Some(found));
        }
        if let Some(header) = Header::from_line(line).filter(|_| !is_json) {
            candidates.push(Found { header, rows_start: end, num_experts });
        } else if let Some(stated) = NUM_EXPERTS.captures(line) {
            num_experts = stated[1].parse().ok();
        }
    }
    Ok(candidates.pop().filter(|_| !has_json))
}

impl Header {
    /// Parses a `line` as a header. Letter case, spaces and punctuation in the names do not matter.
    pub fn from_line(line: &str) -> Option<Self> {
        if line.contains("\":") || !line.to_ascii_lowercase().contains("layer") {
            return None;
        }
        // numpy writes a header as a comment.
        let line = line.trim_start_matches('#');
        DELIMITERS.into_iter().find_map(|delimiter| {
            let mut reader = csv::ReaderBuilder::new()
                .delimiter(delimiter as u8)
                .has_headers(false)
                .from_reader(line.as_bytes());
            let cells = reader.records().next()?.ok()?;
            let cells = cells.iter().filter(|cell| delimiter != ' ' || !cell.is_empty());
            Self::from_names(cells, delimiter)
        })
    }

    pub fn from_names<'a>(cells: impl Iterator<Item = &'a str>, delimiter: char) -> Option<Self> {
        let mut names: Vec<_> = cells.map(plain).collect();
        let full_width = names.len();
        while names.pop_if(|name| name.is_empty()).is_some() {}
        let layer = *positions(&names, LAYER_NAMES).first()?;
        let experts = find_experts(&names)?;
        let labels = LABEL_NAMES.iter().flat_map(|&(role, known)| {
            let is_settled_by_name = !matches!(role, Role::Token | Role::Choice);
            let count = if is_settled_by_name { 1 } else { 3 };
            positions(&names, known).into_iter().take(count).map(move |at| (role, at))
        });
        let labels = labels.collect();
        Some(Self { delimiter, names, full_width, layer, experts, labels, has_token_text: false })
    }

    pub fn expert_columns(&self) -> &[usize] {
        match &self.experts {
            Experts::One(at) | Experts::List(at) => std::slice::from_ref(at),
            Experts::Several(columns) => columns,
        }
    }

    /// The columns that are not the layer, the experts or a label.
    pub fn other_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.names.len()).filter(|at| {
            *at != self.layer
                && !self.expert_columns().contains(at)
                && self.labels.iter().all(|(_, label)| label != at)
        })
    }

    /// Whether `line` looks like a row: it has enough cells (ignoring quoting), and a layer number.
    pub fn fits(&self, line: &str) -> bool {
        let cells = split(line, self.delimiter);
        let is_layer = |cell| whole(cell).is_some() || numbered_name(cell).is_some();
        cells.len() >= self.names.len() && is_layer(cells[self.layer])
    }

    /// The delimiter of `line`, if it is a row. It may differ from the header's, because
    /// `numpy.savetxt` writes whatever header text it was given.
    fn delimiter_of(&self, line: &str) -> Option<char> {
        let (cells, width) = (split(line, self.delimiter), self.names.len());
        let is_shifted =
            cells.len() > width && line.contains(['"', '[', '(']) && self.delimiter != ' ';
        if self.fits(line) || (is_shifted && cells.iter().any(|cell| whole(cell).is_some())) {
            return Some(self.delimiter);
        }
        DELIMITERS.into_iter().find(|&delimiter| {
            let cells = split(line, delimiter);
            cells.len() == width && cells.iter().all(|cell| cell.trim().parse::<f64>().is_ok())
        })
    }

    fn check(&self) -> Result<(), TableError> {
        let (Experts::One(chosen), all) = (&self.experts, positions(&self.names, ONE_EXPERT_NAMES))
        else {
            return Ok(());
        };
        all.iter().find(|&at| at != chosen).map_or(Ok(()), |&other| {
            let (chosen, other) = (&self.names[*chosen], &self.names[other]);
            Err(TableError::Invalid(format!(
                "both its columns '{chosen}' and '{other}' may hold the expert: rename one"
            )))
        })
    }
}

/// A column's name in lower case, without spaces and punctuation.
pub(super) fn plain(cell: &str) -> String {
    cell.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

fn split(line: &str, delimiter: char) -> Vec<&str> {
    line.split(delimiter).filter(|cell| delimiter != ' ' || !cell.trim().is_empty()).collect()
}

/// The positions of the columns with one of the `known` names, in the order of that list.
pub(super) fn positions(names: &[String], known: &str) -> Vec<usize> {
    let columns_of = |wanted| (0..names.len()).filter(move |&at| names[at] == wanted);
    known.split_whitespace().flat_map(columns_of).collect()
}

fn find_experts(names: &[String]) -> Option<Experts> {
    let stems: Vec<_> = names.iter().map(|name| name.replace(char::is_numeric, "")).collect();
    let numbered = |stem: &str| {
        let columns = positions(&stems, stem);
        // pandas renames a second `expert` to `expert.1`, so one of them may have no number.
        (columns.len() > 1 || columns.iter().any(|&at| names[at] != stem)).then_some(columns)
    };
    let numbered = NUMBERED_NAMES.split(' ').filter_map(numbered).rev().max_by_key(Vec::len);
    let one = positions(names, ONE_EXPERT_NAMES).first().copied();
    let list = positions(names, LIST_NAMES).first().copied();
    let is_count = |at: usize| matches!(&*names[at], "topk" | "experts");
    match (one, numbered, list) {
        (Some(at), Some(columns), _) if columns.contains(&at) => Some(Experts::Several(columns)),
        (Some(at), ..) => Some(Experts::One(at)),
        (_, Some(columns), list) if columns.len() > 1 || list.is_none_or(is_count) => {
            Some(Experts::Several(columns))
        }
        (.., Some(at)) => Some(Experts::List(at)),
        // These are the names that pandas' `melt` gives.
        _ => {
            let value = positions(names, "value").first().copied();
            value.filter(|_| !positions(names, "variable").is_empty()).map(Experts::One)
        }
    }
}
