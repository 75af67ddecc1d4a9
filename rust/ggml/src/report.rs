//! The thread that keeps a model's counters, state and trace in their files.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use moeplace_core::fork::Process;
use moeplace_core::storage::{Output, OutputKind};

use crate::faults::{guarded, lock, say};
use crate::model::Model;
use crate::signals;

/// How often the thread checks whether the program is about to end.
const TICK: Duration = Duration::from_millis(25);
const STATS_INTERVAL: Duration = Duration::from_millis(200);
/// The state and the trace are large, so the interval between saves starts at the first value and
/// doubles up to the second.
const SAVE_INTERVALS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
/// Saving takes at most `1 / SAVE_SHARE` of the time, however long the trace grows.
const SAVE_SHARE: u32 = 100;

/// The handle of the reporter thread. Dropping it writes the files for the last time.
pub struct Reporter {
    running: Option<(Sender<()>, JoinHandle<()>)>,
    process: Process,
}

impl Reporter {
    /// Starts the thread, or returns `None` if no file was asked for. With `guards_signals`, the
    /// files are also written before a signal ends the program.
    pub fn start(model: &Arc<Model>, guards_signals: bool) -> Result<Option<Self>, String> {
        let settings = &model.settings;
        if [&settings.stats, &settings.state, &settings.record].iter().all(|path| path.is_none()) {
            return Ok(None);
        }
        let mut files = Files {
            model: Arc::clone(model),
            stats: String::new(),
            saved_uses: 0,
            has_failed: false,
        };
        let ((stop, stopped), saver) = (mpsc::channel(), signals::Saver::new(guards_signals));
        let work = move || {
            saver.take_this_thread();
            let (mut stats_due, mut interval) = (Instant::now(), SAVE_INTERVALS.0);
            let mut save_due = stats_due + interval;
            loop {
                let is_last = stopped.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout);
                let (request, now) = (saver.request(), Instant::now());
                let is_urgent = is_last || request.is_some();
                if is_urgent || now >= stats_due {
                    files.write_stats();
                    stats_due = now + STATS_INTERVAL;
                }
                if is_urgent || now >= save_due {
                    files.save();
                    interval = (2 * interval).min(SAVE_INTERVALS.1);
                    save_due = now + interval.max(now.elapsed() * SAVE_SHARE);
                }
                drop(request);
                if is_last {
                    break;
                }
            }
        };
        let thread =
            thread::Builder::new().name("moeplace-report".into()).spawn(|| guarded((), work));
        let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(Some(Self { running: Some((stop, thread)), process: Process::current() }))
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        match self.running.take() {
            Some((stop, thread)) if self.process.is_current() => {
                drop(stop);
                let _ = thread.join();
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
    fn write_stats(&mut self) {
        let model = Arc::clone(&self.model);
        let Some(path) = &model.settings.stats else { return };
        let stats = lock(&model.cache).stats();
        let stats = if path.extension().is_some_and(|ending| ending == "prom") {
            stats.metrics()
        } else {
            format!("{}\n", serde_json::Value::from(stats.named()))
        };
        if stats != self.stats
            && self.write(OutputKind::Counters, path, |to| to.write(stats.as_bytes()))
        {
            self.stats = stats;
        }
    }

    fn save(&mut self) {
        let (model, mut is_saved) = (Arc::clone(&self.model), true);
        let stats = lock(&model.cache).stats();
        let uses = 1 + stats.hits + stats.loads + lock(&model.recording).tokens();
        if uses == self.saved_uses {
            return;
        }
        if let Some(path) = &model.settings.state {
            let saved = lock(&model.cache).saved();
            is_saved &= self.write(OutputKind::State, path, |to| {
                to.write(&saved.encode().map_err(io::Error::other)?)
            });
        }
        let recording = lock(&model.recording).recorded();
        if let Some(path) = model.settings.record.as_ref().filter(|_| recording.tokens() > 0) {
            is_saved &= self.write(OutputKind::Trace, path, |to| recording.save(to));
        }
        if is_saved {
            self.saved_uses = uses;
        }
    }

    /// Returns whether the file was written. A failure does not stop the model: it is reported
    /// once, and the write is retried later.
    fn write(
        &mut self,
        kind: OutputKind,
        path: &Path,
        fill: impl FnOnce(&Output) -> io::Result<()>,
    ) -> bool {
        let outcome = Output::repeated(kind, path).and_then(|output| fill(&output));
        if let Err(error) = &outcome
            && !std::mem::replace(&mut self.has_failed, true)
        {
            say(format_args!("{} cannot be written: {error}", path.display()));
        }
        outcome.is_ok()
    }
}
