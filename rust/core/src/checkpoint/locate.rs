//! From the path that a user gives to the files of a checkpoint.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::error::{CheckpointError, InFile};
use super::format::{PICKLE, is_lfs_pointer};
use super::json;
use super::shard::open_regular;
use crate::model::{Fault, Hints, fail};

const INDEX: &str = "model.safetensors.index.json";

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
        let Json { weight_map } = json::read(path)?;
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
        Ok(Hints::from_config(&json::read_config(&path).in_file(&path)?))
    }
}

/// The configuration to estimate from, where `path` does not open as a checkpoint: itself, if it is
/// one, or that of a folder whose weights are still to be downloaded.
pub(super) fn bare_config(path: &Path) -> Option<PathBuf> {
    let is_index = path.to_string_lossy().ends_with(".index.json");
    if has_extension(path, "json") && !is_index {
        return Some(path.to_owned());
    }
    let folder = if is_index {
        path.parent()?.to_owned()
    } else {
        snapshot_in(path).unwrap_or(path.to_owned())
    };
    let has_weights = |file: PathBuf| {
        let mut start = [0; 64];
        ["safetensors", "gguf"].iter().any(|ending| has_extension(&file, ending))
            && !open_regular(&file)
                .is_ok_and(|mut file| file.read(&mut start).is_ok() && is_lfs_pointer(&start))
    };
    let config = folder.join("config.json");
    let mut files = fs::read_dir(std::path::absolute(&config).ok()?.parent()?).ok()?.flatten();
    (config.exists() && !files.any(|file| has_weights(file.path()))).then_some(config)
}

/// The current snapshot, if `folder` is a model's in a Hub cache.
fn snapshot_in(folder: &Path) -> Option<PathBuf> {
    let revision = fs::read_to_string(folder.join("refs/main")).ok()?;
    let revision = revision.trim();
    let is_hash = !revision.is_empty() && revision.chars().all(|c| c.is_ascii_alphanumeric());
    is_hash.then(|| folder.join("snapshots").join(revision))
}

/// The one file or folder inside `folder` that stands for its checkpoint.
fn entry_in(folder: &Path) -> Result<PathBuf, Fault> {
    if let Some(snapshot) = snapshot_in(folder) {
        return Ok(snapshot);
    }
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        names.insert(entry?.file_name().to_string_lossy().into_owned());
    }
    Ok(folder.join(entry_among(names)?))
}

/// Of the files of a `model` that is elsewhere, the names of its index, or else of all its shards.
pub fn choose_files(model: &Path, names: BTreeSet<String>) -> Result<Vec<String>, CheckpointError> {
    let entry = entry_among(names).in_file(model)?;
    Ok(split_names(&entry).unwrap_or_else(|| vec![entry]))
}

fn entry_among(mut names: BTreeSet<String>) -> Result<String, Fault> {
    // Hidden files include the `._name` copies that macOS leaves on other file systems.
    names.retain(|name| {
        !name.starts_with('.') && !name.contains("mmproj") && !name.starts_with("adapter")
    });
    if let Some(usual) = [INDEX, "model.safetensors"].iter().find(|&&name| names.contains(name)) {
        return Ok((*usual).to_owned());
    }
    for ending in [".safetensors.index.json", ".safetensors", ".gguf"] {
        let mut models: Vec<_> =
            names.iter().filter(|name| name.to_lowercase().ends_with(ending)).collect();
        models.dedup_by_key(|name| {
            split_parts(name).map_or((name.as_str(), 0), |(stem, count, _)| (stem, count))
        });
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
