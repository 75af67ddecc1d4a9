//! Which of a folder's files make its checkpoint, by their names alone.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;

use super::error::{CheckpointError, InFile};
use super::format::PICKLE;
use super::naming::without_digits;
use crate::model::{Fault, fail, listed};

pub(super) const INDEX: &str = "model.safetensors.index.json";
/// Files that start like this come with a model. Hidden ones include macOS's `._name` copies.
const COMPANIONS: [&str; 7] = [".", "adapter", "imatrix", "mtp-", "mtp.", "optimizer", "training"];

/// Of the files of a `model` that is elsewhere, the names of its index, or else of all its shards.
/// A `tag` such as `Q4_K_M` chooses among GGUF files, which may then be in sub-folders.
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
    let entry = entry_among(names.clone()).in_file(model)?;
    let shards = split_names(&entry).unwrap_or_else(|| fellow_shards(&entry, &names));
    Ok(if shards.is_empty() { vec![entry] } else { shards })
}

fn is_weights(name: &str) -> bool {
    !is_companion(name)
        && ["safetensors", "gguf"].iter().any(|end| has_extension(name.as_ref(), end))
}

/// The `names` that have this `tag` as a word of their own: `F16` is not `BF16`.
fn tagged<'a>(names: impl Iterator<Item = &'a String>, tag: &str) -> BTreeSet<String> {
    let words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
    names.filter(|name| words(name).contains(&words(tag))).cloned().collect()
}

fn is_companion(name: &str) -> bool {
    let own = name.rsplit('/').next().unwrap_or(name);
    own.contains("mmproj")
        || own.ends_with("imatrix.gguf") && !own.contains('Q')
        || COMPANIONS.iter().any(|start| own.starts_with(start))
}

/// One name for each checkpoint whose files have this `ending`.
fn first_shards<'a>(names: &'a BTreeSet<String>, ending: &str) -> Vec<&'a String> {
    let is_one = |name: &&String| !is_companion(name) && name.to_lowercase().ends_with(ending);
    let mut models: Vec<_> = names.iter().filter(is_one).collect();
    models.dedup_by_key(|name| match split_parts(name) {
        Some((stem, count, _)) => (stem.to_owned(), count),
        None if ending == ".safetensors" => (without_digits(name), 0),
        None => (name.clone(), 0),
    });
    models
}

/// The one file that stands for the checkpoint among these `names`.
#[allow(clippy::needless_pass_by_value, reason = "it is made for and_then")]
pub(super) fn entry_among(names: BTreeSet<String>) -> Result<String, Fault> {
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

/// If `name` is of safetensors and others differ from it only in their numbers: all of them.
pub(super) fn fellow_shards(name: &str, names: &BTreeSet<String>) -> Vec<String> {
    let pattern = without_digits(name);
    let alike: Vec<_> =
        names.iter().filter(|other| without_digits(other) == pattern).cloned().collect();
    if alike.len() > 1 && has_extension(name.as_ref(), "safetensors") { alike } else { Vec::new() }
}

pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().and_then(OsStr::to_str).is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// The stem, count and extension of a name like `stem-00002-of-00005.gguf`.
fn split_parts(name: &str) -> Option<(&str, u16, &str)> {
    let (rest, extension) = name.rsplit_once('.')?;
    let (rest, count) = rest.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let is_number =
        |digits: &str| digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit());
    let count =
        count.parse().ok().filter(|&total| total > 0 && is_number(count) && is_number(number))?;
    Some((stem, count, extension))
}

/// The names of all shards, if `name` is that of one.
pub(super) fn split_names(name: &str) -> Option<Vec<String>> {
    let (stem, count, extension) = split_parts(name)?;
    Some(
        (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.{extension}")).collect(),
    )
}
