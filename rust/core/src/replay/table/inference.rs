//! Infers how a table's rows form tokens, by trying each candidate grouping and checking it.

use super::error::{TableError, unfit};
use super::grouping::{Grouping, Keyed};
use super::header::Role;
use super::labels::MAX_CHOICES;
use super::rows::Label;

/// A grouping that has passed its checks.
pub(super) struct Reading {
    pub grouping: Grouping,
    /// How many incomplete tokens were dropped from the end of a truncated file.
    pub cut_tokens: usize,
    pub notices: Vec<String>,
    /// The share of its top-k lists that name an expert twice.
    duplicates: f64,
}

/// Groups the rows into tokens. The user's `top_k` is used only where the file is ambiguous.
/// Otherwise the file's own top-k is returned, so that the caller can report a disagreement.
pub(super) fn read(keyed: &Keyed<'_>, top_k: Option<usize>) -> Result<Reading, TableError> {
    let inferred = infer(keyed);
    let Some(top_k) = top_k else { return inferred };
    let is_open = match &inferred {
        // Without token labels, a run of rows may be a batch.
        Ok(reading) => {
            let rows = keyed.rows;
            rows.is_per_expert()
                && rows.label(Role::Token).is_none()
                && (rows.label(Role::Step).is_some() || reading.duplicates > 0.0)
                && reading.grouping.top_k > top_k
                && reading.grouping.apart.is_none()
                && rows.label(Role::Choice).is_none()
        }
        Err(error) => matches!(error, TableError::NeedsTopK { .. }),
    };
    if !is_open {
        return inferred;
    }
    let given = keyed.group(top_k, None).and_then(|grouping| check(keyed, grouping, true));
    given.or(inferred).map_err(|error| match error {
        TableError::NeedsTopK { fact, .. } => {
            TableError::Invalid(format!("{fact}; nor do its rows make tokens of top-{top_k}"))
        }
        other => other,
    })
}

fn infer(keyed: &Keyed<'_>) -> Result<Reading, TableError> {
    let rows = keyed.rows;
    let attempt = |top_k, choice: Option<&Label>| check(keyed, keyed.group(top_k, choice)?, false);
    for choice in rows.labels.iter().filter(|label| label.role == Role::Choice) {
        let top_k = choice.distinct(MAX_CHOICES).map_or(1, |values| values.len());
        if let Ok(reading) = attempt(top_k, Some(choice)) {
            return Ok(reading);
        }
    }
    let (run, total) = (keyed.usual_run(), keyed.usual_total());
    let by_runs = attempt(run, None);
    if !rows.is_per_expert()
        || !rows.has_token_labels()
        || run == total
        || (run > 1 && by_runs.is_ok())
    {
        return by_runs;
    }
    // The rows of one key are not adjacent. Either the file was sorted by something else, or a
    // token counter restarts.
    let by_labels = keyed.group(total, None).and_then(|grouping| check(keyed, grouping, false));
    match (by_runs, by_labels) {
        (Ok(_), Ok(together)) if together.duplicates == 0.0 => Err(TableError::NeedsTopK {
            fact: format!(
                "each token's label is in {total} places, which may be its top-{total}, or {total} requests with top-1"
            ),
            condition: "you know which",
        }),
        (Ok(apart), _) => Ok(apart),
        (_, Ok(together)) if together.duplicates < 0.25 => Ok(together),
        (Err(_), Err(error)) if run == 1 => Err(error),
        (Err(error), _) => Err(error),
    }
}

