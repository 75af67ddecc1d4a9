//! One file of a checkpoint: opening, reading and mapping it, and detecting that it has changed
//! since its header was read.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::Mmap;

use super::direct;
use super::error::{CheckpointError, InFile};
use super::format::{Header, read_header};
use crate::model::{Fault, fail};

/// The file attributes that show whether it was changed or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Identity {
    len: u64,
    modified: (i64, i64),
    inode: u64,
}

impl Identity {
    fn of(file: &Metadata) -> Self {
        Self { len: file.len(), modified: (file.mtime(), file.mtime_nsec()), inode: file.ino() }
    }

    fn check(self, now: &Metadata) -> Result<(), Fault> {
        match now.len() {
            _ if Self::of(now) == self => Ok(()),
            len if len < self.len => {
                fail!("it was cut from {} to {len} bytes since the checkpoint was opened", self.len)
            }
            _ => fail!("it was changed or replaced since the checkpoint was opened"),
        }
    }
}

/// Opens a file. A pipe would block, so anything but a regular file is refused first.
pub(super) fn open_regular(path: &Path) -> Result<File, Fault> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => Ok(File::open(path)?),
        Ok(_) => fail!("it is not a regular file"),
        Err(error) if error.kind() == io::ErrorKind::NotFound => fail!("it is missing"),
        Err(error) => Err(error.into()),
    }
}

/// A file whose header has been read.
#[derive(Debug)]
pub(super) struct Shard {
    pub path: PathBuf,
    identity: Identity,
}

impl Shard {
    /// Reads a file's header, and closes the file again.
    pub fn index(path: &Path) -> Result<(Self, Header), CheckpointError> {
        let file = open_regular(path).in_file(path)?;
        let identity = Identity::of(&file.metadata().in_file(path)?);
        let header = read_header(&mut BufReader::with_capacity(1 << 16, file), identity.len);
        Ok((Self { path: path.to_owned(), identity }, header.in_file(path)?))
    }

    /// Checks that the path does not now lead to a changed or different file. If the file was only
    /// renamed or deleted, that is no error.
    pub fn check_name(&self) -> Result<(), CheckpointError> {
        fs::metadata(&self.path).map_or(Ok(()), |now| self.identity.check(&now).in_file(&self.path))
    }

    pub fn open(self: &Arc<Self>) -> Result<OpenShard, CheckpointError> {
        let file = open_regular(&self.path).in_file(&self.path)?;
        let open = OpenShard {
            shard: Arc::clone(self),
            file,
            direct: OnceLock::new(),
            map: OnceLock::new(),
        };
        open.check().map(|()| open)
    }
}

/// How many files a model is split into, going by the header of the one at `path`.
pub fn shard_count(path: &Path) -> Result<usize, CheckpointError> {
    Ok(Shard::index(path)?.1.split_count.unwrap_or(1).max(1) as usize)
}

pub(super) struct OpenShard {
    shard: Arc<Shard>,
    file: File,
    direct: OnceLock<Option<File>>,
    /// Views share the map, which needs no open file, so they do not keep the shard open.
    map: OnceLock<Arc<Mmap>>,
}

impl OpenShard {
    pub fn path(&self) -> &Path {
        &self.shard.path
    }

    /// Checks that the open file is unchanged since its header was read.
    pub fn check(&self) -> Result<(), CheckpointError> {
        self.shard.identity.check(&self.file.metadata().in_file(self.path())?).in_file(self.path())
    }

    /// Fills `out`. With `direct`, it bypasses the page cache if the system can. It fails if the
    /// file has changed since its header was read.
    pub fn read(&self, offset: u64, out: &mut [u8], direct: bool) -> Result<(), CheckpointError> {
        let is_done =
            direct && self.direct().is_some_and(|file| direct::read(file, offset, out).is_ok());
        let outcome = if is_done { Ok(()) } else { self.file.read_exact_at(out, offset) };
        // Checking afterwards also catches a change during the read, and explains a short one.
        self.check_version()?;
        outcome.in_file(self.path())
    }

    /// Checks both the open file and the file that its path now leads to.
    pub fn check_version(&self) -> Result<(), CheckpointError> {
        self.check().and_then(|()| self.shard.check_name())
    }

    /// A read-only map of the whole file, with the length it had when its header was read.
    pub fn map(&self) -> Result<&Arc<Mmap>, CheckpointError> {
        if let Some(map) = self.map.get() {
            return Ok(map);
        }
        let mut options = memmap2::MmapOptions::new();
        #[allow(unsafe_code)]
        // SAFETY: this crate never reads or writes through the map. Its other readers rely, as with
        // any mapped file, on nobody writing to the file; `check` catches what happened before.
        let map = unsafe { options.len(self.shard.identity.len as usize).map(&self.file) };
        let map = map.in_file(self.path())?;
        Ok(self.map.get_or_init(|| Arc::new(map)))
    }

    /// The same file opened for direct I/O, if the system supports that.
    pub fn direct(&self) -> Option<&File> {
        let is_same =
            |file: &File| file.metadata().is_ok_and(|now| self.shard.identity.check(&now).is_ok());
        self.direct.get_or_init(|| open_direct(self.path()).filter(is_same)).as_ref()
    }
}

#[cfg(target_os = "linux")]
fn open_direct(path: &Path) -> Option<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().read(true).custom_flags(nix::libc::O_DIRECT).open(path).ok()
}

#[cfg(not(target_os = "linux"))]
fn open_direct(_: &Path) -> Option<File> {
    None
}
