//! The threads that copy from files into memory. Every background read goes through these.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::error::CheckpointError;
use crate::fork::Process;

/// Enough reads at once to keep a fast drive's queue full.
const THREADS: usize = 4;
/// The most threads that work on guesses, so that a demand never waits for a thread.
const BACKGROUND_THREADS: usize = THREADS / 2;
/// The most in one read. Between reads, a demand can get ahead, and a guess can be dropped.
const CHUNK: usize = 4 << 20;

/// A file to read from.
pub(crate) trait Source: Send + Sync {
    /// Fills all of `out`, or fails.
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), CheckpointError>;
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
    error: OnceLock<CheckpointError>,
}

impl Progress {
    /// `None` until all writes have stopped. It means nothing after [`Self::cancel`].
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

struct Job {
    transfer: Transfer,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Queue {
    /// By priority.
    waiting: [VecDeque<Job>; 3],
    /// The targets that are being written.
    running: Vec<Range<usize>>,
    /// How long some read has been running, up to `busy_since`.
    busy: Duration,
    busy_since: Option<Instant>,
    is_closed: bool,
}

impl Queue {
    /// The most urgent job that writes where no running one does.
    fn take(&mut self) -> Option<Job> {
        let open = if self.running.len() < BACKGROUND_THREADS { self.waiting.len() } else { 1 };
        for jobs in &mut self.waiting[..open] {
            let mut at = 0;
            while let Some(Job { transfer: Transfer { target, .. }, progress }) = jobs.get(at) {
                if progress.is_cancelled.load(Ordering::Relaxed) {
                    jobs.remove(at);
                } else if self.running.iter().any(|r| r.start < target.end && target.start < r.end)
                {
                    at += 1;
                } else {
                    progress.queued.fetch_sub(1, Ordering::Relaxed);
                    self.running.push(target.clone());
                    self.busy_since.get_or_insert_with(Instant::now);
                    return jobs.remove(at);
                }
            }
        }
        None
    }

    fn finish(&mut self, target: &Range<usize>) {
        self.running.retain(|other| other != target);
        if self.running.is_empty() {
            self.busy += self.busy_since.take().map(|since| since.elapsed()).unwrap_or_default();
        }
    }
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    has_ended: Condvar,
    bytes_read: AtomicU64,
    waited_nanos: AtomicU64,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut queue = self.lock();
        while !queue.is_closed {
            let Some(Job { transfer, progress }) = queue.take() else {
                queue = self.has_work.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            // Each thread wakes the next, so that whoever submits pays for one wake-up only.
            let has_more = queue.waiting.iter().any(|jobs| !jobs.is_empty());
            drop(queue);
            if has_more {
                self.has_work.notify_one();
            }
            let target = transfer.target.clone();
            if progress.error.get().is_none() {
                match run(transfer) {
                    Ok(()) => _ = self.bytes_read.fetch_add(target.len() as u64, Ordering::Relaxed),
                    Err(error) => _ = progress.error.set(error),
                }
            }
            queue = self.lock();
            queue.finish(&target);
            if progress.remaining.fetch_sub(1, Ordering::Release) == 1 {
                self.has_ended.notify_all();
            }
        }
    }
}

fn run(Transfer { source, offset, target }: Transfer) -> Result<(), CheckpointError> {
    let start = std::ptr::with_exposed_provenance_mut(target.start);
    #[allow(unsafe_code)]
    // SAFETY: whoever submitted the job lends this memory until it ends, and the queue starts no
    // job whose target overlaps a running one.
    let out = unsafe { std::slice::from_raw_parts_mut(start, target.len()) };
    catch_unwind(AssertUnwindSafe(|| source.read(offset, out)))
        .unwrap_or_else(|_| Err(CheckpointError::new(Path::new("moeplace"), "a reader panicked")))
}

/// Threads that last as long as this does. They belong to one process: a forked child must not use
/// its copy, and dropping that does nothing.
pub(crate) struct Readers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    process: Process,
}

impl Readers {
    pub fn start() -> io::Result<Self> {
        let mut readers =
            Self { shared: Arc::default(), threads: Vec::new(), process: Process::current() };
        for _ in 0..THREADS {
            let (shared, builder) = (Arc::clone(&readers.shared), thread::Builder::new());
            readers
                .threads
                .push(builder.name("moeplace-read".into()).spawn(move || shared.work())?);
        }
        Ok(readers)
    }

