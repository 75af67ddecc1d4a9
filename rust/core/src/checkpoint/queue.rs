//! The reads that are waiting or running, and the order in which they may start.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::error::CheckpointError;

/// A file to read from.
pub(crate) trait Source: Send + Sync {
    /// Fills all of `out`, or fails.
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), CheckpointError>;

    /// The file, if it is open for direct reads already. It stays open while this lives.
    fn direct_file(&self) -> Option<RawFd> {
        None
    }

    /// Whether what was just read from [`Self::direct_file`] is of the right version.
    fn is_unchanged(&self) -> bool {
        false
    }
}

/// A range of a file, and where it goes.
pub(crate) struct Transfer {
    pub source: Arc<dyn Source>,
    pub offset: u64,
    /// Addresses, whose provenance is exposed.
    pub target: Range<usize>,
}

/// Reads of one priority all start before any of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// Someone waits for it, or soon will.
    Demand,
    /// It will probably be needed within the step.
    Prefetch,
    /// It was resident before a restart.
    WarmUp,
}

/// The progress of transfers that were submitted together.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    /// Jobs that have not ended, and those of them that have not begun.
    remaining: AtomicUsize,
    queued: AtomicUsize,
    is_cancelled: AtomicBool,
    pub(super) error: OnceLock<CheckpointError>,
}

impl Progress {
    /// `None` until all writes are known to have stopped. It means nothing after [`Self::cancel`].
    pub fn outcome(&self) -> Option<Result<(), &CheckpointError>> {
        (self.remaining.load(Ordering::Acquire) == 0).then(|| self.error.get().map_or(Ok(()), Err))
    }

    pub fn is_queued(&self) -> bool {
        self.queued.load(Ordering::Relaxed) > 0
    }

    /// Drops what has not begun. A later transfer to the same memory starts after the rest ends.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

pub(super) struct Job {
    pub transfer: Transfer,
    pub progress: Arc<Progress>,
    /// Whether the kernel's ring has tried it in vain.
    pub needs_thread: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    /// By priority.
    waiting: [VecDeque<Job>; 3],
    /// The targets that are being written.
    running: Vec<Range<usize>>,
}

impl Queue {
    pub fn push(&mut self, transfer: Transfer, progress: &Arc<Progress>, priority: Priority) {
        progress.remaining.fetch_add(1, Ordering::Relaxed);
        progress.queued.fetch_add(1, Ordering::Relaxed);
        let job = Job { transfer, progress: Arc::clone(progress), needs_thread: false };
        self.waiting[priority as usize].push_back(job);
    }

    /// Makes a demand of what has not begun.
    pub fn promote(&mut self, progress: &Arc<Progress>) {
        let [demands, guesses @ ..] = &mut self.waiting;
        for jobs in guesses {
            while let Some(at) = jobs.iter().position(|job| Arc::ptr_eq(&job.progress, progress)) {
                demands.extend(jobs.remove(at));
            }
        }
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting.iter().any(|jobs| !jobs.is_empty())
    }

    pub fn running_bytes(&self) -> usize {
        self.running.iter().map(Range::len).sum()
    }

    /// Starts the most urgent job, of at least priority `lowest`, that writes where no running one
    /// does. There is none if that one does not `suit`.
    pub fn take(&mut self, lowest: Priority, suits: impl FnOnce(&Job) -> bool) -> Option<Job> {
        for jobs in &mut self.waiting[..=lowest as usize] {
            let mut at = 0;
            while let Some(job @ Job { transfer: Transfer { target, .. }, progress, .. }) =
                jobs.get(at)
            {
                if progress.is_cancelled.load(Ordering::Relaxed) {
                    jobs.remove(at);
                } else if self.running.iter().any(|r| r.start < target.end && target.start < r.end)
                {
                    at += 1;
                } else if suits(job) {
                    progress.queued.fetch_sub(1, Ordering::Relaxed);
                    self.running.push(target.clone());
                    return jobs.remove(at);
                } else {
                    return None;
                }
            }
        }
        None
    }

    /// Ends a job that was writing to `target`. Says whether it was the last of its `progress`.
    pub fn finish(&mut self, target: &Range<usize>, progress: &Progress) -> bool {
        self.running.retain(|other| other != target);
        progress.remaining.fetch_sub(1, Ordering::Release) == 1
    }

    /// Puts a running `job` back, as the next for a thread.
    pub fn retry(&mut self, job: Job) {
        self.running.retain(|other| *other != job.transfer.target);
        job.progress.queued.fetch_add(1, Ordering::Relaxed);
        self.waiting[Priority::Demand as usize].push_front(Job { needs_thread: true, ..job });
    }

    /// Drops the jobs that have not begun.
    pub fn clear(&mut self) {
        self.waiting = Default::default();
    }
}
