//! Sizing a cache that shares its memory with the rest of the model.

use std::sync::Arc;

use super::{CacheError, CacheSettings, ExpertCache, Room};
use crate::checkpoint::Checkpoint;
use crate::planner;

impl ExpertCache {
    /// Creates a cache in the part of the `memory` cap that `other_bytes` of non-expert weights
    /// leave free. Without a cap, the planner sizes it from the host's `free_bytes`. `settings`
    /// builds the cache's settings from the resulting [`Room`].
    pub fn beside(
        checkpoint: Arc<Checkpoint>,
        other_bytes: u64,
        memory: Option<u64>,
        free_bytes: Option<u64>,
        settings: impl FnOnce(Room) -> CacheSettings,
    ) -> Result<Self, CacheError> {
        let room = match memory {
            Some(cap) => cap.saturating_sub(other_bytes),
            None => planner::cache_bytes(checkpoint.profile(), Some(other_bytes), free_bytes)?,
        };
        Self::new(checkpoint, settings(Room::Memory(room))).map_err(|error| match error {
            CacheError::TooSmall { name, least } => {
                CacheError::TooSmall { name, least: least + other_bytes }
            }
            other => other,
        })
    }

    /// The memory that look-ahead needs for its bfloat16 copies of the checkpoint's routers.
    pub fn look_ahead_bytes(checkpoint: &Checkpoint) -> u64 {
        let routers =
            (1..checkpoint.profile().moe_layers.len()).filter_map(|layer| checkpoint.router(layer));
        routers.map(|router| 2 * router.weight.shape.iter().product::<usize>() as u64).sum()
    }
}
