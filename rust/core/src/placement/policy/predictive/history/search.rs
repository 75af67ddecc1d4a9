//! Asking the history: which tokens routed like this one, and what was routed after them?

use fearless_simd::prelude::*;
use fearless_simd::{i16x16, u16x16};
use fearless_simd_macros::simd;

use super::super::math::{LANES, Words, words};
use super::{ALIKE, BLOCK, History, MOST_BLOCKS, NEIGHBOURS};
use crate::placement::isa::prefetch;

/// How much the likeness of the tokens before two tokens counts, in 16ths.
const CONTEXT: u16 = 6;
/// The low bits of a score, which say in which round of the buckets its token is.
const ROUND: u16 = (MOST_BLOCKS * BLOCK / NEIGHBOURS - 1) as u16;

/// The best token of half of the buckets.
#[derive(Clone, Copy)]
pub struct Neighbours<S: Simd> {
    pub places: u16x16<S>,
    /// Likeness plus prior; negative if the bucket had no fit token.
    pub scores: i16x16<S>,
}

impl History {
    /// Starts to fetch what a search for `ids` in `layer` will read.
    #[inline(always)]
    pub fn expect_search<S: Simd>(&self, simd: S, layer: usize, ids: &[i32]) {
        let columns = &self.columns[layer * self.experts * self.blocks..];
        for &id in ids {
            for block in (0..MOST_BLOCKS).step_by(2) {
                prefetch(
                    simd,
                    columns,
                    (id as usize).wrapping_mul(self.blocks).wrapping_add(block),
                );
            }
        }
    }

    /// Writes each token's prior for a new search: its standing and, given the `likeness` that the
    /// request's last search ended with, a share of the likeness of the tokens before the two.
    #[simd]
    pub fn write_priors<S: Simd>(
        &self,
        simd: S,
        likeness: Option<&[u16]>,
        priors: &mut [[i16; LANES]],
    ) {
        let likeness = likeness.unwrap_or_default();
        let tokens = self.standing.as_chunks().0.iter().zip(self.previous.as_chunks::<LANES>().0);
        for (vector, (prior, (standing, previous))) in priors.iter_mut().zip(tokens).enumerate() {
            let before =
                previous.map(|place| likeness.get(usize::from(place)).copied().unwrap_or(0));
            let sum = i16x16::load_array_ref(simd, standing).bitcast::<u16x16<S>>()
                + (words(simd, &before) >> 4) * CONTEXT;
            ((sum & !ROUND) | (vector / 2) as u16).bitcast::<i16x16<S>>().store_array(prior);
        }
    }

    /// Moves each token's `likeness` towards its overlap with the experts `ids` of `layer`, by one
    /// part in `2^inertia`, and finds the tokens whose likeness plus prior is highest.
    #[simd]
    pub fn search<S: Simd>(
        &self,
        simd: S,
        layer: usize,
        ids: &[usize],
        inertia: u32,
        likeness: &mut [Words],
        priors: &[[i16; LANES]],
    ) -> [Neighbours<S>; 2] {
        let gain = (ALIKE >> inertia) / ids.len() as u16;
        let columns = &self.columns[layer * self.experts * self.blocks..];
        let used = self.blocks.min(self.added.div_ceil(BLOCK as u64) as usize);
        let blocks = likeness.as_chunks_mut::<16>().0.iter_mut().zip(priors.as_chunks::<16>().0);

        // All columns are counted before any likeness is, so that their cache misses overlap.
        // Nibble `n` of a block's `j`th count is the number of columns that have bit `4 n + j`.
        let mut counts = [[u16x16::splat(simd, 0); 4]; MOST_BLOCKS];
        for (block, counts) in counts.iter_mut().enumerate().take(used) {
            let mut sums = *counts;
            for &expert in ids {
                let column = words(simd, &columns[expert * self.blocks + block]);
                for (sum, j) in sums.iter_mut().zip(0..) {
                    *sum += (column >> j) & 0x1111;
                }
            }
            *counts = sums;
        }

        let mut best = [i16x16::splat(simd, -1); 2];
        for ((likeness, priors), mut counts) in blocks.zip(counts).take(used) {
            for (likeness, priors) in
                likeness.as_chunks_mut::<4>().0.iter_mut().zip(priors.as_chunks::<4>().0)
            {
                for j in 0..4 {
                    let old = words(simd, &likeness[j]);
                    let new = old - (old >> inertia) + (counts[j] & 15) * gain;
                    new.store_array(&mut likeness[j]);
                    counts[j] >>= 4;
                    let scores = (new & !ROUND).bitcast::<i16x16<S>>()
                        + i16x16::load_array_ref(simd, &priors[j]);
                    best[j % 2] = best[j % 2].max(scores);
                }
            }
        }
        let lanes = u16x16::from_fn(simd, |lane| lane as u16);
        let (low, high) =
            (best[0].bitcast::<u16x16<S>>() & ROUND, best[1].bitcast::<u16x16<S>>() & ROUND);
        [
            Neighbours { places: low * NEIGHBOURS as u16 + lanes, scores: best[0] & !ROUND as i16 },
            Neighbours {
                places: high * NEIGHBOURS as u16 + lanes + LANES as u16,
                scores: best[1] & !ROUND as i16,
            },
        ]
    }

    /// For the `part`th 64 experts of `layer`: the sum of their soonness after the tokens in
    /// `places`, times those tokens' `weights`, which must add up to at most `65_535 / NEXT`.
    #[inline(always)]
    pub fn votes<S: Simd>(
        &self,
        simd: S,
        layer: usize,
        part: usize,
        places: &[u16],
        weights: &[u16],
    ) -> [u16x16<S>; 4] {
        let (rows, stride) = (&self.soonness[self.row(0, layer) + part..], self.row(1, 0));
        let mut votes = [u16x16::splat(simd, 0); 4];
        for (&place, &weight) in places.iter().zip(weights) {
            let row = words(simd, &rows[usize::from(place) * stride]);
            // Most of these tokens will be neighbours in the next layer too.
            prefetch(simd, rows, usize::from(place) * stride + self.routed.len());
            for (votes, nibble) in votes.iter_mut().zip(0..) {
                *votes += ((row >> (4 * nibble)) & 15) * weight;
            }
        }
        votes
    }
}
