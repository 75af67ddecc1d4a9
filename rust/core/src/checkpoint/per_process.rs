//! State that a forked child does not inherit.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// A locked value that starts from its default in each process.
///
/// Reads go on while another thread forks. The child's copy of a lock may then be held for ever.
/// Worse, the kernel copies descriptors before memory, so its copy of a `File` may name another
/// file. A child therefore neither uses nor drops its parent's value.
pub(super) struct PerProcess<T: Default> {
    process: u32,
    value: Mutex<T>,
    /// The next process's, in the line of forks that led to this one.
    heir: OnceLock<Box<Self>>,
}

impl<T: Default> PerProcess<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let (process, mut own) = (std::process::id(), self);
        while own.process != process {
            own = own.heir.get_or_init(Box::default);
        }
        own.value.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self { process: std::process::id(), value: Mutex::default(), heir: OnceLock::new() }
    }
}

impl<T: Default> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(std::mem::take(&mut self.value));
        }
    }
}
