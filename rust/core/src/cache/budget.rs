//! Sizing a cache that shares its memory with the rest of the model.

use std::sync::Arc;

use super::{CacheError, CacheSettings, ExpertCache, Room};
use crate::checkpoint::Checkpoint;
use crate::planner;

impl ExpertCache {
    /// A cache in what `other_bytes` of weights leave of `memory`. Without that cap, the planner
    /// decides from the host's `free_bytes`. `settings` gets the room.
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

    /// What look-ahead's copies of a checkpoint's routers take.
    pub fn look_ahead_bytes(checkpoint: &Checkpoint) -> u64 {
        let routers =
            (1..checkpoint.profile().moe_layers.len()).filter_map(|layer| checkpoint.router(layer));
        routers.map(|router| 2 * router.weight.shape.iter().product::<usize>() as u64).sum()
    }
}
