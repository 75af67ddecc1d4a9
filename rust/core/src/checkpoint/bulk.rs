//! Copies experts from files into slots, with positioned reads on several threads.
//!
//! Reads do not go through the maps, so the process's resident memory does not grow. Threads are
//! started for each call: that is cheap beside megabytes of I/O, and it survives a fork.

use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;

use nix::sys::uio::preadv;

use super::error::{CheckpointError, InFile};
use super::per_process::PerProcess;
use super::shard::OpenShard;

/// Reads at once: enough to keep a fast drive's queue full.
const THREADS: usize = 8;
/// The most in one read, and about what a thread must have to be worth starting.
const CHUNK: usize = 1 << 20;
/// The same for a read that needs no staging.
const LONG_CHUNK: usize = 4 * CHUNK;
/// Direct reads need their offset, length and address to be multiples of the device's block.
pub(super) const BLOCK: usize = 4096;
/// The block of most devices.
const SMALL_BLOCK: usize = 512;

/// What a direct read holds beside its slots.
pub const STAGING_BYTES: u64 = (THREADS * CHUNK) as u64;

/// A range of a file, and where it goes.
pub(super) struct Transfer<'a> {
    pub shard: &'a OpenShard,
    pub offset: u64,
    pub out: &'a mut [u8],
}

/// Tensors are not aligned to blocks, so direct reads mostly land in one of these buffers first. They
/// are kept between calls, as fresh pages would cost as much as the read.
#[derive(Default)]
pub(super) struct Staging(PerProcess<Vec<Vec<u8>>>);

/// Makes the `transfers`, the first ones first. It returns only once every write has stopped.
pub(super) fn run(
    transfers: Vec<Transfer<'_>>,
    staging: Option<&Staging>,
) -> Result<(), CheckpointError> {
    let bytes: usize = transfers.iter().map(|transfer| transfer.out.len()).sum();
    // A long read in place needs no processor, and fills the drive's queue by itself.
    let is_long = |transfer: &Transfer<'_>| {
        staging.is_some() && transfer.out.len() >= CHUNK && transfer.shared_block().is_some()
    };
    let demand = |transfer: &Transfer<'_>| match transfer.out.len() {
        len if is_long(transfer) => len / (LONG_CHUNK / CHUNK),
        len => len.max(CHUNK),
    };
    let threads =
        if staging.is_some() { transfers.iter().map(demand).sum() } else { bytes } / CHUNK;
    let chunks = transfers.into_iter().flat_map(|transfer| {
        let size = if is_long(&transfer) { LONG_CHUNK } else { CHUNK };
        let Transfer { shard, offset, out } = transfer;
        let offsets = (offset..).step_by(size);
        out.chunks_mut(size).zip(offsets).map(move |(out, offset)| Transfer { shard, offset, out })
    });
    let (queue, failure) = (Mutex::new(chunks), OnceLock::new());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        let spare = || staging.map(|staging| staging.0.lock());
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
        let is_done = staging.is_some_and(|staging| {
            let start = staging.as_ptr().addr().wrapping_neg() % BLOCK;
            let staging = &mut staging[start..];
            self.read_in_place(staging).or_else(|_| self.read_staged(staging)).is_ok()
        });
        let result =
            if is_done { Ok(()) } else { self.shard.file.read_exact_at(self.out, self.offset) };
        // A file that was cut explains a failure better than the failure does.
        result.or_else(|error| self.shard.check().and(Err(error).in_file(self.shard.path())))
    }

    /// A size of block within which `out` starts where its bytes do in the file.
    fn shared_block(&self) -> Option<usize> {
        let shift = self.out.as_ptr().addr().wrapping_sub(self.offset as usize);
        let fits = |&block: &usize| shift.is_multiple_of(block) && self.out.len() >= block;
        [BLOCK, SMALL_BLOCK].into_iter().find(fits)
    }

    /// Straight into `out`. Only the blocks at its two ends are staged.
    fn read_in_place(&mut self, staging: &mut [u8]) -> io::Result<()> {
        let block = self.shared_block();
        let (file, block) = self.shard.direct().zip(block).ok_or(io::ErrorKind::Unsupported)?;
        let lead = self.offset as usize % block;
        let needed = lead + self.out.len();
        let (head, rest) = self.out.split_at_mut((block - lead) % block);
        let (body, tail) = rest.split_at_mut(rest.len() / block * block);
        let (first, last) = staging.split_at_mut(BLOCK);
        let [first, last] = [(first, head.len()), (last, tail.len())]
            .map(|(room, len)| &mut room[..len.next_multiple_of(block)]);
        let mut parts = [&mut *first, body, &mut *last].map(IoSliceMut::new);
        if preadv(file, &mut parts, (self.offset - lead as u64) as i64)? < needed {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        head.copy_from_slice(&first[lead..]);
        tail.copy_from_slice(&last[..tail.len()]);
        Ok(())
    }

    fn read_staged(&mut self, staging: &mut [u8]) -> io::Result<()> {
        let file = self.shard.direct().ok_or(io::ErrorKind::Unsupported)?;
        for (out, offset) in self.out.chunks_mut(CHUNK).zip((self.offset..).step_by(CHUNK)) {
            let lead = (offset % BLOCK as u64) as usize;
            let needed = lead + out.len();
            let staging = &mut staging[..needed.next_multiple_of(BLOCK)];
            // The file's last block may be short, so anything up to the whole buffer will do.
            if file.read_at(staging, offset - lead as u64)? < needed {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            out.copy_from_slice(&staging[lead..needed]);
        }
        Ok(())
    }
}
