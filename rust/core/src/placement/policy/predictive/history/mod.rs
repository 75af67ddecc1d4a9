//! The routing of recent tokens, laid out for [`search`].

mod search;

use fearless_simd::prelude::*;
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
/// The most ids of a token that a search compares, so that their count fits in four bits.
pub const MOST_IDS: usize = 15;
/// The soonness of an expert that the very next token routes.
pub const NEXT: u16 = 15;
/// The likeness of two tokens that routed the same experts.
pub const ALIKE: u16 = 1 << 14;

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
