//! What a cache counts.

use std::fmt::Write;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The counts of prompts, or those of decoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PhaseCounts {
    /// Tokens, counted at the first layer that the cache serves.
    pub tokens: u64,
    /// Routed experts that were in a slot, or on their way to one.
    pub hits: u64,
    /// Routed experts that had to be read.
    pub loads: u64,
}

impl PhaseCounts {
    #[inline]
    pub(super) fn add(&mut self, [hits, loads, tokens]: [usize; 3], is_first_layer: bool) {
        self.hits += hits as u64;
        self.loads += loads as u64;
        self.tokens += if is_first_layer { tokens as u64 } else { 0 };
    }
}

/// A snapshot of a cache's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpertCacheStats {
    /// Of all sizes.
    pub slots: u64,
    /// What the slots take once they have all been used.
    pub memory_bytes: u64,
    /// The size of the experts that have slots.
    pub resident_bytes: u64,
    /// Routed experts that were in a slot, or on their way to one.
    pub hits: u64,
    /// Routed experts that had to be read.
    pub loads: u64,
    /// Reads that were queued before their experts were routed. These are not in `loads`.
    pub prefetch_loads: u64,
    /// Those of them that were routed before they were evicted.
    pub prefetch_hits: u64,
    /// Those of them that were dropped before they were fully read.
    pub prefetch_drops: u64,
    /// Of experts.
    pub bytes_read: u64,
    /// How long callers have waited for reads.
    pub stall_seconds: f64,
    /// Prompts' part of the counts.
    pub prefill: PhaseCounts,
    /// The rest. In a mixed step, it has each expert that any decode token routes.
    pub decode: PhaseCounts,
}

impl ExpertCacheStats {
    /// Hits over hits and loads; 0 before any.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / (self.hits + self.loads).max(1) as f64
    }

    /// Each figure's name, Prometheus type, meaning and value.
    fn figures(&self) -> [(&'static str, &'static str, &'static str, Value); 17] {
        let Self { prefill, decode, .. } = self;
        let (counter, gauge) = ("counter", "gauge");
        [
            ("slots", gauge, "Slots of all sizes.", self.slots.into()),
            (
                "memory_bytes",
                gauge,
                "Memory that the slots take once all are used.",
                self.memory_bytes.into(),
            ),
            (
                "resident_bytes",
                gauge,
                "Size of the experts that have slots.",
                self.resident_bytes.into(),
            ),
            ("hits", counter, "Routed experts that had a slot.", self.hits.into()),
            ("loads", counter, "Routed experts that had to be read.", self.loads.into()),
            (
                "hit_rate",
                gauge,
                "Hits over hits and loads, since the start.",
                self.hit_rate().into(),
            ),
            (
                "prefetch_loads",
                counter,
                "Reads queued before their experts were routed.",
                self.prefetch_loads.into(),
            ),
            (
                "prefetch_hits",
                counter,
                "Prefetched experts that were then routed.",
                self.prefetch_hits.into(),
            ),
            (
                "prefetch_drops",
                counter,
                "Prefetches dropped before they were fully read.",
                self.prefetch_drops.into(),
            ),
            (
                "bytes_read",
                counter,
                "Bytes of experts read from the files.",
                self.bytes_read.into(),
            ),
            ("stall_seconds", counter, "Time spent waiting for reads.", self.stall_seconds.into()),
            ("prefill_tokens", counter, "Prompt tokens.", prefill.tokens.into()),
            ("prefill_hits", counter, "Hits that only prompt tokens routed.", prefill.hits.into()),
            (
                "prefill_loads",
                counter,
                "Loads that only prompt tokens routed.",
                prefill.loads.into(),
            ),
            ("decode_tokens", counter, "Decode tokens.", decode.tokens.into()),
            ("decode_hits", counter, "Hits that a decode token routed.", decode.hits.into()),
            ("decode_loads", counter, "Loads that a decode token routed.", decode.loads.into()),
        ]
    }

    /// Every figure by name, as flat JSON.
    pub fn named(&self) -> Map<String, Value> {
        self.figures().into_iter().map(|(name, _, _, value)| (name.to_owned(), value)).collect()
    }

    /// The same in Prometheus' text format.
    pub fn metrics(&self) -> String {
        let mut text = String::new();
        for (name, kind, help, value) in self.figures() {
            let name = format!("moeplace_{name}{}", if kind == "counter" { "_total" } else { "" });
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}");
        }
        text
    }
}
