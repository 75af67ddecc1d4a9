//! Asking the history: which tokens routed like this one, and what was routed after them?

use fearless_simd::prelude::*;
use fearless_simd::{i16x32, u16x16, u16x32};
use fearless_simd_macros::simd;

use super::super::math::{Floats, LANES, exp2, floats, to_floats, to_words};
use super::{ALIKE, BLOCK, BUCKETS, History, Line, MAX_BLOCKS, NEXT};
use crate::placement::PlacementError;
use crate::placement::isa::prefetch;
use crate::placement::memory::Zeroed;

/// The low bits of a score, which say in which line of its block the token is.
const LINE_BITS: u16 = 15;
/// How much the likeness of the tokens before two tokens counts, in 16ths.
const CONTEXT: u16 = 6;
/// The nearest neighbour's weight in the vote.
const FULL_WEIGHT: f32 = 128.0;
/// A weight that votes for nothing, so that one neighbour alone does not give certainty.
const DOUBT: f32 = 16.0;

/// How like one request's latest token the remembered ones are.
pub struct Likeness {
    /// By place: a moving average over the layers that were searched.
    overlaps: Zeroed<Line>,
    /// By place: what is added to `overlaps` in this step.
    priors: Zeroed<[i16; BUCKETS]>,
    /// The first `window_len` are the blocks that this step searches, oldest first.
    window: [u8; MAX_BLOCKS],
    window_len: usize,
}

impl Likeness {
    pub fn new(history: &History) -> Result<Self, PlacementError> {
        let lines = history.capacity() / BUCKETS;
        let (overlaps, priors) = (Zeroed::new(lines)?, Zeroed::new(lines)?);
        Ok(Self { overlaps, priors, window: [0; MAX_BLOCKS], window_len: 0 })
    }
}

/// The tokens that vote.
#[derive(Default)]
pub struct Neighbours {
    /// The first `len` of these and of `weights` count.
    places: Line,
    weights: Line,
    len: usize,
    /// What turns a sum of votes into minus a soonness from 0 to 1.
    scale: f32,
}

impl History {
    /// Starts a token's searches, in the latest `blocks`. A token's prior is its bonus and, if the
    /// `last_search` was for the token before this one, a share of the likeness of the token before it.
    ///
    /// Tokens are in step with their predecessors for as long as a batch keeps its size, so one load
    /// fetches 32 of those. A token that is out of step with its line does without.
    #[simd]
    pub fn write_priors<S: Simd>(
        &self,
        simd: S,
        likeness: &mut Likeness,
        blocks: usize,
        last_search: bool,
    ) {
        let end = self.added.div_ceil(BLOCK as u64);
        let serials = end.saturating_sub(blocks.min(self.blocks) as u64)..end;
        let (overlaps, priors) = (likeness.overlaps.as_flattened(), &mut *likeness.priors);
        let (bonuses, gaps) = (&*self.bonuses, &*self.gaps);
        likeness.window_len = 0;
        for block in serials.map(|block| (block % self.blocks as u64) as usize) {
            likeness.window[likeness.window_len] = block as u8;
            likeness.window_len += 1;
            for line in 16 * block..16 * (block + 1) {
                let mut sum: u16x32<S> = i16x32::load_array_ref(simd, &bonuses[line]).bitcast();
                let gap = self.usual_gaps[line];
                if last_search
                    && gap > 0
                    && let Some(start) = (line * BUCKETS).checked_sub(gap.into())
                {
                    let before = u16x32::from_slice(simd, &overlaps[start..start + BUCKETS]);
                    let is_in_step = u16x32::load_array_ref(simd, &gaps[line]).simd_eq(gap);
                    sum = is_in_step.select(sum + (before >> 4) * CONTEXT, sum);
                }
                let tagged = (sum & !LINE_BITS) | (line % 16) as u16;
                tagged.bitcast::<i16x32<S>>().store_array(&mut priors[line]);
            }
        }
    }

    /// Moves each token's likeness towards its overlap with the experts `ids` of `layer`, by one
    /// part in `2^inertia`. Returns the place and the score, which is likeness plus prior, of each
    /// bucket's best token. The score is negative if the bucket has no fit token.
    #[simd]
    pub fn search<S: Simd>(
        &self,
        simd: S,
        layer: usize,
        ids: &[usize],
        inertia: u32,
        likeness: &mut Likeness,
    ) -> (Line, [i16; BUCKETS]) {
        let gain = (ALIKE >> inertia) / ids.len() as u16;
        let columns = &self.columns[layer * self.experts * self.blocks..];
        let window = &likeness.window[..likeness.window_len];
        for &block in window {
            for &expert in ids {
                prefetch(simd, columns, expert * self.blocks + usize::from(block));
            }
        }
        let overlaps = likeness.overlaps.as_chunks_mut::<16>().0;
        let priors = likeness.priors.as_chunks::<16>().0;
        let (mut best, mut best_block) = (i16x32::splat(simd, -1), u16x32::splat(simd, 0));
        for block in window.iter().map(|&block| usize::from(block)) {
            // Nibble `n` of the `j`th count is the number of columns that have bit `4 n + j`.
            let mut counts = [u16x32::splat(simd, 0); 4];
            for &expert in ids {
                let column = u16x32::load_array_ref(simd, &columns[expert * self.blocks + block]);
                for j in 0..4 {
                    counts[j as usize] += (column >> j) & 0x1111;
                }
            }
            let (overlaps, priors) = (&mut overlaps[block], &priors[block]);
            let mut highest = i16x32::splat(simd, -1);
            for nibble in 0..4 {
                for (j, count) in counts.iter_mut().enumerate() {
                    let line = 4 * nibble + j;
                    let old = u16x32::load_array_ref(simd, &overlaps[line]);
                    let new = old - (old >> inertia) + (*count & 15) * gain;
                    new.store_array(&mut overlaps[line]);
                    *count >>= 4;
                    let prior = i16x32::load_array_ref(simd, &priors[line]);
                    highest = highest.max((new & !LINE_BITS).bitcast::<i16x32<S>>() + prior);
                }
            }
            best_block =
                highest.simd_ge(best).select(u16x32::splat(simd, block as u16), best_block);
            best = best.max(highest);
        }
        let lines = best_block * 16 + (best.bitcast::<u16x32<S>>() & LINE_BITS);
        let places = lines * BUCKETS as u16 + u16x32::from_fn(simd, |lane| lane as u16);
        (places.to_array(), (best & !LINE_BITS as i16).to_array())
    }

