//! The layouts that one layer could be given, with what each costs and gains.

use super::packing::Packing;

/// A GPU with heavy shares swings more than one with many light ones. If each load drifts by a
/// tenth, its load's variance is 0.1² times the squares of its shares, and the 32-norm expects it to
/// be higher by 32 / 2 times that, over the mean.
const SWING: f64 = 0.16;

/// How good a layout is. Higher is better, and neither part is above 1.
#[derive(Clone, Copy, Debug)]
pub(super) struct Score {
    /// The mean GPU load over the largest.
    pub balance: f64,
    /// The same with a soft maximum, which counts every GPU that is near the top. Any of them may
    /// be the busiest once the loads drift, so it predicts the balance of the next window.
    pub outlook: f64,
}

impl Score {
    /// The score of a layout that breaks a rule. Any repair is worth its moves.
    pub const ILLEGAL: Self = Self::both(-1000.0);

    pub const fn both(value: f64) -> Self {
        Self { balance: value, outlook: value }
    }

    /// The soft maximum is the 32-norm. Squares and square roots round alike on every machine.
    pub fn of(packing: &Packing<'_>, mean: f64) -> Self {
        if mean == 0.0 {
            return Self::both(1.0);
        }
        let scale = 1.0 / mean;
        let power = |(&load, &squares): (&i32, &i64)| {
            let expected = f64::from(load) + SWING * scale * squares as f64;
            (0..5).fold(expected * scale, |x, _| x * x)
        };
        let powers = packing.loads.iter().zip(&packing.squares).map(power);
        let mean_power = powers.sum::<f64>() / packing.loads.len() as f64;
        let peak = packing.peak().max(1);
        let soft_peak = (0..5).fold(mean_power, |x, _| x.sqrt());
        Self { balance: mean / f64::from(peak), outlook: 1.0 / soft_peak }
    }

    /// Both parts in one number.
    pub fn value(self) -> f64 {
        0.4 * self.balance + 0.6 * self.outlook
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    /// Counted from the layout in use.
    pub moves: usize,
    pub score: Score,
    /// The layout is the start of this search after so many of its edits.
    search: usize,
    edits: usize,
}

/// A row of slots, and the writes to it: a slot and an expert each.
type Search = (Vec<usize>, Vec<(usize, usize)>);

pub(super) struct Offers {
    /// The first is to leave the layer as it is.
    pub list: Vec<Offer>,
    searches: Vec<Search>,
}

impl Offers {
    pub fn new(row: Vec<usize>, moves: usize, score: Score) -> Self {
        let list = vec![Offer { moves, score, search: 0, edits: 0 }];
        Self { list, searches: vec![(row, Vec::new())] }
    }

    /// Adds the present state of `packing`, whose search is yet to be [finished](Self::finish).
    pub fn add(&mut self, packing: &Packing<'_>, score: Score) {
        // Even a change within one GPU is not made when no moves are allowed.
        let moves = packing.moves.max(1);
        self.list.push(Offer {
            moves,
            score,
            search: self.searches.len(),
            edits: packing.edits.len(),
        });
    }

    /// Ends the search that took `packing` from the row `start` to where it is.
    pub fn finish(&mut self, start: Vec<usize>, packing: Packing<'_>) {
        self.searches.push((start, packing.edits));
    }

    pub fn best_balance(&self) -> f64 {
        self.list.iter().map(|offer| offer.score.balance).fold(f64::MIN, f64::max)
    }

    pub fn row(&self, index: usize) -> Vec<usize> {
        let offer = self.list[index];
        let (start, edits) = &self.searches[offer.search];
        let mut row = start.clone();
        for &(slot, expert) in &edits[..offer.edits] {
            row[slot] = expert;
        }
        row
    }
}
