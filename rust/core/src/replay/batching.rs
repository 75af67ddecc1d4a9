//! Reorders a trace so that several requests run at a time, as in continuous batching.

use std::collections::HashMap;
use std::num::NonZeroUsize;

/// A new order for a trace's tokens. Each field has a value for each token, in that order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Batches {
    /// The token's position in the recording.
    pub token: Vec<i64>,
    /// The token's new step (forward pass).
    pub step: Vec<i64>,
    /// The token's request, numbered in order of arrival.
    pub request: Vec<i64>,
}

/// A token's position, and the recorded step that it was in.
#[derive(Clone, Copy)]
struct Token {
    position: usize,
    step: usize,
}

#[derive(Default)]
struct Request {
    prompt: Vec<Token>,
    answer: Vec<Token>,
}

/// Up to `concurrency` requests decode together, each step advancing all of them. When one ends,
/// the next to arrive takes its place, and its prompt runs in steps of its own.
///
/// Tokens of one request that shared a step, such as a chunk of a prompt, still do. A prompt that
/// follows an answer under the same label is a new request.
pub fn interleave(
    step: &[i64],
    request: &[i64],
    prefill: &[bool],
    concurrency: NonZeroUsize,
) -> Batches {
    let requests = split_requests(step, request, prefill);
    let (mut waiting, mut running) = (requests.iter().zip(0..), Vec::new());
    let (mut batches, mut steps) = (Batches::default(), 0);
    let mut run = |tokens: &[Token], step: i64, request: i64| {
        batches.token.extend(tokens.iter().map(|token| token.position as i64));
        batches.step.resize(batches.token.len(), step);
        batches.request.resize(batches.token.len(), request);
    };
    let together = |a: &Token, b: &Token| a.step == b.step;
    loop {
        while running.len() < concurrency.get()
            && let Some((request, number)) = waiting.next()
        {
            for chunk in request.prompt.chunk_by(together) {
                run(chunk, steps, number);
                steps += 1;
            }
            if !request.answer.is_empty() {
                running.push((request.answer.chunk_by(together).peekable(), number));
            }
        }
        if running.is_empty() {
            return batches;
        }
        running.retain_mut(|(answer, number)| {
            run(answer.next().unwrap_or_default(), steps, *number);
            answer.peek().is_some()
        });
        steps += 1;
    }
}

/// Groups the tokens into requests, in the order of each request's first token.
fn split_requests(steps: &[i64], labels: &[i64], prefill: &[bool]) -> Vec<Request> {
    let (mut requests, mut by_label) = (Vec::<Request>::new(), HashMap::new());
    let (mut step, mut previous) = (0, None);
    for (position, ((value, label), &is_prefill)) in
        steps.iter().zip(labels).zip(prefill).enumerate()
    {
        step += usize::from(previous.replace(value) != Some(value));
        let number = by_label.entry(label).or_insert(requests.len());
        if requests.get(*number).is_none_or(|known| is_prefill && !known.answer.is_empty()) {
            *number = requests.len();
            requests.push(Request::default());
        }
        let Request { prompt, answer } = &mut requests[*number];
        if is_prefill { prompt } else { answer }.push(Token { position, step });
    }
    requests
}
