//! Replay of recorded routing through the same pool that serves live calls.

mod simulate;
mod trace;

pub use simulate::{Replay, ReplayResult};
pub use trace::Trace;
