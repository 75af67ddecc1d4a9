//! The thread that keeps a model's counters, state and trace in their files, and watches the model's
//! own files.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use moeplace_core::checkpoint::CheckpointError;
use moeplace_core::fork::Process;
use moeplace_core::storage::Output;

use crate::faults::{guarded, lock, say, stop};
use crate::model::Model;
use crate::signals::{self, Saver, TICK};

const STATS_INTERVAL: Duration = Duration::from_millis(200);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// The state and the trace are large, so the interval between saves starts at the first value and
/// doubles up to the second.
const SAVE_INTERVALS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
/// Saving takes at most `1 / SAVE_SHARE` of the time, however long the trace grows.
const SAVE_SHARE: u32 = 100;

/// The handle of the reporter thread. Dropping it writes the files for the last time.
pub struct Reporter {
    model: Arc<Model>,
    running: Option<(Sender<()>, JoinHandle<()>)>,
    process: Process,
}

impl Reporter {
    pub fn start(model: &Arc<Model>) -> Result<Self, String> {
        let files = Files {
            model: Arc::clone(model),
            stats: String::new(),
            saved_uses: 0,
            has_failed: false,
        };
        let ((stop, stopped), saver) = (mpsc::channel(), Saver::new());
        let work = move || guarded((), || files.keep(&saver, &stopped));
        let thread = if model.owns_process { signals::guard() } else { Ok(()) }
            .and_then(|()| thread::Builder::new().name("moeplace-report".into()).spawn(work))
            .map_err(|error| format!("cannot start a thread: {error}"))?;
        let (model, process) = (Arc::clone(model), Process::current());
        Ok(Self { model, running: Some((stop, thread)), process })
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        match self.running.take() {
            Some((stop, thread)) if self.process.is_current() => {
                drop(stop);
                if !signals::wait_until(|| thread.is_finished()) {
                    say("a write does not end, so the files may lack the latest requests");
                }
                let stats = self.model.stats();
                *lock(&self.model.journal.earlier) = stats;
            }
            // A forked child has no such thread, and the files are its parent's.
            inherited => std::mem::forget(inherited),
        }
    }
}

struct Files {
    model: Arc<Model>,
    /// What was last written, and how many experts had been routed at the latest save.
    stats: String,
    saved_uses: u64,
    has_failed: bool,
}

impl Files {
    /// Returns once the sender of `stopped` is dropped.
    fn keep(mut self, saver: &Saver, stopped: &Receiver<()>) {
        signals::block_on_this_thread();
        let (mut stats_due, mut interval) = (Instant::now(), SAVE_INTERVALS.0);
        let (mut save_due, mut watch_due) = (stats_due + interval, stats_due + WATCH_INTERVAL);
        for round in 0.. {
            let is_last = stopped.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout);
            let (request, now, mut change) = (saver.request(), Instant::now(), None);
            if !is_last && request.is_none() && now >= watch_due {
                (change, watch_due) = (self.watch(round), now + WATCH_INTERVAL);
            }
            let is_urgent = is_last || request.is_some() || change.is_some();
            if is_urgent || now >= stats_due {
                self.write_stats();
                stats_due = now + STATS_INTERVAL;
            }
            if is_urgent || now >= save_due {
                let start = Instant::now();
                if self.save() {
                    signals::note_save(start.elapsed());
                }
                interval = (2 * interval).min(SAVE_INTERVALS.1);
                save_due = now + interval.max(start.elapsed() * SAVE_SHARE);
            }
            drop(request);
            match change {
                Some(cause) => stop(cause),
                None if is_last => break,
                None => {}
            }
        }
    }

    /// Returns why the program cannot go on, if its model has changed. An idle server would otherwise
    /// call itself healthy until its next request.
    fn watch(&self, round: usize) -> Option<CheckpointError> {
        let Model { weights, owns_process, .. } = &*self.model;
        if weights.are_read_in_place(round) {
            self.model.note_slow("llama.cpp reads some experts past the cache");
        }
        owns_process.then(|| weights.checkpoint.check().err())?.filter(CheckpointError::is_changed)
    }

    fn write_stats(&mut self) {
        let model = Arc::clone(&self.model);
        let Some(output) = &model.journal.counters else { return };
        let stats = if output.path().extension().is_some_and(|ending| ending == "prom") {
            model.stats().metrics()
        } else {
            format!("{}\n", serde_json::Value::from(model.stats().named()))
        };
        if stats != self.stats && self.succeeded(output, output.write(stats.as_bytes())) {
            self.stats = stats;
        }
    }

    /// Returns whether there was anything new to save.
    fn save(&mut self) -> bool {
        let (model, mut is_saved) = (Arc::clone(&self.model), true);
        let (stats, journal) = (model.stats(), &model.journal);
        let uses = 1 + stats.hits + stats.loads + lock(&journal.recording).tokens();
        if uses == self.saved_uses {
            return false;
        }
        if let Some(output) = &journal.state {
            let saved = lock(&model.cache).saved();
            let bytes = saved.encode().map_err(io::Error::other);
            is_saved &= self.succeeded(output, bytes.and_then(|bytes| output.write(&bytes)));
        }
        let recorded = lock(&journal.recording).recorded();
        if let Some(output) = journal.trace.as_ref().filter(|_| recorded.tokens() > 0) {
            is_saved &= self.succeeded(output, recorded.save(output));
        }
        if is_saved {
            self.saved_uses = uses;
        }
        true
    }

    /// A failure does not stop the model: it is reported once, and the write is retried later.
    fn succeeded(&mut self, output: &Output, outcome: io::Result<()>) -> bool {
        let Err(error) = outcome else { return true };
        if !std::mem::replace(&mut self.has_failed, true) {
            say(format_args!("{} cannot be written: {error}", output.path().display()));
        }
        false
    }
}
