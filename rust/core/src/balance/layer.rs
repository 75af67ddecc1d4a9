//! The searches that are run for one layer.

use std::iter;

use super::cluster::Cluster;
use super::loads::LayerLoads;
use super::offers::{Offers, Score};
use super::packing::Packing;
use super::pricing::{LAYER_TOLERANCE, LOW_PRICE};
use super::{greedy, groups, search, steps};

/// From scratch, the search ends this close to a node's mean load, or closer if greedy packing
/// comes near that.
const FRESH_MARGIN: f64 = 0.0008;
/// From a layout in use, it aims just below greedy packing's peak, but between these margins over
/// the busiest node's mean. It may go further than is worth paying for: `pricing` decides that.
const MARGINS: (f64, f64) = (0.003, 0.007);
/// A less busy node's cap is lower than the busiest's by this part of the gap between their means.
const IDLE_NODE_RELIEF: f64 = 0.75;
/// How much heavier a share may be than it need be, before a replica is moved for that alone.
const SHARE_RATIO: f64 = 1.4;

pub(super) struct Layer<'a> {
    cluster: &'a Cluster,
    pub loads: LayerLoads,
    /// The mean load of a GPU.
    mean: f64,
    group_weights: Vec<i32>,
    /// What greedy packing makes of these loads from scratch.
    greedy_homes: Vec<usize>,
    greedy_score: Score,
}

impl<'a> Layer<'a> {
    /// Also returns the greedy layout.
    pub fn new(cluster: &'a Cluster, loads: LayerLoads) -> (Self, Vec<usize>) {
        let group_weights = groups::group_weights(cluster, &loads.weights);
        let mean = f64::from(group_weights.iter().sum::<i32>()) / cluster.gpus as f64;
        let greedy_homes = greedy::homes(cluster, &group_weights);
        let row = greedy::fill(cluster, &loads.weights, &greedy_homes, None);
        let packing = Packing::new(cluster, &loads.weights, row, None);
        let (greedy_score, row) = (Score::of(&packing, mean), packing.row);
        (Self { cluster, loads, mean, group_weights, greedy_homes, greedy_score }, row)
    }

    /// The score to keep up with, unless the layer has no load.
    pub fn par(&self) -> Option<Score> {
        (self.mean > 0.0).then_some(self.greedy_score)
    }

    pub fn score(&self, row: &[usize]) -> Score {
        if groups::are_whole(self.cluster, row) {
            Score::of(&self.packing(row.to_vec(), None), self.mean)
        } else {
            Score::ILLEGAL
        }
    }

    /// The best layout that is found, when there is none in use.
    pub fn arrange(&self, greedy_row: Vec<usize>) -> Vec<usize> {
        let mut best = self.level(&self.greedy_homes, greedy_row);
        if let Some(homes) = self.exchanges(self.greedy_homes.clone()).skip(1).last() {
            let other =
                self.level(&homes, greedy::fill(self.cluster, &self.loads.weights, &homes, None));
            if other.peak() < best.peak() {
                best = other;
            }
        }
        if !self.has_patterns() {
            return best.row;
        }
        best.edits.clear();
        let offers = steps::offers(best, &self.loads.patterns);
        let top = offers.best_balance();
        offers.row(offers.list.iter().position(|offer| offer.score.balance >= top).unwrap_or(0))
    }

    /// What `previous`, which has this `score`, could become. If the model's change of load
    /// `is_noise`, a layer that is near its best is not searched. If the budget of moves `is_tight`,
    /// swaps alone are tried too: they gain from the first move, where new replicas may not.
    pub fn offers(
        &self,
        previous: &[usize],
        score: Score,
        is_noise: bool,
        is_tight: bool,
    ) -> Offers {
        let cluster = self.cluster;
        let mut offers = Offers::new(previous.to_vec(), 0, score);
        let presence = groups::presence(cluster, previous);
        let nearest = groups::nearest_homes(cluster, &presence);
        let hope = self.best_possible(&nearest).max(self.greedy_score.balance);
        if is_noise && hope - score.balance <= LAYER_TOLERANCE {
            return offers;
        }
        if is_tight {
            self.search(&nearest, previous, &[None], &mut offers);
        }
        let mut options: Vec<_> = self.exchanges(nearest).collect();
        let greedy_homes = groups::renumbered(cluster, &presence, &self.greedy_homes);
        if !options.contains(&greedy_homes) {
            options.push(greedy_homes);
        }
        for homes in options {
            let displaced = groups::displaced(cluster, &presence, &homes) as f64;
            let cost = LOW_PRICE * displaced / cluster.slots as f64;
            if self.best_possible(&homes) - cost > offers.best_balance() {
                self.search(&homes, previous, &[Some(SHARE_RATIO), Some(1.0)], &mut offers);
            }
        }
        offers
    }

