//! `PendingRead`.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};

use moeplace_core::checkpoint::{Checkpoint, CheckpointError, Loads};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::bad_file;
use crate::arrays::SlotBuffer;

/// A read in the background. It keeps its buffer alive, and dropping it waits for the read.
#[pyclass(module = "moeplace", frozen)]
pub struct PendingRead {
    /// The thread hands the buffer back, so that one that holds the GIL releases it.
    thread: Mutex<Option<JoinHandle<SlotBuffer>>>,
    outcome: Arc<OnceLock<Result<(), CheckpointError>>>,
    /// A forked child has a copy of this object, but not its thread.
    process: u32,
}

impl PendingRead {
    pub fn start(
        checkpoint: Arc<Checkpoint>,
        loads: Loads,
        mut out: SlotBuffer,
        direct: bool,
    ) -> PyResult<Self> {
        let outcome = Arc::new(OnceLock::new());
        let shared = Arc::clone(&outcome);
        let thread = thread::Builder::new().spawn(move || {
            shared.get_or_init(|| checkpoint.read(&loads, out.slots_of(&loads), direct));
            out
        })?;
        Ok(Self { thread: Mutex::new(Some(thread)), outcome, process: std::process::id() })
    }

    /// Returns once the thread has ended. A second caller waits on the lock for the first.
    fn join(&self, py: Python<'_>) {
        if self.process != std::process::id() {
            std::mem::forget(self.thread.try_lock().map(|mut thread| thread.take()).ok());
            return;
        }
        drop(py.detach(|| {
            let mut thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
            thread.take().and_then(|thread| thread.join().ok())
        }));
    }
}

#[pymethods]
impl PendingRead {
    /// Waits until all writes have stopped, then raises the read's error, if it had one.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.join(py);
        let outcome = self
            .outcome
            .get()
            .ok_or_else(|| PyRuntimeError::new_err("the read did not finish in this process"))?;
        outcome.clone().map_err(bad_file)
    }

    /// Whether all writes have stopped, so that `wait` would return or raise at once.
    fn done(&self) -> bool {
        self.outcome.get().is_some()
    }
}

impl Drop for PendingRead {
    fn drop(&mut self) {
        Python::try_attach(|py| self.join(py));
    }
}