    /// Keeps the best `count` of a search's results, one from each group of buckets, and weighs
    /// them. A weight halves each time that the score falls by a tenth or, in a full history, whose
    /// neighbours are closer, by a fourteenth.
    #[simd]
    pub fn choose<S: Simd>(
        &self,
        simd: S,
        layer: usize,
        (mut places, mut scores): (Line, [i16; BUCKETS]),
        count: usize,
        neighbours: &mut Neighbours,
    ) {
        for bucket in count..BUCKETS {
            let (group, score) = (bucket & (count - 1), std::mem::replace(&mut scores[bucket], -1));
            let better = if score > scores[group] { bucket } else { group };
            (places[group], scores[group]) = (places[better], scores[group].max(score));
        }
        let remembered = self.remembered().end - self.remembered().start;
        let halvings = 10.0 + remembered as f32 * (4.0 / (MAX_BLOCKS * BLOCK) as f32);
        let scores = i16x32::load_array_ref(simd, &scores);
        let behind: u16x32<S> = (-scores + scores.reduce_max()).bitcast();
        let weigh = |behind| {
            to_words(exp2(to_floats(behind) * (-halvings / f32::from(ALIKE))) * FULL_WEIGHT)
        };
        let (low, high) = behind.split();
        let weights = weigh(low).combine(weigh(high)) & (!scores >> 15).bitcast::<u16x32<S>>();
        // Those without a say all read one row, which spares their cache misses.
        (u16x32::load_array_ref(simd, &places) * weights.min(1))
            .store_array(&mut neighbours.places);
        weights.store_array(&mut neighbours.weights);
        neighbours.len = count;
        neighbours.scale = -1.0 / ((f32::from(weights.reduce_sum()) + DOUBT) * f32::from(NEXT));
        let (rows, stride) = (&self.soonness[self.row(0, layer)..], self.row(1, 0));
        for &place in &neighbours.places[..count] {
            prefetch(simd, rows, usize::from(place) * stride);
        }
    }

    /// Multiplies each expert's `unneeded` by one less its mean soonness after the `neighbours`.
    #[simd]
    pub fn vote<S: Simd>(
        &self,
        simd: S,
        layer: usize,
        neighbours: &Neighbours,
        unneeded: &mut [Floats],
    ) {
        for (part, unneeded) in unneeded.chunks_mut(8).enumerate() {
            if unneeded.len() > 4 {
                self.vote_on::<S, u16x32<S>>(simd, layer, part, neighbours, unneeded);
            } else {
                self.vote_on::<S, u16x16<S>>(simd, layer, part, neighbours, unneeded);
            }
        }
    }

    /// [`Self::vote`] for the `part`th 128 experts, or with 16 lanes in `V`, for their first half.
    #[inline(always)]
    fn vote_on<S: Simd, V: SimdInt<S, Element = u16>>(
        &self,
        simd: S,
        layer: usize,
        part: usize,
        neighbours: &Neighbours,
        unneeded: &mut [Floats],
    ) {
        let rows = self.soonness[self.row(0, layer) + 2 * part..].as_flattened();
        // Each sum also holds 16 times the next, modulo 2^16, which spares masking every row.
        let (mut sums, stride) = ([V::splat(simd, 0); 4], self.row(1, 0) * LANES);
        for (&place, &weight) in neighbours.places[..neighbours.len].iter().zip(&neighbours.weights)
        {
            let start = usize::from(place) * stride;
            // Most of these tokens will be neighbours in the next layer too.
            prefetch(simd, rows, start + self.routed.len() * LANES);
            let row = V::from_slice(simd, &rows[start..start + V::LEN]);
            for nibble in 0..4 {
                sums[nibble as usize] += (row >> (4 * nibble)) * weight;
            }
        }
        let [a, b, c, d] = sums;
        let sums = [a - (b << 4), b - (c << 4), c - (d << 4), d];
        for (at, unneeded) in unneeded.iter_mut().enumerate() {
            let votes =
                u16x16::from_slice(simd, &sums[at % 4].as_slice()[at / 4 * LANES..][..LANES]);
            let left = to_floats(votes) * neighbours.scale + 1.0;
            (floats(simd, unneeded) * left).max(1e-6).store_array(unneeded);
        }
    }
}
