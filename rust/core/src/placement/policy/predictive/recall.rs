//! Follows each request through its tokens, and asks the history what it will route next.

use fearless_simd::prelude::*;
use fearless_simd::u16x16;
use fearless_simd_macros::simd;

use super::Seen;
use super::history::{ALIKE, History, MOST_IDS, NEXT, Origin};
use super::horizon::{HORIZON, discount};
use super::math::{Floats, LANES, Words, exp2, floats, powers, to_floats, to_words};
use crate::placement::PlacementError;
use crate::placement::memory::{Zeroed, reserved};

/// Only this many of a call's tokens are remembered: its last.
pub const MOST_ROWS: usize = 128;
/// Requests followed at once. A new one replaces the one that has been silent longest.
const MOST_REQUESTS: usize = 64;
/// The nearest neighbour's weight. Each other's halves for every tenth that it is less alike.
const FULL_WEIGHT: f32 = 128.0;
const HALVINGS: f32 = 10.0;
/// A weight that votes for nothing, so that one neighbour alone does not give certainty.
const DOUBT: f32 = 16.0;
/// Likeness is a moving average over about `2^MOST_INERTIA` layers: later ones say more about
/// the next token.
const MOST_INERTIA: u32 = 3;

#[derive(Clone, Copy)]
struct Token {
    serial: u64,
    place: usize,
}

/// A request that is being followed.
#[derive(Default)]
struct Stream {
    request: i64,
    /// The latest call that it took part in, counted from 1; 0 if the stream is unused.
    call: u64,
    /// The rows that it has in that call.
    rows: Vec<usize>,
    /// The layer that it was last recorded in.
    layer: usize,
    /// Its latest tokens, oldest first. The last `step_len` are the step in progress.
    trail: Vec<Token>,
    step_len: usize,
    /// Layers of this step that were searched so far.
    searches: u32,
    /// By place: how like the step's last token each remembered one has been, over those layers.
    likeness: Zeroed<Words>,
    /// By place: what is added to `likeness` in this step.
    priors: Zeroed<[i16; LANES]>,
}

pub struct Recall {
    pub history: History,
    streams: Vec<Stream>,
    /// The streams of the current call, in order of first appearance.
    active: Vec<usize>,
    calls: u64,
}

impl Recall {
    /// Nothing to recall yet, unless the model is too large for a history.
    pub fn new(layers: usize, experts: usize) -> Result<Option<Self>, PlacementError> {
        let Some(history) = History::new(layers, experts)? else { return Ok(None) };
        let stream = |_| {
            Ok(Stream {
                rows: reserved(MOST_ROWS)?,
                trail: reserved(HORIZON + MOST_ROWS)?,
                likeness: Zeroed::new(history.capacity() / LANES)?,
                priors: Zeroed::new(history.capacity() / LANES)?,
                ..Stream::default()
            })
        };
        let streams = (0..MOST_REQUESTS).map(stream).collect::<Result<_, _>>()?;
        Ok(Some(Self { history, streams, active: reserved(MOST_REQUESTS)?, calls: 0 }))
    }

    /// Remembers a call's tokens. Multiplies each expert's `unneeded` by one less the soonness that
    /// each request is expected to have for it. A slot's content lasts about `turnover` steps.
    #[simd]
    pub fn consult<S: Simd>(
        &mut self,
        simd: S,
        seen: &Seen<'_>,
        turnover: f32,
        unneeded: &mut [Floats],
    ) {
        self.history.expect_search(simd, seen.layer, seen.row(seen.last_rows(1).start));
        self.assign_rows(seen);
        for &stream in &self.active {
            let stream = &mut self.streams[stream];
            if seen.layer <= stream.layer || stream.rows.len() != stream.step_len {
                stream.begin_step(simd, &mut self.history, seen);
            }
            stream.layer = seen.layer;
            let tokens_a_step = if seen.is_prefill(stream.rows[0]) { 1 } else { stream.step_len };
            stream.record(simd, &mut self.history, seen, discount(turnover * tokens_a_step as f32));
            stream.vote(simd, &self.history, seen, unneeded);
        }
    }

    /// Makes the call's requests the active streams, as far as there are streams.
    #[inline(always)]
    fn assign_rows(&mut self, seen: &Seen<'_>) {
        self.calls += 1;
        self.active.clear();
        for row in seen.last_rows(MOST_ROWS) {
            let request = seen.request(row);
            let found = self.streams.iter().position(|s| s.request == request && s.call > 0);
            let Some(at) = found.or_else(|| self.adopt(request)) else { continue };
            let stream = &mut self.streams[at];
            if stream.call != self.calls {
                stream.call = self.calls;
                stream.rows.clear();
                self.active.push(at);
            }
            stream.rows.push(row);
        }
    }

