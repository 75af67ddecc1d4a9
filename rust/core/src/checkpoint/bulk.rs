//! Copies experts from files into slots, with positioned reads on several threads.
//!
//! Reads do not go through the maps, so the process's resident memory does not grow. Threads are
//! started for each call: that is cheap beside megabytes of I/O, and it survives a fork.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use super::error::{CheckpointError, InFile};
use super::shard::OpenShard;

/// Reads at once: enough to keep a fast drive's queue full.
const THREADS: usize = 8;
/// The most in one read, and about what a thread must have to be worth starting.
const CHUNK: usize = 1 << 20;
/// Direct reads need their offset, length and address to be multiples of the device's block.
const BLOCK: usize = 4096;

/// What a direct read holds beside its slots.
pub const STAGING_BYTES: u64 = (THREADS * CHUNK) as u64;

/// A range of a file, and where it goes.
pub(super) struct Transfer<'a> {
    pub shard: &'a OpenShard,
    pub offset: u64,
    pub out: &'a mut [u8],
}

/// Tensors are not aligned to blocks, so direct reads land in one of these buffers first. They are
/// kept between calls, as fresh pages would cost as much as the read.
#[derive(Default)]
pub(super) struct Staging(Mutex<Vec<Vec<u8>>>);

/// Makes the `transfers`, the first ones first. It returns only once every write has stopped.
pub(super) fn run(
    transfers: Vec<Transfer<'_>>,
    staging: Option<&Staging>,
) -> Result<(), CheckpointError> {
    let bytes: usize = transfers.iter().map(|transfer| transfer.out.len()).sum();
    let threads =
        if staging.is_some() { transfers.len().max(bytes / CHUNK) } else { bytes / CHUNK };
    let chunks = transfers.into_iter().flat_map(|Transfer { shard, offset, out }| {
        let offsets = (offset..).step_by(CHUNK);
        out.chunks_mut(CHUNK).zip(offsets).map(move |(out, offset)| Transfer { shard, offset, out })
    });
    let (queue, failure) = (Mutex::new(chunks), OnceLock::new());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        let spare =
            || staging.map(|staging| staging.0.lock().unwrap_or_else(PoisonError::into_inner));
        let mut buffer =
            spare().map(|mut spare| spare.pop().unwrap_or_else(|| vec![0; CHUNK + 3 * BLOCK]));
        while failure.get().is_none()
            && let Some(chunk) = next()
        {
            if let Err(error) = chunk.read(buffer.as_deref_mut()) {
                failure.get_or_init(|| error);
            }
        }
        if let Some(mut spare) = spare().filter(|spare| spare.len() < THREADS) {
            spare.extend(buffer);
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads.min(THREADS) {
            // If the system has no thread to give, the others do its share.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    failure.into_inner().map_or(Ok(()), Err)
}

impl Transfer<'_> {
    /// Reads through `staging` and past the page cache, if it is given and the system can.
    fn read(mut self, staging: Option<&mut [u8]>) -> Result<(), CheckpointError> {
        let is_done = staging.is_some_and(|staging| self.read_direct(staging).is_ok());
        let result =
            if is_done { Ok(()) } else { self.shard.file.read_exact_at(self.out, self.offset) };
        // A file that was cut explains a failure better than the failure does.
        result.or_else(|error| self.shard.check().and(Err(error).in_file(self.shard.path())))
    }

    fn read_direct(&mut self, staging: &mut [u8]) -> io::Result<()> {
        let file = self.shard.direct().ok_or(io::ErrorKind::Unsupported)?;
        let lead = (self.offset % BLOCK as u64) as usize;
        let (start, needed) =
            (staging.as_ptr().addr().wrapping_neg() % BLOCK, lead + self.out.len());
        let staging = &mut staging[start..][..needed.next_multiple_of(BLOCK)];
        // The file's last block may be short, so anything up to the whole buffer will do.
        if file.read_at(staging, self.offset - lead as u64)? < needed {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.out.copy_from_slice(&staging[lead..needed]);
        Ok(())
    }
}
