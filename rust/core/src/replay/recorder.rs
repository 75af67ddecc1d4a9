//! Assembles live per-layer calls into the passes of a recording.

use std::thread::{self, ThreadId};

use super::{Pass, Recorded, Recording};
use crate::placement::Call;

/// Records calls from any number of threads. A thread's consecutive calls form one forward pass
/// while their layer numbers rise and their tokens have the same requests and prefill flags.
#[derive(Debug)]
pub struct Recorder {
    finished: Recording,
    /// Each thread's unfinished pass, and its latest layer.
    open: Vec<(ThreadId, Pass, usize)>,
}

impl Recorder {
    pub(crate) fn new(finished: Recording) -> Self {
        Self { finished, open: Vec::new() }
    }

    /// Records a validated `call`, whose routing is `ids`.
    pub(crate) fn observe(&mut self, layer: usize, call: &Call<'_>, ids: &[i32]) {
        let Ok((tokens @ 1.., _)) = call.routing.layer_shape("routing") else { return };
        let prefill: Vec<_> = (0..tokens).map(|token| call.prefill.at(token)).collect();
        let rows = || {
            prefill.iter().zip(0..).map(|(&prefill, row)| if prefill { 0 } else { row }).collect()
        };
        let requests = call.requests.map_or_else(rows, <[i64]>::to_vec);

        let thread = thread::current().id();
        let own = self.open.iter().position(|(other, ..)| *other == thread);
        let mut pass = match own.map(|at| self.open.remove(at)) {
            Some((_, pass, latest))
                if latest < layer && pass.requests == requests && pass.prefill == prefill =>
            {
                pass
            }
            earlier => {
                earlier.inspect(|(_, pass, _)| self.finished.push(pass));
                Pass { routing: vec![Vec::new(); self.finished.layers()], requests, prefill }
            }
        };
        pass.routing[layer] = ids.to_vec();
        if layer + 1 == self.finished.layers() {
            self.finished.push(&pass);
        } else {
            self.open.push((thread, pass, layer));
        }
    }

    /// All passes so far, those that have not reached the last layer included.
    pub fn recorded(&self) -> Recorded {
        let mut all = self.finished.recorded();
        self.open.iter().for_each(|(_, pass, _)| all.add(pass));
        all
    }
}
