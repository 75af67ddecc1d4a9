//! Resolves the path that a user gives into the files of a checkpoint.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::error::{CheckpointError, InFile};
use super::file_names::{
    INDEX, find_entry_file, has_extension, indexed_shards, shard_names, shards_with,
};
use super::format::is_lfs_pointer;
use super::shard::open_regular;
use super::{json, naming};
use crate::model::{Fault, Hints, fail};

/// The files of a checkpoint. Symbolic links are not resolved, because in a Hugging Face Hub cache
/// they point out of the folder.
pub(super) struct Files {
    pub folder: PathBuf,
    pub shards: Vec<PathBuf>,
    pub index: Option<Index>,
    /// The position in `shards` of the file that the user named. Set only if the others were added
    /// because their names look similar, which may turn out to be wrong.
    pub requested_shard: Option<usize>,
}

/// A safetensors index file, such as `model.safetensors.index.json`.
#[derive(Deserialize)]
pub(super) struct Index {
    #[serde(skip)]
    pub path: PathBuf,
    /// Maps a tensor's name to its file, relative to the folder.
    pub weight_map: HashMap<String, String>,
}

impl Index {
    /// The names of the shards, each with whether it is optional: whether the model runs without
    /// it.
    pub fn shards(&self) -> Result<BTreeMap<&str, bool>, Fault> {
        let mut shards = BTreeMap::new();
        for (tensor, file) in &self.weight_map {
            let is_optional = shards.entry(file.as_str()).or_insert(true);
            *is_optional = *is_optional && naming::is_optional(tensor);
        }
        let stays_inside =
            |part: Component<'_>| matches!(part, Component::Normal(_) | Component::CurDir);
        match shards.keys().find(|name| !Path::new(name).components().all(stays_inside)) {
            Some(name) => fail!("it names the shard {name:?}, which is outside its folder"),
            None => Ok(shards),
        }
    }
}

impl Files {
    pub fn of(folder: PathBuf, shards: Vec<PathBuf>) -> Self {
        Self { folder, shards, index: None, requested_shard: None }
    }

    /// Finds the checkpoint that `path` is, holds, or is a shard of.
    pub fn find(path: &Path) -> Result<Self, CheckpointError> {
        let path = &std::path::absolute(path).in_file(path)?;
        if fs::metadata(path).in_file(path)?.is_dir() {
            if let Some(snapshot) = snapshot_in(path) {
                return Self::find(&snapshot);
            }
            let entry = names_in(path).and_then(find_entry_file).in_file(path)?;
            // A folder must hold one model, so several versions in it are an error.
            return Ok(Self { requested_shard: None, ..Self::find(&path.join(entry))? });
        }
        let folder = path.parent().unwrap_or(path).to_owned();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name == "config.json" {
            return Self::find(&folder);
        }
        if json::is_json(path) {
            return Self::from_index(folder, path).in_file(path);
        }
        let names = shards_with(&name, &names_in(&folder).unwrap_or_default());
        if names.len() == 1 {
            return Ok(Self::of(folder, vec![path.clone()]));
        }
        if has_extension(path, "safetensors") && folder.join(INDEX).exists() {
            let indexed = Self::find(&folder.join(INDEX))?;
            if indexed.shards.contains(path) {
                return Ok(indexed);
            }
        }
        let given = names.iter().position(|other| *other == name);
        let shards = names.into_iter().map(|name| folder.join(name)).collect();
        let requested_shard = given.filter(|_| shard_names(&name).is_none());
        Ok(Self { requested_shard, ..Self::of(folder, shards) })
    }

    fn from_index(folder: PathBuf, path: &Path) -> Result<Self, Fault> {
        if !is_index(path)? {
            fail!(
                "it is neither weights nor their index; if it is a configuration, give its model's folder"
            );
        }
        let index = Index { path: path.to_owned(), ..json::read(path)? };
        // An index with a name of its own, such as a variant's, says nothing of the usual files.
        let names = if path.ends_with(INDEX) { names_in(&folder)? } else { BTreeSet::new() };
        let shards = indexed_shards(&index.shards()?, &names, |name| folder.join(name).exists());
        let shards = shards.iter().map(|name| folder.join(name)).collect();
        Ok(Self { index: Some(index), ..Self::of(folder, shards) })
    }

    /// The path to give an engine for this model: its first GGUF file, or else its folder.
    pub fn entry(&self, is_gguf: bool) -> PathBuf {
        self.shards.first().filter(|_| is_gguf).unwrap_or(&self.folder).clone()
    }

    /// What the folder's configuration says, if it has one. Mistral's is `params.json`.
    pub fn config_hints(&self) -> Result<Hints, CheckpointError> {
        let paths = ["config.json", "params.json"].map(|name| self.folder.join(name));
        let Some(path) = paths.iter().find(|path| path.exists()) else {
            return Ok(Hints::default());
        };
        Ok(Hints::from_config(&json::read_config(path)?))
    }
}

/// Whether the JSON file at `path` is an index. Any other may be a configuration.
fn is_index(path: &Path) -> Result<bool, Fault> {
    Ok(path.ends_with(INDEX) || json::mentions(path, "\"weight_map\"")?)
}

/// The configuration file to estimate sizes from, for a `path` that does not open as a checkpoint.
/// That is `path` itself if it is one, or the `config.json` of a folder whose weights have not been
/// downloaded.
pub(super) fn config_without_weights(path: &Path) -> Option<PathBuf> {
    let is_json = json::is_json(path);
    if is_json && !is_index(path).unwrap_or(false) {
        return Some(path.to_owned());
    }
    let folder = if is_json {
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

/// The current snapshot, if `folder` is a model's folder in a Hub cache.
fn snapshot_in(folder: &Path) -> Option<PathBuf> {
    let revision = fs::read_to_string(folder.join("refs/main")).ok()?;
    let revision = revision.trim();
    let is_hash = !revision.is_empty() && revision.chars().all(|c| c.is_ascii_alphanumeric());
    is_hash.then(|| folder.join("snapshots").join(revision))
}

fn names_in(folder: &Path) -> Result<BTreeSet<String>, Fault> {
    let entries = fs::read_dir(folder)?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}