/// Validates a `grouping`. With `is_given`, the top-k is the user's, and tokens that their labels
/// identify may have fewer experts than that.
fn check(keyed: &Keyed<'_>, mut grouping: Grouping, is_given: bool) -> Result<Reading, TableError> {
    let mut notices = Vec::new();
    let cut_tokens = drop_cut_tokens(keyed, &mut grouping);
    let (layers, top_k) = (keyed.layers.len(), grouping.top_k);
    let row_of = |routing: usize| grouping.first_rows[routing / layers] as usize;

    let is_short = |&count: &u16| (1..top_k).contains(&count.into());
    if let Some(first) = grouping.counts.iter().position(is_short) {
        if !is_given || grouping.has_repeats || !grouping.counts.contains(&(top_k as u16)) {
            return Err(keyed.uneven(
                row_of(first),
                first % layers,
                grouping.counts[first].into(),
                top_k,
            ));
        }
        let count = grouping.counts.iter().filter(|count| is_short(count)).count();
        notices
            .push(format!("in {count} places, a token has fewer than {top_k} experts in a layer"));
    }
    notices.extend(check_layers(keyed, &grouping)?);
    if grouping.has_repeats {
        check_order(keyed, &grouping)?;
    }

    let (duplicates, repeated_ids) = grouping.duplicates();
    let is_guess = keyed.rows.is_per_expert() && !is_given;
    let has_tokens = keyed.rows.label(Role::Token).is_some();
    let fact = format!(
        "read as top-{top_k}, {:.0}% of its tokens' lists name an expert twice",
        (100.0 * duplicates).ceil()
    );
    if is_guess && (repeated_ids >= 0.5 || (!has_tokens && duplicates > 0.25)) {
        return Err(TableError::NeedsTopK { fact, condition: "those are several tokens" });
    } else if repeated_ids >= 0.5 {
        return Err(TableError::Invalid(format!("{fact}: it may hold counts or flags, not ids")));
    } else if is_guess && duplicates > if has_tokens { 0.25 } else { 0.0 } {
        notices.push(format!("{fact}, which no router does: are they rows of several tokens?"));
    }
    Ok(Reading { grouping, cut_tokens, notices, duplicates })
}

/// Whether a token has `top_k` ids in every layer. llama.cpp runs the last layer on only the last
/// token of a prompt.
fn is_whole(keyed: &Keyed<'_>, grouping: &Grouping, token: usize) -> bool {
    let layers = keyed.layers.len();
    match &grouping.counts[token * layers..][..layers] {
        [before @ .., 0] if keyed.is_prefill(grouping.first_rows[token] as usize) => before,
        all => all,
    }
    .iter()
    .all(|&count| usize::from(count) == grouping.top_k)
}

/// Drops the incomplete tokens at the end of a truncated file, and returns how many. There are
/// several if a batch was being written.
fn drop_cut_tokens(keyed: &Keyed<'_>, grouping: &mut Grouping) -> usize {
    let tokens = grouping.tokens();
    let kept =
        (0..tokens).rfind(|&token| is_whole(keyed, grouping, token)).map_or(0, |last| last + 1);
    if kept == 0 || kept == tokens || grouping.last_rows[kept] < grouping.first_rows[tokens - 1] {
        return 0;
    }
    let has_last_row = grouping.last_rows[kept..].contains(&(keyed.rows.len() as u32 - 1));
    if grouping.has_repeats && !has_last_row {
        return 0; // These tokens come from duplicated rows, not from truncation.
    }
    grouping.experts.truncate(kept * keyed.layers.len() * grouping.top_k);
    grouping.counts.truncate(kept * keyed.layers.len());
    grouping.first_rows.truncate(kept);
    grouping.last_rows.truncate(kept);
    tokens - kept
}

/// Checks for tokens with missing layers, and returns a notice about them. A few are allowed, if
/// the labels rule out that another token's rows filled the gap.
fn check_layers(keyed: &Keyed<'_>, grouping: &Grouping) -> Result<Option<String>, TableError> {
    let layers = keyed.layers.len();
    let gap = |token: usize| {
        grouping.counts[token * layers..][..layers].iter().position(|&count| count == 0)
    };
    let lacking = || {
        (0..grouping.tokens())
            .filter(|&token| gap(token).is_some() && !is_whole(keyed, grouping, token))
    };
    let Some(first) = lacking().next() else { return Ok(None) };
    let fact = format!(
        "{} of its {} tokens lack some layer, as {} lacks layer {}",
        lacking().count(),
        grouping.tokens(),
        keyed.token_at(grouping.first_rows[first] as usize),
        keyed.layers[gap(first).unwrap_or(0)],
    );
    let before_the_last = lacking().filter(|&token| gap(token) < Some(layers - 1)).count();
    if grouping.has_repeats && (before_the_last > 0 || !keyed.rows.has_token_labels()) {
        return Err(unfit(fact));
    }
    if 2 * before_the_last > grouping.tokens() {
        return Err(TableError::Invalid(format!("{fact}: its labels do not agree between layers")));
    }
    Ok(Some(fact))
}

/// Where a key stands for several tokens, only the order of the rows tells them apart.
fn check_order(keyed: &Keyed<'_>, grouping: &Grouping) -> Result<(), TableError> {
    let rows = [grouping.out_of_turn, grouping.out_of_layer_order, grouping.apart];
    rows.into_iter().flatten().min().map_or(Ok(()), |row| {
        Err(unfit(format!(
            "its labels do not tell the tokens apart, and {} is out of order",
            keyed.token_at(row)
        )))
    })
}
