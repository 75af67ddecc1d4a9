//! Records the routing of live per-layer calls, and assembles it into a trace.

use std::thread::{self, ThreadId};

use crate::placement::Call;

/// One forward pass.
#[derive(Clone, Debug)]
pub struct Pass {
    /// By layer: `[tokens, top_k]`, or empty if the layer was not called.
    pub routing: Vec<Vec<i32>>,
    /// Each token's request.
    pub requests: Vec<i64>,
    /// Whether each token belongs to a prompt.
    pub prefill: Vec<bool>,
}

/// The arrays of a trace, in token order.
#[derive(Clone, Debug, Default)]
pub struct Recording {
    /// Layers that have routed experts.
    pub layers: usize,
    /// The largest top-k seen so far.
    pub top_k: usize,
    /// `[tokens, layers, top_k]`, with -1 where nothing was recorded.
    pub experts: Vec<i32>,
    /// By token: the number of its pass.
    pub step: Vec<i64>,
    /// Each token's request.
    pub request: Vec<i64>,
    /// Whether each token belongs to a prompt.
    pub prefill: Vec<bool>,
}

impl Recording {
    /// An empty recording of this many `layers`.
    pub fn new(layers: usize) -> Self {
        Self { layers, ..Self::default() }
    }

    /// Appends a `pass`, which must have as many layers as the recording.
    pub fn push(&mut self, pass: &Pass) {
        let tokens = pass.requests.len();
        let widths: Vec<_> = pass.routing.iter().map(|ids| ids.len() / tokens.max(1)).collect();
        self.widen(widths.iter().copied().max().unwrap_or(0).max(1));
        for token in 0..tokens {
            for (ids, &width) in pass.routing.iter().zip(&widths) {
                self.experts.extend(&ids[token * width..][..width]);
                self.experts.resize(self.experts.len() + self.top_k - width, -1);
            }
        }
        let step = self.step.last().map_or(0, |last| last + 1);
        self.step.resize(self.step.len() + tokens, step);
        self.request.extend(&pass.requests);
        self.prefill.extend(&pass.prefill);
    }

    fn widen(&mut self, top_k: usize) {
        if top_k > self.top_k {
            let padding = std::iter::repeat_n(-1, top_k - self.top_k);
            let rows = self.experts.chunks(self.top_k.max(1));
            self.experts =
                rows.flat_map(|row| row.iter().copied().chain(padding.clone())).collect();
            self.top_k = top_k;
        }
    }
}

/// Records calls from any number of threads. A thread's consecutive calls form one forward pass
/// while their layer numbers rise and their tokens have the same requests and prefill flags.
#[derive(Debug)]
pub struct Recorder {
    finished: Recording,
    /// Each thread's unfinished pass, and its latest layer.
    open: Vec<(ThreadId, Pass, usize)>,
}

impl Recorder {
    pub(crate) fn new(layers: usize) -> Self {
        Self { finished: Recording::new(layers), open: Vec::new() }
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
                Pass { routing: vec![Vec::new(); self.finished.layers], requests, prefill }
            }
        };
        pass.routing[layer] = ids.to_vec();
        if layer + 1 == self.finished.layers {
            self.finished.push(&pass);
        } else {
            self.open.push((thread, pass, layer));
        }
    }

    /// All passes so far, those that have not reached the last layer included.
    pub fn recording(&self) -> Recording {
        let mut all = self.finished.clone();
        self.open.iter().for_each(|(_, pass, _)| all.push(pass));
        all
    }
}