    /// Whether the threads are in this process.
    #[inline]
    pub fn are_here(&self) -> bool {
        self.process.is_current()
    }

    /// Queues `transfers`, first ones first.
    ///
    /// # Safety
    /// Each target must be writable, and be left to the readers, until the progress has an outcome
    /// or these readers are dropped. After a cancellation, the same holds for each byte until a
    /// later transfer to it has an outcome.
    #[allow(unsafe_code)]
    pub unsafe fn submit(
        &self,
        transfers: impl IntoIterator<Item = Transfer>,
        priority: Priority,
    ) -> Arc<Progress> {
        let progress = Arc::<Progress>::default();
        let mut queue = self.shared.lock();
        for Transfer { source, offset, target } in transfers {
            for start in target.clone().step_by(CHUNK) {
                let transfer = Transfer {
                    source: Arc::clone(&source),
                    offset: offset + (start - target.start) as u64,
                    target: start..target.end.min(start + CHUNK),
                };
                progress.remaining.fetch_add(1, Ordering::Relaxed);
                progress.queued.fetch_add(1, Ordering::Relaxed);
                let job = Job { transfer, progress: Arc::clone(&progress) };
                queue.waiting[priority as usize].push_back(job);
            }
        }
        drop(queue);
        self.shared.has_work.notify_one();
        progress
    }

    /// Makes a demand of what has not begun.
    pub fn promote(&self, progress: &Arc<Progress>) {
        let mut queue = self.shared.lock();
        let [demands, guesses @ ..] = &mut queue.waiting;
        for jobs in guesses {
            while let Some(at) = jobs.iter().position(|job| Arc::ptr_eq(&job.progress, progress)) {
                demands.extend(jobs.remove(at));
            }
        }
        drop(queue);
        self.shared.has_work.notify_one();
    }

    pub fn waiter(&self, progress: &Arc<Progress>) -> Waiter {
        Waiter { shared: Arc::clone(&self.shared), progress: Arc::clone(progress) }
    }

    pub fn bytes_read(&self) -> u64 {
        self.shared.bytes_read.load(Ordering::Relaxed)
    }

    /// How long all waiters have waited.
    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.shared.waited_nanos.load(Ordering::Relaxed))
    }

    /// How long at least one read has been running.
    pub fn busy(&self) -> Duration {
        let queue = self.shared.lock();
        queue.busy + queue.busy_since.map(|since| since.elapsed()).unwrap_or_default()
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        if !self.are_here() {
            // The child's copy of the queue may be locked, or half changed.
            std::mem::forget((std::mem::take(&mut self.threads), Arc::clone(&self.shared)));
            return;
        }
        let mut queue = self.shared.lock();
        (queue.is_closed, queue.waiting) = (true, Default::default());
        drop(queue);
        self.shared.has_work.notify_all();
        self.shared.has_ended.notify_all();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// A way to wait for a read without holding whatever started it.
pub struct Waiter {
    shared: Arc<Shared>,
    progress: Arc<Progress>,
}

impl Waiter {
    /// Returns when the read has ended, or at the latest after `timeout`.
    pub fn wait(&self, timeout: Duration) {
        let start = Instant::now();
        let is_pending = |queue: &mut Queue| !queue.is_closed && self.progress.outcome().is_none();
        drop(self.shared.has_ended.wait_timeout_while(self.shared.lock(), timeout, is_pending));
        self.shared.waited_nanos.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
    }
}
