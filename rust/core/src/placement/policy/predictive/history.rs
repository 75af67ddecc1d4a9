//! The routing of recent tokens, laid out for two questions: which tokens routed like this one,
//! and what was routed after them?

use fearless_simd::prelude::*;
use fearless_simd::{i16x16, u16x16};
use fearless_simd_macros::simd;

use super::math::{LANES, Words, words};
use crate::placement::PlacementError;
use crate::placement::isa::prefetch;
use crate::placement::memory::{Zeroed, filled};
use crate::placement::snapshot::Token;

/// Tokens are forgotten this many at a time: one bit each in a vector.
const BLOCK: usize = 16 * LANES;
/// A search finds the best token in each of this many buckets, which needs no sorting and nearly
/// always includes the best few overall.
pub const NEIGHBOURS: usize = 2 * LANES;
/// The soonness of an expert that the very next token routes.
pub const NEXT: u16 = 15;
/// The likeness of two tokens that routed the same experts.
pub const ALIKE: u16 = 1 << 14;
/// The most ids of a token that a search compares, so that their count fits in four bits.
pub const MOST_IDS: usize = 15;

/// Memory for the history. Larger models remember fewer tokens.
const BUDGET_BYTES: usize = 14 << 20;
/// What the least useful history may take; a model that needs more gets none.
const LIMIT_BYTES: usize = 48 << 20;
const FEWEST_BLOCKS: usize = 2;
/// A search takes time in proportion.
const MOST_BLOCKS: usize = 8;

/// The standing of a token that must not be found: nothing has followed it, or it is forgotten.
const UNFIT: i16 = i16::MIN;
/// The standing of a token that has just become fit. It loses a 32nd every 16 tokens.
const RECENT: i16 = (ALIKE / 7) as i16;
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

/// Where a token came from.
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub request: i64,
    /// The call that brought it.
    pub call: u64,
    pub prefill: bool,
}

/// A ring of tokens. A token has a *serial*, counted from 0, and while remembered a *place*.
pub struct History {
    layers: usize,
    experts: usize,
    blocks: usize,
    /// Tokens added so far.
    added: u64,
    /// By layer: the tokens whose places have been wiped in it. Each layer does its own part when
    /// it is called, so that no call pays for all.
    wiped: Vec<u64>,
    /// `[layer, expert, block]`: bit `j` of lane `i` says that the token in place `16 j + i` of the
    /// block routed the expert.
    columns: Zeroed<Words>,
    /// `[place, layer, experts / 64]`: four bits for each expert, higher the sooner the token's
    /// request routed it afterwards. Nibble `j` of lane `i` is expert `16 j + i` of the 64.
    /// Neighbours change little from layer to layer, so this order keeps their pages in the TLB.
    soonness: Zeroed<Words>,
    /// By place: the place of the request's token before, or `capacity` if there is none.
    previous: Vec<u16>,
    /// By place: a bonus for being recent, or [`UNFIT`].
    standing: Vec<i16>,
    /// By place.
    origins: Vec<Origin>,
    /// Scratch: a row of `soonness`.
    routed: Vec<Words>,
}

impl History {
    /// An empty history, unless the model is too large for one.
    pub fn new(layers: usize, experts: usize) -> Result<Option<Self>, PlacementError> {
        let width = experts.div_ceil(4 * LANES);
        let block_bytes =
            layers.saturating_mul(experts + BLOCK * width).saturating_mul(size_of::<Words>());
        if block_bytes > LIMIT_BYTES / FEWEST_BLOCKS {
            return Ok(None);
        }
        let blocks = (BUDGET_BYTES / block_bytes).clamp(FEWEST_BLOCKS, MOST_BLOCKS);
        let capacity = blocks * BLOCK;
        Ok(Some(Self {
            layers,
            experts,
            blocks,
            added: 0,
            wiped: filled(0, layers)?,
            columns: Zeroed::new(layers * experts * blocks)?,
            soonness: Zeroed::new(layers * capacity * width)?,
            previous: filled(capacity as u16, capacity)?,
            standing: filled(UNFIT, capacity)?,
            origins: filled(Origin::default(), capacity)?,
            routed: filled([0; LANES], width)?,
        }))
    }

    /// How many places there are.
    pub fn capacity(&self) -> usize {
        self.blocks * BLOCK
    }

    /// The serials of the remembered tokens.
    #[inline]
    pub fn remembered(&self) -> std::ops::Range<u64> {
        let end_of_block = self.added.next_multiple_of(BLOCK as u64);
        end_of_block.saturating_sub(self.capacity() as u64)..self.added
    }

    /// Each round of the buckets starts at another one. Otherwise, in a batch of 32, all tokens of
    /// a request would share a bucket.
    pub fn place(&self, serial: u64) -> usize {
        let index = (serial % self.capacity() as u64) as usize;
        let round = index / NEIGHBOURS;
        round * NEIGHBOURS + (index + round * (round + 1) / 2) % NEIGHBOURS
    }

