//! The priority queue of background reads. It decides which read starts next, and never lets two
//! reads write to the same memory at once.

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

    /// The file descriptor, if the file is already open for direct reads. It stays valid as long as
    /// this source lives.
    fn direct_file(&self) -> Option<RawFd> {
        None
    }

    /// Whether `bytes`, just read from `offset` of [`Self::direct_file`], may be used. If not, read
    /// them again with [`Self::read`], which finds out what happened to the file.
    ///
    /// It never reads the file, but it makes a pass over `bytes` the first time that a range is
    /// read, so other readers should not have to wait for it.
    fn confirm(&self, _offset: u64, _bytes: &[u8]) -> bool {
        false
    }
}

/// A range of a file, and the memory to copy it to.
pub(crate) struct Transfer {
    pub source: Arc<dyn Source>,
    pub offset: u64,
    /// The destination, as a range of addresses whose pointer provenance has been exposed.
    pub target: Range<usize>,
}

/// How urgent a read is, most urgent first. Reads of one priority all start before any of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// The caller is waiting for the expert, or soon will be.
    Demand,
    /// The expert will probably be needed within the current decode step.
    Prefetch,
    /// The expert was resident before a restart, and is being loaded again.
    WarmUp,
}

/// The progress of transfers that were submitted together.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    /// The number of jobs that have not finished.
    remaining: AtomicUsize,
    /// The number of those that have not started.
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

    /// Cancels the jobs that have not started. Running ones go on, and a later transfer to the same
    /// memory waits for them.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }
}

pub(super) struct Job {
    pub transfer: Transfer,
    pub progress: Arc<Progress>,
    /// Set once a direct read of it has failed, so that a reader thread retries it alone.
    pub needs_thread: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    /// The jobs that have not started, indexed by priority.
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

    /// Raises the waiting jobs of `progress` to demand priority.
    pub fn promote(&mut self, progress: &Arc<Progress>) {
        let [demands, lower_priorities @ ..] = &mut self.waiting;
        for jobs in lower_priorities {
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

    /// Marks as running, and returns, the most urgent job that has at least priority `lowest` and
    /// whose target overlaps no running job's. Returns `None` if `is_eligible` rejects that job.
    pub fn take(
        &mut self,
        lowest: Priority,
        is_eligible: impl FnOnce(&Job) -> bool,
    ) -> Option<Job> {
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
                } else if is_eligible(job) {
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

    /// Finishes the job that was writing to `target`. Returns whether it was the last of its
    /// `progress`.
    pub fn finish(&mut self, target: &Range<usize>, progress: &Progress) -> bool {
        self.running.retain(|other| other != target);
        progress.remaining.fetch_sub(1, Ordering::Release) == 1
    }

    /// Finishes those of some running `jobs` that have succeeded, and returns their size. The others
    /// go back to the front, for a reader thread, which tries again and reports any error.
    pub fn finish_or_retry(&mut self, jobs: Vec<(Job, bool)>) -> usize {
        let mut bytes = 0;
        for (job, has_succeeded) in jobs.into_iter().rev() {
            if has_succeeded {
                self.finish(&job.transfer.target, &job.progress);
                bytes += job.transfer.target.len();
            } else {
                self.running.retain(|other| *other != job.transfer.target);
                job.progress.queued.fetch_add(1, Ordering::Relaxed);
                let job = Job { needs_thread: true, ..job };
                self.waiting[Priority::Demand as usize].push_front(job);
            }
        }
        bytes
    }

    /// Drops the jobs that have not started.
    pub fn clear(&mut self) {
        self.waiting = Default::default();
    }
}
