//! Chooses the files that make up a checkpoint, from their names alone.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;

use super::error::{CheckpointError, InFile};
use super::format::PICKLE;
use super::naming::without_digits;
use crate::model::{Fault, fail, listed};

pub(super) const INDEX: &str = "model.safetensors.index.json";
/// Prefixes of files that accompany a model but are not its weights. The dot matches hidden files,
/// such as macOS's `._name` copies.
const COMPANION_PREFIXES: [&str; 7] =
    [".", "adapter", "imatrix", "mtp-", "mtp.", "optimizer", "training"];

/// Chooses among the file `names` of a remote `model`. Returns the name of its index file or, if it
/// has none, the names of all its shards. A `tag` such as `Q4_K_M` selects among GGUF files, which
/// may then be in sub-folders.
pub fn choose_files(
    model: &Path,
    mut names: BTreeSet<String>,
    tag: Option<&str>,
) -> Result<Vec<String>, CheckpointError> {
    let is_gguf = |name: &&String| has_extension(name.as_ref(), "gguf");
    if let Some(tag) = tag {
        let all = listed(first_shards(&names, ".gguf"));
        names = tagged(names.iter().filter(is_gguf), tag);
        if names.is_empty() {
            let cause = format!("it has no GGUF file of the type {tag}; its GGUF files are: {all}");
            return Err(CheckpointError::new(model, cause));
        }
    } else if names.iter().any(|name| !name.contains('/') && is_weights(name)) {
        names.retain(|name| !name.contains('/'));
    }
    let entry = find_entry_file(names.clone()).in_file(model)?;
    let shards = shard_names(&entry).unwrap_or_else(|| sibling_shards(&entry, &names));
    Ok(if shards.is_empty() { vec![entry] } else { shards })
}

fn is_weights(name: &str) -> bool {
    !is_companion(name)
        && ["safetensors", "gguf"].iter().any(|end| has_extension(name.as_ref(), end))
}

/// The `names` that contain `tag` as a whole word, so that `F16` does not match `BF16`.
fn tagged<'a>(names: impl Iterator<Item = &'a String>, tag: &str) -> BTreeSet<String> {
    let words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    names.filter(|name| words(name).contains(&words(tag))).cloned().collect()
}

fn is_companion(name: &str) -> bool {
    let own = name.rsplit('/').next().unwrap_or(name);
    own.contains("mmproj")
        || own.ends_with("imatrix.gguf") && !own.contains('Q')
        || COMPANION_PREFIXES.iter().any(|start| own.starts_with(start))
}

/// One name for each checkpoint whose files have this `ending`.
fn first_shards<'a>(names: &'a BTreeSet<String>, ending: &str) -> Vec<&'a String> {
    let is_one = |name: &&String| !is_companion(name) && name.to_lowercase().ends_with(ending);
    let mut models: Vec<_> = names.iter().filter(is_one).collect();
    models.dedup_by_key(|name| match parse_shard_name(name) {
        Some((stem, count, _)) => (stem.to_owned(), count),
        None if ending == ".safetensors" => (without_digits(name), 0),
        None => (name.clone(), 0),
    });
    models
}

/// The file to open the checkpoint by: its index, its only file or its first shard. Fails unless
/// `names` hold exactly one checkpoint.
#[allow(clippy::needless_pass_by_value, reason = "it is made for and_then")]
pub(super) fn find_entry_file(names: BTreeSet<String>) -> Result<String, Fault> {
    if let Some(usual) = [INDEX, "model.safetensors"].iter().find(|&&name| names.contains(name)) {
        return Ok((*usual).to_owned());
    }
    for ending in [".safetensors.index.json", ".safetensors", ".gguf"] {
        let models = first_shards(&names, ending);
        match models[..] {
            [] => {}
            [only] => return Ok(only.clone()),
            _ => fail!("it holds several checkpoints, so give the path of one: {models:?}"),
        }
    }
    let is_pickle =
        |name: &&String| ["bin", "pt", "pth"].iter().any(|end| has_extension(Path::new(name), end));
    match names.iter().find(is_pickle) {
        Some(name) => fail!("it has only {name:?}; if those are the weights, {PICKLE}"),
        None => fail!("it holds no .safetensors or .gguf file"),
    }
}

/// All safetensors files whose names differ from `name` only in their numbers, `name` included.
/// Empty if there is no other.
pub(super) fn sibling_shards(name: &str, names: &BTreeSet<String>) -> Vec<String> {
    let pattern = without_digits(name);
    let alike: Vec<_> =
        names.iter().filter(|other| without_digits(other) == pattern).cloned().collect();
    if alike.len() > 1 && has_extension(name.as_ref(), "safetensors") { alike } else { Vec::new() }
}

pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().and_then(OsStr::to_str).is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// The stem, count and extension of a name like `stem-00002-of-00005.gguf`.
fn parse_shard_name(name: &str) -> Option<(&str, u16, &str)> {
    let (rest, extension) = name.rsplit_once('.')?;
    let (rest, count) = rest.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let is_number =
        |digits: &str| digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit());
    let count =
        count.parse().ok().filter(|&total| total > 0 && is_number(count) && is_number(number))?;
    Some((stem, count, extension))
}

/// The names of all of a model's shards, if `name` is like `stem-00002-of-00005.gguf`.
pub(super) fn shard_names(name: &str) -> Option<Vec<String>> {
    let (stem, count, extension) = parse_shard_name(name)?;
    Some(
        (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.{extension}")).collect(),
    )
}
