//! A served model: its weights, its cache and its files.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use moeplace_core::cache::{CacheError, CacheSettings, ExpertCache, ExpertCacheStats, Room};
use moeplace_core::size::Size;

use crate::faults::{lock, say, stop};
use crate::gpus::Gpu;
use crate::journal::Journal;
use crate::settings::Settings;
use crate::signals;
use crate::weights::Weights;

pub struct Model {
    pub settings: Settings,
    pub weights: Weights,
    /// Whether it is the model of a program, which may be ended, rather than of a library's caller.
    pub owns_process: bool,
    /// Locked only briefly, so that the cache can be saved at any time.
    pub cache: Mutex<ExpertCache>,
    pub journal: Arc<Journal>,
    is_known_slow: AtomicBool,
}

impl Model {
    /// `gpus` are those that the model's first context uses.
    pub fn new(
        settings: &Settings,
        weights: Weights,
        gpus: &[Gpu],
        owns_process: bool,
    ) -> Result<Self, String> {
        let journal = Journal::open(settings, &weights.checkpoint, owns_process)?;
        let mut beside = weights.host_bytes;
        if settings.looks_ahead {
            beside += ExpertCache::look_ahead_bytes(&weights.checkpoint);
        }
        if !gpus.is_empty() && gpus.iter().all(|gpu| gpu.is_integrated) {
            beside += weights.gpu_bytes + settings.gpu_cache_bytes;
        }
        let (mut cache, is_pinned) =
            new_cache(settings, &weights, beside, gpus).map_err(|error| error.to_string())?;
        match journal.state.as_ref().map_or(Ok(()), |state| cache.warm_from(state.path())) {
            Err(_) if settings.state_is_disposable => {
                say("the saved state does not fit this model, so it starts cold");
            }
            outcome => outcome.map_err(|error| error.to_string())?,
        }

        let (stats, experts) = (cache.stats(), weights.checkpoint.profile().num_experts);
        let served = weights.parts.iter().filter(|parts| !parts.is_empty()).count() * experts;
        say(format_args!(
            "caching {} of {served} experts ({:.0}%) in {}{}, beside {} of other weights",
            stats.slots,
            100.0 * stats.slots as f64 / served as f64,
            Size(stats.memory_bytes),
            if is_pinned { " of pinned memory" } else { "" },
            Size(beside),
        ));
        Ok(Self {
            settings: settings.clone(),
            weights,
            owns_process,
            cache: Mutex::new(cache),
            journal,
            is_known_slow: AtomicBool::new(false),
        })
    }

    /// The counters, with those from before the program last unloaded the model.
    pub fn stats(&self) -> ExpertCacheStats {
        lock(&self.cache).stats().after(&lock(&self.journal.earlier))
    }

    /// Says why the model is slower than it should be, the first time.
    pub fn note_slow(&self, cause: &str) {
        if !self.is_known_slow.swap(true, Ordering::Relaxed) {
            say(format_args!("WARNING: {cause}. The output is right, but it is slower"));
        }
    }

    /// Reports that no later request can succeed. A program saves its files, and ends.
    pub fn give_up(&self, cause: impl Display) {
        if self.owns_process {
            signals::wait_for_savers();
            stop(cause);
        }
        say(cause);
    }
}

/// Also returns whether its slots are pinned.
fn new_cache(
    settings: &Settings,
    weights: &Weights,
    beside: u64,
    gpus: &[Gpu],
) -> Result<(ExpertCache, bool), CacheError> {
    let checkpoint = || Arc::clone(&weights.checkpoint);
    let with = |room| CacheSettings {
        policy: settings.policy,
        parts: Some(weights.parts.clone()),
        ..CacheSettings::new(room)
    };
    // Its slots take no memory until they are used.
    let pageable =
        ExpertCache::beside(checkpoint(), beside, settings.memory, settings.free_bytes, with)?;
    let discrete = gpus.iter().find(|gpu| !gpu.is_integrated);
    let pinned = discrete.and_then(|gpu| gpu.pinned(pageable.stats().memory_bytes as usize));
    // Pieces that are smaller than a slot are of no use.
    let pinned =
        pinned.and_then(|pieces| ExpertCache::new(checkpoint(), with(Room::Buffers(pieces))).ok());
    Ok(pinned.map_or((pageable, false), |cache| (cache, true)))
}
