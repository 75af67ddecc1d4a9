//! A model's profile from what there is of it: its files, the starts of them, or its configuration.

use std::io::{self, BufRead, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use super::catalog::Catalog;
use super::error::{CheckpointError, InFile};
use super::format::read_header;
use super::measure::measure;
use super::{json, locate};
use crate::model::{Hints, ModelProfile, estimate};

/// The first bytes of a file that is elsewhere.
#[derive(Clone, Copy)]
pub struct FileStart<'a> {
    /// For messages.
    pub name: &'a Path,
    /// The length of the whole file.
    pub len: u64,
    /// Its first bytes.
    pub bytes: &'a [u8],
}

impl FileStart<'_> {
    /// Whether the header goes on after these bytes.
    pub fn is_too_short(self) -> bool {
        let mut start = Start { bytes: Cursor::new(self.bytes), ran_out: false };
        read_header(&mut start, self.len).is_err()
            && start.ran_out
            && self.len > self.bytes.len() as u64
    }
}

impl ModelProfile {
    /// The exact profile of a local checkpoint; or if `path` has a configuration but not the weights,
    /// an estimate.
    pub fn load(path: &Path) -> Result<Self, CheckpointError> {
        let exact = locate::Files::find(path)
            .and_then(|files| Catalog::read(&files))
            .map(|(catalog, _)| measure(&catalog, None).in_file(path));
        match exact {
            Ok(profile) => profile.map(|(profile, _)| profile),
            Err(error) => {
                let config = locate::bare_config(path).ok_or(error)?;
                json::read_config(&config).and_then(|json| estimate(&json)).in_file(&config)
            }
        }
    }

    /// The profile of the model called `name`, from its `config.json` and the `starts` of its files.
    /// With no files, it is an estimate.
    pub fn from_headers(
        name: &Path,
        config: Option<&[u8]>,
        starts: &[FileStart<'_>],
    ) -> Result<Self, CheckpointError> {
        let config =
            config.map(json::parse_config).transpose().in_file(&name.join("config.json"))?;
        if let (Some(config), []) = (&config, starts) {
            return estimate(config).in_file(name);
        }
        let header = |file: &FileStart<'_>| {
            read_header(&mut Cursor::new(file.bytes), file.len).in_file(file.name)
        };
        let headers = starts.iter().map(header).collect::<Result<_, _>>()?;
        let names: Vec<_> = starts.iter().map(|file| file.name).collect();
        let hints = || Ok(config.as_ref().map(Hints::from_config).unwrap_or_default());
        let (profile, _) = measure(&Catalog::merge(&names, headers, hints)?, None).in_file(name)?;
        Ok(profile)
    }
}

/// A reader that notes whether it was asked for more than it has.
struct Start<'a> {
    bytes: Cursor<&'a [u8]>,
    ran_out: bool,
}

impl Read for Start<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(out)?;
        self.ran_out |= count == 0 && !out.is_empty();
        Ok(count)
    }
}

impl BufRead for Start<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.bytes.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.bytes.consume(count);
    }
}

impl Seek for Start<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.bytes.seek(to)
    }
}
