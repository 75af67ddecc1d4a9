//! Tells prefill from decode, and groups the layers' calls into steps.
//!
//! ggml's graph does not say which tokens are which. But llama.cpp drops the tokens that need no
//! logits before its last layer, and in decoding they all need them.

use moeplace_core::replay::Pass;

/// A step with more tokens is taken for a prompt, even if all get logits, as in a perplexity run.
const MAX_DECODE_TOKENS: usize = 64;

pub struct Steps {
    /// The last layer that is served.
    last_layer: usize,
    layers: usize,
    keeps_routing: bool,
    /// The step that is under way.
    step: Option<Step>,
    /// The tokens of the latest decode steps, which differ when drafts do.
    batches: [usize; 8],
}

struct Step {
    latest_layer: usize,
    tokens: usize,
    /// Whether some layer had fewer tokens than the step's first layer.
    has_narrowed: bool,
    /// Whether the step was assumed to be a prompt at its first layer.
    is_prompt: bool,
    routing: Vec<Vec<i32>>,
}

impl Steps {
    pub fn new(layers: usize, last_layer: usize, keeps_routing: bool) -> Self {
        Self { last_layer, layers, keeps_routing, step: None, batches: [1; _] }
    }

    /// Records a layer's expert `ids` for `tokens` tokens. Returns whether to treat them as
    /// prefill, and the whole step if this layer ends it and routing is being recorded.
    pub fn observe(&mut self, layer: usize, tokens: usize, ids: &[i32]) -> (bool, Option<Pass>) {
        let earlier =
            self.step.take().filter(|step| step.latest_layer < layer && tokens <= step.tokens);
        let mut step = earlier.unwrap_or_else(|| Step {
            latest_layer: layer,
            tokens,
            has_narrowed: false,
            // A decode step is seldom wider than those before. If it is, it is misjudged once.
            is_prompt: self.batches.iter().all(|&batch| tokens > batch),
            routing: vec![Vec::new(); if self.keeps_routing { self.layers } else { 0 }],
        });
        (step.latest_layer, step.has_narrowed) = (layer, step.has_narrowed || tokens < step.tokens);
        // Which of the tokens are left in a narrower layer is unknown, so it is not recorded.
        if self.keeps_routing && tokens == step.tokens {
            step.routing[layer] = ids.to_vec();
        }
        let assumed = step.is_prompt;
        if layer < self.last_layer {
            self.step = Some(step);
            return (assumed, None);
        }

        let is_prompt = step.has_narrowed || step.tokens > MAX_DECODE_TOKENS;
        if !is_prompt {
            self.batches.rotate_left(1);
            self.batches[0] = step.tokens;
        }
        let pass = self.keeps_routing.then(|| Pass {
            routing: step.routing,
            requests: (0..step.tokens as i64).map(|row| if is_prompt { 0 } else { row }).collect(),
            prefill: vec![is_prompt; step.tokens],
        });
        (assumed, pass)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What was assumed, and what was recorded, for a step with these tokens in its two layers.
    fn step(steps: &mut Steps, tokens: [usize; 2]) -> (bool, Pass) {
        let (assumed, _) = steps.observe(0, tokens[0], &vec![7; tokens[0]]);
        (assumed, steps.observe(1, tokens[1], &vec![8; tokens[1]]).1.unwrap())
    }

    #[test]
    fn a_step_whose_last_layer_is_narrower_is_a_prompt() {
        let mut steps = Steps::new(2, 1, true);
        for tokens in [[3, 1], [3, 0]] {
            let (assumed, pass) = step(&mut steps, tokens);
            assert_eq!(
                (assumed, pass.prefill, pass.routing),
                (true, vec![true; 3], vec![vec![7; 3], vec![]])
            );
        }
        assert_eq!(step(&mut steps, [1, 1]).1.prefill, [false]);
        assert_eq!(step(&mut steps, [100, 100]).1.prefill, [true; 100]);
    }

    #[test]
    fn parallel_decoding_is_taken_for_a_prompt_once_but_never_recorded_as_one() {
        let mut steps = Steps::new(2, 1, true);
        for expected in [true, false, false] {
            let (assumed, pass) = step(&mut steps, [2, 2]);
            assert_eq!(
                (assumed, pass.prefill, pass.requests),
                (expected, vec![false; 2], vec![0, 1])
            );
        }
    }

    #[test]
    fn drafts_of_varying_length_are_decoding() {
        let mut steps = Steps::new(2, 1, true);
        let assumed = [5, 2, 4, 1, 5].map(|tokens| step(&mut steps, [tokens; 2]).0);
        assert_eq!(assumed, [true, false, false, false, false]);
    }
}