    /// Makes room for a token that follows the token `previous`, and returns its serial.
    pub fn add(&mut self, origin: Origin, previous: Option<u64>) -> u64 {
        let (serial, capacity) = (self.added, self.capacity());
        let place = self.place(serial);
        self.added += 1;
        if serial >= capacity as u64 && serial.is_multiple_of(BLOCK as u64) {
            self.standing[place / BLOCK * BLOCK..][..BLOCK].fill(UNFIT);
        }
        if serial.is_multiple_of(16) {
            for standing in &mut self.standing {
                *standing -= (*standing).max(0) >> 5;
            }
        }
        let previous = previous.filter(|serial| self.remembered().contains(serial));
        let previous = previous.map(|serial| self.place(serial));
        if let Some(previous) = previous {
            self.standing[previous] = RECENT;
        }
        self.previous[place] = previous.unwrap_or(capacity) as u16;
        self.origins[place] = origin;
        serial
    }

    /// Wipes what forgotten tokens left in `layer` of the places that have been given out since.
    #[inline(always)]
    fn wipe(&mut self, layer: usize) {
        let first = self.wiped[layer].max(self.remembered().start).max(self.capacity() as u64);
        for serial in first..self.added {
            let (place, width) = (self.place(serial), self.routed.len());
            let row = self.row(place, layer);
            self.soonness[row..row + width].fill([0; LANES]);
            if serial.is_multiple_of(BLOCK as u64) {
                let columns = &mut self.columns[layer * self.experts * self.blocks..];
                for column in columns.chunks_exact_mut(self.blocks).take(self.experts) {
                    column[place / BLOCK] = [0; LANES];
                }
            }
        }
        self.wiped[layer] = self.added;
    }

    /// Where a token's soonness in `layer` starts.
    #[inline(always)]
    fn row(&self, place: usize, layer: usize) -> usize {
        (place * self.layers + layer) * self.routed.len()
    }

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

    /// Records that the token in `place` routed `ids` in `layer`. `earlier` gives the places of the
    /// request's tokens before it, each with the soonness that this token has for it.
    #[simd]
    pub fn record<S: Simd>(
        &mut self,
        simd: S,
        layer: usize,
        place: usize,
        ids: &[i32],
        earlier: impl Iterator<Item = (usize, u16)> + Clone,
    ) {
        self.wipe(layer);
        let columns = &mut self.columns[layer * self.experts * self.blocks + place / BLOCK..];
        self.routed.fill([0; LANES]);
        for expert in ids.iter().filter_map(|&id| usize::try_from(id).ok()) {
            columns[expert * self.blocks][place % LANES] |= 1 << (place / LANES % 16);
            self.routed[expert / (4 * LANES)][expert % LANES] |= 1 << (expert / LANES % 4 * 4);
        }
        let (start, stride) = (self.row(0, layer), self.row(1, 0));
        let rows = &mut self.soonness[start..];
        for (part, routed) in self.routed.iter().enumerate() {
            let routed = words(simd, routed);
            for (place, soonness) in earlier.clone() {
                prefetch(simd, rows, place * stride + part + self.routed.len());
                let row = &mut rows[place * stride + part];
                // The first use counts, so only nibbles that are still zero are set.
                let known = words(simd, row);
                let taken = known | (known >> 1);
                let fresh = routed & !(taken | (taken >> 2));
                (known | (fresh * soonness)).store_array(row);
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

    /// The remembered tokens, oldest first, grouped by the call that brought them.
    pub fn steps(&self) -> Vec<Vec<Token>> {
        let mut experts = vec![vec![Vec::new(); self.layers]; self.capacity()];
        for (key, column) in self.columns.chunks_exact(self.blocks).enumerate() {
            for (word, mut bits) in column.as_flattened().iter().copied().enumerate() {
                while bits != 0 {
                    let place = word / LANES * BLOCK
                        + bits.trailing_zeros() as usize * LANES
                        + word % LANES;
                    experts[place][key / self.experts].push((key % self.experts) as i32);
                    bits &= bits - 1;
                }
            }
        }
        let serials: Vec<_> = self.remembered().collect();
        let origin = |serial: u64| self.origins[self.place(serial)];
        let mut token = |&serial: &u64| {
            let mut experts = std::mem::take(&mut experts[self.place(serial)]);
            for (ids, _) in
                experts.iter_mut().zip(&self.wiped).filter(|&(_, &wiped)| wiped <= serial)
            {
                ids.clear();
            }
            Token { request: origin(serial).request, prefill: origin(serial).prefill, experts }
        };
        let steps = serials.chunk_by(|&a, &b| origin(a).call == origin(b).call);
        steps.map(|step| step.iter().map(&mut token).collect()).collect()
    }
}
