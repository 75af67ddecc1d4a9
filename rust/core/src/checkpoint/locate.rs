//! From the path that a user gives to the files of a checkpoint.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::error::{CheckpointError, Fault, InFile, fail};
use super::format::{PICKLE, describe_foreign, is_lfs_pointer};
use super::hints::Hints;

const INDEX: &str = "model.safetensors.index.json";
const MOST_JSON_BYTES: u64 = 200 << 20;

/// The files of a checkpoint. Links are not resolved: in a Hub cache they lead out of the folder.
pub(super) struct Files {
    pub folder: PathBuf,
    pub shards: Vec<PathBuf>,
    pub index: Option<Index>,
}

pub(super) struct Index {
    pub path: PathBuf,
    /// By tensor name: its file, within the folder.
    pub weight_map: HashMap<String, String>,
}

impl Files {
    /// Finds the checkpoint that `path` is, holds, or is a shard of.
    pub fn find(path: &Path) -> Result<Self, CheckpointError> {
        let path = &std::path::absolute(path).in_file(path)?;
        if fs::metadata(path).in_file(path)?.is_dir() {
            return Self::find(&entry_in(path).in_file(path)?);
        }
        let folder = path.parent().unwrap_or(path).to_owned();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name == "config.json" {
            return Self::find(&folder);
        }
        if has_extension(path, "json") {
            return Self::from_index(folder, path).in_file(path);
        }
        let Some(names) = split_names(&name) else {
            return Ok(Self { folder, shards: vec![path.clone()], index: None });
        };
        if has_extension(path, "safetensors") && folder.join(INDEX).exists() {
            let indexed = Self::find(&folder.join(INDEX))?;
            if indexed.shards.contains(path) {
                return Ok(indexed);
            }
        }
        let shards = names.into_iter().map(|name| folder.join(name)).collect();
        Ok(Self { folder, shards, index: None })
    }

    fn from_index(folder: PathBuf, path: &Path) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        struct Json {
            weight_map: HashMap<String, String>,
        }
        let Json { weight_map } = parse(&read_text(path)?)?;
        let mut shards = Vec::new();
        for name in weight_map.values().collect::<BTreeSet<_>>() {
            let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            if !Path::new(name).components().all(stays_inside) {
                fail!("it names the shard {name:?}, which is outside its folder");
            }
            shards.push(folder.join(name));
        }
        Ok(Self { folder, shards, index: Some(Index { path: path.to_owned(), weight_map }) })
    }

    /// What the folder's `config.json` says, if there is one.
    pub fn config_hints(&self) -> Result<Hints, CheckpointError> {
        let path = self.folder.join("config.json");
        if !path.exists() {
            return Ok(Hints::default());
        }
        // Python writes these words, which JSON lacks. No key that is read here can hold one.
        let plain = |text: String| {
            ["-Infinity", "Infinity", "NaN"]
                .iter()
                .fold(text, |text, word| text.replace(word, "null"))
        };
        Ok(Hints::from_config(
            &read_text(&path).and_then(|text| parse(&plain(text))).in_file(&path)?,
        ))
    }
}

/// The one file or folder inside `folder` that stands for its checkpoint.
fn entry_in(folder: &Path) -> Result<PathBuf, Fault> {
    if let Ok(revision) = fs::read_to_string(folder.join("refs/main"))
        && !revision.trim().is_empty()
        && revision.trim().chars().all(|c| c.is_ascii_alphanumeric())
    {
        return Ok(folder.join("snapshots").join(revision.trim()));
    }
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        names.insert(entry?.file_name().to_string_lossy().into_owned());
    }
    // Hidden files include the `._name` copies that macOS leaves on other file systems.
    names.retain(|name| {
        !name.starts_with('.') && !name.contains("mmproj") && !name.starts_with("adapter")
    });
    if let Some(usual) = [INDEX, "model.safetensors"].iter().find(|&&name| names.contains(name)) {
        return Ok(folder.join(usual));
    }
    for ending in [".safetensors.index.json", ".safetensors", ".gguf"] {
        let mut models: Vec<_> =
            names.iter().filter(|name| name.to_lowercase().ends_with(ending)).collect();
        models.dedup_by_key(|name| {
            split_parts(name).map_or((name.as_str(), 0), |(stem, count, _)| (stem, count))
        });
        match models[..] {
            [] => {}
            [only] => return Ok(folder.join(only)),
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

fn has_extension(path: &Path, extension: &str) -> bool {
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
fn split_names(name: &str) -> Option<Vec<String>> {
    let (stem, count, extension) = split_parts(name)?;
    Some(
        (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.{extension}")).collect(),
    )
}

/// A JSON file's text, from UTF-8, or from UTF-16 with a byte order mark as Windows tools write it.
fn read_text(path: &Path) -> Result<String, Fault> {
    let mut bytes = Vec::new();
    let file = super::shard::open_regular(path)?;
    if file.metadata()?.len() > MOST_JSON_BYTES {
        fail!("it is too large for a JSON file of a checkpoint");
    }
    (&file).read_to_end(&mut bytes)?;
    if bytes.is_empty() || is_lfs_pointer(&bytes) {
        return Err(describe_foreign(&bytes).into());
    }
    let from_utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    Ok(match bytes[..] {
        [0xFF, 0xFE, ..] => from_utf16(u16::from_le_bytes),
        [0xFE, 0xFF, ..] => from_utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(&bytes).into_owned(),
    })
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Fault> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("its JSON is not valid: {error}").into())
}
