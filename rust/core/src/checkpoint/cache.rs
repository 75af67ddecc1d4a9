//! The LRU cache of open shards.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::error::CheckpointError;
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
    state: Mutex<State>,
}

/// Shards that stay open while this lives, even if the cache evicts them.
pub(super) struct Held(Vec<(usize, Arc<OpenShard>)>);

impl Held {
    /// One of the shards that were asked for.
    pub fn get(&self, shard: usize) -> &OpenShard {
        &self.0[self.0.partition_point(|&(other, _)| other < shard)].1
    }

    pub fn iter(&self) -> impl Iterator<Item = &OpenShard> {
        self.0.iter().map(|(_, open)| &**open)
    }
}

impl ShardCache {
    pub fn new(shards: Vec<Arc<Shard>>, capacity: usize) -> Self {
        Self { shards, capacity, state: Mutex::default() }
    }

    pub fn stats(&self) -> CacheStats {
        let state = self.lock();
        CacheStats { open_shards: state.open.len(), ..state.stats }
    }

    /// Uses each of `wanted` once: first those that are open, so that none is evicted only to be
    /// opened again, then the others. Both go in order of first appearance.
    pub fn hold(&self, wanted: impl IntoIterator<Item = usize>) -> Result<Held, CheckpointError> {
        let (mut held, mut absent) = (Vec::<(usize, _)>::new(), Vec::new());
        let state = &mut *self.lock();
        for shard in wanted {
            if held.iter().any(|&(other, _)| other == shard) || absent.contains(&shard) {
                continue;
            }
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
        held.sort_unstable_by_key(|&(shard, _)| shard);
        Ok(Held(held))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
