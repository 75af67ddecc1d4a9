//! Builds a model's profile from whatever is available: its local files, the first bytes of remote
//! files, or only its configuration.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufRead, Cursor, Read, Seek, SeekFrom};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::catalog::{Catalog, drop_replaced};
use super::error::{CheckpointError, InFile};
use super::file_names::{INDEX, configured_weights};
use super::format::read_header;
use super::locate::Index;
use super::measure::measure;
use super::{Checkpoint, json, locate};
use crate::model::{Hints, ModelProfile, QUANTIZATION_FILES, estimate};

/// The first bytes of a remote file.
#[derive(Clone, Copy)]
pub struct FileStart<'a> {
    /// The name to show in messages.
    pub name: &'a Path,
    /// The length of the whole file.
    pub len: u64,
    /// Its first bytes.
    pub bytes: &'a [u8],
}

impl FileStart<'_> {
    /// Whether more bytes must be fetched to parse the header.
    pub fn is_too_short(self) -> bool {
        let mut start = PrefixReader { bytes: Cursor::new(self.bytes), ran_out: false };
        read_header(&mut start, self.len).is_err()
            && start.ran_out
            && self.len > self.bytes.len() as u64
    }
}

impl ModelProfile {
    /// The exact profile of a local checkpoint, and [the path to give an
    /// engine](super::Checkpoint::entry). If `path` has a configuration but no weights, returns an
    /// estimate and no path.
    pub fn load(path: &Path) -> Result<(Self, Option<PathBuf>), CheckpointError> {
        let found =
            locate::Files::find(path).and_then(|files| Ok((Catalog::read(&files)?.0, files)));
        match found {
            Ok((catalog, files)) => {
                Ok((measure(&catalog, None).in_file(path)?.0, Some(files.entry(catalog.is_gguf))))
            }
            Err(error) => {
                let config = locate::config_without_weights(path).ok_or(error)?;
                Ok((estimate(&json::read_config(&config)?).in_file(&config)?, None))
            }
        }
    }

    /// Like [`Self::load`], for [the files that mlx-lm loads](Checkpoint::open_for_mlx). If there
    /// are none it is `load`, so that the planner can say what else `path` is.
    pub fn load_for_mlx(path: &Path) -> Result<(Self, Option<PathBuf>), CheckpointError> {
        if locate::Files::for_mlx(path).is_none() {
            return Self::load(path);
        }
        let checkpoint = Checkpoint::open_for_mlx(path, NonZeroUsize::MIN)?;
        Ok((checkpoint.profile().clone(), Some(checkpoint.entry().to_owned())))
    }
}

/// The configuration and index files of a remote model.
pub struct RemoteModel {
    /// The name to show in messages.
    pub name: PathBuf,
    /// The contents of each of [`Self::small_files`] that the model has, by file name.
    pub files: HashMap<String, Vec<u8>>,
}

impl RemoteModel {
    /// The names of the files that describe a model.
    pub fn small_files() -> Vec<&'static str> {
        ["config.json", INDEX].into_iter().chain(QUANTIZATION_FILES.map(|(name, _)| name)).collect()
    }

    /// A model of which only the `index` is known.
    pub fn with_index(name: PathBuf, index: Vec<u8>) -> Self {
        Self { name, files: HashMap::from([(INDEX.to_owned(), index)]) }
    }

    /// A model of which only the `config` is known.
    pub fn with_config(name: PathBuf, config: Vec<u8>) -> Self {
        Self { name, files: HashMap::from([("config.json".to_owned(), config)]) }
    }

    fn index(&self) -> Option<Index> {
        let parsed = json::parse_bytes(self.files.get(INDEX)?);
        Some(Index::new(&self.name, &self.name.join(INDEX), parsed))
    }

    fn config(&self) -> Result<Value, CheckpointError> {
        json::config_from(&self.name.join("config.json"), |path| {
            Ok(path.file_name().and_then(|name| self.files.get(name.to_str()?)).cloned())
        })
    }

    /// The file or index among `names` that the configuration names as the weights, if it does.
    pub fn configured_weights(
        &self,
        names: &BTreeSet<String>,
    ) -> Result<Option<String>, CheckpointError> {
        configured_weights(&self.config().unwrap_or_default(), names, |name| names.contains(name))
            .in_file(&self.name.join("config.json"))
    }

    /// The shards of a model that has an index, and files with these `names`. No other files stand
    /// in for an index that `is_configured` as the weights.
    pub fn shards(
        &self,
        names: &BTreeSet<String>,
        is_configured: bool,
    ) -> Result<Vec<String>, CheckpointError> {
        let (Some(index), none) = (self.index(), BTreeSet::new()) else { return Ok(Vec::new()) };
        let exists = |name: &str| names.contains(name.trim_start_matches("./"));
        index.shards(if is_configured { &none } else { names }, exists)
    }

    /// The model's exact profile, from the `starts` of its shards, whose names must be paths under
    /// [`Self::name`]. If `starts` is empty, it is an estimate from the configuration. If it is
    /// `for_mlx`, a tensor replaces one of the same name in an earlier shard.
    pub fn profile(
        &self,
        starts: &[FileStart<'_>],
        for_mlx: bool,
    ) -> Result<ModelProfile, CheckpointError> {
        let config = self.config()?;
        if starts.is_empty() {
            return estimate(&config).in_file(&self.name);
        }
        let header = |file: &FileStart<'_>| {
            read_header(&mut Cursor::new(file.bytes), file.len).in_file(file.name)
        };
        let mut headers = starts.iter().map(header).collect::<Result<Vec<_>, _>>()?;
        if for_mlx {
            drop_replaced(headers.iter_mut());
        }
        let names: Vec<_> = starts.iter().map(|file| file.name).collect();
        let mut catalog = Catalog::merge(&names, headers, || Ok(Hints::from_config(&config)))?;
        if let Some(index) = self.index() {
            catalog.compare_with(&index, &names).in_file(&index.path)?;
        }
        Ok(measure(&catalog, None).in_file(&self.name)?.0)
    }
}

/// A reader that notes whether it was asked for more than it has.
struct PrefixReader<'a> {
    bytes: Cursor<&'a [u8]>,
    ran_out: bool,
}

impl Read for PrefixReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(out)?;
        self.ran_out |= count == 0 && !out.is_empty();
        Ok(count)
    }
}

impl BufRead for PrefixReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.bytes.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.bytes.consume(count);
    }
}

impl Seek for PrefixReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.bytes.seek(to)
    }
}
