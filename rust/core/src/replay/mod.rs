//! Replay of recorded routing through the same pool that serves live calls.

mod batching;
mod class_lru;
mod counts;
mod npz;
mod optimal;
mod recording;
mod simulate;
#[cfg(test)]
mod tests;
mod trace;

pub use batching::{Batches, interleave};
pub use counts::ReplayResult;
pub use recording::{Pass, Recorder, Recording};
pub use simulate::{Baseline, Replay};
pub use trace::Trace;
