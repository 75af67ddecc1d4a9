//! One file of a checkpoint: opening, reading and mapping it. The `verification` module decides
//! whether what was read may be used.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use memmap2::Mmap;
use nix::sys::resource::{Resource, getrlimit};

use super::checksums::{Checksums, Summing};
use super::direct;
use super::error::{CheckpointError, InFile};
use super::format::{Header, read_header};
use super::stamp::Stamp;
use crate::fork::PerProcess;
use crate::model::{Fault, fail};

/// Opens a file. A pipe would block, so anything but a regular file is refused first.
pub(super) fn open_regular(path: &Path) -> Result<File, Fault> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => Ok(File::open(path)?),
        Ok(_) => fail!("it is not a regular file"),
        Err(error) if error.kind() == io::ErrorKind::NotFound => fail!("it is missing"),
        Err(error) => Err(error.into()),
    }
}

/// A hash of a file's stamp, which fits in an atomic. The default is that of no file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Version(u64);

/// An open file, which stays the same one whatever happens to its name.
struct Descriptor {
    file: File,
    /// Another number is one more reason to compare a file that was opened again. It is never a
    /// reason to refuse one, as exFAT does not keep these numbers.
    inode: u64,
    /// Whether it may be another file than the one that the shard's earlier bytes came from.
    is_new: AtomicBool,
}

impl Descriptor {
    fn open(path: &Path) -> Result<Self, CheckpointError> {
        Self::of(open_regular(path).in_file(path)?, path)
    }

    fn of(file: File, path: &Path) -> Result<Self, CheckpointError> {
        let inode = file.metadata().in_file(path)?.ino();
        Ok(Self { file, inode, is_new: AtomicBool::new(true) })
    }

    /// Whether it leaves half of the process's descriptors free. The system gives out the lowest.
    fn is_spare(&self) -> bool {
        getrlimit(Resource::RLIMIT_NOFILE)
            .is_ok_and(|(limit, _)| (self.file.as_raw_fd() as u64) < limit / 2)
    }

    fn version(&self, stamp: Stamp) -> Version {
        Version(BuildHasherDefault::<DefaultHasher>::new().hash_one((self.inode, stamp)))
    }
}

/// The descriptor that all of a shard's users share.
#[derive(Default)]
struct Shared {
    in_use: Weak<Descriptor>,
    kept: Option<Arc<Descriptor>>,
}

/// A file whose header has been read.
pub(super) struct Shard {
    pub path: PathBuf,
    /// Its stamp when the header was read.
    pub first: Stamp,
    /// Of the header, and of all that has been read since.
    pub checksums: Checksums,
    /// The latest [`Version`] that is known to agree with the checksums.
    trusted: AtomicU64,
    stays_open: AtomicBool,
    shared: PerProcess<Shared>,
}

impl Shard {
    /// Reads a file's header, and closes the file again.
    pub fn index(path: &Path) -> Result<(Self, Header), CheckpointError> {
        Self::read(path, &Descriptor::open(path)?)
    }

    /// Reads the header of a `file` that is open already, and keeps to that file.
    pub fn adopt(path: &Path, file: File) -> Result<(Self, Header), CheckpointError> {
        let open = Arc::new(Descriptor::of(file, path)?);
        open.is_new.store(false, Ordering::Relaxed);
        let (shard, header) = Self::read(path, &open)?;
        *shard.shared.lock() = Shared { in_use: Arc::downgrade(&open), kept: Some(open) };
        Ok((shard, header))
    }

    fn read(path: &Path, open: &Descriptor) -> Result<(Self, Header), CheckpointError> {
        let checksums = Checksums::default();
        let first = Stamp::of(&open.file).in_file(path)?;
        let trusted = if first.has_settled() { open.version(first) } else { Version::default() };
        let mut reader = BufReader::with_capacity(1 << 16, Summing(&open.file, &checksums));
        let header = read_header(&mut reader, first.len).in_file(path)?;
        let (path, trusted) = (path.to_owned(), AtomicU64::new(trusted.0));
        let (stays_open, shared) = Default::default();
        Ok((Self { path, first, checksums, trusted, stays_open, shared }, header))
    }

    pub fn trusted(&self) -> Version {
        Version(self.trusted.load(Ordering::SeqCst))
    }

    /// From its next use on, the file is never closed, if the process can spare a descriptor.
    pub fn keep_open(&self) {
        self.stays_open.store(true, Ordering::Relaxed);
    }

    /// The file that is open already, or else the one at the shard's path.
    pub fn open(self: &Arc<Self>) -> Result<OpenShard, CheckpointError> {
        let mut shared = self.shared.lock();
        let descriptor = match shared.in_use.upgrade() {
            Some(descriptor) => descriptor,
            None => self.open_path()?.descriptor,
        };
        shared.in_use = Arc::downgrade(&descriptor);
        if shared.kept.is_none() && self.stays_open.load(Ordering::Relaxed) && descriptor.is_spare()
        {
            shared.kept = Some(Arc::clone(&descriptor));
        }
        Ok(OpenShard::new(self, descriptor))
    }

