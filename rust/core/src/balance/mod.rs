//! Spreads each layer's experts over several GPUs, so that none waits for the busiest. No I/O.
//!
//! From scratch, a layer starts as [EPLB] would pack it (`greedy`), and swaps even it out
//! (`search`). Given the layout in use, the search starts from that instead, and each layout that it
//! passes through is an offer (`offers`). `pricing` then takes, over all layers, the offers that gain
//! the most for each move. With several steps, a second round suits the layout to each (`steps`).
//!
//! `moeplace.reference` has the same rules in Python, and must give the same layouts.
//!
//! [EPLB]: https://github.com/deepseek-ai/EPLB

mod cluster;
mod error;
mod greedy;
mod groups;
mod layer;
mod layout;
mod loads;
mod offers;
mod packing;
mod parallel;
mod pricing;
mod replicas;
mod search;
mod steps;
mod swaps;
#[cfg(test)]
mod tests;

pub use cluster::MAX_SLOTS;
pub use error::BalanceError;
pub use layout::Layout;
pub use loads::{Load, Loads};

use crate::config::{MoEExecMode, WorkerType};
use cluster::Cluster;
use layer::Layer;
use layout::LayerLayout;
use packing::count_replicas;
use parallel::Threads;
use pricing::Standing;

/// The layout that is in use.
#[derive(Clone, Copy, Debug)]
pub struct Previous<'a> {
    /// `[layers, slots]`, if it is valid.
    pub shape: &'a [usize],
    /// The expert in each slot.
    pub experts: &'a [i64],
}

/// Everything that [`balance_experts`] takes but the loads.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Slot `s` is on GPU `s / (slots / gpus)`.
    pub gpus: usize,
    /// Slots in a layer, over all GPUs.
    pub slots: usize,
    /// The GPUs fill the nodes in order.
    pub nodes: usize,
    /// Groups of consecutive experts. If `nodes` divides it, each group stays on one node.
    pub groups: usize,
    /// With it, a move must earn its cost.
    pub previous: Option<Previous<'a>>,
    /// The most moves, over all layers.
    pub max_moves: Option<usize>,
    /// A decode worker may spread a group over nodes.
    pub worker: WorkerType,
    /// `Reuse` only scores `previous`.
    pub mode: MoEExecMode,
}

/// Chooses replicas of each layer's experts, and their GPUs. The result depends on nothing but the
/// arguments.
pub fn balance_experts<T: Load>(
    loads: Loads<'_, T>,
    request: &Request<'_>,
) -> Result<Layout, BalanceError> {
    let Request { gpus, slots, nodes, groups, max_moves, worker, mode, .. } = *request;
    let cluster =
        &Cluster::new(loads.experts, slots, gpus, nodes, groups, worker == WorkerType::Decode)?;
    let threads = Threads::new(loads.layers, loads.len().max(loads.layers * slots));
    let layers = match request.previous.map(|p| p.rows(cluster, loads.layers)).transpose()? {
        None if mode == MoEExecMode::Reuse => return Err(BalanceError::NothingToReuse),
        None => threads.try_map(|index| {
            let (layer, greedy_row) = Layer::new(cluster, loads.layer(index)?);
            Ok(LayerLayout::new(cluster, &layer.loads.fractions, layer.arrange(greedy_row), None))
        })?,
        Some(previous) if mode == MoEExecMode::Reuse => threads.try_map(|index| {
            let fractions = loads.layer(index)?.fractions;
            Ok(LayerLayout::new(cluster, &fractions, previous[index].clone(), None))
        })?,
        Some(previous) => {
            rebalance(cluster, loads, &previous, max_moves.unwrap_or(usize::MAX), threads)?
        }
    };
    Ok(Layout::new(cluster, &layers))
}

fn rebalance<T: Load>(
    cluster: &Cluster,
    loads: Loads<'_, T>,
    previous: &[Vec<usize>],
    mut budget: usize,
    threads: Threads,
) -> Result<Vec<LayerLayout>, BalanceError> {
    let pairs = threads.try_map(|index| {
        let (layer, _) = Layer::new(cluster, loads.layer(index)?);
        let score = layer.score(&previous[index]);
        Ok((layer, score))
    })?;
    let (layers, scores): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    let standing = Standing::new(layers.iter().map(Layer::par).collect(), &scores);
    let (is_noise, is_tight) = (standing.is_noise, budget < layers.len() * cluster.slots / 8);
    let mut offers =
        threads.map(|at| layers[at].offers(&previous[at], scores[at], is_noise, is_tight));
    let mut taken = pricing::choose(&offers, standing, cluster.slots, &mut budget);
    if layers.iter().any(Layer::has_patterns) {
        offers = threads.map(|at| layers[at].step_offers(offers[at].row(taken[at]), &previous[at]));
        taken = pricing::choose(
            &offers,
            Standing::without_pars(layers.len()),
            cluster.slots,
            &mut budget,
        );
    }
    let finish = |(at, layer): (usize, &Layer<'_>)| {
        let row = offers[at].row(taken[at]);
        LayerLayout::new(cluster, &layer.loads.fractions, row, Some(&previous[at]))
    };
    Ok(layers.iter().enumerate().map(finish).collect())
}

impl Previous<'_> {
    /// A row for each layer, checked to hold all experts and nothing else.
    fn rows(self, cluster: &Cluster, layers: usize) -> Result<Vec<Vec<usize>>, BalanceError> {
        let (expected, experts) = ([layers, cluster.slots], cluster.experts);
        if self.shape != expected || self.experts.len() != layers * cluster.slots {
            return Err(BalanceError::PreviousShape { expected, got: self.shape.to_vec() });
        }
        let check = |(layer, ids): (usize, &[i64])| {
            if let Some(&id) = ids.iter().find(|id| !(0..experts as i64).contains(id)) {
                return Err(BalanceError::UnknownExpert { layer, id, experts });
            }
            let row: Vec<_> = ids.iter().map(|&id| id as usize).collect();
            match count_replicas(&row, experts).iter().position(|&count| count == 0) {
                Some(expert) => Err(BalanceError::MissingExpert { layer, expert }),
                None => Ok(row),
            }
        };
        self.experts.chunks_exact(cluster.slots).enumerate().map(check).collect()
    }
}
