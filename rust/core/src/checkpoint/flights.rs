//! Running a queue's jobs through the kernel's [`Ring`], where that can be done.

use std::io::IoSliceMut;
use std::ops::Range;

use nix::libc::iovec;

use super::direct::{Ends, Split};
use super::queue::{Job, Priority, Queue};
use super::ring::{CAPACITY, Request, Ring};

/// Smaller reads are not worth a ring, which takes tens of milliseconds to destroy.
const MIN_BYTES: usize = 64 << 10;
/// A read that has started cannot be overtaken. So guesses start only while less than this runs.
const GUESS_BYTES: usize = 8 << 20;
/// The same for demands. The threads take what is left.
const DEMAND_BYTES: usize = 32 << 20;

struct Flight {
    job: Job,
    split: Split,
    ends: Box<Ends>,
}

#[derive(Default)]
pub(super) struct Flights {
    ring: Option<Ring>,
    /// Whether the system has refused a ring, or most reads in it.
    is_given_up: bool,
    /// By tag.
    running: Vec<Option<Flight>>,
    #[allow(clippy::vec_box, reason = "the kernel writes to them, so they must not move")]
    spare_ends: Vec<Box<Ends>>,
    /// Reads that the ring has failed since one last succeeded.
    failures: usize,
}

impl Flights {
    /// The ring, if it has reads whose results have not been taken.
    pub fn busy_ring(&self) -> Option<Ring> {
        self.ring.filter(|_| self.running.iter().any(Option::is_some))
    }

    /// Starts the `queue`'s next jobs, for as long as they are direct and land in place.
    pub fn start(&mut self, queue: &mut Queue) {
        let mut requests = Vec::new();
        self.running.resize_with(CAPACITY, || None);
        while !self.is_given_up
            && queue.running_bytes() < DEMAND_BYTES
            && let Some(tag) = self.running.iter().position(Option::is_none)
        {
            let lowest = if queue.running_bytes() < GUESS_BYTES {
                Priority::Prefetch
            } else {
                Priority::Demand
            };
            let mut found = None;
            let suits = |Job { transfer, needs_thread, .. }: &Job| {
                let split = Split::in_place(transfer.offset, &transfer.target);
                let split = split.filter(|_| !needs_thread && transfer.target.len() >= MIN_BYTES);
                found = split.and_then(|split| Some((split, transfer.source.direct_file()?)));
                found.is_some()
            };
            let Some((job, (split, file))) = queue.take(lowest, suits).zip(found) else { break };
            let mut ends = self.spare_ends.pop().unwrap_or_default();
            #[allow(unsafe_code)]
            // SAFETY: the job is running, and these are only turned into addresses for the kernel.
            let pieces =
                split.pieces(unsafe { memory(&job.transfer.target) }, &mut ends).map(address_of);
            requests.push(Request { tag, file, offset: split.start, pieces });
            self.running[tag] = Some(Flight { job, split, ends });
        }
        if requests.is_empty() {
            return;
        }
        self.ring = self.ring.or_else(Ring::new);
        #[allow(unsafe_code)]
        // SAFETY: each flight keeps its ends, and its target stays among the running ones, until its
        // result is taken. Dropping `self` destroys the ring first.
        let started = self.ring.map_or(0, |ring| unsafe { ring.submit(&requests) });
        for request in requests[started..].iter().rev() {
            self.land(queue, request.tag, 0);
        }
    }

    /// Takes in how many `bytes` a read got, and returns the size of its target if it is whole. A
    /// thread tries any other again, and reports what is wrong.
    pub fn land(&mut self, queue: &mut Queue, tag: usize, bytes: usize) -> usize {
        let Some(Flight { job, split, ends }) = self.running.get_mut(tag).and_then(Option::take)
        else {
            return 0;
        };
        let target = job.transfer.target.clone();
        #[allow(unsafe_code)]
        // SAFETY: the job is still running, and the kernel has finished with its target.
        let is_whole = split.finish(bytes, unsafe { memory(&target) }, &ends)
            && job.transfer.source.is_unchanged();
        self.spare_ends.push(ends);
        self.failures = if is_whole { 0 } else { self.failures + 1 };
        self.is_given_up |= self.failures > 4 * CAPACITY;
        if is_whole {
            queue.finish(&target, &job.progress);
            return target.len();
        }
        queue.retry(job);
        0
    }
}

impl Drop for Flights {
    fn drop(&mut self) {
        self.ring.inspect(|ring| ring.destroy());
    }
}

fn address_of(mut piece: IoSliceMut<'_>) -> iovec {
    iovec { iov_base: piece.as_mut_ptr().cast(), iov_len: piece.len() }
}

/// # Safety
/// `target` must be that of a running job, and the caller the one who runs it. Whoever submitted the
/// job lends this memory until it ends, and no other running job overlaps it.
#[allow(unsafe_code)]
pub(super) unsafe fn memory<'a>(target: &Range<usize>) -> &'a mut [u8] {
    // SAFETY: as above.
    unsafe {
        std::slice::from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(target.start),
            target.len(),
        )
    }
}
