//! Work on several layers at once.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{iter, panic, thread};

/// An engine calls from each of a host's ranks at the same moment, so one call takes few cores.
const MAX_THREADS: usize = 8;
/// A thread is worth starting for this many slots or loads.
const WORK_PER_THREAD: usize = 2048;

/// Runs a job for each layer. No thread outlives a call, so a fork between calls is harmless.
#[derive(Clone, Copy)]
pub(super) struct Threads {
    layers: usize,
    count: usize,
}

impl Threads {
    /// As many as suit this much `work`, in slots or loads.
    pub fn new(layers: usize, work: usize) -> Self {
        let wanted = (work / WORK_PER_THREAD).min(layers).min(MAX_THREADS);
        let cores = || thread::available_parallelism().map_or(1, NonZero::get);
        Self { layers, count: if wanted > 1 { wanted.min(cores()) } else { 1 } }
    }

    /// The results, in the order of the layers.
    pub fn map<R: Send>(self, job: impl Fn(usize) -> R + Sync) -> Vec<R> {
        let next = AtomicUsize::new(0);
        let work = || {
            let claim =
                || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&at| at < self.layers);
            iter::from_fn(claim).map(|layer| (layer, job(layer))).collect::<Vec<_>>()
        };
        let mut results = thread::scope(|scope| {
            // If the system refuses a thread, the others do its share.
            let helpers: Vec<_> = (1..self.count)
                .filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            let mut results = work();
            for helper in helpers {
                results.extend(helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            }
            results
        });
        results.sort_unstable_by_key(|&(layer, _)| layer);
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// The results, or the error of the first layer that has one.
    pub fn try_map<R: Send, E: Send>(
        self,
        job: impl Fn(usize) -> Result<R, E> + Sync,
    ) -> Result<Vec<R>, E> {
        self.map(job).into_iter().collect()
    }
}
