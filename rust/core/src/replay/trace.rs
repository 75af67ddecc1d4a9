//! Recorded routing, and its division into steps.

use std::ops::Range;

use crate::placement::{PlacementError, Routing, one_per_token};

/// Recorded routing, in token order.
#[derive(Clone, Copy, Debug)]
pub struct Trace<'a> {
    pub(super) layers: usize,
    pub(super) top_k: usize,
    /// `[tokens, layers, top_k]`.
    experts: &'a [i32],
    step: &'a [i64],
    pub(super) request: &'a [i64],
    pub(super) prefill: &'a [bool],
}

impl<'a> Trace<'a> {
    /// A trace whose `experts` have the shape `[tokens, layers, top_k]`, with -1 where nothing was
    /// recorded. Neighbouring tokens with equal `step` were one forward pass.
    pub fn new(
        experts: &'a [i32],
        shape: [usize; 3],
        step: &'a [i64],
        request: &'a [i64],
        prefill: &'a [bool],
    ) -> Result<Self, PlacementError> {
        let [tokens, layers, top_k] = shape;
        Routing::new(experts, &shape).check_count("experts", experts.len())?;
        one_per_token("step", step.len(), tokens)?;
        one_per_token("request", request.len(), tokens)?;
        one_per_token("prefill", prefill.len(), tokens)?;
        Ok(Self { layers, top_k, experts, step, request, prefill })
    }

    pub(super) fn tokens(&self) -> usize {
        self.step.len()
    }

    /// The tokens of the step that starts at token `first`, unless the trace ends there.
    pub(super) fn step_at(&self, first: usize) -> Option<Range<usize>> {
        let step = self.step.get(first)?;
        Some(first..first + self.step[first..].iter().take_while(|&other| other == step).count())
    }

    /// The tokens of each step, last step first.
    pub(super) fn steps_backwards(&self) -> impl Iterator<Item = Range<usize>> {
        self.step.chunk_by(i64::eq).rev().scan(self.tokens(), |start, step| {
            *start -= step.len();
            Some(*start..*start + step.len())
        })
    }

    /// One token's ids in one layer.
    #[inline]
    pub(super) fn row(&self, token: usize, layer: usize) -> &'a [i32] {
        &self.experts[(token * self.layers + layer) * self.top_k..][..self.top_k]
    }
}