    /// The file that is at the shard's path now, for one user alone.
    pub fn open_path(self: &Arc<Self>) -> Result<OpenShard, CheckpointError> {
        let open = OpenShard::new(self, Arc::new(Descriptor::open(&self.path)?));
        if open.is_at(self.trusted()) {
            open.set_known();
        }
        Ok(open)
    }

    /// Makes the next user open the path again.
    pub fn close(&self) {
        *self.shared.lock() = Shared::default();
    }
}

pub(super) struct OpenShard {
    pub shard: Arc<Shard>,
    descriptor: Arc<Descriptor>,
    direct: OnceLock<Option<File>>,
    /// Views share the map, which needs no open file, so they do not keep the shard open.
    map: OnceLock<Arc<Mmap>>,
}

impl OpenShard {
    fn new(shard: &Arc<Shard>, descriptor: Arc<Descriptor>) -> Self {
        Self { shard: Arc::clone(shard), descriptor, direct: OnceLock::new(), map: OnceLock::new() }
    }

    pub fn path(&self) -> &Path {
        &self.shard.path
    }

    pub fn stamp(&self) -> Result<Stamp, CheckpointError> {
        Stamp::of(&self.descriptor.file).in_file(self.path())
    }

    pub fn version(&self) -> Option<Version> {
        Some(self.descriptor.version(self.stamp().ok()?))
    }

    pub fn is_at(&self, version: Version) -> bool {
        self.version() == Some(version)
    }

    /// Notes that the file agrees with the checksums for as long as it has this `stamp`.
    pub fn trust(&self, stamp: Stamp) {
        self.shard.trusted.store(self.descriptor.version(stamp).0, Ordering::SeqCst);
    }

    /// Whether the shard's path may have led to another file when this one was opened.
    pub fn is_new(&self) -> bool {
        self.descriptor.is_new.load(Ordering::Relaxed)
    }

    pub fn set_known(&self) {
        self.descriptor.is_new.store(false, Ordering::Relaxed);
    }

    /// Fills `out` with whatever the file holds now. With `direct`, it bypasses the page cache if
    /// the system can.
    pub fn read_unverified(&self, offset: u64, out: &mut [u8], direct: bool) -> io::Result<()> {
        let is_done =
            direct && self.direct().is_some_and(|file| direct::read(file, offset, out).is_ok());
        if is_done { Ok(()) } else { self.descriptor.file.read_exact_at(out, offset) }
    }

    /// Runs `reads` with the system's read-ahead off, so that no other bytes enter the page cache.
    pub fn without_read_ahead<T>(&self, reads: impl FnOnce() -> T) -> T {
        set_read_ahead(&self.descriptor.file, false);
        let outcome = reads();
        set_read_ahead(&self.descriptor.file, true);
        outcome
    }

    /// A read-only map of the whole file, with the length it had when its header was read.
    pub fn map(&self) -> Result<&Arc<Mmap>, CheckpointError> {
        if let Some(map) = self.map.get() {
            return Ok(map);
        }
        let mut options = memmap2::MmapOptions::new();
        #[allow(unsafe_code)]
        // SAFETY: this crate never reads or writes through the map. Its other readers rely, as with
        // any mapped file, on nobody writing to the file.
        let map = unsafe { options.len(self.shard.first.len as usize).map(&self.descriptor.file) };
        let map = map.in_file(self.path())?;
        Ok(self.map.get_or_init(|| Arc::new(map)))
    }

    /// The same file opened for direct I/O, if the system supports that.
    pub fn direct(&self) -> Option<&File> {
        self.direct.get_or_init(|| self.open_direct()).as_ref()
    }

    #[cfg(target_os = "linux")]
    fn open_direct(&self) -> Option<File> {
        use std::os::unix::fs::OpenOptionsExt;
        let open = |path: &Path| {
            File::options().read(true).custom_flags(nix::libc::O_DIRECT).open(path).ok()
        };
        let is_same = |file: &File| {
            Stamp::of(file).is_ok_and(|stamp| self.stamp().is_ok_and(|own| own == stamp))
        };
        // This leads to the open file even if it has lost its name.
        let own = format!("/proc/self/fd/{}", self.descriptor.file.as_raw_fd());
        open(own.as_ref()).or_else(|| open(self.path()).filter(is_same))
    }

    #[cfg(not(target_os = "linux"))]
    #[allow(clippy::unused_self)]
    fn open_direct(&self) -> Option<File> {
        None
    }
}

/// This is only a hint.
#[cfg(target_os = "linux")]
fn set_read_ahead(file: &File, is_on: bool) {
    use nix::fcntl::PosixFadviseAdvice::{POSIX_FADV_NORMAL, POSIX_FADV_RANDOM};
    let advice = if is_on { POSIX_FADV_NORMAL } else { POSIX_FADV_RANDOM };
    let _ = nix::fcntl::posix_fadvise(file, 0, 0, advice);
}

#[cfg(target_os = "macos")]
fn set_read_ahead(file: &File, is_on: bool) {
    let _ = nix::fcntl::fcntl(file, nix::fcntl::FcntlArg::F_RDAHEAD(is_on));
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn set_read_ahead(_: &File, _: bool) {}
