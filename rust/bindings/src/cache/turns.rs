//! Whose loop may use a cache now.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};

use moeplace_core::fork::Process;
use pyo3::prelude::*;

thread_local! {
    /// It ends with its thread, which tells others that the thread's loop will not go on.
    static ALIVE: Arc<()> = Arc::new(());
}

/// Threads are served in the order in which they asked. A thread never waits for itself: its new
/// call shows that it has left its last one.
pub struct Turns {
    process: Process,
    holder: Option<Weak<()>>,
    /// The address of the iterator that the holder uses, or 0. Its end releases the turn.
    iterator: usize,
    waiting: VecDeque<Thread>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { process: Process::current(), holder: None, iterator: 0, waiting: VecDeque::new() }
    }
}

impl Turns {
    /// Takes the turn for this thread, or else joins the queue and returns false.
    #[inline]
    pub fn take(&mut self) -> bool {
        if !self.process.is_current() {
            *self = Self::default();
        }
        ALIVE.with(|alive| {
            match &self.holder {
                Some(holder) if holder.as_ptr() == Arc::as_ptr(alive) => {
                    if self.waiting.is_empty() {
                        self.iterator = 0;
                        return true;
                    }
                    self.release();
                }
                Some(holder) if holder.strong_count() == 0 => self.release(),
                _ => {}
            }
            let is_first = self.waiting.front().is_none_or(is_this_thread);
            if self.holder.is_none() && is_first {
                self.waiting.pop_front();
                self.holder = Some(Arc::downgrade(alive));
                return true;
            }
            if !self.waiting.iter().any(is_this_thread) {
                self.waiting.push_back(thread::current());
            }
            false
        })
    }

    /// Keeps the turn for the latest loop, which this thread now runs, whoever began it.
    ///
    /// # Safety
    /// The turn must be released or taken again before `iterator` is freed.
    #[inline]
    pub unsafe fn keep(&mut self, iterator: &Bound<'_, PyAny>) {
        self.iterator = iterator.as_ptr().expose_provenance();
        ALIVE.with(|alive| {
            if self.holder.as_ref().is_none_or(|holder| holder.as_ptr() != Arc::as_ptr(alive)) {
                self.holder = Some(Arc::downgrade(alive));
            }
        });
    }

    /// The iterator that has the turn, if this thread is the next to get it.
    pub fn blocking_iterator<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        let pointer = std::ptr::with_exposed_provenance_mut(self.iterator);
        // SAFETY: it is null, or an object that `keep` was told is alive while it has the turn.
        let iterator = unsafe { Bound::from_borrowed_ptr_or_opt(py, pointer) };
        iterator.filter(|_| self.waiting.front().is_some_and(is_this_thread))
    }

    /// Releases the turn, if `iterator` still has it.
    pub fn release_from(&mut self, iterator: &Bound<'_, PyAny>) {
        if self.iterator == iterator.as_ptr().addr() {
            self.release();
        }
    }

    #[inline]
    pub fn release(&mut self) {
        (self.holder, self.iterator) = (None, 0);
        self.wake_first();
    }

    /// Takes this thread out of the queue.
    pub fn give_up(&mut self) {
        self.waiting.retain(|waiting| !is_this_thread(waiting));
        self.wake_first();
    }

    fn wake_first(&self) {
        if self.process.is_current() {
            self.waiting.front().inspect(|first| first.unpark());
        }
    }
}

fn is_this_thread(other: &Thread) -> bool {
    other.id() == thread::current().id()
}
