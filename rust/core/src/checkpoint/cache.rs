//! The LRU cache of open shards.

use std::sync::Arc;

use super::error::CheckpointError;
use super::per_process::PerProcess;
use super::shard::{OpenShard, Shard};

/// What the cache has counted. A call counts one hit or miss for each distinct shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheStats {
    /// Shards that were open already.
    pub hits: u64,
    /// Shards that were opened.
    pub misses: u64,
    /// Shards that were closed to make room.
    pub evictions: u64,
    /// Shards that are open now.
    pub open_shards: usize,
}

#[derive(Default)]
struct State {
    /// Least recently used first. Even the largest models have only hundreds of shards.
    open: Vec<(usize, Arc<OpenShard>)>,
    stats: CacheStats,
}

pub(super) struct ShardCache {
    pub shards: Vec<Arc<Shard>>,
    capacity: usize,
    state: PerProcess<State>,
}

/// The most shards that a call keeps open at once. Each may take two of the process's files.
const MOST_HELD: usize = 32;

/// Shards by number. They stay open while this lives, even if the cache evicts them.
pub(super) type Held = [(usize, Arc<OpenShard>)];

impl ShardCache {
    pub fn new(shards: Vec<Arc<Shard>>, capacity: usize) -> Self {
        Self { shards, capacity, state: PerProcess::default() }
    }

    pub fn stats(&self) -> CacheStats {
        let state = self.state.lock();
        CacheStats { open_shards: state.open.len(), ..state.stats }
    }

    /// Lends `work` each of `wanted` once, some at a time: first those that are open, so that none
    /// is evicted only to be opened again, then the others. Both go in order of first appearance.
    pub fn lend(
        &self,
        wanted: impl IntoIterator<Item = usize>,
        mut work: impl FnMut(&Held) -> Result<(), CheckpointError>,
    ) -> Result<(), CheckpointError> {
        let mut distinct = Vec::new();
        for shard in wanted {
            if !distinct.contains(&shard) {
                distinct.push(shard);
            }
        }
        if distinct.len() > MOST_HELD {
            let state = self.state.lock();
            distinct.sort_by_key(|&shard| state.open.iter().all(|&(other, _)| other != shard));
        }
        distinct.chunks(MOST_HELD).try_for_each(|some| work(&self.hold(some)?))
    }

    fn hold(&self, wanted: &[usize]) -> Result<Box<Held>, CheckpointError> {
        let (mut held, mut absent) = (Vec::with_capacity(wanted.len()), Vec::new());
        let state = &mut *self.state.lock();
        for &shard in wanted {
            if let Some(at) = state.open.iter().position(|&(other, _)| other == shard) {
                held.push(state.open[at].clone());
                state.open[at..].rotate_left(1);
                state.stats.hits += 1;
            } else {
                absent.push(shard);
            }
        }
        for shard in absent {
            // The open comes first, so that its failure evicts nothing.
            let entry = (shard, Arc::new(self.shards[shard].open()?));
            state.stats.misses += 1;
            if state.open.len() == self.capacity {
                state.open.remove(0);
                state.stats.evictions += 1;
            }
            state.open.push(entry.clone());
            held.push(entry);
        }
        Ok(held.into())
    }
}
