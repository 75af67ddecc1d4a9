//! Replay of recorded routing through the same pool that serves live calls.

mod class_lru;
mod npz;
mod optimal;
mod recording;
mod simulate;
mod trace;

pub use recording::{Pass, Recorder, Recording};
pub use simulate::{Replay, ReplayResult, Yardstick};
pub use trace::Trace;