    /// Gives a new request the stream that has been silent longest, unless all are in this call.
    fn adopt(&mut self, request: i64) -> Option<usize> {
        let (at, stream) = self.streams.iter_mut().enumerate().min_by_key(|(_, s)| s.call)?;
        (stream.call != self.calls).then(|| {
            stream.trail.clear();
            (stream.request, stream.step_len, stream.searches) = (request, 0, 0);
            at
        })
    }
}

impl Stream {
    /// Adds a token for each row.
    fn begin_step<S: Simd>(&mut self, simd: S, history: &mut History, seen: &Seen<'_>) {
        self.trail.drain(..self.trail.len().saturating_sub(HORIZON));
        for &row in &self.rows {
            let origin =
                Origin { request: self.request, call: self.call, prefill: seen.is_prefill(row) };
            let serial = history.add(origin, self.trail.last().map(|token| token.serial));
            self.trail.push(Token { serial, place: history.place(serial) });
        }
        let follows_last_search = self.rows.len() == 1 && self.searches > 0;
        history.write_priors(
            simd,
            follows_last_search.then_some(self.likeness.as_flattened()),
            &mut self.priors,
        );
        (self.step_len, self.searches) = (self.rows.len(), 0);
    }

    /// Records the step's routing in this layer. Each token of waiting cuts soonness by `discount`.
    #[simd]
    fn record<S: Simd>(&self, simd: S, history: &mut History, seen: &Seen<'_>, discount: f32) {
        let ladder = to_words(floats(simd, &powers(discount)) * f32::from(NEXT)).to_array();
        let rungs = ladder.iter().filter(|&&soonness| soonness > 0).count();
        let oldest = history.remembered().start;
        let forgotten = self.trail.iter().take_while(|token| token.serial < oldest).count();
        for (at, &row) in (self.trail.len() - self.step_len..).zip(&self.rows) {
            if at >= forgotten {
                let earlier = self.trail[forgotten..at].iter().rev().map(|token| token.place);
                let earlier = earlier.zip(ladder[..rungs].iter().copied());
                history.record(simd, seen.layer, self.trail[at].place, seen.row(row), earlier);
            }
        }
    }

    /// Lets the tokens most like the step's last one vote for what followed them.
    #[simd]
    fn vote<S: Simd>(
        &mut self,
        simd: S,
        history: &History,
        seen: &Seen<'_>,
        unneeded: &mut [Floats],
    ) {
        let (mut ids, mut len) = ([0; MOST_IDS], 0);
        let routed = seen.row(self.rows[self.step_len - 1]).iter().filter(|&&id| id >= 0);
        for (place, &id) in ids.iter_mut().zip(routed) {
            (*place, len) = (id as usize, len + 1);
        }
        if len == 0 {
            return;
        }
        self.searches += 1;
        let inertia = self.searches.ilog2().min(MOST_INERTIA);
        let found = history.search(
            simd,
            seen.layer,
            &ids[..len],
            inertia,
            &mut self.likeness,
            &self.priors,
        );

        let best = found[0].scores.max(found[1].scores).reduce_max();
        let sharpness = -HALVINGS / f32::from(ALIKE);
        let (mut places, mut weights, mut total) = ([[0; LANES]; 2], [[0; LANES]; 2], 0);
        for half in 0..2 {
            let scores = found[half].scores;
            let behind: u16x16<S> = (-scores + best).bitcast();
            let weight = to_words(exp2(to_floats(behind) * sharpness) * FULL_WEIGHT);
            let weight = weight & (!scores >> 15).bitcast::<u16x16<S>>();
            // Those without a say all read one row, which spares their cache misses.
            (found[half].places * weight.min(1)).store_array(&mut places[half]);
            weight.store_array(&mut weights[half]);
            total += weight.reduce_sum();
        }
        let scale = -1.0 / ((f32::from(total) + DOUBT) * f32::from(NEXT));
        for (part, unneeded) in unneeded.chunks_mut(4).enumerate() {
            let votes = history.votes(
                simd,
                seen.layer,
                part,
                places.as_flattened(),
                weights.as_flattened(),
            );
            for (unneeded, votes) in unneeded.iter_mut().zip(votes) {
                (floats(simd, unneeded) * (to_floats(votes) * scale + 1.0))
                    .max(1e-6)
                    .store_array(unneeded);
            }
        }
    }
}
