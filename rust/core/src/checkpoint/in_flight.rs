//! Submits queued reads to the kernel's asynchronous I/O [`Ring`], and tracks them while they are
//! in flight. Reads that the ring cannot run stay in the queue for the reader threads.

use std::io::IoSliceMut;
use std::ops::Range;

use nix::libc::iovec;

use super::direct::{BounceBuffer, Split};
use super::queue::{Job, Priority, Queue};
use super::ring::{CAPACITY, Request, Ring};

/// Smaller reads are not worth a ring, which takes tens of milliseconds to destroy.
const MIN_BYTES: usize = 64 << 10;
/// An in-flight read cannot be overtaken by a more urgent one. So prefetches start only while fewer
/// bytes than this are in flight.
const MAX_PREFETCH_BYTES: usize = 8 << 20;
/// The same limit for demand reads. The reader threads take those that are left.
const MAX_DEMAND_BYTES: usize = 32 << 20;

struct InFlightRead {
    job: Job,
    split: Split,
    bounce: Box<BounceBuffer>,
}

#[derive(Default)]
pub(super) struct InFlightReads {
    ring: Option<Ring>,
    /// Set once the system has refused to create a ring, or too many reads in a row have failed.
    is_disabled: bool,
    /// Indexed by the tag of the read's [`Request`].
    running: Vec<Option<InFlightRead>>,
    #[allow(clippy::vec_box, reason = "the kernel writes to them, so they must not move")]
    spare_buffers: Vec<Box<BounceBuffer>>,
    /// The number of consecutive reads that failed in the ring.
    failures: usize,
}

impl InFlightReads {
    /// The ring, if it has reads whose results have not been taken.
    pub fn busy_ring(&self) -> Option<Ring> {
        self.ring.filter(|_| self.running.iter().any(Option::is_some))
    }

    /// Submits the `queue`'s next jobs, until one is not a large direct read that can be done in
    /// place.
    pub fn start(&mut self, queue: &mut Queue) {
        let mut requests = Vec::new();
        self.running.resize_with(CAPACITY, || None);
        while !self.is_disabled
            && queue.running_bytes() < MAX_DEMAND_BYTES
            && let Some(tag) = self.running.iter().position(Option::is_none)
        {
            let lowest = if queue.running_bytes() < MAX_PREFETCH_BYTES {
                Priority::Prefetch
            } else {
                Priority::Demand
            };
            let mut found = None;
            let is_eligible = |Job { transfer, needs_thread, .. }: &Job| {
                let split = Split::in_place(transfer.offset, &transfer.target);
                let split = split.filter(|_| !needs_thread && transfer.target.len() >= MIN_BYTES);
                found = split.and_then(|split| Some((split, transfer.source.direct_file()?)));
                found.is_some()
            };
            let Some((job, (split, file))) = queue.take(lowest, is_eligible).zip(found) else {
                break;
            };
            let mut bounce = self.spare_buffers.pop().unwrap_or_default();
            #[allow(unsafe_code)]
            // SAFETY: the job is running, and these are only turned into addresses for the kernel.
            let pieces = split
                .pieces(unsafe { target_bytes(&job.transfer.target) }, &mut bounce)
                .map(address_of);
            requests.push(Request { tag, file, offset: split.start, pieces });
            self.running[tag] = Some(InFlightRead { job, split, bounce });
        }
        if requests.is_empty() {
            return;
        }
        self.ring = self.ring.or_else(Ring::new);
        #[allow(unsafe_code)]
        // SAFETY: until its result is taken, each in-flight read owns its bounce buffer, and its
        // target stays among the queue's running ones. Dropping `self` destroys the ring first.
        let started = self.ring.map_or(0, |ring| unsafe { ring.submit(&requests) });
        for request in requests[started..].iter().rev() {
            self.complete(queue, request.tag, 0);
        }
    }

    /// Records that the read with this `tag` got `bytes`. Returns the size of its target if it
    /// succeeded. Otherwise it returns 0 and requeues the job for a reader thread, which tries
    /// again and reports any error.
    pub fn complete(&mut self, queue: &mut Queue, tag: usize, bytes: usize) -> usize {
        let Some(InFlightRead { job, split, bounce }) =
            self.running.get_mut(tag).and_then(Option::take)
        else {
            return 0;
        };
        let target = job.transfer.target.clone();
        #[allow(unsafe_code)]
        // SAFETY: the job is still running, and the kernel has finished with its target.
        let out = unsafe { target_bytes(&target) };
        let succeeded = split.finish(bytes, out, &bounce)
            && job.transfer.source.confirm(job.transfer.offset, out);
        self.spare_buffers.push(bounce);
        self.failures = if succeeded { 0 } else { self.failures + 1 };
        self.is_disabled |= self.failures > 4 * CAPACITY;
        if succeeded {
            queue.finish(&target, &job.progress);
            return target.len();
        }
        queue.retry(job);
        0
    }
}

impl Drop for InFlightReads {
    fn drop(&mut self) {
        self.ring.inspect(|ring| ring.destroy());
    }
}

fn address_of(mut piece: IoSliceMut<'_>) -> iovec {
    iovec { iov_base: piece.as_mut_ptr().cast(), iov_len: piece.len() }
}

/// # Safety
/// `target` must belong to a running job, and the caller must be the one running it. The job's
/// submitter lends this memory until the job finishes, and no other running job overlaps it.
#[allow(unsafe_code)]
pub(super) unsafe fn target_bytes<'a>(target: &Range<usize>) -> &'a mut [u8] {
    // SAFETY: as above.
    unsafe {
        std::slice::from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(target.start),
            target.len(),
        )
    }
}
