//! Which moves earn their cost.
//!
//! A layer's *par* is the score that EPLB's greedy packing reaches when it may move everything.
//! A *price* is the least gain that is accepted for moving all of a layer's slots, so at a price of
//! 0.5, moving 2% of them must gain 0.01. Moves are cheap while the model is well below par, and
//! dear once it is near. All layers compete, as the model's time is the sum of theirs.

use super::offers::{Offer, Offers, Score};

/// The price while the model, or one layer, is further below par than is tolerated.
pub(super) const LOW_PRICE: f64 = 0.01;
/// The price otherwise.
const HIGH_PRICE: f64 = 0.7;

/// A mean shortfall up to this is taken for noise.
const NOISE: f64 = 0.0045;
/// The mean shortfall that may remain when moves are dear.
const MODEL_TOLERANCE: f64 = 0.003;
/// The shortfall that may remain in one layer.
pub(super) const LAYER_TOLERANCE: f64 = 0.03;

/// How far the layers that have any load are below par.
pub(super) struct Standing {
    /// By layer; `None` without any load.
    pars: Vec<Option<Score>>,
    /// The mean of par less the present score.
    behind: Score,
    /// What one layer counts for in that mean.
    layer_weight: f64,
    /// Whether the model was near par from the start.
    pub is_noise: bool,
}

impl Standing {
    pub fn new(pars: Vec<Option<Score>>, scores: &[Score]) -> Self {
        let layer_weight = 1.0 / pars.iter().flatten().count().max(1) as f64;
        let mut standing = Self { pars, behind: Score::both(0.0), layer_weight, is_noise: false };
        for (layer, &score) in scores.iter().enumerate() {
            standing.change(layer, standing.pars[layer].unwrap_or(score), score);
        }
        standing.is_noise = standing.shortfall() <= NOISE;
        standing
    }

    /// For layers that are judged by [`HIGH_PRICE`] alone.
    pub fn without_pars(layers: usize) -> Self {
        Self::new(vec![None; layers], &[])
    }

    fn shortfall(&self) -> f64 {
        self.behind.balance.max(self.behind.outlook)
    }

    fn change(&mut self, layer: usize, from: Score, to: Score) {
        if self.pars[layer].is_some() {
            self.behind.balance += (from.balance - to.balance) * self.layer_weight;
            self.behind.outlook += (from.outlook - to.outlook) * self.layer_weight;
        }
    }

    fn price(&self, layer: usize, score: Score) -> f64 {
        let lags =
            self.pars[layer].is_some_and(|par| par.balance - score.balance > LAYER_TOLERANCE);
        if lags || (!self.is_noise && self.shortfall() > MODEL_TOLERANCE) {
            LOW_PRICE
        } else {
            HIGH_PRICE
        }
    }
}

/// The index of one offer for each layer. `budget` falls by the moves that they add.
///
/// The next offer taken is always the one that gains the most for each move.
pub(super) fn choose(
    layers: &[Offers],
    mut standing: Standing,
    slots: usize,
    budget: &mut usize,
) -> Vec<usize> {
    let mut taken = vec![0; layers.len()];
    let (mut rates, mut upgrades): (Vec<_>, Vec<_>) =
        layers.iter().map(|offers| best_upgrade(&offers.list, 0, *budget)).unzip();
    loop {
        let (mut layer, mut best) = (0, 0.0);
        for (at, &rate) in rates.iter().enumerate() {
            if rate > best {
                (layer, best) = (at, rate);
            }
        }
        if best == 0.0 {
            return taken;
        }
        let offers = &layers[layer].list;
        let (now, next) = (offers[taken[layer]], offers[upgrades[layer]]);
        if best * (slots as f64) < standing.price(layer, now.score) {
            rates[layer] = 0.0;
            continue;
        }
        // The budget may have shrunk since this upgrade was found.
        if let Some(left) = budget.saturating_add(now.moves).checked_sub(next.moves) {
            standing.change(layer, now.score, next.score);
            (*budget, taken[layer]) = (left, upgrades[layer]);
        }
        (rates[layer], upgrades[layer]) = best_upgrade(offers, taken[layer], *budget);
    }
}

/// The greatest gain for each added move, and the offer that has it. No offer may lower the balance.
fn best_upgrade(offers: &[Offer], taken: usize, budget: usize) -> (f64, usize) {
    let now = offers[taken];
    let mut best = (0.0, taken);
    for (index, offer) in offers.iter().enumerate() {
        let added = offer.moves.saturating_sub(now.moves);
        if offer.score.balance > now.score.balance && added <= budget {
            let rate = (offer.score.value() - now.score.value()) / (added as f64).max(0.5);
            if rate > best.0 {
                best = (rate, index);
            }
        }
    }
    best
}