    /// What `row` could become to suit each kind of step.
    pub fn step_offers(&self, row: Vec<usize>, previous: &[usize]) -> Offers {
        if self.has_patterns() && groups::are_whole(self.cluster, &row) {
            steps::offers(self.packing(row, Some(previous)), &self.loads.patterns)
        } else {
            Offers::new(row, 0, Score::both(1.0))
        }
    }

    /// Whether its steps differ, and could be balanced better than their sum.
    pub fn has_patterns(&self) -> bool {
        self.loads.patterns.len() > 1 && !self.cluster.is_roomy()
    }

    fn packing<'b>(&'b self, row: Vec<usize>, previous: Option<&'b [usize]>) -> Packing<'b> {
        Packing::new(self.cluster, &self.loads.weights, row, previous)
    }

    /// `homes`, and then after each exchange of two groups that relieves the busiest node.
    fn exchanges(&self, homes: Vec<usize>) -> impl Iterator<Item = Vec<usize>> {
        let next = |homes: &Vec<usize>| groups::exchanged(self.cluster, &self.group_weights, homes);
        iter::successors(Some(homes), next).take(self.cluster.groups)
    }

    /// By node, the mean load of its GPUs.
    fn node_means(&self, homes: &[usize]) -> Vec<f64> {
        let loads = groups::node_loads(self.cluster, &self.group_weights, homes);
        loads
            .into_iter()
            .map(|load| f64::from(load) / self.cluster.gpus_per_node() as f64)
            .collect()
    }

    /// The balance if each node's GPUs shared its load equally.
    fn best_possible(&self, homes: &[usize]) -> f64 {
        let busiest = self.node_means(homes).into_iter().fold(0.0, f64::max);
        if busiest > 0.0 { self.mean / busiest } else { 1.0 }
    }

    /// Evens out each node of `row`, whatever that moves.
    fn level(&self, homes: &[usize], row: Vec<usize>) -> Packing<'_> {
        if self.cluster.is_roomy() {
            return self.packing(greedy::mirror(self.cluster, homes), None);
        }
        let mut packing = self.packing(row, None);
        let greedy_excess = self.best_possible(homes) / self.greedy_score.balance - 1.0;
        let margin = (greedy_excess / 4.0).clamp(0.0, FRESH_MARGIN);
        let cap = |mean: f64| (mean * (1.0 + margin)) as i32;
        let caps: Vec<_> = self.node_means(homes).into_iter().map(cap).collect();
        packing.remove_duplicates();
        search::descend(&mut packing, &caps, &mut |_| {});
        search::shake(packing, &caps)
    }

    /// Adds to `offers` the layouts on the way from `previous`, with the groups at `homes`.
    ///
    /// Each pass adjusts the replicas, if it has a ratio for that, and then swaps. A later pass is
    /// only run while the layer is behind greedy packing.
    fn search(
        &self,
        homes: &[usize],
        previous: &[usize],
        passes: &[Option<f64>],
        offers: &mut Offers,
    ) {
        let start = if self.cluster.is_roomy() {
            greedy::mirror(self.cluster, homes)
        } else {
            greedy::fill(self.cluster, &self.loads.weights, homes, Some(previous))
        };
        let mut packing = self.packing(start.clone(), Some(previous));
        let mut visit = |packing: &Packing<'_>| offers.add(packing, Score::of(packing, self.mean));
        if self.cluster.is_roomy() {
            visit(&packing);
        } else {
            let means = self.node_means(homes);
            let busiest = means.iter().copied().fold(0.0, f64::max);
            let greedy_peak = self.mean / self.greedy_score.balance;
            let cap = (greedy_peak * 0.999)
                .clamp(busiest * (1.0 + MARGINS.0), busiest * (1.0 + MARGINS.1));
            let cap_of = |mean: &f64| (cap - (busiest - mean) * IDLE_NODE_RELIEF) as i32;
            let caps: Vec<_> = means.iter().map(cap_of).collect();

            packing.remove_duplicates();
            visit(&packing);
            for &pass in passes {
                if let Some(ratio) = pass {
                    search::adjust_replicas(&mut packing, &caps, ratio, &mut visit);
                }
                search::descend(&mut packing, &caps, &mut visit);
                if f64::from(packing.peak()) <= cap.max(greedy_peak) {
                    break;
                }
            }
        }
        offers.finish(start, packing);
    }
}
